"""MosaicML Streaming: MDS shards of the default size, with no hashes, read by its `LocalDataset`."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from importlib.util import find_spec, module_from_spec
from pathlib import Path

from benchmarks.peers import COLD_THREADS
from benchmarks.workloads import KEY, Sample

SHARE = {"by_position": 0.05, "in_order": 0.05}

# The `__init__` of these two packages imports torchvision and transformers, which need a CUDA torch.
# The writer and the reader use neither, so the packages are registered without being run.
for _package in ("streaming", "streaming.base"):
    _spec = find_spec(_package)
    if _spec is None:
        raise ModuleNotFoundError(f"No module named {_package!r}")
    sys.modules[_package] = module_from_spec(_spec)
MDSWriter = import_module("streaming.base.format").MDSWriter
LocalDataset = import_module("streaming.base.local").LocalDataset


def write(samples: Iterable[Sample], fields: Sequence[str], folder: Path) -> None:
    with MDSWriter(out=str(folder), columns={KEY: "str"} | dict.fromkeys(fields, "bytes")) as writer:
        for sample in samples:
            writer.write(sample)


def by_position(folder: Path, fields: Sequence[str]) -> Callable[[int], Sample]:
    return LocalDataset(str(folder)).get_item


def by_cold_batch(folder: Path, fields: Sequence[str]) -> Callable[[list[int]], list[Sample]]:
    read = by_position(folder, fields)
    pool = ThreadPoolExecutor(COLD_THREADS)
    return lambda positions: list(pool.map(read, positions))


def in_order(folder: Path, fields: Sequence[str]) -> Callable[[], Iterable[Sample]]:
    dataset = LocalDataset(str(folder))
    return lambda: map(dataset.get_item, range(len(dataset)))
