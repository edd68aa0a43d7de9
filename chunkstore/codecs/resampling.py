"""Resizes a box of a picture by a triangle filter that widens with the scale: Pillow's `BILINEAR`."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from chunkstore.compiled import load

Bounds = tuple[float, float, float, float]
"""Left, top, right and bottom, in pixels, which need not be whole."""


def plain_resample(pixels: np.ndarray, bounds: Bounds, size: tuple[int, int], mirror: bool) -> np.ndarray:
    """A new `uint8[height, width, 3]` of `size`. With `mirror`, its left is the box's right."""
    from PIL import Image

    image = Image.fromarray(pixels).resize(size[::-1], Image.Resampling.BILINEAR, bounds)
    return np.array(image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if mirror else image)


_module, _ = load("chunkstore.codecs._resampling")
resample: Callable[[np.ndarray, Bounds, tuple[int, int], bool], np.ndarray] = (
    _module.resample if _module else plain_resample
)
