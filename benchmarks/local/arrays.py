"""Gathering tensors into one array, and slicing one large array."""

from __future__ import annotations

import io
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import chunkstore as cs
from benchmarks import jobs
from benchmarks.files import warm
from benchmarks.harness import Bench, drain, timed
from benchmarks.local.reads import BATCH
from benchmarks.metered import MeteredStorage
from benchmarks.results import OURS, Row, check, rate_row, unzip
from benchmarks.workloads import KEY, key_of, write_tar

MEMMAP = "np.memmap"
VOLUME_PLANES = 256
PLANE = (512, 512)


def gather(bench: Bench) -> Iterator[Row]:
    workload, imported = bench.workload("tensors"), bench.dataset("tensors")
    matrix = np.stack([np.load(io.BytesIO(sample["npy"])) for sample in workload.samples()])
    batches = np.split(np.array(workload.shuffled()), range(BATCH, workload.count, BATCH))

    def two_passes(open_array: Any) -> list[float]:
        array = open_array()
        rates = [workload.count / timed(lambda: drain(map(array.__getitem__, batches))) for _ in range(2)]
        check(all(np.array_equal(array[batch], matrix[batch]) for batch in batches), "a gather is wrong")
        return rates

    with bench.scratch() as folder:
        matrix.tofile(folder / "matrix")
        with cs.create(folder / "typed") as writer:
            writer.extend({KEY: list(map(key_of, range(workload.count))), "emb": matrix})
        warm(imported)
        openers = {
            "imported `npy`": lambda: cs.open(imported).decode().field("npy"),
            "typed arrays": lambda: cs.open(folder / "typed").field("emb"),
            MEMMAP: lambda: np.memmap(folder / "matrix", matrix.dtype, "r", shape=matrix.shape),
        }
        first, second = unzip(
            bench.interleave({name: partial(two_passes, opener) for name, opener in openers.items()})
        )
    for kind in ("imported `npy`", "typed arrays"):
        for which, measures in (("first", first), ("second", second)):
            rates = {OURS: measures[kind], MEMMAP: measures[MEMMAP]}
            yield rate_row(f"gather of {BATCH} tensors, {kind}, {which} pass", rates, [MEMMAP], 0.4, 0.7)


def volume_slices(bench: Bench) -> Iterator[Row]:
    planes = bench.scaled(VOLUME_PLANES, least=128)
    volume = np.random.default_rng(0).random((planes, *PLANE), np.float32)
    slices = [np.s_[3, :, :], np.s_[planes // 2 : planes // 2 + 2, 100:200, 7], np.s_[-1, ::2, :]]
    with bench.scratch() as folder:
        cs.write_array(volume, "npy", folder / "typed")
        write_tar([{KEY: "volume", "npy": volume}], folder / "volume.tar")
        jobs.import_shards([folder / "volume.tar"], folder / "imported")
        for kind in ("typed", "imported"):
            costs = [_bytes_read(folder / kind, remote, volume, slices) for remote in (False, True)]
            work = f"open, then {len(slices)} slices of a {volume.nbytes >> 20} MiB volume, {kind}"
            yield Row(work, "of its bytes read", [max(costs) / volume.nbytes], "lower", 0.1)


def _bytes_read(folder: Path, remote: bool, volume: np.ndarray, slices: list[Any]) -> int:
    storage = MeteredStorage(folder, remote=remote)
    field = cs.open(storage, cache_dir=None).decode().field("npy")
    for index in slices:
        check(np.array_equal(field[(0, *index)], volume[index]), "a slice of the volume is wrong")
    return storage.bytes_read
