"""Finds and reads a dataset's manifests."""

from __future__ import annotations

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from numbers import Integral

from chunkstore.errors import CorruptionError, DatasetNotFoundError, StorageError, UsageError
from chunkstore.format import names
from chunkstore.format.limits import MAX_NAME, MAX_VERSION
from chunkstore.format.manifest import Header, Manifest, decode_manifest, encode_manifest
from chunkstore.format.records import Damage, damage
from chunkstore.read.fetching import corruption
from chunkstore.storage.base import ObjectInfo, Storage
from chunkstore.storage.cache import DiskCache
from chunkstore.storage.prefixed import child
from chunkstore.storage.resolve import Options, Url, resolve

_READ_AT_ONCE = 64


def check_label(label: object, what: str) -> str:
    """Check the name of a split or a saved view."""
    with suppress(UnicodeError):
        if isinstance(label, str) and 0 < len(names.encode_text(label)) <= MAX_NAME:
            return label
    raise UsageError(f"The name of a {what} must be text of 1 to {MAX_NAME:,} bytes, not {label!r:.80}.")


def check_version(version: object) -> int:
    if isinstance(version, bool) or not isinstance(version, Integral):
        raise UsageError(f"version must be a whole number, not {version!r}. `history` lists them.")
    return int(version)


def split_storage(root: Storage, split: str | None) -> Storage:
    return root if split is None else child(root, names.split_folder(check_label(split, "split")))


def open_newest(url: Url, split: str | None, storage_options: Options) -> tuple[Storage, Manifest]:
    """The store and the newest version of a dataset that must exist."""
    root = resolve(url, storage_options)
    storage = split_storage(root, split)
    manifest = newest(storage)
    if manifest is None or manifest.splits:
        raise not_found(root, split)
    return storage, manifest


def not_found(root: Storage, split: str | None) -> DatasetNotFoundError:
    manifest = newest(root)
    if manifest is None:
        return DatasetNotFoundError(
            f"There is no dataset at {root}. Check the location, or make one with import_tars or create."
        )
    if not manifest.splits:
        return DatasetNotFoundError(f"The dataset at {root} has no splits. Leave out split={split!r}.")
    listed = ", ".join(map(repr, manifest.splits))
    cause = "is divided into splits" if split is None else f"has no split {split!r}"
    return DatasetNotFoundError(f"The dataset at {root} {cause}. Pass split= with one of {listed}.")


def listed_versions(storage: Storage) -> Iterator[tuple[int, ObjectInfo]]:
    """Newest first. Expired versions are listed too."""
    for info in storage.list(names.VERSIONS):
        if version := names.version_of(info.name):
            yield version, info


def parse_header(storage: Storage, version: int, data: bytes) -> Header:
    name = names.manifest_name(version)
    try:
        header = decode_manifest(data, name)
        if header.version != version:
            raise damage(name, f"holds version {header.version}")
    except Damage as error:
        raise corruption(storage, error) from None
    return header


def read_header(storage: Storage, version: int) -> Header | None:
    if not 1 <= version <= MAX_VERSION:
        return None
    try:
        return parse_header(storage, version, storage.read(names.manifest_name(version)))
    except FileNotFoundError:
        return None


def read_headers(storage: Storage, versions: list[int]) -> Iterator[Header]:
    """Those of these versions that exist, a few at a time."""
    for start in range(0, len(versions), _READ_AT_ONCE):
        batch = versions[start : start + _READ_AT_ONCE]
        with ThreadPoolExecutor(16 if storage.remote else 1) as pool:
            yield from filter(None, pool.map(lambda version: read_header(storage, version), batch))


def _read_hint(storage: Storage) -> Manifest | None:
    """The copy of a recent manifest that each commit leaves. It may be stale, missing or damaged."""
    with suppress(FileNotFoundError, Damage):
        if isinstance(header := decode_manifest(storage.read(names.LATEST), names.LATEST), Manifest):
            return header
    return None


def _newest_listed(storage: Storage) -> int:
    return next(listed_versions(storage), (0,))[0]


def newest(storage: Storage) -> Manifest | None:
    if not storage.listable:
        return _probe_forward(storage)
    seen = 0
    while True:
        if storage.remote:
            with ThreadPoolExecutor(1) as pool:
                pending = pool.submit(_read_hint, storage)
                version, hint = _newest_listed(storage), pending.result()
        else:
            version, hint = _newest_listed(storage), _read_hint(storage)
        # The hint also keeps a lost manifest from passing off the version before it as the newest.
        if hint and hint.version >= version:
            return hint
        if not version:
            return None
        if isinstance(header := read_header(storage, version), Manifest):
            return header
        # gc expires a version only once there is a later one, so another listing must show that.
        if version == seen:
            raise corruption(storage, damage(names.manifest_name(version + 1), "is missing"))
        seen = version


def _probe_forward(storage: Storage) -> Manifest | None:
    """Version numbers have no gaps, so doubling steps find the last one."""
    best: Header | None = _read_hint(storage)
    step = 1
    while step:
        try:
            header = read_header(storage, (best.version if best else 0) + step)
        except StorageError as error:
            # A bucket that may not be listed answers 403 for what it does not have.
            if best is None or getattr(error, "status", None) != 403:
                raise
            header = None
        best, step = (header, 2 * step) if header else (best, step // 2)
    if best is None or isinstance(best, Manifest):
        return best
    raise corruption(storage, damage(names.manifest_name(best.version + 1), "is missing"))


def read_version(storage: Storage, version: int) -> Manifest:
    header = read_header(storage, version)
    if isinstance(header, Manifest):
        return header
    if header:
        raise DatasetNotFoundError(
            f"Version {version} of {storage} was expired by gc. `history` lists the versions that are left."
        )
    last = newest(storage)
    if last is None:
        raise not_found(storage, None)
    if last.version == version:
        return last
    if 1 <= version < last.version:
        raise corruption(storage, damage(names.manifest_name(version), "is missing"))
    raise DatasetNotFoundError(f"{storage} has no version {version}. Its newest is {last.version}.")


def remember(storage: Storage, manifest: Manifest, cache: DiskCache | None) -> None:
    if cache and storage.remote:
        cache.save(storage, manifest.name, encode_manifest(manifest))


def recall(storage: Storage, version: int, cache: DiskCache | None) -> Manifest | None:
    """The cached copy of a manifest. It may be of an earlier dataset at the same place."""
    data = cache.load(storage, names.manifest_name(version)) if cache and storage.remote else None
    with suppress(CorruptionError):
        if data and isinstance(header := parse_header(storage, version, data), Manifest):
            return header
    return None


def reopen(storage: Storage, version: int, commit: bytes, cache: DiskCache | None) -> Manifest:
    """The very version that another process had open."""
    manifest = recall(storage, version, cache)
    if manifest is None or manifest.commit != commit:
        manifest = read_version(storage, version)
    if manifest.commit != commit:
        raise DatasetNotFoundError(f"The dataset at {storage} was removed and made anew. Open it again.")
    return manifest
