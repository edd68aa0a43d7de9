"""A value that was computed from others is committed only while those are as they were."""

import shutil

import pytest

import chunkstore as cs
from chunkstore.cli import curating
from chunkstore.cli.bundles import Reached
from tests.support import build


def make(url, **options):
    samples = [{"__key__": f"k{n}", "a": n, "b": 10 * n} for n in range(4)]
    return build(url, samples, **options)


@pytest.fixture
def url():
    make(url := cs.MemoryStorage(), attrs={"count": 0})
    return url


def edit(url, *steps):
    with cs.edit(url) as writer:
        for method, *arguments in steps:
            getattr(writer, method)(*arguments)


def values(url, name):
    return cs.open(url).field(name).values()


def doubled(samples):
    return [2 * sample["a"] for sample in samples]


SWAP = [("rename_field", "a", "t"), ("rename_field", "b", "a"), ("rename_field", "t", "b")]
CHANGES_OF_A = {
    "update": [("update", "k1", {"a": 7})],
    "swap": SWAP,
    "made anew": [("drop_field", "a"), ("add_field", "a", [5, 6, 7, 8])],
}


@pytest.mark.parametrize("steps", CHANGES_OF_A.values(), ids=CHANGES_OF_A)
@pytest.mark.parametrize("when", ["before", "while computing", "while committing"])
def test_derive_computes_again_what_has_changed(url, steps, when, monkeypatch):
    ds = cs.open(url).select("a")
    waiting = [steps]

    def meddle(now):
        if now == when and waiting:
            edit(url, *waiting.pop())
            cs.compact(url)

    close = cs.Writer.close
    monkeypatch.setattr(cs.Writer, "close", lambda writer: meddle("while committing") or close(writer))
    meddle("before")
    report = cs.derive(ds, lambda samples: meddle("while computing") or doubled(samples), into="x")
    assert (report.computed, waiting) == (4, [])
    assert values(url, "x") == doubled(cs.open(url))


def test_derive_computes_once_what_has_not_changed(url):
    seen = []

    def meddle(samples):
        if not seen:
            edit(url, ("update", "k1", {"a": 7}), ("update", "k2", {"a": 2, "b": 0}))
        seen.extend(sample["__key__"] for sample in samples)
        return doubled(samples)

    cs.derive(cs.open(url).select("a"), meddle, into="x")
    assert seen == ["k0", "k1", "k2", "k3", "k1"]


def test_derive_gives_up_on_a_sample_that_keeps_changing(url):
    def meddle(samples):
        edit(url, ("update", "k1", {"a": cs.open(url)["k1"]["a"] + 1}))
        return doubled(samples)

    with pytest.raises(cs.ConflictError, match=r"'k1'.*kept changing"):
        cs.derive(cs.open(url), meddle, into="x")
    assert values(url, "x") == [0, None, 4, 6]


@pytest.mark.parametrize("how", ["made anew", "overwritten", "put back"])
def test_derive_refuses_a_view_of_another_history(tmp_path, how):
    url = tmp_path / "ds"
    make(url)
    shutil.copytree(url, tmp_path / "backup")
    edit(url, ("update", "k1", {"a": 7}))
    old = cs.open(url)
    if how != "overwritten":
        shutil.rmtree(url)
    if how == "put back":
        shutil.copytree(tmp_path / "backup", url)
        edit(url, ("update", "k1", {"a": 8}))
    else:
        make(url, overwrite=True)
    with pytest.raises(cs.ConflictError, match="Open it again"):
        cs.derive(old, doubled, into="x")
    assert "x" not in cs.open(url).fields


@pytest.mark.parametrize("steps", [SWAP, [("rename_field", "a", "c")], [("drop_field", "a")]])
def test_an_append_does_not_cross_a_rename(url, steps):
    with pytest.raises(cs.ConflictError, match="renamed field 'a'"), cs.edit(url) as writer:
        writer.append({"__key__": "new", "a": 4, "b": 40})
        edit(url, *steps)
    assert "new" not in cs.open(url)


@pytest.mark.parametrize("steps", [*CHANGES_OF_A.values(), [("append", {"a": 1})]])
def test_a_join_depends_on_its_key(url, steps):
    with pytest.raises(cs.ConflictError), cs.edit(url) as writer:
        writer.join({"a": [1, 2], "x": [1, 2]}, on="a")
        edit(url, *steps)
    assert "x" not in cs.open(url).fields


def test_a_join_depends_on_nothing_else(url):
    with cs.edit(url) as writer:
        writer.join({"a": [1, 2], "x": [1, 2]}, on="a")
        edit(url, ("update", "k1", {"b": 7}), ("append", {"a": 9}), ("delete", "k0"))
    assert values(url, "x") == [1, 2, None, None]


CHOICES = {
    "where": lambda ds: ds.where("a = 1"),
    "filter": lambda ds: ds.filter(lambda sample: sample["a"] == 1, fields=["a"]).select("b")[:5],
}


@pytest.mark.parametrize("steps", CHANGES_OF_A.values(), ids=CHANGES_OF_A)
@pytest.mark.parametrize("choose", CHOICES.values(), ids=CHOICES)
def test_samples_that_a_condition_chose_must_still_meet_it(url, choose, steps):
    view = choose(cs.open(url))
    with pytest.raises(cs.ConflictError, match="'a' of sample 'k1'"), cs.edit(url) as writer:
        writer.update_many(view.keys(), {"x": [1]})
        edit(url, *steps)
    with cs.edit(url) as writer:
        with pytest.raises(cs.ConflictError, match=r"list\(view.keys\(\)\)"):
            writer.delete(view.keys())
        assert writer.commit() == 2
        writer.delete(list(view.keys()))
    assert "k1" not in cs.open(url)


def test_other_changes_and_a_writers_own_leave_a_choice_good(url):
    view = cs.open(url).where("a = 1")
    edit(url, ("update", "k1", {"b": 7}), ("update", "k2", {"a": 7}), ("delete", "k0"))
    with cs.edit(url) as writer:
        writer.update_many(view.keys(), {"a": [5]})
        writer.commit()
        writer.delete(view.keys())
        writer.delete(make(cs.MemoryStorage()).where("a = 2").keys())
    assert list(cs.open(url).keys()) == ["k3"]


def test_a_choice_from_data_that_was_replaced_is_refused(url):
    view = cs.open(url).where("a = 1")
    make(url, overwrite=True)
    with cs.edit(url) as writer, pytest.raises(cs.ConflictError, match="replaced the data"):
        writer.delete(view.keys())


def test_the_copy_that_a_delete_of_duplicates_keeps_must_still_be_there(tmp_path, monkeypatch):
    build(tmp_path, [{"__key__": key, "sha": "same"} for key in "ab"])
    chosen = curating.chosen
    monkeypatch.setattr(curating, "chosen", lambda *given: edit(tmp_path, ("delete", "a")) or chosen(*given))
    with pytest.raises(cs.ConflictError, match="deleted sample 'a'"):
        curating.delete(
            Reached(url=str(tmp_path)), where="__key__ NOT IN (SELECT min(__key__) FROM samples GROUP BY sha)"
        )
    assert list(cs.open(tmp_path).keys()) == ["b"]


def test_add_field_does_not_go_by_positions_that_others_have_moved(url):
    with cs.edit(url) as writer:
        writer.update("k3", {"b": 0})
        edit(url, ("delete", "k0"), ("append", {"a": 4}))
        writer.commit()
        with pytest.raises(cs.ConflictError, match="moved the positions"):
            writer.add_field("x", [0, 1, 2, 3])


def test_attrs_that_were_read_must_be_unchanged(url):
    with pytest.raises(cs.ConflictError, match="count"), cs.edit(url) as writer:
        writer.attrs["count"] += 1
        with cs.edit(url) as other:
            other.attrs["count"] += 1
    with pytest.raises(cs.ConflictError, match="count"), cs.edit(url) as writer:
        writer.append({"a": writer.attrs.get("count")})
        with cs.edit(url) as other:
            other.attrs["count"] = 5
    with cs.edit(url) as writer, cs.edit(url) as other:
        writer.attrs["done"] = other.attrs["done"] = True
    assert cs.open(url).attrs == {"count": 5, "done": True}


def test_none_for_a_field_that_does_not_exist_is_refused(url):
    with cs.edit(url) as writer, pytest.raises(cs.UnknownKeyError, match="Did you mean 'b'"):
        writer.update("k1", {"a": 7, "bb": None})
    assert cs.open(url).version == 1
