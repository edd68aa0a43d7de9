"""Finds a version's segments by position or by row number, reading only the pages that it needs."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise

import numpy as np

from chunkstore.format.manifest import Group, Listed, Manifest
from chunkstore.format.records import damage, decode
from chunkstore.format.rows import Ints
from chunkstore.read.fetching import Fetcher
from chunkstore.read.plans import Plan, Where, groups, read_blob, together, within
from chunkstore.read.segments import SegmentReader


class _Level:
    """Consecutive groups or segments, with the first position and the first row number of each."""

    def __init__(self, items: Sequence[Group | Listed], start: int, name: str) -> None:
        if any(item.base > item.end for item in items) or any(a.end > b.base for a, b in pairwise(items)):
            raise damage(name, "lists segments that overlap")
        self.items, self.name = items, name
        self.starts = list(accumulate((item.live for item in items), initial=start))
        self.bases = [item.base for item in items]
        self.ends = np.array([item.end for item in items], np.int64)
        self.start_array, self.base_array = np.array(self.starts, np.int64), np.array(self.bases, np.int64)

    def by_position(self, positions: Ints) -> list[tuple[int, Where]]:
        if len(self.items) == 1:
            return [(0, slice(0, len(positions)))]
        return groups(self.start_array.searchsorted(positions, "right") - 1)

    def by_number(self, numbers: Ints) -> list[tuple[int, Where]]:
        if not self.items:
            return []
        indexes = self.base_array.searchsorted(numbers, "right") - 1
        indexes[numbers >= self.ends[indexes]] = -1
        return [(index, where) for index, where in groups(indexes) if index >= 0]


class Catalog:
    def __init__(self, manifest: Manifest, fetcher: Fetcher) -> None:
        self._manifest, self._fetcher, self._memo = manifest, fetcher, fetcher.memo
        self._top = _Level(manifest.groups, 0, manifest.name)

    def listing(self, group: int) -> Plan[Sequence[Listed]]:
        return (yield from self._level(group)).items  # type: ignore[return-value]

    def _level(self, index: int) -> Plan[_Level]:
        if (level := self._memo.get(("group", index))) is None:
            group = self._manifest.groups[index]
            listed, name = group.segments, self._manifest.name
            if group.page:
                name = group.page.name
                listed = decode((yield from read_blob(group.page)), tuple[Listed, ...], name)
            totals = (listed[0].base, listed[-1].end, sum(item.live for item in listed)) if listed else None
            if totals != (group.base, group.end, group.live):
                raise damage(name, "lists segments with the wrong row counts")
            level = self._memo["group", index] = _Level(listed, self._top.starts[index], name)
            self._fetcher.hold(sum(len(item.segment) + 300 for item in listed))
        return level

    def _segment(self, level: _Level, index: int) -> Plan[SegmentReader]:
        listed = level.items[index]
        assert isinstance(listed, Listed)
        key = "segment", listed.base, listed.end
        if (reader := self._memo.get(key)) is None:
            reader = SegmentReader(listed.parse(level.name), level.starts[index], level.name, self._fetcher)
            reader = self._memo.setdefault(key, (yield from reader.open()))
        return reader

    def at(self, position: int) -> Plan[SegmentReader]:
        level = yield from self._level(bisect_right(self._top.starts, position) - 1)
        return (yield from self._segment(level, bisect_right(level.starts, position) - 1))

    def covering(self, number: int) -> Plan[SegmentReader | None]:
        """The segment whose span has this row number."""
        group = bisect_right(self._top.bases, number) - 1
        if group < 0:
            return None
        level = yield from self._level(group)
        index = bisect_right(level.bases, number) - 1
        return (yield from self._segment(level, index)) if number < level.items[index].end else None

    def split(self, values: Ints, by_number: bool = False) -> Plan[list[tuple[SegmentReader, Where]]]:
        """The segments that hold these positions or row numbers, each with their places among them."""
        if not len(values):
            return []
        divide = _Level.by_number if by_number else _Level.by_position
        outer = divide(self._top, values)
        levels = yield from together(self._level(group) for group, _ in outer)
        plans, places = [], []
        for level, (_, where) in zip(levels, outer, strict=True):
            for index, inner in divide(level, values[where]):
                plans.append(self._segment(level, index))
                places.append(within(where, inner))
        return list(zip((yield from together(plans)), places, strict=True))

    def segment_of(self, group: int, index: int) -> SegmentReader:
        return self._fetcher.run(self._segment, self._fetcher.run(self._level, group), index)

    def __iter__(self) -> Iterator[SegmentReader]:
        for group in range(len(self._manifest.groups)):
            for index in range(len(self._fetcher.run(self.listing, group))):
                yield self.segment_of(group, index)
