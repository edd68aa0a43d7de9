"""An export replaces nothing that is not its own, and writes no sidecar that its reader cannot use."""

import os
import shutil
from pathlib import Path

import pytest

import chunkstore as cs
from tests.support import build, make_samples, stored_bytes, write_image_shards


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def stop(path):
    raise KeyboardInterrupt


@pytest.mark.parametrize("theirs", [{"start_shard": 2}, {"start_shard": 0, "overwrite": True}])
def test_a_resumed_export_refuses_what_another_has_written(theirs):
    ours = build("a", make_samples(8))
    with pytest.raises(KeyboardInterrupt):
        cs.export_tars(ours, "out/%d.tar", max_count=2, post=stop, workers=1)
    cs.export_tars(make_samples(4, 100), "out/%d.tar", max_count=2, **theirs)
    before = stored_bytes("out")
    with pytest.raises(cs.DatasetExistsError, match="exists already"):
        cs.export_tars(ours, "out/%d.tar", max_count=2)
    assert stored_bytes("out") == before


def test_a_resumed_export_refuses_anothers_sidecar():
    ours = build("a", make_samples(8))
    with pytest.raises(KeyboardInterrupt):
        cs.export_tars(ours, "out/a%d.tar", max_count=2, post=stop, workers=1, sidecars=["open_clip"])
    cs.export_tars(make_samples(4), "out/b%d.tar", sidecars=["open_clip"])
    with pytest.raises(cs.DatasetExistsError, match=r"sizes\.json"):
        cs.export_tars(ours, "out/a%d.tar", max_count=2, sidecars=["open_clip"])


def test_a_file_that_appears_during_an_export_is_not_replaced():
    def post(path):
        Path("out/2.tar").write_bytes(b"theirs")

    with pytest.raises(cs.DatasetExistsError):
        cs.export_tars(build("a", make_samples(8)), "out/%d.tar", max_count=2, post=post, workers=1)
    assert Path("out/2.tar").read_bytes() == b"theirs"


def lazily():
    yield from cs.open("index")


def write_each(samples, pattern, **options):
    with cs.ShardWriter(pattern, **options) as writer:
        for sample in samples:
            writer.write(sample)


@pytest.mark.parametrize("export", [cs.export_tars, write_each])
@pytest.mark.parametrize(
    "samples",
    [
        lambda: cs.mix([cs.open("index")]),
        lambda: list(cs.open("index").select("cls")),
        lazily,
        lambda: build("another", make_samples(3)),
    ],
)
def test_tars_in_place_are_never_overwritten(tmp_path, export, samples):
    write_image_shards(tmp_path / "tars", 2)
    cs.import_tars("tars", "index", in_place=True)
    os.symlink("tars", "link")
    before = stored_bytes("tars")
    with pytest.raises(cs.DatasetExistsError, match="indexed in place"):
        export(samples(), "link/s-%03d.tar", max_count=2, overwrite=True)
    assert stored_bytes("tars") == before


def test_the_tars_of_a_dataset_that_was_removed_are_free(tmp_path):
    write_image_shards(tmp_path / "tars", 1)
    cs.import_tars("tars", "index", in_place=True)
    shutil.rmtree("index")
    assert cs.export_tars(make_samples(2), "tars/s-%03d.tar", overwrite=True).samples == 2


@pytest.mark.parametrize(
    ("pattern", "sidecar", "key"),
    [
        ("out/%d.tar.gz", "wids", "a"),
        ("out/%d/data.tar", "wids", "a"),
        ("out/%d/data.tar", "open_clip", "a"),
        ("out/%d.tar", "wids", "dir/" * 26 + "a"),
    ],
)
@pytest.mark.parametrize("stored", [False, True])
def test_a_sidecar_that_its_reader_cannot_use_is_refused(pattern, sidecar, key, stored):
    samples = [{"__key__": key, "cls": b"1"}]
    with pytest.raises(cs.UsageError):
        cs.export_tars(build("a", samples) if stored else samples, pattern, sidecars=[sidecar])
    assert not [path for path in Path("out").rglob("*.*") if path.suffix in (".tar", ".gz", ".json")]


@pytest.mark.parametrize("kind", ["wids", "open_clip", "composer"])
@pytest.mark.parametrize("form", [lambda ds: ds, list], ids=["dataset", "list"])
def test_overwriting_leaves_no_sidecar_that_tells_of_the_old_shards(kind, form):
    ds = build("a", make_samples(8))
    cs.export_tars(ds, "out/%05d.tar", max_count=4, sidecars=[kind])
    before = stored_bytes("out")
    with pytest.raises(cs.DatasetExistsError, match="describes the shards that would be replaced"):
        cs.export_tars(form(ds[:6]), "out/%05d.tar", max_count=3, overwrite=True)
    assert stored_bytes("out") == before
    assert cs.export_tars(
        form(ds[:6]), "out/%05d.tar", max_count=3, overwrite=True, sidecars=[kind]
    ).committed
    for _ in range(2):
        assert cs.export_tars(form(ds), "out/other-%d.tar", overwrite=True).samples == 8
