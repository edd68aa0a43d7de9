"""Batchers: the ways to cut the order of an epoch into steps, and deal them to the ranks."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from chunkstore.loading.blocks import BlockShuffle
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

    def parts(self, size: int) -> Iterator[Step]:
        """The step cut into steps of `size` samples."""
        for start in range(0, len(self.rows), size):
            own = slice(start, start + size)
            yield self._replace(positions=self.positions[own], rows=self.rows[own])


@dataclass(frozen=True)
class Batcher:
    """One rank's share of an epoch of `length` positions, in batches of one size. A subclass cuts otherwise.

    A step is the next `batch_size * world_size` positions, of which rank r takes those with
    p mod `world_size` = r. So a global batch depends on nothing but its size.
    """

    length: int
    batch_size: int
    drop_last: bool
    rank: int = 0
    world_size: int = 1
    regroups: ClassVar[bool] = False
    """Whether it chooses which samples share a batch, so that not any sample may take another's place."""

    def pins(self) -> dict[str, Any]:
        """What a state must agree on, beside the order."""
        return {}

    def rows_in_use(self, blocks: BlockShuffle) -> int:
        """The most rows of these blocks that this rank has fetched and may still need."""
        return blocks.rows_in_use(self.world_size)

    def count_steps(self, order: EpochOrder, start: int = 0) -> int:
        whole, rest = divmod(self.length - start, self.batch_size * self.world_size)
        return whole + bool(rest and not self.drop_last)

    def count_samples(self, order: EpochOrder) -> int:
        """This rank's samples in an epoch, not counting a pad."""
        stop = min(self.count_steps(order) * self.batch_size * self.world_size, self.length)
        return len(range(self.rank, stop, self.world_size))

    def steps(self, order: EpochOrder, start: int) -> Iterator[Step]:
        size = self.batch_size
        stride = size * self.world_size
        stop = min(start + self.count_steps(order, start) * stride, self.length)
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
