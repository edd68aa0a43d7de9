"""One field of a dataset: its description, and the reader that `Dataset.field` gives."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from chunkstore.codecs.extensions import FORMATS, split_extension
from chunkstore.codecs.npy import HEADER_PROBE, NpyHeader, parse_header
from chunkstore.codecs.values import numpy_dtype
from chunkstore.errors import DecodeError, SchemaError, UnknownKeyError
from chunkstore.format.manifest import Field
from chunkstore.format.rows import Ints
from chunkstore.format.segment import PAGE_BITS
from chunkstore.read.batches import as_array, cut_batches, read_ahead
from chunkstore.read.columns import ColumnReader
from chunkstore.read.fetching import corruption
from chunkstore.read.gathering import gather
from chunkstore.read.lookup import Ids, position_of, positions_of
from chunkstore.read.plans import together
from chunkstore.read.selection import Selection, decode_value
from chunkstore.read.slicing import read_part
from chunkstore.read.typed import misfit

_NUMBERS = ("int", "float", "bool", "scalar")
_MASK_WINDOW = 1 << 20
_MAX_GATHERED_VALUE = 1 << 30


@dataclass(frozen=True, kw_only=True)
class FieldInfo:
    """What is stored in a field of one version."""

    name: str
    kind: str
    """bytes, str, int, float, bool, scalar (a NumPy scalar), array, or json (a dict or a list)."""
    dtype: np.dtype | None
    min_shape: tuple[int, ...] | None
    max_shape: tuple[int, ...] | None
    """With `min_shape`, bounds on each axis. Both are `()` for numbers, and `None` for other kinds."""
    length: int
    """How many samples have a value."""
    nbytes: int
    stored_nbytes: int
    """After compression, and with the replaced and deleted values that `compact` would leave out."""
    chunk_size: int
    compression: str | None


def describe_field(field: Field) -> FieldInfo:
    is_number = field.kind in _NUMBERS
    return FieldInfo(
        name=field.name,
        kind=field.kind,
        dtype=numpy_dtype(field.dtype) if field.dtype else None,
        min_shape=() if is_number else field.min_shape,
        max_shape=() if is_number else field.max_shape,
        length=field.length,
        nbytes=field.nbytes,
        stored_nbytes=field.stored_nbytes,
        chunk_size=field.chunk_size,
        compression=field.compression,
    )


@dataclass(frozen=True, kw_only=True)
class Location:
    """Where a value is stored. In a compressed field, it is where the blocks that hold it are."""

    chunk_names: list[str]
    start_byte: int
    """In the first chunk."""
    end_byte: int
    """In the last chunk, and just past the value."""
    shape: tuple[int, ...] | None


class FieldReader:
    """The values of one field, decoded if the view decodes. `Dataset.field` makes one."""

    def __init__(self, view: Selection, field: Field) -> None:
        self._selection, self._field, self._snapshot = view, field, view.snapshot
        self._decode = view.decoder_of(field)
        self._is_npy = bool(self._decode and view.decoder and view.decoder.is_plain_npy(field.name))

    def __reduce__(self) -> tuple[Any, ...]:
        return FieldReader, (self._selection, self._field)

    def __len__(self) -> int:
        return len(self._selection)

    def __repr__(self) -> str:
        kind = " ".join(filter(None, (self._field.dtype, self._field.kind)))
        return f"<chunkstore field {self._field.name!r}: {kind}, {len(self):,} samples>"

    def __iter__(self) -> Iterator[Any]:
        batches = cut_batches(self._snapshot, self._selection.rows, [self._field])
        for values in read_ahead(self._read, batches, self._snapshot.storage.remote):
            yield from values

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)

    def __getitem__(self, index: Any) -> Any:
        """One value, or `None` if it is absent; several; or, with more indexes, a part of an array."""
        rows, *axes = index if isinstance(index, tuple) and index else (index,)
        many = isinstance(rows, slice | list | range) or getattr(rows, "ndim", 0) > 0
        if not many:
            position = position_of(self._selection, rows)
            return self._part(position, tuple(axes)) if axes else self._read(np.array([position]))[0]
        positions = positions_of(self._selection, rows, masks=True)
        if axes:
            return self._stack(
                [self._part(position, tuple(axes)) for position in positions.tolist()], positions
            )
        return self._many(positions)

    def values(self, ids: Ids | None = None) -> list[Any]:
        """The values of these samples, or of all; `None` where absent."""
        return list(self) if ids is None else self._read(positions_of(self._selection, ids, masks=True))

    def present(self) -> np.ndarray:
        """For each sample, whether it has a value."""
        mask = np.empty(len(self), bool)
        for start in range(0, len(self), _MASK_WINDOW):
            stop = start + _MASK_WINDOW
            mask[start:stop] = self._snapshot.present(self._selection.positions(start, stop), self._field)
        return mask

    def sizes(self, ids: Ids | None = None) -> Ints:
        """The bytes in each value, before any decoding; -1 where absent. No value is read."""
        positions = (
            as_array(self._selection.rows) if ids is None else positions_of(self._selection, ids, masks=True)
        )
        return self._snapshot.sizes(positions, [self._field])[0]

    def shape(self, index: int | str) -> tuple[int, ...]:
        """The shape of one array. An array field or an npy file tells it without being read."""
        position = position_of(self._selection, index)
        column, entry = self._entry(position)
        if self._field.kind == "array" or self._is_npy:
            return self._header(position, column, entry).shape
        return () if self._field.kind in _NUMBERS else self._whole_array(position).shape

    def locate(self, index: int | str) -> Location:
        """The entry of the index map for one value."""
        position = position_of(self._selection, index)
        column, entry = self._entry(position)
        page = self._snapshot.run(column.page, entry >> PAGE_BITS)
        start, end = column.offsets[entry], column.offsets[entry + 1]
        if column.column.compression and (blocks := page.blocks_of(start, end)):
            start, end = page.stored[blocks.start], page.stored[blocks.stop]
        ranges = list(column.column.ranges(start, end))
        is_array = self._field.kind == "array"
        return Location(
            chunk_names=[name for name, _, _ in ranges],
            start_byte=ranges[0][1] if ranges else 0,
            end_byte=ranges[-1][2] if ranges else 0,
            shape=self._header(position, column, entry).shape
            if is_array
            else describe_field(self._field).min_shape,
        )

    def _key(self, position: int) -> str:
        return self._snapshot.keys(np.array([position]))[0]

    def _read(self, positions: Ints) -> list[Any]:
        (values,) = self._snapshot.columns(positions, [self._field])
        if decode := self._decode:
            for place, data in enumerate(values):
                try:
                    values[place] = None if data is None else decode(data)
                except Exception:
                    # Ids are read only for the message.
                    values[place] = decode_value(decode, data, self._field.name, self._key(positions[place]))
        return values

    def _many(self, positions: Ints) -> Any:
        field = self._field
        if field.dtype or self._is_npy:
            small = (
                field.nbytes < _MAX_GATHERED_VALUE or field.nbytes < _MAX_GATHERED_VALUE // 64 * field.length
            )
            if (
                small
                and (stacked := self._snapshot.run(gather, self._snapshot, positions, field)) is not None
            ):
                return stacked
            if field.dtype and not len(positions):
                return np.empty((0, *(field.min_shape or ())), numpy_dtype(field.dtype))
            return self._stack(self._read(positions), positions)
        values = self._read(positions)
        form = FORMATS.get(split_extension(field.name.lower().removesuffix(".gz"))[1])
        if not self._decode or form in ("json", "msgpack"):
            return values
        kinds = {type(value) for value in values if value is not None}
        numeric = kinds and all(issubclass(kind, int | float | np.ndarray | np.generic) for kind in kinds)
        return self._stack(values, positions) if numeric or (form == "int" and not kinds) else values

    def _stack(self, values: list[Any], positions: Ints) -> np.ndarray:
        arrays = [None if value is None else np.asarray(value) for value in values]
        first = arrays[0] if arrays else None
        for position, array in zip(positions.tolist(), arrays, strict=True):
            if array is None or first is None:
                cause = "has no value"
            elif (array.shape, array.dtype) != (first.shape, first.dtype):
                cause = (
                    f"is {array.dtype}{list(array.shape)}, and the first is {first.dtype}{list(first.shape)}"
                )
            else:
                continue
            raise SchemaError(
                f"Cannot stack field {self._field.name!r}: sample {self._key(position)!r} {cause}. "
                "Use .values(ids) to get a list."
            )
        return np.stack(arrays) if arrays else np.empty(0, np.int64)  # type: ignore[arg-type]

    def _entry(self, position: int) -> tuple[ColumnReader, int]:
        found = self._snapshot.run(self._snapshot.entry, position, self._field)
        if found is None:
            raise UnknownKeyError(
                f"Sample {self._key(position)!r} has no {self._field.name!r}. `present()` tells which do."
            )
        return found

    def _header(self, position: int, column: ColumnReader, entry: int) -> NpyHeader:
        run, entries = self._snapshot.run, np.array([entry])
        size = int(run(column.sizes, entries)[0])
        if not self._is_npy:
            dtype, (shape,) = numpy_dtype(self._field.dtype), run(column.shapes, entries)
            if math.prod(shape) * dtype.itemsize != size:
                raise corruption(self._snapshot.storage, misfit(column, self._field))
            return NpyHeader(dtype, shape, False, 0)
        try:
            header = parse_header(run(column.read_span, entry, 0, 17 * HEADER_PROBE))
            if header.offset + header.nbytes > size:
                raise ValueError("it is shorter than its npy header says")
        except ValueError as error:
            raise DecodeError(
                f"Cannot decode field {self._field.name!r} of sample {self._key(position)!r}: {error}."
            ) from error
        return header

    def _whole_array(self, position: int) -> np.ndarray:
        (value,) = self._read(np.array([position]))
        if not isinstance(value, np.ndarray):
            remedy = " Call decode() on the dataset first." if isinstance(value, bytes) else ""
            raise SchemaError(f"Field {self._field.name!r} holds {type(value).__name__}, not arrays.{remedy}")
        return value

    def _part(self, position: int, index: tuple[Any, ...]) -> Any:
        column, entry = self._entry(position)
        if not (self._field.kind == "array" or self._is_npy):
            return self._whole_array(position)[index]
        dtype, shape, fortran, offset = self._header(position, column, entry)

        def read(spans: Sequence[tuple[int, int]]) -> list[bytes]:
            return self._snapshot.run(
                lambda: together(column.read_span(entry, offset + a, offset + b) for a, b in spans)
            )

        return read_part(index, shape, dtype, fortran, read)
