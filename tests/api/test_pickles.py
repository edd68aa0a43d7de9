"""Pickles of datasets are in people's checkpoints, so they keep loading."""

import io
import pickle

import numpy as np
import pytest

import chunkstore as cs
from tests.support import ROOT, build, exact, make_samples, run_python

RELEASED = ROOT / "tests/fixtures/pickles-release-1"
STORED = [{"__key__": f"k{n}", "cls": b"%d" % n, "txt": b"t%d" % n, "x": np.full(2, n)} for n in range(12)]


@pytest.fixture
def released(monkeypatch):
    """They name their dataset by a relative path."""
    monkeypatch.chdir(RELEASED)
    return lambda name: pickle.loads((RELEASED / f"{name}.pickle").read_bytes())


def keys_of(loader):
    return [[sample["__key__"] for sample in batch] for batch in loader]


def test_the_first_releases_datasets_and_views_load(released):
    assert (released("whole").version, exact(list(released("whole")))) == (1, exact(STORED))
    assert exact(list(released("slice"))) == exact(STORED[1:9:3])
    assert list(released("subset")) == [{"__key__": f"k{n}", "cls": n, "txt": b"t%d" % n} for n in (5, 2, 2)]
    assert list(pickle.loads(pickle.dumps(released("subset")))) == list(released("subset"))
    assert released("field")[:].tolist() == [[2, 2], [3, 3], [4, 4]]
    assert released("info") == released("whole").fields["x"]


def test_the_first_releases_mixes_and_loaders_load(released):
    assert keys_of(released("loader")) == [
        ["k6", "k0", "k8", "k2"],
        ["k7", "k5", "k3", "k11"],
        ["k4", "k10", "k1", "k9"],
    ]
    assert keys_of(cs.Loader(released("mix"), batch_size=20)) == [
        ["k0", "k6", "k7", "k1", "k8", "k9", "k10", "k2", "k11"]
    ]


def test_they_load_in_a_process_that_has_not_imported_chunkstore():
    code = (
        "import os, pickle, sys; os.chdir(sys.argv[1]); print(len(pickle.load(open('slice.pickle', 'rb'))))"
    )
    assert run_python(code, RELEASED).stdout == "3\n"


class Naming(pickle.Unpickler):
    def find_class(self, module, name):
        self.names.append(f"{module}.{name}")
        return super().find_class(module, name)


@pytest.mark.parametrize("place", ["local", "s3"])
def test_a_new_pickle_is_one_function_and_plain_values(request, tmp_path, place):
    url = request.getfixturevalue("s3_url") if place == "s3" else tmp_path
    with cs.create(url, split="train") as writer:
        writer.extend({"cls": [b"4", b"5", b"6"], "txt": [b"a", b"b", b"c"]})
    view = cs.open(url, split="train").subset([2, 0]).select("cls").decode().with_source()
    for thing, function in ((view, "_load_dataset"), (view.field("cls"), "_load_field")):
        unpickler = Naming(io.BytesIO(pickle.dumps(thing)))
        unpickler.names = []
        assert list(unpickler.load()) == list(thing)
        assert unpickler.names == [f"chunkstore.{function}"]


def test_a_pickle_does_not_open_another_dataset_at_the_same_place():
    data = pickle.dumps(build(store := cs.MemoryStorage(), make_samples(2)))
    for info in list(store.list()):
        store.delete(info.name)
    build(store, make_samples(3))
    with pytest.raises(cs.DatasetNotFoundError, match="made anew"):
        pickle.loads(data)
