"""What differs between Linux, macOS and Windows."""

from __future__ import annotations

import errno
import os
import re
import signal
import struct
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from chunkstore.format.byte_ranges import Buffer

if sys.platform != "win32":
    import fcntl
    import resource

T = TypeVar("T")

WINDOWS = sys.platform == "win32"
BINARY: int = getattr(os, "O_BINARY", 0)
"""Without this flag, Windows changes line ends."""

_MAX_TRANSFER = 1 << 30  # macOS refuses a call that moves 2 GiB.
_SHARING_SECONDS = 2.0
_LOCAL_KINDS = frozenset(
    {"apfs", "bcachefs", "btrfs", "erofs", "exfat", "ext2", "ext3", "ext4", "f2fs", "hfs", "jfs"}
    | {"ntfs3", "overlay", "ramfs", "rootfs", "squashfs", "tmpfs", "ufs", "vfat", "xfs", "zfs"}
)
_seeking = threading.Lock()


def has_path_syntax(name: str) -> bool:
    """Whether a name would mean a folder, a drive or a stream here, by a character other than `/`."""
    return WINDOWS and ("\\" in name or ":" in name)


def path_of_file_url(text: str) -> str:
    """The path for what follows `file://`. On Windows, that has a slash before its drive."""
    if WINDOWS and re.match(r"/[a-zA-Z]:", text):
        return text[1:]
    return text


def read_some(descriptor: int, size: int, offset: int) -> bytes:
    """Up to `size` bytes from `offset`. Threads may share the descriptor."""
    size = min(size, _MAX_TRANSFER)
    if hasattr(os, "pread"):
        return os.pread(descriptor, size, offset)
    with _seeking:
        position = os.lseek(descriptor, 0, os.SEEK_CUR)
        os.lseek(descriptor, offset, os.SEEK_SET)
        try:
            return os.read(descriptor, size)
        finally:
            os.lseek(descriptor, position, os.SEEK_SET)


def write_some(descriptor: int, buffers: Sequence[Buffer]) -> int:
    """Write as much of the buffers as one system call takes."""
    if hasattr(os, "writev") and sum(map(len, buffers)) <= _MAX_TRANSFER:
        return os.writev(descriptor, buffers)
    return os.write(descriptor, memoryview(buffers[0])[:_MAX_TRANSFER])


def sync(descriptor: int, *, through_drive: bool) -> None:
    """On macOS `fsync` stops at the drive's own cache. `through_drive` empties all of that, which is slow."""
    if through_drive and not WINDOWS and hasattr(fcntl, "F_FULLFSYNC"):
        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
        except OSError as error:
            # Network mounts lack it.
            if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOTTY):
                raise
    os.fsync(descriptor)


def drop_cached_pages(descriptor: int) -> None:
    if hasattr(os, "posix_fadvise"):
        with suppress(OSError):
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)


def will_read_in_order(descriptor: int) -> None:
    """The kernel then reads further ahead."""
    if hasattr(os, "posix_fadvise"):
        with suppress(OSError):
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_SEQUENTIAL)


def despite_sharing(action: Callable[..., T], *arguments: Any) -> T:
    """Open, replace or delete a file. Windows refuses while a reader or a virus scanner has it open."""
    if WINDOWS:
        deadline = time.monotonic() + _SHARING_SECONDS
        while time.monotonic() < deadline:
            with suppress(PermissionError):
                return action(*arguments)
            time.sleep(0.01)
    return action(*arguments)


def space_taken(status: os.stat_result) -> int:
    """The bytes of disk that a file takes."""
    if WINDOWS:
        return status.st_size
    return 512 * status.st_blocks


def has_sparse_files() -> bool:
    """Whether the parts of a file that were never written take no space."""
    return not WINDOWS


def set_lock(descriptor: int, locked: bool, start: int, count: int) -> bool:
    """Lock or unlock bytes of a file, without waiting. Only Linux has such locks; elsewhere all succeed."""
    if sys.platform != "linux":
        return True
    kind = fcntl.F_WRLCK if locked else fcntl.F_UNLCK
    try:
        # These belong to the open file, not the process, so they also keep threads apart.
        fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, struct.pack("hhqqi4x", kind, 0, start, count, 0))
    except (BlockingIOError, PermissionError):
        return False
    except OSError:
        return True  # The file system has no locks.
    return True


def open_files_limit() -> int | None:
    if WINDOWS:
        return None
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return limit if limit > 0 else None


def after_fork(action: Callable[[], None]) -> None:
    """Have `action` called in every forked child."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=action)


def start_pipeline(command: str) -> subprocess.Popen[bytes]:
    """Run a shell command with a pipe for its input, in such a way that `kill_pipeline` reaches all of it."""
    group = None if WINDOWS else 0
    return subprocess.Popen(command, shell=True, bufsize=0, stdin=subprocess.PIPE, process_group=group)


def kill_pipeline(process: subprocess.Popen[bytes]) -> None:
    if process.returncode is not None:
        return
    if hasattr(os, "killpg"):
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        return
    with suppress(OSError):
        subprocess.run(["taskkill", "/F", "/T", "/PID", str(process.pid)], capture_output=True, check=False)
    process.kill()


def is_broken_pipe(error: OSError) -> bool:
    """Windows gives EINVAL for a write to a command that has ended."""
    return error.errno in (errno.EPIPE, errno.EINVAL)


def on_local_disk(path: str) -> bool:
    """Whether mapping `path` into memory is safe.

    On a network mount a mapped file can vanish and kill the process. On Windows it cannot be deleted.
    """
    if WINDOWS:
        return False
    path = os.path.realpath(path) + "/"
    # Of two mounts on one folder, the later hides the earlier.
    holders = {point: kind for point, kind in _mounts() if path.startswith(point.rstrip("/") + "/")}
    if not holders:
        return False
    return holders[max(holders, key=len)] in _LOCAL_KINDS


def _mounts() -> list[tuple[str, str]]:
    """Each mount's folder and kind of file system."""
    try:
        if sys.platform != "linux":
            listing = subprocess.run(["/sbin/mount"], capture_output=True, check=False).stdout
            return re.findall(r" on (.+) \((\w+)", os.fsdecode(listing))
        with open("/proc/self/mounts", errors="surrogateescape") as table:
            rows = [line.split(" ") for line in table]
    except OSError:
        return []
    return [(_undo_octal_escapes(row[1]), row[2]) for row in rows]


def _undo_octal_escapes(text: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), text)
