"""Datasets and shards on S3 and on web servers, through a proxy that counts and breaks requests."""

import functools
import http.server
import json
import logging
import multiprocessing
import os
import pickle
import random
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

import chunkstore as cs
from chunkstore.storage import cloud, downloads
from chunkstore.storage.resolve import resolve
from tests.support import (
    NOW,
    build,
    files_at,
    make_samples,
    members_of,
    run_python,
    stored_bytes,
    tar_bytes,
    write_shards,
    write_tar,
)
from tools import s3_server as s3
from tools.fault_proxy import FaultProxy

IMAGES = [
    {"__key__": f"k{n}", "cls": b"%d" % n, "jpg": random.Random(n).randbytes(70_000)} for n in range(200)
]


@contextmanager
def serving(folder):
    """Python's own server, which ignores Range."""

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(
        ("127.0.0.1", 0), functools.partial(Handler, directory=folder)
    ) as server:
        server.handle_error = lambda *arguments: None
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_sample_costs_about_one_request_and_an_id_four_round_trips(s3_proxy):
    build(s3_proxy.url, IMAGES)
    s3_proxy.reset()
    assert cs.open(s3_proxy.url, cache_dir=None).take(range(0, 200, 5)) == IMAGES[::5]
    assert s3_proxy.stats().requests <= 40 + 6
    assert s3_proxy.stats().bytes_down <= 1.02 * 40 * 70_000
    s3_proxy.configure(delay=0.2)
    s3_proxy.reset()
    assert cs.open(s3_proxy.url, cache_dir=None)["k77"] == IMAGES[77]
    assert s3_proxy.stats().round_trips <= 4


def test_only_the_selected_fields_are_fetched(s3_proxy):
    build(s3_proxy.url, IMAGES)
    s3_proxy.reset()
    assert [sample["cls"] for sample in cs.open(s3_proxy.url).select("cls")] == [s["cls"] for s in IMAGES]
    assert s3_proxy.stats().bytes_down < 20_000


def test_a_wholly_cached_version_opens_with_no_network(s3_proxy):
    build(s3_proxy.url, IMAGES[:20])
    ds = cs.open(s3_proxy.url)
    ds.prefetch()
    s3_proxy.stop()
    assert list(pickle.loads(pickle.dumps(ds))) == IMAGES[:20]
    offline = cs.open(s3_proxy.url, version=1, storage_options={"retry_seconds": 0})
    assert list(offline) == IMAGES[:20]
    assert offline["k3"] == IMAGES[3]


def test_with_one_request_in_ten_failing_reads_are_right_and_commits_land_once(s3_proxy):
    s3_proxy.configure(rate=0.1)
    build(s3_proxy.url, IMAGES[:50], chunk_size=200_000)
    for n in range(50, 62):
        with cs.edit(s3_proxy.url, message=str(n)) as writer:
            writer.append(IMAGES[n])
    assert [version.message for version in cs.history(s3_proxy.url)] == ["", *map(str, range(50, 62))]
    ds = cs.open(s3_proxy.url, cache_dir=None)
    assert [ds[f"k{n}"] for n in range(62)] == list(ds) == IMAGES[:62]
    assert cs.verify(s3_proxy.url).ok
    assert s3_proxy.stats().faults > 10


def test_a_commit_whose_reply_is_lost_lands_once(s3_proxy):
    build(s3_proxy.url, IMAGES[:1])
    s3_proxy.configure(rate=1, faults=["lost_reply"], match=r"PUT .*versions/\d", limit=1)
    with cs.edit(s3_proxy.url, on_duplicate="keep") as writer:
        writer.append(IMAGES[1])
    assert s3_proxy.stats().faults == 1
    assert (writer.version, list(cs.open(s3_proxy.url))) == (2, IMAGES[:2])


def test_a_store_that_ignores_if_none_match_needs_a_single_writer(s3_proxy):
    s3_proxy.configure(ignore=["If-None-Match"])
    with pytest.raises(cs.StorageError, match="single_writer=True"):
        cs.create(s3_proxy.url)
    assert list(build(s3_proxy.url, IMAGES[:3], single_writer=True)) == IMAGES[:3]


def test_a_server_that_ignores_range_gives_right_data(s3_proxy):
    build(s3_proxy.url, IMAGES[:20])
    s3_proxy.configure(ignore=["Range"])
    assert cs.open(s3_proxy.url).take(["k17", 3]) == [IMAGES[17], IMAGES[3]]


def test_steady_failure_ends_at_the_deadline(s3_proxy):
    s3_proxy.configure(rate=1, faults=["503"])
    with pytest.raises(cs.StorageError, match=r"still failed after \d+ tries.*503"):
        cs.open(s3_proxy.url, storage_options={"retry_seconds": 0.2})


def test_each_set_up_fault_has_its_own_message_and_no_secret(s3_url, s3_server, caplog):
    caplog.set_level(logging.INFO)
    cases = [
        ("s3://no-such-bucket/a", {}, "no bucket 'no-such-bucket'"),
        (s3_url, {"endpoint_url": f"http://127.0.0.1:{s3.free_port()}"}, "Cannot reach"),
    ]
    if s3_server.kind == "minio":
        cases += [(s3_url, {"key": "someone", "secret": "hunter2-secret"}, "does not accept the credentials")]
    for url, options, words in cases:
        for call in (cs.open, lambda url, **more: resolve(url, **more).read("a")):
            with pytest.raises(cs.StorageError, match=words) as caught:
                call(url, storage_options=options | {"retry_seconds": 1})
            told = "".join(traceback.format_exception(caught.value)) + caplog.text
            assert not any(secret in told for secret in ("hunter2", s3.SECRET_KEY, "X-Amz-Signature"))


def test_missing_credentials_point_to_anonymous_access(s3_url, s3_server, monkeypatch):
    build(s3_url, IMAGES[:2])
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    with pytest.raises(cs.StorageError, match="'anon': True"):
        cs.open(s3_url)


def test_a_public_bucket_opens_anonymously(s3_url, s3_server):
    resources = ["arn:aws:s3:::public", "arn:aws:s3:::public/*"]
    rule = {
        "Effect": "Allow",
        "Principal": "*",
        "Action": ["s3:GetObject", "s3:ListBucket"],
        "Resource": resources,
    }
    s3_server.request("PUT", "/public")
    build("s3://public/data", IMAGES[:3])
    s3_server.request(
        "PUT", "/public?policy=", json.dumps({"Version": "2012-10-17", "Statement": [rule]}).encode()
    )
    assert list(cs.open("s3://public/data", storage_options={"anon": True})) == IMAGES[:3]


def test_an_expired_url_is_signed_again(s3_proxy):
    build(s3_proxy.url, IMAGES[:20])
    ds = cs.open(s3_proxy.url, cache_dir=None)
    ds[0]
    s3_proxy.configure(rate=1, faults=["403"], limit=1)
    assert ds[9] == IMAGES[9]


def read_in_child(ds, results):
    results.put(ds.take(["k5", 7]))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
@pytest.mark.slow
def test_a_dataset_that_was_read_from_works_in_a_child(s3_url, method):
    build(s3_url, IMAGES[:10])
    ds = cs.open(s3_url, cache_dir=None)
    assert ds[0] == IMAGES[0]
    context = multiprocessing.get_context(method)
    results = context.Queue()
    child = context.Process(target=read_in_child, args=(ds, results))
    child.start()
    assert results.get(timeout=60) == [IMAGES[5], IMAGES[7]]
    child.join(60)
    assert (child.exitcode, ds[9]) == (0, IMAGES[9])


def test_many_threads_read_one_dataset(s3_url):
    ds = build(s3_url, IMAGES)
    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(ds.__getitem__, [sample["__key__"] for sample in IMAGES])) == IMAGES


def test_a_dataset_on_a_web_server_opens_read_only(tmp_path):
    build(tmp_path / "data", IMAGES[:5])
    hint = (tmp_path / "data/versions/latest.msgpack").read_bytes()
    for n in range(5, 11):
        with cs.edit(tmp_path / "data") as writer:
            writer.append(IMAGES[n])
    cs.open(tmp_path / "data")[2:4].save_view("two")
    (tmp_path / "data/versions/latest.msgpack").write_bytes(hint)
    with serving(tmp_path) as site:
        assert list(cs.open(f"{site}/data?token=hunter2")) == IMAGES[:11]
        assert "hunter2" not in repr(cs.open(f"{site}/data?token=hunter2"))
        (tmp_path / "data/versions/latest.msgpack").unlink()
        assert cs.open(f"{site}/data")["k10"] == IMAGES[10]
        assert list(cs.open(f"{site}/data", view="two")) == IMAGES[2:4]
        assert (len(cs.history(f"{site}/data")), cs.verify(f"{site}/data").ok) == (7, True)
        with pytest.raises(cs.StorageError, match="read-only"):
            cs.edit(f"{site}/data")
        with pytest.raises(cs.DatasetNotFoundError):
            cs.open(f"{site}/other")


def test_a_broken_download_from_a_web_server_goes_on(tmp_path):
    _, samples = write_shards(tmp_path / "shards", 3, 200)
    with serving(tmp_path) as site, FaultProxy(site, rate=0.4, faults=["short_body", "reset"]) as proxy:
        cs.import_tars(proxy.endpoint + "/shards/s-{000..002}.tar?token=hunter2", tmp_path / "data")
        assert proxy.stats().faults
    assert list(cs.open(tmp_path / "data")) == samples
    assert next(iter(cs.open(tmp_path / "data").with_source()))["__url__"] == "s-000.tar"
    assert b"hunter2" not in stored_bytes(tmp_path / "data")


def test_shards_go_from_s3_to_s3_and_back_under_faults(s3_proxy, monkeypatch):
    monkeypatch.setattr(downloads, "_PIECE", 1 << 20)
    monkeypatch.setattr(cloud, "PART", 5 << 20)
    url, files, shard = s3_proxy.url, files_at(s3_proxy.url), tar_bytes(members_of(IMAGES))
    s3_proxy.configure(rate=0.1)
    files.write_bytes(f"{url}/in/a.tar", shard)
    s3_proxy.reset()
    cs.import_tars(f"{url}/in", f"{url}/data")
    assert s3_proxy.stats().bytes_down < 1.5 * len(shard)
    ds = cs.open(f"{url}/data")
    assert files.read_bytes(cs.restore_tars(ds, f"{url}/back").paths[0]) == shard
    cs.export_tars(ds, f"{url}/out/%02d.tar", max_count=170)
    assert sorted(files.children(f"{url}/out")) == ["00.tar", "01.tar"]
    cs.import_tars(f"{url}/out/*.tar", f"{url}/again")
    assert list(cs.open(f"{url}/again")) == IMAGES


def test_a_shard_that_changes_during_its_download_is_noticed(s3_url, monkeypatch):
    files = files_at(s3_url)
    files.write_bytes(f"{s3_url}/a.tar", b"one")
    stat = files.stat(f"{s3_url}/a.tar")
    files.write_bytes(f"{s3_url}/a.tar", b"two")
    with pytest.raises(cs.StorageError, match="changed"):
        files.read(f"{s3_url}/a.tar", stat).readinto(memoryview(bytearray(9)))


def test_compact_and_gc_work_on_s3(s3_url):
    samples = make_samples(50)
    build(s3_url, samples)
    with cs.edit(s3_url) as writer:
        writer.delete(range(10))
    cs.compact(s3_url)
    assert cs.gc(s3_url, older_than=NOW).expired_versions == [1, 2]
    assert list(cs.open(s3_url)) == samples[10:]
    assert cs.verify(s3_url).ok


def test_a_forked_child_that_exits_leaves_its_parent_s_connections_alone(s3_url):
    build(s3_url, IMAGES[:10])
    code = """
import os, sys, chunkstore
ds = chunkstore.open(sys.argv[1], cache_dir=None, storage_options={"retry_seconds": 0})
ds[0]
if not os.fork():
    sys.exit(ds[1]["cls"] != b"1")
print(os.wait()[1], ds[5]["cls"])"""
    result = run_python(code, s3_url, env=os.environ | {"PYTHONWARNINGS": "ignore::DeprecationWarning"})
    assert (result.stdout, result.stderr) == ("0 b'5'\n", "")


def test_a_pattern_works_in_a_bucket_that_may_not_be_listed(s3_proxy, tmp_path):
    paths, samples = write_shards(tmp_path, 2)
    for path in paths:
        files_at(s3_proxy.url).write_bytes(f"{s3_proxy.url}/{path.name}", path.read_bytes())
    s3_proxy.configure(rate=1, faults=["403"], match="%7B|list-type")
    cs.import_tars(s3_proxy.url + "/s-{000..001}.tar", tmp_path / "data")
    assert list(cs.open(tmp_path / "data")) == samples


def test_urls_that_differ_only_in_their_query_are_different_shards(tmp_path):
    with serving(tmp_path) as site:
        for n in range(2):
            os.utime(write_tar(tmp_path / "get", members_of(make_samples(1, n))), (0, 1e9))
            cs.import_tars(f"{site}/get?id={n}", tmp_path / "data", append=True)
    assert list(cs.open(tmp_path / "data")) == make_samples(2)
