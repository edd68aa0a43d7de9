"""Turns a column's values into its stored byte stream and the pages of its index map."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import zstandard

from chunkstore.format.byte_ranges import Buffer
from chunkstore.format.hashing import block_checksums
from chunkstore.format.index_map import PAGE_ENTRIES, encode_page, shape_rows
from chunkstore.format.limits import MAX_BLOCK
from chunkstore.format.records import checksum
from chunkstore.format.rows import Ints
from chunkstore.format.segment import Compression

Shapes = Sequence[tuple[int, ...]]

ZSTD_LEVEL = 3

_BLOCK = 512
"""Every read of a small value hashes its block, and a cold one fetches the pages that the block touches."""
_COMPRESSED_BLOCK = 32 << 10
_JOIN_BELOW = 16 << 10


def block_bounds(sizes: Ints, target: int) -> list[int]:
    """Where to cut values into blocks: small ones share one, a large one has its own, a huge one several."""
    ends = np.cumsum(sizes)
    ends_a_block = np.diff(ends // target, prepend=0) != 0
    ends_a_block[:-1] |= sizes[1:] >= target
    ends_a_block[-1] = True
    huge = np.flatnonzero(sizes > MAX_BLOCK)
    inner = [np.arange(ends[index] - sizes[index], ends[index], MAX_BLOCK) for index in huge]
    bounds = np.concatenate(([0], ends[ends_a_block], *inner))
    if inner:
        bounds.sort()
    return bounds[np.diff(bounds, prepend=-1) > 0].tolist()


class ColumnEncoder:
    """Each method returns the buffers that continue the stored stream. They may be views of its input."""

    def __init__(self, compression: Compression) -> None:
        self.count = 0
        self.nbytes = 0
        self.stored = 0
        self.sizes: set[int] = set()
        """The distinct sizes, or enough of them to show that there are several."""
        self.shapes: set[tuple[int, ...]] = set()
        """Likewise."""
        self._compress = zstandard.ZstdCompressor(level=ZSTD_LEVEL).compress if compression else None
        self._pages: list[bytes] = []
        self._start_page()

    def _start_page(self) -> None:
        self._starts = self.nbytes, self.stored
        self._value_sizes: list[Ints] = []
        self._value_shapes: list[tuple[int, ...]] = []
        self._block_sizes: list[int] = []
        self._stored_sizes: list[int] = []
        self._checksums: list[int] = []

    def add(self, data: Buffer | Sequence[Buffer], sizes: Ints, shapes: Shapes | None) -> list[Buffer]:
        """Add values, given joined in one buffer or as one buffer each."""
        if isinstance(data, list | tuple) and sizes.sum() < _JOIN_BELOW * len(sizes):
            data = b"".join(data)
        joined = None if isinstance(data, list | tuple) else memoryview(data).cast("B")  # type: ignore[arg-type]
        out: list[Buffer] = []
        done = 0
        offset = 0
        while done < len(sizes):
            part = slice(done, done + PAGE_ENTRIES - self.count % PAGE_ENTRIES)
            if joined is None:
                for value in data[part]:
                    out += self.add_piece(value)  # type: ignore[arg-type]
            else:
                bounds = block_bounds(sizes[part], _COMPRESSED_BLOCK if self._compress else _BLOCK)
                out += self._add_blocks(joined[offset : offset + bounds[-1]], bounds)
                offset += bounds[-1]
            self.end_values(sizes[part], None if shapes is None else shapes[part])
            done = part.stop
        return out

    def add_piece(self, data: Buffer) -> Sequence[Buffer]:
        """Add some bytes of one value. `end_values` follows the last of them."""
        return self._add_blocks(memoryview(data), [*range(0, len(data), MAX_BLOCK), len(data)])

    def _add_blocks(self, data: memoryview, bounds: list[int]) -> Sequence[Buffer]:
        sizes = list(map(operator.sub, bounds[1:], bounds))
        self._block_sizes += sizes
        self.nbytes += len(data)
        out: list[Buffer] = [data]
        if self._compress:
            # A block that does not shrink is stored as it is, which its unchanged size tells a reader.
            blocks = (data[start:end] for start, end in pairwise(bounds))
            out = [min(block, self._compress(block), key=len) for block in blocks]
            self._stored_sizes += map(len, out)
            self._checksums += map(checksum, out)
        else:
            self._checksums += block_checksums(data, sizes).tolist()
        self.stored += sum(map(len, out))
        return out

    def end_values(self, sizes: Ints, shapes: Shapes | None) -> None:
        self._value_sizes.append(sizes.astype(np.int64))
        if len(self.sizes) < 2:
            self.sizes |= {int(sizes.min()), int(sizes.max())}
        if shapes is not None:
            self._value_shapes += shapes
            if len(self.shapes) < 2:
                self.shapes.update(shapes)
        self.count += len(sizes)
        if self.count % PAGE_ENTRIES == 0:
            self._pages = self.pages()
            self._start_page()

    def pages(self) -> list[bytes]:
        """The index map of all the values so far."""
        if not self._value_sizes:
            return self._pages
        shapes = self._value_shapes
        if shapes and len(self.shapes) == 1:
            shapes = shapes[:1]
        rows = shape_rows(shapes) if shapes else None
        blocks = self._block_sizes, self._stored_sizes, self._checksums
        return [*self._pages, encode_page(*self._starts, np.concatenate(self._value_sizes), rows, *blocks)]
