"""Every provider passes the one suite."""

import collections
import os
from datetime import timedelta

import fsspec
import pytest
from fsspec.implementations.local import LocalFileSystem

import chunkstore as cs
from chunkstore.storage.place import Place
from chunkstore.storage.prefixed import child
from chunkstore.storage.resolve import place_of, resolve
from chunkstore.testing import StorageSuite
from tests.storage.mocks import ODD_NAMES, SAMPLES, file_in, serving
from tests.support import NOW, build, files_at, write_shards


class TestLocal(StorageSuite):
    @pytest.fixture
    def storage(self, tmp_path):
        return resolve(tmp_path / "store")


class TestMemory(StorageSuite):
    @pytest.fixture
    def storage(self):
        return cs.MemoryStorage()


class TestDict(StorageSuite):
    @pytest.fixture
    def storage(self):
        return resolve({})


class TestShuffledListings(StorageSuite):
    @pytest.fixture
    def storage(self, fake_s3):
        fake_s3.shuffles = True
        return resolve("s3://bucket/data")


class TestPrefixed(StorageSuite):
    @pytest.fixture
    def storage(self):
        return child(cs.MemoryStorage(), "some/folder/")


class TestS3(StorageSuite):
    @pytest.fixture
    def url(self, s3_url, s3_server, request):
        if s3_server.kind != "minio" and "racing" in request.node.name:
            pytest.skip("moto's conditional write is not atomic")
        return s3_url

    @pytest.fixture
    def storage(self, url):
        return resolve(url)


class TestClouds(StorageSuite):
    @pytest.fixture
    def storage(self, cloud):
        return resolve(cloud.url, cloud.options)


class PlainFiles(LocalFileSystem):
    protocol = "plain"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(str(path).removeprefix("plain://"))


class TestOtherFsspec(StorageSuite):
    exclusive_create = False

    @pytest.fixture
    def storage(self, tmp_path):
        fsspec.register_implementation("plain", PlainFiles, clobber=True)
        return resolve(f"plain://{tmp_path}/store")


@pytest.mark.parametrize("name", ["../a", "/a", "a//b", "a/./b", "", "a\0"])
def test_no_name_reaches_outside_the_root(tmp_path, name):
    with pytest.raises(cs.UsageError):
        resolve(tmp_path / "store").put(name, b"x")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("url", "words"), [("", "empty"), (7, "int"), ("s3:/bucket/a", "lost a slash"), ("nosuch://a", "nosuch")]
)
def test_a_wrong_location_is_named(url, words):
    with pytest.raises(cs.UsageError, match=words):
        cs.open(url)


@pytest.mark.parametrize("kind", [dict, collections.UserDict])
def test_a_mapping_keeps_a_dataset(tmp_path, kind):
    objects = kind()
    _, samples = write_shards(tmp_path)
    cs.import_tars(tmp_path, objects)
    assert {(type(name), type(data)) for name, data in objects.items()} == {(str, bytes)}
    objects[7] = objects["mine"] = None
    with cs.edit(objects) as writer:
        writer.delete(range(50))
    cs.compact(objects)
    assert not cs.gc(objects, older_than=timedelta(hours=1)).expired_versions
    assert cs.gc(objects, older_than=NOW).expired_versions
    assert list(cs.open(kind(objects))) == samples[50:]
    assert cs.verify(objects).ok
    assert objects[7] is objects["mine"] is None
    assert list(build(kind(), SAMPLES[:2])) == SAMPLES[:2]
    with pytest.raises(cs.DatasetNotFoundError):
        cs.open(kind())


@pytest.mark.parametrize("kind", ["local", "s3", "http", "fsspec", "memory"])
def test_ranges_of_a_foreign_file_are_read_whatever_its_name(tmp_path, request, kind):
    fsspec.register_implementation("plain", PlainFiles, clobber=True)
    with serving(lambda asked: file_in(tmp_path, asked, asked.path)) as site:
        folder = {"fsspec": f"plain://{tmp_path}/in", "memory": f"memory://{tmp_path.name}"}.get(
            kind, f"{tmp_path}/in"
        )
        if kind == "s3":
            folder = request.getfixturevalue("s3_url")
        for name in ODD_NAMES:
            files_at(folder).write_bytes(f"{folder}/{name}", b"01" + name.encode())
        storage = resolve(f"{site.url}/in?token=a%2Fb" if kind == "http" else folder)
        for _ in range(2):
            found = storage.read_ranges([*((name, 2, 99) for name in ODD_NAMES), ("none.tar", 0, 1)])
            assert list(found) == [*(name.encode() for name in ODD_NAMES), None]
    assert all(asked.target.endswith("?token=a%2Fb") for asked in site.requests)
    assert storage.mappable_path("no#1.tar") in (None, f"{tmp_path}/in/no#1.tar")


@pytest.mark.parametrize("start", ["", "plain://"])
def test_only_the_leftovers_of_the_named_files_are_removed(tmp_path, start):
    fsspec.register_implementation("plain", PlainFiles, clobber=True)
    urls = [f"{start}{tmp_path}/{name}" for name in ("a.tar", "é" * 120, "b.tar")]
    files = files_at(urls[0])
    for url in urls:
        files.write(url)
    (tmp_path / "a.tar.mine.tmp").touch()
    files.remove_leftovers([*urls[:2], f"{start}{tmp_path}/none/a.tar"])
    assert sorted(name[:6] for name in os.listdir(tmp_path)) == ["a.tar.", "b.tar."]
    assert (tmp_path / "a.tar.mine.tmp").exists()


def test_a_store_s_address_leads_back_to_it(tmp_path):
    options = {"retry_seconds": 3}
    for url in (str(tmp_path), "s3://bucket/a", "http://127.0.0.1:9/a?token=1"):
        storage = child(child(resolve(url, options), "b/"), "c/")
        assert place_of(storage) == (Place.of(url), "b/c/")
        assert place_of(storage)[0].options == (options if "://" in url else {})
    assert place_of(resolve("memory://a")) is place_of(resolve({})) is None
