"""What the page is told about samples, pictures and filters."""

import http.client
import io
import threading
from urllib.parse import urlencode

import numpy as np
import pytest
from PIL import Image

import chunkstore as cs
from chunkstore.api.dataset import selection_of
from chunkstore.codecs.images import decode_image
from chunkstore.viewer import filters
from tests.support import build
from tests.viewer.pages import ask, fetch, serving, silence

CLASSES = np.arange(256, dtype="u1").reshape(16, 16) // 64
MP4 = b"\0\0\0\x18ftypisom" + bytes(40)


def encoded(pixels, form="PNG", **options):
    Image.fromarray(pixels).save(file := io.BytesIO(), form, **options)
    return file.getvalue()


def stored(*samples, **options):
    build(store := cs.MemoryStorage(), samples, **options)
    return store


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
    assert decode_image("l8", picture)[[1, 5, 9, 13], 2].tolist() == [0, 85, 170, 255]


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


@pytest.mark.parametrize(
    ("text", "is_condition"),
    [
        *(
            (text, True)
            for text in ["cls = 3", "widht>3", "txtt like '%a%'", "cls in (1, 2)", "ok", "NOT ok"]
        ),
        *((text, True) for text in ["cls between 1 and 3", "json.nsfw", "txt is null", "contains(txt, 'a')"]),
        *((text, False) for text in ["a dog in the park", "cats and dogs", "txt", "born in 1990", "it's"]),
        *((text, False) for text in ['"e = mc2"', "i like dogs", "100%", "paris (france)"]),
    ],
)
def test_a_condition_is_told_from_words(text, is_condition):
    ds = cs.open(stored({"cls": 1, "txt": "a", "ok": True, "json": b"{}"}))
    assert filters.is_condition(selection_of(ds), text) == is_condition


@pytest.mark.parametrize(
    "labels",
    [
        (b"3", b"4"),
        ("it's é", "x' OR '1' = '1"),
        (0.1, 0.1 + 1e-16),
        (np.float32(0.1), np.float32(1)),
        (True, False),
    ],
    ids=str,
)
def test_a_label_gives_the_condition_that_chooses_it(labels):
    pytest.importorskip("duckdb")
    for name in ("cls", "my.label"):
        store = stored(*({"__key__": str(n), name: label} for n, label in enumerate(labels)))
        with serving(store) as server:
            conditions = [card["label_filter"] for card in ask(server, "page", start=0, count=2)]
        assert [list(cs.open(store).where(condition).keys()) for condition in conditions] == [["0"], ["1"]]


def test_a_filter_reaches_no_file(tmp_path):
    pytest.importorskip("duckdb")
    (tmp_path / "secret.txt").write_text("a")
    with serving(stored({"txt": "a"})) as server:
        assert "error" in ask(
            server, "filter", text=f"txt IN (SELECT content FROM read_text('{tmp_path}/secret.txt'))"
        )
        assert "at most 4,000" in ask(server, "filter", text="a" * 5000)["error"]


def test_a_filter_stops_when_the_browser_hangs_up(monkeypatch):
    sandbox = pytest.importorskip("chunkstore.tables.sandbox")
    ended = threading.Event()
    close = sandbox.Sandbox.close
    monkeypatch.setattr(sandbox.Sandbox, "close", lambda self: (close(self), ended.set()))
    with serving(stored({"n": 1})) as server:
        endless = "n < (SELECT sum(hash(range)) FROM range(1000000000000))"
        parameters = {"dataset": ask(server, "dataset")["token"], "text": endless}
        connection = http.client.HTTPConnection(*server.server_address)
        connection.request("GET", f"/api/filter?{urlencode(parameters)}")
        assert not ended.wait(1)
        connection.close()
        assert ended.wait(30)
