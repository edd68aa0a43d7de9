"""`export_tables`: Parquet and JSON Lines that other programs read as they are."""

import gzip
import io
import json
import os
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, date, datetime
from pathlib import Path
from zoneinfo import ZoneInfo

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import chunkstore as cs
from chunkstore.cli import main
from chunkstore.codecs.kinds import AUDIO, IMAGE
from chunkstore.codecs.labels import class_attrs
from chunkstore.codecs.npy import encode_npy
from chunkstore.transfer.exporting import parquet
from tests.support import build, exact
from tests.viewer.pages import silence

PARIS = ZoneInfo("Europe/Paris")
PLAIN = [
    {
        "__key__": f"k{n}",
        "text": f"naïve\n\u2028{n}",
        "cls": b"%d" % (n % 2),
        "score": n / 2,
        "messages": [{"role": "user", "content": f"hello {n}"}],
        "meta": {"n": n} if n % 2 else {"m": 0.5},
        "emb": np.full(2, n, "f4"),
        "at": datetime(2024, 5, 1, n, tzinfo=PARIS),
    }
    for n in range(4)
]


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def stored(values, name="v", **options):
    samples = [{"__key__": f"k{n}", name: value} for n, value in enumerate(values)]
    return build(cs.MemoryStorage(), samples, **options)


def table_of(ds, **options):
    """Each file holds one row, unless the options say otherwise."""
    paths = cs.export_tables(ds, f"{os.urandom(4).hex()}/%d.parquet", **({"max_count": 1} | options)).paths
    # This refuses files whose schemas differ.
    return pa.concat_tables(pq.ParquetFile(path).read() for path in paths)


def rows_of(table):
    """As JSON's objects: what is absent has no key."""
    texts = {column.name for column in table.schema if column.type == pa.json_()}
    return [
        {key: json.loads(value) if key in texts else value for key, value in row.items() if value is not None}
        for row in table.to_pylist()
    ]


def lines_of(ds):
    (path,) = cs.export_tables(ds, f"{os.urandom(4).hex()}.jsonl").paths
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


def png(shade):
    Image.new("L", (3, 2), shade).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


@pytest.mark.parametrize("ending", ["parquet", "jsonl", "jsonl.gz", "jsonl.zst"])
def test_duckdb_and_polars_read_the_files(ending):
    report = cs.export_tables(build("data", PLAIN), f"out/train-%05d.{ending}", max_count=3)
    assert (report.samples, report.committed, report.parts_to_come) == (4, True, [])
    assert sorted(os.listdir("out")) == [f"train-0000{n}.{ending}" for n in range(2)]
    assert report.nbytes == sum(map(os.path.getsize, report.paths))
    query = f"""SELECT __key__, text, cls, score, messages[1].content, meta.n::INT, emb[2],
        epoch("at"::TIMESTAMPTZ) FROM 'out/*.{ending}' WHERE __key__ = 'k3'"""
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as connection:
        (row,) = connection.sql(query).fetchall()
    assert row == ("k3", PLAIN[3]["text"], 1, 1.5, "hello 3", 3, 3.0, PLAIN[3]["at"].timestamp())
    frame = (pl.read_parquet if ending == "parquet" else pl.read_ndjson)(report.paths[0])
    assert frame["messages"].to_list() == [sample["messages"] for sample in PLAIN[:3]]
    assert frame["text"].to_list() == [sample["text"] for sample in PLAIN[:3]]


def test_a_line_has_the_values_that_its_sample_has():
    samples = [
        {"__key__": "a", "json": b"null", "n": np.int8(3), "day": date(2024, 5, 1), "txt": b"\xef\xbb\xbfhi"},
        {"__key__": "b", "json": b'{\n"x": 1.0}', "npy": encode_npy(np.eye(2, dtype="i4")), "s": "\ud83d"},
    ]
    cs.export_tables(build("data", samples), "all.jsonl.gz")
    assert gzip.decompress(Path("all.jsonl.gz").read_bytes()).decode().splitlines() == [
        '{"__key__":"a","json":null,"n":3,"day":"2024-05-01","txt":"hi"}',
        '{"__key__":"b","json":{"x":1.0},"npy":[[1,0],[0,1]],"s":"\\ud83d"}',
    ]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([{"a": None, "b": []}, None, {"a": 1, "b": ["x"]}], "struct<a: int64, b: list<element: string>>"),
        ([[None], [1]], "list<element: int64>"),
        ([{"a": 1}, {"a": 1.0}], None),
        ([{"a": 1}, {"a": True}], None),
        ([{"a": 1}, {"a": 1, "b": None}], None),
        ([{"a": 1}, {"b": 1}], None),
        ([{"a": 1, "A": 2}], None),
        ([{}, {}], None),
        ([[1, "x"]], None),
        ([[(1 << 64) - 1]], None),
        ([["\ud83d"]], None),
        ([[float("nan"), 1]], None),
    ],
)
@pytest.mark.parametrize("max_count", [1, 9])
def test_documents_are_structs_only_where_that_changes_none(values, expected, max_count):
    table = table_of(stored(values), max_count=max_count)
    assert str(table["v"].type) == (expected or str(pa.json_()))
    assert exact([row.get("v") for row in rows_of(table)]) == exact(values)


SCALARS = st.none() | st.booleans() | st.integers(-(1 << 63), (1 << 64) - 1) | st.text(max_size=3)
SCALARS |= st.floats(allow_nan=False, allow_infinity=False)
KEYS = st.sampled_from(["a", "b", "A", "é.", ""])
VALUES = st.recursive(
    SCALARS, lambda own: st.lists(own, max_size=2) | st.dictionaries(KEYS, own), max_leaves=4
)


@pytest.mark.slow
@given(st.lists(VALUES, min_size=1, max_size=3))
def test_any_json_comes_back_with_its_keys_and_kinds_of_number(values):
    ds = stored([json.dumps(value).encode() for value in values], "json")
    expected = exact([{"__key__": f"k{n}", "json": value} for n, value in enumerate(values)])
    assert exact(lines_of(ds)) == expected
    assert exact(rows_of(table_of(ds, max_count=2))) == expected


@pytest.mark.parametrize(
    ("name", "values", "expected"),
    [
        ("v", [np.ones(2, "f4"), np.zeros(2, "f4")], pa.list_(pa.float32(), 2)),
        ("v", [np.ones((1, 2), "i2"), None], pa.list_(pa.list_(pa.int16()))),
        ("npy", [encode_npy(np.ones(n, "u1")) for n in (1, 2)], pa.list_(pa.uint8())),
        ("npy", [encode_npy(np.ones(1, dtype)) for dtype in ("u1", "f8")], pa.binary()),
        ("v", [None, datetime(2024, 5, 1, tzinfo=PARIS)], pa.timestamp("us", "Europe/Paris")),
        ("v", [datetime(2024, 5, 1, tzinfo=zone) for zone in (PARIS, UTC)], pa.timestamp("us", "UTC")),
        ("v", [datetime(2024, 5, 1), pd.Timestamp(1)], pa.timestamp("ns")),
        ("v", [date.max, None], pa.date32()),
        ("v", [b"\xff", None], pa.binary()),
    ],
)
def test_all_files_have_one_type_that_holds_every_value(name, values, expected):
    ds = stored(values, name)
    column = table_of(ds)[name]
    assert column.type == expected
    wanted = (ds if expected == pa.binary() else ds.decode()).field(name).values()
    assert column.to_pylist() == [own.tolist() if isinstance(own, np.ndarray) else own for own in wanted]


@pytest.mark.parametrize(
    ("name", "value", "ending", "cause"),
    [
        ("jpg", b"x", "jsonl", "'jpg' holds bytes, which JSON cannot"),
        ("v", float("nan"), "jsonl", "'v' of sample 'k0': JSON has no NaN"),
        ("v", np.array([np.inf]), "jsonl", "JSON has no NaN"),
        ("v", np.array([1j]), "jsonl", "type complex"),
        ("v", {1: 2}, "jsonl", "dict key 1"),
        ("v", {1: 2}, "parquet", "sample 'k0', JSON cannot keep the dict key 1"),
        ("v", {"a": b"x"}, "jsonl", "type bytes"),
        ("v", "\ud83d", "parquet", "not valid Unicode"),
        ("json", b"{", "parquet", "'json' of sample 'k0'"),
        ("json", b"{", "jsonl", "'json' of sample 'k0'"),
    ],
)
@pytest.mark.parametrize("part", [None, (0, 1)])
def test_what_would_change_is_refused_and_leaves_nothing(name, value, ending, cause, part):
    with pytest.raises((cs.SchemaError, cs.DecodeError), match=cause):
        cs.export_tables(stored([value], name), f"out/all.{ending}", part=part)
    assert list(Path("out").glob("*")) == []


def test_a_name_must_fit_what_is_written():
    ds = stored([1])
    for pattern in ("a.tar", "-", "a", "pipe:cat > a.jsonl"):
        with pytest.raises(cs.UsageError, match="use export_tars"):
            cs.export_tables(ds, pattern)
    for pattern in ("a.csv", "a.json", "a.parquet.gz"):
        with pytest.raises(cs.UsageError, match="No export writes"):
            cs.export_tables(ds, pattern)
    with pytest.raises(cs.UsageError, match="Use export_tables"):
        cs.export_tars(ds, "%d.PARQUET")
    with pytest.raises(cs.UsageError, match="Use export_tables"):
        cs.ShardWriter("%d.jsonl.gz")
    with pytest.raises(cs.UsageError, match="takes a Dataset"):
        cs.export_tables([{"a": 1}], "a.jsonl")
    assert os.listdir() == []


def test_views_shuffles_and_row_groups(monkeypatch):
    cs.export_tars(
        [{"__key__": f"k{n}", "cls": n, "json": {"n": n}, "bin": b""} for n in range(20)], "shards/0.tar"
    )
    cs.import_tars("shards", "data")
    ds = cs.open("data").select("cls", "json")[::2].with_source()
    monkeypatch.setattr(parquet, "_PORTION_BYTES", 1)
    monkeypatch.setattr(parquet, "_ROW_GROUP_BYTES", 1)
    with ThreadPoolExecutor(2) as executor:
        report = cs.export_tables(ds, "out/%d.parquet", shards=2, shuffle_seed=1, executor=executor)
    assert [pq.read_metadata(path).num_row_groups for path in report.paths] == [5, 5]
    rows = rows_of(pq.read_table("out"))
    assert (
        rows != list(ds.decode()) == sorted(rows, key=lambda row: ds.index_of(row["__key__"])) == lines_of(ds)
    )
    assert table_of(ds.decode(decoders={"json": None}))["json"].to_pylist() == ds.field("json").values()
    cs.export_tables(ds[:0], "empty.parquet")
    assert pq.read_table("empty.parquet").column_names == ["__key__", "cls", "json", "__url__"]


@pytest.mark.parametrize(
    ("labels", "names", "is_named"),
    [([0, -1, None], ["a"], True), ([0, 1], ["a"], False), ([0], ["a", "a"], False), ([0.0], ["a"], False)],
)
def test_labels_are_named_only_if_datasets_would_take_the_names(labels, names, is_named):
    table = table_of(stored(labels, "label", attrs={"classes": names}))
    assert table["label"].to_pylist() == labels
    assert (b"ClassLabel" in (table.schema.metadata or {}).get(b"huggingface", b"")) == is_named


@pytest.mark.slow
def test_hugging_faces_datasets_loads_them_with_their_features(datasets, tmp_path):
    samples = [
        own | {"image": IMAGE.mark(png(n)), "png": png(9), "tags": np.array([1, 0][: n + 1], "i2")}
        for n, own in enumerate(PLAIN)
    ]
    samples[0] |= {"image": None, "speech": AUDIO.mark(silence())}
    names = {"cls": ["cat", "dog"], "tags": ["O", "PER"]}
    ds = build("data", samples, attrs=class_attrs(names, samples[0]))
    options = {"split": "train", "cache_dir": tmp_path / "cache"}
    cs.export_tables(ds, "out/train-%05d.parquet", shards=2)
    loaded = datasets.load_dataset("out", **options)
    assert loaded.features["cls"] == datasets.ClassLabel(names=names["cls"])
    assert loaded.features["tags"] == datasets.List(datasets.ClassLabel(names=names["tags"]))
    assert (loaded.features["image"], loaded.features["speech"]) == (datasets.Image(), datasets.Audio())
    rows = list(loaded.cast_column("speech", datasets.Audio(decode=False)))
    assert (rows[0]["image"], rows[0]["speech"]["bytes"]) == (None, silence())
    assert (rows[3]["image"].getpixel((0, 0)), rows[3]["png"].size) == (3, (3, 2))
    for name in ("text", "messages", "meta", "at"):
        assert [row[name] for row in rows] == [sample[name] for sample in PLAIN]
    cs.export_tables(ds.select("text", "messages", "cls"), "lines/train-%05d.jsonl.gz", shards=2)
    assert datasets.load_dataset("lines", **options)["messages"][:] == [own["messages"] for own in PLAIN]


def test_the_command_goes_by_the_ending(capsys):
    def export(*words):
        with pytest.raises(SystemExit) as ending:
            main(["export", "data", *words])
        return capsys.readouterr()[bool(ending.value.code)]

    build("data", PLAIN)
    assert "shares to come: 0" in export("out/%d.parquet", "--shards", "2", "--part", "1/2")
    assert "Exported 4 samples to 2 files" in export("out/%d.parquet", "--shards", "2", "--part", "0/2")
    assert pq.read_table("out").num_rows == 4
    export("a.jsonl", "--where", "score > 1", "--fields", "cls")
    assert Path("a.jsonl").read_text() == '{"__key__":"k3","cls":1}\n'
    assert "--renumber is only for tars" in export("b.jsonl", "--renumber")
