"""Asks the kernel to start reading bytes of local files, so that the disk works on many at once.

A hint may be ignored, and never fails: the read that follows reports what is wrong.
"""

from __future__ import annotations

import mmap
import os
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress

from chunkstore.format.byte_ranges import Range
from chunkstore.storage.base import Storage
from chunkstore.storage.local import LocalStorage
from chunkstore.storage.prefixed import PrefixedStorage

_ASKED_AT_ONCE = 128 << 10
"""Linux reads no more for one hint than the disk's read-ahead, which is often only this."""


def will_need(buffer: mmap.mmap, start: int, end: int) -> None:
    """Ask for these bytes of a `FileMap`, and no others."""
    start -= start % mmap.PAGESIZE
    try:
        while end - start > _ASKED_AT_ONCE:
            buffer.madvise(mmap.MADV_WILLNEED, start, _ASKED_AT_ONCE)
            start += _ASKED_AT_ONCE
        buffer.madvise(mmap.MADV_WILLNEED, start, end - start)
    except OSError:
        return


def will_read(storage: Storage, ranges: Iterable[Range]) -> None:
    """Ask for these ranges, if the store is a folder and the platform takes such hints."""
    folder = _folder_of(storage)
    if folder is None or not hasattr(os, "posix_fadvise"):
        return
    spans = defaultdict(list)
    for name, start, end in ranges:
        spans[name].append((start, end))
    for name, own in spans.items():
        with suppress(OSError):
            _advise(os.path.join(folder, name), own)


def will_read_file(descriptor: int, start: int, end: int) -> None:
    """Ask for these bytes of an open file, if the platform takes such hints."""
    if not hasattr(os, "posix_fadvise"):
        return
    try:
        for at in range(start, end, _ASKED_AT_ONCE):
            os.posix_fadvise(descriptor, at, min(end - at, _ASKED_AT_ONCE), os.POSIX_FADV_WILLNEED)
    except OSError:
        return


def _folder_of(storage: Storage) -> str | None:
    if isinstance(storage, LocalStorage):
        return storage.root
    if isinstance(storage, PrefixedStorage):
        parent = _folder_of(storage.parent)
        return parent and os.path.join(parent, storage.prefix)
    return None


def _advise(path: str, spans: list[tuple[int, int]]) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        size = os.fstat(descriptor).st_size
        for start, end in spans:
            will_read_file(descriptor, start, min(end, size))
    finally:
        os.close(descriptor)
