"""What the page is told about samples and their pictures."""

import gzip
import io
from itertools import combinations

import msgpack
import numpy as np
import pytest
from PIL import Image

import chunkstore as cs
from chunkstore.codecs.images import decode_image
from chunkstore.display import thumbnails
from tests.support import build
from tests.viewer.pages import ask, fetch, serving, silence, stored

CLASSES = np.arange(256, dtype="u1").reshape(16, 16) // 64
MP4 = b"\0\0\0\x18ftypisom" + bytes(40)


def encoded(pixels, form="PNG", **options):
    Image.fromarray(pixels).save(file := io.BytesIO(), form, **options)
    return file.getvalue()


def test_only_a_number_with_a_sign_is_a_position():
    with serving(stored(*({"__key__": f"{n:06d}"} for n in range(200) if n != 105))) as server:
        assert ask(server, "find", text="000105")["error"].startswith("No sample has the id '000105'")
        assert ask(server, "find", text="#105")["positions"] == [105]
        assert ask(server, "find", text=" 000106 ")["positions"] == [105]


def test_a_link_leads_to_the_same_sample_after_a_delete():
    keys = ["first", "twin", "twin", "50% é/+&#", "bad\udcff", "twin"]
    store = stored(*({"__key__": key, "n": n} for n, key in enumerate(keys)), on_duplicate="keep")
    with serving(store) as server:
        links = [card["link"] for card in ask(server, "page", start=0, count=60)]
        with cs.edit(store) as writer:
            writer.delete([0, 1])
        cs.compact(store)
        assert [ask(server, "sample", **link)["fields"][0]["text"] for link in links[2:]] == list("2345")
        assert ask(server, "sample", **links[0])["error"] == "No sample has the id 'first'."


@pytest.mark.parametrize(
    ("name", "value", "note"),
    [
        ("mask.png", encoded(CLASSES), "from 0 to 3"),
        ("mask.png", encoded(np.stack([CLASSES] * 3, 2)), "from 0 to 3"),
        ("mask.png", encoded(np.where(np.eye(16), 255, CLASSES).astype("u1")), "from 0 to 255"),
        ("depth.png", encoded(CLASSES.astype("u2") * 1000), "from 0 to 3000"),
        ("mask", CLASSES, "from 0 to 3"),
        ("mask", CLASSES.astype("i8"), "from 0 to 3"),
        ("depth", np.where(np.eye(16), np.nan, CLASSES / 2).astype("f4"), "from 0 to 1.5, 16 NaN"),
        ("image", np.stack([CLASSES * 85] * 3), "uint8[3, 16, 16], from 0 to 255"),
        ("image", np.stack([CLASSES / 3] * 3), "from 0 to 1"),
        ("png", encoded(CLASSES * 85, icc_profile=bytes(2 << 20)), "PNG 16x16 L"),
    ],
    ids=range(10),
)
def test_masks_and_depth_maps_are_visible_with_their_range(name, value, note):
    with serving(stored({name: value})) as server:
        token = ask(server, "dataset")["token"]
        assert ask(server, "sample", position=0)["fields"][0]["note"].endswith(note)
        assert ask(server, "page", start=0, count=1)[0]["visual"] == {"kind": "image", "field": 0}
        picture = fetch(server, f"/thumbnail?dataset={token}&position=0&field=0")[1]
    assert_far_apart(decode_image("rgb8", picture)[[1, 5, 9, 13], 2], 85)


def assert_far_apart(colours, least):
    for one, other in combinations(colours.astype(int), 2):
        assert np.abs(one - other).max() >= least


@pytest.mark.parametrize(
    "classes", [(0, 1, 2, 80), (0, 1, 57, 61), (0, 15, 255), (3, 27, 51), range(22)], ids=str
)
def test_each_class_of_a_mask_has_its_own_colour(classes):
    mask = np.repeat(np.array(classes, "u1"), 40 * 800).reshape(-1, 800)
    for value in (encoded(mask), mask):
        colours = np.unique(decode_image("rgb8", thumbnails.render(value, 360).data).reshape(-1, 3), axis=0)
        assert len(colours) == len(classes)
        assert_far_apart(colours, 127)


def test_grey_pictures_are_not_taken_for_masks():
    noise = np.random.default_rng(0).integers(0, 256, (32, 32), "u1")
    for file in (encoded(noise), encoded(noise // 8, "JPEG"), encoded(noise // 128 * 255)):
        assert thumbnails.render(file, 360).data == file


def test_a_dark_photo_is_left_as_it_is():
    photo = encoded(np.stack([CLASSES, CLASSES * 2, CLASSES], 2))
    with serving(stored({"png": photo})) as server:
        token = ask(server, "dataset")["token"]
        assert fetch(server, f"/picture?dataset={token}&position=0&field=0")[1] == photo


def test_cards_make_a_good_guess_and_take_a_choice():
    photo = encoded(CLASSES * 85)
    with serving(
        stored({"uid": "9f3a", "answer": "blue", "question": "why?", "mask": CLASSES, "image": photo})
    ) as server:
        (card,) = ask(server, "page", start=0, count=1)
        assert (card["caption"], card["visual"]["field"]) == ("why?", 4)
        (card,) = ask(server, "page", start=0, count=1, picture=3, caption=1)
        assert (card["caption"], card["visual"]["field"]) == ("blue", 3)
    names = ["jpg", "jpeg", "png", "bmp", "gif", "webp", "flac", "audio", "video"]
    values = [photo] * 6 + [b"fLaC\0", silence(), MP4]
    with serving(stored(*({name: value} for name, value in zip(names, values, strict=True)))) as server:
        visuals = [card["visual"] for card in ask(server, "page", start=0, count=60)]
    assert [visual["field"] for visual in visuals] == list(range(9))
    assert [visual["kind"] for visual in visuals[5:]] == ["image", "audio", "audio", "video"]


def test_sound_and_video_play_whatever_their_field_is_called():
    with serving(stored({"audio": silence(), "data": MP4, "other": b"<html>"})) as server:
        token = ask(server, "dataset")["token"]
        replies = [fetch(server, f"/media?dataset={token}&position=0&field={n}")[0] for n in range(3)]
        assert [field["kind"] for field in ask(server, "sample", position=0)["fields"]] == [
            "audio",
            "video",
            "text",
        ]
    assert [reply.headers["Content-Type"] for reply in replies] == [
        "audio/wav",
        "video/mp4",
        "application/json",
    ]


def test_a_split_goes_by_its_name(tmp_path):
    build(tmp_path / "pets", [{"txt": "a"}], split="validation")
    with serving(tmp_path / "pets") as server:
        assert ask(server, "dataset")["url"] == str(tmp_path / "pets")
        for wrong in ({"version": 9}, {"view": "gone"}):
            error = ask(server, "dataset", split="validation", **wrong)["error"]
            assert "pets (split 'validation')" in error
            assert "splits/" not in error
    assert (
        "pets (split &#x27;validation&#x27;)" in cs.open(tmp_path / "pets", split="validation")._repr_html_()
    )


def test_a_label_that_is_a_picture_or_binary_fails_no_page():
    photo = encoded(CLASSES * 85)
    samples = [{"image": photo, "label": encoded(CLASSES)}, {"label": photo}, {"label": b"\xff\0"}]
    with serving(stored(*samples)) as server:
        cards = ask(server, "page", start=0, count=3)
    assert [card.get("visual", {}).get("field") for card in cards] == [0, 1, None]
    assert not any("label" in card for card in cards)


def test_an_empty_caption_gives_way_to_the_next():
    samples = [{"caption": "", "txt": b"words"}, {"json": b'{"caption": " ", "title": "words"}'}]
    with serving(stored(*samples)) as server:
        assert [card["caption"] for card in ask(server, "page", start=0, count=2)] == ["words", "words"]


@pytest.mark.parametrize(
    ("name", "form"), [("image", "TIFF"), ("image", "BMP"), ("tga", "TGA"), ("tga.gz", "TGA")]
)
def test_a_picture_is_drawn_in_any_format(name, form):
    data = encoded(CLASSES * 85, form)
    if name.endswith(".gz"):
        data = gzip.compress(data)
    with serving(stored({name: data})) as server:
        token = ask(server, "dataset")["token"]
        picture = fetch(server, f"/thumbnail?dataset={token}&position=0&field=0")[1]
    assert (decode_image("l8", picture) == CLASSES * 85).all()


def test_gzipped_sound_plays():
    with serving(stored({"wav.gz": gzip.compress(silence())})) as server:
        token = ask(server, "dataset")["token"]
        assert ask(server, "sample", position=0)["fields"][0]["kind"] == "audio"
        reply, body = fetch(server, f"/media?dataset={token}&position=0&field=0", Range="bytes=4-")
    assert (reply.headers["Content-Type"], body) == ("audio/wav", silence()[4:])


def test_msgpack_with_bytes_for_keys_is_shown():
    with serving(stored({"mp": msgpack.packb([{b"size": 3}])})) as server:
        assert "\"b'size'\": 3" in ask(server, "sample", position=0)["fields"][0]["text"]


def test_one_decoding_gives_a_picture_and_its_range(monkeypatch):
    decoded = []
    stretch = thumbnails._numbers_to_stretch
    monkeypatch.setattr(thumbnails, "_numbers_to_stretch", lambda image: decoded.append(1) or stretch(image))
    with serving(store := stored({"png": encoded(CLASSES)})) as server:
        token = ask(server, "dataset")["token"]
        assert ask(server, "sample", position=0)["fields"][0]["note"].endswith("from 0 to 3")
        assert fetch(server, f"/picture?dataset={token}&position=0&field=0")[0].status == 200
    assert len(decoded) == 1
    assert "from 0 to 3" in cs.open(store)._repr_html_()
    assert len(decoded) == 2


def test_a_tiff_that_cannot_be_drawn_is_still_listed():
    with serving(stored({"bands": b"II*\0" + bytes(20)})) as server:
        assert ask(server, "sample", position=0)["fields"][0]["kind"] == "bytes"
