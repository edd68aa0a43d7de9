"""wids, which maps the workload's own shards in place, keeps them all open, and decodes nothing."""

from __future__ import annotations

import io
from collections.abc import Callable, Iterable, Sequence
from contextlib import redirect_stderr
from pathlib import Path

import wids

from benchmarks.workloads import KEY, SHARDS, Sample, count_in

SHARE = {"by_position": 0.05, "in_order": 0.05}


def by_position(folder: Path, fields: Sequence[str]) -> Callable[[int], Sample]:
    dataset = _open(folder)
    for first in range(0, len(dataset), len(dataset) // SHARDS):
        dataset.get_shard(first)  # Indexes the shard, which is part of opening and not of a read.
    return lambda position: _plain(dataset[position], fields)


def in_order(folder: Path, fields: Sequence[str]) -> Callable[[], Iterable[Sample]]:
    dataset = _open(folder)
    dataset.get_shard(0)
    return lambda: (_plain(dataset[position], fields) for position in range(len(dataset)))


def _open(folder: Path) -> wids.ShardListDataset:
    shards = [
        {"url": str(path), "nsamples": count_in(folder) // SHARDS} for path in sorted(folder.glob("*.tar"))
    ]
    with redirect_stderr(io.StringIO()):
        dataset = wids.ShardListDataset(shards, localname=str, transformations=[], lru_size=SHARDS)
    return dataset


def _plain(found: Sample, fields: Sequence[str]) -> Sample:
    sample = {KEY: found[KEY]}
    for name in fields:
        sample[name] = found["." + name].getvalue()
    return sample
