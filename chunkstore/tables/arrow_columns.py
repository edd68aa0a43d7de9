"""Each kind of field as a column of Arrow, but for documents."""

from __future__ import annotations

from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from chunkstore.codecs.decoding import Decode, Decoder
from chunkstore.codecs.kinds import DATE, ZONED, format_of, type_of_field
from chunkstore.codecs.npy import encode_npy
from chunkstore.codecs.values import numpy_dtype
from chunkstore.errors import DecodeError, SchemaError
from chunkstore.format.manifest import Field
from chunkstore.read.passes import Positions, as_array
from chunkstore.read.selection import decode_values
from chunkstore.read.snapshot import Snapshot
from chunkstore.tables import times
from chunkstore.tables.buffers import StoredValues, read_joined, read_stored
from chunkstore.tables.settling import StandIns, text_array

Axes = tuple[int | None, ...]
"""The length of each axis of some arrays, or `None` where they differ."""

_BOM = "\ufeff"
_MAX_VALUE = (1 << 31) - 2


class ArrowColumn:
    """A field's bytes as they are; its subclasses give them other types.

    If it `settles`, then `type` holds only the values that `read` or `settle` has met, and may yet widen.
    """

    settles = False

    def __init__(self, snapshot: Snapshot, field: Field) -> None:
        self.snapshot = snapshot
        self.field = field
        self.stand_ins: StandIns = None

    @property
    def type(self) -> pa.DataType:
        return pa.binary()

    def settle(self, positions: Positions) -> None:
        """Widen `type` to hold the values of these samples."""

    def read(self, positions: Positions) -> pa.Array:
        stored = self._stored(positions)
        return stored.spread(self._convert(stored))

    def _stored(self, positions: Positions) -> StoredValues:
        return read_stored(self.snapshot, positions, self.field)

    def _convert(self, stored: StoredValues) -> pa.Array:
        if stored.joined().size > _MAX_VALUE:
            raise SchemaError(
                f"Field {self.field.name!r} of sample {self._key(stored, 0)!r} is over 2 GiB, which is too "
                "large for a table. Leave the field out."
            )
        return stored.values.cast(pa.binary())

    def _key(self, stored: StoredValues, turn: int) -> str:
        return self.snapshot.keys(stored.position_of(turn))[0]

    def _general_decoder(self) -> Decode:
        own = type_of_field(self.field)
        decode = Decoder().for_field(self.field.name) if own.is_bytes else own.decode
        assert decode is not None
        return decode

    def _decoded(self, stored: StoredValues) -> list[Any]:
        """The values as `Dataset.decode` gives them, and with its errors."""
        values = stored.values.to_pylist()
        return decode_values(self._general_decoder(), values, self.field.name, partial(self._key, stored))


class PresenceColumn(ArrowColumn):
    """Stands in for a field of which a query asks only whether it is null. No value is read."""

    @property
    def type(self) -> pa.DataType:
        return pa.bool_()

    def read(self, positions: Positions) -> pa.Array:
        present = self.snapshot.present(as_array(positions), self.field)
        return pa.array(present, mask=~present)


class TextColumn(ArrowColumn):
    @property
    def type(self) -> pa.DataType:
        return pa.string()

    def _convert(self, stored: StoredValues) -> pa.Array:
        is_typed = not type_of_field(self.field).is_bytes
        # A gzip file never is UTF-8, so it takes the slow way too.
        with suppress(pa.ArrowInvalid):
            if stored.is_ascii():
                return stored.values.cast(pa.binary()).view(pa.string())
            texts = stored.values.cast(pa.string())
            if is_typed or not pc.any(pc.starts_with(texts, _BOM)).as_py():
                return texts
        if is_typed:
            # An id that is not UTF-8 has an escape of its own, which only the snapshot knows.
            return text_array(self.snapshot.columns(stored.own_positions(), [self.field])[0], self.stand_ins)
        return text_array(self._decoded(stored), self.stand_ins)


class LabelColumn(ArrowColumn):
    @property
    def type(self) -> pa.DataType:
        return pa.int64()

    def _convert(self, stored: StoredValues) -> pa.Array:
        with suppress(pa.ArrowInvalid):
            texts = stored.values.cast(pa.string())
            # Arrow would also read hexadecimal.
            if pc.all(pc.ascii_is_decimal(texts)).as_py():
                return texts.cast(pa.int64())
        labels = self._decoded(stored)
        for turn, label in enumerate(labels):
            if not -(1 << 63) <= label < 1 << 63:
                raise DecodeError(
                    f"Field {self.field.name!r} of sample {self._key(stored, turn)!r} does not fit in 64 "
                    f"bits. Mend the sample, or pass decoders={{{self.field.name!r}: None}} to get its bytes."
                )
        return pa.array(labels, pa.int64())


class ArrayColumn(ArrowColumn):
    """Numbers, and arrays as lists. Those that no Arrow type holds are npy files."""

    def __init__(self, snapshot: Snapshot, field: Field) -> None:
        super().__init__(snapshot, field)
        self._dtype = numpy_dtype(field.dtype)
        self._axes = _common_axes(field.min_shape or (), field.max_shape or ())

    @property
    def type(self) -> pa.DataType:
        return _list_type(self._dtype, self._axes) or pa.binary()

    def read(self, positions: Positions) -> pa.Array:
        if self.type == pa.binary():
            (arrays,) = self.snapshot.columns(as_array(positions), [self.field])
            files = [None if array is None else encode_npy(np.asarray(array)) for array in arrays]
            return pa.array(files, pa.binary())
        assert self._axes is not None
        joined = None if None in self._axes else read_joined(self.snapshot, positions, self.field)
        if joined is None:
            return super().read(positions)
        return _as_lists(np.frombuffer(joined, self._dtype), self._same_shapes(len(positions)), self._axes)

    def _same_shapes(self, count: int) -> np.ndarray:
        shape = np.array(self.field.min_shape or (), np.int64)
        return np.broadcast_to(shape, (count, len(shape)))

    def _convert(self, stored: StoredValues) -> pa.Array:
        assert self._axes is not None
        shapes: Any = self._same_shapes(len(stored.values))
        if None in self._axes:
            shapes = self.snapshot.shapes(stored.own_positions(), self.field)
        return _as_lists(np.frombuffer(stored.joined(), self._dtype), shapes, self._axes)


class TimeColumn(ArrowColumn):
    """Dates; or timestamps, in their zone if all have one and the same, and else in UTC."""

    def __init__(self, snapshot: Snapshot, field: Field) -> None:
        super().__init__(snapshot, field)
        self._own = type_of_field(field)
        self._zones: set[str] = set()
        self._unit = "us"

    @property
    def settles(self) -> bool:  # type: ignore[override]
        # SQL, which alone has stand-ins, gets microseconds in UTC, so that no sample changes another's type.
        return self._own != DATE and self.stand_ins is None

    @property
    def type(self) -> pa.DataType:
        if self._own == DATE:
            return pa.date32()
        # Arrow has no offsets with seconds.
        is_shared = len(self._zones) == 1 and min(self._zones).count(":") < 2
        zone = min(self._zones) if is_shared else "UTC"
        return pa.timestamp(self._unit, zone if self._own == ZONED else None)

    def settle(self, positions: Positions) -> None:
        self.read(positions)

    def _convert(self, stored: StoredValues) -> pa.Array:
        if self._own == DATE:
            return times.dates_of(stored)
        instants = times.instants_of(stored)
        if self.settles:
            self._zones |= times.zones_of(stored)
            self._unit = "ns" if instants["ns"].any() else self._unit
        try:
            return times.timestamps(instants, self.type)
        except OverflowError:
            raise SchemaError(
                f"Field {self.field.name!r} has times with nanoseconds, and others outside the years 1678 to "
                "2261, which no one column holds. Leave out the field, or those samples."
            ) from None


class NpyColumn(ArrowColumn):
    """Lists if the files agree in dtype and rank, and else the files as they are."""

    settles = True

    def __init__(self, snapshot: Snapshot, field: Field) -> None:
        super().__init__(snapshot, field)
        self._dtypes: set[np.dtype] = set()
        self._axes: Axes | None = None

    @property
    def type(self) -> pa.DataType:
        if not self._dtypes:
            return pa.null()
        if len(self._dtypes) > 1:
            return pa.binary()
        return _list_type(next(iter(self._dtypes)), self._axes) or pa.binary()

    def settle(self, positions: Positions) -> None:
        self._widen(self._decoded(self._stored(positions)))

    def _widen(self, arrays: list[np.ndarray]) -> None:
        for dtype, shape in {(array.dtype, array.shape) for array in arrays}:
            self._axes = _common_axes(self._axes, shape) if self._dtypes else shape
            self._dtypes.add(dtype.newbyteorder("="))

    def _convert(self, stored: StoredValues) -> pa.Array:
        arrays = self._decoded(stored)
        self._widen(arrays)
        if not arrays:
            return pa.array([], self.type)
        if self._axes is None or self.type == pa.binary():
            return super()._convert(stored)
        numbers = np.concatenate([array.ravel() for array in arrays])
        return _as_lists(numbers, [array.shape for array in arrays], self._axes)


def _common_axes(axes: Axes | None, shape: tuple[int, ...]) -> Axes | None:
    """`None` if the ranks differ."""
    if axes is None or len(axes) != len(shape):
        return None
    return tuple(axis if axis == other else None for axis, other in zip(axes, shape, strict=True))


def _number_dtype(dtype: np.dtype) -> np.dtype | None:
    """The nearest dtype that Arrow and DuckDB both have, if one holds the same numbers."""
    if dtype.kind in "biu":
        return dtype.newbyteorder("=")
    for wider in (np.float32, np.float64):
        if np.can_cast(dtype, wider):
            return np.dtype(wider)
    return None


def _list_type(dtype: np.dtype, axes: Axes | None) -> pa.DataType | None:
    number_dtype = _number_dtype(dtype)
    if number_dtype is None or axes is None:
        return None
    arrow_type = pa.from_numpy_dtype(number_dtype)
    for axis in reversed(axes):
        arrow_type = pa.list_(arrow_type, axis or -1)
    return arrow_type


def _as_lists(numbers: np.ndarray, shapes: Any, axes: Axes) -> pa.Array:
    """Arrays of these shapes, given as all their numbers in C order."""
    array = pa.array(numbers.astype(_number_dtype(numbers.dtype), copy=False))
    shapes = np.asarray(shapes, np.int64).reshape(len(shapes), len(axes))
    for depth in reversed(range(len(axes))):
        if axes[depth]:
            array = pa.FixedSizeListArray.from_arrays(array, axes[depth])
        else:
            lengths = shapes[:, depth].repeat(shapes[:, :depth].prod(axis=1))
            array = pa.ListArray.from_arrays(pa.array(np.append(0, lengths.cumsum()), pa.int32()), array)
    return array


class SourceColumn(ArrowColumn):
    """The name of the shard that each sample came from."""

    @property
    def type(self) -> pa.DataType:
        return pa.string()

    def read(self, positions: Positions) -> pa.Array:
        return text_array(self.snapshot.source_names(as_array(positions)), self.stand_ins)


def column_of(snapshot: Snapshot, field: Field) -> ArrowColumn:
    """The column for any field that holds no documents."""
    if field.dtype:
        return ArrayColumn(snapshot, field)
    by_format = {"text": TextColumn, "int": LabelColumn, "npy": NpyColumn, "time": TimeColumn}
    return by_format.get(format_of(field) or "", ArrowColumn)(snapshot, field)
