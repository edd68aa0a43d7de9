"""Durable writes and plain reads of local files."""

from __future__ import annotations

import errno
import os
import secrets
from collections.abc import Iterable
from contextlib import suppress

from chunkstore.errors import StorageError
from chunkstore.format.byte_ranges import Buffer

BINARY: int = getattr(os, "O_BINARY", 0)

_MAX_BUFFERS = 1024  # IOV_MAX
_MAX_TRANSFER = 1 << 30  # macOS refuses a call that moves 2 GiB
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
}


def failure(action: str, path: str, error: OSError) -> StorageError:
    """The error to raise when the operating system refuses to `action` the path."""
    remedy = _REMEDIES.get(error.errno or 0, "Check the path, the disk and its mount, then try again.")
    return StorageError(f"Cannot {action} {path}: {error.strerror or error}. {remedy}")


def _seek_and_read(descriptor: int, size: int, offset: int, /) -> bytes:
    os.lseek(descriptor, offset, os.SEEK_SET)
    return os.read(descriptor, size)


_pread = getattr(os, "pread", _seek_and_read)


def read_at(descriptor: int, start: int, size: int) -> bytes:
    """`size` bytes from `start`, or fewer only if the file ends first."""
    data = _pread(descriptor, min(size, _MAX_TRANSFER), start)
    if len(data) == size:
        return data
    parts = []
    while data:
        parts.append(data)
        start += len(data)
        size -= len(data)
        data = _pread(descriptor, min(size, _MAX_TRANSFER), start)
    return b"".join(parts)


def byte_view(buffer: Buffer) -> memoryview:
    """A flat view of any buffer's bytes, copied only if they are not contiguous."""
    view = memoryview(buffer)
    return view.cast("B") if view.c_contiguous and view.nbytes else memoryview(view.tobytes())


def write_all(descriptor: int, parts: Iterable[Buffer]) -> int:
    """Write the parts in few system calls, without joining them, and return their size."""
    buffers: list[Buffer] = [part if type(part) is bytes else byte_view(part) for part in parts]
    done = size = 0
    while done < len(buffers):
        batch = buffers[done : done + _MAX_BUFFERS]
        total = sum(map(len, batch))
        if total <= _MAX_TRANSFER and hasattr(os, "writev"):
            written = os.writev(descriptor, batch)
        else:
            written = os.write(descriptor, memoryview(batch[0])[:_MAX_TRANSFER])
        size += written
        if written == total:
            done += len(batch)
            continue
        while written >= len(buffers[done]):
            written -= len(buffers[done])
            done += 1
        buffers[done] = memoryview(buffers[done])[written:]
    return size


def sync_folder(folder: str) -> None:
    """Make the folder's entries durable, where the file system has a way to."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
    except PermissionError:
        return  # Windows opens no folder, and a drop-box folder cannot be read.
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.EBADF):
            raise
    finally:
        os.close(descriptor)


def make_folders(folder: str) -> list[str]:
    """Create `folder` and its missing parents. Returns those that were missing, the deepest first."""
    missing = []
    while not os.path.exists(folder) and folder != os.path.dirname(folder):
        missing.append(folder)
        folder = os.path.dirname(folder)
    for path in reversed(missing):
        with suppress(FileExistsError):
            os.mkdir(path)
    return missing


class PendingFile:
    """A temporary file beside `path`, which takes that name only when it is whole and durable."""

    def __init__(self, path: str, bulk: bool = False) -> None:
        """`bulk` data leaves the page cache once it is durable.

        Using the same pages again is faster than finding new ones, and pushes nothing else out.
        """
        self.path, self._bulk = path, bulk
        self.new_folders: list[str] = []
        folder, name = os.path.split(path)
        # The suffix must fit within the 255 bytes that a name may have.
        stem = os.fsdecode(os.fsencode(name)[:230])
        self.temporary = os.path.join(folder, f"{stem}.{secrets.token_hex(8)}.tmp")
        self._descriptor = self._open(folder)

    def _open(self, folder: str) -> int:
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | BINARY
        # A delete elsewhere removes empty folders, perhaps one that was made here a moment ago.
        for _ in range(100):
            with suppress(FileNotFoundError):
                return os.open(self.temporary, flags, 0o666)
            with suppress(FileNotFoundError):
                self.new_folders += make_folders(folder)
        return os.open(self.temporary, flags, 0o666)

    def write(self, parts: Iterable[Buffer]) -> int:
        return write_all(self._descriptor, parts)

    def sync(self) -> None:
        os.fsync(self._descriptor)
        if self._bulk and hasattr(os, "posix_fadvise"):
            with suppress(OSError):
                os.posix_fadvise(self._descriptor, 0, 0, os.POSIX_FADV_DONTNEED)

    def publish(self, *, replace: bool) -> bool:
        """Give the file its name. Returns `False` if that is taken and may not be replaced."""
        self.sync()
        self._close()
        if replace:
            os.replace(self.temporary, self.path)
        elif not self._link():
            return False
        for path in dict.fromkeys((self.path, *self.new_folders)):
            # The folder is gone if the file was deleted at once.
            with suppress(FileNotFoundError):
                sync_folder(os.path.dirname(path))
        return True

    def _link(self) -> bool:
        try:
            os.link(self.temporary, self.path)
        except FileExistsError:
            return False
        except OSError as error:
            if not lacks_links(error):
                raise
            # Only a declared single writer gets here: `check_exclusive_create` refuses such a disk.
            if os.path.lexists(self.path):
                return False
            os.replace(self.temporary, self.path)
        self.discard()
        return True

    def discard(self) -> None:
        """Remove the temporary file, if it is still there."""
        with suppress(OSError):
            self._close()
        with suppress(OSError):
            os.unlink(self.temporary)

    def _close(self) -> None:
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)


def lacks_links(error: OSError) -> bool:
    """Whether `os.link` failed because the file system has no hard links."""
    return error.errno in (errno.EPERM, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS)
