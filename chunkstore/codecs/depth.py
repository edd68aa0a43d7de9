"""Grey images of more than 8 bits, whose numbers Pillow's own conversions cut off at 255."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from PIL.Image import Image

_BITS_TAG = 258
_PHOTOMETRIC_TAG = 262
_SAMPLE_FORMAT_TAG = 339
_WHITE_IS_ZERO = 0
_UNSIGNED = (1,)


def is_deep(image: Image) -> bool:
    return image.mode.startswith(("I", "F"))


def deep_numbers(image: Any) -> np.ndarray:
    """The numbers that the file holds. Pillow takes unsigned ones of 32 bits for signed."""
    numbers = np.asarray(image)
    if image.mode == "I" and _is_unsigned_tiff(image):
        return numbers.view(np.uint32)
    return numbers


def in_eight_bits(image: Any) -> Image:
    """The top 8 bits of a deep image; or, where its type does not say what is white, numbers that fit."""
    from PIL import Image

    numbers = deep_numbers(image)
    bits = _bits_of_white(image)
    if bits is None:
        return Image.fromarray(_as_bytes(numbers))
    grey = (numbers >> (bits - 8)).astype(np.uint8)
    if image.format == "TIFF" and image.tag_v2.get(_PHOTOMETRIC_TAG) == _WHITE_IS_ZERO:
        grey = 255 - grey
    if "transparency" not in image.info:
        return Image.fromarray(grey)
    alpha = np.where(numbers == image.info["transparency"], 0, 255).astype(np.uint8)
    return Image.fromarray(np.dstack([grey, alpha]))


def _is_unsigned_tiff(image: Any) -> bool:
    return image.format == "TIFF" and image.tag_v2.get(_SAMPLE_FORMAT_TAG, _UNSIGNED) == _UNSIGNED


def _bits_of_white(image: Any) -> int | None:
    """How many bits the brightest grey has. Floats, and signed or 32-bit integers, are measurements."""
    if image.mode == "F":
        return None
    if image.format in ("PNG", "PPM", "JPEG2000"):
        return 16
    if _is_unsigned_tiff(image) and image.tag_v2[_BITS_TAG][0] <= 16:
        return int(image.tag_v2[_BITS_TAG][0])
    return None


def _as_bytes(numbers: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        narrow = numbers.astype(np.uint8)
    if not np.array_equal(narrow, numbers):
        raise ValueError(
            f"its pixels are {numbers.dtype.name} numbers from {numbers.min():g} to {numbers.max():g}, and "
            "nothing says which is white; image='array' gives them as they are, for you to scale"
        )
    return narrow
