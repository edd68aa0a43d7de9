"""Reading one rank's batches of one epoch: read-ahead, threads, transforms, pads and error policies."""

from __future__ import annotations

import logging
import time
from collections.abc import Iterable, Iterator
from contextlib import nullcontext, suppress
from itertools import chain, count, islice, takewhile
from typing import Any, NamedTuple

import numpy as np

from chunkstore.errors import ChunkstoreError, DecodeError
from chunkstore.loading.batchers import Step
from chunkstore.loading.measures import SAMPLE_ERRORS
from chunkstore.loading.plan import LoaderPlan
from chunkstore.loading.prefetch import BlockPrefetcher
from chunkstore.loading.randomness import generator_for, globals_kept, seed_globals_for
from chunkstore.threads import ordered_map

logger = logging.getLogger("chunkstore.loader")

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


def report_failures(plan: LoaderPlan, delivery: Delivery, errors: Iterator[int]) -> None:
    """Log a delivery's bad samples, or raise if there are now too many. `errors` counts the epoch's."""
    for failure in delivery.failures:
        if next(errors) > plan.max_errors:
            raise failure.kind(
                f"More than max_errors={plan.max_errors} samples failed in this epoch. Mend or delete them, "
                f"or raise max_errors. The last: {failure.message}"
            )
        done = "Skipped" if plan.on_error == "skip" else "Replaced"
        logger.warning("%s a bad sample. %s", done, failure.message)


class EpochReader:
    """Turns steps of one epoch into deliveries. One thread calls it, and it owns any threads that it starts.

    An "outcome" is a transformed sample or, unless the policy is to raise, a `BadSample`.
    """

    def __init__(self, plan: LoaderPlan, epoch: int) -> None:
        self.plan = plan
        self.epoch = epoch
        self._mix = plan.run.mix
        self._order = plan.run.order(epoch)
        self._prefetcher = BlockPrefetcher(self._order, plan.prefetched)
        self._transforms = plan.transform is not None or plan.random_transform is not None

    def deliveries(self, steps: Iterator[Step]) -> Iterator[Delivery]:
        if self.plan.threads:
            return self._read_in_threads(steps)
        if self.plan.read_ahead:
            return self._read_ahead(steps)
        return self._read_inline(steps)

    def delivery(self, step: Step) -> Delivery:
        """One step, whose samples the threads share."""
        threads = min(self.plan.threads, len(step.rows))
        if threads < 2:
            return self._settle(step, self._prepare(step))
        outcomes = ordered_map(self._prepare, step.parts(-(-len(step.rows) // threads)), threads)
        return self._settle(step, list(chain.from_iterable(outcomes)))

    def _read_inline(self, steps: Iterator[Step]) -> Iterator[Delivery]:
        """Read in the caller's thread: as many batches at once as take a few milliseconds."""
        most = max(1, _MAX_READ_AT_ONCE // self.plan.batcher.batch_size)
        at_once = 1
        wanted = 1  # Asking for a step reads its index pages, and the first batch must not wait for others'.
        asked: list[Step] = []
        while True:
            fresh = list(islice(steps, max(wanted - len(asked), 0)))
            if fresh:
                self._mix.ask_ahead(np.concatenate([step.rows for step in fresh]))
            asked += fresh
            if not asked:
                return
            run = asked[:at_once]
            del asked[:at_once]
            began = time.perf_counter()
            samples = self._read(run)
            seconds = time.perf_counter() - began
            if seconds < _READ_SECONDS:
                at_once = min(2 * at_once, most)
            elif seconds > 4 * _READ_SECONDS:
                at_once = max(at_once // 2, 1)
            # A cold local disk is kept busy with the steps after the next read's.
            wanted = at_once + max(at_once, _ASKED_AHEAD)
            yield from self._cut(run, samples)
            del samples

    def _read_ahead(self, steps: Iterator[Step]) -> Iterator[Delivery]:
        """Keep a few reads going in threads. The first is of one batch, so that it comes soon."""
        threads = min(self.plan.read_ahead, _READ_THREADS)
        later = iter(lambda: list(islice(steps, self.plan.read_ahead // threads)), [])
        runs = chain(([step] for step in islice(steps, 1)), later)
        for run, samples in ordered_map(lambda run: (run, self._read(run)), runs, threads, threads + 1):
            yield from self._cut(run, samples)

    def _read_in_threads(self, steps: Iterator[Step]) -> Iterator[Delivery]:
        """Each thread reads, decodes and transforms a whole batch."""

        def asked_for() -> Iterator[Step]:
            for step in steps:
                self._mix.ask_ahead(step.rows)
                yield step

        # A transform often shrinks a decoded sample, whose memory then serves the next one.
        is_in_parts = self._transforms and self._mix.decodes_locally

        def prepare(step: Step) -> tuple[Step, list[Any]]:
            parts = step.parts(_DECODED_AT_ONCE) if is_in_parts else [step]
            return step, [outcome for part in parts for outcome in self._prepare(part)]

        for step, outcomes in ordered_map(prepare, asked_for(), self.plan.threads, 2 * self.plan.threads):
            yield self._settle(step, outcomes)

    def _read(self, run: list[Step]) -> list[Any] | None:
        """The samples of these steps, or `None` if one is bad."""
        rows = np.concatenate([step.rows for step in run])
        if not len(rows):
            return []
        if self.plan.prefetched:
            # Damage in a block is reported by the read of the sample that it touches.
            with suppress(*SAMPLE_ERRORS):
                self._prefetcher.fetch(np.concatenate([step.positions for step in run]))
        try:
            return self._mix.take(rows)
        except SAMPLE_ERRORS:
            return None

    def _cut(self, run: list[Step], samples: list[Any] | None) -> Iterator[Delivery]:
        """Cut what was read into batches. After a bad sample, each step is read again by itself."""
        if samples is None:
            yield from (self._settle(step, self._prepare(step)) for step in run)
            return
        start = 0
        for step in run:
            batch = samples[start : start + len(step.rows)]
            start += len(batch)
            if batch and not self._transforms:
                yield Delivery(batch, step.reached, step.samples_of_all_ranks)
            else:
                yield self._settle(step, self._transformed(batch, step.positions.tolist()))

    def _prepare(self, step: Step) -> list[Any]:
        """The outcomes of a step. If a sample is bad, they are read one by one."""
        samples = self._read([step])
        if samples is None:
            return list(map(self._outcome_of_row, step.rows.tolist(), step.positions.tolist()))
        return self._transformed(samples, step.positions.tolist())

    def _transformed(self, samples: list[Any], positions: list[int]) -> list[Any]:
        generators: list[Any] = [None] * len(positions)
        if self.plan.random_transform is not None:
            # Made in one go, they take a fifth of the time that each does after a picture has been decoded.
            generators = [generator_for(self.plan.run.seed, self.epoch, position) for position in positions]
        with globals_kept() if self.plan.seed_globals else nullcontext():
            return list(map(self._transform, samples, positions, generators))

    def _outcome_of_row(self, row: int, position: int, pad: bool = False) -> Any:
        try:
            (sample,) = self._mix.take(np.array([row], np.int64))
        except SAMPLE_ERRORS as error:
            if self.plan.on_error == "raise":
                raise
            return BadSample(type(error), str(error))
        if pad:
            sample["__pad__"] = True
        (outcome,) = self._transformed([sample], [position])
        if pad and isinstance(outcome, dict):
            outcome["__pad__"] = True
        return outcome

    def _transform(self, sample: Any, position: int, generator: Any) -> Any:
        plan = self.plan
        key = sample["__key__"]
        if plan.seed_globals:
            seed_globals_for(plan.run.seed, self.epoch, position)
        try:
            if plan.transform is not None:
                sample = plan.transform(sample)
            if plan.random_transform is not None:
                sample = plan.random_transform(sample, generator)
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
        for position, outcome in zip(step.positions.tolist(), outcomes, strict=True):
            if not isinstance(outcome, BadSample):
                batch.append(outcome)
                continue
            failures.append(outcome)
            if self.plan.on_error == "replace" and self.plan.batcher.regroups:
                # Only a sample of the same batch is sure to fit its bucket and its budget.
                mates = step.rows[[not isinstance(mate, BadSample) for mate in outcomes]]
                batch += self._first_good(mates.tolist(), position, [])
            elif self.plan.on_error == "replace":
                batch += self._first_good(
                    islice(self._order.stand_ins(position), 1, None), position, failures
                )
        padded = not batch
        if padded:
            spare = self._order.start + self.plan.batcher.rank % (self._order.stop - self._order.start)
            position = int(step.positions[0]) if failures else spare
            rows = islice(self._order.stand_ins(position), bool(failures), None)
            batch = self._first_good(rows, position, failures, pad=True)
        delivery = Delivery(batch, step.reached, step.samples_of_all_ranks, tuple(failures), padded)
        if not batch:
            report_failures(self.plan, delivery, count(1))
            raise failures[-1].kind(f"Every sample of the dataset fails. The last: {failures[-1].message}")
        return delivery

    def _first_good(
        self, rows: Iterable[int], position: int, failures: list[BadSample], pad: bool = False
    ) -> list[Any]:
        """The first of these rows that can take a position, or none. It adds the bad ones to `failures`."""
        for row in takewhile(lambda _: len(failures) <= self.plan.max_errors, rows):
            outcome = self._outcome_of_row(row, position, pad)
            if not isinstance(outcome, BadSample):
                return [outcome]
            failures.append(outcome)
        return []
