"""Batches by cost and by bucket, planned a window of the epoch at a time.

The epoch is one sequence of batches, whatever the ranks. What fills no batch waits for the next window, so
only the last has short ones. Saved states depend on this order: it must not change.

Every epoch has the same number of batches: one that needs fewer splits some in its last window, as far as
they can be split. That number may rest on a survey, so an epoch that needs more is refused rather than cut
short by a trainer.
"""

from __future__ import annotations

import heapq
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice, pairwise
from typing import Any, NamedTuple

import numpy as np

from chunkstore.errors import UsageError
from chunkstore.format.rows import Ints
from chunkstore.loading.batchers import Batcher, Mark, Step
from chunkstore.loading.blocks import BlockShuffle
from chunkstore.loading.measures import Measure
from chunkstore.loading.order import FormatOneOrder, Order
from chunkstore.loading.quota import Survey, quota
from chunkstore.loading.run import Phase, TrainingRun
from chunkstore.loading.runs import Runs
from chunkstore.permutation import derive_key, keyed_hash, permute

WINDOW = 16384
# Costs within one grade, 2 or 3% wide, are shuffled as equals, so a sample's company changes with the epoch.
_GRADES_A_DOUBLING = 32
_NONE = np.empty(0, np.int64)
_SAMPLES_SURVEYED = 200_000
_MAX_SURVEYS = 16


class _Window(NamedTuple):
    """The plan of some positions, and of those that `waited` for it. A batch is indexes into `positions`."""

    span: range
    waited: Ints
    positions: Ints
    rows: Ints
    batches: list[tuple[Ints, bool]]

    @property
    def full(self) -> list[Ints]:
        return [batch for batch, is_full in self.batches if is_full]

    @property
    def short(self) -> list[Ints]:
        return [batch for batch, is_full in self.batches if not is_full]


@dataclass(frozen=True, kw_only=True)
class GroupBatcher(Batcher):
    """Batches by a loader's `cost`, `max_cost` and `bucket_by`. Its `batch_size` is only a typical one."""

    cost: Measure | None
    max_cost: float | None
    bucket_by: Measure | None
    most: int | None
    """A cap on the samples in a batch."""
    regroups = True

    def settings(self) -> dict[str, Any]:
        settings: dict[str, Any] = {"batch_size": self.most}
        if self.cost:
            settings["cost"] = self.cost.identity
        if self.bucket_by:
            settings["bucket_by"] = self.bucket_by.identity
        if self.max_cost is None:
            return settings | {"drop_last": self.drop_last}
        return settings | {"max_cost": self.max_cost}

    def stamp(self) -> int:
        return derive_key(repr([measure.stamps for measure in (self.cost, self.bucket_by) if measure]))

    def rows_in_use(self, blocks: BlockShuffle) -> int:
        # A batch by cost draws on every lane, and on a whole window.
        return min(blocks.rows_in_use(1) + WINDOW, blocks.length)

    def count_units(self, run: TrainingRun, phase: Phase, epoch: int) -> int:
        own = None if _is_regular(run, epoch) else epoch
        if own not in run.batch_counts:
            if own is None:
                run.batch_counts[own] = self._quota(run)
            else:
                batches = self._groups(run, epoch, phase.start(epoch), None)
                run.batch_counts[own] = (phase.batches if epoch == phase.epoch else 0) + sum(
                    1 for _ in batches
                )
        return run.batch_counts[own]

    def count_samples(self, run: TrainingRun, epoch: int) -> int:
        return sum(len(step.rows) for step in self.steps(run, epoch, run.phase.start(epoch)))

    def owed(self, position: int, mark: Mark | None) -> tuple[int, Ints] | None:
        if mark is None:
            return None
        planned = Runs.join([Runs.from_bytes(mark.waiting), Runs.span(mark.start, mark.stop)])
        return mark.stop, planned.without(Runs.from_bytes(mark.given)).numbers()

    def steps(self, run: TrainingRun, epoch: int, start: int, mark: Mark | None = None) -> Iterator[Step]:
        """Deal the batches from `start` on to the ranks in turn."""
        groups = self._groups(run, epoch, start, mark)
        fewest = self.world_size if self.drop_last else 1
        dealt = list(islice(groups, self.world_size))
        while len(dealt) >= fewest:
            following = list(islice(groups, self.world_size))
            reached = dealt[-1].reached if len(following) >= fewest else run.phase.stop(epoch)
            total = sum(len(group.rows) for group in dealt)
            own = dealt[self.rank] if self.rank < len(dealt) else Step(_NONE, _NONE, 0, 0)
            yield Step(own.positions, own.rows, reached, total, dealt[-1].mark)
            dealt = following

    @property
    def _drops_short(self) -> bool:
        return self.drop_last and self.max_cost is None

    def _groups(self, run: TrainingRun, epoch: int, start: int, mark: Mark | None) -> Iterator[Step]:
        """The batches, as the steps of a single rank. Without a mark, it plans all before `start` too."""
        order = run.order(epoch)
        if start == order.stop:
            return
        if isinstance(order, FormatOneOrder):
            yield from self._format_one_groups(order, start)
            return
        before = run.phase.batches if epoch == run.phase.epoch else 0
        first, waited, given = order.start, _NONE, _NONE
        if mark:
            before, first = mark.before, mark.start
            waited, given = (Runs.from_bytes(runs).numbers() for runs in (mark.waiting, mark.given))
        for window in self._windows(order, first, waited, given):
            batches = self._batches(run, order, window, before)
            # The costs may have been edited since the mark was made, so it is by sample that nothing repeats.
            is_due = ~np.isin(window.positions, given)
            reached = window.span.start - len(window.waited) + len(given)
            for number, batch in enumerate(batches, 1):
                batch = batch[is_due[batch]] if len(given) else batch
                reached += len(batch)
                if len(batch) and reached > start:
                    place = partial(_mark, window, given, batches, before, number)
                    yield Step(window.positions[batch], window.rows[batch], reached, len(batch), place)
            before += len(batches)
            given = _NONE

    def _batches(self, run: TrainingRun, order: Order, window: _Window, before: int) -> list[Ints]:
        """Those of a window, in their order. The last window makes up the epoch's number."""
        if window.span.stop < order.stop:
            return _in_turn(order, window.span, window.full)
        batches = window.full if self._drops_short else window.full + window.short
        if not _is_regular(run, order.epoch) or self._is_steady(run):
            return _in_turn(order, window.span, batches)
        told = self.count_units(run, run.phase, order.epoch)
        wanted = max(told - before, 0)
        if not self._drops_short:
            batches = _split(batches, wanted)
        if self.drop_last:
            return _in_turn(order, window.span, batches)[:wanted]
        steps, told = (-(-count // self.world_size) for count in (before + len(batches), told))
        if self.is_length_told and steps > told:
            raise UsageError(
                f"Epoch {order.epoch} needs {steps:,} steps, but len(loader), which rests on a survey of "
                f"other epochs, is {told:,}, so a trainer would leave out the rest. To leave them out, pass "
                "drop_last=True, and allow_changes=True to resume so. A longer epoch_size varies less."
            )
        return _in_turn(order, window.span, batches)

    def _windows(
        self, order: Order, start: int, waited: Ints = _NONE, given: Ints = _NONE
    ) -> Iterator[_Window]:
        while start < order.stop:
            # A window is no shorter than what waits for it, which bounds the cost of planning that again.
            count = -(-(order.stop - start) // max(WINDOW, len(waited)))
            window = self._window(order, range(start, start - (start - order.stop) // count), waited)
            yield window
            start = window.span.stop
            waited = np.setdiff1d(window.positions[np.concatenate([_NONE, *window.short])], given)

    def _window(self, order: Order, span: range, waited: Ints) -> _Window:
        positions = np.arange(span.start, span.stop, dtype=np.int64)
        if order.shuffle:
            positions = positions[np.argsort(keyed_hash(positions, derive_key(_key(order), "company")))]
        positions = np.concatenate((waited, positions))
        rows = order.rows(positions)
        costs = self.cost.costs(rows) if self.cost else np.zeros(len(rows))
        buckets = self.bucket_by.buckets(rows) if self.bucket_by else np.zeros(len(rows), np.int64)
        # A state of format 1 finishes its epoch as it began, with each such sample alone.
        if self.cost and self.max_cost and not isinstance(order, FormatOneOrder):
            self.cost.check_within(self.max_cost, rows, costs)
        return _Window(span, waited, positions, rows, _cut_by_cost(costs, buckets, self.max_cost, self.most))

    def _is_steady(self, run: TrainingRun) -> bool:
        """Whether every epoch needs as many batches."""
        return run.period == 1 and self._follows_from_samples(run)

    def _follows_from_samples(self, run: TrainingRun) -> bool:
        """Whether the number of batches is the same for any epoch of the same samples."""
        sources = run.phase.sources
        is_in_order = not run.shuffle and len(sources) == 1 and not sources[0].sampling.epoch_shuffle
        return self.max_cost is None or len(run.mix) <= WINDOW or is_in_order

    def _quota(self, run: TrainingRun) -> int:
        length, period = len(run.mix), run.period
        count = min(max(_SAMPLES_SURVEYED // max(length, 1), 1), _MAX_SURVEYS)
        # Unshuffled data may be sorted, so the surveys are spread over a pass.
        if not run.shuffle and period != 1:
            count = max(count, min(-(-run.mix.first_rows[-1] // max(length, 1)), _MAX_SURVEYS))
        gap = max(run.mix.first_rows[-1] // max(length * count, 1), 1)
        are_all = False
        if period is not None and period <= count and self._follows_from_samples(run):
            count, gap, are_all = period, 1, True
        first = run.phase.epoch + bool(run.phase.position)
        varies = (self.max_cost is not None and length > WINDOW, period != 1)
        surveys = []
        for order in map(run.regular().order, range(first, first + gap * count, gap)):
            windows = ((list(map(len, own.full)), len(own.short)) for own in self._windows(order, 0))
            surveys.append(Survey.of(windows, *varies))
        return quota(surveys, length, are_all=are_all, drops_short=self._drops_short)

    def _format_one_groups(self, order: Order, start: int) -> Iterator[Step]:
        """Windows came in a shuffled order, and nothing waited."""
        count = -(-order.stop // WINDOW)
        numbers = np.arange(count)
        if order.shuffle == "blocks":
            numbers = np.roll(numbers, _key(order) % count)
        elif order.shuffle:
            numbers = permute(numbers, count, derive_key(_key(order), "windows"))
        reached = 0
        for number in numbers.tolist():
            span = range(number * order.stop // count, (number + 1) * order.stop // count)
            if reached + len(span) <= start:
                reached += len(span)
                continue
            window = self._window(order, span, _NONE)
            for batch in _in_turn(order, span, [batch for batch, _ in window.batches]):
                reached += len(batch)
                if reached > start and not (self._drops_short and len(batch) != self.most):
                    yield Step(window.positions[batch], window.rows[batch], reached, len(batch))


def _is_regular(run: TrainingRun, epoch: int) -> bool:
    """Whether an epoch is like those after it."""
    phase = run.phase
    return epoch != phase.format_one_epoch and not (epoch == phase.epoch and phase.position)


def _key(order: Order) -> int:
    return derive_key("grouping", order.seed, order.epoch)


def _in_turn(order: Order, span: range, batches: list[Ints]) -> list[Ints]:
    if not order.shuffle:
        return sorted(map(np.sort, batches), key=lambda batch: batch[0])
    turns = permute(np.arange(len(batches)), len(batches), derive_key(_key(order), "batches", span.start))
    return [batches[turn] for turn in turns.tolist()]


def _mark(window: _Window, given: Ints, batches: list[Ints], before: int, count: int) -> Mark:
    given = np.union1d(given, window.positions[np.concatenate(batches[:count])])
    waiting = Runs.of(window.waited).to_bytes()
    return Mark(
        window.span.start, window.span.stop, waiting, Runs.of(given).to_bytes(), before, before + count
    )


def _split(batches: list[Ints], wanted: int) -> list[Ints]:
    """As many batches as are wanted, if there are the samples for them, by splitting the largest evenly."""
    pieces = [1] * len(batches)
    largest = sorted((-float(len(batch)), number) for number, batch in enumerate(batches))
    for _ in range(min(wanted, sum(map(len, batches))) - len(batches)):
        number = largest[0][1]
        pieces[number] += 1
        heapq.heapreplace(largest, (-len(batches[number]) / pieces[number], number))
    return [
        piece for batch, count in zip(batches, pieces, strict=True) for piece in np.array_split(batch, count)
    ]


def _cut_by_cost(
    costs: np.ndarray, buckets: np.ndarray, max_cost: float | None, most: int | None
) -> list[tuple[Ints, bool]]:
    """Cut each bucket into batches, from its dearest grade down, and tell of each whether it is full.

    Within a grade, samples keep their order.
    """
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
            size = _fitting(ceilings[start], max_cost, most or WINDOW)
            batches.append((ranked[start : min(start + size, stop)], start + size <= stop))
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
