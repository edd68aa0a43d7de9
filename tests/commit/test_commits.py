"""Writers beside each other, and beside compact."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import pytest

import chunkstore as cs
from chunkstore.write import thresholds
from tests.commit.races import ACTIONS, SAMPLES, race
from tests.support import NOW, Watched, build, copy_of, make_samples

CLASHES = [
    ("update a.n", "remove a.n", "sample 'a', field 'n'"),
    ("update a.t", "delete a", "sample 'a'"),
    ("append x", "append x too", "id 'x'"),
    ("int e", "str f", "field 'new'"),
    ("add_field", "append y", "every sample"),
    ("add_field", "delete a", "every sample"),
    ("drop n", "update b.n", "field 'n'"),
    ("rename n", "drop n", "field 'n'"),
    ("rename n", "rename n too", "field 'n'"),
    ("rename n", "int e", "field 'new'"),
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
    ("rename n", "update a.t"),
    ("rename n", "delete a"),
    ("attrs k=1", "attrs j"),
]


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
    assert store.bytes_written < 1.03 * 800_000  # The values, and 12 bytes for each block of 512.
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


@pytest.mark.parametrize("place", ["local", pytest.param("s3", marks=pytest.mark.slow)])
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


def test_a_saved_view_is_not_replaced_by_accident(store):
    cs.open(store)[::-2].save_view("../odd one")
    with pytest.raises(cs.DatasetExistsError, match="overwrite=True"):
        cs.open(store)[:1].save_view("../odd one")
    assert list(cs.open(store, view="../odd one")) == SAMPLES[::-2]


def test_two_overlays_of_one_field_in_one_commit_count_each_row_once(monkeypatch):
    monkeypatch.setattr(thresholds, "OPEN_OVERLAYS", 2)
    build(store := cs.MemoryStorage(), SAMPLES)
    with cs.edit(store) as writer:
        for key in "abacab":
            writer.update(key, {"x": key * 2, "y": 1, "n": None})
        writer.delete("b")
    totals = {name: (field.length, field.nbytes) for name, field in cs.open(store).fields.items()}
    assert totals == {"n": (3, 24), "t": (5, 5), "x": (2, 4), "y": (2, 16)}
    with cs.edit(store) as writer:
        writer.delete(range(5))
    assert [field.length for field in cs.open(store).fields.values()] == [0] * 4


def test_a_compaction_indexes_the_ids_that_another_has_joined_to_an_older_segment(monkeypatch):
    monkeypatch.setattr(thresholds, "SEGMENT_ROWS", 8 * 600)
    with cs.create(store := cs.MemoryStorage()) as writer:
        writer.extend({"__key__": list(map(str, range(600)))})
        writer.commit()
        writer.append({"__key__": "small"})

    def meanwhile(operation, name):
        if operation == "create" and cs.open(store).version == 2:
            with cs.edit(store) as writer:
                writer.append({"__key__": "late"})
            cs.compact(store)

    assert cs.compact(Watched(store, meanwhile)).version == 5
    assert (cs.open(store).index_of("late"), cs.verify(store).ok) == (601, True)
    with pytest.raises(cs.SchemaError, match="'late'"), cs.edit(store) as writer:
        writer.append({"__key__": "late"})


def test_the_size_of_an_edit_does_not_grow_with_the_edits_before_it():
    with cs.create(store := Watched()) as writer:
        writer.extend({"n": np.arange(1000)})
    written = []
    for n in range(200):
        store.bytes_written = 0
        with cs.edit(store) as writer:
            writer.update(7 * n % 1000, {"n": -n})
        written.append(store.bytes_written)
    assert sum(written[150:]) < 1.5 * sum(written[:50])
    expected = np.arange(1000)
    expected[7 * np.arange(200) % 1000] = -np.arange(200)
    assert (cs.open(store).field("n")[:] == expected).all()
    assert cs.verify(store).ok


@pytest.mark.parametrize(("key", "clashes"), [("a", False), ("c", True), ("f", False)])
@pytest.mark.parametrize("action", ["update", "delete"])
def test_overlays_that_were_folded_meanwhile_conflict_only_where_a_value_changed(store, key, clashes, action):
    for n in range(3):
        with cs.edit(store) as writer:
            writer.update("a", {"n": 100 + n})
    slow = cs.edit(store)
    slow.update(key, {"n": -1}) if action == "update" else slow.delete(key)
    for n in range(12):
        with cs.edit(store) as writer:
            writer.update("cd"[n % 2], {"n": 200 + n})
    with pytest.raises(cs.ConflictError, match="'c'") if clashes else nullcontext():
        slow.close()
    expected = {"a": 102, "b": 1, "c": 210, "d": 211, "e": 4, "f": 5}
    if not clashes:
        expected.update({key: -1}) if action == "update" else expected.pop(key)
    assert {sample["__key__"]: sample["n"] for sample in cs.open(store)} == expected


def test_a_view_of_a_dataset_that_was_made_anew_is_not_saved(store):
    race(store, "append x", "append y")
    old = [cs.open(store, version=1), cs.open(store)]
    for info in list(store.list()):
        store.delete(info.name)
    build(store, SAMPLES[:1])
    for ds in old:
        with pytest.raises(cs.ConflictError, match="made anew"):
            ds.save_view("v")
    assert cs.saved_views(store) == {}
