"""`verify`, `compact`, `where` and `map` give the same on threads, on processes and on Dask."""

import json
import shutil

import pytest

import chunkstore as cs
from chunkstore.tables import fanning, streams
from tests.jobs.work import CHANGERS, MAKERS, content_of
from tests.support import build


@pytest.fixture(scope="module")
def dask(tmp_path_factory):
    distributed = pytest.importorskip("distributed")
    loopback = {"host": "127.0.0.1", "dashboard_address": None, "worker_dashboard_address": "127.0.0.1:0"}
    with (
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            local_directory=str(tmp_path_factory.mktemp("dask")),
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
            **loopback,
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        yield client.get_executor()


@pytest.fixture(params=["threads", pytest.param("dask", marks=pytest.mark.slow)])
def crew(request):
    return {"workers": 3} if request.param == "threads" else {"executor": request.getfixturevalue("dask")}


def test_verify_finds_the_same_damage(inputs, tmp_path, crew):
    url = shutil.copytree(inputs / "source", tmp_path / "ds")
    assert cs.verify(url, **crew) == cs.verify(url, workers=1)
    assert cs.verify(url, **crew).ok
    objects = [
        path for folder in ("segments", "keys") for path in url.glob(f"{folder}/**/*") if path.is_file()
    ]
    for path in sorted(objects)[::3]:
        whole = path.read_bytes()
        path.chmod(0o600)
        path.write_bytes(whole[: len(whole) // 2])
        report = cs.verify(url, **crew)
        assert not report.ok
        assert report == cs.verify(url, workers=1)
        path.write_bytes(whole)


def test_jobs_write_the_same(inputs, tmp_path, crew):
    for name, options in (("alone", {"workers": 1}), ("crew", crew)):
        MAKERS["map"](inputs, tmp_path / f"map-{name}", **options)
        url = shutil.copytree(inputs / "source", tmp_path / name)
        CHANGERS["derive"](url, **options)
        assert cs.compact(url, **options).changed
    assert content_of(tmp_path / "crew") == content_of(tmp_path / "alone")
    assert content_of(tmp_path / "map-crew") == content_of(tmp_path / "map-alone")


def test_where_chooses_the_same(tmp_path, crew, monkeypatch):
    monkeypatch.setattr(fanning, "_LEAST_SAMPLES", 16)
    monkeypatch.setattr(streams, "_DECODED_BATCH_ROWS", 8)
    kinds = [1, "1", 2.5, None, True]
    documents = [{"v": kinds[number % 5]} | ({"rare": 1} if number == 70 else {}) for number in range(100)]
    ds = build(tmp_path, [{"json": json.dumps(own).encode(), "n": n} for n, own in enumerate(documents)])[
        ::-1
    ]

    def chosen(condition, *parameters):
        return ds.where(condition, *parameters, **crew).field("n").values()

    assert chosen("json.v >= ?", 1) == [n for n in range(99, -1, -1) if n % 5 in (0, 2)]
    assert chosen("json.rare = 1") == [70]
    assert chosen("n = (SELECT max(n) FROM samples)") == [99]
    assert chosen("n < 0") == []
    with pytest.raises(cs.UnknownKeyError, match=r"Did you mean json\.rare"):
        chosen("json.rar = 1")
    with pytest.raises(cs.UnknownKeyError, match="no column 'jsn"):
        chosen("jsn.v = 1")


@pytest.mark.slow
def test_where_in_processes(tmp_path, monkeypatch):
    monkeypatch.setattr(fanning, "_LEAST_SAMPLES", 16)
    monkeypatch.setattr(fanning, "_PROCESSES_FROM", 0)
    samples = [
        {"__key__": f"s{n}", "n": n, "meta": {"n": n}, "msgpack": b"\x81\xa1n\x01"} for n in range(200)
    ]
    for broken in (49, 50, 199):
        samples[broken]["msgpack"] = b"\x81"
    ds = build(tmp_path, samples)
    assert ds.where("meta.n % 50 = 1", workers=2).field("n").values() == [1, 51, 101, 151]
    with pytest.raises(cs.DecodeError, match="'s49'"):
        ds.where("msgpack.n = 1", workers=2)
