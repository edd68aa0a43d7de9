import gzip
import io
import pickle
import struct
import subprocess
import sys
import tarfile
import tracemalloc
import zipfile
import zlib

import msgpack
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst
from PIL import Image
from webdataset import autodecode, tenbin

from chunkstore.codecs import decoding, expansion
from chunkstore.codecs.decoding import Decoder
from chunkstore.codecs.npy import parse_header
from chunkstore.errors import UsageError

PIXELS = np.random.default_rng(0).integers(0, 256, (5, 7, 4), np.uint8)
MATRIX = np.arange(6, dtype="f4").reshape(2, 3)


def decode(name, data, **options):
    function = Decoder(**options).for_field(name)
    return data if function is None else function(data)


def written(write):
    stream = io.BytesIO()
    write(stream)
    return stream.getvalue()


def npy(array, **options):
    return written(lambda stream: np.lib.format.write_array(stream, array, **options))


def picture(image, format="PNG", **options):
    return written(lambda stream: image.save(stream, format, **options))


def png(width, height, depth, colour_type, rows):
    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


def npy_with_header(text):
    return b"\x93NUMPY\x01\x00" + struct.pack("<H", len(text)) + text.encode()


TABLE = {
    **dict.fromkeys(["cls", "cls2", "index", "inx", "id", "fine.cls"], b" -17\n"),
    **dict.fromkeys(["txt", "text", "transcript"], "caf\u00e9\n".encode()),
    **dict.fromkeys(["json", "leaf.jsn"], b'\xef\xbb\xbf{"a": [1, 2.5, null]}'),
    **dict.fromkeys(["mp", "msg"], msgpack.packb({"a": [1, b"x"] * 999})),
    **dict.fromkeys(["ten", "tb"], bytes(tenbin.encode_buffer([MATRIX, MATRIX[0].astype("i2")]))),
    **dict.fromkeys(["pyd", "pkl", "pickle"], pickle.dumps({1, 2})),
    **dict.fromkeys(["bin", "mp4", "json.bin", "jpg2"], b"\x00\xff"),
    "npy": npy(MATRIX),
    "npz": written(lambda stream: np.savez_compressed(stream, a=MATRIX, b=MATRIX.T)),
    "json.gz": gzip.compress(b"[1, ") + gzip.compress(b"2]"),
    "bin.gz": gzip.compress(b"raw"),
    "gz": gzip.compress(b"raw"),
}


@pytest.mark.parametrize("name", TABLE)
def test_each_extension_decodes_as_in_webdataset(name):
    ours, theirs = (
        decode(name, TABLE[name], allow_pickle=True),
        autodecode.Decoder([]).decode1(name, TABLE[name]),
    )
    assert type(ours) is type(theirs)
    np.testing.assert_equal(ours, theirs)


@pytest.mark.parametrize("style", autodecode.imagespecs)
def test_each_image_style_means_what_it_does_in_webdataset(style):
    if style.startswith("torch"):
        pytest.importorskip("torch")
    for mode, extension in [("RGB", "jpeg"), ("RGBA", "png"), ("L", "bmp"), ("P", "gif"), ("RGB", "webp")]:
        data = picture(Image.fromarray(PIXELS).convert(mode), extension)
        ours, theirs = decode(extension, data, image=style), autodecode.ImageHandler(style)(extension, data)
        assert type(ours) is type(theirs)
        np.testing.assert_array_equal(np.asarray(ours), np.asarray(theirs), strict=True)


def test_the_public_shards_decode_as_in_webdataset(testdata):
    reference = autodecode.Decoder([autodecode.ImageHandler("rgb8")])
    for path in ["sample.tgz", "tendata.tar", "compressed.tar"]:
        with tarfile.open(testdata / "webdataset" / path) as tar:
            for member in [member for member in tar if member.isfile()][:8]:
                field, data = member.name.rpartition("/")[2].partition(".")[2], tar.extractfile(member).read()
                np.testing.assert_equal(decode(field, data, image="rgb8"), reference.decode1(field, data))


@pytest.mark.parametrize(
    ("array", "format"),
    [
        (PIXELS, "PNG"),
        (PIXELS[..., :2], "PNG"),
        (PIXELS[..., 0], "PNG"),
        (PIXELS[..., 0] > 99, "PNG"),
        (PIXELS[..., 0].astype("u2") * 251, "PNG"),
        (PIXELS[..., 0].astype("f4") / 7, "TIFF"),
    ],
)
def test_an_array_keeps_the_images_channels_and_depth(array, format):
    result = decode(format, picture(Image.fromarray(array), format))
    np.testing.assert_array_equal(result, array, strict=True)
    assert result.tobytes() == array.tobytes() and result.flags.writeable


@pytest.mark.parametrize(("channels", "colour_type"), [(2, 4), (3, 2), (4, 6)])
def test_a_colour_png_keeps_all_sixteen_bits(channels, colour_type):
    array = np.random.default_rng(0).integers(0, 65536, (5, 7, channels), np.uint16)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in array)
    np.testing.assert_array_equal(decode("png", png(7, 5, 16, colour_type, rows)), array, strict=True)


@pytest.mark.parametrize("deflated", [False, True])
def test_a_colour_tiff_keeps_all_sixteen_bits(deflated):
    array = np.random.default_rng(0).integers(0, 65536, (5, 7, 3), np.uint16)
    strip = zlib.compress(array.tobytes()) if deflated else array.tobytes()
    tags = {
        256: 7,
        257: 5,
        258: 16,
        259: 8 if deflated else 1,
        262: 2,
        273: 8,
        277: 3,
        278: 5,
        279: len(strip),
    }
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    data = b"II*\0" + struct.pack("<I", 8 + len(strip)) + strip + struct.pack("<H", len(tags)) + entries
    np.testing.assert_array_equal(decode("tif", data + bytes(4)), array, strict=True)


def test_a_palette_image_gives_its_colours():
    image = Image.fromarray(PIXELS[..., :3]).quantize(8)
    np.testing.assert_array_equal(decode("png", picture(image)), np.asarray(image.convert("RGB")))
    assert decode("png", picture(image, transparency=0)).shape == (5, 7, 4)


def test_an_image_is_told_by_content_but_postscript_is_never_run():
    assert decode("JPEG", picture(Image.fromarray(PIXELS))).shape == (5, 7, 4)
    with pytest.raises(ValueError, match="not an image"):
        decode("jpg", picture(Image.new("L", (2, 2)), "EPS"))


@pytest.mark.parametrize("name", ["pyd", "pkl", "pickle", "pth", "eps", "h5", "mpg"])
def test_pickles_and_what_pillow_only_identifies_stay_bytes(name):
    assert Decoder().for_field(name) is None
    assert decode(f"{name}.gz", gzip.compress(b"x")) == b"x"


def test_images_stay_bytes_when_asked():
    assert Decoder(image=None).for_field("jpg") is None


def test_a_torch_file_loads_when_pickles_are_allowed():
    torch = pytest.importorskip("torch")
    data = written(lambda stream: torch.save(torch.arange(3), stream))
    assert decode("pth", data, allow_pickle=True).tolist() == [0, 1, 2]


def test_pickled_arrays_are_never_loaded():
    objects = np.array([{}], object)
    for name, data in [("npy", npy(objects)), ("npz", written(lambda stream: np.savez(stream, a=objects)))]:
        with pytest.raises(ValueError, match="pickled"):
            decode(name, data, allow_pickle=True)


def test_msgpack_may_have_number_keys():
    assert decode("msgpack", msgpack.packb({1: "a"})) == {1: "a"}


@pytest.mark.parametrize("extension", ["wav", "flac", "ogg"])
def test_sound_gives_an_array_and_its_rate(extension, monkeypatch):
    soundfile = pytest.importorskip("soundfile")
    data = written(lambda stream: soundfile.write(stream, np.sin(np.arange(800)) / 2, 8000, format=extension))
    monkeypatch.setattr("chunkstore.codecs.audio._BLOCK_VALUES", 100)
    array, rate = decode(extension, data)
    np.testing.assert_array_equal(array, soundfile.read(io.BytesIO(data), dtype="float32")[0], strict=True)
    assert rate == 8000 and array.flags.writeable
    monkeypatch.setattr(decoding, "has_soundfile", lambda: False)
    assert decode(extension, data) == data


def test_the_callers_decoders_come_first_and_the_closest_name_wins():
    own = {"json": len, ".leaf.json": bytes.upper, "a.leaf.json": bytes.title, "npy": None, "raw.txt.gz": len}
    assert [
        decode(name, b"ab", decoders=own) for name in ["x.JSON", "b.leaf.json", "a.leaf.json", "npy"]
    ] == [
        2,
        b"AB",
        b"Ab",
        b"ab",
    ]
    assert decode("json.gz", gzip.compress(b"abc"), decoders=own) == 3
    assert decode("raw.txt.gz", b"ab", decoders=own) == 2
    assert decode("geojson", b"ab", decoders=own) == b"ab"
    assert not pickle.loads(pickle.dumps(Decoder(decoders=own))).is_plain_npy("emb.npy")
    assert Decoder().is_plain_npy("emb.npy") and not Decoder().is_plain_npy("npy.gz")


@pytest.mark.parametrize(
    "options",
    [{"image": "rbg"}, {"image": [1]}, {"decoders": [len]}, {"decoders": {"a": 1}}, {"allow_pickle": "no"}],
)
def test_wrong_options_are_refused(options):
    with pytest.raises(UsageError):
        Decoder(**options)


@given(
    npst.arrays(
        npst.scalar_dtypes() | npst.array_dtypes(), npst.array_shapes(min_dims=0, min_side=0, max_side=3)
    ),
    st.booleans(),
    st.sampled_from([(1, 0), (2, 0), (3, 0)]),
)
def test_any_npy_file_reads_as_in_numpy_and_is_writable(array, transposed, version):
    try:
        data = npy(array.T if transposed else array, version=version)
    except UnicodeEncodeError:
        data = npy(array, version=(3, 0))
    if array.itemsize:
        ours, theirs = decode("npy", data), np.load(io.BytesIO(data))
        assert (ours.dtype, ours.shape, ours.tobytes()) == (theirs.dtype, theirs.shape, theirs.tobytes())
        assert ours.flags.writeable


def test_a_header_from_python_2_is_read():
    header = npy_with_header("{'descr': '<f4', 'fortran_order': False, 'shape': (2L, 3L), }\n")
    assert parse_header(header) == (np.dtype("f4"), (2, 3), False, len(header))


def test_arrays_in_containers_are_writable():
    assert all(
        a.flags.writeable for a in [*decode("ten", TABLE["ten"]), *decode("npz", TABLE["npz"]).values()]
    )


@given(st.sampled_from(["npy", "npz", "ten", "json.gz", "mp", "json", "cls"]), st.data())
def test_damaged_values_give_a_result_or_a_value_error(name, data):
    damaged = bytearray(TABLE[name])
    damaged[data.draw(st.integers(0, len(damaged) - 1))] = data.draw(st.integers(0, 255))
    cut = data.draw(st.none() | st.integers(0, len(damaged)))
    try:
        decode(name, bytes(damaged[:cut]))
    except ValueError as error:
        assert str(error)


def zip_that_claims(size):
    def write(stream):
        with zipfile.ZipFile(stream, "w") as archive:
            archive.writestr("a.npy", npy(MATRIX), zipfile.ZIP_DEFLATED)
            archive.infolist()[0].file_size = size

    return written(write)


HUGE_CLAIMS = {
    "shape.npy": (
        npy_with_header(str({"descr": "<f8", "fortran_order": False, "shape": (10**6,) * 2})),
        "claims",
    ),
    "empty.npy": (
        npy_with_header(str({"descr": "S0", "fortran_order": False, "shape": (10**9,)})),
        "malformed",
    ),
    "header.npy": (b"\x93NUMPY\x02\x00\xff\xff\xff\xff{", "limit"),
    "nested.npy": (npy_with_header("(" * 60_000), "malformed"),
    "npz": (zip_that_claims(1 << 40), "limit"),
    "ten": (b"~TenBin~" + struct.pack("<q", 1 << 60), "claims"),
    "png": (png(60_000, 60_000, 8, 2, b""), "MAX_IMAGE_PIXELS"),
    "json": (b"[" * 200_000, "nested too deeply"),
    "deep.mp": (b"\x91" * 5000, "nested too deeply"),
    "wide.mp": (b"\xdd\x00\x01\x00\x00" * 500 + bytes(70_000), "not one whole msgpack"),
    "gz": (gzip.compress(bytes(1 << 20)) * 80, "limit"),
}


@pytest.mark.parametrize("name", HUGE_CLAIMS)
def test_a_huge_claim_is_refused_in_little_memory(name, monkeypatch):
    data, message = HUGE_CLAIMS[name]
    monkeypatch.setattr(expansion, "MAX_DECODED", 40 << 20)
    monkeypatch.setattr(decoding, "_GUNZIP_PIECE", 1 << 20)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=message):
            decode(name, data)
        assert tracemalloc.get_traced_memory()[1] < 10 << 20
    finally:
        tracemalloc.stop()


def test_a_sound_that_claims_to_be_endless_is_refused():
    soundfile = pytest.importorskip("soundfile")
    data = bytearray(written(lambda stream: soundfile.write(stream, np.zeros(99), 8000, format="flac")))
    data[22:26] = b"\xff" * 4
    with pytest.raises(ValueError, match="limit"):
        decode("flac", bytes(data))


def test_a_large_gzip_value_within_the_limit_is_whole(monkeypatch):
    monkeypatch.setattr(decoding, "_GUNZIP_PIECE", 1000)
    for size in (999, 1000, 1001, 50_000):
        assert decode("gz", gzip.compress(b"a" * size)) == b"a" * size


def test_decoding_plain_fields_imports_nothing_heavy():
    code = (
        "import sys; from chunkstore.codecs import decoding, encoding;"
        "[decoding.Decoder().for_field(name) for name in ('jpg', 'json', 'npy')]; encoding.is_image(3);"
        "assert not {'PIL', 'torch', 'soundfile', 'ml_dtypes'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
