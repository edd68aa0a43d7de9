"""`export_tars` and `ShardWriter`: where shards are cut, in what order they are written, and the report."""

from __future__ import annotations

import json
import math
import os
import re
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import pairwise
from numbers import Real
from typing import Any, Literal, Self

import numpy as np

from chunkstore.api.dataset import Dataset, identity_of, selection_of
from chunkstore.checks import check_choice, check_seed
from chunkstore.errors import ChunkstoreError, DatasetExistsError, SchemaError, UsageError
from chunkstore.format.manifest import KEY
from chunkstore.permutation import derive_key, permute
from chunkstore.progress import counted, track
from chunkstore.read.selection import Selection
from chunkstore.read.snapshot import Snapshot
from chunkstore.storage.resolve import Options
from chunkstore.storage.urls import redact
from chunkstore.transfer import paths
from chunkstore.transfer.exporting.members import (
    NamedValue,
    Style,
    TarWriter,
    Written,
    running_key,
    to_members,
)
from chunkstore.transfer.exporting.stored import ExportOrder, ExportTask, sample_sizes, write_shard
from chunkstore.transfer.exporting.targets import Journal, Targets
from chunkstore.transfer.jobs import Workers
from chunkstore.transfer.own_tars import own_tars_among
from chunkstore.transfer.sidecars import SIDECARS, IndexedShard
from chunkstore.write.schema import check_key

MAX_COUNT = 100_000
MAX_SIZE = 3e9

_PROCESSES_FROM = 1_000_000
"""Members, from which the time that processes take to start is repaid."""
_SHUFFLE_MEMORY = 256 << 20


@dataclass(frozen=True, kw_only=True)
class ExportReport:
    """What `export_tars` wrote, and what it left out."""

    paths: list[str]
    """The shards, in order."""
    samples: int
    errors: list[str]
    """Each sample that was left out, and why."""
    nbytes: int
    """The size of the shards, as they are stored."""
    resumed: int = 0
    """The shards that an interrupted export had finished."""


def export_tars(
    samples: Dataset | Iterable[Mapping[str, Any]],
    pattern: str | os.PathLike[str],
    *,
    max_count: int = MAX_COUNT,
    max_size: float = MAX_SIZE,
    shards: int | None = None,
    start_shard: int = 0,
    shuffle_seed: int | None = None,
    renumber: bool = False,
    key_split: Literal["first", "last"] = "first",
    on_error: Literal["raise", "skip"] = "raise",
    post: Callable[[str], Any] | None = None,
    sidecars: Iterable[str] = (),
    overwrite: bool = False,
    workers: int | None = None,
    executor: Executor | None = None,
    progress: bool | None = None,
    storage_options: Options = None,
) -> ExportReport:
    """Write a dataset, a view or any samples as new WebDataset shards, the same on every run.

    The same call again finishes an interrupted export of a dataset. The pattern `-` is standard output.
    """
    if isinstance(samples, str | bytes | os.PathLike | Mapping) or not isinstance(samples, Iterable):
        raise UsageError(
            f"export_tars takes a Dataset from chunkstore.open, or dicts; not a {type(samples).__name__}."
        )
    pool = Workers(workers, executor, progress)
    seed = check_seed(shuffle_seed)
    shuffle_key = None if seed is None else derive_key("export", seed)
    kinds = list(dict.fromkeys([sidecars] if isinstance(sidecars, str) else sidecars))
    style = Style(bool(renumber), key_split, on_error, md5="wids" in kinds)
    targets = Targets(pattern, storage_options)
    cutter = _Cutter.of(max_count, max_size, shards, targets)
    export = _Export(targets, cutter, style, start_shard, kinds, overwrite, post)
    if isinstance(samples, Dataset):
        return _export_dataset(export, samples, shuffle_key, pool)
    return _export_iterable(export, samples, shuffle_key, progress)


class ShardWriter:
    """Takes samples one at a time, and writes the shards that `export_tars` would write of them.

    Use it in a `with` block. A shard appears only when it is whole: an exception that ends the block
    discards the unfinished one. A sample that is refused leaves the writer usable.
    """

    def __init__(
        self,
        pattern: str | os.PathLike[str],
        *,
        max_count: int = MAX_COUNT,
        max_size: float = MAX_SIZE,
        post: Callable[[str], Any] | None = None,
        start_shard: int = 0,
        on_error: Literal["raise", "skip"] = "raise",
        renumber: bool = False,
        key_split: Literal["first", "last"] = "first",
        overwrite: bool = False,
        storage_options: Options = None,
    ) -> None:
        style = Style(bool(renumber), key_split, on_error, md5=False)
        targets = Targets(pattern, storage_options)
        cutter = _Cutter.of(max_count, max_size, None, targets)
        self._export = _Export(targets, cutter, style, start_shard, [], overwrite, post)
        self._export.check_free(range(self._export.first, self._export.first + 1))
        self._feed = _Feed(self._export)

    @property
    def paths(self) -> list[str]:
        """The shards that are finished."""
        return list(map(self._export.targets.reported, self._feed.done))

    def write(self, sample: Mapping[str, Any]) -> None:
        """Add a dict of fields, with its id in `__key__`. Its values may be changed once this returns."""
        self._feed.add(sample)

    def close(self) -> None:
        """Finish the last shard."""
        if not self._feed.is_closed:
            self._feed.close()
            self._export.finish(self._feed.done, self._feed.errors, stacklevel=3)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.close()
        else:
            self._feed.discard()

    def __del__(self) -> None:
        # A refused argument leaves no feed.
        if hasattr(self, "_feed") and self._feed.unfinished_samples:
            shard = self._export.targets.label(self._export.first + len(self._feed.done))
            warnings.warn(
                f"A ShardWriter was never closed, so {shard}, with its last "
                f"{counted(self._feed.unfinished_samples, 'sample')}, was not written. "
                "Use it in a `with` block.",
                stacklevel=2,
            )


def _at_least(name: str, value: Any, least: int, whole: bool = True) -> float:
    """People write limits as `1e5` or `inf`, so a float will do."""
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not is_number or not value >= least or (whole and float(value) % 1 > 0):
        raise UsageError(f"{name} must be a whole number from {least}, not {value!r}.")
    return float(value)


@dataclass(frozen=True)
class _Cutter:
    """Says where one shard ends and the next starts."""

    max_count: float
    max_size: float
    shards: int | None

    @classmethod
    def of(cls, max_count: int, max_size: float, shards: int | None, targets: Targets) -> _Cutter:
        count = _at_least("max_count", max_count, 1)
        size = _at_least("max_size", max_size, 1, whole=False)
        if shards is not None:
            shards = int(_at_least("shards", shards, 1))
        if not targets.is_numbered and (count, size) == (MAX_COUNT, MAX_SIZE):
            return cls(math.inf, math.inf, shards)
        return cls(count, size, shards)

    def cuts(self, total: int, sizes: Iterable[np.ndarray] | None = None) -> list[int]:
        """Where each shard starts, and the last ends. `sizes` gives the samples', a window at a time."""
        if self.shards:
            if total < self.shards:
                raise UsageError(f"{total:,} samples cannot fill shards={self.shards:,}. Ask for fewer.")
            each = total // self.shards
            cuts = [each * number for number in range(self.shards + 1)]
        elif sizes is None:
            each = int(min(self.max_count, max(total, 1)))
            cuts = list(range(0, total + 1, each))
        else:
            cuts = self._cuts_by_size(sizes)
        if cuts[-1] < total:
            cuts.append(total)
        return cuts

    def _cuts_by_size(self, sizes: Iterable[np.ndarray]) -> list[int]:
        cuts = [0]
        start = 0
        carried = 0
        for window in sizes:
            # What the open shard would hold after each sample of the window.
            held = window.cumsum() + carried
            while True:
                last_by_size = int(held.searchsorted(self.max_size))
                last_by_count = cuts[-1] + self.max_count - 1 - start
                last = int(min(last_by_size, last_by_count))
                if last >= len(held):
                    break
                cuts.append(start + last + 1)
                held -= held[last]
            start += len(window)
            carried = int(held[-1])
        return cuts


class _Export:
    """What an export does before and after its shards, wherever their samples come from."""

    def __init__(
        self,
        targets: Targets,
        cutter: _Cutter,
        style: Style,
        start_shard: int,
        sidecars: list[str],
        overwrite: bool,
        post: Callable[[str], Any] | None,
    ) -> None:
        check_choice("key_split", style.key_split, ("first", "last"))
        check_choice("on_error", style.on_error, ("raise", "skip"))
        if post is not None and not callable(post):
            raise UsageError(f"post must be a function of a shard's path, not {post!r:.60}.")
        self.targets = targets
        self.cutter = cutter
        self.style = style
        self.first = int(_at_least("start_shard", start_shard, 0))
        self.overwrite = overwrite
        self._post = post
        for kind in sidecars:
            check_choice("Each of sidecars", kind, tuple(SIDECARS))
        if sidecars and targets.is_piped:
            raise UsageError("Sidecars need a folder to stand in, which a pipe has not. Leave out sidecars=.")
        if "composer" in sidecars and (self.first or paths.name_of(targets.url(7)) != "00007.tar"):
            raise UsageError(
                "The composer sidecar is for shards that are named %05d.tar, from 0. Use such a pattern."
            )
        self.sidecars = {kind: targets.beside(SIDECARS[kind][0]) for kind in sidecars}

    def check_free(self, numbers: range, is_resumed: bool = False) -> None:
        if numbers and numbers[-1] > self.first and not self.targets.is_numbered:
            raise UsageError(
                "The samples need several shards, but the pattern names one file. Put %06d in it."
            )
        if not self.overwrite and not is_resumed:
            self.targets.check_free([*map(self.targets.url, numbers), *self.sidecars.values()])

    def after_shard(self, number: int) -> None:
        if self._post:
            self._post(self.targets.path(number))

    def finish(
        self, done: dict[int, Written], errors: Sequence[str] = (), resumed: int = 0, stacklevel: int = 4
    ) -> ExportReport:
        self._write_sidecars(done)
        errors = [*errors, *(error for written in done.values() for error in written.errors)]
        notes = list(dict.fromkeys(note for written in done.values() for note in written.notes))
        # Shards tend to have the same fault, each with another id.
        del notes[2:]
        if errors:
            notes.append(f"{len(errors):,} samples were left out. The first: {errors[0]}")
        following = self.first + len(done)
        if self.overwrite and self.targets.is_numbered and self.targets.exists(self.targets.url(following)):
            notes.append(
                f"{self.targets.label(following)} is not from this export. Remove it and any later ones, "
                "if they are stale."
            )
        for note in notes:
            warnings.warn(note, stacklevel=stacklevel)
        return ExportReport(
            paths=list(map(self.targets.reported, done)),
            samples=sum(written.samples for written in done.values()),
            errors=errors,
            nbytes=sum(written.size for written in done.values()),
            resumed=resumed,
        )

    def _write_sidecars(self, done: dict[int, Written]) -> None:
        if not self.sidecars:
            return
        targets = self.targets
        title = re.sub(r"[-_.]*[0-9]*\..*", "", paths.name_of(targets.url(0))) or "shards"
        shards = [
            IndexedShard(targets.name_in_folder(number), written.samples, written.size, written.md5)
            for number, written in done.items()
        ]
        for kind, url in self.sidecars.items():
            try:
                content = SIDECARS[kind][1](shards, title)
            except ValueError as error:
                raise UsageError(
                    f"The shards were written, but not the {kind} sidecar: {error}. Export with shards=."
                ) from None
            targets.files.write_bytes(url, json.dumps(content, indent=2).encode() + b"\n")


# A dataset: its shards are planned first, and written in parallel.


def _export_dataset(export: _Export, ds: Dataset, shuffle_key: int | None, workers: Workers) -> ExportReport:
    selection = selection_of(ds)
    targets = export.targets
    workers.check_reach(selection.snapshot.storage)
    if workers.executor and targets.is_standard_output:
        raise UsageError("Standard output belongs to this process. Leave out executor=.")
    snapshot = _snapshot_to_export(selection.snapshot, is_shuffled=shuffle_key is not None)
    order = ExportOrder(selection.rows, shuffle_key)
    cuts = _plan_cuts(export, selection, snapshot, order)
    parts = {number: range(*ends) for number, ends in enumerate(pairwise(cuts), export.first)}
    if not parts and not targets.is_numbered:
        parts = {export.first: range(0)}

    journal = Journal(targets, export.first, (identity_of(ds), shuffle_key, export.style, cuts))
    numbers = range(export.first, export.first + len(parts))
    if not targets.is_piped and (export.overwrite or snapshot.fetcher.tars):
        _spare_tars(snapshot, [*map(export.targets.url, numbers), *export.sidecars.values()])
    export.check_free(numbers, journal.is_resumed)
    resumed = len(journal.done)
    tasks = [
        ExportTask(snapshot, selection.fields, *order.part(part), part.start, export.style, targets, number)
        for number, part in parts.items()
        if number not in journal.done
    ]
    targets.remove_leftovers([journal.url, *export.sidecars.values(), *map(targets.url, parts)])
    journal.save()
    members = sum(len(task.numbers) for task in tasks) * len(selection.fields)
    in_process = snapshot.storage.in_process or targets.in_process
    processes = members >= _PROCESSES_FROM and not in_process
    nbytes = ds.nbytes * len(tasks) // max(len(parts), 1)
    try:
        results = workers.run("export", write_shard, tasks, nbytes, processes=processes)
        with closing(results):
            for index, written in results:
                export.after_shard(tasks[index].shard)
                journal.note(tasks[index].shard, written)
    except BaseException as error:
        # A shard may be whole before it is noted, so the journal stays unless no rerun could succeed.
        with suppress(ChunkstoreError):
            if isinstance(error, SchemaError) and not journal.done:
                journal.remove()
            else:
                journal.save()
        raise
    report = export.finish({number: journal.done[number] for number in parts}, resumed=resumed)
    journal.remove()
    return report


def _spare_tars(snapshot: Snapshot, urls: list[str]) -> None:
    for url in own_tars_among(snapshot, urls):
        raise DatasetExistsError(
            f"{redact(url)} is one of the tars that the dataset has indexed in place, and is never "
            "overwritten. Export to another folder."
        )


def _snapshot_to_export(snapshot: Snapshot, is_shuffled: bool) -> Snapshot:
    if is_shuffled:
        return snapshot.for_one_pass(memory=_SHUFFLE_MEMORY)
    # One pass in order would only push everything else out of the cache.
    return snapshot.for_one_pass(cached=False)


def _plan_cuts(export: _Export, selection: Selection, snapshot: Snapshot, order: ExportOrder) -> list[int]:
    # A list of rows may repeat them, and so hold more than the fields do.
    stored_size = sum(field.nbytes for field in selection.fields)
    may_fill = not isinstance(selection.rows, range) or stored_size >= export.cutter.max_size
    windows = order.windows(range(len(selection)))
    sizes = (sample_sizes(snapshot, window, selection.fields, export.style) for window in windows)
    cuts = export.cutter.cuts(len(selection), sizes if may_fill else None)
    if "composer" in export.sidecars and len({end - start for start, end in pairwise(cuts[:-1])}) > 1:
        raise UsageError(
            "The composer sidecar is for shards of equal count. Pass shards=, or a larger max_size."
        )
    return cuts


# Other samples: each shard is cut as it fills.


def _export_iterable(
    export: _Export, samples: Iterable[Any], shuffle_key: int | None, progress: bool | None
) -> ExportReport:
    total = None
    counts = None
    if isinstance(samples, Sequence):
        total = len(samples)
        if export.cutter.shards:
            counts = [end - start for start, end in pairwise(export.cutter.cuts(total))]
        if shuffle_key is not None:
            samples = map(samples.__getitem__, permute(np.arange(total), total, shuffle_key).tolist())
    elif shuffle_key is not None or export.cutter.shards:
        raise UsageError(
            "shuffle_seed= and shards= need to know all the samples first. Pass a Dataset or a list."
        )
    feed = _Feed(export, counts)
    try:
        with track("export", total, progress, "samples") as bar:
            for sample in samples:
                feed.add(sample)
                bar.advance(1)
        feed.close()
    except BaseException:
        feed.discard()
        raise
    return export.finish(feed.done, feed.errors)


class _Feed:
    """Writes samples as they come. After a failure to write, it takes no more."""

    def __init__(self, export: _Export, counts: list[int] | None = None) -> None:
        """`counts` has each shard's samples, if they are known."""
        self._export = export
        self._counts = counts
        self._writer: TarWriter | None = None
        self._offered = 0
        self.done: dict[int, Written] = {}
        self.errors: list[str] = []
        """The samples that could not be encoded."""
        self.is_closed = False

    @property
    def unfinished_samples(self) -> int:
        return self._writer.samples if self._writer else 0

    def add(self, sample: Any) -> None:
        if self.is_closed:
            raise UsageError("The writer is closed, or has failed. Make a new one, with start_shard=.")
        number = self._offered
        self._offered += 1
        try:
            key, members = self._encode(sample, number)
        except SchemaError as error:
            if self._export.style.on_error == "raise":
                raise
            self.errors.append(str(error))
            return
        writer = self._writer or self._start_shard()
        try:
            writer.check_key(key)
        except SchemaError as error:
            writer.reject(error)
            return
        try:
            writer.add(key, members)
            if self._is_full(writer):
                self._finish_shard(writer)
        except BaseException:
            self.discard()
            raise

    def close(self) -> None:
        needs_one_file = not self.done and not self._export.targets.is_numbered
        try:
            if self._writer or needs_one_file:
                self._finish_shard(self._writer or self._start_shard())
        finally:
            self.discard()

    def discard(self) -> None:
        self.is_closed = True
        if self._writer:
            self._writer.discard()
            self._writer = None

    def _encode(self, sample: Any, number: int) -> tuple[bytes, list[NamedValue]]:
        style = self._export.style
        if not isinstance(sample, Mapping):
            raise SchemaError(f"Sample {number:,} is a {type(sample).__name__}, not a dict of fields.")
        if style.renumber:
            key = running_key(number)
        elif KEY in sample:
            key = check_key(sample[KEY])
        else:
            raise SchemaError(f"Sample {number:,} has no __key__. Give it one, or pass renumber=True.")
        # The caller may fill its buffers again.
        return key, [(suffix, bytes(value)) for suffix, value in to_members(key, sample, style.key_split)]

    def _is_full(self, writer: TarWriter) -> bool:
        if self._counts:
            return writer.samples == self._counts[len(self.done)]
        cutter = self._export.cutter
        return writer.samples >= cutter.max_count or writer.value_bytes >= cutter.max_size

    def _start_shard(self) -> TarWriter:
        export = self._export
        number = export.first + len(self.done)
        export.check_free(range(number, number + 1))
        export.targets.remove_leftovers([export.targets.url(number), *export.sidecars.values()])
        self._writer = export.targets.open(number, export.style)
        return self._writer

    def _finish_shard(self, writer: TarWriter) -> None:
        number = self._export.first + len(self.done)
        self.done[number] = writer.finish()
        self._writer = None
        self._export.after_shard(number)
