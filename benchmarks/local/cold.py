"""Random reads of files that are not in the page cache, as with data that is larger than memory.

Each round of each contender is a new process, which opens the store and reads a twentieth of the samples.
"""

from __future__ import annotations

import gc
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import Any

import psutil
import xxhash

import chunkstore as cs
from benchmarks import peers
from benchmarks.files import evict
from benchmarks.harness import Bench
from benchmarks.local.reads import BATCH
from benchmarks.probe import probe
from benchmarks.results import OURS, Measures, Row, check, cost_row, rate_row, unzip
from benchmarks.workloads import KEY, Sample, Workload

SHARE = 20
SINGLE_READS = 1000
LARGE_FIELD = {"images": "jpg", "tensors": "npy"}

HINTED = "hinted pread"
SERIAL = "one pread after another"
LOADER = "chunkstore's Loader"
URING = "lance, io_uring"

RATE_TARGETS = {"images": (0.75, 0.95), "tensors": (0.5, 0.8)}
BYTES_TARGETS = {"images": (1.3, 1.1), "tensors": (6, 3)}

_open_stores: list[Any] = []

Piece = tuple[str, int, int]
"""A file, and the start and the size of some of its bytes."""
Cost = tuple[float, float]
"""Samples a second, and the bytes from disk over those of the values."""


def batches(bench: Bench, name: str) -> Iterator[Row]:
    workload = bench.workload(name)
    positions = workload.shuffled()[: workload.count // SHARE]
    rivals = [peer for peer in bench.contenders("by_cold_batch", needed=peers.NATIVE) if peer != OURS]
    contenders = {peer: _contender(bench, workload, positions, peer, _take) for peer in (OURS, *rivals)}
    contenders[LOADER] = _contender(bench, workload, positions, OURS, _load)
    if "lance" in rivals and _has_uring(bench.store("lance", name)):
        contenders[URING] = _contender(bench, workload, positions, "lance", _take_by_uring)
        rivals.append(URING)
    if name in LARGE_FIELD:
        contenders[HINTED] = _floor(bench, workload, positions, hinted=True)
    rates, costs = unzip(bench.interleave(contenders))

    for title, own in ((f"`take` of {BATCH}", OURS), ("shuffled `Loader`", LOADER)):
        work = f"cold {title}, {name}"
        own_rates = _with_ours(rates, own)
        if name in LARGE_FIELD:
            yield rate_row(work, own_rates, rivals, must=1)
            yield rate_row(work, own_rates, [HINTED], *RATE_TARGETS[name])
        else:
            yield rate_row(work, own_rates, rivals, 0.9, 1.2)
        yield _bytes_row(work, name, _with_ours(costs, own))


def singles(bench: Bench, name: str) -> Iterator[Row]:
    workload = bench.workload(name)
    positions = workload.shuffled()[: min(SINGLE_READS, workload.count // SHARE)]
    names = bench.contenders("by_position", needed=peers.NATIVE)
    contenders = {peer: _contender(bench, workload, positions, peer, _read_each) for peer in names}
    if name in LARGE_FIELD:
        contenders[SERIAL] = _floor(bench, workload, positions, hinted=False)
    rates, costs = unzip(bench.interleave(contenders))

    work = f"cold `ds[i]`, {name}"
    yield rate_row(work, rates, [peer for peer in names if peer != OURS])
    if name == "images":
        yield rate_row(work, rates, [SERIAL], 0.7, 0.9)
    yield _bytes_row(work, name, costs)


def _bytes_row(work: str, name: str, costs: Measures) -> Row:
    return cost_row(work, "times the values' bytes from disk", costs, *BYTES_TARGETS.get(name, ()))


def _with_ours(measures: Measures, own: str) -> Measures:
    others = {name: values for name, values in measures.items() if name not in (OURS, LOADER)}
    return {OURS: measures[own], **others}


def _has_uring(folder: Path) -> bool:
    try:
        peers.load("lance").by_cold_batch(f"file+uring://{folder}", ())([0])
    except (OSError, ValueError):
        return False
    return True


def _contender(
    bench: Bench, workload: Workload, positions: list[int], peer: str, read: Callable[..., Iterable[Sample]]
) -> Callable[[], Cost]:
    folder = bench.store(peer, workload.name)
    return partial(_run_cold, folder, _measure_samples, read, peer, folder, workload, positions)


def _floor(bench: Bench, workload: Workload, positions: list[int], hinted: bool) -> Callable[[], Cost]:
    """What the disk gives to a reader that is told where each large value is."""
    folder = bench.dataset(workload.name)
    with cs.open(folder) as dataset:
        field = dataset.field(LARGE_FIELD[workload.name])
        places = [_pieces(folder, field.locate(position)) for position in positions]
    return partial(_run_cold, folder, _measure_preads, places, hinted)


def _pieces(folder: Path, location: cs.Location) -> list[Piece]:
    paths = [folder / name for name in location.chunk_names]
    starts = [location.start_byte] + [0] * (len(paths) - 1)
    ends = [path.stat().st_size for path in paths[:-1]] + [location.end_byte]
    return [(str(path), start, end - start) for path, start, end in zip(paths, starts, ends, strict=True)]


def _run_cold(folder: Path, measure: Callable[..., Cost], *arguments: Any) -> Cost:
    gc.collect()  # A reader that lingers keeps its mapped pages in the cache.
    evict(folder)
    cost = probe(measure, *arguments, watch=False).value
    # Pages that were read one by one would slow down the warm passes of a later case.
    evict(folder)
    return cost


def _measure(work: Callable[[], object], count: int, nbytes: int) -> Cost:
    process = psutil.Process()
    before = process.io_counters().read_bytes
    start = time.perf_counter()
    work()
    seconds = time.perf_counter() - start
    return count / seconds, (process.io_counters().read_bytes - before) / nbytes


def _measure_samples(
    read: Callable[..., Iterable[Sample]], peer: str, folder: Path, workload: Workload, positions: list[int]
) -> Cost:
    adapter = peers.load(peer)
    nbytes = int(workload.sizes[positions].sum())
    seen: list[int] = []

    def work() -> None:
        for sample in read(adapter, folder, workload.fields, positions):
            seen.append(int(sample[KEY]))

    cost = _measure(work, len(positions), nbytes)
    check(sorted(seen) == sorted(positions), f"{peer} gave the wrong samples")
    _open_stores.clear()
    # Keeping the samples for this check would have timed the growth of the heap.
    workload.check(read(adapter, folder, workload.fields, positions), seen, peer)
    return cost


def _measure_preads(places: list[list[Piece]], hinted: bool) -> Cost:
    descriptor_of = cache(lambda path: os.open(path, os.O_RDONLY))

    def work() -> None:
        for batch in _in_batches(places):
            pieces = list(chain.from_iterable(batch))
            if hinted:
                for path, start, size in pieces:
                    os.posix_fadvise(descriptor_of(path), start, size, os.POSIX_FADV_WILLNEED)
            for path, start, size in pieces:
                xxhash.xxh3_64_intdigest(os.pread(descriptor_of(path), size, start))

    return _measure(work, len(places), sum(size for pieces in places for _, _, size in pieces))


def _in_batches(items: list[Any]) -> list[list[Any]]:
    return [items[start : start + BATCH] for start in range(0, len(items), BATCH)]


def _kept_open(store: Any) -> Any:
    """No contender is timed on closing its files."""
    _open_stores.append(store)
    return store


def _read_each(adapter: Any, folder: Path, fields: Sequence[str], positions: list[int]) -> Iterable[Sample]:
    return map(_kept_open(adapter.by_position(folder, fields)), positions)


def _take(adapter: Any, folder: Path | str, fields: Sequence[str], positions: list[int]) -> Iterable[Sample]:
    read = _kept_open(adapter.by_cold_batch(folder, fields))
    return chain.from_iterable(map(read, _in_batches(positions)))


def _take_by_uring(
    adapter: Any, folder: Path, fields: Sequence[str], positions: list[int]
) -> Iterable[Sample]:
    return _take(adapter, f"file+uring://{folder}", fields, positions)


def _load(adapter: Any, folder: Path, fields: Sequence[str], positions: list[int]) -> Iterable[Sample]:
    dataset = _kept_open(cs.open(folder))
    return chain.from_iterable(cs.Loader(dataset.subset(positions), BATCH, shuffle=True))
