"""What `map` and shares cost, the memory of long jobs, and how much of their work leaves the driver."""

from __future__ import annotations

import io
import multiprocessing
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from PIL import Image

import chunkstore as cs
from benchmarks.crops import photo_dataset, photo_shards
from benchmarks.harness import Bench, Case, timed
from benchmarks.jobs import WORKERS
from benchmarks.probe import probe
from benchmarks.results import MIB, OURS, Row, check, rate_row, ratios
from benchmarks.workloads import KEY, Sample, key_of, read_tars
from tools.photos import saved

MANY = 10_000_000
PARTS = 8


def shrink(sample: Sample) -> Sample:
    image = Image.open(io.BytesIO(sample["jpg"]))
    image.thumbnail((256, 256))
    return {KEY: sample[KEY], "jpg": saved(image), "cls": sample["cls"]}


def _shrink_shard(shard: Path, folder: Path) -> None:
    import webdataset

    with webdataset.ShardWriter(f"{folder}/{shard.stem}-%d.tar", verbose=0) as writer:
        for sample in read_tars([shard]):
            writer.write(shrink(sample))


def _shrink_with_webdataset(shards: list[Path], folder: Path) -> None:
    """Forked, so that the processes have torch imported already."""
    with multiprocessing.get_context("fork").Pool(WORKERS) as pool:
        pool.map(partial(_shrink_shard, folder=folder), shards, 1)


def shrinking(bench: Bench) -> Iterator[Row]:
    shards = photo_shards(bench)
    source = photo_dataset(bench)
    last = shrink(source[-1])
    next(read_tars(shards))

    def ours() -> float:
        with bench.scratch() as folder:
            seconds = timed(lambda: cs.map(source, shrink, folder, workers=WORKERS, progress=False))
            made = cs.open(folder)
            check(len(made) == len(source) and made[-1] == last, "map has shrunk the wrong photos")
        return len(source) / seconds

    def theirs() -> float:
        with bench.scratch() as folder:
            seconds = timed(lambda: _shrink_with_webdataset(shards, folder))
            made = list(read_tars(sorted(folder.iterdir())))
            check(
                len(made) == len(source) and made[-1]["jpg"] == last["jpg"], "webdataset's photos are wrong"
            )
        return len(source) / seconds

    rates = bench.interleave({OURS: ours, "webdataset": theirs})
    yield rate_row("map that shrinks photos to 256 px, two workers", rates, ["webdataset"], 1, 1.2)


def relabel(sample: Sample) -> Sample:
    sample["cls"] = b"0"
    return sample


def _rate(bench: Bench, source: cs.Dataset, job: Callable[[Path], object]) -> float:
    with bench.scratch() as folder:
        seconds = timed(partial(job, folder))
        made = cs.open(folder)
        check(len(made) == len(source) and made[-1]["jpg"] == source[-1]["jpg"], "the samples differ")
    return len(source) / seconds


def small_change(bench: Bench) -> Iterator[Row]:
    source = cs.open(bench.dataset("images"))
    options: dict[str, Any] = {"workers": WORKERS, "progress": False}
    jobs = {OURS: partial(cs.map, source, relabel, **options), "copy": partial(cs.copy, source, **options)}
    rates = bench.interleave({name: partial(_rate, bench, source, job) for name, job in jobs.items()})
    yield rate_row("map that changes one small field of images", rates, ["copy"], 0.5, 0.9)


def shares(bench: Bench) -> Iterator[Row]:
    """A copy keeps each imported shard in one piece, and most shares here have one: a second worker idles."""
    source = cs.open(bench.dataset("images"))

    def in_turn(copy: Callable[..., object], url: Path) -> None:
        for number in range(PARTS):
            copy(url, part=(number, PARTS))

    for workers, crew in ((1, "one worker"), (WORKERS, "two workers")):
        whole = partial(cs.copy, source, workers=workers, progress=False)
        jobs = {OURS: partial(in_turn, whole), "one call": whole}
        rates = bench.interleave({name: partial(_rate, bench, source, job) for name, job in jobs.items()})
        figures = ratios(rates["one call"], rates[OURS])
        work = f"copy in {PARTS} shares in turn, {crew}"
        yield Row(work, "times one call's time", figures, "lower", 1.2, None, rates)


@contextmanager
def many_samples(bench: Bench) -> Iterator[Path]:
    """Every thousandth sample is deleted, so that `compact` rewrites it all."""
    count = bench.scaled(MANY, least=2000)
    with bench.scratch() as folder:
        with cs.create(folder) as writer:
            for start in range(0, count, 500_000):
                numbers = np.arange(start, min(start + 500_000, count))
                keys = list(map(key_of, numbers.tolist()))
                writer.extend(
                    {KEY: keys, "label": numbers, "txt": [b"a picture of a thing, of some kind"] * len(keys)}
                )
        with cs.edit(folder) as writer:
            writer.delete(range(0, count, 1000))
        yield folder


def doubled(samples: list[Sample]) -> list[int]:
    return [2 * sample["label"] for sample in samples]


def _run(name: str, url: Path, target: Path, **options: Any) -> None:
    """`derive` and `compact` change `url` itself."""
    ds = cs.open(url)
    if name == "verify":
        check(cs.verify(url, **options).ok, "verify has found damage")
    elif name == "compact":
        check(cs.compact(url, **options).changed, "compact has done nothing")
    elif name == "derive":
        check(cs.derive(ds, doubled, into="double", **options).computed == len(ds), "derive has left samples")
    else:
        report = cs.copy(ds, target, **options) if name == "copy" else cs.map(ds, dict, target, **options)
        check(
            report.samples == len(ds) and cs.open(target)[-1] == ds[-1], f"{name} has written other samples"
        )


def memory(name: str, bench: Bench) -> Iterator[Row]:
    """Memory does not vary as time does, so it has one round."""
    source = bench.shared(many_samples)
    with bench.scratch() as folder:
        url = shutil.copytree(source, folder / "source")
        peak = probe(_run, name, url, folder / "target", workers=WORKERS, progress=False).peak
    work = f"peak memory: {name} of {bench.scaled(MANY, least=2000):,} samples"
    yield Row(work, "MiB a process", [peak / MIB], "lower", 512)


def _drive(name: str, url: Path, address: str) -> float:
    from distributed import Client

    with Client(address) as client:
        executor = client.get_executor(pure=False)
        return timed(partial(_run, name, url, url, executor=executor, progress=False), time.process_time)


def on_dask(name: str, bench: Bench) -> Iterator[Row]:
    """The driver is a process of its own. The scheduler's time is left out of both sides."""
    from distributed import Client, LocalCluster

    source = bench.shared(many_samples)
    loopback = {"host": "127.0.0.1", "dashboard_address": None, "worker_dashboard_address": "127.0.0.1:0"}
    loopback |= {"scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}, "local_directory": bench.temporary}
    figures = []
    with (
        LocalCluster(n_workers=WORKERS, threads_per_worker=1, **loopback) as cluster,
        Client(cluster) as client,
    ):
        client.run(lambda: __import__("chunkstore") and None)
        workers = list(map(psutil.Process, client.run(lambda: psutil.Process().pid).values()))
        for _ in range(bench.rounds):
            with bench.scratch() as folder:
                url = shutil.copytree(source, folder / "source")
                before = sum(sum(worker.cpu_times()[:2]) for worker in workers)
                driver = probe(_drive, name, url, cluster.scheduler_address, watch=False).value
                spent = sum(sum(worker.cpu_times()[:2]) for worker in workers) - before
            figures.append(driver / (driver + spent))
    yield Row(f"{name} on Dask: the driver's CPU", "of all the CPU", figures, "lower", 0.15, 0.05)


CASES: dict[str, Case] = {
    "map/photos": shrinking,
    "map/images": small_change,
    "parts/images": shares,
    **{f"memory/{name}": partial(memory, name) for name in ("copy", "map", "derive", "verify", "compact")},
    **{f"dask/{name}": partial(on_dask, name) for name in ("verify", "compact")},
}
