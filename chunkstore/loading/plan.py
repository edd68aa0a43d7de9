"""A loader's checked arguments, and the steps that follow from them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from chunkstore.loading.grouping import Grouping
from chunkstore.loading.order import EpochOrder, Shuffle
from chunkstore.loading.schedule import Schedule, Step
from chunkstore.loading.sources import Sources
from chunkstore.loading.state import pinned
from chunkstore.permutation import derive_key

OnError = Literal["raise", "replace", "skip"]


@dataclass(frozen=True)
class LoaderPlan:
    """It pickles, for workers and in checkpoints, so a new field needs a default."""

    mix: Sources
    schedule: Schedule
    shuffle: Shuffle
    seed: int
    block_rows: int
    prefetched: frozenset[int]
    """The sources whose blocks are fetched whole."""
    transform: Callable[[dict[str, Any]], Any] | None
    on_error: OnError
    max_errors: int
    read_ahead: int
    random_transform: Callable[[Any, np.random.Generator], Any] | None = None
    seed_globals: bool = False
    threads: int = 0
    grouping: Grouping | None = None
    """If there is one, it makes the batches, and the schedule's batch size is only a typical one."""

    def order(self, epoch: int) -> EpochOrder:
        fixed_slots = self.grouping is not None
        return EpochOrder(self.mix, self.shuffle, self.seed, epoch, self.block_rows, fixed_slots)

    def steps(self, epoch: int, start: int) -> Iterator[Step]:
        if self.grouping is None:
            return self.schedule.steps(self.order(epoch), start)
        key = derive_key("grouping", self.seed, epoch)
        return self.grouping.steps(self.schedule, self.order(epoch), self.shuffle, key, start)

    def count_steps(self, epoch: int) -> int:
        if self.grouping is None:
            return self.schedule.count_steps()
        return sum(1 for _ in self.steps(epoch, 0))

    @property
    def has_even_epochs(self) -> bool:
        """Whether every epoch is sure to have the same number of steps."""
        if self.grouping is None:
            return True
        for source, count in zip(self.mix.sources, self.mix.counts, strict=True):
            sampling = source.sampling
            draws_anew = sampling.resampled or sampling.epoch_shuffle or sampling.subsample < 1
            if count and (draws_anew or count % source.pool):
                return False
        return True

    def pins(self) -> dict[str, Any]:
        """What a state must agree on."""
        pins = pinned(self.mix, self.shuffle, self.seed, self.block_rows)
        if self.grouping is not None:
            pins |= self.grouping.pins(self.schedule.drop_last)
        return pins
