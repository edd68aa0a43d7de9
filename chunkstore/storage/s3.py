"""A store in an S3 bucket."""

from __future__ import annotations

import secrets
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from chunkstore.errors import StorageError
from chunkstore.format.byte_ranges import Range
from chunkstore.storage.base import ObjectInfo, Storage
from chunkstore.storage.names import check_name, check_prefix
from chunkstore.storage.retries import Refusal
from chunkstore.storage.s3_client import Bucket, split_url

_FIRST_PAGE = 32
"""Finding the newest version takes only the start of a listing."""

_proven: set[tuple[str, str]] = set()


class S3Storage(Storage):
    remote = True

    def __init__(self, url: str, options: dict[str, Any]) -> None:
        bucket, folder = split_url(url)
        self._url, self._options, self._bucket = url, options, Bucket(bucket, options)
        self._prefix = folder.strip("/") + "/" if folder.strip("/") else ""
        self.endpoint = self._bucket.endpoint

    def _key(self, name: str) -> str:
        return self._prefix + check_name(name)

    def read(self, name: str, start: int = 0, end: int | None = None) -> bytes:
        return self._bucket.read(self._key(name), start, end)

    def read_ranges(self, ranges: Sequence[Range]) -> Sequence[bytes | None]:
        return self._bucket.read_ranges([(self._key(name), start, end) for name, start, end in ranges])

    def put(self, name: str, data: bytes) -> None:
        self._bucket.call("put_object", Key=self._key(name), Body=bytes(data))

    def create(self, name: str, data: bytes) -> None:
        try:
            self._put_if_absent(name, data)
        except Refusal as error:
            if error.status != 501:
                raise
            # Only a declared single writer gets here: `check_exclusive_create` refuses such a store.
            if self.read_ranges([(name, 0, 1)])[0] is not None:
                raise FileExistsError(f"{self}/{name} exists already.") from None
            self.put(name, data)

    def _put_if_absent(self, name: str, data: bytes) -> None:
        tries = 0

        def attempt() -> None:
            nonlocal tries
            tries += 1
            self._bucket.call_once("put_object", Key=self._key(name), Body=bytes(data), IfNoneMatch="*")

        try:
            self._bucket.policy.run(attempt)
        except FileExistsError:
            # After a lost reply, the object in the way may be our own.
            if tries == 1 or self.read(name) != data:
                raise

    def list(self, prefix: str = "") -> Iterator[ObjectInfo]:
        for page in self._bucket.listing(self._prefix + check_prefix(prefix), _FIRST_PAGE):
            for entry in page.get("Contents", ()):
                if not entry["Key"].endswith("/"):
                    yield ObjectInfo(
                        entry["Key"][len(self._prefix) :], entry["Size"], entry["LastModified"].timestamp()
                    )

    def delete(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._bucket.call("delete_object", Key=self._key(name))

    def check_exclusive_create(self) -> None:
        if (identity := (self.endpoint, str(self))) in _proven:
            return
        name = f"probes/{secrets.token_hex(16)}"
        self.put(name, b"first")
        try:
            self._put_if_absent(name, b"second")
        except FileExistsError:
            _proven.add(identity)
            return
        except Refusal as error:
            if error.status != 501:
                raise
        finally:
            with suppress(StorageError):
                self.delete(name)
        raise StorageError(
            f"The store of {self} ignores If-None-Match, "
            "so two writers could overwrite each other's commits. "
            "Pass single_writer=True if only one will ever write at a time."
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return S3Storage, (self._url, self._options)

    def __str__(self) -> str:
        return f"s3://{self._bucket.bucket}/{self._prefix}".rstrip("/")
