"""Tells which files are tars that a dataset has indexed in place, so that no job writes to them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import suppress

from chunkstore.errors import ChunkstoreError, CorruptionError
from chunkstore.format.names import decode_text
from chunkstore.read.snapshot import Snapshot
from chunkstore.read.tar_locations import TarLocator, real_address
from chunkstore.read.versions import newest


def own_tars_among(snapshot: Snapshot, urls: Iterable[str]) -> list[str]:
    """Those of these files that this version or the newest has indexed, even if it reads them no more."""
    locations = set(_locations(snapshot))
    # A version can be read from the cache alone, or while a later one is damaged.
    with suppress(ChunkstoreError):
        last = newest(snapshot.storage)
        if last and last.commit != snapshot.manifest.commit:
            locations.update(_locations(snapshot.of_version(last)))
    if not locations:
        return []
    locator = TarLocator(snapshot.storage, snapshot.access)
    own = {address for location in locations for address in locator.all_addresses(location)}
    return [url for url in urls if real_address(url) in own]


def _locations(snapshot: Snapshot) -> Iterator[str]:
    for reader in snapshot.catalog:
        yield from (tar.location for tar in reader.segment.tars)
        with suppress(CorruptionError):
            for source in snapshot.run(reader.sources):
                location = source.details.get("location")
                if isinstance(location, bytes):
                    yield decode_text(location)
