"""The ids that a change adds: their entries of the key index, and which of them are taken."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from chunkstore.commit.change import Change
from chunkstore.commit.conflicts import conflict
from chunkstore.format.key_runs import Hashes, Run, first_hash, hash_keys
from chunkstore.format.manifest import KEY_FIELD, Manifest
from chunkstore.format.names import decode_text
from chunkstore.read.fetching import Fetcher
from chunkstore.read.key_index import Entries, MemoryRun, read_between
from chunkstore.read.options import ONE_PASS
from chunkstore.read.passes import as_array
from chunkstore.read.snapshot import Snapshot
from chunkstore.storage.base import Storage
from chunkstore.storage.uploads import Uploader
from chunkstore.write import thresholds
from chunkstore.write.key_merging import MapTasks, merge_runs, shifted, windows_of
from chunkstore.write.schema import taken


class Repeats(NamedTuple):
    """New samples that have the id of an earlier one."""

    samples: int = 0
    example: str = ""
    earlier_number: int = 0
    """The row number of the first sample that has the example's id."""


def all_repeats(found: Iterable[Repeats]) -> Repeats:
    some = [repeats for repeats in found if repeats.samples]
    if not some:
        return Repeats()
    return some[0]._replace(samples=sum(repeats.samples for repeats in some))


class NewKeys:
    """It lasts through all tries of one commit, so that a lost race repeats little of its work.

    What it stores goes through the transaction's own uploader.
    """

    def __init__(self, change: Change, uploader: Uploader, map_tasks: MapTasks) -> None:
        self.count = sum(draft.segment.rows for draft in change.drafts)
        self.repeats = Repeats()
        self._change = change
        self._uploader = uploader
        self._map_tasks = map_tasks
        self._merged: Entries | None = None
        self._checked_below: int | None = None
        """The new ids have been compared with each other, and with those of all lower row numbers."""

    def entries(self, first_number: int) -> Entries:
        """The drafts' entries of the key index, if their row numbers start here."""
        if self._merged is None:
            self._merged = self._merge()
        return shifted(self._merged, first_number)

    def _merge(self) -> Entries:
        inputs = []
        span = 0
        for draft in self._change.drafts:
            inputs.append(shifted(draft.entries, span))
            span += draft.segment.span
        runs = [entries for entries in inputs if isinstance(entries, Run)]
        if not runs and span <= thresholds.KEYS_IN_MEMORY:
            hashes, rows = Fetcher(self._uploader.storage).run(read_between, inputs, 0, 1 << 64)
            return MemoryRun(0, span, hashes, rows)
        # No version may name a borrowed run, since another commit that has merged it will delete it.
        if len(inputs) == len(runs) == 1 and set(runs[0].objects).issubset(self._uploader.names):
            return runs[0]
        return merge_runs(self._uploader, inputs, self._map_tasks)

    def check_ids(self, manifest: Manifest, first_number: int) -> None:
        """Count, or refuse, the new samples whose ids are taken in the version that is about to be made."""
        change = self._change
        if not self.count or change.duplicates == "ignore":
            return
        storage = self._uploader.storage
        if self._checked_below is None:
            self.repeats = self._find_all(manifest, first_number)
        else:
            landed = range(self._checked_below, first_number)
            self.repeats = all_repeats([self.repeats, *_find_among_landed(storage, manifest, landed)])
        self._checked_below = first_number
        if not self.repeats.samples or change.duplicates != "refuse":
            return
        unseen = range(change.base.next_row if change.base else 0, first_number)
        if self.repeats.earlier_number in unseen:
            raise conflict(storage, f"also added the id {self.repeats.example!r}")
        raise taken(self.repeats.example, self.repeats.samples)

    def _find_all(self, manifest: Manifest, first_number: int) -> Repeats:
        count = -(-2 * self.count // thresholds.KEYS_IN_MEMORY)
        cuts = [first_hash(number, count) for number in range(count + 1)]
        new = self.entries(first_number)
        storage = self._uploader.storage
        tasks = [_Search(storage, manifest, new, first_number, low, high) for low, high in pairwise(cuts)]
        map_tasks = self._map_tasks if len(tasks) > 1 else map
        return all_repeats(map_tasks(_search, tasks))


class _Search(NamedTuple):
    """For repeats among the new ids whose hashes are from `low` up to `high`."""

    storage: Storage
    manifest: Manifest
    new: Entries
    first_number: int
    low: int
    high: int


def _search(task: _Search) -> Repeats:
    snapshot = Snapshot(task.storage, task.manifest, ONE_PASS)
    hashes, _ = snapshot.run(read_between, [task.new], task.low, task.high)
    hashes.sort()
    if not task.first_number:
        # There are no earlier samples, so only a hash that is there twice can be a repeat.
        hashes = hashes[1:][hashes[1:] == hashes[:-1]]
    found = []
    for key, numbers in _shared_ids(snapshot, hashes).items():
        repeated = sum(number >= task.first_number for number in numbers[1:])
        found.append(Repeats(repeated, decode_text(key), numbers[0]))
    return all_repeats(found)


def _find_among_landed(storage: Storage, manifest: Manifest, landed: range) -> Iterable[Repeats]:
    """The further repeats that come of the rows which other writers have put just before the new ones."""
    snapshot = Snapshot(storage, manifest, ONE_PASS)
    for window in windows_of(landed):
        positions = snapshot.positions_of(as_array(window))
        (keys,) = snapshot.columns(positions[positions >= 0], [KEY_FIELD], raw=True)
        for key, numbers in _shared_ids(snapshot, np.sort(hash_keys(keys, len(keys)))).items():
            if numbers[0] in window and numbers[-1] >= landed.stop:
                yield Repeats(1, decode_text(key), numbers[0])


def _shared_ids(snapshot: Snapshot, hashes: Hashes) -> dict[bytes, list[int]]:
    """Under these sorted hashes, each id that several samples have, with their row numbers in order."""
    if not len(hashes):
        return {}
    distinct = hashes[np.append(True, hashes[1:] != hashes[:-1])]
    places, numbers = snapshot.run(snapshot.key_index.candidates, distinct)
    if not len(places):
        return {}
    numbers = np.sort(numbers[np.bincount(places)[places] > 1])
    positions = snapshot.positions_of(numbers)
    (keys,) = snapshot.columns(positions[positions >= 0], [KEY_FIELD], raw=True)
    owners = defaultdict(list)
    for key, number in zip(keys, numbers[positions >= 0].tolist(), strict=True):
        owners[bytes(key)].append(number)
    return {key: own for key, own in owners.items() if len(own) > 1}
