"""A loader's checked arguments, and the steps that follow from them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from chunkstore.loading.batchers import Batcher, Step
from chunkstore.loading.order import EpochOrder, Shuffle
from chunkstore.loading.sources import Sources
from chunkstore.loading.state import pinned

OnError = Literal["raise", "replace", "skip"]


@dataclass(frozen=True)
class LoaderPlan:
    """All that a worker needs to make any batch of any epoch."""

    mix: Sources
    batcher: Batcher
    shuffle: Shuffle
    seed: int
    block_rows: int
    transform: Callable[[dict[str, Any]], Any] | None
    on_error: OnError
    max_errors: int
    read_ahead: int
    random_transform: Callable[[Any, np.random.Generator], Any] | None
    seed_globals: bool
    threads: int
    prefetched: frozenset[int] = frozenset()
    """The sources whose blocks are fetched whole."""

    def order(self, epoch: int) -> EpochOrder:
        return EpochOrder(self.mix, self.shuffle, self.seed, epoch, self.block_rows, self.batcher.regroups)

    def steps(self, epoch: int, start: int) -> Iterator[Step]:
        return self.batcher.steps(self.order(epoch), start)

    @property
    def has_even_epochs(self) -> bool:
        """Whether every epoch is sure to have the same number of steps."""
        if not self.batcher.regroups:
            return True
        for source, count in zip(self.mix.sources, self.mix.counts, strict=True):
            sampling = source.sampling
            draws_anew = sampling.resampled or sampling.epoch_shuffle or sampling.subsample < 1
            if count and (draws_anew or count % source.pool):
                return False
        return True

    def pins(self) -> dict[str, Any]:
        """What a state must agree on."""
        return pinned(self.mix, self.shuffle, self.seed, self.block_rows) | self.batcher.pins()
