"""Reading by position, by id, in batches and in order, with a warm page cache; and a cold scan.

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
from unittest.mock import patch

from benchmarks import peers
from benchmarks.files import evict, warm
from benchmarks.harness import Bench, drain, timed
from benchmarks.results import OURS, Row, cost_row, rate_row, unzip
from benchmarks.workloads import SHARDS, Sample, Workload, key_of
from chunkstore.read import local, snapshot

BATCH = 256
UNCOMPILED = "chunkstore, uncompiled"
PEER_CHECKS = 1000


@dataclass(frozen=True)
class Access:
    title: str
    ability: str
    """The adapters' function that opens a store for it."""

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
    "position": Access("`ds[i]`", "by_position"),
    "id": Access("`ds[id]`", "by_id"),
    "take": Access(f"`take` of {BATCH}", "by_batch"),
    "scan": Access("full scan", "in_order"),
}

TARGETS = {
    ("by_position", "small"): (1.2, 2),
    ("by_id", "small"): (0.8, 1.2),
    ("by_batch", "small"): (0.8, 1.5),
    ("in_order", "small"): (0.8, 1.5),
    ("by_position", "images"): (0.75, 1),
    ("by_id", "images"): (0.75, 1),
    ("by_batch", "images"): (0.75, 1),
}
"""The must and the aim of either pass, against the faster of bagz and lmdb."""
UNCOMPILED_TARGET = (0.5, 0.8)


def warm_passes(bench: Bench, name: str, access: Access) -> Iterator[Row]:
    """Open, then read twice. The first pass also maps the files and loads their index maps."""
    workload = bench.workload(name)
    order = access.positions(workload)
    contenders = {}
    for peer in bench.contenders(access.ability, needed=peers.NATIVE):
        warm(bench.store(peer, name))
        positions = order[: max(BATCH, int(len(order) * peers.share(peer, access.ability)))]
        contenders[peer] = partial(_two_passes, _opener(bench, peer, workload, access), access, positions)
        _check(bench, peer, workload, access, positions if peer == OURS else positions[:PEER_CHECKS])
    is_single = access.ability in ("by_position", "by_id")
    if is_single and name == "small":
        open_uncompiled = partial(_uncompiled, _opener(bench, OURS, workload, access))
        workload.check(access.prepare(order)(open_uncompiled()), order, UNCOMPILED)
        contenders[UNCOMPILED] = partial(_two_passes, open_uncompiled, access, order)
    opening, *passes = unzip(bench.interleave(contenders))

    target = TARGETS.get((access.ability, name), ())
    for which, rates in zip(("first", "second"), passes, strict=True):
        work = f"{access.title}, {name}, {which} pass"
        uncompiled = rates.pop(UNCOMPILED, None)
        yield rate_row(work, rates, peers.NATIVE, *target)
        if uncompiled:
            yield rate_row(
                f"{work}, uncompiled", rates | {OURS: uncompiled}, peers.NATIVE, *UNCOMPILED_TARGET
            )
    if is_single:
        opening.pop(UNCOMPILED, None)
        yield cost_row(f"open for {access.title}, {name}", "ms", opening)


def cold_scan(bench: Bench, name: str) -> Iterator[Row]:
    """Open and scan files that are not in the page cache."""
    workload = bench.workload(name)
    access = ACCESSES["scan"]
    passes = {}
    for peer in bench.contenders(access.ability, needed=peers.NATIVE):
        count = workload.count // SHARDS
        if peer == "webdataset":  # It has nothing to open, so a shorter scan gives the same rate.
            count //= 4
        passes[peer] = partial(_cold_pass, bench, peer, workload, access, list(range(count)))
    yield rate_row(f"cold scan of the first tenth, {name}", bench.interleave(passes), peers.NATIVE)


def _uncompiled(open_store: Callable[[], Any]) -> Any:
    with patch.object(snapshot, "LocalReader", local.LocalReader):
        return open_store()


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
