"""Decodes a box of a picture at the size that is wanted, doing as little as that allows.

The extra `crops` brings a quicker JPEG decoder and a resizer with vector instructions. Pillow does the same
work without them, and decodes every other format.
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
def has_quick_libraries() -> bool:
    return bool(find_spec("simplejpeg") and find_spec("cykooz_resizer"))


def decode_box(data: bytes, choose: Callable[[Size], Box], size: Size, upright: bool) -> np.ndarray:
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
            pixels = _from_jpeg(data, frame, _as_stored(box, stored, orientation), _turned(size, orientation))
            return images.turned_upright(pixels, orientation)
    pixels = np.asarray(images.decode_image("pil", data, upright))
    return _resized(pixels, choose(Size(*pixels.shape[:2])), size)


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


def _from_jpeg(data: bytes, frame: FrameHeader, box: Box, size: Size) -> np.ndarray:
    spare = min(box.width / size.width, box.height / size.height) / _SPARE_DETAIL
    factor = next((factor for factor in (8, 4, 2) if factor <= spare), 1)
    # The filter reaches past the box, and so does the smoothing of the colours.
    rows = min(math.ceil(box.top + box.height + box.height / size.height) + 3 * factor, frame.height)
    data = frame.with_height(data, rows)
    scaled = Size(-(-rows // factor), -(-frame.width // factor))
    if has_quick_libraries():
        pixels = _by_simplejpeg(data, scaled, factor)
    else:
        from PIL import Image

        image = Image.open(io.BytesIO(data), formats=["JPEG"])
        image.draft("RGB", (frame.width // factor, rows // factor))
        pixels = np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
    if pixels.shape[:2] != scaled:
        raise ValueError("the decoder has chosen another scale")
    return _resized(pixels, Box(*(length / factor for length in box)), size)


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


def _resized(pixels: np.ndarray, box: Box, size: Size) -> np.ndarray:
    """By a triangle filter that widens with the scale, which is Pillow's `BILINEAR`."""
    height, width, _ = pixels.shape
    # Rounding may have put an edge just outside.
    left = max(box.left, 0)
    top = max(box.top, 0)
    right = min(left + box.width, width)
    bottom = min(top + box.height, height)
    if not has_quick_libraries():
        from PIL import Image

        bounds = (left, top, right, bottom)
        return np.array(Image.fromarray(pixels).resize(size[::-1], Image.Resampling.BILINEAR, bounds))
    import cykooz_resizer as fast

    # The resizer copies its input, so it gets only the pixels that the filter reaches.
    rows = _reached(top, bottom, size.height)
    columns = _reached(left, right, size.width)
    part = pixels[rows, columns]
    source = fast.ImageData(part.shape[1], part.shape[0], fast.PixelType.U8x3, _bytes_of(part))
    target = fast.ImageData(size.width, size.height, fast.PixelType.U8x3)
    sides = ((right - left) * (1 - 1e-12), (bottom - top) * (1 - 1e-12))
    inside = fast.CropBox(left - columns.start, top - rows.start, *sides)
    options = fast.ResizeOptions(fast.ResizeAlg.convolution(fast.FilterType.bilinear), crop_box=inside)
    fast.Resizer().resize(source, target, options)
    return np.frombuffer(bytearray(target.get_buffer()), np.uint8).reshape(*size, 3)


def _reached(start: float, end: float, wanted: int) -> slice:
    """The pixels along one axis that the filter reads, to make `wanted` of those from `start` up to `end`."""
    reach = (end - start) / wanted + 1
    return slice(max(int(start - reach), 0), math.ceil(end + reach))


def _bytes_of(pixels: np.ndarray) -> bytes:
    """`tobytes` copies a part of an array item by item, so each row is made one item."""
    rows = pixels.reshape(len(pixels), -1)
    return rows.view(f"V{rows.shape[1]}").tobytes()


def mirrored(pixels: np.ndarray) -> np.ndarray:
    """Left to right. NumPy copies a channel at a time several times faster than a pixel at a time."""
    result = np.empty_like(pixels)
    for channel in range(pixels.shape[2]):
        result[:, :, channel] = pixels[:, ::-1, channel]
    return result
