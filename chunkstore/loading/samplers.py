"""The `sampler` and `batch_sampler` of the torch loader, which frameworks steer and rebuild it by.

Importing it imports torch.
"""

from __future__ import annotations

import pickle
import uuid
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, ClassVar, NoReturn
from weakref import WeakValueDictionary

from torch.utils.data import DistributedSampler

from chunkstore.errors import UsageError
from chunkstore.loading.batches import EpochReader
from chunkstore.loading.cursor import Cursor
from chunkstore.loading.loader import EpochSetter, report_failure
from chunkstore.loading.plan import LoaderPlan
from chunkstore.loading.schedule import Step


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
        for step in self.cursor.plan().steps(self.cursor.epoch, 0):
            yield from step.rows.tolist()

    def __len__(self) -> int:
        plan = self.cursor.plan()
        if plan.grouping is None:
            return plan.schedule.count_samples()
        return sum(1 for _ in self)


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
        self._reader = _TicketReader.open(sampler.cursor)

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)
        self._reader = _TicketReader.open(self.sampler.cursor)

    def __len__(self) -> int:
        return self.sampler.cursor.tell_steps()

    def set_epoch(self, epoch: int) -> None:
        self.sampler.cursor.set_epoch(epoch)

    def __iter__(self) -> Iterator[_Ticket]:
        cursor = self.sampler.cursor
        cursor.begin_whole_epoch()
        plan = cursor.plan()
        pickled = None
        if self.in_flight and not self.forks:
            pickled = pickle.dumps(plan)
        epoch = cursor.epoch
        moves = cursor.moves
        undelivered: deque[Step] = deque()
        for step in plan.steps(epoch, 0):
            undelivered.append(step)
            if len(undelivered) > self.in_flight and moves == cursor.moves:
                delivered = undelivered.popleft()
                cursor.note_step(delivered.reached)
                cursor.padded = not len(delivered.rows)
            yield _Ticket(self._reader.name, epoch, step, pickled)
        if moves != cursor.moves:
            return
        if self.in_flight:
            cursor.note_step(cursor.length)
            cursor.is_inexact = True
        else:
            cursor.end_loop()


class _TicketReader:
    """Reads the steps of one loader. A forked worker finds it by name, so a transform need not pickle."""

    by_name: ClassVar[WeakValueDictionary[str, _TicketReader]] = WeakValueDictionary()

    def __init__(self, name: str, find_plan: Callable[[], LoaderPlan]) -> None:
        self.name = name
        self._find_plan = find_plan
        self._readers: dict[int, EpochReader] = {}
        self._errors = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.name, self._find_plan)

    @classmethod
    def open(cls, cursor: Cursor) -> _TicketReader:
        reader = cls(uuid.uuid4().hex, cursor.plan)
        cls.by_name[reader.name] = reader
        return reader

    def read(self, epoch: int, step: Step) -> list[Any]:
        plan = self._find_plan()
        if epoch not in self._readers:
            self._readers = {epoch: EpochReader(plan, epoch)}
            self._errors = 0
        delivery = self._readers[epoch].delivery(step)
        for failure in delivery.failures:
            self._errors += 1
            report_failure(plan, failure, self._errors)
        return delivery.batch


@lru_cache(maxsize=1)
def _unpickled_reader(name: str, pickled_plan: bytes) -> _TicketReader:
    plan = pickle.loads(pickled_plan)
    return _TicketReader(name, lambda: plan)


@dataclass(frozen=True)
class _Ticket:
    """Calling it gives the samples of one step. It carries the plan only to workers that were not forked."""

    reader_name: str
    epoch: int
    step: Step
    pickled_plan: bytes | None

    def __call__(self) -> list[Any]:
        if self.pickled_plan is None:
            reader = _TicketReader.by_name[self.reader_name]
        else:
            reader = _unpickled_reader(self.reader_name, self.pickled_plan)
        return reader.read(self.epoch, self.step)

    def __len__(self) -> NoReturn:
        raise UsageError(
            "This loader's batches are already split among the ranks, and cannot be split again. Use the "
            "loader as it is, or accelerator.prepare(loader)."
        )

    __iter__ = __len__
