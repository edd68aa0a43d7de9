"""The HTTP side of the page: loopback only, GET only, and only for its own site."""

from __future__ import annotations

import re
import selectors
import socket
import sys
from collections.abc import Iterable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from itertools import chain
from socketserver import ThreadingTCPServer
from typing import Any

from chunkstore.display.text import printable
from chunkstore.errors import DatasetNotFoundError, DecodeError, UnknownKeyError, UsageError
from chunkstore.viewer.routes import Answer, Query, all_routes, json_answer
from chunkstore.viewer.shelf import Shelf

# Any port will do, so that a forwarded one works: it is the name that DNS rebinding changes.
_OWN_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?", re.IGNORECASE)
_RANGE = re.compile(r"bytes=(\d{1,20})-(\d{0,20})")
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
        if not _OWN_HOST.fullmatch(self.headers.get("Host", "")):
            return json_answer(
                {"error": f"This page answers only at {self.server.url}"}, HTTPStatus.FORBIDDEN
            )
        if path != "/" and self.headers.get("Sec-Fetch-Site", "none") not in ("same-origin", "none"):
            return json_answer({"error": "Other sites may not read from this page."}, HTTPStatus.FORBIDDEN)
        if path not in self.server.routes:
            return json_answer({"error": "There is no such page."}, HTTPStatus.NOT_FOUND)
        return self.server.routes[path](Query(self.server.shelf, query, self._has_hung_up))

    def _failure(self, error: Exception) -> Answer:
        message = str(error) or type(error).__name__
        return json_answer({"error": printable(message)}, _status_of(error))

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
    """Serves a shelf on loopback. Port 0 takes any free one."""

    daemon_threads = True
    allow_reuse_address = sys.platform != "win32"
    request_queue_size = 64

    def __init__(self, shelf: Shelf, port: int = 0) -> None:
        super().__init__(("127.0.0.1", port), _Handler)
        self.shelf = shelf
        self.routes = all_routes()
        self.url = f"http://127.0.0.1:{self.server_address[1]}/"

    def handle_error(self, request: Any, client_address: Any) -> None:
        error = sys.exception()
        # A browser hangs up on whatever it no longer shows.
        if not isinstance(error, ConnectionError):
            print(f"warning: {printable(str(error))}", file=sys.stderr)
