"""Turns a typed value into the bytes that its field's extension calls for, or refuses to lose any of it."""

from __future__ import annotations

import io
import json
import pickle
import sys
from collections.abc import Callable
from datetime import date
from functools import partial
from typing import Any

import msgpack
import numpy as np

from chunkstore.codecs.audio import encode_audio
from chunkstore.codecs.extensions import FORMATS, split_extension
from chunkstore.codecs.images import encode_image, image_format
from chunkstore.codecs.npy import encode_npy, encode_npz
from chunkstore.codecs.tenbin import encode_ten
from chunkstore.codecs.values import from_torch, unmasked
from chunkstore.format.limits import MAX_NESTING

Encode = Callable[[Any], bytes]

_PLAIN = (str, int, float, dict, list, tuple, np.bool_, np.integer, np.floating)
_PICTURE_DTYPES = {
    # Rarer extensions (`rgb`, `im`, `fit`) are more likely just the name of an array.
    **dict.fromkeys(["jpg", "jpeg", "webp", "gif", "bmp", "ppm", "pbm", "avif"], ("bool", "uint8")),
    **dict.fromkeys(["png", "pgm", "jp2"], ("bool", "uint8", "uint16")),
    **dict.fromkeys(["tif", "tiff"], ("bool", "uint8", "uint16", "int32", "float32")),
}


def is_image(value: object) -> bool:
    """Whether this is a PIL image. If PIL was never imported, it cannot be."""
    module = sys.modules.get("PIL.Image")
    return module is not None and isinstance(value, module.Image)


def encode_for_field(name: str, value: Any) -> bytes:
    """Bytes stay as they are. Raises `TypeError` or `ValueError` if the value does not fit the extension."""
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    encode = encoder_for(name, value)
    if encode is None:
        kind = f"{value.dtype} array" if _is_array(value) else type(value).__name__
        raise TypeError(
            f"the extension {split_extension(name)[1]!r} has no lossless encoding for this {kind}; "
            f"pass bytes, or use a field whose name ends in {default_extension(value)!r}"
        )
    return encode(value)


def default_extension(value: Any) -> str:
    """The extension that a field gains on export when its own does not fit this typed value."""
    if is_image(value):
        return "png"
    if is_sound(value):
        return "wav"
    if _is_array(value) or isinstance(value, complex | np.complexfloating | np.longdouble):
        return "npy"
    if _is_int(value):
        return "cls"
    if isinstance(value, str | date):
        return "txt"
    if isinstance(value, np.generic) and not isinstance(value, _PLAIN):
        return "npy"
    return "json"


def encoder_for(name: str, value: Any) -> Encode | None:
    """How this field encodes values of this type and dtype, or None if its extension is not for them."""
    stem, extension = split_extension(name)
    match FORMATS.get(extension):
        case "gzip":
            inner = encoder_for(stem, value)
            if inner:
                return partial(_encode_gzip, inner)
        case "int" if _is_int(value) or (_is_array(value) and not value.ndim and _is_int(value.item())):
            return _encode_int
        case "text" if isinstance(value, str):
            return str.encode
        case "text" if isinstance(value, date):
            return _encode_time
        case "json" if isinstance(value, _PLAIN):
            return _encode_json
        case "msgpack" if isinstance(value, _PLAIN):
            return _encode_msgpack
        case "npy" if _is_array(value) or isinstance(value, np.generic | int | float | complex):
            return _encode_array
        case "npz" if isinstance(value, dict) and _are_named_arrays(value):
            return _encode_named_arrays
        case "ten" if _is_array(value) or (isinstance(value, list | tuple) and all(map(_is_array, value))):
            return _encode_array_list
        case "audio" if extension != "ogg" and is_sound(value):
            return partial(_encode_sound, extension)
        case "pickle":
            return partial(pickle.dumps, protocol=4)
        case "torch":
            return _encode_torch
        case None if _is_picture(value, extension):
            format_name = image_format(extension)
            if format_name:
                return partial(_encode_picture, format_name)
    return None


def _is_int(value: Any) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool | np.timedelta64)


def _is_array(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return isinstance(value, np.ndarray) or (torch is not None and isinstance(value, torch.Tensor))


def _are_named_arrays(value: dict) -> bool:
    return all(isinstance(name, str) and _is_array(array) for name, array in value.items())


def is_sound(value: Any) -> bool:
    """Whether this is `(array, rate)`, as decoding gives it."""
    return isinstance(value, tuple | list) and len(value) == 2 and _is_array(value[0]) and _is_int(value[1])


def _is_picture(value: Any, extension: str) -> bool:
    if not _is_array(value):
        return is_image(value)
    dtype = value.dtype.name if isinstance(value, np.ndarray) else str(value.dtype).removeprefix("torch.")
    return dtype in _PICTURE_DTYPES.get(extension, ())


def _as_array(value: Any) -> np.ndarray:
    if isinstance(value, np.ndarray):
        return np.asarray(unmasked(value))
    return np.asarray(from_torch(value.cpu()) if _is_array(value) else value)


def _encode_int(value: Any) -> bytes:
    return b"%d" % int(value)


def _encode_time(value: date) -> bytes:
    return value.isoformat().encode()


def _encode_array(value: Any) -> bytes:
    return encode_npy(_as_array(value))


def _encode_named_arrays(value: dict) -> bytes:
    return encode_npz({name: _as_array(array) for name, array in value.items()})


def _encode_array_list(value: Any) -> bytes:
    arrays = [value] if _is_array(value) else value
    return encode_ten([_as_array(array) for array in arrays])


def _encode_sound(extension: str, value: Any) -> bytes:
    return encode_audio(extension, _as_array(value[0]), int(value[1]))


def _encode_picture(format_name: str, value: Any) -> bytes:
    if not is_image(value):
        value = _as_array(value)
    return encode_image(format_name, value)


def _encode_json(value: Any) -> bytes:
    return json.dumps(as_plain(value, "JSON")).encode()


def _encode_msgpack(value: Any) -> bytes:
    try:
        return msgpack.packb(as_plain(value, "msgpack"))
    except OverflowError:
        raise ValueError("msgpack cannot hold an integer of more than 64 bits; use a json field") from None


def as_plain(value: Any, form: str, depth: int = 0) -> Any:
    """The value in built-in types, if `form` gives every part of it back. Tuples come back as lists."""
    if depth > MAX_NESTING:
        raise ValueError(f"its lists and dicts are nested more than {MAX_NESTING} deep, or hold themselves")
    if value is None or isinstance(value, str | int | float) or (form != "JSON" and isinstance(value, bytes)):
        return value
    # Plain loops take one stack frame a level, where comprehensions take two.
    if isinstance(value, list | tuple):
        items = []
        for item in value:
            items.append(as_plain(item, form, depth + 1))
        return items
    if isinstance(value, dict):
        entries = {}
        for key, item in value.items():
            if not isinstance(key, str) and (form == "JSON" or isinstance(key, tuple)):
                raise TypeError(f"{form} cannot keep the dict key {key!r}, which is not a str")
            entries[as_plain(key, form, depth + 1)] = as_plain(item, form, depth + 1)
        return entries
    if isinstance(value, np.generic) and value.dtype.kind in "biuf" and value.itemsize <= 8:
        return value.item()
    raise TypeError(f"{form} cannot hold a value of type {type(value).__name__}; give it a field of its own")


def _encode_torch(value: Any) -> bytes:
    import torch

    stream = io.BytesIO()
    torch.save(value, stream)
    return stream.getvalue()


def _encode_gzip(inner: Encode, value: Any) -> bytes:
    import gzip

    return gzip.compress(inner(value), mtime=0)
