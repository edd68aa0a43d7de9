"""Works out again what a version derives from its samples: the fields' totals, and the key index."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from chunkstore.commit.change import Totals
from chunkstore.format.key_runs import Hashes, Run, bucket_of
from chunkstore.format.records import damage
from chunkstore.format.rows import Ints
from chunkstore.read.key_index import read_buckets
from chunkstore.read.plans import Plan
from chunkstore.read.segments import SegmentReader
from chunkstore.read.snapshot import Snapshot
from chunkstore.write.key_merging import entries_of, windows_of
from chunkstore.write.stored_values import sizes_in_rows

_BUCKETS_AT_ONCE = 256
_ROWS_AT_ONCE = 1 << 18


def segment_totals(snapshot: Snapshot, reader: SegmentReader) -> np.ndarray:
    """A row of `Totals` for each field of the version, from one segment's index maps alone."""
    totals = np.zeros((len(snapshot.manifest.schema), len(Totals._fields)), np.int64)
    rows = reader.live_rows()
    for place, field in enumerate(snapshot.manifest.schema):
        layers = [layer for layer in reader.segment.layers if layer.field == field.id]
        totals[place, 2] = sum(layer.column.own_bytes for layer in layers if layer.column)
        for start in range(0, len(rows), _ROWS_AT_ONCE) if layers else ():
            sizes = sizes_in_rows(snapshot, reader, field.id, rows[start : start + _ROWS_AT_ONCE])
            sizes = sizes[sizes >= 0]
            totals[place, :2] += len(sizes), sizes.sum()
    return totals


def by_field(snapshot: Snapshot, totals: np.ndarray) -> dict[int, Totals]:
    return {
        field.id: Totals(*own) for field, own in zip(snapshot.manifest.schema, totals.tolist(), strict=True)
    }


def true_totals(snapshot: Snapshot) -> dict[int, Totals]:
    """By the id of each field."""
    nothing = np.zeros((len(snapshot.manifest.schema), len(Totals._fields)), np.int64)
    return by_field(snapshot, sum((segment_totals(snapshot, reader) for reader in snapshot.catalog), nothing))


def wrong_totals(snapshot: Snapshot, truth: dict[int, Totals] | None = None) -> dict[int, Totals]:
    """For each field whose totals are wrong, what they lack."""
    if truth is None:
        truth = true_totals(snapshot)
    corrections = {}
    for field in snapshot.manifest.schema:
        length, nbytes, stored = truth[field.id]
        lack = Totals(length - field.length, nbytes - field.nbytes, stored - field.stored_nbytes)
        if any(lack):
            corrections[field.id] = lack
    return corrections


def bucket_batches(run: Run) -> Iterator[range]:
    return (
        range(run.buckets)[start : start + _BUCKETS_AT_ONCE]
        for start in range(0, run.buckets, _BUCKETS_AT_ONCE)
    )


def read_entries(run: Run, buckets: range) -> Plan[tuple[Hashes, Ints]]:
    """The hashes and row numbers in these buckets, each checked to be where a look-up would search."""
    pages = yield from read_buckets(run, buckets)
    hashes = np.concatenate([own for own, _ in pages])
    homes = np.repeat(np.arange(buckets.start, buckets.stop), [len(own) for own, _ in pages])
    if (hashes[1:] < hashes[:-1]).any() or (bucket_of(hashes, run.buckets) != homes).any():
        raise damage(run.objects[buckets.start // run.part_buckets], "holds ids out of order")
    return hashes, np.concatenate([numbers for _, numbers in pages])


def unindexed(snapshot: Snapshot) -> Ints:
    """The positions of the samples that the key index does not lead to exactly once.

    Looking each id up would read the whole index again for each million ids. So the index and the samples
    are each summed up in one pass first, and ids are looked up only if the sums differ.
    """
    windows = windows_of(range(len(snapshot)))
    difference = sum(digest_of_samples(snapshot, window) for window in windows)
    for run in snapshot.manifest.runs:
        difference -= sum(digest_of_buckets(snapshot, run, buckets) for buckets in bucket_batches(run))
    missed = [np.zeros(0, np.int64)]
    if difference % (1 << 64):
        missed += [_look_up(snapshot, window) for window in windows]
    return np.concatenate(missed)


def digest_of_samples(snapshot: Snapshot, window: range) -> int:
    entries = entries_of(snapshot, window)
    return _digest(entries.hashes, entries.rows + entries.base)


def digest_of_buckets(snapshot: Snapshot, run: Run, buckets: range) -> int:
    hashes, numbers = snapshot.run(read_entries, run, buckets)
    is_live = snapshot.positions_of(numbers) >= 0
    return _digest(hashes[is_live], numbers[is_live])


def _digest(hashes: Hashes, numbers: Ints) -> int:
    """Modulo 2**64, it depends on each pair, and not on their order."""
    mixed = hashes ^ (numbers.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    for factor in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
        mixed = (mixed ^ mixed >> np.uint64(29)) * np.uint64(factor)
    return int(mixed.sum(dtype=np.uint64))


def _look_up(snapshot: Snapshot, window: range) -> Ints:
    entries = entries_of(snapshot, window)
    places, numbers = snapshot.run(snapshot.key_index.candidates, entries.hashes)
    is_own = numbers == entries.rows[places] + entries.base
    hits = np.bincount(places[is_own], minlength=len(window))
    return window.start + (hits != 1).nonzero()[0]
