"""The tests that every `Storage` must pass. It needs pytest.

class TestMyStorage(StorageSuite):
    @pytest.fixture
    def storage(self):
        return MyStorage(...)  # an empty store
"""

from __future__ import annotations

import pickle
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

import chunkstore as cs

__all__ = ["StorageSuite"]

_DATA = bytes(range(256)) * 40
_RACERS = 8


class StorageSuite:
    """Inherit it, and give it a fixture named `storage`."""

    exclusive_create = True
    """Turn it off for a store that only a declared single writer may use."""

    def test_an_object_reads_back_whole_and_in_ranges(self, storage: cs.Storage) -> None:
        storage.put("a/b", _DATA)
        assert storage.read("a/b") == _DATA
        assert storage.read("a/b", 1000) == _DATA[1000:]
        assert storage.read("a/b", 3, 700) == _DATA[3:700]

    def test_a_range_is_cut_at_the_end_and_may_be_empty(self, storage: cs.Storage) -> None:
        storage.put("a", _DATA)
        storage.put("empty", b"")
        size = len(_DATA)
        for start, end in ((0, 0), (10, 10), (size - 1, size + 9), (size, size + 1), (size + 5, size + 9)):
            assert storage.read("a", start, end) == _DATA[start:end]
        assert storage.read("empty") == storage.read("empty", 0, 10) == b""

    def test_a_missing_object_is_not_found(self, storage: cs.Storage) -> None:
        storage.put("folder/a", b"x")
        for name in ("nothing", "folder/b", "no/folder"):
            with pytest.raises(FileNotFoundError):
                storage.read(name)
            with pytest.raises(FileNotFoundError):
                storage.read(name, 0, 4)

    def test_many_ranges_come_in_order(self, storage: cs.Storage) -> None:
        storage.put("a", _DATA)
        ranges = [("a", start, start + 7) for start in range(9000, 0, -61)]
        found = storage.read_ranges([("gone", 0, 1), *ranges, ("a", 5, 5)])
        assert list(found) == [None, *(_DATA[start:end] for _, start, end in ranges), b""]
        assert not storage.read_ranges([])

    def test_put_replaces_and_joins_parts(self, storage: cs.Storage) -> None:
        storage.put("a", _DATA)
        storage.put_parts("a", [b"one", memoryview(b"-two-")[1:4], bytearray(b""), b"three"])
        assert storage.read("a") == b"onetwothree"

    def test_create_does_not_replace(self, storage: cs.Storage) -> None:
        storage.create("a/b", b"first")
        with pytest.raises(FileExistsError):
            storage.create("a/b", b"second")
        assert storage.read("a/b") == b"first"

    def test_one_of_racing_creators_wins(self, storage: cs.Storage) -> None:
        if not self.exclusive_create:
            with pytest.raises(cs.StorageError):
                storage.check_exclusive_create()
            return
        storage.check_exclusive_create()
        assert not list(storage.list())
        gate = threading.Barrier(_RACERS)

        def race(name: str, racer: int) -> bool:
            gate.wait()
            try:
                storage.create(name, bytes([racer]) * 1000)
            except FileExistsError:
                return False
            return True

        with ThreadPoolExecutor(_RACERS) as pool:
            for name in (f"race/{number}" for number in range(10)):
                won = list(pool.map(race, [name] * _RACERS, range(_RACERS)))
                assert sum(won) == 1
                assert storage.read(name) == bytes([won.index(True)]) * 1000

    def test_a_listing_is_whole_and_has_sizes_and_times(self, storage: cs.Storage) -> None:
        names = ["a-b", "a.c/d", "a/10", "a/2/x", "a0", *(f"many/{number:03}" for number in range(40))]
        assert not list(storage.list())
        for name in reversed(names):
            storage.put(name, name.encode())
        assert sorted((info.name, info.size) for info in storage.list()) == [
            (name, len(name)) for name in names
        ]
        assert sorted(info.name for info in storage.list("a/")) == ["a/10", "a/2/x"]
        assert not list(storage.list("none/"))
        assert all(abs(info.mtime - time.time()) < 3600 for info in storage.list())

    def test_delete_removes_and_may_be_repeated(self, storage: cs.Storage) -> None:
        storage.put("a/b", b"1")
        storage.put("a/c", b"2")
        storage.delete("a/b")
        storage.delete("a/b")
        assert [info.name for info in storage.list()] == ["a/c"]

    def test_a_pickled_copy_sees_the_same_objects(self, storage: cs.Storage) -> None:
        copy = pickle.loads(pickle.dumps(storage))
        assert not list(copy.list())
        storage.put("a", b"1")
        assert copy.read("a") == b"1"
        assert [info.name for info in copy.list()] == ["a"]
        assert str(copy) == str(storage)

    def test_it_holds_a_dataset(self, storage: cs.Storage) -> None:
        alone = not self.exclusive_create
        with cs.create(storage, chunk_size=4096, single_writer=alone) as writer:
            writer.extend({"__key__": ["a", "b", "c"], "data": [_DATA, b"", _DATA[:9]]})
        with cs.edit(storage, single_writer=alone) as writer:
            writer.delete("b")
        cs.compact(storage, single_writer=alone)
        cs.gc(storage, older_than=timedelta(0), single_writer=alone)
        assert [sample["data"] for sample in cs.open(storage, cache_dir=None)] == [_DATA, _DATA[:9]]
        assert cs.verify(storage).ok
