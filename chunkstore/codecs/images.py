"""Images to arrays and back, through Pillow, which is imported on first use."""

from __future__ import annotations

import io
import math
import sys
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from chunkstore.codecs import depth, expansion

if TYPE_CHECKING:
    from PIL.Image import Image


class _Form(NamedTuple):
    container: str
    mode: str
    is_scaled: bool
    """Whether the values are floats from 0 to 1."""


def _webdataset_forms() -> dict[str, _Form]:
    forms = {"pil": _Form("pil", "RGB", False), "torch": _Form("torch", "RGB", True)}
    for mode in ("L", "RGB", "RGBA"):
        name = mode.lower()
        forms[f"pil{name}"] = _Form("pil", mode, False)
        forms[name] = _Form("numpy", mode, True)
        forms[f"{name}8"] = _Form("numpy", mode, False)
        forms[f"torch{name}"] = _Form("torch", mode, True)
        forms[f"torch{name}8"] = _Form("torch", mode, False)
    return forms


_FORMS = _webdataset_forms()
IMAGE_CHOICES = ("array", "stored", *sorted(_FORMS))

# Pillow can only identify these, or hands them to Ghostscript, which a dataset must not be able to start.
_UNREAD_FORMATS = frozenset(["BUFR", "EPS", "GRIB", "HDF5", "IPTC", "MPEG", "WMF"])
_COMMON_FORMATS = {"jpg": "JPEG", "jpeg": "JPEG", "mpo": "JPEG", "png": "PNG"}
_LOSSY_MODES = {"JPEG": ("L", "RGB", "CMYK"), "AVIF": ("L", "RGB", "RGBA")}
_SAVE_OPTIONS: dict[str, dict[str, Any]] = {
    "JPEG": {"quality": 100, "subsampling": 0},
    "AVIF": {"quality": 100, "subsampling": "4:4:4"},
    "WEBP": {"lossless": True, "exact": True},
}
_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_ORIENTATION_TAG = 0x0112
SWAPS_AXES = (5, 6, 7, 8)
REVERSES_COLUMNS = (2, 3, 6, 7)
REVERSES_ROWS = (3, 4, 7, 8)
"""The EXIF orientations that take each step, in this order, to come upright."""
_GREY_STRETCH = {"L;2": 85, "L;4": 17}
"""What Pillow multiplies greys of 2 and 4 bits by."""
_OTHER_BYTE = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


def image_format(extension: str) -> str | None:
    """Pillow's name for the format of this extension, if Pillow reads it."""
    if extension in _COMMON_FORMATS:
        return _COMMON_FORMATS[extension]
    from PIL import Image

    name = Image.registered_extensions().get(f".{extension}")
    is_readable = name in Image.OPEN and name not in _UNREAD_FORMATS
    return name if is_readable else None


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


def decode_image(choice: str, data: bytes, upright: bool = False) -> Any:
    """`choice` is one of `IMAGE_CHOICES`. With `upright`, the EXIF orientation is applied."""
    try:
        return _decode(choice, data, upright)
    except ValueError:
        # Pillow refuses a whole PNG for a profile or a text over 1 MB, and that limit is global.
        bare = without_png_annotations(data)
        if len(bare) == len(data):
            raise
        return _decode(choice, bare, upright)


def without_png_annotations(data: bytes) -> bytes:
    """A PNG less its colour profile and its texts; or any other image as it is."""
    if data[:8] != _PNG_SIGNATURE:
        return data
    kept = [data[:8]]
    at = 8
    while at < len(data):
        # A chunk is its length, its type, its content and a checksum.
        end = at + 12 + int.from_bytes(data[at : at + 4])
        if data[at + 4 : at + 8] not in (b"iCCP", b"zTXt", b"iTXt", b"tEXt"):
            kept.append(data[at:end])
        at = end
    return b"".join(kept)


def _decode(choice: str, data: bytes, upright: bool) -> Any:
    image = open_image(data)
    if choice == "stored":
        return _stored_frames(image, data, upright)
    if choice == "array":
        array = _deep_pixels(image, data, ("LA", "RGB", "RGBA"))
        if array is None:
            array = _pixels(image)
        return turned_upright(array, orientation_of(image)) if upright else array
    if upright:
        from PIL import ImageOps

        ImageOps.exif_transpose(image, in_place=True)
    return _in_form(image, _FORMS[choice])


def _in_form(image: Image, form: _Form) -> Any:
    if depth.is_deep(image):
        image = depth.in_eight_bits(image)
    if form.container == "pil":
        return _plain_image(image, form.mode)
    if image.mode != form.mode:
        image = image.convert(form.mode)
    array = np.array(image)
    if form.is_scaled:
        array = array.astype(np.float32) / np.float32(255)
    if form.container == "numpy":
        return array
    import torch

    if array.ndim == 3:
        array = array.transpose(2, 0, 1).copy()
    return torch.from_numpy(array)


def _plain_image(image: Image, mode: str) -> Image:
    """What `convert` gives, without its copy of pixels that are already in that mode."""
    image.load()
    if image.mode != mode or image.readonly:
        return image.convert(mode)
    # The opened image itself would not do: it is of its format's class, and equals no plain image.
    return image._new(image.im)


def orientation_of(image: Image) -> int | None:
    return image.getexif().get(_ORIENTATION_TAG)


def turned_upright(array: np.ndarray, orientation: int | None) -> np.ndarray:
    """The pixels may have more bits than Pillow could turn."""
    if orientation in SWAPS_AXES:
        array = array.swapaxes(0, 1)
    if orientation in REVERSES_COLUMNS:
        array = array[:, ::-1]
    if orientation in REVERSES_ROWS:
        array = array[::-1]
    return np.ascontiguousarray(array)


def _stored_frames(image: Image, data: bytes, upright: bool) -> np.ndarray:
    count = getattr(image, "n_frames", 1)
    frames: list[np.ndarray] = []
    for number in range(count):
        if number:
            image.seek(number)
        if count > 1 and image.format == "GIF":
            # Each frame is drawn over the last and may have its own palette, so it has only colours.
            if number == 0:
                mode = _colour_mode(image)
            frame = np.array(image.convert(mode))
        else:
            frame = _stored_numbers(image, data)
        if upright:
            frame = turned_upright(frame, orientation_of(image))
        if frames and (frame.shape, frame.dtype) != (frames[0].shape, frames[0].dtype):
            if image.format == "MPO":
                # Cameras put a preview or a gain map behind the photograph.
                return frames[0]
            raise ValueError(
                f"its frame {number} is {frame.dtype} {frame.shape} and its first {frames[0].dtype} "
                f"{frames[0].shape}, so they make no one array; image='array' gives the first"
            )
        if count > 1 and count * frame.nbytes > max(expansion.MAX_DECODED, len(data)):
            raise expansion.too_large()
        frames.append(frame)
    return np.stack(frames) if count > 1 else frames[0]


def _stored_numbers(image: Any, data: bytes) -> np.ndarray:
    if image.format == "PPM" and image.tile[0].codec_name == "ppm":
        return _ppm_numbers(image, data)
    deep = _deep_pixels(image, data, ("LA", "RGB", "RGBA", "CMYK"))
    if deep is not None:
        return deep
    stretch = _GREY_STRETCH.get(_packing(image))
    if stretch:
        return np.asarray(image) // np.uint8(stretch)
    if image.mode in ("P", "PA"):
        return np.array(image)
    return _pixels(image)


def _ppm_numbers(image: Any, data: bytes) -> np.ndarray:
    """Pillow would stretch these to the whole range, and colours to 8 bits."""
    tile = image.tile[0]
    largest = tile.args[-1]
    dtype = ">u2" if largest > 255 else "u1"
    shape = [image.height, image.width]
    channels = len(image.getbands())
    if channels > 1:
        shape.append(channels)
    numbers = np.frombuffer(data, dtype, math.prod(shape), tile.offset)
    return _in_native_order(numbers.reshape(shape))


def _without_palette(image: Image) -> Image:
    if image.mode not in ("P", "PA"):
        return image
    return image.convert(_colour_mode(image))


def _colour_mode(image: Image) -> str:
    return "RGBA" if image.has_transparency_data else "RGB"


def _pixels(image: Image) -> np.ndarray:
    if image.mode == "1":
        # Pillow's own booleans hold 255, which breaks arithmetic on their bytes.
        return np.asarray(image.convert("L")) > 0
    if depth.is_deep(image):
        return _in_native_order(depth.deep_numbers(image))
    return _in_native_order(np.asarray(_without_palette(image)))


def _in_native_order(array: np.ndarray) -> np.ndarray:
    return array.astype(array.dtype.newbyteorder("="))


def _packing(image: Any) -> str:
    """Pillow's name for how a PNG or TIFF that is not loaded yet holds a pixel, such as `RGB;16B`."""
    if image.format not in ("PNG", "TIFF") or not image.tile:
        return ""
    arguments = image.tile[0].args
    return arguments if isinstance(arguments, str) else arguments[0]


def _deep_pixels(image: Image, data: bytes, modes: tuple[str, ...]) -> np.ndarray | None:
    """The pixels of a PNG or TIFF with 16-bit channels in one of `modes`, or None for any other image.

    Pillow keeps only the high byte of each. Decoding again with the byte order swapped gives the low one.
    """
    channels, _, bits = _packing(image).partition(";")
    if channels not in modes or bits not in ("16B", "16L", "16N"):
        return None

    def unpacked_as(packing: str) -> np.ndarray:
        again: Any = open_image(data)
        again.seek(image.tell())
        for number, tile in enumerate(again.tile):
            arguments = packing if isinstance(tile.args, str) else (packing, *tile.args[1:])
            again.tile[number] = tile._replace(args=arguments)
        return np.asarray(again)

    if channels == "LA":
        return unpacked_as("RGBA").view(">u2").astype(np.uint16)
    high = np.asarray(image).astype(np.uint16)
    low = unpacked_as(f"{channels};16{_OTHER_BYTE[bits[2]]}")
    return (high << 8) | low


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
        if image.mode == "1":
            image = image.convert("L")
        image = _without_palette(image)
        if image.mode not in _LOSSY_MODES[format_name]:
            raise ValueError(f"{refusal}; {remedy}")
    stream = io.BytesIO()
    try:
        image.save(stream, format_name, **_SAVE_OPTIONS.get(format_name, {}))
    except (OSError, KeyError, ValueError, DeprecationWarning) as error:
        raise ValueError(f"{refusal} ({error}); {remedy}") from error
    data = stream.getvalue()
    is_trusted = format_name in _LOSSY_MODES or (format_name == "PNG" and image.mode in ("L", "RGB", "RGBA"))
    if not is_trusted and not _same_picture(image, open_image(data)):
        raise ValueError(f"{refusal}; {remedy}")
    return data


def _from_array(array: np.ndarray) -> Image:
    from PIL import Image

    if array.ndim == 3 and array.shape[2] == 1:
        array = array[:, :, 0]
    is_grey = array.ndim == 2 and array.dtype.name in ("bool", "uint8", "uint16", "int32", "float32")
    is_colour = array.ndim == 3 and array.dtype == np.uint8 and 2 <= array.shape[2] <= 4
    if not (is_grey or is_colour) or not array.size:
        raise ValueError(
            f"an array of dtype {array.dtype} and shape {array.shape} is not an image: that is (height, "
            "width), or uint8 with up to 4 channels last; convert it, or use an npy field"
        )
    return Image.fromarray(array.astype(array.dtype.newbyteorder("="), copy=False))


def _same_picture(original: Image, saved: Image) -> bool:
    eight_bit = ("1", "L", "LA", "P", "PA", "RGB", "RGBA")
    if original.mode in eight_bit and saved.mode in eight_bit:
        original = original.convert("RGBA")
        saved = saved.convert("RGBA")
    return np.array_equal(_pixels(original), _pixels(saved), equal_nan=True)
