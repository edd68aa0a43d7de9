"""Grey images of more than 8 bits, in the choices that give 8 and in thumbnails."""

import io

import numpy as np
import pytest
from PIL import Image

import chunkstore as cs
from chunkstore.codecs.images import IMAGE_CHOICES
from chunkstore.display import thumbnails
from tests.codecs.test_options import decode, same, saved
from tests.support import build

DEEP = np.linspace(0, 65535, 64).reshape(8, 8).astype("u2")
TOP = (DEEP >> 8).astype("u1")
EIGHT_BITS = [choice for choice in IMAGE_CHOICES if choice not in ("array", "stored")]


def file_of(array, format="TIFF", **options):
    return saved(Image.fromarray(array), format, **options)


def unsigned_tiff(array):
    """Pillow writes only signed integers of 32 bits."""
    signed = b"\x53\x01\x03\x00\x01\x00\x00\x00\x02\x00"
    return file_of(array.view("i4")).replace(signed, signed[:-2] + b"\x01\x00")


@pytest.mark.parametrize("choice", EIGHT_BITS)
def test_sixteen_bits_give_what_their_top_eight_would(choice):
    if choice.startswith("torch"):
        pytest.importorskip("torch")
    files = [
        file_of(DEEP, "PNG"),
        file_of(DEEP),
        file_of(DEEP.astype(">u2")),
        file_of(DEEP, compression="tiff_lzw"),
        file_of(DEEP, "JPEG2000"),
        file_of(~DEEP, tiffinfo={262: 0}),
        b"P5 8 8 65535\n" + DEEP.astype(">u2").tobytes(),
    ]
    wanted = np.asarray(decode("png", file_of(TOP, "PNG"), image=choice))
    for data in files:
        for upright in (False, True):
            same(np.asarray(decode("png", data, image=choice, upright=upright)), wanted)


def test_the_transparent_grey_is_told_by_all_sixteen_bits():
    data = file_of(np.array([[256, 257]], "u2"), "PNG", transparency=257)
    assert decode("png", data, image="rgba8").tolist() == [[[1, 1, 1, 255], [1, 1, 1, 0]]]


@pytest.mark.parametrize("dtype", ["i4", "f4"])
def test_measurements_that_fit_in_a_byte_keep_their_numbers(dtype):
    same(decode("tif", file_of(TOP.astype(dtype)), image="l8"), TOP)


@pytest.mark.parametrize(
    "array", [DEEP.astype("i4"), -TOP.astype("i4"), TOP / np.float32(255), np.full((8, 8), np.nan, "f4")]
)
def test_other_measurements_are_refused(array):
    ds = build(cs.MemoryStorage(), [{"tif": file_of(array)}])
    for choice in ("rgb8", "l", "pil"):
        with pytest.raises(cs.DecodeError, match="image='array'"):
            ds.decode(choice)[0]
    same(ds.decode()[0]["tif"], array)


def test_unsigned_integers_of_32_bits_stay_unsigned():
    array = DEEP.astype("u4") << 16
    for choice in ("array", "stored"):
        same(decode("tif", unsigned_tiff(array), image=choice), array)


def test_thumbnails_show_every_depth_from_black_to_white():
    wide = DEEP.astype("u4") << 16
    for data in (
        file_of(DEEP, "PNG"),
        file_of(DEEP.astype(">u2")),
        file_of(DEEP / np.float32(65535)),
        unsigned_tiff(wide),
    ):
        picture = thumbnails.render(data, 64)
        shown = np.asarray(Image.open(io.BytesIO(picture.data)).convert("L"))
        assert np.abs(shown.astype(int) - TOP).max() <= 1
        assert picture.range_note
