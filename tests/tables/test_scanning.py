"""The compiled scanner gives up, or finds what `json.loads` does. It takes nothing that is broken."""

import json
import random
import struct

import pyarrow as pa
import pytest

import chunkstore as cs
from chunkstore.tables import scanning, streams
from chunkstore.tables.buffers import StoredValues
from chunkstore.tables.documents import QUICK_ERRORS
from tests.support import build

pytestmark = pytest.mark.skipif(not scanning.can_scan(), reason="the scanner is not compiled")

PATHS = [(), ("a",), ("a", "b"), ("b",), ("",), ("é",)]
KEYS = ["a", "b", "ab", "", "é", "a longer key than one stride"]
SCALARS = [
    *(None, True, False, 0, -1, 10**18 - 1, -(10**18), 2**63, 10**40, 0.5, -0.0, 1e300, 5e-324),
    *("", "a", "é😀", 'a"b\\', "\n", "\ud83d", "x" * 15, "x" * 16, "é" * 40, "{}", "\x7f"),
]
PIECES = [*(bytes([own]) for own in b'{}[]",:\\ \n\t\x0c\x00\x1f\x80\xc3-+.eE01ua!#'), b"", b"NaN", b"\\u00"]


def scan(documents, paths=PATHS):
    places = range(len(documents))
    # A slice, so that there are bytes on both sides which must not count.
    values = pa.array([b'{"a":', *documents, b'"}1' * 9], pa.large_binary())[1:-1]
    return scanning.scan(StoredValues(values, places, places), paths)


def at(value, path):
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def agrees(documents):
    """Whether the scanner took them. If so, each way to their values is exact."""
    found = scan(documents)
    for path, part in (found or {}).items():
        expected = [at(json.loads(document), path) for document in documents]
        assert part.presence().to_pylist() == [None if own is None else True for own in expected]
        if part.array() is not None:
            assert repr(part.array().to_pylist()) == repr(expected)
        try:
            values = part.values()
        except QUICK_ERRORS:
            continue
        assert repr(values) == repr(expected)
    return found is not None


def any_value(rng, depth=0):
    kind = rng.random() + depth / 3
    if kind < 0.8:
        return {key: any_value(rng, depth + 1) for key in rng.sample(KEYS, rng.randrange(4))}
    if kind < 0.9:
        return [any_value(rng, depth + 1) for _ in range(rng.randrange(3))]
    return rng.choice(SCALARS)


def any_document(rng):
    text = json.dumps(any_value(rng), ensure_ascii=rng.random() < 0.3, indent=rng.choice([None, 1]))
    return text.encode(errors="backslashreplace")


@pytest.mark.parametrize("rounds", [300, pytest.param(5000, marks=pytest.mark.slow)])
def test_whole_and_damaged_documents(rounds):
    rng = random.Random(rounds)
    taken = 0
    for _ in range(rounds):
        documents = [any_document(rng) for _ in range(rng.randint(1, 3))]
        taken += agrees(documents)
        for _ in range(4):
            whole = documents[0]
            cut = rng.randrange(len(whole) + 1)
            rest = whole[cut + rng.choice([0, 1, 1, len(whole)]) :]
            agrees([whole[:cut] + rng.choice(PIECES) + rest, *documents[1:]])
    assert taken > rounds / 2


@pytest.mark.parametrize(
    "value",
    rb"""01 -01 - +1 1. .5 1e 1e+ 1.e1 0x1 NaN -Infinity tru nul falsE [1,] [,1] [1} {"a":1,} {"a"} {a:1} {,}
    "\x" "\u12" "\u12g4" "\ud83d" "\ude00" "\ud83d\u0041" "a 'a' 1,"a":2 1,"\u0061":2 1}{""".split(),
    ids=bytes.decode,
)
def test_it_gives_up_on_what_is_not_strict_or_names_a_key_in_two_ways(value):
    assert scan([b'{"a":%b}' % value]) is None


def test_it_gives_up_on_what_python_may_refuse_and_on_halves_of_documents():
    for documents in ([b"[" * 9999 + b"]" * 9999], [b"1" * 700], [b"{}", b""], [b" "], [b'{"a":', b"1}"]):
        assert scan(documents) is None


def test_each_byte_at_each_place_in_a_text():
    for byte in range(256):
        for place in (0, 7, 8, 15, 16, 33):
            document = b'{"c":"%b%c%b"}' % (b"x" * place, byte, b"x" * (33 - place))
            assert (scan([document]) is not None) == (32 <= byte < 128 and byte not in b'"\\')


def test_fractions_are_rounded_as_python_rounds_them():
    rng = random.Random(0)
    floats = [struct.unpack("d", struct.pack("Q", rng.getrandbits(62)))[0] for _ in range(1000)]
    assert agrees([b'{"a":%.*e}' % (rng.randrange(30), own) for own in floats])
    for text in (b"1e999", b"-1e999", b"1e-999", b"-0", b"-0e0", b"9007199254740993.0", b"1E+2"):
        assert agrees([b'{"a":%b}' % text])


@pytest.mark.parametrize("rows", [1, 5])
def test_conditions_choose_the_same_without_it(monkeypatch, rows):
    monkeypatch.setattr(streams, "_DECODED_BATCH_ROWS", rows)
    rng = random.Random(rows)
    values = [{"a": own, "b": rng.choice(SCALARS)} for own in [*SCALARS, [1], {"b": 1}]][
        :: 3 if rows == 1 else 1
    ]
    samples = [{"json": json.dumps(own).encode()} for own in values]
    ds = build(cs.MemoryStorage(), [*samples, {"json": b'{"a": {"b": 2}}'}, {"txt": b""}])
    conditions = [
        "json.a > 0",
        "json.a >= 'a'",
        "json.a",
        "json.a IS NULL",
        "json.a = json.b",
        "json.a[1] = 1",
    ]
    conditions += ["json.a.b = 2 OR json.a = 0", "json->>'a' = 'a'", "json_valid(json) AND json.b < 1"]
    chosen = [list(ds.where(condition).keys()) for condition in conditions]
    monkeypatch.setattr(scanning, "scanner", None)
    assert chosen == [list(ds.where(condition).keys()) for condition in conditions]
