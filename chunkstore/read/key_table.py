"""A version's whole key index as one hash table in memory, for a reader that looks many ids up."""

from __future__ import annotations

import numpy as np

from chunkstore.read.key_index import read_between
from chunkstore.read.snapshot import Snapshot

MAX_KEYS = 1 << 22
UNSURE = (1 << 64) - 1


def build_key_table(snapshot: Snapshot) -> tuple[memoryview, int]:
    """Pairs of a hash and its position, or `UNSURE` if it has several; and the shift that gives a hash's
    slot.

    A hash is in its slot or, with no empty one between, in a later one.
    """
    hashes, numbers = snapshot.run(read_between, snapshot.manifest.runs, 0, 1 << 64)
    order = numbers.argsort()
    hashes, positions = hashes[order], snapshot.positions_of(numbers[order])
    hashes, positions = hashes[positions >= 0], positions[positions >= 0].astype(np.uint64)
    order = hashes.argsort()
    hashes, positions = hashes[order], positions[order]
    repeats = (hashes[1:] == hashes[:-1]).nonzero()[0]
    positions[repeats] = UNSURE
    hashes, positions = np.delete(hashes, repeats + 1), np.delete(positions, repeats + 1)
    bits, counted = max((2 * len(hashes) - 1).bit_length(), 1), np.arange(len(hashes))
    slots = np.maximum.accumulate((hashes >> np.uint64(64 - bits)).astype(np.int64) - counted) + counted
    table = np.zeros((max(1 << bits, int(slots.max(initial=0))) + 2, 2), np.uint64)
    table[slots, 0], table[slots, 1] = hashes, positions
    snapshot.fetcher.hold(table.nbytes)
    return table.reshape(-1).data, 64 - bits
