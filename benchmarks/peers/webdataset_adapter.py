"""webdataset, which reads the workload's own shards, in order only."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from benchmarks.workloads import Sample, read_tars

SHARE = {"in_order": 0.025}


def in_order(folder: Path, fields: Sequence[str]) -> Callable[[], Iterable[Sample]]:
    return lambda: read_tars(sorted(folder.glob("*.tar")))
