"""Opens a dataset, and lists what it has."""

from __future__ import annotations

import os
from dataclasses import dataclass
from datetime import UTC, datetime
from enum import Enum

from chunkstore.api.dataset import Dataset
from chunkstore.commit import saved_views as stored_views
from chunkstore.errors import DatasetNotFoundError, StorageError, UsageError
from chunkstore.format import names
from chunkstore.format.manifest import Manifest
from chunkstore.format.records import Damage
from chunkstore.read import versions
from chunkstore.read.fetching import corruption
from chunkstore.read.selection import Selection
from chunkstore.read.snapshot import Snapshot
from chunkstore.storage.base import Storage
from chunkstore.storage.cache import DEFAULT_CACHE_SIZE, DiskCache, default_cache_dir
from chunkstore.storage.resolve import Options, Url, resolve


class Default(Enum):
    CACHE_DIR = "the user's cache folder"


CacheDir = str | os.PathLike[str] | Default | None


def open(
    url: Url,
    *,
    version: int | None = None,
    view: str | None = None,
    split: str | None = None,
    cache_dir: CacheDir = Default.CACHE_DIR,
    cache_size: int = DEFAULT_CACHE_SIZE,
    memory_map: bool = True,
    storage_options: Options = None,
) -> Dataset:
    """Open the newest version of a dataset, an older one, or a saved view.

    Remote data is cached on disk, within `cache_size` bytes; `cache_dir=None` turns that off.
    `memory_map=False` reads local files with plain reads, and checks them on every read.
    """
    root = resolve(url, storage_options)
    storage = versions.split_storage(root, split)
    cache = None
    if cache_dir is not None:
        cache = DiskCache(default_cache_dir() if isinstance(cache_dir, Default) else cache_dir, cache_size)
    saved = None
    try:
        if view is not None:
            saved = stored_views.load(storage, view)
            if version not in (None, saved.version):
                raise UsageError(f"The view {view!r} is of version {saved.version}. Leave out version=.")
            manifest: Manifest | None = versions.reopen(storage, saved.version, saved.commit, cache)
        elif version is not None:
            manifest = _pinned(storage, versions.check_version(version), cache)
        else:
            manifest = versions.newest(storage)
    except DatasetNotFoundError:
        versions.open_newest(root, split, None)
        raise
    if manifest is None or manifest.splits:
        raise versions.not_found(root, split)
    versions.remember(storage, manifest, cache)
    whole = Selection.whole(Snapshot(storage, manifest, cache, memory_map))
    try:
        return Dataset(whole.but(rows=saved.positions(manifest.samples)) if saved else whole)
    except Damage as error:
        raise corruption(storage, error) from None


def _pinned(storage: Storage, version: int, cache: DiskCache | None) -> Manifest:
    # The store comes first, since the dataset may have been removed and made anew.
    try:
        return versions.read_version(storage, version)
    except StorageError as error:
        if getattr(error, "status", None) in (401, 403, 404) or not (
            cached := versions.recall(storage, version, cache)
        ):
            raise
        return cached


@dataclass(frozen=True, kw_only=True)
class VersionInfo:
    version: int
    time: datetime
    operation: str
    """create, edit, import, revert, compact or gc."""
    message: str
    samples: int


def history(url: Url, *, split: str | None = None, storage_options: Options = None) -> list[VersionInfo]:
    """The versions that can be opened, oldest first."""
    storage, last = versions.open_newest(url, split, storage_options)
    fence = last.fence
    kept = sorted({*fence.pinned, *range(max(fence.oldest, 1), last.version)})
    return [
        VersionInfo(
            version=manifest.version,
            time=datetime.fromtimestamp(manifest.time, UTC),
            operation=manifest.operation,
            message=names.decode_text(manifest.message),
            samples=manifest.samples,
        )
        for manifest in (*versions.read_headers(storage, kept), last)
        if isinstance(manifest, Manifest)
    ]


def splits(url: Url, *, storage_options: Options = None) -> list[str]:
    """The names of the dataset's splits. One that is not divided has none."""
    root = resolve(url, storage_options)
    if (manifest := versions.newest(root)) is None:
        raise versions.not_found(root, None)
    return manifest.splits


def saved_views(url: Url, *, split: str | None = None, storage_options: Options = None) -> dict[str, int]:
    """The name of each saved view, and the version that it keeps from `gc`."""
    storage, _ = versions.open_newest(url, split, storage_options)
    return dict(sorted((view.name, view.version) for view in stored_views.load_all(storage)))


def delete_view(url: Url, name: str, *, split: str | None = None, storage_options: Options = None) -> None:
    """Remove a saved view, so that `gc` may expire its version."""
    storage, _ = versions.open_newest(url, split, storage_options)
    target = names.view_name(versions.check_label(name, "view"))
    try:
        storage.read(target, 0, 1)
    except FileNotFoundError:
        raise stored_views.missing(storage, name) from None
    storage.delete(target)
