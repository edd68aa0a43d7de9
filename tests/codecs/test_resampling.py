"""The compiled resize agrees with Pillow's."""

import random

import numpy as np
import pytest

from chunkstore.codecs.resampling import plain_resample, resample

pytestmark = pytest.mark.skipif(resample is plain_resample, reason="it is not compiled")


def test_any_box_at_any_size_is_within_one_level_of_pillow():
    chance = random.Random(0)
    sides = [1, 2, 3, 7, 32, 100, 301]

    def span(length):
        ends = [0, length, chance.randrange(length + 1), chance.randrange(8 * length + 1) / 8]
        start, end = sorted(chance.sample(ends, 2))
        return (start, end) if start < end else (0, length)

    for seed in range(400):
        height, width, *size = chance.choices(sides, k=4)
        pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
        (left, right), (top, bottom) = span(width), span(height)
        arguments = (pixels, (left, top, right, bottom), tuple(size), seed % 2 == 0)
        found, expected = resample(*arguments), plain_resample(*arguments)
        assert found.shape == expected.shape
        assert np.abs(found.astype(int) - expected).max() <= 1, arguments[1:]


@pytest.mark.parametrize("level", [0, 1, 128, 255])
@pytest.mark.parametrize("shape", [(50_000, 2), (2, 50_000), (5, 5)])
def test_one_colour_stays_as_it_is(shape, level):
    pixels = np.full((*shape, 3), level, np.uint8)
    for size in ((1, 1), (3, 40)):
        assert (resample(pixels, (0, 0, shape[1], shape[0]), size, False) == level).all()


def test_a_box_of_the_wanted_size_is_copied_exactly():
    pixels = np.random.default_rng(0).integers(0, 256, (20, 30, 3), np.uint8)
    assert np.array_equal(resample(pixels, (4, 2, 30, 9), (7, 26), True), pixels[2:9, :3:-1])


@pytest.mark.parametrize(
    "bounds", [(-1, 0, 3, 3), (0, 0, 5, 3), (0, 2, 3, 2), (0, 0, 3, float("nan")), (0, 0, float("inf"), 3)]
)
def test_a_box_outside_the_picture_is_refused(bounds):
    with pytest.raises(ValueError, match="outside the picture"):
        resample(np.zeros((4, 4, 3), np.uint8), bounds, (2, 2), False)
