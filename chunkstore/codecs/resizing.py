"""Decodes a box of a picture at the size that is wanted, doing as little as that allows.

The extra `crops` brings a quicker JPEG decoder. Pillow does the same work without it, and decodes every other
format.
"""

from __future__ import annotations

import io
import math
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np

from chunkstore.codecs import images
from chunkstore.codecs.jpeg import FrameHeader, plain_frame
from chunkstore.codecs.resampling import resample
from chunkstore.storage.mapping import keep_freed_memory

_SPARE_DETAIL = 1.2
"""A JPEG is decoded at a half, a quarter or an eighth only if that leaves this much more than is wanted."""
_UNWRITTEN = [251, 3, 137]
"""A rare colour. A picture that does end in it is left to Pillow."""


class Size(NamedTuple):
    height: int
    width: int


class Box(NamedTuple):
    """A part of a picture, in pixels, which need not be whole."""

    left: float
    top: float
    width: float
    height: float


@cache
def has_quick_decoder() -> bool:
    return bool(find_spec("simplejpeg"))


def decode_box(
    data: bytes, choose: Callable[[Size], Box], size: Size, upright: bool, mirror: bool
) -> np.ndarray:
    """The box that `choose` picks from the picture's size, as `uint8[height, width, 3]` of `size`."""
    from PIL import Image

    keep_freed_memory()
    frame = plain_frame(data)
    if frame and frame.width * frame.height <= (Image.MAX_IMAGE_PIXELS or math.inf):
        orientation = images.orientation_of(images.open_image(data)) if upright else None
        stored = Size(frame.height, frame.width)
        box = choose(_turned(stored, orientation))
        # Pillow has the last word on a file that the decoder refuses.
        with suppress(ValueError, OSError):
            pixels, inside = _from_jpeg(
                data, frame, _as_stored(box, stored, orientation), _turned(size, orientation)
            )
            if orientation in images.SWAPS_AXES:
                pixels = _resized(pixels, inside, _turned(size, orientation), mirror=False)
                return images.turned_upright(pixels[::-1] if mirror else pixels, orientation)
            return images.turned_upright(_resized(pixels, inside, size, mirror), orientation)
    pixels = np.asarray(images.decode_image("pil", data, upright))
    return _resized(pixels, choose(Size(*pixels.shape[:2])), size, mirror)


def _turned(size: Size, orientation: int | None) -> Size:
    return Size(size.width, size.height) if orientation in images.SWAPS_AXES else size


def _as_stored(box: Box, stored: Size, orientation: int | None) -> Box:
    """Undoes the steps of `turned_upright`, last first."""
    seen = _turned(stored, orientation)
    left, top, width, height = box
    if orientation in images.REVERSES_ROWS:
        top = seen.height - top - height
    if orientation in images.REVERSES_COLUMNS:
        left = seen.width - left - width
    return (
        Box(top, left, height, width) if orientation in images.SWAPS_AXES else Box(left, top, width, height)
    )


def _from_jpeg(data: bytes, frame: FrameHeader, box: Box, size: Size) -> tuple[np.ndarray, Box]:
    """The first rows of the picture, at the smallest scale that will do, and the box at that scale."""
    spare = min(box.width / size.width, box.height / size.height) / _SPARE_DETAIL
    factor = next((factor for factor in (8, 4, 2) if factor <= spare), 1)
    # The filter reaches past the box, and so does the smoothing of the colours.
    rows = min(math.ceil(box.top + box.height + box.height / size.height) + 3 * factor, frame.height)
    data = frame.with_height(data, rows)
    scaled = Size(-(-rows // factor), -(-frame.width // factor))
    if has_quick_decoder():
        pixels = _by_simplejpeg(data, scaled, factor)
    else:
        from PIL import Image

        image = Image.open(io.BytesIO(data), formats=["JPEG"])
        image.draft("RGB", (frame.width // factor, rows // factor))
        pixels = np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
    if pixels.shape[:2] != scaled:
        raise ValueError("the decoder has chosen another scale")
    return pixels, Box(*(length / factor for length in box))


def _by_simplejpeg(data: bytes, scaled: Size, factor: int) -> np.ndarray:
    """The bytes of the rows that are passed over count as a warning, which must not be an error.

    After a warning the decoder hides a fatal error too, and gives whatever was in the buffer. So the last
    pixel is marked, to see that it has been written.
    """
    import simplejpeg

    buffer = np.empty((*scaled, 3), np.uint8)
    buffer[-1, -1] = _UNWRITTEN
    least = {"min_height": scaled.height, "min_width": scaled.width}
    pixels = simplejpeg.decode_jpeg(data, **least, min_factor=factor, buffer=buffer, strict=False)
    if buffer[-1, -1].tolist() == _UNWRITTEN:
        raise ValueError("the decoder has stopped early")
    return pixels


def _resized(pixels: np.ndarray, box: Box, size: Size, mirror: bool) -> np.ndarray:
    height, width, _ = pixels.shape
    # Rounding may have put an edge just outside.
    left = max(box.left, 0)
    top = max(box.top, 0)
    right = min(left + box.width, width)
    bottom = min(top + box.height, height)
    return resample(pixels, (left, top, right, bottom), size, mirror)
