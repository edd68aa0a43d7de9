"""`derive`: computes fields for the samples of a dataset, and commits as it goes."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from contextlib import closing
from dataclasses import dataclass, field
from types import NoneType
from typing import Any, Literal, NamedTuple

import numpy as np

from chunkstore.api.dataset import Dataset, selection_of
from chunkstore.checks import whole_number
from chunkstore.codecs.values import from_torch
from chunkstore.commit.change import check_message
from chunkstore.commit.transaction import check_writable
from chunkstore.errors import ConflictError, SchemaError, UsageError
from chunkstore.format.rows import Ints
from chunkstore.jobs.receipts import fingerprint_of
from chunkstore.jobs.tasks import Report
from chunkstore.jobs.workers import Workers
from chunkstore.progress import first_of
from chunkstore.read.by_id import in_order_of, is_frame, is_pandas
from chunkstore.read.passes import Positions
from chunkstore.read.selection import Selection
from chunkstore.transfer.calling import BatchFunction, Failures, call_on_batch, check_call
from chunkstore.transfer.derived import Computed, Derived, Goal
from chunkstore.write.intake import as_column
from chunkstore.write.schema import check_field_name

_ROUNDS = 10
"""How often a sample is computed at most, if other writers keep changing what it is computed from."""
_REMOTE_BATCHES = 16
"""A task for an executor has up to this many batches, since the function travels with each task."""
_UNCHANGING = (str, bytes, int, float, np.number, NoneType)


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
    function: BatchFunction
    into: str | tuple[str, ...]
    batch_size: int
    skips: bool


def derive(
    ds: Dataset,
    function: BatchFunction,
    *,
    into: str | Sequence[str],
    overwrite: bool = False,
    job: str | None = None,
    batch_size: int = 256,
    on_error: Literal["raise", "skip"] = "raise",
    workers: int | None = None,
    executor: Executor | None = None,
    message: str | None = None,
    single_writer: bool = False,
    progress: bool | None = None,
) -> DeriveReport:
    """Compute fields for the samples of a view that lack them, and store them in the same dataset.

    It commits every minute or so, and when it stops, so the same call again does only what is left. A sample
    in which one of the view's fields has changed meanwhile is computed from the newest version.

    Args:
        ds: The view that the function reads.
        function: Takes a list of samples, and gives a value for each. `None` stores nothing.
        into: The field's name. With a list of names, the function gives a dict for each sample.
        overwrite: Also compute the samples that have a value.
        job: With `overwrite`, a name under which the dataset records the samples that are done. Without one,
            every call computes them all.
        batch_size: The most samples that the function is given at once.
        on_error: With `"skip"`, the samples for which the function raises are left out, and reported.
        workers: How many threads call the function. By default, only the caller's own does.
        executor, message, single_writer, progress: As in `copy`.

    Example:
        >>> ds = cs.open("photos").select("txt").decode()
        >>> cs.derive(ds, lambda batch: [len(sample["txt"]) for sample in batch], into="letters").computed
        10
    """
    check_call("derive", ds, function, on_error, job)
    names = _check_names(into)
    batch_size = whole_number("batch_size", batch_size, 1)
    crew = Workers(1 if workers is None else workers, executor, progress)
    view = selection_of(ds)
    crew.check_reach(view.snapshot.storage)
    if message is None:
        message = f"derive {', '.join(names):.200}"
    check_message(message)
    goal = Goal(
        names, overwrite, fingerprint_of((job, sorted(names))) if overwrite and job else None, message
    )
    view = view.but(snapshot=view.snapshot.for_one_pass(), rows=_each_once(view.rows), criteria=())
    task = _DeriveTask(
        view, function, into if isinstance(into, str) else names, batch_size, on_error == "skip"
    )
    stored = 0
    errors: list[str] = []
    for _ in range(_ROUNDS):
        derived = Derived(task.samples, goal)
        if derived.left:
            check_writable(view.snapshot.storage, single_writer)
            errors += _run(task, crew, derived)
        stored += derived.stored
        outdated = derived.outdated()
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
        warnings.warn(first_of(errors), stacklevel=2)
    return DeriveReport(computed=stored, errors=errors)


def _check_names(into: Any) -> tuple[str, ...]:
    names = tuple(into) if isinstance(into, list | tuple) else (into,)
    for name in names:
        check_field_name(name)
    if not names or len(set(names)) < len(names):
        raise UsageError(f"into must be a field's name, or a list of different names; not {into!r:.60}.")
    return names


def _each_once(rows: Positions) -> Positions:
    if isinstance(rows, range) or (rows[1:] > rows[:-1]).all():
        return rows
    _, firsts = np.unique(rows, return_index=True)
    return rows[np.sort(firsts)]


def _run(task: _DeriveTask, crew: Workers, derived: Derived) -> list[str]:
    """Compute and commit the values that are left, and return the errors that were skipped."""
    errors = []
    size = task.batch_size
    if crew.executor:
        size *= min(max(derived.left // (size * crew.least_tasks), 1), _REMOTE_BATCHES)
    tasks = (task._replace(samples=task.samples.but(rows=rows)) for rows in derived.batches(size))
    try:
        with closing(crew.run("derive", _compute, tasks, derived.left, "samples")) as finished:
            for _, (batches, own_errors) in finished:
                errors += own_errors
                derived.add(batches)
    finally:
        derived.commit()
    return errors


def _compute(task: _DeriveTask, report: Report) -> tuple[list[Computed], list[str]]:
    computed = []
    failures = Failures(task.skips)
    for start in range(0, len(task.samples), task.batch_size):
        batch = task.samples.positions(start, start + task.batch_size)
        for positions, results in call_on_batch(task.function, task.samples, batch, failures):
            columns = _by_field(task, positions, results)
            own = {
                name: _own_values(task.samples, positions, name, values) for name, values in columns.items()
            }
            computed.append(Computed(positions, own))
        report(len(batch))
    return computed, failures.skipped


def _by_field(task: _DeriveTask, positions: Ints, results: Any) -> dict[str, Any]:
    """For several fields it also takes a dict of columns, which is what a tokenizer gives."""
    if isinstance(task.into, str):
        return {task.into: results}
    is_by_field = isinstance(results, Mapping) or is_frame(results)
    if not is_by_field:
        results = as_column(task.into[0], results)
        _check_count(len(results), len(positions))
    for place, result in enumerate([results] if is_by_field else results):
        keys = result if is_by_field or isinstance(result, Mapping) else ()
        missing = [name for name in task.into if name not in keys]
        if missing and result is not None:
            (key,) = task.samples.snapshot.keys(positions[place : place + 1])
            raise SchemaError(
                f"For sample {key!r} the function gave no {missing[0]!r}. Give a dict with every name in "
                "into=; a value of None stores nothing."
            )
    if is_by_field:
        return {name: results[name] for name in task.into}
    return {name: [None if result is None else result[name] for result in results] for name in task.into}


def _own_values(view: Selection, positions: Ints, name: str, values: Any) -> Any:
    """A copy, since the function may use its buffers again for the next batch."""
    if is_pandas(values):
        values = in_order_of(view.snapshot.keys(positions), name, values)
    try:
        values = as_column(name, from_torch(values))
        if hasattr(values, "ndim"):
            values = np.array(values, subok=True)
        elif all(issubclass(kind, _UNCHANGING) for kind in set(map(type, values))):
            values = list(values)
        else:
            values = copy.deepcopy(list(map(from_torch, values)))
    except TypeError as error:
        raise SchemaError(f"Field {name!r} cannot take what the function returned: {error}.") from error
    _check_count(len(values), len(positions))
    return values


def _check_count(values: int, samples: int) -> None:
    if values != samples:
        raise SchemaError(
            f"The function returned {values:,} values for {samples:,} samples. Return one for each; None "
            "stores nothing."
        )
