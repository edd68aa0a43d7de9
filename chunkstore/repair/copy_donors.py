"""Mends objects from a copy of the dataset. Only bytes that pass the dataset's own checks are taken."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

from chunkstore.errors import CorruptionError, StorageError
from chunkstore.format import names
from chunkstore.format.manifest import Header, Manifest
from chunkstore.read import versions
from chunkstore.storage.base import ObjectInfo, Storage
from chunkstore.upkeep.inventory import Inventory
from chunkstore.upkeep.verify import Inspection, inspect, uncached

_OBJECTS_TRIED = 64


class Trial(Storage):
    """A dataset as it would be with some objects from its copy. It can only be read."""

    def __init__(self, own: Storage, copy: Storage, taken: set[str]) -> None:
        self._own = own
        self._copy = copy
        self._taken = taken
        self.remote = own.remote or copy.remote

    def read(self, name: str, start: int = 0, end: int | None = None) -> bytes:
        storage = self._copy if name in self._taken else self._own
        return storage.read(name, start, end)

    def list(self, prefix: str = "") -> Iterator[ObjectInfo]:
        return self._own.list(prefix)

    def put(self, name: str, data: bytes) -> None:
        raise StorageError(f"A trial cannot write {name}.")

    create = put

    def delete(self, name: str) -> None:
        raise StorageError(f"A trial cannot delete {name}.")


def _header_of(storage: Storage, version: int) -> Header | None:
    (header,) = versions.read_headers(storage, [version])
    return header if isinstance(header, Header) and header.commit != names.NO_ID else None


def is_copy_of(copy: Storage, storage: Storage) -> bool:
    """Whether they have a commit in common or, where no manifest of ours can be read, an object."""
    last, latest = versions.find_last_number(storage)
    for version in range(1, last + 1):
        ours = latest if latest and latest.version == version else _header_of(storage, version)
        theirs = _header_of(copy, version)
        if ours and theirs:
            return ours.commit == theirs.commit
    for info in storage.list("segments/"):
        with suppress(FileNotFoundError):
            copy.read(info.name, 0, 1)
            return True
    return False


def take_manifests(storage: Storage, copy: Storage) -> Iterator[str]:
    """Either may have been changed since the copy was made, so a number alone does not tell a version."""
    last, _ = versions.find_last_number(storage)
    fence = None
    with suppress(CorruptionError):
        readable, _ = versions.last_readable(storage)
        fence = readable.fence if readable else None
    their_last, _ = versions.find_last_number(copy)
    is_shared = False
    # The newest manifests may be gone without a trace, so the copy's later ones are considered too.
    for version in range(max(last, their_last), 0, -1):
        ours = _header_of(storage, version)
        theirs = _header_of(copy, version)
        if ours and theirs:
            # If they share one commit, they share all before it.
            is_shared = is_shared or ours.commit == theirs.commit
            continue
        is_kept = fence is None or fence.keeps(version)
        if isinstance(theirs, Manifest) and is_kept and (is_shared or _fits(storage, copy, theirs)):
            is_shared = True
            storage.put(theirs.name, copy.read(theirs.name))
            yield f"{theirs.name}, from {copy}"


def _fits(storage: Storage, copy: Storage, manifest: Manifest) -> bool:
    """Whether the copy's version is the one that the dataset has lost, where no later commit shows it."""
    before = _header_of(copy, manifest.version - 1)
    ours = _header_of(storage, manifest.version - 1)
    if before and ours and before.commit != ours.commit:
        return False
    for name in (manifest.name, names.LATEST):
        with suppress(FileNotFoundError):
            if manifest.commit in storage.read(name):
                return True
    if manifest.lineage == manifest.commit and manifest.operation in ("revert", "repair"):
        return False  # It names only the objects of an earlier version.
    # Objects have random names, so one that this version made shows that it was committed here.
    made = _objects_of(copy, manifest) - _objects_of(copy, before)
    if not isinstance(before, Manifest):
        # The copy has expired that version, so older objects would pass for new ones.
        made -= _all_objects(storage)
    return any(storage.read_ranges([(name, 0, 1) for name in sorted(made)[:_OBJECTS_TRIED]]))


def _all_objects(storage: Storage) -> set[str]:
    """What the versions that can be read name."""
    last, _ = versions.find_last_number(storage)
    headers = versions.read_headers(storage, range(1, last + 1))
    return _objects_of(storage, *(header for header in headers if isinstance(header, Manifest)))


def _objects_of(storage: Storage, *headers: Header | None) -> set[str]:
    inventory = Inventory()
    for header in headers:
        if isinstance(header, Manifest):
            with suppress(CorruptionError):
                inventory.add(uncached(storage, header))
    return inventory.objects


def take_objects(storage: Storage, copy: Storage, last: Manifest, found: Inspection) -> Iterator[str]:
    """One round. What it mends, such as an index, may have hidden further damage."""
    wanted = (name for name in found.damaged_objects if not name.startswith(names.VERSIONS))
    taken = {name for name in wanted if _differs(storage, copy, name)}
    while taken:
        trial = inspect(Trial(storage, copy, taken), last, None, False, sound=found.sound_columns)
        if taken.isdisjoint(trial.damaged_objects):
            break
        # A block that spans two chunks implicates both, so give up the ones that are surely bad first.
        taken -= (taken & trial.surely_damaged) or trial.damaged_objects
    for name in sorted(taken):
        storage.put(name, copy.read(name))
        yield f"{name}, from {copy}"


def _differs(storage: Storage, copy: Storage, name: str) -> bool:
    try:
        theirs = copy.read(name)
    except FileNotFoundError:
        return False
    with suppress(FileNotFoundError):
        return storage.read(name) != theirs
    return True
