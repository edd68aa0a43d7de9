"""Datasets and files on the other file systems that fsspec knows."""

from __future__ import annotations

import glob
import math
import os
import re
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from datetime import datetime
from typing import Any
from weakref import WeakValueDictionary

from fsspec.core import url_to_fs
from fsspec.spec import AbstractBufferedFile, AbstractFileSystem

from chunkstore.errors import ChunkstoreError, StorageError, UsageError
from chunkstore.format.byte_ranges import Buffer, Range
from chunkstore.storage import platform
from chunkstore.storage.base import (
    Files,
    ObjectInfo,
    Reader,
    Sink,
    Stat,
    Storage,
    UrlStorage,
    needs_single_writer,
)
from chunkstore.storage.urls import (
    check_name,
    check_prefix,
    redact,
    scheme_of,
    stem_if_temporary,
    temporary_name,
    temporary_stem,
)
from chunkstore.threads import ordered_map

_THREAD_SAFE = ("hf", "hdfs", "arrow_hdfs", "webhdfs", "memory")
"""As are all asynchronous file systems. Any other gets one call at a time; paramiko's would deadlock."""
_READ_THREADS = 32
_TIME_KEYS = ("mtime", "LastModified", "last_modified", "updated", "modified", "created", "creation_time")
_SERVER_OPTIONS = ("account_name", "endpoint_url", "endpoint", "host")

_server_locks: dict[str, threading.RLock] = {}
_live_systems: WeakValueDictionary[int, Any] = WeakValueDictionary()
_inherited_systems: list[Any] = []


def _after_fork() -> None:
    _server_locks.clear()
    # Freeing a parent's client would close a session that the parent still uses.
    _inherited_systems.extend(_live_systems.values())


platform.after_fork(_after_fork)


class _Location:
    """The file system and the path that a URL names. It belongs to the process that made it.

    Whoever has a file open keeps this too, since an archive's file system closes its files when it is freed.
    """

    def __init__(self, url: str, options: dict[str, Any]) -> None:
        self.pid = os.getpid()
        scheme = scheme_of(url)
        options = {name: value for name, value in options.items() if name != "retry_seconds"}
        for protocol in ("http", "https"):
            if options.get(protocol):
                options[protocol] = _without_foreign_redirects(options[protocol])
        lock = _server_locks.setdefault(_server_of(url), threading.RLock())
        try:
            with lock:
                self.system, self.path = url_to_fs(url, **options)
        except (ImportError, ValueError, TypeError) as error:
            raise UsageError(f"Cannot use {redact(url)}: {redact(str(error))}") from None
        except Exception as error:
            _raise_own_cause(error)
            raise StorageError(f"Cannot open {redact(url)}: {redact(repr(error))}. Check the URL.") from None
        _live_systems[id(self.system)] = self.system
        self.is_thread_safe = self.system.async_impl or scheme in _THREAD_SAFE
        self._lock: AbstractContextManager[Any] = nullcontext() if self.is_thread_safe else lock

    @contextmanager
    def using(self, action: str, url: str) -> Iterator[Any]:
        """The file system, for this thread alone if need be. Its errors become ours."""
        try:
            with self._lock:
                yield self.system
        except (FileNotFoundError, FileExistsError, ChunkstoreError) as error:
            _raise_own_cause(error)
            raise
        except Exception as error:
            raise StorageError(
                f"Cannot {action} {redact(url)}: {redact(repr(error))}. Check the store."
            ) from None


def _raise_own_cause(error: Exception) -> None:
    """fsspec's web client reports any failure as a missing file, and so too a redirect that we refused."""
    if isinstance(error, FileNotFoundError) and isinstance(error.__cause__, ChunkstoreError):
        raise error.__cause__ from None


def _without_foreign_redirects(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options of a web link in a chain. fsspec would send their headers wherever a redirect leads."""
    from chunkstore.storage.http import redirect_guard

    client = dict(options.get("client_kwargs") or {})
    headers = [*dict(options.get("headers") or {}), *dict(client.get("headers") or {})]
    if guard := redirect_guard(headers):
        client["trace_configs"] = [*client.get("trace_configs", ()), guard]
    return {**options, "client_kwargs": client}


def _server_of(url: str) -> str:
    """fsspec shares one client among the URLs of a server, also where that is the last link of a chain."""
    match = re.match(r"[^/]*://[^/]*", url.rpartition("::")[2])
    return match[0] if match else ""


def _time_of(entry: Mapping[str, Any]) -> float:
    """An object whose age is unknown counts as new, so that `gc` leaves it."""
    value = next((entry[key] for key in _TIME_KEYS if entry.get(key)), None)
    if isinstance(value, str):
        with suppress(ValueError):
            value = datetime.fromisoformat(value)
    if isinstance(value, datetime):
        return value.timestamp()
    if isinstance(value, int | float):
        return value
    return math.inf


def _read_range(system: Any, path: str, start: int, end: int | None) -> bytes:
    if system.async_impl or type(system).cat_file is not AbstractFileSystem.cat_file:
        return system.cat_file(path, start=start, end=end)
    # The default `cat_file` would read 5 MiB ahead.
    with system.open(path, "rb") as file:
        if isinstance(file, AbstractBufferedFile) and file.size is not None:
            end = file.size if end is None else min(end, file.size)
            return file._fetch_range(start, end) if start < end else b""
        file.seek(start)
        return file.read() if end is None else file.read(end - start)


def _temporary_path(path: str) -> str:
    folder, slash, name = path.rpartition("/")
    return folder + slash + temporary_name(name)


def _move(system: Any, source: str, target: str, size: int) -> None:
    if glob.has_magic(source) and type(system).mv is AbstractFileSystem.mv:
        # The default `mv` would take the name for a pattern.
        system.cp_file(source, target)
        system.rm_file(source)
    else:
        system.mv(source, target)
    # Some stores rename by starting a copy, and delete its source before it has ended.
    system.invalidate_cache()
    if system.size(target) not in (None, size):
        raise StorageError(f"{target} was not whole after the store had renamed it. Run it again.")


def _make_parent(system: Any, path: str) -> None:
    if folder := path.rpartition("/")[0]:
        system.makedirs(folder, exist_ok=True)


class FsspecStorage(UrlStorage):
    """A folder at any URL that fsspec knows."""

    def __init__(self, url: str, options: dict[str, Any]) -> None:
        super().__init__(url, options)
        self._opened = _Location(url, options)
        path = self._opened.path
        self._root = path.rstrip("/") + "/" if path else ""
        self._hub: Storage | None = None
        self.endpoint = " ".join(redact(str(options[name])) for name in _SERVER_OPTIONS if options.get(name))

    def _location(self) -> _Location:
        if self._opened.pid != os.getpid():
            self._opened = _Location(self.url, self.options)
        return self._opened

    def _using(self, action: str, name: str) -> AbstractContextManager[Any]:
        return self._location().using(action, f"{self}/{name}")

    def _as_hub(self) -> Storage | None:
        """The same folder over HTTP, if it is on the Hugging Face Hub.

        The hub's own client would ask the hub anew for each range, and soon use up the requests it allows.
        """
        if self._hub is None and type(self._opened.system).__module__.startswith("huggingface_hub."):
            from huggingface_hub.utils import build_hf_headers

            from chunkstore.storage.http import HttpStorage

            with self._using("read", "") as system:
                folder = system.url(self._root + "any-file").removesuffix("any-file")
                options = {"headers": build_hf_headers(token=system.token)}
            if "retry_seconds" in self.options:
                options["retry_seconds"] = self.options["retry_seconds"]
            self._hub = HttpStorage(folder, options)
        return self._hub

    def read(self, name: str, start: int = 0, end: int | None = None) -> bytes:
        if hub := self._as_hub():
            return hub.read(name, start, end)
        path = self._root + check_name(name)
        with self._using("read", name) as system:
            if end is not None and end <= start:
                system.size(path)  # A missing object must still be reported.
                return b""
            try:
                return _read_range(system, path, start, end)
            except FileNotFoundError:
                raise
            except Exception:
                # Stores refuse a range that starts past the end, each with an error of its own.
                if system.size(path) > start:
                    raise
                return b""

    def read_ranges(self, ranges: Sequence[Range]) -> Sequence[bytes | None]:
        if hub := self._as_hub():
            return hub.read_ranges(ranges)
        if not self._location().is_thread_safe:
            return super().read_ranges(ranges)

        def read_one(wanted: Range) -> bytes | None:
            return Storage.read_ranges(self, [wanted])[0]

        return list(ordered_map(read_one, ranges, _READ_THREADS))

    def put(self, name: str, data: bytes) -> None:
        path = self._root + check_name(name)
        with self._using("write", name) as system:
            temporary = _temporary_path(path)
            _make_parent(system, path)
            system.pipe_file(temporary, data)
            _move(system, temporary, path, len(data))

    def create(self, name: str, data: bytes) -> None:
        path = self._root + check_name(name)
        with self._using("write", name) as system:
            if not system.exists(path):
                self.put(name, data)
                return
        raise FileExistsError(f"{self}/{name} exists already.")

    def list(self, prefix: str = "") -> Iterator[ObjectInfo]:
        folder = self._root + check_prefix(prefix)
        found = {}
        with suppress(FileNotFoundError), self._using("list", prefix) as system:
            system.invalidate_cache()
            found = system.find(folder.rstrip("/") or folder, detail=True)
        for path, entry in sorted(found.items()):
            if path.startswith(folder) and not path.endswith("/"):
                yield ObjectInfo(path.removeprefix(self._root), entry["size"], _time_of(entry))

    def delete(self, name: str) -> None:
        with suppress(FileNotFoundError), self._using("delete", name) as system:
            system.rm_file(self._root + check_name(name))

    def check_exclusive_create(self) -> None:
        raise needs_single_writer(f"{self} cannot create a file only if it is absent")


class FsspecFiles(Files):
    """Files at any URL that fsspec knows."""

    def __init__(self, options: dict[str, Any]) -> None:
        self._options = options

    def stat(self, url: str) -> Stat | None:
        location = _Location(url, self._options)
        try:
            with location.using("read", url) as system:
                entry = system.info(location.path)
        except FileNotFoundError:
            return None
        if entry["type"] == "directory":
            return None
        stamp = entry.get("etag") or entry.get("ETag") or entry.get("blob_id") or _time_of(entry)
        return Stat(entry.get("size"), "" if stamp == math.inf else str(stamp))

    def children(self, url: str) -> dict[str, bool]:
        location = _Location(url, self._options)
        entries = []
        with suppress(FileNotFoundError), location.using("list", url) as system:
            entries = system.ls(location.path, detail=True)
        found = {}
        for entry in entries:
            path = entry["name"].strip("/")
            if path != location.path.strip("/"):
                found[path.rpartition("/")[2]] = entry["type"] == "directory"
        return found

    def read(self, url: str, stat: Stat | None = None) -> Reader:
        return _FsspecReader(_Location(url, self._options), url)

    def write(self, url: str) -> Sink:
        return _FsspecSink(_Location(url, self._options), url)

    def remove(self, url: str) -> None:
        location = _Location(url, self._options)
        with suppress(FileNotFoundError), location.using("delete", url) as system:
            system.rm_file(location.path)

    def remove_leftovers(self, urls: Iterable[str]) -> None:
        stems_by_folder = defaultdict(set)
        for url in urls:
            folder, _, name = url.rpartition("/")
            stems_by_folder[folder + "/"].add(temporary_stem(name))
        for folder, stems in stems_by_folder.items():
            for name in self.children(folder):
                if stem_if_temporary(name) in stems:
                    self.remove(folder + name)


class _FsspecReader:
    def __init__(self, location: _Location, url: str) -> None:
        self._location = location
        self._url = url
        with location.using("read", url) as system:
            self._file = system.open(location.path, "rb")

    def readinto(self, buffer: memoryview, /) -> int:
        with self._location.using("read", self._url):
            data = self._file.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def read_at(self, start: int, end: int) -> bytes:
        with self._location.using("read", self._url):
            self._file.seek(start)
            return self._file.read(end - start)

    def close(self) -> None:
        with self._location.using("read", self._url):
            self._file.close()


class _FsspecSink(Sink):
    """fsspec publishes even a file whose writing failed, so it is written under another name."""

    def __init__(self, location: _Location, url: str) -> None:
        self._location = location
        self._url = url
        self._temporary = _temporary_path(location.path)
        self._size = 0
        with self._writing() as system:
            _make_parent(system, location.path)
            self._file = system.open(self._temporary, "wb")

    def _writing(self) -> AbstractContextManager[Any]:
        return self._location.using("write", self._url)

    def write(self, parts: Sequence[Buffer]) -> None:
        data = b"".join(parts)
        with self._writing():
            self._file.write(data)
        self._size += len(data)

    def publish(self) -> None:
        with self._writing() as system:
            self._file.close()
            _move(system, self._temporary, self._location.path, self._size)

    def discard(self) -> None:
        with suppress(Exception), self._writing():
            self._file.close()
        with suppress(Exception), self._writing() as system:
            system.rm_file(self._temporary)
