"""Sequences of numbers as runs, which cost little however many numbers they hold."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import xxhash
import zstandard

from chunkstore.format.rows import Ints, expand
from chunkstore.permutation import keyed_hash
from chunkstore.threads import lazy_property

_SKETCH_CELLS = 512
_EDGE_BITS = 44


class Runs:
    """An immutable sequence of numbers from 0 up, in any order: `lengths[k]` of them from `starts[k]` on."""

    def __init__(self, starts: Ints, lengths: Ints) -> None:
        starts, lengths = starts[lengths > 0], lengths[lengths > 0]
        heads = np.flatnonzero(starts != np.append(-1, (starts + lengths)[:-1]))
        self.starts = starts[heads]
        self.lengths = np.add.reduceat(lengths, heads)
        self.firsts = np.cumsum(self.lengths) - self.lengths
        """The index of each run's first number."""
        self._count = int(self.lengths.sum())

    @classmethod
    def of(cls, numbers: Ints) -> Runs:
        return cls(numbers, np.ones(len(numbers), np.int64))

    @classmethod
    def span(cls, start: int, stop: int) -> Runs:
        return cls(np.array([start], np.int64), np.array([stop - start], np.int64))

    @classmethod
    def join(cls, parts: Iterable[Runs]) -> Runs:
        parts = [cls.span(0, 0), *parts]
        return cls(np.concatenate([p.starts for p in parts]), np.concatenate([p.lengths for p in parts]))

    @classmethod
    def from_bytes(cls, data: bytes) -> Runs:
        planes = np.frombuffer(zstandard.decompress(data), np.uint8).reshape(8, -1)
        gaps, lengths = planes.T.copy().view("<i8").astype(np.int64).reshape(2, -1)
        return cls(np.cumsum(gaps + lengths) - lengths, lengths)

    def to_bytes(self) -> bytes:
        # The high bytes, kept together, compress to nothing.
        return zstandard.compress(self._deltas().view(np.uint8).reshape(-1, 8).T.tobytes())

    def digest(self) -> int:
        return xxhash.xxh3_64_intdigest(self._deltas().data)

    def sketch(self) -> bytes:
        """12 KiB from which `as_sketched` finds these numbers again, given a set that is much like them.

        It is an invertible Bloom table of the runs' edges, and mends about 600 runs that came or went.
        """
        table = np.zeros(3 * _SKETCH_CELLS, np.uint64)
        _toggle(table, self._edges)
        return table.astype("<u8").tobytes()

    def as_sketched(self, sketch: bytes) -> Runs | None:
        """The numbers that a sketch was made of, in increasing order, unless these differ too much."""
        table = np.frombuffer(sketch, "<u8").astype(np.uint64)
        _toggle(table, self._edges)
        found = [self._edges]
        while table.any():
            edges = (table & np.uint64((1 << _EDGE_BITS) - 1)).astype(np.int64)
            alone = np.unique(edges[(table != 0) & (table == _entries(edges))])
            if not len(alone) or len(found) > len(table):
                return None
            _toggle(table, alone)
            found.append(alone)
        edges, counts = np.unique(np.concatenate(found), return_counts=True)
        edges = edges[counts % 2 == 1]
        return Runs(edges[::2], edges[1::2] - edges[::2])

    def __len__(self) -> int:
        return self._count

    @property
    def bounds(self) -> tuple[int, int]:
        """The lowest number, and one more than the highest."""
        return (int(self._edges[0]), int(self._edges.max())) if self._count else (0, 0)

    @property
    def is_increasing(self) -> bool:
        return bool((self.starts[1:] > (self.starts + self.lengths)[:-1]).all())

    @property
    def has_repeats(self) -> bool:
        return bool((np.diff(self._edges) < 0).any())

    def numbers(self) -> Ints:
        return expand(self.starts, self.lengths)

    def at(self, indexes: Ints) -> Ints:
        run = self.firsts.searchsorted(indexes, "right") - 1
        return indexes - self.firsts[run] + self.starts[run]

    def find(self, numbers: Ints) -> Ints:
        """The index of each number, or -1. As with `within` and `without`, no number may be there twice."""
        if not self._count:
            return np.full(len(numbers), -1, np.int64)
        edge = self._edges.searchsorted(numbers, "right")
        run = self._sorter[(edge - 1) // 2]
        return np.where(edge % 2, numbers - self.starts[run] + self.firsts[run], -1)

    def picked(self, indexes: Runs) -> Runs:
        """The numbers at these indexes."""
        starts, lengths, _ = indexes._cut(self.firsts)
        return Runs(self.at(starts), lengths)

    def within(self, other: Runs) -> Runs:
        """The indexes of the numbers that the other has too."""
        _, lengths, edge = self._cut(other._edges)
        return Runs(np.cumsum(lengths) - lengths, lengths * (edge % 2))

    def without(self, other: Runs) -> Runs:
        starts, lengths, edge = self._cut(other._edges)
        return Runs(starts, lengths * (1 - edge % 2))

    @lazy_property
    def _sorter(self) -> Ints:
        return np.argsort(self.starts, kind="stable")

    @lazy_property
    def _edges(self) -> Ints:
        """The start and the end of each run, from the lowest run up."""
        return np.stack((self.starts, self.starts + self.lengths), axis=1)[self._sorter].ravel()

    def _cut(self, edges: Ints) -> tuple[Ints, Ints, Ints]:
        """The runs cut at sorted edges: each piece's start and length, and the edges up to its start."""
        ends = self.starts + self.lengths
        first = edges.searchsorted(self.starts, "right")
        counts = edges.searchsorted(ends, "left") - first + 1
        edge = expand(first, counts)
        padded = np.concatenate(([0], edges, [np.iinfo(np.int64).max]))
        starts = np.maximum(padded[edge], np.repeat(self.starts, counts))
        return starts, np.minimum(padded[edge + 1], np.repeat(ends, counts)) - starts, edge

    def _deltas(self) -> Ints:
        gaps = self.starts - np.append(0, (self.starts + self.lengths)[:-1])[: len(self.starts)]
        return np.concatenate((gaps, self.lengths)).astype("<i8")


def _entries(edges: Ints) -> np.ndarray:
    """Each edge with a check in its high bits, which shows when a cell holds that edge alone."""
    checks = (keyed_hash(edges, 0) | np.uint64(1)) << np.uint64(_EDGE_BITS)
    return checks | edges.astype(np.uint64)


def _toggle(table: np.ndarray, edges: Ints) -> None:
    """Put each edge into one cell of each third of a sketch, or take it out again."""
    entries = _entries(edges)
    for number, third in enumerate(table.reshape(3, -1), 1):
        cells = keyed_hash(edges, number) % np.uint64(len(third))
        np.bitwise_xor.at(third, cells.astype(np.intp), entries)
