"""Documents as a column from which each comes back as it was, with its own keys and kinds of number.

That takes structs and lists where all the documents are alike, and JSON text where they are not.
"""

from __future__ import annotations

import json
from contextlib import suppress
from itertools import chain
from operator import itemgetter
from types import NoneType
from typing import Any

import msgspec
import pyarrow as pa

from chunkstore.codecs.encoding import as_plain
from chunkstore.codecs.kinds import JSON, type_of_field
from chunkstore.errors import SchemaError
from chunkstore.format.rows import Ints
from chunkstore.tables.arrow_columns import ArrowColumn
from chunkstore.tables.buffers import StoredValues
from chunkstore.tables.documents import QUICK_ERRORS
from chunkstore.tables.settling import MAX_DEPTH, MAX_KEYS, SCALARS

_ENCODER = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"))
_unpack = msgspec.msgpack.Decoder().decode


class ExactDocuments(ArrowColumn):
    settles = True

    @property
    def type(self) -> pa.DataType:
        return pa.null()

    def type_of(self, positions: Ints) -> pa.DataType | None:
        """The type that holds these samples' documents exactly, if any does."""
        documents = self._quickly_decoded(self._stored(positions))
        # A column's null stands for an absent document, and not for one that holds null.
        return None if None in documents else _exact_type(documents, 0)

    def read_as(self, positions: Ints, arrow_type: pa.DataType) -> pa.Array:
        stored = self._stored(positions)
        if arrow_type != pa.json_():
            return stored.spread(pa.array(self._quickly_decoded(stored), arrow_type))
        texts = []
        for turn, document in enumerate(self._decoded(stored)):
            try:
                texts.append(_ENCODER.encode(as_plain(document, "JSON")).encode("utf-8", "backslashreplace"))
            except (TypeError, ValueError) as error:
                raise SchemaError(
                    f"The values of field {self.field.name!r} differ in form, so they go out as JSON. But in "
                    f"sample {self._key(stored, turn)!r}, {error}. Or leave the field out with select()."
                ) from error
        return stored.spread(pa.array(texts, pa.string())).cast(arrow_type)

    def _quickly_decoded(self, stored: StoredValues) -> list[Any]:
        """As `_decoded`, but for msgpack's extension types, which have no exact type either way."""
        if type_of_field(self.field) == JSON:
            with suppress(*QUICK_ERRORS):
                return list(map(_unpack, stored.values.to_numpy(zero_copy_only=False).tolist()))
        return self._decoded(stored)


def _exact_type(values: list[Any], depth: int) -> pa.DataType | None:
    kinds = set(map(type, values))
    if NoneType in kinds:
        kinds.remove(NoneType)
        values = [value for value in values if value is not None]
    if not kinds:
        return pa.null()
    if len(kinds) > 1 or depth > MAX_DEPTH:
        return None
    if kinds == {dict}:
        return _struct_type(values, depth)
    if kinds == {list}:
        items = _exact_type(list(chain.from_iterable(values)), depth + 1)
        return None if items is None else pa.list_(items)
    if kinds == {int}:
        return pa.int64() if min(values) >= -(1 << 63) and max(values) < 1 << 63 else None
    if kinds == {str} and not all(map(str.isascii, values)):
        try:
            "".join(values).encode()
        except UnicodeError:
            return None
    return SCALARS.get(kinds.pop())


def _struct_type(objects: list[dict], depth: int) -> pa.DataType | None:
    keys = objects[0].keys()
    names = {key.lower() for key in keys if isinstance(key, str) and key and key.isprintable()}
    if not 0 < len(names) == len(keys) <= MAX_KEYS or set(map(len, objects)) != {len(keys)}:
        return None
    try:
        return _struct({key: _exact_type(list(map(itemgetter(key), objects)), depth + 1) for key in keys})
    except KeyError:
        return None


def _struct(types: dict[str, pa.DataType | None]) -> pa.DataType | None:
    return None if any(own is None for own in types.values()) else pa.struct(types)


def common_type(one: pa.DataType | None, other: pa.DataType | None) -> pa.DataType | None:
    """The type that holds the values of both with no change to any, if there is one."""
    if one is None or other is None:
        return None
    if one == other or other == pa.null():
        return one
    if one == pa.null():
        return other
    if (
        isinstance(one, pa.StructType)
        and isinstance(other, pa.StructType)
        and set(one.names) == set(other.names)
    ):
        return _struct({key: common_type(one.field(key).type, other.field(key).type) for key in one.names})
    lists = (pa.ListType, pa.FixedSizeListType)
    if isinstance(one, lists) and isinstance(other, lists):
        items = common_type(one.value_type, other.value_type)
        sizes = {getattr(own, "list_size", -1) for own in (one, other)}
        return None if items is None else pa.list_(items, sizes.pop() if len(sizes) == 1 else -1)
    if isinstance(one, pa.TimestampType) and isinstance(other, pa.TimestampType):
        return pa.timestamp(
            one.unit if one.unit == other.unit else "ns", one.tz if one.tz == other.tz else "UTC"
        )
    return None
