"""The record of the samples that a named job has overwritten so far."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import zstandard

from chunkstore.format.records import Blob, Count, Record, damage, inflate
from chunkstore.format.rows import Ints


class Progress(Record, frozen=True):
    job: bytes
    """The fingerprint of its name and its fields."""
    bounds: Count
    packed: bytes | Blob
    """So many `RowNumbers.bounds`, each less the one before."""


class RowNumbers(NamedTuple):
    """A set of row numbers. `bounds` has the start and the stop of each run of them, in order."""

    bounds: Ints

    @classmethod
    def unpack(cls, data: bytes, count: int, name: str) -> RowNumbers:
        data = inflate(data, 8 * count, name)
        bounds = np.frombuffer(data, "<i8", len(data) // 8).cumsum(dtype=np.int64)
        if len(bounds) != count or count % 2 or (np.diff(bounds) <= 0).any():
            raise damage(name, "holds a malformed record of a job's progress")
        return cls(bounds)

    def pack(self) -> bytes:
        return zstandard.compress(np.diff(self.bounds, prepend=0).astype("<i8").tobytes())

    def has(self, numbers: Ints) -> np.ndarray:
        return self.bounds.searchsorted(numbers, "right") % 2 == 1

    def plus(self, numbers: Ints) -> RowNumbers:
        new = np.unique(numbers[~self.has(numbers)])
        # Where one run stops and another starts, the two bounds cancel.
        own_bounds = np.setxor1d(new, new + 1, assume_unique=True)
        return RowNumbers(np.setxor1d(self.bounds, own_bounds, assume_unique=True))
