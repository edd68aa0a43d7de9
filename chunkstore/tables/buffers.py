"""A field's stored bytes as an Arrow array. A run of values is one buffer, with no object for each."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from chunkstore.format.byte_ranges import Buffer
from chunkstore.format.hashing import block_checksums
from chunkstore.format.index_map import PAGE_ENTRIES
from chunkstore.format.manifest import Field
from chunkstore.format.rows import Ints, Position
from chunkstore.read.columns import ColumnReader
from chunkstore.read.passes import Positions, as_array, pick_rows
from chunkstore.read.plans import Plan, together
from chunkstore.read.snapshot import Snapshot

_Run = tuple[ColumnReader, range]
"""Consecutive entries of a column."""

_LONG_RUN = 256 << 10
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

    def is_utf8(self) -> bool:
        if np.frombuffer(self.joined(), np.uint8).max(initial=0) < 0x80:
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
    if runs is None or any(column.column.size is not None for column, _ in runs):
        return None
    yield from together(column.page(number) for column, entries in runs for number in _pages_of(entries))
    return np.concatenate([np.diff(column.offsets[own.start : own.stop + 1]) for column, own in runs])


def _pages_of(entries: range) -> range:
    return range(entries.start // PAGE_ENTRIES, entries[-1] // PAGE_ENTRIES + 1)


def _read_joined(snapshot: Snapshot, positions: Positions, field: Field) -> Plan[Buffer | None]:
    runs = yield from _plain_runs(snapshot, positions, field)
    if runs is None:
        return None
    pieces = yield from together(_read_run(*run) for run in runs)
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
    data = yield from _read_run(column, entries)
    size = column.column.size
    if size:
        offsets = np.arange(0, (len(entries) + 1) * size, size)
    else:
        offsets = np.asarray(column.offsets[entries.start : entries.stop + 1]) - column.offsets[entries.start]
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.large_binary(), len(entries), buffers)


def _read_run(column: ColumnReader, entries: range) -> Plan[Buffer]:
    first = entries.start
    end = entries.stop
    pages: Sequence[int] = _pages_of(entries)
    full_pages = range(-(-first // PAGE_ENTRIES), end // PAGE_ENTRIES)
    middle = yield from column.read_plain_pages(full_pages)
    if middle is not None:
        pages = [number for number in pages if number not in full_pages]
    elif len(pages) > 1:
        data = yield from _read_across_pages(column, entries)
        if data is not None:
            return data
    pieces = yield from together(_read_in_page(column, number, first, end) for number in pages)
    if middle is not None:
        pieces.insert(full_pages.start - first // PAGE_ENTRIES, memoryview(middle))
    return pieces[0] if len(pieces) == 1 else b"".join(pieces)


def _read_across_pages(reader: ColumnReader, entries: range) -> Plan[memoryview | None]:
    """A long run of an uncompressed column, in one read and one check. It is not copied, and frees the GIL.

    `None` for any other run, and for one that fails its check. Then each page is read, or says why not.
    """
    column = reader.column
    if column.compression or column.tar:
        return None
    pages = yield from together(map(reader.page, _pages_of(entries)))
    start = reader.offsets[entries.start]
    stop = reader.offsets[entries.stop]
    if stop - start < _LONG_RUN:
        return None
    bounds = np.concatenate([pages[0].bounds[:1], *(page.bounds[1:] for page in pages)])
    checksums = np.concatenate([page.checksums for page in pages])
    low = bounds.searchsorted(start, "right") - 1
    high = bounds.searchsorted(stop)
    origin = int(bounds[low])
    replies = yield list(column.ranges(origin, int(bounds[high])))
    data = b"".join(replies)
    if not np.array_equal(block_checksums(data, np.diff(bounds[low : high + 1])), checksums[low:high]):
        return None
    return memoryview(data)[start - origin : stop - origin]


def _read_in_page(column: ColumnReader, number: int, first: int, end: int) -> Plan[memoryview]:
    """The bytes of those entries from `first` up to `end` that one page lists."""
    page = yield from column.page(number)
    start = column.offsets[max(first, page.first)]
    stop = column.offsets[min(end, page.last)]
    if start == stop:
        return memoryview(b"")
    blocks = page.blocks_of(start, stop)
    data = yield from column.read_blocks(page, blocks)
    origin = page.bounds[blocks.start]
    return memoryview(data)[start - origin : stop - origin]
