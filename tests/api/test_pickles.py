"""A pickle of a dataset is a reference to its version."""

import pickle

import pytest

import chunkstore as cs
from tests.support import build, make_samples


@pytest.mark.parametrize("place", ["local", "s3"])
def test_a_view_and_a_field_come_back_as_they_were(request, tmp_path, place):
    url = request.getfixturevalue("s3_url") if place == "s3" else tmp_path
    with cs.create(url, split="train") as writer:
        writer.extend({"cls": [b"4", b"5", b"6"], "txt": [b"a", b"b", b"c"]})
    view = cs.open(url, split="train").subset([2, 0]).select("cls").decode().with_source()
    for thing in (view, view.field("cls")):
        assert list(pickle.loads(pickle.dumps(thing))) == list(thing)


def test_a_pickle_does_not_open_another_dataset_at_the_same_place():
    data = pickle.dumps(build(store := cs.MemoryStorage(), make_samples(2)))
    for info in list(store.list()):
        store.delete(info.name)
    build(store, make_samples(3))
    with pytest.raises(cs.DatasetNotFoundError, match="made anew"):
        pickle.loads(data)
