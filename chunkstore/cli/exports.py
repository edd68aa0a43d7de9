"""export and restore: the commands that write shards."""

import os
import shlex
import subprocess
import time
from collections.abc import Callable, Sequence
from typing import Annotated, Literal

from typer import Argument, Option

import chunkstore as cs
from chunkstore.cli import options as flags
from chunkstore.cli.bundles import Crew, Opened, Reached
from chunkstore.cli.choosing import IdsFile, Where, chosen
from chunkstore.cli.failures import RUN_AGAIN, tell_notes, when_stopped
from chunkstore.cli.output import pace, say, say_json, tell, writing
from chunkstore.display.text import shortened
from chunkstore.progress import counted
from chunkstore.transfer.exporting.targets import STDOUT, form_of

TargetOptions = Annotated[list[str] | None, flags.pairs_option(help="An option for the shards' store.")]
ShuffleSeed = Annotated[int | None, Option(metavar="N", help="Shuffle the samples, with this seed.")]


def _span(paths: Sequence[str]) -> list[str]:
    if len(paths) > 3:
        paths = [paths[0], "...", paths[-1]]
    return [f"  {path}" for path in paths]


def export(
    source: Opened,
    pattern: Annotated[
        str,
        Argument(
            metavar="PATTERN",
            help="Such as out/train-%06d.tar, .parquet or .jsonl. .gz and .zst compress. - is stdout.",
        ),
    ],
    crew: Crew,
    where: Where = None,
    ids: IdsFile = None,
    fields: flags.Fields = None,
    max_count: Annotated[
        int | None, Option(min=1, metavar="N", help="Samples a shard. [default: 100000; tables: 1000000]")
    ] = None,
    max_size: Annotated[
        int | None, flags.size_option("Bytes of values a shard. [default: 3GB; tables: 500MB]")
    ] = None,
    shards: Annotated[
        int | None, Option(min=1, metavar="N", help="N shards of equal count, and one for what is left over.")
    ] = None,
    start_shard: Annotated[int | None, Option(min=0, metavar="N", help="The first shard's number.")] = None,
    shuffle_seed: ShuffleSeed = None,
    renumber: Annotated[bool, Option("--renumber", help="Replace the ids with running numbers.")] = False,
    key_split: flags.KeySplitFlag = None,
    on_error: Annotated[
        Literal["raise", "skip"] | None, Option(help="What to do with a bad sample. [default: raise]")
    ] = None,
    sidecars: Annotated[
        list[str] | None, Option(metavar="A,B", help="Index files to write: wids, open_clip, composer.")
    ] = None,
    post: Annotated[
        str | None, Option(metavar="COMMAND", help="Run this for each finished shard, with its path added.")
    ] = None,
    overwrite: flags.Overwrite = False,
    part: flags.Part = None,
    target_option: TargetOptions = None,
    json: flags.Json = False,
) -> None:
    """Write a dataset as new WebDataset shards, Parquet or JSON Lines."""
    started = time.monotonic()
    ds = chosen(source.open(), where, ids)
    names = flags.listed(fields)
    if names:
        ds = ds.select(*names)
    options = flags.given(
        max_count=max_count,
        max_size=max_size,
        shards=shards,
        start_shard=start_shard,
        shuffle_seed=shuffle_seed,
        part=part,
        post=None if post is None else _run_on_shard(post),
        overwrite=overwrite,
        storage_options=flags.target_options(pattern, target_option, source.url, source.storage_options),
    )
    for_tars = flags.given(
        renumber=renumber or None,
        key_split=key_split,
        on_error=on_error,
        sidecars=flags.listed(sidecars),
    )
    is_tar = form_of(pattern) == "tar"
    if for_tars and not is_tar:
        raise cs.UsageError(f"--{next(iter(for_tars)).replace('_', '-')} is only for tars. Leave it out.")
    write = cs.export_tars if is_tar else cs.export_tables
    is_piped = pattern == STDOUT
    if is_piped and json:
        raise cs.UsageError("The tar goes to standard output, so the report cannot. Leave out --json.")
    ending = writing() if is_piped else when_stopped(RUN_AGAIN)
    with ending, crew.options() as running:
        report = write(ds, pattern, **running, **options, **for_tars)
    if json:
        return say_json(report)
    samples = counted(report.samples, "sample")
    if is_piped:
        return tell(f"Exported {samples} to standard output ({pace(report.nbytes, started)}).")
    made = counted(len(report.paths), "shard" if is_tar else "file")
    say(f"Exported {samples} to {made} ({pace(report.nbytes, started)}).", *_span(report.paths))
    if report.errors:
        say(f"  left out: {counted(len(report.errors), 'sample')}")
    if report.parts_to_come:
        say(f"  shares to come: {shortened(', '.join(map(str, report.parts_to_come)), 200)}")
    elif part:
        say("  all the shares are done")
    tell_notes(report.notes)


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
    source: Reached,
    folder: Annotated[str, Argument(metavar="FOLDER", help="Where the shards go, each under its own name.")],
    version: flags.Version = None,
    overwrite: flags.Overwrite = False,
    workers: flags.Workers = None,
    target_option: TargetOptions = None,
    progress: flags.Progress = None,
    json: flags.Json = False,
) -> None:
    """Write the imported shards again, byte for byte."""
    started = time.monotonic()
    ds = cs.open(**source.place, version=version, cache_dir=None, **source.tars)
    with when_stopped(RUN_AGAIN):
        report = cs.restore_tars(
            ds,
            folder,
            overwrite=overwrite,
            workers=workers,
            storage_options=flags.target_options(folder, target_option, source.url, source.storage_options),
            progress=progress,
        )
    if json:
        return say_json(report)
    say(
        f"Restored {counted(len(report.paths), 'shard')} ({pace(report.nbytes, started)}).",
        *_span(report.paths),
    )
