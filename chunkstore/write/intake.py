"""Checks and encodes what a writer is given, before any of it is written."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import count
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from chunkstore.codecs.kinds import BYTES, JSON, STR, Encoded, FieldType, field_type, type_of, type_of_field
from chunkstore.codecs.times import is_not_a_time
from chunkstore.codecs.values import cast_exactly, describe, dtype_name, from_torch, pack_plain
from chunkstore.errors import SchemaError, UsageError
from chunkstore.format.limits import MAX_KEY, MAX_RANK
from chunkstore.format.manifest import Field
from chunkstore.format.names import encode_text
from chunkstore.format.rows import Ints
from chunkstore.read.plans import Where, within
from chunkstore.write import thresholds
from chunkstore.write.folder_writer import ColumnWriter
from chunkstore.write.layout import Layout
from chunkstore.write.schema import blank, check_field_count, check_key
from chunkstore.write.segment_writer import new_field

Encoders = Mapping[str, Callable[[Any], bytes]]

_FEW = 16
_NUMPY_NUMBERS = frozenset(np.dtype(code).type for code in "?bhilqBHILQefd")


class Documents(list):
    """Plain values for a field of dicts and lists, which then takes the text and numbers among them too."""


class Values(NamedTuple):
    """One field's encoded values for some samples: an array whose first axis is the sample, or a list."""

    field: Field | None
    """`None` if there is no such field, and no value to give it a type."""
    items: np.ndarray | list[Encoded | None]

    @property
    def has_any(self) -> bool:
        return isinstance(self.items, np.ndarray) or any(self.items)

    @property
    def nbytes(self) -> int:
        if isinstance(self.items, np.ndarray):
            return self.items.nbytes
        return sum(len(item[0]) for item in self.items if item)

    def write(self, column: ColumnWriter, rows: Ints, where: Where, removes: bool) -> None:
        """Give `rows` the values at the places `where`. With `removes`, an absent one removes the row's."""
        if isinstance(self.items, np.ndarray):
            _write_array(column, rows, self.items, where)
        elif isinstance(where, slice):
            _write_list(column, rows, self.items[where], removes)
        else:
            _write_list(column, rows, [self.items[place] for place in where.tolist()], removes)


def _write_array(column: ColumnWriter, rows: Ints, array: np.ndarray, where: Where) -> None:
    size = array[:1].nbytes
    step = max(thresholds.STEP_BYTES // max(size, 1), 1)
    for start in range(0, len(rows), step):
        own = rows[start : start + step]
        data = array[within(where, slice(start, start + len(own)))].tobytes()
        shapes = [array.shape[1:]] * len(own) if type_of_field(column.field).has_shapes else None
        column.add(own, data, np.full(len(own), size), shapes)


def _write_list(column: ColumnWriter, rows: Ints, items: list[Encoded | None], removes: bool) -> None:
    if len(items) >= _FEW and None not in items:
        values = [item[0] for item in items if item]
        sizes = np.fromiter(map(len, values), np.int64, len(values))
        shapes: Any = [item[1] for item in items if item] if type_of_field(column.field).has_shapes else None
        column.add(rows, values, sizes, shapes)
        return
    for row, item in zip(rows.tolist(), items, strict=True):
        if item:
            column.add_one(row, *item)
        elif removes:
            column.remove(row)


class Intake:
    """Knows the type of each field. Its fields have ids of their own, which a commit replaces.

    Encoding a value changes nothing: a new field is known only once `accept` has been given it.
    """

    def __init__(
        self, schema: Sequence[Field], layout: Layout, encoders: Encoders | None, like: Sequence[Field] = ()
    ) -> None:
        """A new field of bytes is marked as media if its namesake in `like` is."""
        encoders = encoders or {}
        if not isinstance(encoders, Mapping) or not all(map(callable, encoders.values())):
            raise UsageError("encoders must map the names of fields to functions that return bytes.")
        self.fields: dict[str, Field] = {}
        """Those that have been given a value."""
        self._stored = {field.name: field for field in schema}
        self._marks = {field.name: type_of_field(field) for field in like if field.media}
        self._layout = layout
        self._encoders = dict(encoders)
        self._ids = count(1)

    def knows(self, name: str) -> bool:
        return name in self.fields or name in self._stored

    def known_names(self) -> list[str]:
        return list(self._stored | self.fields)

    def drop(self, name: str) -> None:
        self.fields.pop(name, None)
        self._stored.pop(name, None)

    def rename(self, old: str, new: str) -> None:
        for fields in (self.fields, self._stored):
            if old in fields:
                fields[new] = replace(fields.pop(old), stored_name=encode_text(new))

    def accept(self, fields: Iterable[Field | None]) -> None:
        """Fix the types of the new ones among these fields, now that all their values have been encoded."""
        new = {field.name: field for field in fields if field and field.name not in self.fields}
        if new:
            check_field_count(len(self._stored | self.fields | new), next(iter(new)))
            self.fields.update(new)

    def known_field(self, name: str) -> Field | None:
        if name in self.fields or name not in self._stored:
            return self.fields.get(name)
        stored = self._stored[name]
        chunk_size, compression = self._layout.settings(name, stored)
        return replace(blank(stored, next(self._ids)), chunk_size=chunk_size, compression=compression)

    def _new_field(self, name: str, kind: FieldType) -> Field:
        if kind == BYTES:
            kind = self._marks.get(name, kind)
        return new_field(next(self._ids), name, kind, self._layout)

    def value(
        self, name: str, given: Any, sample: str, field: Field | None = None
    ) -> tuple[Field | None, Encoded | None]:
        """One value, and its field. `sample` names the sample in an error."""
        field = field or self.known_field(name)
        if given is None:
            return field, None
        if type(given) is bytes and field and type_of_field(field).is_bytes and name not in self._encoders:
            return field, (given, None)
        if is_not_a_time(given):
            return field, None
        try:
            value = self._through_encoder(name, given)
            field = field or self._new_field(name, type_of(value))
            return field, type_of_field(field).encode(value, name)
        except SchemaError:
            raise
        except (TypeError, ValueError, OverflowError) as error:
            raise _refusal(name, field, given, sample, error) from error

    def _through_encoder(self, name: str, value: Any) -> Any:
        if name not in self._encoders:
            return value
        data = self._encoders[name](value)
        if not isinstance(data, bytes | bytearray | memoryview):
            raise TypeError(f"its encoder must return bytes, not {describe(data)}")
        return data

    def column(self, name: str, values: Any, samples: int, name_sample: Callable[[int], str]) -> Values:
        """A value for each of so many samples. `name_sample` names the one at a place, for an error."""
        try:
            values = from_torch(values)
        except TypeError as error:
            raise _refusal(name, None, values, name_sample(0), error) from error
        if len(values) != samples:
            raise SchemaError(
                f"Field {name!r} has {len(values):,} values for {samples:,} samples. Give one for each."
            )
        field = self.known_field(name)
        if isinstance(values, Documents) and name not in self._encoders:
            with suppress(TypeError, ValueError):  # One by one, the value at fault gets named.
                packed: list[Encoded | None] = [
                    None if value is None else (pack_plain(value), None) for value in values
                ]
                return Values(field or self._new_field(name, JSON), packed)
        if samples and name not in self._encoders:
            in_bulk = self._as_numbers(name, field, values) or self._as_bytes(name, field, values)
            in_bulk = in_bulk or self._as_text(name, field, values)
            if in_bulk:
                return in_bulk
        items = []
        for place, value in enumerate(values):
            try:
                field, item = self.value(name, value, "", field)
            except SchemaError:
                # Naming a sample may cost a read, so it is done only now.
                field, item = self.value(name, value, name_sample(place), field)
            items.append(item)
        return Values(field, items)

    def _as_bytes(self, name: str, field: Field | None, values: Any) -> Values | None:
        if (field and not type_of_field(field).is_bytes) or set(map(type, values)) != {bytes}:
            return None
        return Values(field or self._new_field(name, BYTES), [(value, None) for value in values])

    def _as_text(self, name: str, field: Field | None, values: Any) -> Values | None:
        if (field and type_of_field(field) != STR) or set(map(type, values)) != {str}:
            return None
        items: list[Encoded | None] = [(value.encode("utf-8", "surrogatepass"), None) for value in values]
        return Values(field or self._new_field(name, STR), items)

    def _as_numbers(self, name: str, field: Field | None, values: Any) -> Values | None:
        """The values with no Python work for each, if they are numbers that all fit."""
        try:
            if isinstance(values, np.ndarray) and not isinstance(values, np.ma.MaskedArray):
                array = np.asarray(values)
                kind = field_type("array" if array.ndim > 1 else "scalar", dtype_name(array.dtype))
            elif isinstance(values, list) and _are_like_numbers(values):
                array = np.array(values, type(values[0]))
                kind = type_of(values[0])
            else:
                return None
            field = field or self._new_field(name, kind)
            own = type_of_field(field)
            fits = own.has_shapes if array.ndim > 1 else own.is_number
            if not fits or array.ndim > MAX_RANK + 1:
                return None
            return Values(field, cast_exactly(array, field.dtype))
        except (TypeError, ValueError, OverflowError):
            return None  # One by one, the value at fault gets named.


def _are_like_numbers(values: list[Any]) -> bool:
    """Whether they are all of one type of number."""
    first, *others = set(map(type, values))
    return not others and (first in (int, float, bool) or first in _NUMPY_NUMBERS)


def _refusal(name: str, field: Field | None, value: Any, sample: str, error: Exception) -> SchemaError:
    holds = f", which holds {type_of_field(field)}," if field else ""
    return SchemaError(
        f"Field {name!r}{holds} cannot take the {describe(value)} of sample {sample}: {error}."
    )


def as_column(name: str, values: Any) -> Any:
    """The values in a form that has a length."""
    if hasattr(getattr(values, "dtype", None), "na_value"):
        # pandas would turn integers with gaps into floats.
        values = values.to_numpy(dtype=object, na_value=None)
    elif getattr(getattr(values, "dtype", None), "time_zone", None):
        values = values.to_arrow().to_pylist()  # Polars' times, which NumPy would strip of their zone.
    elif hasattr(values, "to_pylist") and str(getattr(values, "type", "")).startswith(("timestamp", "date")):
        values = values.to_pylist()
    elif hasattr(values, "to_numpy"):
        values = values.to_numpy()
    is_one_value = isinstance(values, str | bytes | Mapping) or getattr(values, "ndim", 1) == 0
    if is_one_value or not isinstance(values, Iterable):
        raise SchemaError(
            f"{name!r} needs a list or an array with one value for each sample, not {values!r:.60}."
        )
    if isinstance(values, np.ndarray) and values.dtype.kind in "SUT":
        return values.tolist()
    if isinstance(values, np.ndarray) and values.dtype.kind == "O":
        return list(values)
    if hasattr(values, "shape") or isinstance(values, list):
        return values
    return list(values)


def encode_keys(keys: Sequence[Any]) -> list[bytes]:
    try:
        stored = list(map(str.encode, keys))
    except (TypeError, UnicodeError):
        return list(map(check_key, keys))
    sizes = list(map(len, stored))
    if sizes and not 0 < min(sizes) <= max(sizes) <= MAX_KEY:
        return list(map(check_key, keys))
    return stored
