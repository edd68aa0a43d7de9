"""Batchers: the ways to cut the order of an epoch into steps, and deal them to the ranks."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from chunkstore.format.records import Record
from chunkstore.format.rows import Ints
from chunkstore.loading.blocks import BlockShuffle
from chunkstore.loading.run import Phase, TrainingRun

# Computing the order has a cost for each call, which is shared among several batches.
_ORDERED_AT_ONCE = 16384


class Mark(Record, frozen=True):
    """A place among batches that are planned a window of positions at a time.

    Attributes:
        start, stop: The window.
        waiting: The earlier positions that were in no batch yet, as `Runs`.
        given: Those of both that have been given since.
        before, batches: The epoch's batches before the window, and up to this place.
    """

    start: int
    stop: int
    waiting: bytes
    given: bytes
    before: int
    batches: int


class Pace(Record, frozen=True):
    """The size of a run's steps, from a place on. If batches vary in size, it counts batches as samples."""

    epoch: int
    start: int
    batch_size: int
    world_size: int


class Step(NamedTuple):
    """What one rank reads in one step. Only in an epoch's last step may that be nothing."""

    positions: np.ndarray
    rows: np.ndarray
    reached: int
    """Where the epoch goes on after this step, on every rank. After the last, it is the epoch's length."""
    samples_of_all_ranks: int
    mark: Callable[[], Mark] | None = None
    """Tells more of that place, where the position is not enough."""

    def parts(self, size: int) -> Iterator[Step]:
        """The step cut into steps of `size` samples."""
        for start in range(0, len(self.rows), size):
            own = slice(start, start + size)
            yield self._replace(positions=self.positions[own], rows=self.rows[own])


@dataclass(frozen=True)
class Batcher:
    """One rank's share of an epoch, in batches of one size. A subclass cuts otherwise.

    A step is the next `batch_size * world_size` positions, of which rank r takes those with
    p mod `world_size` = r. So a global batch depends on nothing but its size.
    """

    batch_size: int
    drop_last: bool
    rank: int = 0
    world_size: int = 1
    is_length_told: bool = False
    """Whether someone has asked for `len`, and so may end each epoch there."""
    regroups: ClassVar[bool] = False
    """Whether it chooses which samples share a batch, so that not any sample may take another's place."""

    @property
    def units(self) -> int:
        """How many of the units of `count_units` a rank takes in a step."""
        return 1 if self.regroups else self.batch_size

    def settings(self) -> dict[str, Any]:
        """Those that decide the order."""
        return {}

    def stamp(self) -> int:
        """It changes when the fields that decide the batches are edited."""
        return 0

    def rows_in_use(self, blocks: BlockShuffle) -> int:
        """The most rows of these blocks that this rank has fetched and may still need."""
        return blocks.rows_in_use(self.world_size)

    def count_units(self, run: TrainingRun, phase: Phase, epoch: int) -> int:
        """What an epoch deals to the ranks: samples, or batches if it regroups. `phase` ends the epoch."""
        return phase.stop(epoch)

    def count_steps(self, run: TrainingRun, epoch: int) -> int:
        whole, rest = divmod(self.count_units(run, run.phase, epoch), self.units * self.world_size)
        return whole + bool(rest and not self.drop_last)

    def count_samples(self, run: TrainingRun, epoch: int) -> int:
        """This rank's samples in an epoch, not counting a pad."""
        stop = min(self.count_steps(run, epoch) * self.batch_size * self.world_size, run.phase.stop(epoch))
        return len(range(self.rank, stop, self.world_size))

    def owed(self, position: int, mark: Mark | None) -> tuple[int, Ints] | None:
        """The position before which all has been given, but for some others; `None` if that is not known."""
        return position, np.empty(0, np.int64)

    def steps(self, run: TrainingRun, epoch: int, start: int, mark: Mark | None = None) -> Iterator[Step]:
        order = run.order(epoch)
        size = self.batch_size
        stride = size * self.world_size
        stop = order.stop - (order.stop - start) % stride * self.drop_last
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
                    yield Step(positions[own], rows[own], order.stop, stop - step_start)
