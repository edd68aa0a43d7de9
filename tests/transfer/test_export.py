import hashlib
import json
import os
import subprocess
import tarfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import chunkstore as cs
from chunkstore.tar import packing
from chunkstore.transfer.exporting import stored
from tests.support import build, exact, make_samples, needs_gnu_tar, read_with_webdataset, stored_bytes

SAMPLES = make_samples(50)


@pytest.fixture
def ds(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return build("data", SAMPLES)


@pytest.fixture(params=["dataset", "list"])
def source(request, ds):
    return ds if request.param == "dataset" else SAMPLES


def counts(report):
    return [len(read_with_webdataset([path])) for path in report.paths]


@given(
    st.lists(
        st.tuples(st.text("aé/\udcff", min_size=1, max_size=60), st.sampled_from([0, 1, 512, 700, 30_000])),
        min_size=1,
    )
)
def test_members_are_packed_as_tarfile_would(members):
    names = [(name + ".x").encode("utf-8", "surrogateescape") for name, _ in members]
    values = [b"v" * size for _, size in members]
    plain = (
        packing.header(n, len(v)) + v + packing.padding(len(v)) for n, v in zip(names, values, strict=True)
    )
    assert b"".join(packing.pack_members(names, values)) == b"".join(plain)


def test_the_output_is_the_same_on_every_run_and_by_every_path(ds, monkeypatch):
    cs.export_tars(ds, "a/%06d.tar", max_count=20, workers=1)
    cs.export_tars(ds.decode(), "b/%06d.tar", max_count=20, workers=3)
    cs.export_tars(iter(SAMPLES), "c/%06d.tar", max_count=20)
    monkeypatch.setattr(stored, "_STREAMED", 10)
    cs.export_tars(ds, "d/%06d.tar", max_count=20)
    assert stored_bytes("a") == stored_bytes("b") == stored_bytes("c") == stored_bytes("d")
    assert sorted(os.listdir("a")) == ["000000.tar", "000001.tar", "000002.tar"]
    with tarfile.open("a/000000.tar") as tar:
        assert tar.getnames()[:3] == ["000000.cls", "000000.txt", "000001.cls"]
        assert {(m.mode, m.mtime, m.uid, m.uname, str(m.pax_headers)) for m in tar} == {
            (0o444, 0, 0, "", "{}")
        }


@needs_gnu_tar
def test_gnu_tar_unpacks_long_names(tmp_path):
    cs.export_tars([{"__key__": (key := "é" * 90 + "/x"), "txt": "hello"}], tmp_path / "a.tar")
    subprocess.run(["tar", "xf", "a.tar"], cwd=tmp_path, check=True)
    assert (tmp_path / f"{key}.txt").read_text() == "hello"


def test_limits(source):
    assert counts(cs.export_tars(source, "a/%d.tar", max_count=25)) == [25, 25]
    assert counts(cs.export_tars(source, "b/%d.tar", shards=4)) == [12, 12, 12, 12, 2]
    wanted, held = [0], 0
    for sample in SAMPLES:
        if held >= 1500 or wanted[-1] == 12:
            wanted, held = [*wanted, 0], 0
        wanted[-1] += 1
        held += len(sample["cls"]) + len(sample["txt"])
    seen = []
    report = cs.export_tars(
        source, "c/%03d.tar", max_size=1500, max_count=12, start_shard=7, post=seen.append
    )
    assert counts(report) == wanted
    assert sorted(seen) == report.paths == [f"c/{7 + n:03d}.tar" for n in range(len(wanted))]
    for pattern, options in (
        ("one.tar", {"max_count": 9}),
        ("%d-%d.tar", {}),
        ("{000..009}.tar", {}),
        ("d/%d.tar", {"shards": 51}),
    ):
        with pytest.raises(cs.UsageError):
            cs.export_tars(source, pattern, **options)


@pytest.mark.parametrize("ending", ["tar.gz", "tgz", "tar.zst", "tar.xz", "tar.bz2"])
def test_compression_follows_the_name(source, ending):
    first, second = (
        Path(cs.export_tars(source, f"{folder}/a.{ending}").paths[0]).read_bytes() for folder in "ab"
    )
    assert first == second
    assert len(first) < 10_000
    cs.import_tars("a", "again")
    assert list(cs.open("again")) == SAMPLES


def test_a_pipe_takes_each_shard_and_its_failure_is_an_error(source):
    cs.export_tars(source, "pipe:cat > %d.tar", max_count=30)
    assert read_with_webdataset(["0.tar", "1.tar"]) == SAMPLES
    with pytest.raises(cs.StorageError, match="status 4"):
        cs.export_tars(source, "pipe:cat > /dev/null; exit 4")


def test_a_shuffle_is_seeded_and_ids_can_be_replaced(ds):
    orders = [
        read_with_webdataset(cs.export_tars(source, f"{n}-%d.tar", max_count=20, shuffle_seed=seed).paths)
        for n, (source, seed) in enumerate([(ds, 1), (SAMPLES, 1), (ds.subset(range(50)), 1), (ds, 2)])
    ]
    assert orders[0] == orders[1] == orders[2] != orders[3] != SAMPLES
    assert sorted(orders[0], key=lambda sample: sample["__key__"]) == SAMPLES
    renumbered = read_with_webdataset(cs.export_tars(ds[::-1], "r-%d.tar", max_count=20, renumber=True).paths)
    assert renumbered == [sample | {"__key__": f"{n:09d}"} for n, sample in enumerate(SAMPLES[::-1])]


@pytest.mark.parametrize("streamed", [False, True])
def test_typed_values_gain_an_extension_that_webdataset_decodes(tmp_path, monkeypatch, streamed):
    monkeypatch.setattr(stored, "_STREAMED", 0 if streamed else 1 << 20)
    sample = {
        "__key__": "a",
        "emb": np.ones((2, 3), "f4"),
        "label": 3,
        "name": "x",
        "meta": {"a": [1]},
        "p": 0.5,
        "cls": 4,
        "npy": np.arange(2),
    }
    cs.export_tars(build(tmp_path / "data", [sample]), tmp_path / "a.tar")
    endings = {"emb": ".npy", "label": ".cls", "name": ".txt", "meta": ".json", "p": ".json"}
    wanted = {name + endings.get(name, ""): value for name, value in sample.items()}
    assert exact(read_with_webdataset([tmp_path / "a.tar"], decode=True)) == exact([wanted])


@pytest.mark.parametrize(
    "key", ["a.b", "first", "../a", "/a", "a/../../b", "a/", "d/.a", "__meta__/a", "a\0b"]
)
def test_an_id_that_would_not_read_back_names_renumber(tmp_path, key):
    samples = [{"__key__": "first", "x": b"1"}, {"__key__": key, "x": b"2"}]
    for source in (samples, build(cs.MemoryStorage(), samples, on_duplicate="keep")):
        with pytest.raises(cs.SchemaError, match="renumber=True"):
            cs.export_tars(source, tmp_path / "out/a.tar")
        assert not os.listdir(tmp_path / "out")
    assert cs.export_tars(source, tmp_path / "out/a.tar", renumber=True).samples == 2


def test_dots_are_fine_where_readers_split_at_the_last(tmp_path):
    cs.export_tars(samples := [{"__key__": "./v1.0/a.b", "x": b"1"}], tmp_path / "a.tar", key_split="last")
    cs.import_tars(tmp_path / "a.tar", tmp_path / "data", key_split="last")
    assert list(cs.open(tmp_path / "data")) == samples


@pytest.mark.parametrize(
    "bad", [{}, {"a/b": b""}, {"X": b"", "x": b""}, {"n": 1, "n.cls": b"1"}, {"x": object()}]
)
def test_a_sample_that_would_not_read_back_is_refused_or_skipped(tmp_path, bad):
    samples = [SAMPLES[0], {"__key__": "bad", **bad}, SAMPLES[1]]
    with pytest.raises(cs.SchemaError):
        cs.export_tars(samples, tmp_path / "a.tar")
    with pytest.warns(UserWarning, match="left out"):
        report = cs.export_tars(samples, tmp_path / "a.tar", on_error="skip")
    assert (read_with_webdataset(report.paths), report.samples, len(report.errors)) == (SAMPLES[:2], 2, 1)


def test_damaged_samples_can_be_left_out(tmp_path):
    samples = [{"__key__": f"k{n}", "bin": bytes([n]) * 8192} for n in range(9)]
    (tmp_path / build(tmp_path, samples, chunk_size=8192).field("bin").locate(4).chunk_names[0]).unlink()
    with pytest.raises(cs.CorruptionError):
        cs.export_tars(cs.open(tmp_path), tmp_path / "out/a.tar")
    with pytest.warns(UserWarning, match="'k4'"):
        report = cs.export_tars(cs.open(tmp_path), tmp_path / "out/a.tar", on_error="skip")
    assert read_with_webdataset(report.paths) == samples[:4] + samples[5:]


def test_existing_files_are_not_replaced_by_accident(source):
    cs.export_tars(source, "out/%d.tar", max_count=10)
    with pytest.raises(cs.DatasetExistsError, match="overwrite=True"):
        cs.export_tars(source, "out/%d.tar", max_count=10)
    before = stored_bytes("out")
    with pytest.raises(cs.DatasetExistsError, match=r"out/2\.tar is from another export"):
        cs.export_tars(source, "out/%d.tar", max_count=25, overwrite=True)
    assert stored_bytes("out") == before or isinstance(source, list)
    assert cs.export_tars(source, "out/%d.tar", max_count=25, overwrite=True, start_shard=0).samples == 50


def test_an_interrupted_export_redoes_only_unfinished_shards(ds):
    def post(path):
        if path.endswith("3.tar"):
            raise KeyboardInterrupt

    options = {"max_count": 10, "sidecars": ["wids"]}
    with pytest.raises(KeyboardInterrupt):
        cs.export_tars(ds, "out/%d.tar", post=post, workers=1, **options)
    Path("out/4.tar.0123456789abcdef.tmp").write_text("left by a kill")
    os.unlink("out/1.tar")
    with pytest.raises(cs.DatasetExistsError):
        cs.export_tars(ds[::-1], "out/%d.tar", **options)
    seen = []
    assert cs.export_tars(ds, "out/%d.tar", post=seen.append, workers=3, **options).resumed == 3
    assert sorted(seen) == ["out/1.tar", "out/3.tar", "out/4.tar"]
    cs.export_tars(ds, "whole/%d.tar", **options)
    assert stored_bytes("out") == stored_bytes("whole")


def test_sidecars(source, tmp_path):
    cs.export_tars(source, "out/%05d.tar", shards=3, sidecars=["wids", "open_clip", "composer"])
    index, sizes, meta = (
        json.loads(Path("out", name).read_text()) for name in ("shardindex.json", "sizes.json", "meta.json")
    )
    assert meta == {"n_shards": 3, "samples_per_shard": 16, "n_leftover": 2}
    assert sizes == {"00000.tar": 16, "00001.tar": 16, "00002.tar": 16, "00003.tar": 2}
    data = Path("out/00003.tar").read_bytes()
    assert index["shardlist"][3] == {
        "url": "00003.tar",
        "nsamples": 2,
        "filesize": len(data),
        "md5sum": hashlib.md5(data).hexdigest(),
    }
    with pytest.raises(cs.UsageError, match="%05d"):
        cs.export_tars(source, "other/a-%d.tar", sidecars=["composer"])


def test_wids_reads_an_export(ds, tmp_path):
    wids = pytest.importorskip("wids")
    cs.export_tars(ds, "out/part-%06d.tar", max_count=20, sidecars=["wids"])
    theirs = wids.ShardListDataset(
        str(tmp_path / "out/shardindex.json"), cache_dir=str(tmp_path / "wids"), transformations=[]
    )
    assert [(theirs[n]["__key__"], theirs[n][".txt"].read()) for n in range(len(theirs))] == [
        (s["__key__"], s["txt"]) for s in SAMPLES
    ]


def test_a_resumed_export_does_not_take_another_exports_shards_for_its_own(ds):
    def post(path):
        if path.endswith("3.tar"):
            raise KeyboardInterrupt

    options = {"max_count": 1, "overwrite": True, "workers": 1}
    with pytest.raises(KeyboardInterrupt):
        cs.export_tars(ds[:5], "out/%d.tar", post=post, **options)
    size = os.path.getsize("out/0.tar")
    cs.export_tars(SAMPLES[5:6], "out/0.tar", overwrite=True)
    assert os.path.getsize("out/0.tar") == size
    assert cs.export_tars(ds[:5], "out/%d.tar", **options).resumed == 2
    cs.export_tars(ds[:5], "whole/%d.tar", **options)
    assert stored_bytes("out") == stored_bytes("whole")


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize(("key", "field"), [("desktop", "ini"), ("a/Thumbs", "db"), ("@eaDir/x", "txt")])
def test_a_member_that_an_import_would_pass_over_is_refused(tmp_path, key, field, stored):
    samples = [{"__key__": "fine", field: b"1"}, {"__key__": key, field: b"2"}]
    source = build(tmp_path / "data", samples) if stored else samples
    with pytest.raises(cs.SchemaError, match=f"'{key}.{field}' is named like"):
        cs.export_tars(source, tmp_path / "a.tar")
    cs.export_tars(source, tmp_path / "b.tar", renumber=True)
    assert cs.import_tars(tmp_path / "b.tar", tmp_path / "back").samples == 2
