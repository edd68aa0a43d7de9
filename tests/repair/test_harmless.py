"""`repair` adds and never takes away, whatever the store's reads say."""

import ast
import random
from collections import UserDict
from contextlib import suppress
from datetime import timedelta

import pytest

import chunkstore as cs
from chunkstore.format import names
from chunkstore.write import thresholds
from tests.support import NOW, ROOT, Watched, build, copy_of, make_samples, write_tar

LIES = ("missing", "error", "flipped", "short", "noise", "another")


def objects(store):
    return {info.name: store.read(info.name) for info in store.list()}


def spoiled(data, how, chance):
    if how == "short":
        return data[: chance.randrange(len(data) + 1)]
    if how == "noise" or not data:
        return chance.randbytes(len(data))
    at = chance.randrange(len(data))
    return data[:at] + bytes([data[at] ^ 1 << chance.randrange(8)]) + data[at + 1 :]


class Liar(Watched):
    """Its writes are true. Its reads lie now and then, and about the objects in `stuck` all the time."""

    def __init__(self, inner, seed=0, rate=0.0, stuck=()):
        super().__init__(inner)
        self.chance, self.rate, self.stuck = random.Random(seed), rate, dict(stuck)

    def read(self, name, start=0, end=None):
        how = self.stuck.get(name)
        if how is None and self.chance.random() < self.rate:
            # An error ends the repair, so it must be rare for the other lies to get their turn.
            how = self.chance.choices(LIES, [1, 0.05, 1, 1, 1, 1])[0]
        if how == "missing":
            raise FileNotFoundError(name)
        if how == "error":
            raise cs.StorageError(f"Cannot read {name}.")
        if how == "another":
            return self.inner.read(self.chance.choice(sorted(objects(self.inner))), start, end)
        data = self.inner.read(name, start, end)
        return spoiled(data, how, self.chance) if how else data

    def list(self, prefix=""):
        for info in self.inner.list(prefix):
            is_hidden = self.stuck.get(info.name) == "missing" or self.chance.random() < self.rate
            if not is_hidden:
                yield info


def good(store):
    """Each value that can be read, with the version or the view that has it, and each of those that opens."""
    found = set()
    for place in [{}, {"view": "v"}, *({"version": version} for version in range(1, 9))]:
        with suppress(cs.ChunkstoreError):
            ds = cs.open(store, **place)
            found.add((str(place), len(ds)))
            for index in range(len(ds)):
                with suppress(cs.CorruptionError):
                    found.add((str(place), index, repr(sorted(ds[index].items()))))
    return found


def newest_of(store):
    with suppress(cs.ChunkstoreError):
        return cs.open(store).version


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    """A dataset with every kind of object, its tar, and copies that are the same, older, or their own."""
    chance = random.Random(0)
    members = [(f"k{n}.bin", chance.randbytes(4200)) for n in range(6)]
    tar = write_tar(tmp_path_factory.mktemp("tars") / "s.tar", members)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(thresholds, "INLINE_SEGMENTS", 1)
        cs.import_tars(tar, store := cs.MemoryStorage(), chunk_size=10_000, workers=1)
        with cs.edit(store) as writer:
            writer.update("k3", {"bin": chance.randbytes(4200)})
            writer.attrs["long"] = "a" * 5000
        cs.compact(store)
        cs.gc(store, older_than=NOW)
        cs.open(store)[:2].save_view("v")
        older, diverged = copy_of(store), copy_of(store)
        cs.open(store)[3:].save_view("v", overwrite=True)
        for url, added, deleted in ((store, "ours", "k1"), (diverged, "theirs", "k2")):
            with cs.edit(url) as writer:
                writer.append({"__key__": added, "bin": b"new"})
            with cs.edit(url) as writer:
                writer.delete(deleted)
    return store, [None, tar, tar, store, store, older, diverged]


def check_does_no_harm(scene, seed):
    start, sources = scene
    chance = random.Random(seed)
    whole = objects(start)
    # The few objects under versions/ and views/ decide the most, so they are picked as often as the rest.
    folders = [[name for name in whole if names.is_data(name) == is_data] for is_data in (True, False)]

    def some(most):
        return [chance.choice(chance.choice(folders)) for _ in range(chance.randint(0, most))]

    def damaged(store):
        store = copy_of(store)
        for name in set(some(3)) & objects(store).keys():
            how = chance.choice(["missing", "flipped", "short", "noise"])
            store.delete(name) if how == "missing" else store.put(
                name, spoiled(store.read(name), how, chance)
            )
        return store

    def lying(store):
        stuck = {name: chance.choice(["missing", "flipped", "short", "noise"]) for name in some(3)}
        return Liar(store, chance.random(), chance.choice([0, 0.02, 0.1, 0.3]), stuck)

    store = damaged(start)
    source = chance.choice(sources)
    if isinstance(source, cs.Storage):
        source = lying(damaged(source))
    before, was_good = objects(store), good(store)
    had_newest = newest_of(store) == newest_of(start)
    with suppress(cs.ChunkstoreError):
        cs.repair(lying(store), source, progress=False)
    after = objects(store)
    # Where the newest version was lost, bringing it back rightly changes what `open` gives.
    assert [item for item in was_good - good(store) if had_newest or item[0] != "{}"] == [], seed
    for name, data in before.items():
        if after[name] != data and name != names.LATEST:
            assert data != whole[name], (seed, name)
            assert any(other.endswith(f"/{name}") and kept == data for other, kept in after.items())
    for name in filter(names.is_data, after.keys() & whole.keys()):
        assert after[name] in (before.get(name), whole[name]) or name.endswith("index"), (seed, name)
    return after != before


@pytest.mark.parametrize("seeds", [range(60), pytest.param(range(60, 1000), marks=pytest.mark.slow)], ids=str)
def test_reads_that_fail_or_lie_never_cost_a_sample_or_a_version(scene, seeds):
    wrote = [check_does_no_harm(scene, seed) for seed in seeds]
    assert sum(wrote) > len(seeds) // 10


@pytest.mark.parametrize("lie", ["missing", "short", "noise"])
def test_whole_objects_that_read_as_damaged_are_untouched(scene, lie):
    start, sources = scene
    whole = objects(start)
    chunk = cs.open(start).field("bin").locate("k3").chunk_names[0]
    for stuck in ([chunk], [names.manifest_name(6), names.LATEST], [names.view_name("v")]):
        for source in (sources[1], sources[-1]):
            store = copy_of(start)
            cs.repair(Liar(store, stuck=dict.fromkeys(stuck, lie)), source)
            assert {name for name, _ in whole.items() - objects(store).items()} <= {names.LATEST}
            assert list(cs.open(store)) == list(cs.open(start))


def test_only_the_gate_writes():
    writers = set()
    for path in (ROOT / "chunkstore/repair").glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            called = ast.unparse(node.func).rpartition(".")[2] if isinstance(node, ast.Call) else None
            if called in ("put", "put_parts", "create", "delete", "delete_all", "Transaction", "Uploader"):
                writers.add(path.name)
    assert writers == {"gate.py"}


def test_what_is_replaced_stays_until_gc():
    build(store := UserDict(), make_samples(3))
    copy = UserDict(store)
    (name,) = cs.open(store).field("txt").locate(1).chunk_names
    store[name] = b"the remains"
    assert cs.repair(store, copy).ok
    assert cs.gc(store, older_than=timedelta(days=1)).objects_freed == 0
    assert b"the remains" in store.values()
    assert cs.gc(store, older_than=NOW).objects_freed == 1
    assert b"the remains" not in store.values()


def test_a_chunk_that_is_partly_lost_is_not_written_and_its_other_values_are_saved(scene):
    start, sources = scene
    store = copy_of(start)
    (name,) = cs.open(store).field("bin").locate("k3").chunk_names
    store.delete(name)
    assert cs.verify(store).damaged_keys == ["k2", "k3", "k4"]
    assert cs.repair(store, sources[1]).lost_keys == ["k3"]
    assert name not in objects(store)
    assert cs.open(store).take(["k2", "k4"]) == cs.open(start).take(["k2", "k4"])
    assert cs.repair(store, sources[1]).mended == []


def test_a_block_is_pieced_together_from_the_sound_chunks_of_both():
    build(start := cs.MemoryStorage(), [{"bin": random.Random(0).randbytes(70_000)}], chunk_size=16_384)
    chunks = cs.open(start).field("bin").locate(0).chunk_names
    store, copy = copy_of(start), copy_of(start)
    store.delete(chunks[3])
    store.put(chunks[1], bytes(16_384))
    copy.put(chunks[2], bytes(16_384))
    assert len(cs.repair(store, copy).mended) == 2
    assert objects(start).items() <= objects(store).items()


def test_an_older_view_of_the_same_name_is_not_taken(scene):
    start, sources = scene
    store = copy_of(start)
    store.put(name := names.view_name("v"), store.read(name)[:-1])
    assert not cs.repair(store, sources[-2]).ok
    assert cs.repair(store, start).ok
    assert list(cs.open(store, view="v")) == list(cs.open(start, view="v"))
