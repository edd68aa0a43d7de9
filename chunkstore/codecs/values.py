"""Exact conversions of numbers, arrays, dicts and lists. Their errors give the cause alone."""

from __future__ import annotations

import sys
from functools import cache
from typing import Any

import msgpack
import numpy as np

from chunkstore.errors import UnsupportedFormatError
from chunkstore.format.limits import MAX_NESTING

_NUMPY_TYPES = {np.dtype(code).name for code in "?bhilqBHILQefdgFDG"}
_ML_PREFIXES = ("bfloat16", "float8_", "float6_", "float4_", "int4", "uint4", "int2", "uint2")


@cache
def numpy_dtype(name: str | None) -> np.dtype:
    """The dtype that a field names."""
    if name in _NUMPY_TYPES:
        return np.dtype(name).newbyteorder("<") if sys.byteorder == "big" else np.dtype(name)
    if name and name.startswith(_ML_PREFIXES):
        try:
            import ml_dtypes

            return np.dtype(getattr(ml_dtypes, name))
        except (ImportError, AttributeError):
            raise UnsupportedFormatError(
                f"The dtype {name} needs a recent ml_dtypes package. Run `pip install -U ml_dtypes`."
            ) from None
    raise UnsupportedFormatError(f"The dtype {name!r} is not known to this chunkstore, or on this platform.")


@cache
def dtype_name(dtype: np.dtype) -> str:
    if dtype.name in _NUMPY_TYPES or dtype.name.startswith(_ML_PREFIXES):
        return dtype.name
    raise TypeError(f"only numeric and boolean dtypes can be stored, not {dtype}")


def from_torch(value: Any) -> Any:
    """A torch tensor as an array; anything else as it is."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(value, torch.Tensor):
        return value
    if value.device.type != "cpu":
        raise TypeError(f"the tensor is on {value.device}; call .cpu() on it")
    value = value.detach().resolve_conj().resolve_neg()
    name = str(value.dtype).removeprefix("torch.")
    if name in _NUMPY_TYPES or not name.startswith(_ML_PREFIXES):
        return value.numpy()
    return value.view(getattr(torch, f"int{8 * value.element_size()}")).numpy().view(numpy_dtype(name))


def unmasked(array: np.ndarray) -> np.ndarray:
    if hasattr(array, "mask"):
        raise TypeError("a masked array would lose its mask; store its data and its mask as two fields")
    return array


def describe(value: Any) -> str:
    """A value's type, for messages."""
    if isinstance(value, np.ndarray):
        return f"{value.dtype} array"
    return type(value).__name__


def array_of_list(numbers: list) -> np.ndarray:
    """NumPy makes floats of whole numbers that stand beside a float, which rounds the large ones."""
    array = np.asarray(numbers)
    if array.dtype.kind not in "fc" or array.itemsize < 8:
        return array
    is_large = np.abs(array.real) >= 2.0**53
    if is_large.any():
        originals = np.array(numbers, object)[is_large]
        for original, converted in zip(originals, array.real[is_large], strict=True):
            if np.asarray(original).dtype.kind in "iu" and int(original) != int(converted):
                raise ValueError(
                    f"it would lose information: {int(original)} has no equal among the floats that the "
                    "other numbers call for; pass an array of one dtype"
                )
    return array


def cast_exactly(array: np.ndarray, dtype: str | None) -> np.ndarray:
    """The array in a field's dtype, if that changes none of its numbers."""
    target = numpy_dtype(dtype)
    if array.dtype == target:
        return array
    if dtype_name(array.dtype) == dtype:
        return array.astype(target)
    if array.size and (array.dtype == bool) != (target == np.dtype(bool)):
        raise TypeError("booleans and numbers do not mix; convert it first")
    with np.errstate(all="ignore"):
        result = _cast_quietly(array, target)
        back = _cast_quietly(result, array.dtype)
        # The round trip shows rounding, and the direct comparison shows a sign that wrapped both ways.
        is_equal = (back == array) & (result == array)
        is_nan_in_both = (result != result) & (array != array)
    if not (is_equal | is_nan_in_both).all():
        raise ValueError(f"it would lose information; round or cast it to {dtype} first")
    return result


def _cast_quietly(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """NumPy would warn of dropping an imaginary part, and a warning can only be silenced for all threads."""
    if array.dtype.kind == "c" and dtype.kind != "c":
        array = array.real
    return array.astype(dtype)


def pack_plain(value: Any) -> bytes:
    """A dict or list of plain values, as msgpack."""
    try:
        data = msgpack.packb(value, strict_types=True, default=_plain, unicode_errors="surrogatepass")
    except ValueError:
        _check_nesting(value)
        raise
    if len(data) > MAX_NESTING:
        _check_nesting(value)
    return data


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic) and value.dtype.kind in "biufSU" and value.dtype.char != "g":
        return value.item()
    if type(value) is int:
        raise ValueError("it holds an integer that does not fit in 64 bits")
    for base in (dict, list):
        if isinstance(value, base):
            return base(value)
    remedy = "make it a list" if isinstance(value, tuple | set) else "give it a field of its own"
    raise TypeError(f"it holds a {describe(value)}, which would not come back as one; {remedy}")


def _check_nesting(value: Any) -> None:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_NESTING):
        # By identity, so that a list that is held many times is walked once.
        inner = {}
        for container in level:
            items = container.values() if isinstance(container, dict) else container
            inner.update({id(item): item for item in items if isinstance(item, dict | list)})
        level = list(inner.values())
        if not level:
            return
    raise ValueError(f"it is nested more than {MAX_NESTING} deep")


def unpack_plain(data: bytes) -> Any:
    return msgpack.unpackb(data, strict_map_key=False, unicode_errors="surrogatepass")
