"""`repair` with no source: what the first release's faults have left, and all else that can be derived."""

import shutil

import pytest
from msgspec.structs import replace

import chunkstore as cs
from chunkstore.format import names
from chunkstore.format.manifest import decode_manifest, encode_manifest
from tests.commit.jobs import contents, prepare
from tests.support import NOW, ROOT, build, copy_of, make_samples

DAMAGED = ROOT / "tests/fixtures/damaged-by-release-1"
FIELDS = {f"f{n}": 1 for n in range(4)}


@pytest.fixture
def damaged(tmp_path):
    return lambda name: shutil.copytree(DAMAGED / name, tmp_path / name)


def check_is_whole(url):
    assert cs.verify(url).problems == []
    assert cs.repair(url) == cs.RepairReport(ok=True, mended=[], lost_keys=[], problems=[])
    before = list(cs.open(url))
    cs.compact(url)
    cs.gc(url, older_than=NOW)
    assert (list(cs.open(url)), cs.verify(url).ok) == (before, True)


def test_totals_that_two_overlays_made_wrong(damaged):
    url = damaged("wrong-totals")
    assert cs.verify(url).problems == ["version 6 has wrong totals for 4 fields, such as 'f0'"]
    with pytest.raises(cs.CorruptionError, match=r"Nothing was committed.*repair"), cs.edit(url) as writer:
        writer.delete(range(10))
    report = cs.repair(url)
    assert (report.ok, report.mended) == (True, ["the totals of 4 fields, in version 7"])
    assert [(field.length, field.nbytes) for field in cs.open(url).fields.values()] == [(6, 48)] * 4
    assert cs.open(url)["0b"] == {"__key__": "0b"} | FIELDS
    check_is_whole(url)


def test_a_manifest_that_they_made_unreadable(damaged):
    url = damaged("negative-totals")
    assert not cs.verify(url).ok
    assert cs.verify(url, version=5).ok
    with pytest.raises(cs.CorruptionError, match="repair"):
        cs.open(url)
    assert cs.repair(url).ok
    assert (cs.open(url).version, list(cs.open(url))) == (7, [{"__key__": "4b"}])
    check_is_whole(url)


def test_history_and_revert_work_past_a_bad_manifest(damaged):
    url = damaged("negative-totals")
    with pytest.raises(cs.CorruptionError, match=r"version 7 .*skip_damaged"):
        cs.history(url)
    assert [version.version for version in cs.history(url, skip_damaged=True)] == [1, 2, 3, 4, 5, 6]
    assert cs.revert(url, 5) == 8
    assert len(cs.open(url)) == 10
    with pytest.raises(cs.CorruptionError, match="version 7"):
        cs.history(url)
    assert [version.version for version in cs.history(url, skip_damaged=True)][-2:] == [6, 8]
    assert cs.repair(url).ok
    check_is_whole(url)


def test_an_id_that_two_compactions_dropped_from_the_index(damaged):
    url = damaged("lost-id")
    report = cs.verify(url)
    assert (report.ok, report.damaged_keys) == (False, ["late"])
    assert cs.repair(url).mended == ["the key index, in version 6"]
    assert [cs.open(url).index_of(key) for key in ("0", "small", "late")] == [0, 600, 601]
    check_is_whole(url)


def test_an_id_that_was_then_added_again_keeps_both_samples(damaged):
    url = damaged("id-twice")
    assert "several samples have the id 'late'" in cs.repair(url).mended[-1]
    assert cs.open(url).indices_of("late") == [601, 602]
    check_is_whole(url)


def test_verify_finds_an_index_that_leads_to_the_wrong_rows():
    build(store := cs.MemoryStorage(), make_samples(5))
    manifest = decode_manifest(store.read(names.LATEST), "")
    (run,) = manifest.runs
    for runs in ((replace(run, base=1),), (run, run)):
        for name in (names.LATEST, manifest.name):
            store.put(name, encode_manifest(replace(manifest, runs=runs)))
        assert cs.verify(store).damaged_keys == [sample["__key__"] for sample in make_samples(5)]


@pytest.mark.usefixtures("tiny_thresholds")
@pytest.mark.parametrize("harm", ["cut", "removed"])
def test_the_key_index_the_newest_manifest_and_its_copy_come_back_as_they_were(harm):
    prepare(start := cs.MemoryStorage())
    with cs.edit(start) as writer:
        writer.extend({"__key__": list(map(str, range(30)))})
        writer.delete("3")
    cs.compact(start)
    derived = [info.name for info in start.list("keys/")] + [names.manifest_name(5), names.LATEST]
    for name in derived:
        store = copy_of(start)
        store.put(name, store.read(name)[:-1]) if harm == "cut" else store.delete(name)
        assert cs.repair(store).ok, name
        kept = [info.name for info in store.list("replaced/")]
        assert [store.read(own) for own in kept] == [start.read(name)[:-1]] * (harm == "cut")
        assert {info.name: store.read(info.name) for info in store.list() if info.name not in kept} == {
            info.name: start.read(info.name) for info in start.list()
        }


def test_where_the_newest_manifest_and_its_copy_are_both_lost_only_revert_goes_on_without_them():
    prepare(store := cs.MemoryStorage())
    for name in (names.manifest_name(3), names.LATEST):
        store.put(name, b"?" * 500)
    report = cs.repair(store)
    assert (report.ok, report.mended) == (False, [])
    assert "`revert` to version 2" in report.problems[-1]
    assert cs.revert(store, 2) == 4
    assert list(cs.open(store)) == make_samples(6, 100)
    for name in cs.saved_views(store):
        cs.delete_view(store, name)
    cs.gc(store, older_than=NOW)
    check_is_whole(store)


def test_a_damaged_value_is_reported_and_left():
    prepare(store := cs.MemoryStorage())
    before = contents(store)
    (name,) = cs.open(store).field("txt").locate("late").chunk_names
    whole = store.read(name)
    store.put(name, whole.upper())
    report = cs.repair(store)
    assert (bool(report), report.mended, report.lost_keys) == (False, [], ["late"])
    store.put(name, whole)
    assert contents(store) == before


def test_a_view_of_an_earlier_dataset_is_reported_and_kept():
    prepare(earlier := cs.MemoryStorage())
    cs.open(earlier).save_view("new")
    cs.open(earlier, version=1).save_view("old")
    build(store := cs.MemoryStorage(), make_samples(2))
    for info in earlier.list("views/"):
        store.put(info.name, earlier.read(info.name))
    assert len([problem for problem in cs.verify(store).problems if "earlier dataset" in problem]) == 2
    assert cs.gc(store, older_than=NOW).objects_freed == 0
    report = cs.repair(store)
    assert ["delete_view" in problem for problem in report.problems] == [True, True]
    for name in ("old", "new"):
        cs.delete_view(store, name)
    assert cs.verify(store).ok
