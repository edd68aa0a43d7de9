"""A store in a folder of this machine."""

from __future__ import annotations

import os
import secrets
from collections.abc import Iterator, Sequence
from contextlib import suppress

from chunkstore.errors import StorageError
from chunkstore.format.byte_ranges import Buffer
from chunkstore.storage import disk
from chunkstore.storage.base import ObjectInfo, Storage
from chunkstore.storage.mounts import on_local_disk
from chunkstore.storage.names import check_name, check_prefix

_ABSENT = (FileNotFoundError, NotADirectoryError, IsADirectoryError)
_MAX_SYNCED_FOLDERS = 4096
_TRUSTED_SIZE = 1 << 20
_BULK_FROM, _BULK_OBJECT = 256 << 20, 1 << 20
"""A small dataset, and small objects, stay in the page cache for whoever reads next."""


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
            descriptor = os.open(path, os.O_RDONLY | disk.BINARY)
            try:
                # A read allocates what it asks for, so a large request is first cut to the file's size.
                if end is None or end > start + _TRUSTED_SIZE or end > 1 << 40:
                    size = os.fstat(descriptor).st_size
                    end = size if end is None else min(end, size)
                return disk.read_at(descriptor, start, end - start) if end > start else b""
            finally:
                os.close(descriptor)
        except _ABSENT:
            raise FileNotFoundError(f"There is no file {path}.") from None
        except OSError as error:
            raise disk.failure("read", path, error) from error

    def put(self, name: str, data: bytes) -> None:
        self._write(name, [data], replace=True)

    def put_parts(self, name: str, parts: Sequence[Buffer]) -> None:
        self._write(name, parts, replace=True)

    def create(self, name: str, data: bytes) -> None:
        if not self._write(name, [data], replace=False):
            raise FileExistsError(f"{self._path(name)} exists already.")

    def list(self, prefix: str = "") -> Iterator[ObjectInfo]:
        folder = self._base + check_prefix(prefix)
        try:
            with os.scandir(folder) as scan:
                # With its slash, a folder sorts where the names inside it do.
                entries = {e.name + "/" * e.is_dir(follow_symlinks=False): e for e in scan}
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
            os.unlink(path)
        except _ABSENT:
            pass
        except OSError as error:
            raise disk.failure("delete", path, error) from error
        # rmdir refuses a folder that holds anything, and a writer makes its folder again if need be.
        with suppress(OSError):
            while (path := os.path.dirname(path)) != self.root:
                self._synced_folders.discard(path)
                os.rmdir(path)

    def mappable_path(self, name: str) -> str | None:
        if self._mappable is None:
            self._mappable = on_local_disk(self.root)
        return self._path(name) if self._mappable else None

    def check_exclusive_create(self) -> None:
        name = f"probes/{secrets.token_hex(16)}"
        try:
            probe = disk.PendingFile(self._path(name))
        except OSError as error:
            raise disk.failure("write to", self.root, error) from error
        try:
            os.link(probe.temporary, probe.path)
        except OSError as error:
            if not disk.lacks_links(error):
                raise disk.failure("write to", self.root, error) from error
            raise StorageError(
                f"The disk that holds {self} has no hard links, so two writers could overwrite each "
                "other's commits. Pass single_writer=True if only one will ever write at a time."
            ) from error
        finally:
            probe.discard()
            self.delete(name)
            for folder in probe.new_folders:
                with suppress(OSError):
                    os.rmdir(folder)

    def _path(self, name: str) -> str:
        return self._base + check_name(name).replace("/", os.sep)

    def _write(self, name: str, parts: Sequence[Buffer], *, replace: bool) -> bool:
        path = self._path(name)
        try:
            pending = disk.PendingFile(
                path, bulk=self._written > _BULK_FROM and sum(map(len, parts)) > _BULK_OBJECT
            )
            try:
                self._written += pending.write(parts)
                unsynced = self._unsynced_folders(os.path.dirname(path))
                pending.new_folders += unsynced
                published = pending.publish(replace=replace)
            finally:
                pending.discard()
        except OSError as error:
            raise disk.failure("write", path, error) from error
        if published:
            if len(self._synced_folders) > _MAX_SYNCED_FOLDERS:
                self._synced_folders.clear()
            self._synced_folders.update(unsynced)
        return published

    def _unsynced_folders(self, folder: str) -> Sequence[str]:
        # Another writer may have made a folder and not synced it yet, so existing is not enough.
        folders = [folder]
        while folders[-1] != self.root:
            folders.append(os.path.dirname(folders[-1]))
        return [folder for folder in folders if folder not in self._synced_folders]

    def __reduce__(self) -> tuple[type[LocalStorage], tuple[str]]:
        return type(self), (self.root,)

    def __str__(self) -> str:
        return self.root


def _describe(name: str, entry: os.DirEntry[str]) -> ObjectInfo | None:
    try:
        status = entry.stat()
    except FileNotFoundError:
        return None
    return ObjectInfo(name, status.st_size, status.st_mtime) if entry.is_file() else None
