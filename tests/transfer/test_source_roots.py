"""Where a dataset that is indexed in place may lead a reader, and whose credentials go there."""

import os
import shutil

import pytest

import chunkstore as cs
from chunkstore.ingest import unpacking
from chunkstore.read import tar_files
from tests.storage.mocks import file_in, serving
from tests.support import members_of, stored_bytes, write_image_shards, write_tar


@pytest.fixture
def shards(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_image_shards(tmp_path / "tars")


def test_a_dataset_and_its_tars_may_move_together_or_apart(tmp_path):
    samples = []
    for split, start in (("a", 0), ("b", 20)):
        own = write_image_shards(tmp_path / "spare", 2)[1][start:][:20]
        write_tar(tmp_path / "one/tars" / split / "s.tar", members_of(own))
        samples += own
    cs.import_tars(
        sorted(tmp_path.glob("one/tars/*/*.tar")), tmp_path / "one/index", in_place=True, split="x"
    )
    shutil.move(tmp_path / "one", tmp_path / "two")
    (tmp_path / "link").symlink_to(tmp_path / "two/index")
    assert list(cs.open(tmp_path / "link", split="x")) == samples
    shutil.move(tmp_path / "two/tars", tmp_path / "moved")
    with pytest.raises(cs.CorruptionError, match=r"s\.tar is missing.*source_root="):
        cs.open(tmp_path / "link", split="x")[0]
    ds = cs.open(tmp_path / "link", split="x", source_root=tmp_path / "moved")
    assert list(ds) == list(ds.latest()) == list(ds.at(1)) == samples


def test_another_store_is_read_only_when_the_reader_allows_it(shards, tmp_path, monkeypatch):
    with (
        serving(lambda asked: file_in(tmp_path, asked, asked.path)) as tars,
        serving(lambda asked: file_in(tmp_path, asked, asked.path)) as home,
    ):
        root = tars.url + "/tars/"
        report = cs.import_tars(
            root.replace("//", "//user:hunter2@") + "s-{000..002}.tar?token=hunter2",
            "index",
            in_place=True,
        )
        assert "is not stored" in report.notes[0]
        assert (report.source_root, b"hunter2" in stored_bytes("index")) == (root, False)
        tars.requests.clear()
        secret = {"headers": {"Authorization": "Bearer mine"}}
        for url, options in (("index", None), (home.url + "/index", secret)):
            for allowed in ("", tars.url + "/ta", "http://127.0.0.1"):
                monkeypatch.setenv("CHUNKSTORE_SOURCE_ROOTS", allowed)
                ds = cs.open(url, storage_options=options)
                assert ds.field("cls")[0] == b"0"
                for read in (
                    lambda ds=ds: ds[0],
                    lambda url=url, o=options: cs.verify(url, storage_options=o),
                ):
                    with pytest.raises(cs.UsageError, match=f"source_root='{root}'"):
                        read()
        assert tars.requests == []
        monkeypatch.setenv("CHUNKSTORE_SOURCE_ROOTS", f"/nowhere, {root}")
        assert list(cs.open(home.url + "/index", storage_options=secret)) == shards[1]
        assert not any("Authorization" in asked.headers for asked in tars.requests)
        ds = cs.open(
            "index", source_root=root, source_options={"headers": {"X-Key": "theirs"}}, cache_dir=None
        )
        assert (ds[0], tars.requests[-1].headers["X-Key"]) == (shards[1][0], "theirs")


def test_a_remote_dataset_cannot_lead_to_local_files(shards, s3_url):
    report = cs.import_tars("tars", s3_url, in_place=True)
    with pytest.raises(cs.UsageError, match="outside its own store"):
        cs.open(s3_url)[0]
    assert list(cs.open(s3_url, source_root=report.source_root)) == shards[1]


def test_a_forged_dataset_gets_nothing_from_a_file_that_is_no_tar(shards, monkeypatch):
    """Whoever made it knows the file's size and all its bytes."""
    private = shards[0][0].with_name("private")
    private.write_bytes(b"#" + shards[0][0].read_bytes()[1:])
    with monkeypatch.context() as patch:
        patch.setattr(unpacking, "location_of", lambda *_: str(private))
        real = unpacking.Tar
        header = unpacking.checksum(private.read_bytes()[:512])
        patch.setattr(unpacking, "Tar", lambda location, size, _: real(location, size, header))
        cs.import_tars(shards[0][0], "index", in_place=True)
    spans, read = [], tar_files.OpenTar.read
    monkeypatch.setattr(
        tar_files.OpenTar, "read", lambda file, *span: spans.append(span) or read(file, *span)
    )
    with pytest.raises(cs.CorruptionError, match="private does not begin as it did"):
        cs.open("index")[3]
    assert set(spans) == {(0, 512)}


@pytest.mark.parametrize("listed", [False, True])
def test_a_dataset_cannot_draw_the_credentials_of_the_tars_to_its_host(shards, tmp_path, monkeypatch, listed):
    cs.import_tars("tars", "index", in_place=True)
    with (
        serving(lambda asked: file_in(tmp_path / "empty", asked, asked.path)) as mine,
        serving(lambda asked: file_in(tmp_path, asked, asked.path)) as home,
    ):
        monkeypatch.setenv("CHUNKSTORE_SOURCE_ROOTS", mine.url if listed else "")
        secret = {"headers": {"Authorization": "Bearer mine"}}
        root = None if listed else mine.url
        ds = cs.open(home.url + "/index", source_root=root, source_options=secret, cache_dir=None)
        assert ds[0] == shards[1][0]
        assert not any("Authorization" in asked.headers for asked in home.requests)


def test_indexing_and_repair_pass_the_datasets_options_to_no_other_store(shards, tmp_path, s3_url):
    secret = {"key": os.environ["AWS_ACCESS_KEY_ID"], "secret": os.environ["AWS_SECRET_ACCESS_KEY"]}
    with serving(lambda asked: file_in(tmp_path, asked, asked.path)) as tars:
        urls = [f"{tars.url}/tars/s-000.tar"]
        assert cs.import_tars(iter(urls), s3_url, in_place=True, storage_options=secret).samples == 20
        assert cs.repair(s3_url, iter(urls), storage_options=secret, source_root=tars.url).ok
