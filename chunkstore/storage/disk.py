"""Durable writes and plain reads of local files."""

from __future__ import annotations

import errno
import os
from collections.abc import Iterable
from contextlib import suppress

from chunkstore.errors import StorageError
from chunkstore.format.byte_ranges import Buffer
from chunkstore.storage import platform
from chunkstore.storage.urls import temporary_name

_MAX_BUFFERS = 1024  # IOV_MAX
_NOT_SUPPORTED = (errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP)
_REMEDIES = {
    errno.ENOSPC: "Free some space on that disk, or write somewhere else.",
    errno.EDQUOT: "Free some space or raise your disk quota.",
    errno.EFBIG: "Raise the limit on file size (ulimit -f), or write smaller files.",
    errno.EACCES: "Check the permissions of the file and its folders.",
    errno.EPERM: "Check the permissions of the file and its folders.",
    errno.EROFS: "Write to a disk that is not read-only.",
    errno.EMFILE: "Raise the limit on open files (ulimit -n).",
    errno.ENOTDIR: "Part of that path is a file; choose another path.",
    errno.EEXIST: "Part of that path is a file; choose another path.",
    errno.EISDIR: "A folder has that name; choose another path.",
    errno.ENAMETOOLONG: "Choose a shorter path.",
    errno.ENOSYS: "If a bucket is mounted there, write to its own URL, such as s3://bucket/path.",
}


def failure(action: str, path: str, error: OSError) -> StorageError:
    """The error to raise when the operating system refuses to `action` the path."""
    remedy = _REMEDIES.get(error.errno or 0, "Check the path, the disk and its mount, then try again.")
    return StorageError(f"Cannot {action} {path}: {error.strerror or error}. {remedy}")


def read_at(descriptor: int, start: int, size: int) -> bytes:
    """`size` bytes from `start`, or fewer only if the file ends first."""
    data = platform.read_some(descriptor, size, start)
    if len(data) == size:
        return data
    parts = []
    while data:
        parts.append(data)
        start += len(data)
        size -= len(data)
        data = platform.read_some(descriptor, size, start)
    return b"".join(parts)


def byte_view(buffer: Buffer) -> memoryview:
    """A flat view of any buffer's bytes, copied only if they are not contiguous."""
    view = memoryview(buffer)
    if view.c_contiguous and view.nbytes:
        return view.cast("B")
    return memoryview(view.tobytes())


def write_all(descriptor: int, parts: Iterable[Buffer]) -> int:
    """Write the parts in few system calls, without joining them, and return their size."""
    buffers: list[Buffer] = [part if type(part) is bytes else byte_view(part) for part in parts]
    done = 0
    size = 0
    while done < len(buffers):
        batch = buffers[done : done + _MAX_BUFFERS]
        written = platform.write_some(descriptor, batch)
        size += written
        if written == sum(map(len, batch)):
            done += len(batch)
            continue
        while written >= len(buffers[done]):
            written -= len(buffers[done])
            done += 1
        buffers[done] = memoryview(buffers[done])[written:]
    return size


def sync_folder(folder: str, *, through_drive: bool = False) -> None:
    """Make the folder's entries durable, where the file system has a way to."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
    except PermissionError:
        return  # Windows opens no folder, and a drop-box folder cannot be read.
    try:
        platform.sync(descriptor, through_drive=through_drive)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EBADF, *_NOT_SUPPORTED):
            raise
    finally:
        os.close(descriptor)


def missing_folders(folder: str) -> list[str]:
    """Those of `folder` and its parents that do not exist, the deepest first."""
    missing = []
    while not os.path.exists(folder) and folder != os.path.dirname(folder):
        missing.append(folder)
        folder = os.path.dirname(folder)
    return missing


def make_folders(folder: str) -> list[str]:
    """Create `folder` and its parents. Returns those that were missing."""
    missing = missing_folders(folder)
    for path in reversed(missing):
        with suppress(FileExistsError):
            os.mkdir(path)
    return missing


class PendingFile:
    """A temporary file beside `path`, which takes that name only when it is whole and durable.

    Its owner calls `discard` in the end, whether or not it was published.
    """

    def __init__(self, path: str, bulk: bool = False, mode: int = 0o666) -> None:
        """`bulk` data leaves the page cache once it is durable.

        Using the same pages again is faster than finding new ones, and pushes nothing else out.
        """
        self.path = path
        self.new_folders: list[str] = []
        self._bulk = bulk
        folder, name = os.path.split(path)
        self.temporary = os.path.join(folder, temporary_name(name))
        self._descriptor = self._open(folder, mode)

    def _open(self, folder: str, mode: int) -> int:
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | platform.BINARY
        # A delete elsewhere removes empty folders, perhaps one that was made here a moment ago.
        for _ in range(100):
            with suppress(FileNotFoundError):
                return os.open(self.temporary, flags, mode)
            with suppress(FileNotFoundError):
                self.new_folders += make_folders(folder)
        return os.open(self.temporary, flags, mode)

    def write(self, parts: Iterable[Buffer]) -> int:
        return write_all(self._descriptor, parts)

    def sync(self, *, through_drive: bool = False) -> None:
        platform.sync(self._descriptor, through_drive=through_drive)
        if self._bulk:
            platform.drop_cached_pages(self._descriptor)

    def publish(self) -> None:
        """Give the file its name, replacing any other."""
        self.sync()
        self._close()
        self._rename()
        self._sync_folders(through_drive=False)

    def publish_if_absent(self) -> None:
        """Give the file its name, or raise `FileExistsError`. This is atomic only with hard links.

        It is the step that commits. So the drive's own cache is emptied before it, of all that the commit
        names, and again after it.
        """
        self.sync(through_drive=True)
        self.take_free_name()
        self.discard()
        self._sync_folders(through_drive=True)

    def take_free_name(self) -> bool:
        """Give the file its name if that is free, with no sync. Returns whether a hard link did it."""
        self._close()
        try:
            os.link(self.temporary, self.path)
            return True
        except OSError as error:
            if not _lacks_links(error):
                raise
        if os.path.lexists(self.path):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), self.path)
        self._rename()
        return False

    def discard(self) -> None:
        """Remove the temporary file, if it is still there."""
        with suppress(OSError):
            self._close()
        with suppress(OSError):
            os.unlink(self.temporary)

    def _rename(self) -> None:
        try:
            platform.despite_sharing(os.replace, self.temporary, self.path)
        except OSError as error:
            # A mount may also say that it is not permitted, which otherwise takes a file in the way.
            never_permitted = error.errno == errno.EPERM and not os.path.lexists(self.path)
            if error.errno in _NOT_SUPPORTED or never_permitted:
                raise OSError(errno.ENOSYS, "its mount cannot rename a file") from error
            raise

    def _sync_folders(self, *, through_drive: bool) -> None:
        for path in dict.fromkeys((self.path, *self.new_folders)):
            # The folder is gone if the file was deleted at once.
            with suppress(FileNotFoundError):
                sync_folder(os.path.dirname(path), through_drive=through_drive)

    def _close(self) -> None:
        descriptor = self._descriptor
        self._descriptor = -1
        if descriptor >= 0:
            os.close(descriptor)


def _lacks_links(error: OSError) -> bool:
    """Whether `os.link` failed because the file system has no hard links. On Windows, exFAT gives EINVAL."""
    return error.errno in (errno.EPERM, errno.EINVAL, *_NOT_SUPPORTED)
