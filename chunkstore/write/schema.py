"""The rules for ids, attrs and fields, and the fields' totals."""

from __future__ import annotations

from collections.abc import Mapping
from copy import deepcopy
from itertools import zip_longest
from typing import Any

from msgspec.structs import replace

from chunkstore.codecs.values import pack_plain
from chunkstore.errors import SchemaError
from chunkstore.format.limits import MAX_FIELDS, MAX_KEY, MAX_NAME, RESERVED_FIELDS
from chunkstore.format.manifest import Field
from chunkstore.format.names import decode_text, encode_text
from chunkstore.format.segment import Shape


def _checked_text(text: object, what: str, limit: int) -> bytes:
    if not isinstance(text, str):
        raise SchemaError(
            f"{what} must be a str, not {type(text).__name__} ({text!r:.60}). Convert it with str()."
        )
    try:
        data = encode_text(text)
    except UnicodeError:
        data = None
    if data is None or (not text.isascii() and decode_text(data) != text):
        raise SchemaError(f"{what} must be valid Unicode, but {text!r:.80} has a lone surrogate.")
    if not 0 < len(data) <= limit:
        raise SchemaError(f"{what} must have 1 to {limit:,} bytes, but {text!r:.80} has {len(data):,}.")
    return data


def check_key(key: object) -> bytes:
    return _checked_text(key, "An id", MAX_KEY)


def check_field_name(name: object) -> bytes:
    if name in RESERVED_FIELDS:
        raise SchemaError(f"{name!r} is reserved, and cannot be a field that is set. Use another name.")
    return _checked_text(name, "A field's name", MAX_NAME)


def check_field_count(count: int, name: str) -> None:
    if count > MAX_FIELDS:
        raise SchemaError(
            f"Field {name!r} would be one more than the limit of {MAX_FIELDS:,}. Keep rare values together "
            "in one dict field."
        )


def check_attrs(attrs: object) -> dict[str, Any]:
    try:
        if not isinstance(attrs, Mapping):
            raise TypeError(f"it is a {type(attrs).__name__}")
        pack_plain(dict(attrs))
    except (TypeError, ValueError) as error:
        raise SchemaError(f"attrs must be a dict of plain values, but {error}.") from error
    return deepcopy(dict(attrs))


def taken(key: str, count: int = 1) -> SchemaError:
    more = f", and so would {count - 1:,} more" if count > 1 else ""
    return SchemaError(
        f"The id {key!r} would be in the dataset twice{more}. Use another id, update the sample that has it, "
        "or pass on_duplicate='keep'."
    )


def widen(field: Field, low: Shape | None, high: Shape | None) -> Field:
    """The field with bounds that also take these in. Where ranks differ, so do the bounds' lengths."""
    if low is None or high is None:
        return field
    if field.min_shape is not None and field.max_shape is not None:
        low = tuple(map(min, zip(low, field.min_shape, strict=False)))
        high = tuple(map(max, zip_longest(high, field.max_shape, fillvalue=0)))
    return replace(field, min_shape=low, max_shape=high)


def add_totals(field: Field, length: int, nbytes: int, stored: int) -> Field:
    return replace(
        field,
        length=field.length + length,
        nbytes=field.nbytes + nbytes,
        stored_nbytes=field.stored_nbytes + stored,
    )


def blank(field: Field, number: int) -> Field:
    """The field's type and settings under another id, with no values."""
    settings = (field.chunk_size, field.compression)
    return Field(number, field.stored_name, field.kind, field.dtype, *settings, media=field.media)
