"""Runs of the key index: (hash of an id, row number) pairs, sorted by hash and cut into buckets."""

from collections.abc import Iterable
from itertools import pairwise
from typing import Annotated

import msgspec
import numpy as np
from numpy.typing import NDArray

from chunkstore.format import names
from chunkstore.format.records import Count, Id, Record, checksum, damage
from chunkstore.format.rows import Ints
from chunkstore.format.tables import Table, pack_table

Hashes = NDArray[np.uint64]

BUCKET_ENTRIES = 1024
PART_BUCKETS = 1024


def hash_keys(keys: Iterable[bytes | memoryview], count: int) -> Hashes:
    return np.fromiter(map(checksum, keys), np.uint64, count)


class RunPart(Record, frozen=True):
    """One object of a run: a table whose pages are consecutive buckets."""

    id: Id
    table: Table


class Run(Record, frozen=True):
    """Indexes rows whose numbers are from `base` up to `base + span`. It stores them less `base`."""

    base: Count
    span: Count
    count: Count
    part_buckets: Annotated[int, msgspec.Meta(ge=1, le=1 << 16)]
    parts: Annotated[tuple[RunPart, ...], msgspec.Meta(min_length=1, max_length=1 << 15)]

    @property
    def buckets(self) -> int:
        return self.part_buckets * len(self.parts)

    @property
    def objects(self) -> list[str]:
        return [names.keys_name(part.id) for part in self.parts]

    def parse_bucket(self, page: memoryview, name: str) -> tuple[Hashes, Ints]:
        """A bucket's hashes, and their row numbers."""
        row_type = _row_type(self.span)
        count, rest = divmod(len(page), 8 + row_type.itemsize)
        rows = np.frombuffer(page, row_type, count, 8 * count)
        if rest or (count and rows.max() >= self.span):
            raise damage(name, "holds a malformed bucket")
        return np.frombuffer(page, "<u8", count).astype(np.uint64), rows.astype(np.int64) + self.base


def plan_run(count: int) -> tuple[int, int]:
    """How many parts a run of `count` entries has, and how many buckets are in each."""
    buckets = max(1, -(-count // BUCKET_ENTRIES))
    parts = -(-buckets // PART_BUCKETS)
    return parts, -(-buckets // parts)


def bucket_of(hashes: Hashes, buckets: int) -> Ints:
    return (((hashes >> np.uint64(32)) * np.uint64(buckets)) >> np.uint64(32)).astype(np.int64)


def first_hash(bucket: int, buckets: int) -> int:
    """The least hash of a bucket; 2**64 for the bucket after the last."""
    return -(-(bucket << 32) // buckets) << 32


def pack_part(
    part: bytes, hashes: Hashes, rows: Ints, span: int, own: range, buckets: int
) -> tuple[RunPart, list[bytes]]:
    """The part with this id, which holds the buckets `own`, from their entries, sorted by hash."""
    cuts = bucket_of(hashes, buckets).searchsorted(np.arange(own.start, own.stop + 1)).tolist()
    stored_hashes = hashes.astype("<u8", copy=False)
    stored_rows = rows.astype(_row_type(span))
    pages = [stored_hashes[a:b].tobytes() + stored_rows[a:b].tobytes() for a, b in pairwise(cuts)]
    table, data = pack_table(pages, names.keys_name(part))
    return RunPart(part, table), data


def _row_type(span: int) -> np.dtype:
    return np.dtype("<u4" if span <= 1 << 32 else "<u8")
