"""Sets of rows, and maps from rows to the entries of a column, as runs."""

from __future__ import annotations

from typing import NewType

import numpy as np
import zstandard
from numpy.typing import NDArray

from chunkstore.format.records import damage, inflate

Ints = NDArray[np.int64]

# The ways of counting samples. Arrays of them are all `Ints`, and are named for what they count.
Index = NewType("Index", int)
"""A sample's place in a view."""
Position = NewType("Position", int)
"""A sample's place in a version."""
RowNumber = NewType("RowNumber", int)
"""A sample's permanent number, which no delete or compaction changes."""
Row = NewType("Row", int)
"""A sample's place in its segment, counting deleted samples."""
Rank = NewType("Rank", int)
"""A sample's place in its segment, not counting deleted samples."""
Entry = NewType("Entry", int)
"""A value's place in its column."""


def expand(starts: Ints, lengths: Ints) -> Ints:
    """The ranges that begin at `starts`, one after another."""
    ends = np.cumsum(lengths)
    return np.repeat(starts - (ends - lengths), lengths) + np.arange(ends[-1] if len(ends) else 0)


class RowMap:
    """Sorted, disjoint runs: the rows `starts[k]` up to `ends[k]` map to `firsts[k]` and onward.

    In a *set*, each row maps to its rank, so the map can also be followed backward.
    """

    def __init__(self, starts: Ints, ends: Ints, firsts: Ints | None = None) -> None:
        self.starts = starts
        self.ends = ends
        lengths = ends - starts
        self.count = int(lengths.sum())
        self.firsts = np.cumsum(lengths) - lengths if firsts is None else firsts

    @classmethod
    def span(cls, start: int, stop: int) -> RowMap:
        size = int(stop > start)
        return cls(np.full(size, start, np.int64), np.full(size, stop, np.int64))

    @classmethod
    def of(cls, rows: Ints, entries: Ints | None = None) -> RowMap:
        """From increasing rows, and the entry of each. Without entries, it is a set."""
        if not len(rows):
            return cls.span(0, 0)
        breaks = np.diff(rows) != 1
        if entries is not None:
            breaks |= np.diff(entries) != 1
        heads = np.flatnonzero(np.concatenate(([True], breaks)))
        starts = rows[heads].astype(np.int64)
        ends = starts + np.diff(heads, append=len(rows))
        return cls(starts, ends, None if entries is None else entries[heads].astype(np.int64))

    def rows(self) -> Ints:
        return expand(self.starts, self.ends - self.starts)

    def entries(self, rows: Ints) -> Ints:
        """What each row maps to, or -1."""
        if not self.count:
            return np.full(len(rows), -1, np.int64)
        run = self.starts.searchsorted(rows, "right") - 1
        inside = (run >= 0) & (rows < self.ends[run])
        return np.where(inside, rows - self.starts[run] + self.firsts[run], -1)

    def rows_at(self, ranks: Ints) -> Ints:
        """The members of a set that have these ranks."""
        run = self.firsts.searchsorted(ranks, "right") - 1
        return ranks - self.firsts[run] + self.starts[run]

    def row_at(self, rank: Rank) -> Row:
        return Row(int(self.rows_at(np.array([rank]))[0]))

    def count_below(self, rows: Ints) -> Ints:
        """How many members of a set are less than each of `rows`."""
        if not self.count:
            return np.zeros(len(rows), np.int64)
        run = np.maximum(self.starts.searchsorted(rows, "right") - 1, 0)
        return self.firsts[run] + np.clip(rows, self.starts[run], self.ends[run]) - self.starts[run]

    def shared(self, other: RowMap) -> Ints:
        """The rows that both have."""
        small, large = sorted((self, other), key=lambda rows: rows.count)
        rows = small.rows()
        return rows[large.entries(rows) >= 0]

    def complement(self, total: int) -> RowMap:
        starts = np.concatenate(([0], self.ends))
        ends = np.concatenate((self.starts, [total]))
        return RowMap(starts[starts < ends], ends[starts < ends])

    def deltas(self) -> Ints:
        """The stored form: for each run, the rows skipped before it, its length, and the entries skipped."""
        lengths = self.ends - self.starts
        planes = np.stack((self.starts, lengths, self.firsts))
        planes[0, 1:] -= self.ends[:-1]
        planes[2, 1:] -= (self.firsts + lengths)[:-1]
        return planes.ravel()

    def to_bytes(self) -> bytes:
        return zstandard.compress(self.deltas().astype("<i4").tobytes(), 1)

    @classmethod
    def from_deltas(cls, deltas: Ints, count: int, rows: int, entries: int | None, name: str) -> RowMap:
        """Parse `count` rows below `rows`, that map to entries below `entries`, or form a set."""
        if len(deltas) == 3 and deltas.tolist() == [0, count, 0] and 0 < count <= min(rows, entries or rows):
            return cls(deltas[:1], deltas[1:2], deltas[2:])  # The usual case: the first rows, in order.
        if len(deltas) % 3:
            raise damage(name, "holds a malformed list of rows")
        gaps, lengths, jumps = deltas.reshape(3, -1)
        ends = np.cumsum(gaps + lengths)
        lasts = np.cumsum(jumps + lengths)
        result = cls(ends - lengths, ends, lasts - lengths)
        wrong = (gaps < 0) | (lengths < 1) | (ends > rows)
        if entries is None:
            wrong |= jumps != 0
        else:
            wrong |= (lasts < lengths) | (lasts > entries)
        if wrong.any() or result.count != count:
            raise damage(name, "holds a malformed list of rows")
        return result


def inflate_deltas(data: bytes, count: int, name: str) -> Ints:
    raw = inflate(data, 12 * count, name)
    return np.frombuffer(raw, "<i4", len(raw) // 4).astype(np.int64)
