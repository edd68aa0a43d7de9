"""Tells a mask from a grey picture, and gives its classes colours that are far apart."""

from __future__ import annotations

from itertools import product

import numpy as np

_FEW = 16
_MOST = 100
_FLAT = 0.85
"""The share of a mask's pixels that equal their neighbour."""
_UNLABELLED = 255
_DIM = 64


def _colours() -> list[tuple[int, ...]]:
    """No greys. The first 24 differ by half the range in some channel, and the rest by a quarter."""
    far = sorted(product((255, 0, 128), repeat=3), key=lambda colour: (colour.count(128), sum(colour)))
    near = product((0, 64, 128, 192, 255), repeat=3)
    return [colour for colour in dict.fromkeys([*far, *near]) if len(set(colour)) > 1]


_COLOURS = _colours()
_FAR = 24


def classes_in(pixels: np.ndarray) -> list[int]:
    """The classes of a grey image that looks like a mask: it has few numbers, or large even areas."""
    if pixels.ndim != 2 or pixels.dtype.kind not in "iu" or not pixels.size:
        return []
    classes = (
        np.bincount(pixels.ravel()).nonzero()[0] if pixels.dtype == np.uint8 else np.unique(pixels)
    ).tolist()
    labelled = [number for number in classes if number not in (0, _UNLABELLED)]
    if not labelled or len(classes) > _MOST:
        return []
    is_dim = max(labelled) < _DIM
    # Pictures of 2 or 4 bits have these greys, and one grey alone is a blank picture.
    if not is_dim and (len(classes) == 1 or not any(number % 17 for number in classes)):
        return []
    is_flat = (pixels[:, 1:] == pixels[:, :-1]).mean() > _FLAT if pixels.shape[1] > 1 else False
    return classes if len(classes) <= _FEW or is_flat else []


def in_colours(pixels: np.ndarray, classes: list[int]) -> np.ndarray:
    """0 is black and 255 is white. Another class keeps its colour from mask to mask, unless that is taken."""
    free = dict(enumerate(_COLOURS))
    table: list[tuple[int, ...]] = []
    for number in classes:
        if number in (0, _UNLABELLED):
            table.append((number,) * 3)
        else:
            own = (number - 1) % _FAR
            table.append(free.pop(own if own in free else next(iter(free))))
    return np.array(table, np.uint8)[np.searchsorted(classes, pixels)]
