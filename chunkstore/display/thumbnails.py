"""Stored images and pixel arrays as pictures that a browser can show."""

from __future__ import annotations

import io
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from chunkstore.codecs.depth import deep_numbers, is_deep
from chunkstore.codecs.images import without_png_annotations
from chunkstore.display.masks import classes_in, in_colours
from chunkstore.display.text import range_note

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PIXELS = 80_000_000
# Only formats that Pillow decodes itself: it would hand PostScript to another program.
_FORMATS = ("JPEG", "PNG", "GIF", "WEBP", "AVIF", "BMP", "TIFF", "PPM", "JPEG2000", "ICO", "QOI", "TGA")
_BROWSER_TYPES = {"JPEG": "image/jpeg", "PNG": "image/png", "GIF": "image/gif", "WEBP": "image/webp"}
_CHANNELS = (1, 3, 4)
_SMALLEST_SIDE = 8
_LARGE_SIDE = 2048
_DIM = 64
"""Bytes that are all below this look black. They are most likely the classes of a mask."""
_UNLABELLED = 255
"""What masks use for the pixels that have no class."""


class Picture(NamedTuple):
    media_type: str
    data: bytes
    range_note: str = ""
    """The true range of an image file whose numbers were coloured, or stretched over the greys."""


def holds_pixels(dtype: Any, shape: tuple[int, ...]) -> bool:
    """Whether an array can be drawn: height by width, with any channels first or last."""
    if not str(dtype).startswith(("bool", "uint", "int", "float", "bfloat")):
        return False
    if len(shape) == 3 and shape[2] in _CHANNELS:
        shape = shape[:2]
    elif len(shape) == 3 and shape[0] in _CHANNELS:
        shape = shape[1:]
    return len(shape) == 2 and min(shape) >= _SMALLEST_SIDE


def open_picture(data: bytes) -> Image:
    """Read an image's header. Its pixels are decoded on first use."""
    from PIL import Image, UnidentifiedImageError

    Image.init()
    formats = [name for name in _FORMATS if name in Image.OPEN]
    try:
        image = Image.open(io.BytesIO(without_png_annotations(data)), formats=formats)
    except UnidentifiedImageError:
        raise ValueError(f"not an image that can be shown; it starts with {data[:16]!r}") from None
    if image.width * image.height > MAX_PIXELS:
        raise ValueError(f"an image of {image.width:,} by {image.height:,} pixels is too large to show")
    return image


def may_be_stretched(image: Image) -> bool:
    """As far as its header tells."""
    return is_deep(image) or not (image.format in ("JPEG", "MPO") or image.has_transparency_data)


def _numbers_to_stretch(image: Image) -> np.ndarray | None:
    """The pixels of a depth map or a mask, which would be all white or all black as they are."""
    if is_deep(image):
        return deep_numbers(image)
    if not may_be_stretched(image):
        return None
    pixels = np.asarray(image.convert("RGB"))
    grey = pixels[..., 0]
    if (pixels == grey[..., None]).all() and (_is_dim(grey) or classes_in(grey)):
        return grey
    return None


def render(value: bytes | np.ndarray, side: int) -> Picture:
    """A picture that is at most `side` pixels wide and high."""
    from PIL import ImageOps

    if isinstance(value, np.ndarray):
        return _of_numbers(value, side)
    image = open_picture(value)
    fits = max(image.size) <= side and len(value) <= 4 * side * side
    image.draft(None, (side, side))
    # A browser draws what it can of a damaged image and says nothing, so it is always decoded here.
    image.load()
    numbers = _numbers_to_stretch(image)
    if numbers is not None:
        return _of_numbers(numbers, side)._replace(range_note=range_note(numbers))
    if fits and image.format in _BROWSER_TYPES:
        return Picture(_BROWSER_TYPES[image.format], value)
    return _encoded(ImageOps.exif_transpose(image), side)


@lru_cache(maxsize=4)
def _large_picture(data: bytes) -> Picture:
    return render(data, _LARGE_SIDE)


def render_large(value: bytes | np.ndarray) -> Picture:
    """A page asks for a file's range, and then for its picture. One decoding serves both."""
    return _large_picture(value) if isinstance(value, bytes) else render(value, _LARGE_SIDE)


def _encoded(image: Image, side: int, is_mask: bool = False) -> Picture:
    from PIL.Image import Resampling

    is_transparent = image.has_transparency_data
    image = image.convert("RGBA" if is_transparent else "RGB")
    is_lossless = is_mask or is_transparent or max(image.size) <= side // 2
    image.thumbnail((side, side), Resampling.NEAREST if is_mask else Resampling.BICUBIC)
    form = "PNG" if is_lossless else "JPEG"
    output = io.BytesIO()
    image.save(output, form, quality=85, compress_level=1)
    return Picture(_BROWSER_TYPES[form], output.getvalue())


def _of_numbers(array: np.ndarray, side: int) -> Picture:
    from PIL import Image

    if array.ndim == 3 and array.shape[2] not in _CHANNELS:
        array = np.moveaxis(array, 0, 2)
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    classes = classes_in(array)
    pixels = in_colours(array, classes) if classes else _as_visible_bytes(array)
    return _encoded(Image.fromarray(np.ascontiguousarray(pixels)), side, is_mask=bool(classes))


def _as_visible_bytes(array: np.ndarray) -> np.ndarray:
    if array.dtype == np.uint8 and not _is_dim(array):
        return array
    numbers = array.astype(np.float64)
    if array.dtype == np.uint8:
        counted = array != _UNLABELLED
    else:
        counted = np.isfinite(numbers)
    if not counted.any():
        return np.zeros(array.shape, np.uint8)
    low = numbers[counted].min()
    high = numbers[counted].max()
    if low == high:
        low = min(low, 0)
    scaled = (numbers - low) * (255 / ((high - low) or 1))
    return np.nan_to_num(scaled).clip(0, 255).round().astype(np.uint8)


def _is_dim(pixels: np.ndarray) -> bool:
    return bool(0 < pixels.max(where=pixels != _UNLABELLED, initial=0) < _DIM)
