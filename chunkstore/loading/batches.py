"""Reading one rank's batches of one epoch: read-ahead, threads, transforms, pads and error policies."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext, suppress
from itertools import chain, islice
from typing import Any, NamedTuple, TypeVar

import numpy as np

from chunkstore.errors import ChunkstoreError, DecodeError
from chunkstore.loading.measures import SAMPLE_ERRORS
from chunkstore.loading.plan import LoaderPlan
from chunkstore.loading.prefetch import BlockPrefetcher
from chunkstore.loading.randomness import generator_for, globals_kept, seed_globals_for
from chunkstore.loading.schedule import Step

Task = TypeVar("Task")
Result = TypeVar("Result")

# Released pickles of loaders name it so.
Plan = LoaderPlan

# Reading has a cost for each call, which is shared among several batches.
_MAX_READ_AT_ONCE = 2048
_READ_SECONDS = 0.002
_READ_THREADS = 4
_ASKED_AHEAD = 2
_DECODED_AT_ONCE = 4


class BadSample(NamedTuple):
    """Why a sample failed. It holds no exception, since a transform's may not pickle."""

    kind: type[ChunkstoreError]
    message: str


class Delivery(NamedTuple):
    """One step's batch, with what the loader must note as it hands that over."""

    batch: Any
    reached: int
    samples_of_all_ranks: int
    failures: tuple[BadSample, ...] = ()
    padded: bool = False


def too_many_errors(limit: int, last: BadSample) -> ChunkstoreError:
    return last.kind(
        f"More than max_errors={limit} samples failed in this epoch. Mend or delete them, or raise "
        f"max_errors. The last: {last.message}"
    )


class EpochReader:
    """Turns steps of one epoch into deliveries. One thread calls it, and it owns any threads that it starts.

    An "outcome" is a transformed sample or, unless the policy is to raise, a `BadSample`.
    """

    def __init__(self, plan: LoaderPlan, epoch: int) -> None:
        self._plan = plan
        self._epoch = epoch
        self._order = plan.order(epoch)
        self._prefetcher = BlockPrefetcher(plan.mix, self._order, plan.prefetched)
        self._transforms = plan.transform is not None or plan.random_transform is not None

    def deliveries(self, start: int) -> Iterator[Delivery]:
        """Every step from position `start` on."""
        steps = self._plan.steps(self._epoch, start)
        if self._plan.threads:
            return self._read_in_threads(steps)
        if self._plan.read_ahead:
            return self._read_ahead(steps)
        return self._read_inline(steps)

    def delivery(self, step: Step) -> Delivery:
        """One step, whose samples the threads share."""
        threads = min(self._plan.threads, len(step.rows))
        if threads < 2:
            return self._settle(step, self._prepare(step))
        parts = [
            step._replace(positions=step.positions[own], rows=step.rows[own])
            for own in np.array_split(np.arange(len(step.rows)), threads)
        ]
        with ThreadPoolExecutor(threads, "chunkstore-loader") as pool:
            outcomes = list(chain.from_iterable(pool.map(self._prepare, parts)))
        return self._settle(step, outcomes)

    def _read_inline(self, steps: Iterator[Step]) -> Iterator[Delivery]:
        """Read in the caller's thread: as many batches at once as take a few milliseconds."""
        most = max(1, _MAX_READ_AT_ONCE // self._plan.schedule.batch_size)
        count = 1
        wanted = 1  # Asking for a step reads its index pages, and the first batch must not wait for others'.
        asked: list[Step] = []
        while True:
            fresh = list(islice(steps, max(wanted - len(asked), 0)))
            if fresh:
                self._plan.mix.ask_ahead(np.concatenate([step.rows for step in fresh]))
            asked += fresh
            if not asked:
                return
            run = asked[:count]
            del asked[:count]
            began = time.perf_counter()
            samples = self._read(run)
            seconds = time.perf_counter() - began
            if seconds < _READ_SECONDS:
                count = min(2 * count, most)
            elif seconds > 4 * _READ_SECONDS:
                count = max(count // 2, 1)
            # A cold local disk is kept busy with the steps after the next read's.
            wanted = count + max(count, _ASKED_AHEAD)
            yield from self._cut(run, samples)
            del samples

    def _read_ahead(self, steps: Iterator[Step]) -> Iterator[Delivery]:
        """Keep a few reads going in threads. The first is of one batch, so that it comes soon."""
        threads = min(self._plan.read_ahead, _READ_THREADS)

        def runs() -> Iterator[list[Step]]:
            run = list(islice(steps, 1))
            while run:
                yield run
                run = list(islice(steps, self._plan.read_ahead // threads))

        for run, samples in _in_order(self._read, runs(), threads, threads + 1):
            yield from self._cut(run, samples)

    def _read_in_threads(self, steps: Iterator[Step]) -> Iterator[Delivery]:
        """Each thread reads, decodes and transforms a whole batch."""

        def asked_for() -> Iterator[Step]:
            for step in steps:
                self._plan.mix.ask_ahead(step.rows)
                yield step

        threads = self._plan.threads
        prepare = self._prepare
        if self._transforms and self._plan.mix.decodes_locally:
            prepare = self._prepare_in_parts
        for step, outcomes in _in_order(prepare, asked_for(), threads, 2 * threads):
            yield self._settle(step, outcomes)

    def _read(self, run: list[Step]) -> list[Any] | None:
        """The samples of these steps, or `None` if one is bad."""
        rows = np.concatenate([step.rows for step in run])
        if not len(rows):
            return []
        if self._plan.prefetched:
            # Damage in a block is reported by the read of the sample that it touches.
            with suppress(*SAMPLE_ERRORS):
                self._prefetcher.fetch(np.concatenate([step.positions for step in run]))
        try:
            return self._plan.mix.take(rows)
        except SAMPLE_ERRORS:
            return None

    def _cut(self, run: list[Step], samples: list[Any] | None) -> Iterator[Delivery]:
        """Cut what was read into batches. After a bad sample, read again in halves to find its step."""
        if samples is None and len(run) == 1:
            yield self._settle(run[0], self._outcomes(run[0], None))
        elif samples is None:
            middle = len(run) // 2
            for half in (run[:middle], run[middle:]):
                yield from self._cut(half, self._read(half))
        else:
            start = 0
            for step in run:
                batch = samples[start : start + len(step.rows)]
                start += len(batch)
                if batch and not self._transforms:
                    yield Delivery(batch, step.reached, step.samples_of_all_ranks)
                else:
                    yield self._settle(step, self._outcomes(step, batch))

    def _prepare(self, step: Step) -> list[Any]:
        return self._outcomes(step, self._read([step]))

    def _prepare_in_parts(self, step: Step) -> list[Any]:
        """A transform often shrinks a decoded sample, whose memory then serves the next one."""
        outcomes = []
        for start in range(0, len(step.rows), _DECODED_AT_ONCE):
            own = slice(start, start + _DECODED_AT_ONCE)
            outcomes += self._prepare(step._replace(positions=step.positions[own], rows=step.rows[own]))
        return outcomes

    def _outcomes(self, step: Step, samples: list[Any] | None) -> list[Any]:
        """Without `samples`, it reads them one by one."""
        positions = step.positions.tolist()
        if samples is None:
            return list(map(self._outcome_of_row, step.rows.tolist(), positions))
        with globals_kept() if self._plan.seed_globals else nullcontext():
            return list(map(self._transform, samples, positions))

    def _outcome_of_row(self, row: int, position: int, pad: bool = False) -> Any:
        try:
            (sample,) = self._plan.mix.take(np.array([row], np.int64))
        except SAMPLE_ERRORS as error:
            if self._plan.on_error == "raise":
                raise
            return BadSample(type(error), str(error))
        if pad:
            sample["__pad__"] = True
        with globals_kept() if self._plan.seed_globals else nullcontext():
            outcome = self._transform(sample, position)
        if pad and isinstance(outcome, dict):
            outcome["__pad__"] = True
        return outcome

    def _transform(self, sample: Any, position: int) -> Any:
        plan = self._plan
        key = sample["__key__"]
        if plan.seed_globals:
            seed_globals_for(plan.seed, self._epoch, position)
        try:
            if plan.transform is not None:
                sample = plan.transform(sample)
            if plan.random_transform is not None:
                sample = plan.random_transform(sample, generator_for(plan.seed, self._epoch, position))
        except Exception as error:
            if plan.on_error == "raise":
                error.add_note(f"The loader's transform failed on sample {key!r}.")
                raise
            return BadSample(DecodeError, f"The transform failed on sample {key!r}: {error!r}")
        return sample

    def _settle(self, step: Step, outcomes: list[Any]) -> Delivery:
        """Apply the error policy, and pad a batch that would be empty."""
        failures: list[BadSample] = []
        batch = []
        for number, outcome in enumerate(outcomes):
            if not isinstance(outcome, BadSample):
                batch.append(outcome)
                continue
            failures.append(outcome)
            if self._plan.on_error == "replace":
                batch += self._replacement(step, number, outcomes, failures)
        padded = not batch
        if padded:
            batch = [self._pad(step, failures)]
        return Delivery(batch, step.reached, step.samples_of_all_ranks, tuple(failures), padded)

    def _replacement(
        self, step: Step, number: int, outcomes: list[Any], failures: list[BadSample]
    ) -> list[Any]:
        """One sample for the place of the step's bad one, or none if no other fits there."""
        position = int(step.positions[number])
        if self._plan.grouping is None:
            return [self._stand_in(position, failures)]
        # Only a sample of the same batch is sure to fit its bucket and its budget.
        for row, outcome in zip(step.rows.tolist(), outcomes, strict=True):
            if not isinstance(outcome, BadSample):
                repeat = self._outcome_of_row(row, position)
                if not isinstance(repeat, BadSample):
                    return [repeat]
        return []

    def _pad(self, step: Step, failures: list[BadSample]) -> Any:
        if failures:
            return self._stand_in(int(step.positions[0]), failures, pad=True)
        position = self._plan.schedule.rank % self._plan.schedule.length
        outcome = self._outcome_of_row(self._row_at(position), position, pad=True)
        if not isinstance(outcome, BadSample):
            return outcome
        failures.append(outcome)
        return self._stand_in(position, failures, pad=True)

    def _stand_in(self, position: int, failures: list[BadSample], pad: bool = False) -> Any:
        """The first good sample of those that may take this position. It adds the bad ones to `failures`."""
        limit = self._plan.max_errors
        for row in self._order.stand_ins(position, self._row_at(position)):
            if len(failures) > limit:
                break
            outcome = self._outcome_of_row(row, position, pad)
            if not isinstance(outcome, BadSample):
                return outcome
            failures.append(outcome)
        if len(failures) > limit:
            raise too_many_errors(limit, failures[-1])
        raise failures[-1].kind(f"Every sample of the dataset fails. The last: {failures[-1].message}")

    def _row_at(self, position: int) -> int:
        return int(self._order.rows(np.array([position], np.int64))[0])


def _in_order(
    work: Callable[[Task], Result], tasks: Iterable[Task], threads: int, ahead: int
) -> Iterator[tuple[Task, Result]]:
    """Each task with its result, while up to `ahead` are under way."""
    waiting = iter(tasks)
    pending: deque[tuple[Task, Future[Result]]] = deque()
    pool = ThreadPoolExecutor(threads, "chunkstore-loader")
    try:
        while True:
            for task in islice(waiting, ahead - len(pending)):
                pending.append((task, pool.submit(work, task)))
            if not pending:
                return
            task, future = pending.popleft()
            yield task, future.result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
