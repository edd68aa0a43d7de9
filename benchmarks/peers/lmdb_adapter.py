"""lmdb: one msgpack record an id, read without locks, read-ahead or a copy, in one long transaction.

The list of ids is held in memory, so that a position costs one look-up too.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import lmdb
import msgpack

from benchmarks.peers import COLD_THREADS
from benchmarks.workloads import KEY, Sample

MAP_SIZE = 1 << 36
RECORDS_A_TRANSACTION = 2000


def write(samples: Iterable[Sample], fields: Sequence[str], folder: Path) -> None:
    keys = []
    with lmdb.open(str(folder), map_size=MAP_SIZE, sync=False, meminit=False) as environment:
        transaction = environment.begin(write=True)
        for sample in samples:
            keys.append(sample[KEY].encode())
            record = msgpack.packb({name: sample[name] for name in (KEY, *fields)})
            transaction.put(keys[-1], record, append=True)  # The workloads' ids are in sorted order.
            if len(keys) % RECORDS_A_TRANSACTION == 0:
                transaction.commit()
                transaction = environment.begin(write=True)
        transaction.commit()
    (folder / "keys").write_bytes(msgpack.packb(keys))


def by_position(folder: Path, fields: Sequence[str]) -> Callable[[int], Sample]:
    get, unpack, keys = _begin(folder).get, msgpack.unpackb, _keys(folder)
    return lambda position: unpack(get(keys[position]))


def by_id(folder: Path, fields: Sequence[str]) -> Callable[[str], Sample]:
    get, unpack = _begin(folder).get, msgpack.unpackb
    return lambda key: unpack(get(key.encode()))


def by_batch(folder: Path, fields: Sequence[str]) -> Callable[[list[int]], list[Sample]]:
    get, unpack, keys = _begin(folder).get, msgpack.unpackb, _keys(folder)
    return lambda positions: [unpack(get(keys[position])) for position in positions]


def by_cold_batch(folder: Path, fields: Sequence[str]) -> Callable[[list[int]], list[Sample]]:
    """A transaction for each thread. lmdb lets go of the interpreter's lock while it waits for the disk."""
    environment = lmdb.open(str(folder), readonly=True, lock=False, readahead=False)
    keys = _keys(folder)
    pool = ThreadPoolExecutor(COLD_THREADS)

    def read_part(positions: list[int]) -> list[Sample]:
        with environment.begin(buffers=True) as transaction:
            return [msgpack.unpackb(transaction.get(keys[position])) for position in positions]

    def read(positions: list[int]) -> list[Sample]:
        size = -(-len(positions) // COLD_THREADS)
        parts = [positions[start : start + size] for start in range(0, len(positions), size)]
        return [sample for part in pool.map(read_part, parts) for sample in part]

    return read


def in_order(folder: Path, fields: Sequence[str]) -> Callable[[], Iterable[Sample]]:
    transaction = _begin(folder, readahead=True)
    return lambda: map(msgpack.unpackb, transaction.cursor().iternext(keys=False))


def _begin(folder: Path, readahead: bool = False) -> lmdb.Transaction:
    return lmdb.open(str(folder), readonly=True, lock=False, readahead=readahead).begin(buffers=True)


def _keys(folder: Path) -> list[bytes]:
    return msgpack.unpackb((folder / "keys").read_bytes())
