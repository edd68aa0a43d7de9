"""Goes through many samples in batches of bounded size."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import numpy as np

from chunkstore.errors import CorruptionError
from chunkstore.format.manifest import Field
from chunkstore.format.rows import Ints
from chunkstore.read.snapshot import Snapshot
from chunkstore.threads import ordered_map

T = TypeVar("T")
R = TypeVar("R")
Positions = range | Ints

_FIRST_WINDOW = 256
_MAX_WINDOW = 16384
"""Sizes are looked up for a window of samples at a time. It starts small, so that a first batch is quick."""
_LOCAL_BYTES = 1 << 20
"""Small enough that a batch is still in the processor's cache when it is used."""
_LOCAL_SAMPLES = 2048
_REMOTE_BYTES = 16 << 20
_AHEAD = 3


def as_array(rows: Positions) -> Ints:
    if isinstance(rows, range):
        return np.arange(rows.start, rows.stop, rows.step)
    return rows


def pick_rows(rows: Positions, indexes: Ints) -> Ints:
    """`as_array(rows)[indexes]`, without spelling out a range."""
    if isinstance(rows, range):
        return rows.start + rows.step * indexes
    return rows[indexes]


def cut_by_size(sizes: Ints, budget: int, most: int) -> Iterator[slice]:
    """Consecutive slices of at most `most` items that stay within the budget, or hold one item."""
    ends = sizes.cumsum()
    start = 0
    while start < len(sizes):
        before = ends[start] - sizes[start]
        fitting = int(ends.searchsorted(before + budget, "right")) - start
        stop = start + min(max(fitting, 1), most)
        yield slice(start, stop)
        start = stop


def cut_batches(snapshot: Snapshot, rows: Positions, fields: Sequence[Field]) -> Iterator[Ints]:
    """The positions, in batches whose values of these fields suit one read from the store."""
    if snapshot.remote:
        budget = _REMOTE_BYTES
        most = _MAX_WINDOW
    else:
        budget = _LOCAL_BYTES
        most = _LOCAL_SAMPLES
    start = 0
    window = _FIRST_WINDOW
    while start < len(rows):
        positions = as_array(rows[start : start + window])
        try:
            sizes = np.maximum(snapshot.sizes(positions, fields), 0).sum(axis=0)
        except CorruptionError:
            # The read of the first sample that the damage touches will report it.
            sizes = np.full(len(positions), budget)
        for part in cut_by_size(sizes, budget, most):
            yield positions[part]
        start += window
        window = min(8 * window, _MAX_WINDOW)


def read_ahead(read: Callable[[T], R], items: Iterable[T], enabled: bool) -> Iterator[R]:
    """`map(read, items)`, with the next few under way in threads if `enabled`."""
    return ordered_map(read, items, _AHEAD if enabled else 0, _AHEAD + 1)
