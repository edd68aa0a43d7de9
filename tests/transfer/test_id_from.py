"""An import that takes its ids from the samples' values."""

import json
import tarfile

import pytest

import chunkstore as cs
from tests.support import read_with_webdataset, write_tar


def members(number, padding=0):
    document = {"uid": f"u{number}", "deep": {"n": number}, "padding": "x" * padding}
    return [
        (f"{number}.jpg", bytes([number]) * 5000),
        (f"{number}.meta.json", json.dumps(document).encode()),
        (f"{number}.id", b"00%d\r\n" % number),
    ]


@pytest.fixture
def shards(tmp_path):
    by_field = sorted([*members(0), *members(1)], key=lambda member: member[0][1:])
    return [write_tar(tmp_path / "in/a.tar", by_field), write_tar(tmp_path / "in/b.tar", members(2))]


@pytest.mark.parametrize(
    ("options", "ids"),
    [
        ({"id_from": "meta.json.uid"}, ["u0", "u1", "u2"]),
        ({"id_from": "meta.json.deep.n", "in_place": True}, ["0", "1", "2"]),
        ({"id_from": "id"}, ["000", "001", "002"]),
        ({"id_from": "meta.json.uid", "on_duplicate": "prefix"}, ["a.tar/u0", "a.tar/u1", "b.tar/u2"]),
    ],
)
def test_ids_come_from_values_and_the_shards_still_come_back(shards, tmp_path, options, ids):
    cs.import_tars(shards, tmp_path / "data", **options)
    ds = cs.open(tmp_path / "data")
    assert list(ds.keys()) == ids
    assert ds[ids[1]]["jpg"] == b"\1" * 5000
    cs.restore_tars(ds, tmp_path / "back")
    assert all((tmp_path / "back" / shard.name).read_bytes() == shard.read_bytes() for shard in shards)
    assert cs.import_tars(shards, tmp_path / "data", **options).unchanged
    for other in (None, "meta.json.padding"):
        with pytest.raises(cs.DatasetExistsError, match="other options"):
            cs.import_tars(shards, tmp_path / "data", **options | {"id_from": other})


def test_the_field_may_be_left_out_and_exports_have_the_new_ids(shards, tmp_path):
    cs.import_tars(shards, tmp_path / "data", id_from="meta.json.uid", fields=["jpg"])
    paths = cs.export_tars(cs.open(tmp_path / "data"), tmp_path / "%d.tar").paths
    assert read_with_webdataset(paths) == [{"__key__": f"u{n}", "jpg": bytes([n]) * 5000} for n in range(3)]


def test_the_value_may_be_huge_or_a_link(tmp_path):
    content = [*members(0, padding=20 << 20), *members(1), ("2.meta.json", tarfile.LNKTYPE, "1.meta.json")]
    shard = write_tar(tmp_path / "a.tar", content)
    assert cs.import_tars(shard, tmp_path / "data", id_from="meta.json.uid").duplicates == 1
    assert list(cs.open(tmp_path / "data").keys()) == ["u0", "u1", "u1"]
    cs.restore_tars(cs.open(tmp_path / "data"), tmp_path / "back")
    assert (tmp_path / "back/a.tar").read_bytes() == shard.read_bytes()


@pytest.mark.parametrize(
    ("member", "cause"),
    [
        (("5.jpg", b""), "it has no meta.json"),
        (("5.meta.json", b"{}"), "it is not there"),
        (("5.meta.json", b"{"), "cannot be read"),
        (("5.meta.json", b'{"uid": 1.5}'), "neither text nor a whole number"),
        (("5.meta.json", b'{"uid": ""}'), "1 to"),
    ],
)
def test_a_sample_with_no_id_is_named(shards, tmp_path, member, cause):
    shards.insert(1, write_tar(tmp_path / "in/bad.tar", [*members(4), member, *members(6)]))
    with pytest.raises(cs.ShardError, match=f"bad.tar gives sample '5' no id from meta.json.uid: .*{cause}"):
        cs.import_tars(shards, tmp_path / "data", id_from="meta.json.uid", workers=1)
    for on_error, kept in (("skip", []), ("salvage", ["u4"])):
        with pytest.warns(UserWarning, match="no id"):
            cs.import_tars(shards, tmp_path / on_error, id_from="meta.json.uid", on_error=on_error, workers=1)
        assert list(cs.open(tmp_path / on_error).keys()) == ["u0", "u1", *kept, "u2"]
        assert cs.verify(tmp_path / on_error).ok


def test_repair_mends_such_ids_from_the_tars(shards, tmp_path):
    cs.import_tars(shards, tmp_path / "data", id_from="meta.json.uid", workers=1)
    (chunk,) = (tmp_path / "data").glob("segments/*/0/0")
    assert chunk.read_bytes() == b"u0u1u2"
    chunk.chmod(0o644)
    chunk.write_bytes(b"u0xxu2")
    assert cs.repair(tmp_path / "data", source=shards).ok
    assert list(cs.open(tmp_path / "data").keys()) == ["u0", "u1", "u2"]
