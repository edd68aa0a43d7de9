import gc
import pickle
import random
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import chunkstore as cs
from chunkstore.api.dataset import selection_of
from chunkstore.format import key_runs
from chunkstore.read.compiled import LocalReader
from chunkstore.read.options import ReadOptions
from chunkstore.read.selection import Selection
from chunkstore.read.snapshot import Snapshot
from chunkstore.write import thresholds
from tests.support import Watched, build, make_samples, run_python

SAMPLES = make_samples(9000)
for sample in SAMPLES[::7]:
    del sample["cls"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    with cs.create(folder, chunk_size=64 << 10, attrs={"name": "test", "sizes": [1, 2]}) as writer:
        for number, sample in enumerate(SAMPLES):
            writer.append(sample)
            if number in (10, 8000):
                writer.commit()
    return folder


@pytest.fixture(params=["mapped", "plain", "remote"])
def ds(request, folder):
    if request.param == "remote":
        return cs.open(Watched(selection_of(cs.open(folder)).snapshot.storage, remote=True))
    return cs.open(folder, memory_map=request.param == "mapped")


def test_samples_come_by_position_by_id_and_in_order(ds):
    assert (len(ds), ds.version, ds.attrs) == (9000, 3, {"name": "test", "sizes": [1, 2]})
    for n in (0, 10, 11, 4106, 4107, 8000, 8001, 8999):
        assert ds[n] == ds[np.int32(n)] == ds[n - 9000] == ds[f"{n:06d}"] == SAMPLES[n]
    assert list(ds) == SAMPLES
    assert list(ds.keys()) == [sample["__key__"] for sample in SAMPLES]
    assert ds[40]["txt"] == b""
    assert type(ds[1]["txt"]) is bytes


def test_take_keeps_the_order_and_the_repeats(ds):
    order = random.Random(0).choices(range(9000), k=500)
    wanted = [SAMPLES[n] for n in order]
    assert ds.take(order) == ds.take(np.array(order, np.uint16)) == ds.take(iter(order)) == wanted
    assert ds.take([sample["__key__"] for sample in wanted]) == wanted
    assert ds.take([-1, "nobody", "000003", "\ud800"], missing="none") == [
        SAMPLES[-1],
        None,
        SAMPLES[3],
        None,
    ]
    assert ds.take([]) == []
    first, second = ds.take([5, 5])
    assert first is not second


def test_wrong_ids_and_positions_are_refused(ds):
    for wrong in (9000, -9001, 1 << 70):
        with pytest.raises(IndexError):
            ds[wrong]
        with pytest.raises(IndexError):
            ds.take([0, wrong], missing="none")
    with pytest.raises(IndexError):
        ds.take(np.array([2**64 - 1], np.uint64))
    for wrong in (1.0, True, None, b"000001", [1]):
        with pytest.raises(TypeError):
            ds[wrong]
    with pytest.raises(cs.UnknownKeyError, match="'17'"):
        ds["17"]
    for wrong in ("000001", [True, False], np.zeros((2, 2), int)):
        with pytest.raises(cs.UsageError):
            ds.take(wrong)
    with pytest.raises(TypeError):
        ds.take(np.array([1.5]))
    with pytest.raises(cs.UnknownKeyError, match="Did you mean 'txt'"):
        ds.select("text")
    assert ("000001" in ds, "x" in ds, 1 in ds) == (True, False, False)


steps = st.one_of(
    st.builds(slice, *[st.none() | st.integers(-300, 300)] * 2, st.sampled_from([None, 2, -1, -7])),
    st.lists(st.integers(0, 10_000), max_size=30),
    st.tuples(st.integers(0, 2), st.just(3)),
)


@given(st.lists(steps, max_size=4))
def test_views_compose(folder, chain):
    view, model = cs.open(folder), SAMPLES
    for step in chain:
        if isinstance(step, slice):
            view, model = view[step], model[step]
        elif isinstance(step, tuple):
            view, model = (
                view.shard(*step),
                model[len(model) * step[0] // 3 : len(model) * (step[0] + 1) // 3],
            )
        else:
            picks = [n % len(model) for n in step if model]
            view, model = view.subset(picks), [model[n] for n in picks]
    assert list(view) == list(pickle.loads(pickle.dumps(view))) == model
    keys = [sample["__key__"] for sample in model]
    for key in (*keys[:3], *keys[-1:], "000005"):
        assert view.indices_of(key) == [n for n, other in enumerate(keys) if other == key]
        assert view.take([key], missing="none") == [SAMPLES[int(key)] if key in keys else None]


def test_select_filter_and_masks(ds):
    assert ds.select("cls")[:2].take([0, 1]) == [{"__key__": "000000"}, {"__key__": "000001", "cls": b"1"}]
    seen = set()
    threes = ds.decode().filter(lambda sample: seen.update(sample) or sample.get("cls") == 3, fields=["cls"])
    assert seen == {"__key__", "cls"}
    assert list(threes.keys()) == [s["__key__"] for s in SAMPLES if s.get("cls") == b"3"]
    assert threes[0] == {"__key__": "000003", "cls": 3, "txt": "caption 3 " * 3}
    assert len(ds.subset(ds.field("cls").present())) == ds.fields["cls"].length == 9000 - 1286
    with pytest.raises(cs.UsageError, match="mask has 2"):
        ds.subset([True, False])


def test_a_repeated_id_is_ambiguous_only_where_the_view_has_both(tmp_path):
    samples = [{"__key__": key, "n": n} for n, key in enumerate("aba")]
    ds = build(tmp_path, samples, on_duplicate="keep")
    for look in (ds.__getitem__, ds.index_of, lambda key: ds.take([key]), ds.field("n").__getitem__):
        with pytest.raises(cs.AmbiguousKeyError):
            look("a")
    assert (ds.indices_of("a"), ds[1:]["a"], ds.index_of("b")) == ([0, 2], samples[2], 1)


@pytest.mark.parametrize("remote", [False, True])
def test_colliding_hashes_give_no_wrong_sample(monkeypatch, remote):
    monkeypatch.setattr(key_runs, "checksum", len)
    monkeypatch.setattr(sys.modules[LocalReader.__module__], "hash_key", len)
    samples = [{"__key__": key, "n": n} for n, key in enumerate(["a", "b", "cc"])]
    ds = build(Watched(remote=remote), samples)
    for _ in range(50):
        assert [ds["a"], ds["b"], ds["cc"]] == samples
    assert ds.take(["z", "zz"], missing="none") == [None, None]
    with pytest.raises(cs.UnknownKeyError):
        ds["zz"]
    with pytest.raises(cs.UnknownKeyError):
        ds.subset(["zz"])


def test_a_dataset_pickles_as_a_reference_and_a_copy_opens(folder, tmp_path):
    assert len(pickle.dumps(cs.open(folder).decode())) < 1000
    shutil.copytree(folder, tmp_path / "copy")
    assert list(cs.open(tmp_path / "copy")) == SAMPLES


def test_threads_share_a_reader_that_keeps_forgetting(folder):
    snapshot = selection_of(cs.open(folder)).snapshot
    ds = cs.Dataset(
        Selection.whole(Snapshot(snapshot.storage, snapshot.manifest, ReadOptions(memory=400_000)))
    )
    order = random.Random(0).sample(range(9000), 1500)
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(lambda n: ds[n] if n % 2 else ds[f"{n:06d}"], order))
    assert found == [SAMPLES[n] for n in order]


def test_many_segments_are_paged_and_their_keys_merged_in_rounds(monkeypatch):
    monkeypatch.setattr(thresholds, "SEGMENT_ROWS", 3)
    store = Watched()
    ds = build(store, SAMPLES[:2400])
    assert sum(group.page is not None for group in selection_of(ds).snapshot.manifest.groups) > 3
    store.bytes_read = store.bytes_written = 0
    with cs.edit(store) as writer:
        writer.update("001200", {"cls": b"x"})
    assert store.bytes_written < 40_000
    assert store.bytes_read < 150_000
    assert list(cs.open(store)) == [
        s | {"cls": b"x"} if n == 1200 else s for n, s in enumerate(SAMPLES[:2400])
    ]


def test_thousands_of_chunks_need_few_descriptors(tmp_path):
    with cs.create(tmp_path, chunk_size=4096) as writer:
        writer.extend({"x": np.arange(1200 * 512).reshape(1200, 512)})
    code = """
import resource, sys, chunkstore
resource.setrlimit(resource.RLIMIT_NOFILE, (32, 32))
ds = chunkstore.open(sys.argv[1])
print(sum(int(ds[n * 7 % 1200]["x"][0]) for n in range(1200)))"""
    assert run_python(code, tmp_path).stdout.strip() == str(512 * sum(range(1200)))


def test_an_array_outlives_its_dataset(tmp_path):
    ds = build(tmp_path / "data", [{"x": np.arange(100_000)}])
    arrays = [ds[0]["x"], ds.field("x")[[0]][0], ds.field("x")[0, :], next(iter(ds))["x"]]
    del ds
    gc.collect()
    shutil.rmtree(tmp_path / "data")
    for array in arrays:
        array += 1
        assert array[-1] == 100_000


def test_what_is_not_there_is_named(folder, tmp_path):
    cases = [(tmp_path / "none", {}, "no dataset"), (folder, {"version": 9}, "newest is 3")]
    cases += [(folder, {"view": "x"}, "no saved view"), (folder, {"split": "train"}, "no splits")]
    for url, options, words in cases:
        with pytest.raises(cs.DatasetNotFoundError, match=words) as caught:
            cs.open(url, **options)
        assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
    assert not (tmp_path / "none").exists()


def test_the_heavy_libraries_are_imported_only_when_used():
    code = (
        "import sys, chunkstore; print(*{'torch', 'PIL', 'botocore', 'aiohttp', 'typer', "
        "'pandas'} & {*sys.modules})"
    )
    result = run_python(code)
    assert (result.returncode, result.stdout.strip()) == (0, "")
