"""Writes consecutive segments again as one, with only what is live in them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
from msgspec.structs import replace

from chunkstore.commit.change import Rewrite
from chunkstore.format.imported import Source, encode_sources
from chunkstore.format.manifest import KEY_FIELD, Field, Manifest
from chunkstore.format.rows import RowMap
from chunkstore.format.segment import PAGE_BITS, Layer, Segment
from chunkstore.read.columns import ColumnReader
from chunkstore.read.plans import read_blob
from chunkstore.read.segments import SegmentReader
from chunkstore.read.snapshot import Snapshot
from chunkstore.storage.uploads import Uploader
from chunkstore.write.folder_writer import FolderWriter
from chunkstore.write.in_place import Blocks, TarColumnWriter
from chunkstore.write.stored_values import copy_field


def fields_by_id(manifest: Manifest) -> dict[int, Field]:
    """The ids' own field too."""
    keys = replace(KEY_FIELD, chunk_size=manifest.chunk_size)
    return {field.id: field for field in (keys, *manifest.schema)}


def is_clean(snapshot: Snapshot, segment: Segment, field: Field) -> bool:
    """Whether the field's columns hold just what is live, and the dataset itself stores at most one."""
    layers = segment.layers_of(field.id)
    columns = [layer.column for layer in layers if layer.column and layer.column.count == layer.rows.count]
    stored = [column for column in columns if not column.tar]
    if segment.deleted or len(columns) < len(layers) or len(stored) > 1:
        return False
    if stored and stored[0].compression != field.compression:
        return False
    if len(layers) == 1:
        return True
    visible = snapshot.run(_reader_of(snapshot, segment).stack, field.id).map.count
    return visible == sum(column.count for column in columns)


def _reader_of(snapshot: Snapshot, segment: Segment) -> SegmentReader:
    reader = snapshot.run(snapshot.catalog.covering, segment.base)
    assert reader
    return reader


def rewrite_pack(
    snapshot: Snapshot,
    pack: Sequence[Segment],
    fields: Mapping[int, Field],
    uploader: Uploader,
    advance: Callable[[int], None],
) -> Rewrite:
    folder = FolderWriter(uploader)
    readers = [_reader_of(snapshot, segment) for segment in pack]
    base = pack[0].base
    span = pack[-1].base + pack[-1].span - base
    positions = range(readers[0].start, readers[-1].start + pack[-1].live)
    used = {layer.field for segment in pack for layer in segment.layers}
    layers: list[Layer] = []
    for field in (field for field in fields.values() if field.id in used):
        if len(pack) == 1 and is_clean(snapshot, pack[0], field):
            clean = pack[0].layers_of(field.id)
            layers += clean
            advance(sum(layer.column.own_bytes for layer in clean if layer.column))
        elif len(pack) == 1 and pack[0].tars:
            layers += _rewrite_beside_tars(snapshot, readers[0], field, folder, advance)
        else:
            column = folder.column(field)
            copy_field(snapshot, positions, field, column, advance)
            layers += column.finish().layers
    sources = [source for reader in readers for source in _moved_sources(snapshot, reader, base, folder)]
    if not sources and not positions:
        return Rewrite(pack, None)
    numbers = RowMap.of(np.concatenate([reader.numbers_of(reader.live_rows()) for reader in readers]) - base)
    segment = Segment(
        id=folder.id,
        base=base,
        span=span,
        rows=numbers.count,
        version=pack[0].version,
        layers=tuple(layers),
        numbers=folder.store_rows(numbers) if numbers.count < span else None,
        sources=folder.add_blob(encode_sources(sources)) if sources else None,
    )
    folder.finish()
    return Rewrite(pack, segment)


def _rewrite_beside_tars(
    snapshot: Snapshot,
    reader: SegmentReader,
    field: Field,
    folder: FolderWriter,
    advance: Callable[[int], None],
) -> Iterator[Layer]:
    """Values in tars get new index maps, which keep no trace of dead ones. The others are copied."""
    ranks = np.arange(reader.segment.live)
    is_in_tar = np.zeros(len(ranks), bool)
    for column, where, entries in snapshot.run(reader.stack, field.id).split(reader.live_rows()):
        if column.column.tar:
            is_in_tar[where] = True
            writer = TarColumnWriter(folder, field, column.column.tar)
            for rank, entry in zip(ranks[where].tolist(), entries.tolist(), strict=True):
                writer.add_known(rank, _blocks_of(snapshot, column, entry))
            yield from writer.finish().layers
    stored = folder.column(field)
    others = ranks[~is_in_tar]
    copy_field(snapshot, reader.start + others, field, stored, advance, others)
    yield from stored.finish().layers


def _blocks_of(snapshot: Snapshot, column: ColumnReader, entry: int) -> Blocks:
    page = snapshot.run(column.page, entry >> PAGE_BITS)
    blocks = page.blocks_of(column.offsets[entry], column.offsets[entry + 1])
    return Blocks(
        places=[page.places[block] for block in blocks],
        sizes=[page.bounds[block + 1] - page.bounds[block] for block in blocks],
        checksums=[page.checksums[block] for block in blocks],
    )


def _moved_sources(
    snapshot: Snapshot, reader: SegmentReader, base: int, folder: FolderWriter
) -> Iterator[Source]:
    """A segment's shards, for a new segment with this base."""
    for source in snapshot.run(reader.sources):
        left = reader.positions_between(source.start, source.start + source.rows)
        residue = None
        # A residue has its members' names, so it goes with the first of them that is deleted.
        if source.residue and len(left) == source.rows:
            residue = tuple(folder.add_blob(snapshot.run(read_blob, blob)) for blob in source.residue)
        yield dataclasses.replace(source, start=source.start + reader.segment.base - base, residue=residue)
