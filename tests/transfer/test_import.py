"""Sources, repeated and interrupted imports, class folders, and restoring."""

import gzip
import json
import os
import pickle
import shutil
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import chunkstore as cs
from chunkstore.format import key_runs
from chunkstore.ingest import unpacking
from chunkstore.jobs import units, workers
from chunkstore.write import key_merging, thresholds
from tests.support import (
    NOW,
    make_samples,
    members_of,
    run_python,
    stored_bytes,
    tar_bytes,
    write_shards,
    write_tar,
)


@pytest.fixture
def shards(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_shards(tmp_path / "in")


def imported(sources, **options):
    cs.import_tars(sources, store := cs.MemoryStorage(), **options)
    return cs.open(store)


@pytest.mark.parametrize(
    "sources",
    [
        "in", "in/", "in/*", "in/s-*.tar", "**/s-00?.tar", "in/s-{000..002}.tar", "in/s-00{0,1,2}.tar",
        "in/s-000.tar::in/s-{001..002}.tar", ["in/s-000.tar", "in/s-00[12].tar"],
        "pipe:cat in/s-{000..002}.tar | gzip",
        "pipe:cat in/s-000.tar::pipe:cat in/s-001.tar ${NOTHING} in/s-002.tar",
    ],
)  # fmt: skip
@pytest.mark.filterwarnings("ignore:Parquet files")
def test_each_way_to_name_shards(shards, tmp_path, sources):
    for name in ("sizes.json", "s-000.parquet", "._s-000.tar"):
        (tmp_path / "in" / name).write_text("{}")
    assert list(imported(sources)) == shards[1]


def test_a_folder_is_in_natural_order_and_a_list_in_its_own(tmp_path):
    paths = [write_tar(tmp_path / f"{n}.tar", [(f"k{n}.x", b"")]) for n in (10, 2, 1)]
    assert list(imported(tmp_path).keys()) == ["k1", "k2", "k10"]
    assert list(imported(paths).keys()) == ["k10", "k2", "k1"]


@pytest.mark.parametrize(
    "name", ["a b.tar", "a[0].tar", "a{0,1}.tar", "100%d.tar", "a::b.tar", "no extension"]
)
def test_a_path_that_exists_as_typed_is_that_file(tmp_path, name):
    ds = imported(str(write_tar(tmp_path / name, [("a.x", b"1")])))
    assert ds.with_source()[0] == {"__key__": "a", "x": b"1", "__url__": name}


def test_all_shards_are_checked_before_work_starts(shards, tmp_path):
    with pytest.raises(cs.ShardError, match=r"s-003\.tar does not exist.*2 are missing"):
        cs.import_tars("in/s-{000..004}.tar", "data")
    for nothing in ("in/*.tgz", "nowhere", str(tmp_path / "in/s-000.tar/x")):
        with pytest.raises(cs.ShardError):
            cs.import_tars(nothing, "data")
    assert not (tmp_path / "data").exists()


def test_a_failed_command_fails_the_import_and_no_command_is_stored(shards, tmp_path):
    with pytest.raises(cs.ShardError, match="status 3") as caught:
        cs.import_tars("pipe:cat in/s-000.tar; exit 3 # hunter2", "data")
    assert "hunter2" not in str(caught.value)
    cs.import_tars("pipe:cat in/s-000.tar # hunter2", "data")
    assert cs.import_tars("pipe:cat in/s-000.tar # hunter2", "data").unchanged
    assert not any(trace in stored_bytes("data") for trace in (b"hunter2", b"cat ", os.fsencode(tmp_path)))


def test_standard_input(shards, tmp_path):
    with shards[0][1].open("rb") as file:
        run_python(
            "import sys, chunkstore; chunkstore.import_tars('-', sys.argv[1])", tmp_path / "data", stdin=file
        )
    assert list(cs.open("data")) == shards[1][20:40]


@pytest.mark.parametrize("middle", ["", "data/"])
def test_a_folder_of_splits_gives_one_dataset_each(tmp_path, middle):
    for split, count in (("train", 3), ("val", 1)):
        write_shards(tmp_path / f"in/{middle}{split}", count)
    url = tmp_path / "out"
    assert cs.import_tars(tmp_path / "in", url).splits == {"train": 60, "val": 20}
    assert (cs.splits(url), list(cs.open(url, split="val"))) == (["train", "val"], make_samples(20))
    for call in (cs.open, cs.edit, cs.gc, cs.create, lambda url: cs.open(url, split="test")):
        with pytest.raises(cs.DatasetNotFoundError, match="'train', 'val'"):
            call(url)
    assert cs.import_tars(tmp_path / "in", url).unchanged
    with cs.create(url, split="extra") as writer:
        writer.append({"n": 1})
    assert cs.splits(url) == ["train", "val", "extra"]


def test_meta_json_is_checked(shards, tmp_path):
    meta = tmp_path / "in/meta.json"
    meta.write_text(json.dumps({"n_shards": 2, "samples_per_shard": 20, "n_leftover": 20}), "utf-8-sig")
    with warnings.catch_warnings(action="error"):
        assert len(imported("in")) == 60
    meta.write_text('{"n_shards": 2, "samples_per_shard": 20}')
    with pytest.raises(cs.ShardError, match="promises 40"):
        cs.import_tars("in", "refused")
    with pytest.raises(cs.DatasetNotFoundError):
        cs.open("refused")
    with pytest.warns(UserWarning, match="promises 40"):
        assert cs.import_tars("in", "refused", on_error="skip").samples == 60
    for text, words in (("{", "not valid"), ('{"n_shards": "x"}', "whole")):
        meta.write_text(text)
        report = cs.import_tars("in", cs.MemoryStorage())
        assert report.samples == 60 and words in report.notes[0]


def test_fields_keeps_only_those(shards, tmp_path):
    ds = imported("in", fields=["CLS"])
    assert list(ds) == [{"__key__": s["__key__"], "cls": s["cls"]} for s in shards[1]]
    with pytest.raises(cs.ChunkstoreError, match="fields="):
        cs.restore_tars(ds, "back")
    with pytest.raises(cs.SchemaError, match="jpg"):
        imported("in", fields=["jpg"])


def test_the_same_call_again_does_nothing_and_other_shards_need_append(shards, tmp_path):
    paths, samples = shards
    cs.import_tars(paths[:2], "data")
    shutil.copytree("in", "moved", copy_function=shutil.copy)
    for again in (paths[:2], "moved/s-00{0,1}.tar"):
        report = cs.import_tars(again, "data")
        assert (report.unchanged, report.samples, cs.open("data").version) == (True, 40, 1)
    with pytest.raises(cs.DatasetExistsError, match=r"s-002\.tar is not in it.*append=True"):
        cs.import_tars("in", "data")
    assert cs.import_tars("in", "data", append=True).samples == 20
    other = write_tar(tmp_path / "other/s-000.tar", members_of(make_samples(20, 100)))
    cs.import_tars(other, "data", append=True)
    assert list(cs.open("data")) == samples + make_samples(20, 100)
    assert [Path(p).read_bytes() for p in cs.restore_tars(cs.open("data"), "back").paths] == [
        p.read_bytes() for p in (*paths, other)
    ]
    paths[0].write_bytes(paths[0].read_bytes().replace(b"caption", b"CAPTION"))
    with pytest.raises(cs.DatasetExistsError, match="has changed"):
        cs.import_tars(paths[:2], "data")


@pytest.mark.parametrize("meanwhile", ["nothing", "a changed source", "gc"])
def test_an_interrupted_import_redoes_only_unfinished_work(tmp_path, monkeypatch, meanwhile):
    paths, samples = write_shards(tmp_path / "in", 8, 5)
    cs.import_tars(paths[0], url := tmp_path / "data")
    read, opener = [], unpacking.open_shard

    def open_shard(shard, *arguments):
        if shard.name == "s-005.tar" and "stop" not in read:
            read[:] = ["stop"]
            raise KeyboardInterrupt
        read.append(shard.name[4])
        return opener(shard, *arguments)

    monkeypatch.setattr(unpacking, "open_shard", open_shard)
    monkeypatch.setattr(units, "_RECEIPT_SECONDS", 0)
    with pytest.raises(KeyboardInterrupt):
        cs.import_tars(paths, url, workers=1, append=True)
    if meanwhile == "gc":
        cs.gc(url, older_than=NOW)
    elif meanwhile == "a changed source":
        samples[10]["cls"] = b"9"
        write_tar(paths[2], members_of(samples[10:15]))
    report = cs.import_tars(paths, url, workers=3, append=True)
    assert (
        "".join(sorted(read[1:]))
        == {"nothing": "567", "a changed source": "2567", "gc": "1234567"}[meanwhile]
    )
    assert report.resumed == 8 - len(read)
    assert list(cs.open(url)) == samples
    assert meanwhile != "nothing" or not (url / "imports").exists()


def test_the_same_import_may_run_twice_at_once(shards):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: cs.import_tars("in", "data"), range(4)))
    assert (list(cs.open("data")), cs.open("data").version, cs.verify("data").ok) == (shards[1], 1, True)


def test_worker_processes_need_no_main_guard(shards, tmp_path):
    (tmp_path / "script.py").write_text(
        "import chunkstore\nfrom chunkstore.ingest import tars\ntars._PROCESSES_FROM = 0\n"
        f"print(chunkstore.import_tars({str(tmp_path / 'in')!r}, {str(tmp_path / 'data')!r}, "
        "workers=3).samples)"
    )
    assert (
        run_python(
            "import runpy, sys; runpy.run_path(sys.argv[1], run_name='__main__')", tmp_path / "script.py"
        ).stdout
        == "60\n"
    )
    assert list(cs.open("data")) == shards[1]


class PicklingPool(ThreadPoolExecutor):
    """Its tasks travel as they would to a cluster, but see this process's patches."""

    def submit(self, function):
        return super().submit(lambda: pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(function))())))


def test_a_big_key_index_is_built_in_parts_and_rounds(tmp_path, monkeypatch):
    for module, name, value in (
        (key_runs, "BUCKET_ENTRIES", 16), (key_runs, "PART_BUCKETS", 4), (thresholds, "KEY_FAN_IN", 3),
        (thresholds, "DRAFT_KEYS", 10), (workers, "_CLUSTER_TASKS", 10),
        (thresholds, "KEYS_IN_MEMORY", 400),
    ):  # fmt: skip
        monkeypatch.setattr(module, name, value)
    rounds, merge_round = [], key_merging._merge_round

    def counting(uploader, groups, map_tasks):
        rounds.append(list(map(len, groups)))
        return merge_round(uploader, groups, map_tasks)

    monkeypatch.setattr(key_merging, "_merge_round", counting)
    paths, samples = write_shards(tmp_path / "in", 10, 50)
    with PicklingPool(2) as pool:
        assert cs.import_tars([*paths, paths[0]], url := tmp_path / "data", executor=pool).duplicates == 50
    assert [sizes for sizes in rounds if sizes != [1]] == [[3, 3, 3, 1], [3, 1], [2]]
    assert len(list((url / "keys").iterdir())) == 9
    assert cs.open(url).take([s["__key__"] for s in samples[50:]]) == samples[50:]
    assert cs.open(url).indices_of("000007") == [7, 507]
    assert cs.gc(url, older_than=NOW).objects_freed == 0


@pytest.mark.parametrize(
    "options",
    [
        {"on_error": "ignore"},
        {"workers": 0},
        {"chunk_size": 0},
        {"compression": "gzip"},
        {"fields": []},
        {"executor": 2},
    ],
)
def test_wrong_options_are_refused_at_once(shards, options):
    with pytest.raises(cs.UsageError, match=next(iter(options))):
        cs.import_tars("in", "data", **options)


def test_restore_refuses_only_changed_shards_and_names_a_version(shards, tmp_path):
    paths, _ = shards
    cs.import_tars("in", "data")
    with cs.edit("data") as writer:
        writer.add_field("score", range(60))
        writer.update("000021", {"cls": b"2"})
    cs.compact("data")
    with pytest.raises(cs.ChunkstoreError, match=r"s-001\.tar cannot be restored.*version=1"):
        cs.restore_tars(cs.open("data"), "back")
    assert sorted(os.listdir("back")) == ["s-000.tar", "s-002.tar"]
    cs.restore_tars(cs.open("data", version=1), "back")
    assert stored_bytes("back") == stored_bytes("in")
    assert len(cs.restore_tars(cs.open("data")[40:], "part").paths) == 1
    (tmp_path / "back/s-000.tar").write_bytes(b"mine")
    with pytest.raises(cs.DatasetExistsError):
        cs.restore_tars(cs.open("data", version=1), "back")
    assert [s["__url__"] for s in cs.open("data").with_source().take([0, 59])] == [
        paths[0].name,
        paths[2].name,
    ]


def test_shards_that_would_restore_to_one_name_are_kept_apart(tmp_path):
    (tmp_path / "a.tar").write_bytes(first := tar_bytes([("a.x", b"1")]))
    (tmp_path / "a.tar.gz").write_bytes(gzip.compress(second := tar_bytes([("b.x", b"2")])))
    cs.restore_tars(imported(tmp_path), tmp_path / "back")
    assert [(tmp_path / "back" / name).read_bytes() for name in ("a.tar", "2/a.tar")] == [first, second]
