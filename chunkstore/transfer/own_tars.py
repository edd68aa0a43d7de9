"""Tells which files are tars that a dataset has indexed in place, so that no job writes to them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, pairwise

from chunkstore.errors import ChunkstoreError, CorruptionError
from chunkstore.format import names
from chunkstore.format.manifest import TARS_IN_PLACE, Manifest
from chunkstore.format.names import decode_text
from chunkstore.read import versions
from chunkstore.read.snapshot import Snapshot, uncached
from chunkstore.read.tar_files import OPENED_IN_PLACE
from chunkstore.read.tar_locations import TarLocator
from chunkstore.storage.base import Storage
from chunkstore.storage.place import Address, Place
from chunkstore.storage.prefixed import PrefixedStorage


def own_tars_among(snapshot: Snapshot, urls: Iterable[str]) -> list[str]:
    """Those of these files that any kept version of any split has indexed, even if it reads them no more."""
    own = _all_addresses(snapshot)
    if not own:
        return []
    return [url for url in urls if Place.of(url).real_address in own]


class OwnTars:
    """The tars of every dataset that this process has opened. Samples do not tell where they came from."""

    def __init__(self) -> None:
        self._seen: dict[object, bytes] = {}
        self._addresses: set[Address] = set()

    def among(self, urls: Iterable[str]) -> list[str]:
        urls = list(urls)
        for key, (storage, access, commit) in list(OPENED_IN_PLACE.items()) if urls else ():
            if self._seen.get(key) != commit:
                # A dataset that has been removed needs its tars no more.
                manifest, _ = versions.last_readable(storage)
                if manifest:
                    self._addresses |= _all_addresses(uncached(storage, manifest, access))
                self._seen[key] = OPENED_IN_PLACE[key].commit
        return [url for url in urls if Place.of(url).real_address in self._addresses]


def _all_addresses(snapshot: Snapshot) -> set[Address]:
    own = set(_addresses(snapshot))
    # A version can be read from the cache alone, or while another is damaged.
    with suppress(ChunkstoreError):
        for storage in _with_other_splits(snapshot.storage):
            with suppress(ChunkstoreError):
                for manifest in _fullest_versions(storage):
                    if manifest.commit != snapshot.manifest.commit:
                        own.update(_addresses(uncached(storage, manifest, snapshot.options.tars)))
    return own


def _with_other_splits(storage: Storage) -> Iterator[Storage]:
    yield storage
    if isinstance(storage, PrefixedStorage) and names.split_folder_of(storage.prefix) == storage.prefix:
        root = versions.newest(storage.parent)
        if root is None:
            return
        for split in root.splits:
            if names.split_folder(split) != storage.prefix:
                yield versions.split_storage(storage.parent, split)


def _fullest_versions(storage: Storage) -> Iterator[Manifest]:
    """The newest, and each whose next version may have forgotten shards."""
    last = versions.newest(storage)
    if last is None:
        return
    yield last
    headers = versions.read_headers(storage, versions.kept_versions(last)[:-1])
    kept = (header for header in headers if isinstance(header, Manifest))
    for manifest, later in pairwise(chain(kept, [last])):
        if TARS_IN_PLACE in manifest.reader_features and not _keeps_shards(manifest, later):
            yield manifest


def _keeps_shards(manifest: Manifest, later: Manifest) -> bool:
    if later.version != manifest.version + 1 or later.lineage != manifest.lineage:
        return False
    has_deleted = later.samples - manifest.samples < later.next_row - manifest.next_row
    return later.operation != "compact" and not has_deleted


def _addresses(snapshot: Snapshot) -> Iterator[Address]:
    locator = TarLocator(snapshot.storage, snapshot.options.tars)
    for location in set(_locations(snapshot)):
        yield from locator.all_addresses(location)


def _locations(snapshot: Snapshot) -> Iterator[str]:
    for reader in snapshot.catalog:
        yield from (tar.location for tar in reader.segment.tars)
        with suppress(CorruptionError):
            for source in snapshot.run(reader.sources):
                if source.facts.location:
                    yield decode_text(source.facts.location)
