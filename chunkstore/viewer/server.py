"""The HTTP side of the page: loopback only, GET only, and only for its own site and its own user."""

from __future__ import annotations

import json
import re
import secrets
import selectors
import socket
import sys
from collections.abc import Iterable, Iterator
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from itertools import chain
from socketserver import ThreadingTCPServer
from typing import Any

from chunkstore.display.text import printable
from chunkstore.errors import DatasetNotFoundError, DecodeError, UnknownKeyError, UsageError
from chunkstore.viewer.attachments import Attachment
from chunkstore.viewer.messages import for_page
from chunkstore.viewer.routes import Answer, Query, all_routes, json_answer
from chunkstore.viewer.shelf import Shelf

# Any port will do, so that a forwarded one works: it is the name that DNS rebinding changes.
_OWN_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?", re.IGNORECASE)
_RANGE = re.compile(r"bytes=(\d{1,20})-(\d{0,20})")
_NEEDS_TOKEN = b"Open the whole address that `chunkstore view` has printed. It changes with each start."
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "media-src 'self'; connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


def _status_of(error: Exception) -> HTTPStatus:
    if isinstance(error, DatasetNotFoundError | UnknownKeyError):
        return HTTPStatus.NOT_FOUND
    if isinstance(error, UsageError):
        return HTTPStatus.BAD_REQUEST
    if isinstance(error, DecodeError):
        return HTTPStatus.UNPROCESSABLE_ENTITY
    return HTTPStatus.INTERNAL_SERVER_ERROR


def _error_record(error: Exception) -> dict[str, Any]:
    return {"error": for_page(str(error) or type(error).__name__)}


def _as_lines(records: Iterator[dict[str, Any]]) -> Iterator[bytes]:
    try:
        for record in records:
            yield json.dumps(record).encode() + b"\n"
    except Exception as error:
        yield json.dumps(_error_record(error)).encode() + b"\n"


class _Handler(BaseHTTPRequestHandler):
    server: ViewServer
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        try:
            status, headers, pieces = self._prepare(self._answer())
        except Exception as error:
            status, headers, pieces = self._prepare(self._failure(error))
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            # An error from here on closes the connection short of its length, which the browser reports.
            for piece in pieces:
                self.wfile.write(piece)

    do_HEAD = do_GET

    def _answer(self) -> Answer:
        path, _, query = self.path.partition("?")
        token, slash, path = path[1:].partition("/")
        path = slash + path
        if not _OWN_HOST.fullmatch(self.headers.get("Host", "")):
            return json_answer({"error": "This page answers only as localhost."}, HTTPStatus.FORBIDDEN)
        is_known = secrets.compare_digest(token.encode(), self.server.token.encode())
        if (is_known and not path) or self.server.redeem(token):
            return Answer("text/plain", b"", HTTPStatus.SEE_OTHER, {"Location": f"/{self.server.token}/"})
        if not is_known:
            return Answer("text/plain", _NEEDS_TOKEN, HTTPStatus.FORBIDDEN)
        if path != "/" and self.headers.get("Sec-Fetch-Site", "none") not in ("same-origin", "none"):
            return json_answer({"error": "Other sites may not read from this page."}, HTTPStatus.FORBIDDEN)
        if path not in self.server.routes:
            return json_answer({"error": "There is no such page."}, HTTPStatus.NOT_FOUND)
        return self.server.routes[path](Query(self.server.shelf, query, self._has_hung_up))

    def _failure(self, error: Exception) -> Answer:
        return json_answer(_error_record(error), _status_of(error))

    def _has_hung_up(self) -> bool:
        with selectors.DefaultSelector() as selector:
            selector.register(self.connection, selectors.EVENT_READ)
            if not selector.select(0):
                return False
        try:
            return not self.connection.recv(1, socket.MSG_PEEK)
        except ConnectionError:
            return True

    def _prepare(self, answer: Answer) -> tuple[int, dict[str, str], Iterable[bytes]]:
        """The status, headers and pieces to send. The first piece is read now, while an error can be told."""
        headers = {**_HEADERS, "Content-Type": answer.media_type, **answer.headers}
        if isinstance(answer.body, bytes):
            headers["Content-Length"] = str(len(answer.body))
            return answer.status, headers, [answer.body]
        if not isinstance(answer.body, Attachment):
            return answer.status, headers | {"Connection": "close"}, _as_lines(answer.body)
        status = answer.status
        size = answer.body.size
        span = self._asked_range(size)
        if span:
            status = HTTPStatus.PARTIAL_CONTENT
            headers["Content-Range"] = f"bytes {span.start}-{span.stop - 1}/{size}"
        else:
            span = range(size)
        headers |= {"Accept-Ranges": "bytes", "Content-Length": str(len(span))}
        pieces = answer.body.pieces(span.start, span.stop)
        return status, headers, chain([next(pieces, b"")], pieces)

    def _asked_range(self, size: int) -> range | None:
        """Players seek with one plain range. HTTP lets a server answer any other with the whole."""
        asked = _RANGE.fullmatch(self.headers.get("Range", ""))
        if asked is None:
            return None
        last = int(asked[2] or size)
        return range(int(asked[1]), min(last + 1, size))

    def log_message(self, format: str, *args: Any) -> None:
        """Requests are not logged: their lines could hold anything."""


class ViewServer(ThreadingTCPServer):
    """Serves a shelf on loopback. Port 0 takes any free one.

    Other users of the machine can connect too, so every path starts with a token. A cookie would not do,
    since a browser sends it to every port.
    """

    daemon_threads = True
    allow_reuse_address = sys.platform != "win32"
    request_queue_size = 64

    def __init__(self, shelf: Shelf, port: int = 0) -> None:
        super().__init__(("127.0.0.1", port), _Handler)
        self.shelf = shelf
        self.routes = all_routes()
        self.token = secrets.token_urlsafe(18)
        self._origin = f"http://127.0.0.1:{self.server_address[1]}"
        self.url = f"{self._origin}/{self.token}/"
        self._tickets: dict[str, bool] = {}

    def url_for_one_visit(self) -> str:
        """An address for a browser's command line, which other users can read."""
        ticket = secrets.token_urlsafe(18)
        self._tickets[ticket] = True
        return f"{self._origin}/{ticket}"

    def redeem(self, ticket: str) -> bool:
        return self._tickets.pop(ticket, False)

    def handle_error(self, request: Any, client_address: Any) -> None:
        error = sys.exception()
        # A browser hangs up on whatever it no longer shows.
        if not isinstance(error, ConnectionError):
            print(f"warning: {printable(str(error))}", file=sys.stderr)
