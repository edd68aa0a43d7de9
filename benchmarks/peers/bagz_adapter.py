"""bagz: one file a field, the limits in memory, `bagz.Index` for ids, and its bulk reads for batches."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from itertools import chain
from pathlib import Path

import bagz

from benchmarks.peers import COLD_THREADS
from benchmarks.workloads import KEY, Sample

SCAN_BATCH = 256


def write(samples: Iterable[Sample], fields: Sequence[str], folder: Path) -> None:
    with ExitStack() as stack:
        keys, *columns = [stack.enter_context(bagz.Writer(_file(folder, name))) for name in (KEY, *fields)]
        for sample in samples:
            keys.write(sample[KEY].encode())
            for name, column in zip(fields, columns, strict=True):
                column.write(sample[name])


def by_position(folder: Path, fields: Sequence[str]) -> Callable[[int], Sample]:
    keys, columns = _open(folder, fields)

    def read(position: int) -> Sample:
        sample = {KEY: keys[position].decode()}
        for name, column in columns:
            sample[name] = column[position]
        return sample

    return read


def by_id(folder: Path, fields: Sequence[str]) -> Callable[[str], Sample]:
    keys, columns = _open(folder, fields)
    index = bagz.Index(keys)

    def read(key: str) -> Sample:
        position = index[key.encode()]
        sample = {KEY: key}
        for name, column in columns:
            sample[name] = column[position]
        return sample

    return read


def by_batch(folder: Path, fields: Sequence[str], threads: int = 1) -> Callable[[list[int]], list[Sample]]:
    keys, columns = _open(folder, fields, threads)

    def read(positions: list[int]) -> list[Sample]:
        values = [(name, column.read_indices(positions)) for name, column in columns]
        return _samples(keys.read_indices(positions), values)

    return read


def by_cold_batch(folder: Path, fields: Sequence[str]) -> Callable[[list[int]], list[Sample]]:
    return by_batch(folder, fields, COLD_THREADS)


def in_order(folder: Path, fields: Sequence[str]) -> Callable[[], Iterable[Sample]]:
    keys, columns = _open(folder, fields)

    def read(start: int) -> list[Sample]:
        span = slice(start, start + SCAN_BATCH)
        return _samples(keys[span].read(), [(name, column[span].read()) for name, column in columns])

    return lambda: chain.from_iterable(map(read, range(0, len(keys), SCAN_BATCH)))


def _file(folder: Path, name: str) -> str:
    return str(folder / f"{name}.bag")


def _open(
    folder: Path, fields: Sequence[str], threads: int = 1
) -> tuple[bagz.Reader, list[tuple[str, bagz.Reader]]]:
    # With the default parallelism, starting threads takes most of the time of a warm batch.
    options = bagz.Reader.Options(limits_storage=bagz.LimitsStorage.IN_MEMORY, max_parallelism=threads)
    keys = bagz.Reader(_file(folder, KEY), options)
    return keys, [(name, bagz.Reader(_file(folder, name), options)) for name in fields]


def _samples(keys: list[bytes], columns: list[tuple[str, list[bytes]]]) -> list[Sample]:
    samples: list[Sample] = [{KEY: key.decode()} for key in keys]
    for name, values in columns:
        for sample, value in zip(samples, values, strict=True):
            sample[name] = value
    return samples
