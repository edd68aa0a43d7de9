"""Import and export: their rates beside the floors and the peers, and their memory.

chunkstore moves the whole workload, durably, from a fresh process that has to start its workers.
The peers go sample by sample at a steady rate, so they are timed on the first part of it.
"""

from __future__ import annotations

import os
import subprocess
import tarfile
from collections.abc import Callable, Iterator
from functools import partial
from itertools import groupby, islice
from pathlib import Path

import chunkstore as cs
from benchmarks import jobs, peers
from benchmarks.files import warm
from benchmarks.harness import Bench, drain, timed
from benchmarks.probe import probe
from benchmarks.results import OURS, Measures, Row, memory_row, rate_row, ratios
from benchmarks.workloads import KEY, SHARDS, Sample, Workload, read_tars, write_tar

CAT = "cat and sync"
TAR_WRITER = "TarWriter"
BASELINE_SHARE = 0.05
"""The part of a workload that webdataset reads or writes for a target."""
PEER_SHARE = 0.02

Transfer = Callable[[Path], float]
"""Writes into an empty folder, and returns its rate."""


def imports(bench: Bench, name: str) -> Iterator[Row]:
    workload = bench.workload(name)
    warm(workload.folder)

    def ours(folder: Path) -> float:
        seconds = probe(jobs.import_shards, workload.shards, folder, watch=False).seconds
        _check_dataset(folder, workload)
        return workload.count / seconds

    def webdataset_reading(_: Path) -> float:
        count = int(workload.count * BASELINE_SHARE)
        samples = read_tars(workload.shards)
        return count / timed(lambda: drain(islice(samples, count)))

    transfers = {OURS: ours, CAT: partial(cat_and_sync, workload), "webdataset": webdataset_reading}
    for peer in bench.contenders("write"):
        transfers.setdefault(peer, partial(_peer_import, peer, workload))
    rates = race(bench, transfers)
    if name == "images":
        yield floor_row("import images, durable", rates)
    else:
        target = (10, 25) if name == "small" else ()
        yield rate_row(f"import {name}, beside webdataset only reading it", rates, ["webdataset"], *target)


def exports(bench: Bench, name: str) -> Iterator[Row]:
    workload, dataset = bench.workload(name), bench.dataset(name)
    warm(workload.folder)
    warm(dataset)
    in_memory = list(islice(workload.samples(), int(workload.count * BASELINE_SHARE)))
    checked = False

    def ours(folder: Path) -> float:
        nonlocal checked
        job = probe(jobs.export_shards, dataset, folder, workload.count // SHARDS, watch=False)
        if not checked:  # An export is the same on every run.
            _check_shards(bench, job.value, workload)
            checked = True
        return workload.count / job.seconds

    def tar_writer(folder: Path) -> float:
        return len(in_memory) / timed(lambda: write_tar(in_memory, folder / "shard.tar"))

    transfers = {OURS: ours, CAT: partial(cat_and_sync, workload), TAR_WRITER: tar_writer}
    for peer in bench.contenders("write"):
        transfers.setdefault(peer, partial(_peer_export, peer, workload, bench.store(peer, name)))
    rates = race(bench, transfers)
    if name == "images":
        yield floor_row("export images, durable", rates)
    else:
        target = (8, 20) if name == "small" else ()
        yield rate_row(f"export {name}", rates, [TAR_WRITER], *target)


def peak_memory(bench: Bench, name: str) -> Iterator[Row]:
    """Measured once, and apart from the rates, because watching takes CPU from the workers."""
    workload = bench.workload(name)
    with bench.scratch() as folder:
        job = probe(jobs.import_shards, workload.shards, folder / "dataset")
        yield memory_row(f"import {name}", [job.peak])
        job = probe(jobs.export_shards, folder / "dataset", folder, workload.count // SHARDS)
        yield memory_row(f"export {name}", [job.peak])


def race(bench: Bench, transfers: dict[str, Transfer]) -> Measures:
    def run(transfer: Transfer) -> float:
        with bench.scratch() as folder:
            os.sync()  # Nobody pays for what the one before left unwritten.
            return transfer(folder)

    return bench.interleave({name: partial(run, transfer) for name, transfer in transfers.items()})


def floor_row(work: str, rates: Measures) -> Row:
    return Row(work, f"times the time of {CAT}", ratios(rates[CAT], rates[OURS]), "lower", 1.5, 1.1, rates)


def cat_and_sync(workload: Workload, folder: Path) -> float:
    def copy() -> None:
        with (folder / "all").open("wb") as file:
            subprocess.run(["cat", *workload.shards], stdout=file, check=True)
        os.sync()

    return workload.count / timed(copy)


def _peer_import(peer: str, workload: Workload, folder: Path) -> float:
    count, adapter = int(workload.count * PEER_SHARE), peers.load(peer)

    def convert() -> None:
        adapter.write(islice(_read_with_tarfile(workload.shards[0]), count), workload.fields, folder)
        os.sync()

    seconds = timed(convert)
    workload.check(adapter.in_order(folder, workload.fields)(), range(count), peer)
    return count / seconds


def _peer_export(peer: str, workload: Workload, store: Path, folder: Path) -> float:
    count = int(workload.count * PEER_SHARE)
    scan = peers.load(peer).in_order(store, workload.fields)
    drain(islice(scan(), count))  # Warms the page cache.

    def convert() -> None:
        write_tar(islice(scan(), count), folder / "shard.tar")
        os.sync()

    return count / timed(convert)


def _read_with_tarfile(shard: Path) -> Iterator[Sample]:
    with tarfile.open(shard) as tar:
        for key, members in groupby(tar, lambda member: member.name.partition(".")[0]):
            yield {KEY: key} | {m.name.partition(".")[2]: tar.extractfile(m).read() for m in members}


def _check_dataset(folder: Path, workload: Workload) -> None:
    workload.check(cs.open(folder), range(workload.count), "the imported dataset")


def _check_shards(bench: Bench, shards: list[str], workload: Workload) -> None:
    """webdataset reads the start of every shard, and an import, which is quicker, reads all of them."""
    for shard, first in zip(shards, range(0, workload.count, workload.count // SHARDS), strict=True):
        workload.check(islice(read_tars([shard]), 30), range(first, first + 30), "an exported shard")
    with bench.scratch() as folder:
        probe(jobs.import_shards, shards, folder, watch=False)
        _check_dataset(folder, workload)
