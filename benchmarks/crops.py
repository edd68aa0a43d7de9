"""`RandomCrop` beside Pillow's decode, crop and resize: alone, and as a loader beside webdataset."""

from __future__ import annotations

import io
import math
import warnings
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
from PIL import Image

import chunkstore as cs
from benchmarks import jobs
from benchmarks.files import build_once
from benchmarks.harness import Bench, Case, drain, timed
from benchmarks.results import OURS, Row, check, rate_row
from benchmarks.workloads import KEY, SHARDS, Sample, key_of, write_tar
from chunkstore.codecs import crops, resizing
from tools.photos import NAMES, photo, saved

BATCH = 64
SIDE = 224
PHOTOS = 6000
BARE_THREADS = "two threads that only crop"


def photo_shards(bench: Bench) -> list[Path]:
    """Real photos of 500 by 375 pixels, at quality 90."""

    def write(folder: Path) -> None:
        files = [saved(photo(number, 500, 375)) for number in range(len(NAMES))]
        each = bench.scaled(PHOTOS // SHARDS, least=BATCH)
        for shard in range(SHARDS):
            numbers = range(shard * each, (shard + 1) * each)
            samples = (
                {KEY: key_of(n), "cls": b"%d" % (n % 100), "jpg": files[n % len(files)]} for n in numbers
            )
            write_tar(samples, folder / f"{shard:06d}.tar")

    return sorted(build_once(bench.kept / "real-photos", write).glob("*.tar"))


def photo_dataset(bench: Bench) -> cs.Dataset:
    return cs.open(
        build_once(bench.temporary / "real-photos", partial(jobs.import_shards, photo_shards(bench)))
    )


def with_pillow(image: Image.Image, rng: np.random.Generator) -> np.ndarray:
    """The usual random resized crop and flip."""
    box = (0, 0, image.width, image.height)
    for _ in range(10):
        area = image.width * image.height * rng.uniform(0.08, 1)
        aspect = math.exp(rng.uniform(math.log(3 / 4), math.log(4 / 3)))
        width, height = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if width <= image.width and height <= image.height:
            left, top = (
                int(rng.integers(image.width - width + 1)),
                int(rng.integers(image.height - height + 1)),
            )
            box = (left, top, left + width, top + height)
            break
    image = image.crop(box).resize((SIDE, SIDE), Image.Resampling.BILINEAR)
    return np.asarray(image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if rng.random() < 0.5 else image)


def loading(bench: Bench) -> Iterator[Row]:
    import torch.utils.data
    import webdataset

    shards = list(map(str, photo_shards(bench)))
    ds = photo_dataset(bench).select("jpg")
    crop = cs.RandomCrop("jpg", SIDE)

    def rate(batches: Iterable[Any]) -> float:
        shapes: list[tuple[int, ...]] = []
        seconds = timed(lambda: shapes.extend(tuple(batch.shape) for batch in batches))
        check(sum(shape[0] for shape in shapes) == len(ds), "an epoch has the wrong length")
        check({shape[1:] for shape in shapes} == {(SIDE, SIDE, 3)}, "a crop has the wrong shape")
        return len(ds) / seconds

    def stacked(samples: list[Sample]) -> np.ndarray:
        return np.stack([sample["jpg"] for sample in samples])

    def ours() -> float:
        return rate(map(stacked, cs.Loader(ds, BATCH, shuffle=True, random_transform=crop, threads=2)))

    def theirs() -> float:
        rng = np.random.default_rng()
        stream = webdataset.WebDataset(shards, shardshuffle=SHARDS).shuffle(1000).decode("pil")
        stream = stream.map(lambda sample: with_pillow(sample["jpg"], rng))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given NumPy array is not writable")
            return rate(torch.utils.data.DataLoader(stream, BATCH, num_workers=2))

    def bare(samples: list[Sample]) -> float:
        def batch_at(start: int) -> np.ndarray:
            rng = np.random.default_rng(start)
            return stacked([crop(sample, rng) for sample in samples[start : start + BATCH]])

        def batches() -> Iterator[np.ndarray]:
            with ThreadPoolExecutor(2) as pool:
                yield from pool.map(batch_at, range(0, len(samples), BATCH))

        return rate(batches())

    rates = bench.interleave({OURS: ours, "webdataset": theirs, BARE_THREADS: partial(bare, list(ds))})
    work = f"`Loader`, 500-pixel photos, `RandomCrop` to {SIDE} and stacked, `threads=2`"
    yield rate_row(work, rates, ["webdataset"], 2, 2.5)
    yield rate_row(work, rates, [BARE_THREADS], 0.85, 0.95)


def alone(width: int, must: float, aim: float, bench: Bench) -> Iterator[Row]:
    files = [saved(photo(number, width, width * 3 // 4)) for number in range(len(NAMES))]
    files *= bench.scaled(50_000 // width)
    crop = cs.RandomCrop("jpg", SIDE)
    rng = np.random.default_rng(0)

    def ours() -> float:
        return len(files) / timed(lambda: drain(crop({"jpg": file}, rng) for file in files))

    def pillow() -> float:
        return len(files) / timed(
            lambda: drain(with_pillow(Image.open(io.BytesIO(file)), rng) for file in files)
        )

    rates = bench.interleave({OURS: ours, "Pillow": pillow})
    yield rate_row(f"`RandomCrop` of {width:,}-pixel photos, one core", rates, ["Pillow"], must, aim)
    work = f"a crop's mean difference from Pillow's, {width:,} pixels"
    yield Row(work, "of 255", [float(np.mean(list(map(_difference, files[:64], range(64)))))], "lower", 2, 1)


def _difference(file: bytes, seed: int) -> float:
    boxes = []

    def watched(data: bytes, choose: Any, *others: Any) -> np.ndarray:
        boxes.append(choose(resizing.Size(image.height, image.width)))
        return resizing.decode_box(data, choose, *others)

    image = Image.open(io.BytesIO(file))
    with patch.object(crops, "decode_box", watched):
        pixels = cs.RandomCrop("jpg", SIDE, flip=False)({"jpg": file}, np.random.default_rng(seed))["jpg"]
    ((left, top, width, height),) = boxes
    expected = image.crop((left, top, left + width, top + height)).resize(
        (SIDE, SIDE), Image.Resampling.BILINEAR
    )
    return float(np.abs(pixels.astype(int) - np.asarray(expected)).mean())


CASES: dict[str, Case] = {
    "loader": loading,
    "alone/500": partial(alone, 500, 1.5, 2),
    "alone/1600": partial(alone, 1600, 2, 3),
}
