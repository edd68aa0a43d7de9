"""derive: it computes each value once, whatever stops it and whoever else writes."""

import signal

import numpy as np
import pytest

import chunkstore as cs
from chunkstore.transfer import derived
from tests.support import build, run_python


@pytest.fixture
def url(tmp_path):
    build(tmp_path / "data", [{"__key__": f"k{n}", "cls": b"%d" % n} for n in range(20)])
    return tmp_path / "data"


def doubled(samples):
    return [2 * int(sample["cls"]) for sample in samples]


def stored(url, name="x"):
    return cs.open(url).field(name).values()


@pytest.mark.parametrize("workers", [None, 3])
def test_only_what_is_lacking_is_computed(url, workers):
    ds = cs.open(url).decode()
    assert cs.derive(ds.subset([3, 1, 3]), lambda samples: [-1, None], into="x").computed == 1
    assert cs.derive(ds, doubled, into="x", batch_size=3, workers=workers) == cs.DeriveReport(computed=19)
    assert stored(url) == [-1 if n == 3 else 2 * n for n in range(20)]
    assert cs.derive(ds, pytest.fail, into="x").computed == 0
    assert cs.open(url).version == 3


def test_a_function_may_use_its_buffer_again(tmp_path):
    with cs.create(tmp_path, split="train") as writer:
        writer.extend({"n": [0, 1, 2, 3]})
    buffer = np.zeros((2, 3), np.float32)

    def embed(samples):
        buffer[:] = [[sample["n"]] for sample in samples]
        return buffer

    ds = cs.open(tmp_path, split="train")
    cs.derive(ds, embed, into="whole", batch_size=2)
    cs.derive(ds, lambda samples: list(embed(samples)), into="rows", batch_size=2)
    for name in ("whole", "rows"):
        assert ds.latest().field(name)[:].tolist() == [[n] * 3 for n in range(4)]


def test_a_killed_run_is_finished_by_the_next(url):
    code = """
import os, signal, sys
import chunkstore as cs
from chunkstore.transfer import derived
derived._COMMIT_SECONDS = 0
def doubled(samples):
    if samples[0]["__key__"] == "k12":
        os.kill(os.getpid(), signal.SIGKILL)
    return [2 * int(sample["cls"]) for sample in samples]
cs.derive(cs.open(sys.argv[1]), doubled, into="x", batch_size=4)
"""
    assert run_python(code, url).returncode == -signal.SIGKILL
    seen = []
    cs.derive(cs.open(url), lambda samples: seen.extend(samples) or doubled(samples), into="x")
    assert [sample["__key__"] for sample in seen] == [f"k{n}" for n in range(12, 20)]
    assert stored(url) == list(range(0, 40, 2))
    assert cs.verify(url).ok


def test_an_error_keeps_what_came_before_it_or_skips_one_sample(url):
    def inverse(samples):
        return [1 / (sample["cls"] - 9) for sample in samples]

    ds = cs.open(url).decode()
    with pytest.raises(ZeroDivisionError) as caught:
        cs.derive(ds, inverse, into="x", batch_size=4)
    assert "from 'k8' to 'k11'" in caught.value.__notes__[0]
    assert cs.open(url).fields["x"].length == 8
    with pytest.warns(UserWarning, match="'k9' was left out: ZeroDivisionError"):
        report = cs.derive(ds, inverse, into="x", batch_size=4, on_error="skip")
    assert (report.computed, len(report.errors)) == (11, 1)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda samples: [1], "1 values for 20 samples"),
        (lambda samples: None, "one value for each sample"),
        (lambda samples: [1, "a"] * 10, "str of sample 'k1'"),
    ],
)
def test_values_that_do_not_fit_are_refused(url, function, message):
    with pytest.raises(cs.SchemaError, match=message):
        cs.derive(cs.open(url), function, into="x", on_error="skip")
    assert cs.open(url).version == 1


def test_it_works_beside_another_writer(url, monkeypatch):
    def meddle(samples):
        if samples[0]["__key__"] == "k10":
            with cs.edit(url) as writer:
                writer.delete(["k0", "k15"])
                writer.update("k1", {"x": -1})
                writer.append({"__key__": "new", "cls": b"50"})
            cs.compact(url)
        return doubled(samples)

    write = derived.Derived._write

    def write_after_a_rival(self, batches, newest):
        if "k2" in cs.open(url):
            with cs.edit(url) as writer:
                writer.delete("k2")
        return write(self, batches, newest)

    monkeypatch.setattr(derived.Derived, "_write", write_after_a_rival)
    assert cs.derive(cs.open(url), meddle, into="x", batch_size=5).computed == 16
    assert stored(url) == [-1, *(2 * n for n in range(3, 20) if n != 15), None]


@pytest.mark.slow
def test_it_runs_on_dask(url, tmp_path):
    distributed = pytest.importorskip("distributed")
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    options |= {
        "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"},
        "worker_dashboard_address": "127.0.0.1:0",
    }
    with (
        distributed.LocalCluster(local_directory=str(tmp_path / "dask"), **options) as cluster,
        distributed.Client(cluster) as client,
    ):
        report = cs.derive(
            cs.open(url).decode(),
            lambda samples: np.array([[sample["cls"]] for sample in samples]),
            into="x",
            batch_size=3,
            executor=client.get_executor(),
        )
    assert report.computed == 20
    assert cs.open(url).field("x")[:].ravel().tolist() == list(range(20))


def test_a_series_that_is_indexed_by_id_goes_by_its_index(tmp_path):
    pandas = pytest.importorskip("pandas")
    ds = build(tmp_path / "ds", [{"__key__": "a", "n": 1}, {"__key__": "b", "n": 2}])
    cs.derive(ds, lambda samples: pandas.Series({"b": 20, "a": 10}), into="x")
    assert [sample["x"] for sample in cs.open(tmp_path / "ds")] == [10, 20]
