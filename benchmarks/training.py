"""The loader: its rate beside webdataset's, its memory, "blocks" on S3, and batches by cost."""

from __future__ import annotations

import io
import os
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from statistics import mean
from typing import Any
from unittest.mock import patch

import numpy as np
import psutil

import chunkstore as cs
from benchmarks import batching, jobs, long_runs
from benchmarks.files import build_once, warm
from benchmarks.harness import Bench, Case, drain, timed
from benchmarks.probe import own_memory, probe
from benchmarks.results import OURS, Row, check, rate_row
from benchmarks.workloads import KEY, SHARDS, key_of, write_tar
from tools import s3_server
from tools.fault_proxy import FaultProxy

BATCH = 64
RANKS = 4
CLASSES = 100
SAMPLE_BYTES = 10_000
SIDE = 256


def shuffled_epoch(bench: Bench) -> Iterator[Row]:
    """Each of our epochs opens the dataset anew.

    webdataset goes at a steady rate, and is timed on a tenth.
    """
    import webdataset

    workload, dataset = bench.workload("small"), bench.dataset("small")
    warm(workload.folder)
    warm(dataset)
    samples = list(chain.from_iterable(cs.Loader(cs.open(dataset), BATCH, shuffle=True)))
    workload.check(sorted(samples, key=lambda sample: sample[KEY]), range(workload.count), "the loader")
    del samples

    def ours() -> float:
        return workload.count / timed(lambda: drain(cs.Loader(cs.open(dataset), BATCH, shuffle=True)))

    def theirs() -> float:
        shards = [str(shard) for shard in workload.shards]
        stream = iter(webdataset.WebDataset(shards, shardshuffle=SHARDS).shuffle(1000))
        count = workload.count // 10
        drain(islice(stream, min(1000, count)))  # The buffer is full before the clock starts.
        return count / timed(lambda: drain(islice(stream, count)))

    rates = bench.interleave({OURS: ours, "webdataset": theirs})
    yield rate_row("`Loader`, small, shuffled, one process", rates, ["webdataset"], 30, 60)


def _write_photos(folder: Path, count: int) -> None:
    from PIL import Image

    def sample(position: int) -> dict[str, Any]:
        random, file = np.random.default_rng(position), io.BytesIO()
        coarse = Image.fromarray(random.integers(0, 256, (24, 24, 3), np.uint8))
        grain = random.integers(-12, 12, (SIDE, SIDE, 3))
        pixels = np.asarray(coarse.resize((SIDE, SIDE), Image.Resampling.BICUBIC)) + grain
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(file, "JPEG", quality=90)
        return {KEY: key_of(position), "cls": b"%d" % (position % CLASSES), "jpg": file.getvalue()}

    for shard in range(SHARDS):
        write_tar(map(sample, range(shard, count, SHARDS)), folder / f"{shard:06d}.tar")


def decoded_images(bench: Bench) -> Iterator[Row]:
    import torch.utils.data
    import webdataset

    from chunkstore.torch import DataLoader

    count = SHARDS * bench.scaled(600, least=BATCH)
    folder = build_once(bench.kept / "photos", lambda path: _write_photos(path, count))
    shards = sorted(map(str, folder.glob("*.tar")))
    with bench.scratch() as dataset:
        jobs.import_shards(shards, dataset)

        def rate(loader: Any) -> float:
            sizes: list[int] = []
            seconds = timed(lambda: sizes.extend(len(batch["jpg"]) for batch in loader))
            check(sum(sizes) == count, "an epoch has the wrong length")
            return count / seconds

        def ours() -> float:
            return rate(DataLoader(cs.open(dataset).decode("rgb8"), BATCH, shuffle=True, num_workers=2))

        def theirs() -> float:
            stream = webdataset.WebDataset(shards, shardshuffle=SHARDS).shuffle(1000).decode("rgb8")
            return rate(torch.utils.data.DataLoader(stream, BATCH, num_workers=2))

        rates = bench.interleave({OURS: ours, "webdataset": theirs})
    yield rate_row(f"torch `DataLoader`, {SIDE}-pixel JPEGs decoded, two workers", rates, ["webdataset"])


def flat_memory(bench: Bench) -> Iterator[Row]:
    sizes = probe(_ten_epochs, bench.dataset("small"), watch=False).value
    yield Row(
        "`Loader`: memory after ten epochs", "times that after one", [sizes[-1] / sizes[0]], "lower", 1.05
    )


def _ten_epochs(dataset: Path) -> list[int]:
    loader, sizes = cs.Loader(cs.open(dataset), BATCH, shuffle=True), []
    for _ in range(10):
        drain(loader)
        sizes.append(own_memory(psutil.Process()))
    return sizes


def blocks_on_s3(bench: Bench) -> Iterator[Row]:
    """The samples are sorted by class. Each rank has a cache of its own, as on four machines."""
    count = CLASSES * bench.scaled(500, least=20)
    ordinary = {name: value for name, value in os.environ.items() if not re.match("(?i)AWS_|.*_proxy$", name)}
    with (
        patch.dict(os.environ, ordinary, clear=True),
        s3_server.S3Server(bench.temporary) as server,
        FaultProxy(server.endpoint, process=True) as proxy,
    ):
        os.environ.update(server.environment())
        url, random = server.new_url(), np.random.default_rng(0)
        with cs.create(url) as writer:
            for position in range(count):
                label = position * CLASSES // count
                writer.append({KEY: key_of(position), "cls": label, "bin": random.bytes(SAMPLE_BYTES)})
        labels = cs.open(url, cache_dir=None).select("cls")
        exact = [len({s["cls"] for s in batch}) for batch in cs.Loader(labels, BATCH, shuffle=True)][:-1]
        os.environ.update(proxy.environment())
        traffic = {}
        for workers in (0, 2):
            proxy.reset()
            epochs = []
            for rank in range(RANKS):
                with bench.scratch() as cache:
                    epochs.append(probe(_one_rank, url, rank, workers, cache, watch=False).value)
            traffic[workers] = proxy.stats()
            keys = sorted(key for epoch in epochs for batch in epoch for key, _ in batch)
            check(keys == list(map(key_of, range(count))), "an epoch does not have each sample once")
    mixed = [len({label for _, label in batch}) for epoch in epochs for batch in epoch if len(batch) == BATCH]
    work, plain = f'"blocks" on S3, {RANKS} ranks', traffic[0]
    yield Row(f"{work}: classes in a batch", "of an exact shuffle's", [mean(mixed) / mean(exact)], must=0.8)
    yield Row(
        f"{work}: fetched", "times the dataset", [plain.bytes_down / count / SAMPLE_BYTES], "lower", 1.3
    )
    yield Row(f"{work}: requests", "for a 10 KB sample", [plain.requests / count], "lower", 0.25)
    growth = traffic[2].bytes_down / plain.bytes_down
    yield Row(f"{work}: fetched with two workers each", "times that with none", [growth], "lower", 1.02)


def _one_rank(url: str, rank: int, workers: int, cache: Path) -> list[list[tuple[str, int]]]:
    from chunkstore.torch import DataLoader

    options = {"shuffle": "blocks", "rank": rank, "world_size": RANKS, "num_workers": workers}
    return list(DataLoader(cs.open(url, cache_dir=cache), BATCH, collate_fn=_labels, **options))


def _labels(samples: list[dict[str, Any]]) -> list[tuple[str, int]]:
    return [(sample[KEY], sample["cls"]) for sample in samples if "__pad__" not in sample]


CASES: dict[str, Case] = {
    "epoch/small": shuffled_epoch,
    "decoded": decoded_images,
    "padding": batching.padding,
    "first-batch": batching.first_batch,
    "packed": long_runs.packed_rows,
    "whole": long_runs.whole_documents,
    "first-packed": long_runs.first_packed_batch,
    "changes": long_runs.resume_after_changes,
    "memory/small": flat_memory,
    "blocks": blocks_on_s3,
}
