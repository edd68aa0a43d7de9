"""`compact`: rewrites small and changed segments. Samples keep their positions and their row numbers."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from chunkstore.commit.change import Change, Rewrite
from chunkstore.commit.transaction import Transaction, check_base_is_kept, check_writable
from chunkstore.errors import CorruptionError
from chunkstore.format.limits import MAX_SEGMENT_SPAN
from chunkstore.format.manifest import KEY_FIELD, Field
from chunkstore.format.rows import RowMap
from chunkstore.format.segment import Layer, Segment
from chunkstore.format.sources import Source, encode_sources
from chunkstore.progress import counted, size_text, track
from chunkstore.read.fetching import ONE_PASS_MEMORY
from chunkstore.read.plans import read_blob
from chunkstore.read.segments import SegmentReader
from chunkstore.read.snapshot import Snapshot
from chunkstore.read.versions import newest, open_newest
from chunkstore.storage.resolve import Options, Url
from chunkstore.storage.uploads import Uploader
from chunkstore.write import thresholds
from chunkstore.write.copying import copy_field
from chunkstore.write.folder_writer import FolderWriter
from chunkstore.write.key_merging import index_anew

_LARGE_SHARE = 8
"""A segment of an eighth of the full size is never joined to others, so its clean columns can stay."""


@dataclass(frozen=True, kw_only=True)
class CompactReport:
    """What `compact` did."""

    version: int
    """The version that was committed or, if there was nothing to do, the newest."""
    changed: bool
    segments_rewritten: int
    segments_written: int
    bytes_written: int

    def __str__(self) -> str:
        if not self.changed:
            return f"Nothing to do: version {self.version} is compact."
        return (
            f"Version {self.version}: rewrote {counted(self.segments_rewritten, 'segment')} as "
            f"{self.segments_written:,} ({size_text(self.bytes_written)}). gc frees what they replace."
        )


def compact(
    url: Url,
    *,
    split: str | None = None,
    single_writer: bool = False,
    progress: bool | None = None,
    storage_options: Options = None,
) -> CompactReport:
    """Commit a version with the same samples, in few segments, and without deleted or replaced values."""
    storage, base = open_newest(url, split, storage_options)
    base.check_writable()
    try:
        return _compact(Snapshot(storage, base, memory=ONE_PASS_MEMORY), single_writer, progress)
    except CorruptionError as error:
        check_base_is_kept(storage, base, newest(storage), error)
        raise


def _compact(snapshot: Snapshot, single_writer: bool, progress: bool | None) -> CompactReport:
    base = snapshot.manifest
    fields = {field.id: field for field in (replace(KEY_FIELD, chunk_size=base.chunk_size), *base.schema)}
    packs = [pack for pack in _packs(snapshot) if _needs_work(pack, fields)]
    if not packs and len(base.runs) <= 1:
        return CompactReport(
            version=base.version, changed=False, segments_rewritten=0, segments_written=0, bytes_written=0
        )
    check_writable(snapshot.storage, single_writer)
    total = sum(_stored_bytes(segment) for pack in packs for segment in pack)
    with Transaction(snapshot.storage) as transaction:
        with track("compact", total, progress) as bar:
            rewrites = [_rewrite(snapshot, pack, fields, transaction.uploader, bar.advance) for pack in packs]
            key_index = index_anew(transaction.uploader, snapshot, range(len(snapshot)))
        change = Change(operation="compact", base=base, rewrites=rewrites, key_index=key_index)
        manifest = transaction.commit(change)
    made = [rewrite.new for rewrite in rewrites if rewrite.new]
    columns = [(segment, layer.column) for segment in made for layer in segment.layers if layer.column]
    return CompactReport(
        version=manifest.version,
        changed=True,
        segments_rewritten=sum(map(len, packs)),
        segments_written=len(made),
        bytes_written=sum(column.stored for segment, column in columns if column.folder == segment.id),
    )


def _stored_bytes(segment: Segment) -> int:
    return sum(layer.column.stored for layer in segment.layers if layer.column)


def _packs(snapshot: Snapshot) -> Iterator[list[Segment]]:
    """All the segments, in consecutive groups that would each be one."""
    pack: list[Segment] = []
    free_bytes = 0
    free_rows = 0
    for reader in snapshot.catalog:
        segment = reader.segment
        live_bytes = _stored_bytes(segment) * segment.live // max(segment.rows, 1)
        is_large = (
            _LARGE_SHARE * live_bytes >= thresholds.SEGMENT_BYTES
            or _LARGE_SHARE * segment.live >= thresholds.SEGMENT_ROWS
        )
        fits = live_bytes <= free_bytes and segment.live <= free_rows
        if pack and (is_large or not fits or segment.base + segment.span - pack[0].base > MAX_SEGMENT_SPAN):
            yield pack
            pack = []
        if is_large:
            yield [segment]
            continue
        if not pack:
            free_bytes = thresholds.SEGMENT_BYTES
            free_rows = thresholds.SEGMENT_ROWS
        pack.append(segment)
        free_bytes -= live_bytes
        free_rows -= segment.live
    if pack:
        yield pack


def _needs_work(pack: Sequence[Segment], fields: Mapping[int, Field]) -> bool:
    if len(pack) > 1:
        return True
    (segment,) = pack
    used = {layer.field for layer in segment.layers}
    return not all(field in fields and _clean_layer(segment, fields[field]) for field in used)


def _clean_layer(segment: Segment, field: Field) -> Layer | None:
    """The field's only layer, if its column holds just what is live."""
    layers = [layer for layer in segment.layers if layer.field == field.id]
    if len(layers) != 1 or segment.deleted:
        return None
    (layer,) = layers
    if (
        layer.column
        and layer.column.count == layer.rows.count
        and layer.column.compression == field.compression
    ):
        return layer
    return None


def _rewrite(
    snapshot: Snapshot,
    pack: Sequence[Segment],
    fields: Mapping[int, Field],
    uploader: Uploader,
    advance: Callable[[int], None],
) -> Rewrite:
    folder = FolderWriter(uploader)
    found = (snapshot.run(snapshot.catalog.covering, segment.base) for segment in pack)
    readers = [reader for reader in found if reader]
    base = pack[0].base
    span = pack[-1].base + pack[-1].span - base
    positions = range(readers[0].start, readers[-1].start + pack[-1].live)
    used = {layer.field for segment in pack for layer in segment.layers}
    layers: list[Layer] = []
    for field in (field for field in fields.values() if field.id in used):
        clean = _clean_layer(pack[0], field) if len(pack) == 1 else None
        if clean and clean.column:
            layers.append(clean)
            advance(clean.column.stored)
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
