"""The other stores of fsspec, each with a habit of its own."""

import asyncio
import os
import sys
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest
from fsspec.implementations.local import LocalFileSystem
from fsspec.spec import AbstractBufferedFile, AbstractFileSystem

import chunkstore as cs
from chunkstore.storage.resolve import resolve
from chunkstore.storage.urls import redact
from tests.storage.mocks import SAMPLES, file_in, serving
from tests.support import NOW, build, run_python, write_shards


@pytest.fixture
def register(monkeypatch):
    """Has a class serve a scheme, for this test."""
    registry = sys.modules["fsspec.registry"]._registry
    return lambda scheme, kind: monkeypatch.setitem(registry, scheme, kind)


class OverLocalFiles(AbstractFileSystem):
    """A remote store as most are written: it lists, and its files fetch ranges."""

    cachable = False

    @classmethod
    def _strip_protocol(cls, path):
        return path.rpartition("://")[2].rstrip("/")

    def ls(self, path, detail=True, **options):
        return LocalFileSystem().ls(path, detail=detail)

    def info(self, path, **options):
        return LocalFileSystem().info(path)

    def _open(self, path, mode="rb", block_size=None, autocommit=True, cache_options=None):
        system = self

        class File(AbstractBufferedFile):
            def _fetch_range(self, start, end):
                return system.fetch(path, start, end)

        return File(self, path, mode)

    def fetch(self, path, start, end):
        return LocalFileSystem().cat_file(path, start, end)


def test_a_hub_gives_the_ranges_alone_side_by_side(tmp_path, register):
    class Hub(OverLocalFiles):
        def fetch(self, path, start, end):
            fetched.append(end - start)
            together.wait(10)
            return super().fetch(path, start, end)

    fetched = []
    together = threading.Barrier(4)
    register("hf", Hub)
    (tmp_path / "a").write_bytes(bytes(range(256)) * 4000)
    found = resolve(f"hf://{tmp_path}").read_ranges([("a", 256 * n, 256 * n + 3) for n in range(4)])
    assert (found, fetched) == ([b"\0\1\2"] * 4, [3] * 4)


def test_an_emptied_object_is_reported_whatever_the_store_raises(tmp_path, register):
    class Cloud(OverLocalFiles):
        def cat_file(self, path, start=None, end=None):
            if end is not None and start >= os.path.getsize(path):
                raise Exception("Request range not satisfiable, 416")
            return self.fetch(path, start, end)

    register("cloud", Cloud)
    build(tmp_path, SAMPLES)
    chunk = max((path for path in tmp_path.rglob("*") if path.is_file()), key=os.path.getsize)
    chunk.write_bytes(b"")
    assert not cs.verify(f"cloud://{tmp_path}").ok


def test_a_rename_that_leaves_an_empty_file_is_an_error(tmp_path, register):
    class Pending(LocalFileSystem):
        protocol = "pending"
        _strip_protocol = OverLocalFiles._strip_protocol

        def mv(self, source, target):
            self.touch(target)
            self.rm_file(source)

    register("pending", Pending)
    with pytest.raises(cs.StorageError, match="not whole"):
        cs.export_tars(build({}, SAMPLES[:2]), f"pending://{tmp_path}/a.tar")
    with pytest.raises(cs.StorageError, match="not whole"):
        resolve(f"pending://{tmp_path}").put("a", b"x")


def test_a_container_is_no_secret(monkeypatch):
    pytest.importorskip("adlfs")
    monkeypatch.delenv("AZURE_STORAGE_CONNECTION_STRING")
    url = "abfs://container@account.dfs.core.windows.net/data"
    assert str(resolve(url)) == redact(url) == url
    assert redact("abfs://me:hunter2@account/data") == "abfs://account/data"
    assert redact("sftp://me@host/data") == "sftp://host/data"


def test_shards_and_datasets_are_read_from_a_zip(tmp_path):
    (shard,), samples = write_shards(tmp_path, 1)
    build(tmp_path / "data", samples)
    with zipfile.ZipFile(tmp_path / "z.zip", "w") as archive:
        archive.write(shard, "a.tar")
        for path in (tmp_path / "data").rglob("*"):
            archive.write(path, path.relative_to(tmp_path))
            archive.write(path, path.relative_to(tmp_path / "data"))
    cs.import_tars(f"zip://a.tar::{tmp_path}/z.zip", tmp_path / "imported")
    for url in (tmp_path / "imported", f"zip://data::{tmp_path}/z.zip", f"zip://::{tmp_path}/z.zip"):
        assert list(cs.open(url)) == samples
        assert len(cs.history(url)) == 1


@pytest.mark.parametrize("header", ["X-Api-Key", "Authorization"])
def test_the_headers_of_a_web_link_in_a_chain_follow_no_redirect(tmp_path, header):
    with zipfile.ZipFile(tmp_path / "z.zip", "w") as archive:
        archive.writestr("a", b"right")
    with (
        serving(lambda request: file_in(tmp_path, request, request.path)) as other,
        serving(lambda request: (302, {"Location": other.url + request.path}, b"")) as site,
    ):
        url = f"zip://::{site.url}/z.zip"
        options = {"http": {"headers": {header: "hunter2"}}}
        if header == "Authorization":
            assert resolve(url, options).read("a") == b"right"
        else:
            with pytest.raises(cs.StorageError, match="would get your headers"):
                resolve(url, options).read("a")
    assert not any("hunter2" in str(request.headers) for request in other.requests)


@pytest.fixture
def sftp(tmp_path):
    """The URL of `tmp_path` on a real SFTP server, and the options for it."""
    asyncssh = pytest.importorskip("asyncssh")
    pytest.importorskip("paramiko")

    class Server(asyncssh.SSHServer):
        def password_auth_supported(self):
            return True

        def validate_password(self, username, password):
            return password == "dummy"

    async def listen():
        return await asyncssh.listen(
            "127.0.0.1",
            0,
            server_factory=Server,
            server_host_keys=[asyncssh.generate_private_key("ssh-ed25519")],
            sftp_factory=lambda channel: asyncssh.SFTPServer(channel, chroot=os.fsencode(tmp_path)),
        )

    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    server = asyncio.run_coroutine_threadsafe(listen(), loop).result()
    yield f"sftp://me:dummy@127.0.0.1:{server.get_port()}", {"look_for_keys": False, "allow_agent": False}
    loop.call_soon_threadsafe(server.close)


@pytest.mark.slow
def test_sftp_serves_the_main_job_from_many_threads(sftp, tmp_path):
    url, options = sftp
    _, samples = write_shards(tmp_path / "in", 3)
    cs.import_tars(f"{url}/in/s-*.tar", f"{url}/data", storage_options=options, single_writer=True)
    with cs.edit(f"{url}/data", storage_options=options, single_writer=True) as writer:
        writer.delete(samples.pop()["__key__"])
    cs.gc(f"{url}/data", older_than=NOW, storage_options=options, single_writer=True)
    ds = cs.open(f"{url}/data", storage_options=options, cache_dir=None)
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(ds.__getitem__, range(len(ds)))) == samples
    cs.export_tars(ds, f"{url}/out/%d.tar", max_count=30, storage_options=options)
    assert sorted(os.listdir(tmp_path / "out")) == ["0.tar", "1.tar"]
    assert cs.verify(f"{url}/data", storage_options=options).ok
    assert "dummy" not in ds.url


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="it needs fork")
def test_a_forked_child_leaves_its_parent_s_sftp_session_alone(sftp, tmp_path):
    url, options = sftp
    build(tmp_path / "data", SAMPLES[:4])
    code = f"""
import gc, os, chunkstore
ds = chunkstore.open("{url}/data", cache_dir=None, storage_options={options})
if not os.fork():
    right = ds[1]["__key__"] == "k1"
    gc.collect()
    os._exit(not right)
print(os.wait()[1], ds[3]["__key__"])"""
    assert run_python(code).stdout == "0 k3\n"
