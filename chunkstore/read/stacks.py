"""One field of one segment: its layers, flattened into a single map from rows to values."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence

import numpy as np

from chunkstore.format.rows import Ints, RowMap, expand
from chunkstore.format.segment import Column
from chunkstore.read.columns import ColumnReader
from chunkstore.read.fetching import Fetcher
from chunkstore.read.plans import Where, groups


def flatten(maps: Sequence[RowMap], holds_values: Sequence[bool]) -> tuple[RowMap, Ints]:
    """The rows that have a value once later layers have won, and the layer that each run is in."""
    if len(maps) == 1 and holds_values[0]:
        return maps[0], np.zeros(len(maps[0].starts), np.int64)
    if not maps:
        return RowMap.span(0, 0), np.zeros(0, np.int64)
    starts = np.concatenate([rows.starts for rows in maps])
    ends = np.concatenate([rows.ends for rows in maps])
    shifts = np.concatenate([rows.firsts for rows in maps]) - starts
    layers = np.repeat(np.arange(len(maps)), [len(rows.starts) for rows in maps])
    # No run starts or ends between two neighbouring cuts, so each such stretch has one winner.
    cuts = np.unique(np.concatenate((starts, ends)))
    low, high = cuts.searchsorted(starts), cuts.searchsorted(ends)
    winners = np.full(len(cuts), -1, np.int64)
    np.maximum.at(winners, expand(low, high - low), np.repeat(np.arange(len(starts)), high - low))
    stretches = (winners >= 0).nonzero()[0]
    stretches = stretches[np.array(holds_values)[layers[winners[stretches]]]]
    runs = winners[stretches]
    return RowMap(cuts[stretches], cuts[stretches + 1], cuts[stretches] + shifts[runs]), layers[runs]


class Stack:
    def __init__(self, maps: Sequence[RowMap], columns: Sequence[Column | None], rows: int, fetcher: Fetcher):
        self.map, self.owners = flatten(maps, [column is not None for column in columns])
        self._columns, self._fetcher = columns, fetcher
        self._readers: dict[int, ColumnReader] = {}
        self._runs = self.map.starts.data, self.map.ends.data, self.map.firsts.data, self.owners.data
        self.base: ColumnReader | None = None
        """The first column, if its entries are the segment's rows. It never vouches for a covered one."""
        if (
            maps
            and columns[0]
            and len(maps[0].starts) == 1
            and maps[0].count == rows
            and not maps[0].firsts[0]
        ):
            self.base = self.reader(0)
            if len(maps) > 1:
                own = self.owners == 0
                steps = np.zeros(columns[0].count + 1, np.int8)
                steps[self.map.starts[own]] += 1
                steps[self.map.ends[own]] -= 1
                self.base.visible = steps[:-1].cumsum(dtype=np.int8).view(np.bool_)
                fetcher.hold(rows)
        self._plain = self.base is not None and len(maps) == 1
        fetcher.hold(32 * len(self.owners) + 1024)

    def reader(self, layer: int) -> ColumnReader:
        if (reader := self._readers.get(layer)) is None:
            column = self._columns[layer]
            assert column is not None
            reader = self._readers.setdefault(layer, ColumnReader(column, self._fetcher))
        return reader

    def find(self, row: int) -> tuple[ColumnReader, int] | None:
        """The column and the entry that hold a row's value."""
        if self._plain:
            return self.base, row  # type: ignore[return-value]
        starts, ends, firsts, owners = self._runs
        run = bisect_right(starts, row) - 1
        if run < 0 or row >= ends[run]:
            return None
        return self.reader(owners[run]), row - starts[run] + firsts[run]

    def split(self, rows: Ints) -> list[tuple[ColumnReader, Where, Ints]]:
        """For each column that has values of these rows: their places among the rows, and their entries."""
        if self._plain:
            return [(self.reader(0), slice(0, len(rows)), rows)]
        if not self.map.count:
            return []
        runs = self.map.starts.searchsorted(rows, "right") - 1
        entries = rows - self.map.starts[runs] + self.map.firsts[runs]
        layers = np.where((runs >= 0) & (rows < self.map.ends[runs]), self.owners[runs], -1)
        return [(self.reader(layer), where, entries[where]) for layer, where in groups(layers) if layer >= 0]
