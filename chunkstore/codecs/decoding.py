"""Chooses how to decode a byte field from its extension, as webdataset does."""

from __future__ import annotations

import codecs
import io
import json
import pickle
from collections.abc import Callable, Mapping
from functools import partial
from importlib.util import find_spec
from typing import Any, Literal

import msgpack

from chunkstore.codecs import expansion
from chunkstore.codecs.audio import SOUND_EXTENSIONS, decode_audio, has_soundfile
from chunkstore.codecs.extensions import FORMATS, split_extension
from chunkstore.codecs.images import IMAGE_CHOICES, decode_image, image_format
from chunkstore.codecs.npy import decode_npy, decode_npz
from chunkstore.codecs.tenbin import decode_ten
from chunkstore.errors import UsageError

Decode = Callable[[bytes], Any]
Audio = Literal["auto", "array"] | None
AllowPickle = bool | Literal["weights"]

_GUNZIP_PIECE = 64 << 20
_TOO_DEEP = "its lists and dicts are nested too deeply; the limit is about 1,000 levels"


class Decoder:
    """The options of `Dataset.decode`. It pickles if the functions in `decoders` do."""

    def __init__(
        self,
        image: str | None = "array",
        decoders: Mapping[str, Decode | None] | None = None,
        allow_pickle: AllowPickle = False,
        *,
        upright: bool = False,
        audio: Audio = "auto",
    ) -> None:
        _check_image(image)
        _check_decoders(decoders)
        _check_audio(audio)
        _check_allow_pickle(allow_pickle)
        if not isinstance(upright, bool):
            raise UsageError(f"upright must be True or False, not {upright!r}.")
        self.image = image
        self.decoders = dict(decoders or {})
        self.allow_pickle = allow_pickle
        self.upright = upright
        self.audio = audio

    @property
    def options(self) -> dict[str, Any]:
        """The keyword arguments that make this decoder again."""
        return {
            "image": self.image,
            "decoders": self.decoders,
            "allow_pickle": self.allow_pickle,
            "upright": self.upright,
            "audio": self.audio,
        }

    def for_field(self, name: str, media: str | None = None) -> Decode | None:
        """The function that decodes a field's values, or None if they stay bytes. `media` is the field's."""
        own = self._own_entry(name)
        if own is not None:
            return self.decoders[own]
        stem, extension = split_extension(
            {"image": "png", "audio": "wav", "video": ""}.get(media or "", name)
        )
        if self.audio == "array" and extension in SOUND_EXTENSIONS:
            return decode_audio
        if self.allow_pickle == "weights" and extension in ("pth", "pt"):
            return partial(_decode_torch, weights_only=True)
        match FORMATS.get(extension):
            case None if self.image and image_format(extension):
                return partial(decode_image, self.image, upright=self.upright)
            case None:
                return None
            case "gzip":
                return partial(_decode_gzip, self.for_field(stem) if stem else None)
            case "pickle" | "torch" if self.allow_pickle is not True:
                return None
            case "audio" if self.audio is None or not has_soundfile():
                return None
            case form:
                return _DECODERS[form]

    def is_plain_npy(self, name: str) -> bool:
        """Whether the built-in npy reader decodes this field, so that its values can be read in part."""
        return split_extension(name)[1] == "npy" and self._own_entry(name) is None

    def _own_entry(self, name: str) -> str | None:
        """The key in `decoders` for this field: its name, or else its longest extension."""
        if name in self.decoders:
            return name
        dotted = f".{name.lower()}"
        fitting = [key for key in self.decoders if dotted.endswith(f".{key.lower().removeprefix('.')}")]
        return max(fitting, key=len, default=None)


def _check_image(image: object) -> None:
    if image is None:
        return
    if not isinstance(image, str) or image not in IMAGE_CHOICES:
        raise UsageError(f"image must be None or one of {', '.join(IMAGE_CHOICES)}; not {image!r}.")
    if image.startswith("torch") and find_spec("torch") is None:
        raise UsageError(f"image={image!r} needs torch. Install it, or use image='array'.")


def _check_decoders(decoders: object) -> None:
    if decoders is None:
        return
    if not isinstance(decoders, Mapping):
        raise UsageError(f"decoders must map fields or extensions to functions, not be {decoders!r}.")
    for name, function in decoders.items():
        if not isinstance(name, str) or not (function is None or callable(function)):
            raise UsageError(
                "decoders must map a field or an extension to a function of bytes, or to None to leave "
                f"the bytes; it maps {name!r} to {function!r}."
            )


def _check_audio(audio: object) -> None:
    if audio not in ("auto", "array", None):
        raise UsageError(f"audio must be 'auto', 'array' or None, not {audio!r}.")
    if audio == "array" and not has_soundfile():
        raise UsageError(
            "audio='array' needs soundfile, which is in the extra 'audio'. Run `pip install soundfile`."
        )


def _check_allow_pickle(allow_pickle: object) -> None:
    if not isinstance(allow_pickle, bool) and allow_pickle != "weights":
        raise UsageError(f"allow_pickle must be True, False or 'weights', not {allow_pickle!r}.")
    if allow_pickle == "weights" and find_spec("torch") is None:
        raise UsageError("allow_pickle='weights' needs torch. Install it, or leave the values as bytes.")


def _decode_int(data: bytes) -> int:
    try:
        return int(bytes(data).removeprefix(codecs.BOM_UTF8))
    except ValueError:
        raise ValueError(f"it is not a whole number: {bytes(data[:40])!r}") from None


def _decode_text(data: bytes) -> str:
    # The same as "utf-8-sig", whose codec is several times slower on a short text.
    return str(data, "utf-8").removeprefix("\ufeff")


def _decode_json(data: bytes) -> Any:
    try:
        return json.loads(bytes(data))
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None


def _decode_msgpack(data: bytes) -> Any:
    try:
        if len(data) > 1024:
            # Unpacking reserves room for as many items as each list claims. Skipping reserves nothing.
            walker = msgpack.Unpacker(max_buffer_size=len(data), read_size=len(data))
            walker.feed(data)
            walker.skip()
        return msgpack.unpackb(data, strict_map_key=False)
    except msgpack.StackError:
        raise ValueError(_TOO_DEEP) from None
    except (msgpack.UnpackException, ValueError, TypeError) as error:
        raise ValueError(f"it is not one whole msgpack value ({error!r:.80})") from error


def _decode_torch(data: bytes, weights_only: bool = False) -> Any:
    import torch

    try:
        return torch.load(io.BytesIO(data), map_location="cpu", weights_only=weights_only)
    except pickle.UnpicklingError as error:
        if not weights_only:
            raise
        raise ValueError(
            "it is damaged, or holds more than tensors and plain values; if you trust it to run code, name "
            "its field .pth and pass allow_pickle=True, or give the field a function in decoders="
        ) from error


def _decode_gzip(inner: Decode | None, data: bytes) -> Any:
    plain = _gunzip(data)
    return plain if inner is None else inner(plain)


def _gunzip(data: bytes) -> bytes:
    """A large result is measured before it is kept, so that refusing one takes little memory."""
    import gzip
    import zlib

    # Deflate expands 1,032-fold at most, and a read allocates all that it asks for.
    piece = min(_GUNZIP_PIECE, 1032 * len(data) + 1)
    try:
        if piece < _GUNZIP_PIECE:
            return gzip.decompress(data)
        with gzip.open(io.BytesIO(data)) as stream:
            plain = stream.read(piece)
            size = len(plain)
            if size < piece:
                return plain
            del plain
            while more := len(stream.read(1 << 20)):
                size += more
                if size > expansion.MAX_DECODED:
                    raise expansion.too_large()
            stream.seek(0)
            return stream.read(size)
    except (OSError, EOFError, zlib.error) as error:
        raise ValueError(f"it is not a whole gzip file ({error})") from error


_DECODERS: dict[str, Decode] = {
    "int": _decode_int,
    "text": _decode_text,
    "json": _decode_json,
    "msgpack": _decode_msgpack,
    "npy": decode_npy,
    "npz": decode_npz,
    "ten": decode_ten,
    "audio": decode_audio,
    "pickle": pickle.loads,
    "torch": _decode_torch,
}
