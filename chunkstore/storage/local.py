"""Folders and files of this machine."""

from __future__ import annotations

import errno
import os
import stat as modes
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress

from chunkstore.errors import StorageError
from chunkstore.format.byte_ranges import Buffer
from chunkstore.format.names import LATEST, probe_name
from chunkstore.storage import disk, platform
from chunkstore.storage.base import (
    Files,
    ObjectInfo,
    Reader,
    Sink,
    Stat,
    Storage,
    needs_single_writer,
)
from chunkstore.storage.urls import check_name, check_prefix, local_path, stem_if_temporary, temporary_stem
from chunkstore.threads import Pool

_ABSENT = (FileNotFoundError, NotADirectoryError, IsADirectoryError)
_MAX_SYNCED_FOLDERS = 4096
_TRUSTED_SIZE = 1 << 20
_TRUSTED_OFFSET = 1 << 40
_BULK_FROM = 256 << 20
_BULK_OBJECT = 1 << 20
"""A small dataset, and small objects, stay in the page cache for whoever reads next."""
_SYNC_EVERY = 32 << 20

_OBJECT_MODE = 0o666 if os.name == "nt" else 0o444
"""No object is ever changed in place. Windows would refuse to delete one that is read-only."""


class LocalStorage(Storage):
    """Objects as files under `root`, which is made on the first write.

    A write in progress, or one that was killed, shows in `list` as `<name>.<hex>.tmp`.
    """

    def __init__(self, root: str | os.PathLike[str]) -> None:
        self.root = os.path.abspath(root)
        self._base = os.path.join(self.root, "")
        self._synced_folders: set[str] = set()
        self._written = 0
        self._mappable: bool | None = None

    def read(self, name: str, start: int = 0, end: int | None = None) -> bytes:
        path = self._path(name)
        try:
            descriptor = platform.despite_sharing(os.open, path, os.O_RDONLY | platform.BINARY)
            try:
                return _read_range(descriptor, start, end)
            finally:
                os.close(descriptor)
        except _ABSENT:
            raise FileNotFoundError(f"There is no file {path}.") from None
        except OSError as error:
            # On NFS, a file that is replaced between open and read is stale. Each commit replaces this.
            if error.errno == errno.ESTALE and f"/{name}".endswith(f"/{LATEST}"):
                raise FileNotFoundError(f"{path} was replaced while it was being read.") from None
            raise disk.failure("read", path, error) from error

    def put(self, name: str, data: bytes) -> None:
        self._write(name, [data], disk.PendingFile.publish)

    def put_parts(self, name: str, parts: Sequence[Buffer]) -> None:
        self._write(name, parts, disk.PendingFile.publish)

    def create(self, name: str, data: bytes) -> None:
        self._write(name, [data], disk.PendingFile.publish_if_absent)

    def list(self, prefix: str = "") -> Iterator[ObjectInfo]:
        folder = self._base + check_prefix(prefix)
        try:
            with os.scandir(folder) as scan:
                entries = {_listed_name(entry): entry for entry in scan}
            for name in sorted(entries):
                if name.endswith("/"):
                    yield from self.list(prefix + name)
                elif info := _describe(prefix + name, entries[name]):
                    yield info
        except _ABSENT:
            return
        except OSError as error:
            raise disk.failure("list", folder, error) from error

    def delete(self, name: str) -> None:
        path = self._path(name)
        try:
            platform.despite_sharing(os.unlink, path)
        except _ABSENT:
            pass
        except OSError as error:
            raise disk.failure("delete", path, error) from error
        # rmdir refuses a folder that holds anything, and a writer makes its folder again if need be.
        folder = os.path.dirname(path)
        with suppress(OSError):
            while folder != self.root:
                self._synced_folders.discard(folder)
                os.rmdir(folder)
                folder = os.path.dirname(folder)

    def mappable_path(self, name: str) -> str | None:
        path = self._path(name)
        if self._mappable is None:
            self._mappable = platform.on_local_disk(self.root)
        if not self._mappable:
            return None
        if os.path.islink(path) and not platform.on_local_disk(path):
            return None
        return path

    def check_exclusive_create(self) -> None:
        # A disk has hard links or lacks them. Asking costs no sync, where a whole probe would cost several.
        name = probe_name()
        try:
            probe = disk.PendingFile(self._path(name))
        except OSError as error:
            raise disk.failure("write to", self.root, error) from error
        try:
            has_links = probe.take_free_name()
        except OSError as error:
            raise disk.failure("write to", self.root, error) from error
        finally:
            probe.discard()
            with suppress(StorageError):
                self.delete(name)
            for folder in probe.new_folders:
                with suppress(OSError):
                    os.rmdir(folder)
        if not has_links:
            raise needs_single_writer(f"The disk that holds {self} has no hard links")

    def _path(self, name: str) -> str:
        return self._base + check_name(name).replace("/", os.sep)

    def _write(self, name: str, parts: Sequence[Buffer], publish: Callable[[disk.PendingFile], None]) -> None:
        path = self._path(name)
        bulk = self._written > _BULK_FROM and sum(map(len, parts)) > _BULK_OBJECT
        unsynced = self._unsynced_folders(os.path.dirname(path))
        try:
            pending = disk.PendingFile(path, bulk, _OBJECT_MODE)
        except OSError as error:
            raise disk.failure("write", path, error) from error
        try:
            self._written += pending.write(parts)
            pending.new_folders += unsynced
            publish(pending)
        except FileExistsError:
            raise FileExistsError(f"{path} exists already.") from None
        except OSError as error:
            raise disk.failure("write", path, error) from error
        finally:
            pending.discard()
        if len(self._synced_folders) > _MAX_SYNCED_FOLDERS:
            self._synced_folders.clear()
        self._synced_folders.update(unsynced)

    def _unsynced_folders(self, folder: str) -> Sequence[str]:
        # Another writer may have made a folder and not synced it yet, so existing is not enough.
        folders = [folder]
        while folders[-1] != self.root:
            folders.append(os.path.dirname(folders[-1]))
        return [folder for folder in folders if folder not in self._synced_folders]

    def expect_bulk(self) -> None:
        """Keep no large object in the page cache from now on, as if much had been written already."""
        self._written += _BULK_FROM + 1

    def __reduce__(self) -> tuple[type[LocalStorage], tuple[str]]:
        return type(self), (self.root,)

    def __str__(self) -> str:
        return self.root


def _read_range(descriptor: int, start: int, end: int | None) -> bytes:
    if end is None:
        end = os.fstat(descriptor).st_size
    elif end - start > _TRUSTED_SIZE or end > _TRUSTED_OFFSET:
        # A read allocates what it asks for, so a large request is first cut to the file's size.
        end = min(end, os.fstat(descriptor).st_size)
    if end <= start:
        return b""
    return disk.read_at(descriptor, start, end - start)


def _listed_name(entry: os.DirEntry[str]) -> str:
    """With its slash, a folder sorts where the names inside it do."""
    if entry.is_dir(follow_symlinks=False):
        return entry.name + "/"
    return entry.name


def _describe(name: str, entry: os.DirEntry[str]) -> ObjectInfo | None:
    try:
        status = entry.stat()
    except FileNotFoundError:
        return None
    if not entry.is_file():
        return None
    return ObjectInfo(name, status.st_size, status.st_mtime)


class LocalFiles(Files):
    remote = False

    def stat(self, url: str) -> Stat | None:
        try:
            status = os.stat(_path_of(url))
        except PermissionError as error:
            raise disk.failure("read", url, error) from error
        except OSError:
            return None
        if modes.S_ISDIR(status.st_mode):
            return None
        if modes.S_ISREG(status.st_mode):
            return Stat(status.st_size, str(status.st_mtime_ns))
        return Stat(None, "", ranges=False)

    def children(self, url: str) -> dict[str, bool]:
        if not os.path.isdir(_path_of(url)):
            return {}
        with _translated("list", url), os.scandir(_path_of(url)) as entries:
            return {entry.name: entry.is_dir() for entry in entries}

    def read(self, url: str, stat: Stat | None = None) -> Reader:
        with _translated("read", url):
            file = open(_path_of(url), "rb", buffering=0)  # noqa: SIM115
        platform.will_read_in_order(file.fileno())
        return file  # type: ignore[return-value]

    def read_bytes(self, url: str, limit: int = 1 << 62) -> bytes:
        with _translated("read", url), open(_path_of(url), "rb") as file:
            if limit >= _TRUSTED_OFFSET:
                return file.read()
            return file.read(limit + 1)

    def write(self, url: str) -> Sink:
        return _LocalSink(_path_of(url))

    def remove(self, url: str) -> None:
        with suppress(FileNotFoundError), _translated("delete", url):
            platform.despite_sharing(os.unlink, _path_of(url))

    def remove_leftovers(self, urls: Iterable[str]) -> None:
        stems_by_folder = defaultdict(set)
        for url in urls:
            folder, name = os.path.split(_path_of(url))
            stems_by_folder[folder].add(temporary_stem(name))
        for folder, stems in stems_by_folder.items():
            for name in self.children(folder):
                if stem_if_temporary(name) in stems:
                    self.remove(os.path.join(folder, name))


def _path_of(url: str) -> str:
    return local_path(url) or url


@contextmanager
def _translated(action: str, path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if isinstance(error, FileNotFoundError) and action != "write":
            raise
        raise disk.failure(action, path, error) from error


class _LocalSink(Sink):
    """The disk is kept busy while the file is still being made, so the last sync has little to do."""

    def __init__(self, path: str) -> None:
        with _translated("write", path):
            self._file = disk.PendingFile(path, bulk=True)
        self._pool = Pool(1)
        self._syncing: Future[None] | None = None
        self._unsynced = 0

    def write(self, parts: Sequence[Buffer]) -> None:
        with _translated("write", self._file.path):
            self._unsynced += self._file.write(parts)
            disk_is_idle = self._syncing is None or self._syncing.done()
            if self._unsynced > _SYNC_EVERY and disk_is_idle:
                self._finish_sync()
                self._syncing = self._pool.submit(self._file.sync)
                self._unsynced = 0

    def _finish_sync(self) -> None:
        # The system reports a failed write to one sync only, so each one's result counts.
        if self._syncing:
            self._syncing.result()

    def publish(self) -> None:
        with _translated("write", self._file.path):
            self._finish_sync()
            self._pool.shutdown()
            self._file.publish()

    def discard(self) -> None:
        self._pool.shutdown()
        self._file.discard()
