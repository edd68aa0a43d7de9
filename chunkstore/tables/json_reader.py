"""Arrow's JSON reader, for documents that fit the types which have been settled so far.

It makes no Python object and frees the GIL, so batches can be read on several cores. It never settles a type
and never reports an error: a batch that is in any doubt is left to the decoders.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from chunkstore.tables.buffers import StoredValues
from chunkstore.tables.settling import EXACT_IN_FLOAT, Settled

_MAX_BLOCK = 1 << 30
_MAX_CELLS = 1 << 22
"""A key takes room in every row, even where it is absent, and several batches are read at once."""
_NOT_JSON = (b"Inf", b"-NaN", b"nul", b"01", b"1.", b"1,")


def read_objects(lines: StoredValues, arrow_type: pa.StructType) -> pa.StructArray | None:
    """The documents that `as_lines` gave, if they are surely what decoding gives, and widen no type."""
    if lines.joined().size >= _MAX_BLOCK or len(lines.values) * _width(arrow_type) > _MAX_CELLS:
        return None
    objects = _parse(lines.joined(), arrow_type)
    if objects is None or len(objects) != len(lines.values):
        return None
    if any(map(_may_hide_integers, _leaves(objects))):
        return None
    return objects


def readable_type(settled: Settled) -> pa.StructType | None:
    """The type of whole documents, if Arrow's reader can give it."""
    arrow_type = settled.type
    if not pa.types.is_struct(arrow_type) or settled.json_text_paths() or _has_nulls_in_list(arrow_type):
        return None
    return arrow_type if _is_strict() else None


def as_lines(stored: StoredValues) -> StoredValues | None:
    """The documents with a line break after each, if each is UTF-8 and in braces.

    No JSON value goes on across `}`, a line break and `{`. So if a parser finds as many values as there are
    documents, each document is one.
    """
    if not stored.is_utf8():
        return None
    if not _are_in_braces(stored):
        trimmed = pc.ascii_trim(stored.values.view(pa.large_string()), " \t\r\n")
        stored = stored._replace(values=trimmed.view(pa.large_binary()))
        if not _are_in_braces(stored):
            return None
    empty, newline = pa.array([b"", b"\n"], pa.large_binary())
    return stored._replace(values=pc.binary_join_element_wise(stored.values, empty, newline))


def _are_in_braces(stored: StoredValues) -> bool:
    offsets = stored.offsets()
    if len(offsets) < 2 or (offsets[1:] == offsets[:-1]).any():
        return False
    letters = np.frombuffer(stored.joined(), np.uint8)
    return bool((letters[offsets[:-1]] == ord("{")).all() and (letters[offsets[1:] - 1] == ord("}")).all())


def _parse(lines: pa.Buffer, arrow_type: pa.StructType) -> pa.StructArray | None:
    # In one block, a document may have line breaks of its own.
    reading = pyarrow.json.ReadOptions(use_threads=False, block_size=lines.size + 1)
    # A key that Arrow is told to ignore is hardly checked, so it reads only whole documents.
    parsing = pyarrow.json.ParseOptions(pa.schema(arrow_type), unexpected_field_behavior="error")
    try:
        table = pyarrow.json.read_json(pa.BufferReader(lines), reading, parsing)
    except pa.ArrowException:
        return None
    documents = table.to_struct_array()
    return documents.chunk(0) if documents.num_chunks == 1 else None


@cache
def _is_strict() -> bool:
    """Whether Arrow refuses what `json.loads` does, which depends on its release."""
    arrow_type = pa.struct([("a", pa.float64())])
    return all(_parse(pa.py_buffer(b'{"a":%b}' % text), arrow_type) is None for text in _NOT_JSON)


def _has_nulls_in_list(arrow_type: pa.DataType, is_in_list: bool = False) -> bool:
    """Arrow's reader miscounts the items of such lists."""
    if pa.types.is_list(arrow_type):
        return _has_nulls_in_list(arrow_type.value_type, True)
    if pa.types.is_struct(arrow_type):
        return any(_has_nulls_in_list(field.type, is_in_list) for field in arrow_type)
    return is_in_list and pa.types.is_null(arrow_type)


def _width(arrow_type: pa.DataType) -> int:
    """How many arrays it takes."""
    children = map(arrow_type.field, range(arrow_type.num_fields))
    return 1 + sum(_width(child.type) for child in children)


def _leaves(array: pa.Array) -> Iterator[pa.Array]:
    if pa.types.is_struct(array.type):
        for child in array.flatten():
            yield from _leaves(child)
    elif pa.types.is_list(array.type):
        yield from _leaves(array.flatten())
    else:
        yield array


def _may_hide_integers(array: pa.Array) -> bool:
    """Whether some float may have been written as an integer that it is not: a large one, or -0."""
    if not pa.types.is_floating(array.type):
        return False
    floats = array.drop_null().to_numpy()
    return bool((np.abs(floats) >= EXACT_IN_FLOAT).any() or np.signbit(floats[floats == 0]).any())
