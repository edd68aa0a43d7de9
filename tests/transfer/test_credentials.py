"""Credentials go only to the store that they were given for, and into no pickle."""

import copy
import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress

import pytest
from typer.testing import CliRunner

import chunkstore as cs
from chunkstore.cli.app import app
from chunkstore.storage.grant import Grant
from chunkstore.storage.place import Place
from tests.storage.mocks import file_in, serving
from tests.support import run_python, write_image_shards

TOKEN = {"headers": {"X-Token": "hunter2"}}


@pytest.fixture
def hosts(tmp_path, monkeypatch):
    """A host that wants the token, and another. Both serve the shards, and a dataset of them."""
    monkeypatch.chdir(tmp_path)
    write_image_shards(tmp_path / "tars", 2)
    cs.import_tars("tars", "ds")

    def guarded(asked):
        if asked.headers.get("X-Token") != "hunter2" and "sig=hunter2" not in asked.target:
            return 403, {}, b""
        return file_in(tmp_path, asked, asked.path)

    with serving(guarded) as own, serving(lambda asked: file_in(tmp_path, asked, asked.path)) as other:
        yield own, other


def got_token(server):
    return any("X-Token" in asked.headers for asked in server.requests)


@pytest.mark.parametrize(
    "source",
    [
        "{other}/tars/s-000.tar",
        "${{SRC}}/tars/s-000.tar",
        "{own}/tars/s-000.tar::{other}/tars/s-001.tar",
        "{{{own},{other}}}/tars/s-000.tar",
        "list.txt",
        "{own}/list.txt",
    ],
)
@pytest.mark.parametrize(
    "job", [cs.import_tars, lambda source, url, **options: cs.repair(url, source, **options)]
)
def test_a_datasets_options_reach_no_other_host(hosts, tmp_path, monkeypatch, job, source):
    own, other = hosts
    monkeypatch.setenv("WDS_SRC", other.url)
    (tmp_path / "list.txt").write_text(f"{other.url}/tars/s-000.tar\n")
    with suppress(cs.StorageError, cs.DatasetExistsError):  # A web server is read-only.
        job(source.format(own=own.url, other=other.url), f"{own.url}/ds", storage_options=TOKEN)
    assert other.requests and not got_token(other)


def test_a_remote_list_or_mix_file_takes_its_options_to_no_other_host(hosts, tmp_path):
    own, other = hosts
    (tmp_path / "list.txt").write_text(f"{other.url}/tars/s-000.tar\ntars/s-001.tar\n")
    assert cs.import_tars(f"{own.url}/list.txt", "new", source_options=TOKEN).samples == 40
    entries = f"[{{url: '{other.url}/ds'}}, {{url: ds}}, {{shards: '{other.url}/tars/s-000.tar'}}]"
    (tmp_path / "mix.ds.yml").write_text(f"datasets: {entries}")
    assert len(list(cs.load_mix(f"{own.url}/mix.ds.yml", storage_options=TOKEN))) == 100
    assert not got_token(other)


def test_credentials_for_sources_on_two_hosts_are_refused(hosts):
    own, other = hosts
    sources = [f"{own.url}/tars/s-000.tar", f"{other.url}/tars/s-001.tar"]
    with pytest.raises(cs.UsageError, match="not clear whether those are for"):
        cs.import_tars(sources, "new", source_options=TOKEN)
    assert not other.requests


@pytest.mark.parametrize(
    "command", ["export {url} {target}/%d.tar", "restore {url} {target}", "copy {url} {target}"]
)
def test_the_command_line_gives_a_datasets_options_to_no_other_store(hosts, s3_url, command):
    """S3 would refuse the option `headers`."""
    words = command.format(url=f"{hosts[0].url}/ds", target=s3_url).split()
    result = CliRunner().invoke(app, [*words, "-o", 'headers={"X-Token": "hunter2"}'])
    assert result.exit_code == 0, result.stderr


@pytest.mark.parametrize(
    ("url", "other", "is_same"),
    [
        ("s3://a/x", "s3a://b/y", True),
        ("gs://a/x", "gcs://b/y", True),
        ("s3://a/x", "gs://a/x", False),
        ("https://host/x", "https://HOST:443/y?q=1", True),
        ("https://host/x", "http://host/x", False),
        ("https://host/x", "https://host:444/x", False),
        ("https://host/x", "https://host@evil/x", False),
        ("https://host/x", "https://evil/?https://host/", False),
        ("http://[::1]:80/x", "http://[::2]:80/x", False),
        ("sftp://me@host/x", "sftp://me@evil/x", False),
        ("abfs://c@a.dfs.core.windows.net/x", "abfs://c@b.dfs.core.windows.net/x", False),
        ("zip://a.tar::sftp://host/x.zip", "zip://b.tar::sftp://host/y.zip", True),
        ("zip://a.tar::sftp://host/x.zip", "zip://a.tar::sftp://evil/x.zip", False),
    ],
)
def test_which_places_are_one_store(url, other, is_same):
    assert Grant.beside(url, TOKEN).place(other).options == (TOKEN if is_same else {})


def test_a_remote_file_may_name_a_bucket_for_the_options_but_not_a_server():
    grant = Grant({"password": "hunter2"})
    grant.place("https://host/list.txt")
    grant.settle()
    assert not grant.place("sftp://evil/a.tar").options
    assert grant.place("s3://bucket/a.tar").options


@pytest.mark.parametrize(
    "options",
    [
        {"key": "hunter2", "secret": "hunter2", "token": "hunter2"},
        {"client_kwargs": {"aws_secret_access_key": "hunter2", "endpoint_url": "http://me:hunter2@host"}},
        {"s3_additional_kwargs": {"SSECustomerKey": b"hunter2"}},
        {"connection_string": "AccountKey=hunter2", "something_new": ["hunter2"]},
    ],
)
def test_only_options_that_are_known_to_be_public_are_pickled(options):
    data = pickle.dumps(Place("s3://bucket/x", options | {"region_name": "eu-west-1", "anon": False}))
    assert b"hunter2" not in data and b"eu-west-1" in data and b"anon" in data


def opened(hosts, how):
    own, _ = hosts
    if how == "query":
        return cs.open(f"{own.url}/ds?sig=hunter2", cache_dir=None)
    if how == "options":
        return cs.open(f"{own.url}/ds", storage_options=TOKEN, cache_dir=None)
    cs.import_tars(f"{own.url}/tars/s-00{{0,1}}.tar", "index", in_place=True, source_options=TOKEN)
    return cs.open("index", source_root=own.url, source_options=TOKEN, cache_dir=None)


@pytest.mark.parametrize("how", ["options", "query", "tars"])
def test_a_pickle_holds_no_secret_and_loads_without_it(hosts, tmp_path, how):
    ds = opened(hosts, how)
    things = [ds, ds[2:5].field("jpg"), cs.mix([ds]), cs.Loader(ds, 4, shuffle=True)]
    data = pickle.dumps(things)
    assert b"hunter2" not in data
    for again in (pickle.loads(data)[0], copy.deepcopy(ds), copy.copy(ds)):
        assert again[3] == ds[3]
    (tmp_path / "checkpoint").write_bytes(data)
    code = (
        "import pickle, sys; ds = pickle.load(open(sys.argv[1], 'rb'))[0]; print(len(ds), flush=True); ds[3]"
    )
    elsewhere = run_python(code, tmp_path / "checkpoint")
    assert elsewhere.stdout == "40\n" and "403" in elsewhere.stderr


@pytest.mark.slow
def test_workers_do_get_the_credentials(hosts, tmp_path):
    ds = opened(hosts, "options")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert pool.submit(list, ds[:2]).result() == list(ds[:2])
    from loky import ProcessPoolExecutor as OtherPool

    with OtherPool(1) as pool:
        assert cs.copy(ds, tmp_path / "copy", executor=pool).samples == 40
        source = f"{hosts[0].url}/tars/s-000.tar"
        assert cs.import_tars(source, tmp_path / "new", source_options=TOKEN, executor=pool).samples == 20
