"""A store in this process's memory."""

from __future__ import annotations

import secrets
import time
from collections.abc import Iterator
from typing import Any
from weakref import WeakValueDictionary

from chunkstore.errors import UsageError
from chunkstore.storage.base import ObjectInfo, Storage
from chunkstore.storage.names import check_name, check_prefix

_live: WeakValueDictionary[str, MemoryStorage] = WeakValueDictionary()


class MemoryStorage(Storage):
    """Objects in a dict. It pickles as a reference, which is good only in this process and its forks."""

    in_process = True

    def __init__(self) -> None:
        # Each use is one atomic dict operation, so there is no lock for a fork to copy while it is held.
        self._objects: dict[str, tuple[bytes, float]] = {}
        self._token = secrets.token_hex(8)
        _live[self._token] = self

    def read(self, name: str, start: int = 0, end: int | None = None) -> bytes:
        entry = self._objects.get(check_name(name))
        if entry is None:
            raise FileNotFoundError(f"There is no object {name} in {self}.")
        return entry[0][start:end]

    def put(self, name: str, data: bytes) -> None:
        self._objects[check_name(name)] = (bytes(data), time.time())

    def create(self, name: str, data: bytes) -> None:
        entry = (bytes(data), time.time())
        if self._objects.setdefault(check_name(name), entry) is not entry:
            raise FileExistsError(f"{name} exists already in {self}.")

    def list(self, prefix: str = "") -> Iterator[ObjectInfo]:
        check_prefix(prefix)
        objects = self._objects.copy()
        for name in sorted(name for name in objects if name.startswith(prefix)):
            data, mtime = objects[name]
            yield ObjectInfo(name, len(data), mtime)

    def delete(self, name: str) -> None:
        self._objects.pop(check_name(name), None)

    def __reduce__(self) -> tuple[Any, ...]:
        return _find, (self._token,)

    def __str__(self) -> str:
        return "memory://" if self is SHARED else f"<memory {self._token}>"


SHARED = MemoryStorage()
"""The store behind `memory://` URLs."""


def _find(token: str) -> MemoryStorage:
    storage = _live.get(token)
    if storage is None:
        raise UsageError(
            "A memory store cannot be used outside the process that holds it. "
            "Use threads, or keep the dataset in a folder or a bucket."
        )
    return storage
