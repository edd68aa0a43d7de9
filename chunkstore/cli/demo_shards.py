"""A small image set for the demo, drawn on the spot and packed with Python's own `tarfile`."""

import colorsys
import io
import json
import random
import tarfile
from pathlib import Path

CLASSES = ("circle", "triangle", "square", "pentagon", "hexagon")
_CORNERS = (90, 3, 4, 5, 6)
SHARDS = 4
SAMPLES_A_SHARD = 250
_HUES = {"red": 0.0, "orange": 0.08, "yellow": 0.14, "green": 0.36, "teal": 0.48, "blue": 0.6, "violet": 0.75}
_SIDE = 192


def write_shards(folder: Path) -> None:
    folder.mkdir(parents=True)
    chance = random.Random(0)
    for shard in range(SHARDS):
        with tarfile.open(folder / f"shapes-{shard:06d}.tar", "w") as tar:
            for number in range(shard * SAMPLES_A_SHARD, (shard + 1) * SAMPLES_A_SHARD):
                for field, value in _sample(chance).items():
                    member = tarfile.TarInfo(f"shape-{number:04d}.{field}")
                    member.size = len(value)
                    tar.addfile(member, io.BytesIO(value))


def _sample(chance: random.Random) -> dict[str, bytes]:
    from PIL import Image, ImageDraw

    label = chance.randrange(len(CLASSES))
    colour, background = chance.sample(list(_HUES), 2)
    radius = chance.randint(28, 76)
    x, y = (chance.randint(radius + 8, _SIDE - radius - 8) for _ in "xy")
    # Drawn at twice the size, for smooth edges.
    image = Image.new("RGB", (2 * _SIDE, 2 * _SIDE), _rgb(background, lightness=0.9))
    corners = _CORNERS[label]
    turn = chance.randrange(360)
    ImageDraw.Draw(image).regular_polygon(
        (2 * x, 2 * y, 2 * radius), corners, turn, _rgb(colour, lightness=0.52)
    )
    jpeg = io.BytesIO()
    image.reduce(2).save(jpeg, "JPEG", quality=92)
    size = "large" if radius > 52 else "small"
    return {
        "cls": str(label).encode(),
        "jpg": jpeg.getvalue(),
        "json": json.dumps({"colour": colour, "centre": {"x": x, "y": y}, "radius": radius}).encode(),
        "txt": f"A {size} {colour} {CLASSES[label]} on pale {background}".encode(),
    }


def _rgb(name: str, lightness: float) -> tuple[int, ...]:
    return tuple(round(255 * part) for part in colorsys.hls_to_rgb(_HUES[name], lightness, 0.68))
