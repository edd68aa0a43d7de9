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
_SUFFIXES = {"bytes": "", "str": ".txt", "array": ".npy"}


@dataclass(frozen=True)
class Attachment:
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


def attachment_of_bytes(data: bytes) -> Attachment:
    return Attachment("", len(data), b"", lambda start, end: data[start:end])


def attachment_of(ds: Dataset, index: int, name: str) -> Attachment:
    """Bytes as they are, text as UTF-8, an array as `.npy`, and anything else as JSON."""
    values = ds.field(name)
    size = int(values.sizes([index])[0])
    if size < 0:
        raise UnknownKeyError(f"The sample at position {index} has no value for {name!r}.")
    selection = selection_of(ds)
    field = selection.stored_field(name)
    position = int(selection.rows[index])

    def read_stored(start: int, end: int) -> bytes:
        return b"".join(selection.snapshot.stream(position, field, start, end))

    suffix = _SUFFIXES.get(field.kind, ".json")
    head = b""
    if field.kind == "array":
        head = encode_header(numpy_dtype(field.dtype), values.shape(index))
    elif suffix == ".json":
        head = json.dumps(plain(values[index])).encode()
        size = 0
    if f".{name}".endswith(suffix):
        suffix = ""
    return Attachment(suffix, len(head) + size, head, read_stored)
