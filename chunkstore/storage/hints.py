"""Hints about local files: mostly which bytes to start reading, so that the disk works on many at once.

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

_SMALL_READ = 2 << 10
_DENSE_FROM = 9
"""The weight of the reads at which a stretch is asked for whole."""
_WEIGHT_ALONE = 1
_WEIGHT_IN_BATCH = 3
"""The stretches of a batch arrive side by side, whereas a read that comes alone waits for its own."""
_SPELL = 512 << 20
_asked = [0]
"""The bytes that the process has asked for, with a page more for each read. Threads may lose a few."""


class DenseReads:
    """Finds the stretches of a file in which small reads fall so close together that it pays to read all.

    One request for a stretch costs about as much as five for a page each. Reads are counted only within a
    spell, in which the process asks for 512 MiB at most. So data that is far larger than that is seldom
    dense, and is read page by page.
    """

    def __init__(self) -> None:
        self._spell = 0
        self._weights: dict[int, int] = {}

    def to_ask_for(self, start: int, end: int, in_batch: bool) -> tuple[int, int]:
        """The bytes of a read; or their whole stretch; or none, if that has been asked for."""
        _asked[0] += end - start + mmap.PAGESIZE
        stretch = start // _ASKED_AT_ONCE
        if end - start > _SMALL_READ or (end - 1) // _ASKED_AT_ONCE != stretch:
            return start, end
        if _asked[0] // _SPELL != self._spell:
            self._spell = _asked[0] // _SPELL
            self._weights = {}
        weight = self._weights.get(stretch, 0)
        if weight >= _DENSE_FROM:
            return start, start
        weight = self._weights[stretch] = weight + (_WEIGHT_IN_BATCH if in_batch else _WEIGHT_ALONE)
        if weight < _DENSE_FROM:
            return start, end
        _asked[0] += _ASKED_AT_ONCE
        return stretch * _ASKED_AT_ONCE, (stretch + 1) * _ASKED_AT_ONCE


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


def will_write_bulk(storage: Storage) -> None:
    """Say that nobody here will read what is written next, if the store is a folder."""
    if isinstance(storage, PrefixedStorage):
        will_write_bulk(storage.parent)
    elif isinstance(storage, LocalStorage):
        storage.expect_bulk()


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
