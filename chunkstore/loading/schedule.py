"""How the positions of an epoch are dealt to ranks and steps, in batches of one size."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from chunkstore.loading.order import EpochOrder

# Computing the order has a cost for each call, which is shared among several batches.
_ORDERED_AT_ONCE = 16384


class Step(NamedTuple):
    """What one rank reads in one step. Only in an epoch's last step may that be nothing."""

    positions: np.ndarray
    rows: np.ndarray
    reached: int
    """Where the epoch goes on after this step, on every rank. After the last, it is the epoch's length."""
    samples_of_all_ranks: int


@dataclass(frozen=True)
class Schedule:
    """One rank's share of an epoch of `length` positions.

    A step is the next `batch_size * world_size` positions, of which rank r takes those with
    p mod `world_size` = r. So a global batch depends on nothing but its size.
    """

    length: int
    batch_size: int
    drop_last: bool
    rank: int
    world_size: int

    def count_steps(self, start: int = 0) -> int:
        whole, rest = divmod(self.length - start, self.batch_size * self.world_size)
        if rest and not self.drop_last:
            return whole + 1
        return whole

    def count_samples(self) -> int:
        """This rank's samples in an epoch, not counting a pad."""
        stop = min(self.count_steps() * self.batch_size * self.world_size, self.length)
        return len(range(self.rank, stop, self.world_size))

    def steps(self, order: EpochOrder, start: int) -> Iterator[Step]:
        size = self.batch_size
        stride = size * self.world_size
        stop = min(start + self.count_steps(start) * stride, self.length)
        span = max(_ORDERED_AT_ONCE // size, 1) * stride
        for span_start in range(start, stop, span):
            span_stop = min(span_start + span, stop)
            first = span_start + (self.rank - span_start) % self.world_size
            positions = np.arange(first, span_stop, self.world_size, dtype=np.int64)
            rows = order.rows(positions)
            offset = 0
            for step_start in range(span_start, span_stop, stride):
                own = slice(offset, offset + size)
                offset += size
                if step_start + stride < stop:
                    yield Step(positions[own], rows[own], step_start + stride, stride)
                else:
                    yield Step(positions[own], rows[own], self.length, stop - step_start)
