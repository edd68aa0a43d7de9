"""Mends what can be worked out from the rest of a dataset: the totals and the key index."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from functools import partial

import numpy as np

from chunkstore.commit.change import Change
from chunkstore.errors import CorruptionError
from chunkstore.format import names
from chunkstore.format.key_runs import Hashes, Run, bucket_of, hash_keys, pack_part
from chunkstore.format.manifest import (
    KEY_FIELD,
    Manifest,
)
from chunkstore.format.rows import Ints
from chunkstore.progress import counted
from chunkstore.read import versions
from chunkstore.read.snapshot import Snapshot, uncached
from chunkstore.read.tar_locations import OWN_STORE, TarAccess
from chunkstore.repair.gate import Gate
from chunkstore.repair.proofs import holds_table
from chunkstore.storage.base import Storage
from chunkstore.upkeep import audit
from chunkstore.write.key_merging import index_anew, windows_of
from chunkstore.write.stored_values import values_in_rows

# Each step yields a line for each thing that it has mended, and passes over what it cannot mend.


def kept_snapshots(storage: Storage, last: Manifest, access: TarAccess = OWN_STORE) -> Iterator[Snapshot]:
    """The versions that can be opened, oldest first."""
    for header in versions.read_headers(storage, versions.kept_versions(last)):
        if isinstance(header, Manifest):
            with suppress(CorruptionError):
                yield uncached(storage, header, access)


def rebuild_key_parts(gate: Gate, last: Manifest, damaged: set[str]) -> Iterator[str]:
    """Put the same entries back in damaged objects of the key index, which mends every version at once."""
    left = {name for name in damaged if name.startswith("keys/")}
    if not left:
        return
    for snapshot in kept_snapshots(gate.storage, last):
        for run in snapshot.manifest.runs:
            for index, name in enumerate(run.objects):
                with suppress(CorruptionError):
                    if name in left and _rebuild_part(gate, snapshot, run, index):
                        left.remove(name)
                        yield f"{name}, from the ids"


def _rebuild_part(gate: Gate, snapshot: Snapshot, run: Run, index: int) -> bool:
    own = range(index * run.part_buckets, (index + 1) * run.part_buckets)
    count = 0
    hashes = [np.zeros(0, np.uint64)]
    numbers = [np.zeros(0, np.int64)]
    for some_hashes, some_numbers in _all_entries(snapshot, range(run.base, run.base + run.span)):
        count += len(some_hashes)
        buckets = bucket_of(some_hashes, run.buckets)
        inside = (buckets >= own.start) & (buckets < own.stop)
        hashes.append(some_hashes[inside])
        numbers.append(some_numbers[inside])
    order = np.concatenate(hashes).argsort()
    rows = np.concatenate(numbers)[order] - run.base
    part, data = pack_part(
        run.parts[index].id, np.concatenate(hashes)[order], rows, run.span, own, run.buckets
    )
    if (count, part) != (run.count, run.parts[index]):
        return False
    name = names.keys_name(part.id)
    return gate.mend(name, b"".join(data), partial(holds_table, name, part.table, run.part_buckets))


def _all_entries(snapshot: Snapshot, wanted: range) -> Iterator[tuple[Hashes, Ints]]:
    """The hashes of the ids with these row numbers, those of deleted samples too, and the numbers."""
    for reader in snapshot.catalog:
        segment = reader.segment
        if segment.base >= wanted.stop or segment.base + segment.span <= wanted.start:
            continue
        for window in windows_of(range(segment.rows)):
            rows = np.arange(window.start, window.stop)
            numbers = reader.numbers_of(rows)
            inside = (numbers >= wanted.start) & (numbers < wanted.stop)
            keys = values_in_rows(snapshot, reader, KEY_FIELD.id, rows[inside])
            yield hash_keys(keys, len(keys)), numbers[inside]


def commit_corrections(gate: Gate, last: Manifest) -> Iterator[str]:
    """Commit a version with the right totals and a whole key index, if the newest lacks either."""
    transaction = gate.transaction(last)
    if transaction is None:
        return
    snapshot = uncached(gate.storage, last)
    change = Change(operation="repair", base=last)
    mended = []
    with suppress(CorruptionError):
        change.corrections = audit.wrong_totals(snapshot)
    if change.corrections:
        mended.append(f"the totals of {counted(len(change.corrections), 'field')}")
    try:
        missed = audit.unindexed(snapshot)
    except CorruptionError:
        missed = None
    with transaction:
        if missed is None or len(missed):
            with suppress(CorruptionError):
                change.key_index = index_anew(transaction.uploader, snapshot, range(len(snapshot)))
                mended.append("the key index")
        if not mended:
            return
        manifest = transaction.commit(change)
    yield from (f"{thing}, in version {manifest.version}" for thing in mended)
    if missed is not None and change.key_index:
        yield from _tell_of_repeats(uncached(gate.storage, manifest), snapshot.keys(missed[:10_000]))


def _tell_of_repeats(snapshot: Snapshot, keys: list[str]) -> Iterator[str]:
    """While an id could not be found, it could be added again. Which sample to keep is the user's choice."""
    places, positions = snapshot.candidates(list(map(names.encode_text, keys)))
    found = zip(places.tolist(), snapshot.keys(positions), strict=True)
    counts = np.bincount([place for place, key in found if key == keys[place]], minlength=len(keys))
    for key in dict.fromkeys(keys[place] for place in (counts > 1).nonzero()[0]):
        yield f"several samples have the id {key!r}; all are kept, and `indices_of` gives their positions"
