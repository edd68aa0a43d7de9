"""Where a column's bytes are for the local reader: its files, mapped side by side."""

from __future__ import annotations

import mmap
from itertools import count
from typing import Protocol
from weakref import WeakValueDictionary

import numpy as np

from chunkstore.format.manifest import Field
from chunkstore.format.names import LATEST
from chunkstore.read.columns import ColumnReader
from chunkstore.read.fetching import Fetcher
from chunkstore.storage import mapping
from chunkstore.storage.hints import DenseReads, will_need


class MappedFiles:
    """Files side by side in one `buffer`: all of `file_size` bytes but the last, and `size` together.

    The bytes are unchecked, and are there only where `cover` has said so. They are unmapped when the last
    reference to `buffer` goes.
    """

    def __init__(self, reader: ColumnReader, fetcher: Fetcher) -> None:
        """Raises `OSError` if the process has no room for them."""
        self._column = reader.column
        self._storage = fetcher.storage
        self.size = reader.column.stored
        self.file_size = reader.column.chunk_size
        self._map = mapping.FileMap(self.size)
        self.attached = mapping.zeros(reader.column.chunks, np.uint8).data
        """For each file, whether it has been mapped."""
        self._dense = DenseReads()
        self.buffer = self._map.buffer
        self.is_complete = False
        """Whether every file is there, so that `cover` has nothing left to do."""

    def path(self, number: int) -> str | None:
        return self._storage.mappable_path(self._column.chunk_name(number))

    def cover(self, start: int, end: int) -> bool:
        """Map the bytes from `start` up to `end`. It fails for a file that is missing or too short."""
        for number in range(start // self.file_size, (end - 1) // self.file_size + 1):
            if not self.attached[number] and not self._attach(number):
                return False
        return True

    def ask(self, start: int, end: int, in_batch: bool) -> None:
        """Have the kernel start to read these bytes, which must be covered, and perhaps their neighbours."""
        start, end = self._dense.to_ask_for(start, end, in_batch)
        if start < end:
            will_need(self.buffer, start, min(end, self.size))

    def _attach(self, number: int) -> bool:
        _make_room()
        path = self.path(number)
        offset = number * self.file_size
        if path is None or not self._map.attach(path, offset, min(self.file_size, self.size - offset)):
            return False
        self.attached[number] = 1
        self.is_complete = self._map.file_count == len(self.attached)
        return True


def why_unmapped(fetcher: Fetcher) -> str | None:
    """What keeps all of a store's files from being mapped, if anything does."""
    if fetcher.storage.remote:
        return "the store is remote"
    if not fetcher.memory_map:
        return "memory_map is off"
    if fetcher.storage.mappable_path(LATEST) is None:
        return "the store is not on a local disk"
    return mapping.obstacle()


def why_field_is_unmapped(field: Field) -> str | None:
    """What keeps a field's new columns from being mapped, if their store can be."""
    if field.compression:
        return "it is compressed"
    if field.chunk_size % mmap.PAGESIZE:
        return f"its chunk size is not a multiple of {mmap.PAGESIZE:,}"
    return None


def can_map(reader: ColumnReader) -> bool:
    """Whether a column can be mapped, if its store can."""
    column = reader.column
    if column.compression or column.tar:
        return False
    return column.chunks <= 1 or column.chunk_size % mmap.PAGESIZE == 0


class Holder(Protocol):
    def unmap(self) -> None:
        """Drop every reference to the mapped files. They are mapped again when they are next needed."""


_holders: WeakValueDictionary[int, Holder] = WeakValueDictionary()
_holder_numbers = count()


def map_column(reader: ColumnReader, fetcher: Fetcher, holder: Holder) -> MappedFiles | None:
    """`None` if the process has no room. `holder` is asked to give the files up when others need it."""
    try:
        files = MappedFiles(reader, fetcher)
    except (OSError, OverflowError):
        return None
    _holders[next(_holder_numbers)] = holder
    return files


def _make_room() -> None:
    """At the process's limit of mapped files, unmap the eighth of the columns that were mapped first."""
    if mapping.mapped_files() < mapping.MAX_MAPPED_FILES:
        return
    references = _holders.valuerefs()
    for reference in references[: len(references) // 8 + 1]:
        holder = _holders.pop(reference.key, None)
        if holder is not None:
            holder.unmap()
