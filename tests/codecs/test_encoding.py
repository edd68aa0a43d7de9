import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst
from PIL import Image
from webdataset import autodecode

from chunkstore.codecs.decoding import Decoder
from chunkstore.codecs.encoding import default_extension, encode_for_field

PIXELS = np.random.default_rng(0).integers(0, 256, (20, 24, 4), np.uint8)
MATRIX = np.arange(6, dtype="f4").reshape(2, 3)
LOOP = []
LOOP.append(LOOP)


def round_trip(name, value):
    return Decoder(allow_pickle=True).for_field(name)(encode_for_field(name, value))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("cls", -3),
        ("fine.cls", np.uint64(2**63)),
        ("cls", np.array(7)),
        ("txt", "caf\u00e9"),
        ("txt.gz", "caf\u00e9"),
        ("json", {"a": [1, 2.5, None, True, np.float32(0.1)], "\udcff": 10**30}),
        ("json", "text"),
        ("json", float("inf")),
        ("mp", {"a": b"\xff"}),
        ("npy", MATRIX.T),
        ("npy", 2.5),
        ("npz", {"a": MATRIX, "b": MATRIX[0] > 0}),
        ("ten", [MATRIX.T, MATRIX.astype(">i2")]),
        ("pyd", {1, 2}),
    ],
)
def test_webdataset_and_chunkstore_decode_what_was_encoded(name, value):
    np.testing.assert_equal(round_trip(name, value), value)
    np.testing.assert_equal(autodecode.Decoder([]).decode1(name, encode_for_field(name, value)), value)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("cls", 2.5),
        ("cls", True),
        ("cls", "cat"),
        ("cls", np.array([1, 2])),
        ("txt", 3),
        ("txt", "\udcff"),
        ("json", {1: "a"}),
        ("json", {"a": b"x"}),
        ("json", {"a": MATRIX}),
        ("json", LOOP),
        ("mp", 2**70),
        ("npy", 2**70),
        ("npy", np.array([{}])),
        ("npy", np.ma.masked_array([1, 2], [0, 1])),
        ("ten", MATRIX > 0),
        ("bin", 3),
        ("bin", Image.fromarray(PIXELS)),
        ("jpg", Image.fromarray(PIXELS)),
        ("jpg", PIXELS[..., 0].astype("u2")),
        ("gif", PIXELS[..., :3]),
        ("bmp", PIXELS),
        ("png", MATRIX),
        ("png", Image.fromarray(MATRIX)),
        ("png", PIXELS.transpose(2, 0, 1)),
        ("wav", (np.zeros((2, 8000), "f4"), 8000)),
        ("flac", (np.array([0.1]), 8000)),
        ("ogg", (np.zeros(8), 8000)),
    ],
)
def test_a_value_that_would_lose_information_is_refused(name, value):
    with pytest.raises((TypeError, ValueError)):
        encode_for_field(name, value)


def test_an_animation_is_not_cut_to_one_frame():
    stream = io.BytesIO()
    frames = [Image.new("L", (2, 2), shade) for shade in (0, 99)]
    frames[0].save(stream, "GIF", save_all=True, append_images=frames[1:])
    with pytest.raises(ValueError, match="one frame"):
        encode_for_field("gif", Image.open(stream))


@pytest.mark.parametrize(
    ("name", "array"),
    [
        ("png", PIXELS),
        ("webp", PIXELS),
        ("ppm", PIXELS[..., :3]),
        ("png", PIXELS[..., 0] > 99),
        ("png", PIXELS[..., 0].astype("u2") * 251),
        ("tif", MATRIX / 7),
    ],
)
def test_a_lossless_format_keeps_every_pixel(name, array):
    for value in (array, Image.fromarray(array)):
        np.testing.assert_array_equal(round_trip(name, value), array, strict=True)


def test_jpeg_is_written_at_its_best():
    error = round_trip("jpg", Image.fromarray(PIXELS[..., :3])).astype(int) - PIXELS[..., :3]
    assert abs(error).max() <= 4


@given(npst.arrays(npst.scalar_dtypes(), npst.array_shapes(min_dims=0, min_side=0, max_side=3)))
def test_an_npy_value_is_what_numpy_saves(array):
    stream = io.BytesIO()
    np.save(stream, array)
    assert encode_for_field("npy", array) == stream.getvalue()


@given(st.recursive(st.integers() | st.text() | st.booleans() | st.floats(allow_nan=False), st.lists))
def test_the_default_extension_gives_the_value_back(value):
    result = round_trip(default_extension(value), value)
    assert result == value and type(result) is type(value)


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e5m2"])
def test_the_dtypes_of_ml_dtypes_survive_in_npy(dtype):
    array = MATRIX.astype(getattr(pytest.importorskip("ml_dtypes"), dtype))
    for result in (round_trip("npy", array), np.load(io.BytesIO(encode_for_field("npy", array)))):
        assert (result.dtype, result.tobytes()) == (array.dtype, array.tobytes())
    with pytest.raises(TypeError):
        encode_for_field("ten", array)


def test_a_torch_tensor_is_an_array():
    torch = pytest.importorskip("torch")
    tensor = torch.tensor(MATRIX, requires_grad=True)
    np.testing.assert_array_equal(round_trip("npy", tensor), MATRIX, strict=True)
    result = round_trip("npy", tensor.T.bfloat16())
    assert result.dtype.name == "bfloat16" and result.astype("f4").tolist() == MATRIX.T.tolist()
    assert torch.equal(round_trip("pth", tensor), tensor)


@pytest.mark.parametrize("name", ["wav", "flac"])
def test_sound_keeps_every_value(name):
    pytest.importorskip("soundfile")
    levels = np.random.default_rng(0).integers(-32768, 32768, (50, 2), np.int16)
    expected = levels.astype("f4") / 32768
    for array, result in [(levels, expected), (expected, expected), (expected / 256, expected / 256)]:
        np.testing.assert_equal(round_trip(name, (array, 8000)), (result, 8000))
