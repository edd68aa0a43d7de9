"""import and copy: the commands that make a dataset."""

import inspect
import shlex
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from typer import Argument, Option

import chunkstore as cs
from chunkstore.cli import options as flags
from chunkstore.cli.bundles import Crew, Delimited
from chunkstore.cli.choosing import IdsFile, Where, chosen_of_each
from chunkstore.cli.failures import RUN_AGAIN, tell_notes, when_stopped
from chunkstore.cli.output import pace, say, say_json
from chunkstore.ingest.shards import SHARD_NAME
from chunkstore.ingest.source_kinds import SourceKind, kind_of
from chunkstore.ingest.trees import TreeLayout
from chunkstore.progress import counted
from chunkstore.storage.grant import Grant
from chunkstore.storage.paths import name_of
from chunkstore.storage.place import Place
from chunkstore.storage.resolve import Options
from chunkstore.storage.urls import redact
from chunkstore.tables.inputs.files import format_of_file

_IMPORTS: dict[SourceKind, tuple[Callable[..., cs.ImportReport], str]] = {
    "tars": (cs.import_tars, "shards"),
    "tables": (cs.import_tables, "tables"),
    "folder": (cs.import_folder, "a folder of images, sounds or videos"),
}

Append = Annotated[bool, Option("--append", help="Add to a dataset that exists.")]


@dataclass(frozen=True, kw_only=True)
class Storing:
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
            help="Shards or tables: patterns, a list, a folder, pipe:COMMAND, or - (standard input).",
        ),
    ],
    url: flags.Url,
    in_place: Annotated[
        bool, Option("--in-place", help="Leave large values in the shards, and only index them.")
    ] = False,
    append: Append = False,
    split: Annotated[str | None, Option(metavar="NAME", help="Import into this split.")] = None,
    fields: flags.Fields = None,
    columns: flags.Columns = None,
    on_error: Annotated[
        Literal["raise", "skip", "salvage"] | None,
        Option(help="What to do with a bad shard or row, or an image outside --layout. [default: raise]"),
    ] = None,
    on_duplicate: Annotated[
        Literal["keep", "error", "prefix"] | None,
        Option(help="What to do with a repeated id. [default: keep]"),
    ] = None,
    key_split: flags.KeySplitFlag = None,
    id_from: Annotated[
        str | None, Option(metavar="KEY", help="Take each id from this field, column or JSON key.")
    ] = None,
    class_folders: Annotated[
        bool | None,
        Option(
            "--class-folders/--tars",
            help="What a folder holds: images, sounds or videos; or shards. [default: look]",
        ),
    ] = None,
    tables: Annotated[bool, Option("--tables", help="The sources are tables. [default: look]")] = False,
    table: Annotated[
        str | None,
        Option(metavar="FILE", help="A table that describes a folder's files. [default: metadata.*]"),
    ] = None,
    no_table: Annotated[bool, Option("--no-table", help="Leave out a folder's metadata.* tables.")] = False,
    file_column: Annotated[
        str | None, Option(metavar="COLUMN", help="That table's column of files. [default: file_name]")
    ] = None,
    layout: Annotated[
        TreeLayout | None,
        Option(help="What the folders of images stand for, from the top. [default: look]"),
    ] = None,
    shuffle_seed: Annotated[
        int | None, Option(metavar="N", help="Shuffle a folder of images, with this seed.")
    ] = None,
    *,
    text: Delimited,
    written: Storing,
    crew: Crew,
    part: flags.Part = None,
    storage_option: flags.StorageOptions = None,
    source_option: flags.SourceOptions = None,
    json: flags.Json = False,
) -> None:
    """Import WebDataset shards, tables, or a folder of images, sounds or videos."""
    started = time.monotonic()
    storage_options = flags.pairs(storage_option)
    source_options = flags.pairs(source_option, "--source-option")
    options = flags.given(
        in_place=in_place,
        append=append,
        split=split,
        fields=flags.listed(fields),
        columns=flags.listed(columns),
        on_error=on_error,
        on_duplicate=on_duplicate,
        key_split=key_split,
        id_from=id_from,
        layout=layout,
        table=table,
        file_column=file_column,
        shuffle_seed=shuffle_seed,
        part=part,
        storage_options=storage_options,
        source_options=source_options,
    )
    options |= text.options | written.options | ({"table": False} if no_table else {})
    _check_destination(url, storage_options)
    kind: SourceKind
    if tables:
        kind = "tables"
    elif class_folders is False:
        kind = "tars"
    elif class_folders or options.keys() & {"layout", "table", "file_column"}:
        kind = "folder"
    else:
        kind = kind_of(sources, Grant.beside(url, storage_options, source_options))
        if kind == "tars" and options.keys() & {"names", "delimiter"}:
            kind = "tables"
    function, holds = _IMPORTS[kind]
    if kind == "folder" and len(sources) > 1:
        raise cs.UsageError("Give one SOURCE: the folder that holds the files.")
    for name in sorted(options.keys() - inspect.signature(function).parameters.keys()):
        others = " or ".join(
            own for other, own in _IMPORTS.values() if name in inspect.signature(other).parameters
        )
        raise cs.UsageError(f"{name}= is for {others}, and {redact(sources[0])} is taken for {holds}.")

    with when_stopped(RUN_AGAIN), crew.options() as workers:
        report = function(sources[0] if kind == "folder" else sources, url, **options, **workers)
    if json:
        return say_json(report)
    if report.parts_to_come:
        return _say_share(report, part)
    _say_imported(report, redact(url), started, in_place, "table" if kind == "tables" else "shard")


def _check_destination(url: str, options: Options) -> None:
    """A shell glob with no destination after it would make the last source the destination."""
    is_shard = SHARD_NAME.fullmatch(name_of(url))
    if (is_shard or format_of_file(url)) and not Place.of(url, options).files().children(url):
        noun = "shard" if is_shard else "table"
        raise cs.UsageError(f"The last argument is where the dataset goes, but {redact(url)} names a {noun}.")


def _say_share(report: cs.ImportReport, part: tuple[int, int]) -> None:
    to_come = ", ".join(map(str, report.parts_to_come))
    say(f"Did share {part[0]} of {part[1]} ({counted(report.samples, 'sample')}). Still to come: {to_come}.")


def _say_imported(report: cs.ImportReport, place: str, started: float, in_place: bool, noun: str) -> None:
    samples = counted(report.samples, "sample")
    if report.unchanged:
        say(f"Nothing to do: {place} has these {samples} already.")
        return _say_source_root(report)
    origin = "" if report.layout else f" from {counted(report.shards, noun)}"
    say(f"Imported {samples}{origin} into {place} ({pace(report.nbytes, started)}).")
    if report.layout:
        say(f"  read as: --layout {report.layout}")
    say(*(f"  split {name}: {counted(count, 'sample')}" for name, count in report.splits.items()))
    if report.skipped:
        what = "bad rows left out" if noun == "table" else "passed over, as not samples"
        say(f"  {what}: {report.skipped:,}")
    if report.duplicates:
        say(f"  repeated ids: {report.duplicates:,}")
    if report.errors and noun == "shard":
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
    written: Storing,
    crew: Crew,
    part: flags.Part = None,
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
    writing_options = written.options | flags.given(append=append, on_duplicate=on_duplicate, part=part)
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
                _say_copied(reports[name], target, name, started, part)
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


def _say_copied(report: cs.ImportReport, target: str, split: str | None, started: float, part: Any) -> None:
    place = redact(target)
    if split is not None:
        place = f"split {split} of {place}"
    samples = counted(report.samples, "sample")
    if report.parts_to_come:
        _say_share(report, part)
    elif report.unchanged:
        say(f"Nothing to do: {place} has these {samples} already.")
    else:
        say(f"Copied {samples} to {place} ({pace(report.nbytes, started)}).")
