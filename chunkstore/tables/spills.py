"""`Spill`: numbered heaps of objects, which wait in a temporary file once they are many."""

from __future__ import annotations

import pickle
import tempfile
import weakref
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from chunkstore.format.rows import Ints
from chunkstore.storage import disk

IN_MEMORY = 16 << 20


class Spill:
    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(IN_MEMORY, prefix="chunkstore-")  # noqa: SIM115
        self._offsets: dict[int, list[int]] = defaultdict(list)
        self.close = weakref.finalize(self, self._file.close)

    def add(self, heap: int, item: Any) -> None:
        try:
            self._offsets[heap].append(self._file.seek(0, 2))
            pickle.dump(item, self._file, pickle.HIGHEST_PROTOCOL)
        except OSError as error:
            raise disk.failure("write a temporary file in", tempfile.gettempdir(), error) from error

    def heaps(self) -> list[int]:
        return sorted(self._offsets)

    def items(self, heap: int) -> Iterator[Any]:
        """In the order in which they were added."""
        for offset in self._offsets.get(heap, ()):
            self._file.seek(offset)
            yield pickle.load(self._file)


def by_heap(heaps: Ints) -> Iterator[tuple[int, Ints]]:
    """Each number among these, and its places in order."""
    if not len(heaps):
        return
    order = heaps.astype(np.min_scalar_type(int(heaps.max()))).argsort(kind="stable")
    for places in np.split(order, np.flatnonzero(np.diff(heaps[order])) + 1):
        yield int(heaps[places[0]]), places
