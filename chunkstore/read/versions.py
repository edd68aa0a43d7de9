"""Finds and reads a dataset's manifests."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice

from chunkstore.checks import whole_number
from chunkstore.errors import CorruptionError, DatasetNotFoundError, StorageError, UsageError
from chunkstore.format import names
from chunkstore.format.limits import MAX_NAME, MAX_VERSION
from chunkstore.format.manifest import Header, Manifest, decode_manifest, encode_manifest
from chunkstore.format.records import Damage, damage
from chunkstore.read.fetching import as_corruption, corruption
from chunkstore.storage.base import ObjectInfo, Storage, read_if_there, requests_at_once
from chunkstore.storage.cache import DiskCache
from chunkstore.storage.prefixed import child
from chunkstore.storage.resolve import Options, Url, resolve
from chunkstore.threads import Pool, ordered_map

_LISTED_AT_OPEN = 30
"""Fewer than the first page of a listing on S3. Past these, the newest version is found by probing."""


def check_label(label: object, what: str) -> str:
    """Check the name of a split or a saved view."""
    with suppress(UnicodeError):
        if isinstance(label, str) and 0 < len(names.encode_text(label)) <= MAX_NAME:
            return label
    raise UsageError(f"The name of a {what} must be text of 1 to {MAX_NAME:,} bytes, not {label!r:.80}.")


def split_storage(root: Storage, split: str | None) -> Storage:
    if split is None:
        return root
    return child(root, names.split_folder(check_label(split, "split")), split)


def open_newest(url: Url, split: str | None, storage_options: Options) -> tuple[Storage, Manifest]:
    """The store and the newest version of a dataset that must exist."""
    root = resolve(url, storage_options)
    storage = split_storage(root, split)
    return storage, require_dataset(root, split, newest(storage))


def require_dataset(root: Storage, split: str | None, manifest: Manifest | None) -> Manifest:
    if manifest is None or manifest.is_vacant or manifest.splits:
        raise not_found(root, split)
    return manifest


def committed_splits(root: Storage, manifest: Manifest) -> list[str]:
    """A split is listed just before its first commit, so an interruption can leave one that is not there."""

    def is_committed(split: str) -> bool:
        try:
            return newest(split_storage(root, split)) is not None
        except CorruptionError:
            return True

    found = ordered_map(is_committed, manifest.splits, requests_at_once(root))
    return [split for split, is_there in zip(manifest.splits, found, strict=True) if is_there]


def not_found(root: Storage, split: str | None) -> DatasetNotFoundError:
    manifest = newest(root)
    if manifest is None:
        return DatasetNotFoundError(_why_no_dataset(str(root)))
    if not manifest.splits:
        return DatasetNotFoundError(f"The dataset at {root} has no splits. Leave out split={split!r}.")
    listed = ", ".join(map(repr, committed_splits(root, manifest)))
    if not listed:
        return DatasetNotFoundError(
            f"The dataset at {root} is divided into splits, but none was committed. Run the call that began "
            f"split {manifest.splits[0]!r} again."
        )
    cause = "is divided into splits" if split is None else f"has no split {split!r}"
    return DatasetNotFoundError(f"The dataset at {root} {cause}. Pass split= with one of {listed}.")


def _why_no_dataset(location: str) -> str:
    if re.search(r"\.ya?ml$", location, re.IGNORECASE):
        return f"{location} is a mix file, not a dataset. Read it with load_mix."
    if re.search(r"\.(tgz|tar(\.\w+)?)$", location, re.IGNORECASE):
        return f"{location} names a shard, not a dataset. Make one from it with import_tars."
    return f"There is no dataset at {location}. Check the location, or make one with import_tars."


def listed_versions(storage: Storage) -> Iterator[tuple[int, ObjectInfo]]:
    """In whatever order the store lists them. Expired versions are listed too."""
    for info in storage.list(names.VERSIONS):
        version = names.version_of(info.name)
        if version:
            yield version, info


def kept_versions(last: Manifest) -> list[int]:
    """The versions up to this one that its fence does not expire, oldest first."""
    return sorted({*last.fence.pinned, *range(max(last.fence.oldest, 1), last.version + 1)})


def parse_header(storage: Storage, version: int, data: bytes) -> Header:
    name = names.manifest_name(version)
    with as_corruption(storage):
        header = decode_manifest(data, name)
        if header.version != version:
            raise damage(name, f"holds version {header.version}")
    return header


def read_header(storage: Storage, version: int) -> Header | None:
    """A manifest or its tombstone; `None` if there is neither."""
    if not 1 <= version <= MAX_VERSION:
        return None
    data = read_if_there(storage, names.manifest_name(version))
    return None if data is None else parse_header(storage, version, data)


def read_headers(storage: Storage, versions: Sequence[int]) -> Iterator[Header | CorruptionError]:
    """Each version's manifest or tombstone, or else why it cannot be read."""

    def read(version: int) -> Header | CorruptionError:
        try:
            return read_header(storage, version) or missing_manifest(storage, version)
        except CorruptionError as error:
            return error

    return ordered_map(read, versions, requests_at_once(storage))


def missing_manifest(storage: Storage, version: int) -> CorruptionError:
    return corruption(storage, damage(names.manifest_name(version), "is missing"))


def newest(storage: Storage) -> Manifest | None:
    """The newest version, if there is a dataset."""
    manifest = last_commit(storage)
    return None if manifest is None or manifest.is_vacant else manifest


def last_commit(storage: Storage) -> Manifest | None:
    """The manifest with the highest number, which may be only the fence of a `gc` that found no dataset."""
    tried = 0
    while True:
        version, copy = find_last_number(storage)
        if not version:
            return None
        # The copy also keeps a lost manifest from passing off the version before it as the newest.
        if copy and copy.version == version:
            return copy
        header = read_header(storage, version)
        if isinstance(header, Manifest):
            return header
        # gc expires a version only once there is a later one, so another search must find that.
        if version == tried:
            raise missing_manifest(storage, version + 1)
        tried = version


def last_readable(storage: Storage) -> tuple[Manifest | None, int]:
    """The newest manifest that is not damaged, and the highest version number, damaged or not."""
    with suppress(CorruptionError):
        manifest = last_commit(storage)
        return manifest, manifest.version if manifest else 0
    last, copy = find_last_number(storage)
    for version in range(last, 0, -1):
        if copy and copy.version == version:
            return copy, last
        (header,) = read_headers(storage, [version])
        if isinstance(header, Manifest):
            return header, last
    raise missing_manifest(storage, last)


def find_last_number(storage: Storage) -> tuple[int, Manifest | None]:
    """The highest version number, or 0; and the copy of a recent manifest, if that can be read."""
    if storage.remote:
        with Pool(1) as pool:
            reading = pool.submit(read_copy, storage)
            listed, is_whole = _highest_listed(storage, _LISTED_AT_OPEN)
            copy = reading.result()
    else:
        copy = read_copy(storage)
        # Listing a folder takes longer with each commit. Two probes see past one lost manifest.
        if copy and not any(_exists(storage, copy.version + step) for step in (1, 2)):
            return copy.version, copy
        listed, is_whole = _highest_listed(storage, None)
    known = max(listed, copy.version if copy else 0)
    return (known if is_whole else _probe_forward(storage, known)), copy


def read_copy(storage: Storage) -> Manifest | None:
    """The copy of a recent manifest that each commit leaves. It may be stale, missing or damaged."""
    try:
        header = decode_manifest(storage.read(names.LATEST), names.LATEST)
    except (FileNotFoundError, Damage):
        return None
    except StorageError as error:
        if not _is_forbidden(error):
            raise
        return None
    return header if isinstance(header, Manifest) else None


def _highest_listed(storage: Storage, limit: int | None) -> tuple[int, bool]:
    """The highest of the first `limit` versions that the store lists, and whether those were all."""
    if not storage.listable:
        return 0, False
    try:
        versions = [version for version, _ in islice(listed_versions(storage), limit)]
    except StorageError as error:
        if not _is_forbidden(error):
            raise
        return 0, False
    return max(versions, default=0), len(versions) != limit


def _probe_forward(storage: Storage, known: int) -> int:
    """Version numbers have no gaps, so steps that double, and then halve, find the last one."""
    step = 1
    while step:
        if _exists(storage, known + step, may_be_forbidden=known > 0):
            known += step
            step *= 2
        else:
            step //= 2
    return known


def _exists(storage: Storage, version: int, may_be_forbidden: bool = True) -> bool:
    if version > MAX_VERSION:
        return False
    try:
        return read_if_there(storage, names.manifest_name(version)) is not None
    except StorageError as error:
        if not (may_be_forbidden and _is_forbidden(error)):
            raise
        return False


def _is_forbidden(error: StorageError) -> bool:
    """A bucket that may not be listed also answers 403 for what it does not have."""
    return getattr(error, "status", None) == 403


def read_version(storage: Storage, version: int) -> Manifest:
    version = whole_number("version", version, None)
    header = read_header(storage, version)
    if isinstance(header, Manifest) and not header.is_vacant:
        return header
    if header and header.expired:
        raise DatasetNotFoundError(
            f"Version {version} of {storage} was expired by gc. `history` lists the versions that are left."
        )
    last = newest(storage)
    if last is None:
        raise not_found(storage, None)
    if last.version == version:
        return last
    if header is None and 1 <= version < last.version:
        raise missing_manifest(storage, version)
    raise DatasetNotFoundError(f"{storage} has no version {version}. Its newest is {last.version}.")


def remember(storage: Storage, manifest: Manifest, cache: DiskCache | None) -> None:
    if cache and storage.remote:
        cache.save(storage, manifest.name, encode_manifest(manifest))


def recall(storage: Storage, version: int, cache: DiskCache | None) -> Manifest | None:
    """The cached copy of a manifest. It may be of an earlier dataset at the same place."""
    if not (cache and storage.remote):
        return None
    try:
        header = parse_header(storage, version, cache.load(storage, names.manifest_name(version)) or b"")
    except CorruptionError:
        return None
    return header if isinstance(header, Manifest) else None


def reopen(storage: Storage, version: int, commit: bytes, cache: DiskCache | None) -> Manifest:
    """The very version that another process had open."""
    manifest = recall(storage, version, cache)
    if manifest is None or manifest.commit != commit:
        manifest = read_version(storage, version)
    if manifest.commit != commit:
        raise DatasetNotFoundError(f"The dataset at {storage} was removed and made anew. Open it again.")
    return manifest
