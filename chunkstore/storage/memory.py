"""Stores in this process's memory."""

from __future__ import annotations

import secrets
import threading
import time
from collections import OrderedDict
from collections.abc import Iterator, MutableMapping
from typing import Any
from weakref import WeakValueDictionary

from chunkstore.errors import UsageError
from chunkstore.storage import platform
from chunkstore.storage.base import ObjectInfo, Storage
from chunkstore.storage.urls import check_name, check_prefix

_MAX_WRITE_TIMES = 100_000

_live: WeakValueDictionary[str, Storage] = WeakValueDictionary()


class _InProcess(Storage):
    """It pickles as a reference, which is good only in this process and its forks."""

    in_process = True

    def __init__(self) -> None:
        self._token = secrets.token_hex(8)
        _live[self._token] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return _find, (self._token,)


class MemoryStorage(_InProcess):
    """Objects in a dict. It pickles as a reference, which is good only in this process and its forks.

    Example:
        >>> store = cs.MemoryStorage()
        >>> _ = cs.copy(cs.open("photos"), store)
        >>> len(cs.open(store))
        10
    """

    def __init__(self) -> None:
        # Each use is one atomic dict operation, so there is no lock for a fork to copy while it is held.
        self._objects: dict[str, tuple[bytes, float]] = {}
        super().__init__()

    def read(self, name: str, start: int = 0, end: int | None = None) -> bytes:
        entry = self._objects.get(check_name(name))
        if entry is None:
            raise FileNotFoundError(f"There is no object {name} in {self}.")
        data, _ = entry
        return data[start:end]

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

    def __str__(self) -> str:
        return f"<memory {self._token}>"


class _SharedMemory(MemoryStorage):
    """The store behind `memory://` URLs. It also reads the shards at such URLs, which fsspec keeps."""

    def read(self, name: str, start: int = 0, end: int | None = None) -> bytes:
        try:
            return super().read(name, start, end)
        except FileNotFoundError:
            from fsspec.implementations.memory import MemoryFileSystem

            file = MemoryFileSystem.store.get("/" + name)
            if file is None:
                raise
            return bytes(file.getbuffer()[start:end])

    def __str__(self) -> str:
        return "memory://"


class _WriteTimes:
    """When this process wrote to its users' mappings, which have no place for a time.

    Only the latest writes are kept. Any other is given a time that is no earlier than its own, so that `gc`
    never takes an object for older than it is.
    """

    def __init__(self) -> None:
        self._times: OrderedDict[tuple[int, str], float] = OrderedDict()
        self._before_all = time.time()

    def note(self, mapping: object, name: str) -> None:
        self._times.pop((id(mapping), name), None)
        self._times[id(mapping), name] = time.time()
        if len(self._times) > _MAX_WRITE_TIMES:
            _, self._before_all = self._times.popitem(last=False)

    def of(self, mapping: object, name: str) -> float:
        return self._times.get((id(mapping), name), self._before_all)


class MappingStorage(_InProcess):
    """Objects as the `bytes` values of the user's own mapping."""

    # One mapping may be behind many stores, and may not be safe across threads, so all share these.
    _lock = threading.RLock()
    _times = _WriteTimes()

    def __init__(self, mapping: MutableMapping[str, bytes]) -> None:
        self._mapping = mapping
        super().__init__()

    def read(self, name: str, start: int = 0, end: int | None = None) -> bytes:
        with self._lock:
            data = self._mapping.get(check_name(name))
        if data is None:
            raise FileNotFoundError(f"There is no object {name} in {self}.")
        return bytes(data[start:end])

    def put(self, name: str, data: bytes) -> None:
        with self._lock:
            self._mapping[check_name(name)] = bytes(data)
            self._times.note(self._mapping, name)

    def create(self, name: str, data: bytes) -> None:
        with self._lock:
            if name in self._mapping:
                raise FileExistsError(f"{name} exists already in {self}.")
            self.put(name, data)

    def list(self, prefix: str = "") -> Iterator[ObjectInfo]:
        check_prefix(prefix)
        found = []
        with self._lock:
            names = [name for name in self._mapping if isinstance(name, str) and name.startswith(prefix)]
            for name in sorted(names):
                data = self._mapping[name]
                if isinstance(data, bytes | bytearray | memoryview):
                    found.append(ObjectInfo(name, len(data), self._times.of(self._mapping, name)))
        return iter(found)

    def delete(self, name: str) -> None:
        with self._lock:
            self._mapping.pop(check_name(name), None)

    def __str__(self) -> str:
        return f"<{type(self._mapping).__name__} at {id(self._mapping):#x}>"


def _renew_lock() -> None:
    MappingStorage._lock = threading.RLock()


def _find(token: str) -> Storage:
    storage = _live.get(token)
    if storage is None:
        raise UsageError(
            "A memory store cannot be used outside the process that holds it. "
            "Use threads, or keep the dataset in a folder or a bucket."
        )
    return storage


SHARED = _SharedMemory()
platform.after_fork(_renew_lock)
