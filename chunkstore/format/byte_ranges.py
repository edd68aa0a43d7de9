"""Ranges of bytes, and how to move many small ones with a few NumPy calls."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

Buffer = bytes | bytearray | memoryview
Range = tuple[str, int, int]
"""An object's name, and the start and end of some of its bytes."""

_LARGE_CLASS = 12
"""From 2**12 bytes on, one slice copy a range beats going through a temporary array."""


def windows(data: np.ndarray, width: int) -> np.ndarray:
    """A view of `data` whose item i is the `width` bytes from byte i on."""
    return np.ndarray((max(len(data) - width + 1, 0),), f"V{width}", data, strides=(1,))


def gather_rows(data: np.ndarray, starts: np.ndarray, width: int) -> np.ndarray:
    """A new matrix of the `width` bytes at each start."""
    return windows(data, width)[starts].view(np.uint8).reshape(len(starts), width)


def starts_of(sizes: np.ndarray) -> np.ndarray:
    """Where each range starts when ranges of these sizes are joined."""
    return np.cumsum(sizes) - sizes


def copy_ranges(
    source: np.ndarray, starts: np.ndarray, target: np.ndarray, places: np.ndarray, sizes: np.ndarray
) -> None:
    """Copy `sizes[i]` bytes from `starts[i]` to `places[i]`. The targets must not overlap."""
    for width, chosen in _size_classes(sizes):
        own_starts = starts[chosen]
        own_places = places[chosen]
        if width >= 1 << _LARGE_CLASS:
            _copy_one_by_one(source.data, own_starts, target.data, own_places, sizes[chosen])
            continue
        reading = windows(source, width)
        writing = windows(target, width)
        writing[own_places] = reading[own_starts]
        # The first and the last `width` bytes of a range cover it.
        extra = sizes[chosen] - width
        if extra.any():
            writing[own_places + extra] = reading[own_starts + extra]


def _copy_one_by_one(
    source: memoryview, starts: np.ndarray, target: memoryview, places: np.ndarray, sizes: np.ndarray
) -> None:
    for start, place, size in zip(starts.tolist(), places.tolist(), sizes.tolist(), strict=True):
        target[place : place + size] = source[start : start + size]


def join_ranges(source: np.ndarray, starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """The ranges' bytes, joined."""
    joined = np.empty(int(sizes.sum()), np.uint8)
    copy_ranges(source, starts, joined, starts_of(sizes), sizes)
    return joined


def strings_at(source: np.ndarray, starts: np.ndarray, sizes: np.ndarray, multiple: int = 1) -> np.ndarray:
    """The ranges as NUL-padded strings, whose width is a multiple of `multiple`."""
    width = -(-int(sizes.max(initial=1)) // multiple) * multiple
    matrix = np.zeros(len(sizes) * width, np.uint8)
    copy_ranges(source, starts, matrix, np.arange(len(sizes)) * width, sizes)
    return matrix.view(f"S{width}")


def bytes_of(strings: np.ndarray) -> np.ndarray:
    """The matrix of bytes behind an array of strings."""
    return strings.view(np.uint8).reshape(len(strings), strings.itemsize)


def all_zero(source: np.ndarray, starts: np.ndarray, sizes: np.ndarray) -> bool:
    """Whether the ranges hold only zeros."""
    for width, chosen in _size_classes(sizes):
        begin = starts[chosen]
        for at in (begin, begin + sizes[chosen] - width):
            if gather_rows(source, at, width).max():
                return False
    return True


def _size_classes(sizes: np.ndarray) -> Iterator[tuple[int, np.ndarray | slice]]:
    """Group the ranges that are not empty, so that a group's first and last `width` bytes cover each."""
    if not len(sizes):
        return
    least = int(sizes.min())
    most = int(sizes.max())
    if least and most <= 2 * least:
        yield least, slice(None)
        return
    width = max(least, 1)
    while width <= most:
        limit = 2 * width if width < 1 << _LARGE_CLASS else most
        chosen = np.flatnonzero((sizes >= width) & (sizes <= limit))
        if len(chosen):
            yield width, chosen
        width = limit + 1
