"""`import_tars`: plans the work, hands it to the workers, and commits it."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from itertools import groupby
from typing import Any, Literal

from chunkstore.bridge.arguments import check_choice, check_shared
from chunkstore.bridge.importing.earlier import match_earlier
from chunkstore.bridge.importing.receipts import Book, Receipt
from chunkstore.bridge.importing.report import ImportReport
from chunkstore.bridge.importing.shard import Rules
from chunkstore.bridge.importing.tasks import Task, pack, run_task, task_weight
from chunkstore.bridge.scanning.naming import parts_of_ids
from chunkstore.bridge.sources import (
    STDIN,
    Found,
    Shard,
    Sources,
    find_shards,
    missing,
    plain_name,
    with_names,
)
from chunkstore.bridge.workers import ordered_map, run_tasks, worker_count
from chunkstore.dataset.changing import find_target
from chunkstore.dataset.commits.changes import Change
from chunkstore.dataset.commits.commit import commit, register_split
from chunkstore.dataset.commits.conflicts import conflict
from chunkstore.dataset.commits.duplicates import Repeats, total
from chunkstore.dataset.commits.transaction import check_message, check_writable
from chunkstore.dataset.reading.snapshot import Snapshot
from chunkstore.dataset.writer import check_attrs
from chunkstore.dataset.writing.key_building import MapTasks
from chunkstore.dataset.writing.layout import CompressionOption, Layout
from chunkstore.errors import (
    ConflictError,
    CorruptionError,
    DatasetExistsError,
    SchemaError,
    ShardError,
    UsageError,
)
from chunkstore.format.manifest import Fence
from chunkstore.format.names import decode_text
from chunkstore.progress import track
from chunkstore.storage.base import Storage
from chunkstore.storage.resolve import Options, Url, resolve
from chunkstore.storage.uploads import delete_quietly

_CLUSTER_TASKS = 32
"""An executor does not tell its size, so its work is cut into at least this many tasks."""
_PROCESSES_FROM = 4 << 30
"""Bytes of shards, times the workers beyond the first. Below it, threads win by starting at once."""


def import_tars(
    sources: Sources,
    url: Url,
    *,
    workers: int | None = None,
    executor: Executor | None = None,
    append: bool = False,
    on_error: Literal["raise", "skip", "salvage"] = "raise",
    on_duplicate: Literal["keep", "error", "prefix"] = "keep",
    key_split: Literal["first", "last"] = "first",
    fields: Iterable[str] | None = None,
    chunk_size: int | None = None,
    compression: CompressionOption = None,
    attrs: Mapping[str, Any] | None = None,
    split: str | None = None,
    message: str = "",
    single_writer: bool = False,
    progress: bool | None = None,
    storage_options: Options = None,
    source_options: Options = None,
) -> ImportReport:
    """Import WebDataset shards as one version.

    The same call again finishes an interrupted import, and does nothing after a finished one.
    `source_options` are for the shards' store; by default they are `storage_options`.
    """
    check_choice("on_error", on_error, ("raise", "skip", "salvage"))
    check_choice("on_duplicate", on_duplicate, ("keep", "error", "prefix"))
    check_choice("key_split", key_split, ("first", "last"))
    rules = Rules(key_split, _check_fields(fields), on_duplicate == "prefix", on_error)
    count, root = worker_count(workers, executor), resolve(url, storage_options)
    check_shared(root, executor)
    template = Change(
        operation="import",
        message=check_message(message),
        base=None,
        mode="edit",
        layout=Layout.of(chunk_size, compression),
        attrs=check_attrs({} if attrs is None else attrs),
        duplicates="refuse" if on_duplicate == "error" else "count",
    )
    options = storage_options if source_options is None else source_options
    found = find_shards(sources, options, missing_ok=on_error != "raise")
    present = [shard for shard in found.shards if shard.stat]
    if split is not None and present[0].split is not None:
        raise UsageError(
            "The source is a folder of splits already. Leave out split=, or name one split's folder."
        )
    names = dict.fromkeys(shard.split for shard in present)
    jobs = [
        _Job(
            root,
            split if name is None else name,
            [s for s in present if s.split == name],
            rules,
            options,
            append,
            template,
        )
        for name in names
    ]
    if any(job.shards for job in jobs):
        check_writable(root, single_writer)
        _scan(jobs, count, executor, progress)
        _check_samples(jobs, rules)
        for job in jobs:
            job.commit(ordered_map(count, executor))
    return _report(jobs, found, rules)


def _check_fields(fields: Iterable[str] | None) -> tuple[str, ...] | None:
    if fields is None:
        return None
    names = list(fields) if isinstance(fields, Iterable) and not isinstance(fields, str) else [fields]
    if not names or not all(isinstance(name, str) for name in names):
        raise UsageError(f"fields must be a list of names such as ['jpg', 'cls'], not {fields!r:.60}.")
    return tuple(sorted({name.lower().removeprefix(".") for name in names}))


class _Job:
    """The import into one dataset or split."""

    def __init__(
        self,
        root: Storage,
        split: str | None,
        given: list[Shard],
        rules: Rules,
        options: Options,
        append: bool,
        template: Change,
    ) -> None:
        self._root, self.split, self._given, self._rules, self._options, self._append = (
            root,
            split,
            given,
            rules,
            options,
            append,
        )
        self.storage, base = find_target(root, split)
        snapshot = Snapshot(self.storage, base) if base else None
        self.shards = self._new_shards(snapshot)
        old = snapshot.attrs if snapshot is not None else {}
        self._change = replace(
            template,
            base=base,
            layout=template.layout.for_dataset(base),
            old_attrs=old,
            attrs=old | template.attrs,
        )
        self._book = Book.of(self.storage, (rules, self._change.layout))
        self.receipts = self._book.usable(self.shards, base.fence if base else Fence()) if self.shards else {}
        self.resumed = sum(len(receipt.outcomes) for receipt in self.receipts.values())
        self.repeats = Repeats()

    def _new_shards(self, snapshot: Snapshot | None) -> list[Shard]:
        sources = [shelved.source for shelved in snapshot.sources()] if snapshot is not None else []
        matches = match_earlier(self._given, sources, self._rules, self._options, self._append)
        self.earlier = [(shard, source) for shard, source in zip(self._given, matches, strict=True) if source]
        new = [shard for shard, source in zip(self._given, matches, strict=True) if not source]
        if new and snapshot is not None and not self._append:
            known = any(source.details.get("origin") == new[0].origin for source in sources)
            cause = "has changed since it was imported, or had other options" if known else "is not in it"
            raise DatasetExistsError(
                f"There is a dataset at {self.storage} already, and {new[0].label} {cause}. "
                "Pass append=True to add "
                "to it, or import to another place."
            )
        # Naming them all gives a shard the same name, whichever others are in the dataset already.
        own = {id(source) for _, source in self.earlier}
        named = with_names(
            self._given,
            (s.name for s in sources if id(s) not in own and (s.rows or "damaged" not in s.details)),
        )
        fresh = [shard for shard, source in zip(named, matches, strict=True) if not source]
        if {plain_name(shard.name) for shard in fresh}.isdisjoint(
            plain_name(source.name) for _, source in self.earlier
        ):
            return fresh
        return with_names(new, (source.name for source in sources))

    def unfinished(self) -> list[tuple[int, list[Shard]]]:
        """The runs of consecutive shards that have no receipt, each with the index of its first."""
        done = {at + n for at, receipt in self.receipts.items() for n in range(len(receipt.outcomes))}
        runs = (
            list(run) for is_done, run in groupby(range(len(self.shards)), done.__contains__) if not is_done
        )
        return [(run[0], self.shards[run[0] : run[-1] + 1]) for run in runs]

    def task(self, shards: Sequence[Shard]) -> Task:
        return Task(shards, self._rules, self._change.layout, self._book, self._options)

    @property
    def ordered(self) -> list[Receipt]:
        return [receipt for _, receipt in sorted(self.receipts.items())]

    def commit(self, map_tasks: MapTasks) -> None:
        if not self.shards:
            return
        if self.split is not None:
            register_split(self._root, self.split)
        change = replace(self._change, drafts=[receipt.draft for receipt in self.ordered])
        try:
            manifest, self.repeats = commit(self.storage, change, map_tasks, self._guard)
            change.layout.warn_of_unused(manifest.fields)
        except (ConflictError, CorruptionError, DatasetExistsError):
            # The same import may have been running somewhere else too, and have won.
            _, base = find_target(self._root, self.split)
            if (
                base is None
                or base == change.base
                or any(s.is_piped for s in self.shards)
                or self._new_shards(Snapshot(self.storage, base))
            ):
                raise
            self.shards, self.receipts = [], {}
        delete_quietly(
            self.storage,
            [self._book.name(r.outcomes[0].fingerprint) for r in self.ordered if r.outcomes[0].fingerprint],
        )

    def _guard(self, current: Snapshot) -> None:
        base = self._change.base
        if base is None and not self._append:
            raise DatasetExistsError(
                f"Another writer has made a dataset at {self.storage}. Pass append=True to add to it."
            )
        names = {plain_name(shard.name) for shard in self.shards}
        for source, _, _ in current.sources():
            if source.version > (base.version if base else 0) and plain_name(source.name) in names:
                raise conflict(current, f"also imported a shard named {source.name!r}")


def _scan(jobs: list[_Job], workers: int, executor: Executor | None, progress: bool | None) -> None:
    runs = [(job, first, shards) for job in jobs for first, shards in job.unfinished()]
    left = [shard for _, _, shards in runs for shard in shards]
    target = task_weight(left, max(workers, _CLUSTER_TASKS) if executor else workers)
    places, tasks = [], []
    for job, first, shards in runs:
        for group in pack(shards, target):
            places.append((job, first))
            tasks.append(job.task(group))
            first += len(group)
    sizes = [shard.stat.size if shard.stat else None for shard in left]
    size = None if None in sizes else sum(filter(None, sizes))
    here = any(shard.url.startswith(("memory://", "/dev/")) or shard.url == STDIN for shard in left)
    if here and executor:
        raise UsageError("Standard input and memory:// belong to this process. Leave out executor=.")
    processes = (
        not here
        and not jobs[0].storage.in_process
        and (size is None or size * (workers - 1) >= _PROCESSES_FROM)
        and len(left) > 2
    )
    with track("import", size, progress) as bar:
        for index, receipts in run_tasks(
            run_task, tasks, workers=workers, executor=executor, processes=processes, advance=bar.advance
        ):
            job, first = places[index]
            for receipt in receipts:
                job.receipts[first] = receipt
                first += len(receipt.outcomes)


def _problems(job: _Job) -> list[str]:
    outcomes = (outcome for receipt in job.ordered for outcome in receipt.outcomes)
    return [
        f"{shard.label} {decode_text(outcome.problem)}; "
        + (f"its first {outcome.samples:,} samples were kept." if outcome.samples else "it was left out.")
        for shard, outcome in zip(job.shards, outcomes, strict=True)
        if outcome.problem
    ]


def _field_names(jobs: list[_Job]) -> list[str]:
    return list(
        dict.fromkeys(field.name for job in jobs for receipt in job.ordered for field in receipt.draft.fields)
    )


def _check_samples(jobs: list[_Job], rules: Rules) -> None:
    outcomes = [outcome for job in jobs for receipt in job.ordered for outcome in receipt.outcomes]
    if not any(outcome.samples for outcome in outcomes) and not any(job.earlier for job in jobs):
        if problems := [problem for job in jobs for problem in _problems(job)]:
            raise ShardError(f"No sample could be imported. {problems[0]}")
        skipped = sum(outcome.skipped for outcome in outcomes)
        cause = (
            f"none of the {skipped:,} members is a file named like ID.FIELD"
            if skipped
            else "there are no members"
        )
        first = next(job.shards[0].label for job in jobs if job.shards)
        raise ShardError(
            f"There are no samples in {first}{' or the other shards' * (len(outcomes) > 1)}: {cause}. "
            "Check the sources."
        )
    if rules.fields and any(outcome.samples for outcome in outcomes) and not _field_names(jobs):
        raise SchemaError(
            f"No sample has any of the fields {list(rules.fields)}. Check their names, or leave out fields=."
        )


def _report(jobs: list[_Job], found: Found, rules: Rules) -> ImportReport:
    warn: Callable[[str], None] = lambda text: warnings.warn(text, stacklevel=4)  # noqa: E731
    unchanged = not any(job.shards for job in jobs)
    outcomes = [outcome for job in jobs for receipt in job.ordered for outcome in receipt.outcomes]
    counts: Counter[str] = Counter()
    splits = {}
    for job in jobs:
        new = [outcome.samples for receipt in job.ordered for outcome in receipt.outcomes]
        counts.update(
            {shard.url: source.rows for shard, source in job.earlier}
            | dict(zip((s.url for s in job.shards), new, strict=True))
        )
        splits[job.split] = sum(source.rows for _, source in job.earlier) if unchanged else sum(new)
    errors = [
        missing(shard).split(". Check")[0] + "; it was left out." for shard in found.shards if not shard.stat
    ]
    errors += [problem for job in jobs for problem in _problems(job)]
    repeats = total(job.repeats for job in jobs)
    if errors:
        warn(errors[0] + (f" The report's errors list {len(errors) - 1:,} more." if len(errors) > 1 else ""))
    if repeats.count:
        warn(
            f"{repeats.count:,} samples have the id of an earlier one, such as {repeats.example!r}. "
            "All are kept, and "
            "can be read by position. on_duplicate='prefix' puts each shard's name before its ids."
        )
    if strange := sum(outcome.strange for outcome in outcomes):
        warn(
            f"{strange:,} members were skipped: they are devices, "
            "or links to something that is not in their shard."
        )
    names = _field_names(jobs)
    if rules.key_split == "first" and (suspects := parts_of_ids(names)):
        warn(
            f"The field {suspects[0]!r} looks like the end of an id with a dot in it. If so, "
            "pass key_split='last'."
        )
    if not unchanged and (absent := [name for name in rules.fields or () if name not in names]):
        warn(f"fields= names {absent[0]!r}, but no sample has it.")
    for name, expected, shards in found.expected:
        if (actual := sum(counts[shard.url] for shard in shards)) != expected:
            warn(f"{name} promises {expected:,} samples, but the shards beside it gave {actual:,}.")
    return ImportReport(
        samples=sum(splits.values()),
        shards=sum(len(job.earlier) for job in jobs)
        if unchanged
        else sum(bool(o.samples or not o.problem) for o in outcomes),
        skipped=sum(outcome.skipped for outcome in outcomes),
        duplicates=repeats.count,
        errors=errors,
        nbytes=sum(outcome.nbytes for outcome in outcomes),
        unchanged=unchanged,
        resumed=sum(job.resumed for job in jobs),
        splits={name: count for name, count in splits.items() if name is not None},
    )
