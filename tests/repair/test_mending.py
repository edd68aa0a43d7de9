"""`repair` from a copy of the dataset, or from its tars."""

import random
import shutil
from pathlib import Path

import numpy as np
import pytest

import chunkstore as cs
from chunkstore.format import names
from chunkstore.write import thresholds
from tests.support import NOW, copy_of, exact, members_of, stored_bytes, write_image_shards, write_tar


def objects(store):
    """All but those that repair has replaced and kept."""
    return {
        info.name: store.read(info.name) for info in store.list() if not info.name.startswith("replaced/")
    }


def harm(store, name, how):
    data = store.read(name)
    if how == "removed":
        store.delete(name)
    else:
        middle = len(data) // 2
        store.put(
            name, data[:middle] + (b"" if how == "cut" else bytes([data[middle] ^ 4]) + data[middle + 1 :])
        )


@pytest.fixture
def shards(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_image_shards(tmp_path / "tars", 2, 6)


@pytest.fixture
def edited(shards, monkeypatch):
    """Every kind of object, in five versions."""
    monkeypatch.setattr(thresholds, "INLINE_SEGMENTS", 0)
    monkeypatch.setattr(thresholds, "INLINE_BLOB", 300)
    cs.import_tars(
        "tars", store := cs.MemoryStorage(), chunk_size=12_000, compression={"txt": "zstd"}, workers=1
    )
    with cs.edit(store) as writer:
        writer.update_many([0, 2, 4], {"x": np.ones((3, 4))})
        writer.delete(7)
        writer.attrs["long"] = "a" * 5000
    cs.open(store)[:2].save_view("v")
    cs.compact(store)
    cs.revert(store, 2)
    with cs.edit(store) as writer:
        writer.append({"__key__": "new"})
    return store


@pytest.mark.parametrize("how", ["flipped", "cut", "removed"])
def test_a_copy_heals_every_version_after_any_one_object_is_lost(edited, how):
    whole = objects(edited)
    for name in whole:
        if how == "removed" and names.is_view(name):
            continue  # That is how a view is deleted.
        harm(store := copy_of(edited), name, how)
        report = cs.repair(store, edited)
        assert (report.ok, report.lost_keys, len(report.mended)) == (True, [], 1), name
        assert objects(store) == whole, name


def test_a_copy_heals_many_objects_and_only_with_sound_bytes(edited):
    whole, store, copy = objects(edited), copy_of(edited), copy_of(edited)
    for name in whole:
        harm(store, name, "cut")
    bad = cs.open(edited).field("jpg").locate(0).chunk_names[0]
    harm(copy, bad, "flipped")
    report = cs.repair(store, copy)
    assert (report.ok, "000002" in report.lost_keys) == (False, True)
    assert store.read(bad) == whole[bad][: len(whole[bad]) // 2]
    assert cs.repair(store, edited).ok
    # The first repair has committed the values that it could save from the chunk that it left.
    assert whole.items() - objects(store).items() == {(names.LATEST, whole[names.LATEST])}
    assert exact(list(cs.open(store))) == exact(list(cs.open(edited)))


def test_a_copy_that_went_its_own_way_does_not_lend_its_versions(edited):
    store, copy = copy_of(edited), copy_of(edited)
    for url, key in ((store, "ours"), (copy, "theirs")):
        for n in range(2):
            with cs.edit(url) as writer:
                writer.append({"__key__": f"{key}{n}"})
    store.delete(names.manifest_name(6))
    before = objects(store)
    assert not cs.repair(store, copy).ok
    assert objects(store) == before


@pytest.mark.parametrize("kind", ["another dataset", "other tars", "namesakes"])
def test_a_wrong_source_changes_nothing(edited, shards, kind):
    samples = [sample | {"jpg": sample["jpg"][::-1]} for sample in shards[1]]
    source = write_tar(
        Path("wrong/s-000.tar" if kind == "namesakes" else "wrong/x.tar"), members_of(samples[:6])
    )
    if kind == "another dataset":
        cs.import_tars("tars", source := cs.MemoryStorage(), chunk_size=12_000)
    harm(edited, cs.open(edited).field("jpg").locate(0).chunk_names[0], "flipped")
    before = objects(edited)
    if kind == "namesakes":
        report = cs.repair(edited, source)
        assert (report.ok, report.mended, bool(report.lost_keys)) == (False, [], True)
    else:
        with pytest.raises(cs.UsageError, match="nothing was changed"):
            cs.repair(edited, source)
    assert objects(edited) == before


@pytest.mark.parametrize("how", ["flipped", "removed"])
@pytest.mark.parametrize("options", [{}, {"compression": "zstd"}, {"on_duplicate": "prefix"}])
def test_the_tars_heal_any_value_and_restore_matches_again(shards, how, options):
    cs.import_tars("tars", start := cs.MemoryStorage(), chunk_size=9000, **options)
    whole = objects(start)
    for name in [name for name in whole if name.startswith("segments/") and not name.endswith("index")]:
        harm(store := copy_of(start), name, how)
        assert cs.repair(store, "tars/*.tar").ok, name
        assert objects(store) == whole
    cs.restore_tars(cs.open(store), "back")
    assert stored_bytes("back") == stored_bytes("tars")


def test_the_tars_heal_renamed_compacted_and_huge_values_but_never_undo_an_edit(tmp_path):
    huge = random.Random(0).randbytes(700_000)
    members = [
        ("a.txt", b"first"),
        ("a.bin", huge),
        ("b.txt", b"second"),
        ("c.txt", b"third"),
        ("d.txt", b"gone"),
    ]
    cs.import_tars(path := write_tar(tmp_path / "s.tar", members), start := cs.MemoryStorage())
    with cs.edit(start) as writer:
        writer.update("b", {"txt": b"edited"})
        writer.delete("d")
        writer.rename_field("txt", "caption")
    cs.compact(start)
    cs.gc(start, older_than=NOW)
    (captions,), (large,) = (
        cs.open(start).field(name).locate("a").chunk_names for name in ("caption", "bin")
    )
    harm(store := copy_of(start), large, "flipped")
    store.put(captions, b"firstedited.hird")
    assert cs.repair(store, path).ok
    assert objects(store) == objects(start)
    store.put(captions, b"firsted?tedthird")
    assert cs.repair(store, path).lost_keys == ["a", "b", "c"]
    assert store.read(captions) == b"firsted?tedthird"


@pytest.mark.parametrize("how", ["flipped", "gone"])
def test_good_tars_heal_the_newest_version_of_an_index_whose_own_are_damaged(shards, how):
    paths, samples = shards
    cs.import_tars("tars", "index", in_place=True)
    shutil.copytree("tars", "backup")
    damaged = paths[1].read_bytes().replace(samples[8]["jpg"][:9], b"?" * 9)
    paths[1].unlink() if how == "gone" else paths[1].write_bytes(damaged)
    report = cs.repair("index", "backup")
    ds = cs.open("index")
    assert (report.lost_keys, list(ds), cs.verify("index", version=ds.version).ok) == ([], samples, True)
    copied = samples[6:] if how == "gone" else samples[8:9]
    assert ds.fields["jpg"].stored_nbytes == sum(len(sample["jpg"]) for sample in copied)
    assert not paths[1].exists() if how == "gone" else paths[1].read_bytes() == damaged
    cs.restore_tars(ds, "back")
    assert stored_bytes("back") == stored_bytes("backup")
    cs.gc("index", older_than=NOW)
    assert cs.verify("index").ok


def test_a_split_is_mended_from_the_same_split_of_a_copy(shards):
    cs.import_tars("tars", "data", split="train")
    shutil.copytree("data", "copy")
    for path in Path("data").glob("splits/*/segments/*/index"):
        path.unlink()
    assert cs.repair("data", "copy", split="train").ok
    assert stored_bytes("data") == stored_bytes("copy")


def test_tars_are_known_by_their_content_under_any_name(shards):
    cs.import_tars("tars", store := cs.MemoryStorage())
    whole = objects(store)
    harm(store, cs.open(store).field("jpg").locate(0).chunk_names[0], "removed")
    Path("backup").mkdir()
    for number, path in enumerate(reversed(shards[0])):
        shutil.copy(path, f"backup/{number}.tar")
    assert cs.repair(store, "backup").ok
    assert objects(store) == whole


def test_a_copy_brings_back_newest_versions_that_left_no_manifest(edited):
    whole = objects(edited)
    store = copy_of(edited)
    for name in (names.LATEST, names.manifest_name(5), names.manifest_name(4)):
        store.delete(name)
    assert cs.repair(store, edited).ok
    assert objects(store) == whole


@pytest.mark.parametrize("change", ["append", "revert", "gc"])
def test_what_a_copy_has_committed_since_stays_there(edited, change):
    whole = objects(edited)
    copy = copy_of(edited)
    if change == "revert":
        cs.revert(copy, 3)
    else:
        with cs.edit(copy) as writer:
            writer.append({"__key__": "theirs"})
    if change == "gc":
        cs.gc(copy, older_than=NOW)
    assert cs.repair(edited, copy).mended == []
    assert objects(edited) == whole


def test_the_repair_of_a_split_mends_the_list_of_splits(shards):
    cs.import_tars("tars", copy := cs.MemoryStorage(), split="train")
    store = copy_of(copy)
    for name in (names.LATEST, names.manifest_name(1)):
        store.put(name, store.read(name)[:-1])
    with pytest.raises(cs.DatasetNotFoundError, match="split= with one of 'train'"):
        cs.repair(store, copy)
    assert len(cs.repair(store, copy, split="train").mended) == 2
    assert objects(store) == objects(copy)
