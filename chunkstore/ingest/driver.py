"""What all imports share: the change that they commit, and their report."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from chunkstore.commit.change import Change, check_message
from chunkstore.commit.conflicts import conflict
from chunkstore.commit.new_keys import all_repeats
from chunkstore.errors import DatasetExistsError
from chunkstore.format.names import decode_text
from chunkstore.ingest.shards import plain_name
from chunkstore.jobs.job import Destination, Job
from chunkstore.read.snapshot import Snapshot
from chunkstore.storage.listing import InputFile
from chunkstore.write.layout import CompressionOption, Layout
from chunkstore.write.schema import check_attrs


@dataclass(frozen=True, kw_only=True)
class ImportReport:
    """What an import or a copy added, and what it left out.

    Attributes:
        samples: The samples that were added; or, if `unchanged`, those that the same sources gave before.
        shards: The files that those samples came from.
        skipped: Members that are not samples: folders, litter, and links that lead nowhere.
        duplicates: New samples with the id of an earlier one.
        errors: Each file that was left out, wholly or in part, and why.
        nbytes: The size of what was read: the plain tars, or the files of a folder.
        unchanged: Whether the dataset had all of it already.
        resumed: The shards, or other units of work, that an interrupted call had finished.
        splits: The samples of each split, if there are splits.
        layout: How `import_folder` read the tree: one of the values of its `layout`.
        source_root: What to pass to `open`, if shards were indexed in place outside the dataset's own store.
        notes: What else is good to know, such as files beside the sources that were not asked for.

    Example:
        >>> report = cs.import_tars("shards", "imported")
        >>> report.shards, report.errors, report.unchanged
        (2, [], False)
    """

    samples: int = 0
    shards: int = 0
    skipped: int = 0
    duplicates: int = 0
    errors: list[str] = field(default_factory=list)
    nbytes: int = 0
    unchanged: bool = False
    committed: bool = False
    """Whether this call has committed the result."""
    parts_to_come: list[int] = field(default_factory=list)
    """With `part`, the shares that the commit still waits for. Until then, the counts are of this share."""
    resumed: int = 0
    splits: dict[str, int] = field(default_factory=dict)
    layout: str | None = None
    source_root: str | None = None
    notes: list[str] = field(default_factory=list)


def report_of(jobs: Sequence[Job], **more: Any) -> ImportReport:
    """What the jobs have added. `more` are the items that only their reader knows."""
    outcomes = [outcome for job in jobs for outcome in job.outcomes]
    samples = {job.destination.split: sum(outcome.samples for outcome in job.outcomes) for job in jobs}
    report = ImportReport(
        samples=sum(samples.values()),
        skipped=sum(outcome.skipped for outcome in outcomes),
        duplicates=sum(job.transaction.repeats.samples for job in jobs),
        errors=[decode_text(error) for outcome in outcomes for error in outcome.errors],
        nbytes=sum(outcome.nbytes for outcome in outcomes),
        unchanged=not any(job.committed or job.parts_to_come for job in jobs),
        committed=any(job.committed for job in jobs) and not jobs[-1].is_overtaken,
        parts_to_come=sorted({number for job in jobs for number in job.parts_to_come}),
        resumed=sum(job.resumed for job in jobs),
        splits={name: count for name, count in samples.items() if name is not None},
    )
    return replace(report, **more)


def repeats_note(jobs: Iterable[Job]) -> Iterator[str]:
    repeats = all_repeats(job.transaction.repeats for job in jobs)
    if repeats.samples:
        yield (
            f"{repeats.samples:,} samples have the id of an earlier one, such as {repeats.example!r}. All "
            "are kept, and can be read by position. on_duplicate='prefix' puts each shard's name before its "
            "ids."
        )


def import_change(
    message: str, chunk_size: int | None, compression: CompressionOption, attrs: Mapping[str, Any] | None
) -> Change:
    """What any import commits, with the caller's options checked, and as yet no base and no samples."""
    return Change(
        operation="import",
        message=check_message(message),
        base=None,
        layout=Layout.of(chunk_size, compression),
        attrs=check_attrs({} if attrs is None else attrs),
    )


def adding(files: Sequence[InputFile], destination: Destination, change: Change, append: bool) -> Change:
    """An import's change, for new files and a destination that may have samples and attrs already."""
    _, _, storage, base = destination
    if base and files and not append:
        raise DatasetExistsError(
            f"There is a dataset at {storage} already, and {files[0].label} is not in it. "
            "Pass append=True to add to it, or import to another place."
        )

    def guard(current: Snapshot) -> None:
        if base is None and not append:
            raise DatasetExistsError(
                f"Another writer has made a dataset at {storage}. Pass append=True to add to it."
            )
        names = {plain_name(file.name) for file in files}
        for source, _ in current.sources():
            if source.version > (base.version if base else 0) and plain_name(source.name) in names:
                raise conflict(storage, f"also imported a shard named {source.name!r}")

    old_attrs = Snapshot(storage, base).attrs if base else {}
    attrs = old_attrs | change.attrs
    layout = change.layout.for_dataset(base)
    return replace(change, base=base, layout=layout, old_attrs=old_attrs, attrs=attrs, guard=guard)
