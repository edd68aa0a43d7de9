"""Sizes, names, values and fields as text: in a terminal, a notebook or the browser page."""

from __future__ import annotations

import base64
import math
import re
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NamedTuple

import numpy as np

from chunkstore.codecs.kinds import type_of_field
from chunkstore.format.manifest import Field
from chunkstore.progress import size_text
from chunkstore.read.selection import Selection

# Control characters, line separators, marks that reorder text, and the stand-ins for bytes that are not
# UTF-8.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str, *, keep: str = "") -> str:
    """With a backslash escape for each character that could steer a terminal, except those in `keep`."""
    if text.isprintable():
        return text

    def escape(match: re.Match[str]) -> str:
        character = match[0]
        if character in keep:
            return character
        if "\udc80" <= character <= "\udcff":
            return f"\\x{ord(character) - 0xDC00:02x}"
        return character.encode("unicode_escape").decode()

    return _UNPRINTABLE.sub(escape, text)


def shortened(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 1] + "…"


def shortened_id(key: str, limit: int) -> str:
    """Long ids are mostly paths, which differ at their ends."""
    return key if len(key) <= limit else "…" + key[1 - limit :]


def plain(value: Any) -> Any:
    """The value in strict JSON's types: bytes as `{"base64": ...}`, and as text what JSON has no word for."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key if isinstance(key, str) else str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, bytes):
        return {"base64": base64.b64encode(value).decode()}
    if isinstance(value, datetime):
        return value.isoformat()
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if value is None or isinstance(value, str | int | float):
        return value
    return str(value)


def range_note(array: np.ndarray) -> str:
    """Such as `, from 0 to 3`, to follow an array's shape."""
    if array.dtype.name == "bfloat16":
        array = array.astype(np.float32)
    if array.size == 0 or array.dtype.kind not in "biuf":
        return ""
    if array.dtype.kind != "f":
        return f", from {array.min()} to {array.max()}"
    numbers = array[~np.isnan(array)]
    note = ""
    if numbers.size:
        note += f", from {float(numbers.min()):.5g} to {float(numbers.max()):.5g}"
    if numbers.size < array.size:
        note += f", {array.size - numbers.size:,} NaN"
    return note


class FieldRow(NamedTuple):
    """One line of a table of fields. It describes the whole version, whichever rows a view has."""

    field: str
    type: str
    values: str
    size: str
    mean: str
    stored: str


def field_rows(selection: Selection) -> list[FieldRow]:
    return list(map(_field_row, selection.fields))


def _field_row(field: Field) -> FieldRow:
    kind = type_of_field(field).label(field)
    stored = size_text(field.stored_nbytes)
    if field.compression:
        stored += f" {field.compression}"
    mean = size_text(field.nbytes / field.length) if field.length else ""
    return FieldRow(printable(field.name), kind, f"{field.length:,}", size_text(field.nbytes), mean, stored)
