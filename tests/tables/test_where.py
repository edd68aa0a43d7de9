"""Conditions: what they choose, what they read, what they cannot reach, and how they fail."""

import json
import math
import operator
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import duckdb
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import chunkstore as cs
from chunkstore.api.dataset import selection_of
from chunkstore.compiled import COMPILED
from chunkstore.read.compiled import FORM
from chunkstore.tables import sql, streams
from chunkstore.tables.engine import Engine
from chunkstore.tables.sandbox import Sandbox
from chunkstore.tables.scanning import can_scan
from chunkstore.viewer.filters import search
from tests.support import build, run_python


def keys(ds):
    return list(ds.keys())


def documents(values, field="json"):
    samples = [{"__key__": f"s{n}", field: json.dumps(value).encode()} for n, value in enumerate(values)]
    return build(cs.MemoryStorage(), samples)


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr(streams, "_BATCH_ROWS", 4)
    monkeypatch.setattr(streams, "_DECODED_BATCH_ROWS", 4)
    monkeypatch.setattr("chunkstore.tables.documents._DECODED_AT_ONCE", 2)


@pytest.fixture(scope="module")
def photos():
    samples = [
        {
            "__key__": f"{n:06d}",
            "jpg": bytes(100),
            "cls": b"%d" % (n % 3),
            "txt": b"A Dog" if n % 2 else b"it's a cat",
            "json": json.dumps({"width": 100 * n, "exif": {"iso": n}, "tags": ["a"] * n}).encode(),
            "meta.json": b'{"two words": %d}' % n,
            "score": n / 10,
        }
        for n in range(6)
    ]
    del samples[5]["jpg"]
    return build(cs.MemoryStorage(), samples)


NUMBERS = st.none() | st.integers(-3, 3) | st.sampled_from([-0.5, 0.5, 1.5, 2.0])
DOCUMENTS = st.fixed_dictionaries(
    {}, optional={"a": NUMBERS, "in": st.none() | st.fixed_dictionaries({}, optional={"b": NUMBERS})}
)
SAMPLES = st.fixed_dictionaries(
    {},
    optional={
        "json": DOCUMENTS,
        "dict": DOCUMENTS,
        "cls": st.integers(-3, 3),
        "score": st.sampled_from([-1.0, 0.5, 2.0]),
    },
)
PATHS = {
    "json.a": ("json", "a"),
    "json['in'].b": ("json", "in", "b"),
    "dict.a": ("dict", "a"),
    "cls": ("cls",),
    "score": ("score",),
}
OPERATORS = {"<": operator.lt, ">=": operator.ge, "=": operator.eq, "<>": operator.ne}
TESTS = st.tuples(
    st.sampled_from(list(PATHS)), st.sampled_from([*OPERATORS, "IS NULL"]), NUMBERS.filter(bool)
)


def stored(sample):
    encoders = {"json": lambda value: json.dumps(value).encode(), "cls": lambda value: b"%d" % value}
    return {name: encoders.get(name, lambda value: value)(value) for name, value in sample.items()}


def holds(sample, name, sign, number):
    value = sample
    for key in PATHS[name]:
        value = (value or {}).get(key)
    if sign == "IS NULL":
        return value is None
    return value is not None and OPERATORS[sign](value, number)


@settings(max_examples=30)
@given(st.lists(SAMPLES, max_size=14), st.lists(TESTS, min_size=1, max_size=2), st.booleans(), st.data())
def test_where_chooses_what_plain_python_does(
    small_batches, tiny_thresholds, samples, tests, needs_all, data
):
    document = {"a": 0.5, "in": {"b": 1}}
    samples = [*samples, {"json": document, "dict": document, "cls": 1, "score": 0.5}]
    model = {f"s{n}": dict(sample) for n, sample in enumerate(samples)}
    url = cs.MemoryStorage()
    build(url, [{"__key__": key} | stored(sample) for key, sample in model.items()])
    with cs.edit(url) as writer:
        for key in list(model)[:-1]:
            edit = data.draw(st.sampled_from(["keep", "keep", "delete", "update"]))
            if edit == "delete":
                writer.delete(key)
                del model[key]
            elif edit == "update":
                values = data.draw(SAMPLES)
                writer.update(key, stored(values))
                model[key] |= values
    ds = cs.open(url)
    ids = st.lists(st.sampled_from(list(model)))
    view = data.draw(st.sampled_from([ds, ds[::-1], ds[:-1]]) | ids.map(ds.subset))
    terms = [f"{name} IS NULL" if sign == "IS NULL" else f"{name} {sign} ?" for name, sign, _ in tests]
    parameters = [number for _, sign, number in tests if sign != "IS NULL"]
    combine = all if needs_all else any
    expected = [key for key in keys(view) if combine(holds(model[key], *test) for test in tests)]
    assert keys(view.where((" AND " if needs_all else " OR ").join(terms), *parameters)) == expected


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        ("json.width >= 300 AND txt ILIKE '%dog%'", [3, 5]),
        ("CLS = 1 -- a comment", [1, 4]),
        ("samples.json.exif.iso = 2;", [2]),
        ("txt.upper() = 'A DOG'", [1, 3, 5]),
        ("len(json.tags) = 2", [2]),
        ("(json ->> 'width')::INT = 100", [1]),
        ('"meta.json"."two words" = 4', [4]),
        ("jpg IS NULL", [5]),
        ("__key__ IN ('000002', '2')", [2]),
        ("score > (SELECT avg(score) FROM samples)", [3, 4, 5]),
        ("__key__ IN (SELECT min(s.__key__) FROM samples s GROUP BY s.cls)", [0, 1, 2]),
        ("NULL", []),
        ("1 = 1", [0, 1, 2, 3, 4, 5]),
    ],
)
def test_the_ways_to_name_a_column(small_batches, photos, condition, expected):
    assert keys(photos.where(condition)) == [f"{n:06d}" for n in expected]


def test_a_view_keeps_its_form_and_may_be_chosen_by_fields_that_it_does_not_show(photos):
    view = photos.select("txt").decode().where("txt = ? AND cls = ?", "it's a cat", np.int64(2))
    assert list(view) == [{"__key__": "000002", "txt": "it's a cat"}]
    assert len(photos[:0].where("json.width > 1")) == 0


def test_a_number_keeps_its_own_type(small_batches):
    numbers = documents([{"x": 1}] * 8 + [{"x": 1.25}])
    assert keys(numbers.where("json.x > 1")) == ["s8"]
    assert len(numbers.where("json.x::VARCHAR = '1'")) == 8
    assert keys(documents([{}] * 8 + [{"late": "a"}]).where("json.late = 'a'")) == ["s8"]
    for large in (2**53, 2**63, 2**70):
        ds = documents([{"x": large + 1}, {"x": large}, {"x": 0.5}, {"x": -1}, {"x": 10**400}])
        assert keys(ds.where("json.x = ?", large)) == ["s1"]
        assert keys(ds.where("json.x > 0.75")) == ["s0", "s1", "s4"]
    assert keys(documents([{"x": 1}] * 8 + [{}]).where("json.x IS NULL")) == ["s8"]
    assert len(documents([{"x": None}]).where("json.x IS NULL")) == 1


def test_nan_passes_no_comparison():
    ds = documents([{"x": math.nan}, {"x": 0.95}, {"x": 0.1}])
    assert keys(ds.where("json.x > 0.9")) == ["s1"]
    assert keys(ds.where("isnan(json.x)")) == ["s0"]
    typed = build(cs.MemoryStorage(), [{"__key__": "a", "x": math.nan}, {"__key__": "b", "x": 1.0}])
    assert keys(typed.where("x > 0.9")) == ["b"]
    assert keys(typed.where("NOT isinf(x) AND x > 0.9")) == ["b"]
    assert keys(typed.where("isnan(x)")) == ["a"]
    assert keys(ds.where("NOT isinf(json.x) AND json.x > 0.9")) == ["s1"]
    assert keys(documents([{"w": 0, "h": 0}, {"w": 4, "h": 1}]).where("json.w / json.h > 2")) == ["s1"]
    with sql.query(selection_of(typed), "SELECT x > 0.9, isnan(x) FROM samples") as result:
        assert result.read_all().to_pydict() == {"(x > 0.9)": [None, True], "isnan(x)": [True, False]}


@pytest.mark.parametrize(
    ("condition", "message"),
    [
        ("scor > 1", "no column 'scor'. Did you mean score"),
        ("scor > 1 AND json.width > 1", "no column 'scor'. Did you mean score"),
        ("json.widht > 1", "No sample has json.widht. Did you mean json.width"),
        ("json.exif.ISO > 1", "Did you mean json.exif.iso"),
        ("json.zzz > 1", "The keys of json are: width, exif, tags"),
        ("width > 1", "Did you mean json.width"),
        ("jsn.width > 1", "Did you mean json"),
        ("meta.json.x > 1", 'Did you mean "meta.json".x'),
        ('txt = "zebra"', "single quotes"),
        ("cls >", "not valid SQL"),
        ("cls = 1 LIMIT 1", "only what follows WHERE"),
        ("cls = 1 UNION SELECT 99", "only what follows WHERE"),
        ("cls = 1; SELECT 1", "one statement"),
        ("cls = ?", "parameter"),
        ("nothing(json.width)", "nothing"),
        ("txt > 5", "VARCHAR"),
        (" ", "A condition is SQL"),
    ],
)
def test_a_wrong_condition_says_what_is_wrong(photos, condition, message):
    with pytest.raises((cs.UsageError, cs.UnknownKeyError), match=message):
        photos.where(condition)


def test_names_that_differ_only_in_case_are_not_confused():
    ds = documents([{"a": 1, "A": 2}, {"a": 2, "A": 1}])
    assert keys(ds.where("json.A = 1")) == ["s1"]
    assert keys(ds.where("json.a < json.A")) == ["s0"]
    with pytest.raises(cs.UsageError, match="differ only in case"):
        ds.where("json.a < (SELECT max(json.A) FROM samples)")


@pytest.mark.parametrize("broken", [b'{"x": 1', b"", b'{"x": 1} {"x": 2}', b'{"x": {}', b'{"x": 1,}'])
@pytest.mark.parametrize("condition", ["json.x = 1", "json.x = (SELECT max(json.x) FROM samples)"])
def test_broken_json_names_its_sample(broken, condition):
    samples = [{"__key__": "good", "json": b'{"x": 1}'}, {"__key__": "bad", "json": broken}]
    ds = build(cs.MemoryStorage(), samples)
    with pytest.raises(cs.DecodeError, match=r"'json' of sample 'bad'.*json_valid\(json\) AND"):
        ds.where(condition)
    assert keys(ds.where(f"json_valid(json) AND {condition}")) == ["good"]
    assert keys(ds.where("json_valid(json)").where(condition)) == ["good"]
    assert keys(ds.where("NOT json_valid(json)")) == ["bad"]


@pytest.mark.parametrize("workers", [1, 4])
def test_the_error_is_that_of_the_first_sample_with_any_workers(small_batches, workers):
    samples = [{"__key__": f"s{n}", "json": b'{"x": "1"}' if n < 31 else b"{"} for n in range(64)]
    with pytest.raises(cs.DecodeError, match="'s31'"):
        build(cs.MemoryStorage(), samples).where("json.x = '1'", workers=workers)
    samples[17]["json"] = b'{"x": "2"}'
    with pytest.raises(cs.UsageError, match="too soon"):
        condition = "CASE WHEN json.x = '2' THEN error('too soon') ELSE true END"
        build(cs.MemoryStorage(), samples).where(condition, workers=workers)


def test_closing_an_engine_stops_the_statements_of_other_threads():
    engine = Engine()
    started = threading.Event()

    def no_parameters():
        started.set()
        yield from ()

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(
            engine.run, "SELECT sum(hash(range)) FROM range(1000000000000)", no_parameters()
        )
        assert started.wait(60)
        engine.close()
        assert "interrupt" in str(running.exception()).lower()
    with pytest.raises(duckdb.ConnectionException):
        engine.run("SELECT 1", ())


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="it sends a signal")
@pytest.mark.parametrize("workers", [1, 3])
def test_ctrl_c_ends_a_condition_and_its_threads(workers):
    code = f"""
import os, signal, threading, chunkstore as cs
from chunkstore.tables import streams
streams._DECODED_BATCH_ROWS = 4
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.alarm(50)
storage = cs.MemoryStorage()
with cs.create(storage) as writer:
    writer.extend(dict(json=[b'{{"x": 1}}'] * 99))
ds = cs.open(storage)
ds.where("json.x % 2 = 0")
try:
    threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
    ds.where("EXISTS (FROM range(1000000000000) WHERE hash(range + json.x) = 1)", workers={workers})
except KeyboardInterrupt:
    print("stopped")
"""
    done = run_python(code)
    assert (done.stdout.strip(), done.returncode) == ("stopped", 0)


def test_the_scanner_is_compiled_with_the_reader():
    assert can_scan() == (FORM == COMPILED)


def test_one_batch_starts_no_thread(photos, monkeypatch):
    monkeypatch.setattr(threading.Thread, "start", lambda self: pytest.fail("a thread was started"))
    assert len(photos.where("json IS NOT NULL", workers=4))


@pytest.mark.slow
def test_threads_serve_a_script_with_no_guard_and_its_forked_daemons():
    code = """
import multiprocessing, chunkstore as cs
from chunkstore.tables import streams
streams._DECODED_BATCH_ROWS = 4
storage = cs.MemoryStorage()
with cs.create(storage) as writer:
    writer.extend({"json": [b'{"x": %d}' % n for n in range(99)]})
def count(_=None):
    return len(cs.open(storage).where("json.x % 3 = 0", workers=3))
print(count())
if "fork" in multiprocessing.get_all_start_methods():
    with multiprocessing.get_context("fork").Pool(2) as pool:
        assert pool.map_async(count, range(4)).get(60) == [33] * 4
"""
    assert run_python(code).stdout.strip() == "33"


def test_ranges_are_exact_across_segments_deletions_and_updates(small_batches, monkeypatch):
    monkeypatch.setattr(streams, "_NUMBERS_BYTES", 8 * 7)
    storage = cs.MemoryStorage()
    with cs.create(storage) as writer:
        for n in range(50):
            writer.append({"__key__": f"s{n}", "n": n, "json": b'{"n": %d}' % n})
            if n % 10 == 9:
                writer.commit()
        writer.delete("s12")
        writer.update("s33", {"n": 0, "json": b'{"n": 0}'})
    ds = cs.open(storage)
    for view in (ds, ds[3:47], ds[::-1], ds[::2]):
        expected = [sample["__key__"] for sample in view if sample["n"] % 4 == 0]
        for condition in ("n % 4 = 0", "json.n % 4 = 0"):
            assert keys(view.where(condition, workers=3)) == expected


def test_values_as_people_save_them_are_read_as_decode_reads_them():
    sample = {"json": b'\xef\xbb\xbf{"x": 1}\r\n', "cls": b" 7\n", "txt": b"\xef\xbb\xbfhi"}
    ds = build(cs.MemoryStorage(), [sample, {"json": b"[1]", "cls": b"-1", "txt": b""}])
    assert len(ds.where("json.x = 1 AND cls = 7 AND txt = 'hi'")) == 1


def test_a_condition_reads_only_the_fields_that_it_names(s3_proxy):
    rng = np.random.default_rng(0)
    samples = [{"jpg": rng.bytes(20_000), "txt": b"x" * 5000, "json": b'{"w": %d}' % n} for n in range(200)]
    build(s3_proxy.url, samples)
    ds = cs.open(s3_proxy.url, cache_dir=None)
    s3_proxy.reset()
    assert len(ds.where("json.w < 50 AND jpg IS NOT NULL")) == 50
    assert 1000 < s3_proxy.stats().bytes_down < 20_000


def test_a_condition_reaches_no_file_network_or_extension(photos, tmp_path):
    (tmp_path / "private.csv").write_text("a\n1\n")
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"http://127.0.0.1:{server.getsockname()[1]}"
        for condition in [
            f"EXISTS (FROM read_text('{tmp_path}/private.csv'))",
            f"EXISTS (FROM '{tmp_path}/private.csv')",
            f"EXISTS (FROM glob('{tmp_path}/*'))",
            f"EXISTS (FROM '{address}/a.parquet')",
            f"true; COPY (SELECT 1) TO '{tmp_path}/written.csv'",
            f"true; INSTALL httpfs FROM '{address}'",
            "true; SET enable_external_access = true",
        ]:
            with pytest.raises(cs.UsageError):
                photos.where(condition)
        # The engine refuses these by itself, without the checks of the statement that come before it.
        engine = sql.Engine()
        for statement in [
            f"FROM read_text('{tmp_path}/private.csv')",
            f"FROM read_csv('{address}/a.csv')",
            f"COPY (SELECT 1) TO '{tmp_path}/written.csv'",
            f"ATTACH '{tmp_path}/written.db'",
            f"INSTALL httpfs FROM '{address}'",
            f"LOAD '{tmp_path}/private.duckdb_extension'",
            "SET enable_external_access = true",
        ]:
            with pytest.raises(sql.duckdb.Error, match=r"(?i)disabled|locked|extension"):
                engine.run(statement, [])
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    assert [path.name for path in tmp_path.iterdir()] == ["private.csv"]


def test_a_condition_and_its_errors_come_through_a_sandbox(photos):
    selection = selection_of(photos)
    with Sandbox() as sandbox:
        for text, count in [("Dog", 3), ("it's", 3), ("%", 0), ("') OR (true", 0)]:
            assert len(sql.where(selection, "contains(txt, ?)", [text], sandbox)) == count
        with pytest.raises(cs.UnknownKeyError, match="Did you mean score"):
            sql.where(selection, "scor > 1", (), sandbox)


ENDLESS = "(SELECT sum(hash(range)) FROM range(10000000000000)) > cls"


@pytest.mark.slow
def test_a_sandbox_bounds_time_and_memory_and_can_be_cancelled(photos):
    selection = selection_of(photos)
    with Sandbox(seconds=2) as sandbox, pytest.raises(cs.UsageError, match="more than 2 seconds"):
        sql.where(selection, ENDLESS, (), sandbox)
    with Sandbox(memory=200 << 20) as sandbox, pytest.raises(cs.UsageError, match="200 MiB"):
        sql.where(selection, "length(repeat(txt, 50000000)) > 0", (), sandbox)
    with Sandbox() as sandbox, pytest.raises(cs.UsageError, match="cancelled"):
        threading.Timer(1, sandbox.cancel).start()
        sql.where(selection, ENDLESS, (), sandbox)


def test_without_the_extra_the_error_names_it():
    code = """
import sys
sys.modules["duckdb"] = sys.modules["pyarrow"] = None
import chunkstore as cs
url = cs.MemoryStorage()
cs.create(url).close()
cs.open(url).where("true")
"""
    assert "the extra 'sql'" in run_python(code).stderr


def test_a_nan_is_null_also_where_nothing_else_is_asked():
    ds = build(cs.MemoryStorage(), [{"__key__": "a", "score": math.nan}, {"__key__": "b", "score": 0.5}])
    assert keys(ds.where("score IS NULL")) == ["a"]
    assert keys(ds.where("score IS NOT NULL")) == ["b"]


def test_keys_that_differ_in_case_are_not_mixed_up_in_a_whole_object():
    ds = documents([{"W": 1, "w": 2}])
    assert keys(ds.where("json.w = 2")) == ["s0"]
    assert keys(ds.where("json.w = 2 AND json IS NOT NULL")) == ["s0"]
    assert keys(ds.where("json.w = 2 AND json IS NOT NULL AND EXISTS (FROM samples)")) == ["s0"]


def test_json_that_is_not_utf8_in_another_key_names_its_sample():
    ds = build(cs.MemoryStorage(), [{"__key__": "bad", "json": b'{"w": 1, "x": "\xff"}'}])
    with pytest.raises(cs.DecodeError, match="'bad'"):
        ds.where("json.w = 1")


def test_a_set_is_a_parameter():
    assert keys(documents([1, 2, 3]).where("__key__ IN ?", {"s2", "s0"})) == ["s0", "s2"]


def test_words_are_found_in_a_caption_inside_the_json():
    ds = documents([{"url": "red"}, None, {"caption": "A Red car"}, {"title": 7}, [1]])
    assert keys(search(ds, "red CAR", lambda: False).samples) == ["s2"]


def test_a_scan_of_numbers_is_exact_at_every_edge_and_checks_each_block(tmp_path):
    numbers = np.arange(20_000) + 0.5
    with cs.create(tmp_path / "ds") as writer:
        for part in np.split(numbers, [5000]):
            writer.extend({"__key__": list(map(str, part)), "x": part})
    ds = cs.open(tmp_path / "ds")
    for span in [slice(None), slice(1, 16_384), slice(4096, 8192), slice(4095, 12_289), slice(5, 9)]:
        assert np.array_equal(ds[span].to_arrow(["x"]).read_all()["x"], numbers[span])
    value = numbers[9000].tobytes()
    (chunk,) = [path for path in tmp_path.rglob("*") if path.is_file() and value in path.read_bytes()]
    chunk.chmod(0o600)
    chunk.write_bytes(chunk.read_bytes().replace(value, bytes(8)))
    with pytest.raises(cs.CorruptionError, match="checksum"):
        cs.open(tmp_path / "ds").where("x > 0")


def test_a_long_run_of_documents_is_exact_at_every_edge_and_checks_each_block(tmp_path):
    with cs.create(tmp_path) as writer:
        writer.extend({"json": [b'{"n": %d, "pad": "%b"}' % (n, b"x" * (n % 90)) for n in range(9000)]})
    for start, stop in ((0, 9000), (1, 8193), (4095, 8999)):
        ds = cs.open(tmp_path)[start:stop]
        chosen = ds.where("json.n % 4096 IN (0, 1, 4095) OR json.n > 8997").field("json").values()
        expected = [n for n in range(start, stop) if n % 4096 in (0, 1, 4095) or n > 8997]
        assert [json.loads(own)["n"] for own in chosen] == expected
    path = max((own for own in tmp_path.rglob("*") if own.is_file()), key=lambda own: own.stat().st_size)
    whole = path.read_bytes()
    path.chmod(0o600)
    for number in (1, 4095, 4096, 8998):
        path.write_bytes(whole.replace(b'{"n": %d,' % number, b'{"m": %d,' % number))
        with pytest.raises(cs.CorruptionError, match="checksum"):
            cs.open(tmp_path)[1:8999].where("json.n = 0")


def test_a_field_may_be_named_with_its_schema_and_table():
    samples = [{"cls": n, "json": {"lang": lang}} for n, lang in enumerate(["en", "fr", False])]
    ds = build(cs.MemoryStorage(), samples)
    assert ds.where("main.samples.cls > 0").field("cls").values() == [1, 2]
    assert ds.where("main.samples.json.lang != 'en'").field("cls").values() == [1]
