"""One stored value as a seekable binary file."""

from __future__ import annotations

import io
import operator
import os
from typing import Any

import numpy as np

from chunkstore.errors import CorruptionError
from chunkstore.format.limits import MAX_BLOCK
from chunkstore.format.rows import Entry
from chunkstore.read.columns import ColumnReader
from chunkstore.read.snapshot import Snapshot

_KEPT_PIECES = 32
_MAX_AHEAD = 8


class ValueFile(io.BufferedIOBase):
    """It reads pieces of a block's size, since that is what a checksum covers, and keeps the latest few.

    Decoders hop between a header, an index and the data, in small reads. Only a long run of reads in order
    makes it fetch ahead.
    """

    mode = "rb"

    def __init__(self, snapshot: Snapshot, column: ColumnReader, entry: Entry) -> None:
        self._snapshot = snapshot
        self._column = column
        self._entry = entry
        self._pieces: dict[int, bytes] = {}
        self._offset = 0
        self._in_order = range(0)
        """The pieces that were last fetched one after another."""
        self._swallowed: Exception | None = None
        self._size = int(snapshot.run(column.sizes, np.array([entry]))[0])

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._check_open()
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._offset, os.SEEK_END: self._size}
        if whence not in origins:
            raise ValueError(f"whence must be 0, 1 or 2, not {whence!r}.")
        target = origins[whence] + operator.index(offset)
        if target < 0:
            raise OSError(f"Cannot seek to byte {target}, before the start of the value.")
        self._offset = target
        return target

    def read(self, size: int | None = -1) -> bytes:
        self._check_open()
        end = self._size
        if size is not None and size >= 0:
            end = min(end, self._offset + size)
        parts = []
        at = self._offset
        while at < end:
            number, skipped = divmod(at, MAX_BLOCK)
            parts.append(self._piece(number, end)[skipped : skipped + end - at])
            at += len(parts[-1])
        self._offset = at
        return b"".join(parts)

    def read1(self, size: int | None = -1) -> bytes:
        return self.read(MAX_BLOCK if size is None or size < 0 else size)

    def peek(self, size: int = 0) -> bytes:
        """Without it, `readline` would read one byte at a time."""
        data = self.read(io.DEFAULT_BUFFER_SIZE)
        self._offset -= len(data)
        return data

    def readinto(self, buffer: Any) -> int:
        try:
            return super().readinto(buffer)
        except Exception as error:
            # soundfile calls this from C, which takes an error for the end of the file.
            self._swallowed = error
            raise

    def close(self) -> None:
        self._pieces = {}
        super().close()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.close()
        if self._swallowed and (kind is None or issubclass(kind, Exception)):
            raise self._swallowed

    def _check_open(self) -> None:
        if self.closed:
            raise ValueError("I/O operation on closed file.")

    def _piece(self, number: int, end: int) -> bytes:
        """`end` is where the read that wants this piece ends."""
        if number not in self._pieces:
            self._fetch(number, needed=-(-end // MAX_BLOCK) - number)
        piece = self._pieces.pop(number)
        self._pieces[number] = piece
        return piece

    def _fetch(self, first: int, needed: int) -> None:
        if first != self._in_order.stop:
            self._in_order = range(first, first)
        ahead = min(len(self._in_order) // 2, _MAX_AHEAD)
        count = min(max(needed, ahead), _KEPT_PIECES)
        span = (first * MAX_BLOCK, (first + count) * MAX_BLOCK)
        try:
            data = self._snapshot.run(self._column.read_span, self._entry, *span)
        except CorruptionError:
            if count <= needed:
                raise
            # The damage may be in what nobody has asked for.
            self._in_order = range(0)
            return self._fetch(first, needed)
        for number, start in enumerate(range(0, len(data), MAX_BLOCK), first):
            self._pieces.pop(number, None)
            self._pieces[number] = data[start : start + MAX_BLOCK]
        while len(self._pieces) > _KEPT_PIECES:
            del self._pieces[next(iter(self._pieces))]
        self._in_order = range(self._in_order.start, first + count)
