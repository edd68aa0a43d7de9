"""Finds a version's segments by position or by row number, reading only the listings that it needs."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Generic, TypeVar

import numpy as np

from chunkstore.format.manifest import Group, Listed, Manifest
from chunkstore.format.records import damage, decode
from chunkstore.format.rows import Ints, Position
from chunkstore.format.segment import Segment
from chunkstore.read.fetching import Fetcher
from chunkstore.read.plans import Plan, Where, groups, read_blob, together, within
from chunkstore.read.segments import SegmentReader

Item = TypeVar("Item", Group, Listed)

_LISTED_OVERHEAD = 300


class _Listing(Generic[Item]):
    """Consecutive groups or segments, with the first position and the first row number of each."""

    def __init__(self, items: Sequence[Item], start: int, name: str) -> None:
        """`start` is the first item's first position, and `name` the object that lists them."""
        is_reversed = any(item.base > item.end for item in items)
        if is_reversed or any(earlier.end > later.base for earlier, later in pairwise(items)):
            raise damage(name, "lists segments that overlap")
        self.items: Sequence[Item] = items
        self.name = name
        self.starts = list(accumulate((item.live for item in items), initial=start))[:-1]
        self.bases = [item.base for item in items]
        self.start_array = np.array(self.starts, np.int64)
        self.base_array = np.array(self.bases, np.int64)
        self._end_array = np.array([item.end for item in items], np.int64)

    def split(self, values: Ints, by_number: bool) -> list[tuple[int, Where]]:
        """The items that hold these positions or row numbers, each with their places among them."""
        if by_number:
            return self._split_numbers(values)
        if len(self.items) == 1:
            return [(0, slice(0, len(values)))]
        return groups(self.start_array.searchsorted(values, "right") - 1)

    def _split_numbers(self, numbers: Ints) -> list[tuple[int, Where]]:
        if not self.items:
            return []
        owners = self.base_array.searchsorted(numbers, "right") - 1
        owners[numbers >= self._end_array[owners]] = -1
        return [(owner, where) for owner, where in groups(owners) if owner >= 0]


class Catalog:
    """The segments of one version. Its listings and readers are kept in the fetcher's index cache."""

    def __init__(self, manifest: Manifest, fetcher: Fetcher) -> None:
        self._manifest = manifest
        self._fetcher = fetcher
        self._groups = _Listing(manifest.groups, 0, manifest.name)

    def listing(self, group: int) -> Plan[Sequence[Listed]]:
        listing = yield from self._listing(group)
        return listing.items

    def at(self, position: Position) -> Plan[SegmentReader]:
        listing = yield from self._listing(bisect_right(self._groups.starts, position) - 1)
        return (yield from self._segment(listing, bisect_right(listing.starts, position) - 1))

    def covering(self, number: int) -> Plan[SegmentReader | None]:
        """The segment whose span has this row number."""
        group = bisect_right(self._groups.bases, number) - 1
        if group < 0:
            return None
        listing = yield from self._listing(group)
        place = bisect_right(listing.bases, number) - 1
        if number >= listing.items[place].end:
            return None
        return (yield from self._segment(listing, place))

    def split(self, values: Ints, by_number: bool = False) -> Plan[list[tuple[SegmentReader, Where]]]:
        """The segments that hold these positions or row numbers, each with their places among them."""
        if not len(values):
            return []
        by_group = self._groups.split(values, by_number)
        listings = yield from together(self._listing(group) for group, _ in by_group)
        plans = []
        places = []
        for listing, (_, outer) in zip(listings, by_group, strict=True):
            for place, inner in listing.split(values[outer], by_number):
                plans.append(self._segment(listing, place))
                places.append(within(outer, inner))
        readers = yield from together(plans)
        return list(zip(readers, places, strict=True))

    def group_bounds(self) -> tuple[Ints, Ints]:
        """The first position and the first row number of each group."""
        return self._groups.start_array, self._groups.base_array

    def neighbours(self, segment: Segment) -> Plan[tuple[int, Ints, Ints]]:
        """A segment's group, and the first position and the first row number of each segment in it."""
        group = bisect_right(self._groups.bases, segment.base) - 1
        listing = yield from self._listing(group)
        return group, listing.start_array, listing.base_array

    def segment_of(self, group: int, index: int) -> SegmentReader:
        listing = self._fetcher.run(self._listing, group)
        return self._fetcher.run(self._segment, listing, index)

    def __iter__(self) -> Iterator[SegmentReader]:
        for group in range(len(self._manifest.groups)):
            for index in range(len(self._fetcher.run(self.listing, group))):
                yield self.segment_of(group, index)

    def _listing(self, number: int) -> Plan[_Listing[Listed]]:
        key = ("listing", number)
        listing = self._fetcher.indexes.get(key)
        if listing is not None:
            return listing
        group = self._manifest.groups[number]
        listed = group.segments
        name = self._manifest.name
        if group.page:
            name = group.page.name
            data = yield from read_blob(group.page)
            listed = decode(data, tuple[Listed, ...], name)
        if not _adds_up(listed, group):
            raise damage(name, "lists segments with the wrong row counts")
        listing = _Listing(listed, self._groups.starts[number], name)
        nbytes = sum(len(item.segment) + _LISTED_OVERHEAD for item in listed)
        return self._fetcher.indexes.add(key, listing, nbytes)

    def _segment(self, listing: _Listing[Listed], place: int) -> Plan[SegmentReader]:
        listed = listing.items[place]
        key = ("segment", listed.base, listed.end)
        reader = self._fetcher.indexes.get(key)
        if reader is not None:
            return reader
        segment = listed.parse(listing.name)
        reader = SegmentReader(segment, listing.starts[place], listing.name, self._fetcher, key)
        yield from reader.open()
        return self._fetcher.indexes.add(key, reader, reader.opened_nbytes())


def _adds_up(listed: Sequence[Listed], group: Group) -> bool:
    if not listed:
        return False
    live = sum(item.live for item in listed)
    return (listed[0].base, listed[-1].end, live) == (group.base, group.end, group.live)
