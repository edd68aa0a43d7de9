"""The `sampler` and `batch_sampler` of the torch loader, which frameworks steer and rebuild it by.

Importing it imports torch.
"""

from __future__ import annotations

import pickle
import uuid
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, count
from typing import Any, NoReturn
from weakref import WeakValueDictionary

from torch.utils.data import DistributedSampler

from chunkstore.errors import UsageError
from chunkstore.frameworks.accelerate import loop_in_use
from chunkstore.frameworks.epochs import EpochSetter
from chunkstore.loading.batchers import Step
from chunkstore.loading.batches import EpochReader, report_failures
from chunkstore.loading.cursor import Cursor

_CURSORS: WeakValueDictionary[str, Cursor] = WeakValueDictionary()
"""A forked worker finds its loader's plan by name, so a transform need not pickle."""


class RankSampler(EpochSetter, DistributedSampler):
    """This rank's rows in the current epoch. As a `DistributedSampler`, Lightning leaves it in place."""

    @property
    def rank(self) -> int:  # type: ignore[override]
        return self.cursor.ranks.find()[0]

    @property
    def num_replicas(self) -> int:  # type: ignore[override]
        return self.cursor.ranks.find()[1]

    @property
    def epoch(self) -> int:  # type: ignore[override]
        return self.cursor.epoch

    def __iter__(self) -> Iterator[Any]:
        run, epoch = self.cursor.run, self.cursor.epoch
        for step in self.cursor.plan().batcher.steps(run, epoch, run.phase.start(epoch)):
            yield from step.rows.tolist()

    def __len__(self) -> int:
        return self.cursor.plan().batcher.count_samples(self.cursor.run, self.cursor.epoch)


class StepSampler:
    """A ticket for each step of the current epoch, from its first, whatever position was loaded.

    Accelerate's `skip_first_batches`, which Trainer resumes with, builds a plain torch loader on the dataset
    and on this. The dataset's `__getitems__` calls each ticket that is not skipped.
    Lightning's `predict` calls the constructor, with these arguments.
    """

    def __init__(self, sampler: RankSampler, batch_size: int | None, drop_last: bool) -> None:
        self.sampler = sampler
        self.batch_size = batch_size
        self.drop_last = drop_last
        self.in_flight = 0
        """How many tickets the workers of such a loader hold."""
        self.forks = True
        self._name = uuid.uuid4().hex
        _CURSORS[self._name] = sampler.cursor

    def __len__(self) -> int:
        return self.sampler.cursor.count_steps()

    def set_epoch(self, epoch: int) -> None:
        self.sampler.cursor.set_epoch(epoch)

    def __iter__(self) -> Iterator[_Ticket]:
        cursor = self.sampler.cursor
        cursor.begin_whole_epoch()
        plan = cursor.plan()
        pickled = pickle.dumps(plan) if self.in_flight and not self.forks else None
        epoch = cursor.epoch
        moves = cursor.moves
        undelivered: deque[Step | None] = deque()
        with loop_in_use(cursor.is_accelerated) as loop:
            # torch takes a ticket as it delivers each batch, so blank ones tell of the last deliveries.
            for step in chain(cursor.steps(), [None] * self.in_flight):
                undelivered.append(step)
                delivered = undelivered.popleft() if len(undelivered) > self.in_flight else None
                if delivered and moves == cursor.moves:
                    cursor.note_step(delivered.reached)
                    cursor.padded = not len(delivered.rows)
                    loop.note(delivered, cursor.length)
                yield _Ticket(self._name, epoch, step, pickled, moves)
        if moves == cursor.moves:
            cursor.end_loop()


@lru_cache(maxsize=1)
def _reader_for(
    name: str, pickled_plan: bytes | None, epoch: int, loop: int
) -> tuple[EpochReader, Iterator[int]]:
    """The reader of a loop's tickets, and the count of its errors."""
    plan = pickle.loads(pickled_plan) if pickled_plan else _CURSORS[name].plan()
    return EpochReader(plan, epoch), count(1)


class _EndOfTickets(StopIteration):
    """torch raises a worker's error again in the caller's loop, which this one ends.

    It keeps what it makes of the type in a variable. An instance there would form a cycle with its traceback,
    and keep the workers alive, so it gets a class to raise.
    """

    def __new__(cls, *_: object) -> Any:
        return StopIteration


@dataclass(frozen=True)
class _Ticket:
    """Calling it gives the samples of one step. It carries the plan only to workers that were not forked."""

    loader_name: str
    epoch: int
    step: Step | None
    pickled_plan: bytes | None
    loop: int

    def __call__(self) -> list[Any]:
        if self.step is None:
            raise StopIteration.__new__(_EndOfTickets)
        reader, errors = _reader_for(self.loader_name, self.pickled_plan, self.epoch, self.loop)
        delivery = reader.delivery(self.step)
        report_failures(reader.plan, delivery, errors)
        return delivery.batch

    def __len__(self) -> NoReturn:
        raise UsageError(
            "This loader's batches are already split among the ranks, and cannot be split again. Use the "
            "loader as it is, or accelerator.prepare(loader)."
        )

    __iter__ = __len__
