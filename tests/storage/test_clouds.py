"""Google's store and Azure, through the real gcsfs and adlfs."""

import json
import os
import pickle
import random
import traceback
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest

import chunkstore as cs
from chunkstore.storage import cloud as clouds
from chunkstore.storage.base import publishing
from chunkstore.storage.resolve import resolve
from tests.storage.google_mock import QUANTUM
from tests.storage.mocks import ODD_NAMES, SAMPLES, serving
from tests.support import NOW, files_at, make_samples, run_python, write_image_shards
from tools import azure_server
from tools.s3_server import free_port

FEW = SAMPLES[:6]
LARGE = random.Random(0).randbytes(5 * QUANTUM + 7)


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(clouds, "PART", 2 * QUANTUM)


def write(cloud, samples=FEW):
    with cs.create(cloud.url, storage_options=cloud.options) as writer:
        for sample in samples:
            writer.append(sample)


def append(cloud, sample):
    with cs.edit(cloud.url, storage_options=cloud.options) as writer:
        writer.append(sample)


def read(cloud, **options):
    return list(cs.open(cloud.url, storage_options=cloud.options | options, cache_dir=None))


def is_write(request):
    return request.method in ("PUT", "POST")


def is_conditional(request):
    return "ifGenerationMatch" in request.query or request.headers["If-None-Match"] == "*"


def name_in(request):
    return request.query.get("name", request.path)


def test_shards_are_imported_edited_and_exported_in_a_folder_with_brackets(cloud, tmp_path):
    given = {"storage_options": cloud.options}
    files = files_at(cloud.url, cloud.options)
    paths, samples = write_image_shards(tmp_path, 2)
    for path in paths:
        files.write_bytes(f"{cloud.bucket}/in/{path.name}", path.read_bytes())
    cs.import_tars(f"{cloud.bucket}/in/s-*.tar", cloud.url, **given)
    with cs.edit(cloud.url, **given) as writer:
        writer.delete(samples.pop()["__key__"])
    cs.compact(cloud.url, **given)
    assert cs.gc(cloud.url, older_than=NOW, **given).expired_versions
    assert cs.verify(cloud.url, **given).ok
    cs.export_tars(cs.open(cloud.url, **given), f"{cloud.bucket}/out[1]/%d.tar", max_count=30, **given)
    assert files.children(f"{cloud.bucket}/out[1]") == {"0.tar": False, "1.tar": False}
    assert files.children(cloud.bucket) == {"data": True, "in": True, "out[1]": True}
    cs.import_tars(f"{cloud.bucket}/out[1]/{{0..1}}.tar", tmp_path / "back", source_options=cloud.options)
    assert list(cs.open(tmp_path / "back")) == samples


def test_a_name_is_never_a_pattern_or_a_query(cloud):
    files = files_at(cloud.url, cloud.options)
    names = [*ODD_NAMES, "*.tar", "a#1"]
    for name in names:
        files.write_bytes(f"{cloud.url}/{name}", name.encode())
    files.remove(f"{cloud.url}/*.tar")
    names.remove("*.tar")
    assert [files.read_bytes(f"{cloud.url}/{name}").decode() for name in names] == names
    assert sorted(info.name for info in resolve(cloud.url, cloud.options).list()) == sorted(names)


@pytest.mark.slow
def test_racing_writers_all_commit(cloud):
    samples = make_samples(9)
    write(cloud, samples[:1])
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda sample: append(cloud, sample), samples[1:]))
    assert sorted(read(cloud), key=lambda sample: sample["__key__"]) == samples
    assert len(cs.history(cloud.url, storage_options=cloud.options)) == 9


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="it needs fork")
def test_forked_children_read_and_leave_their_parent_s_client_alone(cloud):
    write(cloud)
    code = """
import gc, json, os, sys, chunkstore
ds = chunkstore.open(sys.argv[1], cache_dir=None, storage_options=json.loads(sys.argv[2]))
ds[0]
if not os.fork():
    right = len(ds[1]["bin"]) == 70_000
    gc.collect()
    sys.exit(not right)
print(os.wait()[1], len(ds[5]["bin"]))"""
    quiet = os.environ | {"PYTHONWARNINGS": "ignore::DeprecationWarning"}
    result = run_python(code, cloud.url, json.dumps(cloud.options), env=quiet)
    assert (result.stdout, result.stderr) == ("0 70000\n", "")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_loader_workers_read(cloud, method):
    torch = pytest.importorskip("torch")
    write(cloud, SAMPLES)
    ds = cs.open(cloud.url, storage_options=cloud.options, cache_dir=None)
    assert ds[0] == SAMPLES[0]
    loader = torch.utils.data.DataLoader(
        ds, batch_size=4, num_workers=2, collate_fn=list, multiprocessing_context=method, timeout=120
    )
    assert [sample for batch in loader for sample in batch] == SAMPLES
    assert ds[7] == SAMPLES[7]


@pytest.mark.parametrize("size", [0, 2 * QUANTUM, 4 * QUANTUM, len(LARGE)])
def test_a_file_is_written_under_its_own_name_and_shows_only_when_whole(cloud, size):
    files, url = files_at(cloud.url, cloud.options), f"{cloud.url}/a.tar"
    files.write_bytes(url, b"old")
    with pytest.raises(KeyboardInterrupt), publishing(files.write(url)) as sink:
        sink.write([LARGE])
        raise KeyboardInterrupt
    with publishing(files.write(url)) as sink:
        sink.write([LARGE[:size]])
        assert files.read_bytes(url) == b"old"
    assert files.read_bytes(url) == LARGE[:size]
    assert all(name_in(request).endswith("/a.tar") for request in filter(is_write, cloud.server.requests))
    assert not any(request.headers["x-ms-copy-source"] for request in cloud.server.requests)


def test_a_part_that_is_refused_fails_the_file(cloud):
    files = files_at(cloud.url, cloud.options)
    cloud.rule = lambda request: cloud.error(400, "Bad") if request.body == LARGE[4 * QUANTUM :] else None
    with pytest.raises(cs.StorageError, match="400 Bad"):
        files.write_bytes(f"{cloud.url}/a.tar", LARGE)
    assert not files.children(cloud.url)


def test_when_each_request_loses_its_first_reply_all_lands_once(cloud):
    seen = set()

    def rule(request):
        key = request.method, request.target, request.headers["Content-Range"]
        if key in seen:
            return None
        seen.add(key)
        cloud.answer(request)
        return cloud.error(503, "ServerBusy")

    cloud.rule = rule
    write(cloud, FEW[:1])
    append(cloud, FEW[1])
    files = files_at(cloud.url, cloud.options)
    files.write_bytes(f"{cloud.url}.tar", LARGE)
    assert read(cloud) == FEW[:2]
    assert files.read_bytes(f"{cloud.url}.tar") == LARGE


def test_a_body_that_is_cut_short_is_fetched_again(cloud):
    def rule(request):
        cloud.rule = lambda request: None
        status, headers, body = cloud.answer(request)
        return status, headers | {"Content-Length": len(body), "Connection": "close"}, body[:-5]

    storage = resolve(cloud.url, cloud.options)
    storage.put("a", LARGE)
    cloud.rule = rule
    assert storage.read("a", 3, 90_000) == LARGE[3:90_000]


@pytest.mark.parametrize(("status", "code"), [(400, "InvalidHeaderValue"), (403, "Denied"), (409, "Leased")])
def test_only_the_condition_s_own_failure_passes_the_probe(cloud, status, code):
    cloud.rule = lambda request: cloud.error(status, code) if is_conditional(request) else None
    with pytest.raises(cs.StorageError, match=code):
        cs.create(cloud.url, storage_options=cloud.options)


def test_a_store_that_ignores_the_condition_needs_a_single_writer(google):
    google.rule = lambda request: google.answer(
        request._replace(target=request.target.replace("&ifGenerationMatch=0", ""))
    )
    with pytest.raises(cs.StorageError, match="single_writer=True"):
        write(google)


def test_a_commit_does_not_wait_for_the_copy_of_its_manifest(cloud):
    def is_copy(request):
        return is_write(request) and name_in(request).endswith("latest.msgpack")

    write(cloud, FEW[:1])
    cloud.server.requests.clear()
    cloud.rule = lambda request: cloud.error(429, "SlowDown") if is_copy(request) else None
    append(cloud, FEW[1])
    append(cloud, FEW[2])
    assert sum(map(is_copy, cloud.server.requests)) == 2
    assert read(cloud) == FEW[:3]


@pytest.mark.parametrize("status", [401, 403])
def test_a_google_bucket_that_may_be_read_but_not_listed_opens(google, status):
    def rule(request):
        if "maxResults" in request.query or google.answer(request)[0] == 404:
            return google.error(status, "The caller does not have storage.objects.list access.")

    write(google, FEW[:1])
    stale = google.answer.objects["data/versions/latest.msgpack"]
    append(google, FEW[1])
    google.answer.objects["data/versions/latest.msgpack"] = stale
    google.rule = rule
    assert read(google) == FEW[:2]


@pytest.mark.slow
def test_an_azure_container_that_may_be_read_but_not_listed_opens(azure):
    from azure.storage.blob import generate_container_sas

    write(azure, FEW[:1])
    append(azure, FEW[1])
    azure.client.delete_blob("data/versions/latest.msgpack")
    expiry = datetime.now(UTC) + timedelta(hours=1)
    token = generate_container_sas(
        azure_server.ACCOUNT, azure.client.container_name, azure_server.KEY, permission="r", expiry=expiry
    )
    signed = azure_server.connection_string(azure.server.url, f"SharedAccessSignature={token}")
    assert read(azure, connection_string=signed) == FEW[:2]
    with pytest.raises(cs.StorageError, match="denied") as caught:
        list(resolve(azure.url, {"connection_string": signed}).list())
    assert "sig=" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.slow
def test_expired_credentials_do_not_pass_an_old_version_off_as_the_newest(azure):
    write(azure)
    azure.rule = lambda request: (
        None if "latest" in request.path else azure.error(403, "AuthenticationFailed")
    )
    with pytest.raises(cs.StorageError, match="does not accept the credentials"):
        read(azure)


def test_a_missing_bucket_is_named(cloud):
    url = cloud.bucket + "-none/data"
    files = files_at(url, cloud.options)
    for call in (
        lambda: cs.open(url, storage_options=cloud.options),
        lambda: cs.create(url, storage_options=cloud.options),
        lambda: files.stat(url),
        lambda: files.children(url),
        lambda: files.write_bytes(url, LARGE),
    ):
        with pytest.raises(cs.StorageError, match=f"There is no (bucket|container) {cloud.bucket}-none"):
            call()


@pytest.mark.slow
def test_a_cached_version_opens_offline_under_our_own_policy(cloud):
    write(cloud)
    cs.open(cloud.url, storage_options=cloud.options).prefetch()
    cloud.server.shutdown()
    cloud.server.server_close()
    code = """
import json, sys, chunkstore
options = json.loads(sys.argv[2])
print(len(list(chunkstore.open(sys.argv[1], version=1, storage_options=options))))
chunkstore.open(sys.argv[1], storage_options=options)"""
    result = run_python(code, cloud.url, json.dumps(cloud.options))
    assert result.stdout == f"{len(FEW)}\n"
    assert "Cannot reach the server" in result.stderr


def test_the_libraries_do_not_retry_on_their_own(cloud):
    cloud.rule = lambda request: cloud.error(503, "ServerBusy")
    storage = resolve(cloud.url, cloud.options | {"retry_seconds": 0})
    for call in (lambda: storage.read("a"), lambda: storage.put("a", b"x"), lambda: list(storage.list())):
        with pytest.raises(cs.StorageError, match="503"):
            call()
    assert len(cloud.server.requests) == 3


@pytest.mark.parametrize("status", [302, 307, 308])
def test_a_redirect_is_refused_and_nothing_goes_there(cloud, status):
    storage = resolve(cloud.url, cloud.options)
    with serving(lambda request: (200, {}, b"")) as other:
        cloud.rule = lambda request: cloud.error(status, "Moved", {"Location": f"{other.url}/a?sig=1"})
        for call in (lambda: storage.read("a"), lambda: storage.put("a", b"x"), lambda: list(storage.list())):
            with pytest.raises(cs.StorageError, match=f"redirected to {other.url}/a, "):
                call()
    assert not other.requests


@pytest.mark.parametrize("body", [b"", b"<html><body>Log in</body></html>"])
def test_another_server_s_answer_is_no_empty_listing_and_no_stored_object(cloud, body):
    cloud.rule = lambda request: (200, {"Content-Type": "text/html"}, body)
    storage = resolve(cloud.url, cloud.options | {"retry_seconds": 0})
    for call in (lambda: storage.put("a", b"x"), lambda: list(storage.list())):
        with pytest.raises(cs.StorageError):
            call()
    with pytest.raises(cs.ChunkstoreError):
        cs.open(storage)


def test_a_file_that_changes_during_its_download_is_noticed(cloud):
    files, url = files_at(cloud.url, cloud.options), f"{cloud.url}/a.tar"
    files.write_bytes(url, b"one")
    stat = files.stat(url)
    files.write_bytes(url, b"two")
    with pytest.raises(cs.StorageError, match="changed"):
        pickle.loads(pickle.dumps(files)).read(url, stat).readinto(memoryview(bytearray(9)))


def test_google_may_keep_only_the_start_of_a_part_and_is_sent_digests(google):
    google.answer.keeps = QUANTUM
    files = files_at(google.url, google.options | {"consistency": "md5", "requester_pays": "mine"})
    files.write_bytes(f"{google.url}/large", LARGE)
    files.write_bytes(f"{google.url}/small", b"x")
    assert google.answer.objects == {"data/large": LARGE, "data/small": b"x"}
    assert all(request.headers["X-Goog-Hash"] for request in google.server.requests[-2:])
    assert {request.query["userProject"] for request in google.server.requests} == {"mine"}


@pytest.mark.slow
def test_a_blob_that_stands_for_a_folder_is_no_object(azure):
    azure.client.upload_blob("data/sub", b"", metadata={"hdi_isfolder": "true"})
    azure.client.upload_blob("data/sub/a", b"x")
    files = files_at(azure.url, azure.options)
    assert [info.name for info in resolve(azure.url, azure.options).list()] == ["sub/a"]
    assert (files.children(azure.url), files.stat(f"{azure.url}/sub")) == ({"sub": True}, None)


@pytest.mark.slow
def test_a_blob_has_the_stamp_that_adlfs_gives_it(azure):
    from adlfs import AzureBlobFileSystem

    azure.client.upload_blob("data/a.tar", b"x")
    entry = AzureBlobFileSystem(**azure.options).info(f"{azure.url}/a.tar")
    assert files_at(azure.url, azure.options).stat(f"{azure.url}/a.tar").stamp == entry["etag"]


@pytest.mark.slow
def test_every_form_of_an_azure_url_names_the_same_place(azure):
    resolve(azure.url, azure.options).put("a", b"x")
    container, host = azure.client.container_name, f"{azure_server.ACCOUNT}.dfs.core.windows.net"
    for url in (f"abfs://{container}", f"abfss://{container}@{host}", f"abfs://{host}/{container}"):
        assert resolve(f"{url}/data", azure.options).read("a") == b"x"


def test_azure_accounts_are_told_apart():
    pytest.importorskip("adlfs")
    one, two = (azure_server.connection_string(f"http://127.0.0.1:{free_port()}") for _ in range(2))
    endpoints = {resolve("az://c/data", {"connection_string": text}).endpoint for text in (one, two)}
    assert len(endpoints) == 2
    assert not any(azure_server.KEY in endpoint for endpoint in endpoints)
    with pytest.raises(cs.UsageError, match="names the account 'other'"):
        resolve("abfs://c@other.dfs.core.windows.net/data", {"connection_string": one})


@pytest.mark.parametrize("url", ["gs://", "gs://me:hunter2@bucket/a", "az://", "az://me:hunter2@account/a"])
def test_a_url_with_no_bucket_is_refused(url):
    with pytest.raises(cs.UsageError) as caught:
        resolve(url, {"token": "anon"})
    assert "hunter2" not in str(caught.value)
