"""Makes a field's values of its stored bytes."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np

from chunkstore.codecs.values import ValueType, decode_array, numpy_dtype, value_decoder
from chunkstore.errors import ChunkstoreError
from chunkstore.format.manifest import KEY_FIELD, Field
from chunkstore.format.names import decode_text, segment_folder
from chunkstore.format.records import Damage, damage
from chunkstore.format.rows import Ints
from chunkstore.format.segment import Column
from chunkstore.read.columns import ColumnReader

Convert = Callable[[ColumnReader, int, bytes], Any]

_MALFORMED = (ValueError, TypeError, OverflowError, struct.error)


def misfit(column: ColumnReader, field: Field) -> Damage:
    return damage(segment_folder(column.column.folder), f"holds a value that does not fit {field.name!r}")


def converter(field: Field) -> Convert | None:
    """The function of a column, an entry and its bytes that gives the value. Bytes need none."""
    if field.kind == "bytes":
        return None
    dtype = numpy_dtype(field.dtype) if field.kind == "array" else None
    decode = decode_text if field.id == KEY_FIELD.id else value_decoder(ValueType(field.kind, field.dtype))

    def convert(column: ColumnReader, entry: int, data: bytes) -> Any:
        try:
            return decode(data) if decode else decode_array(data, dtype, column.shape(entry))  # type: ignore[arg-type]
        except ChunkstoreError:
            raise
        except _MALFORMED:
            raise misfit(column, field) from None

    return convert


def plain_converter(field: Field, column: Column) -> Callable[[bytes], Any] | None:
    """The function of its bytes alone that gives a value of this column, if it needs one and there is one."""
    if field.kind == "array":
        return (
            None
            if column.shape is None
            else partial(decode_array, dtype=numpy_dtype(field.dtype), shape=column.shape)
        )
    if field.dtype and column.size != numpy_dtype(field.dtype).itemsize:
        return None
    return value_decoder(ValueType(field.kind, field.dtype))


def cut_run(field: Field, column: ColumnReader, first: int, last: int) -> Iterable[Any]:
    """The values of consecutive entries that have been checked in memory.

    Bytes are cut out as they are asked for.
    """
    if field.id == KEY_FIELD.id:
        offsets = np.asarray(column.offsets[first : last + 1])
        if b"\0" not in (data := column.buffer[offsets[0] : offsets[-1]]):
            joined = np.insert(np.frombuffer(data, np.uint8), offsets[1:-1] - offsets[0], 0)
            return decode_text(joined.tobytes()).split("\0")
    values = column.cut(first, last)
    return (
        values if field.kind == "bytes" else convert_all(field, column, np.arange(first, last), list(values))
    )


def convert_all(field: Field, column: ColumnReader, entries: Ints, values: list[bytes]) -> list[Any]:
    if field.id == KEY_FIELD.id:
        return [data.decode("utf-8", "surrogateescape") for data in values]
    if field.kind in ("int", "float", "bool"):
        dtype = numpy_dtype(field.dtype)
        if column.column.size != dtype.itemsize:
            raise misfit(column, field)
        return np.frombuffer(b"".join(values), dtype).tolist()
    convert = converter(field)
    if convert is None:
        return values
    return [convert(column, entry, data) for entry, data in zip(entries.tolist(), values, strict=True)]
