"""The filter box: words, conditions and labels."""

import codecs
import gzip
import http.client
import json
import threading
from urllib.parse import urlencode

import msgpack
import numpy as np
import pytest

import chunkstore as cs
from chunkstore.api.dataset import selection_of
from chunkstore.viewer import filters
from tests.viewer.pages import ask, ids_of, serving, stored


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
        "chat": {"json": b'{"messages": [{"role": "user", "content": "a dog?"}]}'},
        "hot_dog": {},
    }
    others = {
        "broken": {"json": b'{"caption": "dog', "txt.gz": b"dog", "mp": b"\xc1"},
        "list": {"json": b"[1]"},
        "other key": {"json": b'{"url": "dog"}'},
    }
    ds = cs.open(stored(*({"__key__": key} | sample for key, sample in (others | dogs).items())))
    assert ids_with(ds, "Dog") == list(dogs)
    assert ids_with(ds[::-1], "dog broken") == ["beside broken"]
    assert ids_with(ds, "100%") == []
    assert ids_with(ds, "“hot dog”") == ids_with(ds, '"hot" dog') == ["hot_dog"]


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
def test_a_label_narrows_to_just_its_samples(labels):
    for name in ("cls", "my.label"):
        store = stored(*({"__key__": str(n), name: label} for n, label in enumerate(labels)))
        with serving(store) as server:
            for card in ask(server, "page", start=0, count=2):
                found = ask(server, "narrow", narrow=json.dumps(card["label_narrow"]))
                assert ids_of(server, found) == [card["id"]]


def test_a_word_is_found_whole_but_inside_a_script_with_no_spaces():
    texts = [
        "a location",
        "cats",
        "A cat.",
        "cat_01",
        "我的cat很好",
        "一只黑猫在睡觉",
        "कमी",
        "कम है",
        "c++ code",
        "café",
    ]
    ds = cs.open(stored(*({"__key__": f"k{n}", "txt": text} for n, text in enumerate(texts))))
    found = {word: ids_with(ds, word) for word in ("cat", "黑猫", "कम", "c++", "caf")}
    assert found == {"cat": ["k2", "k3", "k4"], "黑猫": ["k5"], "कम": ["k7"], "c++": ["k8"], "caf": []}


@pytest.mark.parametrize("labels", [(0, 1, 7), (b"0", b"1\n", b"oops")])
def test_a_class_is_found_by_its_name(labels):
    samples = ({"__key__": f"k{n}", "cls": label} for n, label in enumerate(labels))
    ds = cs.open(stored(*samples, attrs={"classes": ["tabby cat", "golden_retriever"]}))
    assert (ids_with(ds, "cat"), ids_with(ds, "Golden retriever")) == (["k0"], ["k1"])


def test_a_condition_passes_over_what_cannot_be_decoded_and_names_it():
    pytest.importorskip("duckdb")
    samples = [(b'{"w": 1}', b"1"), (b'{"w": ', b"1"), (b'{"w": 5}', b"x"), (b'{"w": 9}', b"1")]
    store = stored(*({"__key__": f"k{n}", "json": doc, "cls": cls} for n, (doc, cls) in enumerate(samples)))
    with serving(store) as server:
        found = ask(server, "filter", text="json.w > 2 AND cls = 1")
        assert (ids_of(server, found), [own["id"] for own in found["named"]]) == (["k3"], ["k1", "k2"])


def test_the_first_matches_come_before_all_are_counted(monkeypatch):
    monkeypatch.setattr(filters, "FIRST_LOOK", 10)
    with serving(stored(*({"txt": "even" if n % 2 == 0 else f"odd {n}"} for n in range(40)))) as server:
        answers = [ask(server, "filter", text=text, first=3) for text in ("even", "39")]
    assert [(own["samples"], own["is_partial"]) for own in answers] == [(5, True), (1, False)]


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
        connection.request("GET", f"/{server.token}/api/filter?{urlencode(parameters)}")
        assert not ended.wait(1)
        connection.close()
        assert ended.wait(30)
