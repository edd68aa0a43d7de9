"""A field's stored bytes as an Arrow array. A run of values is one buffer, with no object for each."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from chunkstore.format.byte_ranges import Buffer
from chunkstore.format.manifest import Field
from chunkstore.format.rows import Ints, Position
from chunkstore.read.columns import ColumnReader
from chunkstore.read.passes import Positions, as_array, pick_rows
from chunkstore.read.plans import Plan, together
from chunkstore.read.snapshot import Snapshot

_Run = tuple[ColumnReader, range]
"""Consecutive entries of a column."""

_MOST_RUNS = 32
"""Segments are opened one after another here, so a batch that has more is planned as any other."""


class StoredValues(NamedTuple):
    """The values that a batch of samples has for one field."""

    values: pa.LargeBinaryArray
    places: Positions
    """The place in the batch of each value. They may be in any order."""
    positions: Positions
    """The whole batch."""

    def position_of(self, turn: int) -> Ints:
        """The position of the sample that has one of the values, as a batch of one."""
        return self.piece(slice(turn, turn + 1)).own_positions()

    def own_positions(self) -> Ints:
        """The position of the sample that has each value."""
        return pick_rows(self.positions, as_array(self.places))

    def offsets(self) -> Ints:
        """Where each value starts in `joined`, and where the last ends."""
        offsets = self._buffer_offsets()
        return offsets - offsets[0]

    def joined(self) -> pa.Buffer:
        offsets = self._buffer_offsets()
        return self.values.buffers()[2][offsets[0] : offsets[-1]]

    def _buffer_offsets(self) -> Ints:
        return np.frombuffer(self.values.buffers()[1], np.int64, len(self.values) + 1, 8 * self.values.offset)

    def is_ascii(self) -> bool:
        """Several times faster than Arrow's test for UTF-8."""
        return bool(np.frombuffer(self.joined(), np.uint8).max(initial=0) < 0x80)

    def is_utf8(self) -> bool:
        if self.is_ascii():
            return True
        try:
            self.values.cast(pa.large_string())
        except pa.ArrowInvalid:
            return False
        return True

    def piece(self, turns: slice) -> StoredValues:
        """Some of the values, for the same batch."""
        return StoredValues(self.values[turns], self.places[turns], self.positions)

    def spread(self, converted: pa.Array) -> pa.Array:
        """An item for each value, as an item for each sample: null where it has none."""
        if isinstance(self.places, range) and len(self.places) == len(self.positions):
            return converted
        turns = np.full(len(self.positions), -1)
        turns[as_array(self.places)] = np.arange(len(self.places))
        return converted.take(pa.array(turns, mask=turns < 0))


def read_stored(snapshot: Snapshot, positions: Positions, field: Field) -> StoredValues:
    return snapshot.run(_read_stored, snapshot, positions, field)


def read_joined(snapshot: Snapshot, positions: Positions, field: Field) -> Buffer | None:
    """The values side by side, if they are stored in plain runs. It makes no array of places or offsets."""
    return snapshot.run(_read_joined, snapshot, positions, field)


def read_sizes(snapshot: Snapshot, positions: Positions, field: Field) -> Ints:
    """The size of each value, or -1."""
    sizes = snapshot.run(_sizes_in_runs, snapshot, positions, field)
    return snapshot.sizes(as_array(positions), [field])[0] if sizes is None else sizes


def is_run(numbers: Ints) -> bool:
    """Whether each is one more than the one before."""
    if not len(numbers):
        return True
    return numbers[-1] - numbers[0] == len(numbers) - 1 and bool((numbers[1:] > numbers[:-1]).all())


def _plain_runs(snapshot: Snapshot, positions: Positions, field: Field) -> Plan[list[_Run] | None]:
    """Where a range's values are, unless one of its segments has lost samples or had the field changed."""
    if not isinstance(positions, range) or positions.step != 1 or not positions:
        return None
    runs: list[_Run] = []
    start = positions.start
    while start < positions.stop:
        segment = yield from snapshot.catalog.at(Position(start))
        stack = yield from segment.stack(field.id)
        if segment.kept is not None or not stack.is_plain or len(runs) == _MOST_RUNS:
            return None
        stop = min(positions.stop, segment.start + segment.segment.rows)
        runs.append((stack.reader(0), range(start - segment.start, stop - segment.start)))
        start = stop
    return runs


def _sizes_in_runs(snapshot: Snapshot, positions: Positions, field: Field) -> Plan[Ints | None]:
    runs = yield from _plain_runs(snapshot, positions, field)
    if runs is None:
        return None
    offsets = yield from together(column.run_offsets(entries) for column, entries in runs)
    return np.concatenate(list(map(np.diff, offsets)))


def _read_joined(snapshot: Snapshot, positions: Positions, field: Field) -> Plan[Buffer | None]:
    runs = yield from _plain_runs(snapshot, positions, field)
    if runs is None:
        return None
    pieces = yield from together(column.read_run(entries) for column, entries in runs)
    return pieces[0] if len(pieces) == 1 else b"".join(pieces)


def _read_stored(snapshot: Snapshot, positions: Positions, field: Field) -> Plan[StoredValues]:
    runs = yield from _plain_runs(snapshot, positions, field)
    if runs is not None:
        arrays = yield from together(_read_run_as_array(*run) for run in runs)
        values = arrays[0] if len(arrays) == 1 else pa.concat_arrays(arrays)
        return StoredValues(values, range(len(positions)), positions)
    parts = yield from snapshot.parts(as_array(positions), field)
    arrays = yield from together(_read_entries(column, entries) for column, _, entries in parts)
    if len(parts) == 1 and isinstance(parts[0][1], slice):
        return StoredValues(arrays[0], range(len(positions))[parts[0][1]], positions)
    all_places = np.arange(len(positions))
    places = np.concatenate([all_places[:0], *(all_places[where] for _, where, _ in parts)])
    values = pa.concat_arrays([pa.array([], pa.large_binary()), *arrays])
    if len(places) == len(positions) and is_run(places):
        return StoredValues(values, range(len(places)), positions)
    return StoredValues(values, places, positions)


def _read_entries(column: ColumnReader, entries: Ints) -> Plan[pa.LargeBinaryArray]:
    if not len(entries) or not is_run(entries):
        values = yield from column.read(entries)
        return pa.array(values, pa.large_binary())
    return (yield from _read_run_as_array(column, range(int(entries[0]), int(entries[-1]) + 1)))


def _read_run_as_array(column: ColumnReader, entries: range) -> Plan[pa.LargeBinaryArray]:
    data = yield from column.read_run(entries)
    offsets = yield from column.run_offsets(entries)
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.large_binary(), len(entries), buffers)
