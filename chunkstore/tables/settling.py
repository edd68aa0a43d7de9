"""Settles one Arrow type for plain values, such as those of a JSON key, that holds them all exactly."""

from __future__ import annotations

import json
import re
from collections.abc import Collection
from contextlib import suppress
from itertools import chain, repeat
from types import NoneType
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from chunkstore.errors import SchemaError

MAX_KEYS = 1000
"""Objects with more distinct keys than this are a mapping and not a record, so they stay JSON text."""
MAX_DEPTH = 24
EXACT_IN_FLOAT = 1 << 53
SCALARS = {bool: pa.bool_(), str: pa.string(), bytes: pa.binary(), float: pa.float64()}
_STAND_INS = {half: half - 0xD800 + 0x10F000 for half in range(0xD800, 0xE000)}
"""For each half of a surrogate pair, a character of the last private plane."""
STAND_IN = re.compile("[\U0010f000-\U0010f7ff]")

StandIns = list[str] | None
"""Where to note text that is not Unicode and has been given stand-ins. Without it, such text is refused."""


class Settled:
    """What is known of all the values that `add` has been given. Its type only ever widens."""

    def __init__(self, depth: int = 0) -> None:
        self.kinds: set[type] = set()
        self.keys: dict[str, Settled] = {}
        self.items: Settled | None = None
        self._least = 0
        self._most = 0
        self._depth = depth
        self._is_irregular = False

    def add(self, values: list[Any]) -> None:
        self._add(values, set(map(type, values)))

    def add_and_convert(self, values: list[Any], stand_ins: StandIns = None) -> pa.Array:
        """The values, in the type that holds them and all the earlier ones."""
        kinds = set(map(type, values))
        if self.type == pa.int64() and kinds - {NoneType} == {int}:
            # Arrow finds the bounds several times faster than Python.
            with suppress(OverflowError):
                array = pa.array(values, pa.int64())
                self.add_array(array)
                return array
        self._add(values, kinds)
        return self.to_array(values, stand_ins)

    def add_array(self, array: pa.Array) -> None:
        """Add values that have `type` already. A float among them must not stand for a large integer."""
        if pa.types.is_struct(array.type):
            for inner, child in zip(self.keys.values(), array.flatten(), strict=True):
                inner.add_array(child)
        elif pa.types.is_list(array.type) and self.items:
            self.items.add_array(array.flatten())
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
        if self._depth >= MAX_DEPTH:
            self._is_irregular = True
        elif dict in kinds:
            self._add_objects(_only(values, dict, kinds))
        elif list in kinds:
            self.items = self.items or Settled(self._depth + 1)
            self.items.add(list(chain.from_iterable(_only(values, list, kinds))))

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

    def add_keys(self, keys: Collection[str]) -> None:
        """Give objects at every depth these keys, with no values, where they lack them in any case."""
        for inner in (*self.keys.values(), *filter(None, [self.items])):
            inner.add_keys(keys)
        if self.kinds == {dict} and not self._is_irregular:
            known = set(map(str.lower, self.keys))
            self.keys.update((key, Settled(self._depth + 1)) for key in keys if key.lower() not in known)

    @property
    def is_uniform(self) -> bool:
        """Whether all the values are of one kind, and so are their parts."""
        if len(self.kinds) > 1 or self.is_json_text or self.type == pa.uint64():
            return False
        return all(inner.is_uniform for inner in (*self.keys.values(), *filter(None, [self.items])))

    @property
    def may_round(self) -> bool:
        """Whether it holds a whole number as a float that the next whole number would round to."""
        return self.kinds == {int, float} and max(-self._least, self._most) >= EXACT_IN_FLOAT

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
        if self.items:
            return pa.list_(self.items.type)
        return SCALARS.get(next(iter(self.kinds)))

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
        if self.items:
            return self.items.json_text_paths()
        return [(key, *path) for key, own in self.keys.items() for path in own.json_text_paths()]

    def spellings(self, path: tuple[str, ...]) -> list[tuple[str, ...]]:
        """The keys that SQL would take for these, since it ignores case."""
        if not path:
            return [()]
        alike = [key for key in self.keys if key.lower() == path[0].lower()]
        return [(key, *rest) for key in alike for rest in self.keys[key].spellings(path[1:])]

    def to_array(self, values: list[Any], stand_ins: StandIns) -> pa.Array:
        """The values must have been added."""
        if self.is_json_text:
            return text_array([None if value is None else json_text(value) for value in values], stand_ins)
        if self.kinds == {str}:
            return text_array(values, stand_ins)
        if not self.json_text_paths():
            try:
                return pa.array(values, self.type)
            except UnicodeError:
                pass  # Taken apart, the values come to `text_array`.
        is_null = pa.array([value is None for value in values], pa.bool_())
        if self.items:
            lists = [value or () for value in values]
            offsets = pa.array(np.cumsum([0, *map(len, lists)]), pa.int32())
            items = self.items.to_array(list(chain.from_iterable(lists)), stand_ins)
            return pa.ListArray.from_arrays(offsets, items, mask=is_null)
        objects = [value or {} for value in values]
        children = [
            own.to_array([item.get(key) for item in objects], stand_ins) for key, own in self.keys.items()
        ]
        return pa.StructArray.from_arrays(children, list(self.keys), mask=is_null)


def json_text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=repr)


def text_array(texts: list[Any], stand_ins: StandIns) -> pa.Array:
    """Half an emoji, or a name that is not UTF-8, leaves lone surrogates, which Arrow does not allow.

    Each has a stand-in of its own, so that texts keep their lengths, and those that differ still do.
    """
    try:
        return pa.array(texts, pa.string())
    except UnicodeError as error:
        if stand_ins is None:
            raise not_unicode(error.args[1]) from None
        stand_ins[:] = stand_ins or [error.args[1]]
    return pa.array([text and with_stand_ins(text) for text in texts], pa.string())


def with_stand_ins(text: str) -> str:
    return text if text.isascii() else text.translate(_STAND_INS)


def not_unicode(text: str) -> SchemaError:
    return SchemaError(
        f"The text {text!r:.80} is not valid Unicode, so no table can hold it. Mend it, or leave out its "
        "field or its sample; `where` can find that, and `to_pandas` keeps such text."
    )


def without_nan(array: pa.Array) -> pa.Array:
    """Null in place of NaN, which DuckDB puts above every number: `score > 0.9` would choose it."""
    kind = array.type
    if pa.types.is_struct(kind):
        children = [without_nan(array.field(place)) for place in range(kind.num_fields)]
        return pa.StructArray.from_arrays(children, fields=list(kind), mask=array.is_null())
    if pa.types.is_floating(kind):
        # A minimum passes on any NaN, and takes a fifth of the time of a test of each value.
        may_have_nan = array.null_count or np.isnan(array.to_numpy().min(initial=0))
        if may_have_nan:
            return pc.if_else(pc.is_nan(array), None, array)
    return array


def _only(values: list[Any], kind: type, kinds: set[type]) -> list[Any]:
    if len(kinds) == 1:
        return values
    return [value for value in values if type(value) is kind]


def _is_name(key: object) -> bool:
    return isinstance(key, str) and key.isprintable()
