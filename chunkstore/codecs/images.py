"""Images to arrays and back, through Pillow, which is imported on first use."""

from __future__ import annotations

import io
import sys
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from PIL.Image import Image

_MODES = {"l": "L", "rgb": "RGB", "rgba": "RGBA"}
STYLES: dict[str, tuple[str, str, bool]] = {
    "pil": ("pil", "RGB", False),
    "torch": ("torch", "RGB", True),
    **{f"pil{name}": ("pil", mode, False) for name, mode in _MODES.items()},
    **{
        f"{prefix}{name}{depth}": (container, mode, not depth)
        for prefix, container in (("", "numpy"), ("torch", "torch"))
        for name, mode in _MODES.items()
        for depth in ("", "8")
    },
}
"""webdataset's names for the forms of an image: its container, its mode, and whether it is scaled to 0..1."""

# Pillow can only identify these, or hands them to Ghostscript, which a dataset must not be able to start.
_UNREAD_FORMATS = frozenset(["BUFR", "EPS", "GRIB", "HDF5", "IPTC", "MPEG", "WMF"])
_COMMON_FORMATS = {"jpg": "JPEG", "jpeg": "JPEG", "mpo": "JPEG", "png": "PNG"}
_LOSSY_MODES = {"JPEG": ("L", "RGB", "CMYK"), "AVIF": ("L", "RGB", "RGBA")}
_SAVE_OPTIONS: dict[str, dict[str, Any]] = {
    "JPEG": {"quality": 100, "subsampling": 0},
    "AVIF": {"quality": 100, "subsampling": "4:4:4"},
    "WEBP": {"lossless": True, "exact": True},
}
_OTHER_BYTE = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


def image_format(extension: str) -> str | None:
    """Pillow's name for the format of this extension, if Pillow reads it."""
    if extension in _COMMON_FORMATS:
        return _COMMON_FORMATS[extension]
    from PIL import Image

    name = Image.registered_extensions().get(f".{extension}")
    return name if name in Image.OPEN and name not in _UNREAD_FORMATS else None


def open_image(data: bytes) -> Image:
    """Identify an image by its content and check its size, without decoding its pixels."""
    from PIL import Image

    try:
        try:
            return Image.open(io.BytesIO(data), formats=("JPEG", "PNG"))
        except Image.UnidentifiedImageError:
            Image.init()
            return Image.open(io.BytesIO(data), formats=_readable_formats(tuple(Image.ID)))
    except Image.UnidentifiedImageError:
        raise ValueError(
            f"it is not an image that Pillow reads; it starts with {bytes(data[:12])!r}"
        ) from None
    except Image.DecompressionBombError as error:
        raise ValueError(f"{error} To read it anyway, raise PIL.Image.MAX_IMAGE_PIXELS") from None


@lru_cache(maxsize=1)
def _readable_formats(known: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(name for name in known if name not in _UNREAD_FORMATS)


def decode_image(style: str, data: bytes) -> Any:
    """`style` is "array" or one of `STYLES`."""
    image = open_image(data)
    if style == "array":
        deep = _deep_pixels(image, data)
        return _pixels(image) if deep is None else deep
    container, mode, scaled = STYLES[style]
    if container == "pil":
        return image.convert(mode)
    array = np.array(image if image.mode == mode else image.convert(mode))
    if scaled:
        array = array.astype(np.float32) / np.float32(255)
    if container == "numpy":
        return array
    import torch

    return torch.from_numpy(array.transpose(2, 0, 1).copy() if array.ndim == 3 else array)


def _without_palette(image: Image) -> Image:
    if image.mode not in ("P", "PA"):
        return image
    return image.convert("RGBA" if image.has_transparency_data else "RGB")


def _pixels(image: Image) -> np.ndarray:
    if image.mode == "1":
        # Pillow's own booleans hold 255, which breaks arithmetic on their bytes.
        return np.asarray(image.convert("L")) > 0
    array = np.asarray(_without_palette(image))
    return array.astype(array.dtype.newbyteorder("="))


def _deep_pixels(image: Any, data: bytes) -> np.ndarray | None:
    """The pixels of a PNG or TIFF with several 16-bit channels, or None for any other image.

    Pillow keeps only the high byte of each. Decoding again with the byte order swapped gives the low one.
    """
    if image.format not in ("PNG", "TIFF") or not image.tile:
        return None
    arguments = image.tile[0][3]
    channels, _, depth = (arguments if isinstance(arguments, str) else arguments[0]).partition(";")
    if channels not in ("LA", "RGB", "RGBA") or depth not in ("16B", "16L", "16N"):
        return None

    def unpacked_as(layout: str) -> np.ndarray:
        again: Any = open_image(data)
        again.tile = [
            tile._replace(args=layout if isinstance(tile.args, str) else (layout, *tile.args[1:]))
            for tile in again.tile
        ]
        return np.asarray(again)

    if channels == "LA":
        return unpacked_as("RGBA").view(">u2").astype(np.uint16)
    return np.asarray(image).astype(np.uint16) << 8 | unpacked_as(f"{channels};16{_OTHER_BYTE[depth[2]]}")


def encode_image(format_name: str, value: Image | np.ndarray) -> bytes:
    """Save at the best quality that the format has, or refuse.

    A format that is lossy by nature must keep the channels and the depth; any other, every pixel.
    """
    image = _from_array(value) if isinstance(value, np.ndarray) else value
    if getattr(image, "n_frames", 1) > 1 and image.format != "MPO":
        raise ValueError("only one frame of the image would be kept; pass the file's bytes instead")
    refusal = f"{format_name} cannot hold this image, of mode {image.mode}, without loss"
    remedy = "convert the image, or use a png, tiff or npy field"
    if format_name in _LOSSY_MODES:
        image = image.convert("L") if image.mode == "1" else _without_palette(image)
        if image.mode not in _LOSSY_MODES[format_name]:
            raise ValueError(f"{refusal}; {remedy}")
    stream = io.BytesIO()
    try:
        image.save(stream, format_name, **_SAVE_OPTIONS.get(format_name, {}))
    except (OSError, KeyError, ValueError, DeprecationWarning) as error:
        raise ValueError(f"{refusal} ({error}); {remedy}") from error
    data = stream.getvalue()
    trusted = format_name in _LOSSY_MODES or (format_name == "PNG" and image.mode in ("L", "RGB", "RGBA"))
    if not trusted and not _same_picture(image, open_image(data)):
        raise ValueError(f"{refusal}; {remedy}")
    return data


def _from_array(array: np.ndarray) -> Image:
    from PIL import Image

    if array.ndim == 3 and array.shape[2] == 1:
        array = array[:, :, 0]
    grey = array.ndim == 2 and array.dtype.name in ("bool", "uint8", "uint16", "int32", "float32")
    colour = array.ndim == 3 and array.dtype == np.uint8 and 2 <= array.shape[2] <= 4
    if not (grey or colour) or not array.size:
        raise ValueError(
            f"an array of dtype {array.dtype} and shape {array.shape} is not an image: that is (height, "
            "width), or uint8 with up to 4 channels last; convert it, or use an npy field"
        )
    return Image.fromarray(array.astype(array.dtype.newbyteorder("="), copy=False))


def _same_picture(original: Image, saved: Image) -> bool:
    eight_bit = ("1", "L", "LA", "P", "PA", "RGB", "RGBA")
    if original.mode in eight_bit and saved.mode in eight_bit:
        original, saved = original.convert("RGBA"), saved.convert("RGBA")
    return np.array_equal(_pixels(original), _pixels(saved), equal_nan=True)
