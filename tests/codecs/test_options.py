"""The options of `decode`, and values as people's tools write them."""

import io
import pickle
import struct
import warnings
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps, PngImagePlugin

import chunkstore as cs
from chunkstore.codecs import decoding
from chunkstore.codecs.decoding import Decoder
from tests.support import ROOT, build

PIXELS = np.arange(18, dtype=np.uint8).reshape(2, 3, 3)


def decode(field, data, **options):
    function = Decoder(**options).for_field(field)
    return function(data) if function else data


def saved(image, format, **options):
    stream = io.BytesIO()
    image.save(stream, format, **options)
    return stream.getvalue()


def chunk(kind, content):
    return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))


def png(width, depth, colour_type, rows, extra=b""):
    head = chunk(b"IHDR", struct.pack(">IIBBBBB", width, len(rows), depth, colour_type, 0, 0, 0))
    body = chunk(b"IDAT", zlib.compress(b"".join(b"\0" + row for row in rows)))
    return b"\x89PNG\r\n\x1a\n" + head + body + extra + chunk(b"IEND", b"")


def same(found, wanted):
    np.testing.assert_array_equal(found, wanted, strict=True)


def test_stored_gives_indices_inks_and_every_bit():
    indices = np.array([[0, 1], [2, 3]], np.uint8)
    mask = Image.fromarray(indices)
    mask.putpalette(list(range(100, 112)))
    same(decode("png", saved(mask, "PNG"), image="stored"), indices)
    assert decode("png", saved(mask, "PNG")).shape == (2, 2, 3)
    inks = decode(
        "jpg", saved(Image.new("CMYK", (8, 8), (0, 50, 100, 200)), "JPEG", quality=100), image="stored"
    )
    assert inks[0, 0].tolist() == [0, 50, 100, 200]
    deep = PIXELS.astype(np.uint16) * 3001
    big_endian = deep.astype(">u2")
    same(decode("png", png(3, 16, 2, [row.tobytes() for row in big_endian]), image="stored"), deep)
    same(decode("ppm", b"P6 3 2 65535\n" + big_endian.tobytes(), image="stored"), deep)
    same(decode("png", saved(Image.fromarray(deep[:, :, 0]), "PNG"), image="stored"), deep[:, :, 0])
    same(decode("png", png(4, 2, 0, [bytes([0b00011011])]), image="stored"), indices.reshape(1, 4))


@pytest.mark.parametrize("format", ["tiff", "png", "gif", "webp"])
def test_stored_gives_every_frame(format):
    frames = np.stack([PIXELS, PIXELS + 50, PIXELS + 100])
    first, *rest = map(Image.fromarray, frames)
    data = saved(first, format, save_all=True, append_images=rest, lossless=True)
    same(decode(format, data, image="stored")[..., :3], frames)
    same(decode(format, data)[..., :3], PIXELS)


def test_frames_of_several_sizes_are_refused():
    data = saved(Image.new("L", (2, 2)), "TIFF", save_all=True, append_images=[Image.new("L", (1, 1))])
    with pytest.raises(ValueError, match="frame 1"):
        decode("tif", data, image="stored")


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("format", ["png", "jpeg", "tiff", "webp"])
def test_upright_applies_the_orientation(format, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = saved(Image.fromarray(PIXELS * 14), format, exif=exif)
    wanted = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data))))
    for image in ("array", "stored", "rgb8", "pil"):
        same(np.asarray(decode(format, data, image=image, upright=True)), wanted)
    same(decode(format, data), np.asarray(Image.open(io.BytesIO(data))))


@pytest.mark.parametrize("image", ["array", "rgb8"])
def test_a_png_may_have_a_huge_profile_or_text(image):
    limit = PngImagePlugin.MAX_TEXT_CHUNK
    same(
        decode("png", saved(Image.fromarray(PIXELS), "PNG", icc_profile=bytes(2 << 20)), image=image), PIXELS
    )
    text = chunk(b"zTXt", b"note\0\0" + zlib.compress(bytes(2 << 20)))
    same(decode("png", png(3, 8, 2, [row.tobytes() for row in PIXELS], text), image=image), PIXELS)
    assert limit == PngImagePlugin.MAX_TEXT_CHUNK


def test_a_byte_order_mark_is_dropped():
    for field, text, wanted in (("txt", "é", "é"), ("cls", "7\r\n", 7), ("json", "[1]", [1])):
        assert decode(field, text.encode("utf-8-sig")) == wanted


def sound(format, subtype=None):
    stream = io.BytesIO()
    pytest.importorskip("soundfile").write(stream, np.sin(np.arange(4800)) / 2, 48000, subtype, format=format)
    return stream.getvalue()


def test_a_flac_may_give_no_length():
    data = sound("FLAC")
    same(decode("flac", data[:22] + bytes(4) + data[26:])[0], decode("flac", data)[0])


@pytest.mark.parametrize(
    ("field", "form"), [("mp3", ["MP3"]), ("opus", ["OGG", "OPUS"]), ("aiff", ["AIFF"]), ("wav", ["WAV"])]
)
def test_audio_chooses_arrays_or_bytes(field, form, monkeypatch):
    data = sound(*form)
    array, rate = decode(field, data, audio="array")
    assert (array.shape, rate) == ((4800,), 48000)
    assert decode(field, data, audio=None) == data
    assert isinstance(decode(field, data), bytes) == (field != "wav")
    monkeypatch.setattr(decoding, "has_soundfile", lambda: False)
    with pytest.raises(cs.UsageError, match="extra 'audio'"):
        Decoder(audio="array")


def test_weights_loads_tensors_and_no_other_pickle():
    torch = pytest.importorskip("torch")
    tensors, other = io.BytesIO(), io.BytesIO()
    torch.save({"w": torch.ones(2)}, tensors)
    torch.save(Decoder(), other)
    for field in ("pth", "x.pt"):
        assert decode(field, tensors.getvalue(), allow_pickle="weights")["w"].tolist() == [1, 1]
        with pytest.raises(ValueError, match="more than tensors"):
            decode(field, other.getvalue(), allow_pickle="weights")
    assert decode("pkl", pickle.dumps(1), allow_pickle="weights") == pickle.dumps(1)


@pytest.mark.parametrize("wrong", [{"audio": True}, {"upright": "yes"}, {"allow_pickle": "all"}])
def test_a_wrong_option_is_named(wrong):
    with pytest.raises(cs.UsageError, match=next(iter(wrong))):
        Decoder(**wrong)


@pytest.mark.parametrize("field", ["wav", "speech.flac"])
def test_a_writer_takes_decoded_sound(tmp_path, field):
    value = decode("wav", sound("WAV"))
    for sample in build(tmp_path / "data", [{field: value}, {field: value}]).decode():
        same(sample[field][0], value[0])
        assert sample[field][1] == 48000
    with pytest.raises(cs.SchemaError, match="ends in 'wav'"):
        build(tmp_path / "lossy", [{"mp3": value}])


@pytest.mark.parametrize("dtype", ["int64", "uint64", "float64", "complex128"])
@pytest.mark.parametrize(
    "numbers",
    [[2**53 + 1, 1.0], [[np.int64(2**53 + 1)], [1.0]], [2**63 + 1, -1], [np.array([2**53 + 1]), [1j]]],
)
def test_a_list_that_numpy_would_round_is_refused(tmp_path, dtype, numbers):
    first = {"x": np.zeros(2, dtype)}
    with pytest.raises(cs.SchemaError, match="lose information"):
        build(tmp_path / "refused", [first, {"x": numbers}])
    assert build(tmp_path / "exact", [first, {"x": [2**54, 1.0]}])[1]["x"].tolist() == [2**54, 1]


def test_casts_raise_no_warning_and_silence_none(tmp_path):
    with warnings.catch_warnings(action="error"):
        assert build(tmp_path / "a", [{"x": np.ones(1)}, {"x": np.array([2 + 0j])}])[1]["x"] == 2
        for number, value in enumerate([1j, np.nan, 1e300]):
            with pytest.raises(cs.SchemaError):
                build(tmp_path / str(number), [{"x": np.ones(1, "int8")}, {"x": np.array([value])}])
    for path in (ROOT / "chunkstore").rglob("*.py"):
        for call in ("catch_warnings", "simplefilter", "filterwarnings"):
            assert call not in path.read_text(), path


@pytest.mark.parametrize("format", ["JPEG", "PNG", "BMP", "TIFF", "GIF", "WEBP"])
def test_a_pil_image_is_a_plain_one_that_can_be_drawn_on(format):
    data = saved(Image.fromarray(PIXELS), format)
    image = decode("jpg", data, image="pil")
    assert image == Image.open(io.BytesIO(data)).convert("RGB")
    image.putpixel((0, 0), (9, 9, 9))
    assert image.getpixel((0, 0)) == (9, 9, 9)
