"""Reading one rank's batches of one epoch: read-ahead, the transform, padding and the error policies."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, Literal, NamedTuple

import numpy as np

from chunkstore.errors import ChunkstoreError, CorruptionError, DecodeError
from chunkstore.loading.mixes import Mix
from chunkstore.loading.order import EpochOrder, Shuffle
from chunkstore.loading.prefetch import BlockPrefetcher
from chunkstore.loading.schedule import Schedule

OnError = Literal["raise", "replace", "skip"]

# An outage of the store is no sample's fault, and replacing through it would differ from run to run.
_SAMPLE_ERRORS = (CorruptionError, DecodeError)

# Computing the order and reading both have a cost for each call, which is shared among several batches.
_ORDERED_AT_ONCE = 16384
_MAX_READ_AT_ONCE = 2048
_READ_SECONDS = 0.002
_READ_THREADS = 4
_ASKED_AHEAD = 2


@dataclass(frozen=True)
class Plan:
    """A loader's checked arguments. It pickles, for worker processes."""

    mix: Mix
    schedule: Schedule
    shuffle: Shuffle
    seed: int
    block_rows: int
    prefetched: frozenset[int]
    transform: Callable[[dict[str, Any]], Any] | None
    on_error: OnError
    max_errors: int
    read_ahead: int


class Failure(NamedTuple):
    """A bad sample. It holds no exception, since a transform's may not pickle."""

    kind: type[ChunkstoreError]
    message: str


class Batch(NamedTuple):
    samples: Any
    failures: tuple[Failure, ...] = ()
    padded: bool = False


def too_many_errors(limit: int, last: Failure) -> ChunkstoreError:
    return last.kind(
        f"More than max_errors={limit} samples failed in this epoch. Mend or delete them, or raise "
        f"max_errors. The last: {last.message}"
    )


class EpochReader:
    """Reads the steps of an epoch, which are numbered from the one at position `start`."""

    def __init__(self, plan: Plan, epoch: int, start: int) -> None:
        self._plan = plan
        self._schedule = replace(plan.schedule, start=start)
        self._order = EpochOrder(plan.mix, plan.shuffle, plan.seed, epoch, plan.block_rows)
        self._prefetcher = BlockPrefetcher(plan.mix, self._order, plan.prefetched)
        self._asked_until = 0
        self._ordered_steps = range(0)
        self._ordered_rows = np.empty(0, np.int64)

    def batch(self, step: int) -> Batch:
        steps = range(step, step + 1)
        return next(self._cut(steps, self._read(steps, self._rows(steps))))

    def batches(self) -> Iterator[Batch]:
        return self._read_ahead() if self._plan.read_ahead else self._read_inline()

    def _read_inline(self) -> Iterator[Batch]:
        """Read in the caller's thread: as many batches at once as take a few milliseconds."""
        most = max(1, _MAX_READ_AT_ONCE // self._schedule.batch_size)
        left, count = range(self._schedule.steps), 1
        while left:
            steps, left = left[:count], left[count:]
            self._ask_ahead(range(steps.start, steps.stop + len(left[: max(count, _ASKED_AHEAD)])))
            rows = self._rows(steps)
            began = time.perf_counter()
            samples = self._read(steps, rows)
            seconds = time.perf_counter() - began
            if seconds < _READ_SECONDS:
                count = min(2 * count, most)
            elif seconds > 4 * _READ_SECONDS:
                count = max(count // 2, 1)
            yield from self._cut(steps, samples)
            del samples

    def _ask_ahead(self, steps: range) -> None:
        """Keep a cold local disk busy with those of these steps that it has not been asked for."""
        asked = max(self._asked_until - steps.start, 0)
        self._plan.mix.ask_ahead(self._rows(steps)[asked * self._schedule.batch_size :])
        self._asked_until = max(self._asked_until, steps.stop)

    def _read_ahead(self) -> Iterator[Batch]:
        """Keep a few reads going in threads. The first is of one batch, so that it comes soon."""
        threads = min(self._plan.read_ahead, _READ_THREADS)
        left, count = range(self._schedule.steps), 1
        pending: deque[tuple[range, Future[list[Any] | None]]] = deque()
        pool = ThreadPoolExecutor(threads, "chunkstore-loader")
        try:
            while left or pending:
                while left and len(pending) <= threads:
                    steps, left = left[:count], left[count:]
                    pending.append((steps, pool.submit(self._read, steps, self._rows(steps))))
                    count = self._plan.read_ahead // threads
                steps, future = pending.popleft()
                yield from self._cut(steps, future.result())
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _rows(self, steps: range) -> np.ndarray:
        size = self._schedule.batch_size
        if steps[0] not in self._ordered_steps or steps[-1] not in self._ordered_steps:
            self._ordered_steps = range(steps.start, max(steps.stop, steps.start + _ORDERED_AT_ONCE // size))
            positions = self._schedule.positions(steps.start, self._ordered_steps.stop)
            self._ordered_rows = self._order.rows(positions)
        first = (steps.start - self._ordered_steps.start) * size
        return self._ordered_rows[first : first + len(steps) * size]

    def _read(self, steps: range, rows: np.ndarray) -> list[Any] | None:
        """The samples of these steps, or `None` if one is bad."""
        if not len(rows):
            return []
        if self._plan.prefetched:
            # Damage in a block is reported by the read of the sample that it touches.
            with suppress(*_SAMPLE_ERRORS):
                self._prefetcher.fetch(self._schedule.positions(steps.start, steps.stop))
        try:
            return self._plan.mix.take(rows)
        except _SAMPLE_ERRORS:
            return None

    def _cut(self, steps: range, samples: list[Any] | None) -> Iterator[Batch]:
        """Cut what was read into batches. After a bad sample, read again in halves to find its step."""
        if samples is None and len(steps) > 1:
            for half in (steps[: len(steps) // 2], steps[len(steps) // 2 :]):
                yield from self._cut(half, self._read(half, self._rows(half)))
            return
        size, plain = self._schedule.batch_size, self._plan.transform is None
        for number, step in enumerate(steps):
            part = None if samples is None else samples[number * size : (number + 1) * size]
            yield Batch(part) if part and plain else self._finish(step, part)

    def _finish(self, step: int, samples: list[Any] | None) -> Batch:
        """Transform one step's samples, reading them one by one if need be, and apply the error policy."""
        failures: list[Failure] = []
        batch: list[Any] = []
        for number, position in enumerate(self._schedule.positions(step, step + 1).tolist()):
            sample = self._row_at(position) if samples is None else samples[number]
            if not self._add(batch, sample, failures) and self._plan.on_error == "replace":
                self._add_stand_in(batch, position, failures)
        if batch:
            return Batch(batch, tuple(failures))
        position = self._schedule.rank % self._schedule.length
        if failures:
            self._add_stand_in(batch, int(self._schedule.positions(step, step + 1)[0]), failures, pad=True)
        elif not self._add(batch, self._row_at(position), failures, pad=True):
            self._add_stand_in(batch, position, failures, pad=True)
        return Batch(batch, tuple(failures), padded=True)

    def _row_at(self, position: int) -> int:
        return int(self._order.rows(np.array([position], np.int64))[0])

    def _add_stand_in(
        self, batch: list[Any], position: int, failures: list[Failure], pad: bool = False
    ) -> None:
        limit = self._plan.max_errors
        rows = self._order.stand_ins(position, self._row_at(position))
        if any(
            self._add(batch, row, failures, pad) for row in islice(rows, max(limit + 1 - len(failures), 0))
        ):
            return
        if len(failures) > limit:
            raise too_many_errors(limit, failures[-1])
        raise failures[-1].kind(f"Every sample of the dataset fails. The last: {failures[-1].message}")

    def _add(self, batch: list[Any], sample: Any, failures: list[Failure], pad: bool = False) -> bool:
        """Append a sample, or the one in a row, transformed. If it is bad, raise or note the failure."""
        plan = self._plan
        if isinstance(sample, int):
            try:
                (sample,) = plan.mix.take(np.array([sample], np.int64))
            except _SAMPLE_ERRORS as error:
                if plan.on_error == "raise":
                    raise
                failures.append(Failure(type(error), str(error)))
                return False
        if pad:
            sample["__pad__"] = True
        if plan.transform is not None:
            key = sample["__key__"]
            try:
                sample = plan.transform(sample)
            except Exception as error:
                if plan.on_error == "raise":
                    error.add_note(f"The loader's transform failed on sample {key!r}.")
                    raise
                failures.append(Failure(DecodeError, f"The transform failed on sample {key!r}: {error!r}"))
                return False
            if pad and isinstance(sample, dict):
                sample["__pad__"] = True
        batch.append(sample)
        return True
