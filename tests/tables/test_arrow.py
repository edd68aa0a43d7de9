"""A dataset as an Arrow stream, and a stream as samples."""

import gzip
import io
import json
from decimal import Decimal

import duckdb
import msgpack
import numpy as np
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import chunkstore as cs
from chunkstore.tables import streams
from tests.support import build, exact, read_with_webdataset


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def extended(table, url=None):
    url = url or cs.MemoryStorage()
    with cs.create(url) as writer:
        writer.extend(table)
    return cs.open(url)


def column(name, values):
    ds = build(cs.MemoryStorage(), [{name: value} for value in values])
    table = ds.to_arrow().read_all()
    table.validate(full=True)
    return table[name]


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(streams, "_BATCH_ROWS", 2)
    monkeypatch.setattr(streams, "_DECODED_BATCH_ROWS", 2)


@pytest.mark.parametrize(
    ("name", "values", "kind", "expected"),
    [
        ("cls", [b"3", b"-1\n"], pa.int64(), [3, -1]),
        ("txt", ["é".encode(), b""], pa.string(), ["é", ""]),
        ("txt.gz", [gzip.compress(b"a")], pa.string(), ["a"]),
        ("jpg", [b"\xff", b""], pa.binary(), [b"\xff", b""]),
        ("x", ["a", ""], pa.string(), ["a", ""]),
        ("x", [True, False], pa.bool_(), [True, False]),
        ("x", [np.uint8(200)], pa.uint8(), [200]),
        ("x", [np.float16(0.5)], pa.float32(), [0.5]),
        ("x", [np.array(2.0)], pa.float64(), [2.0]),
        ("x", [np.eye(2, dtype="i2")], pa.list_(pa.list_(pa.int16(), 2), 2), [[[1, 0], [0, 1]]]),
        ("x", [np.ones((1, 2)), np.ones((0, 2))], pa.list_(pa.list_(pa.float64(), 2)), [[[1, 1]], []]),
        (
            "x",
            [np.ones((2, 1)), np.ones((2, 0))],
            pa.list_(pa.list_(pa.float64()), 2),
            [[[1], [1]], [[], []]],
        ),
        ("x", [np.ones(1), np.ones((1, 1))], pa.binary(), [npy(np.ones(1)), npy(np.ones((1, 1)))]),
        ("x", [np.ones(1, "c8")], pa.binary(), [npy(np.ones(1, "c8"))]),
        ("npy", [npy(np.ones(2, ">i4"))] * 2, pa.list_(pa.int32(), 2), [[1, 1]] * 2),
        ("npy", [npy(np.ones(1)), npy(np.ones(2))], pa.list_(pa.float64()), [[1], [1, 1]]),
        (
            "npy",
            [npy(np.ones(1)), npy(np.array(["a"]))],
            pa.binary(),
            [npy(np.ones(1)), npy(np.array(["a"]))],
        ),
        ("x", [{"a": b"\0"}], pa.struct([("a", pa.binary())]), [{"a": b"\0"}]),
        ("mp", [msgpack.packb([1, 2.5])], pa.list_(pa.float64()), [[1, 2.5]]),
        ("json", [b"1", b"1.5"], pa.float64(), [1, 1.5]),
        ("json", [b"9007199254740993", b"0.5"], pa.string(), ["9007199254740993", "0.5"]),
        ("json", [b"1" * 25], pa.string(), ["1" * 25]),
        ("json", [b"true", b"1"], pa.string(), ["true", "1"]),
        ("json", [b'"a"', b"{}"], pa.string(), ['"a"', "{}"]),
    ],
)
def test_each_kind_of_field_has_a_type_that_holds_it(name, values, kind, expected):
    found = column(name, [None, None, values[0], None, *values[1:]])
    assert (found.type, found.to_pylist()) == (kind, [None, None, expected[0], None, *expected[1:]])


JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**65), 2**65)
    | st.floats(allow_nan=False)
    | st.text(max_size=2),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=5,
)


def is_same(found, value):
    """A struct has null for a key that an object lacks, and JSON text stands for its value."""
    if isinstance(found, dict):
        return value.keys() <= found.keys() and all(is_same(found[key], value.get(key)) for key in found)
    if isinstance(found, list):
        return len(found) == len(value) and all(map(is_same, found, value))
    if isinstance(found, str) and found != value:
        return exact(json.loads(found)) == exact(value)
    return found == value and isinstance(found, bool) == isinstance(value, bool)


@given(st.lists(st.fixed_dictionaries({"k": JSON}), min_size=1, max_size=5))
def test_no_json_value_is_changed(values):
    found = column("json", [json.dumps(value).encode() for value in values]).to_pylist()
    assert is_same(found, values)


def test_text_that_arrow_cannot_hold_is_not_changed_in_silence():
    with pytest.raises(cs.SchemaError, match="not valid Unicode"):
        column("json", [rb'{"a": ["x\ud83d"]}'])
    ds = build(cs.MemoryStorage(), [{"__key__": "latin", "txt": b"caf\xe9"}])
    with pytest.raises(cs.DecodeError, match="'latin'"):
        ds.to_arrow().read_all()
    assert ds.decode(decoders={"txt": None}).to_arrow().read_all()["txt"].to_pylist() == [b"caf\xe9"]


def test_duckdb_polars_and_pyarrow_take_a_dataset():
    samples = [{"__key__": str(n), "cls": b"%d" % (n % 2), "json": b'{"w": %d}' % n} for n in range(5)]
    ds = build(cs.MemoryStorage(), samples)[::-1]
    assert pa.table(ds)["__key__"].to_pylist() == list("43210")
    assert ds.to_arrow("cls").schema.names == ["__key__", "cls"]
    assert len(pa.table(ds[:0])) == 0
    connection = duckdb.connect(config={"autoinstall_known_extensions": False})
    assert connection.sql("SELECT cls, sum(json.w) FROM ds GROUP BY 1 ORDER BY 1").fetchall() == [
        (0, 6),
        (1, 4),
    ]
    polars = pytest.importorskip("polars")
    frame = polars.DataFrame(ds.select("cls"))
    assert frame["cls"].to_list() == [0, 1, 0, 1, 0]
    assert extended(frame)["3"] == {"__key__": "3", "cls": 1}


def test_typed_samples_come_back_through_arrow():
    samples = [
        {
            "__key__": f"k{n}",
            "int": n,
            "half": np.float32(n),
            "flag": n > 1,
            "text": "x" * n,
            "raw": b"\0" * n,
            "fixed": np.full((2, 2), n, "u1"),
            "tokens": np.arange(n),
            "meta": {"a": [n], "b": "c"},
        }
        for n in range(5)
    ]
    samples.insert(1, {"__key__": "bare"})
    assert exact(list(extended(build(cs.MemoryStorage(), samples)))) == exact(samples)


@pytest.mark.parametrize("given_as", [lambda folder: f"{folder}/*.parquet", str, pyarrow.dataset.dataset])
def test_parquet_becomes_shards(tmp_path, given_as):
    (tmp_path / "in").mkdir()
    for n in range(2):
        columns = {"__key__": [f"00{n}"], "jpg": [b"\xff"], "cls": [n], "json": ['{"a": 1}'], "txt": ["hi"]}
        pq.write_table(pa.table(columns), tmp_path / f"in/{n}.parquet")
    report = cs.export_tars(extended(given_as(tmp_path / "in")), tmp_path / "%d.tar")
    assert read_with_webdataset(report.paths) == [
        {"__key__": f"00{n}", "jpg": b"\xff", "cls": b"%d" % n, "json": b'{"a": 1}', "txt": b"hi"}
        for n in (0, 1)
    ]


def test_types_that_no_field_has_become_exact_text():
    table = pa.table({"price": [Decimal("0.10")], "span": pa.array([5], pa.duration("ms"))})
    assert extended(table).select("price", "span")[0].items() >= {"price": "0.10", "span": "5ms"}.items()


def test_a_stream_that_fails_midway_commits_nothing():
    url = cs.MemoryStorage()
    build(url, [{"__key__": "old"}])
    good, bad = (pa.record_batch({"x": pa.array([[1, item]], pa.list_(pa.int8()))}) for item in (2, None))
    writer = cs.edit(url)
    with pytest.raises(cs.SchemaError, match="null inside"):
        writer.extend(pa.RecordBatchReader.from_batches(good.schema, [good, bad]))
    with pytest.raises(cs.UsageError, match="failed"):
        writer.commit()
    assert len(cs.open(url)) == 1
