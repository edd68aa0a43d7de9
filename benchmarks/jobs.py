"""The import and the export as the benchmarks call them, mostly in a fresh process."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import chunkstore as cs

WORKERS = 2
"""The targets are set for two workers, whatever the machine has."""


def import_shards(shards: Iterable[Path | str], url: Path | str, **options: Any) -> None:
    cs.import_tars([str(shard) for shard in shards], url, workers=WORKERS, progress=False, **options)


def export_shards(
    url: Path | str, folder: Path | str, max_count: int, samples: int | None = None
) -> list[str]:
    """Export a dataset, or its first `samples`, and return the shards' paths."""
    dataset = cs.open(url, cache_dir=None)
    view = dataset if samples is None else dataset[:samples]
    pattern = f"{folder}/shard-%06d.tar"
    report = cs.export_tars(view, pattern, max_count=max_count, workers=WORKERS, progress=False)
    return [str(path) for path in report.paths]
