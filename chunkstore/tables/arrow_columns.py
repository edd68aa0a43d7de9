"""Each kind of field as a column of Arrow."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress
from operator import attrgetter
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from chunkstore.codecs.decoding import Decoder
from chunkstore.codecs.npy import encode_npy
from chunkstore.codecs.values import numpy_dtype, unpack_plain
from chunkstore.errors import DecodeError, SchemaError
from chunkstore.format.manifest import Field
from chunkstore.format.rows import Ints
from chunkstore.read.selection import Selection, decode_value
from chunkstore.read.snapshot import Snapshot
from chunkstore.tables.buffers import StoredValues, read_stored
from chunkstore.tables.forms import format_of, is_document, is_text
from chunkstore.tables.settling import Settled, text_array

KeyPath = tuple[str, ...]
"""The keys that lead to a part of a value. The whole value has none."""
Axes = tuple[int | None, ...]
"""The length of each axis of some arrays, or `None` where they differ."""

_QuickDecoder = msgspec.json.Decoder | msgspec.msgpack.Decoder

_BOM = "\ufeff"
_DECODED_AT_ONCE = 2048
_MAX_VALUE = (1 << 31) - 2


class ArrowColumn:
    """A field's bytes as they are; its subclasses give them other types.

    If it `settles`, then `type` holds only the values that `read` or `settle` has met, and may yet widen.
    """

    settles = False

    def __init__(self, snapshot: Snapshot, field: Field) -> None:
        self.snapshot = snapshot
        self.field = field

    @property
    def type(self) -> pa.DataType:
        return pa.binary()

    def settle(self, positions: Ints) -> None:
        """Widen `type` to hold the values of these samples."""

    def read(self, positions: Ints) -> pa.Array:
        stored = self._stored(positions)
        return stored.spread(self._convert(stored))

    def _stored(self, positions: Ints) -> StoredValues:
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

    def _decoded(self, stored: StoredValues) -> list[Any]:
        """The values as `Dataset.decode` gives them, and with its errors."""
        decode = unpack_plain if self.field.kind == "json" else Decoder().for_field(self.field.name)
        assert decode is not None
        values = stored.values.to_pylist()
        for turn, data in enumerate(values):
            try:
                values[turn] = decode(data)
            except Exception:
                # The id is read only for the message.
                values[turn] = decode_value(decode, data, self.field.name, self._key(stored, turn))
        return values


class PresenceColumn(ArrowColumn):
    """Stands in for a field of which a query asks only whether it is null. No value is read."""

    @property
    def type(self) -> pa.DataType:
        return pa.bool_()

    def read(self, positions: Ints) -> pa.Array:
        present = self.snapshot.present(positions, self.field)
        return pa.array(present, mask=~present)


class _TextColumn(ArrowColumn):
    @property
    def type(self) -> pa.DataType:
        return pa.string()

    def _convert(self, stored: StoredValues) -> pa.Array:
        is_typed = self.field.kind == "str"
        # A gzip file never is UTF-8, so it takes the slow way too.
        with suppress(pa.ArrowInvalid):
            texts = stored.values.cast(pa.string())
            if is_typed or not pc.any(pc.starts_with(texts, _BOM)).as_py():
                return texts
        if is_typed:
            return text_array(self.snapshot.columns(stored.positions[stored.places], [self.field])[0])
        return text_array(self._decoded(stored))


class _LabelColumn(ArrowColumn):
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


class _ArrayColumn(ArrowColumn):
    """Numbers, and arrays as lists. Those that no Arrow type holds are npy files."""

    def __init__(self, snapshot: Snapshot, field: Field) -> None:
        super().__init__(snapshot, field)
        self._dtype = numpy_dtype(field.dtype)
        self._axes = _common_axes(field.min_shape or (), field.max_shape or ())

    @property
    def type(self) -> pa.DataType:
        return _list_type(self._dtype, self._axes) or pa.binary()

    def read(self, positions: Ints) -> pa.Array:
        if self.type == pa.binary():
            (arrays,) = self.snapshot.columns(positions, [self.field])
            files = [None if array is None else encode_npy(np.asarray(array)) for array in arrays]
            return pa.array(files, pa.binary())
        return super().read(positions)

    def _convert(self, stored: StoredValues) -> pa.Array:
        assert self._axes is not None
        count = len(stored.values)
        shapes: Any = np.broadcast_to(
            np.array(self.field.min_shape or (), np.int64), (count, len(self._axes))
        )
        if None in self._axes:
            shapes = self.snapshot.shapes(stored.positions[stored.places], self.field)
        return _as_lists(np.frombuffer(stored.joined(), self._dtype), shapes, self._axes)


class _NpyColumn(ArrowColumn):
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

    def settle(self, positions: Ints) -> None:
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


class DocumentColumn(ArrowColumn):
    """JSON, msgpack, dicts and lists. Only the parts at `paths` are decoded, settled and given."""

    settles = True

    def __init__(self, snapshot: Snapshot, field: Field, paths: Collection[KeyPath] = ((),)) -> None:
        super().__init__(snapshot, field)
        self.parts = {path: Settled() for path in sorted(paths) if not _is_inside_any(path, paths)}
        self._is_whole = () in self.parts
        self._decoder = self._quick_decoder(Any)
        self._number_decoder = None if self._is_whole else self._quick_decoder(int)

    @property
    def type(self) -> pa.DataType:
        return _nest({path: pa.array([], part.type) for path, part in self.parts.items()}).type

    def settle(self, positions: Ints) -> None:
        for piece in self._pieces(positions):
            for path, values in self.values_at_paths(self._stored(piece)).items():
                self.parts[path].add(values)

    def read(self, positions: Ints) -> pa.Array:
        read_piece = super().read
        pieces = self._pieces(positions)
        before = self._types()
        arrays = list(map(read_piece, pieces))
        if len(pieces) > 1 and self._types() != before:
            arrays = list(map(read_piece, pieces))
        return pa.concat_arrays(arrays)

    def _types(self) -> list[object]:
        return [(part.type, part.json_text_paths()) for part in self.parts.values()]

    def _pieces(self, positions: Ints) -> list[Ints]:
        """From a local store, so few at a time that their objects stay in the processor's cache."""
        if self.snapshot.remote:
            return [positions]
        return np.split(positions, range(_DECODED_AT_ONCE, len(positions), _DECODED_AT_ONCE))

    def _convert(self, stored: StoredValues) -> pa.Array:
        numbers = self._as_whole_numbers(stored)
        if numbers is not None:
            return _nest(numbers)
        found = self.values_at_paths(stored)
        return _nest({path: part.add_and_convert(found[path]) for path, part in self.parts.items()})

    def _as_whole_numbers(self, stored: StoredValues) -> dict[KeyPath, pa.Array] | None:
        """The commonest condition is on sizes. While every sample has them, msgspec checks their types."""
        if self._number_decoder is None or any(part.type != pa.int64() for part in self.parts.values()):
            return None
        try:
            records = _decode_all(self._number_decoder, stored)
            numbers = {
                path: np.fromiter(map(_getter(path), records), np.int64, len(records)) for path in self.parts
            }
        except (msgspec.DecodeError, ValueError, RecursionError, TypeError, OverflowError):
            self._number_decoder = None
            return None
        for path, own in numbers.items():
            self.parts[path].add_bounds(int(own.min(initial=0)), int(own.max(initial=0)))
        return {path: pa.array(own) for path, own in numbers.items()}

    def values_at_paths(self, stored: StoredValues) -> dict[KeyPath, list[Any]]:
        try:
            documents = _decode_all(self._decoder, stored)
        except (msgspec.DecodeError, ValueError, RecursionError):
            # The general decoder also takes NaN, a BOM and gzip, and names the sample that is broken.
            documents = self._decoded(stored)
            return {path: [_part_at(document, path) for document in documents] for path in self.parts}
        if self._is_whole:
            return {(): documents}
        return {path: list(map(_getter(path), documents)) for path in self.parts}

    def _quick_decoder(self, leaf: Any) -> _QuickDecoder | None:
        is_json = format_of(self.field) == "json"
        if self._is_whole:
            return msgspec.json.Decoder() if is_json else None
        try:
            record = _record_type(list(self.parts), leaf)
        except ValueError:
            return None  # msgspec takes no key with a quote or a backslash in it.
        return (msgspec.json if is_json else msgspec.msgpack).Decoder(record)


def _decode_all(decoder: _QuickDecoder | None, stored: StoredValues) -> list[Any]:
    if decoder is None:
        raise ValueError("only the general decoder will do")
    if isinstance(decoder, msgspec.json.Decoder) and not _are_ascii(stored):
        # msgspec does not look at the text that it skips. Arrow's error is a `ValueError`.
        stored.values.cast(pa.large_string())
    if isinstance(decoder, msgspec.json.Decoder) and _are_in_braces(stored):
        # No JSON value goes on across `}`, a line break and `{`. So if the count is right, each is one.
        empty, newline = pa.array([b"", b"\n"], pa.large_binary())
        lines = pc.binary_join_element_wise(stored.values, empty, newline)
        documents = decoder.decode_lines(stored._replace(values=lines).joined())
        if len(documents) == len(lines):
            return documents
    return list(map(decoder.decode, stored.values.to_numpy(zero_copy_only=False).tolist()))


def _are_ascii(stored: StoredValues) -> bool:
    return bool(np.frombuffer(stored.joined(), np.uint8).max(initial=0) < 0x80)


def _are_in_braces(stored: StoredValues) -> bool:
    offsets = stored.offsets()
    if len(offsets) < 2 or (offsets[1:] == offsets[:-1]).any():
        return False
    letters = np.frombuffer(stored.joined(), np.uint8)
    return bool((letters[offsets[:-1]] == ord("{")).all() and (letters[offsets[1:] - 1] == ord("}")).all())


def _is_inside_any(path: KeyPath, paths: Collection[KeyPath]) -> bool:
    return any(path[:depth] in paths for depth in range(len(path)))


def _attribute(key: str) -> str:
    return f"key_{key.encode().hex()}"


def _getter(path: KeyPath) -> attrgetter:
    return attrgetter(".".join(map(_attribute, path)))


def _record_type(paths: list[KeyPath], leaf: Any) -> Any:
    """The type into which msgspec decodes these parts of an object, skipping all the others."""
    fields = []
    keys = dict.fromkeys(path[0] for path in paths)
    for key in keys:
        rests = [path[1:] for path in paths if path[0] == key]
        if () in rests:
            fields.append((_attribute(key), leaf, None))
        else:
            inner = _record_type(rests, leaf)
            fields.append((_attribute(key), inner, msgspec.field(default_factory=inner)))
    return msgspec.defstruct("Parts", fields, rename={_attribute(key): key for key in keys}, gc=False)


def _part_at(value: Any, path: KeyPath) -> Any:
    for key in path:
        if not isinstance(value, dict):
            return None
        value = value.get(key)
    return value


def _nest(arrays: dict[KeyPath, pa.Array]) -> pa.Array:
    """The structs that have these arrays at these paths."""
    if () in arrays:
        return arrays[()]
    keys = list(dict.fromkeys(path[0] for path in arrays))
    children = [_nest({path[1:]: array for path, array in arrays.items() if path[0] == key}) for key in keys]
    return pa.StructArray.from_arrays(children, keys)


def column_for(selection: Selection, field: Field, paths: Collection[KeyPath] = ((),)) -> ArrowColumn:
    """`paths` are the parts of its values that are wanted, if they have parts."""
    snapshot = selection.snapshot
    is_left_as_bytes = field.kind == "bytes" and selection.decoder and not selection.decoder_of(field)
    if is_left_as_bytes:
        return ArrowColumn(snapshot, field)
    if field.dtype:
        return _ArrayColumn(snapshot, field)
    if is_document(field):
        return DocumentColumn(snapshot, field, paths)
    if is_text(field):
        return _TextColumn(snapshot, field)
    if format_of(field) == "int":
        return _LabelColumn(snapshot, field)
    if format_of(field) == "npy":
        return _NpyColumn(snapshot, field)
    return ArrowColumn(snapshot, field)


class SourceColumn(ArrowColumn):
    """The name of the shard that each sample came from."""

    @property
    def type(self) -> pa.DataType:
        return pa.string()

    def read(self, positions: Ints) -> pa.Array:
        return text_array(self.snapshot.source_names(positions))
