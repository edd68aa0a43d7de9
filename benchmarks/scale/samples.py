"""Ten million tiny samples against a hundred million."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

import chunkstore as cs
from benchmarks.harness import Bench
from benchmarks.probe import probe
from benchmarks.results import MIB, RATE, Row, check, memory_row, ratios, unzip
from benchmarks.workloads import KEY, Sample, key_of

FEWER = 10_000_000
WRITE_BATCH = 100_000
LOADER_BATCH = 64


def ten_times_the_samples(bench: Bench) -> Iterator[Row]:
    fewer = bench.scaled(FEWER, least=1000)
    more = 10 * fewer
    with bench.scratch() as folder:
        paths = {count: folder / str(count) for count in (fewer, more)}
        seconds = {}
        for count, path in paths.items():
            job = probe(_write, path, count)
            seconds[count] = job.value
            yield Row(f"write {count:,} tiny samples", RATE, [count / job.value])
            yield memory_row(f"write {count:,} tiny samples", [job.peak])
        sizes = f"{more:,} samples against {fewer:,}"
        growth = seconds[more] / seconds[fewer] / 10
        yield Row(f"writing, {sizes}", "times the time a sample", [growth], "lower", 1.5)

        _write(folder / "rehearsal", 1000)
        for title, action in (
            ("open", _open),
            ("open and one id", _look_up),
            ("open and a first batch", _first_batch),
        ):
            probes = {str(count): partial(_measure, action, folder, count) for count in paths}
            times, peaks = unzip(bench.interleave(probes))
            for measures, what, unit, must in ((times, "time", "ms", 1.5), (peaks, "memory", "MiB", 1.3)):
                figures = ratios(measures[str(more)], measures[str(fewer)])
                yield Row(
                    f"{title}, {sizes}", f"times the {what}", figures, "lower", must, None, measures, unit
                )
            yield Row(f"{title}, {more:,} samples", "ms", times[str(more)], "lower")


def _write(path: Path, count: int) -> float:
    """The seconds spent in the writer, the commit included. Making the ids is left out."""
    start, making = time.perf_counter(), 0.0
    with cs.create(path) as writer:
        for first in range(0, count, WRITE_BATCH):
            paused = time.perf_counter()
            positions = np.arange(first, min(count, first + WRITE_BATCH))
            columns = {KEY: _keys(positions), "label": positions.astype(np.int32)}
            making += time.perf_counter() - paused
            writer.extend(columns)
    seconds = time.perf_counter() - start - making
    check(len(cs.open(path)) == count, "some samples were not written")
    return seconds


def _keys(positions: np.ndarray) -> list[str]:
    """`key_of` for a whole batch, several times faster."""
    digits = np.full((len(positions), 10), ord(" "), np.uint8)
    rest = positions.astype(np.uint32)
    for place in range(8, -1, -1):
        rest, digit = np.divmod(rest, 10)
        digits[:, place] = digit + ord("0")
    return digits.tobytes().decode().split()


def _measure(action: Callable[[Path, int], list[Sample]], folder: Path, count: int) -> tuple[float, float]:
    job = probe(_rehearse_and_time, action, folder, count)
    return 1000 * job.value, job.peak / MIB


def _rehearse_and_time(action: Callable[[Path, int], list[Sample]], folder: Path, count: int) -> float:
    # Loading code would take most of the time, and hide any growth in the rest.
    action(folder / "rehearsal", 1000)
    start = time.perf_counter()
    samples = action(folder / str(count), count)
    seconds = time.perf_counter() - start
    check(all(sample[KEY] == key_of(sample["label"]) for sample in samples), "a tiny sample is wrong")
    return seconds


def _open(path: Path, count: int) -> list[Sample]:
    check(len(cs.open(path)) == count, "the length is wrong")
    return []


def _look_up(path: Path, count: int) -> list[Sample]:
    position = count * 2 // 3
    sample = cs.open(path)[key_of(position)]
    check(sample["label"] == position, "the look-up found another sample")
    return [sample]


def _first_batch(path: Path, count: int) -> list[Sample]:
    batch = next(iter(cs.Loader(cs.open(path), batch_size=LOADER_BATCH, shuffle=True)))
    check(len({sample[KEY] for sample in batch}) == LOADER_BATCH, "the first batch is short")
    return batch
