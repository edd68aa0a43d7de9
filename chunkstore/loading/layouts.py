"""Which pieces of which documents each packed row holds, from their lengths alone.

Saved states depend on these layouts, so they must not change between releases.
"""

from __future__ import annotations

from bisect import bisect_left, insort
from typing import NamedTuple

import numpy as np

from chunkstore.format.rows import Ints, expand
from chunkstore.permutation import derive_key, permute

_MAX_SHUFFLED = 1 << 20


class Spans(NamedTuple):
    """The pieces of some rows, in order."""

    owners: Ints
    """Each one's row, as an index among those that were asked for."""
    documents: Ints
    starts: Ints
    stops: Ints
    lengths: Ints
    """Of the whole documents."""

    def only(self, mask: np.ndarray) -> Spans:
        return self if mask.all() else Spans(*(column[mask] for column in self))


class _DocumentOrder:
    """The view's order, or a seed's. To stay quick, that shuffles at most a million groups of neighbours, and
    then takes the first of each group, the second of each, and so on."""

    def __init__(self, count: int, seed: int | None) -> None:
        self._width = max(-(-count // _MAX_SHUFFLED), 1)
        groups = 0 if seed is None else count // self._width
        self._groups = permute(np.arange(groups), groups, derive_key("documents", seed or 0))

    def documents(self, places: Ints) -> Ints:
        if not len(self._groups):
            return places
        turn, group = np.divmod(places, len(self._groups))
        return np.where(turn < self._width, self._groups[group] * self._width + turn, places)

    def arrange(self, lengths: np.ndarray, out: np.ndarray) -> None:
        shuffled = len(self._groups) * self._width
        by_group = lengths[:shuffled].reshape(-1, self._width)
        by_turn = out[:shuffled].reshape(self._width, -1)
        for start in range(0, len(self._groups), 4096):
            by_turn[:, start : start + 4096] = by_group[self._groups[start : start + 4096]].T
        out[shuffled:] = lengths[shuffled:]


class EndToEnd:
    """The documents end to end, cut every `length` tokens."""

    def __init__(self, lengths: np.ndarray, length: int, seed: int | None) -> None:
        self._length = length
        self._order = _DocumentOrder(len(lengths), seed)
        self._bounds = np.zeros(len(lengths) + 1, np.int64)
        self._order.arrange(lengths, self._bounds[1:])
        np.cumsum(self._bounds, out=self._bounds)

    def __len__(self) -> int:
        return -(-int(self._bounds[-1]) // self._length)

    def spans(self, rows: Ints) -> Spans:
        low = rows * self._length
        high = np.minimum(low + self._length, self._bounds[-1])
        first = self._bounds.searchsorted(low, "right") - 1
        counts = self._bounds.searchsorted(high, "left") - first
        places = expand(first, counts)
        owners = np.repeat(np.arange(len(rows)), counts)
        origins = self._bounds[places]
        lengths = self._bounds[places + 1] - origins
        starts = np.maximum(low[owners] - origins, 0)
        stops = np.minimum(high[owners] - origins, lengths)
        return Spans(owners, self._order.documents(places), starts, stops, lengths).only(lengths > 0)


class _Rows(NamedTuple):
    """Consecutive rows that hold documents of the same lengths."""

    free: int
    first: int
    size: int
    slots: tuple[tuple[int, int, int], ...]
    """For each length: that, how many a row has, and the rank by length of the first, less row times that."""


class Fitted:
    """Whole documents, longest first, each in the fullest row that has room. The rows come in no order."""

    def __init__(self, lengths: np.ndarray, length: int, seed: int | None) -> None:
        self._order = _DocumentOrder(len(lengths), seed)
        self._key = derive_key("rows", seed or 0)
        arranged = np.empty(len(lengths), np.min_scalar_type(length))
        self._order.arrange(lengths, arranged)
        kinds = sorted(_best_fit(np.bincount(arranged).tolist(), length), key=lambda rows: rows.first)
        self._ranked = np.argsort(arranged, kind="stable")
        self._count = sum(rows.size for rows in kinds)
        self._firsts = np.array([rows.first for rows in kinds], np.int64)
        self._slot_counts = np.array([len(rows.slots) for rows in kinds], np.int64)
        self._slot_starts = np.cumsum(self._slot_counts) - self._slot_counts
        self._slots = np.array([slot for rows in kinds for slot in rows.slots], np.int64).reshape(-1, 3)

    def __len__(self) -> int:
        return self._count

    def spans(self, rows: Ints) -> Spans:
        rows = permute(rows, self._count, self._key)
        kind = self._firsts.searchsorted(rows, "right") - 1
        lengths, each, ranks = self._slots[expand(self._slot_starts[kind], self._slot_counts[kind])].T
        owners = np.repeat(np.arange(len(rows)), self._slot_counts[kind])
        documents = self._order.documents(self._ranked[expand(ranks + rows[owners] * each, each)])
        lengths = np.repeat(lengths, each)
        return Spans(np.repeat(owners, each), documents, np.zeros_like(lengths), lengths, lengths)


def _best_fit(histogram: list[int], length: int) -> list[_Rows]:
    """It fills many like rows in one step, so its time does not grow with the number of documents."""
    end = sum(histogram)
    kinds = [_Rows(length, 0, end, ())]
    for size in range(len(histogram) - 1, 0, -1):
        left = histogram[size]
        while left:
            rows = kinds.pop(bisect_left(kinds, (size,)))
            each = min(rows.free // size, left)
            filled = min(rows.size, left // each)
            slot = (size, each, end - left - rows.first * each)
            insort(kinds, _Rows(rows.free - each * size, rows.first, filled, (*rows.slots, slot)))
            if filled < rows.size:
                insort(kinds, rows._replace(first=rows.first + filled, size=rows.size - filled))
            left -= filled * each
        end -= histogram[size]
    return [rows for rows in kinds if rows.slots]
