"""Fixtures for every test. No test reaches the user's cache, keys or network."""

import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from chunkstore.format import key_runs
from chunkstore.read.tar_files import OPENED_IN_PLACE
from chunkstore.storage import local
from chunkstore.write import thresholds
from tools import azure_server
from tools import s3_server as s3
from tools.fault_proxy import FaultProxy

_FOREIGN_VARIABLES = ("AWS_", "AZURE_", "GOOGLE_", "GCSFS_", "FSSPEC_", "CHUNKSTORE_")

settings.register_profile(
    "quick",
    max_examples=50,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def isolated_session(tmp_path_factory):
    """Covers fixtures of wider scope too. Clouds are at a closed loopback port unless a test says."""
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.upper().startswith(_FOREIGN_VARIABLES) or name.upper().endswith("_PROXY"):
                patch.delenv(name)
        closed = f"http://127.0.0.1:{s3.free_port()}"
        set_environment(patch, s3.environment(closed))
        patch.setenv("AZURE_STORAGE_CONNECTION_STRING", azure_server.connection_string(closed))
        set_environment(patch, {"STORAGE_EMULATOR_HOST": closed, "NO_GCE_CHECK": "true", "DO_NOT_TRACK": "1"})
        patch.setenv("CHUNKSTORE_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def cache_dir(tmp_path_factory, monkeypatch):
    """This test's own default cache folder, which does not exist yet."""
    folder = tmp_path_factory.getbasetemp() / "caches" / os.urandom(8).hex()
    monkeypatch.setenv("CHUNKSTORE_CACHE_DIR", str(folder))
    return folder


@pytest.fixture(autouse=True)
def no_tars_opened_before():
    """Exports protect the tars of every dataset that the process has opened in place."""
    OPENED_IN_PLACE.clear()


@pytest.fixture(autouse=True)
def objects_can_be_damaged(monkeypatch):
    """Many tests write into stored objects, which only root may do to those that are read-only."""
    if hasattr(os, "geteuid") and os.geteuid():
        monkeypatch.setattr(local, "_OBJECT_MODE", 0o666)


TINY = {
    "SEGMENT_BYTES": 4000, "SEGMENT_ROWS": 17, "STEP_BYTES": 60, "STEP_ROWS": 5, "BUFFERED_BYTES": 40,
    "QUEUED_VALUES": 3, "QUEUED_BYTES": 30, "OPEN_OVERLAYS": 2, "INLINE_ROW_RUNS": 1, "INLINE_BLOB": 30,
    "INLINE_BLOBS": 300, "INLINE_ATTRS": 50, "INLINE_SEGMENTS": 500, "PAGE_BYTES": 900, "RECENT_KEYS": 4,
    "KEYS_CHECKED_EARLY": 4, "DRAFT_KEYS": 5, "KEYS_IN_MEMORY": 8, "KEY_FAN_IN": 2, "SMALL_KEY_RUN": 2,
    "LARGE_KEY_RUN": 20, "FOLDED_LAYERS": 2, "SMALL_OVERLAY": 100, "LARGE_OVERLAY": 2000,
    "STREAMED_BYTES": 40, "TAR_COLUMNS": 2,
}  # fmt: skip


@pytest.fixture
def tiny_thresholds(monkeypatch):
    """So that a few samples reach every overflow, spill, page, fold and merge."""
    assert TINY.keys() == {name for name in vars(thresholds) if name.isupper()}
    for name, value in TINY.items():
        monkeypatch.setattr(thresholds, name, value)
    monkeypatch.setattr(key_runs, "BUCKET_ENTRIES", 4)
    monkeypatch.setattr(key_runs, "PART_BUCKETS", 3)


@pytest.fixture(scope="session")
def testdata():
    """The folder of public shards, which is kept outside the repository."""
    folder = Path(__file__).resolve().parents[2] / "shared" / "testdata"
    if not folder.is_dir():
        pytest.skip("the public shards are not here")
    return folder


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    with s3.S3Server(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def s3_url(s3_server, monkeypatch):
    """A fresh `s3://bucket/prefix`, with the environment set to reach it."""
    set_environment(monkeypatch, s3_server.environment())
    return s3_server.new_url()


@pytest.fixture
def s3_proxy(s3_server, s3_url, monkeypatch):
    """A `FaultProxy` that all S3 requests go through. Its `url` is `s3_url`."""
    with FaultProxy(s3_server.endpoint) as proxy:
        set_environment(monkeypatch, proxy.environment())
        proxy.url = s3_url
        yield proxy


def set_environment(patch, variables):
    for name, value in variables.items():
        patch.setenv(name, value)


@pytest.fixture
def datasets(monkeypatch, tmp_path_factory):
    """Hugging Face's library, offline."""
    home = str(tmp_path_factory.getbasetemp() / "huggingface")
    set_environment(
        monkeypatch,
        {"HF_HOME": home, "HF_DATASETS_OFFLINE": "1", "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"},
    )
    return pytest.importorskip("datasets")


def pytest_make_parametrize_id(val, argname):
    """Bytes may hold the time, as gzip's do, and the workers must agree on each case's name."""
    return argname if isinstance(val, bytes) else None
