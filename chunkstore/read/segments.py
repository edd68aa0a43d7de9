"""Reads one segment: which of its rows are left, what their numbers are, and each field's stack."""

from __future__ import annotations

from collections.abc import Hashable
from functools import partial

import numpy as np

from chunkstore.format.imported import Source, decode_sources
from chunkstore.format.manifest import KEY_FIELD
from chunkstore.format.records import damage
from chunkstore.format.rows import Ints, Position, Rank, Row, RowMap
from chunkstore.format.segment import Layer, Segment
from chunkstore.read.fetching import Fetcher
from chunkstore.read.plans import Plan, read_blob, read_rows, together
from chunkstore.read.stacks import Stack

# What these take in memory, the local reader's share included.
_SEGMENT_BYTES = 4096
_LAYER_BYTES = 768
_RUN_BYTES = 24
_SOURCES_GROWTH = 8


class SegmentReader:
    """Whatever counts rows, ranks or positions needs `open` to have run. Stacks do not.

    All that it parses is charged to the item `cache_key` of the fetcher's index cache, if there is one.
    """

    def __init__(
        self, segment: Segment, start: int, name: str, fetcher: Fetcher, cache_key: Hashable = None
    ) -> None:
        """`start` is the position of its first sample, and `name` the object that lists it."""
        self.segment = segment
        self.start = Position(start)
        self.name = name
        self.cache_key = cache_key
        self.deleted = RowMap.span(0, 0)
        self.kept: RowMap | None = None
        """The rows that are not deleted, if any is."""
        self.numbered: RowMap | None = None
        """The rows' numbers less the segment's base, if compaction has left gaps in them."""
        self._fetcher = fetcher
        self._charge = partial(fetcher.indexes.charge, cache_key)
        self._stacks: dict[int, Stack] = {}
        self._sources: list[Source] | None = None

    def open(self) -> Plan[SegmentReader]:
        segment = self.segment
        if segment.deleted:
            self.deleted = yield from read_rows(segment.deleted, segment.rows, None, self.name)
            self.kept = self.deleted.complement(segment.rows)
        if segment.numbers:
            self.numbered = yield from read_rows(segment.numbers, segment.span, None, self.name)
        return self

    def opened_nbytes(self) -> int:
        """About how much memory it takes, before any field is read."""
        runs = sum(len(rows.starts) for rows in (self.deleted, self.kept, self.numbered) if rows)
        return _SEGMENT_BYTES + _LAYER_BYTES * len(self.segment.layers) + _RUN_BYTES * runs

    def layer_rows(self, layer: Layer) -> Plan[RowMap]:
        entries = layer.column.count if layer.column else None
        return read_rows(layer.rows, self.segment.rows, entries, self.name)

    def stack(self, field: int) -> Plan[Stack]:
        """The stack of the field with this id."""
        stack = self._stacks.get(field)
        if stack is not None:
            return stack
        layers = [layer for layer in self.segment.layers if layer.field == field]
        maps = yield from together(map(self.layer_rows, layers))
        columns = [layer.column for layer in layers]
        stack = Stack(maps, columns, self.segment.rows, self._fetcher, self._charge)
        if field == KEY_FIELD.id and stack.map.count != self.segment.rows:
            raise damage(self.name, "lists a segment that lacks ids")
        return self._stacks.setdefault(field, stack)

    def sources(self) -> Plan[list[Source]]:
        """The shards that it was imported from."""
        blob = self.segment.sources
        if blob is None:
            return []
        if self._sources is None:
            data = yield from read_blob(blob)
            self._sources = decode_sources(data, self.segment, blob.name)
            self._charge(_SOURCES_GROWTH * blob.size)
        return self._sources

    def row_at(self, position: Position) -> Row:
        rank = Rank(position - self.start)
        if self.kept is None:
            return Row(rank)
        return self.kept.row_at(rank)

    def rows_at(self, positions: Ints) -> Ints:
        ranks = positions - self.start
        if self.kept is None:
            return ranks
        return self.kept.rows_at(ranks)

    def live_rows(self) -> Ints:
        if self.kept is None:
            return np.arange(self.segment.rows)
        return self.kept.rows()

    def numbers_of(self, rows: Ints) -> Ints:
        """The rows' permanent numbers."""
        if self.numbered is None:
            return self.segment.base + rows
        return self.segment.base + self.numbered.rows_at(rows)

    def positions_of(self, numbers: Ints) -> Ints:
        """The positions of the samples with these numbers; -1 for one that is gone."""
        rows = numbers - self.segment.base
        if self.numbered is not None:
            rows = self.numbered.entries(rows)
        ranks = rows if self.kept is None else self.kept.entries(rows)
        return np.where(ranks < 0, -1, ranks + self.start)

    def positions_between(self, first: int, last: int) -> range:
        """The positions of the samples whose numbers, less the base, are from `first` up to `last`."""
        rows = np.array([first, last])
        if self.numbered is not None:
            rows = self.numbered.count_below(rows)
        ranks = rows if self.kept is None else self.kept.count_below(rows)
        return range(*(ranks + self.start).tolist())
