"""Reading by position, by id, in batches and in order, with a warm and a cold page cache.

A warm pass reads every sample once, so no contender gains from a cache of recent ones.
"""

from __future__ import annotations

import gc
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from typing import Any

from benchmarks import peers
from benchmarks.files import evict, warm
from benchmarks.harness import Bench, drain, timed
from benchmarks.results import OURS, Row, cost_row, rate_row, unzip
from benchmarks.workloads import SHARDS, Sample, Workload, key_of

BATCH = 256
COLD_READS = 1000
PEER_CHECKS = 1000


@dataclass(frozen=True)
class Access:
    title: str
    ability: str
    """The adapters' function that opens a store for it."""
    judged_workloads: tuple[str, ...]
    must: float
    aim: float

    def positions(self, workload: Workload) -> list[int]:
        return list(range(workload.count)) if self.ability == "in_order" else workload.shuffled()

    def prepare(self, positions: list[int]) -> Callable[[Any], Iterable[Sample]]:
        """Make the arguments of a pass ahead of it. The result takes an open store and reads lazily."""
        if self.ability == "in_order":
            return lambda read: islice(read(), len(positions))
        if self.ability == "by_batch":
            batches = [positions[start : start + BATCH] for start in range(0, len(positions), BATCH)]
            return lambda read: chain.from_iterable(map(read, batches))
        arguments = list(map(key_of, positions)) if self.ability == "by_id" else positions
        return lambda read: map(read, arguments)


ACCESSES = {
    "position": Access("`ds[i]`", "by_position", ("small", "images"), 0.7, 1.2),
    "id": Access("`ds[id]`", "by_id", ("small", "images"), 0.7, 1.2),
    "take": Access(f"`take` of {BATCH}", "by_batch", ("small",), 0.8, 1.5),
    "scan": Access("full scan", "in_order", ("small",), 0.8, 1.5),
}


def warm_passes(bench: Bench, name: str, access: Access) -> Iterator[Row]:
    """Open, then read twice. chunkstore checks a block when it first reads it, so the passes differ."""
    workload = bench.workload(name)
    order = access.positions(workload)
    contenders = {}
    for peer in bench.contenders(access.ability, needed=peers.NATIVE):
        warm(bench.store(peer, name))
        positions = order[: max(BATCH, int(len(order) * peers.share(peer, access.ability)))]
        contenders[peer] = partial(_two_passes, _opener(bench, peer, workload, access), access, positions)
        _check(bench, peer, workload, access, positions if peer == OURS else positions[:PEER_CHECKS])
    opening, first, second = unzip(bench.interleave(contenders))

    target = (access.must, access.aim) if name in access.judged_workloads else ()
    # A scan is often a process's only one, so its first pass is held to the target too.
    first_target = target if access.ability == "in_order" else ()
    yield rate_row(f"{access.title}, {name}, first pass", first, peers.NATIVE, *first_target)
    yield rate_row(f"{access.title}, {name}, second pass", second, peers.NATIVE, *target)
    if access.ability in ("by_position", "by_id"):
        yield cost_row(f"open for {access.title}, {name}", "ms", opening)


def cold_passes(bench: Bench, name: str) -> Iterator[Row]:
    """Open and read files that are not in the page cache. Opening is timed, so all make the same reads."""
    workload = bench.workload(name)
    for kind, count in (("position", COLD_READS), ("scan", workload.count // SHARDS)):
        access = ACCESSES[kind]
        positions = access.positions(workload)[:count]
        passes = {
            peer: partial(_cold_pass, bench, peer, workload, access, positions)
            for peer in bench.contenders(access.ability, needed=peers.NATIVE)
        }
        if "webdataset" in passes:  # It has nothing to open, so a shorter scan gives the same rate.
            passes["webdataset"] = partial(
                _cold_pass, bench, "webdataset", workload, access, positions[: count // 4]
            )
        rates = bench.interleave(passes)
        what = f"{len(positions):,} of {access.title}" if kind == "position" else "a scan of the first tenth"
        yield rate_row(f"cold page cache: open and {what}, {name}", rates, peers.NATIVE)


def _opener(bench: Bench, peer: str, workload: Workload, access: Access) -> Callable[[], Any]:
    opener = getattr(peers.load(peer), access.ability)
    return partial(opener, bench.store(peer, workload.name), workload.fields)


def _check(bench: Bench, peer: str, workload: Workload, access: Access, positions: list[int]) -> None:
    store, read = _opener(bench, peer, workload, access)(), access.prepare(positions)
    for _ in range(2 if peer == OURS else 1):
        workload.check(read(store), positions, peer)


def _two_passes(open_store: Callable[[], Any], access: Access, positions: list[int]) -> tuple[float, ...]:
    """The milliseconds to open, and the rate of each pass."""
    read = access.prepare(positions)
    start = time.perf_counter()
    store = open_store()
    opening = time.perf_counter() - start
    return 1000 * opening, *(len(positions) / timed(lambda: drain(read(store))) for _ in range(2))


def _cold_pass(bench: Bench, peer: str, workload: Workload, access: Access, positions: list[int]) -> float:
    open_store, read = _opener(bench, peer, workload, access), access.prepare(positions)
    gc.collect()  # A reader that lingers keeps its mapped pages in the cache.
    evict(bench.store(peer, workload.name))
    samples: list[Sample] = []
    seconds = timed(lambda: samples.extend(read(open_store())))
    workload.check(samples, positions, peer)
    return len(positions) / seconds
