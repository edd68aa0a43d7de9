"""Files of this machine."""

from __future__ import annotations

import os
import stat as modes
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress

from chunkstore.format.byte_ranges import Buffer
from chunkstore.storage import disk
from chunkstore.storage.base import Stat
from chunkstore.storage.files.base import Files, Reader, Sink
from chunkstore.storage.names import local_path

_SYNC_EVERY = 32 << 20


@contextmanager
def _translated(action: str, path: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise
    except OSError as error:
        raise disk.failure(action, path, error) from error


def _path(url: str) -> str:
    return local_path(url) or url


class LocalFiles(Files):
    remote = False

    def stat(self, url: str) -> Stat | None:
        with suppress(FileNotFoundError, NotADirectoryError), _translated("read", url):
            try:
                status = os.stat(_path(url))
            except OSError as error:
                if isinstance(error, PermissionError):
                    raise
                return None
            if modes.S_ISREG(status.st_mode):
                return Stat(status.st_size, str(status.st_mtime_ns))
            return None if modes.S_ISDIR(status.st_mode) else Stat(None, "", ranges=False)
        return None

    def children(self, url: str) -> dict[str, bool]:
        if not os.path.isdir(_path(url)):
            return {}
        with _translated("list", url), os.scandir(_path(url)) as entries:
            return {entry.name: entry.is_dir() for entry in entries}

    def read(self, url: str, stat: Stat | None = None) -> Reader:
        with _translated("read", url):
            return open(_path(url), "rb", buffering=0)  # type: ignore[return-value]

    def read_bytes(self, url: str, limit: int = 1 << 62) -> bytes:
        with _translated("read", url), open(_path(url), "rb") as file:
            return file.read(limit + 1 if limit < 1 << 40 else -1)

    def write(self, url: str) -> Sink:
        return _LocalSink(_path(url))

    def remove(self, url: str) -> None:
        with suppress(FileNotFoundError), _translated("delete", url):
            os.unlink(_path(url))


class _LocalSink(Sink):
    """The disk is kept busy while the file is still being made, so the last sync has little to do."""

    def __init__(self, path: str) -> None:
        with _translated("write", path):
            self._file = disk.PendingFile(path, bulk=True)
        self._pool = ThreadPoolExecutor(1, "chunkstore-sync")
        self._syncing: Future[None] | None = None
        self._unsynced = 0

    def write(self, parts: Sequence[Buffer]) -> None:
        with _translated("write", self._file.path):
            self._unsynced += self._file.write(parts)
            if self._unsynced > _SYNC_EVERY and (not self._syncing or self._syncing.done()):
                self._wait()
                self._syncing, self._unsynced = self._pool.submit(self._file.sync), 0

    def _wait(self) -> None:
        # The system reports a failed write to one sync only, so each one's result counts.
        if self._syncing:
            self._syncing.result()

    def publish(self) -> None:
        with _translated("write", self._file.path):
            self._wait()
            self._pool.shutdown()
            self._file.publish(replace=True)

    def discard(self) -> None:
        self._pool.shutdown()
        self._file.discard()
