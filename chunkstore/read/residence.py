"""A local column's whole stream as one buffer, so that a value is a slice of it."""

from __future__ import annotations

import mmap

from chunkstore.format.segment import Column
from chunkstore.read.fetching import Fetcher
from chunkstore.storage.mapping import MAX_MAPPED_FILES, FileMap, mapped_files

_COPY_UP_TO = 256 << 10
_MAX_COPIED_CHUNKS = 64


class Residence:
    """The bytes of `buffer` are unchecked, and are there only where `cover` has said so."""

    def __init__(self, column: Column, fetcher: Fetcher, source: bytes | FileMap) -> None:
        self._column, self._storage = column, fetcher.storage
        self._map = source if isinstance(source, FileMap) else None
        self.buffer: bytes | mmap.mmap = source.buffer if isinstance(source, FileMap) else source
        self._attached: set[int] = set()

    @classmethod
    def of(cls, column: Column, fetcher: Fetcher) -> Residence | None:
        """`None` if the column has to be read by ranges, which is also how its damage gets reported."""
        storage = fetcher.storage
        if storage.remote or column.compression:
            return None
        if column.stored <= _COPY_UP_TO and column.chunks <= _MAX_COPIED_CHUNKS:
            data = b"".join(
                part or b"" for part in storage.read_ranges(list(column.ranges(0, column.stored)))
            )
            fetcher.hold(len(data))
            return cls(column, fetcher, data) if len(data) == column.stored else None
        if (
            not fetcher.memory_map
            or (column.chunks > 1 and column.chunk_size % mmap.PAGESIZE)
            or mapped_files() >= MAX_MAPPED_FILES
            or storage.mappable_path(column.chunk_name(0)) is None
        ):
            return None
        try:
            return cls(column, fetcher, FileMap(column.stored))
        except (OSError, OverflowError):
            return None

    def cover(self, start: int, end: int) -> bool:
        """Make the bytes from `start` up to `end` present, and say whether that could be done."""
        if self._map is None or start >= end:
            return True
        column = self._column
        for number in range(start // column.chunk_size, (end - 1) // column.chunk_size + 1):
            if number not in self._attached:
                path = self._storage.mappable_path(column.chunk_name(number))
                if not path or not self._map.attach(
                    path, number * column.chunk_size, column.chunk_length(number)
                ):
                    return False
                self._attached.add(number)
        return True
