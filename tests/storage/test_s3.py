"""What s3fs can read and write with some options and environment, chunkstore can."""

import asyncio
import base64
import hashlib
import json
import re
import secrets
import shutil
import socket
import ssl
import sys
import time
from urllib.parse import parse_qs, urlsplit

import aiohttp
import pytest
from aiobotocore.session import AioSession
from botocore.auth import S3SigV4QueryAuth
from botocore.awsrequest import AWSRequest
from botocore.credentials import ReadOnlyCredentials
from botocore.exceptions import DataNotFoundError
from s3fs import S3FileSystem

import chunkstore as cs
from chunkstore.storage import cloud, s3, s3_bucket, s3_presigning, web
from chunkstore.storage.base import publishing
from chunkstore.storage.resolve import resolve
from chunkstore.storage.s3_models import quick_session
from tests.conftest import set_environment
from tests.storage.mocks import ODD_NAMES, SAMPLES, s3_error, serving
from tests.support import NOW, build, files_at
from tools import s3_server

URL = "s3://bucket/data"
FEW = SAMPLES[:6]


def write_and_read(url, **options):
    with cs.create(url, storage_options=options) as writer:
        for sample in FEW:
            writer.append(sample)
    assert read(url, **options) == FEW


def read(url, **options):
    ds = cs.open(url, storage_options=options, cache_dir=None)
    return [ds[sample["__key__"]] for sample in FEW]


def reads_of(server):
    return [request for request in server.requests if request.method == "GET" and request.headers["Range"]]


def test_plain_reads_are_presigned(fake_s3):
    write_and_read(URL)
    assert all(request.is_presigned for request in reads_of(fake_s3.server)[1:])


@pytest.mark.parametrize("token", [None, "a+b/c=&d"])
@pytest.mark.parametrize(
    "address", ["https://bucket.example/", "https://example:443/tenant%3Abucket/", "http://[::1]:9000/a/b/"]
)
def test_a_presigned_url_is_the_one_that_botocore_makes(address, token):
    credentials = ReadOnlyCredentials("key", "secret", token)
    form = s3_presigning._Form(address, credentials, "eu-west-1")
    for key in [*ODD_NAMES, "a//b/../c", "line\nbreak", "&X-Amz-Signature="]:
        url = form.url_of(key)
        request = AWSRequest("GET", address + s3_presigning.quote_key(key))
        (date,) = parse_qs(urlsplit(url).query)["X-Amz-Date"]
        request.context = SameTime(timestamp=date)
        S3SigV4QueryAuth(credentials, "s3", "eu-west-1", 3600).add_auth(request)
        assert url == request.url


class SameTime(dict):
    def __setitem__(self, name, value):
        self.setdefault(name, value)


def test_new_urls_are_signed_with_the_credentials_of_the_moment(fake_s3, monkeypatch):
    storage = resolve(URL, {"key": "first", "secret": "x"})
    for name in "abc":
        storage.put(name, b"x")
    storage.read("a")
    storage.read("b")
    credentials = storage._bucket._client.presigners["bucket"]._signer._credentials
    monkeypatch.setattr(s3_presigning, "_FORM_SECONDS", 0)
    monkeypatch.setattr(credentials, "access_key", "second")
    storage.read("c")
    assert fake_s3.server.requests[-1].query["X-Amz-Credential"].startswith("second/")


def test_a_refusal_has_the_next_url_signed_anew(fake_s3, monkeypatch):
    monkeypatch.setattr(s3_presigning, "_FORM_SECONDS", 600)
    storage = resolve(URL, {"key": "refused", "secret": "x"})
    storage.put("a", b"x")
    storage.read("a")
    storage.read("a")
    credentials = storage._bucket._client.presigners["bucket"]._signer._credentials
    monkeypatch.setattr(credentials, "access_key", "renewed")
    fake_s3.rule = lambda request: s3_error(400, "ExpiredToken") if "refused" in request.target else None
    assert storage.read("a") == storage.read("a") == b"x"
    assert fake_s3.server.requests[-1].query["X-Amz-Credential"].startswith("renewed/")


@pytest.mark.parametrize("limit", [128, 6, 1])
def test_ranges_are_read_side_by_side_up_to_the_limit(monkeypatch, limit):
    monkeypatch.setattr(web, "IN_FLIGHT", limit)
    in_flight = set()
    counts = []
    is_full = asyncio.Event()

    async def read(site, name, start, end):
        in_flight.add(start)
        counts.append(len(in_flight))
        if len(in_flight) == limit:
            asyncio.get_running_loop().call_later(0.01, is_full.set)
        await asyncio.wait_for(is_full.wait(), 30)
        in_flight.remove(start)
        return b"%d" % start

    monkeypatch.setattr(web.Site, "_read", read)
    found = resolve(URL).read_ranges([("a", start, start + 1) for start in range(300)])
    assert found == [b"%d" % start for start in range(300)]
    assert max(counts) == limit


def test_plain_http_loads_no_certificates(fake_s3, monkeypatch):
    monkeypatch.setattr(ssl.SSLContext, "load_verify_locations", None)
    write_and_read(URL, key="of a new client", secret="x", retry_seconds=0)


def test_s3fs_is_asked_for_a_client_only_once(fake_s3, monkeypatch):
    """s3fs 2026.2 would make a new one each time."""
    asked = []
    set_session = S3FileSystem.set_session
    monkeypatch.setattr(S3FileSystem, "set_session", lambda system: asked.append(1) or set_session(system))
    write_and_read(URL, key="of one client", secret="x")
    assert len(asked) == 1


def test_services_are_described_as_botocore_describes_them(monkeypatch, tmp_path):
    (tmp_path / "sts/2999-01-01").mkdir(parents=True)
    (tmp_path / "sts/2999-01-01/service-2.json").write_text('{"the user": "has another"}')
    monkeypatch.setenv("AWS_DATA_PATH", str(tmp_path))
    ours = quick_session().get_component("data_loader")
    theirs = AioSession().get_component("data_loader")
    assert ours.load_data_with_path("endpoints") == theirs.load_data_with_path("endpoints")
    for wanted in [("s3", "service-2"), ("s3", "endpoint-rule-set-1"), ("sso", "service-2")]:
        assert ours.load_service_model(*wanted) == theirs.load_service_model(*wanted)
    assert ours.load_service_model("sts", "service-2") == {"the user": "has another"}
    with pytest.raises(DataNotFoundError):
        ours.load_service_model("no-such-service", "service-2")


@pytest.fixture
def amazon(fake_s3, monkeypatch):
    """Amazon's host names, every one of which leads to the fake."""

    async def to_the_fake(connector, host, port, traces=None):
        address = {"hostname": host, "host": "127.0.0.1", "port": fake_s3.server.server_port}
        return [address | {"family": socket.AF_INET, "proto": 0, "flags": 0}]

    monkeypatch.setattr(aiohttp.TCPConnector, "_resolve_host", to_the_fake)
    for name in ("AWS_ENDPOINT_URL", "AWS_REGION", "AWS_DEFAULT_REGION"):
        monkeypatch.delenv(name)
    return fake_s3


def signed_region(request):
    credential = request.query.get("X-Amz-Credential") or request.headers.get("Authorization", "")
    return next(iter(re.findall(r"/\d{8}/([^/]+)/s3/", credential)), None)


@pytest.mark.parametrize("told", ["option", "AWS_REGION", "AWS_DEFAULT_REGION", "400", "301", "307"])
def test_a_bucket_is_read_from_its_own_regional_host(amazon, monkeypatch, told):
    bucket = f"b-{secrets.token_hex(4)}"
    host = f"{bucket}.s3.eu-south-1.amazonaws.com"
    hint = {"x-amz-bucket-region": "eu-south-1"}

    def rule(request):
        if request.headers["Host"] == host:
            return None if signed_region(request) == "eu-south-1" else s3_error(403, "AccessDenied")
        if told == "307":
            return s3_error(307, "TemporaryRedirect", headers={"Location": f"http://{host}{request.target}"})
        if told == "301":
            return s3_error(301, "PermanentRedirect", headers=hint)
        return s3_error(400, "IllegalLocationConstraintException", headers=hint if told == "400" else {})

    amazon.rule = rule
    options = {"use_ssl": False}
    if told == "option":
        options["client_kwargs"] = {"region_name": "eu-south-1"}
    elif told.startswith("AWS"):
        monkeypatch.setenv(told, "eu-south-1")
    write_and_read(f"s3://{bucket}/data", **options)
    assert {request.headers["Host"] for request in amazon.server.requests if request.is_presigned} == {host}


@pytest.mark.parametrize("status", [301, 302, 307, 308])
def test_a_redirect_to_another_server_is_refused_and_nothing_goes_there(fake_s3, status):
    storage = resolve(URL, {"key": "a", "secret": "b", "token": "hunter2"})
    with serving(lambda request: (200, {}, b"")) as other:
        fake_s3.rule = lambda request: s3_error(status, "Moved", headers={"Location": f"{other.url}/a?sig=1"})
        for call in (lambda: storage.read("a"), lambda: storage.put("a", b"x"), lambda: list(storage.list())):
            with pytest.raises(cs.StorageError, match=f"redirected to {other.url}/a, "):
                call()
    assert not other.requests


def test_an_access_point_is_named_by_its_arn(amazon):
    write_and_read("s3://arn:aws:s3:eu-west-1:123456789012:accesspoint/mine/data", use_ssl=False)
    hosts = {request.headers["Host"] for request in amazon.server.requests}
    assert hosts == {"mine-123456789012.s3-accesspoint.eu-west-1.amazonaws.com"}
    assert all(key.startswith("data/") for key in amazon.objects)


def test_a_cached_version_is_not_that_of_another_profile_s_server(fake_s3, monkeypatch, tmp_path):
    servers = {"one": fake_s3.server.url, "two": f"http://127.0.0.1:{s3_server.free_port()}"}
    profile = "[profile {}]\nendpoint_url = {}\naws_access_key_id = a\naws_secret_access_key = b\n"
    (tmp_path / "config").write_text("".join(profile.format(*item) for item in servers.items()))
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    write_and_read(URL, profile="one")
    cs.open(URL, storage_options={"profile": "one"}).prefetch()
    with pytest.raises(cs.StorageError, match="Cannot reach"):
        cs.open(URL, version=1, storage_options={"profile": "two", "retry_seconds": 0})


def test_a_tenant_s_bucket_is_accepted(fake_s3):
    write_and_read("s3://tenant:bucket/data")
    assert {request.path.split("/")[1] for request in fake_s3.server.requests} == {"tenant:bucket"}


@pytest.mark.parametrize("url", ["s3://name:hunter2@bucket/a", "s3://name:hunter2/more@bucket/a"])
def test_a_key_in_a_url_is_refused_and_not_shown(url):
    with pytest.raises(cs.UsageError) as caught:
        s3_bucket.split_url(url)
    assert "hunter2" not in str(caught.value)


def test_the_options_of_s3fs_are_accepted_and_others_named(fake_s3):
    tuning = {"default_block_size": 1 << 23, "default_cache_type": "none", "cache_regions": True}
    write_and_read(URL, **tuning, version_aware=True, username="someone", password="x", region_name="mars-1")
    assert {signed_region(request) for request in fake_s3.server.requests} == {"mars-1"}
    with pytest.raises(cs.UsageError, match="no option 'endpoint'"):
        cs.open(URL, storage_options={"endpoint": "x"})


def test_a_session_of_the_user_s_sees_every_request(fake_s3):
    from aiobotocore.session import AioSession

    session = AioSession()
    seen = []
    session.register("before-send.s3", lambda **_: seen.append(1))
    write_and_read(URL, session=session)
    assert len(seen) == len(fake_s3.server.requests)


@pytest.mark.parametrize(
    "options", [{"requester_pays": True}, {"s3_additional_kwargs": {"RequestPayer": "requester"}}]
)
def test_the_requester_pays_for_reads_too(fake_s3, options):
    fake_s3.rule = lambda request: (
        None if request.headers["x-amz-request-payer"] else s3_error(403, "AccessDenied")
    )
    write_and_read(URL, **options)
    assert all(request.headers["x-amz-request-payer"] for request in fake_s3.server.requests)


@pytest.fixture(scope="module")
def tls_server(tmp_path_factory):
    if not shutil.which("minio"):
        pytest.skip("TLS needs MinIO")
    with s3_server.S3Server(tmp_path_factory.mktemp("tls"), tls=True) as server:
        yield server


@pytest.fixture
def tls_url(tls_server, monkeypatch):
    set_environment(monkeypatch, tls_server.environment())
    monkeypatch.delenv("REQUESTS_CA_BUNDLE", raising=False)
    return tls_server.new_url()


@pytest.mark.parametrize("way", ["config", "AWS_CA_BUNDLE", "REQUESTS_CA_BUNDLE", "path", "unverified"])
def test_reads_trust_the_certificates_that_writes_do(tls_url, tls_server, monkeypatch, tmp_path, way):
    options = {}
    if way == "config":
        (tmp_path / "config").write_text(f"[default]\nca_bundle = {tls_server.authority}\n")
        monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    elif way.endswith("BUNDLE"):
        monkeypatch.setenv(way, str(tls_server.authority))
    else:
        options["client_kwargs"] = {"verify": tls_server.authority if way == "path" else False}
    monkeypatch.setattr("chunkstore.storage.s3_client.Presigner.note_refusal", None)
    write_and_read(tls_url, **options)


def test_an_unknown_or_missing_certificate_is_named_at_once(tls_url, tmp_path):
    with pytest.raises(cs.StorageError, match=r"certificate .* was not accepted"):
        cs.open(tls_url)
    with pytest.raises(cs.UsageError, match="Cannot load the certificates"):
        cs.open(tls_url, storage_options={"client_kwargs": {"verify": str(tmp_path / "none.pem")}})


def test_objects_under_the_customer_s_key_are_read(tls_url, tls_server, monkeypatch):
    monkeypatch.setenv("AWS_CA_BUNDLE", str(tls_server.authority))
    monkeypatch.setattr(cloud, "PART", 5 << 20)
    key = {"SSECustomerAlgorithm": "AES256", "SSECustomerKey": "k" * 32}
    write_and_read(tls_url, s3_additional_kwargs=key)
    files = files_at(tls_url, {"s3_additional_kwargs": key})
    files.write_bytes(f"{tls_url}.tar", bytes(6 << 20))
    assert files.read_bytes(f"{tls_url}.tar") == bytes(6 << 20)
    with pytest.raises(cs.StorageError, match="400"):
        read(tls_url)


@pytest.mark.parametrize("way", ["config", "variable", "no scheme"])
def test_reads_go_through_the_proxy_that_writes_do(fake_s3, monkeypatch, way):
    options = {"endpoint_url": f"http://127.0.0.1:{s3_server.free_port()}"}
    if way == "config":
        options["config_kwargs"] = {"proxies": {"http": fake_s3.server.url}}
    else:
        monkeypatch.setenv("HTTP_PROXY", fake_s3.server.url.removeprefix("http://" * (way == "no scheme")))
    write_and_read(URL, **options)
    assert all(request.target.startswith(options["endpoint_url"]) for request in fake_s3.server.requests)


def test_a_host_and_port_are_spared_the_proxy(fake_s3, monkeypatch):
    with serving(lambda request: (502, {}, b"")) as proxy:
        monkeypatch.setenv("HTTP_PROXY", proxy.url)
        monkeypatch.setenv("NO_PROXY", fake_s3.server.url.removeprefix("http://"))
        write_and_read(URL)
    assert not proxy.requests


def test_reads_honour_the_time_out(fake_s3):
    storage = resolve(URL, {"config_kwargs": {"read_timeout": 0.5}, "retry_seconds": 0})
    storage.put("a", b"x")
    storage.read("a")
    fake_s3.rule = lambda request: time.sleep(3)
    with pytest.raises(cs.StorageError, match="Timeout"):
        storage.read("a")
    assert fake_s3.server.requests[-1].is_presigned


def test_a_bucket_that_forbids_presigned_requests_is_read_without_them(fake_s3):
    fake_s3.rule = lambda request: s3_error(403, "AccessDenied") if request.is_presigned else None
    write_and_read(URL)
    assert read(URL) == FEW
    assert sum(request.is_presigned for request in fake_s3.server.requests) <= 6


def test_a_bucket_that_allows_only_get_object_opens(s3_url, s3_server):
    bucket = f"b-{secrets.token_hex(4)}"
    s3_server.request("PUT", f"/{bucket}")
    build(f"s3://{bucket}/data", FEW[:3])
    with cs.edit(f"s3://{bucket}/data") as writer:
        for sample in FEW[3:]:
            writer.append(sample)
    rule = {
        "Effect": "Allow",
        "Principal": "*",
        "Action": "s3:GetObject",
        "Resource": f"arn:aws:s3:::{bucket}/*",
    }
    policy = {"Version": "2012-10-17", "Statement": [rule]}
    s3_server.request("PUT", f"/{bucket}?policy=", json.dumps(policy).encode())
    assert read(f"s3://{bucket}/data", anon=True) == FEW


@pytest.mark.parametrize("source", ["file", "process"])
@pytest.mark.slow
def test_renewed_credentials_serve_new_and_open_datasets(fake_s3, monkeypatch, tmp_path, source):
    def renew(key):
        (tmp_path / "key").write_text(json.dumps({"Version": 1, "AccessKeyId": key, "SecretAccessKey": "x"}))
        settings = f"aws_access_key_id = {key}\naws_secret_access_key = x"
        if source == "process":
            program = "import sys; print(open(sys.argv[1]).read())"
            settings = f'credential_process = {sys.executable} -Sc "{program}" {tmp_path / "key"}'
        (tmp_path / "credentials").write_text(f"[default]\n{settings}\n")
        fake_s3.rule = lambda request: (
            None if key in request.target + str(request.headers) else s3_error(400, "ExpiredToken")
        )

    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    renew("KEYONE")
    write_and_read(URL)
    ds = cs.open(URL, cache_dir=None)
    renew("KEYTWO")
    assert read(URL) == FEW
    renew("KEYTEN")
    assert ds.take([5, 1]) == [FEW[5], FEW[1]]


def test_a_bucket_with_object_lock_gets_digests(fake_s3, monkeypatch):
    def rule(request):
        digest = base64.b64encode(hashlib.md5(request.body).digest()).decode()
        if request.method == "PUT" and request.headers["Content-MD5"] != digest:
            return s3_error(400, "InvalidRequest", "Content-MD5 is required with Object Lock parameters")

    fake_s3.rule = rule
    write_and_read(URL)
    monkeypatch.setattr(cloud, "PART", 1000)
    files_at(URL).write_bytes("s3://bucket/a.tar", bytes(range(250)) * 10)
    assert fake_s3.objects["a.tar"] == bytes(range(250)) * 10


def test_parts_are_of_one_size_until_the_limit_is_near():
    sizes = [s3.part_size(number, {}) for number in range(10_000)]
    assert sum(size for size in sizes if size == sizes[0]) > 140 << 30
    assert sum(sizes) > 1 << 40
    assert max(sizes) <= 5 << 30
    fixed = {"fixed_upload_size": True, "default_block_size": 100 << 20}
    assert {s3.part_size(number, fixed) for number in range(10_000)} == {100 << 20}


@pytest.mark.parametrize("sizes", [[0, 9], [10], [3, 7, 0, 10], [4, 4, 4], [1, 35, 4], [25]])
def test_writes_of_any_size_are_cut_into_whole_parts(fake_s3, monkeypatch, sizes):
    monkeypatch.setattr(cloud, "PART", 10)
    pieces = list(map(secrets.token_bytes, sizes))
    with publishing(files_at(URL).write("s3://bucket/a.tar")) as sink:
        sink.write(pieces[:1])
        sink.write(list(map(memoryview, pieces[1:])))
    assert fake_s3.objects["a.tar"] == b"".join(pieces)
    assert all(len(fake_s3.parts[number]) == 10 for number in range(1, len(fake_s3.parts)))


def test_a_checksum_that_the_user_asks_for_covers_the_parts(s3_url, monkeypatch):
    monkeypatch.setattr(cloud, "PART", 5 << 20)
    files = files_at(s3_url, {"s3_additional_kwargs": {"ChecksumAlgorithm": "SHA256"}})
    files.write_bytes(f"{s3_url}/a.tar", bytes(6 << 20))
    assert files.stat(f"{s3_url}/a.tar").size == 6 << 20


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("RequestTimeTooSkewed", "The difference between the request time and the current time is too large"),
        ("InvalidObjectState", "The operation is not valid for the object's storage class"),
        ("SomethingNew", "Ask your administrator"),
    ],
)
def test_a_refusal_has_the_service_s_own_code_and_message(fake_s3, code, message):
    ds = build(URL, FEW)
    fake_s3.rule = lambda request: s3_error(403, code, message)
    for call in (lambda: ds[3], lambda: cs.open(URL), lambda: files_at(URL).stat(f"{URL}.tar")):
        with pytest.raises(cs.StorageError, match=f"{code}: {message}") as caught:
            call()
        assert "credentials" not in str(caught.value)


def test_neither_s3fs_nor_botocore_retries_on_its_own(fake_s3):
    fake_s3.rule = lambda request: s3_error(503, "SlowDown")
    with pytest.raises(cs.StorageError, match="503 SlowDown"):
        resolve(URL, {"retry_seconds": 0, "config_kwargs": {"retries": {"max_attempts": 9}}}).put("a", b"")
    assert len(fake_s3.server.requests) == 1


def test_a_throttled_request_waits_as_it_is_asked_to(fake_s3):
    fake_s3.rule = lambda request: s3_error(429, "TooManyRequests", headers={"Retry-After": "120"})
    with pytest.raises(cs.StorageError, match="asks for a wait of 120 s"):
        resolve(URL, {"retry_seconds": 5}).read("a")
    assert len(fake_s3.server.requests) == 1


@pytest.mark.slow
def test_versions_outlive_a_listing_in_no_order(fake_s3):
    fake_s3.shuffles = True
    build(URL, SAMPLES[:1])
    for sample in SAMPLES[1:12]:
        with cs.edit(URL) as writer:
            writer.append(sample)
    del fake_s3.objects["data/versions/latest.msgpack"]
    assert cs.open(URL).version == 12
    assert sorted(cs.gc(URL, keep_versions=3, older_than=NOW).expired_versions) == list(range(1, 10))
    assert list(cs.open(URL, version=10)) == SAMPLES[:10]


@pytest.mark.parametrize("is_reply_lost", [False, True])
def test_an_upload_that_is_gone_counts_as_done_only_after_a_lost_reply(fake_s3, monkeypatch, is_reply_lost):
    monkeypatch.setattr(cloud, "PART", 1000)
    fake_s3.objects["a.tar"] = bytes(2500)
    new = b"n" * 2500

    def rule(request):
        if request.method != "POST" or "uploadId" not in request.query:
            return None
        if is_reply_lost and fake_s3.objects["a.tar"] != new:
            fake_s3.objects["a.tar"] = new
            return s3_error(500, "InternalError")
        return s3_error(404, "NoSuchUpload")

    fake_s3.rule = rule
    if is_reply_lost:
        files_at(URL).write_bytes("s3://bucket/a.tar", new)
        assert fake_s3.objects["a.tar"] == new
    else:
        with pytest.raises(cs.StorageError, match="was aborted"):
            files_at(URL).write_bytes("s3://bucket/a.tar", new)


def test_an_export_needs_no_right_to_read_its_shards(fake_s3):
    def rule(request):
        if request.method == "GET" and ".tar" in request.target:
            return s3_error(403, "AccessDenied")

    fake_s3.rule = rule
    assert cs.export_tars(build("memory://write-only", FEW), "s3://bucket/%d.tar").samples == len(FEW)
    assert list(fake_s3.objects) == ["0.tar"]
