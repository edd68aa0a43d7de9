"""An import that appends gives each sample once, or refuses."""

import io
import json
import os
import shutil
import sys
from pathlib import Path

import pytest

import chunkstore as cs
from chunkstore.storage.local import LocalFiles
from tests.support import NOW, make_samples, members_of, write_image_shards, write_tar


@pytest.fixture(autouse=True)
def samples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_image_shards(tmp_path / "tars", 2, 5)[1]


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("moved", [False, True])
def test_a_shard_that_has_grown_is_refused_with_advice_that_works(samples, in_place, moved):
    cs.import_tars("tars", "ds", in_place=in_place)
    folder = shutil.move("tars", "moved") if moved else "tars"
    write_tar(Path(folder, "s-001.tar"), members_of([*samples[5:], *make_samples(1, 99)]))
    for append in (False, True):
        with pytest.raises(cs.DatasetExistsError, match=r"s-001\.tar has changed") as refusal:
            cs.import_tars(folder, "ds", in_place=in_place, append=append)
        assert "append=" not in str(refusal.value)
    assert cs.open("ds").version == 1
    assert cs.import_tars(folder, "anew", in_place=in_place).samples == 11


def test_other_options_another_name_and_a_stream_do_not_bring_a_shard_again(monkeypatch):
    cs.import_tars("tars", "ds")
    with pytest.raises(cs.DatasetExistsError, match="other options"):
        cs.import_tars("tars", "ds", append=True, fields=["cls"])
    shutil.copy("tars/s-000.tar", "renamed.tar")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(Path("renamed.tar").read_bytes())))
    for source in ("renamed.tar", "-"):
        with pytest.raises(cs.DatasetExistsError, match=r"the same as s-000\.tar"):
            cs.import_tars(source, "ds", append=True)
    assert len(cs.open("ds")) == 10


def test_a_mended_shard_comes_if_it_was_skipped_and_not_if_it_was_salvaged():
    whole = Path("tars/s-001.tar").read_bytes()
    Path("tars/s-001.tar").write_bytes(whole[:20_000])
    for policy in ("skip", "salvage"):
        with pytest.warns(UserWarning, match="s-001"):
            cs.import_tars("tars", policy, on_error=policy)
    Path("tars/s-001.tar").write_bytes(whole)
    assert cs.import_tars("tars", "skip", append=True).samples == 5
    with pytest.raises(cs.DatasetExistsError, match="only in part"):
        cs.import_tars("tars", "salvage", append=True)


def test_deleted_samples_never_come_back(samples):
    cs.import_tars("tars", "ds")
    with cs.edit("ds") as writer:
        writer.delete([sample["__key__"] for sample in samples[:6]])
    cs.compact("ds")
    cs.gc("ds", older_than=NOW)
    os.utime("tars/s-000.tar")
    assert cs.import_tars("tars", "ds", append=True).unchanged
    assert list(cs.open("ds")) == samples[6:]


def test_a_field_that_no_sample_has_is_refused():
    with pytest.raises(cs.SchemaError, match="'jpeg'"):
        cs.import_tars("tars", "ds", fields=["cls", "jpeg"])


def test_a_mistyped_range_is_refused_early(monkeypatch):
    looked = []
    stat = LocalFiles.stat
    monkeypatch.setattr(LocalFiles, "stat", lambda self, url: looked.append(url) or stat(self, url))
    for pattern in ("tars/s-{000000000..999999999}.tar", "{x,{0..99999}/{0..99999}}.tar"):
        with pytest.raises(cs.UsageError, match="more than 2,000,000 shards"):
            cs.import_tars(pattern, "ds")
    with pytest.raises(cs.ShardError, match=r"s-0002\.tar does not exist|s-0000\.tar does not exist"):
        cs.import_tars("tars/s-{0000..9999}.tar", "ds")
    assert len(looked) < 1100


def test_a_wids_index_gives_the_shards_of_its_datasets_too():
    first, second = ({"url": f"s-00{n}.tar", "nsamples": 5} for n in range(2))
    index = {"wids_version": 1, "base": "tars", "shardlist": [first]}
    Path("index.json").write_text(json.dumps(index | {"datasets": [{"base": "tars", "shardlist": [second]}]}))
    assert cs.import_tars("index.json", "ds").samples == 10
    Path("index.json").write_text(json.dumps(index | {"datasets": [{"source_url": "other.json"}]}))
    with pytest.raises(cs.ShardError, match="another index"):
        cs.import_tars("index.json", "other")
