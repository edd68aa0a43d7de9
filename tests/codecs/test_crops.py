"""Crops agree with Pillow's antialiased result, with the quick libraries and without."""

import io
import pickle

import numpy as np
import pytest
from PIL import Image, ImageOps

import chunkstore as cs
from chunkstore.codecs import crops, resampling, resizing
from chunkstore.codecs.jpeg import plain_frame
from tests.support import build
from tools.photos import photo, saved

pytest.importorskip("skimage")


@pytest.fixture(params=["quick", "Pillow"])
def libraries(request, monkeypatch):
    if request.param == "Pillow":
        monkeypatch.setattr(resizing, "has_quick_decoder", lambda: False)
        monkeypatch.setattr(resizing, "resample", resampling.plain_resample)
    elif not resizing.has_quick_decoder():
        pytest.skip("needs the extra 'crops'")


@pytest.fixture
def boxes(monkeypatch):
    """Each box that a crop has chosen."""
    chosen = []

    def watched(data, choose, *others):
        return resizing.decode_box(
            data, lambda picture: chosen.append(choose(picture)) or chosen[-1], *others
        )

    monkeypatch.setattr(crops, "decode_box", watched)
    return chosen


def by_pillow(image, box, size):
    left, top, width, height = box
    return np.asarray(
        image.convert("RGB").resize(size[::-1], Image.BILINEAR, (left, top, left + width, top + height))
    )


def difference(pixels, expected):
    assert (pixels.shape, pixels.dtype) == (expected.shape, np.uint8)
    assert pixels.flags.c_contiguous
    assert pixels.flags.writeable
    return np.abs(pixels.astype(int) - expected)


@pytest.mark.parametrize(("width", "height", "photos", "most"), [(500, 375, 8, 0.5), (1601, 1203, 3, 2)])
def test_real_photos(libraries, boxes, width, height, photos, most):
    crop = cs.RandomCrop("jpg", 224, flip=False)
    for number in range(photos):
        data = saved(photo(number, width, height))
        image = Image.open(io.BytesIO(data))
        for seed in range(3):
            pixels = crop({"jpg": data}, np.random.default_rng([number, seed]))["jpg"]
            errors = difference(pixels, by_pillow(image, boxes[-1], (224, 224)))
            assert errors.mean() <= most
            assert errors[-1].mean() <= 2 * most, "the last row is the nearest to those that are not decoded"


def forms():
    image = photo(1, 151, 113)
    grey = image.convert("L")
    deep = Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)
    yield "progressive", saved(image, progressive=True), None
    yield "restarts", saved(image, restart_marker_rows=1, subsampling=1), None
    yield "progressive with restarts", saved(image, progressive=True, restart_marker_blocks=3), None
    yield "kept as RGB", saved(image, keep_rgb=True, subsampling=0), None
    yield "bytes after the end", saved(image) + b"more", None
    yield "grey", saved(grey), None
    yield "CMYK", saved(image.convert("CMYK")), None
    yield "PNG", saved(image, "PNG"), None
    yield "palette", saved(image.quantize(50), "PNG"), None
    yield "alpha", saved(Image.merge("RGBA", (*image.split(), grey)), "PNG"), image
    yield "16 bits", saved(deep, "PNG"), grey
    yield "WebP", saved(image, "WEBP"), None


def test_every_form_of_image(libraries, boxes):
    crop = cs.RandomCrop("image", (90, 70), flip=False)
    for name, data, seen in forms():
        for seed in range(4):
            pixels = crop({"image": data}, np.random.default_rng(seed))["image"]
            expected = by_pillow(seen or Image.open(io.BytesIO(data)), boxes[-1], (90, 70))
            assert difference(pixels, expected).max() <= 2, name


@pytest.mark.parametrize("size", [(1, 1), (1, 40), (40, 1), (7, 9), (3000, 17)])
def test_odd_sizes(libraries, size):
    data = saved(Image.new("RGB", size, (200, 100, 50)))
    for wanted in (1, 5, (2, 300)):
        for crop in (cs.RandomCrop("jpg", wanted), cs.CenterCrop("jpg", wanted)):
            pixels = crop({"jpg": data}, np.random.default_rng(0))["jpg"]
            assert np.abs(pixels.astype(int) - (200, 100, 50)).max() <= 3


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_every_orientation(libraries, boxes, format):
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[0x0112] = orientation
        data = saved(photo(0, 96, 64), format, exif=exif)
        image = Image.open(io.BytesIO(data))
        for upright, seen in ((True, ImageOps.exif_transpose(image)), (False, image)):
            crop = cs.RandomCrop("jpg", (50, 40), scale=(0.2, 0.4), flip=False, upright=upright)
            pixels = crop({"jpg": data}, np.random.default_rng(orientation))["jpg"]
            assert difference(pixels, by_pillow(seen, boxes[-1], (50, 40))).max() <= 2
            # The first number that this seed draws is below a half, which means a flip.
            plain, flipped = (
                cs.RandomCrop("jpg", (50, 40), flip=flip, upright=upright)(
                    {"jpg": data}, np.random.default_rng(2)
                )
                for flip in (False, True)
            )
            assert difference(flipped["jpg"], plain["jpg"][:, ::-1]).max() == 0


def test_the_middle(libraries, boxes):
    sample = {"__key__": "a", "jpg": saved(photo(2, 400, 300)), "shape": (60, 160)}
    for size, resize, box in [
        (200, None, (50, 0, 300, 300)), (224, 256, (68.75, 18.75, 262.5, 262.5)),
        (lambda sample: sample["shape"], None, (0, 75, 400, 150)),
    ]:  # fmt: skip
        pixels = cs.CenterCrop("jpg", size, resize=resize)(sample)["jpg"]
        assert boxes[-1] == pytest.approx(box)
        expected = by_pillow(Image.open(io.BytesIO(sample["jpg"])), box, pixels.shape[:2])
        assert difference(pixels, expected).mean() <= 2
    assert pixels.shape == (60, 160, 3)
    with pytest.raises(cs.UsageError, match="does not cover"):
        cs.CenterCrop("jpg", (200, 100), resize=100)(sample)


def test_boxes_follow_the_stated_distribution(monkeypatch):
    chosen = []

    def note_box(data, choose, size, upright, mirror):
        chosen.append(choose(picture))
        return mirror

    monkeypatch.setattr(crops, "decode_box", note_box)
    picture = resizing.Size(3000, 4000)
    crop = cs.RandomCrop("jpg", 8, scale=(0.1, 0.3), ratio=(0.5, 2))
    rng = np.random.default_rng(0)
    flips = [crop({"jpg": b""}, rng)["jpg"] for _ in range(4000)]
    left, top, width, height = np.array(chosen).T
    shares = [
        (width * height / 12e6 - 0.1) / 0.2, np.log(2 * width / height) / np.log(4), left / (4000 - width),
        top / (3000 - height),
    ]  # fmt: skip
    for share in shares:
        assert np.abs(np.sort(share) - np.linspace(0, 1, len(share))).max() < 0.03
    assert np.abs(np.corrcoef([*shares, flips]) - np.eye(5)).max() < 0.06
    assert 0.47 < np.mean(flips) < 0.53

    picture = resizing.Size(100, 4000)
    crop({"jpg": b""}, rng)
    assert chosen[-1] == (1900, 0, 200, 100)


def test_a_cut_image_is_an_error_wherever_the_box_is(libraries):
    whole = photo(3, 200, 150)
    thumbnail = b"Exif\0\0" + saved(whole.resize((16, 12)))
    files = [saved(whole), saved(whole, progressive=True), saved(whole, exif=thumbnail), saved(whole, "PNG")]
    crop = cs.RandomCrop("jpg", 16, scale=(0.01, 0.02))
    for data in files:
        for end in (0, 2, 30, len(data) // 2, len(data) - 60):
            for seed in range(3):
                with pytest.raises(cs.DecodeError, match="field 'jpg' of sample 'k'"):
                    crop({"__key__": "k", "jpg": data[:end]}, np.random.default_rng(seed))
    begun_again = files[0][: len(files[0]) // 2] + files[0]
    with pytest.raises(cs.DecodeError):
        crop({"jpg": begun_again}, np.random.default_rng(0))


@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_a_broken_scan_is_an_error_and_never_the_pixels_of_another_image(libraries, mode):
    data = saved(photo(3, 60, 40).convert(mode), progressive=True)
    # Junk after one scan is only a warning. The last scan names a channel that is not there.
    last = data.rindex(b"\xff\xda")
    table = data.rindex(b"\xff\xc4")
    broken = data[:table] + b"junk" * 8 + data[table : last + 5] + b"\x77" + data[last + 6 :]
    with pytest.raises(cs.DecodeError):
        cs.CenterCrop("jpg", 32)({"jpg": broken})


@pytest.mark.parametrize("marker", [0x37, 0xC0, 0xC4, 0xD8])
def test_a_stray_marker_is_an_error_and_not_a_grey_picture(libraries, marker):
    data = saved(photo(3, 200, 150))
    middle = len(data) // 2
    with pytest.raises(cs.DecodeError):
        cs.CenterCrop("jpg", 32)({"jpg": data[:middle] + bytes([0xFF, marker, 0, 40]) + data[middle:]})


@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize("tail", [b"", b"\xff", b"\xff\xd8\xff\xe0 a second picture"], ids=len)
def test_a_whole_jpeg_takes_the_quick_way_with_restarts_and_whatever_follows_it(progressive, tail):
    data = saved(photo(3, 200, 150), progressive=progressive, restart_marker_blocks=3)
    assert plain_frame(data + tail)[:2] == (200, 150)


def test_the_guard_against_huge_images_holds(libraries, monkeypatch):
    data = saved(photo(0, 200, 150))
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10_000)
    with pytest.raises(cs.DecodeError, match="MAX_IMAGE_PIXELS"):
        cs.CenterCrop("jpg", 8)({"jpg": data})


def test_a_loader_gives_the_same_pixels_however_it_runs(tmp_path):
    samples = [{"__key__": f"k{number}", "jpg": saved(photo(number, 60, 40))} for number in range(13)]
    samples[5]["jpg"] = samples[5]["jpg"][:700]
    ds = build(tmp_path, samples)
    options = {"shuffle": True, "random_transform": pickle.loads(pickle.dumps(cs.RandomCrop("jpg", 16)))}
    with pytest.raises(cs.DecodeError, match="'k5'"):
        list(cs.Loader(ds, 4, **options))

    def pixels_of(*loaders):
        batches = (batch for loader in loaders for batch in loader)
        return {
            one["__key__"]: one["jpg"].tobytes() for batch in batches for one in batch if "__pad__" not in one
        }

    options["on_error"] = "skip"
    alone = pixels_of(cs.Loader(ds, 4, **options))
    assert len(alone) == 12
    assert pixels_of(cs.Loader(ds, 3, threads=3, **options)) == alone
    assert pixels_of(*(cs.Loader(ds, 2, rank=rank, world_size=3, **options) for rank in range(3))) == alone
    torch = pytest.importorskip("chunkstore.torch")
    assert pixels_of(torch.DataLoader(ds, 4, num_workers=2, collate_fn=list, **options)) == alone


def test_wrong_arguments():
    for make in [
        lambda: cs.RandomCrop(224, "jpg"), lambda: cs.RandomCrop("jpg", 0),
        lambda: cs.RandomCrop("jpg", (1, 2, 3)),
        lambda: cs.RandomCrop("jpg", 8, scale=(0.5, 2)), lambda: cs.RandomCrop("jpg", 8, ratio=(2, 1)),
        lambda: cs.CenterCrop("jpg", 224, resize=200), lambda: cs.CenterCrop("jpg", 10**6),
        lambda: cs.RandomCrop("jpg", 8)({"jpg": b""}), lambda: cs.CenterCrop("jpg", 8)({"jpg": np.zeros(3)}),
        lambda: cs.CenterCrop("jpg", 8)((b"", 1)),
    ]:  # fmt: skip
        with pytest.raises(cs.UsageError):
            make()
    with pytest.raises(cs.UnknownKeyError, match=r"'k' has no 'jpg'; it has '__key__', 'png'\."):
        cs.CenterCrop("jpg", 8)({"__key__": "k", "jpg": None, "png": b""})
