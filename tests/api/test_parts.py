"""Alternative fields, a value as a file, and arrays stored as the user's own bytes."""

import io
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import chunkstore as cs
from tests.support import Watched, build, write_tar

BLOCK = 256 << 10
LONG = np.random.default_rng(0).bytes(45 * BLOCK + 123)


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    def picture(shade):
        return Image.new("L", (8, 8), shade)

    samples = [
        {"__key__": "j", "jpg": picture(0), "cls": 0},
        {"__key__": "p", "png": picture(1), "cls": 1},
        {"__key__": "both", "jpg": picture(255), "png": b"never decoded", "cls": 2},
        {"__key__": "neither", "cls": 3},
    ]
    return build(tmp_path_factory.mktemp("pictures"), samples)


def shades(samples, name="jpg"):
    return [sample[name].max() if name in sample else None for sample in samples]


def test_alternatives_come_under_the_first_name_by_every_route(pictures):
    ds = pictures.select("jpg;png", "cls").decode()
    routes = [ds, [ds[n] for n in range(4)], list(map(ds.__getitem__, ds.keys())), ds.take(range(4)), ds.at()]
    routes += [pickle.loads(pickle.dumps(ds)), ds.select("jpg"), pictures.decode().select("jpg; webp; png")]
    routes += [next(iter(cs.Loader(ds, 4))), ds.with_source()]
    for samples in routes:
        assert shades(samples) == [0, 1, 255, None]
    assert (ds.field_names, list(ds["both"])) == (("jpg", "cls"), ["__key__", "jpg", "cls"])
    assert list(ds.filter(lambda sample: "jpg" in sample, fields=["jpg"]).keys()) == ["j", "p", "both"]
    assert pictures.select("jpg;png")["p"] == {"__key__": "p", "jpg": pictures["p"]["png"]}
    assert shades(pictures.select("jpeg;jpg").decode(), "jpeg") == [0, None, 255, None]


def test_alternatives_that_cannot_work_are_refused(pictures):
    with pytest.raises(cs.UnknownKeyError, match="no field 'gif;webp'"):
        pictures.select("gif;webp")
    with pytest.raises(cs.UsageError, match="Two things would have the name 'jpg'"):
        pictures.select("jpg", "jpg;png")
    with pytest.raises(cs.UsageError, match="reads one stored field"):
        pictures.select("jpg;png").field("jpg")


def test_a_field_with_a_semicolon_is_itself_and_a_renamed_alternative_is_followed():
    ds = build(store := cs.MemoryStorage(), [{"__key__": "k", "a;b": 1, "b": 2}, {"__key__": "l", "a": 3}])
    assert ds.select("a;b")[0] == {"__key__": "k", "a;b": 1}
    with cs.edit(store) as writer:
        writer.rename_field("a", "c")
    assert [sample["b"] for sample in ds.select("b;a").at()] == [2, 3]


@pytest.fixture(scope="module", params=["plain", "zstd", "in place"])
def long_value(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("long")
    write_tar(folder / "a.tar", [("a.wav", b"x" * 5000), ("b.wav", LONG), ("c.wav", b"")])
    options = {"plain": {}, "zstd": {"compression": "zstd"}, "in place": {"in_place": True}}[request.param]
    cs.import_tars(folder / "a.tar", folder / "data", **options)
    return cs.open(folder / "data").decode().field("wav")


@settings(max_examples=15)
@given(st.lists(st.tuples(st.integers(0, len(LONG) + 9), st.integers(-1, 3 * BLOCK)), max_size=6))
def test_a_value_reads_as_a_file_does(long_value, steps):
    model = io.BytesIO(LONG)
    with long_value.open("b") as file:
        for offset, size in steps:
            assert file.seek(offset) == model.seek(offset)
            assert file.read(size) == model.read(size)
            assert (file.readline(), file.tell()) == (model.readline(), model.tell())
        assert file.seek(-3, io.SEEK_END) == len(LONG) - 3
    with pytest.raises(ValueError, match="closed"):
        file.read()


def test_a_value_is_whole_when_read_in_small_steps(long_value):
    file = long_value.open(1)
    assert b"".join(iter(lambda: file.read(70_000), b"")) == LONG
    assert long_value.open("c").read() == b""


@pytest.mark.parametrize("form", ["WAV", "FLAC"])
def test_soundfile_reads_a_clip_from_a_small_part_and_damage_is_an_error(form, monkeypatch):
    soundfile = pytest.importorskip("soundfile")
    sound = np.random.default_rng(0).integers(-3000, 3000, 16000 * 600, "i2")
    soundfile.write(recording := io.BytesIO(), sound, 16000, format=form)
    build(store := Watched(), [{"sound": recording.getvalue()}])
    field = cs.open(store).field("sound")
    store.bytes_read = 0
    with field.open(0) as file:
        clip, _ = soundfile.read(file, start=16000 * 300, frames=16000 * 5, dtype="int16")
    assert (clip == sound[16000 * 300 : 16000 * 305]).all()
    assert store.bytes_read <= 6 * BLOCK

    name = field.locate(0).chunk_names[0]
    chunk = bytearray(store.read(name))
    chunk[4 * BLOCK] ^= 1
    store.put(name, bytes(chunk))
    monkeypatch.setattr("sys.unraisablehook", lambda swallowed: None)
    with pytest.raises(cs.CorruptionError), cs.open(store).field("sound").open(0) as file:
        soundfile.read(file)


def test_only_bytes_that_are_there_open(pictures):
    assert Image.open(pictures.field("png").open("p")).size == (8, 8)
    with pytest.raises(cs.UnknownKeyError, match="'j' has no 'png'"):
        pictures.field("png").open("j")
    with pytest.raises(cs.SchemaError, match="Only bytes and text"):
        pictures.field("cls").open(0)


def test_write_array_stores_what_tobytes_returns_in_a_plain_mapping():
    objects = {}
    cs.write_array(
        np.arange(6, dtype="u1").reshape(2, 3), "raw", objects, batched=True, tobytes=np.ndarray.tobytes
    )
    assert cs.open(objects).field("raw").values() == [b"\0\1\2", b"\3\4\5"]
    with pytest.raises(cs.SchemaError, match="tobytes must return bytes"):
        cs.write_array(np.arange(3), "raw", objects, tobytes=str)
