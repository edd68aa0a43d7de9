"""Whenever a job stops, the dataset is the old version or the new, and the next writer goes on."""

import os
import shutil
import signal
import threading
from contextlib import suppress
from pathlib import Path

import pytest

import chunkstore as cs
from tests.support import NOW, Watched, build, copy_of, make_samples, run_python, write_shards


class Crash(BaseException):
    pass


def edit(url, shards):
    with cs.edit(url) as writer:
        if "new" not in cs.open(url):
            writer.update(3, {"txt": b"mended"})
            writer.delete(5)
            writer.append({"__key__": "new", "n": 1})


JOBS = {
    "import": lambda url, shards: cs.import_tars(shards, url, append=True, workers=2),
    "edit": edit,
    "compact": lambda url, shards: cs.compact(url),
    "gc": lambda url, shards: cs.gc(url, older_than=NOW),
}


def prepare(url):
    build(url, make_samples(5, 200), chunk_size=2000)
    build(url, make_samples(12, 100), chunk_size=2000, overwrite=True)
    with cs.edit(url) as writer:
        writer.delete(0)


def check_recovery(url, job, shards, old, new):
    assert list(cs.open(url)) in (old, new)
    assert cs.verify(url).problems == []
    JOBS[job](url, shards)
    assert list(cs.open(url)) == new
    cs.gc(url, older_than=NOW)
    assert cs.verify(url).problems == []


@pytest.mark.parametrize("how", ["stop", "fail once", "fail from then on"])
@pytest.mark.parametrize("job", JOBS)
def test_a_fault_at_every_storage_operation(tmp_path, job, how):
    shards, start = write_shards(tmp_path, 2, 10)[0], cs.MemoryStorage()
    prepare(start)
    JOBS[job](done := copy_of(start), shards)
    old, new = list(cs.open(start)), list(cs.open(done))
    for step in range(1000):
        store, left = copy_of(start), [step]

        def hook(operation, name, left=left):
            left[0] -= 1
            if left[0] == -1 or (left[0] < 0 and how != "fail once"):
                raise Crash if how == "stop" else cs.StorageError("The disk is full.")

        with suppress(Crash, cs.StorageError):
            JOBS[job](Watched(store, hook), shards)
            assert list(cs.open(store)) == new
        check_recovery(store, job, shards, old, new)
        if left[0] >= 0:
            break
    assert step > 10


@pytest.mark.parametrize("job", JOBS)
def test_a_power_cut_at_every_sync_throws_away_only_what_was_not_committed(tmp_path, monkeypatch, job):
    """A file's bytes last only once it is synced, and a name only once its folder is."""
    shards, url = write_shards(tmp_path / "shards", 2, 10)[0], tmp_path / "data"
    prepare(url)
    old, lock = list(cs.open(url)), threading.Lock()
    pinned, contents, folders, disks = [], {}, {}, []

    def remember(descriptor):
        pinned.append(os.dup(descriptor))  # Keeps its inode number from being used again.
        inode, path = os.fstat(descriptor).st_ino, Path(f"/proc/self/fd/{descriptor}")
        if path.is_dir():
            folders[inode] = {entry.name: (entry.inode(), entry.is_dir()) for entry in os.scandir(descriptor)}
        else:
            contents[inode] = path.read_bytes()

    def durable(inode, prefix=""):
        for name, (child, is_folder) in folders.get(inode, {}).items():
            yield from (
                durable(child, f"{prefix}{name}/")
                if is_folder
                else [(prefix + name, contents.get(child, b""))]
            )

    def sync(descriptor):
        with lock:
            remember(descriptor)
            disks.append(dict(durable(url.stat().st_ino)))

    if not os.path.isdir("/proc/self/fd"):
        pytest.skip("needs /proc")
    for path in (url, *url.rglob("*")):
        remember(descriptor := os.open(path, os.O_RDONLY))
        os.close(descriptor)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", sync)
        JOBS[job](url, shards)
    list(map(os.close, pinned))
    new = list(cs.open(url))
    for files in disks:
        store = cs.MemoryStorage()
        for name, data in files.items():
            store.put(name, data)
        assert files is not disks[-1] or cs.open(store).version == cs.open(url).version
        check_recovery(store, job, shards, old, new)


KILLED = """
import os, signal, sys
from pathlib import Path
from tests.commit.test_crashes import JOBS
left, sync = [int(sys.argv[1])], os.fsync
def fsync(descriptor):
    left[0] -= 1
    if left[0] < 0:
        os.kill(os.getpid(), signal.SIGKILL)
    sync(descriptor)
os.fsync = fsync
JOBS[sys.argv[2]](sys.argv[3], sys.argv[4:])
"""


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.slow
def test_kill_9(tmp_path, job):
    shards = write_shards(tmp_path / "shards", 2, 10)[0]
    prepare(start := tmp_path / "start")
    JOBS[job](done := shutil.copytree(start, tmp_path / "done"), shards)
    for syncs in (0, 5, 11):
        url = shutil.copytree(start, tmp_path / str(syncs))
        assert run_python(KILLED, syncs, job, url, *shards).returncode == -signal.SIGKILL
        check_recovery(url, job, shards, list(cs.open(start)), list(cs.open(done)))
        assert not list(url.rglob("*.tmp"))


def test_a_disk_that_takes_no_more_leaves_the_last_version_whole(tmp_path):
    prepare(tmp_path)
    old = list(cs.open(tmp_path))
    code = """
import resource, sys, chunkstore
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
with chunkstore.edit(sys.argv[1], chunk_size=1 << 20) as writer:
    writer.append({"big": bytes(3 << 20)})"""
    assert "StorageError: Cannot write" in run_python(code, tmp_path).stderr
    assert (list(cs.open(tmp_path)), cs.verify(tmp_path).ok) == (old, True)
