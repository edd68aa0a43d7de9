"""What gc frees and spares, alone and beside writers and saved views."""

import errno
import os
import time
from datetime import timedelta

import pytest

import chunkstore as cs
from chunkstore.read import versions
from chunkstore.storage import disk
from tests.commit.races import SAMPLES, race
from tests.support import NOW, Shuffling, Watched, build, stored_bytes, write_shards


def test_gc_beside_a_slow_writer_never_leaves_a_missing_object(store):
    with pytest.raises(cs.ConflictError, match="gc ran"), cs.edit(store, chunk_size=10) as writer:
        writer.extend({"big": [bytes(100)] * 50})
        writer._transaction.uploader.wait()
        assert cs.gc(store, older_than=NOW).objects_freed
    race(store, "append x", "append y")
    with cs.edit(store) as writer:
        assert cs.gc(store, older_than=NOW).expired_versions
        writer.update("a", {"n": 5})
    assert cs.verify(store).ok


def test_gc_waits_until_a_version_has_been_superseded_for_long_enough(tmp_path):
    build(tmp_path, SAMPLES)
    build(tmp_path, SAMPLES[:1], overwrite=True)
    for path in tmp_path.rglob("*"):
        os.utime(path, (0, time.time() - 30 * 86400))
    build(tmp_path, SAMPLES[:2], overwrite=True)
    assert cs.gc(tmp_path, older_than=timedelta(days=40)).expired_versions == []
    assert cs.gc(tmp_path).expired_versions == [1]
    assert list(cs.open(tmp_path, version=2)) == SAMPLES[:1]


def test_gc_leaves_files_that_are_not_its_own(tmp_path):
    build(tmp_path, SAMPLES)
    names = [
        "notes.txt",
        "keys/mine",
        "segments/a/index",
        "versions/1.msgpack",
        "imports/train.tar",
        "pages/x.tmp",
    ]
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("mine")
    build(tmp_path / "segments" / "inner", SAMPLES)
    build(tmp_path, [], overwrite=True)
    assert cs.gc(tmp_path, older_than=NOW).objects_freed
    assert all((tmp_path / name).read_text() == "mine" for name in names)
    assert list(cs.open(tmp_path / "segments" / "inner")) == SAMPLES


def test_a_takedown_leaves_the_sample_in_no_object(tmp_path):
    paths, _ = write_shards(tmp_path / "shards")
    cs.import_tars(paths, url := tmp_path / "data", workers=1)
    with cs.edit(url) as writer:
        writer.update("000025", {"note": b"private note"})
    cs.open(url)[:3].save_view("pin")
    with cs.edit(url) as writer:
        writer.delete("000025")
    assert cs.gc(url, dry_run=True).deleted_samples_kept == 1
    cs.compact(url)
    assert cs.gc(url, dry_run=True).kept_for_views == {}
    report = cs.gc(url, older_than=NOW)
    assert (report.kept_for_views, report.deleted_samples_kept) == ({"pin": 2}, 0)
    assert cs.gc(url, older_than=NOW).kept_for_views == {"pin": 2}
    assert b"private note" in stored_bytes(url)
    assert cs.saved_views(url) == {"pin": 2}
    cs.delete_view(url, "pin")
    cs.gc(url, older_than=NOW)
    assert not any(trace in stored_bytes(url) for trace in (b"private note", b"caption 25 ", b"000025"))
    with pytest.raises(cs.ChunkstoreError, match=r"s-001\.tar cannot be restored"):
        cs.restore_tars(cs.open(url), tmp_path / "back")
    assert [path.read_bytes() for path in sorted((tmp_path / "back").iterdir())] == [
        p.read_bytes() for p in paths[::2]
    ]


def test_a_view_stays_when_its_replacement_loses_a_race_with_gc(store):
    cs.open(store)[:2].save_view("v")
    race(store, "append x", "append y")

    def collect(operation, name):
        if operation == "put" and cs.open(store).version == 3:
            cs.gc(store, older_than=NOW)

    with pytest.raises(cs.ConflictError, match="expired"):
        cs.open(Watched(store, collect), version=2).save_view("v", overwrite=True)
    assert (list(cs.open(store, view="v")), cs.verify(store).ok) == (SAMPLES[:2], True)


@pytest.mark.parametrize("split", [None, "train"])
def test_gc_frees_what_a_failed_first_import_has_left(tmp_path, split):
    paths, samples = write_shards(tmp_path / "in")
    whole = paths[2].read_bytes()
    paths[2].write_bytes(whole[:3000])
    with pytest.raises(cs.ShardError):
        cs.import_tars(paths, url := tmp_path / "data", workers=1, split=split)
    assert cs.gc(url).objects_freed == 0
    assert cs.gc(url, older_than=NOW).objects_freed > 3
    assert {path.parent.name for path in url.rglob("*") if path.is_file()} == {"versions"}
    for call in (cs.open, cs.history, cs.edit, lambda url, split: cs.open(url, split=split, version=1)):
        with pytest.raises(cs.DatasetNotFoundError, match="no dataset"):
            call(url, split=split)
    paths[2].write_bytes(whole)
    cs.import_tars(paths, url, split=split)
    assert list(cs.open(url, split=split)) == samples
    assert [version.operation for version in cs.history(url, split=split)] == ["import"]
    assert cs.verify(url, split=split).ok
    with pytest.raises(cs.DatasetNotFoundError):
        cs.gc(tmp_path / "in", older_than=NOW)


@pytest.mark.parametrize("fails_at", ["put", "create"])
def test_gc_on_a_full_disk_says_that_it_needs_room(store, fails_at):
    def full(operation, name):
        if operation == fails_at:
            raise disk.failure("write", name, error := OSError(errno.ENOSPC, "No space left")) from error

    race(store, "append x", "append y")
    with pytest.raises(cs.StorageError, match="needs a little room"):
        cs.gc(Watched(store, full), older_than=NOW)


@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.parametrize("copy", ["fresh", "stale", "missing"])
def test_nothing_depends_on_the_order_of_a_listing(monkeypatch, remote, copy):
    monkeypatch.setattr(versions, "_LISTED_AT_OPEN", 4)
    build(store := Shuffling(remote=remote), SAMPLES)
    stale = store.read("versions/latest.msgpack")
    for n in range(11):
        with cs.edit(store) as writer:
            writer.append({"n": n})
    if copy == "stale":
        store.put("versions/latest.msgpack", stale)
    elif copy == "missing":
        store.delete("versions/latest.msgpack")
    assert cs.open(store, cache_dir=None).version == 12
    assert cs.gc(store, keep_versions=3, older_than=NOW).expired_versions == list(range(1, 10))
    assert [version.version for version in cs.history(store)] == [10, 11, 12, 13]
