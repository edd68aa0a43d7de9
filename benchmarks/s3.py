"""The images workload on a loopback S3 server, behind a proxy that counts and delays requests.

A cold open is a fresh process with an empty cache. Its libraries are imported before the clock starts,
but for chunkstore's own client of S3, which it loads when it opens such a URL.
"""

from __future__ import annotations

import io
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain, count
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import s3fs
import soundfile

import chunkstore as cs
from benchmarks import jobs, peers
from benchmarks.harness import Bench, Case, timed
from benchmarks.probe import probe
from benchmarks.results import OURS, RATE, Row, check, cost_row, memory_row, rate_row, ratios, unzip
from benchmarks.workloads import SHARDS, Workload, key_of, make_sample
from tools import s3_server
from tools.fault_proxy import FaultProxy, Stats

BATCH = 256
LATENCY = 0.1
SERIAL = "one request at a time"
SERIAL_READS = 16
CPU_BATCHES = 4
CLIP_SECONDS = 5
SOUND_RATE = 16_000


@dataclass(frozen=True)
class Site:
    proxy: FaultProxy
    workload: Workload
    urls: dict[str, str]
    """Where each contender's copy of the workload is."""

    def watch(self, work: Callable[[], Any], delay: float = 0.0) -> tuple[Any, Stats]:
        self.proxy.configure(delay=delay)
        self.proxy.reset()
        return work(), self.proxy.stats()


@contextmanager
def serve_images(bench: Bench) -> Iterator[Site]:
    workload = bench.workload("images")
    # None of the user's own AWS or proxy settings may take a request off this machine.
    ordinary = {name: value for name, value in os.environ.items() if not re.match("(?i)AWS_|.*_proxy$", name)}
    with (
        patch.dict(os.environ, ordinary, clear=True),
        s3_server.S3Server(bench.temporary) as server,
        FaultProxy(server.endpoint, process=True) as proxy,
    ):
        print(f"  filling {server.kind}", flush=True)
        os.environ.update(server.environment())
        urls = {OURS: server.new_url()}
        probe(jobs.import_shards, workload.shards, urls[OURS], watch=False)
        if "lance" in bench.peers:
            urls["lance"] = server.new_url()
            _s3fs().put(f"{bench.store('lance', 'images')}/", urls["lance"], recursive=True, batch_size=2)
        os.environ.update(proxy.environment())
        yield Site(proxy, workload, urls)


def cold_take(bench: Bench) -> Iterator[Row]:
    site = bench.shared(serve_images)

    def take(peer: str, seeds: Iterator[int]) -> tuple[float, float]:
        positions = site.workload.shuffled(next(seeds))[:BATCH]
        _, stats = _cold_read(bench, site, peer, "by_batch", positions)
        return stats.requests, stats.bytes_down / int(site.workload.sizes[positions].sum())

    requests, fetched = unzip(bench.interleave({peer: partial(take, peer, count()) for peer in site.urls}))
    work = f"S3: cold open, then `take` of {BATCH} images"
    yield cost_row(work, "requests", requests, 339, 280)
    yield cost_row(work, "times the values' bytes", fetched, 1.2)


def cold_id(bench: Bench) -> Iterator[Row]:
    site = bench.shared(serve_images)

    def look_up(peer: str, seeds: Iterator[int]) -> float:
        positions = site.workload.shuffled(next(seeds))[:1]
        return _cold_read(bench, site, peer, "by_id", positions, LATENCY)[1].round_trips

    trips = bench.interleave({peer: partial(look_up, peer, count()) for peer in site.urls})
    yield cost_row("S3: cold open, then one id", "round trips", trips, 6, 4)


def slow_take(bench: Bench) -> Iterator[Row]:
    """The serial reader is granted the least that it could need: one request a sample, and none to open."""
    site, files = bench.shared(serve_images), _s3fs()
    chunk = max(files.find(site.urls[OURS], detail=True).values(), key=lambda entry: entry["size"])["name"]
    size = int(site.workload.sizes.mean())

    def take(peer: str, seeds: Iterator[int]) -> float:
        positions = site.workload.shuffled(next(seeds))[:BATCH]
        return BATCH / _cold_read(bench, site, peer, "by_batch", positions, LATENCY)[0]

    def serial() -> float:
        def read() -> None:
            for number in range(SERIAL_READS):
                files.cat_file(chunk, start=number * size, end=(number + 1) * size)

        return SERIAL_READS / site.watch(lambda: timed(read), LATENCY)[0]

    rates = bench.interleave({peer: partial(take, peer, count()) for peer in site.urls} | {SERIAL: serial})
    work = f"S3 at {LATENCY * 1000:.0f} ms a request: cold open and `take`"
    yield rate_row(work, rates, [SERIAL], 15, 30)
    if "lance" in rates:
        yield rate_row(work, rates, ["lance"], 1, 1.3)


def client_cpu(bench: Bench) -> Iterator[Row]:
    """s3fs fetches the very ranges that chunkstore asked for. Both have their connections open already."""
    site, files = bench.shared(serve_images), _s3fs()
    order = site.workload.shuffled()
    size = min(BATCH, len(order) // (CPU_BATCHES + 1))
    warm_up, *batches = (order[number * size : (number + 1) * size] for number in range(CPU_BATCHES + 1))

    def take() -> tuple[float, Stats]:
        dataset, samples = cs.open(site.urls[OURS], cache_dir=None), []
        site.watch(lambda: dataset.take(warm_up))
        measured = site.watch(
            lambda: timed(lambda: samples.extend(map(dataset.take, batches)), time.process_time)
        )
        site.workload.check(chain(*samples), chain(*batches), OURS)
        return measured

    found = (re.fullmatch(r"GET /([^? ]+)\S* bytes=(\d+)-(\d+)", line) for line in take()[1].log)
    ranges = [(match[1], int(match[2]), int(match[3]) + 1) for match in found if match]
    names, starts, ends = map(list, zip(*ranges, strict=True))

    def cat_ranges() -> float:
        return timed(lambda: files.cat_ranges(names, starts, ends, on_error="raise"), time.process_time)

    cat_ranges()
    seconds = bench.interleave({OURS: lambda: take()[0], "s3fs": cat_ranges})
    costs = {name: [1e6 * each / len(ranges) for each in rounds] for name, rounds in seconds.items()}
    work, figures = "S3: client CPU for a random `take`, no cache", ratios(costs[OURS], costs["s3fs"])
    yield Row(work, "of s3fs's", figures, "lower", 0.6, 0.3, costs, "µs of CPU a range")


def all_labels(bench: Bench) -> Iterator[Row]:
    site = bench.shared(serve_images)
    with bench.scratch() as cache:
        labels, stats = site.watch(lambda: list(cs.open(site.urls[OURS], cache_dir=cache).select("cls")))
    check(len(labels) == site.workload.count, "some labels are missing")
    for position in range(0, len(labels), 10):
        check(labels[position]["cls"] == make_sample("images", position)["cls"], "a label is wrong")
    yield Row("S3: all the labels of images", "MB fetched", [stats.bytes_down / 1e6], "lower", 2)


def second_epoch(bench: Bench) -> Iterator[Row]:
    """Each epoch is a process of its own, so only the disk cache carries over."""
    site = bench.shared(serve_images)
    workload, content = site.workload, int(site.workload.sizes.sum())
    with bench.scratch() as cache:
        epoch = partial(probe, _read_epoch, site.urls[OURS], workload, cache, 2 * content, watch=False)
        _, first = site.watch(lambda: epoch(shuffled=False))
        _, second = site.watch(lambda: epoch(shuffled=True))
    yield Row("S3: a first epoch, in order", "times the values' bytes", [first.bytes_down / content], "lower")
    # Asking which version is the newest is not data.
    for_data = [line for line in second.log if "versions" not in line]
    yield Row(
        "S3: a second epoch, shuffled, with a cache that holds it",
        "requests for data",
        [len(for_data)],
        "lower",
        0,
    )


def transfers(bench: Bench) -> Iterator[Row]:
    """Once each, of a fifth of the workload, with the server and the proxy on the same cores."""
    site = bench.shared(serve_images)
    workload, url = site.workload, f"{site.urls[OURS]}-transfers"
    each = workload.count // SHARDS
    site.proxy.configure()
    export = probe(jobs.export_shards, site.urls[OURS], f"{url}/shards", each, samples=2 * each)
    back = probe(jobs.import_shards, export.value, f"{url}/dataset")
    workload.check(cs.open(f"{url}/dataset", cache_dir=None), range(2 * each), "the import from S3")
    for work, job in (("export images, S3 to S3", export), ("import images, S3 to S3", back)):
        yield Row(work, RATE, [2 * each / job.seconds])
        yield memory_row(work, [job.peak])


def _s3fs() -> s3fs.S3FileSystem:
    options = {"max_pool_connections": 64}
    return s3fs.S3FileSystem(skip_instance_cache=True, use_listings_cache=False, config_kwargs=options)


def _cold_read(
    bench: Bench, site: Site, peer: str, ability: str, positions: list[int], delay: float = 0.0
) -> tuple[float, Stats]:
    with bench.scratch() as cache:
        arguments = (peer, ability, site.urls[peer], site.workload, positions, cache)
        return site.watch(lambda: probe(_open_and_read, *arguments, watch=False).value, delay)


def _open_and_read(
    peer: str, ability: str, url: str, workload: Workload, positions: list[int], cache: Path
) -> float:
    lance_options = {
        "aws_endpoint": os.environ["AWS_ENDPOINT_URL"],
        "aws_access_key_id": s3_server.ACCESS_KEY,
        "aws_secret_access_key": s3_server.SECRET_KEY,
        "aws_region": s3_server.REGION,
        "allow_http": "true",
    }
    options = {"cache_dir": cache} if peer == OURS else {"storage_options": lance_options}
    opener = getattr(peers.load(peer), ability)
    start = time.perf_counter()
    read = opener(url, workload.fields, **options)
    samples = read(positions) if ability == "by_batch" else [read(key_of(positions[0]))]
    seconds = time.perf_counter() - start
    workload.check(samples, positions, peer)
    return seconds


def _read_epoch(url: str, workload: Workload, cache: Path, cache_size: int, shuffled: bool) -> None:
    dataset = cs.open(url, cache_dir=cache, cache_size=cache_size)
    order = workload.shuffled() if shuffled else range(workload.count)
    workload.check(dataset.subset(order) if shuffled else dataset, order, OURS)


def clips(bench: Bench) -> Iterator[Row]:
    site = bench.shared(serve_images)
    seconds = bench.scaled(3600, least=2 * CLIP_SECONDS)
    sound = np.random.default_rng(0).normal(0, 1000, seconds * SOUND_RATE).astype(np.int16)
    url = site.urls[OURS] + "-sound"
    sizes = {}
    for form in ("WAV", "FLAC"):
        recording = io.BytesIO()
        soundfile.write(recording, sound, SOUND_RATE, format=form)
        sizes[form] = len(recording.getvalue())
        probe(_store_recording, f"{url}-{form}", recording.getvalue(), watch=False)

    def share(form: str, seeds: Iterator[int]) -> float:
        start = np.random.default_rng(next(seeds)).integers(seconds - CLIP_SECONDS) * SOUND_RATE
        with bench.scratch() as cache:
            clip, stats = site.watch(partial(probe, _read_clip, f"{url}-{form}", start, cache, watch=False))
        check(np.array_equal(clip.value, sound[start : start + CLIP_SECONDS * SOUND_RATE]), "the clip")
        return stats.bytes_down / sizes[form]

    for form in sizes:
        shares = bench.interleave({OURS: partial(share, form, count())})
        work = f"S3: cold open, then {CLIP_SECONDS} s of a one-hour {form} at 16 kHz, by `f.open`"
        yield cost_row(work, "of its bytes", shares, 0.05)


def _store_recording(url: str, recording: bytes) -> None:
    with cs.create(url) as writer:
        writer.append({"__key__": "talk", "sound": recording})


def _read_clip(url: str, start: int, cache: Path) -> np.ndarray:
    with cs.open(url, cache_dir=cache).field("sound").open("talk") as file:
        return soundfile.read(file, start=start, frames=CLIP_SECONDS * SOUND_RATE, dtype="int16")[0]


CASES: dict[str, Case] = {
    "take/images": cold_take,
    "id/images": cold_id,
    "latency/images": slow_take,
    "cpu/images": client_cpu,
    "labels/images": all_labels,
    "epochs/images": second_epoch,
    "clips/images": clips,
    "transfers/images": transfers,
}
