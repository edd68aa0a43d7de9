"""Builds runs of the key index, one range of hashes at a time, so in bounded memory."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from chunkstore.format import names
from chunkstore.format.key_runs import Run, RunPart, first_hash, hash_keys, pack_part, plan_run
from chunkstore.format.manifest import KEY_FIELD
from chunkstore.read.fetching import Fetcher
from chunkstore.read.key_index import Entries, MemoryRun, read_between
from chunkstore.read.passes import as_array, cut_batches
from chunkstore.read.snapshot import Snapshot
from chunkstore.storage.base import Storage
from chunkstore.storage.uploads import Uploader
from chunkstore.write import thresholds

MapTasks = Callable[[Callable[[Any], Any], Sequence[Any]], Iterable[Any]]
"""Like `map`, in order, but perhaps on other processes."""


def count_of(entries: Entries) -> int:
    return entries.count if isinstance(entries, Run) else len(entries.hashes)


def shifted(entries: Entries, offset: int) -> Entries:
    """The same entries, with row numbers that are `offset` higher."""
    if isinstance(entries, Run):
        return replace(entries, base=entries.base + offset)
    return entries._replace(base=entries.base + offset)


def entries_of(snapshot: Snapshot, positions: range) -> MemoryRun:
    """What the key index should hold for these samples, from their ids. There must be some."""
    hashes = []
    for batch in cut_batches(snapshot, positions, [KEY_FIELD]):
        (keys,) = snapshot.columns(batch, [KEY_FIELD], raw=True)
        hashes.append(hash_keys(keys, len(keys)))
    numbers = snapshot.numbers_of(as_array(positions))
    base = int(numbers[0])
    return MemoryRun(base, int(numbers[-1]) + 1 - base, np.concatenate(hashes), numbers - base)


def windows_of(positions: range) -> list[range]:
    """Parts whose entries fit in memory."""
    size = thresholds.KEYS_IN_MEMORY
    return [positions[start : start + size] for start in range(0, len(positions), size)]


def index_anew(uploader: Uploader, snapshot: Snapshot, positions: range) -> tuple[Run, ...]:
    """At most one run for these samples. It is built from their ids, so nothing is left of deleted ones."""
    runs = [merge_runs(uploader, [entries_of(snapshot, window)]) for window in windows_of(positions)]
    if len(runs) > 1:
        return (merge_runs(uploader, runs),)
    return tuple(runs)


def with_entries(uploader: Uploader, runs: Sequence[Run], new: Entries) -> tuple[Run, ...]:
    """The runs, and the new entries, merged with the small runs before them so that runs stay few."""
    kept = list(runs)
    merged = [new]
    count = count_of(new)
    while kept and _is_worth_merging(kept[-1], count):
        count += kept[-1].count
        merged.insert(0, kept.pop())
    if len(merged) == 1 and isinstance(new, Run):
        return (*kept, new)
    return (*kept, merge_runs(uploader, merged))


def _is_worth_merging(run: Run, count: int) -> bool:
    is_small = run.count <= max(2 * count, thresholds.SMALL_KEY_RUN)
    return is_small and run.count + count <= thresholds.LARGE_KEY_RUN


def merge_runs(uploader: Uploader, inputs: Sequence[Entries], map_tasks: MapTasks = map) -> Run:
    """A new, durable run with all the entries. The uploader lists it, and the runs of earlier rounds."""
    fan_in = thresholds.KEY_FAN_IN
    while len(inputs) > fan_in:
        groups = [inputs[start : start + fan_in] for start in range(0, len(inputs), fan_in)]
        inputs = _merge_round(uploader, groups, map_tasks)
    (run,) = _merge_round(uploader, [inputs], map_tasks)
    return run


class _PartTask(NamedTuple):
    storage: Storage
    id: bytes
    inputs: Sequence[Entries]
    run: Run
    """The run that is being made, still without its parts."""
    own_buckets: range
    all_buckets: int


def _merge_round(uploader: Uploader, groups: Sequence[Sequence[Entries]], map_tasks: MapTasks) -> list[Run]:
    tasks_of_runs = [_plan_parts(uploader, inputs) for inputs in groups]
    tasks = [task for own in tasks_of_runs for task in own]
    if len(tasks) == 1:
        map_tasks = map
    parts = iter(map_tasks(_build_part, tasks))
    return [replace(own[0].run, parts=tuple(next(parts) for _ in own)) for own in tasks_of_runs]


def _plan_parts(uploader: Uploader, inputs: Sequence[Entries]) -> list[_PartTask]:
    base = min(entries.base for entries in inputs)
    end = max(entries.base + entries.span for entries in inputs)
    count = sum(map(count_of, inputs))
    part_count, part_buckets = plan_run(count)
    run = Run(base, end - base, count, part_buckets, ())
    all_buckets = part_count * part_buckets
    tasks = []
    for first in range(0, all_buckets, part_buckets):
        part = names.new_id()
        uploader.expect(names.keys_name(part))
        own_buckets = range(first, first + part_buckets)
        tasks.append(_PartTask(uploader.storage, part, inputs, run, own_buckets, all_buckets))
    return tasks


def _build_part(task: _PartTask) -> RunPart:
    low = first_hash(task.own_buckets.start, task.all_buckets)
    high = first_hash(task.own_buckets.stop, task.all_buckets)
    hashes, numbers = Fetcher(task.storage).run(read_between, task.inputs, low, high)
    order = hashes.argsort()
    rows = numbers[order] - task.run.base
    part, data = pack_part(task.id, hashes[order], rows, task.run.span, task.own_buckets, task.all_buckets)
    task.storage.put_parts(names.keys_name(task.id), data)
    return part
