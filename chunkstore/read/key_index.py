"""Looks hashes of ids up in the key index. What it finds are candidates, to be confirmed by their ids."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from chunkstore.format.key_runs import Hashes, Run, bucket_of
from chunkstore.format.names import keys_name
from chunkstore.format.rows import Ints, expand
from chunkstore.read.fetching import Fetcher
from chunkstore.read.plans import Plan, groups, read_page, together

_BUCKETS_AT_ONCE = 1024

# What a bucket and an entry take in memory.
_BUCKET_BYTES = 1024
_ENTRY_BYTES = 16


def read_bucket(run: Run, bucket: int) -> Plan[tuple[Hashes, Ints]]:
    """A bucket's hashes, sorted, and their row numbers."""
    part_number, page_number = divmod(bucket, run.part_buckets)
    part = run.parts[part_number]
    name = keys_name(part.id)
    page = yield from read_page(part.table, page_number, name)
    return run.parse_bucket(page, name)


def read_buckets(run: Run, buckets: Iterable[int]) -> Plan[list[tuple[Hashes, Ints]]]:
    return together(read_bucket(run, bucket) for bucket in buckets)


class MemoryRun(NamedTuple):
    """Entries of the key index that are in memory. The rows count from `base`."""

    base: int
    span: int
    hashes: Hashes
    rows: Ints


Entries = Run | MemoryRun


def read_between(inputs: Sequence[Entries], low: int, high: int) -> Plan[tuple[Hashes, Ints]]:
    """The hashes from `low` up to `high`, unsorted, and their row numbers."""
    bounds = np.array([low, high - 1], np.uint64)
    plans = []
    for run in inputs:
        if isinstance(run, Run):
            first, last = bucket_of(bounds, run.buckets).tolist()
            plans += [read_bucket(run, bucket) for bucket in range(first, last + 1)]
    buckets = yield from together(plans)
    sources = [(hashes, numbers, 0) for hashes, numbers in buckets]
    sources += [(run.hashes, run.rows, run.base) for run in inputs if isinstance(run, MemoryRun)]
    found_hashes = []
    found_numbers = []
    for hashes, rows, base in sources:
        inside = (hashes >= bounds[0]) & (hashes <= bounds[1])
        found_hashes.append(hashes[inside])
        found_numbers.append(rows[inside] + base)
    return np.concatenate(found_hashes), np.concatenate(found_numbers)


class KeyIndex:
    """The key index of one version. Its buckets are kept in the fetcher's index cache."""

    def __init__(self, runs: Sequence[Run], fetcher: Fetcher) -> None:
        self.runs = runs
        self._fetcher = fetcher

    def _bucket(self, run_place: int, number: int) -> Plan[tuple[Hashes, Ints]]:
        key = ("bucket", run_place, number)
        bucket = self._fetcher.indexes.get(key)
        if bucket is not None:
            return bucket
        hashes, numbers = yield from read_bucket(self.runs[run_place], number)
        return self._fetcher.indexes.add(key, (hashes, numbers), _BUCKET_BYTES + _ENTRY_BYTES * len(hashes))

    def prefetch(self) -> None:
        """Bring every bucket into the disk cache."""
        for run in self.runs:
            numbers = range(run.buckets)
            for start in numbers[::_BUCKETS_AT_ONCE]:
                self._fetcher.run(read_buckets, run, numbers[start : start + _BUCKETS_AT_ONCE])

    def candidates(self, digests: Hashes) -> Plan[tuple[Ints, Ints]]:
        """Pairs of a place among `digests` and a row number under that hash."""
        wanted = [
            (run_place, number, where)
            for run_place, run in enumerate(self.runs)
            for number, where in groups(bucket_of(digests, run.buckets))
        ]
        all_places = np.arange(len(digests))
        found_places = [np.empty(0, np.int64)]
        found_numbers = [np.empty(0, np.int64)]
        for start in range(0, len(wanted), _BUCKETS_AT_ONCE):
            batch = wanted[start : start + _BUCKETS_AT_ONCE]
            buckets = yield from together(self._bucket(run_place, number) for run_place, number, _ in batch)
            for (_, _, where), (hashes, numbers) in zip(batch, buckets, strict=True):
                firsts = hashes.searchsorted(digests[where])
                ends = hashes.searchsorted(digests[where], "right")
                # A malformed bucket may be out of order.
                counts = np.maximum(ends - firsts, 0)
                if counts.any():
                    found_places.append(all_places[where].repeat(counts))
                    found_numbers.append(numbers[expand(firsts, counts)])
        return np.concatenate(found_places), np.concatenate(found_numbers)
