"""A store on any file system that fsspec knows."""

from __future__ import annotations

import os
import secrets
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import datetime
from typing import Any

from chunkstore.errors import ChunkstoreError, StorageError, UsageError
from chunkstore.format.byte_ranges import Range
from chunkstore.storage.base import ObjectInfo, Storage
from chunkstore.storage.names import check_name, check_prefix, redact, scheme_of

OBJECT_STORES = ("gs", "gcs", "az", "abfs", "abfss", "s3", "s3a")
"""Their writes are atomic, and they can create only if absent."""

_TIME_KEYS = ("mtime", "LastModified", "last_modified", "updated", "modified", "created", "creation_time")


def open_file_system(url: str, options: dict[str, Any]) -> tuple[Any, str]:
    """The file system, and the path in it."""
    from fsspec.core import url_to_fs

    if scheme_of(url) in OBJECT_STORES:
        options = options | {"use_listings_cache": False}
    try:
        return url_to_fs(url, **options)
    except (ImportError, ValueError, TypeError) as error:
        raise UsageError(f"Cannot use {redact(url)}: {redact(str(error))}") from None
    except Exception as error:
        raise StorageError(f"Cannot open {redact(url)}: {redact(repr(error))}. Check the URL.") from None


@contextmanager
def translated(action: str, url: str) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, FileExistsError, ChunkstoreError):
        raise
    except Exception as error:
        raise StorageError(
            f"Cannot {action} {redact(url)}: {redact(repr(error))}. Check the store."
        ) from None


def time_of(entry: Mapping[str, Any]) -> float:
    """An object whose age is unknown counts as new, so that `gc` leaves it."""
    value = next((entry[key] for key in _TIME_KEYS if entry.get(key)), None)
    with suppress(ValueError):
        value = datetime.fromisoformat(value) if isinstance(value, str) else value
    return (
        value.timestamp()
        if isinstance(value, datetime)
        else value
        if isinstance(value, int | float)
        else float("inf")
    )


class FsspecStorage(Storage):
    remote = True

    def __init__(self, url: str, options: dict[str, Any]) -> None:
        self._url, self._options, self._pid = url, options, os.getpid()
        self._files, root = open_file_system(url, options)
        self._root = root.rstrip("/") + "/"
        self._atomic = scheme_of(url) in OBJECT_STORES

    @property
    def _fs(self) -> Any:
        if self._pid != os.getpid():
            self._files, self._pid = open_file_system(self._url, self._options)[0], os.getpid()
        return self._files

    def read(self, name: str, start: int = 0, end: int | None = None) -> bytes:
        path = self._root + check_name(name)
        with translated("read", f"{self}/{name}"):
            try:
                if end is None or end > start:
                    return self._fs.cat_file(path, start=start, end=end)
            except OSError as error:
                # Some stores refuse a range that starts past the end.
                if isinstance(error, FileNotFoundError) or self._fs.size(path) > start:
                    raise
            self._fs.size(path)
            return b""

    def read_ranges(self, ranges: Sequence[Range]) -> Sequence[bytes | None]:
        with ThreadPoolExecutor(32 if self._fs.async_impl else 1) as pool:
            return list(pool.map(lambda wanted: Storage.read_ranges(self, [wanted])[0], ranges))

    def put(self, name: str, data: bytes) -> None:
        path = self._root + check_name(name)
        with translated("write", f"{self}/{name}"):
            if self._atomic:
                self._fs.pipe_file(path, data)
                return
            temporary = f"{path}.{secrets.token_hex(8)}.tmp"
            self._fs.makedirs(path.rpartition("/")[0], exist_ok=True)
            self._fs.pipe_file(temporary, data)
            self._fs.mv(temporary, path)

    def create(self, name: str, data: bytes) -> None:
        path = self._root + check_name(name)
        with translated("write", f"{self}/{name}"):
            if self._atomic:
                try:
                    self._fs.pipe_file(path, data, mode="create")
                    return
                except OSError:
                    # Stores differ in how they report a failed condition.
                    if not self._fs.exists(path):
                        raise
            elif not self._fs.exists(path):
                return self.put(name, data)
            raise FileExistsError(f"{self}/{name} exists already.")

    def list(self, prefix: str = "") -> Iterator[ObjectInfo]:
        folder = self._root + check_prefix(prefix)
        with translated("list", f"{self}/{prefix}"):
            self._fs.invalidate_cache()
            found = self._fs.find(folder, detail=True)
        for path in sorted(found):
            if path.startswith(folder) and not path.endswith("/"):
                yield ObjectInfo(path[len(self._root) :], found[path]["size"], time_of(found[path]))

    def delete(self, name: str) -> None:
        with suppress(FileNotFoundError), translated("delete", f"{self}/{name}"):
            self._fs.rm_file(self._root + check_name(name))

    def check_exclusive_create(self) -> None:
        if self._atomic:
            name = f"probes/{secrets.token_hex(16)}"
            self.put(name, b"first")
            try:
                self.create(name, b"second")
            except FileExistsError:
                return
            finally:
                self.delete(name)
        raise StorageError(
            f"{self} cannot create a file only if it is absent, so two writers could overwrite each other's "
            "commits. Pass single_writer=True if only one will ever write at a time."
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return FsspecStorage, (self._url, self._options)

    def __str__(self) -> str:
        return redact(self._url).rstrip("/")
