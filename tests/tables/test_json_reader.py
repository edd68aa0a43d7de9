"""Arrow's JSON reader and msgspec give what the general decoder gives, and take nothing that it refuses."""

import json
import os
import random

import numpy as np
import pyarrow as pa
import pytest

import chunkstore as cs
from chunkstore.api.dataset import selection_of
from chunkstore.tables import json_reader, streams
from chunkstore.tables.buffers import StoredValues
from chunkstore.tables.documents import DocumentColumn
from chunkstore.tables.settling import Settled
from tests.support import build, run_python

needs_reader = pytest.mark.skipif(not json_reader._is_strict(), reason="this pyarrow's reader is not used")

INTEGERS = ["0", "-0", "7", "-512", str(2**53), str(-(2**53))]
LARGE = [str(n) for n in (2**53 + 1, 2**63 - 1, -(2**63), 2**63, -(2**63) - 1, 2**64 - 1, 2**64 + 5, 10**120)]
FLOATS = ["0.1", "-0.0", "1e2", "1E+2", "2.5e-3", "1e999", "-1e999", "1e-999", "4.9e-324", "NaN", "Infinity"]
FLOATS += [
    "-Infinity",
    "0.1000000000000000055511151231257827",
    "9007199254740993.0",
    "2e308",
]
TEXTS = ['""', '"a"', '"2020-01-01"', '"é😀 and a longer tail"', r'"a \"long\" one\\"', r'"\u00e9\n\/\u0000"']
TEXTS += [r'"\ud83d\ude00"', r'"\ud83d"', '"}{,\x7f"', '"1234567"', '"12345678"', '"null"']
FAMILIES = [INTEGERS, INTEGERS + LARGE, FLOATS, INTEGERS + FLOATS, LARGE + FLOATS, TEXTS, ["true", "false"]]
KEYS = ['"a"', '"b"', '"c"'] * 12 + ['"A"', '""', '"é"', r'"\u0061"', '"\x7f"']
SPACES = ["", "", "", " ", " ", "\n\t\r "]
BROKEN = [b"", b" ", b"{", b'{"a":1,}', b'{"a":[1,]}', b'{"a":1}{"a":1}', b'{"b":"\xff"}', b'{"b":-NaN}']
BROKEN += [b'{"c":nul}', b'{"c":01}', b'{"a":"}', b'{"\\u006":1}', b"{}\x0c"]
UNUSUAL = [b"null", b"[1]", b"3", b'\xef\xbb\xbf{"a":1}', b'{"b":' + b"[" * 70 + b"]" * 70 + b"}"]
UNUSUAL += [json.dumps(dict.fromkeys(map(str, range(101)), 1)).encode(), '{"a":2}'.encode("utf-16")]
PATHS = [[()], [()], [()], [()], [("a",)], [("a",), ("b",)], [("a", "b"), ("a", "c"), ("c",)]]


def maker(rng, depth=0):
    """A function that gives JSON text, mostly of one shape."""
    shape = rng.random() if depth else 0
    if depth > 2 or shape > 0.45:
        family = rng.choice(FAMILIES)
        family = rng.sample(family, min(len(family), 4))
        return lambda: rng.choice([*family, "null"])
    if shape > 0.35:
        item = maker(rng, depth + 1)
        return lambda: "[" + ",".join(rng.choice(SPACES) + item() for _ in range(rng.randrange(3))) + "]"
    if shape > 0.25:
        options = [maker(rng, depth + 1), maker(rng, depth + 1), lambda: "null"]
        return lambda: rng.choice(options)()
    members = [(rng.choice(KEYS), maker(rng, depth + 1)) for _ in range(4)]

    def make_object():
        space = rng.choice(SPACES)
        chosen = rng.sample(members, rng.randrange(5))
        inside = ",".join(space.join(["", key, ":", make(), ""]) for key, make in chosen)
        return f"{space}{{{inside}{space}}}{space}"

    return make_object


def read_objects(documents, arrow_type):
    places = np.arange(len(documents))
    lines = json_reader.as_lines(StoredValues(pa.array(documents, pa.large_binary()), places, places))
    return lines and json_reader.read_objects(lines, arrow_type)


def outcome(snapshot, paths, batches):
    column = DocumentColumn(snapshot, snapshot.manifest.fields["json"], paths)
    column.stand_ins = []
    found = []
    for positions in batches:
        try:
            array = column.read(positions)
        except cs.DecodeError as error:
            found.append(str(error))
            continue
        array.validate(full=True)
        # As text, NaN equals itself and -0.0 differs from 0.0.
        found.append((array.type, repr(array.to_pylist()), column._types()))
    return found, bool(column.stand_ins)


@pytest.mark.parametrize("rounds", [40, pytest.param(600, marks=pytest.mark.slow)])
def test_columns_agree_with_the_general_decoder(rounds, monkeypatch):
    rng = random.Random(rounds)
    documents = []
    for _ in range(rounds):
        make = maker(rng)
        # The first batch has enough to settle most types, so that Arrow's reader gets its turn.
        own = [make().encode() for _ in range(20)]
        if rng.random() < 0.2:
            own[rng.randrange(12, 20)] = rng.choice(BROKEN + UNUSUAL)
        documents += own
    samples = [{"__key__": str(n), "json": document} for n, document in enumerate(documents)]
    snapshot = selection_of(build(cs.MemoryStorage(), samples)).snapshot
    for first in range(0, len(documents), 20):
        paths = rng.choice(PATHS)
        batches = np.split(np.arange(first, first + 20), [12, 13, 14, 17])
        quick = outcome(snapshot, paths, batches)
        with monkeypatch.context() as patch:
            patch.setattr(DocumentColumn, "_renew_readable_type", lambda _: None)
            patch.setattr(DocumentColumn, "_quick_decoder", lambda *_: None)
            assert quick == outcome(snapshot, paths, batches), documents[first : first + 20]


@needs_reader
@pytest.mark.parametrize("rounds", [40, pytest.param(1000, marks=pytest.mark.slow)])
def test_arrow_takes_a_mangled_document_only_if_it_is_json(rounds):
    rng = random.Random(rounds)
    letters = b'{}[]",:\\ \n\x00\x1f\x0c\x80\xff001-+.eEuNn/'
    taken = 0
    for _ in range(rounds):
        whole = maker(rng)().encode()
        settled = Settled()
        settled.add([json.loads(whole)])
        arrow_type = json_reader.readable_type(settled)
        for _ in range(30 if arrow_type else 0):
            document = bytearray(whole)
            place = rng.randrange(len(document))
            document[place : place + rng.randrange(2)] = rng.choices(letters, k=rng.randrange(2))
            objects = read_objects([b"{}", bytes(document), b"{}"], arrow_type)
            if objects is not None:
                assert objects[1:2] == pa.array([json.loads(document)], arrow_type), document
                taken += 1
    assert taken > rounds


@needs_reader
def test_floats_are_rounded_as_python_rounds_them():
    rng = random.Random(0)
    texts = [f"{rng.randrange(10)}.{rng.getrandbits(70)}e{rng.randrange(-330, 14)}" for _ in range(2000)]
    documents = [b'{\n "a": %b\n}\n' % text.encode() for text in texts]
    objects = read_objects(documents, pa.struct([("a", pa.float64())]))
    assert objects.field("a").to_pylist() == list(map(float, texts))


@pytest.mark.parametrize(
    ("late", "expected"), [([0.5], pa.float64()), ([2**53 + 1, 1, 0.5], pa.string()), (["x"], pa.string())]
)
def test_a_type_may_widen_while_later_batches_are_being_parsed(late, expected, monkeypatch):
    monkeypatch.setattr(streams, "_DECODED_BATCH_ROWS", 2)
    values = [*range(10), *late, *range(10)]
    samples = [{"__key__": str(n), "json": json.dumps({"a": own}).encode()} for n, own in enumerate(values)]
    ds = build(cs.MemoryStorage(), samples)
    column = ds.to_arrow(["json"]).read_all().flatten()["json.a"]
    assert column.type == expected
    assert column.to_pylist() == (list(map(json.dumps, values)) if expected == pa.string() else values)
    chosen = ds.where("TRY_CAST(json.a AS DOUBLE) = 9")
    assert list(chosen.keys()) == [str(n) for n, own in enumerate(values) if own == 9]


@needs_reader
def test_arrow_is_not_given_rows_whose_absent_keys_would_fill_memory():
    arrow_type = pa.struct([(str(n), pa.int64()) for n in range(1000)])
    assert read_objects([b"{}"] * 10, arrow_type) is not None
    assert read_objects([b"{}"] * 10_000, arrow_type) is None


WITHOUT_THREADS = """
import os, signal, threading
import chunkstore as cs
from chunkstore.tables import streams

streams._DECODED_BATCH_ROWS = 2
storage = cs.MemoryStorage()
with cs.create(storage) as writer:
    for n in range(40):
        writer.append({"__key__": str(n), "json": b'{"a": %d}' % n})
stream = cs.open(storage).to_arrow()
stream.read_next_batch()
stream.read_next_batch()

def finish():
    print(stream.read_all()["json"].to_pylist() == [{"a": n} for n in range(4, 40)], flush=True)

def finish_last():
    threading.main_thread().join()
    finish()

if os.fork() == 0:
    signal.alarm(20)
    finish()
    os._exit(0)
os.wait()
threading.Thread(target=finish_last).start()
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_stream_goes_on_in_a_forked_child_and_after_the_main_thread():
    result = run_python(WITHOUT_THREADS)
    assert result.stdout.split() == ["True", "True"], result.stderr
