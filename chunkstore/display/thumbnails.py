"""Stored images and pixel arrays as pictures that a browser can show."""

from __future__ import annotations

import io
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PIXELS = 80_000_000
# Only formats that Pillow decodes itself: it would hand PostScript to another program.
_FORMATS = ("JPEG", "PNG", "GIF", "WEBP", "AVIF", "BMP", "TIFF", "PPM", "JPEG2000", "ICO", "QOI", "TGA")
_BROWSER_TYPES = {"JPEG": "image/jpeg", "PNG": "image/png", "GIF": "image/gif", "WEBP": "image/webp"}
_SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG\r\n\x1a\n", b"GIF87a", b"GIF89a")


def has_image_signature(data: bytes) -> bool:
    return data.startswith(_SIGNATURES) or (data[:4], data[8:12]) == (b"RIFF", b"WEBP")


def holds_pixels(dtype: Any, shape: tuple[int, ...]) -> bool:
    """Whether an array is most likely a picture: bytes, as height by width, with or without channels."""
    planes = len(shape) == 2 or (len(shape) == 3 and shape[2] in (1, 3, 4))
    return planes and str(dtype) == "uint8" and min(shape[:2]) >= 8


def open_image(value: bytes | np.ndarray) -> Image:
    """Read an image's header. Its pixels are decoded on first use."""
    from PIL import Image, UnidentifiedImageError

    if isinstance(value, np.ndarray):
        return Image.fromarray(value[..., 0] if value.shape[2:] == (1,) else value)
    Image.init()
    try:
        image = Image.open(io.BytesIO(value), formats=[name for name in _FORMATS if name in Image.OPEN])
    except UnidentifiedImageError:
        raise ValueError(f"not an image that can be shown; it starts with {value[:16]!r}") from None
    if image.width * image.height > MAX_PIXELS:
        raise ValueError(f"an image of {image.width:,} by {image.height:,} pixels is too large to show")
    return image


def render(value: bytes | np.ndarray, side: int) -> tuple[str, bytes]:
    """The media type and bytes of a picture at most `side` pixels wide and high."""
    from PIL import ImageOps

    image = open_image(value)
    if isinstance(value, bytes) and image.format in _BROWSER_TYPES and _fits(image, len(value), side):
        # A browser draws what it can of a damaged image and says nothing, so decode it here first.
        image.load()
        return _BROWSER_TYPES[image.format], value
    image.draft(None, (side, side))
    image = _with_eight_bits(ImageOps.exif_transpose(image))
    transparent = image.has_transparency_data
    image = image.convert("RGBA" if transparent else "RGB")
    lossless = transparent or max(image.size) <= side // 2
    image.thumbnail((side, side))
    output = io.BytesIO()
    image.save(output, "PNG" if lossless else "JPEG", quality=85, compress_level=1)
    return "image/png" if lossless else "image/jpeg", output.getvalue()


def _fits(image: Image, nbytes: int, side: int) -> bool:
    return max(image.size) <= side and nbytes <= 4 * side * side and not _is_deep(image)


def _is_deep(image: Image) -> bool:
    return image.mode.startswith(("I", "F"))


def _with_eight_bits(image: Image) -> Image:
    """Stretch a depth map or a 16-bit scan over 0 to 255, where Pillow would clip it to white."""
    if not _is_deep(image):
        return image
    pixels = np.nan_to_num(np.asarray(image, dtype=np.float32), posinf=0, neginf=0)
    low, high = float(pixels.min()), float(pixels.max())
    return open_image(((pixels - low) * (255 / ((high - low) or 1))).round().astype(np.uint8))
