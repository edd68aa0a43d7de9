"""import, export, restore and copy."""

import os
import shlex
import subprocess
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from enum import StrEnum
from typing import Annotated

from typer import Argument, Option

import chunkstore as cs
from chunkstore.api.dataset import identity_of
from chunkstore.cli import options as flags
from chunkstore.cli.choosing import IdsFile, Where, chosen, chosen_of_each
from chunkstore.cli.failures import when_stopped
from chunkstore.cli.output import say, say_json, tell, writing
from chunkstore.progress import counted, size_text
from chunkstore.storage.resolve import Options, files_at
from chunkstore.storage.urls import redact
from chunkstore.transfer.exporting.targets import STDOUT
from chunkstore.transfer.jobs import fingerprint_of
from chunkstore.transfer.paths import name_of
from chunkstore.transfer.shards import SHARD_NAME
from chunkstore.transfer.trees import holds_images

_RESUME = "Run the same command again to finish."


class KeySplit(StrEnum):
    first = "first"
    last = "last"


class OnShardError(StrEnum):
    raise_ = "raise"
    skip = "skip"
    salvage = "salvage"


class OnSampleError(StrEnum):
    raise_ = "raise"
    skip = "skip"


class OnDuplicate(StrEnum):
    keep = "keep"
    error = "error"
    prefix = "prefix"


class OnCopiedDuplicate(StrEnum):
    error = "error"
    keep = "keep"


class FolderLayout(StrEnum):
    classes = "classes"
    splits_classes = "splits/classes"
    classes_splits = "classes/splits"
    splits = "splits"
    flat = "flat"


KeySplitFlag = Annotated[
    KeySplit | None, Option(help="Which dot of a file's name ends the id. [default: first]")
]
ShuffleSeed = Annotated[int | None, Option(metavar="N", help="Shuffle the samples, with this seed.")]
Append = Annotated[bool, Option("--append", help="Add to a dataset that exists.")]
ChunkSize = Annotated[int | None, flags.size_option("The size of the stored chunks.")]
CompressionFlag = Annotated[
    list[str] | None, Option(metavar="[FIELD=]zstd", help="Compress every field, or those named. Repeatable.")
]


def import_(
    sources: Annotated[
        list[str],
        Argument(
            metavar="SOURCE...",
            help="Shards, patterns, a list, a folder, pipe:COMMAND, or - (standard input).",
        ),
    ],
    url: flags.Url,
    in_place: Annotated[
        bool, Option("--in-place", help="Leave large values in the shards, and only index them.")
    ] = False,
    append: Append = False,
    split: Annotated[str | None, Option(metavar="NAME", help="Import into this split.")] = None,
    fields: flags.Fields = None,
    on_error: Annotated[
        OnShardError | None, Option(help="What to do with a bad shard. [default: raise]")
    ] = None,
    on_duplicate: Annotated[
        OnDuplicate | None, Option(help="What to do with a repeated id. [default: keep]")
    ] = None,
    key_split: KeySplitFlag = None,
    id_from: Annotated[
        str | None, Option(metavar="KEY", help="Take each id from this field or JSON key, such as json.uid.")
    ] = None,
    class_folders: Annotated[
        bool | None,
        Option(
            "--class-folders/--tars",
            help="What a folder holds: images, or shards. [default: look]",
        ),
    ] = None,
    layout: Annotated[
        FolderLayout | None,
        Option(help="What the folders of images stand for, from the top. [default: look]"),
    ] = None,
    shuffle_seed: Annotated[
        int | None, Option(metavar="N", help="Shuffle a folder of images, with this seed.")
    ] = None,
    chunk_size: ChunkSize = None,
    compression: CompressionFlag = None,
    attr: Annotated[list[str] | None, flags.pairs_option(help="Metadata to keep with the dataset.")] = None,
    workers: flags.Workers = None,
    scheduler: flags.Scheduler = None,
    single_writer: flags.SingleWriter = False,
    storage_option: flags.StorageOptions = None,
    source_option: flags.SourceOptions = None,
    progress: flags.Progress = None,
    json: flags.Json = False,
) -> None:
    """Import WebDataset shards, or a folder of images."""
    started = time.monotonic()
    source_options = flags.pairs(source_option, "--source-option")
    shared = flags.given(
        workers=workers,
        chunk_size=chunk_size,
        compression=_compression(flags.listed(compression)),
        attrs=flags.pairs(attr, "--attr"),
        single_writer=single_writer,
        storage_options=flags.pairs(storage_option),
        source_options=source_options,
    )
    for_tars = flags.given(
        in_place=in_place,
        append=append,
        split=split,
        fields=flags.listed(fields),
        on_error=on_error and on_error.value,
        on_duplicate=on_duplicate and on_duplicate.value,
        key_split=key_split and key_split.value,
        id_from=id_from,
    )
    for_images = flags.given(shuffle_seed=shuffle_seed, layout=layout and layout.value)
    _check_destination(url, shared.get("storage_options"))
    if class_folders is None:
        options = source_options or shared.get("storage_options")
        class_folders = layout is not None or (len(sources) == 1 and holds_images(sources[0], options))
    if class_folders and len(sources) > 1:
        raise cs.UsageError("Give one SOURCE: the folder that holds the images.")
    if class_folders and for_tars:
        raise cs.UsageError(f"{next(iter(for_tars))}= is for shards, and {redact(sources[0])} holds images.")
    if not class_folders and for_images:
        raise cs.UsageError(f"{next(iter(for_images))}= is for a folder of images, not for shards.")

    with when_stopped(_RESUME), flags.cluster(scheduler) as executor:
        shared |= {"executor": executor, "progress": progress}
        if class_folders:
            report = cs.import_folder(sources[0], url, **for_images, **shared)
        else:
            report = cs.import_tars(sources, url, **for_tars, **shared)

    if json:
        return say_json(report)
    _say_imported(report, redact(url), started, in_place)


def _check_destination(url: str, options: Options) -> None:
    """A shell glob with no destination after it would make the last shard the destination."""
    if SHARD_NAME.fullmatch(name_of(url)) and not files_at(url, options).children(url):
        raise cs.UsageError(f"The last argument is where the dataset goes, but {redact(url)} names a shard.")


def _say_imported(report: cs.ImportReport, place: str, started: float, in_place: bool) -> None:
    samples = counted(report.samples, "sample")
    if report.unchanged:
        say(f"Nothing to do: {place} has these {samples} already.")
        return _say_source_root(report)
    origin = "" if report.layout else f" from {counted(report.shards, 'shard')}"
    say(f"Imported {samples}{origin} into {place} ({_pace(report.nbytes, started)}).")
    if report.layout:
        say(f"  read as: --layout {report.layout}")
    say(*(f"  split {name}: {counted(count, 'sample')}" for name, count in report.splits.items()))
    if report.skipped:
        say(f"  passed over, as not samples: {report.skipped:,}")
    if report.duplicates:
        say(f"  repeated ids: {report.duplicates:,}")
    if report.errors:
        say(f"  left out, wholly or in part: {counted(len(report.errors), 'shard')}")
    if in_place:
        say("  large values stay in the shards, which must be kept")
    _say_source_root(report)


def _say_source_root(report: cs.ImportReport) -> None:
    if report.source_root:
        root = report.source_root
        say(f"  to read it, pass --source-root {shlex.quote(root)}; in Python, source_root={root!r}")


def _compression(items: list[str] | None) -> str | dict[str, str] | None:
    if items is None:
        return None
    if len(items) == 1 and "=" not in items[0]:
        return items[0]
    if not all("=" in item for item in items):
        raise cs.UsageError("--compression takes zstd alone, for every field, or FIELD=zstd for each.")
    return {field: method for field, _, method in (item.rpartition("=") for item in items)}


def _pace(nbytes: int, started: float) -> str:
    return f"{size_text(nbytes)} in {time.monotonic() - started:,.1f} s"


def _span(paths: Sequence[str]) -> list[str]:
    if len(paths) > 3:
        paths = [paths[0], "...", paths[-1]]
    return [f"  {path}" for path in paths]


def export(
    url: flags.Url,
    pattern: Annotated[
        str,
        Argument(
            metavar="PATTERN", help="Such as out/train-%06d.tar; .gz and .zst compress. - is standard output."
        ),
    ],
    version: flags.Version = None,
    split: flags.Split = None,
    view: flags.SavedView = None,
    where: Where = None,
    ids: IdsFile = None,
    fields: flags.Fields = None,
    max_count: Annotated[
        int | None, Option(min=1, metavar="N", help="Samples a shard. [default: 100000]")
    ] = None,
    max_size: Annotated[int | None, flags.size_option("Bytes of values a shard. [default: 3GB]")] = None,
    shards: Annotated[
        int | None, Option(min=1, metavar="N", help="N shards of equal count, and one for what is left over.")
    ] = None,
    start_shard: Annotated[int | None, Option(min=0, metavar="N", help="The first shard's number.")] = None,
    shuffle_seed: ShuffleSeed = None,
    renumber: Annotated[bool, Option("--renumber", help="Replace the ids with running numbers.")] = False,
    key_split: KeySplitFlag = None,
    on_error: Annotated[
        OnSampleError | None, Option(help="What to do with a bad sample. [default: raise]")
    ] = None,
    sidecars: Annotated[
        list[str] | None, Option(metavar="A,B", help="Index files to write: wids, open_clip, composer.")
    ] = None,
    post: Annotated[
        str | None, Option(metavar="COMMAND", help="Run this for each finished shard, with its path added.")
    ] = None,
    overwrite: flags.Overwrite = False,
    workers: flags.Workers = None,
    scheduler: flags.Scheduler = None,
    storage_option: flags.StorageOptions = None,
    source_root: flags.SourceRoot = None,
    source_option: flags.SourceOptions = None,
    target_option: Annotated[
        list[str] | None, flags.pairs_option(help="An option for the shards' store.")
    ] = None,
    cache_dir: flags.CacheDir = None,
    cache_size: flags.CacheSize = None,
    no_cache: flags.NoCache = False,
    progress: flags.Progress = None,
    json: flags.Json = False,
) -> None:
    """Write a dataset as new WebDataset shards."""
    started = time.monotonic()
    storage_options = flags.pairs(storage_option)
    reading = flags.cache_options(cache_dir, cache_size, no_cache) | flags.tar_options(
        source_root, source_option
    )
    ds = cs.open(url, version=version, split=split, view=view, storage_options=storage_options, **reading)
    ds = chosen(ds, where, ids)
    if names := flags.listed(fields):
        ds = ds.select(*names)
    options = flags.given(
        max_count=max_count,
        max_size=max_size,
        shards=shards,
        start_shard=start_shard,
        shuffle_seed=shuffle_seed,
        renumber=renumber,
        key_split=key_split and key_split.value,
        on_error=on_error and on_error.value,
        sidecars=flags.listed(sidecars),
        post=None if post is None else _run_on_shard(post),
        overwrite=overwrite,
        workers=workers,
        storage_options=flags.pairs(target_option, "--target-option") or storage_options,
    )
    is_piped = pattern == STDOUT
    if is_piped and json:
        raise cs.UsageError("The tar goes to standard output, so the report cannot. Leave out --json.")
    with writing() if is_piped else when_stopped(_RESUME), flags.cluster(scheduler) as executor:
        report = cs.export_tars(ds, pattern, executor=executor, progress=progress, **options)
    if json:
        return say_json(report)
    samples = counted(report.samples, "sample")
    if is_piped:
        return tell(f"Exported {samples} to standard output ({_pace(report.nbytes, started)}).")
    made = counted(len(report.paths), "shard")
    say(f"Exported {samples} to {made} ({_pace(report.nbytes, started)}).", *_span(report.paths))
    if report.errors:
        say(f"  left out: {counted(len(report.errors), 'sample')}")


def _run_on_shard(command: str) -> Callable[[str], None]:
    def run(path: str) -> None:
        # cmd.exe knows only double quotes, which no Windows path can hold.
        quoted = f'"{path}"' if os.name == "nt" else shlex.quote(path)
        # Standard output is for the report.
        status = subprocess.run(f"{command} {quoted}", shell=True, stdout=2).returncode
        if status:
            raise cs.ChunkstoreError(f"The --post command failed for {path}, with status {status}.")

    return run


def restore(
    url: flags.Url,
    folder: Annotated[str, Argument(metavar="FOLDER", help="Where the shards go, each under its own name.")],
    version: flags.Version = None,
    split: flags.Split = None,
    overwrite: flags.Overwrite = False,
    workers: flags.Workers = None,
    storage_option: flags.StorageOptions = None,
    source_root: flags.SourceRoot = None,
    source_option: flags.SourceOptions = None,
    target_option: Annotated[
        list[str] | None, flags.pairs_option(help="An option for the shards' store.")
    ] = None,
    progress: flags.Progress = None,
    json: flags.Json = False,
) -> None:
    """Write the imported shards again, byte for byte."""
    started = time.monotonic()
    storage_options = flags.pairs(storage_option)
    tars = flags.tar_options(source_root, source_option)
    ds = cs.open(url, version=version, split=split, storage_options=storage_options, cache_dir=None, **tars)
    with when_stopped(_RESUME):
        report = cs.restore_tars(
            ds,
            folder,
            overwrite=overwrite,
            workers=workers,
            storage_options=flags.pairs(target_option, "--target-option") or storage_options,
            progress=progress,
        )
    if json:
        return say_json(report)
    say(
        f"Restored {counted(len(report.paths), 'shard')} ({_pace(report.nbytes, started)}).",
        *_span(report.paths),
    )


def copy(
    urls: Annotated[list[str], Argument(metavar="URL...", help="The datasets to copy, in order.")],
    target: Annotated[str, Argument(metavar="TARGET", help="Where the copy goes.")],
    version: flags.Version = None,
    split: Annotated[
        str | None, Option(metavar="NAME", help="Only this split, as a plain dataset. [default: each one]")
    ] = None,
    view: flags.SavedView = None,
    where: Where = None,
    ids: IdsFile = None,
    fields: flags.Fields = None,
    append: Append = False,
    on_duplicate: Annotated[
        OnCopiedDuplicate | None, Option(help="What to do with a repeated id. [default: error]")
    ] = None,
    chunk_size: ChunkSize = None,
    compression: CompressionFlag = None,
    workers: flags.Workers = None,
    scheduler: flags.Scheduler = None,
    single_writer: flags.SingleWriter = False,
    storage_option: flags.StorageOptions = None,
    source_root: flags.SourceRoot = None,
    source_option: flags.SourceOptions = None,
    target_option: Annotated[
        list[str] | None, flags.pairs_option(help="An option for the copy's store.")
    ] = None,
    progress: flags.Progress = None,
    json: flags.Json = False,
) -> None:
    """Write datasets, or parts of them, as one that stands alone."""
    storage_options = flags.pairs(storage_option)
    reading = flags.tar_options(source_root, source_option)
    reading["storage_options"] = storage_options
    writing_options = flags.given(
        append=append,
        on_duplicate=on_duplicate and on_duplicate.value,
        chunk_size=chunk_size,
        compression=_compression(flags.listed(compression)),
        workers=workers,
        single_writer=single_writer,
        storage_options=flags.pairs(target_option, "--target-option") or storage_options,
    )
    splits = []
    datasets = []
    for url in urls:
        for name in flags.splits_meant(url, split, storage_options):
            ds = cs.open(url, version=version, split=name, view=view, cache_dir=None, **reading)
            if fields:
                ds = ds.select(*flags.listed(fields) or ())
            splits.append(None if split else name)
            datasets.append(ds)
    parts: dict[str | None, list[cs.Dataset]] = {}
    for name, ds in zip(splits, chosen_of_each(datasets, where, ids), strict=True):
        parts.setdefault(name, []).append(ds)
    if None in parts and len(parts) > 1:
        raise cs.UsageError("Only some of the datasets have splits. Copy them one at a time, with --append.")
    reports = {}
    with when_stopped(_RESUME), flags.cluster(scheduler) as executor:
        finished = _splits_copied_before(parts, target, writing_options.get("storage_options"))
        writing_options |= {"executor": executor, "progress": progress}
        for name, views in parts.items():
            started = time.monotonic()
            place = redact(target) if name is None else f"split {name} of {redact(target)}"
            count = sum(map(len, views))
            samples = counted(count, "sample")
            if name in finished:
                reports[name] = cs.ImportReport(
                    samples=count, shards=0, duplicates=0, nbytes=0, resumed=0, unchanged=True
                )
                line = f"Nothing to do: {place} has these {samples} already."
            else:
                message = "" if name is None else _copy_message(views)
                reports[name] = cs.copy(views, target, split=name, message=message, **writing_options)
                line = f"Copied {samples} to {place} ({_pace(reports[name].nbytes, started)})."
            if not json:
                say(line)
    if json:
        say_json(reports.get(None) or {"splits": reports})


def _copy_message(views: list[cs.Dataset]) -> str:
    """Each split is a commit of its own, so its message is what tells a rerun that it is done."""
    return f"copy {fingerprint_of([identity_of(view) for view in views]).hex()}"


def _splits_copied_before(
    parts: dict[str | None, list[cs.Dataset]], target: str, options: Options
) -> set[str | None]:
    """The splits that an interrupted run of the same copy has committed."""
    if len(parts) < 2:
        return set()
    finished: set[str | None] = set()
    for name, views in parts.items():
        with suppress(cs.DatasetNotFoundError):
            if name not in cs.splits(target, storage_options=options):
                continue
            newest = cs.history(target, split=name, storage_options=options)[-1]
            if newest.message == _copy_message(views):
                finished.add(name)
    # After a copy that ran to its end, the same command is a new one.
    return finished if len(finished) < len(parts) else set()
