"""Files on S3 and on web servers."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from chunkstore.errors import StorageError
from chunkstore.format.byte_ranges import Buffer
from chunkstore.storage.base import Stat
from chunkstore.storage.files.base import Files, Reader, Sink
from chunkstore.storage.files.downloads import Download
from chunkstore.storage.http import HttpSite
from chunkstore.storage.names import redact
from chunkstore.storage.s3_client import Bucket, split_url

_PART = 16 << 20
_PARTS_IN_FLIGHT = 3


class HttpFiles(Files):
    def __init__(self, options: dict[str, Any]) -> None:
        self._options = options

    def stat(self, url: str) -> Stat | None:
        with suppress(FileNotFoundError):
            return HttpSite(url, self._options).stat("")
        return None

    def children(self, url: str) -> dict[str, bool]:
        return {}

    def read(self, url: str, stat: Stat | None = None) -> Reader:
        site = HttpSite(url, self._options)
        return Download(site, "", stat or site.stat(""))

    def write(self, url: str) -> Sink:
        raise StorageError(
            f"Cannot write {redact(url)}: HTTP can only fetch. Use a path, a bucket, or pipe:."
        )

    def remove(self, url: str) -> None:
        self.write(url)


class S3Files(Files):
    def __init__(self, options: dict[str, Any]) -> None:
        self._options = options
        self._buckets: dict[str, Bucket] = {}

    def _split(self, url: str) -> tuple[Bucket, str]:
        name, key = split_url(url)
        if name not in self._buckets:
            self._buckets[name] = Bucket(name, self._options)
        return self._buckets[name], key

    def stat(self, url: str) -> Stat | None:
        bucket, key = self._split(url)
        with suppress(FileNotFoundError):
            return bucket.stat(key) if key and not key.endswith("/") else None
        return None

    def children(self, url: str) -> dict[str, bool]:
        bucket, key = self._split(url)
        prefix = key.rstrip("/") + "/" if key.strip("/") else ""
        found: dict[str, bool] = {}
        for page in bucket.listing(prefix, Delimiter="/"):
            found |= {entry["Key"][len(prefix) :]: False for entry in page.get("Contents", ())}
            found |= {entry["Prefix"][len(prefix) : -1]: True for entry in page.get("CommonPrefixes", ())}
        found.pop("", None)
        return found

    def read(self, url: str, stat: Stat | None = None) -> Reader:
        bucket, key = self._split(url)
        return Download(bucket, key, stat or bucket.stat(key))

    def write(self, url: str) -> Sink:
        return _Multipart(*self._split(url))

    def remove(self, url: str) -> None:
        bucket, key = self._split(url)
        with suppress(FileNotFoundError):
            bucket.call("delete_object", Key=key)


class _Multipart(Sink):
    """Parts go up while later ones are made."""

    def __init__(self, bucket: Bucket, key: str) -> None:
        self._bucket, self._key = bucket, key
        self._buffer, self._size = bytearray(), 0
        self._upload: dict[str, str] = {}
        self._parts: list[dict[str, Any]] = []
        self._pending: deque[Future[dict[str, Any]]] = deque()
        self._pool = ThreadPoolExecutor(_PARTS_IN_FLIGHT, "chunkstore-upload")

    def write(self, parts: Sequence[Buffer]) -> None:
        for part in parts:
            self._buffer += part
            # Parts grow, since there may be only 10,000.
            while len(self._buffer) >= (size := _PART << len(self._parts) // 2000):
                self._send(bytes(memoryview(self._buffer)[:size]))
                del self._buffer[:size]

    def _send(self, data: bytes) -> None:
        call = self._bucket.call
        if not self._upload:
            self._upload = {
                "Key": self._key,
                "UploadId": call("create_multipart_upload", Key=self._key)["UploadId"],
            }
        self._drain(_PARTS_IN_FLIGHT - 1)
        number, self._size = len(self._parts) + len(self._pending) + 1, self._size + len(data)
        self._pending.append(
            self._pool.submit(call, "upload_part", PartNumber=number, Body=data, **self._upload)
        )

    def _drain(self, left: int) -> None:
        while len(self._pending) > left:
            self._parts.append(
                {"PartNumber": len(self._parts) + 1, "ETag": self._pending.popleft().result()["ETag"]}
            )

    def publish(self) -> None:
        if not self._upload:
            self._bucket.call("put_object", Key=self._key, Body=bytes(self._buffer))
            return
        if self._buffer:
            self._send(bytes(self._buffer))
        self._drain(0)
        self._pool.shutdown()
        try:
            self._bucket.call(
                "complete_multipart_upload", MultipartUpload={"Parts": self._parts}, **self._upload
            )
        except FileNotFoundError:
            # After a lost reply, the upload is gone because it has become the object.
            with suppress(FileNotFoundError):
                if self._bucket.stat(self._key).size == self._size:
                    return
            raise StorageError(
                f"The upload of s3://{self._bucket.bucket}/{self._key} was aborted. Run it again."
            ) from None

    def discard(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        with suppress(StorageError, OSError):
            if self._upload:
                self._bucket.call("abort_multipart_upload", **self._upload)
