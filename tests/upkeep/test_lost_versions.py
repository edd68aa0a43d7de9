"""When the newest manifests vanish, nothing takes the version before them for the whole dataset."""

import pytest

import chunkstore as cs
from chunkstore.format import names
from tests.support import NOW, Watched, build, copy_of, make_samples


def with_lost(changes, split=None):
    """A dataset that has lost the manifests of these changes and their copy; and a whole one."""
    build(whole := cs.MemoryStorage(), make_samples(4))
    for number, change in enumerate(changes):
        if change == "revert":
            cs.revert(whole, 1)
            continue
        with cs.edit(whole) as writer:
            writer.append({"n": number}) if change == "append" else writer.delete(0)
        if change == "view":
            cs.open(whole).save_view("picked")
    store = copy_of(whole)
    for name in (names.LATEST, *(names.manifest_name(2 + number) for number in range(len(changes)))):
        store.delete(name)
    return store, whole


@pytest.mark.parametrize("sign", ["append", "view", "damaged copy", "later manifest"])
def test_a_sign_of_lost_versions_is_reported_and_nothing_destroys_it(sign):
    store, whole = with_lost([sign] * (3 if sign == "later manifest" else 1))
    if sign == "damaged copy":
        store.put(names.LATEST, whole.read(names.LATEST)[:-1])
    elif sign == "later manifest":
        store.put(names.LATEST, whole.read(names.manifest_name(1)))
        store.put(name := names.manifest_name(4), whole.read(name))
    store.put("probes/00", b"garbage")
    before = list(store.list())
    assert "from a copy" in cs.verify(store).problems[-1]
    assert not cs.repair(store).ok
    with pytest.raises(cs.CorruptionError, match="freed nothing"):
        cs.gc(store, older_than=NOW)
    assert list(store.list()) == before
    assert cs.repair(store, whole).ok
    assert list(cs.open(store)) == list(cs.open(whole))


@pytest.mark.parametrize("changes", ["delete", "delete delete", "append delete", "delete revert delete"])
def test_a_copy_brings_back_versions_that_made_no_object(changes):
    store, whole = with_lost(changes.split())
    assert cs.repair(store, whole).ok
    assert cs.history(store) == cs.history(whole)
    assert store.read(names.LATEST) == whole.read(names.LATEST)


def test_a_delete_in_the_copy_alone_stays_there_though_our_copy_of_the_manifest_reads_as_missing():
    def hide(operation, name):
        if (operation, name) == ("read", names.LATEST):
            raise FileNotFoundError(name)

    store, whole = with_lost(["delete"])
    assert cs.repair(store).mended == [names.LATEST]
    assert cs.repair(store, whole).mended == []
    assert cs.repair(Watched(store, hide), whole).mended == []
    assert len(cs.open(store)) == 4


def test_later_versions_of_a_copy_that_cannot_be_placed_are_reported():
    store, whole = with_lost([])
    with cs.edit(whole) as writer:
        writer.append({"n": 1})
    for _ in range(2):
        assert "nothing tells" in cs.repair(store, whole).problems[0]
    assert cs.repair(store).ok


def test_revert_goes_on_without_the_lost_versions():
    store, _ = with_lost(["append"])
    assert "`revert` to version 1" in cs.verify(store).problems[0]
    cs.revert(store, 1)
    assert cs.gc(store, older_than=NOW).objects_freed
    assert cs.verify(store).ok


def test_damage_to_the_list_of_splits_hides_no_split():
    whole = cs.MemoryStorage()
    for split in ("train", "val"):
        build(whole, make_samples(2), split=split)
    store = copy_of(whole)
    for name in (names.LATEST, names.manifest_name(2)):
        store.put(name, b"?" * 300)
    with pytest.raises(cs.CorruptionError, match="list of the splits"):
        cs.splits(store)
    assert not cs.verify(store, split="train").ok
    assert not cs.repair(store, split="train").ok
