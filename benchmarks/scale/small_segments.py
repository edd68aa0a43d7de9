"""Random reads over many segments of small columns, beside a tenth as many."""

from __future__ import annotations

import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np

import chunkstore as cs
from benchmarks.files import build_once, warm
from benchmarks.harness import Bench, drain, timed
from benchmarks.probe import probe
from benchmarks.results import Row, check, memory_row, ratios
from benchmarks.workloads import KEY, Sample, key_of
from chunkstore.write import thresholds

SEGMENTS = 1400
ROWS = 512
FIELDS = ("a", "b", "c")
VALUE_SIZE = 470
"""With `ROWS`, it makes a column of 240 KB."""
SECOND_PASS_READS = 70_000


def _sample(position: int) -> Sample:
    key = key_of(position)
    return {KEY: key} | {name: f"{name}{key}".encode().ljust(VALUE_SIZE, b".") for name in FIELDS}


def _write(segments: int, folder: Path) -> None:
    with patch.object(thresholds, "SEGMENT_ROWS", ROWS), cs.create(folder) as writer:
        for number in range(segments):
            samples = [_sample(position) for position in range(number * ROWS, (number + 1) * ROWS)]
            writer.extend({name: [sample[name] for sample in samples] for name in (KEY, *FIELDS)})


def _two_passes(folder: Path) -> tuple[float, float]:
    """The microseconds of CPU for each sample of a whole shuffled pass, and of a part of the next."""
    dataset = cs.open(folder)
    first = np.random.default_rng(0).permutation(len(dataset)).tolist()
    second = first[:SECOND_PASS_READS]

    def cost(positions: list[int]) -> float:
        seconds = timed(lambda: drain(map(dataset.__getitem__, positions)), time.process_time)
        return 1e6 * seconds / len(positions)

    costs = cost(first), cost(second)
    check(all(dataset[position] == _sample(position) for position in first[:1000]), "a sample is wrong")
    return costs


def random_reads(bench: Bench) -> Iterator[Row]:
    many = bench.scaled(SEGMENTS, least=20)
    few = many // 10
    passes = {}
    for name, segments in (("many", many), ("few", few)):
        folder = build_once(bench.kept / f"{name}-segments", partial(_write, segments))
        check(len(list(folder.glob("segments/*"))) == segments, "a dataset has the wrong number of segments")
        warm(folder)
        passes[name] = partial(probe, _two_passes, folder)
    runs = bench.interleave(passes)
    for number, which in enumerate(("first", "second")):
        costs = {name: [run.value[number] for run in own] for name, own in runs.items()}
        work = f"`ds[i]` over {many:,} segments of three 240 KB columns, {which} pass"
        yield Row(work, f"times the CPU over {few:,}", ratios(costs["many"], costs["few"]), "lower", 4, 1.5)
        yield Row(work, "µs of CPU", costs["many"], "lower")
    yield memory_row(f"random reads over {many:,} segments", [run.peak for run in runs["many"]])
