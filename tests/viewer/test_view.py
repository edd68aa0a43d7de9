"""The page's server, notebooks and pandas."""

import io
import json

import numpy as np
import pytest

import chunkstore as cs
from tests.support import Watched, build
from tests.viewer.pages import fetch, mixed_store, serving


@pytest.fixture(scope="module")
def store():
    return mixed_store()


@pytest.fixture(scope="module")
def server(store):
    with serving(store) as server:
        yield server


def test_the_server_is_read_only_and_answers_only_to_its_own_name(server):
    assert server.server_address[0] == "127.0.0.1"
    assert fetch(server, "/")[0].status == 200
    assert fetch(server, "/api/dataset", Host="example.test")[0].status == 403
    assert fetch(server, "/api/dataset", "POST")[0].status == 501
    assert fetch(server, "/../server.py")[0].status == 404


def test_stored_markup_is_never_served_as_a_document(server, store):
    token, names = json.loads(fetch(server, "/api/dataset")[1])["token"], cs.open(store).field_names
    for name in ("svg", "html"):
        for route in ("download", "media", "picture", "thumbnail"):
            reply, body = fetch(server, f"/{route}?dataset={token}&position=100&field={names.index(name)}")
            assert reply.headers["Content-Type"] in ("application/octet-stream", "application/json")
            assert (body == cs.open(store)[100][name]) == (route == "download")
    body = fetch(server, f"/download?dataset={token}&position=100&field={names.index('emb')}")[1]
    assert np.load(io.BytesIO(body)).tolist() == [[0, 1, 2], [3, 4, 5]]


def test_a_page_reads_only_what_it_shows():
    with cs.create(store := Watched()) as writer:
        writer.extend({"txt": [b"x" * 100] * 200_000})
    store.bytes_read = 0
    with serving(store) as server:
        token = json.loads(fetch(server, "/api/dataset")[1])["token"]
        assert len(json.loads(fetch(server, f"/api/page?dataset={token}&start=150000&count=60")[1])) == 60
    assert store.bytes_read < 100_000


def test_a_notebook_shows_thumbnails_and_escapes_text(store):
    html = cs.open(store).subset([0, 1, 2, 100])._repr_html_()
    assert html.count('<img src="data:image/') == html.count("<img") == 3
    assert ("&lt;img src=x" in html, "<b>bold" in html, "<svg" in html) == (True, False, False)
    assert "3 of 129 samples" in repr(cs.open(store)[:3])


def test_to_pandas_spreads_json_into_columns():
    samples = [
        {"__key__": "a", "cls": b"1", "json": b'{"size": {"w": 2}, "tags": [1]}'},
        {"__key__": "b", "json": b'{"size": {"w": 3}}'},
    ]
    frame = build(cs.MemoryStorage(), samples).to_pandas()
    assert (list(frame.index), list(frame.columns)) == (["a", "b"], ["cls", "json.size.w", "json.tags"])
    assert (frame["json.size.w"].tolist(), frame.loc["a", "cls"], frame["cls"].isna().tolist()) == (
        [2, 3],
        1,
        [False, True],
    )
    assert build(cs.MemoryStorage(), samples).to_pandas(["json"], flatten=False).loc["b", "json"] == {
        "size": {"w": 3}
    }
