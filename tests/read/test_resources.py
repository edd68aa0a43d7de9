"""What a reader holds and gives back, what it asks of the disk, and how it lives with forks."""

import gc
import os
import random
import sys
from pathlib import Path

import numpy as np
import pytest

import chunkstore as cs
from chunkstore.api.dataset import selection_of
from chunkstore.read import coldness, compiled, fetching, mapped
from chunkstore.read.options import ReadOptions
from chunkstore.read.selection import Selection
from chunkstore.read.snapshot import Snapshot
from chunkstore.storage import hints, mapping
from tests.support import ROOT, Watched, build, make_samples, run_python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it looks into /proc")

SAMPLES = make_samples(2000)
LARGE = 20_000


@pytest.fixture(scope="module")
def segments(tmp_path_factory):
    folder = tmp_path_factory.mktemp("segments")
    with cs.create(folder) as writer:
        for number, sample in enumerate(SAMPLES, 1):
            writer.append(sample)
            if number % 50 == 0:
                writer.commit()
    return folder


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    folder = tmp_path_factory.mktemp("large")
    build(folder, ({"x": random.Random(n).randbytes(LARGE)} for n in range(1500)))
    return folder


def mapped_under(folder):
    return Path("/proc/self/maps").read_text().count(f"{folder}/")


def read_every_way(ds):
    assert ds[7] == ds["000007"] == SAMPLES[7]
    assert list(ds) == ds.take(range(len(ds))) == SAMPLES
    assert ds.select("cls")[5:].field("cls").values([0]) == [b"5"]


def test_a_dataset_that_is_dropped_unmaps_its_files_at_once(segments):
    gc.collect()
    gc.disable()
    try:
        ds = cs.open(segments)
        read_every_way(ds)
        assert mapped_under(segments) == 120
        del ds
        assert mapped_under(segments) == 0
    finally:
        gc.enable()


def test_close_gives_back_files_and_memory_and_a_later_read_works(segments):
    with cs.open(segments) as ds:
        view = ds[10:].select("txt")
        sample = view[0]
        read_every_way(ds)
    assert (mapped_under(segments), selection_of(ds).snapshot.fetcher.indexes.nbytes) == (0, 0)
    assert sample == view[0] == {"__key__": "000010", "txt": SAMPLES[10]["txt"]}
    ds.close()
    ds.close()
    assert mapped_under(segments) == 0


def test_a_full_index_cache_evicts_in_part_and_frees_what_it_evicts(segments):
    whole = selection_of(cs.open(segments)).snapshot
    small = Snapshot(whole.storage, whole.manifest, ReadOptions(memory=1 << 20))
    ds = cs.Dataset(Selection.whole(small))
    counts = []
    for position in random.Random(0).choices(range(2000), k=400):
        assert ds[position] == ds[f"{position:06d}"] == SAMPLES[position]
        assert small.fetcher.indexes.nbytes <= 1 << 20
        counts.append(mapped_under(segments))
    assert 0.8 * max(counts) < min(counts[100:]) <= max(counts) < 100


def test_at_the_limit_of_mapped_files_some_make_room(segments, monkeypatch):
    gc.collect()
    monkeypatch.setattr(mapping, "MAX_MAPPED_FILES", mapping.mapped_files() + 30)
    ds = cs.open(segments)
    read_every_way(ds)
    assert 0 < mapped_under(segments) <= mapping.MAX_MAPPED_FILES
    last_chunk = segments / ds.field("txt").locate(-1).chunk_names[0]
    assert ds[-1] == SAMPLES[-1]
    assert str(last_chunk) in Path("/proc/self/maps").read_text()


def test_it_says_how_the_data_is_read(segments, tmp_path):
    def described(ds):
        return selection_of(ds).snapshot.describe_reading()

    assert described(cs.open(segments)) == f"from mapped files; the reader is {compiled.FORM}"
    assert "plain reads, since memory_map is off" in described(cs.open(segments, memory_map=False))
    assert "not on a local disk" in described(build(Watched(), SAMPLES[:1]))
    assert described(build(Watched(remote=True), SAMPLES[:1])) == "by range requests"
    odd = build(tmp_path, SAMPLES[:1], chunk_size=5000, compression={"txt": "zstd"})
    assert "'txt' by plain reads, since it is compressed" in described(odd)
    assert "'cls' by plain reads, since its chunk size is not a multiple" in described(odd)


def evict(folder):
    """Unmap the folder's pages from this process, as the kernel does under pressure, and drop them."""
    import ctypes
    import mmap

    for line in Path("/proc/self/maps").read_text().splitlines():
        if f"{folder}/" in line:
            start, end = (int(address, 16) for address in line.split()[0].split("-"))
            ctypes.CDLL(None).madvise(
                ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED
            )
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def disk_bytes():
    import resource

    return 512 * resource.getrusage(resource.RUSAGE_SELF).ru_inblock


@pytest.mark.parametrize("memory_map", [True, False])
@pytest.mark.parametrize("route", ["take", "loader", "values"])
def test_cold_reads_fetch_little_but_their_values_in_later_epochs_too(large, route, memory_map):
    ds = cs.open(large, memory_map=memory_map)
    positions = random.Random(0).sample(range(len(ds)), 130)
    read = {
        "take": lambda: ds.take(positions),
        "loader": lambda: list(cs.Loader(ds.subset(positions), 16)),
        "values": lambda: ds.field("x").values(positions),
    }[route]
    for _ in range(2):
        evict(large)
        before = disk_bytes()
        read()
        fetched = disk_bytes() - before
        if not fetched:
            pytest.skip("this file system does not count its reads")
        assert fetched < 2 * LARGE * len(positions)
        for _ in range(8):
            read()
        assert not selection_of(ds).snapshot.fetcher.coldness.is_cold


def test_hints_come_ahead_of_a_cold_loader_and_spare_warm_reads_and_scans(large, monkeypatch):
    asked = []
    monkeypatch.setattr(mapped.MappedFiles, "ask", lambda _, *span: asked.append(span))
    monkeypatch.setattr(coldness, "disk_reads", lambda: len(asked))
    ds = cs.open(large)
    assert len(list(ds)) == len([ds[n] for n in range(len(ds))]) == len(ds.take(range(len(ds))))
    assert len(asked) <= 2
    asked.clear()
    batches = iter(cs.Loader(ds, 100, shuffle=True))
    next(batches)
    assert len(asked) == 100 * 2  # An id and a value, for this batch alone.
    next(batches)
    assert len(asked) >= 4 * 100 * 2  # Also for the second, and for the two after it.

    monkeypatch.setattr(coldness, "disk_reads", lambda: 0)
    order = np.random.default_rng(0).permutation(len(ds)).tolist()
    for _ in range(2):
        asked.clear()
        assert all(ds[n] for n in order)
    assert len(asked) < len(order) / 50


def test_small_reads_bring_their_whole_stretch_only_where_they_are_dense(monkeypatch):
    stretch = 128 << 10
    monkeypatch.setattr(hints, "_asked", [0])
    dense = hints.DenseReads()
    reads = [(stretch + at, stretch + at + 500) for at in (9000, 100, 70_000, 30_000)]
    asked = [dense.to_ask_for(*read, in_batch=True) for read in reads]
    assert asked[:3] == [*reads[:2], (stretch, 2 * stretch)]
    assert asked[3][0] == asked[3][1]
    # A larger value, and one that reaches into the next stretch, are asked for as they are.
    for read in [(stretch, stretch + 3000), (2 * stretch - 1, 2 * stretch + 1)] * 3:
        assert dense.to_ask_for(*read, in_batch=True) == read

    # By the next spell the kernel may have dropped the stretch.
    monkeypatch.setattr(hints, "_asked", [512 << 20])
    assert dense.to_ask_for(*reads[0], in_batch=True) == reads[0]


@pytest.mark.parametrize(("route", "reads"), [("take", 3), ("one by one", 9)])
def test_reads_that_come_alone_must_be_denser_than_a_batch_to_bring_a_stretch(
    tmp_path, monkeypatch, route, reads
):
    with cs.create(tmp_path / "ds") as writer:
        writer.extend({"x": [bytes(100)] * 1300})
    asked = []
    monkeypatch.setattr(hints, "_asked", [0])
    monkeypatch.setattr(mapped, "will_need", lambda _, start, end: asked.append(end - start))
    monkeypatch.setattr(fetching.Coldness, "look", lambda _: True)

    def stretches_after(count):
        ds, positions = cs.open(tmp_path / "ds"), list(range(1000, 0, -100))[:count]
        asked.clear()
        samples = ds.take(positions) if route == "take" else [ds[n] for n in positions]
        assert [sample["x"] for sample in samples] == [bytes(100)] * count
        return asked.count(100 * 1300)

    assert (stretches_after(reads - 1), stretches_after(reads)) == (0, 1)


def test_an_epoch_of_data_that_is_far_larger_than_memory_asks_for_little_but_its_pages():
    files = [hints.DenseReads() for _ in range(2000)]
    chance = random.Random(0)
    starts = [chance.randrange(50_000_000) for _ in range(200_000)]
    asked = [chance.choice(files).to_ask_for(start, start + 500, in_batch=True) for start in starts]
    assert sum(max(end - start, 4096) for start, end in asked) < 1.2 * 4096 * len(starts)


def test_files_that_are_not_mapped_are_asked_for_before_they_are_read(large, monkeypatch):
    asked = []
    monkeypatch.setattr(os, "posix_fadvise", lambda _, start, size, advice: asked.append(size))
    monkeypatch.setattr(fetching.Coldness, "look", lambda _: True)
    cs.open(large, memory_map=False).take(range(0, 1000, 10))
    assert asked.count(LARGE) == 100


FORKS = """
import os, random, signal, sys, threading, chunkstore as cs
folder, forks = sys.argv[1], int(sys.argv[2])
sys.setswitchinterval(1e-4)
shared, failures = cs.open(folder), []
threading.excepthook = failures.append

def read(ds, n):
    key = f"{n:06d}"
    assert ds[n] == ds[key] == ds.subset([n, 0])[key] == ds.take([n, 1])[0] and ds[n]["__key__"] == key
    assert ds.attrs == {} and ds.decode().field("cls")[n] == n % 10

def keep_reading(seed):
    chance = random.Random(seed)
    while True:
        read(chance.choice([shared, cs.open(folder)]), chance.randrange(1, 2000))
        if chance.random() < 0.1:
            shared.close()

read(shared, 1)
for seed in range(2):
    threading.Thread(target=keep_reading, args=(seed,), daemon=True).start()
for number in range(1, forks + 1):
    child = os.fork()
    if not child:
        signal.alarm(20)
        try:
            read(shared, number)
            read(cs.open(folder), number)
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0, f"child {number} hung or failed"
print(len(failures), flush=True)
os._exit(0)
"""


@pytest.mark.parametrize("forks", [20, pytest.param(500, marks=pytest.mark.slow)])
def test_no_child_hangs_that_is_forked_beside_reading_threads(segments, forks):
    plain = "0" if compiled.FORM == compiled.COMPILED else "1"
    result = run_python(FORKS, segments, forks, env=os.environ | {"CHUNKSTORE_PURE_PYTHON": plain})
    assert (result.returncode, result.stdout.strip()) == (0, "0"), result.stderr


def test_there_is_no_cached_property_whose_lock_a_fork_could_copy():
    for path in (ROOT / "chunkstore").rglob("*.py"):
        assert "@cached_property" not in path.read_text(), path
