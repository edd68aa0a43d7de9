"""verify, repair, log, diff, revert, compact and gc."""

from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Annotated, Any, TypeVar

from typer import Argument, Option

import chunkstore as cs
from chunkstore.api.dataset import title_of
from chunkstore.cli import options as flags
from chunkstore.cli.bundles import Crew, Reached, Stored
from chunkstore.cli.output import say, say_heading, say_json, say_table
from chunkstore.progress import counted, size_text
from chunkstore.repair.mending import WrongSourceError

Report = TypeVar("Report")
_LISTED = 20


def _for_splits(
    dataset: Stored, json: bool, work: Callable[..., Report], show: Callable[[Report], None]
) -> list[Report]:
    """Do and report `work` for the split that was named, or else for all that the dataset has."""
    reports: dict[str | None, Any] = {}
    for place in dataset.places():
        name = place["split"]
        reports[name] = work(**place)
        if not json:
            if name != dataset.split:
                say_heading(f"split {name}")
            show(reports[name])
    if json:
        say_json(reports.get(dataset.split, {"splits": reports}))
    return list(reports.values())


def verify(
    dataset: Reached,
    crew: Crew,
    version: flags.Version = None,
    json: flags.Json = False,
) -> None:
    """Read everything, and check it against its checksums."""

    def show(report: cs.VerifyReport) -> None:
        if report.ok:
            return say(f"OK: {counted(report.samples, 'sample')}, {size_text(report.nbytes)} checked.")
        _say_some("problem", report.problems)
        _say_some("damaged sample", report.damaged_keys)

    with crew.options() as options:
        work = partial(cs.verify, version=version, **options, **dataset.tars)
        reports = _for_splits(dataset, json, work, show)
    if not all(report.ok for report in reports):
        raise cs.CorruptionError(
            "The dataset is damaged. `chunkstore repair URL` rebuilds its key index and its totals. To mend "
            "values too, add a copy of the dataset's files, or the tars that it imported: "
            "`chunkstore repair URL SOURCE`."
        )


def repair(
    dataset: Reached,
    sources: Annotated[
        list[str] | None,
        Argument(metavar="[SOURCE]...", help="A copy of the dataset's files, or the tars that it imported."),
    ] = None,
    source: Annotated[list[str] | None, Option(metavar="SOURCE", help="The same, as a flag.")] = None,
    single_writer: flags.SingleWriter = False,
    progress: flags.Progress = None,
    json: flags.Json = False,
) -> None:
    """Mend what verify finds: from the dataset itself, and its values from a source."""

    def show(report: cs.RepairReport) -> None:
        _say_some("repair", report.mended)
        _say_some("remaining problem", report.problems)
        _say_some("lost sample", report.lost_keys)
        if report.ok:
            say("OK: the dataset is whole." if report.mended else "OK: there was nothing to mend.")

    given: Any = (sources or []) + (source or [])
    if len(given) == 1:
        # It may be a copy of the dataset, and a list is always shards.
        (given,) = given
    elif not given:
        given = None
    mend: Callable[..., cs.RepairReport] = partial(
        cs.repair, single_writer=single_writer, progress=progress, **dataset.tars
    )
    refusals = []

    def work(url: str, **place: Any) -> cs.RepairReport:
        try:
            return mend(url, given, **place)
        except WrongSourceError as error:
            if place["split"] == dataset.split:
                raise
            # The tars may be those of another split.
            refusals.append(error)
            return mend(url, **place)

    reports = _for_splits(dataset, json, work, show)
    if len(refusals) == len(reports):
        raise cs.UsageError("The source is neither a copy of any split, nor tars that one imported.")
    if not all(report.ok for report in reports):
        raise cs.CorruptionError(
            "The dataset is still damaged. Name a copy of its files, or the tars that it imported: "
            "`chunkstore repair URL SOURCE`. If no sample is lost, the damage is in what older versions "
            "hold, which `chunkstore compact` and then `chunkstore gc` remove."
        )


def _say_some(noun: str, lines: list[str]) -> None:
    if lines:
        say(f"{counted(len(lines), noun)}:", *(f"  {line}" for line in lines[:_LISTED]))
    if len(lines) > _LISTED:
        say("  ... (--json lists them all)")


def log(
    dataset: Stored,
    skip_damaged: Annotated[
        bool, Option("--skip-damaged", help="Leave out the versions whose manifests are damaged.")
    ] = False,
    json: flags.Json = False,
) -> None:
    """List the versions, oldest first."""

    def show(versions: list[cs.VersionInfo]) -> None:
        rows = [
            (
                str(info.version),
                f"{info.time.astimezone():%Y-%m-%d %H:%M:%S %z}",
                info.operation,
                f"{info.samples:,}",
                info.message,
            )
            for info in versions
        ]
        say_table(
            ("version", "time", "operation", "samples", "message"), rows, numeric=("version", "samples")
        )

    _for_splits(dataset, json, partial(cs.history, skip_damaged=skip_damaged), show)


def diff(
    dataset: Reached,
    old: Annotated[
        int | None, Argument(min=1, metavar="[OLD]", help="A version. [default: the one before NEW]")
    ] = None,
    new: Annotated[
        int | None, Argument(min=1, metavar="[NEW]", help="Another. [default: the newest]")
    ] = None,
    json: flags.Json = False,
) -> None:
    """Show which samples and fields differ between two versions."""
    open_version = partial(cs.open, **dataset.place, **dataset.tars)
    after = open_version(version=new)
    if old is None and after.version == 1:
        raise cs.UsageError(f"Version 1 of {title_of(after)} has none before it. Name two versions.")
    before = open_version(version=old or after.version - 1)
    found = cs.diff(before, after)
    if json:
        return say_json(found)
    if not found:
        return say(f"Versions {before.version} and {after.version} hold the same samples.")
    _say_some("added sample", found.added)
    _say_some("removed sample", found.removed)
    for name, keys in found.changed.items():
        _say_some(f"changed {name} value", keys)
    _say_some("added field", found.added_fields)
    _say_some("dropped field", found.dropped_fields)


def revert(
    dataset: Stored,
    version: Annotated[int, Argument(min=1, metavar="VERSION", help="The version to go back to.")],
    single_writer: flags.SingleWriter = False,
    json: flags.Json = False,
) -> None:
    """Commit an old version as the newest."""
    made = cs.revert(**dataset.place, version=version, single_writer=single_writer)
    if json:
        return say_json({"version": made, "reverted_to": version})
    say(f"Version {made} holds what version {version} did.")


def compact(
    dataset: Stored,
    crew: Crew,
    single_writer: flags.SingleWriter = False,
    json: flags.Json = False,
) -> None:
    """Rewrite small and changed segments, leaving out deleted values."""
    with crew.options() as options:
        work = partial(cs.compact, single_writer=single_writer, **options)
        _for_splits(dataset, json, work, lambda report: say(str(report)))


def gc(
    dataset: Stored,
    keep_versions: Annotated[
        int | None, Option(min=1, metavar="N", help="Keep at least the newest N versions. [default: 1]")
    ] = None,
    older_than: Annotated[
        timedelta | None,
        Option(
            parser=flags.parse_age,
            metavar="TIME",
            help="Free only what was superseded this long ago. [default: 7d]",
        ),
    ] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Say what would be freed, and change nothing.")
    ] = False,
    single_writer: flags.SingleWriter = False,
    json: flags.Json = False,
) -> None:
    """Expire old versions, and free what only they used."""

    def show(report: cs.GcReport) -> None:
        expired = counted(len(report.expired_versions), "version")
        freed = f"{size_text(report.bytes_freed)} in {counted(report.objects_freed, 'object')}"
        if dry_run:
            say(f"Would expire {expired} and free {freed}.")
        else:
            say(f"Expired {expired} and freed {freed}.")
        views = [f"{name!r} keeps version {version}" for name, version in report.kept_for_views.items()]
        _say_some("saved view", views)
        if views:
            say("All the values of those versions stay stored, also of samples that were deleted since.")
        if report.deleted_samples_kept:
            deleted = counted(report.deleted_samples_kept, "deleted sample")
            say(f"The newest version still stores {deleted}. To remove them, run compact, then gc.")

    options = flags.given(keep_versions=keep_versions, older_than=older_than)
    work = partial(cs.gc, dry_run=dry_run, single_writer=single_writer, **options)
    _for_splits(dataset, json, work, show)
