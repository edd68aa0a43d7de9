"""The values at some paths of JSON documents, by the compiled scanner.

It checks each whole document, makes no Python object and frees the GIL, so batches can be scanned on several
cores. It never reports an error: a batch that is in any doubt is left to the decoders, and so is every batch
where the scanner has not been compiled.
"""

from __future__ import annotations

from collections.abc import Collection
from enum import IntFlag
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from chunkstore.compiled import load
from chunkstore.format.rows import Ints
from chunkstore.tables.buffers import StoredValues
from chunkstore.tables.references import KeyPath

scanner, _ = load("chunkstore.tables._scanner")
_ANY = msgspec.json.Decoder()


class Token(IntFlag):
    """What a value is. `_scanner.pyx` has the same numbers."""

    NOTHING = 0
    """Null, or absent."""
    BOOLEAN = 1
    WHOLE = 2
    FRACTION = 4
    PLAIN_TEXT = 8
    OBJECT = 16
    OTHER = 32
    """A list, text with an escape, or a whole number that may not fit in 64 bits."""


class Scanned:
    """What each document of a batch has at one path.

    Attributes:
        tokens: All the tokens that occur.
        is_absent: For each document, whether it has nothing there.
    """

    def __init__(self, data: pa.Buffer, tokens: np.ndarray, numbers: Ints, bounds: Ints) -> None:
        self._data = data
        self._numbers = numbers
        self._bounds = bounds
        self.tokens = Token(int(np.bitwise_or.reduce(tokens)))
        self.is_absent = tokens == 0
        self._mask = self.is_absent if self.is_absent.any() else None

    def presence(self) -> pa.Array:
        """True, or null."""
        return pa.array(~self.is_absent, mask=self._mask)

    def array(self) -> pa.Array | None:
        """The values, if they are scalars of one type that need no decoder."""
        if self.tokens == Token.NOTHING:
            return pa.nulls(len(self._numbers))
        if self.tokens == Token.WHOLE:
            return pa.array(self._numbers, mask=self._mask)
        if self.tokens == Token.BOOLEAN:
            return pa.array(self._numbers != 0, mask=self._mask)
        try:
            if self.tokens == Token.FRACTION:
                return self._texts(self._bounds).cast(pa.float64())
            if self.tokens == Token.PLAIN_TEXT:
                quotes = ~self.is_absent
                inside = self._bounds.copy()
                inside[0::2] += quotes
                inside[1::2] -= quotes
                return self._texts(inside).cast(pa.string())
        except pa.ArrowInvalid:
            pass  # Beyond the range of a float, or the size of an array.
        return None

    def values(self) -> list[Any]:
        """Raises msgspec's errors for what only the general decoder takes, such as 1e999."""
        null, empty, newline = pa.array(["null", "", "\n"], pa.large_string())
        lines = pc.binary_join_element_wise(self._texts(self._bounds).fill_null(null), empty, newline)
        _, offsets, data = lines.buffers()
        return _ANY.decode_lines(data[: np.frombuffer(offsets, np.int64)[len(lines)]])

    def _texts(self, bounds: Ints) -> pa.Array:
        """The documents are cut at each bound, so every second piece is a value."""
        buffers = [None, pa.py_buffer(bounds), self._data]
        pieces = pa.Array.from_buffers(pa.large_string(), len(bounds) - 1, buffers)
        return pieces.take(pa.array(np.arange(0, len(bounds), 2), mask=self._mask))


def can_scan() -> bool:
    return scanner is not None


def scan(stored: StoredValues, paths: Collection[KeyPath]) -> dict[KeyPath, Scanned] | None:
    """What is at each path, if every document is surely JSON, and `json.loads` would find the same."""
    if scanner is None or not len(stored.values):
        return None
    data = stored.joined()
    keys = [tuple(key.encode(errors="surrogatepass") for key in path) for path in paths]
    found = scanner.find(np.frombuffer(data, np.uint8), stored.offsets(), keys)
    if found is None:
        return None
    is_ascii, *rows = found
    if not is_ascii and not stored.is_utf8():
        return None
    return {path: Scanned(data, *own) for path, *own in zip(paths, *rows, strict=True)}
