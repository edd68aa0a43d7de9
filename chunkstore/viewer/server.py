"""The HTTP side of the page: loopback only, GET only, and stored bytes never served as a document."""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from importlib.resources import files
from itertools import chain
from socketserver import ThreadingTCPServer
from typing import Any
from urllib.parse import parse_qsl, quote

from chunkstore.api.dataset import Dataset
from chunkstore.display.previews import decode_failure, media_type, read_ids, read_previews
from chunkstore.display.text import printable, size_text
from chunkstore.display.thumbnails import render
from chunkstore.errors import DatasetNotFoundError, DecodeError, UnknownKeyError, UsageError
from chunkstore.viewer import samples
from chunkstore.viewer.catalog import Catalog, Choice
from chunkstore.viewer.downloads import Download, download_of

MAX_PAGE = 200
THUMBNAIL_SIDE = 360
PICTURE_SIDE = 2048

# Any port will do, so that a forwarded one works: it is the name that DNS rebinding changes.
_OWN_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?", re.IGNORECASE)
_RANGE = re.compile(r"bytes=(\d{1,20})-(\d{0,20})")
_STATIC_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "media-src 'self'; connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


@dataclass(frozen=True)
class Reply:
    media_type: str
    body: bytes | Download
    status: int = HTTPStatus.OK
    headers: dict[str, str] = field(default_factory=dict)


def _json(content: Any, status: int = HTTPStatus.OK) -> Reply:
    return Reply("application/json", json.dumps(content).encode(), status)


class Query:
    """A request's parameters, checked. Fields go by number, since a name need not survive a URL."""

    def __init__(self, catalog: Catalog, text: str) -> None:
        self.catalog = catalog
        self.values = dict(parse_qsl(text, errors="surrogateescape"))

    def number(self, name: str, end: int = 1 << 63) -> int:
        text = self.values.get(name, "")
        if not re.fullmatch(r"[0-9]{1,19}", text) or int(text) >= end:
            raise UsageError(f"There is no {name} {text!r}.")
        return int(text)

    def choice(self) -> Choice:
        version = self.number("version") if "version" in self.values else None
        return Choice(self.values.get("split"), version, self.values.get("view"))

    def dataset(self) -> Dataset:
        return self.catalog.opened(self.values.get("dataset", ""))

    def sample(self) -> tuple[Dataset, int]:
        ds = self.dataset()
        return ds, self.number("position", len(ds))

    def value(self) -> tuple[Dataset, int, str]:
        ds, position = self.sample()
        return ds, position, ds.field_names[self.number("field", len(ds.field_names))]


def _page(query: Query) -> Reply:
    ds, start = query.dataset(), query.number("start")
    return _json(samples.cards(ds, range(len(ds))[start : start + query.number("count", MAX_PAGE + 1)]))


def _picture(query: Query, side: int) -> Reply:
    ds, position, name = query.value()
    [preview] = read_previews(ds, name, [position])
    if preview is None:
        raise UnknownKeyError(f"This sample has no {name}.")
    if preview.kind == "error":
        raise DecodeError(preview.text)
    if preview.kind != "image":
        raise DecodeError(f"Cannot show {name} ({size_text(preview.size)}) as an image.")
    try:
        picture = render(preview.value, side)
    except Exception as error:  # Pillow raises all sorts.
        raise DecodeError(decode_failure(name, error)) from error
    # The address holds the dataset's token, so its content never changes.
    return Reply(*picture, headers={"Cache-Control": "private, max-age=3600"})


def _media(query: Query) -> Reply:
    ds, position, name = query.value()
    playable = media_type(ds, name)
    if playable is None:
        raise UsageError(f"{name} is neither sound nor video.")
    return Reply(playable, download_of(ds, position, name))


def _download(query: Query) -> Reply:
    ds, position, name = query.value()
    download = download_of(ds, position, name)
    stem = read_ids(ds, [position])[0].rpartition("/")[2][:100]
    file_name = quote(f"{stem}.{printable(name)[-100:]}{download.suffix}", safe="")
    headers = {"Content-Disposition": f"attachment; filename*=UTF-8''{file_name}"}
    return Reply("application/octet-stream", download, headers=headers)


def _routes() -> dict[str, Callable[[Query], Reply]]:
    routes: dict[str, Callable[[Query], Reply]] = {
        "/api/dataset": lambda query: _json(query.catalog.describe(query.choice())),
        "/api/versions": lambda query: _json(query.catalog.versions(query.choice().split)),
        "/api/page": _page,
        "/api/find": lambda query: _json(samples.find(query.dataset(), query.values.get("text", ""))),
        "/api/sample": lambda query: _json(samples.details(*query.sample())),
        "/thumbnail": lambda query: _picture(query, THUMBNAIL_SIDE),
        "/picture": lambda query: _picture(query, PICTURE_SIDE),
        "/media": _media,
        "/download": _download,
    }
    for file in (files("chunkstore.viewer") / "static").iterdir():
        if kind := _STATIC_TYPES.get(file.name.rpartition(".")[2]):
            reply = Reply(f"{kind}; charset=utf-8", file.read_bytes())
            routes[f"/{file.name}".removesuffix("index.html")] = _always(reply)
    return routes


def _always(reply: Reply) -> Callable[[Query], Reply]:
    return lambda query: reply


def _failure(error: Exception) -> Reply:
    status = HTTPStatus.INTERNAL_SERVER_ERROR
    if isinstance(error, DatasetNotFoundError | UnknownKeyError):
        status = HTTPStatus.NOT_FOUND
    elif isinstance(error, UsageError):
        status = HTTPStatus.BAD_REQUEST
    elif isinstance(error, DecodeError):
        status = HTTPStatus.UNPROCESSABLE_ENTITY
    return _json({"error": printable(str(error) or type(error).__name__)}, status)


class _Handler(BaseHTTPRequestHandler):
    server: ViewServer
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        try:
            status, headers, pieces = self._prepare(self._answer())
        except Exception as error:
            status, headers, pieces = self._prepare(_failure(error))
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        # An error from here on closes the connection short of its length, which the browser reports.
        for piece in pieces if self.command == "GET" else ():
            self.wfile.write(piece)

    do_HEAD = do_GET

    def _answer(self) -> Reply:
        path, _, query = self.path.partition("?")
        if not _OWN_HOST.fullmatch(self.headers.get("Host", "")):
            return _json({"error": f"This page answers only at {self.server.url}"}, HTTPStatus.FORBIDDEN)
        if path != "/" and self.headers.get("Sec-Fetch-Site", "none") not in ("same-origin", "none"):
            return _json({"error": "Other sites may not read from this page."}, HTTPStatus.FORBIDDEN)
        if path not in self.server.routes:
            return _json({"error": "There is no such page."}, HTTPStatus.NOT_FOUND)
        return self.server.routes[path](Query(self.server.catalog, query))

    def _prepare(self, reply: Reply) -> tuple[int, dict[str, str], Any]:
        """The status, headers and pieces to send.

        The first piece is read here, while an error can be told.
        """
        headers = {**_HEADERS, "Content-Type": reply.media_type, **reply.headers}
        if isinstance(reply.body, bytes):
            return reply.status, {**headers, "Content-Length": str(len(reply.body))}, [reply.body]
        status, size = reply.status, reply.body.size
        start, end = 0, size
        # Players seek with one plain range. HTTP lets a server answer any other with the whole.
        if asked := _RANGE.fullmatch(self.headers.get("Range", "")):
            first, last = int(asked[1]), min(int(asked[2] or size), size - 1)
            if first <= last:
                status, start, end = HTTPStatus.PARTIAL_CONTENT, first, last + 1
                headers["Content-Range"] = f"bytes {first}-{last}/{size}"
        headers |= {"Accept-Ranges": "bytes", "Content-Length": str(end - start)}
        pieces = reply.body.pieces(start, end)
        return status, headers, chain([next(pieces, b"")], pieces)

    def log_message(self, format: str, *args: Any) -> None:
        """Requests are not logged: their lines could hold anything."""


class ViewServer(ThreadingTCPServer):
    """Serves a catalog on loopback. Port 0 takes any free one."""

    daemon_threads = True
    allow_reuse_address = sys.platform != "win32"
    request_queue_size = 64

    def __init__(self, catalog: Catalog, port: int = 0) -> None:
        super().__init__(("127.0.0.1", port), _Handler)
        self.catalog = catalog
        self.routes = _routes()
        self.url = f"http://127.0.0.1:{self.server_address[1]}/"

    def handle_error(self, request: Any, client_address: Any) -> None:
        error = sys.exception()
        # A browser hangs up on whatever it no longer shows.
        if not isinstance(error, ConnectionError):
            print(f"warning: {printable(str(error))}", file=sys.stderr)
