"""The task of writing one shard of a dataset, in any form of file."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import numpy as np

from chunkstore.errors import CorruptionError, DatasetExistsError
from chunkstore.format.manifest import Field
from chunkstore.format.rows import Ints
from chunkstore.jobs.tasks import Report
from chunkstore.jobs.workers import Workers
from chunkstore.permutation import permute
from chunkstore.read.passes import Positions, as_array, cut_by_size, pick_rows
from chunkstore.read.snapshot import Snapshot
from chunkstore.transfer.exporting.sinks import Output, Written
from chunkstore.transfer.exporting.targets import Targets

WINDOW = 1 << 14


class Form(ABC):
    """A form of file: tar, Parquet or JSON Lines. Its `repr` tells all that decides a shard's bytes."""

    most_threads: ClassVar[float] = math.inf
    """How many shards one process may write at once, and stay within its bound on memory."""

    @property
    def skips_bad_samples(self) -> bool:
        return False

    def is_bound_by_python(self, field: Field) -> bool:
        """Whether each of the field's values takes work that holds the GIL."""
        return True

    def settle(self, tasks: list[ExportTask], workers: Workers, processes: bool) -> str:
        """What all the shards must agree on, as text. Each task then has it as `settled`."""
        return ""

    @abstractmethod
    def write(self, task: ExportTask, output: Output, report: Report) -> Written:
        """Write the task's samples, the same bytes on every run, and finish the output."""


class ExportOrder(NamedTuple):
    """The positions to export: `rows`, permuted by `key` if there is one."""

    rows: Positions
    key: int | None

    def positions(self, numbers: range) -> Ints:
        if self.key is None:
            return as_array(self.rows[numbers.start : numbers.stop])
        return pick_rows(self.rows, permute(as_array(numbers), len(self.rows), self.key))

    def windows(self, numbers: range) -> Iterator[Ints]:
        return (self.positions(numbers[at : at + WINDOW]) for at in range(0, len(numbers), WINDOW))

    def part(self, numbers: range) -> tuple[ExportOrder, range]:
        """The same positions, in a form that does not take a long list of rows to every worker."""
        if isinstance(self.rows, range):
            return self, numbers
        return ExportOrder(self.positions(numbers), None), range(len(numbers))


def sample_sizes(snapshot: Snapshot, positions: Ints, fields: tuple[Field, ...], form: Form) -> Ints:
    try:
        return np.maximum(snapshot.sizes(positions, fields), 0).sum(axis=0)
    except CorruptionError:
        if not form.skips_bad_samples:
            raise
        if len(positions) == 1:
            return np.zeros(1, np.int64)
        halves = np.array_split(positions, 2)
        return np.concatenate([sample_sizes(snapshot, half, fields, form) for half in halves])


class Portion(NamedTuple):
    """Samples that are read together. `first` is the running number of the first."""

    positions: Ints
    first: int
    nbytes: int


@dataclass(frozen=True)
class ExportTask:
    snapshot: Snapshot
    fields: tuple[Field, ...]
    order: ExportOrder
    numbers: range
    first: int
    """The running number of its first sample."""
    form: Form
    targets: Targets
    shard: int
    settled: str = ""
    is_there: bool = False
    """Whether a file has its name already, and is only to be compared with it."""

    def portions(self, budget: int, rows: int = WINDOW) -> Iterator[Portion]:
        """Its samples, so many bytes or rows at a time."""
        first = self.first
        for positions in self.order.windows(self.numbers):
            sizes = sample_sizes(self.snapshot, positions, self.fields, self.form)
            for part in cut_by_size(sizes, budget, rows):
                yield Portion(positions[part], first + part.start, int(sizes[part].sum()))
            first += len(positions)


def write_shard(task: ExportTask, report: Report) -> Written:
    if task.is_there:
        return _write(task, report)
    with suppress(DatasetExistsError):
        return _write(task, report)
    # The name was taken meanwhile, perhaps by a second run of the same share.
    return _write(replace(task, is_there=True), lambda nbytes: report(0))


def _write(task: ExportTask, report: Report) -> Written:
    output = task.targets.open(task.shard, compare=task.is_there)
    try:
        return task.form.write(task, output, report)
    except BaseException:
        output.discard()
        raise
