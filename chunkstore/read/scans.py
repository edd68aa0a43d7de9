"""Goes through local samples in order.

Runs of them are cut straight from their columns, as they are asked for.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import compress
from typing import Any

import numpy as np

from chunkstore.errors import CorruptionError
from chunkstore.format.manifest import KEY_FIELD, Field
from chunkstore.read.batches import Positions, as_array
from chunkstore.read.plans import Plan
from chunkstore.read.row_reader import Sample
from chunkstore.read.segments import SegmentReader
from chunkstore.read.snapshot import Snapshot
from chunkstore.read.typed import converter, cut_run
from chunkstore.read.unrolled import zipper

_FEW = 16
_RUN_ROWS, _RUN_BYTES = 4096, 8 << 20


Parts = Iterator[tuple[Iterable[Sample], Any]]
"""Samples, with their positions."""


def scan(
    snapshot: Snapshot, rows: Positions, fields: Sequence[Field], otherwise: Callable[[Positions], Parts]
) -> Parts:
    """`otherwise` takes over wherever there is no plain run, and reports damage."""
    if not isinstance(rows, range) or rows.step != 1:
        yield from otherwise(rows)
        return
    start, count, wanted = rows.start, _FEW, {field.id for field in fields}
    while start < rows.stop:
        reader = snapshot.run(snapshot.catalog.at, start)
        segment, samples = reader.segment, None
        if segment.live < _FEW:
            part = range(start, min(start + 4 * _FEW, rows.stop))
        else:
            size = sum(
                layer.column.nbytes for layer in segment.layers if layer.column and layer.field in wanted
            )
            count = min(8 * count, _RUN_ROWS, max(_RUN_BYTES * segment.rows // (size + 1), 1))
            part = range(start, min(start + count, rows.stop, reader.start + segment.live))
            with suppress(CorruptionError):
                samples = snapshot.run(_run, reader, part, (KEY_FIELD, *fields))
        yield from otherwise(part) if samples is None else [(samples, part)]
        start = part.stop


def _run(segment: SegmentReader, positions: range, fields: Sequence[Field]) -> Plan[Iterable[Sample] | None]:
    rows = segment.rows_at(as_array(positions))
    first, last = int(rows[0]), int(rows[-1]) + 1
    if last - first > 2 * len(rows):
        return None
    live = None
    if last - first > len(rows):
        live = np.bincount(rows - first).tolist()
    names, columns = [], []
    for field in fields:
        stack = yield from segment.stack(field.id)
        if not stack.map.count:
            continue
        base = stack.base
        if base is None or not (yield from base.make_run_resident(first, last)):
            return None
        values = cut_run(field, base, first, last)
        if base.visible is not None and len(covered := (~base.visible[first:last]).nonzero()[0]):
            if len(covered) > len(rows) // 8:
                return None
            values, convert = list(values), converter(field)
            for place in covered.tolist():
                if (found := stack.find(first + place)) is None:
                    return None
                data = found[0].get(found[1])
                values[place] = convert(*found, data) if convert else data
        names.append(field.name)
        columns.append(compress(values, live) if live else values)
    return zipper(len(names))(names, columns)
