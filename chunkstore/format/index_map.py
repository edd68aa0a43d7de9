"""One page of a column's index map: its values' sizes and shapes, and the blocks that hold them."""

from __future__ import annotations

import struct
from bisect import bisect_left, bisect_right
from collections.abc import Sequence

import numpy as np

from chunkstore.format.byte_ranges import Buffer
from chunkstore.format.limits import MAX_BLOCK, MAX_RANK
from chunkstore.format.names import index_name
from chunkstore.format.records import Damage, checksum, damage, inflate
from chunkstore.format.rows import Ints
from chunkstore.format.segment import PAGE_BITS, Column

PAGE_ENTRIES = 1 << PAGE_BITS

# First byte of the page's values, before and after compression; blocks; sizes listed; shapes listed;
# bytes in a size; bytes in an item of a shape; items in a shape.
_HEADER = struct.Struct("<QQIHHBBB")


def encode_page(
    start: int,
    stored_start: int,
    sizes: Ints,
    shapes: Ints | None,
    block_sizes: Sequence[int],
    stored_sizes: Sequence[int],
    checksums: Sequence[int],
) -> bytes:
    """`shapes` has a row for each value: its rank, then its axes, then zeros.

    `stored_sizes` is empty unless the column is compressed.
    """
    sizes = _narrow(sizes)
    shapes = np.empty((0, 0), np.uint8) if shapes is None else _narrow(shapes)
    counts = (len(checksums), len(sizes), len(shapes), sizes.itemsize, shapes.itemsize, shapes.shape[1])
    arrays = (np.array(checksums, "<u8"), np.array(block_sizes, "<u4"), np.array(stored_sizes, "<u4"))
    parts = (array.tobytes() for array in (*arrays, sizes, shapes))
    return _HEADER.pack(start, stored_start, *counts) + b"".join(parts)


def _narrow(values: np.ndarray) -> np.ndarray:
    """In the smallest unsigned type that fits, and only once if all are the same."""
    if (values == values[0]).all():
        values = values[:1]
    return values.astype(np.min_scalar_type(int(values.max())).newbyteorder("<"))


class IndexPage:
    """A parsed page. Block `b` holds the stream's bytes from `bounds[b]` up to `bounds[b + 1]`."""

    __slots__ = ("bounds", "checksums", "column", "first", "last", "shapes", "stored", "touches")

    def __init__(self, column: Column, number: int, data: Buffer, offsets: Ints) -> None:
        """Fills `offsets`, which has room for the start of each of the page's values, and the last's end."""
        self.column = column
        self.first = number << PAGE_BITS
        self.last = self.first + len(offsets) - 1
        self.touches = 0
        try:
            self._parse(data, offsets)
        except (ValueError, TypeError, OverflowError, struct.error):
            raise damage(index_name(column.folder), "holds a malformed index map") from None

    def _parse(self, data: Buffer, offsets: Ints) -> None:
        column, count, at = self.column, len(offsets) - 1, _HEADER.size

        def take(items: int, width: int) -> np.ndarray:
            nonlocal at
            array = np.frombuffer(data, f"<u{width}", items, at)
            at += array.nbytes
            return array

        start, stored_start, blocks, listed, shaped, width, shape_width, items = _HEADER.unpack_from(data)
        self.checksums = take(blocks, 8).astype(np.uint64).data
        block_sizes = take(blocks, 4)
        self.bounds = self.stored = _running(start, block_sizes)
        if column.compression:
            self.stored = _running(stored_start, take(blocks, 4))
        sizes = take(listed, width)
        shapes = take(shaped * items, shape_width).reshape(shaped, items)
        self.shapes = shapes.copy() if shaped else None
        if (
            listed not in (1, count)
            or shaped not in (0, 1, count)
            or (shaped and not (0 < items <= MAX_RANK + 1 and shapes[:, 0].max() < items))
            or (column.size is not None and (listed, sizes[0], start) != self._uniform(column.size))
            or (width == 8 and sizes.max() > column.nbytes)
            or (blocks and not 0 < block_sizes.min() <= block_sizes.max() <= MAX_BLOCK)
            or start > column.nbytes
            or self.bounds[-1] > column.nbytes
            or not 0 <= self.stored[0] <= self.stored[-1] <= column.stored
        ):
            raise ValueError
        ends = np.arange(1, count + 1) * int(sizes[0]) if listed == 1 else sizes.cumsum(dtype=np.int64)
        if start + ends[-1] != self.bounds[-1]:
            raise ValueError
        # Other threads may be reading these offsets, so only final values are written to them.
        offsets[0] = start
        np.add(ends, start, out=offsets[1:])

    def _uniform(self, size: int) -> tuple[int, int, int]:
        return 1, size, self.first * size

    def shape(self, entry: int) -> tuple[int, ...]:
        if self.shapes is None:
            raise damage(index_name(self.column.folder), "lacks the shapes of an array field")
        rank, *axes = self.shapes[entry - self.first if len(self.shapes) > 1 else 0].tolist()
        return tuple(axes[:rank])

    def blocks_of(self, start: int, end: int) -> range:
        """The blocks that hold the stream's bytes from `start` up to `end`."""
        if start >= end:
            return range(0)
        return range(bisect_right(self.bounds, start) - 1, bisect_left(self.bounds, end))

    def bad_blocks(self, blocks: range, data: Buffer, origin: int) -> list[int]:
        """Those that fail their checksums. `data` is the stored stream from byte `origin` on."""
        view, stored, sums = memoryview(data), self.stored, self.checksums
        return [b for b in blocks if checksum(view[stored[b] - origin : stored[b + 1] - origin]) != sums[b]]

    def open_blocks(self, blocks: range, data: bytes) -> bytes:
        """Check the stored bytes of these blocks, and return them as they were before compression."""
        origin = self.stored[blocks.start]
        for block in self.bad_blocks(blocks, data, origin):
            raise self.damage(block, "fails its checksum")
        if not self.column.compression:
            return data
        view, parts = memoryview(data), []
        for block in blocks:
            part: Buffer = view[self.stored[block] - origin : self.stored[block + 1] - origin]
            size = self.bounds[block + 1] - self.bounds[block]
            if len(part) != size:
                part = inflate(part, size, self.column.chunk_name(origin // self.column.chunk_size))
            if len(part) != size:
                raise self.damage(block, "decompresses to the wrong size")
            parts.append(part)
        return b"".join(parts)

    def damage(self, block: int, cause: str) -> Damage:
        start = self.stored[block]
        ranges = list(self.column.ranges(start, max(self.stored[block + 1], start + 1)))
        where = ranges[0][0] if len(ranges) == 1 else f"{ranges[0][0]} (or a chunk up to {ranges[-1][0]})"
        return Damage(f"{where} {cause} at byte {ranges[0][1]:,}", *(name for name, _, _ in ranges))


def _running(start: int, sizes: np.ndarray) -> memoryview:
    bounds = np.empty(len(sizes) + 1, np.int64)
    bounds[0], bounds[1:] = start, sizes
    return bounds.cumsum().data


def shape_rows(shapes: Sequence[Sequence[int]]) -> Ints:
    """Shapes in the form that `encode_page` takes."""
    items = max(map(len, shapes)) + 1
    return np.array([(len(shape), *shape, *[0] * (items - 1 - len(shape))) for shape in shapes], np.int64)
