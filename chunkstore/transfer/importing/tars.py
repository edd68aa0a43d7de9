"""`import_tars`: plans the work, hands it to the workers, and commits it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from concurrent.futures import Executor
from typing import Any, Literal

from chunkstore.checks import check_choice
from chunkstore.commit.changes import Change
from chunkstore.commit.transaction import check_message, check_writable
from chunkstore.errors import (
    UsageError,
)
from chunkstore.parallel import ordered_map, run_tasks, worker_count
from chunkstore.progress import track
from chunkstore.storage.resolve import Options, Url, resolve
from chunkstore.transfer.importing.job import Job
from chunkstore.transfer.importing.report import ImportReport
from chunkstore.transfer.importing.shard import Rules
from chunkstore.transfer.importing.summary import check_samples, summarise
from chunkstore.transfer.importing.tasks import pack, run_task, task_weight
from chunkstore.transfer.jobs import check_shared
from chunkstore.transfer.sources import (
    STDIN,
    Sources,
    find_shards,
)
from chunkstore.write.layout import CompressionOption, Layout
from chunkstore.write.schema import check_attrs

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
        Job(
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
        check_samples(jobs, rules)
        for job in jobs:
            job.commit(ordered_map(count, executor))
    return summarise(jobs, found, rules)


def _check_fields(fields: Iterable[str] | None) -> tuple[str, ...] | None:
    if fields is None:
        return None
    names = list(fields) if isinstance(fields, Iterable) and not isinstance(fields, str) else [fields]
    if not names or not all(isinstance(name, str) for name in names):
        raise UsageError(f"fields must be a list of names such as ['jpg', 'cls'], not {fields!r:.60}.")
    return tuple(sorted({name.lower().removeprefix(".") for name in names}))


def _scan(jobs: list[Job], workers: int, executor: Executor | None, progress: bool | None) -> None:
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
