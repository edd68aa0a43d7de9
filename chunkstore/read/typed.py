"""Makes a field's values of its stored bytes."""

from __future__ import annotations

import struct
from collections.abc import Callable
from typing import Any

import numpy as np

from chunkstore.codecs.kinds import BOOL, FLOAT, INT, type_of_field
from chunkstore.codecs.values import numpy_dtype
from chunkstore.errors import ChunkstoreError
from chunkstore.format.manifest import KEY_FIELD, Field
from chunkstore.format.names import decode_text, segment_folder
from chunkstore.format.records import Damage, damage
from chunkstore.format.rows import Entry, Ints
from chunkstore.read.columns import ColumnReader

Convert = Callable[[ColumnReader, Entry, bytes], Any]

_MALFORMED = (ValueError, TypeError, OverflowError, struct.error)


def misfit(column: ColumnReader, field: Field) -> Damage:
    return damage(segment_folder(column.column.folder), f"holds a value that does not fit {field.name!r}")


def converter(field: Field) -> Convert | None:
    """The function of a column, an entry and its bytes that gives the value. Bytes need none."""
    own = type_of_field(field)
    if own.is_bytes:
        return None
    decode = own.decode
    has_shapes = own.has_shapes

    def convert(column: ColumnReader, entry: Entry, data: bytes) -> Any:
        try:
            if has_shapes:
                return decode(data).reshape(column.shape(entry)).copy()
            return decode(data)
        except ChunkstoreError:
            raise
        except _MALFORMED:
            raise misfit(column, field) from None

    return convert


def convert_all(field: Field, column: ColumnReader, entries: Ints, values: list[bytes]) -> list[Any]:
    if field.id == KEY_FIELD.id:
        return list(map(decode_text, values))
    if type_of_field(field) in (INT, FLOAT, BOOL):
        dtype = numpy_dtype(field.dtype)
        if column.column.size != dtype.itemsize:
            raise misfit(column, field)
        return np.frombuffer(b"".join(values), dtype).tolist()
    convert = converter(field)
    if convert is None:
        return values
    return [convert(column, entry, data) for entry, data in zip(entries.tolist(), values, strict=True)]
