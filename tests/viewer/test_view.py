"""The browser page, notebooks and pandas."""

import http.client
import io
import json
import shutil
import threading
import wave

import numpy as np
import pytest
from PIL import Image

import chunkstore as cs
from chunkstore.viewer.catalog import Catalog
from chunkstore.viewer.server import ViewServer
from tests.support import Watched, build

MARKUP = "<img src=x onerror=\"document.title='owned'\"><b>bold</b></script>"


def silence():
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(bytes(1600))
    return file.getvalue()


@pytest.fixture(scope="module")
def store():
    samples = [
        {
            "__key__": f"k{n}",
            "png": Image.new("RGB", (40, 30), (n, 0, 0)),
            "txt": f"caption {n}".encode(),
            "cls": b"%d" % n,
        }
        for n in range(130)
    ]
    samples[1] |= {"png": b"not an image"}
    samples[100] |= {
        "txt": MARKUP.encode(),
        "svg": b"<svg onload='alert(1)'/>",
        "html": MARKUP.encode(),
        MARKUP: 1,
    }
    samples[100] |= {
        "wav": silence(),
        "json": b'{"a": {"b": 1}}',
        "emb": np.arange(6, dtype="f4").reshape(2, 3),
    }
    samples[2]["__key__"] = MARKUP
    build(store := Watched(), samples, attrs={"note": MARKUP})
    with cs.edit(store, message=MARKUP) as writer:
        writer.delete("k129")
    cs.open(store)[5:8].save_view("three")
    return store


@pytest.fixture(scope="module")
def server(store):
    with ViewServer(Catalog(store)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def fetch(server, path, method="GET", **headers):
    connection = http.client.HTTPConnection(*server.server_address)
    connection.request(method, path, headers=headers)
    reply = connection.getresponse()
    body = reply.read()
    connection.close()
    return reply, body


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
    catalog, store.bytes_read = Catalog(store), 0
    with ViewServer(catalog) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        token = json.loads(fetch(server, "/api/dataset")[1])["token"]
        assert len(json.loads(fetch(server, f"/api/page?dataset={token}&start=150000&count=60")[1])) == 60
        server.shutdown()
    assert store.bytes_read < 100_000


@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
def test_in_a_browser(server):
    api = pytest.importorskip("playwright.sync_api")
    quiet = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with api.sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=quiet)
        page, asked, faults = browser.new_page(), [], []
        page.on("request", lambda request: asked.append(request.url))
        page.on("pageerror", faults.append)
        page.goto(server.url)
        api.expect(page.locator(".card")).to_have_count(60)
        api.expect(page.locator(".card img").first).to_have_js_property("naturalWidth", 40)
        api.expect(page.locator(".card").nth(1)).to_contain_text("Cannot")
        api.expect(page.locator(".card").nth(2)).to_contain_text(MARKUP)
        page.fill("#find-text", "k100")
        page.press("#find-text", "Enter")
        api.expect(page.locator("#sample-fields")).to_contain_text(MARKUP)
        api.expect(page.locator("#sample-fields")).to_contain_text("float32")
        api.expect(page.locator("#sample-fields audio")).to_have_count(1)
        assert page.locator("b:text-is('bold'), img[src=x]").count() == 0
        page.keyboard.press("Escape")
        page.click("#next")
        api.expect(page.locator(".card")).to_have_count(9)
        page.click("#version")
        page.locator("#version-list a").last.click()
        api.expect(page.locator(".card")).to_have_count(10)
        page.select_option("#view", "three")
        api.expect(page.locator(".card")).to_have_count(3)
        assert (page.title() != "owned", faults) == (True, [])
        assert all(url.startswith((server.url, "data:")) for url in asked)
        browser.close()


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
