"""Goes through many samples in batches of bounded size."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from chunkstore.errors import CorruptionError
from chunkstore.format.manifest import Field
from chunkstore.format.rows import Ints
from chunkstore.read.snapshot import Snapshot

T = TypeVar("T")
R = TypeVar("R")
Positions = range | Ints

_WINDOW = 16384
_LOCAL_BYTES, _LOCAL_ROWS = 1 << 20, 2048
"""Small enough that a batch is still in the processor's cache when it is used."""
_REMOTE_BYTES = 16 << 20
_AHEAD = 3


def as_array(rows: Positions) -> Ints:
    return np.arange(rows.start, rows.stop, rows.step) if isinstance(rows, range) else rows


def pick_rows(rows: Positions, indexes: Ints) -> Ints:
    """`as_array(rows)[indexes]`, without spelling out a range."""
    return rows.start + rows.step * indexes if isinstance(rows, range) else rows[indexes]


def cut_by_size(sizes: Ints, budget: int, most: int) -> Iterator[slice]:
    """Consecutive slices of at most `most` items that stay within the budget, or hold one item."""
    ends, start = sizes.cumsum(), 0
    while start < len(sizes):
        stop = int(ends.searchsorted(ends[start] - sizes[start] + budget, "right"))
        stop = min(max(stop, start + 1), start + most)
        yield slice(start, stop)
        start = stop


def cut_batches(snapshot: Snapshot, rows: Positions, fields: Sequence[Field]) -> Iterator[Ints]:
    budget, most = (_REMOTE_BYTES, _WINDOW) if snapshot.storage.remote else (_LOCAL_BYTES, _LOCAL_ROWS)
    start, window = 0, 256
    while start < len(rows):
        positions = as_array(rows[start : start + window])
        start, window = start + window, min(8 * window, _WINDOW)
        try:
            sizes = np.maximum(snapshot.sizes(positions, fields), 0).sum(axis=0)
        except CorruptionError:
            # The read of the first sample that the damage touches will report it.
            sizes = np.full(len(positions), budget)
        yield from (positions[part] for part in cut_by_size(sizes, budget, most))


def read_ahead(read: Callable[[T], R], items: Iterable[T], enabled: bool) -> Iterator[R]:
    """`map(read, items)`, with the next few under way in threads if `enabled`."""
    if not enabled:
        yield from map(read, items)
        return
    pool = ThreadPoolExecutor(_AHEAD, "chunkstore-read")
    pending: deque[Future[R]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(read, item))
            if len(pending) > _AHEAD:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
