"""Reads stored values as they are, to compare them or to write them again."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from chunkstore.codecs.kinds import type_of_field
from chunkstore.format.manifest import Field
from chunkstore.format.rows import Ints
from chunkstore.read.passes import Positions, cut_batches, pick_rows, read_ahead
from chunkstore.read.plans import scatter
from chunkstore.read.segments import SegmentReader
from chunkstore.read.snapshot import Snapshot
from chunkstore.write import thresholds
from chunkstore.write.folder_writer import ColumnWriter


def values_in_rows(snapshot: Snapshot, segment: SegmentReader, field: int, rows: Ints) -> list[Any]:
    """The bytes of a field in these rows, deleted or not; `None` where absent."""
    values: list[Any] = [None] * len(rows)
    if len(rows):
        for column, where, entries in snapshot.run(segment.stack, field).split(rows):
            scatter(values, where, snapshot.run(column.read, entries))
    return values


def sizes_in_rows(snapshot: Snapshot, segment: SegmentReader, field: int, rows: Ints) -> Ints:
    """The size of a field's value in each of these rows; -1 where absent."""
    sizes = np.full(len(rows), -1, np.int64)
    if len(rows):
        for column, where, entries in snapshot.run(segment.stack, field).split(rows):
            sizes[where] = snapshot.run(column.sizes, entries)
    return sizes


def shapes_in_rows(snapshot: Snapshot, segment: SegmentReader, field: Field, rows: Ints) -> list[Any] | None:
    """The shape of each value, if the field holds arrays."""
    if not type_of_field(field).has_shapes:
        return None
    shapes: list[Any] = [None] * len(rows)
    if len(rows):
        for column, where, entries in snapshot.run(segment.stack, field.id).split(rows):
            scatter(shapes, where, snapshot.run(column.shapes, entries))
    return shapes


class _Batch(NamedTuple):
    samples: int
    """The samples, of which those at the places `present` have a value."""
    present: Ints
    positions: Ints
    sizes: Ints
    shapes: list[Any] | None
    values: list[Any] | None
    """`None` if they are too large to hold."""


def copy_field(
    snapshot: Snapshot,
    positions: Positions,
    field: Field,
    column: ColumnWriter,
    advance: Callable[[int], None],
    rows: Positions | None = None,
) -> int:
    """Give these rows of the column, or its first ones, the values at the positions. Returns their size."""
    nbytes = 0
    left = range(len(positions)) if rows is None else rows

    def read(batch: Ints) -> _Batch:
        sizes = snapshot.sizes(batch, [field])[0]
        present = (sizes >= 0).nonzero()[0]
        own = batch[present]
        shapes = snapshot.shapes(own, field) if type_of_field(field).has_shapes else None
        values = None
        if sizes.sum() <= thresholds.STREAMED_BYTES:
            (values,) = snapshot.columns(own, [field], raw=True)
        return _Batch(len(batch), present, own, sizes[present], shapes, values)

    def streams(batch: _Batch) -> Iterator[Iterator[bytes]]:
        return (snapshot.stream(position, field) for position in batch.positions.tolist())

    for batch in read_ahead(read, cut_batches(snapshot, positions, [field]), snapshot.remote):
        own = pick_rows(left, batch.present)
        if batch.values is None:
            for place, pieces in enumerate(streams(batch)):
                column.add_stream(int(own[place]), pieces, batch.shapes[place] if batch.shapes else None)
        else:
            column.add(own, batch.values, batch.sizes, batch.shapes)
        left = left[batch.samples :]
        nbytes += int(batch.sizes.sum())
        advance(int(batch.sizes.sum()))
    return nbytes
