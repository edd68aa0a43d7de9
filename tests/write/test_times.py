"""Dates and times as kinds of field."""

import json
import shutil
import struct
from datetime import UTC, date, datetime, timedelta, timezone
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import chunkstore as cs
from chunkstore.codecs.kinds import type_of
from chunkstore.tables.times import stored_times, time_type
from tests.format.test_version_1 import PlainReader
from tests.format.times_and_media import FIXTURES, TIMES, write_times
from tests.support import NOW, build, exact, read_with_webdataset, run_python, write_shards
from tests.viewer.pages import ask, fetch, serving

PARIS = ZoneInfo("Europe/Paris")
FINE = pd.Timestamp("1969-05-01 09:00:00.000000123")


def column(values):
    with cs.create(store := cs.MemoryStorage()) as writer:
        writer.extend({"t": values})
    return cs.open(store)


@pytest.fixture(params=["stored", "written now"])
def folder(request, tmp_path):
    if request.param == "stored":
        return shutil.copytree(FIXTURES / "times", tmp_path / "data")
    write_times(tmp_path / "data")
    return tmp_path / "data"


def test_the_stored_form_is_as_the_format_says(folder):
    assert exact(list(cs.open(folder))) == exact(TIMES)
    reader = PlainReader(folder)
    assert reader.manifest["reader_features"] == ["times"]
    assert [field[2] for field in reader.manifest["schema"]] == ["date", "datetime", "zoned_datetime"]
    first, second, third = reader.samples().values()
    assert first[b"day"] == struct.pack("<i", 19844)
    assert first[b"local"] == struct.pack("<qH", 1714554000_000250, 0)
    assert first[b"at"] == struct.pack("<qH", 1729992600_000000, 0) + b"Europe/Paris"
    assert (second[b"at"][10:], third[b"at"][10:]) == (b"UTC", b"-03:30")


def test_only_versions_with_such_a_field_need_the_feature(tmp_path):
    def features():
        return PlainReader(tmp_path).manifest["reader_features"]

    build(tmp_path, [{"__key__": "a", "n": 1}])
    assert features() == []
    with cs.edit(tmp_path) as writer:
        writer.update("a", {"t": date(2024, 1, 1)})
    assert features() == ["times"]
    with cs.edit(tmp_path) as writer:
        writer.drop_field("t")
    assert features() == []
    cs.revert(tmp_path, 2)
    assert features() == ["times"]


ZONES = st.sampled_from([None, UTC, timezone(timedelta(hours=5, seconds=7)), timezone(-timedelta(hours=9))])


@given(st.dates() | st.datetimes(datetime(1, 1, 2), datetime(9999, 12, 30), timezones=ZONES))
def test_any_comes_back_as_it_was(value):
    own = type_of(value)
    back = own.decode(own.encode(value, "t")[0])
    assert (type(back), back.isoformat()) == (type(value), value.isoformat())


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (np.array(["2024-05-01", "NaT"], "M8[D]"), date(2024, 5, 1)),
        (np.array(["2024-05-01T09", "NaT"], "M8[s]"), datetime(2024, 5, 1, 9)),
        (np.array([FINE.to_numpy(), "NaT"], "M8[ns]"), FINE),
        ([FINE.tz_localize(PARIS), pd.NaT], FINE.tz_localize(PARIS)),
        *(
            (container([value, None]), value)
            for container in (pd.Series, pl.Series, pa.array)
            for value in (datetime(2024, 5, 1, 9), datetime(2024, 5, 1, 9, tzinfo=PARIS))
        ),
    ],
)
def test_writers_take_the_times_of_each_library(given, expected):
    assert exact(column(given).field("t").values()) == exact([expected, None])


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ([datetime(2024, 5, 1), datetime(2024, 5, 1, tzinfo=UTC)], "holds datetime with no zone"),
        ([date(2024, 5, 1), datetime(2024, 5, 1, 9)], "holds date,"),
        ([date(2024, 5, 1), "2024-05-01"], "holds date,"),
        (["2024-05-01", date(2024, 5, 1)], "holds str"),
        ([np.datetime64("12000-01-01")], "years 1 to 9999"),
        ([np.datetime64(1 << 60, "s")], "years 1 to 9999"),
        ([datetime.min.replace(tzinfo=PARIS)], "years 1 to 9999"),
        ([np.datetime64(1, "ps")], "finer than nanoseconds"),
    ],
)
def test_what_would_change_is_refused(values, cause):
    with pytest.raises(cs.SchemaError, match=cause):
        column(values)


@pytest.mark.parametrize(
    "arrow_type",
    [
        pa.date32(),
        pa.timestamp("us"),
        pa.timestamp("ns"),
        pa.timestamp("us", "UTC"),
        pa.timestamp("us", "+05:30"),
        pa.timestamp("ns", "Europe/Paris"),
    ],
    ids=str,
)
def test_a_column_of_arrow_comes_back_with_its_type(arrow_type):
    array = pa.array([7, -1001, None, 0, 20_001], arrow_type)[1:]
    values = array.to_pylist()
    own = time_type(arrow_type)
    assert stored_times(array).to_pylist() == [value and own.encode(value, "t")[0] for value in values]
    assert column(values).to_arrow().read_all()["t"].combine_chunks().equals(array)


def test_coarse_units_of_arrow_and_their_limits():
    for arrow_type in (pa.timestamp("s"), pa.timestamp("ms"), pa.date64()):
        array = pa.array([datetime(1, 1, 1), datetime(9999, 12, 31)]).cast(arrow_type)
        assert list(map(time_type(arrow_type).decode, stored_times(array).to_pylist())) == array.to_pylist()
    with pytest.raises(ValueError, match="years 1 to 9999"):
        stored_times(pa.array([1 << 50], pa.timestamp("s")))


def test_tables_have_one_type_for_several_zones(tmp_path):
    ds = write_times(tmp_path)
    at = ds.to_arrow().read_all()["at"]
    assert at.type == pa.timestamp("us", "UTC")
    assert at.to_pylist() == [sample["at"].astimezone(UTC) for sample in TIMES]
    assert str(column([datetime(2024, 5, 1, tzinfo=PARIS), None]).to_pandas()["t"].dt.tz) == "Europe/Paris"
    with pytest.raises(cs.SchemaError, match="no one column"):
        column([FINE, datetime.max]).to_arrow().read_all()
    assert len(column([FINE, datetime.max]).where("t < '2000-01-01'")) == 1


@pytest.mark.parametrize(
    ("condition", "keys"),
    [
        (["local > '2024-05-01T08:59:00'"], "ab"),
        (["local < '2024-05-01 09:00:01'"], "a"),
        (["day >= '2024-5-1'"], "a"),
        (["year(day) = 1"], "b"),
        (["day IS NULL"], "c"),
        (["\"at\" = '2024-05-01T17:30:00+02:00'"], "c"),
        (['"at" > ?', datetime(2024, 10, 27, 2, 45, tzinfo=PARIS)], "a"),
        (["local < ?", np.datetime64("2025-01-01", "ns")], "a"),
        (['"at" = (SELECT min("at") FROM samples)'], "b"),
    ],
)
def test_sql_compares_them_as_times(condition, keys):
    assert "".join(cs.open(FIXTURES / "times").where(*condition).keys()) == keys


@pytest.mark.slow
def test_a_condition_means_the_same_in_every_zone(monkeypatch):
    monkeypatch.setenv("TZ", "Asia/Tokyo")
    code = "import sys, chunkstore as cs; print(*cs.open(sys.argv[1]).where(sys.argv[2]).keys())"
    assert run_python(code, FIXTURES / "times", "\"at\" = '2024-05-01 15:30'").stdout == "c\n"


@pytest.mark.slow
def test_they_go_into_tars_and_the_page_as_iso_text(tmp_path):
    ds = write_times(store := cs.MemoryStorage())
    report = cs.export_tars(ds, tmp_path / "out.tar")
    assert read_with_webdataset(report.paths)[0] == {
        "__key__": "a",
        "at.txt": b"2024-10-27T02:30:00+01:00",
        "day.txt": b"2024-05-01",
        "local.txt": b"2024-05-01T09:00:00.000250",
    }
    assert "2024-10-27T02:30:00+01:00" in ds._repr_html_()
    with serving(store) as server:
        at = ask(server, "sample", position=0)["fields"][2]
        assert (at["text"], at["note"]) == ("2024-10-27T02:30:00+01:00", "Europe/Paris")
        assert ask(server, "filter", text="day > '2000-01-01'")["samples"] == 1
        assert len(ask(server, "page", start=0, count=3)) == 3
        token = ask(server, "dataset")["token"]
        assert json.loads(fetch(server, f"/download?dataset={token}&position=0&field=0")[1]) == "2024-05-01"


def test_upkeep_keeps_them(tmp_path):
    write_shards(tmp_path / "shards", shards=1, each=3)
    data = tmp_path / "data"
    cs.import_tars(tmp_path / "shards", data)
    expected = [sample["at"] for sample in TIMES]
    with cs.edit(data) as writer:
        writer.add_field("at", expected)
    cs.compact(data)
    cs.gc(data, older_than=NOW)
    cs.copy(cs.open(data), tmp_path / "copy")
    shutil.copytree(data, tmp_path / "backup")
    (chunk,) = [path for path in data.glob("segments/*/*/0") if b"Europe/Paris" in path.read_bytes()]
    chunk.unlink()
    assert not cs.verify(data).ok
    cs.repair(data, tmp_path / "backup")
    for url in (data, tmp_path / "copy"):
        assert cs.verify(url).ok
        assert exact(cs.open(url).field("at").values()) == exact(expected)
    (restored,) = cs.restore_tars(cs.open(data), tmp_path / "back").paths
    assert (tmp_path / restored).read_bytes() == next((tmp_path / "shards").iterdir()).read_bytes()
