"""Gathers numbers, arrays or npy files of one size straight into one array."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from chunkstore.codecs.kinds import type_of_field
from chunkstore.codecs.npy import HEADER_PROBE, parse_header
from chunkstore.codecs.values import numpy_dtype
from chunkstore.format.manifest import Field
from chunkstore.format.rows import Ints, Position
from chunkstore.format.segment import Column
from chunkstore.read.plans import Plan, together
from chunkstore.read.snapshot import Snapshot

_SMALL_VALUE = 64
_LONG_RUN = 4096
"""NumPy moves a long run of small values faster than the local reader, which takes them one by one."""


class ValueLayout(NamedTuple):
    """What the values of a gather share: `size` bytes each, of `header` and then an array in C order."""

    size: int
    header: bytes
    dtype: np.dtype
    shape: tuple[int, ...]
    column_shape: tuple[int, ...] | None

    def fits(self, column: Column) -> bool:
        return column.size == self.size and column.shape == self.column_shape

    def new_bytes(self, count: int) -> np.ndarray:
        return np.empty(count * (self.size - len(self.header)), np.uint8)

    def as_array(self, data: np.ndarray, count: int) -> np.ndarray:
        return data.view(self.dtype).reshape(count, *self.shape)


class Gatherer:
    """Gathers one field. It remembers the layout, which the next batch most often has too."""

    def __init__(self, snapshot: Snapshot, field: Field) -> None:
        self._snapshot = snapshot
        self._field = field
        self._layout: ValueLayout | None = None
        self._local = snapshot.local if snapshot.maps(field) else None

    def gather(self, positions: Ints) -> np.ndarray | None:
        """The stacked values; `None` unless all are there and plainly alike."""
        if not len(positions):
            return None
        if self._local is not None:
            stacked = self._gather_locally(positions)
            if stacked is not None:
                return stacked
            self._layout = None
        return self._snapshot.run(gather, self._snapshot, positions, self._field)

    def _gather_locally(self, positions: Ints) -> np.ndarray | None:
        assert self._local is not None
        if self._layout is None:
            self._layout = self._snapshot.run(self._layout_at, Position(int(positions[0])))
        layout = self._layout
        if layout is None or (layout.size <= _SMALL_VALUE and _is_long_run(positions)):
            return None
        (field,) = self._local.fields([self._field])
        data = layout.new_bytes(len(positions))
        if not self._local.gather(positions, field, layout, data):
            return None
        return layout.as_array(data, len(positions))

    def _layout_at(self, position: Position) -> Plan[ValueLayout | None]:
        found = yield from self._snapshot.entry(position, self._field)
        if found is None:
            return None
        reader, entry = found
        # Reading it also proves that a value of the column's stated size is there.
        start = yield from reader.read_span(entry, 0, HEADER_PROBE)
        return _layout_of(self._field, reader.column, start)


def gather(snapshot: Snapshot, positions: Ints, field: Field) -> Plan[np.ndarray | None]:
    """`Gatherer.gather`, as a plan."""
    parts = yield from snapshot.parts(positions, field)
    if not parts or sum(len(entries) for _, _, entries in parts) != len(positions):
        return None
    if len({(reader.column.size, reader.column.shape) for reader, _, _ in parts}) != 1:
        return None
    column = parts[0][0].column
    if not column.size:
        return None
    matrices = yield from together(reader.read_matrix(entries, column.size) for reader, _, entries in parts)
    layout = _layout_of(field, column, matrices[0][0, :HEADER_PROBE].tobytes())
    if layout is None:
        return None
    header = np.frombuffer(layout.header, np.uint8)
    data = layout.new_bytes(len(positions))
    rows = data.reshape(len(positions), -1)
    for (_, where, _), matrix in zip(parts, matrices, strict=True):
        if (matrix[:, : len(header)] != header).any():
            return None
        rows[where] = matrix[:, len(header) :]
    return layout.as_array(data, len(positions))


def _layout_of(field: Field, column: Column, start: bytes) -> ValueLayout | None:
    """The layout of a value that begins with these bytes, if it has one."""
    own = type_of_field(field)
    if not column.size or (own.has_shapes and column.shape is None):
        return None
    if own.is_bytes:
        try:
            dtype, shape, is_fortran, header_size = parse_header(start)
        except ValueError:
            return None
        if is_fortran:
            return None
    else:
        dtype = numpy_dtype(field.dtype)
        shape = (column.shape or ()) if own.has_shapes else ()
        header_size = 0
    nbytes = math.prod(shape) * dtype.itemsize
    if not nbytes or header_size + nbytes != column.size:
        return None
    return ValueLayout(column.size, start[:header_size], dtype, shape, column.shape)


def _is_long_run(positions: Ints) -> bool:
    return len(positions) >= _LONG_RUN and bool((np.diff(positions) == 1).all())
