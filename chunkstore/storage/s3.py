"""Datasets and files in an S3 bucket."""

from __future__ import annotations

import io
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from typing import Any

from chunkstore.errors import StorageError
from chunkstore.format.byte_ranges import Buffer, Range
from chunkstore.storage import event_loop
from chunkstore.storage.base import Files, ObjectInfo, Reader, Sink, Stat, UrlStorage, probe_exclusive_create
from chunkstore.storage.downloads import download
from chunkstore.storage.retries import Refusal
from chunkstore.storage.s3_bucket import Bucket, split_url
from chunkstore.storage.urls import check_name, check_prefix

_FIRST_PAGE = 32
"""Finding the newest version takes only the start of a listing."""
_PART = 16 << 20
_FIXED_PART = 50 << 20
"""The size of s3fs's own parts, so that `fixed_upload_size` allows the same files here."""
_SMALLEST_PART = 5 << 20
_EQUAL_PARTS = 9000
_PARTS_TO_DOUBLE = 125
_LARGEST_PART = 5 << 30
_PARTS_IN_FLIGHT = 3

_proven: set[tuple[str, str]] = set()
"""The stores that have passed the probe, by endpoint and location."""


class S3Storage(UrlStorage):
    def __init__(self, url: str, options: dict[str, Any]) -> None:
        super().__init__(url, options)
        bucket, folder = split_url(url)
        self._bucket = Bucket(bucket, options)
        self._prefix = _as_prefix(folder.lstrip("/"))
        self.endpoint = self._bucket.endpoint

    def read(self, name: str, start: int = 0, end: int | None = None) -> bytes:
        return self._bucket.read(self._key(name), start, end)

    def read_ranges(self, ranges: Sequence[Range]) -> Sequence[bytes | None]:
        return self._bucket.read_ranges([(self._key(name), start, end) for name, start, end in ranges])

    def put(self, name: str, data: bytes) -> None:
        self._bucket.call("put_object", Key=self._key(name), Body=bytes(data))

    def create(self, name: str, data: bytes) -> None:
        try:
            self._put_if_absent(name, data)
        except NotImplementedError:
            # Only a declared single writer gets here: `check_exclusive_create` refuses such a store.
            if self.read_ranges([(name, 0, 1)])[0] is not None:
                raise FileExistsError(f"{self}/{name} exists already.") from None
            self.put(name, data)

    def _put_if_absent(self, name: str, data: bytes) -> None:
        tries = 0

        async def attempt() -> None:
            nonlocal tries
            tries += 1
            await self._bucket.call_once("put_object", Key=self._key(name), Body=bytes(data), IfNoneMatch="*")

        try:
            event_loop.run(self._bucket.policy.run(attempt))
        except FileExistsError:
            # After a lost reply, the object in the way may be our own.
            if tries == 1 or self.read(name) != data:
                raise
        except Refusal as error:
            if error.status == 501:
                raise NotImplementedError from error
            raise

    def list(self, prefix: str = "") -> Iterator[ObjectInfo]:
        for page in self._bucket.listing(self._prefix + check_prefix(prefix), _FIRST_PAGE):
            for entry in page.get("Contents", ()):
                if not entry["Key"].endswith("/"):
                    name = entry["Key"].removeprefix(self._prefix)
                    yield ObjectInfo(name, entry["Size"], entry["LastModified"].timestamp())

    def delete(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._bucket.call("delete_object", Key=self._key(name))

    def check_exclusive_create(self) -> None:
        identity = self.endpoint, str(self)
        if identity not in _proven:
            probe_exclusive_create(self, self._put_if_absent, f"The store of {self} ignores If-None-Match")
            _proven.add(identity)

    def _key(self, name: str) -> str:
        return self._prefix + check_name(name)

    def __str__(self) -> str:
        return f"s3://{self._bucket.name}/{self._prefix}".rstrip("/")


def _as_prefix(folder: str) -> str:
    folder = folder.rstrip("/")
    return folder + "/" if folder else ""


class S3Files(Files):
    def __init__(self, options: dict[str, Any]) -> None:
        self._options = options
        self._buckets: dict[str, Bucket] = {}

    def stat(self, url: str) -> Stat | None:
        bucket, key = self._split(url)
        if not key or key.endswith("/"):
            return None
        try:
            return bucket.stat(key)
        except FileNotFoundError:
            return None

    def children(self, url: str) -> dict[str, bool]:
        bucket, key = self._split(url)
        prefix = _as_prefix(key)
        found: dict[str, bool] = {}
        for page in bucket.listing(prefix, Delimiter="/"):
            for entry in page.get("Contents", ()):
                found[entry["Key"].removeprefix(prefix)] = False
            for entry in page.get("CommonPrefixes", ()):
                found[entry["Prefix"].removeprefix(prefix).removesuffix("/")] = True
        found.pop("", None)
        return dict(sorted(found.items()))

    def read(self, url: str, stat: Stat | None = None) -> Reader:
        bucket, key = self._split(url)
        return download(bucket, key, stat)

    def write(self, url: str) -> Sink:
        return _Multipart(*self._split(url))

    def remove(self, url: str) -> None:
        bucket, key = self._split(url)
        with suppress(FileNotFoundError):
            bucket.call("delete_object", Key=key)

    def _split(self, url: str) -> tuple[Bucket, str]:
        name, key = split_url(url)
        if name not in self._buckets:
            self._buckets[name] = Bucket(name, self._options)
        return self._buckets[name], key


def part_size(parts_sent: int, options: dict[str, Any]) -> int:
    """R2 wants all parts of one size, but there may be only 10,000. So they grow, but only near that."""
    chosen = options.get("default_block_size")
    if options.get("fixed_upload_size"):
        return max(chosen or _FIXED_PART, _SMALLEST_PART)
    size = max(chosen or 0, _PART)
    if parts_sent < _EQUAL_PARTS:
        return size
    doublings = 1 + (parts_sent - _EQUAL_PARTS) // _PARTS_TO_DOUBLE
    return min(size << doublings, _LARGEST_PART)


class _Multipart(Sink):
    """Parts go up while later ones are made. A file smaller than a part is a single request."""

    def __init__(self, bucket: Bucket, key: str) -> None:
        self._bucket = bucket
        self._key = key
        self._buffer = io.BytesIO()
        """The next part. Unlike a bytearray, it gives its bytes away with no copy."""
        self._bytes_sent = 0
        self._parts_sent = 0
        self._upload: dict[str, str] = {}
        self._receipt_fields = ["ETag"]
        self._receipts: list[dict[str, Any]] = []
        self._pending: deque[Future[dict[str, Any]]] = deque()

    def write(self, parts: Sequence[Buffer]) -> None:
        room = self._part_size() - self._buffer.tell()
        for part in parts:
            while len(part) >= room:
                view = memoryview(part)
                self._buffer.write(view[:room])
                part = view[room:]
                self._send()
                room = self._part_size()
                # Growing to this size step by step would copy it several times.
                self._buffer = io.BytesIO(bytes(room))
            room -= self._buffer.write(part)

    def _part_size(self) -> int:
        return part_size(self._parts_sent, self._bucket.options)

    def _begin(self) -> None:
        answer = self._bucket.call("create_multipart_upload", Key=self._key)
        self._upload = {"Key": self._key, "UploadId": answer["UploadId"]}
        if "ChecksumAlgorithm" in answer:
            self._receipt_fields.append("Checksum" + answer["ChecksumAlgorithm"])

    def _send(self) -> None:
        if not self._upload:
            self._begin()
        self._collect_receipts(leave=_PARTS_IN_FLIGHT - 1)
        self._buffer.truncate()
        data = self._buffer.getvalue()
        self._parts_sent += 1
        self._bytes_sent += len(data)
        attempt = partial(
            self._bucket.call_once, "upload_part", PartNumber=self._parts_sent, Body=data, **self._upload
        )
        self._pending.append(event_loop.start(self._bucket.policy.run(attempt)))

    def _collect_receipts(self, leave: int) -> None:
        while len(self._pending) > leave:
            try:
                answer = self._pending[0].result()
            except FileNotFoundError:
                raise self._aborted() from None
            self._pending.popleft()
            receipt = {field: answer[field] for field in self._receipt_fields if field in answer}
            self._receipts.append(receipt | {"PartNumber": len(self._receipts) + 1})

    def publish(self) -> None:
        if not self._upload:
            self._bucket.call("put_object", Key=self._key, Body=self._buffer.getvalue())
            return
        if self._buffer.tell():
            self._send()
        self._collect_receipts(leave=0)
        self._complete()

    def _complete(self) -> None:
        tries = 0

        async def attempt() -> None:
            nonlocal tries
            tries += 1
            await self._bucket.call_once(
                "complete_multipart_upload", MultipartUpload={"Parts": self._receipts}, **self._upload
            )

        try:
            event_loop.run(self._bucket.policy.run(attempt))
        except FileNotFoundError:
            # After a lost reply, the upload is gone because it has become the object.
            # With no reply lost, an object of the same size is an older one.
            with suppress(FileNotFoundError):
                if tries > 1 and self._bucket.stat(self._key).size == self._bytes_sent:
                    return
            raise self._aborted() from None

    def _aborted(self) -> StorageError:
        return StorageError(f"The upload of s3://{self._bucket.name}/{self._key} was aborted. Run it again.")

    def discard(self) -> None:
        # A part that arrives after the abort would be kept, and paid for.
        wait(self._pending)
        if self._upload:
            with suppress(StorageError, OSError):
                self._bucket.call("abort_multipart_upload", **self._upload)
