"""Maps many files side by side into one stretch of memory, holding no file descriptor.

`mmap.mmap` keeps a descriptor for each file before Python 3.13, and cannot place one file behind
another. So an anonymous `mmap` reserves the addresses, and the C library maps each file over its part
of them. Freeing the `mmap` object unmaps them all.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import sys
import weakref
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np

MAX_MAPPED_FILES = 24_000
"""For the whole process. Linux allows 65,530 mappings by default, and a file may cost two."""

_MAP_FIXED = 0x10
_HUGE_PAGE = 2 << 20
"""Linux aligns a reservation that is a multiple of this, which lets it map files in large pages."""
_SUPPORTED = sys.platform in ("linux", "darwin") and sys.maxsize > 1 << 32
_total = [0]


def mapped_files() -> int:
    return _total[0]


def obstacle() -> str | None:
    """What keeps this process from mapping files, if anything does."""
    if not _SUPPORTED:
        return "this platform cannot map files side by side"
    return None


def zeros(count: int, dtype: type) -> np.ndarray:
    """Like `np.zeros`, but a large array takes memory only for the small pages that are written."""
    size = count * np.dtype(dtype).itemsize
    if size < 1 << 20 or not _SUPPORTED:
        return np.zeros(count, dtype)
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    if hasattr(mmap, "MADV_NOHUGEPAGE"):
        with suppress(OSError):  # A kernel without huge pages.
            memory.madvise(mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(memory, dtype)


@cache
def keep_freed_memory() -> None:
    """Have glibc keep up to about 60 MiB of freed memory, so that the next batch finds its pages in place.

    It keeps twice the largest block that has been freed, up to 32 MiB. Until then it gives each batch's
    memory back, and faulting that in again takes longer than reading the values. The block is never touched.
    """
    bytes(31 << 20)


@cache
def _libc_mmap() -> Any:
    function = ctypes.CDLL(None).mmap
    function.restype = ctypes.c_void_p
    function.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
    return function


def _release(files: set[int]) -> None:
    _total[0] -= len(files)


class FileMap:
    """A read-only `buffer` that holds zeros until files are attached."""

    def __init__(self, size: int) -> None:
        """Raises `OSError` if the platform or the process's limits do not allow it."""
        if not _SUPPORTED:
            raise OSError("files cannot be mapped side by side on this platform")
        reserved = max(size + -size % _HUGE_PAGE, mmap.PAGESIZE)
        self.buffer = mmap.mmap(-1, reserved, flags=mmap.MAP_PRIVATE, prot=mmap.PROT_READ)
        self.address: int = np.frombuffer(self.buffer, np.uint8).ctypes.data
        self._files: set[int] = set()
        weakref.finalize(self.buffer, _release, self._files).atexit = False

    @property
    def file_count(self) -> int:
        return len(self._files)

    def attach(self, path: str, offset: int, size: int) -> bool:
        """Map a file of `size` bytes at `offset`, and say whether that could be done."""
        fits = offset >= 0 and size > 0 and offset + size <= len(self.buffer)
        if not fits or offset % mmap.PAGESIZE or _total[0] >= MAX_MAPPED_FILES:
            return False
        try:
            descriptor = os.open(path, os.O_RDONLY)
        except OSError:
            return False
        try:
            # Touching a mapped page beyond the end of its file would kill the process.
            if os.fstat(descriptor).st_size < size:
                return False
            address = self.address + offset
            flags = mmap.MAP_SHARED | _MAP_FIXED
            if _libc_mmap()(address, size, mmap.PROT_READ, flags, descriptor, 0) != address:
                return False
        finally:
            os.close(descriptor)
        if offset not in self._files:
            self._files.add(offset)
            _total[0] += 1
        return True
