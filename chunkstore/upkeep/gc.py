"""`gc`: expires old versions, and frees the objects that no version names."""

from __future__ import annotations

import errno
import time
from dataclasses import dataclass, field
from datetime import timedelta

from chunkstore.checks import whole_number
from chunkstore.commit import saved_views
from chunkstore.commit.change import Change, Expiry
from chunkstore.commit.fences import next_fence
from chunkstore.commit.transaction import Transaction, check_base_is_kept, check_writable
from chunkstore.errors import CorruptionError, StorageError, UsageError
from chunkstore.format import names
from chunkstore.format.manifest import Fence, Header, Manifest, encode_tombstone
from chunkstore.read import versions
from chunkstore.read.options import ONE_PASS
from chunkstore.read.snapshot import Snapshot
from chunkstore.storage.base import ObjectInfo, Storage
from chunkstore.storage.prefixed import child
from chunkstore.storage.resolve import Options, Url, resolve
from chunkstore.storage.uploads import Uploader, delete_all
from chunkstore.upkeep import traces
from chunkstore.upkeep.inventory import Inventory

_TOMBSTONE_SIZE = 160
"""Every manifest is larger, and every tombstone smaller."""


@dataclass(frozen=True, kw_only=True)
class GcReport:
    """What `gc` did or, with `dry_run`, would do.

    Example:
        >>> cs.gc("photos", dry_run=True).bytes_freed
        0
    """

    expired_versions: list[int]
    objects_freed: int
    bytes_freed: int
    dry_run: bool
    kept_for_views: dict[str, int] = field(default_factory=dict)
    """Each saved view that keeps a version from expiring, with that version. All its samples stay stored."""
    deleted_samples_kept: int = 0
    """The deleted samples whose values the newest version still stores. `compact` leaves them out."""


def gc(
    url: Url,
    *,
    keep_versions: int = 1,
    older_than: timedelta = timedelta(days=7),
    dry_run: bool = False,
    split: str | None = None,
    single_writer: bool = False,
    storage_options: Options = None,
) -> GcReport:
    """Expire old versions, and free the objects that nothing names, also of a job that never committed.

    Args:
        url, split, storage_options: As in `open`.
        keep_versions: How many of the newest versions stay, however old. Those of saved views stay too.
        older_than: How long ago a version must have been superseded, or an uncommitted object written. Make
            it longer than any writer or reader runs.
        dry_run: Only report what would go.
        single_writer: As in `create`.

    Example:
        >>> cs.gc("photos", keep_versions=3).expired_versions
        []
    """
    keep_versions = whole_number("keep_versions", keep_versions, 1)
    if not isinstance(older_than, timedelta) or older_than < timedelta(0):
        raise UsageError(f"older_than must be a timedelta of zero or more, not {older_than!r}.")
    root = resolve(url, storage_options)
    reports = []
    try:
        for storage in _stores_to_sweep(root, split):
            check_writable(storage, single_writer or dry_run)
            reports.append(_collect(storage, keep_versions, older_than, dry_run))
    except StorageError as error:
        if not _is_full_disk(error):
            raise
        raise StorageError(
            f"The disk that holds {root} is full, and gc needs a little room before it can free more: it "
            "first commits a small version. Free a megabyte or so there, and run it again."
        ) from error
    return GcReport(
        expired_versions=[version for report in reports for version in report.expired_versions],
        objects_freed=sum(report.objects_freed for report in reports),
        bytes_freed=sum(report.bytes_freed for report in reports),
        dry_run=dry_run,
        kept_for_views={name: own for report in reports for name, own in report.kept_for_views.items()},
        deleted_samples_kept=sum(report.deleted_samples_kept for report in reports),
    )


def _stores_to_sweep(root: Storage, split: str | None) -> list[Storage]:
    """The dataset; or, where there is none, each place at which one was begun."""
    storage = versions.split_storage(root, split)
    last = versions.last_commit(storage)
    if last and not last.is_vacant:
        versions.require_dataset(root, split, last).check_writable()
        return [storage]
    places = [storage]
    if split is None and root.listable:
        folders = {names.split_folder_of(info.name) for info in root.list(names.SPLITS)}
        places += [child(root, folder) for folder in sorted(filter(None, folders))]
    begun = [place for place in places if place.listable and _is_abandoned(place)]
    if not begun:
        raise versions.not_found(root, split)
    return begun


def _is_abandoned(storage: Storage) -> bool:
    last = versions.last_commit(storage)
    return last.is_vacant if last else bool(_collectable(storage, float("inf")))


def _is_full_disk(error: BaseException | None) -> bool:
    while error:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, getattr(errno, "EDQUOT", None)):
            return True
        error = error.__cause__
    return False


def _collect(storage: Storage, keep_versions: int, older_than: timedelta, dry_run: bool) -> GcReport:
    now = time.time() if dry_run else _store_time(storage)
    cutoff = now - older_than.total_seconds()
    # Only what is listed before the fence may go. A writer that starts behind the fence is then safe.
    candidates = _collectable(storage, cutoff)
    listed = versions.listed_versions(storage)
    manifests = {version: info for version, info in listed if info.size > _TOMBSTONE_SIZE}
    expiry = Expiry(cutoff, _oldest_to_keep(storage, manifests, keep_versions, cutoff))
    sweep = _Sweep(storage, list(manifests), candidates)
    last = versions.last_commit(storage)
    sweep.survey(last, next_fence(storage, last, expiry))
    deleted = _deleted_samples(storage, last)
    if sweep.expired or sweep.garbage:
        _check_nothing_is_lost(storage)
    if not dry_run and (sweep.expired or sweep.garbage):
        base = None if last is None or last.is_vacant else last
        with Transaction(storage) as transaction:
            fenced = transaction.commit(Change(operation="gc", base=base, expiry=expiry))
        sweep.survey(fenced, fenced.fence)
        sweep.remove()
    return GcReport(
        expired_versions=sweep.expired,
        objects_freed=len(sweep.garbage),
        bytes_freed=sum(candidates[name] for name in sweep.garbage),
        dry_run=dry_run,
        kept_for_views={name: own for name, own in sorted(sweep.views.items()) if own < expiry.oldest},
        deleted_samples_kept=deleted,
    )


def _check_nothing_is_lost(storage: Storage) -> None:
    """The objects of a version whose manifest is lost would pass for garbage."""
    signs = traces.lost_versions(storage)
    if signs:
        raise CorruptionError(f"gc has freed nothing in {storage}, because {signs[0]}.")


def _deleted_samples(storage: Storage, last: Manifest | None) -> int:
    if last is None:
        return 0
    try:
        catalog = Snapshot(storage, last, ONE_PASS).catalog
        return sum(reader.segment.rows - reader.segment.live for reader in catalog)
    except CorruptionError as error:
        check_base_is_kept(storage, last, versions.last_commit(storage), error)
        raise


def _store_time(storage: Storage) -> float:
    name = names.probe_name()
    storage.put(name, b"")
    try:
        return max((info.mtime for info in storage.list("probes/") if info.name == name), default=0.0)
    finally:
        storage.delete(name)


def _collectable(storage: Storage, cutoff: float) -> dict[str, int]:
    """The size of each object of chunkstore's own making that is from the cutoff or earlier."""
    listed = (info for folder in names.COLLECTABLE_FOLDERS for info in storage.list(folder))
    return {
        info.name: info.size for info in listed if info.mtime <= cutoff and names.is_collectable(info.name)
    }


def _oldest_to_keep(storage: Storage, manifests: dict[int, ObjectInfo], keep: int, cutoff: float) -> int:
    oldest = 1
    for oldest in sorted(manifests, reverse=True):
        header = versions.read_header(storage, oldest)
        # A fence repeats the version before it, so it does not count as one of those to keep.
        if isinstance(header, Manifest) and header.operation != "gc":
            keep -= 1
        if not keep:
            break
    superseded_lately = [version - 1 for version, info in manifests.items() if info.mtime > cutoff]
    return max(min([oldest, *superseded_lately]), 1)


class _Sweep:
    """Which of the versions and objects that were listed before the fence may go."""

    def __init__(self, storage: Storage, listed_versions: list[int], candidates: dict[str, int]) -> None:
        self.expired: list[int] = []
        self.garbage = sorted(candidates)
        self.views: dict[str, int] = {}
        """The saved views of older versions that can be opened, each with its version."""
        self._storage = storage
        self._listed_versions = sorted(listed_versions)
        self._inventory = Inventory()
        self._surveyed: set[int] = set()

    def survey(self, last: Manifest | None, fence: Fence) -> None:
        """Spare what is kept. A kept version that cannot be read stops it, since its objects are unknown."""
        if last is None:
            return
        kept = {*range(max(fence.oldest, 1), last.version + 1), *fence.pinned}
        # A view that was saved just before the fence is not in it.
        views = {view.name: view.version for view in saved_views.load_all(self._storage)}
        kept.update(version for version in views.values() if version < last.version)
        self.views = {name: version for name, version in views.items() if version in self._listed_versions}
        unread = sorted(kept - self._surveyed - {last.version})
        for header in (last, *versions.read_headers(self._storage, unread)):
            if isinstance(header, CorruptionError):
                raise header
            self._spare(header)
        self.expired = [version for version in self._listed_versions if version < last.version]
        self.expired = [version for version in self.expired if version not in kept]
        self.garbage = [name for name in self.garbage if name not in self._inventory]

    def _spare(self, header: Header) -> None:
        if isinstance(header, Manifest):
            try:
                self._inventory.add(Snapshot(self._storage, header, ONE_PASS))
            except CorruptionError as error:
                check_base_is_kept(self._storage, header, versions.last_commit(self._storage), error)
                raise
        self._surveyed.add(header.version)

    def remove(self) -> None:
        # Tombstones come first, so that no version that can be opened names a missing object.
        headers = versions.read_headers(self._storage, self.expired)
        uploader = Uploader(self._storage)
        for version, header in zip(self.expired, headers, strict=True):
            commit = header.commit if isinstance(header, Header) else names.NO_ID
            uploader.put(names.manifest_name(version), [encode_tombstone(version, commit)])
        uploader.wait()
        delete_all(self._storage, self.garbage)
