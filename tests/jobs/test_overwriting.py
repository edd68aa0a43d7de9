"""`derive` into several fields, and over values that are there."""

import random

import numpy as np
import pytest

import chunkstore as cs
from chunkstore.format.progress import RowNumbers
from chunkstore.transfer import derived
from tests.support import NOW, build


@pytest.fixture
def store():
    store = cs.MemoryStorage()
    build(store, [{"__key__": f"k{number}", "x": number} for number in range(20)])
    return store


def values(store, name="x"):
    return cs.open(store).field(name).values()


def plus_100(fails_at=None):
    return lambda batch: [sample["x"] + 100 + 0 // (sample["x"] != fails_at) for sample in batch]


def test_several_fields_are_filled_only_where_they_lack(store):
    with cs.edit(store) as writer:
        writer.update("k1", {"a": -1})
        writer.update("k2", {"a": -2, "b": -2})

    def both(batch):
        return [{"a": s["x"], "b": 2 * s["x"], "other": 0} if s["x"] else None for s in batch]

    assert cs.derive(cs.open(store), both, into=["a", "b"]).computed == 18
    assert values(store, "a")[:4] == [None, -1, -2, 3]
    assert values(store, "b")[:4] == [None, 2, -2, 6]
    assert list(cs.open(store).fields) == ["x", "a", "b"]


def test_a_dict_of_columns_is_taken_and_a_missing_name_is_refused(store):
    ds = cs.open(store)
    for wrong in (lambda batch: [{"a": 1}] * len(batch), lambda batch: {"a": [1] * len(batch)}):
        with pytest.raises(cs.SchemaError, match="'k0' the function gave no 'b'"):
            cs.derive(ds, wrong, into=["a", "b"])
    for into in ([], ["a", "a"]):
        with pytest.raises(cs.UsageError, match="different names"):
            cs.derive(ds, list, into=into)
    cs.derive(ds, lambda batch: {"a": np.ones((len(batch), 2)), "b": [[1]] * len(batch)}, into=("a", "b"))
    assert (cs.read_array("a", store).shape, values(store, "b")) == ((20, 2), [[1]] * 20)


def test_with_no_job_every_call_overwrites(store):
    for _ in range(2):
        assert cs.derive(cs.open(store), plus_100(), into="x", overwrite=True).computed == 20
    assert values(store) == list(range(200, 220))


@pytest.mark.parametrize("reopens", [False, True])
def test_under_one_job_no_sample_is_done_twice_whatever_happens_between(store, reopens, monkeypatch):
    monkeypatch.setattr(derived, "_COMMIT_SECONDS", 0)
    options = {"into": "x", "overwrite": True, "job": "plus", "batch_size": 4}
    ds = cs.open(store)
    with pytest.raises(ZeroDivisionError, match="sample 'k13'"):
        cs.derive(ds, plus_100(fails_at=13), **options)
    with cs.edit(store) as writer:
        writer.delete(["k0", "k15"])
        writer.append({"__key__": "k20", "x": 20})
    cs.compact(store)
    if reopens:
        cs.gc(store, older_than=NOW)
        ds = cs.open(store)
    assert cs.derive(ds, plus_100(), **options).computed == 7 + reopens
    assert cs.derive(cs.open(store)[::-1], plus_100(), **options).computed == 1 - reopens
    assert values(store) == [x + 100 for x in range(1, 21) if x != 15]
    assert cs.derive(cs.open(store), plus_100(), **options | {"job": "again"}).computed == 19


def test_a_revert_takes_the_progress_back_too(store):
    options = {"into": "x", "overwrite": True, "job": "plus"}
    cs.derive(cs.open(store)[:5], plus_100(), **options)
    cs.derive(cs.open(store), plus_100(), **options)
    cs.revert(store, 2)
    assert cs.derive(cs.open(store), plus_100(), **options).computed == 15
    assert values(store) == list(range(100, 120))


def test_two_runs_of_one_job_do_each_sample_once(store):
    options = {"into": "x", "overwrite": True, "job": "plus"}

    def after_a_rival(batch):
        cs.derive(cs.open(store)[5:15], plus_100(), **options)
        return plus_100()(batch)

    assert cs.derive(cs.open(store)[:10], after_a_rival, **options).computed == 5
    assert cs.derive(cs.open(store), plus_100(), **options).computed == 5
    assert values(store) == list(range(100, 120))


def test_scattered_progress_stays_out_of_the_manifest_and_outlives_gc():
    store = cs.MemoryStorage()
    cs.write_array(np.zeros(6000, np.int64), "x", store, batched=True)
    chosen = random.Random(0).sample(range(6000), 2000)
    options = {"into": "x", "overwrite": True, "job": "plus", "batch_size": 4096}
    cs.derive(cs.open(store).subset(chosen), plus_100(), **options)
    cs.compact(store)
    cs.gc(store, older_than=NOW)
    assert len(store.read("versions/latest.msgpack")) < 1000
    assert cs.derive(cs.open(store), plus_100(), **options).computed == 4000
    assert set(values(store)) == {100}


def test_a_set_of_row_numbers_agrees_with_a_set():
    chance = random.Random(0)
    for _ in range(50):
        plain = set()
        numbers = RowNumbers(np.empty(0, np.int64))
        for _ in range(6):
            more = chance.choices(range(40), k=chance.randrange(12))
            plain.update(more)
            numbers = numbers.plus(np.array(more, np.int64))
            numbers = RowNumbers.unpack(numbers.pack(), len(numbers.bounds), "a test")
            assert set(numbers.has(np.arange(42)).nonzero()[0]) == plain
