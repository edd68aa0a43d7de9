"""Writers beside each other, and beside compact and gc."""

import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from datetime import timedelta

import numpy as np
import pytest

import chunkstore as cs
from tests.support import NOW, Watched, build, copy_of, make_samples, stored_bytes, write_shards

SAMPLES = [{"__key__": key, "n": n, "t": key} for n, key in enumerate("abcdef")]


@pytest.fixture
def store():
    build(store := cs.MemoryStorage(), SAMPLES, attrs={"k": 0})
    return store


ACTIONS = {
    "update a.n": lambda w: w.update("a", {"n": 10}),
    "remove a.n": lambda w: w.update("a", {"n": None}),
    "update a.t": lambda w: w.update("a", {"t": "new"}),
    "update b.n": lambda w: w.update(1, {"n": 11}),
    "delete a": lambda w: w.delete("a"),
    "delete a and c": lambda w: w.delete([0, 2]),
    "append x": lambda w: w.append({"__key__": "x", "n": 7}),
    "append x too": lambda w: w.extend({"__key__": ["z", "x"]}),
    "append y": lambda w: w.append({"__key__": "y"}),
    "int e": lambda w: w.update("e", {"new": 1}),
    "int f": lambda w: w.update("f", {"new": 2}),
    "str f": lambda w: w.update("f", {"new": "2"}),
    "add_field": lambda w: w.add_field("score", range(6)),
    "drop n": lambda w: w.drop_field("n"),
    "attrs k=1": lambda w: w.attrs.update(k=1),
    "attrs k=2": lambda w: w.attrs.update(k=2),
    "attrs j": lambda w: w.attrs.update(j=1),
}
CLASHES = [
    ("update a.n", "remove a.n", "sample 'a', field 'n'"),
    ("update a.t", "delete a", "sample 'a'"),
    ("append x", "append x too", "id 'x'"),
    ("int e", "str f", "field 'new'"),
    ("add_field", "append y", "every sample"),
    ("add_field", "delete a", "every sample"),
    ("drop n", "update b.n", "field 'n'"),
    ("attrs k=1", "attrs k=2", "attrs"),
]
FRIENDS = [
    ("update a.n", "update a.t"),
    ("update a.n", "update b.n"),
    ("delete a and c", "update b.n"),
    ("append x", "append y"),
    ("append x", "delete a"),
    ("int e", "int f"),
    ("add_field", "update a.n"),
    ("drop n", "update a.t"),
    ("attrs k=1", "attrs j"),
]


def race(store, first, second):
    with cs.edit(store) as loser:
        ACTIONS[second](loser)
        with cs.edit(store) as winner:
            ACTIONS[first](winner)


def state(store):
    ds = cs.open(store)
    return (
        sorted(ds, key=lambda s: s["__key__"]),
        ds.attrs,
        {n: (f.length, f.nbytes) for n, f in ds.fields.items()},
    )


@pytest.mark.parametrize("flip", [1, -1])
@pytest.mark.parametrize(("one", "other", "words"), CLASHES)
def test_a_true_overlap_is_a_conflict_that_names_it(store, one, other, words, flip):
    with pytest.raises(cs.ConflictError, match=words):
        race(store, *(one, other)[::flip])
    assert cs.open(store).version == 2
    assert cs.gc(store, keep_versions=2, older_than=NOW, dry_run=True).bytes_freed == 0


@pytest.mark.parametrize("flip", [1, -1])
@pytest.mark.parametrize("pair", FRIENDS)
def test_other_races_end_as_one_edit_would(store, pair, flip):
    with cs.edit(alone := copy_of(store)) as writer:
        for action in pair:
            ACTIONS[action](writer)
    race(store, *pair[::flip])
    assert state(store) == state(alone)


def test_two_deletes_of_one_sample_count_once(store):
    race(store, "delete a", "delete a and c")
    assert (len(cs.open(store)), cs.open(store).fields["n"].length) == (4, 4)


@pytest.mark.parametrize("other", [lambda s: build(s, [], overwrite=True), lambda s: cs.revert(s, 1)])
def test_anything_conflicts_with_an_overwrite_or_a_revert(store, other):
    with pytest.raises(cs.ConflictError, match="overwritten, reverted"), cs.edit(store) as writer:
        writer.append({"n": 1})
        other(store)
    with pytest.raises(cs.ConflictError, match="undo"), cs.create(store, overwrite=True):
        race(store, "append x", "append y")


def test_compaction_conflicts_only_with_edits_of_its_segments(store):
    race(store, "update a.n", "append x")
    editor, appender = cs.edit(store), cs.edit(store)
    editor.update("b", {"n": 0})
    appender.append({"__key__": "late"})
    cs.compact(store)
    appender.close()
    with pytest.raises(cs.ConflictError, match="compacted"):
        editor.close()

    def meanwhile(action):
        pending = [action]

        def hook(operation, name):
            if operation == "create" and pending:
                with cs.edit(store) as writer:
                    ACTIONS[pending.pop()](writer)

        return Watched(store, hook)

    with pytest.raises(cs.ConflictError, match="being compacted"):
        cs.compact(meanwhile("update b.n"))
    cs.compact(meanwhile("append y"))
    ds = cs.open(store)
    assert [ds.index_of(key) for key in ("a", "x", "late", "y")] == [0, 6, 7, 8]
    assert ds["b"]["n"] == 11


def test_ids_are_unique_by_the_commit_at_the_latest(store):
    with cs.edit(store) as writer:
        writer.append({"__key__": "new"})
        for key in ("a", "new"):
            with pytest.raises(cs.SchemaError, match=f"'{key}'"):
                writer.append({"__key__": key})
        writer.delete(["a", "new"])
        writer.extend({"__key__": ["new", "a"]})
    for taken in ("b", "17"):
        with pytest.raises(cs.SchemaError, match=f"'{taken}'"), cs.edit(store) as writer:
            writer.extend({"__key__": [*map(str, range(5000)), taken]})
    assert list(cs.open(store).keys()) == [*"bcdef", "new", "a"]


def test_a_block_commits_once_and_an_exception_nothing_more(store):
    before = cs.open(store)
    with pytest.raises(ZeroDivisionError), cs.edit(store, message="why") as writer:
        writer.delete(0)
        assert writer.commit() == writer.commit() == 2
        writer.update(1, {"n": 100})
        assert writer.commit() == 3
        writer.delete("c")
        raise ZeroDivisionError
    with pytest.raises(cs.UsageError, match="aborted"):
        writer.append({})
    assert [(v.operation, v.message, v.samples) for v in cs.history(store)] == [
        ("create", "", 6),
        *[("edit", "why", 5)] * 2,
    ]
    assert (list(before), before.latest()["b"]["n"]) == (SAMPLES, 100)
    with pytest.raises(cs.DatasetExistsError, match="overwrite=True"):
        cs.create(store)


def test_add_field_needs_one_value_for_each_sample(store):
    with cs.edit(store) as writer:
        for wrong in (range(5), iter(range(7)), np.zeros((300, 2))):
            with pytest.raises(cs.SchemaError, match="values for 6 samples"):
                writer.add_field("x", wrong)
        with pytest.raises(cs.SchemaError, match="already"):
            writer.add_field("n", range(6))
        writer.add_field("x", ("a" if n % 2 else None for n in range(6)))
    assert cs.open(store).field("x").values() == [None, "a"] * 3


def test_a_change_writes_only_what_changed():
    store = Watched()
    with cs.create(store) as writer:
        writer.extend({"x": np.zeros((100_000, 8))})
    store.bytes_written = 0
    with cs.edit(store) as writer:
        writer.update(777, {"x": np.ones(8)})
    assert store.bytes_written < 2000
    with cs.edit(store) as writer:
        writer.add_field("y", np.arange(100_000))
    assert store.bytes_written < 810_000
    before = cs.open(store).field("y").locate(5)
    cs.compact(store)
    assert cs.open(store).field("y").locate(5) == before


def attach(url, rank):
    part = cs.open(url, version=1).shard(rank, 8)
    keys = list(part.keys())
    with cs.edit(url) as writer:
        writer.update_many(keys, {"emb": np.array([[int(key), rank] for key in keys], "f4")})
    for n in range(3):
        with cs.edit(url) as writer:
            writer.append({"__key__": f"{rank}-{n}"})


@pytest.mark.parametrize("place", ["local", "s3"])
def test_eight_racing_processes_lose_no_commit(request, tmp_path, place):
    if place == "s3" and request.getfixturevalue("s3_server").kind != "minio":
        pytest.skip("moto's conditional write is not atomic")
    url = request.getfixturevalue("s3_url") if place == "s3" else tmp_path
    build(url, make_samples(400))
    with ProcessPoolExecutor(8, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(attach, [url] * 8, range(8)))
    ds = cs.open(url)
    assert (ds.version, len(ds), len(set(ds.keys()))) == (33, 424, 424)
    assert ds.field("emb")[:400].tolist() == [[n, n // 50] for n in range(400)]
    assert cs.verify(url).ok


def test_racing_write_arrays_keep_their_fields_in_step():
    store = cs.MemoryStorage()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda name: cs.write_array(np.arange(5), name, store, batched=True), "abcd"))
    assert [[s[name] for name in "abcd"] for s in cs.open(store)] == [[n] * 4 for n in range(5)]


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


@pytest.mark.parametrize("other", ["revert", "view", "edit", "compact"])
def test_gc_and_another_job_may_interleave_at_any_step(store, other):
    race(store, "delete a", "append x")
    cs.compact(store)
    race(store, "update b.n", "append y")

    def job(target):
        if other == "edit":
            race(target, "int e", "attrs j")
        elif other == "view":
            cs.open(target, version=1)[:2].save_view("old")
        else:
            cs.revert(target, 1) if other == "revert" else cs.compact(target)

    def collect(target):
        cs.gc(target, older_than=NOW)

    for outer, inner in ((job, collect), (collect, job)):
        for step in range(1000):
            copy, left = copy_of(store), [step]

            def hook(operation, name, copy=copy, left=left, inner=inner):
                left[0] -= 1
                if left[0] == -1:
                    attempt(inner, copy)

            attempt(outer, Watched(copy, hook))
            assert cs.verify(copy).problems == []
            if left[0] >= 0:
                break
        assert step > 5


def attempt(job, store):
    try:
        job(store)
    except (cs.ConflictError, cs.DatasetNotFoundError):
        return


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
    cs.compact(url)
    cs.gc(url, older_than=NOW)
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


def test_a_saved_view_is_not_replaced_by_accident(store):
    cs.open(store)[::-2].save_view("../odd one")
    with pytest.raises(cs.DatasetExistsError, match="overwrite=True"):
        cs.open(store)[:1].save_view("../odd one")
    assert list(cs.open(store, view="../odd one")) == SAMPLES[::-2]
