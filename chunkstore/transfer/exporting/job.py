"""One export, of a dataset in parallel or of other samples in turn, with its sidecars and its report."""

from __future__ import annotations

import json
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from chunkstore.api.dataset import Dataset, identity_of, selection_of
from chunkstore.checks import check_choice
from chunkstore.errors import ChunkstoreError, SchemaError, UsageError
from chunkstore.format.manifest import KEY
from chunkstore.parallel import run_tasks
from chunkstore.permutation import permute
from chunkstore.progress import track
from chunkstore.read.fetching import ONE_PASS_MEMORY
from chunkstore.read.snapshot import Snapshot
from chunkstore.transfer.exporting.limits import Limits
from chunkstore.transfer.exporting.members import Member, to_members
from chunkstore.transfer.exporting.shard_writer import ShardWriter, Style, Written, running_key
from chunkstore.transfer.exporting.stored import Order, Task, sample_sizes, write_shard
from chunkstore.transfer.exporting.targets import Journal, Targets
from chunkstore.transfer.jobs import check_shared
from chunkstore.transfer.sidecars import SIDECARS, IndexedShard
from chunkstore.write.schema import check_key

_PROCESSES_FROM = 1_000_000
"""Members, from which the time that processes take to start is repaid."""
_SHUFFLE_MEMORY = 256 << 20


@dataclass(frozen=True, kw_only=True)
class ExportReport:
    paths: list[str]
    samples: int
    errors: list[str]
    """Each sample that was left out, and why."""
    nbytes: int
    resumed: int = 0
    """The shards that an interrupted export had finished."""


class Export:
    def __init__(
        self,
        targets: Targets,
        limits: Limits,
        first: int,
        sidecars: list[str],
        overwrite: bool,
        post: Callable[[str], Any] | None,
    ) -> None:
        self._targets, self._limits, self._first, self._overwrite, self._post = (
            targets,
            limits,
            first,
            overwrite,
            post,
        )
        for kind in sidecars:
            check_choice("Each of sidecars", kind, tuple(SIDECARS))
        if sidecars and targets.is_piped:
            raise UsageError(
                "Sidecars need a folder to stand in, which pipe: does not give. Leave out sidecars=."
            )
        if "composer" in sidecars and (first or not targets.url(7).endswith("/00007.tar")):
            raise UsageError(
                "The composer sidecar is for shards that are named %05d.tar, from 0. Use such a pattern."
            )
        self._sidecars = {kind: targets.beside(SIDECARS[kind][0]) for kind in sidecars}

    def _check(self, numbers: range, resumed: bool = False) -> None:
        if numbers and numbers[-1] > self._first and not self._targets.is_numbered:
            raise UsageError(
                "The samples need several shards, but the pattern names one file. Put %06d in it."
            )
        if not self._overwrite and not resumed:
            self._targets.check_free([*map(self._targets.url, numbers), *self._sidecars.values()])

    def of_dataset(
        self,
        ds: Dataset,
        key: int | None,
        style: Style,
        workers: int | None,
        executor: Executor | None,
        progress: bool | None,
    ) -> ExportReport:
        view, targets = selection_of(ds), self._targets
        old, order = view.snapshot, Order(view.rows, key)
        check_shared(old.storage, executor)
        # One pass in order would only push everything else out of the cache.
        keeping = (
            (None, old.memory_map, ONE_PASS_MEMORY)
            if key is None
            else (old.cache, old.memory_map, _SHUFFLE_MEMORY)
        )
        snapshot = Snapshot(old.storage, old.manifest, *keeping)
        may_fill = (
            not isinstance(view.rows, range)
            or sum(field.nbytes for field in view.fields) >= self._limits.size
        )
        sizes = (
            sample_sizes(snapshot, window, view.fields, style) for window in order.windows(range(len(view)))
        )
        cuts = self._limits.cuts(len(view), sizes if may_fill else None)
        parts = dict(enumerate(map(range, cuts, cuts[1:]), self._first)) or (
            {} if targets.is_numbered else {self._first: range(0)}
        )
        if "composer" in self._sidecars and len({len(part) for part in list(parts.values())[:-1]}) > 1:
            raise UsageError(
                "The composer sidecar is for shards of equal count. Pass shards=, or a larger max_size."
            )
        journal = Journal(targets, self._first, (identity_of(ds), key, style, cuts))
        self._check(range(self._first, self._first + len(parts)), journal.is_resumed)
        resumed, left = len(journal.done), [number for number in parts if number not in journal.done]
        tasks = [
            Task(
                snapshot,
                view.fields,
                *order.part(parts[n]),
                parts[n].start,
                targets.url(n),
                targets.label(n),
                style,
                targets.options,
            )
            for n in left
        ]
        if journal.is_resumed:
            targets.remove_leftovers([journal.url, *(task.url for task in tasks)])
        journal.save()
        members = sum(len(task.numbers) for task in tasks) * len(view.fields)
        processes = (
            members >= _PROCESSES_FROM
            and not old.storage.in_process
            and not targets.url(0).startswith("memory://")
        )
        try:
            with track("export", ds.nbytes * len(left) // max(len(parts), 1), progress) as bar:
                results = run_tasks(
                    write_shard,
                    tasks,
                    workers=workers,
                    executor=executor,
                    processes=processes,
                    advance=bar.advance,
                )
                with closing(results):
                    for index, written in results:
                        self._after(left[index])
                        journal.note(left[index], written)
        except BaseException as error:
            # A shard may be whole before it is noted, so the journal stays unless no rerun could succeed.
            with suppress(ChunkstoreError):
                journal.remove() if isinstance(error, SchemaError) and not journal.done else journal.save()
            raise
        report = self._finish({number: journal.done[number] for number in parts}, resumed)
        journal.remove()
        return report

    def of_iterable(self, samples: Any, key: int | None, style: Style, progress: bool | None) -> ExportReport:
        limits, targets = self._limits, self._targets
        total = len(samples) if isinstance(samples, Sequence) else None
        counts = [end - start for start, end in pairwise(limits.cuts(total or 0))] if limits.shards else None
        if key is not None:
            samples = map(samples.__getitem__, permute(np.arange(len(samples)), len(samples), key).tolist())
        done: dict[int, Written] = {}
        errors: list[str] = []
        writer: ShardWriter | None = None

        def start() -> ShardWriter:
            number = self._first + len(done)
            self._check(range(number, number + 1))
            return ShardWriter(targets.url(number), targets.label(number), style, targets.options)

        def finish(writer: ShardWriter) -> None:
            done[number := self._first + len(done)] = writer.finish()
            self._after(number)

        try:
            with track("export", total, progress, "samples") as bar:
                for name, members in _encode(samples, style, errors):
                    writer = writer or start()
                    try:
                        writer.check_key(name)
                    except SchemaError as error:
                        writer.reject(error)
                        continue
                    writer.add(name, members)
                    bar.advance(1)
                    if (
                        writer.samples == counts[len(done)]
                        if counts
                        else writer.samples >= limits.count or writer.value_bytes >= limits.size
                    ):
                        finish(writer)
                        writer = None
            if writer or not (done or targets.is_numbered):
                finish(writer := writer or start())
        except BaseException:
            if writer:
                writer.discard()
            raise
        return self._finish(done, 0, errors)

    def _after(self, number: int) -> None:
        if self._post:
            self._post(self._targets.path(number))

    def _finish(self, done: dict[int, Written], resumed: int, errors: Sequence[str] = ()) -> ExportReport:
        targets = self._targets
        for kind, url in self._sidecars.items():
            folder = url.rpartition("/")[0]
            entries = [
                IndexedShard(targets.url(number)[len(folder) + 1 :], *written[:3])
                for number, written in done.items()
            ]
            title = re.sub(r"[-_.]*[0-9]*\..*", "", targets.url(0).rpartition("/")[2]) or "shards"
            try:
                content = SIDECARS[kind][1](entries, title)
            except ValueError as error:
                raise UsageError(
                    f"The shards were written, but not the {kind} sidecar: {error}. Export with shards=."
                ) from None
            targets.files.write_bytes(url, json.dumps(content, indent=2).encode() + b"\n")
        errors = [*errors, *(error for written in done.values() for error in written.errors)]
        if errors:
            warnings.warn(f"{len(errors):,} samples were left out. The first: {errors[0]}", stacklevel=4)
        if (
            self._overwrite
            and targets.is_numbered
            and targets.exists(targets.url(after := self._first + len(done)))
        ):
            warnings.warn(
                f"{targets.label(after)} is not from this export. Remove it and any later ones, "
                "if they are stale.",
                stacklevel=4,
            )
        return ExportReport(
            paths=[targets.path(number) if targets.is_piped else targets.label(number) for number in done],
            samples=sum(written.samples for written in done.values()),
            errors=list(errors),
            nbytes=sum(written.size for written in done.values()),
            resumed=resumed,
        )


def _encode(samples: Iterable[Any], style: Style, errors: list[str]) -> Iterator[tuple[bytes, list[Member]]]:
    for number, sample in enumerate(samples):
        try:
            if not isinstance(sample, Mapping):
                raise SchemaError(f"Sample {number:,} is a {type(sample).__name__}, not a dict of fields.")
            if not style.renumber and KEY not in sample:
                raise SchemaError(f"Sample {number:,} has no __key__. Give it one, or pass renumber=True.")
            key = running_key(number) if style.renumber else check_key(sample[KEY])
            members = to_members(key, sample, style.key_split)
        except SchemaError as error:
            if style.on_error == "raise":
                raise
            errors.append(str(error))
        else:
            # The caller may fill its buffers again.
            yield key, [(suffix, bytes(value)) for suffix, value in members]
