"""Parquet and Arrow, folders of tables, and Hugging Face's datasets."""

import gzip
import io
import json
import re
import wave
from datetime import UTC, date, datetime
from urllib.parse import unquote

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import chunkstore as cs
from chunkstore.tables.inputs import pieces
from tests.storage.mocks import serving
from tests.support import exact, files_at
from tests.tables.test_json_import import extended, imported, put, rows_of


def parquet(path, columns, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path, **options)
    return path


def picture():
    Image.new("RGB", (4, 3)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def sound():
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, 8000, 0, "NONE", ""))
        writer.writeframes(bytes(160))
    return file.getvalue()


def by_split(url):
    return {split: cs.open(url, split=split).field("n").values() for split in cs.splits(url)}


@pytest.mark.parametrize("ending", ["parquet", "arrow", "feather"])
def test_every_type_of_column_is_the_same_for_import_and_extend(tmp_path, ending):
    row = {
        "int": 1, "half": np.float32(0.5), "flag": True, "text": "é", "raw": b"\0", "ids": np.arange(3),
        "meta": {"a": [1]}, "gaps": [1.5, None], "nested": [[1], [2, 3]], "day": date(2024, 5, 1),
        "at": datetime(2024, 5, 1, 9), "zoned": datetime(2024, 5, 1, tzinfo=UTC),
    }  # fmt: skip
    table = pa.table({name: [None, value] for name, value in row.items()})
    table = table.append_column("tag", pa.array([None, "a"]).dictionary_encode())
    table = table.append_column("doc", pa.array([None, '{"a": 1}'], pa.json_()))
    path = tmp_path / f"a.{ending}"
    make = {"parquet": pq.ParquetWriter, "arrow": pa.ipc.new_stream, "feather": pa.ipc.new_file}[ending]
    with make(str(path), table.schema) as writer:
        writer.write_table(table)
    for ds in (imported(path), extended(path), extended(table)):
        empty, full = ({name: own for name, own in sample.items() if name != "__key__"} for sample in ds)
        assert full.pop("zoned") == row["zoned"]
        wanted = {name: own for name, own in row.items() if name != "zoned"} | {"tag": "a", "doc": {"a": 1}}
        assert (empty, exact(full)) == ({}, exact(wanted))


@pytest.mark.parametrize(
    ("first", "second", "wanted"),
    [
        ([1], [2.5], [1.0, 2.5]),
        (pa.array([1], pa.int8()), [300], [1, 300]),
        (pa.array([None], pa.float64()), ["a"], [None, "a"]),
        ([1], ["a"], [1, "a"]),
        ([[1]], [[2, None]], [[1], [2, None]]),
        ([[1]], [[0.5]], [np.ones(1), np.full(1, 0.5)]),
    ],
)
def test_files_may_differ_in_a_column_s_type(tmp_path, first, second, wanted):
    for number, column in enumerate((first, second)):
        parquet(tmp_path / f"{number}.parquet", {"x": column})
    for ds in (imported(tmp_path, workers=1), imported(tmp_path, workers=2), extended(tmp_path)):
        assert exact([sample.get("x") for sample in ds]) == exact(wanted)


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [([2**53 + 1], [0.5], r"0\.parquet, row 1 .*lose information"), ([b"a"], [1], "bytes and int")],
)
def test_types_that_no_field_holds_together_are_refused(tmp_path, first, second, message):
    for number, column in enumerate((first, second)):
        parquet(tmp_path / f"{number}.parquet", {"x": column})
    for read in (imported, extended):
        with pytest.raises(cs.SchemaError, match=message):
            read(tmp_path)


def test_a_large_file_is_read_by_row_groups_wherever_it_is(tmp_path, s3_url, monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_BYTES", 200)
    path = parquet(tmp_path / "a.parquet", {"n": range(50)}, row_group_size=7, write_page_checksum=True)
    data = path.read_bytes()
    files_at(s3_url).write_bytes(f"{s3_url}/a.parquet", data)
    for source in (path, f"{s3_url}/a.parquet"):
        assert list(imported(source)) == [{"__key__": f"a/{n}", "n": n} for n in range(50)]
    spot = pq.ParquetFile(path).metadata.row_group(3).column(0).data_page_offset - 4
    path.write_bytes(data[:spot] + b"\x55" + data[spot + 1 :])
    with pytest.raises(cs.SchemaError, match=r"row group 3 of .*a\.parquet"):
        imported(path)
    with pytest.raises(cs.SchemaError, match="git lfs pull"):
        imported(put(path, b"version https://git-lfs.github.com/spec/v1"))


def test_the_views_of_polars(tmp_path):
    polars = pytest.importorskip("polars")
    row = {"tag": "x", "words": ["a"], "meta": {"a": "b"}, "raw": b"1"}
    frame = polars.DataFrame([{"__key__": "k", **row}], schema_overrides={"tag": polars.Categorical})
    frame.write_ipc(tmp_path / "a.arrow")
    assert rows_of(imported(tmp_path / "a.arrow")) == [row]
    with cs.create(tmp_path / "ds") as writer:
        writer.append({"__key__": "k"})
        writer.commit()
        writer.join(frame)
    assert rows_of(cs.open(tmp_path / "ds")) == [row]


def test_pandas_index_is_the_ids_or_nothing(tmp_path):
    pd.DataFrame({"n": [5, 6, 7, 8]}).iloc[[0, 1, 3]].to_parquet(tmp_path / "a.parquet")
    assert imported(tmp_path / "a.parquet")[2] == {"__key__": "a/2", "n": 8}
    pd.DataFrame({"n": [5]}, ["heron"]).to_parquet(tmp_path / "a.parquet")
    assert imported(tmp_path / "a.parquet")[0] == {"__key__": "heron", "n": 5}


def test_an_index_that_holds_data_is_kept(tmp_path):
    path = tmp_path / "a.parquet"
    pd.DataFrame({"n": [0, 1, 2]}, pd.RangeIndex(10, 16, 2, name="id")).to_parquet(path, row_group_size=2)
    assert list(imported(path, id_from="id", columns=["n"]).keys()) == ["10", "12", "14"]
    assert extended(path).field("id").values() == [10, 12, 14]
    pd.DataFrame({"n": [0]}, pd.to_datetime(["2024-05-01"])).to_parquet(path)
    assert rows_of(imported(path)) == [{"n": 0, "__index_level_0__": datetime(2024, 5, 1)}]


def test_spark_s_times_do_not_wrap_around(tmp_path):
    times = [datetime(9999, 12, 31, microsecond=1), datetime(1600, 1, 1)]
    path = parquet(tmp_path / "a.parquet", {"at": times}, use_deprecated_int96_timestamps=True)
    assert imported(path).field("at").values() == times


def test_signed_and_unsigned_numbers_stay_whole(tmp_path):
    parquet(tmp_path / "0.parquet", {"n": [-1]})
    parquet(tmp_path / "1.parquet", {"n": pa.array([2**63 + 1], pa.uint64())})
    for read in (imported, extended):
        assert exact(rows_of(read(tmp_path))) == exact([{"n": -1}, {"n": 2**63 + 1}])


def test_a_map_may_hold_dates(tmp_path):
    days = pa.array([[("born", date(2024, 5, 1))]], pa.map_(pa.string(), pa.date32()))
    assert imported(parquet(tmp_path / "a.parquet", {"days": days}))[0]["days"] == {"born": "2024-05-01"}


@pytest.mark.parametrize("make", [dict, pd.DataFrame])
def test_a_join_keeps_the_dicts_and_lists_that_a_program_holds(tmp_path, make):
    rows = [{"meta": {"a": 1}, "some": [1, 2.5]}, {"meta": {"a": 0.5, "b": None}}]
    with cs.create(tmp_path) as writer:
        writer.extend({"__key__": ["a", "b"]})
        writer.commit()
        columns = {name: [row.get(name) for row in rows] for name in rows[0]}
        writer.join(make({"__key__": ["a", "b"], **columns}))
    assert exact(rows_of(cs.open(tmp_path))) == exact(rows)


def test_no_table_of_a_folder_is_left_out_unseen(tmp_path):
    put(tmp_path / "in/a.json.gz", gzip.compress(b'{"n": 0}\n{"n": 1}\n'))
    put(tmp_path / "in/b.json", [{"n": 2}, {"n": 3}])
    put(tmp_path / "in/c.json.lz4", b"")
    report = cs.import_tables(tmp_path / "in", tmp_path / "data")
    assert report.samples == 4 and "c.json.lz4" in report.notes[0]


def test_a_folder_that_is_half_downloaded_is_refused(tmp_path):
    parquet(tmp_path / "data/train-00000-of-00002-ab12.parquet", {"n": [0]})
    for read in (imported, extended):
        with pytest.raises(cs.DatasetNotFoundError, match="one of 2 files"):
            read(tmp_path)
        assert len(read(f"{tmp_path}/data/*")) == 1


def test_a_folder_gives_its_tables_in_order_with_their_partitions(tmp_path):
    names = ["year=2024/lang=en/part-2", "year=2024/lang=en/part-10", "year=2025/lang=a%2Fb/part-0"]
    for number, name in enumerate([*names, "_temporary/0/a", ".cache/a"]):
        parquet(tmp_path / f"{name}.parquet", {"n": [number]})
    put(tmp_path / "stats.json", b"{}")
    wanted = [{"n": n, "year": 2024 + n // 2, "lang": "a/b" if n == 2 else "en"} for n in range(3)]
    for source in (tmp_path, f"{tmp_path}/**/*.parquet", [tmp_path / f"{name}.parquet" for name in names]):
        assert rows_of(imported(source)) == rows_of(extended(source)) == wanted
    (tmp_path / "_delta_log").mkdir()
    for source in (tmp_path, f"{tmp_path}/**/*.parquet"):
        with pytest.raises(cs.SchemaError, match="Delta Lake"):
            imported(source)


@pytest.mark.parametrize(
    ("names", "other"),
    [
        (["data/train-00000-of-00001", "data/extra-00000-of-00001"], "extra"),
        (["train/0", "test/0"], "test"),
        (["c4-train.0", "c4-validation.0"], "validation"),
    ],
)
def test_splits_stay_splits(tmp_path, names, other):
    paths = [parquet(tmp_path / f"in/{name}.parquet", {"n": [n]}) for n, name in enumerate(names)]
    for number, source in enumerate([tmp_path / "in", f"{tmp_path}/in/**/*.parquet", paths]):
        assert cs.import_tables(source, tmp_path / str(number)).splits == {"train": 1, other: 1}
        assert by_split(tmp_path / str(number)) == {"train": [0], other: [1]}
    with pytest.raises(cs.UsageError, match="would merge"):
        extended(tmp_path / "in")
    assert len(extended(paths)) == cs.import_tables(paths, tmp_path / "one", split="all").splits["all"] == 2
    parquet(tmp_path / "in/more.parquet", {"n": [2]})
    with pytest.raises(cs.UsageError, match="named like a split"):
        imported(tmp_path / "in")


def test_a_dataset_card_says_which_files_are_meant(tmp_path):
    root = tmp_path / "repo [1]"
    for number, name in enumerate(["en/a-0", "en/a-1", "en/b", "fr/a-0"]):
        parquet(root / f"{name}.parquet", {"n": [number]})
    files = "[{split: train, path: en/a-*}, {split: held_out, path: [en/b.parquet]}]"
    card = "---\nconfigs:\n- {config_name: %s, data_files: %s}\n- {config_name: fr, data_files: fr/*}\n---\n"
    (root / "README.md").write_text(card % ("default", files))
    cs.import_tables(root, tmp_path / "out")
    assert by_split(tmp_path / "out") == {"train": [0, 1], "held_out": [2]}
    (root / "README.md").write_text(card % ("en", files))
    with pytest.raises(cs.UsageError, match="2 configurations, such as en, fr"):
        imported(root)
    (root / "README.md").write_text(card % ("default", "../*.parquet"))
    with pytest.raises(cs.SchemaError, match="outside its folder"):
        imported(root)


def labelled(path, names):
    features = {"image": {"_type": "Image"}, "label": {"_type": "ClassLabel", "names": names}}
    table = pa.table({"image": [{"bytes": picture(), "path": "a.png"}], "label": [1]})
    return parquet(
        path, table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})
    )


def test_images_and_class_names_are_kept(tmp_path):
    path = labelled(tmp_path / "in/0.parquet", ["cat", "dog"])
    for ds in (imported(path), extended(path)):
        assert (ds.attrs, ds[0]["image"], ds[0]["label"]) == ({"classes": ["cat", "dog"]}, picture(), 1)
        assert ds.decode("rgb8")[0]["image"].shape == (3, 4, 3)
    cs.import_tables(path, tmp_path / "out")
    other = labelled(tmp_path / "in/1.parquet", ["dog", "cat"])
    for call in (
        lambda: imported(path.parent),
        lambda: extended(path.parent),
        lambda: cs.import_tables(other, tmp_path / "out", append=True),
    ):
        with pytest.raises(cs.SchemaError, match="other class names"):
            call()
    paths_only = pa.array([{"path": "/a.png"}], pa.struct([("bytes", pa.binary()), ("path", pa.string())]))
    with pytest.raises(cs.SchemaError, match="only the path"):
        imported(parquet(tmp_path / "a.parquet", {"image": paths_only}))


@pytest.mark.slow
def test_an_append_conflicts_if_its_classes_are_renumbered_meanwhile(tmp_path, monkeypatch):
    features = {"label": {"_type": "ClassLabel", "names": ["cat", "dog"]}}
    table = pa.table({"label": [0]}, metadata={"huggingface": json.dumps({"info": {"features": features}})})
    for name in "ab":
        pq.write_table(table.append_column(name, [[1]]), tmp_path / f"{name}.parquet")
    cs.import_tables(tmp_path / "a.parquet", tmp_path / "data")

    def renumber(imports):
        with cs.edit(tmp_path / "data") as writer:
            writer.attrs["classes"] = ["dog", "cat"]

    monkeypatch.setattr("chunkstore.ingest.tables._check_samples", renumber)
    with pytest.raises(cs.ConflictError, match="classes"):
        cs.import_tables(tmp_path / "b.parquet", tmp_path / "data", append=True)


def test_the_datasets_library_s_own_forms(datasets, tmp_path):
    image = put(tmp_path / "a.png", picture())
    features = datasets.Features(
        image=datasets.Image(), audio=datasets.Audio(), label=datasets.ClassLabel(names=["cat", "dog"])
    )
    columns = {
        "image": [{"path": str(image), "bytes": None}] * 3,
        "audio": [{"bytes": sound(), "path": "a.wav"}] * 3,
    }
    table = pa.table(columns | {"label": [0, 0, 1]}).cast(features.arrow_schema)
    source = datasets.Dataset(table, datasets.DatasetInfo(features=features)).select([2, 0])
    both = datasets.DatasetDict(train=source, held_out=source)
    both.save_to_disk(str(tmp_path / "saved"))
    found = [imported(source), extended(source), imported(tmp_path / "saved/train")]
    for number, splits in enumerate((both, tmp_path / "saved")):
        assert cs.import_tables(splits, tmp_path / str(number)).splits == {"train": 2, "held_out": 2}
        assert cs.import_tables(splits, tmp_path / str(number)).unchanged
        found.append(cs.open(tmp_path / str(number), split="held_out"))
    for ds in found:
        assert rows_of(ds) == [{"image": picture(), "audio": sound(), "label": label} for label in (1, 0)]
        assert ds.attrs == {"classes": ["cat", "dog"]}
        decoded = ds.decode("rgb8")[0]
        assert (decoded["image"].shape, decoded["audio"][1]) == ((3, 4, 3), 8000)


@pytest.mark.slow
def test_a_repository_on_the_hub_is_read_at_one_commit(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    monkeypatch.setattr(pytest.importorskip("huggingface_hub.constants"), "HF_HUB_OFFLINE", False)
    root = tmp_path / "repo"
    parquet(root / "data/train-00000-of-00001.parquet", {"n": [1, 2]})
    parquet(root / "data/test-00000-of-00001.parquet", {"n": [3]})
    commit = "a" * 40

    def answer(request):
        path = unquote(request.path)
        if name := path.partition(f"/resolve/{commit}/")[2]:
            data = (root / name).read_bytes()
            first, last = map(int, re.findall("[0-9]+", request.headers.get("Range", f"0-{len(data) - 1}")))
            return 206, {"Content-Range": f"bytes {first}-{last}/{len(data)}"}, data[first : last + 1]
        if "/tree/" not in path and "/paths-info/" not in path:
            return 200, {}, json.dumps({"id": "me/pets", "sha": commit}).encode()
        assert commit in path
        folder = root / path.partition(commit)[2].lstrip("/")
        if not folder.is_dir():
            return 404, {"X-Error-Code": "EntryNotFound"}, b""
        entries = [
            {"type": "directory" if own.is_dir() else "file", "path": own.relative_to(root).as_posix(),
             "size": own.stat().st_size, "oid": "0"}
            for own in folder.iterdir()
        ]  # fmt: skip
        return 200, {}, json.dumps(entries).encode()

    with serving(answer) as hub:
        options = {"source_options": {"endpoint": hub.url, "token": "hunter2"}}
        cs.import_tables("hf://datasets/me/pets", tmp_path / "out", **options)
        assert by_split(tmp_path / "out") == {"train": [1, 2], "test": [3]}
        commit = "b" * 40
        assert cs.import_tables("hf://datasets/me/pets", tmp_path / "out", **options).unchanged


@pytest.mark.parametrize("ending", ["jsonl", "parquet", "tsv"])
@pytest.mark.parametrize("text", ["[music] plays", '{"cut": ', "[1] [2]", "plain"])
def test_text_in_a_column_named_json_always_decodes(tmp_path, ending, text):
    def table(stem, texts, name="json"):
        path = tmp_path / f"{stem}.{ending}"
        if ending == "parquet":
            return parquet(path, {name: texts, "n": [1] * len(texts)})
        if ending == "tsv":
            return put(path, "".join(f"{own}\tn{own == name or ''}\n" for own in (name, *texts)).encode())
        return put(path, "".join(json.dumps({name: own}) + "\n" for own in texts).encode())

    def decoded(ds, name="json"):
        return [sample[name] for sample in ds.decode()]

    mixed = table("mixed", ["[1]", text])
    for read in (imported, extended):
        assert decoded(read(mixed)) == ["[1]", text]
        assert decoded(read(table("packed", ["[1]"], "json.gz")), "json.gz") == ["[1]"]
    cs.import_tables(table("sound", ['{"a": Infinity}']), tmp_path / "data")
    cs.import_tables(mixed, tmp_path / "data", append=True)
    with cs.edit(tmp_path / "data") as writer:
        writer.extend(mixed)
    assert decoded(cs.open(tmp_path / "data")) == [{"a": float("inf")}, [1], text, [1], text]
