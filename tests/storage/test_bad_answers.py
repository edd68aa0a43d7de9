"""Servers that answer wrongly or not at all, and settings as people mistype them."""

import gzip
import socket
from itertools import chain, repeat

import pytest

import chunkstore as cs
from chunkstore.storage import cloud, downloads
from chunkstore.storage.base import Stat
from chunkstore.storage.resolve import resolve
from tests.storage.mocks import SAMPLES, file_in, ranged, s3_error, serving
from tests.support import build, files_at

URL = "s3://bucket/data"
DIGITS = b"0123456789"
PAGE = 200, {"Content-Type": "text/html"}, b"<!DOCTYPE html><html><body>Sign in<br></body></html>"
NO_LENGTH = {"Content-Length": None, "Connection": "close"}
BROKEN = 200, {"Content-Length": 10, "Connection": "close"}, DIGITS[:4]


def in_turn(*answers):
    """The last is repeated."""
    waiting = chain(answers, repeat(answers[-1]))
    return lambda request: next(waiting)


def part(start, end):
    return 206, {"Content-Range": f"bytes {start}-{end - 1}/10"}, DIGITS[start:end]


def streamed(*answers):
    with serving(in_turn((200, {}, DIGITS), *answers)) as server:
        return files_at(server.url, {"retry_seconds": 1}).read_bytes(f"{server.url}/a.tar")


@pytest.mark.parametrize(
    "answers",
    [
        [(200, NO_LENGTH, DIGITS[:4]), (200, NO_LENGTH, DIGITS)],
        [(200, NO_LENGTH, DIGITS[:4]), (200, NO_LENGTH, DIGITS[:2]), (200, {}, DIGITS)],
        [(200, NO_LENGTH, DIGITS[:4]), part(4, 7), part(7, 10)],
        [BROKEN, (200, {}, DIGITS)],
    ],
)
def test_a_stream_that_ends_early_goes_on(answers):
    assert streamed(*answers) == DIGITS


@pytest.mark.parametrize("second", [(200, {}, b"abcdefghij"), (200, {}, DIGITS * 2), (416, {}, b"")])
def test_a_stream_is_not_pieced_together_from_two_files(second):
    with pytest.raises(cs.StorageError, match="changed"):
        streamed((200, NO_LENGTH, DIGITS[:4]), second)


def test_a_file_that_grows_is_noticed_with_no_etag(monkeypatch):
    def answer(request):
        status, headers, body = ranged(request, DIGITS)
        return status, headers | {"ETag": None}, body

    monkeypatch.setattr(downloads, "_PIECE", 4)
    with serving(answer) as server, pytest.raises(cs.StorageError, match="changed"):
        files_at(server.url).read(server.url, Stat(8, "")).readinto(memoryview(bytearray(8)))


@pytest.mark.slow
def test_a_wait_that_was_asked_for_leaves_time_for_other_failures(monkeypatch):
    monkeypatch.setattr("chunkstore.storage.retries.DEFAULT_SECONDS", 0.8)
    answers = in_turn((429, {"Retry-After": "1"}, b""), (502, {}, b""), (200, {}, DIGITS))
    with serving(answers) as server, pytest.warns(UserWarning, match="asks for a wait"):
        assert resolve(server.url).read("a") == DIGITS


def test_a_login_page_is_not_taken_for_a_damaged_dataset():
    with serving(in_turn(PAGE)) as server, pytest.raises(cs.StorageError, match="sent a web page"):
        cs.open(server.url)


def test_a_server_that_compresses_is_not_taken_for_a_damaged_dataset():
    answer = 200, {"Content-Encoding": "gzip"}, gzip.compress(DIGITS)
    with serving(in_turn(answer)) as server, pytest.raises(cs.StorageError, match="compressed with gzip"):
        cs.open(server.url)


def test_a_dataset_of_web_pages_is_read(tmp_path):
    samples = [{"__key__": "a", "html": PAGE[2] * 2000}]
    build(tmp_path, samples)
    with serving(lambda request: file_in(tmp_path, request, request.path)) as server:
        assert list(cs.open(server.url)) == samples
        assert cs.verify(server.url).ok


def test_a_token_may_end_in_a_line_break():
    with serving(lambda request: (200, {}, request.headers["Authorization"].encode())) as server:
        assert resolve(server.url, {"headers": {"Authorization": "Bearer x\r\n"}}).read("a") == b"Bearer x"


@pytest.mark.parametrize(
    ("user", "headers", "words"),
    [
        ("", "Authorization: hunter2", "must be a dict"),
        ("", {"Authorization: hunter2": ""}, "no colon"),
        ("", {"Authorization": "hunter2\nmore"}, "one line"),
        ("", {"X-Count": 1}, "must be a str"),
        ("me:hunter2@", {"authorization": "hunter2"}, "only one"),
    ],
)
def test_wrong_headers_are_named_and_not_shown(user, headers, words):
    with pytest.raises(cs.UsageError, match=words) as caught:
        resolve(f"http://{user}127.0.0.1:1", {"headers": headers})
    assert "hunter2" not in str(caught.value)


def test_https_to_a_plain_server_does_not_blame_a_certificate(fake_s3):
    address = fake_s3.server.url.replace("http:", "https:")
    for url, options in ((address, {}), (URL, {"endpoint_url": address})):
        with pytest.raises(cs.StorageError, match="plain http://"):
            resolve(url, options | {"retry_seconds": 0}).read("a")


@pytest.mark.parametrize("answer", [PAGE, (200, PAGE[1], b"<html></html>"), (404, {}, b"page not found")])
@pytest.mark.slow
def test_an_endpoint_that_is_not_s3_is_named_at_once(fake_s3, answer):
    fake_s3.rule = in_turn(answer)
    for call in (cs.open, cs.create):
        with pytest.raises(cs.StorageError, match="as no S3 server would"):
            call(URL)


def test_a_listing_whose_body_is_lost_is_not_taken_for_an_empty_one(fake_s3):
    storage = resolve(URL)
    storage.put("a", b"x")
    fake_s3.rule = in_turn((200, {}, b""), None)
    assert [info.name for info in storage.list()] == ["a"]
    fake_s3.rule = in_turn((200, {}, b"<Result><IsTruncated>true</IsTruncated></Result>"))
    with pytest.raises(cs.StorageError, match="ListObjectsV2"):
        list(storage.list())


@pytest.mark.parametrize("answer", [(200, {}, b""), (200, {}, b"  \n"), s3_error(200, "InternalError")])
@pytest.mark.parametrize("step", range(4))
@pytest.mark.slow
def test_a_200_that_says_nothing_does_not_count_as_a_step_of_an_upload(fake_s3, monkeypatch, answer, step):
    monkeypatch.setattr(cloud, "PART", 5)
    fake_s3.rule = in_turn(*[None] * step, answer, None)
    files_at(URL).write_bytes("s3://bucket/a.tar", DIGITS)
    assert fake_s3.objects == {"a.tar": DIGITS}


@pytest.mark.slow
def test_an_upload_that_is_aborted_midway_says_so(fake_s3, monkeypatch):
    monkeypatch.setattr(cloud, "PART", 5)
    fake_s3.rule = in_turn(None, s3_error(404, "NoSuchUpload"))
    with pytest.raises(cs.StorageError, match="was aborted"):
        files_at(URL).write_bytes("s3://bucket/a.tar", DIGITS)


@pytest.mark.slow
def test_an_upload_that_the_server_stops_reading_times_out(fake_s3):
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        options = {
            "endpoint_url": f"http://127.0.0.1:{deaf.getsockname()[1]}",
            "config_kwargs": {"read_timeout": 0.2},
            "retry_seconds": 0,
        }
        with pytest.raises(cs.StorageError, match="Timeout"):
            resolve(URL, options).put("a", bytes(32 << 20))


@pytest.mark.slow
def test_credentials_that_expire_during_an_open_do_not_give_an_old_version(fake_s3):
    build(URL, SAMPLES[:1])
    stale = fake_s3.objects["data/versions/latest.msgpack"]
    with cs.edit(URL) as writer:
        writer.append(SAMPLES[1])
    fake_s3.rule = lambda request: (
        (200, {}, stale) if "latest" in request.path else s3_error(400, "ExpiredToken")
    )
    with pytest.raises(cs.StorageError, match="does not accept the credentials"):
        cs.open(URL)


@pytest.mark.slow
def test_a_line_break_in_the_credentials_is_named_at_once(fake_s3):
    with pytest.raises(cs.UsageError, match="line break") as caught:
        cs.open(URL, storage_options={"key": "a", "secret": "b", "token": "hunter2\n"})
    assert "hunter2" not in str(caught.value)


def test_a_key_that_is_not_utf_8_is_refused():
    with pytest.raises(cs.UsageError, match="UTF-8"):
        resolve("s3://bucket/caf\udce9")
