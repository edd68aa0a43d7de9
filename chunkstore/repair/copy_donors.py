"""Mends from a copy of the dataset's files. Either may have been changed since the copy was made."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import islice, product

from chunkstore.errors import CorruptionError, StorageError
from chunkstore.format import names
from chunkstore.format.index_map import IndexPage
from chunkstore.format.manifest import Header, Manifest
from chunkstore.format.views import decode_view
from chunkstore.read import versions
from chunkstore.read.snapshot import uncached
from chunkstore.repair import manifests
from chunkstore.repair.blocks import Chunks, PlacedColumn
from chunkstore.repair.gate import Gate
from chunkstore.repair.proofs import Claims
from chunkstore.storage.base import ObjectInfo, Storage, read_if_there
from chunkstore.upkeep.inventory import Inventory
from chunkstore.upkeep.verify import Inspection

_OBJECTS_TRIED = 64
_MIXTURES_TRIED = 256
_SEAL_SIZE = 8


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


def take_manifests(gate: Gate, copy: Storage) -> Iterator[str]:
    """Put back the copy's versions that were committed here too. A number alone does not tell a version."""
    yield from _take_proven(gate, copy)
    yield from _take_traceless(gate, copy)


def _take(gate: Gate, copy: Storage, theirs: Manifest) -> list[str]:
    is_taken = manifests.put_back(gate, theirs, read_if_there(copy, theirs.name))
    return [f"{theirs.name}, from {copy}"] if is_taken else []


def _take_proven(gate: Gate, copy: Storage) -> Iterator[str]:
    storage = gate.storage
    last, _ = versions.find_last_number(storage)
    readable = _last_readable(storage)
    their_last, _ = versions.find_last_number(copy)
    is_shared = False
    # The newest manifests may be gone, so the copy's later ones are considered too.
    for version in range(max(last, their_last), 0, -1):
        ours = _header_of(storage, version)
        theirs = _header_of(copy, version)
        if ours and theirs:
            # If they share one commit, they share all before it.
            is_shared = is_shared or ours.commit == theirs.commit
            continue
        is_kept = readable is None or readable.fence.keeps(version)
        if isinstance(theirs, Manifest) and is_kept and (is_shared or _left_a_trace(storage, copy, theirs)):
            is_shared = True
            yield from _take(gate, copy, theirs)


def _last_readable(storage: Storage) -> Manifest | None:
    with suppress(CorruptionError):
        return versions.last_readable(storage)[0]
    return None


def _left_a_trace(storage: Storage, copy: Storage, manifest: Manifest) -> bool:
    """Whether the dataset holds the id of the copy's commit, or an object that the commit made."""
    before = _header_of(copy, manifest.version - 1)
    ours = _header_of(storage, manifest.version - 1)
    if before and ours and before.commit != ours.commit:
        return False
    if any(
        manifest.commit in (read_if_there(storage, name) or b"") for name in (manifest.name, names.LATEST)
    ):
        return True
    made = sorted(_made_by(storage, copy, manifest) or ())
    return any(storage.read_ranges([(name, 0, 1) for name in made[:_OBJECTS_TRIED]]))


def _made_by(storage: Storage, copy: Storage, manifest: Manifest) -> set[str] | None:
    """The objects, with their random names, that a version of the copy made; `None` if that is not known."""
    if manifest.lineage == manifest.commit and manifest.operation in ("revert", "repair"):
        return set()  # It names only the objects of an earlier version.
    named = Inventory(strict=False)
    named.add(uncached(copy, manifest))
    if manifest.version == 1:
        return named.objects
    theirs = _header_of(copy, manifest.version - 1)
    for place in (copy, storage):
        before = _header_of(place, manifest.version - 1)
        if theirs and isinstance(before, Manifest) and before.commit == theirs.commit:
            with suppress(CorruptionError):
                earlier = Inventory()
                earlier.add(uncached(place, before))
                made = named.objects - earlier.objects
                return made if made or named.is_complete else None
    return None


def _take_traceless(gate: Gate, copy: Storage) -> Iterator[str]:
    """Put back the newest versions that made no object, such as a delete.

    The only sign of their loss is that the copy of the newest manifest has gone with them.
    """
    storage = gate.storage
    last = _last_readable(storage)
    if last is None or read_if_there(storage, names.LATEST) is not None:
        return
    later = list(_traceless_after(storage, copy, last))
    # Only creating that copy proves that it was absent.
    if not later or not manifests.put_copy(gate, last):
        return
    newest = last
    for theirs in later:
        lines = _take(gate, copy, theirs)
        if not lines:
            break
        newest = theirs
        yield from lines
    manifests.put_copy(gate, newest, stale=last)
    yield names.LATEST


def _traceless_after(storage: Storage, copy: Storage, last: Manifest) -> Iterator[Manifest]:
    theirs = _header_of(copy, last.version)
    if theirs is None or theirs.commit != last.commit:
        return
    while isinstance(theirs := _header_of(copy, theirs.version + 1), Manifest):
        # A `gc` that ran only in the copy must not expire versions here.
        if theirs.fence != last.fence or _made_by(storage, copy, theirs) != set():
            return
        yield theirs


def doubts(storage: Storage, copy: Storage) -> Iterator[str]:
    """A problem, if the copy has later versions and the dataset cannot show that it never had them."""
    last = _last_readable(storage)
    if last is None or versions.read_copy(storage):
        return
    theirs = _header_of(copy, last.version)
    their_last, _ = versions.find_last_number(copy)
    if theirs and theirs.commit == last.commit and their_last > last.version:
        yield (
            f"{names.LATEST} is lost, and nothing tells whether the versions after {last.version} in {copy} "
            "were committed here too. If they were, copy its files back; if not, repair with no source"
        )


class _Trial(Storage):
    """A dataset as it would be with some objects from its copy. It can only be read."""

    def __init__(self, own: Storage, copy: Storage, taken: set[str]) -> None:
        self._own = own
        self._copy = copy
        self._taken = taken
        self.remote = own.remote or copy.remote

    def read(self, name: str, start: int = 0, end: int | None = None) -> bytes:
        if name in self._taken:
            with suppress(FileNotFoundError):
                return self._copy.read(name, start, end)
        return self._own.read(name, start, end)

    def list(self, prefix: str = "") -> Iterator[ObjectInfo]:
        return self._own.list(prefix)

    def put(self, name: str, data: bytes) -> None:
        raise StorageError(f"A trial cannot write {name}.")

    create = put

    def delete(self, name: str) -> None:
        raise StorageError(f"A trial cannot delete {name}.")


def take_objects(gate: Gate, copy: Storage, last: Manifest, found: Inspection) -> Iterator[str]:
    """Mend the damaged views, indexes, blobs, pages and parts of the key index."""
    wanted = {name for name in found.damaged_objects if names.is_data(name)}
    claims = Claims(wanted)
    if wanted:
        claims.add_kept(_Trial(gate.storage, copy, wanted), last)
    for name in sorted(claims.objects):
        data = read_if_there(copy, name)
        if data is not None and gate.mend(name, data, partial(claims.are_met_by, name)):
            yield f"{name}, from {copy}"
    for name in sorted(filter(names.is_view, found.damaged_objects)):
        data = read_if_there(copy, name)
        remains = read_if_there(gate.storage, name)
        if data is None or remains is None or not _are_remains_of(remains, data):
            continue
        if gate.mend(name, data, partial(_is_view, name)):
            yield f"{name}, from {copy}"


def _are_remains_of(remains: bytes, view: bytes) -> bool:
    """A view can be saved again under its name, so the copy's may hold other samples."""
    has_its_seal = remains[-_SEAL_SIZE:] == view[-_SEAL_SIZE:]
    return has_its_seal or view.startswith(remains) or remains.startswith(view[:-_SEAL_SIZE])


def _is_view(name: str, data: bytes) -> bool:
    try:
        decode_view(data, name)
    except CorruptionError:
        return False
    return True


class CopiedChunks:
    """What a copy offers for damaged blocks."""

    def __init__(self, copy: Storage) -> None:
        self._copy = copy
        self._chunks = Chunks(copy)

    def __str__(self) -> str:
        return f"{self._copy}"

    def offers(self, place: PlacedColumn, page: IndexPage, block: int, damaged: bytes) -> Iterator[bytes]:
        """The copy's block; then, since it may be damaged too, mixtures of its chunks and our own."""
        if page.column.tar:
            return
        choices = []
        start = 0
        for theirs in self._chunks.pieces(page, block):
            ours = damaged[start : start + len(theirs)]
            start += len(theirs)
            choices.append([theirs] if theirs == ours else [theirs, ours])
        yield from map(b"".join, islice(product(*choices), _MIXTURES_TRIED))
