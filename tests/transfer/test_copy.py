"""`copy`, and what else goes from one version or dataset to another: `diff`, `at` and `rename_field`."""

import shutil

import numpy as np
import pytest

import chunkstore as cs
from chunkstore.transfer import copying
from tests.format.version_1 import TYPED
from tests.support import NOW, Watched, build, exact, make_samples, stored_bytes, write_image_shards


@pytest.fixture
def shards(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_image_shards(tmp_path / "tars")


def test_a_copy_has_the_same_fields_kinds_settings_and_attrs():
    ds = build(
        cs.MemoryStorage(), TYPED, attrs={"classes": ["a"]}, compression={"zeros": "zstd"}, chunk_size=999
    )
    store = cs.MemoryStorage()
    assert cs.copy(ds.decode(), store).samples == 4
    copy = cs.open(store)
    assert (exact(list(copy)), copy.fields, copy.attrs) == (exact(TYPED), ds.fields, ds.attrs)
    cs.copy(ds[:0].select("str", "fixed"), empty := cs.MemoryStorage(), compression="zstd", chunk_size=77)
    fields = cs.open(empty).fields.values()
    assert [(f.name, f.kind, f.length, f.compression, f.chunk_size) for f in fields] == [
        ("str", "str", 0, "zstd", 77),
        ("fixed", "array", 0, "zstd", 77),
    ]


@pytest.mark.parametrize("tiny", [False, True])
def test_an_index_becomes_a_dataset_that_stands_alone_and_restores(request, shards, tiny):
    if tiny:
        request.getfixturevalue("tiny_thresholds")
    cs.import_tars("tars", "index", in_place=True)
    assert cs.copy(cs.open("index"), "data").shards == 3
    original = stored_bytes("tars")
    shutil.rmtree("index")
    shutil.move("tars", "away")
    ds = cs.open("data")
    assert (list(ds), cs.verify("data").ok, ds.with_source()[25]["__url__"]) == (shards[1], True, "s-001.tar")
    cs.restore_tars(ds, "back")
    assert stored_bytes("back") == original
    assert cs.import_tars("away", "data").unchanged


def test_only_shards_that_come_whole_and_unchanged_restore(shards, tmp_path):
    paths, samples = shards
    cs.import_tars("tars", "data")
    order = [*range(40, 60), 25, 21, *range(20)]
    cs.copy([cs.open("data").subset(order), cs.open("data")[:30]], "copy", on_duplicate="keep")
    assert list(cs.open("copy")) == [samples[n] for n in order] + samples[:30]
    with pytest.raises(cs.ChunkstoreError, match=r"s-001\.tar cannot be restored: the copy"):
        cs.restore_tars(cs.open("copy"), "back")
    restored = {
        p.relative_to(tmp_path / "back").as_posix(): p.read_bytes() for p in tmp_path.glob("back/**/*.tar")
    }
    assert restored == {
        "s-000.tar": paths[0].read_bytes(),
        "s-002.tar": paths[2].read_bytes(),
        "2/s-000.tar": paths[0].read_bytes(),
    }


def test_a_copy_is_refused_where_it_would_lose_or_mix_something():
    one = build(cs.MemoryStorage(), [{"__key__": "a", "x": 1}], attrs={"classes": ["cat"]})
    other = build(cs.MemoryStorage(), [{"__key__": "b", "x": "text"}], attrs={"classes": ["dog"], "more": 1})
    store = cs.MemoryStorage()
    with pytest.raises(cs.SchemaError, match="Field 'x' holds"):
        cs.copy([one, other], store, attrs={"classes": ["cat", "dog"]})
    with pytest.raises(cs.SchemaError, match="'a' would be in the dataset twice"):
        cs.copy([one, one], store)
    for wrong in ("path", [], [one, None]):
        with pytest.raises(cs.UsageError, match="copy"):
            cs.copy(wrong, store)
    cs.copy(one, store)
    with pytest.raises(cs.DatasetExistsError, match="append=True"):
        cs.copy(other.select(), store)
    with pytest.raises(cs.SchemaError, match=r"attrs\['classes'\]"):
        cs.copy(other.select(), store, append=True)
    cs.copy(other.select(), store, append=True, attrs={"classes": ["cat"]})
    assert list(cs.open(store)) == [{"__key__": "a", "x": 1}, {"__key__": "b"}]
    assert cs.open(store).attrs == {"classes": ["cat"], "more": 1}


@pytest.mark.usefixtures("tiny_thresholds")
def test_the_same_call_finishes_an_interrupted_copy(monkeypatch):
    ds, store, written = build(cs.MemoryStorage(), make_samples(60)), cs.MemoryStorage(), []
    write = copying._Piece.write

    def stopping(piece, writer, report):
        written.append(piece.positions)
        if len(written) == 3:
            raise KeyboardInterrupt
        return write(piece, writer, report)

    monkeypatch.setattr(copying._Piece, "write", stopping)
    with pytest.raises(KeyboardInterrupt):
        cs.copy(ds, store, workers=1)
    assert cs.copy(ds, store, workers=1).resumed == 2
    assert written[2] == written[3]
    assert list(cs.open(store)) == make_samples(60)
    assert cs.gc(store, older_than=NOW).objects_freed == 0


def test_diff_reads_no_value_that_two_versions_share():
    with cs.create(store := Watched()) as writer:
        for part in range(3):
            writer.extend({"__key__": [f"{part}-{n}" for n in range(50)], "v": np.ones((50, 1000))})
            writer.commit()
    shared = {name for n in range(150) for name in cs.open(store).field("v").locate(n).chunk_names}
    with cs.edit(store) as writer:
        writer.update("1-3", {"v": np.ones(7), "note": "n"})
        writer.delete("2-0")
        writer.append({"__key__": "new"})
    old, new, read = cs.open(store, version=3), cs.open(store), set()
    store.hook = lambda operation, name: read.add(name)
    found = cs.diff(old, new)
    assert found == cs.Diff(
        added=["new"], removed=["2-0"], changed={"v": ["1-3"]}, added_fields=["note"], dropped_fields=[]
    )
    assert read.isdisjoint(shared)
    assert not cs.diff(new, new)
    assert cs.diff(old[:60].select(), new[55:101]).added == [*(f"1-{n}" for n in range(10, 50)), "2-1"]


@pytest.mark.usefixtures("tiny_thresholds")
def test_diff_goes_by_ids_and_values_and_not_by_what_was_written():
    build(
        store := cs.MemoryStorage(),
        [{"__key__": key, "v": key.encode() * 99, "a": np.zeros((2, 3))} for key in "abcd"],
    )
    with cs.edit(store) as writer:
        writer.update("a", {"v": b"a" * 99, "a": np.zeros((3, 2))})
        writer.update("b", {"v": b"b" * 98 + b"!"})
        writer.delete(["c", "d"])
        writer.extend({"__key__": ["d", "c"], "v": [b"d" * 99, None], "a": np.zeros((2, 2, 3))})
    cs.compact(store)
    found = cs.diff(cs.open(store, version=1), cs.open(store))
    assert (found.added, found.removed, found.changed) == ([], [], {"v": ["b", "c"], "a": ["a"]})


def test_a_view_follows_its_samples_to_another_version():
    ds = build(store := cs.MemoryStorage(), make_samples(6))
    with cs.edit(store) as writer:
        writer.delete([0, 3])
        writer.update(4, {"cls": b"9", "new": 1})
        writer.append({"__key__": "late"})
        writer.rename_field("txt", "caption")
    cs.compact(store)
    view = ds.subset([4, 3, 1, 4])
    assert [(s["__key__"], s["cls"], s.get("new")) for s in view.decode().at()] == [
        ("000004", 9, 1),
        ("000001", 1, None),
        ("000004", 9, 1),
    ]
    assert view.select("txt").at().field_names == ("caption",)
    assert list(ds.at().keys()) == ["000001", "000002", "000004", "000005"]
    assert list(ds.latest().at(1)) == [make_samples(6)[n] for n in (1, 2, 4, 5)]
    with pytest.raises(cs.UnknownKeyError, match="'new'"):
        ds.latest().select("new").at(1)
    build(store, make_samples(2, 4)[::-1], overwrite=True)
    assert list(ds.at()) == make_samples(2, 4)


def test_renaming_a_field_rewrites_no_value():
    with cs.create(store := Watched(), compression={"x": "zstd"}) as writer:
        writer.extend({"x": np.arange(50_000), "y": np.zeros(50_000)})
    before, store.bytes_written = cs.open(store).field("x").locate(7), 0
    with cs.edit(store) as writer:
        for old, new, error in (
            ("z", "w", cs.UnknownKeyError),
            ("x", "y", cs.SchemaError),
            ("x", "__key__", cs.SchemaError),
        ):
            with pytest.raises(error):
                writer.rename_field(old, new)
        writer.update(0, {"x": -1})
        writer.rename_field("x", "label")
        writer.update(1, {"label": -2, "x": "another field"})
    ds = cs.open(store)
    assert (ds.field_names, ds.fields["label"].compression) == (("label", "y", "x"), "zstd")
    assert (ds.field("label")[:3].tolist(), ds.field("label").locate(7)) == ([-1, -2, 2], before)
    assert store.bytes_written < 3000


@pytest.mark.parametrize("in_place", [False, True])
def test_shards_restore_after_their_fields_are_renamed(shards, in_place):
    cs.import_tars("tars", "ds", in_place=in_place)
    with cs.edit("ds") as writer:
        writer.add_field("other", [b"x"] * 60)
        writer.rename_field("jpg", "image")
        writer.rename_field("cls", "label")
    cs.gc("ds", older_than=NOW)
    assert cs.copy(cs.open("ds").select("image", "label", "txt"), "copy").shards == 3
    for url in ("ds", "copy"):
        cs.restore_tars(cs.open(url), url + "-back")
        assert stored_bytes(url + "-back") == stored_bytes("tars")
    with cs.edit("ds") as writer:
        writer.drop_field("label")
    with pytest.raises(cs.ChunkstoreError, match="cannot be restored"):
        cs.restore_tars(cs.open("ds"), "wrong")
    assert not stored_bytes("wrong")


@pytest.mark.parametrize("part", [lambda ds: ds[::2], lambda ds: ds.select("cls")])
def test_a_part_of_a_shard_does_not_pass_for_the_whole(shards, part):
    cs.import_tars("tars", "ds")
    assert cs.copy(part(cs.open("ds")), "copy").shards == 0
    with pytest.raises(cs.ChunkstoreError, match="only a part"):
        cs.restore_tars(cs.open("copy"), "back")
    with pytest.raises(cs.DatasetExistsError, match="only in part"):
        cs.import_tars("tars", "copy")
    with pytest.raises(cs.DatasetExistsError, match="only in part"):
        cs.import_tars("tars", "copy", append=True)
    assert cs.open("copy").version == 1


def test_a_deleted_sample_is_not_taken_for_another_with_its_id():
    with cs.create(store := cs.MemoryStorage(), on_duplicate="keep") as writer:
        writer.extend({"__key__": ["a", "a", "b"], "x": [1, 2, 3]})
    first = cs.open(store)
    with cs.edit(store) as writer:
        writer.delete(0)
    cs.revert(store, 2)
    assert [sample["x"] for sample in first.at()] == [2, 3]
    assert len(first[:1].at()) == 0


def labelled(name, **attrs):
    return build(cs.MemoryStorage(), [{"__key__": name, "cls": 0}], attrs=attrs)


@pytest.mark.parametrize(
    ("other", "wanted"),
    [
        (
            {"classes": ["cat", "dog", "fox"], "by": "b"},
            {"classes": ["cat", "dog", "fox"], "year": 1, "by": "b"},
        ),
        ({"classes": ["dog", "cat"]}, None),
        ({"classes": ["cat", "dog"], "year": 2}, None),
        ({}, None),
    ],
)
@pytest.mark.parametrize("append", [False, True])
def test_attrs_that_differ_are_merged_only_where_no_meaning_changes(other, wanted, append):
    views = [labelled("a", classes=["cat", "dog"], year=1), labelled("b", **other)]
    store = cs.MemoryStorage()
    if append:
        cs.copy(views.pop(0), store)
    settled = {}
    if wanted is None:
        with pytest.raises(cs.SchemaError, match="attrs="):
            cs.copy(views, store, append=append)
        settled = wanted = {"classes": ["x"], "year": 3}
    cs.copy(views, store, append=append, attrs=settled)
    assert cs.open(store).attrs == wanted


def test_the_same_copy_again_does_nothing_while_its_samples_are_as_it_left_them():
    first, second, store = labelled("a"), labelled("b"), cs.MemoryStorage()
    cs.copy(first, store)
    cs.copy(second, store, append=True, on_duplicate="keep")
    cs.compact(store)
    cs.gc(store, older_than=NOW)
    assert (
        cs.copy(first, store).unchanged and cs.copy(second, store, append=True, on_duplicate="keep").unchanged
    )
    assert list(cs.open(store).keys()) == ["a", "b"]
    with cs.edit(store) as writer:
        writer.update("a", {"cls": 1})
    with pytest.raises(cs.DatasetExistsError):
        cs.copy(first, store)


@pytest.mark.parametrize("key", ["classes", "note"])
def test_an_append_conflicts_if_the_classes_change_meanwhile(key):
    store = cs.MemoryStorage()
    build(store, [{"__key__": "a", "cls": 0}], attrs={"classes": ["cat", "dog"], "note": 1})
    more = build(cs.MemoryStorage(), [{"__key__": "b", "cls": 0}], attrs={"classes": ["cat", "dog"]})

    def meddle(sample):
        with cs.edit(store) as writer:
            writer.attrs[key] = ["dog", "cat"]
        return sample

    if key == "note":
        assert cs.map(more, meddle, store, append=True).committed
        return
    with pytest.raises(cs.ConflictError, match=r"attrs\['classes'\]"):
        cs.map(more, meddle, store, append=True)
    assert list(cs.open(store).keys()) == ["a"]
