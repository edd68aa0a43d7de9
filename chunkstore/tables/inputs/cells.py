"""`RowBatch` and `Cells`: some rows of a table, in the one shape that every reader gives them."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from types import NoneType
from typing import Any, NamedTuple

import msgspec
import numpy as np

from chunkstore.checks import suggest
from chunkstore.codecs.extensions import DOCUMENTS, FORMATS, format_of_name, split_extension
from chunkstore.codecs.kinds import JSON, STR, FieldType
from chunkstore.codecs.labels import CLASSES, Successors, class_attrs, class_names, following, is_within
from chunkstore.codecs.values import array_of_list, cast_exactly, pack_plain
from chunkstore.errors import SchemaError, UnknownKeyError
from chunkstore.format.byte_ranges import Buffer
from chunkstore.format.limits import MAX_NESTING
from chunkstore.format.rows import Ints
from chunkstore.format.segment import Shape
from chunkstore.tables.inputs.forms import EMPTY_LIST, EXACT, JSON_TEXT, NO_VALUE, Form, type_for

BATCH_BYTES = 8 << 20
BATCH_ROWS = 1 << 16

REFUSALS = (TypeError, ValueError, OverflowError, RecursionError)
"""What `Cells` raise for a value that does not fit, with the cause alone."""

_WORDS = {str: "str", bool: "bool", int: "int", float: "float", bytes: "bytes", dict: "json"}
_ARRAY_WORDS = {int: "array int64", float: "array float64", bool: "array bool"}
_OPENS_NO_CONTAINER = bytes(set(range(256)) - {*range(0x80, 0xA0), *range(0xDC, 0xE0)})
_check_json = msgspec.json.Decoder(msgspec.Raw).decode
_INT64 = range(-(1 << 63), 1 << 63)


class TableDamage(SchemaError):
    """A file cannot be read from some place on. `on_error` may pass over it."""

    is_prefix_sound = True
    """Whether the rows before that place can be trusted."""


class EncodedCells(NamedTuple):
    """Values as `ColumnWriter.add` takes them."""

    data: Buffer | Sequence[Buffer]
    sizes: Ints
    shapes: Sequence[Shape] | None = None

    @classmethod
    def of(cls, values: Sequence[bytes], shapes: Sequence[Any] | None = None) -> EncodedCells:
        return cls(values, np.fromiter(map(len, values), np.int64, len(values)), shapes)


class Cells(ABC):
    """One column of a batch. It must pickle. `values` and `encoded` are for cells that have no gaps."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def take(self, places: Ints) -> Cells: ...

    @abstractmethod
    def form(self, name: str) -> Form:
        """What its values call for, in a column of this name."""

    @abstractmethod
    def present(self, form: Form, own: FieldType) -> Ints | None:
        """The places that give a field of this type a value, or `None` if all do."""

    @abstractmethod
    def values(self, form: Form, own: FieldType) -> Any:
        """A list or an array for a field of this type. `form` is that of the whole column."""

    @abstractmethod
    def as_written(self) -> list[Any]:
        """Plain values for use as keys, with `None` in the gaps. Text is never taken for a number."""

    def is_typical(self, name: str) -> bool:
        """Whether the rest of its column in the same file is sure to have the same form."""
        return False

    def encoded(self, form: Form, own: FieldType, name: str) -> EncodedCells:
        return encode_cells(self.values_for(form, own, name), own, name)

    def values_for(self, form: Form, own: FieldType, name: str) -> Any:
        """As `values`; but a field of bytes that exists takes typed values, and encodes them by its name."""
        values = self.values(form, type_for(name, form) if own.is_bytes else own)
        if own.is_bytes and holds_json(name) and isinstance(values, list):
            return [as_json_file(value) if type(value) is str else value for value in values]
        return values

    def without_gaps(self, form: Form, own: FieldType) -> tuple[Ints, Cells]:
        places = self.present(form, own)
        if places is None:
            return np.arange(len(self)), self
        return places, self.take(places)


def holds_json(name: str) -> bool:
    """Whether bytes under this name are decoded as JSON, just as they are."""
    return FORMATS.get(split_extension(name)[1]) == "json"


def _is_json(text: str, any_value: bool = False) -> bool:
    if not any_value and not text.lstrip().startswith(("[", "{")):
        return False
    # The first is several times faster. The second is what decodes the field, and also takes NaN.
    for parse in (_check_json, json.loads):
        try:
            parse(text)
        except (ValueError, RecursionError, msgspec.DecodeError):
            continue
        return True
    return False


def are_json_files(texts: Iterable[str]) -> bool:
    """Whether each is a whole object or list."""
    return all(map(_is_json, texts))


def as_json_file(text: str, any_value: bool = False) -> bytes:
    """An object or a list, or else `any_value` of JSON, as it is. Other text becomes a string of JSON."""
    return (text if _is_json(text, any_value) else json.dumps(text)).encode()


def encode_cells(values: Any, own: FieldType, name: str) -> EncodedCells:
    if isinstance(values, np.ndarray) and (own.has_shapes if values.ndim > 1 else own.is_number):
        data = cast_exactly(values, own.dtype).tobytes()
        shapes = [values.shape[1:]] * len(values) if own.has_shapes else None
        return EncodedCells(data, np.full(len(values), len(data) // len(values)), shapes)
    if own == JSON:
        return EncodedCells.of(list(map(pack_plain, values)))
    encoded = [own.encode(value, name) for value in values]
    shapes_of_each = [shape for _, shape in encoded] if own.has_shapes else None
    return EncodedCells.of([data for data, _ in encoded], shapes_of_each)


class PlainCells(Cells):
    """Values as JSON gives them. No value changes for its neighbours' sake."""

    def __init__(self, items: list[Any]) -> None:
        self._items = items
        self._types = set(map(type, items))

    def __len__(self) -> int:
        return len(self._items)

    def take(self, places: Ints) -> Cells:
        return PlainCells(list(map(self._items.__getitem__, places.tolist())))

    def _those_of(self, wanted: type) -> list[Any]:
        return (
            self._items if len(self._types) == 1 else [item for item in self._items if type(item) is wanted]
        )

    def form(self, name: str) -> Form:
        words = {_WORDS[own] for own in self._types - {NoneType, list}}
        if int in self._types and not _fit_in_int64(self._those_of(int)):
            words.add("json")
        if words == {"str"} and holds_json(name) and are_json_files(self._those_of(str)):
            words = {JSON_TEXT}
        if list in self._types:
            is_document = format_of_name(name) in DOCUMENTS
            words.add("json" if is_document else _word_for_lists(self._those_of(list)))
        return frozenset({EXACT, *words}) if words else NO_VALUE

    def present(self, form: Form, own: FieldType) -> Ints | None:
        if NoneType not in self._types:
            return None
        return np.flatnonzero([item is not None for item in self._items])

    def values(self, form: Form, own: FieldType) -> Any:
        if own.has_shapes and self._types == {list}:
            return [cast_exactly(array_of_list(item), own.dtype) for item in self._items]
        if own.is_bytes:
            return [item.encode() if type(item) is str else item for item in self._items]
        return self._items

    def as_written(self) -> list[Any]:
        return self._items

    def encoded(self, form: Form, own: FieldType, name: str) -> EncodedCells:
        try:
            if own == JSON:
                return EncodedCells.of(_packed(self._items))
            if own == STR and self._types == {str}:
                return EncodedCells.of(list(map(str.encode, self._items)))
            if own.is_number and self._types in ({int}, {float}, {bool}):
                return encode_cells(np.array(self._items, type(self._items[0])), own, name)
        except (UnicodeError, OverflowError):
            pass  # Half a surrogate pair, which is kept; or a number that is too large, which is named.
        return super().encoded(form, own, name)


def _fit_in_int64(numbers: list[int]) -> bool:
    return min(numbers) in _INT64 and max(numbers) in _INT64


def _word_for_lists(lists: list[list[Any]]) -> str:
    """Lists are arrays if all their items are numbers of one kind."""
    types = set(map(type, chain.from_iterable(lists)))
    if not types:
        return EMPTY_LIST
    if len(types) > 1 or (types == {int} and not _fit_in_int64(list(chain.from_iterable(lists)))):
        return "json"
    return _ARRAY_WORDS.get(types.pop(), "json")


def _packed(items: list[Any]) -> list[bytes]:
    """As `pack_plain`, several times faster. Only a value with many containers can be nested too deeply."""
    packed = list(map(msgspec.msgpack.encode, items))
    for item, data in zip(items, packed, strict=True):
        if len(data) > MAX_NESTING and len(data.translate(None, _OPENS_NO_CONTAINER)) > MAX_NESTING:
            pack_plain(item)
    return packed


@dataclass
class RowBatch:
    """Consecutive rows of one table.

    Attributes:
        label: Names the table in messages.
        numbers: Each row's number in its file, from 0.
        lines: The line of each, in a text file.
        faults: A sentence for each row that could not be read. Such rows are not among the others.
        nulls: Marks the rows in which a column of JSON has a null, and not just no key.
        classes: The names that the numbers of a column, or of `COLUMN.KEY`, stand for.
    """

    label: str
    columns: dict[str, Cells]
    numbers: Ints
    lines: Ints | None = None
    faults: list[str] = field(default_factory=list)
    classes: dict[str, list[str]] = field(default_factory=dict)
    nbytes: int = 0
    nulls: dict[str, np.ndarray] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.numbers)

    def take(self, places: Ints) -> RowBatch:
        return replace(
            self,
            columns={name: cells.take(places) for name, cells in self.columns.items()},
            numbers=self.numbers[places],
            nulls={name: marks[places] for name, marks in self.nulls.items()},
            lines=None if self.lines is None else self.lines[places],
        )

    def where(self, place: int) -> str:
        if self.lines is None:
            return f"{self.label}, row {self.numbers[place] + 1:,}"
        return f"{self.label}, line {self.lines[place]:,}"


def classes_among(classes: dict[str, list[str]], columns: Collection[str]) -> dict[str, list[str]]:
    return {path: own for path, own in classes.items() if any(is_within(path, name) for name in columns)}


def merge_classes(known: dict[str, list[str]], more: dict[str, list[str]], label: str) -> None:
    for name, classes in more.items():
        if known.setdefault(name, classes) != classes:
            raise SchemaError(
                f"Column {name!r} of {label} has other class names than the data before it, so one number "
                "would mean two things. Keep them in datasets of their own, or give them the same classes."
            )


def check_unique_names(names: Sequence[str], label: str) -> None:
    seen = set()
    for name in names:
        if name in seen:
            raise SchemaError(f"{label} has two columns named {name!r}. Rename one.")
        seen.add(name)


def new_class_attrs(
    attrs: Mapping[str, Any], classes: dict[str, list[str]], before: Successors, fields: list[str], label: str
) -> dict[str, list[str]]:
    """The attrs that keep these class names. Any that the dataset has for those fields must agree."""
    moved = following(attrs, before, fields)
    known = {name: own for name in classes if (own := class_names(moved, name, fields))}
    merge_classes(dict(known), classes, label)
    lacking = {name: own for name, own in classes.items() if name not in known}
    # A bare `classes` that is there now may yet move to another key.
    return class_attrs(lacking, () if CLASSES in attrs else fields)


def no_column(name: str, names: list[str], remedy: str = "") -> UnknownKeyError:
    near = suggest(name, map(str, names))
    listed = ", ".join(f"{own!r:.60}" for own in names[:20]) or "none"
    hint = f"Did you mean {near!r}?" if near else f"Its columns are: {listed}."
    return UnknownKeyError(f"The table has no column {name!r}. {hint}{remedy}")
