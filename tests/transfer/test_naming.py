"""The ways that people name shards, and what they give in place of one."""

import json
import ntpath
import warnings
from pathlib import Path

import pytest

import chunkstore as cs
from chunkstore.storage import paths, patterns
from tests.support import files_at, write_tar


@pytest.fixture(autouse=True)
def shards(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in [*(f"part_{n}" for n in range(13)), "val_0", "val_2"]:
        write_tar(tmp_path / f"in/{name}.tar", [(f"{name}.txt", b"x")])


def ids(source, **options):
    store = cs.MemoryStorage()
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        cs.import_tars(source, store, workers=1, **options)
    ids.told = [str(one.message) for one in told]
    return list(cs.open(store).keys())


def parts(*numbers):
    return [f"part_{n}" for n in numbers]


def test_a_range_may_be_in_square_brackets():
    assert ids("in/part_[0..12].tar") == ids("in/part_[0-12].tar") == parts(*range(13))
    assert ids("in/part_[0-2].tar") == ids("in/part_[012].tar") == parts(0, 1, 2)


@pytest.mark.parametrize(
    "numbers", ["0:12", "0:5", "1,2,10", "0...12", "0..12..2", "0\u201312", " 0..12 ", "0 - 12", "0-9,10-12"]
)
def test_other_notations_in_brackets_do_not_lose_shards(numbers):
    with pytest.raises(cs.UsageError, match=r"just one character.*\{0\.\.12\}"):
        ids(f"in/part_[{numbers}].tar")


def test_a_set_of_digits_may_have_commas_and_several_ranges():
    assert (
        ids("in/part_[1-2,5].tar")
        == ids("in/part_[1, 2, 5].tar")
        == ids("in/part_[1-25-5].tar")
        == parts(1, 2, 5)
    )


@pytest.mark.parametrize("folder", ["in[2019-2020]", "in[1,10]"])
def test_a_folder_may_have_numbers_in_brackets_in_its_name(folder):
    Path("in").rename(folder)
    assert ids(f"{folder}/val*.tar") == ids(f"{folder}/val_{{0,2}}.tar") == ["val_0", "val_2"]


@pytest.mark.parametrize(
    ("taken", "left"),
    [("a.tar", "train/b.tar"), ("train/a.tar", "val/en/b.tar"), ("data/train/a.tar", "val/b.tar")],
)
def test_shards_that_a_folder_s_import_leaves_out_are_named(tmp_path, taken, left):
    write_tar(tmp_path / "tree" / taken, [("a.txt", b"x")])
    (tmp_path / "tree/docs").mkdir()
    with warnings.catch_warnings(action="error"):
        cs.import_tars("tree", "first", workers=1)
    write_tar(tmp_path / "tree" / left, [("b.txt", b"x")])
    with pytest.raises(cs.ShardError, match=f"other folders, such as .*{left}"):
        cs.import_tars("tree/", "second", workers=1)
    assert cs.import_tars("tree/**/*.tar", "second", workers=1).samples == 2


def test_only_another_ending_may_match_nothing():
    assert ids("in/val*.{tar,tgz}") == ["val_0", "val_2"]
    for pattern in ("in/{val,test}_*.tar", "in/{part,test}_{0..1}.tar"):
        with pytest.raises(cs.ShardError, match=r"test_.\.tar does not exist"):
            ids(pattern)
    with pytest.warns(UserWarning, match="test_0.tar"):
        assert cs.import_tars("in/{part,test}_{0..1}.tar", "some", on_error="skip").shards == 2
    Path("in/part_1.tar").rename("in/part_1.tgz")
    assert ids("in/part_{0..2}.{tar,tgz}") == parts(0, 1, 2)


@pytest.mark.parametrize(
    "pattern",
    ["{part,val}_{0..2}.tar", "val_{0..2}*", "val_[0..2].tar", "val_{0,1}.tar", "val_{0..2}.{tar,tgz}"],
)
def test_a_range_must_be_whole(pattern):
    with pytest.raises(cs.ShardError, match=r"val_1.* does not exist"):
        ids(f"in/{pattern}")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("in/list.txt", '# shards\r\n part_2.tar \r\n\r\n"part_{0..1}.tar"'),
        ("in/urls", "in/part_2.tar\nin/part_0.tar\nin/part_1.tar\n"),
        ("list.json", json.dumps([f"in/part_{n}.tar" for n in (2, 0, 1)])),
        ("in/sizes.json", json.dumps({f"part_{n}.tar": 1 for n in (2, 0, 1)})),
        (
            "shardindex.json",
            json.dumps({"base": "in", "shardlist": [{"url": f"part_{n}.tar"} for n in (2, 0, 1)]}),
        ),
    ],
)
def test_a_file_may_list_shards(name, text, encoding):
    Path(name).write_bytes(text.encode(encoding))
    assert (ids(name), ids.told) == (parts(2, 0, 1), [])


def test_an_exported_index_is_read_and_its_counts_are_checked():
    cs.import_tars("in/val*", "data")
    cs.export_tars(cs.open("data"), "out/%d.tar", max_count=1, sidecars=["wids"])
    assert ids("out/shardindex.json") == ["val_0", "val_2"]
    write_tar(Path("out/0.tar"), [("a.x", b""), ("b.x", b"")])
    with pytest.raises(cs.ShardError, match="promises 2"):
        ids("out/shardindex.json")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", b"in/val_0.tar\n pipe:touch ran", "pipe: command"),
        ("a.json", b'["in/val_0.tar::pipe:touch ran"]', "pipe: command"),
        ("a.json", b'["in/val_0.tar",]', "valid JSON"),
        ("a.json", b'{"a": "b"}', "not a list of shards"),
        ("a.txt", b"in/val_0.tar\nin/val_1.tar", "val_1.tar does not exist"),
        ("a.txt", b"Dear reader", "read as a list"),
        ("a.ds.yml", b"datasets: []", "mix file"),
        ("a.7z", b"7z\xbc\xaf\x27\x1c\0\4" + bytes(600), "7z archive"),
        ("a.rar", b"Rar!\x1a\x07\0", "RAR archive"),
        ("a.parquet", b"PAR1\x15\0", "import_tables makes a sample of each row"),
        ("download", b"<html>", "HTML"),
    ],
)
def test_what_is_not_a_shard_is_named(name, content, cause):
    Path(name).write_bytes(content)
    with pytest.raises(cs.ShardError, match=cause):
        ids(name)
    assert not Path("ran").exists()


@pytest.mark.parametrize("chain", ["", "zip://a.tar::", "tar://a.tar::file://"])
def test_a_remote_list_cannot_name_a_local_file(tmp_path, chain):
    url = f"memory://{tmp_path.name}/list.txt"
    files_at(url).write_bytes(url, chain.encode() + bytes(tmp_path / "in/val_0.tar"))
    with pytest.raises(cs.ShardError, match="this machine"):
        ids(url)


def test_a_file_url_may_have_one_slash(tmp_path):
    assert ids(f"file:{tmp_path}/in/val_0.tar") == ids(f"file:{tmp_path}/in/v*0.tar") == ["val_0"]


def test_a_dataset_needs_no_import():
    cs.import_tars("in/val*", "data")
    for call in (cs.import_tars, cs.import_folder):
        with pytest.raises(cs.ShardError, match="is a chunkstore dataset"):
            call("data", "other")


def test_variables_are_those_of_webdataset(monkeypatch):
    monkeypatch.setenv("WDS_DATA", "in")
    assert ids("${DATA}/part_{0..1}.tar") == ids("pipe:cat ${DATA}/part_{0..1}.tar") == parts(0, 1)
    with pytest.raises(cs.UsageError, match="WDS_HOME"):
        ids("${HOME}/a.tar")


@pytest.mark.parametrize("source", ["in", "in/*.tar", "in/part_{0..1}.tar"])
def test_tables_beside_shards_get_one_line(source):
    for number in range(2):
        Path(f"in/part_{number}.parquet").write_bytes(b"PAR1")
    [line] = cs.import_tars(source, "data").notes
    assert "part_0.parquet" in line and "chunkstore join URL TABLE --on" in line


def test_windows_paths_are_taken_apart_at_either_slash(monkeypatch):
    monkeypatch.setattr(paths, "_system_paths", ntpath)
    disk = {"C:\\": {"shards": True}, "C:\\shards": {"10.tar": False, "2.tar": False, "a.txt": False}}
    for pattern in (r"C:\shards\*.tar", r"C:\*\*.tar", "C:/shards/*.tar", r"C:\**\*.tar"):
        found = patterns.glob(pattern, lambda folder: disk[ntpath.normpath(folder)])
        assert list(map(ntpath.normpath, found)) == [r"C:\shards\2.tar", r"C:\shards\10.tar"]
    assert paths.split(r"C:\out\a.tar") == (r"C:\out", "a.tar")
    assert paths.join(r"C:\out", "x/a.tar") == r"C:\out\x\a.tar"
    assert paths.join("s3://bucket", "x", "a.tar") == "s3://bucket/x/a.tar"
    assert (paths.is_relative(r"D:\data"), paths.is_relative(r"data\a.tar")) == (False, True)
