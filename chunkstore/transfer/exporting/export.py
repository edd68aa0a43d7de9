"""`export_tars` and `export_tables`."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Executor
from typing import Any, Literal

from chunkstore.api.dataset import Dataset, selection_of
from chunkstore.checks import check_seed
from chunkstore.errors import UsageError
from chunkstore.jobs.parts import Part
from chunkstore.jobs.workers import Workers
from chunkstore.permutation import derive_key
from chunkstore.storage.resolve import Options
from chunkstore.tables.extra import require_sql
from chunkstore.transfer.exporting.feed import export_iterable, tar_targets
from chunkstore.transfer.exporting.json_lines import JsonLines
from chunkstore.transfer.exporting.members import Style
from chunkstore.transfer.exporting.planned import export_dataset
from chunkstore.transfer.exporting.series import MAX_COUNT, MAX_SIZE, Cutter, ExportReport, ShardSeries
from chunkstore.transfer.exporting.stored import Tars
from chunkstore.transfer.exporting.targets import Targets, form_of
from chunkstore.transfer.exporting.tasks import Form

_TABLE_COUNT = 1_000_000
_TABLE_SIZE = 5e8


def export_tars(
    samples: Dataset | Iterable[Mapping[str, Any]],
    pattern: str | os.PathLike[str],
    *,
    max_count: int = MAX_COUNT,
    max_size: float = MAX_SIZE,
    shards: int | None = None,
    start_shard: int | None = None,
    shuffle_seed: int | None = None,
    renumber: bool = False,
    key_split: Literal["first", "last"] = "first",
    on_error: Literal["raise", "skip"] = "raise",
    post: Callable[[str], Any] | None = None,
    sidecars: Iterable[str] = (),
    overwrite: bool = False,
    part: tuple[int, int] | None = None,
    workers: int | None = None,
    executor: Executor | None = None,
    progress: bool | None = None,
    storage_options: Options = None,
) -> ExportReport:
    """Write a dataset, a view or any samples as new WebDataset shards, the same on every run.

    The same call again finishes an interrupted export of a dataset. Without `overwrite`, it replaces no shard
    that it has not shown to be its own.

    Args:
        samples: A dataset or view, whose stored bytes go out unchanged; or dicts, each with a `__key__`.
        pattern: A path or URL with `%06d` for the number, one file, `pipe:COMMAND`, or `-` for standard
            output. An ending such as `.gz` or `.zst` compresses, except into a pipe.
        max_count, max_size: A shard is closed once it has so many samples, or bytes of values.
        shards: Instead, so many shards of equal count, and one more for what is left over.
        start_shard: The first shard's number.
        shuffle_seed: Shuffles the samples. None keeps their order.
        renumber: Replaces the ids with running numbers.
        key_split: The dot at which readers end the id in a member's name: the "first", or the "last".
        on_error: With "skip", a sample that cannot be written is left out, and listed in the report.
            A dataset's shards are then shorter.
        post: Called in this process with each finished shard's path.
        sidecars: Index files to write beside the shards: "wids", "open_clip", "composer".
        overwrite: Whether files that exist may be replaced.
        part: `(i, n)` writes only share `i` of `n` of a dataset's shards, from 0, as in a job array. The last
            share to finish writes the sidecars, and reports all the shards. If it is killed as it ends, or
            races its own rerun, no report may have `committed`: go by an empty `parts_to_come`.
        workers: How many shards are written at once. By default, one for each core.
        executor: Writes the shards in place of local workers, as Dask's does.
        progress: Whether to show a bar. By default, only on a terminal.
        storage_options: Options for the shards' store, such as credentials.

    Example:
        >>> cs.export_tars(cs.open("photos"), "out/train-%06d.tar", max_count=6).paths
        ['out/train-000000.tar', 'out/train-000001.tar']
    """
    if isinstance(samples, str | bytes | os.PathLike | Mapping) or not isinstance(samples, Iterable):
        raise UsageError(
            f"export_tars takes a Dataset from chunkstore.open, or dicts; not a {type(samples).__name__}."
        )
    crew = Workers(workers, executor, progress)
    shuffle_key = _shuffle_key(shuffle_seed)
    if isinstance(sidecars, str):
        sidecars = [sidecars]
    kinds = list(dict.fromkeys(sidecars))
    style = Style(bool(renumber), key_split, on_error, for_wids="wids" in kinds)
    targets = tar_targets(pattern, storage_options, overwrite)
    cutter = Cutter.of(max_count, max_size, shards, targets)
    series = ShardSeries(targets, cutter, start_shard, kinds, post)
    if isinstance(samples, Dataset):
        return export_dataset(series, Tars(style), samples, shuffle_key, crew, Part.of(part))
    if part is not None:
        raise UsageError("part= needs samples that every share can tell to be the same. Pass a Dataset.")
    return export_iterable(series, style, samples, shuffle_key, progress)


def export_tables(
    ds: Dataset,
    pattern: str | os.PathLike[str],
    *,
    max_count: int = _TABLE_COUNT,
    max_size: float = _TABLE_SIZE,
    shards: int | None = None,
    start_shard: int | None = None,
    shuffle_seed: int | None = None,
    post: Callable[[str], Any] | None = None,
    overwrite: bool = False,
    part: tuple[int, int] | None = None,
    workers: int | None = None,
    executor: Executor | None = None,
    progress: bool | None = None,
    storage_options: Options = None,
) -> ExportReport:
    """Write a dataset or a view as Parquet or JSON Lines, with a row for each sample and its id in `__key__`.

    Labels, text and JSON are decoded. Each object keeps its own keys and kinds of number. In Parquet, images,
    sound, video and named labels have the features that Hugging Face's `datasets` reads. The same call again
    finishes an interrupted export.

    Args:
        ds: The samples, and the fields that become columns.
        pattern: A path or URL with `%05d` for the number, or one file. It ends in `.parquet`, or in `.jsonl`
            and perhaps `.gz`, `.zst`, `.bz2` or `.xz`.
        max_count, max_size: A file is closed once it has so many rows, or bytes of values.
        shards, start_shard, shuffle_seed, post, overwrite, part: As in `export_tars`.
        workers, executor, progress, storage_options: As in `export_tars`.

    Example:
        >>> cs.export_tables(cs.open("photos"), "out/train-%05d.parquet", shards=2).paths
        ['out/train-00000.parquet', 'out/train-00001.parquet']
        >>> _ = cs.export_tables(cs.open("photos").select("cls", "json")[:1], "labels.jsonl")
        >>> with open("labels.jsonl") as file:
        ...     print(file.read())
        {"__key__":"photo0","cls":0,"json":{"width":64,"score":0.0}}
    """
    if not isinstance(ds, Dataset):
        raise UsageError(f"export_tables takes a Dataset from chunkstore.open, not a {type(ds).__name__}.")
    crew = Workers(workers, executor, progress)
    targets = Targets(pattern, storage_options, overwrite)
    form: Form
    match form_of(pattern):
        case "parquet":
            require_sql("An export to Parquet")
            from chunkstore.transfer.exporting.parquet import Parquet

            form = Parquet.of(selection_of(ds))
        case "jsonl":
            form = JsonLines.of(selection_of(ds))
        case _:
            raise UsageError(
                "export_tables writes files whose names end in .parquet or .jsonl. For tars, use export_tars."
            )
    cutter = Cutter.of(max_count, max_size, shards, targets, (_TABLE_COUNT, _TABLE_SIZE))
    series = ShardSeries(targets, cutter, start_shard, [], post)
    return export_dataset(series, form, ds, _shuffle_key(shuffle_seed), crew, Part.of(part))


def _shuffle_key(shuffle_seed: int | None) -> int | None:
    seed = check_seed(shuffle_seed)
    return None if seed is None else derive_key("export", seed)
