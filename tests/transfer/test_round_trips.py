"""Tables that go in and out again come back as they were."""

import json
from datetime import date, datetime
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import chunkstore as cs
from tests.support import build, exact, write_image_shards
from tests.transfer.test_export_tables import PARIS, SCALARS, VALUES, lines_of, png, rows_of, table_of
from tests.viewer.pages import silence

NAMES = st.sampled_from(["a", "b", "text", "json", "cls", "id", "jpg", "npy", "é.x"])
NUMBERS = st.lists(st.integers(-9, 1 << 60) | st.floats(allow_nan=False, allow_infinity=False), max_size=2)
OBJECTS = st.lists(
    st.dictionaries(NAMES, st.none() | SCALARS | NUMBERS | VALUES, max_size=3), min_size=1, max_size=3
)


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def imported(sources, **options):
    cs.import_tables(sources, store := cs.MemoryStorage(), workers=1, **options)
    return cs.open(store)


def without_ids(rows):
    return [{key: value for key, value in row.items() if key != "__key__"} for row in rows]


@pytest.mark.slow
@given(OBJECTS)
def test_any_json_objects_come_back_with_their_keys_and_kinds_of_number(objects):
    Path("in.jsonl").write_text("".join(json.dumps(own) + "\n" for own in objects))
    ds = imported("in.jsonl")
    assert exact(without_ids(lines_of(ds))) == exact(objects)
    # Parquet has one null, for a null and for a missing key alike.
    expected = exact([{key: value for key, value in own.items() if value is not None} for own in objects])
    assert exact(without_ids(rows_of(table_of(ds, max_count=2)))) == expected


def test_a_null_is_written_again_and_its_column_keeps_its_type(monkeypatch):
    monkeypatch.setattr("chunkstore.tables.inputs.pieces.PIECE_BYTES", 60)
    monkeypatch.setattr("chunkstore.tables.inputs.json_rows._BLOCK", 32)
    objects = [{"n": 1}, {"n": None, "never": None}, {}, {"n": None}, {"n": 2, "never": None}] * 6
    Path("in.jsonl").write_text("".join(json.dumps(own) + "\n" for own in objects))
    cs.import_tables("in.jsonl", "data", workers=2)
    cs.copy(cs.open("data"), "copy")
    for ds in (cs.open("data"), cs.open("copy")):
        assert (ds.fields["n"].kind, ds[1]) == ("int", {"__key__": "in/1"})
        assert without_ids(lines_of(ds)) == objects
    with cs.edit("data") as writer:
        writer.delete(0)
        writer.update("in/3", {"n": 7})
    cs.compact("data")
    objects[3] = {"n": 7}
    assert without_ids(lines_of(cs.open("data")[::-1])) == objects[:0:-1]
    assert without_ids(lines_of(cs.open("data").select())) == [{}] * 29


def test_parquet_comes_back_with_its_types():
    table = pa.table(
        {
            "__key__": ["a", "b"],
            "at": pa.array([1, None], pa.timestamp("ns", "Europe/Paris")),
            "local": [datetime(2024, 5, 1, 9), datetime.max],
            "day": [None, date.min],
            "small": pa.array([1, None], pa.int8()),
            "emb": pa.array([[1, 2], [3, 4]], pa.list_(pa.float32(), 2)),
            "meta": [{"tags": ["x"], "n": None}, {"tags": [], "n": 2}],
            "blob": [b"\xff", None],
        }
    )
    pq.write_table(table, "in.parquet")
    ds = imported("in.parquet")
    assert ds["a"]["at"].tzinfo == PARIS
    assert table_of(ds).select(table.column_names).equals(table)


def test_images_from_tars_come_back_as_the_same_fields():
    write_image_shards(Path("shards"), shards=1, each=3)
    cs.import_tars("shards", "data")
    pictures = cs.open("data").select("jpg")
    cs.export_tables(pictures[:1], "first.parquet")
    cs.export_tables(pictures[1:2], "second.parquet")
    for name in ("first.parquet", "second.parquet"):
        cs.import_tables(name, "back", append=True)
    cs.copy([cs.open("back"), pictures[2:]], "all")
    assert list(cs.open("all")) == list(pictures)


def test_an_id_that_is_not_utf8_is_found_and_goes_out_as_an_escape():
    ds = build("data", [{"__key__": "a\udcff", "n": 1}])
    assert lines_of(ds.where("__key__ LIKE 'a%'")) == list(ds)


@pytest.mark.slow
def test_a_hugging_face_dataset_loads_there_again_with_its_features(datasets, tmp_path):
    features = datasets.Features(
        image=datasets.Image(),
        audio=datasets.Audio(),
        label=datasets.ClassLabel(names=["cat", "dog"]),
        coarse=datasets.ClassLabel(names=["pet"]),
        tags=datasets.List(datasets.ClassLabel(names=["O", "PER"])),
        words=datasets.List(datasets.Value("string")),
        score=datasets.Value("float32"),
    )
    # As a table, since `datasets` needs torchcodec to encode or decode sound.
    columns = {
        "image": [{"bytes": png(shade), "path": None} for shade in (0, 200)],
        "audio": [{"bytes": silence(), "path": None}, None],
        "label": [1, 0],
        "coarse": [0, -1],
        "tags": [[0, 1], [1]],
        "words": [["a", "b"], []],
        "score": [0.5, 0.25],
    }
    ds = imported(datasets.Dataset(pa.table(columns, features.arrow_schema)))
    first = ds.decode()[0]
    assert (first["image"].shape, first["audio"][1], ds.attrs["classes"]) == ((2, 3), 8000, ["cat", "dog"])
    cs.export_tables(ds, "out/train-%05d.parquet", shards=2)
    back = datasets.load_dataset("out", split="train", cache_dir=tmp_path / "cache").remove_columns("__key__")
    assert back.features == features
    assert back.data.table.to_pydict() == columns
    assert np.asarray(back.select_columns("image")[1]["image"]).tolist() == [[200] * 3] * 2


@pytest.mark.slow
def test_nested_media_and_labels_keep_their_features(datasets, tmp_path):
    label = datasets.ClassLabel(names=["cat", "dog"])
    score = datasets.Value("float64")
    features = datasets.Features(
        images=datasets.List(datasets.Image()),
        objects={"category": datasets.List(label), "score": datasets.List(score)},
        turns=datasets.List({"who": label, "text": datasets.Value("string"), "voice": datasets.Audio()}),
        grid=datasets.List(datasets.List(label)),
    )
    columns = {
        "images": [[], [{"bytes": png(0), "path": None}, None]],
        "objects": [{"category": [1, -1], "score": [0.5, 1.0]}, None],
        "turns": [[{"who": 0, "text": "a", "voice": {"bytes": silence(), "path": "a.wav"}}], []],
        "grid": [[[0], [1, 1]], []],
    }
    cs.import_tables(datasets.Dataset(pa.table(columns, features.arrow_schema)), "data")

    def exported(folder):
        cs.export_tables(cs.open("data"), f"{folder}/train-%05d.parquet", shards=2)
        return datasets.load_dataset(folder, split="train", cache_dir=tmp_path / "cache")

    back = exported("out").remove_columns("__key__")
    assert (back.features, back.data.table.to_pydict()) == (features, columns)
    with cs.edit("data") as writer:
        writer.update(0, {"grid": [[2]], "images": [{"bytes": silence(), "path": None}]})
        writer.rename_field("objects", "things")
    edited = exported("edited").features
    assert edited["things"] == features["objects"]
    assert "ClassLabel" not in repr(edited["grid"]) and "Value('binary')" in repr(edited["images"])
