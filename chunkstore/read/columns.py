"""Plans the reads of one column's values, by entry."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from chunkstore.format.byte_ranges import Buffer, Range
from chunkstore.format.hashing import block_checksums
from chunkstore.format.index_map import PAGE_ENTRIES, IndexPage, plain_blocks
from chunkstore.format.names import index_name
from chunkstore.format.records import damage
from chunkstore.format.rows import Entry, Ints
from chunkstore.format.segment import PAGE_BITS, Column, Tar
from chunkstore.read.fetching import Fetcher
from chunkstore.read.index_cache import Charge, no_charge
from chunkstore.read.plans import InTar, Plan, Request, Wide, groups, read_page, scatter, together
from chunkstore.storage.mapping import zeros

_SMALL_VALUE = 2 << 10
"""A remote column whose values average no more than this is fetched in pieces, which are kept."""
_SMALL_COLUMN = 16 << 20
_SMALL_COLUMN_PIECE = 64 << 10
_PIECE = 16 << 10
_OWN_REQUEST = 64 << 10
_LONG_RUN = 256 << 10

# What a column, a page, an entry and a block take in memory, the local reader's share included.
_COLUMN_BYTES = 4096
_PAGE_BYTES = 6144
_ENTRY_BYTES = 12
_BLOCK_BYTES = 16

BlockRun = tuple[Ints, IndexPage, range]
"""Places among some entries, in the order of their values, and the consecutive blocks that hold those."""


class ColumnReader:
    """Once its page has been read, value `e` is the stream's bytes from `offsets[e]` up to `offsets[e + 1]`.

    It keeps its index pages and no value, so every read is checked.
    """

    def __init__(self, column: Column, fetcher: Fetcher, charge: Charge = no_charge) -> None:
        self.column = column
        self.page_count = -(-column.count // PAGE_ENTRIES)
        self._fetcher = fetcher
        self._charge = charge
        self._offsets = zeros(column.count + 1, np.int64)
        self.offsets = self._offsets.data
        self._pages: dict[int, IndexPage] = {}
        self._piece = _piece_size(column) if fetcher.storage.remote and not column.tar else 0
        charge(_COLUMN_BYTES)

    def has_page_of(self, entry: int) -> bool:
        return entry >> PAGE_BITS in self._pages

    def page(self, number: int) -> Plan[IndexPage]:
        page = self._pages.get(number)
        if page is not None:
            return page
        name = index_name(self.column.folder)
        data = yield from read_page(self.column.index, number, name)
        first = number << PAGE_BITS
        offsets = np.empty(min(PAGE_ENTRIES, self.column.count - first) + 1, np.int64)
        page = IndexPage(self.column, number, data, offsets)
        if not self._meets_its_neighbours(number, page):
            raise damage(name, "holds a malformed index map")
        self._offsets[first : first + len(offsets)] = offsets
        self._pages[number] = page
        self._charge(_PAGE_BYTES + _ENTRY_BYTES * len(offsets) + _BLOCK_BYTES * len(page.checksums))
        return page

    def sizes(self, entries: Ints) -> Plan[Ints]:
        if self.column.size is not None:
            return np.full(len(entries), self.column.size, np.int64)
        yield from self._load_pages(entries)
        return self._offsets[entries + 1] - self._offsets[entries]

    def shapes(self, entries: Ints) -> Plan[list[tuple[int, ...]]]:
        if self.column.shape is not None:
            return [self.column.shape] * len(entries)
        yield from self._load_pages(entries)
        return [self.shape(entry) for entry in entries.tolist()]

    def shape(self, entry: Entry) -> tuple[int, ...]:
        """The shape of a value that has been read."""
        if self.column.shape is not None:
            return self.column.shape
        return self._pages[entry >> PAGE_BITS].shape(entry)

    def block_ranges(self, entry: Entry) -> Plan[list[Range]]:
        """Where the blocks that hold a value are among the dataset's own objects."""
        if self.column.tar:
            return []
        page = yield from self.page(entry >> PAGE_BITS)
        blocks = page.blocks_of(self.offsets[entry], self.offsets[entry + 1])
        return list(self.column.ranges(page.stored[blocks.start], page.stored[blocks.stop]))

    def value_ranges(self, entry: Entry) -> Plan[list[Range]]:
        """Where a value is stored or, in a compressed column, its blocks."""
        if self.column.compression:
            return (yield from self.block_ranges(entry))
        page = yield from self.page(entry >> PAGE_BITS)
        size = self.offsets[entry + 1] - self.offsets[entry]
        if self.column.tar and size:
            place = page.places[page.blocks_of(self.offsets[entry], self.offsets[entry + 1]).start]
            return [(self.column.tar.location, place, place + size)]
        return list(self.column.ranges(self.offsets[entry], self.offsets[entry + 1]))

    def get(self, entry: Entry) -> bytes:
        """One value, read now."""
        return self._fetcher.run(self.read_span, entry, 0, self.column.nbytes)

    def read_span(self, entry: Entry, start: int, end: int) -> Plan[bytes]:
        """Some bytes of one value. Only the blocks that hold them are read."""
        page = yield from self.page(entry >> PAGE_BITS)
        start = self.offsets[entry] + start
        end = min(self.offsets[entry] + end, self.offsets[entry + 1])
        if start >= end:
            return b""
        blocks = page.blocks_of(start, end)
        data = yield from self.read_blocks(page, blocks)
        origin = page.bounds[blocks.start]
        return data[start - origin : end - origin]

    def read_blocks(self, page: IndexPage, blocks: range) -> Plan[bytes]:
        """The bytes of consecutive blocks, checked and decompressed."""
        if self.column.tar:
            replies = yield list(self._requests_to_tar(page, blocks, self.column.tar))
        else:
            replies = yield self._requests(page.stored[blocks.start], page.stored[blocks.stop])
        return page.open_blocks(blocks, b"".join(replies))

    def read(self, entries: Ints) -> Plan[list[bytes]]:
        yield from self._load_pages(entries)
        runs = self._block_runs(entries)
        found = yield from together(self._cut_values(entries[at], page, blocks) for at, page, blocks in runs)
        values = [b""] * len(entries)
        for (places, _, _), own_values in zip(runs, found, strict=True):
            scatter(values, places, own_values)
        return values

    def read_matrix(self, entries: Ints, size: int) -> Plan[np.ndarray]:
        """A row of bytes for each value, in a column whose values all have `size` bytes."""
        yield from self._load_pages(entries)
        runs = self._block_runs(entries)
        found = yield from together(self.read_blocks(page, blocks) for _, page, blocks in runs)
        cells = np.empty(len(entries), f"V{size}")
        for (places, page, blocks), data in zip(runs, found, strict=True):
            own = entries[places]
            skipped = self.offsets[own[0]] - page.bounds[blocks.start]
            stored = np.frombuffer(data, cells.dtype, own[-1] - own[0] + 1, skipped)
            cells[places] = stored[own - own[0]]
        return cells.view(np.uint8).reshape(len(entries), size)

    def run_offsets(self, entries: range) -> Plan[Ints]:
        """Where each of some consecutive values starts among their bytes, and where the last ends."""
        size = self.column.size
        if size is not None:
            return np.arange(len(entries) + 1, dtype=np.int64) * size
        yield from together(map(self.page, _pages_of(entries)))
        return self._offsets[entries.start : entries.stop + 1] - self._offsets[entries.start]

    def read_run(self, entries: range) -> Plan[Buffer]:
        """One or more consecutive values, side by side.

        There are two quick ways through an uncompressed column. Each gives `None` for what it does not take,
        damage included. Then each page is read by itself, or says why not.
        """
        numbers: Sequence[int] = _pages_of(entries)
        full_pages = range(-(-entries.start // PAGE_ENTRIES), entries.stop // PAGE_ENTRIES)
        middle = None
        if not self.column.compression and not self.column.tar:
            if self.column.size and full_pages:
                middle = yield from self._read_plain_pages(full_pages, self.column.size)
            if middle is not None:
                numbers = [number for number in numbers if number not in full_pages]
            elif len(numbers) > 1:
                data = yield from self._read_across_pages(entries)
                if data is not None:
                    return data
        pieces = yield from together(self._read_in_page(number, entries) for number in numbers)
        if middle is not None:
            pieces.insert(full_pages.start - entries.start // PAGE_ENTRIES, memoryview(middle))
        return pieces[0] if len(pieces) == 1 else b"".join(pieces)

    def _read_plain_pages(self, numbers: range, size: int) -> Plan[bytes | None]:
        """The values of full pages that have `plain_blocks`. It makes no offsets, and keeps no page."""
        pages = yield from self._read_pages(numbers)
        layout = plain_blocks(self.column, numbers, pages)
        if layout is None:
            return None
        return (yield from self._read_if_sound(numbers.start * PAGE_ENTRIES * size, *layout))

    def _read_across_pages(self, entries: range) -> Plan[memoryview | None]:
        """A long run in one read, which saves joining the bytes of its pages."""
        pages = yield from together(map(self.page, _pages_of(entries)))
        start = self.offsets[entries.start]
        end = self.offsets[entries.stop]
        if end - start < _LONG_RUN:
            return None
        bounds = np.concatenate([pages[0].bounds[:1], *(page.bounds[1:] for page in pages)])
        checksums = np.concatenate([page.checksums for page in pages])
        low = bounds.searchsorted(start, "right") - 1
        high = bounds.searchsorted(end)
        origin = int(bounds[low])
        data = yield from self._read_if_sound(origin, np.diff(bounds[low : high + 1]), checksums[low:high])
        return None if data is None else memoryview(data)[start - origin : end - origin]

    def _read_if_sound(self, start: int, sizes: Ints, checksums: np.ndarray) -> Plan[bytes | None]:
        """Consecutive uncompressed blocks, checked in one loop that frees the GIL."""
        replies = yield self._requests(start, start + int(sizes.sum()))
        data = b"".join(replies)
        return data if np.array_equal(block_checksums(data, sizes), checksums) else None

    def _read_in_page(self, number: int, entries: range) -> Plan[memoryview]:
        """The bytes of those of the entries that one page lists."""
        page = yield from self.page(number)
        start = self.offsets[max(entries.start, page.first)]
        end = self.offsets[min(entries.stop, page.last)]
        if start == end:
            return memoryview(b"")
        blocks = page.blocks_of(start, end)
        data = yield from self.read_blocks(page, blocks)
        origin = page.bounds[blocks.start]
        return memoryview(data)[start - origin : end - origin]

    def _read_pages(self, numbers: range) -> Plan[list[memoryview]]:
        """Their slots are side by side, so one request brings them all."""
        table = self.column.index
        name = index_name(self.column.folder)
        start, _ = table.slot(numbers[0], name)
        _, end = table.slot(numbers[-1], name)
        (slots,) = yield [(name, start, end)]
        pages = []
        for place, number in enumerate(numbers):
            slot = slots[place * table.stride : (place + 1) * table.stride]
            if table.overflow(slot, name):
                pages.append((yield from read_page(table, number, name)))
            else:
                pages.append(table.open(number, slot, name))
        return pages

    def _meets_its_neighbours(self, number: int, page: IndexPage) -> bool:
        """Two pages share the offset between them, so they must agree on it."""
        before = self._pages.get(number - 1)
        if before is not None and before.bounds[-1] != page.bounds[0]:
            return False
        after = self._pages.get(number + 1)
        return after is None or after.bounds[0] == page.bounds[-1]

    def _load_pages(self, entries: Ints) -> Plan[None]:
        if len(self._pages) < self.page_count:
            numbers = [number for number, _ in groups(entries >> PAGE_BITS) if number not in self._pages]
            yield from together(map(self.page, numbers))

    def _requests(self, start: int, end: int) -> list[Request]:
        ranges = self.column.ranges(start, end)
        if not self._piece or end - start > 4 * self._piece:
            return list(ranges)
        first_chunk = start // self.column.chunk_size
        return [
            Wide(*part, self._piece, self.column.chunk_length(chunk))
            for chunk, part in enumerate(ranges, first_chunk)
        ]

    def _requests_to_tar(self, page: IndexPage, blocks: range, tar: Tar) -> Iterator[InTar]:
        """One for each stretch of blocks that have no gap between them, within one chunk."""
        first = blocks.start
        for block in blocks:
            start = page.bounds[first]
            end = page.bounds[block + 1]
            place = page.places[first]
            if block + 1 < blocks.stop and page.places[block + 1] == place + end - start:
                continue
            for name, low, high in self.column.ranges(start, end):
                yield InTar(name, low, high, tar, place)
                place += high - low
            first = block + 1

    def _block_runs(self, entries: Ints) -> list[BlockRun]:
        """Group the values that are not empty by the blocks that hold them."""
        order = entries.argsort(kind="stable")
        ordered = entries[order]
        order = order[self._offsets[ordered + 1] > self._offsets[ordered]]
        runs = []
        for number, where in groups(entries[order] >> PAGE_BITS):
            page = self._pages[number]
            places = order[where]
            starts = self._offsets[entries[places]]
            ends = self._offsets[entries[places] + 1]
            bounds = np.asarray(page.bounds)
            first_blocks = bounds.searchsorted(starts, "right") - 1
            end_blocks = bounds.searchsorted(ends)
            # A large value gets a run of its own, which saves cutting it out of a longer one.
            is_large = ends - starts >= _OWN_REQUEST
            starts_a_run = first_blocks[1:] + is_large[1:] > end_blocks[:-1]
            cuts = [0, *(starts_a_run.nonzero()[0] + 1).tolist(), len(places)]
            for first, last in pairwise(cuts):
                runs.append((places[first:last], page, range(first_blocks[first], end_blocks[last - 1])))
        return runs

    def _cut_values(self, entries: Ints, page: IndexPage, blocks: range) -> Plan[list[bytes]]:
        data = yield from self.read_blocks(page, blocks)
        origin = page.bounds[blocks.start]
        offsets = self.offsets
        return [data[offsets[entry] - origin : offsets[entry + 1] - origin] for entry in entries.tolist()]


def _pages_of(entries: range) -> range:
    return range(entries.start >> PAGE_BITS, (entries[-1] >> PAGE_BITS) + 1)


def _piece_size(column: Column) -> int:
    """The size of the pieces in which a remote column is fetched, or 0 for exact ranges."""
    if column.stored > _SMALL_VALUE * column.count:
        return 0
    if column.stored <= _SMALL_COLUMN:
        return _SMALL_COLUMN_PIECE
    return _PIECE
