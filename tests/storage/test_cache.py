import os
import random
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

import chunkstore as cs
from chunkstore.storage.cache import DiskCache
from chunkstore.storage.locks import Locks
from chunkstore.storage.merging import MAX_GAP, merge, read_merged
from tests.support import ROOT, Watched, build

SAMPLES = [{"__key__": f"k{n}", "bin": random.Random(n).randbytes(20_000), "n": n} for n in range(100)]
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="the locks need Linux")


@pytest.fixture
def remote():
    store = Watched(remote=True)
    build(store, SAMPLES, chunk_size=100_000)
    store.bytes_read = 0
    return store


def pieces(folder):
    return list(folder.rglob("*.piece"))


@given(st.lists(st.tuples(st.sampled_from("ab"), st.integers(0, 300_000), st.integers(1, 5000))))
def test_merged_reads_give_the_same_bytes(wanted):
    store, ranges = cs.MemoryStorage(), [(name, start, start + size) for name, start, size in wanted]
    store.put("a", random.Random(0).randbytes(250_000))
    assert read_merged(store, ranges) == list(store.read_ranges(ranges))


def test_only_near_ranges_are_merged():
    far = 21 + MAX_GAP
    ranges = [("a", 10, 20), ("b", 0, 5), ("a", 0, 5), ("a", far, far + 1)]
    assert merge(ranges) == ([("a", 0, 20), ("a", far, far + 1), ("b", 0, 5)], [0, 2, 0, 1])


def test_a_second_pass_in_another_order_fetches_no_data(remote):
    assert list(cs.open(remote)) == SAMPLES
    ds = cs.open(remote)
    remote.bytes_read = 0
    assert [ds[n] for n in range(99, -1, -1)] == SAMPLES[::-1]
    assert remote.bytes_read == 0


def test_the_cache_stays_within_its_bound_and_evicts_only_its_own_files(remote, tmp_path):
    foreign = tmp_path / "pieces-1" / "notes.txt"
    foreign.parent.mkdir()
    foreign.write_bytes(bytes(1 << 20))
    ds = cs.open(remote, cache_dir=tmp_path, cache_size=500_000)
    for n in range(100):
        assert ds[n] == SAMPLES[n]
        assert sum(512 * path.stat().st_blocks for path in pieces(tmp_path)) <= 500_000
    assert pieces(tmp_path)
    assert foreign.stat().st_size == 1 << 20


@pytest.mark.parametrize("harm", ["flip", "cut", "zero", "head", "remove"])
def test_a_damaged_entry_is_a_miss(remote, cache_dir, harm):
    ds = cs.open(remote)
    assert [ds[s["__key__"]] for s in SAMPLES] == SAMPLES
    for path in pieces(cache_dir):
        data = bytearray(path.read_bytes())
        data[-1] ^= 1
        harmed = {
            "flip": data,
            "cut": data[:-100],
            "zero": data[:4096] + bytes(len(data)),
            "head": b"\xff" * 99,
        }
        path.unlink() if harm == "remove" else path.write_bytes(harmed[harm])
    ds = cs.open(remote)
    assert ds.take([s["__key__"] for s in SAMPLES]) == list(ds) == SAMPLES


def test_a_tiny_or_unusable_cache_reads_through(remote, tmp_path):
    (tmp_path / "file").write_text("not a folder")
    assert list(cs.open(remote, cache_dir=tmp_path / "file" / "cache")) == SAMPLES
    assert list(cs.open(remote, cache_dir=tmp_path / "tiny", cache_size=10)) == SAMPLES
    assert not pieces(tmp_path)


def test_a_full_cache_disk_reads_through(remote, monkeypatch):
    def full(*arguments):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("chunkstore.storage.disk.write_all", full)
    assert list(cs.open(remote)) == SAMPLES


def test_a_dataset_made_anew_is_not_served_from_the_cache(remote):
    assert cs.open(remote, version=1)[0] == SAMPLES[0]
    for info in list(remote.list()):
        remote.delete(info.name)
    build(remote, [{"__key__": "k0", "bin": b"new"}])
    assert list(cs.open(remote, version=1)) == [{"__key__": "k0", "bin": b"new"}]


@linux_only
def test_readers_that_miss_together_fetch_once(tmp_path):
    store, fetched = Watched(remote=True), []
    ranges = [("a", start, start + 100) for start in range(0, 1000, 100)]

    def fetch(wanted):
        fetched.extend(wanted)
        time.sleep(0.05)
        return [bytes([start // 100]) * 100 for _, start, _ in wanted]

    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda _: DiskCache(tmp_path, 1e6).read(store, ranges, fetch), range(6)))
    assert results == [[bytes([n]) * 100 for n in range(10)]] * 6
    assert sorted(fetched) == ranges


@linux_only
def test_no_lock_outlives_a_killed_process(tmp_path):
    code = (
        "import sys; from chunkstore.storage.locks import Locks; Locks(sys.argv[1]).try_lock(7); "
        "print(); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-uc", code, tmp_path / "lock"], cwd=ROOT, **pipes) as holder:
        holder.stdout.readline()
        locks = Locks(str(tmp_path / "lock"))
        assert not locks.try_lock(7)
        os.kill(holder.pid, signal.SIGKILL)
    assert locks.try_lock(7)
    locks.close()


def test_a_store_with_no_location_never_gets_another_s_cached_version():
    class Nameless(Watched):
        __str__ = cs.Storage.__str__

    def fail(operation, name):
        raise cs.StorageError("It is offline.")

    build(Nameless(remote=True), [{"__key__": "a", "txt": b"first"}]).prefetch()
    with pytest.raises(cs.StorageError, match="offline"):
        cs.open(Nameless(hook=fail, remote=True), version=1)
