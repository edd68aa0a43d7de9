"""Reads the values of one column, by entry."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from io import BytesIO
from itertools import pairwise
from typing import Any

import numpy as np

from chunkstore.format.index_map import PAGE_ENTRIES, IndexPage
from chunkstore.format.names import index_name
from chunkstore.format.rows import Ints
from chunkstore.format.segment import PAGE_BITS, Column
from chunkstore.read.fetching import Fetcher
from chunkstore.read.plans import Plan, Request, Wide, groups, read_page, scatter, together
from chunkstore.read.residence import Residence
from chunkstore.storage.mapping import zeros

_SMALL_VALUE = 2 << 10
"""A remote column whose values average no more than this is fetched in pieces, which are kept."""
_OWN_REQUEST = 64 << 10
_WARM_PER_TOUCH = 256 << 10
_MAX_WARM = 16 << 20
"""A local page's values are all checked at once, when its single reads have cost about as much."""
_FEW = 8
_COPIED_TWICE_UP_TO = 1024


class ColumnReader:
    """Where `checked[e]` is set, value `e` is `buffer[offsets[e] : offsets[e + 1]]`, and has been checked."""

    def __init__(self, column: Column, fetcher: Fetcher) -> None:
        self.column, self._fetcher = column, fetcher
        self._offsets = zeros(column.count + 1, np.int64)
        self._checked = zeros(column.count, np.bool_)
        self.offsets, self.checked = self._offsets.data, self._checked.view(np.uint8).data
        self.visible: np.ndarray | None = None
        """If set, the only entries that `checked` may vouch for."""
        self._pages: dict[int, IndexPage] = {}
        self._sound_pages: set[int] = set()
        self._residence = Residence.of(column, fetcher)
        self.buffer: Any = self._residence.buffer if self._residence else None
        self._piece = 0
        if fetcher.storage.remote and column.stored <= _SMALL_VALUE * column.count:
            self._piece = 64 << 10 if column.stored <= 16 << 20 else 16 << 10
        fetcher.hold(2048)

    def page(self, number: int) -> Plan[IndexPage]:
        if (page := self._pages.get(number)) is None:
            column, first = self.column, number << PAGE_BITS
            data = yield from read_page(column.index, number, index_name(column.folder))
            offsets = self._offsets[first : first + PAGE_ENTRIES + 1]
            page = self._pages[number] = IndexPage(column, number, data, offsets)
            self._fetcher.hold(9 * len(offsets) + 24 * len(page.checksums) + 1024)
        return page

    def _load(self, entries: Ints) -> Plan[None]:
        if len(self._pages) << PAGE_BITS < self.column.count:
            numbers = set((entries >> PAGE_BITS).tolist()) - self._pages.keys()
            yield from together(map(self.page, sorted(numbers)))

    def sizes(self, entries: Ints) -> Plan[Ints]:
        if self.column.size is not None:
            return np.full(len(entries), self.column.size, np.int64)
        yield from self._load(entries)
        return self._offsets[entries + 1] - self._offsets[entries]

    def shapes(self, entries: Ints) -> Plan[list[tuple[int, ...]]]:
        if self.column.shape is not None:
            return [self.column.shape] * len(entries)
        yield from self._load(entries)
        return [self.shape(entry) for entry in entries.tolist()]

    def shape(self, entry: int) -> tuple[int, ...]:
        """The shape of a value that has been read."""
        shape = self.column.shape
        return self._pages[entry >> PAGE_BITS].shape(entry) if shape is None else shape

    def get(self, entry: int) -> bytes:
        """One value, with no NumPy call on the way."""
        if self.checked[entry] or (
            (page := self._pages.get(entry >> PAGE_BITS)) and self._check(page, entry)
        ):
            return self.buffer[self.offsets[entry] : self.offsets[entry + 1]]
        return self._fetcher.run(self.read_one, entry)

    def read_one(self, entry: int) -> Plan[bytes]:
        # Mapping a chunk pays only if its neighbourhood is read again.
        again = entry >> PAGE_BITS in self._pages
        page = yield from self.page(entry >> PAGE_BITS)
        if again and self._check(page, entry):
            return self.buffer[self.offsets[entry] : self.offsets[entry + 1]]
        return (yield from self.read_span(entry, 0, self.column.nbytes))

    def read_span(self, entry: int, start: int, end: int) -> Plan[bytes]:
        """Some bytes of one value. Only the blocks that hold them are read."""
        page = yield from self.page(entry >> PAGE_BITS)
        start, end = self.offsets[entry] + start, min(self.offsets[entry] + end, self.offsets[entry + 1])
        if start >= end or self.checked[entry]:
            return self.buffer[start:end] if start < end else b""
        blocks = page.blocks_of(start, end)
        origin = page.bounds[blocks.start]
        return (yield from self.read_blocks(page, blocks))[start - origin : end - origin]

    def read_blocks(self, page: IndexPage, blocks: range) -> Plan[bytes]:
        column = self.column
        start, end = page.stored[blocks.start], page.stored[blocks.stop]
        requests: list[Request] = list(column.ranges(start, end))
        if self._piece and end - start <= 4 * self._piece:
            numbered = enumerate(requests, start // column.chunk_size)
            requests = [
                Wide(*part[:3], self._piece, column.chunk_length(number)) for number, part in numbered
            ]
        return page.open_blocks(blocks, b"".join((yield requests)))

    def read(self, entries: Ints, views: bool = False) -> Plan[list[Any]]:
        """The values, as bytes or, with `views`, perhaps as memoryviews."""
        if (yield from self.make_resident(entries)):
            views = views and self.column.nbytes > _SMALL_VALUE * self.column.count
            if not views and len(entries) > _FEW and (entries[1:] - entries[:-1] == 1).all():
                return list(self.cut(int(entries[0]), int(entries[-1]) + 1))
            data = memoryview(self.buffer) if views else self.buffer
            starts, ends = self._offsets[entries].tolist(), self._offsets[entries + 1].tolist()
            return [data[start:end] for start, end in zip(starts, ends, strict=True)]
        yield from self._load(entries)
        values: list[Any] = [b""] * len(entries)
        order = entries.argsort(kind="stable")
        order = order[self._offsets[entries[order] + 1] > self._offsets[entries[order]]]
        places, plans = [], []
        for number, where in groups(entries[order] >> PAGE_BITS):
            page, own = self._pages[number], order[where]
            starts, ends = self._offsets[entries[own]], self._offsets[entries[own] + 1]
            for run, blocks in _block_runs(page, starts, ends):
                places.append(own[run])
                plans.append(self._read_run(page, blocks, starts[run].tolist(), ends[run].tolist()))
        for place, run_values in zip(places, (yield from together(plans)), strict=True):
            scatter(values, place, run_values)
        return values

    def _read_run(
        self, page: IndexPage, blocks: range, starts: list[int], ends: list[int]
    ) -> Plan[list[bytes]]:
        data, origin = (yield from self.read_blocks(page, blocks)), page.bounds[blocks.start]
        return [data[start - origin : end - origin] for start, end in zip(starts, ends, strict=True)]

    def cut(self, first: int, last: int) -> Iterator[bytes]:
        """Consecutive values that are resident."""
        offsets = self._offsets[first : last + 1]
        if offsets[-1] - offsets[0] <= _COPIED_TWICE_UP_TO * (last - first):
            # One call a value, with no object made but the value.
            return map(BytesIO(self.buffer[offsets[0] : offsets[-1]]).read, np.diff(offsets).tolist())
        bounds = offsets.tolist()
        return map(self.buffer.__getitem__, map(slice, bounds, bounds[1:]))

    def matrix(self, size: int) -> np.ndarray:
        """The resident stream of a column whose values all have `size` bytes, with a row for each."""
        return np.ndarray((len(self.buffer) // size, size), np.uint8, self.buffer)

    def make_resident(self, entries: Ints) -> Plan[bool]:
        """Check these values in `buffer`, and say whether they are all there and sound."""
        if self._residence is None:
            return False
        known = self._checked[entries]
        if known.all():
            return True
        entries = entries[~known]
        yield from self._load(entries)
        if len(entries) > _FEW:
            for number, where in groups(entries >> PAGE_BITS):
                own, page = entries[where], self._pages[number]
                first, last = int(own.min()), int(own.max())
                if last - first < 2 * len(own):
                    self._check_run(page, first, last + 1)
            entries = entries[~self._checked[entries]]
        return all(self.checked[e] or self._check(self._pages[e >> PAGE_BITS], e) for e in entries.tolist())

    def make_run_resident(self, first: int, last: int) -> Plan[bool]:
        """The same for consecutive entries, whether or not later layers cover them."""
        if self._residence is None:
            return False
        if not self._checked[first:last].all():
            for number in range(first >> PAGE_BITS, (last - 1 >> PAGE_BITS) + 1):
                page = yield from self.page(number)
                low, high = max(first, page.first), min(last, page.last)
                if number not in self._sound_pages and not self._check_run(page, low, high):
                    return False
        return True

    def _check(self, page: IndexPage, entry: int) -> bool:
        if self._residence is None:
            return False
        page.touches += 1
        size = page.bounds[-1] - page.bounds[0]
        due = size <= _MAX_WARM and page.touches == size // _WARM_PER_TOUCH + 1
        return (due and self._check_run(page, page.first, page.last)) or self._check_run(
            page, entry, entry + 1
        )

    def _check_run(self, page: IndexPage, first: int, last: int) -> bool:
        offsets = self.offsets
        if blocks := page.blocks_of(offsets[first], offsets[last]):
            start, end = page.bounds[blocks.start], page.bounds[blocks.stop]
            assert self._residence
            if not self._residence.cover(start, end) or page.bad_blocks(blocks, self.buffer, 0):
                return False
            first = bisect_left(offsets, start, page.first, first)
            last = bisect_right(offsets, end, last, page.last + 1) - 1
        if (first, last) == (page.first, page.last):
            self._sound_pages.add(first >> PAGE_BITS)
        self._checked[first:last] = True if self.visible is None else self.visible[first:last]
        return True


def _block_runs(page: IndexPage, starts: Ints, ends: Ints) -> Sequence[tuple[slice, range]]:
    """Groups of values, which are in order, with the run of blocks that holds each group."""
    bounds = np.asarray(page.bounds)
    firsts, lasts = bounds.searchsorted(starts, "right") - 1, bounds.searchsorted(ends)
    # A large value gets a run of its own, which saves cutting it out of a longer one.
    apart = firsts[1:] + (ends[1:] - starts[1:] >= _OWN_REQUEST) > lasts[:-1]
    cuts = [0, *(apart.nonzero()[0] + 1).tolist(), len(starts)]
    low, high = firsts.tolist(), lasts.tolist()
    return [(slice(a, b), range(low[a], high[b - 1])) for a, b in pairwise(cuts)]
