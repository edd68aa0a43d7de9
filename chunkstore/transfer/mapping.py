"""`map`: writes what a function makes of each sample, as another dataset."""

from __future__ import annotations

import os
import pickle
import warnings
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor
from dataclasses import dataclass, field, fields
from functools import lru_cache
from typing import Any, Literal

from chunkstore.api.dataset import Dataset, identity_of, selection_of
from chunkstore.checks import whole_number
from chunkstore.codecs.kinds import type_of_field
from chunkstore.errors import SchemaError, UsageError
from chunkstore.format.limits import RESERVED_FIELDS
from chunkstore.format.manifest import KEY, Field
from chunkstore.format.names import decode_text, encode_text
from chunkstore.ingest.driver import report_of
from chunkstore.jobs.job import Destination, Job, mixed_types
from chunkstore.jobs.receipts import Outcome
from chunkstore.jobs.runner import Runner
from chunkstore.jobs.tasks import Report
from chunkstore.jobs.units import Unit, weight_of
from chunkstore.progress import first_of
from chunkstore.read.passes import Positions, as_array, cut_batches, read_ahead
from chunkstore.read.selection import Selection
from chunkstore.storage.confidential import dumps_for_worker
from chunkstore.storage.resolve import Options, Url
from chunkstore.threads import lazy_property
from chunkstore.transfer.calling import Failures, call_on_batch, check_call
from chunkstore.transfer.copying import copy_change
from chunkstore.write import thresholds
from chunkstore.write.folder_writer import ColumnWriter
from chunkstore.write.intake import Encoded, Encoders, Intake
from chunkstore.write.layout import CompressionOption, Layout
from chunkstore.write.schema import check_attrs, check_key
from chunkstore.write.segment_writer import SegmentWriter

_RUN_BYTES = 8 << 20
_RUN_SAMPLES = 4096
"""The function may be slow, and an interruption loses a run of samples at least."""
_FEWEST_RUNS = 256
_MOST_RUNS = 1 << 19


@dataclass(frozen=True, kw_only=True)
class MapReport:
    """What `map` wrote, and what it left out. While shares are to come, it counts only this one.

    Example:
        >>> ds = cs.open("photos").decode(image=None)
        >>> report = cs.map(ds, lambda sample: sample if sample["cls"] == 0 else None, "some")
        >>> report.samples, report.dropped
        (4, 6)
    """

    samples: int = 0
    """The samples that were written."""
    dropped: int = 0
    """The samples for which the function gave `None`, or an empty list."""
    errors: list[str] = field(default_factory=list)
    """Each sample that `on_error="skip"` left out, and why."""
    duplicates: int = 0
    """New samples with the id of an earlier one."""
    resumed: int = 0
    """The runs of samples that an interrupted call had finished."""
    unchanged: bool = False
    """Whether the dataset had the result of this `job` already."""
    committed: bool = False
    """Whether this call has committed the result."""
    parts_to_come: list[int] = field(default_factory=list)
    """With `part`, the shares that the commit still waits for."""


def map(
    ds: Dataset,
    function: Callable[[Any], Any],
    url: Url,
    *,
    batch_size: int | None = None,
    job: str | None = None,
    on_error: Literal["raise", "skip"] = "raise",
    encoders: Encoders | None = None,
    append: bool = False,
    on_duplicate: Literal["error", "keep"] = "error",
    chunk_size: int | None = None,
    compression: CompressionOption = None,
    attrs: Mapping[str, Any] | None = None,
    split: str | None = None,
    message: str = "",
    workers: int | None = None,
    executor: Executor | None = None,
    part: tuple[int, int] | None = None,
    single_writer: bool = False,
    progress: bool | None = None,
    storage_options: Options = None,
) -> MapReport:
    """Write `function(sample)` for each sample, in order, as one version of another dataset.

    Values are stored as `Writer.append` stores them, and each field must get one kind of value.

    Args:
        ds: The dataset or view that the function reads.
        function: Gives a sample, `None` to drop it, or a list of samples. One with no `__key__` gets its
            input's id; in a list, that id with `_0`, `_1` and so on.
        batch_size: Give the function lists of this many samples. It then gives one result for each.
        job: A name for what the function does. Finished work is reused only under the same name, so give a
            function that computes something else a new one. With no name, every call starts anew.
        on_error: With `"skip"`, the samples for which the function raises are left out, and reported.
        encoders: As in `create`.
        workers: How many processes call the function, each with its own copy of it; or threads, if it does
            not pickle. By default only the caller does.
        part: As in `copy`. It needs `job`.
        url, append, on_duplicate, chunk_size, compression, attrs, split, message: As in `copy`.
        executor, single_writer, progress, storage_options: As in `copy`.

    Example:
        >>> def shrink(sample):
        ...     sample["jpg"].thumbnail((32, 32))
        ...     return sample
        >>> cs.map(cs.open("photos").decode("pil"), shrink, "small", job="32 pixels").samples
        10
    """
    check_call("map", ds, function, on_error, job)
    if part is not None and job is None:
        raise UsageError("part= needs job=, a name by which the shares know that they run the same function.")
    if batch_size is not None:
        batch_size = whole_number("batch_size", batch_size, 1)
    runner = Runner(1 if workers is None else workers, executor, progress, single_writer, part)
    destination = Destination.of(runner.root_at(url, storage_options), split)
    view = selection_of(ds)
    runner.check_reach(view.snapshot.storage)
    options = Layout.of(chunk_size, compression)
    change = copy_change("map", destination, [ds], append, on_duplicate, options, attrs, message)
    recipe = _Recipe(
        view=view.but(rows=range(0), criteria=()),
        function=function,
        batch_size=batch_size,
        skips=on_error == "skip",
        keeps_repeats=on_duplicate == "keep",
        schema=change.base.schema if change.base else (),
        encoders=encoders,
        is_named=job is not None,
        is_kept=executor is None,
    )
    recipe.intake()  # Checks the encoders.
    name = job or os.urandom(16)
    settings = batch_size, sorted(encoders or ()), options, check_attrs(attrs or {})
    request = ("map", name, _reading_of(ds), settings)
    work = Job(destination, _cut(ds, recipe), change, request, retries_errors=not recipe.skips)
    runner.finish(
        runner.unfinished([work]),
        unit="samples",
        processes=not view.snapshot.storage.in_process,
        is_uneven=True,
    )
    done = report_of([work])
    if done.errors:
        warnings.warn(first_of(done.errors), stacklevel=2)
    return MapReport(
        samples=done.samples,
        dropped=done.skipped,
        errors=done.errors,
        duplicates=done.duplicates,
        resumed=done.resumed,
        unchanged=done.unchanged,
        committed=done.committed,
        parts_to_come=done.parts_to_come,
    )


def _reading_of(ds: Dataset) -> object:
    """All that decides what the function is given. The job's name stands for a user's decoders too."""
    view = selection_of(ds)
    decoding = view.decoder and view.decoder.options | {"decoders": sorted(view.decoder.decoders)}
    return identity_of(ds), ds.field_names, view.with_source, decoding


@dataclass(frozen=True, kw_only=True)
class _Recipe:
    """What all the runs of one call share."""

    view: Selection
    """With no samples, so that a task carries only its own."""
    function: Callable[[Any], Any]
    batch_size: int | None
    skips: bool
    keeps_repeats: bool
    schema: tuple[Field, ...]
    """Of the dataset that is appended to."""
    encoders: Encoders | None
    is_named: bool
    is_kept: bool
    """Whether a process keeps its copy from task to task. Those of an executor outlive the job."""

    def intake(self) -> Intake:
        return Intake(self.schema, Layout(), self.encoders, like=self.view.fields)

    def __reduce__(self) -> tuple[Any, ...]:
        return _kept_recipe if self.is_kept else _load_recipe, (self._pickled,)

    @lazy_property
    def _pickled(self) -> bytes:
        """Made once, before this process calls the function, which may then load a model."""
        return dumps_for_worker({own.name: getattr(self, own.name) for own in fields(self)})


def _load_recipe(data: bytes) -> _Recipe:
    return _Recipe(**pickle.loads(data))


@lru_cache(maxsize=1)
def _kept_recipe(data: bytes) -> _Recipe:
    return _load_recipe(data)


def _cut(ds: Dataset, recipe: _Recipe) -> list[_Run]:
    rows = selection_of(ds).rows
    sample_bytes = ds.nbytes // max(len(rows), 1) + 1
    step = min(_RUN_BYTES // sample_bytes, _RUN_SAMPLES, thresholds.SEGMENT_ROWS, len(rows) // _FEWEST_RUNS)
    step = max(step, len(rows) // _MOST_RUNS, 1)
    step += -step % (recipe.batch_size or 1)
    starts = range(0, len(rows), step)
    return [_Run(recipe, start, rows[start : start + step], sample_bytes) for start in starts]


@dataclass(frozen=True)
class _Run(Unit):
    """Consecutive samples of the view."""

    recipe: _Recipe
    start: int
    positions: Positions
    sample_bytes: int

    @property
    def identity(self) -> object:
        return self.start, len(self.positions)

    @property
    def weight(self) -> int:
        return weight_of(self.amount, self.amount * self.sample_bytes)

    @property
    def amount(self) -> int:
        return len(self.positions)

    def stamp(self) -> object:
        return () if self.recipe.is_named else None

    def write(self, writer: SegmentWriter, report: Report) -> Outcome:
        view = self.recipe.view
        # The runs share a snapshot, which would keep all that they have read.
        view = view.but(snapshot=view.snapshot.for_one_pass(cached=False))
        failures = Failures(self.recipe.skips)
        output = _Output(self.recipe, writer)
        results = self._in_batches if self.recipe.batch_size else self._one_by_one
        for key, result in results(view, failures, report):
            try:
                samples = output.encode(key, result)
            except SchemaError:
                raise
            except Exception as error:
                # An encoder may be the first to read a picture that Pillow has only opened.
                failures.blame(key, error)
            else:
                output.add(samples)
        errors = tuple(encode_text(error) for error in failures.skipped)
        return Outcome(output.samples, skipped=output.dropped, errors=errors)

    def _one_by_one(self, view: Selection, failures: Failures, report: Report) -> Iterator[tuple[str, Any]]:
        batches = list(cut_batches(view.snapshot, self.positions, view.fields))
        for positions, stored in zip(
            batches, read_ahead(view.read, batches, view.snapshot.remote), strict=True
        ):
            for place, sample in enumerate(stored):
                key = sample[KEY]
                try:
                    result = self.recipe.function(*view.finish([sample], positions[place : place + 1]))
                except Exception as error:
                    failures.blame(key, error)
                else:
                    yield key, result
                stored[place] = {}
                report(1)

    def _in_batches(self, view: Selection, failures: Failures, report: Report) -> Iterator[tuple[str, Any]]:
        size = self.recipe.batch_size or 1
        for start in range(0, len(self.positions), size):
            batch = as_array(self.positions[start : start + size])
            for positions, results in call_on_batch(self.recipe.function, view, batch, failures):
                keys = view.snapshot.keys(positions)
                if not isinstance(results, list | tuple) or len(results) != len(keys):
                    raise SchemaError(
                        f"For the {len(keys):,} samples from {keys[0]!r} on, the function must give a list "
                        "with one result for each: a sample, None or a list of samples."
                    )
                yield from zip(keys, results, strict=True)
            report(len(batch))


_EncodedSample = tuple[bytes, list[tuple[Field, Encoded]]]


class _Output:
    """The rows that one run adds. A result is encoded at once, since the function may use its buffers again.

    Each run learns the fields' types for itself, so that they never depend on how runs are shared out.
    """

    def __init__(self, recipe: _Recipe, writer: SegmentWriter) -> None:
        self.samples = 0
        self.dropped = 0
        self._keeps_repeats = recipe.keeps_repeats
        self._writer = writer
        self._intake = recipe.intake()
        self._columns: dict[str, ColumnWriter] = {}

    def encode(self, key: str, result: Any) -> list[_EncodedSample]:
        if result is None:
            return []
        if isinstance(result, Mapping):
            return [self._encode_one(key, result)]
        encoded = []
        # A generator may yield one dict again and again, so each is encoded before the next is asked for.
        for number, sample in enumerate(result if isinstance(result, list | tuple | Iterator) else [result]):
            if not isinstance(sample, Mapping):
                raise SchemaError(
                    f"For sample {key!r} the function gave a {type(sample).__name__}. It must give a dict "
                    "of fields, None, or a list of dicts."
                )
            encoded.append(self._encode_one(f"{key}_{number}", sample))
        keys = [own for own, _ in encoded]
        if len(set(keys)) < len(keys) and not self._keeps_repeats:
            repeated = decode_text(max(keys, key=keys.count))
            raise SchemaError(
                f"For sample {key!r} the function gave several samples with the id {repeated!r}. Leave "
                f"out their {KEY} to have them numbered, or give each its own."
            )
        return encoded

    def _encode_one(self, key: str, sample: Mapping[str, Any]) -> _EncodedSample:
        if sample.get(KEY) is not None:
            key = sample[KEY]
        label = repr(key)
        values = []
        for name, given in sample.items():
            if given is None or name in RESERVED_FIELDS:
                continue
            kind, value = self._intake.value(name, given, label)
            if not kind or not value:
                continue
            if name not in self._columns:
                self._intake.accept([kind])
            values.append((kind, value))
        return check_key(key), values

    def add(self, samples: list[_EncodedSample]) -> None:
        self.samples += len(samples)
        self.dropped += not samples
        for key, values in samples:
            row = self._writer.add_key(key)
            for kind, value in values:
                column = self._columns.get(kind.name) or self._column_for(kind)
                column.add_one(row, *value)

    def _column_for(self, kind: Field) -> ColumnWriter:
        column = self._columns[kind.name] = self._writer.named_column(kind.name, type_of_field(kind))
        if type_of_field(column.field) != type_of_field(kind):
            raise mixed_types(column.field, kind)
        return column
