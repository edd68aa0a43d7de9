"""`export_tars`. A dataset's shards are planned first, and written in parallel."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Executor
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from itertools import pairwise
from typing import Any, Literal

from chunkstore.api.dataset import Dataset, identity_of, selection_of
from chunkstore.checks import check_seed
from chunkstore.errors import ChunkstoreError, SchemaError, UsageError
from chunkstore.jobs.workers import Workers
from chunkstore.permutation import derive_key
from chunkstore.read.selection import Selection
from chunkstore.read.snapshot import Snapshot
from chunkstore.storage.resolve import Options
from chunkstore.transfer.exporting.feed import export_iterable
from chunkstore.transfer.exporting.journal import Journal
from chunkstore.transfer.exporting.members import Style
from chunkstore.transfer.exporting.series import MAX_COUNT, MAX_SIZE, Cutter, ExportReport, ShardSeries
from chunkstore.transfer.exporting.stored import ExportOrder, ExportTask, sample_sizes, write_shard
from chunkstore.transfer.exporting.targets import Targets

_PROCESSES_FROM = 1_000_000
"""Members, from which the time that processes take to start is repaid."""
_SHUFFLE_MEMORY = 256 << 20


def export_tars(
    samples: Dataset | Iterable[Mapping[str, Any]],
    pattern: str | os.PathLike[str],
    *,
    max_count: int = MAX_COUNT,
    max_size: float = MAX_SIZE,
    shards: int | None = None,
    start_shard: int | None = None,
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

    The same call again finishes an interrupted export of a dataset.

    Args:
        samples: A dataset or view, whose stored bytes go out unchanged; or dicts, each with a `__key__`.
        pattern: A path or URL with `%06d` for the number, one file, `pipe:COMMAND`, or `-` for standard
            output. An ending such as `.gz` or `.zst` compresses.
        max_count, max_size: A shard is closed once it has so many samples, or bytes of values.
        shards: Instead, so many shards of equal count, and one more for what is left over.
        start_shard: The first shard's number.
        shuffle_seed: Shuffles the samples. None keeps their order.
        renumber: Replaces the ids with running numbers.
        key_split: The dot at which readers end the id in a member's name: the "first", or the "last".
        on_error: With "skip", a sample that cannot be written is left out, and listed in the report.
        post: Called in this process with each finished shard's path.
        sidecars: Index files to write beside the shards: "wids", "open_clip", "composer".
        overwrite: Whether files that exist may be replaced.
        workers: How many shards are written at once. By default, one for each core.
        executor: Writes the shards in place of local workers, as Dask's does.
        progress: Whether to show a bar. By default, only on a terminal.
        storage_options: Options for the shards' store, such as credentials.

    Example:
        >>> cs.export_tars(cs.open("photos"), "out/train-%06d.tar", max_count=6).paths
        ['out/train-000000.tar', 'out/train-000001.tar']
    """
    if isinstance(samples, str | bytes | os.PathLike | Mapping) or not isinstance(samples, Iterable):
        raise UsageError(
            f"export_tars takes a Dataset from chunkstore.open, or dicts; not a {type(samples).__name__}."
        )
    crew = Workers(workers, executor, progress)
    seed = check_seed(shuffle_seed)
    shuffle_key = None if seed is None else derive_key("export", seed)
    if isinstance(sidecars, str):
        sidecars = [sidecars]
    kinds = list(dict.fromkeys(sidecars))
    style = Style(bool(renumber), key_split, on_error, for_wids="wids" in kinds)
    targets = Targets(pattern, storage_options, overwrite)
    cutter = Cutter.of(max_count, max_size, shards, targets)
    series = ShardSeries(targets, cutter, style, start_shard, kinds, post)
    if isinstance(samples, Dataset):
        return _export_dataset(series, samples, shuffle_key, crew)
    return export_iterable(series, samples, shuffle_key, progress)


def _export_dataset(
    series: ShardSeries, ds: Dataset, shuffle_key: int | None, workers: Workers
) -> ExportReport:
    selection = selection_of(ds)
    targets = series.targets
    workers.check_reach(selection.snapshot.storage)
    if workers.executor and targets.is_standard_output:
        raise UsageError("Standard output belongs to this process. Leave out executor=.")
    snapshot = _snapshot_to_export(selection.snapshot, is_shuffled=shuffle_key is not None)
    order = ExportOrder(selection.rows, shuffle_key)
    cuts = _plan_cuts(series, selection, snapshot, order)
    parts = {number: range(*ends) for number, ends in enumerate(pairwise(cuts), series.first)}
    if not parts and not targets.is_numbered:
        parts = {series.first: range(0)}

    journal = Journal(targets, series.first, (identity_of(ds), shuffle_key, series.style, cuts))
    numbers = range(series.first, series.first + len(parts))
    if not targets.is_piped and (targets.overwrite or snapshot.fetcher.tars):
        series.spare(snapshot, numbers)
    series.check_free(numbers, journal.is_resumed)
    series.check_nothing_follows(len(parts))
    tasks = [
        ExportTask(snapshot, selection.fields, *order.part(part), part.start, series.style, targets, number)
        for number, part in parts.items()
        if number not in journal.done
    ]
    if not targets.overwrite:
        _recognise_unnoted(series, journal, tasks, workers)
        tasks = [task for task in tasks if task.shard not in journal.done]
        if tasks:
            targets.check_free(series.sidecars.values())
    resumed = len(journal.done)
    targets.remove_leftovers([journal.url, *series.sidecars.values(), *map(targets.url, parts)])
    journal.save()
    members = sum(len(task.numbers) for task in tasks) * len(selection.fields)
    in_process = snapshot.storage.in_process or targets.in_process
    processes = members >= _PROCESSES_FROM and not in_process
    nbytes = ds.nbytes * len(tasks) // max(len(parts), 1)
    with _keeping(journal):
        results = workers.run("export", write_shard, tasks, nbytes, processes=processes)
        with closing(results):
            for index, written in results:
                series.after_shard(tasks[index].shard)
                journal.note(tasks[index].shard, written)
    report = series.finish({number: journal.done[number] for number in parts}, resumed=resumed)
    journal.remove()
    return report


@contextmanager
def _keeping(journal: Journal) -> Iterator[None]:
    """A shard may be whole before it is noted, so the journal stays unless no rerun could succeed."""
    try:
        yield
    except BaseException as error:
        with suppress(ChunkstoreError):
            if isinstance(error, SchemaError | UsageError) and not journal.done:
                journal.remove()
            else:
                journal.save()
        raise


def _recognise_unnoted(
    series: ShardSeries, journal: Journal, tasks: list[ExportTask], workers: Workers
) -> None:
    """A shard that the journal lacks may be ours, whole just before a kill, or another export's."""
    targets = series.targets
    there = [replace(task, is_there=True) for task in tasks if targets.exists(targets.url(task.shard))]
    if not there:
        return
    for index, written in sorted(workers.run("compare", write_shard, there, None)):
        series.after_shard(there[index].shard)
        journal.note(there[index].shard, written)


def _snapshot_to_export(snapshot: Snapshot, is_shuffled: bool) -> Snapshot:
    if is_shuffled:
        return snapshot.for_one_pass(memory=_SHUFFLE_MEMORY)
    # One pass in order would only push everything else out of the cache.
    return snapshot.for_one_pass(cached=False)


def _plan_cuts(
    series: ShardSeries, selection: Selection, snapshot: Snapshot, order: ExportOrder
) -> list[int]:
    # A list of rows may repeat them, and so hold more than the fields do.
    stored_size = sum(field.nbytes for field in selection.fields)
    may_fill = not isinstance(selection.rows, range) or stored_size >= series.cutter.max_size
    windows = order.windows(range(len(selection)))
    sizes = (sample_sizes(snapshot, window, selection.fields, series.style) for window in windows)
    cuts = series.cutter.cuts(len(selection), sizes if may_fill else None)
    if "composer" in series.sidecars and len({end - start for start, end in pairwise(cuts[:-1])}) > 1:
        raise UsageError(
            "The composer sidecar is for shards of equal count. Pass shards=, or a larger max_size."
        )
    return cuts
