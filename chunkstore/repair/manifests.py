"""Mends manifests, tombstones and the copy of the newest manifest from the dataset itself."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

from msgspec.structs import replace

from chunkstore.commit import saved_views
from chunkstore.errors import CorruptionError
from chunkstore.format import names
from chunkstore.format.manifest import (
    Header,
    Manifest,
    decode_manifest,
    decode_without_totals,
    encode_manifest,
)
from chunkstore.read import versions
from chunkstore.read.snapshot import uncached
from chunkstore.repair.gate import Gate
from chunkstore.storage.base import Storage
from chunkstore.upkeep import audit, traces
from chunkstore.upkeep.inventory import Inventory
from chunkstore.write.schema import add_totals


def put_back(gate: Gate, header: Header, data: bytes | None = None) -> bool:
    """Mend a manifest or a tombstone. `data` is its encoding, if it was read from somewhere."""

    def is_sound(candidate: bytes) -> bool:
        found = _parsed(candidate)
        if found is None or found.version != header.version:
            return False
        # A tombstone with no commit marks a version that was given up for lost.
        return found.commit != names.NO_ID or header.commit == names.NO_ID

    if data is None or _parsed(data) != header:
        data = encode_manifest(header)
    return gate.mend(names.manifest_name(header.version), data, is_sound)


def _parsed(data: bytes) -> Header | None:
    try:
        return decode_manifest(data, "a manifest")
    except CorruptionError:
        return None


def _damaged_versions(storage: Storage) -> list[int]:
    """Those whose manifest or tombstone is missing or cannot be read."""
    last, _ = versions.find_last_number(storage)
    numbers = range(1, last + 1)
    headers = versions.read_headers(storage, numbers)
    return [number for number, header in zip(numbers, headers, strict=True) if not isinstance(header, Header)]


def rebuild(gate: Gate) -> Iterator[str]:
    """From the copy that each commit leaves; or, where only the totals are impossible, by counting."""
    copy = versions.read_copy(gate.storage)
    for version in _damaged_versions(gate.storage):
        name = names.manifest_name(version)
        with suppress(CorruptionError, FileNotFoundError):
            if copy and copy.version == version:
                if put_back(gate, copy, gate.storage.read(names.LATEST)):
                    yield f"{name}, from its copy"
            elif put_back(gate, _recounted(gate.storage, version)):
                yield f"the totals in {name}"


def _recounted(storage: Storage, version: int) -> Manifest:
    name = names.manifest_name(version)
    manifest = decode_without_totals(storage.read(name), name)
    if not isinstance(manifest, Manifest) or manifest.version != version:
        raise versions.missing_manifest(storage, version)
    manifest.check_writable()
    totals = audit.true_totals(uncached(storage, manifest))
    return replace(manifest, schema=tuple(add_totals(field, *totals[field.id]) for field in manifest.schema))


def mark_expired(gate: Gate, last: Manifest) -> Iterator[str]:
    """Give a tombstone to each lost version that `gc` has expired. Any other is left for a copy to mend."""
    expired = {version for version in _damaged_versions(gate.storage) if not last.fence.keeps(version)}
    with suppress(CorruptionError):
        # A view that was saved just before the fence keeps its version, though the fence does not say so.
        expired -= {view.version for view in saved_views.load_all(gate.storage)}
        for version in sorted(expired):
            if put_back(gate, Header(version=version, commit=names.NO_ID, expired=True)):
                yield f"{names.manifest_name(version)}, as the mark of an expired version"


def renew_copy(gate: Gate, last: Manifest) -> Iterator[str]:
    """Not while later versions may be lost, since the lack of the copy is then a sign of that."""
    if versions.read_copy(gate.storage):
        return
    named = Inventory(strict=False)
    named.add_kept(gate.storage, last)
    if named.is_complete and not traces.lost_versions(gate.storage) and put_copy(gate, last):
        yield names.LATEST


def put_copy(gate: Gate, last: Manifest, stale: Manifest | None = None) -> bool:
    """Mend the copy of the newest manifest. A sound one stays, unless it is `stale`."""

    def is_sound(candidate: bytes) -> bool:
        found = _parsed(candidate)
        return isinstance(found, Manifest) and found != stale

    return gate.mend(names.LATEST, encode_manifest(last), is_sound)
