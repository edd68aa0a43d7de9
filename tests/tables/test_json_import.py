"""JSON Lines and JSON arrays come in exactly, in pieces, and with each bad row named."""

import bz2
import gzip
import json
import lzma
import os
import shutil

import numpy as np
import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

import chunkstore as cs
from chunkstore.tables.inputs import json_rows, pieces, streams
from tests.support import exact, files_at, run_python

VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=5,
)
ROWS = st.lists(
    st.dictionaries(st.sampled_from(["x", "y", "text"]), VALUES.filter(lambda value: value is not None)),
    min_size=1,
    max_size=6,
)


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def put(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data if isinstance(data, bytes) else lines(data))
    return path


def imported(sources, **options):
    url = cs.MemoryStorage()
    cs.import_tables(sources, url, **options)
    return cs.open(url)


def extended(table, **options):
    url = cs.MemoryStorage()
    with cs.create(url) as writer:
        writer.extend(table, **options)
    return cs.open(url)


def rows_of(ds):
    return [
        {
            name: own.tolist() if isinstance(own, np.ndarray) else own
            for name, own in sample.items()
            if name != "__key__"
        }
        for sample in ds
    ]


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_BYTES", 40)
    monkeypatch.setattr(json_rows, "_BLOCK", 32)


@given(ROWS, st.integers(1, 3), st.booleans())
def test_any_objects_come_back_with_their_keys_and_kinds_of_number(
    small_pieces, tmp_path, rows, workers, as_array
):
    path = put(tmp_path / "a.jsonl", json.dumps(rows, indent=1).encode() if as_array else rows)
    ds = imported(path, workers=workers)
    assert exact(rows_of(ds)) == exact(rows)
    assert list(ds.keys()) == [f"a/{n}" for n in range(len(rows))]
    by_extend = extended(path)
    assert exact(rows_of(by_extend)) == exact(rows)
    assert {name: own.kind for name, own in by_extend.fields.items()} == {
        name: own.kind for name, own in ds.fields.items()
    }


def test_each_column_gets_the_narrowest_field_that_changes_no_value(tmp_path):
    rows = [
        {
            "n": 1,
            "mixed": 1,
            "ids": [1, 2],
            "emb": [0.5],
            "gaps": [1.5, None],
            "half": "\ud83d",
            "none": None,
        },
        {"n": None, "mixed": 2.5, "ids": [], "emb": [1.0], "gaps": [1.0], "meta": {}},
    ]
    ds = imported(put(tmp_path / "a.jsonl", rows))
    assert exact(ds[1]) == exact(
        {
            "__key__": "a/1",
            "mixed": 2.5,
            "ids": np.zeros(0, "i8"),
            "emb": np.ones(1),
            "gaps": [1.0],
            "meta": {},
        }
    )
    assert (ds[0]["half"], ds.fields["n"].kind, "none" in ds.fields) == ("\ud83d", "int", False)
    assert list(ds.where("mixed > 2").keys()) == ["a/1"]


@pytest.mark.parametrize(
    ("ending", "pack"),
    [
        (".jsonl.gz", gzip.compress),
        (".json.zst", zstandard.compress),
        (".ndjson.bz2", bz2.compress),
        (".JSONL.xz", lzma.compress),
        (".jsonl", lambda data: b"\xef\xbb\xbf\n" + data.replace(b"\n", b"\r\n \r\n").rstrip()),
    ],
)
def test_a_file_as_people_keep_it(tmp_path, small_pieces, ending, pack):
    rows = [{"text": f"é {n}"} for n in range(20)]
    ds = imported(put(tmp_path / f"web.1{ending}", pack(lines(rows))))
    assert list(ds) == [{"__key__": f"web.1/{n}", **row} for n, row in enumerate(rows)]
    cs.copy(ds, tmp_path / "copy")
    for own in (ds, cs.open(tmp_path / "copy")):
        assert {sample["__url__"] for sample in own.with_source()} == {f"web.1{ending}"}


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (b'{"x": 1', "not one whole JSON object"),
        (b'{"x": 1}{"x": 2}', "not one whole JSON object"),
        (b"[1]", "no JSON object"),
        (b'{"x": "\xe9"}', "not UTF-8"),
        (b'{"x": 1e999}', "too large"),
        (b'{"y": [%d]}' % 2**64, "64 bits"),
        (b'{"y": %s}' % (b"[" * 501 + b"]" * 501), "nested more than 500"),
        (b'{"y": %s}' % (b"[" * 2400 + b"]" * 2400), "nested more than 500"),
        (b'{"x": "%s"}' % (b"a" * 6000), "longer than the limit"),
        (b'{"": 1}', "name must have"),
        (b'{"__key__": 1.5}', "text or a whole number"),
    ],
    ids=range(11),
)
def test_a_bad_row_is_named_or_skipped(tmp_path, monkeypatch, bad, cause):
    monkeypatch.setattr(streams, "MAX_LINE", 5000)
    monkeypatch.setattr(json_rows, "_BLOCK", 2048)
    monkeypatch.setattr(pieces, "PIECE_BYTES", 100)
    good = lines([{"x": 1}] * 30)
    path = put(tmp_path / "a.jsonl", good + b"\n" + bad + b"\n" + good)
    with pytest.raises(cs.SchemaError, match=f"a.jsonl, line 32 .*{cause}"):
        cs.import_tables(path, tmp_path / "out")
    with pytest.raises(cs.DatasetNotFoundError):
        cs.open(tmp_path / "out")
    with pytest.warns(UserWarning, match="line 32"):
        report = cs.import_tables(path, tmp_path / "out", on_error="skip")
    assert (report.samples, report.skipped, len(report.errors), report.shards) == (60, 1, 1, 1)
    assert list(cs.open(tmp_path / "out")) == [{"__key__": f"a/{n}", "x": 1} for n in range(61) if n != 30]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.json", b'[{"a": 1},\n{"a": 2}', "line 2 on: it ends too soon"),
        ("a.json", b'[{"a": 1}, 2]', "no object"),
        ("a.json", b'[{"a": 1}]\n[{"a": 2}]', "more after its end"),
        ("a.json", b'{"data": [{"a": 1}, {"a": 2}]}', "one JSON object"),
        ("a.json", b'{"a": {"0": 1, "1": 2}}', "one JSON object"),
        ("a.json", b'{\n "data": []\n}', "one JSON object"),
        ("a.jsonl", '{"a": 1}'.encode("utf-16"), "not UTF-8"),
        ("a.jsonl", b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        ("a.jsonl", b"\n", "no rows"),
        ("a.jsonl", lines([dict.fromkeys(map(str, range(1100)), 1)]), "different keys"),
    ],
    ids=range(10),
)
def test_a_file_that_is_no_table_says_why(tmp_path, name, data, message):
    with pytest.raises(cs.SchemaError, match=message):
        imported(put(tmp_path / name, data))


def test_a_number_past_the_limit_is_named(tmp_path):
    with pytest.raises(cs.SchemaError, match=r"line 1 .*64 bits"):
        imported(put(tmp_path / "a.jsonl", [{"n": 2**70}]))


def test_a_cut_file_is_refused_left_out_or_salvaged(tmp_path):
    put(tmp_path / "in/0.jsonl.gz", gzip.compress(lines([{"n": n} for n in range(3000)]))[:-2000])
    put(tmp_path / "in/1.jsonl", [{"n": "text"}])
    with pytest.raises(cs.SchemaError, match=r"0\.jsonl\.gz.*ends at byte"):
        imported(tmp_path / "in")
    with pytest.warns(UserWarning, match="was left out"):
        ds = imported(tmp_path / "in", on_error="skip")
    assert (rows_of(ds), ds.fields["n"].kind) == ([{"n": "text"}], "str")
    with pytest.warns(UserWarning, match="were kept"):
        *kept, _ = rows_of(imported(tmp_path / "in", on_error="salvage"))
    assert kept and kept == [{"n": n} for n in range(len(kept))]


def test_ids_and_columns_can_be_chosen(tmp_path):
    path = put(tmp_path / "a.jsonl", [{"id": 7, "meta": {"uid": "u"}, "text": "a", "__url__": "x"}] * 2)
    assert imported(path, id_from="id")[0] == {"__key__": "7", "id": 7, "meta": {"uid": "u"}, "text": "a"}
    assert imported(path, id_from="meta.uid", columns=["text"])[0] == {"__key__": "u", "text": "a"}
    assert imported(path, id_from="id", on_duplicate="prefix")[0]["__key__"] == "a.jsonl/7"
    with pytest.raises(cs.SchemaError, match="twice"):
        imported(path, id_from="id", on_duplicate="error")
    with pytest.raises(cs.SchemaError, match="line 1 has no 'uid'"):
        imported(path, id_from="uid")
    with pytest.raises(cs.UnknownKeyError, match="Did you mean 'text'"):
        imported(path, columns=["txet"])


def test_no_row_is_imported_twice(tmp_path, small_pieces):
    url = tmp_path / "out"
    first = put(tmp_path / "in/a.jsonl", [{"n": n} for n in range(20)])
    cs.import_tables(first.parent, url)
    again = cs.import_tables(first.parent, url)
    assert (again.unchanged, again.samples, again.shards) == (True, 20, 1)
    put(tmp_path / "in/b.jsonl", [{"n": 20, "new": "x"}])
    with pytest.raises(cs.DatasetExistsError, match="append=True"):
        cs.import_tables(first.parent, url)
    assert cs.import_tables(first.parent, url, append=True).samples == 1
    cs.import_tables(put(tmp_path / "later/a.jsonl", [{"n": 21}]), url, append=True)
    assert list(cs.open(url).keys())[-3:] == ["a/19", "b/0", "2/a/0"]
    with pytest.raises(cs.SchemaError, match=r"line 2 .*'n', which holds int"):
        cs.import_tables(put(tmp_path / "c.jsonl", [{"n": 1}, {"n": 0.5}]), url, append=True)
    with pytest.raises(cs.DatasetExistsError, match=r"the end of a\.jsonl"):
        cs.import_tables(shutil.copy(first, tmp_path / "moved.jsonl"), url, append=True)
    with pytest.raises(cs.DatasetExistsError, match="other options"):
        cs.import_tables(first, url, append=True, id_from="n")
    os.utime(first, (0, 0))
    with pytest.raises(cs.DatasetExistsError, match="may have changed"):
        cs.import_tables(first, url, append=True)
    with pytest.raises(cs.ChunkstoreError, match="it is a table"):
        cs.restore_tars(cs.open(url), tmp_path / "tars")
    assert len(cs.open(url)) == 22


def test_a_failed_import_keeps_its_finished_files(tmp_path):
    for number in range(3):
        put(tmp_path / f"in/{number}.jsonl", [{"n": number}] if number < 2 else b"{")
    with pytest.raises(cs.SchemaError):
        cs.import_tables(tmp_path / "in", tmp_path / "out", workers=1)
    put(tmp_path / "in/2.jsonl", [{"n": 2}])
    assert cs.import_tables(tmp_path / "in", tmp_path / "out", workers=2).resumed == 2
    assert cs.open(tmp_path / "out").field("n").values() == [0, 1, 2]


def test_a_file_on_s3_is_read_in_ranges(s3_url, small_pieces):
    rows = [{"n": n} for n in range(20)]
    files_at(s3_url).write_bytes(f"{s3_url}/in/a.jsonl", lines(rows))
    assert list(imported(f"{s3_url}/in")) == [{"__key__": f"a/{n}", "n": n} for n in range(20)]


@pytest.mark.slow
def test_processes_import_json_with_no_pyarrow_loaded(tmp_path):
    for number in range(4):
        put(tmp_path / f"in/{number}.jsonl", [{"n": number or 0.5}])
    code = """import sys, chunkstore as cs, chunkstore.ingest.tables as tables
tables._PROCESSES_FROM["JSON"] = 0
cs.import_tables(sys.argv[1], sys.argv[2], workers=2)
print(cs.open(sys.argv[2]).field("n").values(), "pyarrow" in sys.modules)"""
    assert run_python(code, tmp_path / "in", tmp_path / "out").stdout == "[0.5, 1, 2, 3] False\n"
