"""`gc`: expires old versions, and frees the objects that no version names."""

from __future__ import annotations

import time
from dataclasses import dataclass
from datetime import timedelta
from numbers import Integral

from msgspec.structs import replace

from chunkstore.commit import saved_views
from chunkstore.commit.inventory import Inventory
from chunkstore.commit.transaction import check_writable, transact
from chunkstore.errors import ConflictError, CorruptionError, UsageError
from chunkstore.format import names
from chunkstore.format.manifest import Fence, Header, Manifest, encode_manifest
from chunkstore.format.records import damage
from chunkstore.read.fetching import ONE_PASS_MEMORY, corruption
from chunkstore.read.snapshot import Snapshot
from chunkstore.read.versions import listed_versions, newest, open_newest, read_header, read_headers
from chunkstore.storage.base import ObjectInfo, Storage
from chunkstore.storage.resolve import Options, Url
from chunkstore.storage.uploads import Uploader, delete_all

_TOMBSTONE_SIZE = 160
"""Every manifest is larger, and every tombstone smaller."""


@dataclass(frozen=True, kw_only=True)
class GcReport:
    """With `dry_run`, what would be done."""

    expired_versions: list[int]
    objects_freed: int
    bytes_freed: int
    dry_run: bool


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
    """Expire the versions that were superseded `older_than` ago, and free what nothing names.

    The newest `keep_versions` stay, and so do those of saved views. Uncommitted objects stay until they
    are as old, so `older_than` should be longer than any writer or reader runs.
    """
    if isinstance(keep_versions, bool) or not isinstance(keep_versions, Integral) or keep_versions < 1:
        raise UsageError(f"keep_versions must be a whole number from 1, not {keep_versions!r}.")
    if not isinstance(older_than, timedelta) or older_than < timedelta(0):
        raise UsageError(f"older_than must be a timedelta of zero or more, not {older_than!r}.")
    storage, last = open_newest(url, split, storage_options)
    last.check_writable()
    check_writable(storage, single_writer or dry_run)
    cutoff = (time.time() if dry_run else _store_time(storage)) - older_than.total_seconds()
    # Only what is listed before the fence may go. A writer that starts behind the fence is then safe.
    listed = (info for folder in names.COLLECTABLE_FOLDERS for info in storage.list(folder))
    old = {
        info.name: info.size for info in listed if info.mtime <= cutoff and names.is_collectable(info.name)
    }
    manifests = dict(listed_versions(storage))
    oldest = _oldest_to_keep(storage, manifests, int(keep_versions), cutoff)

    def fence_after(parent: Manifest) -> Fence:
        was, first = parent.fence, max(oldest, parent.fence.oldest)
        pinned = {view.version for view in saved_views.load_all(storage) if was.keeps(view.version)}
        pinned.update(version for version in was.pinned if version >= oldest)
        return Fence(
            parent.version + 1, max(cutoff, was.cutoff), first, tuple(sorted(v for v in pinned if v < first))
        )

    sweep = _Sweep(storage, manifests, old)
    last = newest(storage) or last
    sweep.survey(last, fence_after(last))
    if not dry_run and (sweep.expired or sweep.garbage):

        def build(parent: Manifest | None, stub: Manifest, _: Uploader) -> Manifest:
            if parent is None:
                raise ConflictError(f"The dataset at {storage} was removed while gc was at work.")
            return replace(stub, fence=fence_after(parent))

        fenced = transact(storage, "gc", b"", build)
        assert fenced
        sweep.survey(fenced, fenced.fence)
        sweep.remove()
    return GcReport(
        expired_versions=sweep.expired,
        objects_freed=len(sweep.garbage),
        bytes_freed=sum(old[name] for name in sweep.garbage),
        dry_run=dry_run,
    )


def _store_time(storage: Storage) -> float:
    name = names.probe_name()
    storage.put(name, b"")
    try:
        return max((info.mtime for info in storage.list("probes/") if info.name == name), default=0.0)
    finally:
        storage.delete(name)


def _oldest_to_keep(storage: Storage, manifests: dict[int, ObjectInfo], keep: int, cutoff: float) -> int:
    oldest = 1
    for oldest in (version for version, info in manifests.items() if info.size > _TOMBSTONE_SIZE):
        header = read_header(storage, oldest)
        # A fence repeats the version before it, so it does not count as one of those to keep.
        keep -= isinstance(header, Manifest) and header.operation != "gc"
        if not keep:
            break
    young = [
        version - 1
        for version, info in manifests.items()
        if info.mtime > cutoff and info.size > _TOMBSTONE_SIZE
    ]
    return max(min([oldest, *young]), 1)


class _Sweep:
    def __init__(self, storage: Storage, manifests: dict[int, ObjectInfo], old: dict[str, int]) -> None:
        self._storage, self._manifests, self._old = storage, manifests, old
        self._inventory, self._surveyed = Inventory(), set[int]()
        self.expired: list[int] = []
        self.garbage: list[str] = []

    def survey(self, last: Manifest, fence: Fence) -> None:
        """Work out what goes. Any version that cannot be read stops it, since its objects are unknown."""
        storage = self._storage
        kept = {*range(max(fence.oldest, 1), last.version + 1), *fence.pinned}
        # A view that was saved just before the fence is not in it.
        kept.update(view.version for view in saved_views.load_all(storage))
        wanted = sorted(kept - self._surveyed - {last.version})
        for header in (last, *read_headers(storage, wanted)):
            if isinstance(header, Manifest):
                self._inventory.add(Snapshot(storage, header, memory=ONE_PASS_MEMORY))
            self._surveyed.add(header.version)
        for version in kept - self._surveyed:
            if fence.keeps(version):
                raise corruption(storage, damage(names.manifest_name(version), "is missing"))
        live = (version for version, info in self._manifests.items() if info.size > _TOMBSTONE_SIZE)
        self.expired = sorted(version for version in live if version not in kept and version < last.version)
        self.garbage = sorted(name for name in self._old if name not in self._inventory)

    def remove(self) -> None:
        # Tombstones come first, so that no version that can be opened names a missing object.
        with Uploader(self._storage) as uploader:
            for version in self.expired:
                try:
                    header = read_header(self._storage, version)
                except CorruptionError:
                    header = None
                tombstone = Header(
                    version=version, commit=header.commit if header else bytes(names.ID_SIZE), expired=True
                )
                uploader.put(names.manifest_name(version), [encode_manifest(tombstone)])
        delete_all(self._storage, self.garbage)
