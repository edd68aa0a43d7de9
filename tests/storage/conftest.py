import pytest

from tests.storage.mocks import FakeS3, serving


@pytest.fixture
def fake_s3(monkeypatch):
    """A `FakeS3` that all S3 requests go to. Its `server` keeps them."""
    bucket = FakeS3()
    with serving(bucket) as bucket.server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", bucket.server.url)
        yield bucket
