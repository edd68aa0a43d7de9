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
from chunkstore.format.imported import Source, encode_sources
from chunkstore.format.limits import MAX_SEGMENT_SPAN
from chunkstore.format.manifest import KEY_FIELD, Field, Manifest
from chunkstore.format.rows import RowMap
from chunkstore.format.segment import PAGE_BITS, Layer, Segment
from chunkstore.progress import counted, size_text, track
from chunkstore.read.columns import ColumnReader
from chunkstore.read.options import ONE_PASS
from chunkstore.read.plans import read_blob
from chunkstore.read.segments import SegmentReader
from chunkstore.read.snapshot import Snapshot
from chunkstore.read.versions import newest, open_newest
from chunkstore.storage.resolve import Options, Url
from chunkstore.storage.uploads import Uploader
from chunkstore.write import thresholds
from chunkstore.write.folder_writer import FolderWriter
from chunkstore.write.in_place import Blocks, TarColumnWriter
from chunkstore.write.key_merging import index_anew
from chunkstore.write.stored_values import copy_field

_LARGE_SHARE = 8
"""A segment of an eighth of the full size is never joined to others, so its clean columns can stay.

Nor is one with values in tars, whose record would grow with each.
"""


@dataclass(frozen=True, kw_only=True)
class CompactReport:
    """What `compact` did.

    Example:
        >>> _ = cs.compact("photos")
        >>> cs.compact("photos").changed
        False
    """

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
    """Commit a version with the same samples, in few segments, and without deleted or replaced values.

    Values that are in tars stay there, and the tars are not read.

    Args:
        url, split, storage_options: As in `open`.
        single_writer, progress: As in `copy`.

    Example:
        >>> with cs.edit("photos") as writer:
        ...     writer.delete("photo3")
        >>> cs.compact("photos").version
        3
    """
    storage, base = open_newest(url, split, storage_options)
    base.check_writable()
    try:
        return _compact(Snapshot(storage, base, ONE_PASS), single_writer, progress)
    except CorruptionError as error:
        check_base_is_kept(storage, base, newest(storage), error)
        raise


def _compact(snapshot: Snapshot, single_writer: bool, progress: bool | None) -> CompactReport:
    base = snapshot.manifest
    fields = fields_by_id(base)
    packs = [pack for pack in _packs(snapshot) if _needs_work(snapshot, pack, fields)]
    if not packs and len(base.runs) <= 1:
        return CompactReport(
            version=base.version, changed=False, segments_rewritten=0, segments_written=0, bytes_written=0
        )
    check_writable(snapshot.storage, single_writer)
    total = sum(_stored_bytes(segment) for pack in packs for segment in pack)
    with Transaction(snapshot.storage) as transaction:
        with track("compact", total, progress) as advance:
            rewrites = [rewrite_pack(snapshot, pack, fields, transaction.uploader, advance) for pack in packs]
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
        bytes_written=sum(column.own_bytes for segment, column in columns if column.folder == segment.id),
    )


def fields_by_id(manifest: Manifest) -> dict[int, Field]:
    """The ids' own field too."""
    keys = replace(KEY_FIELD, chunk_size=manifest.chunk_size)
    return {field.id: field for field in (keys, *manifest.schema)}


def _stored_bytes(segment: Segment) -> int:
    return sum(layer.column.own_bytes for layer in segment.layers if layer.column)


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
            or _shows_tars(snapshot, reader)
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


def _shows_tars(snapshot: Snapshot, reader: SegmentReader) -> bool:
    """Whether any live value of the segment is in a tar."""
    fields = {layer.field for layer in reader.segment.layers if layer.column and layer.column.tar}
    for field in fields.intersection(field.id for field in snapshot.manifest.schema):
        parts = snapshot.run(reader.stack, field).split(reader.live_rows())
        if any(column.column.tar and len(entries) for column, _, entries in parts):
            return True
    return False


def _needs_work(snapshot: Snapshot, pack: Sequence[Segment], fields: Mapping[int, Field]) -> bool:
    if len(pack) > 1:
        return True
    used = {layer.field for layer in pack[0].layers}
    return not all(field in fields and _is_clean(snapshot, pack[0], fields[field]) for field in used)


def _is_clean(snapshot: Snapshot, segment: Segment, field: Field) -> bool:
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
        if len(pack) == 1 and _is_clean(snapshot, pack[0], field):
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
