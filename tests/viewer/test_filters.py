"""The filter box: words, conditions and labels."""

import codecs
import gzip
import http.client
import threading
from urllib.parse import urlencode

import msgpack
import numpy as np
import pytest

import chunkstore as cs
from chunkstore.api.dataset import selection_of
from chunkstore.viewer import filters
from tests.viewer.pages import ask, serving, stored


def ids_with(ds, words):
    return list(filters.search(ds, words, lambda: False).samples.keys())


def test_words_are_found_beside_values_that_are_broken_or_odd():
    dogs = {
        "plain": {"txt": b"A DOG"},
        "latin-1": {"txt": b"caf\xe9 dog"},
        "beside broken": {"txt": b"dog", "json": b"{oops"},
        "other case": {"Txt": "dog"},
        "escaped": {"json": rb'{"caption": "\u0064og"}'},
        "lenient": {"json": codecs.BOM_UTF8 + b'{"title": "dog", "text": 3, "x": NaN}'},
        "zipped": {"txt.gz": gzip.compress(b"dog")},
        "packed": {"mp": msgpack.packb({"caption": "dog"})},
        "dict": {"meta": {"prompt": "dog"}},
        "hotdog": {},
    }
    others = {
        "broken": {"json": b'{"caption": "dog', "txt.gz": b"dog", "mp": b"\xc1"},
        "list": {"json": b"[1]"},
        "other key": {"json": b'{"url": "dog"}'},
    }
    ds = cs.open(stored(*({"__key__": key} | sample for key, sample in (others | dogs).items())))
    assert ids_with(ds, "Dog") == list(dogs)
    assert ids_with(ds[::-1], "dog p") == ["packed", "zipped", "escaped", "plain"]
    assert ids_with(ds, "100%") == []
    assert ids_with(ds, "“hot dog”") == ids_with(ds, '"hot" dog') == ["hotdog"]


def test_words_are_found_in_captions_that_are_lists_objects_or_numbers():
    documents = {
        "list": b'{"caption": ["a cat", "a dog"]}',
        "object": b'{"text": {"en": "a dog"}, "title": null}',
        "number": b'{"title": 1984}',
    }
    ds = cs.open(stored(*({"__key__": key, "json": document} for key, document in documents.items())))
    assert ids_with(ds, "dog") == ["list", "object"]
    assert ids_with(ds, "1984") == ["number"]
    assert ids_with(ds, "none") == []


def test_a_search_for_words_stops_when_nobody_waits():
    with pytest.raises(cs.UsageError, match="cancelled"):
        filters.search(cs.open(stored({"txt": "a"})), "a", lambda: True)


@pytest.mark.parametrize(
    ("text", "is_condition"),
    [
        *(
            (text, True)
            for text in ["cls = 3", "widht>3", "txtt like '%a%'", "cls in (1, 2)", "ok", "NOT ok"]
        ),
        *((text, True) for text in ["cls between 1 and 3", "json.nsfw", "txt is null", "contains(txt, 'a')"]),
        *((text, False) for text in ["a dog in the park", "cats and dogs", "txt", "born in 1990", "it's"]),
        *((text, False) for text in ['"e = mc2"', "“e = mc2”", "i like dogs", "100%", "paris (france)"]),
    ],
)
def test_a_condition_is_told_from_words(text, is_condition):
    ds = cs.open(stored({"cls": 1, "txt": "a", "ok": True, "json": b"{}"}))
    assert filters.is_condition(selection_of(ds), text) == is_condition


@pytest.mark.parametrize(
    "labels",
    [
        (b"3", b"4"),
        ("it's é", "x' OR '1' = '1"),
        (0.1, 0.1 + 1e-16),
        (np.float32(0.1), np.float32(1)),
        (True, False),
    ],
    ids=str,
)
def test_a_label_gives_the_condition_that_chooses_it(labels):
    pytest.importorskip("duckdb")
    for name in ("cls", "my.label"):
        store = stored(*({"__key__": str(n), name: label} for n, label in enumerate(labels)))
        with serving(store) as server:
            conditions = [card["label_filter"] for card in ask(server, "page", start=0, count=2)]
        assert [list(cs.open(store).where(condition).keys()) for condition in conditions] == [["0"], ["1"]]


def test_a_filter_reaches_no_file(tmp_path):
    pytest.importorskip("duckdb")
    (tmp_path / "secret.txt").write_text("a")
    with serving(stored({"txt": "a"})) as server:
        assert "error" in ask(
            server, "filter", text=f"txt IN (SELECT content FROM read_text('{tmp_path}/secret.txt'))"
        )
        assert "at most 4,000" in ask(server, "filter", text="a" * 5000)["error"]


def test_a_filter_stops_when_the_browser_hangs_up(monkeypatch):
    sandbox = pytest.importorskip("chunkstore.tables.sandbox")
    ended = threading.Event()
    close = sandbox.Sandbox.close
    monkeypatch.setattr(sandbox.Sandbox, "close", lambda self: (close(self), ended.set()))
    with serving(stored({"n": 1})) as server:
        endless = "n < (SELECT sum(hash(range)) FROM range(1000000000000))"
        parameters = {"dataset": ask(server, "dataset")["token"], "text": endless}
        connection = http.client.HTTPConnection(*server.server_address)
        connection.request("GET", f"/api/filter?{urlencode(parameters)}")
        assert not ended.wait(1)
        connection.close()
        assert ended.wait(30)
