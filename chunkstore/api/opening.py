"""Opens a dataset, and lists what it has."""

from __future__ import annotations

import os
from dataclasses import dataclass
from datetime import UTC, datetime
from enum import Enum

from chunkstore.api.dataset import Dataset
from chunkstore.commit import saved_views as stored_views
from chunkstore.errors import CorruptionError, DatasetNotFoundError, StorageError, UsageError
from chunkstore.format import names
from chunkstore.format.manifest import Manifest
from chunkstore.format.views import SavedView
from chunkstore.read import versions
from chunkstore.read.fetching import as_corruption
from chunkstore.read.options import ReadOptions
from chunkstore.read.selection import Selection
from chunkstore.read.snapshot import Snapshot
from chunkstore.read.tar_locations import TarAccess
from chunkstore.storage.base import Storage
from chunkstore.storage.cache import DEFAULT_CACHE_SIZE, DiskCache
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
    source_root: str | os.PathLike[str] | None = None,
    source_options: Options = None,
) -> Dataset:
    """Open the newest version of a dataset, an older one, or a saved view.

    Args:
        url: The dataset: a path, a URL such as `s3://bucket/name`, or a `Storage`.
        version: An older version, by its number in `history`.
        view: The name of a view that `Dataset.save_view` has stored.
        split: The split, where the dataset has `splits`.
        cache_dir: Where remote data is cached on disk. `None` turns the cache off.
        cache_size: The most bytes that the cache may hold.
        memory_map: `False` reads local files with plain reads.
        storage_options: Options for the dataset's store, such as credentials. They go to no other store.
        source_root: For a dataset that was indexed in place, the folder that has its tars, if they have moved
            or are in another store.
        source_options: Options for the store of those tars.

    Example:
        >>> cs.open("photos")["photo4"]["txt"]
        b'photo number 4'
    """
    access = TarAccess.of(source_root, source_options)
    root = resolve(url, storage_options)
    storage = versions.split_storage(root, split)
    cache = None
    if cache_dir is not None:
        cache = DiskCache(None if isinstance(cache_dir, Default) else cache_dir, cache_size)
    try:
        saved = None if view is None else stored_views.load(storage, view)
        found = _find_manifest(storage, version, saved, cache)
    except DatasetNotFoundError:
        # If there is no dataset at all, that is the thing to say.
        versions.open_newest(root, split, None)
        raise
    manifest = versions.require_dataset(root, split, found)
    versions.remember(storage, manifest, cache)
    whole = Selection.whole(
        Snapshot(storage, manifest, ReadOptions(cache=cache, memory_map=memory_map, tars=access))
    )
    if saved is None:
        return Dataset(whole)
    with as_corruption(storage):
        return Dataset(whole.but(rows=saved.positions(manifest.samples)))


def _find_manifest(
    storage: Storage, version: int | None, saved: SavedView | None, cache: DiskCache | None
) -> Manifest | None:
    if saved:
        if version not in (None, saved.version):
            raise UsageError(f"The view {saved.name!r} is of version {saved.version}. Leave out version=.")
        return versions.reopen(storage, saved.version, saved.commit, cache)
    if version is not None:
        return _pinned(storage, version, cache)
    return versions.newest(storage)


def _pinned(storage: Storage, version: int, cache: DiskCache | None) -> Manifest:
    # The store comes first, since the dataset may have been removed and made anew.
    try:
        return versions.read_version(storage, version)
    except StorageError as error:
        is_refusal = getattr(error, "status", None) in (401, 403, 404)
        cached = None if is_refusal else versions.recall(storage, version, cache)
        if cached is None:
            raise
        return cached


@dataclass(frozen=True, kw_only=True)
class VersionInfo:
    """One line of a dataset's `history`.

    Example:
        >>> cs.history("photos")[-1].samples
        10
    """

    version: int
    time: datetime
    operation: str
    """create, edit, import, revert, compact, gc, copy, map or repair."""
    message: str
    samples: int


def history(
    url: Url, *, split: str | None = None, skip_damaged: bool = False, storage_options: Options = None
) -> list[VersionInfo]:
    """List the versions that are kept, oldest first.

    Args:
        url, split, storage_options: As in `open`.
        skip_damaged: Leave out a version whose manifest is damaged, and do not raise `CorruptionError`.

    Example:
        >>> [(info.version, info.operation) for info in cs.history("photos")]
        [(1, 'import')]
    """
    root = resolve(url, storage_options)
    storage = versions.split_storage(root, split)
    readable, last_number = versions.last_readable(storage)
    last = versions.require_dataset(root, split, readable)
    older = versions.kept_versions(last)[:-1]
    headers = [*versions.read_headers(storage, older), last]
    damaged = [
        number for number, header in zip(older, headers, strict=False) if isinstance(header, CorruptionError)
    ]
    damaged += range(last.version + 1, last_number + 1)
    if damaged and not skip_damaged:
        more = f", with {len(damaged) - 1:,} more" if len(damaged) > 1 else ""
        raise CorruptionError(
            f"The manifest of version {damaged[-1]} of {storage} is damaged{more}. `repair` mends what it "
            "can. To list the other versions, pass skip_damaged=True."
        )
    return [_describe(header) for header in headers if isinstance(header, Manifest) and not header.is_vacant]


def _describe(manifest: Manifest) -> VersionInfo:
    return VersionInfo(
        version=manifest.version,
        time=datetime.fromtimestamp(manifest.time, UTC),
        operation=manifest.operation,
        message=names.decode_text(manifest.message),
        samples=manifest.samples,
    )


def splits(url: Url, *, storage_options: Options = None) -> list[str]:
    """List the names of a dataset's splits. `url` and `storage_options` are as in `open`.

    Example:
        >>> _ = cs.copy(cs.open("photos")[:8], "divided", split="train")
        >>> cs.splits("divided"), cs.splits("photos")
        (['train'], [])
    """
    root = resolve(url, storage_options)
    manifest, last_number = versions.last_readable(root)
    if manifest is None or manifest.is_vacant:
        raise versions.not_found(root, None)
    if manifest.splits and last_number > manifest.version:
        raise CorruptionError(
            f"The newest list of the splits of {root} is damaged. Each split still opens by its name, and "
            "`repair` of one, from a copy of the dataset's files, mends the list."
        )
    committed = versions.committed_splits(root, manifest)
    if manifest.splits and not committed:
        raise versions.not_found(root, None)
    return committed


def saved_views(url: Url, *, split: str | None = None, storage_options: Options = None) -> dict[str, int]:
    """Give the name of each saved view, with the version that it keeps from `gc`.

    Args:
        url, split, storage_options: As in `open`.

    Example:
        >>> cs.open("photos")[:3].save_view("first")
        >>> cs.saved_views("photos")
        {'first': 1}
    """
    storage, _ = versions.open_newest(url, split, storage_options)
    if not storage.listable:
        raise StorageError(f"{storage} cannot list its files, so its saved views open only by name.")
    return dict(sorted((view.name, view.version) for view in stored_views.load_all(storage)))


def delete_view(url: Url, name: str, *, split: str | None = None, storage_options: Options = None) -> None:
    """Remove the saved view `name`, so that `gc` may expire its version.

    Args:
        url, split, storage_options: As in `open`.

    Example:
        >>> cs.open("photos")[:3].save_view("first")
        >>> cs.delete_view("photos", "first")
    """
    storage, _ = versions.open_newest(url, split, storage_options)
    stored_views.delete(storage, name)
