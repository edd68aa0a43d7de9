"""One field of a dataset: its description, and the reader that `Dataset.field` gives."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO, cast

import numpy as np

from chunkstore.codecs.extensions import DOCUMENTS
from chunkstore.codecs.kinds import STR, format_of, type_of_field
from chunkstore.codecs.npy import HEADER_PROBE, NpyHeader, parse_header
from chunkstore.codecs.values import numpy_dtype
from chunkstore.errors import DecodeError, SchemaError, UnknownKeyError
from chunkstore.format.manifest import Field
from chunkstore.format.rows import Entry, Ints, Position
from chunkstore.read.columns import ColumnReader
from chunkstore.read.fetching import corruption
from chunkstore.read.gathering import Gatherer
from chunkstore.read.lookup import Ids, position_of, positions_of
from chunkstore.read.passes import cut_batches, read_ahead
from chunkstore.read.plans import Plan, together
from chunkstore.read.selection import Selection, decode_values
from chunkstore.read.slicing import read_part
from chunkstore.read.typed import misfit
from chunkstore.read.value_file import ValueFile

_MASK_WINDOW = 1 << 20
_SMALL_FIELD = 1 << 30
_MAX_GATHERED_VALUE = 16 << 20
_LONGEST_NPY_HEADER = 17 * HEADER_PROBE


@dataclass(frozen=True, kw_only=True)
class FieldInfo:
    """What is stored in a field of one version.

    Example:
        >>> cs.open("photos").fields["jpg"].length
        10
    """

    name: str
    kind: str
    """bytes, str, int, float, bool, scalar (a NumPy scalar), array, json (a dict or a list), date, datetime
    or zoned_datetime."""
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
    is_number = type_of_field(field).is_number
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
    """Where a value is stored. In a compressed field, it is where the blocks that hold it are.

    Example:
        >>> cs.open("photos").field("txt").locate("photo1").start_byte
        14
    """

    chunk_names: list[str]
    start_byte: int
    """In the first chunk."""
    end_byte: int
    """In the last chunk, and just past the value."""
    shape: tuple[int, ...] | None


class FieldReader:
    """The values of one field, decoded if the view decodes. `Dataset.field` makes one.

    Example:
        >>> cs.open("photos").decode().field("cls")[:4]
        array([0, 1, 2, 0])
    """

    def __init__(self, view: Selection, field: Field) -> None:
        self._selection = view
        self._field = field
        self._type = type_of_field(field)
        self._snapshot = view.snapshot
        self._decode = view.decoder_of(field)
        self._is_npy = bool(self._decode and view.decoder and view.decoder.is_plain_npy(field.name))
        self._gatherer = None
        if (field.dtype or self._is_npy) and _is_worth_gathering(field):
            self._gatherer = Gatherer(view.snapshot, field)

    def __reduce__(self) -> tuple[Any, ...]:
        return FieldReader, (self._selection, self._field)

    def __len__(self) -> int:
        return len(self._selection)

    def __repr__(self) -> str:
        kind = " ".join(filter(None, (self._field.dtype, self._field.kind)))
        return f"<chunkstore field {self._field.name!r}: {kind}, {len(self):,} samples>"

    def __iter__(self) -> Iterator[Any]:
        batches = cut_batches(self._snapshot, self._selection.rows, [self._field])
        for values in read_ahead(self._read, batches, self._snapshot.remote):
            yield from values

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)

    def __getitem__(self, index: Any) -> Any:
        """One value, or `None` if it is absent; several; or, with more indexes, a part of an array."""
        samples = index
        axes: tuple[Any, ...] = ()
        if isinstance(index, tuple) and index:
            samples = index[0]
            axes = index[1:]
        if getattr(samples, "ndim", 0) > 0 or isinstance(samples, slice | list | range):
            positions = positions_of(self._selection, samples, masks=True)
            if not axes:
                return self._many(positions)
            parts = [self._part(position, axes) for position in positions.tolist()]
            return self._stack(parts, positions)
        position = position_of(self._selection, samples)
        if axes:
            return self._part(position, axes)
        return self._read(np.array([position]))[0]

    def values(self, ids: Ids | None = None) -> list[Any]:
        """The values of the samples with these `ids`, or of all; `None` where absent."""
        if ids is None:
            return list(self)
        return self._read(positions_of(self._selection, ids, masks=True))

    def present(self) -> np.ndarray:
        """For each sample, whether it has a value."""
        mask = np.empty(len(self), bool)
        for start in range(0, len(self), _MASK_WINDOW):
            stop = start + _MASK_WINDOW
            mask[start:stop] = self._snapshot.present(self._selection.positions(start, stop), self._field)
        return mask

    def sizes(self, ids: Ids | None = None) -> Ints:
        """The stored size of the value of each of the `ids`, or of all; -1 where absent. None is read."""
        if ids is None:
            positions = self._selection.positions()
        else:
            positions = positions_of(self._selection, ids, masks=True)
        return self._snapshot.sizes(positions, [self._field])[0]

    def shape(self, index: int | str) -> tuple[int, ...]:
        """The shape of the array at an `index` or id. An array or npy file tells it without being read."""
        position = position_of(self._selection, index)
        column, entry = self._entry(position)
        if self._type.has_shapes or self._is_npy:
            return self._header(position, column, entry).shape
        if self._type.is_number:
            return ()
        return self._whole_array(position).shape

    def open(self, index: int | str) -> BinaryIO:
        """The bytes at an `index` or id as a seekable file, which fetches and checks only what is read.

        It fetches 256 KiB at least.
        """
        if not self._type.is_bytes and self._type != STR:
            raise SchemaError(
                f"Only bytes and text open as a file, and field {self._field.name!r} is of kind "
                f"{self._field.kind}. For a part of an array, index it, as in f[id, 10:20]."
            )
        column, entry = self._entry(position_of(self._selection, index))
        return cast(BinaryIO, ValueFile(self._snapshot, column, entry))

    def locate(self, index: int | str) -> Location:
        """The entry of the index map for the value at an `index` or id."""
        position = position_of(self._selection, index)
        column, entry = self._entry(position)
        ranges = self._snapshot.run(column.value_ranges, entry)
        shape = describe_field(self._field).min_shape
        if self._type.has_shapes:
            shape = self._header(position, column, entry).shape
        return Location(
            chunk_names=[name for name, _, _ in ranges],
            start_byte=ranges[0][1] if ranges else 0,
            end_byte=ranges[-1][2] if ranges else 0,
            shape=shape,
        )

    def _key(self, position: Position) -> str:
        return self._snapshot.keys(np.array([position]))[0]

    def _read(self, positions: Ints) -> list[Any]:
        (values,) = self._snapshot.columns(positions, [self._field])
        if self._decode is None:
            return values
        return decode_values(
            self._decode, values, self._field.name, lambda at: self._key(positions[at].item())
        )

    def _many(self, positions: Ints) -> Any:
        """One array if the values are numbers or arrays, and else a list."""
        field = self._field
        if self._gatherer is not None:
            stacked = self._gatherer.gather(positions)
            if stacked is not None:
                return stacked
        if field.dtype and not len(positions):
            return np.empty((0, *(field.min_shape or ())), numpy_dtype(field.dtype))
        values = self._read(positions)
        if field.dtype or self._is_npy or self._are_decoded_numbers(values):
            return self._stack(values, positions)
        return values

    def _are_decoded_numbers(self, values: list[Any]) -> bool:
        form = format_of(self._field)
        if not self._decode or form in DOCUMENTS:
            return False
        kinds = {type(value) for value in values if value is not None}
        if not kinds:
            return form == "int"
        return all(issubclass(kind, int | float | np.ndarray | np.generic) for kind in kinds)

    def _stack(self, values: list[Any], positions: Ints) -> np.ndarray:
        arrays: list[np.ndarray] = []
        for position, value in zip(positions.tolist(), values, strict=True):
            if value is None:
                raise self._cannot_stack(position, "has no value")
            array = np.asarray(value)
            arrays.append(array)
            if array.shape != arrays[0].shape or array.dtype != arrays[0].dtype:
                cause = f"is {_array_type(array)}, and the first is {_array_type(arrays[0])}"
                raise self._cannot_stack(position, cause)
        if not arrays:
            return np.empty(0, np.int64)
        return np.stack(arrays)

    def _cannot_stack(self, position: Position, cause: str) -> SchemaError:
        return SchemaError(
            f"Cannot stack field {self._field.name!r}: sample {self._key(position)!r} {cause}. "
            "Use .values(ids) to get a list."
        )

    def _entry(self, position: Position) -> tuple[ColumnReader, Entry]:
        found = self._snapshot.run(self._snapshot.entry, position, self._field)
        if found is None:
            raise UnknownKeyError(
                f"Sample {self._key(position)!r} has no {self._field.name!r}. `present()` tells which do."
            )
        return found

    def _header(self, position: Position, column: ColumnReader, entry: Entry) -> NpyHeader:
        run = self._snapshot.run
        entries = np.array([entry])
        size = int(run(column.sizes, entries)[0])
        if not self._is_npy:
            dtype = numpy_dtype(self._field.dtype)
            (shape,) = run(column.shapes, entries)
            if math.prod(shape) * dtype.itemsize != size:
                raise corruption(self._snapshot.storage, misfit(column, self._field))
            return NpyHeader(dtype, shape, False, 0)
        try:
            header = parse_header(run(column.read_span, entry, 0, _LONGEST_NPY_HEADER))
            if header.offset + header.nbytes > size:
                raise ValueError("it is shorter than its npy header says")
        except ValueError as error:
            raise DecodeError(
                f"Cannot decode field {self._field.name!r} of sample {self._key(position)!r}: {error}."
            ) from error
        return header

    def _whole_array(self, position: Position) -> np.ndarray:
        (value,) = self._read(np.array([position]))
        if not isinstance(value, np.ndarray):
            remedy = " Call decode() on the dataset first." if isinstance(value, bytes) else ""
            raise SchemaError(f"Field {self._field.name!r} holds {type(value).__name__}, not arrays.{remedy}")
        return value

    def _part(self, position: Position, index: tuple[Any, ...]) -> Any:
        column, entry = self._entry(position)
        if not (self._type.has_shapes or self._is_npy):
            return self._whole_array(position)[index]
        dtype, shape, fortran, offset = self._header(position, column, entry)

        def plan(spans: Sequence[tuple[int, int]]) -> Plan[list[bytes]]:
            return together(column.read_span(entry, offset + start, offset + end) for start, end in spans)

        return read_part(index, shape, dtype, fortran, lambda spans: self._snapshot.run(plan, spans))


def _is_worth_gathering(field: Field) -> bool:
    """A gather's plan holds its values several times over, which is too much for huge ones."""
    return field.nbytes < _SMALL_FIELD or field.nbytes < _MAX_GATHERED_VALUE * field.length


def _array_type(array: np.ndarray) -> str:
    return f"{array.dtype}{list(array.shape)}"
