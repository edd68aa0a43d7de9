"""The checksums of many blocks in one call, since a call for each costs more than hashing a small one."""

from __future__ import annotations

import io
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise

import numpy as np

from chunkstore.compiled import load
from chunkstore.format.byte_ranges import Buffer
from chunkstore.format.records import checksum
from chunkstore.format.rows import Ints

Sizes = Ints | Sequence[int]

_COPIED_BELOW = 8 << 10
"""A copy of a small block costs less than a view of it."""


def plain_block_checksums(data: Buffer, sizes: Sizes) -> np.ndarray:
    """The checksum of each of the consecutive blocks, of these sizes, that `data` begins with."""
    whole = memoryview(data)
    lengths = np.asarray(sizes, np.int64).tolist()
    if len(whole) < _COPIED_BELOW * len(sizes):
        blocks = map(io.BytesIO(data).read, lengths)
        return np.fromiter(map(checksum, blocks), np.uint64, len(sizes))
    bounds = accumulate(lengths, initial=0)
    return np.array([checksum(whole[start:end]) for start, end in pairwise(bounds)], np.uint64)


_module, _ = load("chunkstore.format._hashing")
block_checksums: Callable[[Buffer, Sizes], np.ndarray] = (
    _module.block_checksums if _module else plain_block_checksums
)
