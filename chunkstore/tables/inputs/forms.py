"""`Form`: what a column's values call for, and the one type of field that holds them all."""

from __future__ import annotations

import numpy as np

from chunkstore.codecs import kinds
from chunkstore.codecs.kinds import BOOL, BYTES, FLOAT, INT, JSON, MEDIA, STR, FieldType, field_type
from chunkstore.errors import SchemaError

Form = frozenset[str]
"""A word for each sort of value that was met. The form of a column is the union of its parts' forms."""

NO_VALUE: Form = frozenset()
EXACT = "as written"
"""Numbers keep their own kinds, as JSON's do. Those of typed columns may widen."""
EMPTY_LIST = "empty list"
JSON_TEXT = "JSON text"
"""In a column named `json`, that is a file's content. Taken for a string, it would be encoded twice."""

CELL = "cell"
"""Stands before each word for a cell of delimited text."""
CELL_TEXT = "cell text"
CELL_BOOL = "cell bool"
CELL_WHOLE = "cell whole"
CELL_LONG = "cell long"
"""A whole number that a float would round."""
CELL_POINT = "cell point"
CELL_COMMA = "cell comma"
CELL_UNCLEAR = "cell unclear"
"""A number under either decimal mark, as `1,234` is, but perhaps not the same one."""
CELL_IF_POINT = "cell grouped by commas"
CELL_IF_COMMA = "cell grouped by points"
CELL_LIKELY_POINT = "cell likely point"
"""Such as `1.200` where a point is usual. It is a fraction, unless other cells put that in doubt."""
BESIDE_COMMAS = "beside decimal commas"
"""Some cell of the same file is a number only if commas begin fractions."""
_UNCLEAR = {CELL_UNCLEAR, CELL_IF_POINT, CELL_IF_COMMA}
CELL_NO_VALUE = "cell no value"
"""Such as NA, which is text among text."""

_PLAIN = {"str": STR, "bytes": BYTES, "json": JSON, "bool": BOOL, "int": INT, "float": FLOAT}
_TYPES = _PLAIN | MEDIA | {"date": kinds.DATE, "time": kinds.DATETIME, "time with a zone": kinds.ZONED}
_WORDS = {own: word for word, own in _TYPES.items()}


def word_for(own: FieldType) -> str:
    return _WORDS.get(own) or f"{own.kind} {own.dtype}"


def _type_named(word: str) -> FieldType:
    return _TYPES.get(word) or field_type(*word.split())  # type: ignore[arg-type]


def are_cells(form: Form) -> bool:
    """Whether it is of delimited text."""
    return any(word.startswith(CELL) for word in form)


def is_unclear(form: Form) -> bool:
    """Whether it has numbers whose meaning only other cells can tell."""
    has_doubt = not form.isdisjoint(_UNCLEAR) or form >= {CELL_LIKELY_POINT, BESIDE_COMMAS}
    return has_doubt and form <= {*_UNCLEAR, CELL_LIKELY_POINT, BESIDE_COMMAS, CELL_WHOLE, CELL_NO_VALUE}


def type_for(name: str, form: Form) -> FieldType:
    """The type of a new field for a column that has values."""
    if are_cells(form):
        return _type_of_cells(name, form)
    types = set(map(_type_named, form - {EXACT, EMPTY_LIST, JSON_TEXT, BESIDE_COMMAS}))
    if JSON_TEXT in form:
        types.add(BYTES if types <= {BYTES} and EMPTY_LIST not in form else STR)
    if EMPTY_LIST in form and not (types and all(own.has_shapes for own in types)):
        types.add(JSON)
    if len(types) == 1:
        return types.pop()
    if all(own.is_bytes for own in types):
        media = types - {BYTES}
        return media.pop() if len(media) == 1 else BYTES
    if EXACT not in form and (wider := _wider(types)):
        return wider
    if all(own in (STR, JSON) or own.is_number or own.has_shapes for own in types):
        return JSON
    listed = " and ".join(sorted(form - {EXACT}))
    raise SchemaError(
        f"Column {name!r} holds {listed} in different files, which no one field can. Give it one type, or "
        "leave it out with columns=."
    )


def _wider(types: set[FieldType]) -> FieldType | None:
    """For numbers of several widths, or arrays of them."""
    are_arrays = all(own.has_shapes for own in types)
    if not (are_arrays or all(own.is_number for own in types)) or any(own.dtype == "bool" for own in types):
        return None
    dtype = np.result_type(*(np.dtype(own.dtype) for own in types)).name
    # NumPy widens int64 and uint64 to floats.
    if dtype.startswith("float") and all("int" in str(own.dtype) for own in types):
        return None
    if are_arrays:
        return field_type("array", dtype)
    return number_type(dtype)


def number_type(dtype: str) -> FieldType:
    """Numbers of Python's own widths make fields of plain numbers, and the others keep their dtypes."""
    return {"int64": INT, "float64": FLOAT, "bool": BOOL}.get(dtype) or field_type("scalar", dtype)


def _type_of_cells(name: str, form: Form) -> FieldType:
    """Numbers or booleans if all the cells plainly are that, and else text."""
    if is_unclear(form):
        beside = ", in a file that also has the likes of 0,5 or 1.000.000" if BESIDE_COMMAS in form else ""
        raise SchemaError(
            f"Column {name!r} has numbers such as 1,234 or 1.234, and none that shows which mark begins "
            f"a fraction{beside}. Pass decimal=',' or decimal='.'."
        )
    words = {CELL_POINT if word == CELL_LIKELY_POINT else word for word in form}
    words -= {CELL_NO_VALUE, BESIDE_COMMAS}
    if words == {CELL_BOOL}:
        return BOOL
    if words and words <= {CELL_WHOLE, CELL_LONG}:
        return INT
    words -= {CELL_WHOLE, CELL_UNCLEAR}
    is_of_one_mark = words - {CELL_IF_POINT} == {CELL_POINT} or words - {CELL_IF_COMMA} == {CELL_COMMA}
    return FLOAT if is_of_one_mark else STR
