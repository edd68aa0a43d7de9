"""`repair`: finds a dataset's damage, and mends it from the dataset itself or from a source."""

from __future__ import annotations

from dataclasses import dataclass

from chunkstore.commit.transaction import check_writable
from chunkstore.read import versions
from chunkstore.storage.resolve import Options, Url, resolve
from chunkstore.upkeep import repair as steps
from chunkstore.upkeep.verify import inspect


@dataclass(frozen=True, kw_only=True)
class RepairReport:
    """What `repair` did, and what is left. It is true if the dataset is whole."""

    ok: bool
    """Whether `verify` now finds nothing."""
    mended: list[str]
    """A line for each thing that was mended."""
    lost_keys: list[str]
    """The samples of the newest version that still cannot be read."""
    problems: list[str]
    """What `verify` still finds."""

    def __bool__(self) -> bool:
        return self.ok


def repair(
    url: Url,
    *,
    split: str | None = None,
    single_writer: bool = False,
    progress: bool | None = None,
    storage_options: Options = None,
) -> RepairReport:
    """Mend what `verify` finds."""
    root = resolve(url, storage_options)
    storage = versions.split_storage(root, split)
    check_writable(storage, single_writer)
    mended = list(steps.rebuild_manifests(storage))
    versions.require_dataset(root, split, versions.last_readable(storage)[0]).check_writable()
    mended += steps.pass_over_lost_manifests(storage)
    _, last = versions.open_newest(root, split, None)
    mended += steps.renew_copy(storage, last)
    mended += steps.remove_stray_views(storage, last)
    inspection = inspect(storage, last, progress, with_history=True)
    if inspection.problems:
        mended += steps.rebuild_key_parts(storage, last, inspection.damaged_objects)
        mended += steps.commit_corrections(storage, last)
        _, last = versions.open_newest(root, split, None)
        inspection = inspect(storage, last, progress, with_history=True)
    return RepairReport(
        ok=not inspection.problems,
        mended=mended,
        lost_keys=inspection.damaged_keys,
        problems=list(inspection.problems),
    )
