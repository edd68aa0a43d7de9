"""Looks hashes of ids up in the key index. What it finds are candidates, to be confirmed by their ids."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from chunkstore.format.key_runs import Hashes, Run, bucket_of
from chunkstore.format.names import keys_name
from chunkstore.format.rows import Ints, expand
from chunkstore.read.fetching import Fetcher
from chunkstore.read.plans import Plan, groups, read_page, together

_BUCKETS_AT_ONCE = 1024


def read_bucket(run: Run, bucket: int) -> Plan[tuple[Hashes, Ints]]:
    part = run.parts[bucket // run.part_buckets]
    name = keys_name(part.id)
    return run.parse_bucket((yield from read_page(part.table, bucket % run.part_buckets, name)), name)


def read_buckets(run: Run, buckets: range) -> Plan[list[tuple[Hashes, Ints]]]:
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
    pieces = yield from together(
        read_bucket(run, bucket)
        for run in inputs
        if isinstance(run, Run)
        for bucket in range((low >> 32) * run.buckets >> 32, (((high - 1) >> 32) * run.buckets >> 32) + 1)
    )

    def clip(hashes: Hashes, rows: Ints, base: int = 0) -> tuple[Hashes, Ints]:
        inside = (hashes >= np.uint64(low)) & (hashes <= np.uint64(high - 1))
        return hashes[inside], rows[inside] + base

    pieces = [clip(*piece) for piece in pieces]
    pieces += [clip(loose.hashes, loose.rows, loose.base) for loose in inputs if isinstance(loose, MemoryRun)]
    return np.concatenate([hashes for hashes, _ in pieces]), np.concatenate([rows for _, rows in pieces])


class KeyIndex:
    def __init__(self, runs: Sequence[Run], fetcher: Fetcher) -> None:
        self._fetcher = fetcher
        self._runs: list[tuple[Run, int, dict[int, tuple[memoryview, memoryview]]]]
        self._runs = [(run, run.buckets, {}) for run in runs]
        fetcher.dependents.add(self)

    def clear(self) -> None:
        for _, _, loaded in self._runs:
            loaded.clear()

    def _bucket(self, index: int, bucket: int) -> Plan[tuple[memoryview, memoryview]]:
        run, _, loaded = self._runs[index]
        if (found := loaded.get(bucket)) is None:
            hashes, numbers = yield from read_bucket(run, bucket)
            found = loaded[bucket] = hashes.data, numbers.data
            self._fetcher.hold(16 * len(hashes) + 1024)
        return found

    def numbers_of(self, digest: int) -> list[int]:
        """The row numbers under one hash, with no NumPy call on the way."""
        found = []
        for run, buckets, loaded in self._runs:
            bucket = (digest >> 32) * buckets >> 32
            hashes, numbers = loaded.get(bucket) or self._load(run, bucket)
            at = bisect_left(hashes, digest)
            while at < len(hashes) and hashes[at] == digest:
                found.append(numbers[at])
                at += 1
        return found

    def _load(self, run: Run, bucket: int) -> tuple[memoryview, memoryview]:
        index = next(index for index, entry in enumerate(self._runs) if entry[0] is run)
        return self._fetcher.run(self._bucket, index, bucket)

    def prefetch(self) -> None:
        for run, buckets, _ in self._runs:
            for start in range(0, buckets, _BUCKETS_AT_ONCE):
                self._fetcher.run(read_buckets, run, range(start, min(start + _BUCKETS_AT_ONCE, buckets)))

    def candidates(self, digests: Hashes) -> Plan[tuple[Ints, Ints]]:
        """Pairs of a place among `digests` and a row number under that hash."""
        wanted = [
            (index, bucket, where)
            for index, (_, buckets, _) in enumerate(self._runs)
            for bucket, where in groups(bucket_of(digests, buckets))
        ]
        everywhere = np.arange(len(digests))
        places, found = [everywhere[:0]], [everywhere[:0]]
        for start in range(0, len(wanted), _BUCKETS_AT_ONCE):
            batch = wanted[start : start + _BUCKETS_AT_ONCE]
            loaded = yield from together(self._bucket(index, bucket) for index, bucket, _ in batch)
            for (_, _, where), (hashes, numbers) in zip(batch, loaded, strict=True):
                sorted_hashes = np.asarray(hashes)
                low = sorted_hashes.searchsorted(digests[where])
                counts = np.maximum(sorted_hashes.searchsorted(digests[where], "right") - low, 0)
                if counts.any():
                    places.append(everywhere[where].repeat(counts))
                    found.append(np.asarray(numbers)[expand(low, counts)])
        return np.concatenate(places), np.concatenate(found)
