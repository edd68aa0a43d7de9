"""Joins: by each kind of key, from each kind of table, and all or nothing."""

import gzip
import json

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import chunkstore as cs
from tests.support import Watched, build, exact, files_at


@pytest.fixture
def url():
    samples = [
        {"__key__": f"{n:06d}", "json": json.dumps({"uid": f"u{n}", "n": n}).encode(), "cls": b"%d" % (n % 2)}
        for n in range(4)
    ]
    url = Watched()
    build(url, [*samples, {"__key__": "bare", "old": 1.5}])
    return url


def joined(url, table, field="x", **options):
    with cs.edit(url) as writer:
        report = writer.join(table, **options)
    return cs.open(url).field(field).values(), (report.matched, report.unmatched, report.unused_rows)


@pytest.mark.parametrize("form", ["arrow", "frame", "indexed", "parquet", "csv", "tsv.gz", "jsonl"])
def test_every_kind_of_table_gives_the_same(url, tmp_path, form):
    frame = pd.DataFrame({"uid": ["u3", "other", "u0", "u1"], "x": [0.5, 9, 1, None]})
    table = {"arrow": pa.table(frame), "frame": frame, "indexed": frame.set_index("uid")}.get(form)
    if table is None:
        for number, part in enumerate((frame[:1], frame[1:])):
            path = tmp_path / f"{number}.{form}"
            if form == "parquet":
                part.to_parquet(path)
            elif form == "jsonl":
                part.to_json(path, orient="records", lines=True)
            else:
                part.to_csv(path, sep="," if form == "csv" else "\t")
        table = f"{tmp_path}/*.{form}"
    assert joined(url, table, on="json.uid") == ([1.0, None, None, 0.5, None], (3, 2, 1))
    assert cs.open(url).field_names == ("json", "cls", "old", "x")


def test_a_table_may_be_on_s3(url, s3_url):
    pq.write_table(pa.table({"uid": ["u1"], "x": [7]}), sink := pa.BufferOutputStream())
    files_at(s3_url).write_bytes(f"{s3_url}/a.parquet", sink.getvalue().to_pybytes())
    assert joined(url, f"{s3_url}/*.parquet", on="json.uid")[0] == [None, 7, None, None, None]


def test_samples_may_share_a_row_and_a_null_leaves_a_value(url):
    table = pa.table({"label": [1, 0], "x": ["dog", "cat"], "unwanted": [1, 2]})
    values, counts = joined(url, table, on="cls", table_on="label", columns=["x"])
    assert (values, counts) == (["cat", "dog", "cat", "dog", None], (4, 1, 0))
    table = pa.table({"__key__": ["bare", "000001"], "old": [None, 2.0], "x": ["owl", None]})
    assert joined(url, table)[0] == ["cat", "dog", "cat", "dog", "owl"]
    assert cs.open(url).field("old").values() == [None, 2.0, None, None, 1.5]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["000007", "12"], ["000007", "12"]),
        (["1", "-2"], [1, -2]),
        (["1", " 2.5e0"], [1.0, 2.5]),
        (["NA", "3"], [None, 3]),
        (["NA", "no"], ["NA", "no"]),
        (["TRUE", "false"], [True, False]),
        (["1" * 20, "1"], ["1" * 20, "1"]),
        (["9007199254740993", "0.5"], ["9007199254740993", "0.5"]),
        (["2024-01-02", '"a,\nb"'], ["2024-01-02", "a,\nb"]),
    ],
)
def test_a_cell_of_a_csv_is_never_changed(url, tmp_path, cells, expected):
    (tmp_path / "t.csv").write_bytes(f"__key__,x\n000000,{cells[0]}\n000001,{cells[1]}\n".encode())
    assert exact(joined(url, tmp_path / "t.csv")[0][:2]) == exact(expected)


@pytest.mark.parametrize(
    "text",
    ["\ufeffn,x\r\n1,5\r\n", "n;x\n1;5\n;\n", "\nn , x\n 1 , 5\n\n \n", '"n","x"\n"1","5"', "n,x,\r1,5,\r"],
)
def test_a_csv_as_people_save_it(url, tmp_path, text):
    (tmp_path / "a [1].CSV").write_bytes(text.encode())
    assert joined(url, tmp_path / "a [1].CSV", on="json.n") == ([None, 5, None, None, None], (1, 4, 0))


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("t.csv", "__key__,x\nbare,é\n".encode("utf-16"), "UTF-8"),
        ("t.csv", "__key__,x\nbare,é\n".encode("latin-1"), "UTF-8"),
        ("t.csv", b"__key__,x\nbare,1,2\n", "line 2 has 3 cells"),
        ("t.csv", b"__key__,x,x\nbare,1,2\n", "two columns named 'x'"),
        ("t.csv", b"key,x\nbare,1\n", "Did you mean 'key'.*table_on"),
        ("t.csv.gz", gzip.compress(b"__key__,x\nbare,1\n")[:-9], "Cannot read"),
        ("t.jsonl", b'{"__key__": "bare", "x": 1}\n{', "line 2"),
        ("t.parquet", b"PAR1", "as Parquet"),
        ("t.xlsx", b"", "end in .parquet"),
    ],
)
def test_a_file_that_cannot_be_read_says_why(url, tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(cs.ChunkstoreError, match=message):
        joined(url, tmp_path / name)


def test_a_number_that_may_mean_two_things_is_refused(url, tmp_path):
    (tmp_path / "t.csv").write_text("__key__;x\nbare;1,234\n")
    with pytest.raises(cs.SchemaError, match="decimal="):
        joined(url, tmp_path / "t.csv")
    assert joined(url, tmp_path / "t.csv", decimal=",")[0][-1] == 1.234


def test_a_table_of_file_names_matches_ids(url, tmp_path):
    (tmp_path / "metadata.csv").write_text("file_name,x\n000001.jpg,cat\n")
    assert joined(url, tmp_path / "metadata.csv")[0] == [None, "cat", None, None, None]


@pytest.mark.parametrize("on", ["__key__", "json.n", "group"])
def test_a_join_in_many_heaps_gives_what_a_dict_does(tmp_path, monkeypatch, on):
    monkeypatch.setattr("chunkstore.tables.join_keys.KEYS_AT_ONCE", 8)
    monkeypatch.setattr("chunkstore.tables.spills.IN_MEMORY", 100)
    samples = [{"__key__": f"é{n}", "json": {"n": n}, "group": n % 3} for n in range(60)]
    build(tmp_path / "ds", samples)
    key_of = {"__key__": "é{}".format, "json.n": int, "group": int}[on]
    rows = [{"key": key_of(n), "x": n if n % 4 else {"n": n / 2}} for n in range(69, 0, -1)]
    for number in range(3):
        (tmp_path / f"{number}.jsonl").write_text("\n".join(map(json.dumps, rows[number::3])))
    by_key = {row["key"]: row["x"] for row in rows}
    wanted = [by_key.get(key_of(n % 3 if on == "group" else n)) for n in range(60)]
    values, counts = joined(tmp_path / "ds", f"{tmp_path}/*.jsonl", on=on, table_on="key")
    assert exact(values) == exact(wanted)
    assert counts == ((40, 20, 67) if on == "group" else (59, 1, 10))


def test_a_table_that_matches_nothing_is_refused(url):
    with pytest.raises(cs.UnknownKeyError, match=r"No row matches.*'000000'.*'u1'"):
        joined(url, pa.table({"__key__": ["u1"], "x": ["a"]}))


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"uid": ["u1", "zz", "zz"], "x": [1, 2, 3]}, {"on": "json.uid"}, "'zz' twice, in rows 2 and 3"),
        ({"__key__": [1], "x": [1]}, {}, "numbers, and the other text such as '000000'"),
        ({"__key__": ["bare"], "x": [1], "old": ["text"]}, {}, "'old'.*sample 'bare'"),
        ({"uid": ["u1"], "x": [1]}, {"on": "json.uuid", "table_on": "uid"}, "Did you mean json.uid"),
        ({"uid": ["u1"], "x": [1]}, {"on": "cls.uid"}, "has no key"),
        ({"__key__": ["bare"], "clip": [1]}, {"columns": ["clop"]}, "Did you mean 'clip'"),
    ],
)
def test_a_refused_join_changes_nothing(url, columns, options, message):
    with cs.edit(url) as writer, pytest.raises(cs.ChunkstoreError, match=message):
        writer.join(pa.table(columns), **options)
    assert cs.open(url).version == 1


def test_a_join_that_fails_while_it_writes_commits_nothing(url):
    def refuse(operation, name):
        if operation == "put":
            raise cs.StorageError("the store is full")

    writer = cs.edit(url, chunk_size=4096)
    url.hook = refuse
    with pytest.raises(cs.StorageError), writer:
        writer.join(pa.table({"__key__": ["bare"], "x": [1], "y": [bytes(1 << 20)]}))
    assert cs.open(url).version == 1


def test_a_join_knows_the_writer_s_own_work(url):
    table = pa.table({"uid": ["u0", "u1"], "x": [0, 1]})
    with cs.edit(url) as writer:
        writer.delete("000000")
        assert writer.join(table, on="json.uid") == cs.JoinReport(matched=1, unmatched=3, unused_rows=1)
        writer.update("000001", {"json": {"uid": "u0"}})
        with pytest.raises(cs.UsageError, match="commit"):
            writer.join(table, on="json.uid")
    assert cs.open(url).field("x").values() == [1, None, None, None]


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("t.jsonl", '{"__key__": 1, "x": 5}\n{"__key__": "b", "x": 6}\n', [5, 6]),
        ("t.csv", "__key__,x\n1,12e345\nb,1e10\n", ["12e345", "1e10"]),
    ],
)
def test_cells_that_only_look_like_numbers_stay_text(tmp_path, name, text, expected):
    (tmp_path / name).write_text(text)
    with cs.create(tmp_path / "ds") as writer:
        writer.extend({"__key__": ["1", "b"], "cls": [0, 1]})
        writer.commit()
        writer.join(tmp_path / name)
    assert [sample["x"] for sample in cs.open(tmp_path / "ds")] == expected


def test_a_key_with_its_accent_in_another_form_is_refused(tmp_path):
    with cs.create(tmp_path / "ds") as writer:
        writer.extend({"__key__": ["caf\u00e9", "b"], "cls": [0, 1]})
        writer.commit()
        with pytest.raises(cs.SchemaError, match="another Unicode form"):
            writer.join({"__key__": ["cafe\u0301", "b"], "x": [1, 2]})
        writer.append({"__key__": "cafe\u0301"})
        writer.commit()
        writer.join({"__key__": ["cafe\u0301"], "x": [1]})
    assert cs.open(tmp_path / "ds").field("x").values() == [None, None, 1]


def test_an_id_that_several_samples_have_takes_no_row(tmp_path):
    with cs.create(tmp_path, on_duplicate="keep") as writer:
        writer.extend({"__key__": ["a", "a", "b"], "cls": [0, 0, 1]})
        writer.commit()
        with pytest.raises(cs.AmbiguousKeyError, match="2 samples have the id 'a'"):
            writer.join({"__key__": ["b", "a"], "x": [1, 2]})
        writer.join({"__key__": ["b"], "x": [3]})
        writer.join({"cls": [0], "name": ["cat"]}, on="cls")
    ds = cs.open(tmp_path)
    assert (ds.field("x").values(), ds.field("name").values()) == ([None, None, 3], ["cat", "cat", None])
