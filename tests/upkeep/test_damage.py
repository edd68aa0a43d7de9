"""Damage gives an error or the right samples: never wrong data, a missing id or a crash."""

import random
import shutil

import numpy as np
import pytest
from msgspec.structs import replace

import chunkstore as cs
from chunkstore.format.manifest import decode_manifest, encode_manifest
from chunkstore.storage.resolve import resolve
from chunkstore.write import thresholds
from tests.support import NOW, Watched, build, copy_of, exact, write_shards


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sound")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(thresholds, "INLINE_SEGMENTS", 0)
        cs.import_tars(
            write_shards(folder / "shards", 2, 15)[0], url := folder / "data", chunk_size=3000, workers=2
        )
        with cs.edit(url, compression={"z": "zstd"}) as writer:
            writer.update_many(range(0, 30, 2), {"z": [b"z" * 99] * 15, "x": np.ones((15, 40))})
            writer.delete(range(1, 12, 2))
            writer.attrs["long"] = "a" * 5000
    cs.open(url).subset([3, 1]).save_view("v")
    return url


def harms(data, chance):
    yield None
    yield data[: len(data) // 2]
    yield data[:-1]
    for at in {0, len(data) - 1, *chance.sample(range(len(data)), min(len(data), 6))}:
        yield data[:at] + bytes([data[at] ^ 1 << chance.randrange(8)]) + data[at + 1 :]


def outcome(read):
    try:
        return exact(read())
    except cs.CorruptionError:
        return None


@pytest.mark.parametrize("remote", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_every_object_may_be_flipped_cut_or_lost(sound, remote, tmp_path):
    good, chance = cs.open(sound), random.Random(0)
    samples, keys, source = list(good), list(good.keys()), resolve(sound)
    for info in source.list():
        for harmed in harms(source.read(info.name), chance):
            store = Watched(copy_of(source), remote=remote)
            store.delete(info.name) if harmed is None else store.put(info.name, harmed)
            report, ds = cs.verify(store), cs.open(store, cache_dir=None)
            assert not report.ok or (harmed is None and info.name.startswith(("views/", "versions/latest")))
            assert len(ds) == len(samples)
            assert outcome(lambda ds=ds: list(ds)) in (None, exact(samples))
            assert outcome(lambda ds=ds: ds.attrs) in (None, exact(good.attrs))
            failed = []
            for key, sample in zip(keys, samples, strict=True):
                if (found := outcome(lambda ds=ds, key=key: ds[key])) is None:
                    failed.append(key)
                assert found in (None, exact(sample))
            if outcome(lambda ds=ds: list(ds.keys())) and not info.name.endswith("index"):
                assert report.damaged_keys == failed


def test_mapped_files_may_be_flipped_cut_or_lost(tmp_path):
    values = [random.Random(n).randbytes(3000) for n in range(300)]
    place = build(
        tmp_path / "good", [{"__key__": str(n), "v": v} for n, v in enumerate(values)], chunk_size=1 << 17
    )
    name = place.field("v").locate(100).chunk_names[0]
    for harmed in harms((tmp_path / "good" / name).read_bytes(), random.Random(0)):
        shutil.rmtree(tmp_path / "bad", ignore_errors=True)
        path = shutil.copytree(tmp_path / "good", tmp_path / "bad") / name
        path.unlink() if harmed is None else path.write_bytes(harmed)
        ds = cs.open(tmp_path / "bad")
        found = [outcome(lambda ds=ds, n=n: ds[n]["v"]) for n in range(300)]
        assert all(value in (None, exact(right)) for value, right in zip(found, values, strict=True))
        failed = [str(n) for n, value in enumerate(found) if value is None]
        assert failed == cs.verify(tmp_path / "bad").damaged_keys != []
        with pytest.raises(cs.CorruptionError, match=name):
            cs.open(tmp_path / "bad").field("v")[:]


def test_a_damaged_newest_manifest_is_never_passed_over(sound):
    store = copy_of(resolve(sound))
    store.delete("versions/latest.msgpack")
    store.put(name := min(info.name for info in store.list("versions/")), store.read(name)[:-1])
    with pytest.raises(cs.CorruptionError, match=name):
        cs.open(store)
    assert not cs.verify(store).ok


def test_gc_frees_nothing_of_a_dataset_that_it_cannot_read(sound):
    store = copy_of(resolve(sound))
    for info in list(store.list("pages/")):
        store.put(info.name, b"?")
    before = list(store.list())
    with pytest.raises(cs.CorruptionError):
        cs.gc(store, older_than=NOW)
    assert list(store.list()) == before


@pytest.mark.parametrize(
    ("change", "opens"),
    [({"format": 2}, False), ({"reader_features": ("warp",)}, False), ({"writer_features": ("warp",)}, True)],
)
def test_an_unknown_format_or_feature_is_refused_by_name(change, opens):
    build(store := cs.MemoryStorage(), [{"n": 1}])
    for info in list(store.list("versions/")):
        store.put(info.name, encode_manifest(replace(decode_manifest(store.read(info.name), ""), **change)))
    for call in (cs.edit, cs.compact, cs.gc, *[cs.open] * (not opens)):
        with pytest.raises(cs.UnsupportedFormatError, match=r"version 2|'warp'"):
            call(store)
    assert not opens or len(cs.open(store)) == 1
