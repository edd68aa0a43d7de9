"""NumPy's `.npy` and `.npz` files, with no pickled objects and no trust in the sizes that they claim."""

from __future__ import annotations

import ast
import io
import math
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from chunkstore.codecs import expansion

HEADER_PROBE = 4096
"""This many bytes hold the header of any array that is not a record with hundreds of columns."""

_MAGIC = b"\x93NUMPY"
_MAX_HEADER = 65_535
_ML_DTYPE = re.compile(r"bfloat16|float[468]_\w+|u?int[124]")


class NpyHeader(NamedTuple):
    """What an `.npy` file holds. The elements start at byte `offset`."""

    dtype: np.dtype
    shape: tuple[int, ...]
    fortran_order: bool
    offset: int

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def parse_header(prefix: bytes) -> NpyHeader:
    """Read the header from the first bytes of a file. The caller checks `nbytes` against the file's size."""
    if len(prefix) < 12 or prefix[:6] != _MAGIC:
        raise ValueError("it does not start like an npy file")
    if prefix[6] == 1:
        offset = 10 + prefix[8] + (prefix[9] << 8)
    elif prefix[6] in (2, 3):
        offset = 12 + int.from_bytes(prefix[8:12], "little")
    else:
        raise ValueError(f"it is an npy file of an unknown version, {prefix[6]}")
    if offset - 12 > _MAX_HEADER:
        raise ValueError(f"its npy header claims {offset:,} bytes, over the limit of {_MAX_HEADER:,}")
    if offset > len(prefix) or offset < 12:
        raise ValueError("its npy header is cut short")
    return _parse(bytes(prefix[:offset]))


@lru_cache(maxsize=512)
def _parse(header: bytes) -> NpyHeader:
    version = header[6]
    start = 10 if version == 1 else 12
    encoding = "utf-8" if version == 3 else "latin-1"
    try:
        text = header[start:].decode(encoding)
        # Python 2 wrote sizes as `3L`.
        facts = ast.literal_eval(re.sub(r"(?<=\d)L(?=[,)])", "", text))
        descr = facts["descr"]
        shape = facts["shape"]
        fortran_order = facts["fortran_order"]
    except (SyntaxError, ValueError, TypeError, LookupError, RecursionError, MemoryError) as error:
        raise ValueError("its npy header is malformed") from error
    if type(shape) is not tuple or not all(type(size) is int and 0 <= size < 1 << 63 for size in shape):
        raise ValueError("its npy header has an impossible shape")
    dtype = _dtype(descr)
    if dtype.hasobject:
        raise ValueError("it holds pickled Python objects, which are never loaded from an npy file")
    if type(fortran_order) is not bool or dtype.shape or not dtype.itemsize:
        raise ValueError("its npy header is malformed")
    return NpyHeader(dtype, shape, fortran_order, len(header))


def _dtype(descr: Any) -> np.dtype:
    if isinstance(descr, str) and _ML_DTYPE.fullmatch(descr):
        try:
            import ml_dtypes  # noqa: F401  (teaches NumPy the name)
        except ImportError:
            raise ValueError(f"its dtype is {descr}, which needs `pip install ml_dtypes`") from None
    try:
        return np.lib.format.descr_to_dtype(descr)
    except (SyntaxError, ValueError, TypeError, LookupError, OverflowError, RecursionError) as error:
        raise ValueError(f"its npy header has an unknown dtype, {descr!r:.80}") from error


def decode_npy(data: bytes) -> np.ndarray:
    """The array, as a writable copy."""
    header = parse_header(data)
    dtype, shape, fortran_order, offset = header
    if header.nbytes > len(data) - offset:
        raise ValueError(
            f"its npy header claims {header.nbytes:,} bytes of data, but only {len(data) - offset:,} follow"
        )
    return np.ndarray(shape, dtype, data, offset, order="F" if fortran_order else "C").copy("K")


def encode_npy(array: np.ndarray) -> bytes:
    """The bytes that `np.save` writes for the array in C order, but for the dtypes of ml_dtypes."""
    return encode_header(array.dtype, array.shape) + array.tobytes()


@lru_cache(maxsize=512)
def encode_header(dtype: np.dtype, shape: tuple[int, ...]) -> bytes:
    """What goes before an array's elements in C order.

    `np.save` would describe bfloat16 and its kin as anonymous bytes. Their names keep the dtype, and
    `np.load` understands them once ml_dtypes is imported.
    """
    if dtype.hasobject:
        raise TypeError("an array of Python objects could only be saved by pickling it")
    descr = dtype.name if _ML_DTYPE.fullmatch(dtype.name) else np.lib.format.dtype_to_descr(dtype)
    if _dtype(descr) != dtype:
        raise TypeError(f"an npy file cannot describe the dtype {dtype}")
    stream = io.BytesIO()
    np.lib.format.write_array_header_1_0(stream, {"descr": descr, "fortran_order": False, "shape": shape})
    return stream.getvalue()


def decode_npz(data: bytes) -> dict[str, np.ndarray]:
    import zipfile
    import zlib

    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            entries = archive.infolist()
            if sum(entry.file_size for entry in entries) > max(expansion.MAX_DECODED, len(data)):
                raise expansion.too_large()
            arrays = {}
            for entry in entries:
                # zipfile bounds the output of these two methods only, and only in a read of a given size.
                if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                    raise ValueError("it is a zip file with a compression that NumPy does not write")
                with archive.open(entry) as member:
                    arrays[entry.filename.removesuffix(".npy")] = decode_npy(member.read(entry.file_size))
            return arrays
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, OverflowError) as error:
        raise ValueError(f"it is not a whole npz file ({error})") from error


def encode_npz(arrays: Mapping[str, np.ndarray]) -> bytes:
    import zipfile

    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        for name, array in arrays.items():
            # A bare ZipInfo has a fixed date, so the bytes are the same on every run.
            archive.writestr(zipfile.ZipInfo(f"{name}.npy"), encode_npy(array), zipfile.ZIP_DEFLATED)
    return stream.getvalue()
