"""Mends values block by block, with whatever a donor offers that passes the block's checksum."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from typing import NamedTuple, Protocol

import numpy as np

from chunkstore.codecs.kinds import type_of_field
from chunkstore.commit.change import Change
from chunkstore.errors import CorruptionError
from chunkstore.format.index_map import IndexPage
from chunkstore.format.manifest import Manifest
from chunkstore.format.records import checksum
from chunkstore.format.rows import Entry
from chunkstore.format.segment import Column, Layer
from chunkstore.progress import counted
from chunkstore.read.columns import ColumnReader
from chunkstore.read.segments import SegmentReader
from chunkstore.read.snapshot import Snapshot, uncached
from chunkstore.read.tar_locations import TarAccess
from chunkstore.repair.gate import Gate
from chunkstore.repair.proofs import completes_blocks
from chunkstore.repair.steps import kept_snapshots
from chunkstore.storage.base import Storage
from chunkstore.upkeep.rewriting import fields_by_id, rewrite_pack
from chunkstore.upkeep.verify import Inspection, entries_in_block
from chunkstore.write.folder_writer import FolderWriter
from chunkstore.write.pending import SegmentEdit
from chunkstore.write.schema import blank


class PlacedColumn(NamedTuple):
    """A column, in a version that has it."""

    snapshot: Snapshot
    segment: SegmentReader
    layer: Layer
    reader: ColumnReader
    rows: dict[int, int]
    """The row of each entry that has one."""

    def page(self, number: int) -> IndexPage:
        return self.snapshot.run(self.reader.page, number)


class Donor(Protocol):
    """A source of blocks. Nothing that it offers is trusted."""

    def offers(self, place: PlacedColumn, page: IndexPage, block: int, damaged: bytes) -> Iterator[bytes]:
        """What the block's stored bytes may have been, given what is left of them."""


class Chunks:
    """Reads a store's chunks unchecked, and keeps the last few. What is lost reads as zeros."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._chunk = lru_cache(maxsize=3)(self._read)

    def _read(self, name: str) -> bytes:
        try:
            return self._storage.read(name)
        except FileNotFoundError:
            return b""

    def pieces(self, page: IndexPage, block: int) -> list[bytes]:
        """A block's bytes in each of the chunks that hold it."""
        ranges = page.column.ranges(page.stored[block], page.stored[block + 1])
        return [self._chunk(name)[start:end].ljust(end - start, b"\0") for name, start, end in ranges]


class _SoundBlocks:
    """A column's blocks: its own where they pass their checksums, and otherwise a donor's that do."""

    def __init__(self, place: PlacedColumn, donor: Donor) -> None:
        self._place = place
        self._donor = donor
        self._own = Chunks(place.snapshot.storage)
        self.stored = lru_cache(maxsize=2)(self._find)

    def _find(self, page: IndexPage, block: int) -> bytes:
        """Raises `CorruptionError` if there is none."""
        own = self._read_own(page, block)
        if checksum(own) == page.checksums[block]:
            return own
        for data in self._donor.offers(self._place, page, block, own):
            if len(data) == len(own) and checksum(data) == page.checksums[block]:
                return data
        raise page.damage(block, "fails its checksum")

    def _read_own(self, page: IndexPage, block: int) -> bytes:
        if not page.column.tar:
            return b"".join(self._own.pieces(page, block))
        try:
            return self._place.snapshot.run(self._place.reader.read_blocks, page, range(block, block + 1))
        except CorruptionError:
            return bytes(page.stored[block + 1] - page.stored[block])

    def value(self, page: IndexPage, entry: int) -> bytes:
        start, end = self._place.reader.offsets[entry : entry + 2]
        blocks = page.blocks_of(start, end)
        plain = page.open_blocks(blocks, b"".join(self.stored(page, block) for block in blocks))
        origin = page.bounds[blocks.start]
        return plain[start - origin : end - origin]


def _places_of(snapshots: Iterable[Snapshot], columns: Iterable[Column]) -> Iterator[PlacedColumn]:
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
                        reader = ColumnReader(layer.column, snapshot.fetcher)
                        yield PlacedColumn(snapshot, segment, layer, reader, by_entry)


def mend_chunks(gate: Gate, last: Manifest, found: Inspection, donor: Donor) -> Iterator[str]:
    """Put back the chunks of which every block can be had, which mends every version that has them."""
    columns = [column for column in found.bad_blocks if not column.tar]
    for place in _places_of(kept_snapshots(gate.storage, last), columns):
        column = place.reader.column
        pages = list(_readable_pages(place))
        sound = _SoundBlocks(place, donor)
        for number in _bad_chunks(place, found.bad_blocks[column]):
            with suppress(CorruptionError):
                if _mend_chunk(gate, column, number, pages, sound):
                    yield f"{column.chunk_name(number)}, from {donor}"


def _readable_pages(place: PlacedColumn) -> Iterator[IndexPage]:
    for number in range(place.reader.page_count):
        with suppress(CorruptionError):
            yield place.page(number)


def _bad_chunks(place: PlacedColumn, bad_blocks: list[tuple[int, int]]) -> list[int]:
    size = place.reader.column.chunk_size
    chunks: set[int] = set()
    for number, block in bad_blocks:
        with suppress(CorruptionError):
            start, end = place.page(number).stored[block : block + 2]
            chunks.update(range(start // size, (end - 1) // size + 1))
    return sorted(chunks)


def _mend_chunk(gate: Gate, column: Column, number: int, pages: list[IndexPage], sound: _SoundBlocks) -> bool:
    start = number * column.chunk_size
    end = start + column.chunk_length(number)
    blocks: list[tuple[IndexPage, int]] = []
    for page in pages:
        first = max(bisect_right(page.stored, start) - 1, 0)
        stop = min(bisect_left(page.stored, end), len(page.checksums))
        blocks += [(page, block) for block in range(first, stop)]
    if not blocks:
        return False
    origin = blocks[0][0].stored[blocks[0][1]]
    reached = origin
    for page, block in blocks:
        if page.stored[block] == reached:
            reached = page.stored[block + 1]
    if origin > start or reached < end:
        return False  # A page of the index map is lost, and with it some checksums.
    stream = b"".join(sound.stored(page, block) for page, block in blocks)
    checks = [(page.stored[block + 1] - page.stored[block], page.checksums[block]) for page, block in blocks]
    is_sound = partial(completes_blocks, stream[: start - origin], stream[end - origin :], checks)
    return gate.mend(column.chunk_name(number), stream[start - origin : end - origin], is_sound)


def salvage_values(
    gate: Gate, last: Manifest, access: TarAccess, found: Inspection, donor: Donor
) -> Iterator[str]:
    """Commit the values that cannot be mended where they are: in a tar, or in a chunk that is partly lost."""
    transaction = gate.transaction(last) if found.bad_blocks else None
    if transaction is None:
        return
    fields = {field.id: field for field in last.schema}
    edits: dict[int, SegmentEdit] = {}
    values = 0
    with transaction:
        folder = FolderWriter(transaction.uploader)
        for place in _places_of([uncached(gate.storage, last, access)], found.bad_blocks):
            field = fields.get(place.layer.field)
            if field is None:
                continue
            column = folder.column(blank(field, field.id))
            for entry, value in _salvaged(place, found, donor):
                shape = place.reader.shape(Entry(entry)) if type_of_field(field).has_shapes else None
                column.add_one(place.rows[entry], value, shape)
                values += 1
            overlay = column.finish()
            if overlay.layers:
                segment = place.segment.segment
                edits.setdefault(segment.base, SegmentEdit(segment)).overlays.append(overlay)
        folder.finish()
        if not edits:
            return
        made = transaction.commit(Change(operation="repair", base=last, edits=list(edits.values())))
    with suppress(CorruptionError):
        made = _drop_replaced(gate, made, list(edits))
    yield f"{counted(values, 'value')} from {donor}, which version {made.version} stores anew"


def _salvaged(place: PlacedColumn, found: Inspection, donor: Donor) -> Iterator[tuple[int, bytes]]:
    """The damaged entries that a sample still shows and the donor can supply, each with its value."""
    sound = _SoundBlocks(place, donor)
    done = set()
    for number, block in sorted(found.bad_blocks[place.reader.column]):
        with suppress(CorruptionError):
            page = place.page(number)
            sound.stored(page, block)
            for entry in entries_in_block(place.reader, page, block):
                if entry not in done and _is_shown(place, entry):
                    done.add(entry)
                    with suppress(CorruptionError):
                        yield entry, sound.value(page, entry)


def _is_shown(place: PlacedColumn, entry: int) -> bool:
    if entry not in place.rows:
        return False
    rows = np.array([place.rows[entry]])
    stack = place.snapshot.run(place.segment.stack, place.layer.field)
    shown = [reader.column for reader, _, _ in stack.split(rows)]
    return shown == [place.reader.column] and place.segment.deleted.entries(rows)[0] < 0


def _drop_replaced(gate: Gate, last: Manifest, bases: list[int]) -> Manifest:
    """Compact these segments, so that the newest version no longer names the damaged bytes.

    Raises `CorruptionError` if a sample still needs some.
    """
    transaction = gate.transaction(last)
    if transaction is None:
        return last
    snapshot = uncached(gate.storage, last)
    fields = fields_by_id(last)
    with transaction:
        readers = (snapshot.run(snapshot.catalog.covering, base) for base in bases)
        rewrites = [
            rewrite_pack(snapshot, [reader.segment], fields, transaction.uploader, lambda amount: None)
            for reader in readers
            if reader
        ]
        return transaction.commit(Change(operation="repair", base=last, rewrites=rewrites))
