"""Reads one segment. A *row* counts its deleted samples too, and a *rank* only the others."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from chunkstore.format.manifest import KEY_FIELD
from chunkstore.format.records import damage
from chunkstore.format.rows import Ints, RowMap
from chunkstore.format.segment import Layer, Segment
from chunkstore.format.sources import Source, decode_sources
from chunkstore.read.fetching import Fetcher
from chunkstore.read.plans import Plan, read_blob, read_rows, together
from chunkstore.read.stacks import Stack


class SegmentReader:
    def __init__(self, segment: Segment, start: int, name: str, fetcher: Fetcher) -> None:
        """`start` is the position of its first sample, and `name` the object that lists it."""
        self.segment, self.start, self.name, self._fetcher = segment, start, name, fetcher
        self.deleted = RowMap.span(0, 0)
        self.kept: RowMap | None = None
        self.numbered: RowMap | None = None
        self.stacks: dict[int, Stack] = {}

    def open(self) -> Plan[SegmentReader]:
        segment = self.segment
        if segment.deleted:
            self.deleted = yield from read_rows(segment.deleted, segment.rows, None, self.name)
            self.kept = self.deleted.complement(segment.rows)
        if segment.numbers:
            self.numbered = yield from read_rows(segment.numbers, segment.span, None, self.name)
        runs = sum(len(rows.starts) for rows in (self.deleted, self.kept, self.numbered) if rows)
        self._fetcher.hold(2048 + 512 * len(segment.layers) + 24 * runs)
        return self

    def layer_rows(self, layer: Layer) -> Plan[RowMap]:
        return read_rows(
            layer.rows, self.segment.rows, layer.column.count if layer.column else None, self.name
        )

    def stack(self, field: int) -> Plan[Stack]:
        if (stack := self.stacks.get(field)) is None:
            layers = [layer for layer in self.segment.layers if layer.field == field]
            maps = yield from together(map(self.layer_rows, layers))
            stack = Stack(maps, [layer.column for layer in layers], self.segment.rows, self._fetcher)
            if field == KEY_FIELD.id and stack.map.count != self.segment.rows:
                raise damage(self.name, "lists a segment that lacks ids")
            stack = self.stacks.setdefault(field, stack)
        return stack

    def all_stacks(self, fields: Sequence[int]) -> Plan[list[Stack]]:
        return together(map(self.stack, fields))

    def sources(self) -> Plan[list[Source]]:
        blob = self.segment.sources
        if blob is None:
            return []
        key = "sources", blob.name, blob.offset
        if (sources := self._fetcher.memo.get(key)) is None:
            sources = decode_sources((yield from read_blob(blob)), self.segment, blob.name)
            self._fetcher.memo[key] = sources
            self._fetcher.hold(8 * blob.size)
        return sources

    def rows_at(self, positions: Ints) -> Ints:
        ranks = positions - self.start
        return self.kept.rows_at(ranks) if self.kept else ranks

    def live_rows(self) -> Ints:
        return self.kept.rows() if self.kept else np.arange(self.segment.rows)

    def numbers_of(self, rows: Ints) -> Ints:
        """The rows' permanent numbers."""
        return self.segment.base + (self.numbered.rows_at(rows) if self.numbered else rows)

    def positions_of(self, numbers: Ints) -> Ints:
        """The positions of the samples with these numbers; -1 for one that is gone."""
        ranks = numbers - self.segment.base
        for rows in (self.numbered, self.kept):
            if rows:
                ranks = rows.entries(ranks)
        return np.where(ranks < 0, -1, ranks + self.start)

    def position_of(self, number: int) -> int:
        rank = number - self.segment.base
        if self.numbered:
            rank = self.numbered.entry(rank)
        if self.kept:
            rank = self.kept.entry(rank)
        return rank + self.start if rank >= 0 else -1

    def positions_between(self, first: int, last: int) -> range:
        """The positions of the samples whose numbers, less the base, are from `first` up to `last`."""
        bounds = np.array([first, last])
        for rows in (self.numbered, self.kept):
            if rows:
                bounds = rows.count_below(bounds)
        return range(*(bounds + self.start).tolist())
