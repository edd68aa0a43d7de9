"""Delimited text, as people and programs write it: the right rows, or a refusal that names the cause."""

import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

import chunkstore as cs
from tests.support import exact
from tests.tables.test_json_import import extended, imported, put, rows_of

CELLS = st.text('ab é,;|\t"\r\n', max_size=4)


@given(
    st.lists(st.tuples(CELLS, CELLS).filter(lambda row: "".join(row).strip()), min_size=1, max_size=4),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_what_python_writes_comes_back_as_its_rows(tmp_path, rows, delimiter, quoting):
    text = io.StringIO(newline="")
    csv.writer(text, delimiter=delimiter, quoting=quoting).writerows([("one", "two"), *rows])
    path = put(tmp_path / "a.csv", text.getvalue().encode())
    try:
        ds = imported(path)
    except cs.SchemaError as error:
        assert delimiter in "\t|" and "quoted=True" in str(error)
        ds = imported(path, quoted=True)
    assert [(row.get("one", ""), row.get("two", "")) for row in rows_of(ds)] == rows


CLEAN = [{"name": "cat", "n": 1, "score": 0.25}, {"name": "dog", "n": 2, "score": 1.5}]


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffname,n,score\r\ncat,1,0.25\r\ndog,2,1.5\r\n,,\r\n",
        "name,n,score\rcat,1,.25\rdog,+2,15e-1",
        "name;n;score\ncat;1;0,25\ndog;2;1,500\n",
        "sep=|\nname|n|score\ncat|1|0.25\ndog|2|1.5\n",
        "Scores for spring,,\n,,\nname,n,score\ncat,1,0.25\ndog,2,1.5\n",
        "Scores, spring\n\nname;n;score\ncat;1;0.25\ndog;2;1.5\n",
        'name, n, score\ncat, 1, "0.25"\ndog, 2, 1.5\n',
        ",name,n,score\n0,cat,1,0.25\n5,dog,2,1.5\n",
        ",name,n,score,\n,cat,1,0.25,\n,dog,2,1.5\n",
    ],
)
def test_a_file_as_people_save_it(tmp_path, text):
    path = put(tmp_path / "a.csv", text.encode())
    assert exact(rows_of(imported(path))) == exact(rows_of(extended(path))) == exact(CLEAN)


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ('id\ttext\na\t"Wait\nb\tIt rains\n', ['"Wait', "It rains"]),
        ('id\ttext\na\t"Halt," she said\nb\t"Yes"\n', ['"Halt," she said', '"Yes"']),
        ('id\ttext\na\t"Yes"\nb\ta 5" disk\n', ['"Yes"', 'a 5" disk']),
        ('id\ttext\na\t"two\nlines"\nb\t"say ""hi"""\n', ["two\nlines", 'say "hi"']),
        ("id, or name\ttext\na, b\tLyon, France\n", ["Lyon, France"]),
        ("id\ttext\na\t12\nb\t" + "long " * 100_000, ["12", "long " * 100_000]),
    ],
    ids=range(6),
)
def test_the_cells_of_a_tsv(tmp_path, text, wanted):
    assert imported(put(tmp_path / "a.tsv", text.encode())).field("text").values() == wanted


@pytest.mark.parametrize(
    ("text", "message", "options", "wanted"),
    [
        ("a dog\thttp://example.invalid/1.jpg\n", "names=", {"names": ["x", "url"]}, ["a dog"]),
        ("a-01|One\na-02|Two, three\n", "names=", {"names": ["x", "y"]}, ["a-01", "a-02"]),
        ("apple.jpg,ripe\npear.png,green\n", "names=", {"names": ["x", "y"]}, ["apple.jpg", "pear.png"]),
        ("x\nred, big, cat\nblue, small, dog\n", "delimiter=", {"delimiter": "\t"},
         ["red, big, cat", "blue, small, dog"]),
        ('y\tx\na\t"""Hi"""\nb\t"Wait\nc\tnow"\n', "line 3.*quoted=", {"quoted": False},
         ['"""Hi"""', '"Wait', 'now"']),
        ("# of,x\nten,a\n", "a comment", {"names": ["# of", "x"]}, ["a"]),
        ("cat,3\ndog,4\n", "names=", {"names": ["x", "n"]}, ["cat", "dog"]),
        ("x,2019\nFrance,3\n", "names=", {"names": ["x", "2019"]}, ["France"]),
        ("x;y\n1.200;a\n", "decimal=", {"decimal": ","}, [1200]),
        ('x,y\n"3,000",a\n', "decimal=", {"decimal": "."}, [3000]),
        ("x;y\n1.200;a\n", "decimal=", {"decimal": "."}, [1.2]),
        ("x;y, z\na;0,5\n", "delimiter=", {"delimiter": ";"}, ["a"]),
        ("x\na;b\nc;d\n", "delimiter=", {"delimiter": ","}, ["a;b", "c;d"]),
        ('y\tx\na\t"Wait\nb\tnow"\n', "line 2.*quoted=", {"quoted": False}, ['"Wait', 'now"']),
        ('y,x\na,"Wait\nb,now\n', "line 2.*quoted=", {"quoted": False}, ['"Wait', "now"]),
    ],
)  # fmt: skip
def test_what_is_ambiguous_names_the_option_that_settles_it(tmp_path, text, message, options, wanted):
    path = put(tmp_path / "a.csv", text.encode())
    for read in (imported, extended):
        with pytest.raises(cs.SchemaError, match=message):
            read(path)
        assert exact(read(path, **options).field("x").values()) == exact(wanted)


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (b"c,3,4", "has 3 cells"),
        (b"c", "has 1 cells"),
        (b"\xe9,3", "not UTF-8"),
        (b"name,n", "repeats the titles"),
    ],
)
def test_a_bad_row_is_named_or_skipped(tmp_path, bad, cause):
    path = put(tmp_path / "a.csv", b'name,n\n"a\nb",1\n%s\nd,2\n' % bad)
    with pytest.raises(cs.SchemaError, match=f"a.csv, line 4 .*{cause}"):
        imported(path)
    with pytest.warns(UserWarning, match=cause):
        assert imported(path, on_error="skip").field("n").values() == [1, 2]


@pytest.mark.parametrize(
    ("first", "last", "wanted"),
    [
        ("1", "2.5", [1.0, 2.5]),
        ("1", "007", ["1", "007"]),
        ("1", "+15551234567", ["1", "+15551234567"]),
        ("NA", "3", [None, 3]),
        ("1,250", "0,5", [1.25, 0.5]),
        ("1.250", "0,5", [1250.0, 0.5]),
        ("0.5", "0,5", ["0.5", "0,5"]),
        ("1,250", "0.5", [1250.0, 0.5]),
        ("1\u202f250,5", "1.000.000", [1250.5, 1e6]),
        ("1,000,000", "0,5", ["1,000,000", "0,5"]),
    ],
)
@pytest.mark.parametrize("workers", [1, 2])
def test_a_column_has_one_type_in_all_its_files(tmp_path, first, last, wanted, workers):
    for number, cell in enumerate((first, last)):
        put(tmp_path / f"{number}.csv", f"x;y\n{cell};a\n".encode())
    assert exact(imported(tmp_path, workers=workers).field("x").values()) == exact(wanted)


def test_ids_are_taken_as_they_are_written(tmp_path):
    for text in (b"__KEY__,n\n007,1\n", b",n\n007,1\n"):
        assert imported(put(tmp_path / "a.csv", text))[0] == {"__key__": "007", "n": 1}
    path = put(tmp_path / "a.txt", b"1.50 3,4\n")
    with pytest.raises(cs.UsageError, match="delimiter="):
        imported(path)
    ds = imported(path, names=["id", "labels"], delimiter=" ", id_from="id")
    assert ds[0] == {"__key__": "1.50", "id": "1.50", "labels": "3,4"}


@pytest.mark.parametrize("mark", "\t|,")
@pytest.mark.parametrize("sign", ["0,5", "1.234,56", "1.000.000", "1.250.000.100", "0,125", "12,50 €"])
def test_a_point_is_in_doubt_in_a_file_that_has_decimal_commas(tmp_path, mark, sign):
    path = put(tmp_path / "a.csv", f'x{mark}y\n1.200{mark}\n950{mark}"{sign}"\n'.encode())
    for read in (imported, extended, lambda path, **options: imported(path, columns=["x"], **options)):
        with pytest.raises(cs.SchemaError, match=r"'x'.*decimal="):
            read(path)
        assert exact(read(path, decimal=",").field("x").values()) == exact([1200, 950])
        assert read(path, decimal=".").field("x").values() == [1.2, 950]


@pytest.mark.parametrize("rows", [["1.200\t", "\t0,5"], ["\t0,5", "1.200\ta"], ["1.200\ta", "1,200\tb"]])
def test_a_decimal_comma_counts_in_any_batch(tmp_path, monkeypatch, rows):
    monkeypatch.setattr("chunkstore.tables.inputs.delimited.BATCH_ROWS", 1)
    for read in (imported, extended):
        with pytest.raises(cs.SchemaError, match="decimal="):
            read(put(tmp_path / "a.tsv", "\n".join(["x\ty", *rows]).encode()))


@pytest.mark.parametrize(
    ("last", "other"),
    [("3.450", "a, b"), ("7", "1,234.5"), ("7", "from 1,5 on"), ("0.125", "3,4"), ("7", "192.168.100.200")],
)
def test_ordinary_decimals_need_no_option(tmp_path, last, other):
    ds = imported(put(tmp_path / "a.tsv", f"x\ty\tnone\n1.200\t{other}\t\n{last}\tb\t\n".encode()))
    assert rows_of(ds) == [{"x": 1.2, "y": other}, {"x": float(last), "y": "b"}]
