"""`repair`: finds a dataset's damage, and mends it from the dataset itself or from a source."""

from __future__ import annotations

import os
from collections.abc import Iterator, MutableMapping
from contextlib import closing, suppress
from dataclasses import dataclass

from chunkstore.api.dataset import Dataset
from chunkstore.commit.transaction import check_writable
from chunkstore.errors import ChunkstoreError, CorruptionError, UsageError
from chunkstore.ingest.pipes import PIPE
from chunkstore.ingest.shards import STDIN, find_shards
from chunkstore.jobs.workers import Workers
from chunkstore.read import versions
from chunkstore.read.tar_locations import TarAccess
from chunkstore.repair import blocks, copy_donors, manifests, steps, tar_donors
from chunkstore.repair.gate import Gate
from chunkstore.storage.base import Storage
from chunkstore.storage.grant import Grant
from chunkstore.storage.listing import Sources
from chunkstore.storage.resolve import Options, Url, resolve
from chunkstore.upkeep.verify import Inspection, inspect, problems_of_splits


class WrongSourceError(UsageError):
    """The source of a repair has nothing to do with the dataset."""


@dataclass(frozen=True, kw_only=True)
class RepairReport:
    """What `repair` did, and what is left. It is true if the dataset is whole.

    Example:
        >>> cs.repair("photos").mended
        []
    """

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
    source: Url | Sources | None = None,
    *,
    split: str | None = None,
    single_writer: bool = False,
    progress: bool | None = None,
    storage_options: Options = None,
    source_root: str | os.PathLike[str] | None = None,
    source_options: Options = None,
) -> RepairReport:
    """Mend what `verify` finds. It deletes nothing, and keeps what it replaces until `gc`.

    By itself it rebuilds the key index, the totals, and a manifest from its copy.

    Args:
        url, split, storage_options, source_root: As in `open`.
        source: A copy of the dataset's files, or the tars that it imported, to mend values from. Only bytes
            that pass the dataset's own checksums are taken. An unrelated source raises `UsageError`.
        source_options: Options for the store of the source, and of tars that were indexed in place.
        single_writer, progress: As in `copy`.

    Example:
        >>> cs.repair("photos", "shards/*.tar").ok
        True
    """
    root = resolve(url, storage_options)
    storage = versions.split_storage(root, split)
    access = TarAccess.of(source_root, source_options)
    grant = Grant.beside(root, storage_options, source_options)
    copy_root = _as_copy(source, grant)
    has_splits = copy_root is not None and _has_splits(copy_root)
    copy = copy_root
    if copy_root and has_splits:
        copy = versions.split_storage(copy_root, split)
    shards = []
    if source is not None and not copy:
        shards = find_shards(source, grant).shards  # type: ignore[arg-type]
    readable = None
    with suppress(CorruptionError):
        readable, _ = versions.last_readable(storage)
        if readable or not copy:
            versions.require_dataset(root, split, readable).check_writable()
    if copy and has_splits and split is None and readable is None:
        raise versions.not_found(copy, None)
    check_writable(storage, single_writer)
    with closing(tar_donors.Originals(shards)) as originals:
        if source is not None and not _is_related(storage, copy, originals):
            raise WrongSourceError(
                f"The source is neither a copy of {storage} nor tars that it imported, so nothing was "
                "changed. Name a copy of its files, as from `cp -r`: what `copy` writes is a new dataset."
            )
        job = _Repair(Gate(storage), access, progress, copy, originals if shards else None)
        mended = list(job.run())
    problems = [*job.found.problems, *job.doubts]
    if split is not None:
        mended += _mend_list_of_splits(Gate(root), copy_root if has_splits else None)
        problems += problems_of_splits(root)
    return RepairReport(ok=not problems, mended=mended, lost_keys=job.found.damaged_keys, problems=problems)


def _mend_list_of_splits(gate: Gate, copy: Storage | None) -> Iterator[str]:
    """The manifests at the root belong to no split, so the repair of any split mends them."""
    lines = list(manifests.rebuild(gate))
    if copy:
        lines += copy_donors.take_manifests(gate, copy)
    with suppress(CorruptionError):
        last, _ = versions.last_readable(gate.storage)
        if last:
            lines += manifests.renew_copy(gate, last)
    return (f"in the list of splits, {line}" for line in lines)


def _as_copy(source: object, grant: Grant) -> Storage | None:
    """The store of a source that is a dataset."""
    if isinstance(source, Dataset):
        raise UsageError("source is the location of a copy or of tars, not an open dataset. Pass its url.")
    if isinstance(source, str | os.PathLike):
        text = os.fsdecode(source)
        if text == STDIN or text.startswith(PIPE):
            return None
        # A pattern of shards is not always a location at all.
        with suppress(ChunkstoreError):
            root = grant.place(source).storage()
            if versions.find_last_number(root)[0]:
                return root
        return None
    if isinstance(source, Storage | MutableMapping):
        return resolve(source)
    return None


def _has_splits(root: Storage) -> bool:
    with suppress(CorruptionError):
        manifest, _ = versions.last_readable(root)
        return bool(manifest and manifest.splits)
    return False


def _is_related(storage: Storage, copy: Storage | None, originals: tar_donors.Originals) -> bool:
    if copy:
        return copy_donors.is_copy_of(copy, storage)
    readable, _ = versions.last_readable(storage)
    return readable is not None and tar_donors.has_shards_of(storage, readable, originals)


class _Repair:
    """First come the steps that put back the same bytes, and only then those that commit a version."""

    found: Inspection

    def __init__(
        self,
        gate: Gate,
        access: TarAccess,
        progress: bool | None,
        copy: Storage | None,
        originals: tar_donors.Originals | None,
    ) -> None:
        self.doubts: list[str] = []
        """The problems that only the copy shows."""
        self._gate = gate
        self._access = access
        self._progress = progress
        self._copy = copy
        self._originals = originals

    def run(self) -> Iterator[str]:
        gate = self._gate
        copy = self._copy
        yield from manifests.rebuild(gate)
        if copy:
            yield from copy_donors.take_manifests(gate, copy)
            self.doubts += copy_donors.doubts(gate.storage, copy)
        self._find_last()
        yield from manifests.mark_expired(gate, self._last)
        self.found = inspect(gate.storage, self._last, self._access, Workers(None, None, self._progress))
        # What a round mends, such as an index, may have hidden further damage.
        while copy and (mended := self._take(copy_donors.take_objects(gate, copy, self._last, self.found))):
            yield from mended
        donor = copy_donors.CopiedChunks(copy) if copy else self._originals
        if donor:
            yield from self._take(blocks.mend_chunks(gate, self._last, self.found, donor))
        yield from self._take(steps.rebuild_key_parts(gate, self._last, self.found.damaged_objects))
        if not self.doubts:
            yield from self._take(manifests.renew_copy(gate, self._last))
        if donor:
            yield from self._take(blocks.salvage_values(gate, self._last, self._access, self.found, donor))
        if self.found.problems:
            yield from self._take(steps.commit_corrections(gate, self._last))

    def _find_last(self) -> None:
        storage = self._gate.storage
        readable, _ = versions.last_readable(storage)
        self._last = versions.require_dataset(storage, None, readable)

    def _take(self, step: Iterator[str]) -> list[str]:
        """Run a step and, if it has mended anything, look again at what was not sound before."""
        mended = list(step)
        if mended:
            self._find_last()
            sound = self.found.sound_columns
            self.found = inspect(
                self._gate.storage, self._last, self._access, Workers(None, None, self._progress), sound=sound
            )
        return mended
