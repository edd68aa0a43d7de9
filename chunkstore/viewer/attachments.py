"""One value as a file, read in pieces so that its size does not matter."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

from chunkstore.api.dataset import Dataset, selection_of
from chunkstore.codecs.kinds import type_of_field
from chunkstore.display.text import plain
from chunkstore.errors import UnknownKeyError


class Attachment(NamedTuple):
    """A file that is `head`, followed by so many stored bytes."""

    head: bytes
    suffix: str = ""
    stored_size: int = 0
    stream: Callable[[int, int], Iterable[bytes]] = lambda start, end: ()

    @property
    def size(self) -> int:
        return len(self.head) + self.stored_size

    def pieces(self, start: int = 0, end: int = 1 << 62) -> Iterator[bytes]:
        skip = len(self.head)
        if start < skip:
            yield self.head[start:end]
        yield from self.stream(max(start - skip, 0), min(end - skip, self.stored_size))


def attachment_of(ds: Dataset, index: int, name: str) -> Attachment:
    """Bytes as they are, text as UTF-8, an array as `.npy`, and anything else as JSON."""
    values = ds.field(name)
    size = int(values.sizes([index])[0])
    if size < 0:
        raise UnknownKeyError(f"The sample at position {index} has no value for {name!r}.")
    selection = selection_of(ds)
    field = selection.stored_field(name)
    own = type_of_field(field)
    extension = "json" if own.extension is None else own.extension
    suffix = f".{extension}" if extension and not f".{name}".endswith(f".{extension}") else ""
    if own.extension is None:
        return Attachment(json.dumps(plain(values[index])).encode(), suffix)
    head = own.file_head(values.shape(index) if own.has_shapes else None)
    position = int(selection.rows[index])
    return Attachment(head, suffix, size, partial(selection.snapshot.stream, position, field))
