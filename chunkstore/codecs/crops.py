"""`RandomCrop` and `CenterCrop`: from an image's bytes to pixels of the size that a model takes."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from chunkstore.checks import whole_number
from chunkstore.codecs.resizing import Box, Size, decode_box
from chunkstore.errors import DecodeError, UnknownKeyError, UsageError
from chunkstore.format.manifest import KEY

SizeOption = int | tuple[int, int] | Callable[[dict[str, Any]], int | tuple[int, int]]

_TRIES = 10
_MAX_PIXELS = 1 << 28


class _Crop:
    def __init__(self, field: str, size: SizeOption, upright: bool) -> None:
        if not isinstance(field, str):
            raise UsageError(f"The first argument is the name of a field, such as 'jpg'; not {field!r:.60}.")
        self._field = field
        self._size = size if callable(size) else _check_size(size)
        self._upright = upright

    def _crop(
        self, sample: Mapping[str, Any], choose: Callable[[Size, Size], Box], mirror: bool = False
    ) -> dict[str, Any]:
        """A copy of the sample, with the box that `choose` picks from the wanted size and the picture's."""
        if not isinstance(sample, Mapping):
            raise UsageError(
                f"{type(self).__name__} takes a sample, which is a dict, not a {type(sample).__name__}. "
                "Have transform return one."
            )
        own = dict(sample)
        data = own.get(self._field)
        if data is None:
            names = ", ".join(repr(name) for name, value in own.items() if value is not None)
            raise UnknownKeyError(
                f"Sample {own.get(KEY)!r} has no {self._field!r}; it has {names}. For "
                "images under several names, select them as in select('jpg;png')."
            )
        if not isinstance(data, bytes | bytearray | memoryview):
            raise UsageError(
                f"{type(self).__name__} decodes {self._field!r} itself, but was given {type(data).__name__}. "
                "Leave the images as bytes, with decode(image=None)."
            )
        size = _check_size(self._size(own)) if callable(self._size) else self._size
        try:
            own[self._field] = decode_box(bytes(data), partial(choose, size), size, self._upright, mirror)
        except (UsageError, MemoryError, Warning):
            raise
        except Exception as error:
            raise DecodeError(
                f"Cannot decode field {self._field!r} of sample {own.get(KEY)!r}: {error or repr(error)}. "
                "Mend the sample, or have the loader pass over it with on_error."
            ) from error
        return own


class RandomCrop(_Crop):
    """A loader's `random_transform`, which makes a random box of an image into `uint8[height, width, 3]`.

    It draws an area evenly and an aspect evenly in its logarithm, until such a box fits, and places it
    evenly. After ten tries it takes the largest box in the middle that has an allowed aspect.

    Args:
        field: The image's field, which must still be bytes. Only as much is decoded as the box needs.
        size: A side, `(height, width)`, or a function that gives either for a sample.
        scale: The least and the greatest share of the picture's area.
        ratio: The least and the greatest width of the box, over its height.
        flip: Mirror the result half of the time.
        upright: Apply the image's EXIF orientation first.

    Example:
        >>> loader = cs.Loader(cs.open("photos"), 4, random_transform=cs.RandomCrop("jpg", 32))
        >>> next(iter(loader))[0]["jpg"].shape
        (32, 32, 3)
    """

    def __init__(
        self,
        field: str,
        size: SizeOption,
        *,
        scale: tuple[float, float] = (0.08, 1.0),
        ratio: tuple[float, float] = (3 / 4, 4 / 3),
        flip: bool = True,
        upright: bool = False,
    ) -> None:
        super().__init__(field, size, upright)
        self._scale = _check_bounds("scale", scale, 1)
        self._ratio = _check_bounds("ratio", ratio, math.inf)
        self._flip = flip

    def __call__(self, sample: Mapping[str, Any], rng: np.random.Generator | None = None) -> dict[str, Any]:
        if rng is None:
            raise UsageError("RandomCrop needs a generator. Give it to the loader as random_transform=.")
        coin, *draws = rng.random(3 + 2 * _TRIES).tolist()
        return self._crop(sample, lambda size, picture: self._box(picture, draws), self._flip and coin < 0.5)

    def _box(self, picture: Size, draws: Sequence[float]) -> Box:
        across, down, *shapes = draws
        least, most = self._scale
        narrowest, widest = self._ratio
        for for_area, for_aspect in zip(shapes[::2], shapes[1::2], strict=True):
            area = picture.width * picture.height * (least + for_area * (most - least))
            aspect = narrowest * (widest / narrowest) ** for_aspect
            width = round(math.sqrt(area * aspect))
            height = round(math.sqrt(area / aspect))
            if 0 < width <= picture.width and 0 < height <= picture.height:
                left = int(across * (picture.width - width + 1))
                top = int(down * (picture.height - height + 1))
                return Box(left, top, width, height)
        aspect = min(max(picture.width / picture.height, narrowest), widest)
        side = min(picture.height, picture.width / aspect)
        return _in_the_middle(picture, side * aspect, side)


class CenterCrop(_Crop):
    """A loader's `transform`, which makes the middle of an image into `uint8[height, width, 3]`.

    Args:
        field, size, upright: As in `RandomCrop`.
        resize: What the picture's shorter side is scaled to first. By default, it just covers `size`.

    Example:
        >>> cs.CenterCrop("jpg", 28, resize=32)(cs.open("photos")[0])["jpg"].shape
        (28, 28, 3)
    """

    def __init__(
        self, field: str, size: SizeOption, *, resize: int | None = None, upright: bool = False
    ) -> None:
        super().__init__(field, size, upright)
        self._resize = None if resize is None else whole_number("resize", resize, 1)
        if self._resize and isinstance(self._size, Size) and self._resize < min(self._size):
            raise UsageError(f"resize={resize} is less than the size of the crop. Raise it, or leave it out.")

    def __call__(self, sample: Mapping[str, Any], rng: object = None) -> dict[str, Any]:
        return self._crop(sample, self._box)

    def _box(self, size: Size, picture: Size) -> Box:
        covering = max(size.width / picture.width, size.height / picture.height)
        zoom = self._resize / min(picture) if self._resize else covering
        if zoom < covering * (1 - 1e-9):
            raise UsageError(
                f"With resize={self._resize}, a picture that is {picture.height} high and {picture.width} "
                f"wide does not cover {tuple(size)}. Raise it, or leave it out."
            )
        return _in_the_middle(picture, size.width / zoom, size.height / zoom)


def _in_the_middle(picture: Size, width: float, height: float) -> Box:
    return Box((picture.width - width) / 2, (picture.height - height) / 2, width, height)


def _check_size(size: Any) -> Size:
    sides = size if isinstance(size, tuple | list | np.ndarray) else (size, size)
    if len(sides) != 2:
        raise UsageError(f"size must be a number or (height, width), not {size!r:.60}.")
    checked = Size(*(whole_number("size", side, 1) for side in sides))
    if checked.height * checked.width > _MAX_PIXELS:
        raise UsageError(f"size must have at most {_MAX_PIXELS:,} pixels, not {size!r}.")
    return checked


def _check_bounds(name: str, bounds: Any, most: float) -> tuple[float, float]:
    is_pair = isinstance(bounds, tuple | list) and len(bounds) == 2
    if is_pair and all(isinstance(bound, Real) for bound in bounds):
        low, high = map(float, bounds)
        if 0 < low <= high <= most and math.isfinite(high):
            return low, high
    limit = "" if most == math.inf else f" and at most {most}"
    raise UsageError(f"{name} must be (least, greatest), both above 0{limit}; not {bounds!r:.60}.")
