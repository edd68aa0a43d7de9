"""Checks and encodes what a writer is given, before any of it is written."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from chunkstore.codecs.values import (
    BYTES,
    ValueType,
    cast_exactly,
    describe,
    dtype_name,
    encode_value,
    from_torch,
    type_of,
)
from chunkstore.errors import SchemaError, UsageError
from chunkstore.format.limits import MAX_KEY, MAX_RANK
from chunkstore.format.manifest import Field
from chunkstore.format.rows import Ints
from chunkstore.read.plans import within
from chunkstore.write.folder_writer import ColumnWriter
from chunkstore.write.layout import Layout
from chunkstore.write.schema import blank, check_field_count, check_key, type_of_field
from chunkstore.write.segment_writer import new_field

Encoders = Mapping[str, Callable[[Any], bytes]]
Encoded = tuple[bytes, tuple[int, ...] | None]
NameSample = Callable[[int], str]
"""Names the sample at a place, for a message."""

_COPIED_AT_ONCE = 16 << 20
_FEW = 16


class Values(NamedTuple):
    """One field's encoded values for some samples: an array whose first axis is the sample, or a list."""

    field: Field | None
    items: np.ndarray | list[Encoded | None]

    @property
    def nbytes(self) -> int:
        items = self.items
        return items.nbytes if isinstance(items, np.ndarray) else sum(len(item[0]) for item in items if item)

    def write(self, column: ColumnWriter, rows: Ints, where: Ints | slice, removes: bool) -> None:
        """Give `rows` the values at the places `where`. With `removes`, an absent one removes the row's."""
        items = self.items
        if isinstance(items, np.ndarray):
            size = items[:1].nbytes
            step = max(_COPIED_AT_ONCE // max(size, 1), 1)
            for at in range(0, len(rows), step):
                own = rows[at : at + step]
                data = items[within(where, slice(at, at + len(own)))].tobytes()
                shapes = [items.shape[1:]] * len(own) if column.field.kind == "array" else None
                column.add(own, data, np.full(len(own), size), shapes)
            return
        chosen = items[where] if isinstance(where, slice) else [items[place] for place in where.tolist()]
        if len(chosen) < _FEW or None in chosen:
            for row, item in zip(rows.tolist(), chosen, strict=True):
                if item:
                    column.add_one(row, *item)
                elif removes:
                    column.remove(row)
        else:
            values, own_shapes = zip(*chosen, strict=True)
            sizes = np.fromiter(map(len, values), np.int64, len(values))
            column.add(rows, values, sizes, own_shapes if column.field.kind == "array" else None)


class Intake:
    """Knows the type of each field. Its fields have ids of their own, which a commit replaces."""

    def __init__(self, schema: Sequence[Field], layout: Layout, encoders: Encoders | None) -> None:
        if not isinstance(encoders or {}, Mapping) or not all(map(callable, (encoders or {}).values())):
            raise UsageError("encoders must map the names of fields to functions that return bytes.")
        self._layout, self._encoders = layout, dict(encoders or {})
        self._stored = {field.name: field for field in schema}
        self.fields: dict[str, Field] = {}
        """Those that have been given a value."""
        self._made = 0

    def knows(self, name: str) -> bool:
        return name in self.fields or name in self._stored

    def known_names(self) -> list[str]:
        return list(self._stored | self.fields)

    def drop(self, name: str) -> None:
        self.fields.pop(name, None)
        self._stored.pop(name, None)

    def _field(self, name: str, first: Callable[[], ValueType] | None) -> Field | None:
        if field := self.fields.get(name):
            return field
        if stored := self._stored.get(name):
            kind = type_of_field(stored)
        elif first:
            kind = first()
        else:
            return None
        self._made += 1
        return blank(new_field(0, name, kind, self._layout), self._made)

    def accept(self, fields: Iterable[Field | None]) -> None:
        """Fix the types of the new ones among these fields, now that all their values have been encoded."""
        if new := {field.name: field for field in fields if field and field.name not in self.fields}:
            check_field_count(len(self._stored | self.fields | new), next(iter(new)))
            self.fields.update(new)

    def value(
        self, name: str, value: Any, whose: str, field: Field | None = None
    ) -> tuple[Field | None, Encoded | None]:
        field = field or self.fields.get(name)
        if value is None:
            return field or self._field(name, None), None
        if field and field.kind == "bytes" and type(value) is bytes and name not in self._encoders:
            return field, (value, None)
        given = value
        try:
            if encode := self._encoders.get(name):
                value = encode(value)
                if not isinstance(value, bytes | bytearray | memoryview):
                    raise TypeError(f"its encoder must return bytes, not {describe(value)}")
            field = field or self._field(name, lambda: type_of(value))
            assert field
            return field, encode_value(value, name, type_of_field(field))
        except SchemaError:
            raise
        except (TypeError, ValueError, OverflowError) as error:
            raise _refusal(name, field, given, whose, error) from error

    def column(self, name: str, values: Any, count: int, whose: NameSample) -> Values:
        try:
            values = from_torch(values)
        except TypeError as error:
            raise _refusal(name, None, values, whose(0), error) from error
        if len(values) != count:
            raise SchemaError(
                f"Field {name!r} has {len(values):,} values for {count:,} samples. Give one for each."
            )
        if count and name not in self._encoders and (whole := self._whole_array(name, values)):
            return whole
        field = self._field(name, None)
        if (
            count
            and not self._encoders
            and (not field or field.kind == "bytes")
            and set(map(type, values)) == {bytes}
        ):
            return Values(field or self._field(name, lambda: BYTES), [(value, None) for value in values])
        items = []
        for place, value in enumerate(values):
            try:
                field, item = self.value(name, value, "", field)
            except SchemaError:
                # Naming a sample may cost a read, so it is done only now.
                field, item = self.value(name, value, whose(place), field)
            items.append(item)
        return Values(field, items)

    def _whole_array(self, name: str, values: Any) -> Values | None:
        """The values with no Python work for each, if they are numbers that all fit."""
        try:
            if isinstance(values, list) and (kinds := set(map(type, values))) in ({int}, {float}, {bool}):
                given = type_of(values[0])
                array: np.ndarray = np.array(values, kinds.pop())
            elif isinstance(values, np.ndarray) and not isinstance(values, np.ma.MaskedArray):
                given, array = (
                    ValueType("array" if values.ndim > 1 else "scalar", dtype_name(values.dtype)),
                    values,
                )
            else:
                return None
            field = self._field(name, lambda: given)
            assert field
            if (
                field.dtype is None
                or (field.kind == "array") != (array.ndim > 1)
                or array.ndim > MAX_RANK + 1
            ):
                return None
            return Values(field, cast_exactly(np.asarray(array), type_of_field(field)))
        except (TypeError, ValueError, OverflowError):
            return None  # One by one, the value at fault gets named.


def _refusal(name: str, field: Field | None, value: Any, whose: str, error: Exception) -> SchemaError:
    holds = f", which holds {type_of_field(field)}," if field else ""
    return SchemaError(f"Field {name!r}{holds} cannot take the {describe(value)} of sample {whose}: {error}.")


def as_column(name: str, values: Any) -> Any:
    """The values in a form that has a length."""
    if hasattr(values, "to_numpy"):
        # pandas would turn integers with gaps into floats.
        nullable = hasattr(getattr(values, "dtype", None), "na_value")
        values = values.to_numpy(dtype=object, na_value=None) if nullable else values.to_numpy()
    if (
        isinstance(values, str | bytes | Mapping)
        or not isinstance(values, Iterable)
        or getattr(values, "ndim", 1) == 0
    ):
        raise SchemaError(
            f"{name!r} needs a list or an array with one value for each sample, not {values!r:.60}."
        )
    if isinstance(values, np.ndarray) and values.dtype.kind in "OSUT":
        return values.tolist() if values.dtype.kind != "O" else list(values)
    return values if hasattr(values, "shape") or isinstance(values, list) else list(values)


def encode_keys(keys: Sequence[Any]) -> list[bytes]:
    try:
        data = list(map(str.encode, keys))
        if not data or 0 < min(sizes := list(map(len, data))) <= max(sizes) <= MAX_KEY:
            return data
    except (TypeError, UnicodeError):
        pass
    return [check_key(key) for key in keys]
