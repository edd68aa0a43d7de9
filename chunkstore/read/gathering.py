"""Gathers values of one size straight into one array."""

from __future__ import annotations

import math

import numpy as np

from chunkstore.codecs.npy import HEADER_PROBE, parse_header
from chunkstore.codecs.values import numpy_dtype
from chunkstore.format.manifest import Field
from chunkstore.format.rows import Ints
from chunkstore.read.plans import Plan, together
from chunkstore.read.snapshot import Part, Snapshot


def gather(snapshot: Snapshot, positions: Ints, field: Field) -> Plan[np.ndarray | None]:
    """The stacked numbers, arrays or npy files; `None` unless all are there and plainly alike."""
    parts = yield from snapshot.parts(positions, field)
    count, layouts = len(positions), {(column.column.size, column.column.shape) for column, _, _ in parts}
    if len(layouts) != 1 or sum(len(entries) for _, _, entries in parts) != count:
        return None
    size, shape = layouts.pop()
    if not size or (field.kind == "array" and shape is None):
        return None
    parts_in_memory = yield from together(_as_matrix(part, size) for part in parts)
    if field.kind != "bytes":
        dtype, shape, start = numpy_dtype(field.dtype), shape or (), 0
    else:
        matrix, _, rows = parts_in_memory[0]
        try:
            dtype, shape, fortran, start = parse_header(matrix[rows[0], :HEADER_PROBE].tobytes())
        except ValueError:
            return None
        header = matrix[rows[0], :start].tobytes()
        if fortran or any(
            _cells(m, 0, start)[rows].tobytes() != header * len(rows) for m, _, rows in parts_in_memory
        ):
            return None
    if start == size or size - start != math.prod(shape) * dtype.itemsize:
        return None
    if len(parts) == 1:
        matrix, _, rows = parts_in_memory[0]
        out = _cells(matrix, start, size)[rows]
    else:
        out = np.empty(count, f"V{size - start}")
        for matrix, where, rows in parts_in_memory:
            out[where] = _cells(matrix, start, size)[rows]
    return out.view(np.uint8).view(dtype).reshape(count, *shape)


def _cells(matrix: np.ndarray, start: int, end: int) -> np.ndarray:
    """Some columns of each row as one item, which NumPy moves with one copy."""
    return np.ndarray(len(matrix), f"V{end - start}", matrix, start, matrix.strides[:1])


def _as_matrix(part: Part, size: int) -> Plan[tuple[np.ndarray, Ints | slice, Ints]]:
    column, where, entries = part
    if (yield from column.make_resident(entries)):
        return column.matrix(size), where, entries
    data = b"".join((yield from column.read(entries)))
    return np.ndarray((len(entries), size), np.uint8, data), where, np.arange(len(entries))
