"""Byte fields that are marked as images, sound or video, whatever their names."""

import io

import numpy as np
import pytest
import soundfile
from PIL import Image

import chunkstore as cs
from chunkstore.codecs.kinds import AUDIO, IMAGE, VIDEO
from chunkstore.codecs.labels import class_attrs, class_names
from chunkstore.codecs.media import sniff
from chunkstore.transfer.exporting import stored
from tests.format.test_version_1 import PlainReader
from tests.format.times_and_media import FIXTURES, PICTURE, SOUND, write_media
from tests.support import build, read_with_webdataset
from tests.viewer.pages import ask, serving, silence

MP4 = b"\0\0\0\x18ftypmp42" + bytes(12)


def picture(form):
    Image.new("RGB", (40, 30), "red").save(file := io.BytesIO(), form)
    return file.getvalue()


def test_the_stored_form_is_bytes_that_any_release_reads(tmp_path):
    write_media(tmp_path)
    for folder in (FIXTURES / "media", tmp_path):
        manifest = PlainReader(folder).manifest
        assert (manifest["reader_features"], manifest["writer_features"]) == ([], ["media"])
        assert [(field[2], field[12]) for field in manifest["schema"]] == [
            ("bytes", "image"),
            ("bytes", "audio"),
        ]
        ds = cs.open(folder)
        assert ds[0] == {"__key__": "a", "picture": PICTURE, "sound": SOUND} == ds.decode(None, audio=None)[0]
        decoded = ds.decode()[0]
        assert decoded["picture"].tolist() == [[0, 255]]
        assert (decoded["sound"][0].tolist(), decoded["sound"][1]) == ([0.5, -0.5], 8000)
        assert ds.decode(decoders={"picture": len})[0]["picture"] == len(PICTURE)


def test_the_mark_outlasts_changes_and_takes_decoded_values(tmp_path):
    write_media(tmp_path / "a")
    sound = (np.array([0.25], "f4"), 100)
    with cs.edit(tmp_path / "a") as writer:
        writer.append({"__key__": "b", "picture": Image.new("L", (1, 1), 7), "sound": sound})
        writer.append({"__key__": "c", "picture": picture("PNG")})
        writer.rename_field("picture", "photo")
    cs.compact(tmp_path / "a")
    cs.copy(cs.open(tmp_path / "a"), tmp_path / "b")
    ds = cs.open(tmp_path / "b").decode()
    assert [sample["photo"].shape for sample in ds] == [(1, 2), (1, 1), (30, 40, 3)]
    assert ds["b"]["sound"] == sound


def test_map_keeps_the_mark_of_what_stays_a_file(tmp_path):
    def change(sample):
        return {
            "picture": sample["picture"].resize((1, 1)),
            "sound": sample["sound"][0],
            "at": np.datetime64("NaT"),
        }

    cs.map(cs.open(FIXTURES / "media").decode("pil"), change, tmp_path)
    sample = cs.open(tmp_path).decode()[0]
    assert (sample["picture"].shape, sample["sound"].tolist(), len(sample)) == ((1, 1, 3), [0.5, -0.5], 3)


@pytest.mark.parametrize("streamed", [1 << 20, 0])
def test_each_member_has_the_extension_of_its_content(tmp_path, monkeypatch, streamed):
    monkeypatch.setattr(stored, "_STREAMED", streamed)
    samples = [
        {"__key__": "a", "image": IMAGE.mark(picture("JPEG")), "clip": VIDEO.mark(MP4)},
        {"__key__": "b", "image": picture("PNG"), "speech": AUDIO.mark(silence())},
        {"__key__": "c", "image": b"of no known format", "jpeg": IMAGE.mark(picture("JPEG"))},
    ]
    report = cs.export_tars(build(tmp_path / "data", samples), tmp_path / "out.tar")
    assert read_with_webdataset(report.paths) == [
        {"__key__": "a", "image.jpg": picture("JPEG"), "clip.mp4": MP4},
        {"__key__": "b", "image.png": picture("PNG"), "speech.wav": silence()},
        samples[2],
    ]


def test_real_files_are_told_by_their_content():
    newer = ["avif"] if ".avif" in Image.registered_extensions() else []
    for extension in ("jpg", "png", "gif", "webp", "bmp", "tif", "ppm", "jp2", "ico", *newer):
        assert sniff(picture(Image.registered_extensions()[f".{extension}"])).extension == extension
    for extension in ("wav", "flac", "ogg", "mp3", "aiff", "au", "caf", "rf64"):
        soundfile.write(file := io.BytesIO(), np.zeros(800), 8000, format=extension)
        assert sniff(file.getvalue()).extension == extension


def test_the_page_draws_them_and_names_their_labels():
    sample = {"scan": IMAGE.mark(picture("PPM")), "breed": 1}
    build(store := cs.MemoryStorage(), [sample], attrs=class_attrs({"breed": ["pug", "collie"]}, sample))
    with serving(store) as server:
        assert ask(server, "page", start=0, count=1)[0]["visual"] == {"kind": "image", "field": 0}
        scan, breed = ask(server, "sample", position=0)["fields"]
        assert (scan["kind"], breed["note"]) == ("image", "collie")
        assert ask(server, "dataset")["fields"][0]["type"] == "image"


@pytest.mark.parametrize("fields", [["label"], ["label", "cls"], ["label", "fine"]])
def test_class_names_belong_to_one_field(fields):
    attrs = class_attrs({"label": ["a", "b"]}, fields)
    assert [class_names(attrs, field, fields) for field in fields] == [["a", "b"], None][: len(fields)]
    assert ("classes" in attrs) == ("cls" not in fields)
