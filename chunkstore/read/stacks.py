"""One field of one segment: its layers, flattened into a single map from rows to values."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from chunkstore.format.rows import Entry, Ints, Row, RowMap, expand
from chunkstore.format.segment import Column
from chunkstore.read.columns import ColumnReader
from chunkstore.read.fetching import Fetcher
from chunkstore.read.index_cache import Charge
from chunkstore.read.plans import Where, groups

_STACK_BYTES = 4096
_RUN_BYTES = 32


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
    cuts = np.sort(np.concatenate((starts, ends)))
    cuts = cuts[np.diff(cuts, prepend=-1) > 0]  # `np.unique` hashes, which takes several times as long.
    first_stretches = cuts.searchsorted(starts)
    stretch_counts = cuts.searchsorted(ends) - first_stretches
    claimed = expand(first_stretches, stretch_counts)
    claimants = np.repeat(np.arange(len(starts)), stretch_counts)
    winners = np.full(len(cuts), -1, np.int64)
    np.maximum.at(winners, claimed, claimants)
    stretches = (winners >= 0).nonzero()[0]
    winning_layers = layers[winners[stretches]]
    stretches = stretches[np.array(holds_values)[winning_layers]]
    runs = winners[stretches]
    return RowMap(cuts[stretches], cuts[stretches + 1], cuts[stretches] + shifts[runs]), layers[runs]


class Stack:
    """`map` takes each row that has a value to an entry, in the column of the layer `owners[run]`."""

    def __init__(
        self,
        maps: Sequence[RowMap],
        columns: Sequence[Column | None],
        rows: int,
        fetcher: Fetcher,
        charge: Charge,
    ) -> None:
        """Each layer has a map and, unless it removes values, a column. The segment has `rows` rows."""
        self.map, self.owners = flatten(maps, [column is not None for column in columns])
        self.layer_count = len(maps)
        self.has_plain_base = bool(maps) and columns[0] is not None and _is_identity(maps[0], rows)
        """Whether its first layer is a column whose entries are the segment's rows."""
        self.is_plain = self.has_plain_base and self.layer_count == 1
        self._columns = columns
        self._fetcher = fetcher
        self._charge = charge
        self._readers: dict[int, ColumnReader] = {}
        charge(_STACK_BYTES + _RUN_BYTES * len(self.owners))

    def reader(self, layer: int) -> ColumnReader:
        reader = self._readers.get(layer)
        if reader is not None:
            return reader
        column = self._columns[layer]
        assert column is not None
        return self._readers.setdefault(layer, ColumnReader(column, self._fetcher, self._charge))

    def find(self, row: Row) -> tuple[ColumnReader, Entry] | None:
        """The column and the entry that hold a row's value."""
        for reader, _, entries in self.split(np.array([row])):
            return reader, Entry(int(entries[0]))
        return None

    def split(self, rows: Ints) -> list[tuple[ColumnReader, Where, Ints]]:
        """For each column that has values of these rows: their places among the rows, and their entries."""
        if self.is_plain:
            return [(self.reader(0), slice(0, len(rows)), rows)]
        if not self.map.count:
            return []
        runs = self.map.starts.searchsorted(rows, "right") - 1
        has_value = (runs >= 0) & (rows < self.map.ends[runs])
        entries = rows - self.map.starts[runs] + self.map.firsts[runs]
        layers = np.where(has_value, self.owners[runs], -1)
        return [(self.reader(layer), where, entries[where]) for layer, where in groups(layers) if layer >= 0]


def _is_identity(mapping: RowMap, rows: int) -> bool:
    return len(mapping.starts) == 1 and mapping.count == rows and mapping.firsts[0] == 0
