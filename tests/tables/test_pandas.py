"""A Series or a frame that is indexed by id goes by its index, and null in a mask is false."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import chunkstore as cs
from tests.support import build

SCORES = {"a": 0.9, "b": 0.1, "c": 0.95, "d": 0.5}


@pytest.fixture
def url():
    url = cs.MemoryStorage()
    build(url, [{"__key__": key, "score": score} for key, score in SCORES.items()])
    return url


@pytest.fixture
def frame(url):
    return cs.open(url).to_pandas().sort_values("score")


def by_key(url, name):
    return {sample["__key__"]: sample.get(name) for sample in cs.open(url)}


def test_a_sorted_mask_chooses_by_id(url, frame):
    ds = cs.open(url)
    for mask in (frame.score > 0.8, (frame.score > 0.8).rename_axis(None), frame.score[2:] > 0):
        assert list(ds.subset(mask).keys()) == ["a", "c"]
        assert ds.field("score")[mask].tolist() == ds.field("score").values(mask) == [0.9, 0.95]
        assert list(ds[:0:-1].subset(mask).keys()) == ["c"]
    assert list(ds.subset(frame).keys()) == ["b", "d", "a", "c"]


def test_a_sorted_series_is_written_by_id(url, frame):
    with cs.edit(url) as writer:
        writer.add_field("added", frame.score)
        writer.add_field("some", frame.score[:1])
        writer.update_many(list("abcd"), {"updated": frame.score})
        writer.update_many(frame.score > 0.8, {"masked": frame.score})
        writer.update_many(range(4), frame.rename(columns={"score": "framed"}))
    assert by_key(url, "added") == by_key(url, "updated") == by_key(url, "framed") == SCORES
    assert by_key(url, "some") == {"a": None, "b": 0.1, "c": None, "d": None}
    assert by_key(url, "masked") == {"a": 0.9, "b": None, "c": 0.95, "d": None}
    with cs.edit(url) as writer:
        writer.delete(frame.score > 0.92)
        writer.delete(frame[frame.score < 0.2])
    assert list(cs.open(url).keys()) == ["a", "d"]


def test_extend_takes_the_ids_from_the_index(frame):
    for columns in (
        frame,
        {"other": frame.score[::-1], "score": frame.score},
        {"__key__": list("abcd"), "score": frame.score},
    ):
        url = cs.MemoryStorage()
        with cs.create(url) as writer:
            writer.extend(columns)
        assert by_key(url, "score") == SCORES


def test_an_index_that_cannot_be_matched_is_refused(url, frame):
    with cs.edit(url) as writer:
        with pytest.raises(cs.UnknownKeyError, match="'z'"):
            writer.add_field("x", frame.score.rename({"a": "z"}))
        with pytest.raises(cs.UnknownKeyError, match="none for 'c'"):
            writer.update_many(["b", "c"], {"x": frame.score[:2]})
        with pytest.raises(cs.AmbiguousKeyError, match="'b' more than once"):
            writer.delete(frame.score.rename({"a": "b"}) > 0)
    assert cs.open(url).version == 1


def test_any_other_series_goes_by_position(url):
    ds = cs.open(url)
    for index in (None, [3, 2, 1, 0], list("wxyz")):
        assert list(ds.subset(pd.Series([True, False, False, False], index)).keys()) == ["a"]
    twins = build(cs.MemoryStorage(), [{"__key__": "k", "x": n} for n in range(2)], on_duplicate="keep")
    assert twins.subset(twins.to_pandas().x == 1)[0]["x"] == 1


def test_null_is_false():
    documents = [{"width": 600}, {}, {"width": 5}]
    ds = build(
        cs.MemoryStorage(), [{"__key__": str(n), "json": json.dumps(documents[n]).encode()} for n in range(3)]
    )
    for mask in (
        ds.to_pandas()["json.width"] > 100,
        [True, None, False],
        pa.array([True, None, False]),
        pd.Series([True, np.nan, False]),
        np.ma.array([True, True, False], mask=[0, 1, 0]),
    ):
        assert list(ds.subset(mask).keys()) == ["0"]
    assert len(ds.subset(pd.array([None] * 3, "boolean"))) == 0


def test_an_error_in_a_predicate_names_its_sample(url):
    with pytest.raises(ZeroDivisionError) as caught:
        cs.open(url).filter(lambda sample: 1 / (sample["score"] - 0.95))
    assert "sample 'c'" in caught.value.__notes__[0]
