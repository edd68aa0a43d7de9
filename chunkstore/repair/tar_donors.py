"""Mends values from the tars that they were imported from. Only bytes that pass their checksum are taken."""

from __future__ import annotations

import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import zstandard

from chunkstore.commit.change import Change
from chunkstore.commit.transaction import Transaction
from chunkstore.errors import CorruptionError, SchemaError, ShardError, UsageError
from chunkstore.format.column_encoder import ZSTD_LEVEL
from chunkstore.format.imported import Source
from chunkstore.format.index_map import IndexPage
from chunkstore.format.manifest import KEY_FIELD, Manifest
from chunkstore.format.names import encode_text
from chunkstore.format.records import checksum
from chunkstore.format.segment import Column, Layer
from chunkstore.read.columns import ColumnReader
from chunkstore.read.segments import SegmentReader
from chunkstore.read.snapshot import Snapshot
from chunkstore.read.tar_locations import TarAccess
from chunkstore.read.versions import open_newest
from chunkstore.repair.steps import kept_snapshots
from chunkstore.storage.base import Storage
from chunkstore.storage.local import LocalStorage
from chunkstore.storage.resolve import Options
from chunkstore.transfer.jobs import Assembly, Workers
from chunkstore.transfer.sample_ids import IdSource
from chunkstore.transfer.shard_streams import digest_of
from chunkstore.transfer.shards import Shard, plain_name
from chunkstore.transfer.unpacking import Rules, UnpackTask, unpack
from chunkstore.upkeep.compact import fields_by_id, rewrite_pack
from chunkstore.upkeep.verify import Inspection, entries_in_block, uncached
from chunkstore.write.folder_writer import FolderWriter
from chunkstore.write.layout import Layout
from chunkstore.write.pending import SegmentEdit
from chunkstore.write.schema import blank


class Originals:
    """The values that given tars hold. Those that are needed are unpacked in turn, into scratch space."""

    def __init__(self, shards: Sequence[Shard], options: Options) -> None:
        self._options = options
        self._by_name: dict[str, list[Shard]] = defaultdict(list)
        self._by_size: dict[int, list[Shard]] = defaultdict(list)
        self._digests: dict[str, bytes | None] = {}
        for shard in shards:
            if shard.stat and shard.stat.size and not shard.is_piped:
                self._by_size[shard.stat.size].append(shard)
            self._by_name[plain_name(shard.path_parts[-1])].append(shard)
        self._folder: tempfile.TemporaryDirectory[str] | None = None
        self._open: tuple[Source, Snapshot | None] | None = None

    def may_have(self, source: Source) -> bool:
        return next(self._candidates(source), None) is not None

    def _candidates(self, source: Source) -> Iterator[Shard]:
        """The tars of its name; then those with its content under another, which takes reading them."""
        namesakes = self._by_name.get(plain_name(source.name.rpartition("/")[2]), [])
        yield from namesakes
        size = source.details.get("size")
        digest = source.details.get("digest")
        if isinstance(size, int) and digest:
            for shard in self._by_size.get(size, ()):
                if shard not in namesakes and self._digest(shard) == digest:
                    yield shard

    def _digest(self, shard: Shard) -> bytes | None:
        if shard.url not in self._digests:
            self._digests[shard.url] = digest_of(shard, self._options)
        return self._digests[shard.url]

    def values(self, source: Source, row: int, field: str) -> list[bytes]:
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
                    if source.details.get("digest") in (None, found.details.get("digest")):
                        self._open = source, snapshot
                        break
        return self._open[1]

    def _unpack(self, shard: Shard, source: Source) -> Snapshot:
        self.close()
        self._folder = tempfile.TemporaryDirectory(prefix="chunkstore-")
        storage = LocalStorage(Path(self._folder.name))
        rules = _rules_of(source)
        with Assembly(storage, None, 1, ()) as assembly:
            task = UnpackTask([shard], rules, Layout(), assembly.folder, self._options)
            assembly.add(0, unpack(task, lambda amount: None))
            change = Change(operation="import", base=None, duplicates="ignore")
            return uncached(storage, assembly.commit(change, Workers(1, None, False)))

    def close(self) -> None:
        if self._folder:
            self._folder.cleanup()


def _rules_of(source: Source) -> Rules:
    """Those that give the shard's samples as its import did, with all their fields and no prefix."""
    recorded = source.details.get("rules")
    if not isinstance(recorded, list):
        recorded = []
    id_from = None
    if len(recorded) > 3:
        with suppress(UsageError):
            id_from = IdSource.parse(recorded[3])
    key_split: Literal["first", "last"] = "last" if recorded[:1] == ["last"] else "first"
    return Rules(key_split, None, False, "salvage", id_from=id_from)


class _PlacedColumn(NamedTuple):
    """A column, in a version that has it."""

    snapshot: Snapshot
    segment: SegmentReader
    layer: Layer
    reader: ColumnReader
    rows: dict[int, int]
    """The row of each entry that has one."""

    def originals(self, entry: int, originals: Originals) -> list[bytes]:
        """What the tars offer for a value, as far as it has the right size."""
        field = fields_by_id(self.snapshot.manifest).get(self.layer.field)
        if entry not in self.rows:
            return []
        number = int(self.segment.numbers_of(np.array([self.rows[entry]]))[0]) - self.segment.segment.base
        size = self.reader.offsets[entry + 1] - self.reader.offsets[entry]
        for source in self.snapshot.run(self.segment.sources):
            if source.start <= number < source.start + source.rows:
                values = originals.values(source, number - source.start, field.name if field else "")
                return [value for value in values if len(value) == size]
        return []


def _places_of(snapshots: Iterator[Snapshot], columns: set[Column]) -> Iterator[_PlacedColumn]:
    left = set(columns)
    if not left:
        return
    for snapshot in snapshots:
        with suppress(CorruptionError):
            for segment in snapshot.catalog:
                for layer in segment.segment.layers:
                    if layer.column in left:
                        assert layer.column
                        left.remove(layer.column)
                        row_map = snapshot.run(segment.layer_rows, layer)
                        rows = row_map.rows()
                        by_entry = dict(zip(row_map.entries(rows).tolist(), rows.tolist(), strict=True))
                        yield _PlacedColumn(
                            snapshot, segment, layer, ColumnReader(layer.column, snapshot.fetcher), by_entry
                        )


def has_shards_of(storage: Storage, last: Manifest, originals: Originals) -> bool:
    for snapshot in (uncached(storage, last), *kept_snapshots(storage, last)):
        with suppress(CorruptionError):
            if any(originals.may_have(source) for source, _ in snapshot.sources()):
                return True
    return False


def rebuild_chunks(
    storage: Storage, last: Manifest, found: Inspection, originals: Originals
) -> Iterator[str]:
    """Put the same bytes back in the dataset's own chunks, which mends every version that has them."""
    columns = {column for column in found.bad_blocks if not column.tar}
    for place in _places_of(kept_snapshots(storage, last), columns):
        column = place.reader.column
        chunks = _Chunks(storage, column)
        for number, block in sorted(found.bad_blocks[column]):
            page = place.snapshot.run(place.reader.page, number)
            start = page.stored[block]
            data = _rebuilt_block(place, page, block, chunks.read(start, page.stored[block + 1]), originals)
            if data is not None:
                yield from chunks.write(start, data)
        yield from chunks.flush()


def _rebuilt_block(
    place: _PlacedColumn, page: IndexPage, block: int, damaged: bytes, originals: Originals
) -> bytes | None:
    """A value may have been edited before a compaction, so the checksum decides which ones to take."""
    origin = page.bounds[block]
    size = page.bounds[block + 1] - origin
    is_compressed = len(damaged) != size
    base = bytes(size) if is_compressed else damaged
    offers: list[list[tuple[int, bytes]]] = []
    for entry in entries_in_block(place.reader, page, block):
        start = place.reader.offsets[entry] - origin
        parts = (value[max(-start, 0) : size - start] for value in place.originals(entry, originals))
        offers.append([(max(start, 0), part) for part in parts])
    for patches in _patches_to_try(offers):
        plain = bytearray(base)
        for start, part in patches:
            plain[start : start + len(part)] = part
        data = zstandard.compress(bytes(plain), ZSTD_LEVEL) if is_compressed else bytes(plain)
        if len(data) == len(damaged) and checksum(data) == page.checksums[block]:
            return data
    return None


def _patches_to_try(offers: list[list[tuple[int, bytes]]]) -> Iterator[list[tuple[int, bytes]]]:
    """Every value's best offer, then its second best, and so on; and then each offer alone."""
    for choice in range(max(map(len, offers), default=0)):
        yield [own[min(choice, len(own) - 1)] for own in offers if own]
    yield from ([offer] for own in offers for offer in own)


class _Chunks:
    """A column's stored stream, which is patched from front to back. What is lost reads as zeros."""

    def __init__(self, storage: Storage, column: Column) -> None:
        self._storage = storage
        self._column = column
        self._loaded: dict[str, bytearray] = {}
        self._as_stored: dict[str, bytes] = {}
        self._patched: set[str] = set()

    def _chunks(self, start: int, end: int) -> Iterator[tuple[str, bytearray, slice]]:
        for number, (name, low, high) in enumerate(
            self._column.ranges(start, end), start // self._column.chunk_size
        ):
            if name not in self._loaded:
                length = self._column.chunk_length(number)
                self._as_stored[name] = self._storage.read_ranges([(name, 0, length)])[0] or b""
                self._loaded[name] = bytearray(self._as_stored[name].ljust(length, b"\0"))
            yield name, self._loaded[name], slice(low, high)

    def read(self, start: int, end: int) -> bytes:
        return b"".join(chunk[part] for _, chunk, part in self._chunks(start, end))

    def write(self, start: int, data: bytes) -> Iterator[str]:
        done = 0
        own = []
        for name, chunk, part in self._chunks(start, start + len(data)):
            chunk[part] = data[done : done + part.stop - part.start]
            done += part.stop - part.start
            own.append(name)
        self._patched.update(own)
        yield from self.flush(keep=own)

    def flush(self, keep: Sequence[str] = ()) -> Iterator[str]:
        for name in [name for name in self._loaded if name not in keep]:
            chunk = self._loaded.pop(name)
            if chunk != self._as_stored.pop(name) and name in self._patched:
                self._storage.put(name, bytes(chunk))
                yield f"{name}, from the tars"


def copy_values_in(
    storage: Storage, last: Manifest, access: TarAccess, found: Inspection, originals: Originals
) -> Iterator[str]:
    """Values in a damaged tar cannot be mended there, so a new version keeps them in the dataset itself."""
    snapshot = uncached(storage, last, access)
    fields = fields_by_id(last)
    change = Change(operation="repair", base=last)
    edits: dict[int, SegmentEdit] = {}
    values = 0
    with Transaction(storage) as transaction:
        folder = FolderWriter(transaction.uploader)
        for place in _places_of(iter([snapshot]), {column for column in found.bad_blocks if column.tar}):
            if place.layer.field not in fields:
                continue
            column = folder.column(blank(fields[place.layer.field], place.layer.field))
            for row, value in _sound_originals(place, found, originals):
                column.add_one(row, value, None)
                values += 1
            overlay = column.finish()
            if overlay.layers:
                segment = place.segment.segment
                edits.setdefault(segment.base, SegmentEdit(segment)).overlays.append(overlay)
        folder.finish()
        if not edits:
            return
        change.edits = list(edits.values())
        transaction.commit(change)
    version = _drop_replaced(storage, list(edits))
    yield f"{values:,} values of damaged tars, which version {version} keeps in the dataset itself"


def _sound_originals(
    place: _PlacedColumn, found: Inspection, originals: Originals
) -> Iterator[tuple[int, bytes]]:
    """The rows that still show a damaged value of the column, each with that value."""
    stack = place.snapshot.run(place.segment.stack, place.layer.field)
    done = set()
    for number, block in sorted(found.bad_blocks[place.reader.column]):
        page = place.snapshot.run(place.reader.page, number)
        for entry in entries_in_block(place.reader, page, block):
            if entry in done or entry not in place.rows:
                continue
            done.add(entry)
            rows = np.array([place.rows[entry]])
            shown = [reader.column for reader, _, _ in stack.split(rows)]
            if shown != [place.reader.column] or place.segment.deleted.entries(rows)[0] >= 0:
                continue
            start = place.reader.offsets[entry]
            blocks = page.blocks_of(start, place.reader.offsets[entry + 1])
            for value in place.originals(entry, originals):
                parts = (value[page.bounds[own] - start : page.bounds[own + 1] - start] for own in blocks)
                if list(map(checksum, parts)) == [page.checksums[own] for own in blocks]:
                    yield place.rows[entry], value
                    break


def _drop_replaced(storage: Storage, bases: list[int]) -> int:
    """Compact these segments, so that the newest version no longer names the damaged bytes."""
    _, last = open_newest(storage, None, None)
    snapshot = uncached(storage, last)
    with Transaction(storage) as transaction:
        readers = (snapshot.run(snapshot.catalog.covering, base) for base in bases)
        rewrites = [
            rewrite_pack(
                snapshot, [reader.segment], fields_by_id(last), transaction.uploader, lambda amount: None
            )
            for reader in readers
            if reader
        ]
        return transaction.commit(Change(operation="repair", base=last, rewrites=rewrites)).version
