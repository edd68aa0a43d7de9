"""Settles one Arrow type for plain values, such as those of a JSON key, that holds them all exactly."""

from __future__ import annotations

import json
import warnings
from contextlib import suppress
from itertools import chain, repeat
from types import NoneType
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

MAX_KEYS = 1000
"""Objects with more distinct keys than this are a mapping and not a record, so they stay JSON text."""
_MAX_DEPTH = 24
EXACT_IN_FLOAT = 1 << 53
_SCALARS = {bool: pa.bool_(), str: pa.string(), bytes: pa.binary(), float: pa.float64()}


class Settled:
    """What is known of all the values that `add` has been given. Its type only ever widens."""

    def __init__(self, depth: int = 0) -> None:
        self.kinds: set[type] = set()
        self.keys: dict[str, Settled] = {}
        self._items: Settled | None = None
        self._least = 0
        self._most = 0
        self._depth = depth
        self._is_irregular = False

    def add(self, values: list[Any]) -> None:
        self._add(values, set(map(type, values)))

    def add_and_convert(self, values: list[Any]) -> pa.Array:
        """The values, in the type that holds them and all the earlier ones."""
        kinds = set(map(type, values))
        if self.type == pa.int64() and kinds - {NoneType} == {int}:
            # Arrow finds the bounds several times faster than Python.
            with suppress(OverflowError):
                array = pa.array(values, pa.int64())
                self.add_array(array)
                return array
        self._add(values, kinds)
        return self._to_array(values)

    def add_array(self, array: pa.Array) -> None:
        """Add values that have `type` already. A float among them must not stand for a large integer."""
        if pa.types.is_struct(array.type):
            for inner, child in zip(self.keys.values(), array.flatten(), strict=True):
                inner.add_array(child)
        elif pa.types.is_list(array.type) and self._items:
            self._items.add_array(array.flatten())
        elif pa.types.is_integer(array.type) and array.null_count < len(array):
            self.add_bounds(*pc.min_max(array).as_py().values())

    def add_bounds(self, least: int, most: int) -> None:
        """Add whole numbers between these, where some have been added already."""
        self._least = min(self._least, least)
        self._most = max(self._most, most)

    def _add(self, values: list[Any], kinds: set[type]) -> None:
        self.kinds |= kinds - {NoneType}
        if int in kinds:
            whole = _only(values, int, kinds)
            self.add_bounds(min(whole), max(whole))
        if self._is_irregular or self.kinds not in ({dict}, {list}):
            return
        if self._depth >= _MAX_DEPTH:
            self._is_irregular = True
        elif dict in kinds:
            self._add_objects(_only(values, dict, kinds))
        elif list in kinds:
            self._items = self._items or Settled(self._depth + 1)
            self._items.add(list(chain.from_iterable(_only(values, list, kinds))))

    def _add_objects(self, objects: list[dict]) -> None:
        keys = dict.fromkeys(chain.from_iterable(objects))
        if len(keys.keys() | self.keys.keys()) > MAX_KEYS or not all(map(_is_name, keys)):
            self._is_irregular = True
            self.keys = {}
            return
        for key in keys:
            if key not in self.keys:
                self.keys[key] = Settled(self._depth + 1)
            self.keys[key].add(list(map(dict.get, objects, repeat(key))))

    @property
    def is_json_text(self) -> bool:
        return self._own_type() is None

    @property
    def type(self) -> pa.DataType:
        own = self._own_type()
        return pa.string() if own is None else own

    def _own_type(self) -> pa.DataType | None:
        if not self.kinds:
            return pa.null()
        if self.kinds == {int}:
            return self._integer_type()
        if self.kinds == {int, float} and max(-self._least, self._most) <= EXACT_IN_FLOAT:
            return pa.float64()
        if len(self.kinds) > 1 or self._is_irregular:
            return None
        if self.keys:
            return pa.struct([(key, settled.type) for key, settled in self.keys.items()])
        if self._items:
            return pa.list_(self._items.type)
        return _SCALARS.get(next(iter(self.kinds)))

    def _integer_type(self) -> pa.DataType | None:
        if self._least >= -(1 << 63) and self._most < 1 << 63:
            return pa.int64()
        if self._least >= 0 and self._most < 1 << 64:
            return pa.uint64()
        return None

    def json_text_paths(self) -> list[tuple[str, ...]]:
        """The keys that lead to each part that is JSON text. A list's items have the path of the list."""
        if self.is_json_text:
            return [()]
        if self._items:
            return self._items.json_text_paths()
        return [(key, *path) for key, own in self.keys.items() for path in own.json_text_paths()]

    def spellings(self, path: tuple[str, ...]) -> list[tuple[str, ...]]:
        """The keys that SQL would take for these, since it ignores case."""
        if not path:
            return [()]
        alike = [key for key in self.keys if key.lower() == path[0].lower()]
        return [(key, *rest) for key in alike for rest in self.keys[key].spellings(path[1:])]

    def _to_array(self, values: list[Any]) -> pa.Array:
        """The values must have been added."""
        if self.is_json_text:
            return text_array([None if value is None else json_text(value) for value in values])
        if self.kinds == {str}:
            return text_array(values)
        if not self.json_text_paths():
            try:
                return pa.array(values, self.type)
            except UnicodeError:
                pass  # Taken apart, the values come to `text_array`.
        is_null = pa.array([value is None for value in values], pa.bool_())
        if self._items:
            lists = [value or () for value in values]
            offsets = pa.array(np.cumsum([0, *map(len, lists)]), pa.int32())
            items = self._items._to_array(list(chain.from_iterable(lists)))
            return pa.ListArray.from_arrays(offsets, items, mask=is_null)
        objects = [value or {} for value in values]
        children = [own._to_array([item.get(key) for item in objects]) for key, own in self.keys.items()]
        return pa.StructArray.from_arrays(children, list(self.keys), mask=is_null)


def json_text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=repr)


def text_array(texts: list[Any]) -> pa.Array:
    """Half an emoji, or a name that is not UTF-8, leaves lone surrogates, which Arrow does not allow."""
    try:
        return pa.array(texts, pa.string())
    except UnicodeError as error:
        message = (
            f"The text {error.args[1]!r:.80} is not valid Unicode. In a table, such characters are U+FFFD."
        )
        warnings.warn(message, stacklevel=2)
    valid = [text and text.encode("utf-16", "surrogatepass").decode("utf-16", "replace") for text in texts]
    return pa.array(valid, pa.string())


def _only(values: list[Any], kind: type, kinds: set[type]) -> list[Any]:
    if len(kinds) == 1:
        return values
    return [value for value in values if type(value) is kind]


def _is_name(key: object) -> bool:
    return isinstance(key, str) and key.isprintable()
