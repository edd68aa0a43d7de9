"""A Series or a frame that is indexed by id goes by its index, and null in a mask is false."""

import io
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


USES = {
    "subset": lambda ds, writer, values: ds.subset(values > 0.8),
    "field": lambda ds, writer, values: ds.field("score")[values > 0.8],
    "delete": lambda ds, writer, values: writer.delete(values > 0.8),
    "add_field": lambda ds, writer, values: writer.add_field("x", values),
    "update_many": lambda ds, writer, values: writer.update_many(list("abcd"), {"x": values}),
    "update_frame": lambda ds, writer, values: writer.update_many(range(4), values.to_frame("x")),
    "extend": lambda ds, writer, values: writer.extend({"__key__": list("efgh"), "x": values}),
    "derive": lambda ds, writer, values: cs.derive(ds, lambda samples: values, into="x"),
    "write_array": lambda ds, writer, values: cs.write_array(values, "x", cs.MemoryStorage(), batched=True),
    "cost": lambda ds, writer, values: cs.Loader(ds, cost=values, max_cost=1),
    "bucket_by": lambda ds, writer, values: cs.Loader(ds, batch_size=2, bucket_by=values),
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_an_index_that_is_neither_ids_nor_in_order_is_refused(url, use):
    ds = cs.open(url)
    values = pd.Series(list(SCORES.values()))
    with cs.edit(url) as writer:
        for other in (values.sort_values(), values.set_axis(list("wxyz")), values.set_axis([2, 5, 7, 8])):
            with pytest.raises(cs.UsageError, match="to_numpy"):
                use(ds, writer, other)
        with pytest.raises(cs.UsageError, match="An id is a str"):
            use(ds, writer, values.rename_axis("__key__"))
        assert writer.commit() == 1
        use(ds, writer, values)


def test_the_columns_of_one_frame_stay_together(url):
    frame = cs.open(url).to_pandas().reset_index().sort_values("score")
    with cs.edit(url) as writer:
        writer.update_many(frame["__key__"], {"by_column": frame.score})
        writer.update_many(frame.index, {"by_index": frame.score})
        writer.update_many(list(frame["__key__"]), frame.rename(columns={"score": "framed"}))
    assert by_key(url, "by_column") == by_key(url, "by_index") == by_key(url, "framed") == SCORES
    with cs.create(other := cs.MemoryStorage()) as writer:
        writer.extend(frame)
        with pytest.raises(cs.UsageError, match="to_numpy"):
            writer.extend({"x": frame.score, "y": frame.score[::-1]})
    assert by_key(other, "score") == SCORES


def test_a_loader_takes_costs_by_id(url, frame):
    def batches(cost):
        loader = cs.Loader(cs.open(url), cost=cost, max_cost=1, seed=0)
        return list(loader)

    assert batches(frame.score) == batches("score")


@pytest.mark.parametrize("title", ["__key__", "key"])
def test_ids_that_a_csv_has_made_numbers_are_not_positions(title):
    url = cs.MemoryStorage()
    ds = build(url, [{"__key__": key, "x": 0} for key in ("003", "001", "002", "000")])
    frame = pd.read_csv(io.StringIO(f"{title},x\n003,1\n"))
    with cs.edit(url) as writer:
        for use in (ds.take, ds.subset, writer.delete, lambda ids: writer.update_many(ids, {"x": [1]})):
            for ids in (frame[title], frame.set_index(title).index):
                with pytest.raises(cs.UsageError, match="Read ids as text"):
                    use(ids)
    assert ds.take(frame[title].to_numpy())[0]["__key__"] == "000"
    assert cs.open(url).version == 1


def test_a_series_that_counts_from_zero_goes_by_position(url):
    ds = cs.open(url)
    assert list(ds.subset(pd.Series([True, False, False, False])).keys()) == ["a"]
    assert list(ds.subset(pd.Series([3, 0], [7, 2])).keys()) == ["d", "a"]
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


def test_extend_stores_every_level_of_an_index_or_asks_for_its_name(tmp_path):
    frame = pd.DataFrame({"site": ["a", "b"], "year": [2020, 2021], "count": [3, 4]})
    dated = frame.set_index(pd.to_datetime(["2024-05-01", "2024-05-02"]))
    with cs.create(tmp_path / "d") as writer:
        with pytest.raises(cs.UsageError, match="rename_axis"):
            writer.extend(dated)
        writer.extend(frame.set_index(["site", "year"]))
    stored = cs.open(tmp_path / "d").to_pandas(list(frame))
    assert stored.to_dict("list") == frame.to_dict("list")


def test_extend_refuses_a_level_that_a_column_would_hide(tmp_path):
    frame = pd.DataFrame({"site": ["a", "b"]})
    with cs.create(tmp_path / "d") as writer:
        with pytest.raises(cs.UsageError, match="named 'site'"):
            writer.extend(frame.set_axis(pd.Index(["c", "d"], name="site")))
        writer.extend(frame.set_axis(pd.date_range("2024", periods=2))[:0])
        writer.extend(frame.set_index("site", drop=False))
        writer.extend(frame.set_axis(pd.Index(["e", "f"], name=0)))
    ds = cs.open(tmp_path / "d")
    assert (ds.field("site").values(), list(ds.keys())[2:]) == (["a", "b", "a", "b"], ["e", "f"])


@pytest.mark.parametrize(
    ("index", "cause"),
    [
        (pd.date_range("2024", periods=2), "rename_axis"),
        (pd.MultiIndex.from_tuples([("x", 1), ("y", 2)]), "rename_axis"),
        (pd.Index([3, 4], name="n"), "named 'n'"),
        (pd.Index(["c", "d"]), "named '__key__'"),
    ],
    ids=range(4),
)
def test_neither_join_nor_extend_loses_an_index(url, index, cause):
    frame = pd.DataFrame({"__key__": ["b", "a"], "n": [1, 2]}, index)
    with cs.edit(url) as writer:
        for use in (writer.join, writer.extend):
            with pytest.raises(cs.UsageError, match=cause):
                use(frame)
        writer.join(frame.assign(site=["x", "y"]).set_index(["site", "__key__"]))
        writer.join(frame.set_axis(["b", "a"]))
    assert by_key(url, "site") == {"a": "y", "b": "x", "c": None, "d": None}
