"""Real photographs, from scikit-image's wheel, at any size."""

import io
from importlib.util import find_spec
from pathlib import Path

from PIL import Image

NAMES = (
    "astronaut.png", "chelsea.png", "coffee.png", "hubble_deep_field.jpg", "ihc.png", "motorcycle_left.png",
    "retina.jpg", "rocket.jpg",
)  # fmt: skip
_LARGEST_TILE = 800


def photo(number, width, height):
    """One that is larger than the originals is tiled, so that it has detail in every pixel."""
    folder = Path(find_spec("skimage").origin).with_name("data")
    across = -(-width // _LARGEST_TILE)
    tile = Image.open(folder / NAMES[number % len(NAMES)]).convert("RGB")
    tile = tile.resize((-(-width // across), -(-height // across)), Image.Resampling.LANCZOS)
    image = Image.new("RGB", (width, height))
    for place in range(across * across):
        image.paste(tile, (place % across * tile.width, place // across * tile.height))
    return image


def saved(image, format="JPEG", **options):
    file = io.BytesIO()
    image.save(file, format, **{"quality": 90} | options)
    return file.getvalue()
