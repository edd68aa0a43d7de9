"""chunkstore with its defaults, so with checksums on."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import chunkstore as cs
from benchmarks.workloads import Sample


def write(samples: Iterable[Sample], fields: Sequence[str], folder: Path) -> None:
    with cs.create(folder) as writer:
        for sample in samples:
            writer.append(sample)


def by_position(folder: Path, fields: Sequence[str]) -> Callable[[int], Sample]:
    return cs.open(folder).__getitem__


def by_id(folder: Path | str, fields: Sequence[str], **options: object) -> Callable[[str], Sample]:
    return cs.open(folder, **options).__getitem__


def by_batch(
    folder: Path | str, fields: Sequence[str], **options: object
) -> Callable[[list[int]], list[Sample]]:
    return cs.open(folder, **options).take


by_cold_batch = by_batch


def in_order(folder: Path, fields: Sequence[str]) -> Callable[[], Iterable[Sample]]:
    return cs.open(folder).__iter__
