"""Plans the reads for a part of one stored array."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from itertools import islice, product
from typing import Any

import numpy as np

from chunkstore.format.limits import MAX_BLOCK

ReadSpans = Callable[[Sequence[tuple[int, int]]], Sequence[bytes]]

_READ_AT_ONCE = 32 << 20


def read_part(
    index: tuple[Any, ...], shape: tuple[int, ...], dtype: np.dtype, fortran: bool, read: ReadSpans
) -> Any:
    """`array[index]`, where `read` gives spans of the array's bytes."""
    box, index_in_box = enclose(index, shape)
    if fortran:
        enclosed = read_box(box[::-1], shape[::-1], dtype, read).T
    else:
        enclosed = read_box(box, shape, dtype, read)
    part = enclosed[index_in_box]
    if isinstance(part, np.ndarray) and not part.flags.c_contiguous:
        return part.copy()
    return part


def enclose(index: tuple[Any, ...], shape: tuple[int, ...]) -> tuple[list[range], tuple[Any, ...]]:
    """A box that holds all that a NumPy index picks, and the index that picks it from the box."""
    np.broadcast_to(False, shape)[index]  # NumPy's own errors for a wrong index.
    box = [range(size) for size in shape]
    indexed_axes = sum(item is not None and item is not ... for item in index)
    index_in_box: list[Any] = []
    axis = 0
    for item in index:
        if item is None:
            index_in_box.append(None)
        elif item is ...:
            index_in_box.append(...)
            axis += len(shape) - indexed_axes
        elif isinstance(item, slice):
            picked = box[axis][item]
            direction = 1 if picked.step > 0 else -1
            box[axis] = picked[::direction]
            index_in_box.append(slice(None, None, direction))
            axis += 1
        else:
            picks = np.asarray(item)
            if picks.dtype == bool or not picks.size:
                return [range(size) for size in shape], index
            picks = picks.astype(np.int64) % shape[axis]
            box[axis] = range(int(picks.min()), int(picks.max()) + 1)
            index_in_box.append(picks - picks.min() if picks.ndim else 0)
            axis += 1
    return box, tuple(index_in_box)


def read_box(box: list[range], shape: tuple[int, ...], dtype: np.dtype, read: ReadSpans) -> np.ndarray:
    """The box of an array in C order. Stretches that are far apart are read apart."""
    out = np.empty([len(side) for side in box], dtype)
    if not out.size:
        return out
    origin = 0
    strides = []
    for axis, side in enumerate(box):
        unit = dtype.itemsize * math.prod(shape[axis + 1 :])
        origin += unit * side.start
        strides.append(unit * side.step if len(side) > 1 else 0)
    # The inner axes make one span, for as long as the gaps in it are smaller than a block.
    outer_axes = len(box)
    span = dtype.itemsize
    while outer_axes and strides[outer_axes - 1] - span < MAX_BLOCK:
        outer_axes -= 1
        span += strides[outer_axes] * (len(box[outer_axes]) - 1)
    places: Iterator[tuple[int, ...]] = product(*map(range, out.shape[:outer_axes]))
    spans_at_once = max(_READ_AT_ONCE // max(span, MAX_BLOCK), 1)
    while batch := list(islice(places, spans_at_once)):
        starts = [origin + sum(map(operator.mul, place, strides)) for place in batch]
        spans = read([(start, start + span) for start in starts])
        for place, data in zip(batch, spans, strict=True):
            out[place] = np.ndarray(out.shape[outer_axes:], dtype, data, strides=strides[outer_axes:])
    return out
