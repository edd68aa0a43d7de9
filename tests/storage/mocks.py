"""Loopback servers that answer as services do which no test may reach."""

import hashlib
import http.server
import random
import re
import threading
from contextlib import contextmanager
from datetime import UTC, datetime
from email.message import Message
from typing import NamedTuple
from urllib.parse import parse_qs, unquote, urlsplit
from xml.sax.saxutils import escape

SAMPLES = [{"__key__": f"k{n}", "bin": random.Random(n).randbytes(70_000)} for n in range(24)]
ODD_NAMES = [
    "a b.tar",
    "100%.tar",
    "a%20b.tar",
    "what?.tar",
    "no#1.tar",
    "größe+[1]&'x'=@.tar",
    "sub/数据.tar",
]


class Request(NamedTuple):
    method: str
    target: str
    headers: Message
    body: bytes

    @property
    def path(self):
        return unquote(urlsplit(self.target).path)

    @property
    def query(self):
        found = parse_qs(urlsplit(self.target).query, keep_blank_values=True)
        return {name: values[0] for name, values in found.items()}

    @property
    def is_presigned(self):
        return "X-Amz-Signature" in self.query


@contextmanager
def serving(answer):
    """A server on which `answer(request)` gives each status, headers and body. It keeps its `requests`.

    A header whose value is `None` is left out.
    """

    class Handler(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def respond(self):
            sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            request = Request(self.command, self.path, self.headers, sent)
            server.requests.append(request)
            status, headers, body = answer(request)
            self.send_response(status)
            for name, value in ({"Content-Length": len(body)} | headers).items():
                if value is not None:
                    self.send_header(name, value)
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(body)

        do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = respond

        def log_message(self, *arguments):
            pass

    class Server(http.server.ThreadingHTTPServer):
        request_queue_size = 256

        def handle_error(self, *arguments):
            pass

    with Server(("127.0.0.1", 0), Handler) as server:
        server.requests = []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def ranged(request, data):
    """The answer of a server that honours Range."""
    headers = {"ETag": f'"{hashlib.md5(data).hexdigest()}"'}
    match = re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers.get("Range", ""))
    if match is None:
        return 200, headers, data
    start = int(match[1])
    end = min(int(match[2] or len(data)) + 1, len(data))
    if start >= len(data):
        return s3_error(416, "InvalidRange")
    return 206, headers | {"Content-Range": f"bytes {start}-{end - 1}/{len(data)}"}, data[start:end]


def file_in(folder, request, name):
    path = folder / name.lstrip("/")
    if not path.is_file():
        return 404, {}, b""
    return ranged(request, path.read_bytes())


def s3_error(status, code, message="", headers=None):
    body = f"<Error><Code>{code}</Code><Message>{message}</Message></Error>"
    return status, headers or {}, body.encode()


class FakeS3:
    """One bucket that checks no signature. `rule(request)` may answer in its place."""

    def __init__(self):
        self.rule = lambda request: None
        self.shuffles = False
        self.objects = {}
        self.parts = {}
        self._times = {}
        self._lock = threading.Lock()

    def __call__(self, request):
        key = request.path[1:]
        if request.headers["Host"].startswith("127.0.0.1"):
            key = key.partition("/")[2]
        answer = self.rule(request)
        with self._lock:
            return answer or self._answer(request, key)

    def _answer(self, request, key):
        if "list-type" in request.query:
            return self._list(request.query)
        if request.method in ("PUT", "POST"):
            self._times[key] = datetime.now(UTC).isoformat()
        if "uploads" in request.query or "uploadId" in request.query:
            return self._multipart(request, key)
        if request.method == "PUT":
            if request.headers["If-None-Match"] and key in self.objects:
                return s3_error(412, "PreconditionFailed")
            self.objects[key] = request.body
            return 200, {}, b""
        if request.method == "DELETE":
            self.objects.pop(key, None)
            return 204, {}, b""
        if key not in self.objects:
            return s3_error(404, "NoSuchKey")
        return ranged(request, self.objects[key])

    def _multipart(self, request, key):
        if "uploads" in request.query:
            self.parts = {}
            return 200, {}, b"<Result><UploadId>1</UploadId></Result>"
        if request.method == "PUT":
            self.parts[int(request.query["partNumber"])] = request.body
            return 200, {"ETag": "part"}, b""
        if request.method == "POST":
            self.objects[key] = b"".join(part for _, part in sorted(self.parts.items()))
        return 200, {}, b"<Result><ETag>whole</ETag></Result>"

    def _list(self, query):
        keys = sorted(key for key in self.objects if key.startswith(query["prefix"]))
        if self.shuffles:
            keys.sort(key=lambda key: hashlib.md5(key.encode()).digest())
        start = int(query.get("continuation-token", 0))
        end = start + int(query["max-keys"])
        entries = "".join(
            f"<Contents><Key>{escape(key)}</Key><Size>{len(self.objects[key])}</Size>"
            f"<LastModified>{self._times[key]}</LastModified></Contents>"
            for key in keys[start:end]
        )
        more = f"<IsTruncated>{str(end < len(keys)).lower()}</IsTruncated>"
        token = f"<NextContinuationToken>{end}</NextContinuationToken>"
        return 200, {}, f"<Result>{entries}{more}{token}</Result>".encode()
