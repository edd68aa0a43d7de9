"""Google Cloud Storage's JSON API, as far as chunkstore uses it, written from its documentation."""

import base64
import hashlib
import json
import re
import threading
from datetime import UTC, datetime
from urllib.parse import unquote, urlsplit

from tests.storage.mocks import ranged

QUANTUM = 256 << 10


def google_error(status, message="", headers=None):
    return status, headers or {}, json.dumps({"error": {"code": status, "message": message}}).encode()


class FakeGoogle:
    """One bucket, named "bucket". Of each part of an upload, it keeps at most `keeps` bytes."""

    def __init__(self):
        self.objects = {}
        self.uploads = {}
        self.keeps = 1 << 40
        self._times = {}
        self._lock = threading.Lock()

    def __call__(self, request):
        match = re.fullmatch(r"(/\w+)?/storage/v1/b/([^/]+)/o(?:/([^/]+))?", urlsplit(request.target).path)
        service, bucket, key = match[1], match[2], unquote(match[3] or "")
        with self._lock:
            if bucket != "bucket":
                return google_error(404, "The specified bucket does not exist.")
            if service == "/upload":
                return self._upload(request)
            if not key:
                return self._list(request.query)
            if key not in self.objects:
                return google_error(404, f"No such object: bucket/{key}")
            if request.method == "DELETE":
                del self.objects[key]
                return 204, {}, b""
            if request.query.get("alt") == "media":
                return ranged(request, self.objects[key])
            return 200, {}, json.dumps(self._record(key)).encode()

    def _upload(self, request):
        query = request.query
        if "upload_id" in query:
            return self._resume(request, query["upload_id"])
        if query.get("ifGenerationMatch") == "0" and query["name"] in self.objects:
            return google_error(412, "At least one of the pre-conditions you specified did not hold.")
        if query["uploadType"] == "media":
            return self._store(request, query["name"], request.body)
        number = str(len(self.uploads))
        self.uploads[number] = bytearray()
        return 200, {"Location": f"http://{request.headers['Host']}{request.target}&upload_id={number}"}, b""

    def _resume(self, request, number):
        data = self.uploads[number]
        if data is None:
            return google_error(404, "No such upload")
        if request.method == "DELETE":
            self.uploads[number] = None
            return 499, {}, b""
        start, total = re.fullmatch(r"bytes (\d+)-\d+/(\d+|\*)", request.headers["Content-Range"]).groups()
        if int(start) > len(data) or (total == "*" and len(request.body) % QUANTUM):
            return google_error(400, "Invalid request")
        data += request.body[len(data) - int(start) :][: self.keeps]
        if total == str(len(data)):
            return self._store(request, request.query["name"], bytes(data))
        return 308, {"Range": f"bytes=0-{len(data) - 1}"}, b""

    def _store(self, request, key, data):
        digest = "md5=" + base64.b64encode(hashlib.md5(data).digest()).decode()
        if request.headers.get("X-Goog-Hash", digest) != digest:
            return google_error(400, "Provided MD5 hash doesn't match calculated MD5 hash.")
        self.objects[key] = data
        self._times[key] = datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
        return 200, {}, json.dumps(self._record(key)).encode()

    def _record(self, key):
        size = str(len(self.objects[key]))
        return {"kind": "storage#object", "name": key, "size": size, "updated": self._times[key]}

    def _list(self, query):
        prefix = query.get("prefix", "")
        entries = set()
        for key in self.objects:
            if key.startswith(prefix):
                folder, slash, _ = key.removeprefix(prefix).partition("/")
                entries.add((prefix + folder + "/", True) if slash and "delimiter" in query else (key, False))
        left = sorted(entry for entry in entries if entry[0] > query.get("pageToken", ""))
        shown = left[: int(query.get("maxResults", 1000))]
        page = {
            "kind": "storage#objects",
            "items": [self._record(key) for key, is_folder in shown if not is_folder],
            "prefixes": [key for key, is_folder in shown if is_folder],
            "nextPageToken": shown[-1][0] if len(shown) < len(left) else None,
        }
        return 200, {}, json.dumps({name: value for name, value in page.items() if value}).encode()
