"""`ArrowCells`: a column of Parquet or Arrow, with what Hugging Face's metadata says of it."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from chunkstore.codecs.extensions import DOCUMENTS, format_of_name
from chunkstore.codecs.kinds import BYTES, JSON, MEDIA, STR, FieldType, field_type
from chunkstore.codecs.media import SIGNATURE_BYTES, sniff
from chunkstore.codecs.values import cast_exactly
from chunkstore.errors import SchemaError
from chunkstore.format.manifest import KEY
from chunkstore.format.rows import Ints
from chunkstore.tables.inputs import forms
from chunkstore.tables.inputs.cells import (
    BATCH_BYTES,
    BATCH_ROWS,
    Cells,
    EncodedCells,
    PlainCells,
    RowBatch,
    are_json_files,
    check_unique_names,
    holds_json,
)
from chunkstore.tables.inputs.forms import Form
from chunkstore.tables.inputs.json_rows import Wants
from chunkstore.tables.times import stored_times, time_type

Features = dict[str, Any]
"""Hugging Face's description of each column."""

_PANDAS_INDEX = "__index_level_"


def features_of(schema: pa.Schema) -> Features:
    with suppress(KeyError, TypeError, ValueError):
        return dict(json.loads(schema.metadata[b"huggingface"])["info"]["features"])
    return {}


def names_in(schema: pa.Schema) -> dict[str, str]:
    """What each column is called here. pandas' one unnamed index is the ids, or just the rows' numbers."""
    names = {own.name: own.name for own in schema}
    index = [own for own in schema if own.name.startswith(_PANDAS_INDEX)]
    if len(index) == 1 and _is_text(index[0].type) and KEY not in names:
        names[index[0].name] = KEY
    elif len(index) == 1 and pa.types.is_integer(index[0].type):
        del names[index[0].name]
    return names


def row_batches(
    batch: pa.RecordBatch, label: str, first_row: int, features: Features, wants: Wants
) -> Iterator[RowBatch]:
    """The batch, in parts of a handy size."""
    names = {stored: name for stored, name in names_in(batch.schema).items() if wants(name)}
    check_unique_names([name for name in batch.schema.names if name in names], label)
    size = batch.get_total_buffer_size()
    with suppress(pa.ArrowTypeError):  # Older pyarrow cannot measure the string views that Polars gives.
        size = batch.nbytes
    step = min(max(2 * BATCH_BYTES * len(batch) // (size + 1), 1), BATCH_ROWS)
    classes = {
        path: own for stored, name in names.items() for path, own in _classes_in(features.get(stored), name)
    }
    for start in range(0, max(len(batch), 1), step):
        part = batch.slice(start, step)
        columns = {}
        for stored, name in names.items():
            try:
                columns[name] = _cells_of(name, part[stored], features.get(stored))
            except (ValueError, RecursionError, pa.ArrowException) as error:
                raise SchemaError(f"Column {name!r} of {label} cannot be read: {error}.") from None
        numbers = first_row + start + np.arange(len(part))
        yield RowBatch(
            label, columns, numbers, classes=classes, nbytes=size * len(part) // max(len(batch), 1)
        )


def _classes_in(feature: Any, path: str) -> Iterator[tuple[str, list[str]]]:
    """The names of each `ClassLabel`, by the column and the keys that lead to it. Lists add no key."""
    if isinstance(feature, list) and feature:
        yield from _classes_in(feature[0], path)
    elif not isinstance(feature, dict):
        return
    elif not isinstance(feature.get("_type"), str):
        for key, inner in feature.items():
            yield from _classes_in(inner, f"{path}.{key}")
    elif feature["_type"] != "ClassLabel":
        yield from _classes_in(feature.get("feature"), path)
    elif isinstance(feature.get("names"), list) and feature["names"]:
        yield path, list(map(str, feature["names"]))


def _cells_of(name: str, array: pa.Array, feature: Any) -> Cells:
    described_as = str(feature.get("_type")).lower() if isinstance(feature, dict) else ""
    if isinstance(array.type, pa.JsonType) and not holds_json(name):
        return PlainCells([None if text is None else json.loads(text) for text in array.storage.to_pylist()])
    if isinstance(array.type, pa.FixedShapeTensorType):
        return ArrowCells(array)
    array = _plain(array)
    if pa.types.is_struct(array.type) and {own.name for own in array.type} == {"bytes", "path"}:
        return _FileCells(array, MEDIA.get(described_as))
    return ArrowCells(array, is_even=described_as.startswith("array"))


def _plain(array: pa.Array) -> pa.Array:
    """Without dictionaries, views and extension types, and with the types that no field has as text."""
    if isinstance(array.type, pa.UuidType):
        return pa.array([None if item is None else str(item) for item in array.to_pylist()], pa.string())
    if isinstance(array, pa.ExtensionArray):
        array = array.storage
    if pa.types.is_dictionary(array.type):
        return _plain(array.dictionary).take(array.indices)
    if pa.types.is_fixed_size_binary(array.type):
        return array.cast(pa.large_binary())
    if pa.types.is_duration(array.type):
        return pc.binary_join_element_wise(array.cast(pa.string()), array.type.unit, "")
    storable = array.type if time_type(array.type) else _storable_type(array.type)
    return array if storable == array.type else array.cast(storable)


def _storable_type(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_temporal(kind) or pa.types.is_decimal(kind):
        return pa.string()
    if pa.types.is_string_view(kind):
        return pa.large_string()
    if pa.types.is_binary_view(kind):
        return pa.large_binary()
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_storable_type(field.type)) for field in kind])
    if pa.types.is_map(kind):
        return pa.map_(_storable_type(kind.key_type), _storable_type(kind.item_type))
    if _is_list(kind) and _storable_type(kind.value_type) != kind.value_type:
        return pa.large_list(_storable_type(kind.value_type))
    return kind


def _is_number(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)


def _is_list(kind: pa.DataType) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def _is_text(kind: pa.DataType) -> bool:
    return pa.types.is_string(kind) or pa.types.is_large_string(kind)


def _is_binary(kind: pa.DataType) -> bool:
    return pa.types.is_binary(kind) or pa.types.is_large_binary(kind)


def _dtype_of(kind: pa.DataType) -> str:
    return np.dtype(kind.to_pandas_dtype()).name


def joined_bytes(array: pa.Array) -> EncodedCells:
    """Text or bytes with no nulls, as they lie in Arrow's own buffer."""
    _, offsets, data = array.buffers()
    is_large = pa.types.is_large_string(array.type) or pa.types.is_large_binary(array.type)
    bounds = np.frombuffer(offsets, np.int64 if is_large else np.int32, array.offset + len(array) + 1)
    bounds = bounds[array.offset :].astype(np.int64)
    return EncodedCells(memoryview(data or b"").cast("B")[bounds[0] : bounds[-1]], np.diff(bounds))


class ArrowCells(Cells):
    """Lists of lists stay lists, unless their type or `is_even` says that they have one shape."""

    def __init__(self, array: pa.Array, is_even: bool = False) -> None:
        self.array = array
        self._is_even = is_even

    @staticmethod
    def joined(parts: list[Any]) -> ArrowCells | None:
        """These cells one after another, if all are plain Arrow of one type."""
        if set(map(type, parts)) != {ArrowCells} or any(
            own.array.type != parts[0].array.type for own in parts
        ):
            return None
        return ArrowCells(pa.concat_arrays([own.array for own in parts]), parts[0]._is_even)

    def __len__(self) -> int:
        return len(self.array)

    def take(self, places: Ints) -> Cells:
        return ArrowCells(self.array.take(places), self._is_even)

    def form(self, name: str) -> Form:
        if self.array.null_count == len(self.array):
            return forms.NO_VALUE
        is_named_json = _is_text(self.array.type) and holds_json(name)
        if is_named_json and are_json_files(self.array.drop_null().to_pylist()):
            return frozenset({forms.JSON_TEXT})
        return frozenset({forms.word_for(self._own_type(name))})

    def is_typical(self, name: str) -> bool:
        return bool(self.form(name)) and not self._array_type(name) and not holds_json(name)

    def _own_type(self, name: str) -> FieldType:
        kind = self.array.type
        if isinstance(kind, pa.FixedShapeTensorType):
            return field_type("array", _dtype_of(kind.value_type))
        if _is_number(kind):
            return forms.number_type(_dtype_of(kind))
        if _is_text(kind):
            return STR
        if _is_binary(kind):
            return BYTES
        return time_type(kind) or self._array_type(name) or JSON

    def _array_type(self, name: str) -> FieldType | None:
        named = format_of_name(name)
        items = self.array
        if not _is_list(items.type) or named in DOCUMENTS:
            return None
        while _is_list(items.type):
            is_even = items is self.array or pa.types.is_fixed_size_list(items.type)
            items = items.flatten()
            if items.null_count or not (is_even or self._is_even or named == "npy"):
                return None
        return field_type("array", _dtype_of(items.type)) if _is_number(items.type) else None

    def present(self, form: Form, own: FieldType) -> Ints | None:
        return np.flatnonzero(self.array.is_valid()) if self.array.null_count else None

    def values(self, form: Form, own: FieldType) -> Any:
        array = self.array
        kind = array.type
        if isinstance(kind, pa.FixedShapeTensorType):
            return array.to_numpy_ndarray()
        if _is_number(kind) and own.is_number:
            return array.to_numpy(zero_copy_only=False)
        if _is_list(kind) and own.has_shapes:
            return _arrays(array)
        if _is_text(kind) and own.is_bytes:
            array = array.cast(pa.large_binary())
        if time_type(kind) and own in (STR, JSON):
            array = array.cast(pa.string())
        try:
            return array.to_pylist(maps_as_pydicts="strict")
        except KeyError as error:
            raise ValueError(f"it has a map that no dict can hold ({error})") from None

    def as_written(self) -> list[Any]:
        return self.array.to_pylist()

    def encoded(self, form: Form, own: FieldType, name: str) -> EncodedCells:
        kind = self.array.type
        is_content = _is_text(kind) and (form == {forms.JSON_TEXT} or not holds_json(name))
        if (_is_text(kind) and own == STR) or ((is_content or _is_binary(kind)) and own.is_bytes):
            if _is_text(kind):
                self.array.validate(full=True)
            return joined_bytes(self.array)
        if own == time_type(kind):
            return joined_bytes(stored_times(self.array))
        if own.has_shapes and _is_list(kind) and _is_number(kind.value_type):
            numbers = cast_exactly(_numbers_in(self.array.flatten()), own.dtype)
            lengths = pc.list_value_length(self.array).to_numpy().astype(np.int64)
            return EncodedCells(numbers.tobytes(), lengths * numbers.itemsize, list(zip(lengths.tolist())))
        return super().encoded(form, own, name)


class _FileCells(ArrowCells):
    """Hugging Face's `{bytes, path}`: an image, a sound or a video, of which the bytes are kept."""

    def __init__(self, array: pa.Array, medium: FieldType | None) -> None:
        super().__init__(array)
        self._medium = medium
        self._contents = pc.struct_field(array, "bytes").cast(pa.large_binary())

    def __reduce__(self) -> tuple[Any, ...]:
        return _FileCells, (self.array, self._medium)

    def take(self, places: Ints) -> Cells:
        return _FileCells(self.array.take(places), self._medium)

    def form(self, name: str) -> Form:
        if self._medium or self._contents.null_count == len(self):
            return super().form(name)
        starts = pc.binary_slice(self._contents, 0, SIGNATURE_BYTES).drop_null().unique()
        found = filter(None, map(sniff, starts.to_pylist()))
        return frozenset({"bytes", *(own.medium for own in found)})

    def _own_type(self, name: str) -> FieldType:
        return self._medium or BYTES

    def present(self, form: Form, own: FieldType) -> Ints | None:
        has_any = pc.or_(self._contents.is_valid(), pc.struct_field(self.array, "path").is_valid())
        return None if has_any.false_count == 0 else np.flatnonzero(has_any)

    def _checked_contents(self) -> pa.Array:
        if self._contents.null_count:
            path = self.array.filter(self._contents.is_null())[0]["path"].as_py()
            raise ValueError(
                f"it has only the path {path!r:.80}, and no bytes; save the dataset with its files inside, "
                "as save_to_disk does, or use import_folder"
            )
        return self._contents

    def values(self, form: Form, own: FieldType) -> Any:
        return self._checked_contents().to_pylist() if own.is_bytes else super().values(form, own)

    def encoded(self, form: Form, own: FieldType, name: str) -> EncodedCells:
        return joined_bytes(self._checked_contents()) if own.is_bytes else super().encoded(form, own, name)


def _numbers_in(items: pa.Array) -> np.ndarray:
    if items.null_count:
        raise ValueError("it has a null inside a list of numbers, which no array can hold")
    return items.to_numpy(zero_copy_only=False)


def _arrays(lists: pa.Array) -> Any:
    whole = _as_one_array(lists)
    if whole is not None:
        return whole
    arrays = [_as_one_array(item.values) for item in lists]
    if any(array is None for array in arrays):
        raise ValueError("it has lists of uneven lengths in one value, so that is no array")
    return arrays


def _as_one_array(items: pa.Array) -> np.ndarray | None:
    """`None` unless the lists of each depth have one length."""
    shape = [len(items)]
    while _is_list(items.type) and not items.null_count:
        lengths = pc.unique(pc.list_value_length(items)).to_pylist()
        if len(lengths) > 1:
            return None
        shape.append(lengths[0] if lengths else getattr(items.type, "list_size", 0))
        items = items.flatten()
    return _numbers_in(items).reshape(shape)
