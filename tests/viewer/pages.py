"""A server for a dataset, and ways to ask it things."""

import http.client
import io
import json
import threading
import wave
from contextlib import contextmanager
from urllib.parse import urlencode

import numpy as np
from PIL import Image

import chunkstore as cs
from chunkstore.viewer.server import ViewServer
from chunkstore.viewer.shelf import Shelf
from tests.support import Watched, build

MARKUP = "<img src=x onerror=\"document.title='owned'\"><b>bold</b></script>"


def silence():
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(bytes(1600))
    return file.getvalue()


def mixed_store():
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


@contextmanager
def serving(url):
    with ViewServer(Shelf(url)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def fetch(server, path, method="GET", **headers):
    connection = http.client.HTTPConnection(*server.server_address)
    connection.request(method, f"/{server.token}{path}", headers=headers)
    reply = connection.getresponse()
    body = reply.read()
    connection.close()
    return reply, body


def ask(server, route, **parameters):
    """A route's JSON, by default for the whole dataset."""
    if route != "dataset" and "dataset" not in parameters:
        parameters["dataset"] = ask(server, "dataset")["token"]
    return json.loads(fetch(server, f"/api/{route}?{urlencode(parameters)}")[1])


def ids_of(server, listed):
    return [card["id"] for card in ask(server, "page", dataset=listed["token"], start=0, count=200)]


def stored(*samples, **options):
    build(store := cs.MemoryStorage(), samples, **options)
    return store
