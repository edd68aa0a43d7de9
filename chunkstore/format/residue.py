"""What is left of a tar when its values are cut out, as frames from which it can be rebuilt.

Headers are nearly alike, so the blocks before the values are stored as matrices, with only the byte
columns that vary.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Annotated, NamedTuple

import msgspec
import numpy as np
import zstandard

from chunkstore.format.byte_ranges import all_zero, join_ranges
from chunkstore.format.records import Count, Record, damage, decode, encode, inflate
from chunkstore.format.rows import Ints, expand

BLOCK = 512
"""Bytes in a block of a tar."""

_CLASSES = 4
"""Blocks are sorted by how far before their value they stand: last, last but one, last but two, the rest."""
_MAX_FRAME = 256 << 20
_STRIP = 256


class _Matrix(Record, frozen=True):
    first: Annotated[bytes, msgspec.Meta(min_length=BLOCK, max_length=BLOCK)]
    varying: Annotated[bytes, msgspec.Meta(min_length=BLOCK // 8, max_length=BLOCK // 8)]
    columns: bytes


class _StoredFrame(Record, frozen=True):
    count: Count
    fields: tuple[bytes, ...]
    members: bytes
    matrices: tuple[_Matrix, ...]
    padding: bytes | None
    """`None` for zeros."""
    tail: bytes


class Frame(NamedTuple):
    """For each value: `gaps` blocks of `blocks`, the value, and its padding. Then `tail`."""

    fields: tuple[bytes, ...]
    codes: Ints
    rows: Ints
    gaps: Ints
    blocks: np.ndarray
    padding: bytes | None
    """All the values' padding, or `None` for zeros. Where it is empty, the next frame starts with it."""
    tail: bytes


def is_tar_header(block: bytes) -> bool:
    """Whether the block holds the sum of its own bytes, as a tar's headers do."""
    digits = block[148:156].partition(b"\0")[0].strip()
    if len(block) != BLOCK or not re.fullmatch(rb"[0-7]+", digits):
        return False
    blanked = block[:148] + b" " * 8 + block[156:]
    return int(digits, 8) in (sum(blanked), sum(memoryview(blanked).cast("b")))


def _block_classes(ends: Ints, gaps: Ints) -> Iterator[Ints]:
    for distance in range(1, _CLASSES):
        yield ends[gaps >= distance] - distance
    far = gaps >= _CLASSES
    yield expand((ends - gaps)[far], gaps[far] - (_CLASSES - 1))


def _pack_matrix(blocks: np.ndarray, index: Ints) -> _Matrix:
    first = blocks[index[0]]
    words = blocks.view(np.uint64)
    differences = np.zeros(BLOCK // 8, np.uint64)
    for start in range(0, len(index), _STRIP):  # A strip at a time stays in the processor's cache.
        strip = words.take(index[start : start + _STRIP], axis=0)
        strip ^= first.view(np.uint64)
        differences |= np.bitwise_or.reduce(strip, axis=0)
    varying = differences.view(np.uint8) != 0
    # Whole words are gathered first, and the varying bytes are then picked from those.
    varying_words = differences.nonzero()[0]
    first_words = index * (BLOCK // 8)
    gathered = words.ravel().take(first_words[:, None] + varying_words).view(np.uint8)
    columns = gathered.T[varying.reshape(-1, 8)[varying_words].ravel()]
    return _Matrix(first.tobytes(), np.packbits(varying).tobytes(), columns.tobytes())


def pack_frame(
    data: np.ndarray,
    starts: Ints,
    sizes: Ints,
    rows: Ints,
    codes: Ints,
    fields: Sequence[bytes],
    padded: bool = True,
) -> bytes:
    """`data` less its values. Without `padded`, it ends where its one value starts."""
    ends = starts
    if padded:
        padded_sizes = (sizes + (BLOCK - 1)) & -BLOCK
        ends = starts + padded_sizes
    gaps = (starts - np.concatenate(([0], ends[:-1]))) // BLOCK
    blocks = data[: len(data) // BLOCK * BLOCK].reshape(-1, BLOCK)
    matrices = tuple(
        _pack_matrix(blocks, index) for index in _block_classes(starts // BLOCK, gaps) if len(index)
    )
    padding: bytes | None = b""
    if padded:
        value_ends = starts + sizes
        padding = _padding(data, value_ends, ends - value_ends)
    members = np.stack((codes, np.diff(rows, prepend=0), gaps)).astype("<i4").tobytes()
    tail_start = ends[-1] if len(ends) else 0
    tail = data[tail_start:].tobytes()
    packed = zstandard.compress(
        encode(_StoredFrame(len(starts), tuple(fields), members, matrices, padding, tail)), 1
    )
    return len(packed).to_bytes(4, "little") + packed


def _padding(data: np.ndarray, starts: Ints, sizes: Ints) -> bytes | None:
    if all_zero(data, starts, sizes):
        return None
    return join_ranges(data, starts, sizes).tobytes()


def pack_raw(data: memoryview | np.ndarray) -> bytes:
    nothing = np.zeros(0, np.int64)
    return pack_frame(np.frombuffer(data, np.uint8), nothing, nothing, nothing, nothing, ())


def unpack_frames(data: bytes, name: str) -> Iterator[Frame]:
    at = 0
    while at < len(data):
        size = int.from_bytes(data[at : at + 4], "little")
        frame = decode(inflate(data[at + 4 : at + 4 + size], _MAX_FRAME, name), _StoredFrame, name)
        at += 4 + size
        try:
            unpacked = _unpack(frame)
        except (ValueError, StopIteration):
            raise damage(name, "holds a malformed residue") from None
        yield unpacked


def _unpack(frame: _StoredFrame) -> Frame:
    codes, steps, gaps = np.frombuffer(frame.members, "<i4").astype(np.int64).reshape(3, frame.count)
    if frame.count and (
        min(codes.min(), gaps.min()) < 0
        or codes.max() >= len(frame.fields)
        or gaps.sum() * BLOCK > _MAX_FRAME
    ):
        raise ValueError
    blocks = np.empty((int(gaps.sum()), BLOCK), np.uint8)
    matrices = iter(frame.matrices)
    for index in _block_classes(gaps.cumsum(), gaps):
        if len(index):
            matrix = next(matrices)
            varying = np.unpackbits(np.frombuffer(matrix.varying, np.uint8)).nonzero()[0]
            blocks[index] = np.frombuffer(matrix.first, np.uint8)
            blocks[index[:, None], varying] = (
                np.frombuffer(matrix.columns, np.uint8).reshape(len(varying), len(index)).T
            )
    return Frame(frame.fields, codes, steps.cumsum(), gaps, blocks, frame.padding, frame.tail)
