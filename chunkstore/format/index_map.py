"""One page of a column's index map: its values' sizes and shapes, and the blocks that hold them."""

from __future__ import annotations

import struct
from bisect import bisect_left, bisect_right
from collections.abc import Sequence

import numpy as np

from chunkstore.format.byte_ranges import Buffer
from chunkstore.format.hashing import block_checksums
from chunkstore.format.limits import MAX_BLOCK, MAX_RANK
from chunkstore.format.names import index_name
from chunkstore.format.records import Damage, checksum, damage, inflate
from chunkstore.format.rows import Ints
from chunkstore.format.segment import PAGE_BITS, Column

PAGE_ENTRIES = 1 << PAGE_BITS

_MANY_BLOCKS = 16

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
    places: Sequence[int] = (),
) -> bytes:
    """`shapes` has a row for each value: its rank, then its axes, then zeros.

    `stored_sizes` is empty unless the column is compressed, and `places` unless it is in a tar.
    """
    sizes = _narrow(sizes)
    shapes = np.empty((0, 0), np.uint8) if shapes is None else _narrow(shapes)
    counts = (len(checksums), len(sizes), len(shapes), sizes.itemsize, shapes.itemsize, shapes.shape[1])
    arrays = (
        np.array(checksums, "<u8"),
        np.array(block_sizes, "<u4"),
        np.array(stored_sizes, "<u4"),
        sizes,
        shapes,
        np.array(places, "<u8"),
    )
    return _HEADER.pack(start, stored_start, *counts) + b"".join(array.tobytes() for array in arrays)


def _narrow(values: np.ndarray) -> np.ndarray:
    """In the smallest unsigned type that fits, and only once if all are the same."""
    if (values == values[0]).all():
        values = values[:1]
    return values.astype(np.min_scalar_type(int(values.max())).newbyteorder("<"))


class IndexPage:
    """A parsed page. Block `b` holds the stream's bytes from `bounds[b]` up to `bounds[b + 1]`.

    `stored` is the same after compression. In a tar, the block starts at byte `places[b]`.
    """

    __slots__ = ("bounds", "checksums", "column", "first", "last", "places", "shapes", "stored")

    def __init__(self, column: Column, number: int, data: Buffer, offsets: Ints) -> None:
        """Fills `offsets`, which has room for the start of each of the page's values, and the last's end."""
        self.column = column
        self.first = number << PAGE_BITS
        self.last = self.first + len(offsets) - 1
        try:
            self._parse(data, offsets)
        except (ValueError, TypeError, OverflowError, struct.error):
            raise damage(index_name(column.folder), "holds a malformed index map") from None

    def _parse(self, data: Buffer, offsets: Ints) -> None:
        column = self.column
        parsed = _HEADER.size

        def take(items: int, width: int) -> np.ndarray:
            nonlocal parsed
            array = np.frombuffer(data, f"<u{width}", items, parsed)
            parsed += array.nbytes
            return array

        start, stored_start, blocks, listed, shaped, width, shape_width, items = _HEADER.unpack_from(data)
        self.checksums = take(blocks, 8).astype(np.uint64).data
        block_sizes = take(blocks, 4)
        self.bounds = _running(start, block_sizes)
        self.stored = _running(stored_start, take(blocks, 4)) if column.compression else self.bounds
        sizes = take(listed, width)
        shapes = take(shaped * items, shape_width).reshape(shaped, items)
        self.shapes = shapes.copy() if shaped else None
        places = take(blocks if column.tar else 0, 8)
        self.places = places.astype(np.int64).data
        self._check_blocks(start, block_sizes, places)
        self._check_shapes(shapes)
        self._fill_offsets(start, sizes, offsets)

    def _check_blocks(self, start: int, sizes: np.ndarray, places: np.ndarray) -> None:
        column = self.column
        _require(start <= column.nbytes and self.bounds[-1] <= column.nbytes)
        _require(0 <= self.stored[0] <= self.stored[-1] <= column.stored)
        if len(sizes):
            _require(0 < sizes.min() <= sizes.max() <= MAX_BLOCK)
        if column.tar and len(sizes):
            _require(places.max() < column.tar.size and (places + sizes).max() <= column.tar.size)

    def _check_shapes(self, shapes: np.ndarray) -> None:
        listed, items = shapes.shape
        _require(listed in (0, 1, self.last - self.first))
        if listed:
            _require(0 < items <= MAX_RANK + 1 and shapes[:, 0].max() < items)

    def _fill_offsets(self, start: int, sizes: np.ndarray, offsets: Ints) -> None:
        column = self.column
        count = self.last - self.first
        _require(len(sizes) in (1, count))
        _require(sizes.itemsize < 8 or sizes.max() <= column.nbytes)
        if column.size is not None:
            _require(len(sizes) == 1 and sizes[0] == column.size and start == self.first * column.size)
        if len(sizes) == 1:
            _require(count * int(sizes[0]) <= column.nbytes)
            ends = np.arange(1, count + 1) * int(sizes[0])
        else:
            ends = sizes.cumsum(dtype=np.int64)
        _require(start + ends[-1] == self.bounds[-1] and (sizes.itemsize < 8 or ends.min() >= 0))
        offsets[0] = start
        np.add(ends, start, out=offsets[1:])

    def shape(self, entry: int) -> tuple[int, ...]:
        if self.shapes is None:
            raise damage(index_name(self.column.folder), "lacks the shapes of an array field")
        # One shape stands for all that are alike.
        place = entry - self.first if len(self.shapes) > 1 else 0
        rank, *axes = self.shapes[place].tolist()
        return tuple(axes[:rank])

    def blocks_of(self, start: int, end: int) -> range:
        """The blocks that hold the stream's bytes from `start` up to `end`."""
        if start >= end:
            return range(0)
        return range(bisect_right(self.bounds, start) - 1, bisect_left(self.bounds, end))

    def open_blocks(self, blocks: range, data: Buffer) -> bytes:
        """Check the stored bytes of these blocks, and return them as they were before compression."""
        stored = self.stored
        origin = stored[blocks.start]
        if len(blocks) >= _MANY_BLOCKS and not self.column.compression:
            found = block_checksums(data, np.diff(stored[blocks.start : blocks.stop + 1]))
            if np.array_equal(found, self.checksums[blocks.start : blocks.stop]):
                return bytes(data)
        whole = memoryview(data)
        parts: list[Buffer] = []
        for block in blocks:
            part = whole[stored[block] - origin : stored[block + 1] - origin]
            if checksum(part) != self.checksums[block]:
                raise self.damage(block, "fails its checksum")
            if self.column.compression:
                parts.append(self._inflated(block, part))
        return b"".join(parts) if self.column.compression else bytes(data)

    def _inflated(self, block: int, part: Buffer) -> Buffer:
        size = self.bounds[block + 1] - self.bounds[block]
        if len(part) != size:
            part = inflate(part, size, self.column.chunk_name(self.stored[block] // self.column.chunk_size))
        if len(part) != size:
            raise self.damage(block, "decompresses to the wrong size")
        return part

    def damage(self, block: int, cause: str) -> Damage:
        start = self.stored[block]
        ranges = list(self.column.ranges(start, max(self.stored[block + 1], start + 1)))
        chunks = [name for name, _, _ in ranges]
        if self.column.tar:
            return Damage(
                f"the shard {self.column.tar.location} {cause} at byte {self.places[block]:,}", *chunks
            )
        where = chunks[0] if len(chunks) == 1 else f"{chunks[0]} (or a chunk up to {chunks[-1]})"
        return Damage(f"{where} {cause} at byte {ranges[0][1]:,}", *chunks)


def plain_blocks(column: Column, numbers: range, pages: Sequence[Buffer]) -> tuple[Ints, np.ndarray] | None:
    """The sizes and checksums of the blocks of full pages, in an uncompressed column of values of one size.

    It is the quick way through a scan of numbers. `None` if there is a page that `IndexPage` must judge.
    """
    page_bytes = PAGE_ENTRIES * (column.size or 0)
    if not 0 < numbers.stop * page_bytes <= min(column.nbytes, column.stored):
        return None
    listed_sizes = []
    listed_checksums = []
    for number, data in zip(numbers, pages, strict=True):
        if len(data) < _HEADER.size:
            return None
        start, _, blocks, listed, shaped, width, _, _ = _HEADER.unpack_from(data)
        size_start = _HEADER.size + 12 * blocks
        if start != number * page_bytes or not blocks or listed != 1 or shaped:
            return None
        if width not in (1, 2, 4, 8) or size_start + width > len(data):
            return None
        if int.from_bytes(data[size_start : size_start + width], "little") != column.size:
            return None
        listed_checksums.append(data[_HEADER.size : _HEADER.size + 8 * blocks])
        listed_sizes.append(data[_HEADER.size + 8 * blocks : size_start])
    sizes = np.frombuffer(b"".join(listed_sizes), "<u4").astype(np.int64)
    last_blocks = np.cumsum([len(own) // 4 for own in listed_sizes]) - 1
    if (np.diff(sizes.cumsum()[last_blocks], prepend=0) != page_bytes).any():
        return None
    if not 0 < sizes.min() <= sizes.max() <= MAX_BLOCK:
        return None
    return sizes, np.frombuffer(b"".join(listed_checksums), "<u8")


def _require(condition: object) -> None:
    if not condition:
        raise ValueError


def _running(start: int, sizes: np.ndarray) -> memoryview:
    bounds = np.empty(len(sizes) + 1, np.int64)
    bounds[0] = start
    bounds[1:] = sizes
    return bounds.cumsum().data


def shape_rows(shapes: Sequence[Sequence[int]]) -> Ints:
    """Shapes in the form that `encode_page` takes."""
    items = max(map(len, shapes)) + 1
    return np.array([(len(shape), *shape, *[0] * (items - 1 - len(shape))) for shape in shapes], np.int64)
