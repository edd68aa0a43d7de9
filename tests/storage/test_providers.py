"""Every provider passes the one suite."""

import fsspec
import pytest
from fsspec.implementations.local import LocalFileSystem

import chunkstore as cs
from chunkstore.storage.fsspec import FsspecStorage
from chunkstore.storage.prefixed import child
from chunkstore.storage.resolve import resolve
from chunkstore.testing import StorageSuite


class TestLocal(StorageSuite):
    @pytest.fixture
    def storage(self, tmp_path):
        return resolve(tmp_path / "store")


class TestMemory(StorageSuite):
    @pytest.fixture
    def storage(self):
        return cs.MemoryStorage()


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


class TestS3ThroughFsspec(TestS3):
    @pytest.fixture
    def storage(self, url, s3_server):
        return FsspecStorage(url, {"endpoint_url": s3_server.endpoint})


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
