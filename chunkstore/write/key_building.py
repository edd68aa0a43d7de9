"""Builds runs of the key index, one range of hashes at a time, so in bounded memory."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from chunkstore.format.key_runs import Part, Run, first_hash, pack_part, plan_run
from chunkstore.format.names import keys_name
from chunkstore.read.fetching import Fetcher
from chunkstore.read.key_index import Entries, read_between
from chunkstore.storage.base import Storage
from chunkstore.storage.uploads import delete_quietly

MapTasks = Callable[[Callable[[Any], Any], Sequence[Any]], Iterable[Any]]
"""Like `map`, in order, but perhaps on other processes."""

_FAN_IN = 256
_ALWAYS_MERGED = 512
_MAX_TIER = 1 << 20


def count_of(entries: Entries) -> int:
    return entries.count if isinstance(entries, Run) else len(entries.hashes)


def shifted(entries: Entries, offset: int) -> Entries:
    base = entries.base + offset
    return replace(entries, base=base) if isinstance(entries, Run) else entries._replace(base=base)


def objects_of(inputs: Iterable[Entries]) -> list[str]:
    return [name for entries in inputs if isinstance(entries, Run) for name in entries.objects]


class _PartTask(NamedTuple):
    storage: Storage
    inputs: Sequence[Entries]
    base: int
    span: int
    own: range
    buckets: int


def _build_part(task: _PartTask) -> Part:
    low, high = (first_hash(bucket, task.buckets) for bucket in (task.own.start, task.own.stop))
    hashes, numbers = Fetcher(task.storage).run(read_between, task.inputs, low, high)
    order = hashes.argsort()
    part, data = pack_part(hashes[order], numbers[order] - task.base, task.span, task.own, task.buckets)
    task.storage.put_parts(keys_name(part.id), data)
    return part


def _merge_each(storage: Storage, sets: Sequence[Sequence[Entries]], map_tasks: MapTasks) -> list[Run]:
    tasks, plans = [], []
    for inputs in sets:
        base, count = min(entries.base for entries in inputs), sum(map(count_of, inputs))
        span = max(entries.base + entries.span for entries in inputs) - base
        parts, each = plan_run(count)
        plans.append((base, span, count, each, parts))
        for part in range(parts):
            tasks.append(
                _PartTask(storage, inputs, base, span, range(part * each, (part + 1) * each), parts * each)
            )
    built = iter((map_tasks if len(tasks) > 1 else map)(_build_part, tasks))
    return [Run(*head, tuple(next(built) for _ in range(parts))) for *head, parts in plans]  # type: ignore[call-arg,arg-type]


def merge_runs(storage: Storage, inputs: Sequence[Entries], map_tasks: MapTasks = map) -> Run:
    """One stored run with all the entries. Many inputs are merged in rounds, which bounds the requests."""
    if len(inputs) == 1 and isinstance(inputs[0], Run):
        return inputs[0]
    scratch: list[str] = []
    while len(inputs) > _FAN_IN:
        inputs = _merge_each(
            storage, [inputs[at : at + _FAN_IN] for at in range(0, len(inputs), _FAN_IN)], map_tasks
        )
        scratch += objects_of(inputs)
    (run,) = _merge_each(storage, [inputs], map_tasks)
    delete_quietly(storage, scratch)
    return run


def with_entries(storage: Storage, runs: Sequence[Run], new: Entries) -> tuple[Run, ...]:
    """The runs, and the new entries, merged with the small runs before them so that runs stay few."""
    kept, merged, count = list(runs), [new], count_of(new)
    while kept and kept[-1].count <= max(2 * count, _ALWAYS_MERGED) and kept[-1].count + count <= _MAX_TIER:
        merged.insert(0, kept.pop())
        count += count_of(merged[0])
    return (*kept, merge_runs(storage, merged))
