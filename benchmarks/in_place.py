"""The images workload, indexed in place, beside the same shards imported; and `copy`."""

from __future__ import annotations

import subprocess
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, count
from pathlib import Path

import chunkstore as cs
from benchmarks.files import build_once, evict, size_of, warm
from benchmarks.harness import Bench, Case, drain, timed
from benchmarks.local.reads import BATCH
from benchmarks.local.transfers import CAT, cat_and_sync, floor_row, race
from benchmarks.probe import probe
from benchmarks.results import OURS, Row, cost_row, rate_row, ratios, unzip
from benchmarks.s3 import serve_images
from benchmarks.workloads import KEY, Sample, Workload, key_of
from chunkstore.storage.place import Place

IMPORTED = "the same shards, imported"
CAT_TO_NOWHERE = "cat to nowhere"
COLD_SHARE = 20
WARM_SHARE = 2

Read = Callable[[cs.Dataset, list[int]], Iterable[Sample]]


def _index(shards: list[Path] | list[str], url: Path | str) -> None:
    cs.import_tars(shards, url, in_place=True, progress=False)


def _indexed(bench: Bench) -> Path:
    return build_once(bench.temporary / "images-in-place", partial(_index, bench.workload("images").shards))


def size(bench: Bench) -> Iterator[Row]:
    tars = sum(shard.stat().st_size for shard in bench.workload("images").shards)
    yield Row(
        "images in place: the dataset's size",
        "of the tars'",
        [size_of(_indexed(bench)) / tars],
        "lower",
        0.005,
    )


def indexing(bench: Bench) -> Iterator[Row]:
    workload = bench.workload("images")

    def ours(folder: Path) -> float:
        evict(workload.folder)
        seconds = probe(_index, workload.shards, folder, watch=False).seconds
        workload.check(cs.open(folder), range(workload.count), "the indexed dataset")
        return workload.count / seconds

    def cat(_: Path) -> float:
        evict(workload.folder)
        command = ["cat", *workload.shards]
        return workload.count / timed(partial(subprocess.run, command, stdout=subprocess.DEVNULL, check=True))

    rates = race(bench, {OURS: ours, CAT_TO_NOWHERE: cat})
    figures = ratios(rates[CAT_TO_NOWHERE], rates[OURS])
    yield Row(
        "index images in place, cold",
        f"times the time of {CAT_TO_NOWHERE}",
        figures,
        "lower",
        1.5,
        1.1,
        rates,
    )


def _by_id(dataset: cs.Dataset, positions: list[int]) -> Iterable[Sample]:
    return map(dataset.__getitem__, list(map(key_of, positions)))


def _take(dataset: cs.Dataset, positions: list[int]) -> Iterable[Sample]:
    batches = (positions[start : start + BATCH] for start in range(0, len(positions), BATCH))
    return chain.from_iterable(map(dataset.take, batches))


def _load(dataset: cs.Dataset, positions: list[int]) -> Iterable[Sample]:
    return chain.from_iterable(cs.Loader(dataset.subset(positions), BATCH, shuffle=True))


READS: dict[str, Read] = {"`ds[id]`": _by_id, f"`take` of {BATCH}": _take, "shuffled `Loader`": _load}


def _passes(read: Read, folder: Path, workload: Workload, positions: list[int], passes: int) -> list[float]:
    """The rate of each pass of one new process. The first includes opening."""
    rates = []
    start = time.perf_counter()
    dataset = cs.open(folder)
    for _ in range(passes):
        drain(read(dataset, positions))
        rates.append(len(positions) / (time.perf_counter() - start))
        start = time.perf_counter()
    some = positions[:BATCH]
    order = [int(sample[KEY]) for sample in read(dataset, some)]
    workload.check(read(dataset, some), order, str(folder))
    return rates


def reads(bench: Bench, is_cold: bool) -> Iterator[Row]:
    workload = bench.workload("images")
    folders = {OURS: [_indexed(bench), workload.folder], IMPORTED: [bench.dataset("images")]}
    positions = workload.shuffled()[: workload.count // (COLD_SHARE if is_cold else WARM_SHARE)]
    states = ["cold"] if is_cold else ["first pass", "second pass"]

    def run(read: Read, own: list[Path]) -> list[float]:
        for folder in own if is_cold else ():
            evict(folder)
        return probe(_passes, read, own[0], workload, positions, len(states), watch=False).value

    for folder in () if is_cold else chain.from_iterable(folders.values()):
        evict(folder)  # Pages that were read one by one are slower to use than those of a scan.
        warm(folder)
    for title, read in READS.items():
        rounds = bench.interleave({name: partial(run, read, own) for name, own in folders.items()})
        for state, rates in zip(states, unzip(rounds), strict=True):
            yield rate_row(f"images in place: {title}, {state}", rates, [IMPORTED], 0.8, 1)


def _take_from(url: str, workload: Workload, positions: list[int], cache: Path) -> None:
    workload.check(cs.open(url, cache_dir=cache).take(positions), positions, url)


def cold_take_on_s3(bench: Bench) -> Iterator[Row]:
    site = bench.shared(serve_images)
    workload = site.workload
    root = site.urls[OURS] + "-in-place"
    shards = [f"{root}/{shard.name}" for shard in workload.shards]
    for shard, url in zip(workload.shards, shards, strict=True):
        Place.of(url).files().write_bytes(url, shard.read_bytes())
    probe(_index, shards, f"{root}/index", watch=False)

    def take(seeds: Iterator[int]) -> tuple[float, float]:
        positions = workload.shuffled(next(seeds))[:BATCH]
        with bench.scratch() as cache:
            work = partial(probe, _take_from, f"{root}/index", workload, positions, cache, watch=False)
            _, stats = site.watch(work)
        return stats.requests, stats.bytes_down / int(workload.sizes[positions].sum())

    requests, fetched = unzip(bench.interleave({OURS: partial(take, count())}))
    work = f"images in place on S3: cold open, then `take` of {BATCH}"
    yield cost_row(work, "requests", requests, 300)
    yield cost_row(work, "times the values' bytes", fetched, 1.2)


def _copy(dataset: Path, folder: Path) -> None:
    cs.copy(cs.open(dataset), folder, progress=False)


def copying(bench: Bench) -> Iterator[Row]:
    workload = bench.workload("images")
    dataset = bench.dataset("images")
    warm(workload.folder)
    warm(dataset)

    def ours(folder: Path) -> float:
        seconds = probe(_copy, dataset, folder, watch=False).seconds
        workload.check(cs.open(folder), range(workload.count), "the copy")
        return workload.count / seconds

    yield floor_row(
        "`copy` of images, durable", race(bench, {OURS: ours, CAT: partial(cat_and_sync, workload)})
    )


CASES: dict[str, Case] = {
    "size/images": size,
    "index/images": indexing,
    "cold/images": partial(reads, is_cold=True),
    "warm/images": partial(reads, is_cold=False),
    "s3/images": cold_take_on_s3,
    "copy/images": copying,
}
