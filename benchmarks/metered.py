"""A local store that counts the bytes that pass through it."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from pathlib import Path

from chunkstore.storage.base import ObjectInfo, Storage
from chunkstore.storage.local import LocalStorage


class MeteredStorage(Storage):
    """Nothing is mapped into memory, so every read is seen. With `remote`, reads are planned as for S3."""

    def __init__(self, root: Path, *, remote: bool = False) -> None:
        self.remote = remote
        self.bytes_read = 0
        self.bytes_written = 0
        self._files = LocalStorage(str(root))
        self._lock = threading.Lock()

    def read(self, name: str, start: int = 0, end: int | None = None) -> bytes:
        data = self._files.read(name, start, end)
        with self._lock:
            self.bytes_read += len(data)
        return data

    def put(self, name: str, data: bytes) -> None:
        self._count_written(data)
        self._files.put(name, data)

    def create(self, name: str, data: bytes) -> None:
        self._count_written(data)
        self._files.create(name, data)

    def list(self, prefix: str = "") -> Iterator[ObjectInfo]:
        return self._files.list(prefix)

    def delete(self, name: str) -> None:
        self._files.delete(name)

    def __str__(self) -> str:
        return f"metered {self._files}"

    def _count_written(self, data: bytes) -> None:
        with self._lock:
            self.bytes_written += len(data)
