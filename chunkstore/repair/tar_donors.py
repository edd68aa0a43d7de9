"""What the tars that a dataset imported offer for its damaged blocks."""

from __future__ import annotations

import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Literal

import numpy as np
import zstandard

from chunkstore.commit.change import Change
from chunkstore.errors import CorruptionError, SchemaError, ShardError, UsageError
from chunkstore.format.column_encoder import ZSTD_LEVEL
from chunkstore.format.imported import Source
from chunkstore.format.index_map import IndexPage
from chunkstore.format.manifest import KEY_FIELD, Manifest
from chunkstore.format.names import encode_text
from chunkstore.ingest.sample_ids import IdSource
from chunkstore.ingest.shard_streams import digest_of
from chunkstore.ingest.shards import Shard, plain_name
from chunkstore.ingest.unpacking import Rules, ShardUnit
from chunkstore.jobs.job import Destination, Job
from chunkstore.jobs.runner import Runner
from chunkstore.read.snapshot import Snapshot, uncached
from chunkstore.repair.blocks import PlacedColumn
from chunkstore.repair.steps import kept_snapshots
from chunkstore.storage.base import Storage
from chunkstore.storage.local import LocalStorage
from chunkstore.upkeep.rewriting import fields_by_id
from chunkstore.upkeep.verify import entries_in_block


class Originals:
    """The values that given tars hold. Those that are needed are unpacked in turn, into scratch space."""

    def __init__(self, shards: Sequence[Shard]) -> None:
        self._by_name: dict[str, list[Shard]] = defaultdict(list)
        self._by_size: dict[int, list[Shard]] = defaultdict(list)
        self._digests: dict[str, bytes | None] = {}
        for shard in shards:
            if shard.stat and shard.stat.size and not shard.is_piped:
                self._by_size[shard.stat.size].append(shard)
            self._by_name[plain_name(shard.path_parts[-1])].append(shard)
        self._folder: tempfile.TemporaryDirectory[str] | None = None
        self._open: tuple[Source, Snapshot | None] | None = None
        self._last_values: tuple[tuple[Source, int, str], list[bytes]] | None = None

    def may_have(self, source: Source) -> bool:
        return next(self._candidates(source), None) is not None

    def _candidates(self, source: Source) -> Iterator[Shard]:
        """The tars of its name; then those with its content under another, which takes reading them."""
        namesakes = self._by_name.get(plain_name(source.name.rpartition("/")[2]), [])
        yield from namesakes
        size = source.facts.size
        digest = source.facts.digest
        if size and digest:
            for shard in self._by_size.get(size, ()):
                if shard not in namesakes and self._digest(shard) == digest:
                    yield shard

    def _digest(self, shard: Shard) -> bytes | None:
        if shard.url not in self._digests:
            self._digests[shard.url] = digest_of(shard)
        return self._digests[shard.url]

    def __str__(self) -> str:
        return "the tars"

    def offers(self, place: PlacedColumn, page: IndexPage, block: int, damaged: bytes) -> Iterator[bytes]:
        """A value may have been edited before a compaction, so the checksum must decide which to take."""
        origin = page.bounds[block]
        size = page.bounds[block + 1] - origin
        is_compressed = len(damaged) != size
        base = bytes(size) if is_compressed else damaged
        offers: list[list[tuple[int, bytes]]] = []
        for entry in entries_in_block(place.reader, page, block):
            start = place.reader.offsets[entry] - origin
            parts = (value[max(-start, 0) : size - start] for value in self._values_for(place, entry))
            offers.append([(max(start, 0), part) for part in parts])
        for patches in _patches_to_try(offers):
            plain = bytearray(base)
            for start, part in patches:
                plain[start : start + len(part)] = part
            yield zstandard.compress(bytes(plain), ZSTD_LEVEL) if is_compressed else bytes(plain)

    def _values_for(self, place: PlacedColumn, entry: int) -> list[bytes]:
        """What the tars have for an entry of a column, as far as it has the right size."""
        if entry not in place.rows:
            return []
        field = fields_by_id(place.snapshot.manifest).get(place.layer.field)
        number = int(place.segment.numbers_of(np.array([place.rows[entry]]))[0]) - place.segment.segment.base
        size = place.reader.offsets[entry + 1] - place.reader.offsets[entry]
        for source in place.snapshot.run(place.segment.sources):
            if source.start <= number < source.start + source.rows:
                wanted = source, number - source.start, field.name if field else ""
                # A large value is asked for once for each of its blocks.
                if self._last_values is None or self._last_values[0] != wanted:
                    self._last_values = wanted, self._values(*wanted)
                return [value for value in self._last_values[1] if len(value) == size]
        return []

    def _values(self, source: Source, row: int, field: str) -> list[bytes]:
        """What a sample of the shard may have had in a field, which may have been renamed since."""
        snapshot = self._unpacked(source)
        if snapshot is None or row >= len(snapshot):
            return []
        known = snapshot.manifest.fields
        if field == KEY_FIELD.name:
            (key,) = map(encode_text, snapshot.keys(np.array([row])))
            # A copy may have put a number before the shard's name, but not before its ids.
            return [
                key,
                *(encode_text(name) + b"/" + key for name in (source.name, source.name.partition("/")[2])),
            ]
        fields = sorted(known.values(), key=lambda other: other.name != field)
        columns = snapshot.columns(np.array([row]), fields, raw=True)
        return [bytes(value) for (value,) in columns if value is not None]

    def _unpacked(self, source: Source) -> Snapshot | None:
        if self._open is None or self._open[0] != source:
            self._open = source, None
            for shard in self._candidates(source):
                with suppress(ShardError, SchemaError):
                    snapshot = self._unpack(shard, source)
                    ((found, _),) = snapshot.sources()
                    if source.facts.digest in (b"", found.facts.digest):
                        self._open = source, snapshot
                        break
        return self._open[1]

    def _unpack(self, shard: Shard, source: Source) -> Snapshot:
        self.close()
        self._folder = tempfile.TemporaryDirectory(prefix="chunkstore-")
        storage = LocalStorage(Path(self._folder.name))
        change = Change(operation="import", base=None, duplicates="ignore")
        job = Job(Destination.of(storage, None), [ShardUnit(shard, _rules_of(source))], change, request=())
        Runner(1, None, False, single_writer=True).finish([job])
        assert job.committed
        return uncached(storage, job.committed)

    def close(self) -> None:
        if self._folder:
            self._folder.cleanup()


def _rules_of(source: Source) -> Rules:
    """Those that give the shard's samples as its import did, with all their fields and no prefix."""
    recorded = source.facts.rules
    id_from = None
    if len(recorded) > 3:
        with suppress(UsageError):
            id_from = IdSource.parse(recorded[3])
    key_split: Literal["first", "last"] = "last" if recorded[:1] == ["last"] else "first"
    return Rules(key_split, None, False, "salvage", id_from=id_from)


def has_shards_of(storage: Storage, last: Manifest, originals: Originals) -> bool:
    """Whether any of the tars may be one that was imported. So it is if a list of those cannot be read."""
    try:
        for snapshot in chain([uncached(storage, last)], kept_snapshots(storage, last)):
            if any(originals.may_have(source) for source, _ in snapshot.sources()):
                return True
    except CorruptionError:
        return True
    return False


def _patches_to_try(offers: list[list[tuple[int, bytes]]]) -> Iterator[list[tuple[int, bytes]]]:
    """Every value's best offer, then its second best, and so on; and then each offer alone."""
    for choice in range(max(map(len, offers), default=0)):
        yield [own[min(choice, len(own) - 1)] for own in offers if own]
    yield from ([offer] for own in offers for offer in own)
