"""Plans the reads for a part of one stored array."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import islice, product
from typing import Any

import numpy as np

from chunkstore.format.limits import MAX_BLOCK

ReadSpans = Callable[[Sequence[tuple[int, int]]], Sequence[bytes]]

_READ_AT_ONCE = 32 << 20


def enclose(index: tuple[Any, ...], shape: tuple[int, ...]) -> tuple[list[range], tuple[Any, ...]]:
    """A box that holds all that a NumPy index picks, and the index that picks it from the box."""
    np.broadcast_to(False, shape)[index]  # NumPy's own errors for a wrong index.
    box = [range(size) for size in shape]
    items = [
        item if item is None or item is ... or isinstance(item, slice) else np.asarray(item) for item in index
    ]
    if any(isinstance(item, np.ndarray) and (item.dtype == bool or not item.size) for item in items):
        return box, index
    rest: list[Any] = []
    axis = 0
    for item in items:
        if item is None or item is ...:
            rest.append(item)
            axis += 0 if item is None else len(shape) - sum(i is not None and i is not ... for i in items)
            continue
        if isinstance(item, slice):
            picked = box[axis][item]
            box[axis] = picked if picked.step > 0 else picked[::-1]
            rest.append(slice(None, None, 1 if picked.step > 0 else -1))
        else:
            item = item.astype(np.int64) % shape[axis]
            box[axis] = range(int(item.min()), int(item.max()) + 1)
            rest.append(item - item.min() if item.ndim else 0)
        axis += 1
    return box, tuple(rest)


def read_box(box: list[range], shape: tuple[int, ...], dtype: np.dtype, read: ReadSpans) -> np.ndarray:
    """The box of an array in C order. Stretches that are far apart are read apart."""
    out = np.empty([len(side) for side in box], dtype)
    if not out.size:
        return out
    units = [dtype.itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    strides = [unit * side.step if len(side) > 1 else 0 for unit, side in zip(units, box, strict=True)]
    outer, span = len(box), dtype.itemsize
    while outer and strides[outer - 1] - span < MAX_BLOCK:
        outer -= 1
        span += strides[outer] * (len(box[outer]) - 1)
    origin = sum(unit * side.start for unit, side in zip(units, box, strict=True))
    places: Iterator[tuple[int, ...]] = product(*map(range, out.shape[:outer]))
    while batch := list(islice(places, max(_READ_AT_ONCE // max(span, MAX_BLOCK), 1))):
        starts = [
            origin + sum(step * stride for step, stride in zip(at, strides, strict=False)) for at in batch
        ]
        for place, data in zip(batch, read([(start, start + span) for start in starts]), strict=True):
            out[place] = np.ndarray(out.shape[outer:], dtype, data, strides=strides[outer:])
    return out


def read_part(
    index: tuple[Any, ...], shape: tuple[int, ...], dtype: np.dtype, fortran: bool, read: ReadSpans
) -> Any:
    box, rest = enclose(index, shape)
    whole = read_box(box[::-1], shape[::-1], dtype, read).T if fortran else read_box(box, shape, dtype, read)
    part = whole[rest]
    return part.copy() if isinstance(part, np.ndarray) and not part.flags.c_contiguous else part
