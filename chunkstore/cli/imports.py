"""import and copy: the commands that make a dataset."""

import shlex
import time
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from typer import Argument, Option

import chunkstore as cs
from chunkstore.cli import options as flags
from chunkstore.cli.bundles import Crew
from chunkstore.cli.choosing import IdsFile, Where, chosen_of_each
from chunkstore.cli.failures import RUN_AGAIN, tell_notes, when_stopped
from chunkstore.cli.output import pace, say, say_json
from chunkstore.ingest.shards import SHARD_NAME
from chunkstore.ingest.trees import TreeLayout, holds_images
from chunkstore.progress import counted
from chunkstore.storage.grant import Grant
from chunkstore.storage.paths import name_of
from chunkstore.storage.place import Place
from chunkstore.storage.resolve import Options
from chunkstore.storage.urls import redact

Append = Annotated[bool, Option("--append", help="Add to a dataset that exists.")]


@dataclass(frozen=True, kw_only=True)
class Written:
    """How a new dataset is stored."""

    chunk_size: Annotated[int | None, flags.size_option("The size of the stored chunks.")] = None
    compression: Annotated[
        list[str] | None,
        Option(metavar="[FIELD=]zstd", help="Compress every field, or those named. Repeatable."),
    ] = None
    attr: Annotated[list[str] | None, flags.pairs_option(help="Metadata to keep with the dataset.")] = None
    single_writer: flags.SingleWriter = False

    @property
    def options(self) -> dict[str, Any]:
        return flags.given(
            chunk_size=self.chunk_size,
            compression=_compression(flags.listed(self.compression)),
            attrs=flags.pairs(self.attr, "--attr"),
            single_writer=self.single_writer,
        )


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
        Literal["raise", "skip", "salvage"] | None,
        Option(help="What to do with a bad shard. [default: raise]"),
    ] = None,
    on_duplicate: Annotated[
        Literal["keep", "error", "prefix"] | None,
        Option(help="What to do with a repeated id. [default: keep]"),
    ] = None,
    key_split: flags.KeySplitFlag = None,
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
        TreeLayout | None,
        Option(help="What the folders of images stand for, from the top. [default: look]"),
    ] = None,
    shuffle_seed: Annotated[
        int | None, Option(metavar="N", help="Shuffle a folder of images, with this seed.")
    ] = None,
    *,
    written: Written,
    crew: Crew,
    storage_option: flags.StorageOptions = None,
    source_option: flags.SourceOptions = None,
    json: flags.Json = False,
) -> None:
    """Import WebDataset shards, or a folder of images."""
    started = time.monotonic()
    source_options = flags.pairs(source_option, "--source-option")
    shared = written.options | flags.given(
        storage_options=flags.pairs(storage_option), source_options=source_options
    )
    for_tars = flags.given(
        in_place=in_place,
        append=append,
        split=split,
        fields=flags.listed(fields),
        on_error=on_error,
        on_duplicate=on_duplicate,
        key_split=key_split,
        id_from=id_from,
    )
    for_images = flags.given(shuffle_seed=shuffle_seed, layout=layout)
    _check_destination(url, shared.get("storage_options"))
    if class_folders is None:
        grant = Grant.beside(url, shared.get("storage_options"), source_options)
        class_folders = layout is not None or (len(sources) == 1 and holds_images(sources[0], grant))
    if class_folders and len(sources) > 1:
        raise cs.UsageError("Give one SOURCE: the folder that holds the images.")
    if class_folders and for_tars:
        raise cs.UsageError(f"{next(iter(for_tars))}= is for shards, and {redact(sources[0])} holds images.")
    if not class_folders and for_images:
        raise cs.UsageError(f"{next(iter(for_images))}= is for a folder of images, not for shards.")

    with when_stopped(RUN_AGAIN), crew.options() as workers:
        shared |= workers
        if class_folders:
            report = cs.import_folder(sources[0], url, **for_images, **shared)
        else:
            report = cs.import_tars(sources, url, **for_tars, **shared)

    if json:
        return say_json(report)
    _say_imported(report, redact(url), started, in_place)


def _check_destination(url: str, options: Options) -> None:
    """A shell glob with no destination after it would make the last shard the destination."""
    if SHARD_NAME.fullmatch(name_of(url)) and not Place.of(url, options).files().children(url):
        raise cs.UsageError(f"The last argument is where the dataset goes, but {redact(url)} names a shard.")


def _say_imported(report: cs.ImportReport, place: str, started: float, in_place: bool) -> None:
    samples = counted(report.samples, "sample")
    if report.unchanged:
        say(f"Nothing to do: {place} has these {samples} already.")
        return _say_source_root(report)
    origin = "" if report.layout else f" from {counted(report.shards, 'shard')}"
    say(f"Imported {samples}{origin} into {place} ({pace(report.nbytes, started)}).")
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
    tell_notes(report.notes)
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
        Literal["error", "keep"] | None, Option(help="What to do with a repeated id. [default: error]")
    ] = None,
    *,
    written: Written,
    crew: Crew,
    storage_option: flags.StorageOptions = None,
    source_root: flags.SourceRoot = None,
    source_option: flags.SourceOptions = None,
    target_option: Annotated[
        list[str] | None, flags.pairs_option(help="An option for the copy's store.")
    ] = None,
    json: flags.Json = False,
) -> None:
    """Write datasets, or parts of them, as one that stands alone."""
    storage_options = flags.pairs(storage_option)
    reading = flags.tar_options(source_root, source_option)
    reading |= {"version": version, "view": view}
    grant = Grant(storage_options)
    writing_options = written.options | flags.given(append=append, on_duplicate=on_duplicate)
    places = list(map(grant.place, urls))
    remote = next((place.url for place in places if place.options), urls[0])
    writing_options["storage_options"] = flags.target_options(target, target_option, remote, storage_options)
    parts = _parts_by_split(places, split, fields, where, ids, reading)
    reports = {}
    with when_stopped(RUN_AGAIN), crew.options() as workers:
        writing_options |= workers
        for name, views in parts.items():
            started = time.monotonic()
            reports[name] = cs.copy(views, target, split=name, **writing_options)
            if not json:
                _say_copied(reports[name], target, name, started)
    if json:
        say_json(reports.get(None) or {"splits": reports})


def _parts_by_split(
    places: list[Place],
    split: str | None,
    fields: list[str] | None,
    where: str | None,
    ids: str | None,
    reading: dict[str, Any],
) -> dict[str | None, list[cs.Dataset]]:
    """The views that go into each split of the copy. A split that was named becomes a plain dataset."""
    splits = []
    datasets = []
    for place in places:
        for name in flags.splits_meant(place.url, split, dict(place.options)):
            ds = cs.open(place.storage(), split=name, cache_dir=None, **reading)
            if fields:
                ds = ds.select(*flags.listed(fields) or ())
            splits.append(None if split else name)
            datasets.append(ds)
    parts: dict[str | None, list[cs.Dataset]] = {}
    for name, ds in zip(splits, chosen_of_each(datasets, where, ids), strict=True):
        parts.setdefault(name, []).append(ds)
    if None in parts and len(parts) > 1:
        raise cs.UsageError("Only some of the datasets have splits. Copy them one at a time, with --append.")
    return parts


def _say_copied(report: cs.ImportReport, target: str, split: str | None, started: float) -> None:
    place = redact(target)
    if split is not None:
        place = f"split {split} of {place}"
    samples = counted(report.samples, "sample")
    if report.unchanged:
        say(f"Nothing to do: {place} has these {samples} already.")
    else:
        say(f"Copied {samples} to {place} ({pace(report.nbytes, started)}).")
