"""One value as a file, read in pieces so that its size does not matter."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from chunkstore.api.dataset import Dataset, selection_of
from chunkstore.codecs.npy import encode_header
from chunkstore.codecs.values import numpy_dtype
from chunkstore.display.text import plain
from chunkstore.errors import UnknownKeyError

_PIECE = 8 << 20


@dataclass(frozen=True)
class Download:
    """A file that is `head`, followed by stored bytes up to `size` in all."""

    suffix: str
    size: int
    head: bytes
    read_stored: Callable[[int, int], bytes]

    def pieces(self, start: int = 0, end: int | None = None) -> Iterator[bytes]:
        end = self.size if end is None else end
        skip = len(self.head)
        if start < skip:
            yield self.head[start:end]
        for at in range(max(start, skip), end, _PIECE):
            yield self.read_stored(at - skip, min(at + _PIECE, end) - skip)


def download_of(ds: Dataset, row: int, name: str) -> Download:
    """Bytes as they are, text as UTF-8, an array as `.npy`, and anything else as JSON."""
    values = ds.field(name)
    size = int(values.sizes([row])[0])
    if size < 0:
        raise UnknownKeyError(f"The sample at position {row} has no value for {name!r}.")
    view = selection_of(ds)
    info = view.stored_field(name)
    position = int(view.rows[row])

    def read_stored(start: int, end: int) -> bytes:
        return b"".join(view.snapshot.stream(position, info, start, end))

    if info.kind in ("bytes", "str"):
        suffix, head = ".txt" * (info.kind == "str"), b""
    elif info.kind == "array":
        suffix, head = ".npy", encode_header(numpy_dtype(info.dtype), values.shape(row))
    else:
        suffix, head, size = ".json", json.dumps(plain(values[row])).encode(), 0
    return Download("" if f".{name}".endswith(suffix) else suffix, len(head) + size, head, read_stored)
