"""Goes through local samples in order. Runs of them are cut straight from their columns, as they are asked for."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import compress
from typing import Any

import numpy as np

from chunkstore.dataset.batches import Selection, as_array, cut_batches
from chunkstore.dataset.plans import Plan
from chunkstore.dataset.row_reader import Sample
from chunkstore.dataset.segments import SegmentReader
from chunkstore.dataset.snapshot import Snapshot
from chunkstore.dataset.typed import convert_all, cut_run
from chunkstore.dataset.unrolled import zipper
from chunkstore.errors import CorruptionError
from chunkstore.format.manifest import KEY_FIELD, Field
from chunkstore.format.rows import Ints

_FEW = 16
_RUN_ROWS, _RUN_BYTES = 4096, 8 << 20


def scan(
    snapshot: Snapshot, rows: Selection, fields: Sequence[Field], read: Callable[[Ints], list[Sample]]
) -> Iterator[tuple[Iterable[Sample], Any]]:
    """Samples with their positions. `read` takes over wherever there is no plain run, and reports damage."""

    def slowly(part: Selection) -> Iterator[tuple[Iterable[Sample], Any]]:
        batches = cut_batches(snapshot, part, fields) if len(part) > 1 else [as_array(part)] * len(part)
        return ((read(positions), positions) for positions in batches)

    if not isinstance(rows, range) or rows.step != 1:
        yield from slowly(rows)
        return
    start, count = rows.start, _FEW
    while start < rows.stop:
        segment = snapshot.run(snapshot.catalog.at, start)
        stored = sum(
            layer.column.nbytes
            for layer in segment.segment.layers
            if layer.column and layer.field in {f.id for f in fields}
        )
        count = min(8 * count, _RUN_ROWS, max(_RUN_BYTES * segment.segment.rows // (stored + 1), _FEW))
        part = range(start, min(start + count, rows.stop, segment.start + segment.segment.live))
        try:
            samples = snapshot.run(_run, segment, part, (KEY_FIELD, *fields)) if len(part) >= _FEW else None
        except CorruptionError:
            samples = None
        yield from slowly(part) if samples is None else [(samples, part)]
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
            values = list(values)
            for place in covered.tolist():
                if (found := stack.find(first + place)) is None:
                    return None
                column, entry = found
                (values[place],) = convert_all(field, column, np.array([entry]), [column.get(entry)])
        names.append(field.name)
        columns.append(compress(values, live) if live else values)
    return zipper(len(names))(names, columns)
