"""`export_tars`: checks its arguments, and starts the export."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Executor
from numbers import Real
from typing import Any, Literal

from chunkstore.api.dataset import Dataset
from chunkstore.checks import check_choice, check_seed
from chunkstore.errors import UsageError
from chunkstore.parallel import worker_count
from chunkstore.permutation import derive_key
from chunkstore.storage.resolve import Options
from chunkstore.transfer.exporting.job import Export, ExportReport
from chunkstore.transfer.exporting.limits import Limits
from chunkstore.transfer.exporting.shard_writer import Style
from chunkstore.transfer.exporting.targets import Targets

MAX_COUNT, MAX_SIZE = 100_000, 3e9


def export_tars(
    samples: Dataset | Iterable[Mapping[str, Any]],
    pattern: str | os.PathLike[str],
    *,
    max_count: int = MAX_COUNT,
    max_size: float = MAX_SIZE,
    shards: int | None = None,
    start_shard: int = 0,
    shuffle_seed: int | None = None,
    renumber: bool = False,
    key_split: Literal["first", "last"] = "first",
    on_error: Literal["raise", "skip"] = "raise",
    post: Callable[[str], Any] | None = None,
    sidecars: Iterable[str] = (),
    overwrite: bool = False,
    workers: int | None = None,
    executor: Executor | None = None,
    progress: bool | None = None,
    storage_options: Options = None,
) -> ExportReport:
    """Write a dataset, a view or any samples as new WebDataset shards, the same on every run.

    The same call again finishes an interrupted export of a dataset.
    """
    check_choice("key_split", key_split, ("first", "last"))
    check_choice("on_error", on_error, ("raise", "skip"))
    if post is not None and not callable(post):
        raise UsageError(f"post must be a function of a shard's path, not {post!r:.60}.")
    if isinstance(samples, str | bytes | os.PathLike | Mapping) or not isinstance(samples, Iterable):
        raise UsageError(
            f"export_tars takes a Dataset from chunkstore.open, or dicts; not a {type(samples).__name__}."
        )
    worker_count(workers, executor)
    targets, seed = Targets(pattern, storage_options), check_seed(shuffle_seed)
    limits = Limits(
        _whole("max_count", max_count, 1),
        _whole("max_size", max_size, 1),
        shards if shards is None else int(_whole("shards", shards, 1)),
    )
    if not targets.is_numbered and (max_count, max_size) == (MAX_COUNT, MAX_SIZE):
        limits = Limits(float("inf"), float("inf"), limits.shards)
    kinds = list(dict.fromkeys([sidecars] if isinstance(sidecars, str) else sidecars))
    export = Export(targets, limits, int(_whole("start_shard", start_shard, 0)), kinds, overwrite, post)
    style = Style(bool(renumber), key_split, on_error, "wids" in kinds)
    key = None if seed is None else derive_key("export", seed)
    if isinstance(samples, Dataset):
        return export.of_dataset(samples, key, style, workers, executor, progress)
    if (key is not None or shards) and not isinstance(samples, Sequence):
        raise UsageError(
            "shuffle_seed= and shards= need to know all the samples first. Pass a Dataset or a list."
        )
    return export.of_iterable(samples, key, style, progress)


def _whole(name: str, value: Any, least: int) -> float:
    number = float(value) if isinstance(value, Real) and not isinstance(value, bool) else -1.0
    if not number >= least or (number % 1 > 0 and name != "max_size"):
        raise UsageError(f"{name} must be a whole number from {least}, not {value!r}.")
    return number
