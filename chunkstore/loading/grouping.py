"""Batches by cost and by bucket, planned a window of the epoch at a time.

The epoch is one sequence of batches, whatever the ranks. A place in it is the number of samples before it, so
a resume plans only the window that it lands in. Saved states depend on this order: it must not change.

A window holds the same slots in every epoch, and its batches' sizes depend only on its costs and buckets. So
epochs of the same samples have the same number of steps, which Lightning and Trainer ask for only once.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice, pairwise
from typing import Any

import numpy as np

from chunkstore.loading.batchers import Batcher, Step
from chunkstore.loading.blocks import BlockShuffle
from chunkstore.loading.measures import Measure
from chunkstore.loading.order import EpochOrder, Shuffle
from chunkstore.permutation import derive_key, keyed_hash, permute

WINDOW = 16384
# Costs within one grade, 2 or 3% wide, are shuffled as equals, so a sample's company changes with the epoch.
_GRADES_A_DOUBLING = 32
_NOTHING = Step(np.empty(0, np.int64), np.empty(0, np.int64), 0, 0)


@dataclass(frozen=True, kw_only=True)
class GroupBatcher(Batcher):
    """Batches by a loader's `cost`, `max_cost` and `bucket_by`. Its `batch_size` is only a typical one."""

    cost: Measure | None
    max_cost: float | None
    bucket_by: Measure | None
    most: int | None
    """A cap on the samples in a batch."""
    warned: set[str] = field(default_factory=set, compare=False)
    regroups = True

    def pins(self) -> dict[str, Any]:
        pins: dict[str, Any] = {"batch_size": self.most}
        if self.cost:
            pins["cost"] = self.cost.identity
        if self.bucket_by:
            pins["bucket_by"] = self.bucket_by.identity
        if self.max_cost is None:
            return pins | {"drop_last": self.drop_last}
        return pins | {"max_cost": self.max_cost}

    def rows_in_use(self, blocks: BlockShuffle) -> int:
        # A batch by cost draws on every lane, and on a whole window.
        return min(blocks.rows_in_use(1) + WINDOW, self.length)

    def count_steps(self, order: EpochOrder, start: int = 0) -> int:
        return sum(1 for _ in self.steps(order, start))

    def count_samples(self, order: EpochOrder) -> int:
        return sum(len(step.rows) for step in self.steps(order, 0))

    def steps(self, order: EpochOrder, start: int) -> Iterator[Step]:
        """Deal the batches from `start` on to the ranks in turn."""
        groups = self._groups(order, start)
        fewest = self.world_size if self.drop_last else 1
        dealt = list(islice(groups, self.world_size))
        while len(dealt) >= fewest:
            following = list(islice(groups, self.world_size))
            reached = dealt[-1].reached if len(following) >= fewest else self.length
            total = sum(len(group.rows) for group in dealt)
            own = dealt[self.rank] if self.rank < len(dealt) else _NOTHING
            yield Step(own.positions, own.rows, reached, total)
            dealt = following

    def _groups(self, order: EpochOrder, start: int) -> Iterator[Step]:
        """The sequence of batches, as the steps of a single rank."""
        shuffle = order.shuffle
        key = derive_key("grouping", order.seed, order.epoch)
        full_only = self.drop_last and self.max_cost is None
        window_start = 0
        for window in _windows(self.length, shuffle, key):
            reached = window_start
            window_start += len(window)
            if window_start <= start:
                continue
            positions = np.arange(window.start, window.stop, dtype=np.int64)
            if shuffle:
                positions = positions[np.argsort(keyed_hash(positions, derive_key(key, "company")))]
            rows = order.rows(positions)
            batches = self._cut(rows)
            if shuffle:
                turns = permute(
                    np.arange(len(batches)), len(batches), derive_key(key, "batches", window.start)
                )
                batches = [batches[turn] for turn in turns.tolist()]
            else:
                batches = sorted(map(np.sort, batches), key=lambda batch: batch[0])
            for batch in batches:
                reached += len(batch)
                if reached > start and not (full_only and len(batch) != self.most):
                    yield Step(positions[batch], rows[batch], reached, len(batch))

    def _cut(self, rows: np.ndarray) -> list[np.ndarray]:
        """One window's batches, as indexes into `rows`."""
        costs = self.cost.costs(rows) if self.cost else np.zeros(len(rows))
        buckets = self.bucket_by.buckets(rows) if self.bucket_by else np.zeros(len(rows), np.int64)
        self._warn_of_oversize(costs)
        return _cut_by_cost(costs, buckets, self.max_cost, self.most)

    def _warn_of_oversize(self, costs: np.ndarray) -> None:
        if self.max_cost is None or self.warned:
            return
        largest = costs.max(where=np.isfinite(costs), initial=0)
        if largest > self.max_cost:
            self.warned.add("max_cost")
            warnings.warn(
                f"A sample costs {largest:g}, which is over max_cost={self.max_cost:g}. Each such sample "
                "comes in a batch of its own. Raise max_cost, or leave them out with filter or subset.",
                stacklevel=2,
            )


def _windows(length: int, shuffle: Shuffle, key: int) -> Iterator[range]:
    """Nearly equal ranges of positions, in the order in which this epoch takes them."""
    count = -(-length // WINDOW)
    numbers = np.arange(count)
    if count and shuffle == "blocks":
        # Neighbouring windows share blocks, which must be used up while they are in the cache.
        numbers = np.roll(numbers, key % count)
    elif count and shuffle:
        numbers = permute(numbers, count, derive_key(key, "windows"))
    for number in numbers.tolist():
        yield range(number * length // count, (number + 1) * length // count)


def _cut_by_cost(
    costs: np.ndarray, buckets: np.ndarray, max_cost: float | None, most: int | None
) -> list[np.ndarray]:
    """Cut each bucket into batches, from its dearest grade down. Within a grade, samples keep their order."""
    grades = _grades(costs)
    ranked = np.lexsort((-grades, buckets))
    starts_bucket = np.append(True, buckets[ranked][1:] != buckets[ranked][:-1])
    starts_grade = starts_bucket | np.append(True, grades[ranked][1:] != grades[ranked][:-1])
    # Each sample counts as the dearest of its grade, so their order within it changes no batch's size.
    dearest = np.maximum.reduceat(costs[ranked], np.flatnonzero(starts_grade))
    ceilings = dearest[np.cumsum(starts_grade) - 1].tolist()
    batches = []
    for start, stop in pairwise([*np.flatnonzero(starts_bucket).tolist(), len(costs)]):
        while start < stop:
            size = _fitting(ceilings[start], max_cost, min(most or len(costs), stop - start))
            batches.append(ranked[start : start + size])
            start += size
    return batches


def _grades(costs: np.ndarray) -> np.ndarray:
    """They rise with the cost. Unlike a logarithm, `frexp` is exact on every machine."""
    fractions, exponents = np.frexp(costs)
    grades = (exponents + 2 * fractions) * _GRADES_A_DOUBLING
    return np.where(costs > 0, np.floor(grades), -np.inf)


def _fitting(cost: float, max_cost: float | None, most: int) -> int:
    """How many samples of this cost go in one batch."""
    if cost == np.inf:
        return 1
    if max_cost is None or cost * most <= max_cost:
        return most
    size = int(max_cost / cost)
    if size * cost > max_cost:
        size -= 1
    return max(size, 1)
