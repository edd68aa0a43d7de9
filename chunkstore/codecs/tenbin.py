"""webdataset's `.ten` files: for each array, a record that describes it and a record of its elements."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterator, Sequence

import numpy as np

_MAGIC = b"~TenBin~"
_RECORD = struct.Struct("<8sq")
_DESCRIPTION = struct.Struct("<8s8sq")
_ALIGNMENT = 64
_DTYPES = frozenset(["f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"])


def decode_ten(data: bytes) -> list[np.ndarray]:
    """The arrays, as writable copies."""
    arrays: list[np.ndarray] = []
    records = _records(memoryview(data))
    for description in records:
        dtype, shape = _parse_description(description)
        elements = next(records, None)
        if elements is None or len(elements) != math.prod(shape) * dtype.itemsize:
            raise ValueError(f"its array {len(arrays)} does not have the data for its shape")
        arrays.append(np.frombuffer(elements, dtype).reshape(shape).copy())
    return arrays


def _records(data: memoryview) -> Iterator[memoryview]:
    offset = 0
    while offset < len(data):
        start = offset + _RECORD.size
        if start > len(data) or data[offset : offset + len(_MAGIC)] != _MAGIC:
            raise ValueError(f"it has no tenbin record at byte {offset:,}")
        _, size = _RECORD.unpack_from(data, offset)
        if not 0 <= size <= len(data) - start:
            raise ValueError(f"its record at byte {offset:,} claims {size:,} bytes, which are not there")
        yield data[start : start + size]
        offset = start + size + (-size % _ALIGNMENT)


def _parse_description(record: memoryview) -> tuple[np.dtype, tuple[int, ...]]:
    if len(record) >= _DESCRIPTION.size:
        code, _, rank = _DESCRIPTION.unpack_from(record)
        code = code.rstrip(b"\0").decode("latin-1")
        if code in _DTYPES and 0 <= rank <= min(64, (len(record) - _DESCRIPTION.size) // 8):
            shape = struct.unpack_from(f"<{rank}q", record, _DESCRIPTION.size)
            if min(shape, default=0) >= 0:
                return np.dtype(f"<{code}"), shape
    raise ValueError("it has a tenbin header with an unknown dtype or an impossible shape")


def encode_ten(arrays: Sequence[np.ndarray]) -> bytes:
    parts = []
    for array in arrays:
        code = array.dtype.str[1:]
        if code not in _DTYPES or np.dtype(code).name != array.dtype.name:
            raise TypeError(f"a ten file cannot hold the dtype {array.dtype}; use an npy or npz field")
        description = _DESCRIPTION.pack(code.encode(), b"", array.ndim)
        description += struct.pack(f"<{array.ndim}q", *array.shape)
        for record in (description, array.astype(f"<{code}", copy=False).tobytes()):
            parts += [_RECORD.pack(_MAGIC, len(record)), record, bytes(-len(record) % _ALIGNMENT)]
    return b"".join(parts)
