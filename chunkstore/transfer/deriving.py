"""`derive`: computes a field for the samples that lack it, and commits as it goes."""

from __future__ import annotations

import copy
import random
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np

from chunkstore.api.dataset import Dataset, selection_of
from chunkstore.api.writer import Writer, state_read
from chunkstore.checks import check_choice, whole_number
from chunkstore.codecs.values import from_torch
from chunkstore.commit.change import Read, check_message
from chunkstore.commit.transaction import check_writable
from chunkstore.errors import ConflictError, SchemaError, StorageError, UsageError
from chunkstore.format.manifest import Field, Manifest
from chunkstore.format.names import NO_ID
from chunkstore.format.rows import Ints
from chunkstore.jobs.tasks import Report
from chunkstore.jobs.workers import Workers
from chunkstore.read.by_id import in_order_of, is_pandas
from chunkstore.read.matching import WINDOW, same_samples
from chunkstore.read.selection import Sample, Selection
from chunkstore.read.snapshot import Snapshot
from chunkstore.read.versions import open_newest, read_header
from chunkstore.write.differences import changed_since, successor_of
from chunkstore.write.intake import Intake, as_column
from chunkstore.write.layout import Layout
from chunkstore.write.schema import check_field_name

_COMMIT_SECONDS = 60.0
_COMMIT_BYTES = 128 << 20
_VALUE_OVERHEAD = 64
_TRIES = 20
_ROUNDS = 10
"""How often a sample is computed at most, if other writers keep changing what it is computed from."""
_REMOTE_BATCHES = 16
"""A task for an executor has up to this many batches, since the function travels with each task."""

Function = Callable[[list[Sample]], Any]


@dataclass(frozen=True, kw_only=True)
class DeriveReport:
    """What `derive` stored, and what it left out.

    Example:
        >>> cs.derive(cs.open("photos")[:3], lambda batch: [1.0] * len(batch), into="weight")
        DeriveReport(computed=3, errors=[])
    """

    computed: int = 0
    """The samples that this call gave a value."""
    errors: list[str] = field(default_factory=list)
    """Each sample that `on_error="skip"` left out, and why."""


class _DeriveTask(NamedTuple):
    samples: Selection
    function: Function
    into: str
    batch_size: int
    skips: bool


class _Computed(NamedTuple):
    """The values of some samples, which are at these positions in the version that was read."""

    positions: Ints
    values: Any


def derive(
    ds: Dataset,
    function: Function,
    *,
    into: str,
    batch_size: int = 256,
    on_error: Literal["raise", "skip"] = "raise",
    workers: int | None = None,
    executor: Executor | None = None,
    message: str | None = None,
    single_writer: bool = False,
    progress: bool | None = None,
) -> DeriveReport:
    """Compute a field for the samples of a view that lack it, and store it in the same dataset.

    It commits every minute or so, and when it stops, so the same call again does only what is left. A sample
    in which one of the view's fields has changed meanwhile is computed from the newest version.

    Args:
        ds: The view that the function reads.
        function: Takes a list of samples, and gives a value for each. `None` stores nothing.
        into: The field's name.
        batch_size: The most samples that the function is given at once.
        on_error: With `"skip"`, the samples for which the function raises are left out, and reported.
        workers: How many threads call the function. By default, only the caller's own does.
        executor, message, single_writer, progress: As in `copy`.

    Example:
        >>> ds = cs.open("photos").select("txt").decode()
        >>> cs.derive(ds, lambda batch: [len(sample["txt"]) for sample in batch], into="letters").computed
        10
    """
    if not isinstance(ds, Dataset):
        raise UsageError(f"derive takes a Dataset from chunkstore.open, not a {type(ds).__name__}.")
    if not callable(function):
        raise UsageError(
            f"derive takes a function from a list of samples to their values, not {function!r:.60}."
        )
    check_field_name(into)
    check_choice("on_error", on_error, ("raise", "skip"))
    batch_size = whole_number("batch_size", batch_size, 1)
    crew = Workers(1 if workers is None else workers, executor, progress)
    selection = selection_of(ds)
    crew.check_reach(selection.snapshot.storage)
    if message is None:
        message = f"derive {into}"
    check_message(message)
    task = _DeriveTask(selection.but(criteria=()), function, into, batch_size, on_error == "skip")
    stored = 0
    errors: list[str] = []
    for _ in range(_ROUNDS):
        results = _Results(task.samples, into, message)
        left = results.lacking()
        if len(left):
            check_writable(selection.snapshot.storage, single_writer)
            errors += _run(task, left, crew, results)
        stored += results.stored
        outdated = results.outdated()
        if not len(outdated):
            break
        task = task._replace(samples=outdated)
    else:
        (key,) = outdated.snapshot.keys(outdated.positions(0, 1))
        raise ConflictError(
            f"Sample {key!r} of {outdated.snapshot.storage} kept changing while derive computed {into!r} "
            "from it. The samples that did not change are committed. Run it again once other writers are "
            "done, or select only the fields that the function reads."
        )
    if errors:
        more = f" The report's errors list {len(errors) - 1:,} more." if len(errors) > 1 else ""
        warnings.warn(errors[0] + more, stacklevel=2)
    return DeriveReport(computed=stored, errors=errors)


def _run(task: _DeriveTask, positions: Ints, crew: Workers, results: _Results) -> list[str]:
    """Compute and commit the values of these samples, and return the errors that were skipped."""
    errors = []
    tasks = _Tasks(task, positions, crew)
    try:
        with closing(crew.run("derive", _compute, tasks, len(positions), "samples")) as finished:
            for _, (batches, own_errors) in finished:
                errors += own_errors
                results.add(batches)
    finally:
        results.commit()
    return errors


class _Tasks(Sequence[_DeriveTask]):
    """Each is made when its turn comes, since there may be millions."""

    def __init__(self, whole: _DeriveTask, positions: Ints, crew: Workers) -> None:
        self._whole = whole
        self._positions = positions
        self._size = whole.batch_size
        if crew.executor:
            batches = len(positions) // (whole.batch_size * crew.least_tasks)
            self._size *= min(max(batches, 1), _REMOTE_BATCHES)

    def __len__(self) -> int:
        return -(-len(self._positions) // self._size)

    def __getitem__(self, index: Any) -> Any:
        start = range(0, len(self._positions), self._size)[index]
        rows = self._positions[start : start + self._size]
        return self._whole._replace(samples=self._whole.samples.but(rows=rows))


def _compute(task: _DeriveTask, report: Report) -> tuple[list[_Computed], list[str]]:
    computed = []
    errors: list[str] = []
    for start in range(0, len(task.samples), task.batch_size):
        positions = task.samples.positions(start, start + task.batch_size)
        computed += _compute_batch(task, positions, errors)
        report(len(positions))
    return computed, errors


def _compute_batch(task: _DeriveTask, positions: Ints, errors: list[str]) -> list[_Computed]:
    selection = task.samples
    try:
        values = task.function(selection.finish(selection.read(positions), positions))
        if isinstance(values, Iterator):
            values = list(values)
    except (StorageError, MemoryError):
        raise
    except Exception as error:
        first, last = selection.snapshot.keys(positions[[0, -1]])
        if not task.skips:
            error.add_note(f"derive was at the batch of samples from {first!r} to {last!r}.")
            raise
        if len(positions) == 1:
            errors.append(f"Sample {first!r} was left out: {type(error).__name__}: {error}")
            return []
        return [own for one in positions[:, None] for own in _compute_batch(task, one, errors)]
    if is_pandas(values):
        values = in_order_of(selection.snapshot.keys(positions), task.into, values)
    return [_Computed(positions, _own_values(task.into, values, len(positions)))]


def _own_values(into: str, values: Any, count: int) -> Any:
    """A copy, since the function may use its buffers again for the next batch."""
    try:
        values = as_column(into, from_torch(values))
        if hasattr(values, "ndim"):
            values = np.array(values, subok=True)
        else:
            values = copy.deepcopy(list(map(from_torch, values)))
    except TypeError as error:
        raise SchemaError(f"Field {into!r} cannot take what the function returned: {error}.") from error
    if len(values) != count:
        raise SchemaError(
            f"The function returned {len(values):,} values for {count:,} samples. Return one for each; None "
            "stores nothing."
        )
    return values


class _Results:
    """Holds values until they are committed, so that after a conflict none has to be computed again."""

    def __init__(self, view: Selection, into: str, message: str) -> None:
        self.stored = 0
        self._view = view
        self._source = view.snapshot
        inputs = tuple(field for field in view.fields if field.name != into)
        self._inputs = Selection(view.snapshot, view.rows, inputs)
        self._outdated = [np.empty(0, np.int64)]
        """The positions of the samples whose inputs have changed since the view's version."""
        self._into = into
        self._message = message
        self._target: Field | None = None
        self._newest = self._open_newest()
        self._intake = Intake(self._newest.manifest.schema, Layout(), None)
        self._waiting: list[_Computed] = []
        self._waiting_bytes = 0
        self._due = time.monotonic() + _COMMIT_SECONDS

    def _open_newest(self) -> Snapshot:
        _, manifest = open_newest(self._source.storage, None, None)
        manifest.check_writable()
        if not self._leads_to(manifest):
            raise ConflictError(
                f"{self._source.storage} was overwritten, reverted or made anew after version "
                f"{self._source.manifest.version}, which derive reads. Open it again."
            )
        target = manifest.fields.get(self._into)
        # Which samples were left to do was decided by that field.
        if self._target and (target is None or target.id != self._target.id):
            raise ConflictError(
                f"Field {self._into!r} of {self._source.storage} was dropped or renamed while derive was at "
                "work on it. Run it again."
            )
        self._target = target
        return self._source.of_version(manifest)

    def _leads_to(self, newest: Manifest) -> bool:
        """Whether the view's version is an ancestor. A backup that was put back has the same lineage."""
        source = self._source.manifest
        if newest.lineage != source.lineage or newest.version < source.version:
            return False
        same = (
            newest if newest.version == source.version else read_header(self._source.storage, source.version)
        )
        return same is None or same.commit in (source.commit, NO_ID)

    def lacking(self) -> Ints:
        """The positions of the view's samples that the newest version has unchanged, and without a value."""
        selection = self._view
        parts = [np.empty(0, np.int64)]
        for start in range(0, len(selection), WINDOW):
            positions = selection.positions(start, start + WINDOW)
            parts.append(positions[self._targets(positions, self._newest) >= 0])
        positions = np.concatenate(parts)
        if isinstance(selection.rows, range):
            return positions
        _, firsts = np.unique(positions, return_index=True)
        return positions[np.sort(firsts)]

    def _targets(self, positions: Ints, newest: Snapshot) -> Ints:
        """Where these samples are now; -1 for one that is gone, has a value, or is noted as outdated."""
        targets = same_samples(self._source, positions, newest)
        field = newest.manifest.fields.get(self._into)
        if field:
            there = (targets >= 0).nonzero()[0]
            targets[there[newest.present(targets[there], field)]] = -1
        for _, changed in changed_since(self._inputs.but(rows=positions[targets >= 0]), newest):
            self._outdated.append(changed)
            targets[np.isin(positions, changed)] = -1
        return targets

    def outdated(self) -> Selection:
        """The samples that are still to be computed since their inputs have changed, as they are now."""
        positions = np.unique(np.concatenate(self._outdated))
        if not len(positions):
            return self._view.but(rows=positions)
        newest = self._open_newest()
        known = newest.manifest.fields
        missing = [name for name in self._inputs.names if name not in known]
        if missing:
            raise ConflictError(
                f"Field {missing[0]!r} of {newest.storage}, which derive reads, was dropped or renamed. "
                "Open the dataset again."
            )
        rows = same_samples(self._source, positions, newest)
        fields = tuple(known[field.name] for field in self._view.fields if field.name in known)
        return self._view.but(snapshot=newest, rows=rows[rows >= 0], fields=fields)

    def add(self, batches: list[_Computed]) -> None:
        """Values that the field cannot take are refused now, and not a minute later."""
        for batch in batches:
            name_sample = partial(self._name_sample, batch.positions)
            encoded = self._intake.column(self._into, batch.values, len(batch.positions), name_sample)
            self._intake.accept([encoded.field])
            self._waiting.append(batch)
            self._waiting_bytes += encoded.nbytes + _VALUE_OVERHEAD * len(batch.positions)
        if self._waiting_bytes >= _COMMIT_BYTES or time.monotonic() >= self._due:
            self.commit()

    def _name_sample(self, positions: Ints, place: int) -> str:
        return repr(self._source.keys(positions[place : place + 1])[0])

    def commit(self) -> None:
        batches = self._waiting
        self._waiting = []
        self._waiting_bytes = 0
        if batches:
            self._write_with_retries(batches)
        self._due = time.monotonic() + _COMMIT_SECONDS

    def _write_with_retries(self, batches: list[_Computed]) -> None:
        for tries in range(1, _TRIES + 1):
            newest = self._open_newest()
            try:
                self.stored += self._write(batches, newest)
                break
            except ConflictError:
                if tries == _TRIES:
                    raise
                time.sleep(random.uniform(0, 0.05 * tries))

    def _write(self, batches: list[_Computed], newest: Snapshot) -> int:
        count = 0
        read = [np.empty(0, np.int64)]
        with Writer(newest.storage, None, newest.manifest, "edit", Layout(), message=self._message) as writer:
            for positions, values in batches:
                targets = self._targets(positions, newest)
                if isinstance(values, np.ndarray):
                    kept = (targets >= 0).nonzero()[0]
                    values = values[kept]
                else:
                    kept = np.flatnonzero((targets >= 0) & [value is not None for value in values])
                    values = [values[place] for place in kept.tolist()]
                writer.update_many(targets[kept], {self._into: values})
                count += len(kept)
                read.append(targets[targets >= 0])
            rows = np.concatenate(read)
            inputs = (successor_of(field, newest.manifest) for field in self._inputs.fields)
            state_read(writer, Read(Selection(newest, rows, tuple(filter(None, inputs)))))
        return count
