"""Batches by `max_cost`, for the training suite: their padding, and how soon the first comes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np

import chunkstore as cs
from benchmarks.files import warm
from benchmarks.harness import Bench
from benchmarks.probe import probe
from benchmarks.results import OURS, Row, check, cost_row, ratios

MAX_SECONDS = 600
LHOTSE_BUCKETS = 30
_WRITTEN_AT_ONCE = 100_000


def _write_clips(folder: Path, clips: int) -> np.ndarray:
    """Only the durations, since planning reads nothing else."""
    seconds = np.random.default_rng(0).uniform(1, 30, clips).round(2)
    with cs.create(folder) as writer:
        for start in range(0, clips, _WRITTEN_AT_ONCE):
            writer.extend({"seconds": seconds[start : start + _WRITTEN_AT_ONCE]})
    return seconds


def _loader(folder: Path, seed: int) -> cs.Loader:
    return cs.Loader(cs.open(folder), cost="seconds", max_cost=MAX_SECONDS, shuffle=True, seed=seed)


def padding(bench: Bench) -> Iterator[Row]:
    from lhotse import CutSet, MonoCut
    from lhotse.dataset.sampling import DynamicBucketingSampler

    with bench.scratch() as folder:
        seconds = _write_clips(folder, bench.scaled(100_000, least=2000))
        cuts = CutSet.from_cuts(MonoCut(str(n), 0, length, 0) for n, length in enumerate(seconds.tolist()))

        def percent(batches: Iterable[Sequence[float]]) -> float:
            batches = list(batches)
            check(sum(map(len, batches)) == len(seconds), "an epoch has the wrong length")
            padded = sum(len(batch) * max(batch) for batch in batches)
            return float(100 * (1 - seconds.sum() / padded))

        def ours(seeds: Iterator[int]) -> float:
            batches = [[clip["seconds"] for clip in batch] for batch in _loader(folder, next(seeds))]
            check(all(len(batch) * max(batch) <= MAX_SECONDS for batch in batches), "a batch is over budget")
            return percent(batches)

        def theirs(seeds: Iterator[int]) -> float:
            sampler = DynamicBucketingSampler(
                cuts, max_duration=MAX_SECONDS, num_buckets=LHOTSE_BUCKETS, shuffle=True, seed=next(seeds)
            )
            return percent([cut.duration for cut in batch] for batch in sampler)

        lhotse = f"Lhotse, {LHOTSE_BUCKETS} buckets"
        found = bench.interleave({OURS: partial(ours, count()), lhotse: partial(theirs, count())})
    work = f"padding in batches of {MAX_SECONDS} s, of clips of 1 to 30 s"
    unit = "% of their padded size"
    yield cost_row(work, unit, found, 5, 2)
    yield Row(f"the same, by `DynamicBucketingSampler` of {lhotse}", unit, found[lhotse], "lower")


def _first_batch(folder: Path) -> None:
    check(len(next(iter(_loader(folder, 0)))) > 0, "the first batch is empty")


def first_batch(bench: Bench) -> Iterator[Row]:
    """Each time in a new process, and with the opening of the dataset."""
    with bench.scratch() as small, bench.scratch() as large:
        _write_clips(small, bench.scaled(1_000_000))
        _write_clips(large, bench.scaled(10_000_000))
        warm(small)
        warm(large)

        def milliseconds(folder: Path) -> float:
            return 1000 * probe(_first_batch, folder, watch=False).seconds

        found = bench.interleave(
            {OURS: partial(milliseconds, large), "a tenth": partial(milliseconds, small)}
        )
    work = "first batch by `max_cost`, at 10 million samples"
    figures = ratios(found[OURS], found["a tenth"])
    yield Row(work, "times the time at one million", figures, "lower", 2, None, found, "ms")
