"""Members to the bytes of a tar. The same members give the same bytes on every run."""

from __future__ import annotations

import tarfile
from collections.abc import Sequence

import numpy as np

from chunkstore.format.byte_ranges import Buffer, copy_ranges, starts_of
from chunkstore.format.names import decode_text
from chunkstore.tar.headers import BLOCK

_RECORD = 20 * BLOCK
_MAX_NAME = 100
_MAX_SIZE = 8**11 - 1
_JOIN_BELOW = 8 << 10
_ZEROS = bytes(BLOCK)


def _info(name: str, size: int) -> tarfile.TarInfo:
    info = tarfile.TarInfo(name)
    info.size = size
    info.mode = 0o444
    return info


_TEMPLATE = np.frombuffer(_info("", 0).tobuf(tarfile.USTAR_FORMAT), np.uint8)
_TEMPLATE_SUM = int(_TEMPLATE[148:154].tobytes(), 8)


def header(name: bytes, size: int) -> bytes:
    """One member's header: ustar, unless its name or its size needs PAX."""
    plain = len(name) <= _MAX_NAME and size <= _MAX_SIZE
    info = _info(decode_text(name), size)
    return info.tobuf(tarfile.USTAR_FORMAT if plain else tarfile.PAX_FORMAT, "utf-8")


def padding(size: int) -> bytes:
    return _ZEROS[: -size % BLOCK]


def ending(size: int) -> bytes:
    """What ends a tar that has `size` bytes so far."""
    marker = 2 * BLOCK
    to_whole_record = -(size + marker) % _RECORD
    return bytes(marker + to_whole_record)


def _octal_digits(numbers: np.ndarray, count: int) -> np.ndarray:
    shifts = np.arange(3 * count - 3, -1, -3)
    return ((numbers[:, None] >> shifts) & 7).astype(np.uint8)


def _plain_headers(names: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """What `header` gives for each, as the rows of a matrix."""
    headers = np.empty((len(names), BLOCK), np.uint8)
    letters = names.view(np.uint8).reshape(len(names), -1)
    digits = _octal_digits(sizes, 11)
    headers[:] = _TEMPLATE
    headers[:, : names.itemsize] = letters
    headers[:, 124:135] = digits + ord("0")
    sums = _TEMPLATE_SUM + letters.sum(axis=1, dtype=np.int64) + digits.sum(axis=1, dtype=np.int64)
    headers[:, 148:154] = _octal_digits(sums, 6) + ord("0")
    return headers


def pack_members(names: Sequence[bytes], values: Sequence[Buffer]) -> list[Buffer]:
    if not names:
        return []
    sizes = np.fromiter(map(len, values), np.int64, len(values))
    name_array = np.array(names, "S")
    headers: Sequence[Buffer]
    if name_array.itemsize > _MAX_NAME or sizes.max() > _MAX_SIZE:
        headers = list(map(header, names, sizes.tolist()))
    elif sizes.sum() >= _JOIN_BELOW * len(sizes):
        headers = [row.data for row in _plain_headers(name_array, sizes)]
    else:
        return [_in_one_buffer(name_array, sizes, values)]
    parts: list[Buffer] = []
    for head, value in zip(headers, values, strict=True):
        parts += (head, value, padding(len(value)))
    return parts


def _in_one_buffer(names: np.ndarray, sizes: np.ndarray, values: Sequence[Buffer]) -> Buffer:
    """Small members are cheaper to copy together than to write one by one."""
    block_counts = 1 + (sizes + BLOCK - 1) // BLOCK
    header_blocks = starts_of(block_counts)
    blocks = np.zeros((int(block_counts.sum()), BLOCK), np.uint8)
    blocks[header_blocks] = _plain_headers(names, sizes)
    joined = np.frombuffer(b"".join(values), np.uint8)
    copy_ranges(joined, starts_of(sizes), blocks.reshape(-1), (header_blocks + 1) * BLOCK, sizes)
    return blocks.reshape(-1).data
