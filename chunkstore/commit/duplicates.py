"""Finds the new samples whose ids are taken, in a version that is about to be committed."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from chunkstore.format.key_runs import Hashes, first_hash, hash_keys
from chunkstore.format.manifest import KEY_FIELD, Manifest
from chunkstore.format.names import decode_text
from chunkstore.read.fetching import ONE_PASS_MEMORY
from chunkstore.read.key_index import Entries, read_between
from chunkstore.read.snapshot import Snapshot
from chunkstore.storage.base import Storage
from chunkstore.write.key_building import MapTasks, count_of

_HASHES_AT_ONCE = 1 << 19


class Repeats(NamedTuple):
    count: int = 0  # type: ignore[assignment]
    """How many new samples have the id of an earlier one."""
    example: str | None = None
    raced: bool = False
    """Whether the example's earlier sample is one that the writer could not have seen."""


def total(found: Iterable[Repeats]) -> Repeats:
    some = [repeats for repeats in found if repeats.count]
    return some[0]._replace(count=sum(repeats.count for repeats in some)) if some else Repeats()


class _Task(NamedTuple):
    storage: Storage
    manifest: Manifest
    new: Entries
    unseen: range
    low: int
    high: int


def find_repeats(
    storage: Storage, manifest: Manifest, new: Entries, seen: int, map_tasks: MapTasks
) -> Repeats:
    """`new` holds the last rows of the manifest, and the writer has seen the rows before number `seen`."""
    count = -(-count_of(new) // _HASHES_AT_ONCE)
    cuts = [first_hash(number, count) for number in range(count + 1)]
    tasks = [_Task(storage, manifest, new, range(seen, new.base), *cuts[at : at + 2]) for at in range(count)]
    return total((map_tasks if count > 1 else map)(_scan, tasks))


def _scan(task: _Task) -> Repeats:
    snapshot = Snapshot(task.storage, task.manifest, memory=ONE_PASS_MEMORY)
    hashes, _ = snapshot.run(read_between, [task.new], task.low, task.high)
    hashes.sort()
    if not task.new.base:
        hashes = hashes[1:][hashes[1:] == hashes[:-1]]
    return _among(snapshot, hashes, task.unseen, task.unseen.stop)


def find_late_repeats(snapshot: Snapshot, landed: range) -> Repeats:
    """The same, for only the rows with these numbers, which have landed just before the new ones."""
    found = []
    for start in range(landed.start, landed.stop, _HASHES_AT_ONCE):
        positions = snapshot.positions_of(np.arange(start, min(start + _HASHES_AT_ONCE, landed.stop)))
        (keys,) = snapshot.columns(positions[positions >= 0], [KEY_FIELD], raw=True)
        found.append(_among(snapshot, np.sort(hash_keys(keys, len(keys))), landed, landed.stop, landed.start))
    return total(found)


def _among(
    snapshot: Snapshot, hashes: Hashes, unseen: range, first_new: int, counted: int | None = None
) -> Repeats:
    """With `counted`, ids that rows before that number have are known already."""
    if not len(hashes):
        return Repeats()
    hashes = hashes[np.r_[True, hashes[1:] != hashes[:-1]]]
    places, numbers = snapshot.run(snapshot.key_index.candidates, hashes)
    numbers = np.sort(numbers[np.bincount(places)[places] > 1]) if len(places) else numbers
    positions = snapshot.positions_of(numbers)
    numbers, positions = numbers[positions >= 0].tolist(), positions[positions >= 0]
    keys = [bytes(key) for key in snapshot.columns(positions, [KEY_FIELD], raw=True)[0]]
    first = dict(zip(reversed(keys), reversed(numbers), strict=True))
    new = Counter(
        key for key, number in zip(keys, numbers, strict=True) if number >= first_new and number != first[key]
    )
    if counted is not None:
        new = Counter({key: 1 for key in new if counted <= first[key] < first_new})
    example = next(iter(new), None)
    return (
        Repeats() if example is None else Repeats(new.total(), decode_text(example), first[example] in unseen)
    )
