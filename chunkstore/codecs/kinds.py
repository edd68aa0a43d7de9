"""`FieldType`: all that differs between the kinds of value that a field can hold.

Encoding raises `TypeError` or `ValueError`, with the cause alone; the writer adds the field and the id.
"""

from __future__ import annotations

import struct
from dataclasses import dataclass
from datetime import date, datetime
from functools import cache
from typing import Any, ClassVar

import numpy as np

from chunkstore.codecs import times, values
from chunkstore.codecs.encoding import encode_for_field, is_image, is_sound
from chunkstore.codecs.extensions import DOCUMENTS, format_of_name
from chunkstore.codecs.media import medium_of_name, sniff
from chunkstore.codecs.npy import encode_header
from chunkstore.format.limits import MAX_RANK
from chunkstore.format.manifest import TIMES, Field, Kind
from chunkstore.format.segment import Shape

Encoded = tuple[bytes, Shape | None]

_WRONG_TYPE = "convert it, or use another field"
_STRUCTS = {"int": struct.Struct("<q"), "float": struct.Struct("<d"), "bool": struct.Struct("?")}


@dataclass(frozen=True)
class FieldType:
    """The type of a field's values. Two fields can take each other's bytes if their types are equal.

    Attributes:
        kind, dtype, media: What the manifest records.
        format: What the values are to a table or a search, in the words of `extensions.FORMATS`.
        extension: That of a file which is `file_head` and then the stored bytes, if there is such a file.
        reader_feature: What a version with such a field must name, since older releases cannot read it.
    """

    kind: Kind
    dtype: str | None = None
    media: str | None = None

    is_bytes: ClassVar[bool] = False
    is_number: ClassVar[bool] = False
    has_shapes: ClassVar[bool] = False
    format: ClassVar[str | None] = None
    extension: ClassVar[str | None] = None
    reader_feature: ClassVar[str | None] = None

    def __str__(self) -> str:
        return self.media or self.kind

    def encode(self, value: Any, name: str) -> Encoded:
        """The bytes, and for an array the shape, of a value in the field of this name."""
        if type_of(value) != self:
            raise TypeError(_WRONG_TYPE)
        return self._pack(value), None

    def _pack(self, value: Any) -> bytes:
        raise NotImplementedError

    def decode(self, data: bytes) -> Any:
        """The value of these stored bytes. An array comes flat and read-only."""
        return data

    def file_head(self, shape: Shape | None) -> bytes:
        return b""

    def label(self, field: Field) -> str:
        """The type in a list of fields."""
        return self.media or self.kind

    def under_name(self, name: str) -> FieldType:
        """The type that a new field of this name takes for such values."""
        return self

    def member_name(self, name: str, start: bytes) -> str:
        """What follows the id in a tar, for a value of stored bytes that begins so."""
        return name


class _Bytes(FieldType):
    is_bytes = True
    extension = ""

    def encode(self, value: Any, name: str) -> Encoded:
        type_of(value)  # What no field takes is refused here too.
        return encode_for_field(name, values.from_torch(value)), None


class _Media(_Bytes):
    """Image, sound or video files of any format, under a name that need not say so."""

    def mark(self, data: bytes) -> bytes:
        """The bytes, in a form that gives a new field this type."""
        marked = _Marked(data)
        marked.type = self
        return marked

    def encode(self, value: Any, name: str) -> Encoded:
        lossless = {"image": "png", "audio": "wav"}.get(self.media or "")
        return super().encode(value, lossless if lossless and medium_of_name(name) != self.media else name)

    def under_name(self, name: str) -> FieldType:
        # A name such as jpg says it all, and the field then goes together with one from a tar.
        decodes_by_name = self != AUDIO or format_of_name(name) == "audio"
        return BYTES if medium_of_name(name) == self.media and decodes_by_name else self

    def member_name(self, name: str, start: bytes) -> str:
        found = sniff(start)
        return f"{name}.{found.extension}" if found and medium_of_name(name) != self.media else name


class _Marked(bytes):
    type: FieldType


class _Text(FieldType):
    format = "text"
    extension = "txt"

    def _pack(self, value: str) -> bytes:
        return value.encode("utf-8", "surrogatepass")

    def decode(self, data: bytes) -> str:
        return data.decode("utf-8", "surrogatepass")


class _Document(FieldType):
    format = "msgpack"
    _pack = staticmethod(values.pack_plain)
    decode = staticmethod(values.unpack_plain)

    def __str__(self) -> str:
        return "dict or list"


class _Numeric(FieldType):
    def __str__(self) -> str:
        return f"{self.dtype} {self.kind}"

    def label(self, field: Field) -> str:
        return str(values.numpy_dtype(self.dtype))


class _Scalar(_Numeric):
    """A NumPy scalar. It takes any number that its dtype holds exactly."""

    is_number = True

    def encode(self, value: Any, name: str) -> Encoded:
        if type_of(value).dtype is None or np.ndim(value):
            raise TypeError(_WRONG_TYPE)
        return values.cast_exactly(np.asarray(values.from_torch(value)), self.dtype).tobytes(), None

    def decode(self, data: bytes) -> Any:
        return np.ndarray((), values.numpy_dtype(self.dtype), data)[()]


class _Number(_Scalar):
    """One of Python's own numbers."""

    __str__ = FieldType.__str__
    label = FieldType.label

    def encode(self, value: Any, name: str) -> Encoded:
        if type_of(value) != self:
            return super().encode(value, name)
        try:
            return _STRUCTS[self.kind].pack(value), None
        except struct.error:
            raise ValueError("it does not fit in 64 signed bits") from None

    def decode(self, data: bytes) -> Any:
        return _STRUCTS[self.kind].unpack(data)[0]


class _Array(_Numeric):
    has_shapes = True
    format = extension = "npy"

    def encode(self, value: Any, name: str) -> Encoded:
        if type_of(value).has_shapes:
            array = np.asarray(values.from_torch(value))
        elif type(value) is list:
            array = values.array_of_list(value)
        else:
            raise TypeError(_WRONG_TYPE)
        if array.ndim > MAX_RANK:
            raise ValueError(f"it has {array.ndim} axes, and the limit is {MAX_RANK}")
        return values.cast_exactly(array, self.dtype).tobytes(), array.shape

    def decode(self, data: bytes) -> np.ndarray:
        return np.frombuffer(data, values.numpy_dtype(self.dtype))

    def file_head(self, shape: Shape | None) -> bytes:
        return encode_header(values.numpy_dtype(self.dtype), shape)

    def label(self, field: Field) -> str:
        lows = field.min_shape
        highs = field.max_shape
        if lows is None or highs is None or len(lows) != len(highs):
            return f"{super().label(field)}[...]"
        axes = (str(low) if low == high else f"{low}..{high}" for low, high in zip(lows, highs, strict=True))
        return f"{super().label(field)}[{', '.join(axes)}]"


class _Time(FieldType):
    format = "time"
    reader_feature = TIMES

    def __str__(self) -> str:
        return {"datetime": "datetime with no zone", "zoned_datetime": "datetime with a zone"}.get(
            self.kind, "date"
        )

    def _pack(self, value: Any) -> bytes:
        return times.pack_date(value) if self == DATE else times.pack_datetime(value)

    def decode(self, data: bytes) -> date:
        return times.unpack_date(data) if self == DATE else times.unpack_datetime(data)


_CLASSES: dict[Kind, type[FieldType]] = {
    "bytes": _Bytes, "str": _Text, "json": _Document, "scalar": _Scalar, "array": _Array,
    "int": _Number, "float": _Number, "bool": _Number,
    "date": _Time, "datetime": _Time, "zoned_datetime": _Time,
}  # fmt: skip


@cache
def field_type(kind: Kind, dtype: str | None, /) -> FieldType:
    return _CLASSES[kind](kind, dtype)


BYTES = field_type("bytes", None)
STR = field_type("str", None)
JSON = field_type("json", None)
BOOL = field_type("bool", "bool")
INT = field_type("int", "int64")
FLOAT = field_type("float", "float64")
DATE = field_type("date", None)
DATETIME = field_type("datetime", None)
ZONED = field_type("zoned_datetime", None)
MEDIA = {medium: _Media("bytes", None, medium) for medium in ("image", "audio", "video")}
IMAGE, AUDIO, VIDEO = MEDIA.values()
_PLAIN = {
    bytes: BYTES, bytearray: BYTES, memoryview: BYTES, str: STR, dict: JSON, list: JSON,
    bool: BOOL, int: INT, float: FLOAT,
}  # fmt: skip


def type_of_field(field: Field) -> FieldType:
    if field.media in MEDIA and field.kind == "bytes":
        return MEDIA[field.media]
    return field_type(field.kind, field.dtype)


def type_of(value: Any) -> FieldType:
    """The type that a field takes from its first value."""
    if type(value) in _PLAIN:
        return _PLAIN[type(value)]
    if type(value) is _Marked:
        return value.type
    if isinstance(value, date | np.datetime64):
        if times.is_date(value):
            return DATE
        return ZONED if isinstance(value, datetime) and value.utcoffset() is not None else DATETIME
    value = values.from_torch(value)
    if isinstance(value, np.ndarray):
        return field_type("array", values.dtype_name(values.unmasked(value).dtype))
    if isinstance(value, np.generic) and not isinstance(value, str | bytes):
        return field_type("scalar", values.dtype_name(value.dtype))
    for base, plain in _PLAIN.items():
        if isinstance(value, base):
            return plain
    if is_image(value) or is_sound(value):
        return BYTES
    raise TypeError(
        "a value must be bytes, str, a number, an array, a dict, a list, a datetime, a date, a PIL image "
        "or (array, rate); convert it, or pass encoders="
    )


def format_of(field: Field) -> str | None:
    """What a field holds, in the words of `extensions.FORMATS`: by its type, or else by its extension."""
    own = type_of_field(field)
    return format_of_name(field.name) if own == BYTES else own.format


def medium_of(field: Field) -> str | None:
    """image, audio or video, if a field's type or else its extension says so."""
    own = type_of_field(field)
    return medium_of_name(field.name) if own == BYTES else own.media


def is_text(field: Field) -> bool:
    return format_of(field) == "text"


def is_document(field: Field) -> bool:
    return format_of(field) in DOCUMENTS
