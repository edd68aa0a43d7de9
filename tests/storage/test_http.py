"""Web servers, and hubs that redirect to signed links and count requests."""

import json
import time
from email.utils import formatdate

import pytest

import chunkstore as cs
from chunkstore.storage.resolve import resolve
from chunkstore.storage.retries import asked_wait
from tests.storage.mocks import SAMPLES, file_in, ranged, serving
from tests.support import build, files_at, run_python
from tools.s3_server import free_port

SIGNATURE = "sig=a%27b%2Fc%7E%3d&name=x+y%20z"
SECRETS = {"Authorization": "Bearer hunter2", "X-Api-Key": "hunter2", "Cookie": "id=hunter2"}


@pytest.fixture
def cdn(tmp_path):
    """Serves a dataset to links that carry its `signature`, byte for byte."""
    build(tmp_path / "data", SAMPLES, chunk_size=500_000)

    def answer(request):
        if not request.target.endswith("?" + server.signature):
            return 403, {}, b""
        return file_in(tmp_path, request, request.path)

    with serving(answer) as server:
        server.signature = SIGNATURE
        yield server


@pytest.fixture
def hub(cdn):
    with serving(
        lambda request: (302, {"Location": f"{cdn.url}{request.target}?{cdn.signature}"}, b"")
    ) as server:
        yield server


def test_a_redirect_is_followed_as_given_and_gets_no_private_header(hub, cdn):
    options = {"headers": SECRETS | {"User-Agent": "mine"}}
    assert list(cs.open(f"{hub.url}/data", storage_options=options)) == SAMPLES
    assert all(request.headers["X-Api-Key"] == "hunter2" for request in hub.requests)
    assert not any("hunter2" in str(request.headers) for request in cdn.requests)
    assert {request.headers["User-Agent"] for request in cdn.requests} == {"mine"}


def test_a_redirect_within_the_origin_keeps_the_credentials():
    def answer(request):
        if request.target == "/a":
            return 307, {"Location": "sub/b c?x=%2F"}, b""
        return ranged(request, f"{request.target} {request.headers['Authorization']}".encode())

    with serving(answer) as server:
        assert resolve(server.url, {"headers": SECRETS}).read("a") == b"/sub/b%20c?x=%2F Bearer hunter2"
        assert resolve(server.url.replace("//", "//me:pw@")).read("a").endswith(b"Basic bWU6cHc=")


@pytest.mark.parametrize(("location", "words"), [("/a", "circle"), ("file:///etc/hosts", "no web address")])
def test_a_redirect_that_leads_nowhere_is_named(location, words):
    with (
        serving(lambda request: (302, {"Location": location}, b"")) as server,
        pytest.raises(cs.StorageError, match=words),
    ):
        resolve(server.url).read("a")


def test_a_redirect_s_target_is_kept_until_it_is_refused(hub, cdn):
    ds = cs.open(f"{hub.url}/data", cache_dir=None)
    for signature in (SIGNATURE, "sig=renewed"):
        cdn.signature = signature
        hub.requests.clear()
        assert ds.take(range(0, 24, 2)) == SAMPLES[::2]
        assert [ds[number] for number in range(24)] == SAMPLES
        asked = [request.target for request in hub.requests]
        assert 0 < len(asked) == len(set(asked))


@pytest.mark.parametrize("renames", [0, 1])
@pytest.mark.parametrize("is_same_origin", [False, True])
def test_a_hub_that_signs_a_link_for_the_range_is_asked_once_for_each_file(
    tmp_path, monkeypatch, renames, is_same_origin
):
    def answer(request):
        place, _, name = request.path[1:].partition("/")
        wanted = request.headers.get("Range", "")
        if place == "old":
            return 307, {"Location": f"/resolve/{name}"}, b""
        if place == "resolve":
            asked.append(name)
            return 302, {"Location": f"{'' if is_same_origin else cdn.url}/cdn/{name}?range={wanted}"}, b""
        if request.query["range"] not in ("", wanted):
            return 403, {}, b""
        return file_in(tmp_path, request, name)

    monkeypatch.setattr("chunkstore.storage.downloads._PIECE", 10_000)
    build(tmp_path / "data", SAMPLES, chunk_size=500_000)
    (tmp_path / "a.tar").write_bytes(SAMPLES[0]["bin"])
    asked = []
    with serving(answer) as cdn, serving(answer) as hub:
        folder = f"{hub.url}/{'old' if renames else 'resolve'}"
        ds = cs.open(f"{folder}/data", cache_dir=None)
        asked.clear()
        assert ds.take(range(0, 24, 2)) == SAMPLES[::2]
        assert [ds[number] for number in range(24)] == SAMPLES
        assert files_at(folder).read_bytes(f"{folder}/a.tar") == SAMPLES[0]["bin"]
    assert len(asked) == len(set(asked))


def test_a_server_that_redirects_only_some_files_is_still_asked_for_ranges():
    def answer(request):
        if request.path == "/moved":
            return 302, {"Location": "/a"}, b""
        return ranged(request, b"0123456789")

    with serving(answer) as server:
        storage = resolve(server.url)
        assert [storage.read(name, 2, 5) for name in ("moved", "b", "c", "d")] == [b"234"] * 4
    assert [request.path for request in server.requests if not request.headers["Range"]] == ["/b"]


def test_all_requests_wait_when_the_server_asks_and_it_is_said():
    def answer(request):
        times.append(time.monotonic())
        if times[-1] < times[0] + 1:
            return 429, {"Retry-After": "1"}, b""
        return ranged(request, b"0123456789")

    times = []
    with serving(answer) as server, pytest.warns(UserWarning, match="asks for a wait of 1 s") as said:
        found = resolve(server.url).read_ranges([("a", start, start + 1) for start in range(10)])
    assert b"".join(found) == b"0123456789"
    assert (len(said), len(times)) == (1, 11)


def test_a_wait_past_the_time_allowed_fails_at_once():
    with serving(lambda request: (429, {"Retry-After": "120"}, b"")) as server:
        with pytest.raises(cs.StorageError, match=r"wait of 120 s.*retry_seconds"):
            cs.open(server.url, storage_options={"retry_seconds": 5})
        assert len(server.requests) <= 2


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"retry-after": "120"}, 120),
        ({"retry-after": formatdate(1090, usegmt=True), "date": formatdate(1000, usegmt=True)}, 90),
        ({"retry-after": formatdate(1000, usegmt=True)}, 0),
        ({"ratelimit": '"resolvers";r=0;t=55'}, 55),
        ({"ratelimit": '"resolvers";r=9;t=55'}, 0),
        ({"retry-after": "soon"}, 0),
        ({}, 0),
    ],
)
def test_the_ways_to_ask_for_a_wait(headers, seconds):
    assert asked_wait(headers) == seconds


def test_a_proxy_may_lack_its_scheme_and_be_bypassed_by_port(monkeypatch):
    with (
        serving(lambda request: (200, {}, b"proxy")) as proxy,
        serving(lambda request: (200, {}, b"direct")) as site,
    ):
        monkeypatch.setenv("http_proxy", proxy.url.removeprefix("http://"))
        monkeypatch.setenv("no_proxy", site.url.removeprefix("http://"))
        assert resolve(f"http://127.0.0.1:{free_port()}").read("a") == b"proxy"
        assert resolve(site.url).read("a") == b"direct"


def test_a_server_that_sends_other_bytes_than_were_asked_for_is_not_believed():
    def sending(first, last):
        return serving(
            lambda request: (
                206,
                {"Content-Range": f"bytes {first}-{last}/10"},
                b"0123456789"[first : last + 1],
            )
        )

    with sending(2, 9) as server:
        assert resolve(server.url).read("a", 2, 5) == b"234"
    for first, last in ((0, 2), (2, 3)):
        with sending(first, last) as server, pytest.raises(cs.StorageError, match="other bytes"):
            resolve(server.url, {"retry_seconds": 0}).read("a", 2, 5)


def test_a_shard_is_downloaded_through_one_redirect(hub, tmp_path, monkeypatch):
    monkeypatch.setattr("chunkstore.storage.downloads._PIECE", 1000)
    (tmp_path / "a.tar").write_bytes(SAMPLES[0]["bin"])
    assert files_at(hub.url).read_bytes(f"{hub.url}/a.tar") == SAMPLES[0]["bin"]
    assert len(hub.requests) == 1


def test_the_hugging_face_hub_is_asked_once_for_each_object(cdn, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    pytest.importorskip("huggingface_hub")

    def answer(request):
        if name := request.path.partition("/resolve/main/")[2]:
            return 302, {"Location": f"{cdn.url}/{name}?{SIGNATURE}"}, b""
        if "/tree/" not in request.path:
            return 200, {}, b'{"id": "me/pets"}'
        folder = tmp_path / request.path.partition("/tree/main")[2].lstrip("/")
        entries = [
            {
                "type": "directory" if path.is_dir() else "file",
                "path": path.relative_to(tmp_path).as_posix(),
                "size": path.stat().st_size,
                "oid": "0",
            }
            for path in folder.iterdir()
        ]
        return 200, {}, json.dumps(entries).encode()

    with serving(answer) as hub:
        options = {"endpoint": hub.url, "token": "hunter2"}
        ds = cs.open("hf://datasets/me/pets/data", storage_options=options, cache_dir=None)
        hub.requests.clear()
        assert ds.take(range(0, 24, 2)) == SAMPLES[::2]
    asked = [request.target for request in hub.requests]
    assert 0 < len(asked) == len(set(asked))
    assert all(request.headers["Authorization"] == "Bearer hunter2" for request in hub.requests)
    assert not any("hunter2" in str(request.headers) for request in cdn.requests)


LATE_THREAD = """
import sys, threading, chunkstore as cs
url, folder = sys.argv[1:]
def late():
    threading.main_thread().join()
    with cs.create(folder) as writer:
        for (sample,) in cs.Loader(cs.open(url)):
            writer.append(sample)
    print(len(list(cs.Loader(cs.open(folder), threads=2))))
threading.Thread(target=late).start()
"""


@pytest.mark.slow
def test_a_thread_that_outlives_the_main_one_opens_loads_and_writes(hub, tmp_path):
    done = run_python(LATE_THREAD, f"{hub.url}/data", tmp_path / "copy")
    assert done.stdout.split() == [str(len(SAMPLES))], done.stderr
