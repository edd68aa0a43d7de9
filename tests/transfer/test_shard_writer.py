"""`ShardWriter`, and exports beside what is in their way or reads back differently."""

import ntpath
import os
import warnings

import numpy as np
import pytest

import chunkstore as cs
from chunkstore.storage import paths
from chunkstore.transfer.exporting.targets import Targets
from tests.support import build, make_samples, read_with_webdataset, run_python, stored_bytes, write_shards


@pytest.mark.parametrize("options", [{}, {"max_count": 7, "start_shard": 3}, {"max_size": 900}])
def test_it_writes_what_an_export_would(tmp_path, options):
    samples = [sample | {"x": np.arange(3)} for sample in make_samples(21)]
    report = cs.export_tars(samples, tmp_path / "a/%03d.tgz", **options)
    posted = []
    with cs.ShardWriter(tmp_path / "b/%03d.tgz", post=posted.append, **options) as writer:
        for sample in samples:
            writer.write(sample)
    assert writer.paths == posted == [path.replace("/a/", "/b/") for path in report.paths]
    assert stored_bytes(tmp_path / "a") == stored_bytes(tmp_path / "b")
    with pytest.raises(cs.UsageError, match="closed"):
        writer.write(samples[0])
    with pytest.raises(cs.DatasetExistsError):
        cs.ShardWriter(tmp_path / "b/%03d.tgz", **options)


def test_a_refused_sample_does_no_harm_and_a_failure_leaves_whole_shards(tmp_path):
    with pytest.raises(KeyError), cs.ShardWriter(tmp_path / "%d.tar", max_count=2) as writer:
        for sample in make_samples(3):
            with pytest.raises(cs.SchemaError):
                writer.write({"__key__": "a.b", "txt": "x"})
            writer.write(sample)
        raise KeyError
    assert os.listdir(tmp_path) == ["0.tar"]
    assert read_with_webdataset(writer.paths) == make_samples(2)


def test_bad_samples_may_be_skipped(tmp_path):
    with (
        pytest.warns(match="1 samples were left"),
        cs.ShardWriter(tmp_path / "a.tar", on_error="skip") as writer,
    ):
        for sample in [{"txt": "no id"}, *make_samples(2)]:
            writer.write(sample)
    assert read_with_webdataset(writer.paths) == make_samples(2)


def test_what_would_read_back_differently_is_told(tmp_path):
    masks = [{"__key__": "a", "Mask.png": b"1"}]
    for name, samples in (("list", masks), ("stored", build(tmp_path / "data", masks))):
        [note] = cs.export_tars(samples, tmp_path / f"{name}.tar").notes
        assert "'Mask.png' will read back as 'mask.png'" in note
    apart = [{"__key__": "a", "x": b"1"}, {"__key__": "b", "x": b"2"}, {"__key__": "a", "y": b"3"}]
    with pytest.raises(cs.SchemaError, match="an import would join"):
        cs.export_tars(apart, tmp_path / "apart.tar")
    with warnings.catch_warnings(action="error"):
        cs.export_tars([*apart[:2], {"__key__": "a", "x": b"", "y": b""}], tmp_path / "again.tar")
        cs.export_tars(apart, tmp_path / "renumbered.tar", renumber=True)


@pytest.mark.parametrize("job", ["restore", "dataset", "list"])
def test_a_rerun_removes_what_a_killed_write_left(tmp_path, job):
    cs.import_tars(write_shards(tmp_path / "in", 1)[0], tmp_path / "data")
    ds, out = cs.open(tmp_path / "data"), tmp_path / "out"
    out.mkdir()
    for name in ("s-000.tar", "other.tar", *(["sizes.json"] if job != "restore" else [])):
        (out / f"{name}.{'0' * 16}.tmp").write_bytes(b"part")
    if job == "restore":
        cs.restore_tars(ds, out)
    else:
        cs.export_tars(ds if job == "dataset" else list(ds), out / "s-%03d.tar", sidecars=["open_clip"])
    assert [path.name[:9] for path in out.glob("*.tmp")] == ["other.tar"]


def test_targets_on_windows(monkeypatch):
    monkeypatch.setattr(paths, "_system_paths", ntpath)
    monkeypatch.setattr(os.path, "abspath", ntpath.normpath)
    targets = Targets(r"C:\out\%02d\part.tar", None, False)
    assert targets.beside("sizes.json") == r"C:\out\sizes.json"
    assert targets.name_in_folder(3) == "03/part.tar"
    with pytest.raises(cs.UsageError, match="must name one file"):
        Targets("C:\\out\\", None, False)
    with monkeypatch.context() as patch:
        patch.setattr(os.path, "lexists", lambda path: path == r"C:\out\01\part.tar")
        targets.check_free([targets.url(0)])
        with pytest.raises(cs.DatasetExistsError):
            targets.check_free([targets.url(1)])


def test_a_writer_that_is_dropped_is_closed_as_a_file_would_be(tmp_path):
    writer = cs.ShardWriter(tmp_path / "%d.tar", max_count=3)
    for sample in make_samples(5):
        writer.write(sample)
    del writer
    assert read_with_webdataset(sorted(tmp_path.iterdir())) == make_samples(5)


@pytest.mark.parametrize(
    ("ending", "status", "shards"),
    [
        ("pass", 0, ["0.tar", "1.tar"]),
        ("raise KeyError", 1, ["0.tar"]),
        ("if os.fork(): os.wait(); os._exit(0)", 0, ["0.tar"]),
        ("open(sys.argv[1] + '/1.tar', 'w').close()", 1, ["0.tar", "1.tar"]),
    ],
)
def test_a_script_that_never_closes_its_writer(tmp_path, ending, status, shards):
    code = (
        "import os, sys, chunkstore as cs\n"
        "writer = cs.ShardWriter(sys.argv[1] + '/%d.tar', max_count=3)\n"
        "for n in range(5): writer.write({'__key__': str(n), 'txt': 'a'})\n"
    )
    assert run_python(code + ending, tmp_path).returncode == status
    assert sorted(path.name for path in tmp_path.glob("*.tar")) == shards
