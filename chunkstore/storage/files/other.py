"""Files on the other file systems that fsspec knows."""

from __future__ import annotations

import secrets
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from chunkstore.format.byte_ranges import Buffer
from chunkstore.storage.base import Stat
from chunkstore.storage.files.base import Files, Reader, Sink
from chunkstore.storage.fsspec import open_file_system, time_of, translated


class FsspecFiles(Files):
    def __init__(self, options: dict[str, Any]) -> None:
        self._options = options

    def stat(self, url: str) -> Stat | None:
        system, path = open_file_system(url, self._options)
        with suppress(FileNotFoundError), translated("read", url):
            if (entry := system.info(path))["type"] != "directory":
                stamp = entry.get("etag") or entry.get("ETag") or entry.get("blob_id") or time_of(entry)
                return Stat(entry.get("size"), "" if stamp == float("inf") else str(stamp))
        return None

    def children(self, url: str) -> dict[str, bool]:
        system, path = open_file_system(url, self._options)
        with suppress(FileNotFoundError), translated("list", url):
            entries = [
                entry for entry in system.ls(path, detail=True) if entry["name"].strip("/") != path.strip("/")
            ]
            return {
                entry["name"].rstrip("/").rpartition("/")[2]: entry["type"] == "directory"
                for entry in entries
            }
        return {}

    def read(self, url: str, stat: Stat | None = None) -> Reader:
        system, path = open_file_system(url, self._options)
        with translated("read", url):
            return _FsspecReader(system.open(path, "rb"), url)

    def write(self, url: str) -> Sink:
        return _FsspecSink(*open_file_system(url, self._options), url)

    def remove(self, url: str) -> None:
        system, path = open_file_system(url, self._options)
        with suppress(FileNotFoundError), translated("delete", url):
            system.rm_file(path)


class _FsspecReader:
    def __init__(self, file: Any, url: str) -> None:
        self._file, self._url = file, url

    def readinto(self, buffer: memoryview, /) -> int:
        with translated("read", self._url):
            data = self._file.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def close(self) -> None:
        self._file.close()


class _FsspecSink(Sink):
    """fsspec publishes even a file whose writing failed, so it is written under another name."""

    def __init__(self, system: Any, path: str, url: str) -> None:
        self._system, self._path, self._url = system, path, url
        self._temporary = f"{path}.{secrets.token_hex(8)}.tmp"
        with translated("write", url):
            system.makedirs(path.rpartition("/")[0], exist_ok=True)
            self._file = system.open(self._temporary, "wb")

    def write(self, parts: Sequence[Buffer]) -> None:
        with translated("write", self._url):
            self._file.write(b"".join(parts))

    def publish(self) -> None:
        with translated("write", self._url):
            self._file.close()
            self._system.mv(self._temporary, self._path)

    def discard(self) -> None:
        with suppress(Exception):
            self._file.close()
        with suppress(Exception):
            self._system.rm_file(self._temporary)
