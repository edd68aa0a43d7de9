import http.client
import secrets
import shutil
from contextlib import closing, contextmanager
from types import SimpleNamespace

import pytest

from chunkstore.storage import cloud as clouds
from chunkstore.storage import http as web_store
from tests.storage.google_mock import FakeGoogle, google_error
from tests.storage.mocks import FakeS3, serving
from tools import azure_server


@pytest.fixture(autouse=True)
def unknown_servers():
    """A server may get the port of an earlier test's."""
    web_store._redirect_counts.clear()
    clouds._proven.clear()


@pytest.fixture
def fake_s3(monkeypatch):
    """A `FakeS3` that all S3 requests go to. Its `server` keeps them."""
    bucket = FakeS3()
    with serving(bucket) as bucket.server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", bucket.server.url)
        yield bucket


@contextmanager
def ruled(answer, **facts):
    """A cloud whose `rule(request)` may answer in place of its `answer(request)`."""
    cloud = SimpleNamespace(answer=answer, rule=lambda request: None, **facts)
    with serving(lambda request: cloud.rule(request) or answer(request)) as cloud.server:
        yield cloud


@pytest.fixture
def google():
    """An empty `url` on a mock of Google's store, and the `options` for the real gcsfs to reach it."""
    pytest.importorskip("gcsfs")

    def error(status, code="", headers=None):
        return google_error(status, code, headers)

    with ruled(FakeGoogle(), bucket="gs://bucket", url="gs://bucket/data", error=error) as cloud:
        cloud.options = {"token": "anon", "endpoint_url": cloud.server.url}
        yield cloud


@pytest.fixture(scope="session")
def azurite(tmp_path_factory):
    pytest.importorskip("adlfs")
    if not shutil.which(azure_server.PROGRAM):
        pytest.skip("Azurite is not installed")
    with azure_server.running(tmp_path_factory.mktemp("azurite")) as endpoint:
        yield endpoint


@pytest.fixture
def azure(azurite):
    """The same on Azurite, in a new container. `client` is Azure's own for that."""
    from azure.storage.blob import ContainerClient

    def forward(request):
        with closing(http.client.HTTPConnection(azurite.removeprefix("http://"), timeout=60)) as connection:
            connection.request(request.method, request.target, request.body, dict(request.headers))
            response = connection.getresponse()
            headers = {name.title(): value for name, value in response.getheaders()}
            return response.status, headers | {"Transfer-Encoding": None}, response.read()

    def error(status, code="", headers=None):
        body = f"<Error><Code>{code}</Code><Message>No.</Message></Error>".encode()
        return status, {"x-ms-error-code": code, "Content-Type": "application/xml", **(headers or {})}, body

    name = f"c-{secrets.token_hex(6)}"
    with (
        ContainerClient.from_connection_string(azure_server.connection_string(azurite), name) as client,
        ruled(forward, bucket=f"az://{name}", url=f"az://{name}/data", error=error, client=client) as cloud,
    ):
        client.create_container()
        cloud.options = {"connection_string": azure_server.connection_string(cloud.server.url)}
        yield cloud


@pytest.fixture(params=["google", pytest.param("azure", marks=pytest.mark.slow)])
def cloud(request):
    return request.getfixturevalue(request.param)
