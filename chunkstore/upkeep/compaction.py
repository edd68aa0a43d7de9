"""Rewrites small and changed segments. Samples keep their positions and their row numbers."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from dataclasses import replace as replace_source

import numpy as np
from msgspec.structs import replace

from chunkstore.commit.conflicts import conflict
from chunkstore.commit.paging import regroup
from chunkstore.commit.transaction import check_fence, check_lineage, check_writable, transact
from chunkstore.display.text import counted, size_text
from chunkstore.errors import ConflictError
from chunkstore.format.key_runs import Run, hash_keys
from chunkstore.format.limits import MAX_SEGMENT_SPAN
from chunkstore.format.manifest import KEY_FIELD, Field, Manifest
from chunkstore.format.rows import Ints, RowMap
from chunkstore.format.segment import Layer, Segment
from chunkstore.format.sources import Source, encode_sources
from chunkstore.progress import track
from chunkstore.read.batches import cut_batches, read_ahead
from chunkstore.read.fetching import ONE_PASS_MEMORY
from chunkstore.read.key_index import MemoryRun
from chunkstore.read.plans import read_blob
from chunkstore.read.segments import SegmentReader
from chunkstore.read.snapshot import Snapshot
from chunkstore.read.versions import open_newest
from chunkstore.storage.resolve import Options, Url
from chunkstore.storage.uploads import Uploader, delete_quietly
from chunkstore.write import key_building
from chunkstore.write.folder_writer import ColumnWriter, FolderWriter
from chunkstore.write.schema import add_totals
from chunkstore.write.segment_writer import SEGMENT_BYTES, SEGMENT_ROWS

_LARGE_BYTES, _LARGE_ROWS = SEGMENT_BYTES // 8, SEGMENT_ROWS // 8
"""A segment this large is never joined to others, so that its unchanged columns need no rewriting."""
_STREAMED = 32 << 20
_KEYS_AT_ONCE = 1 << 20


@dataclass(frozen=True, kw_only=True)
class CompactReport:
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
    snapshot = Snapshot(storage, base, memory=ONE_PASS_MEMORY)
    packs = list(_plan(snapshot))
    if not packs and len(base.runs) <= 1:
        return CompactReport(
            version=base.version, changed=False, segments_rewritten=0, segments_written=0, bytes_written=0
        )
    check_writable(storage, single_writer)
    total = sum(_stored(segment) for pack in packs for segment in pack)
    with Uploader(storage) as uploader, track("compact", total, progress) as bar:
        rewritten = [_Rewrite(snapshot, uploader, pack, bar.advance).run() for pack in packs]
        runs = _index_keys(snapshot, range(len(snapshot)), uploader)
    old = {segment.base: segment for pack in packs for segment in pack}
    made = [new for new in rewritten if new]
    changed: dict[int, Segment | None] = dict.fromkeys(old) | {new.base: new for new in made}
    growth = _stored_by_field(made)
    growth.subtract(_stored_by_field(list(old.values())))

    def build(parent: Manifest | None, stub: Manifest, own: Uploader) -> Manifest:
        current = Snapshot(storage, check_lineage(storage, base, parent), memory=ONE_PASS_MEMORY)
        check_fence(storage, parent, base.version, uploader.names)
        for segment in old.values() if current.manifest.version != base.version else ():
            reader = current.run(current.catalog.covering, segment.base)
            if reader is None or reader.segment != segment:
                raise conflict(current, "changed samples that were being compacted")
        later = (
            sum(r.segment.live for r in current.catalog if r.segment.base >= base.next_row)
            if stub.next_row > base.next_row
            else 0
        )
        return replace(
            stub,
            groups=regroup(current, own, changed, ()),
            runs=runs + _index_keys(current, range(len(current) - later, len(current)), own),
            schema=tuple(add_totals(field, 0, 0, growth[field.id]) for field in stub.schema),
        )

    try:
        manifest = transact(storage, "compact", b"", build)
    except ConflictError:
        uploader.discard()
        raise
    assert manifest
    written = sum(c.stored for s in made for layer in s.layers if (c := layer.column) and c.folder == s.id)
    return CompactReport(
        version=manifest.version,
        changed=True,
        segments_rewritten=len(old),
        segments_written=len(made),
        bytes_written=written,
    )


def _stored_by_field(segments: Sequence[Segment]) -> Counter[int]:
    sizes: Counter[int] = Counter()
    for segment in segments:
        for layer in segment.layers:
            sizes[layer.field] += layer.column.stored if layer.column else 0
    return sizes


def _stored(segment: Segment) -> int:
    return _stored_by_field([segment]).total()


def _clean_layer(segment: Segment, field: Field) -> Layer | None:
    """The field's only layer, if its column holds just what is live."""
    layers = [layer for layer in segment.layers if layer.field == field.id]
    column = layers[0].column if len(layers) == 1 and not segment.deleted else None
    if column and column.count == layers[0].rows.count and column.compression == field.compression:
        return layers[0]
    return None


def _plan(snapshot: Snapshot) -> Iterator[list[Segment]]:
    """The runs of consecutive segments that each become one."""
    fields = {field.id: field for field in (KEY_FIELD, *snapshot.manifest.schema)}

    def needs_work(pack: list[Segment]) -> bool:
        layers = pack[0].layers if pack else ()
        return len(pack) > 1 or any(
            x.field not in fields or not _clean_layer(pack[0], fields[x.field]) for x in layers
        )

    pack: list[Segment] = []
    size = rows = 0
    for reader in snapshot.catalog:
        segment = reader.segment
        own = _stored(segment) * segment.live // max(segment.rows, 1)
        large = own >= _LARGE_BYTES or segment.live >= _LARGE_ROWS
        too_wide = pack and segment.base + segment.span - pack[0].base > MAX_SEGMENT_SPAN
        if large or too_wide or size + own > SEGMENT_BYTES or rows + segment.live > SEGMENT_ROWS:
            yield from [pack] if needs_work(pack) else ()
            pack, size, rows = [], 0, 0
        pack.append(segment)
        size, rows = size + (SEGMENT_BYTES + 1 if large else own), rows + segment.live
    yield from [pack] if needs_work(pack) else ()


class _Rewrite:
    def __init__(
        self, snapshot: Snapshot, uploader: Uploader, pack: list[Segment], advance: Callable[[int], None]
    ):
        self._snapshot, self._folder, self._advance = snapshot, FolderWriter(uploader), advance
        self._readers: list[SegmentReader] = [snapshot.run(snapshot.catalog.covering, s.base) for s in pack]  # type: ignore[misc]
        self._base, self._span = pack[0].base, pack[-1].base + pack[-1].span - pack[0].base
        self._positions = range(self._readers[0].start, self._readers[-1].start + pack[-1].live)

    def run(self) -> Segment | None:
        folder, readers, manifest = self._folder, self._readers, self._snapshot.manifest
        used = {layer.field for reader in readers for layer in reader.segment.layers}
        layers: list[Layer] = []
        for field in (replace(KEY_FIELD, chunk_size=manifest.chunk_size), *manifest.schema):
            if len(readers) == 1 and (layer := _clean_layer(readers[0].segment, field)):
                layers.append(layer)
                self._advance(layer.column.stored if layer.column else 0)
            elif field.id in used:
                layers += self._copy(field).finish().layers
        sources = [source for reader in readers for source in self._sources(reader)]
        if not sources and not self._positions:
            return None
        numbers = RowMap.of(np.concatenate([r.numbers_of(r.live_rows()) for r in readers]) - self._base)
        gaps = folder.store_rows(numbers) if numbers.count < self._span else None
        listed = folder.add_blob(encode_sources(sources)) if sources else None
        folder.finish()
        version = readers[0].segment.version
        return Segment(
            folder.id, self._base, self._span, numbers.count, version, tuple(layers), None, gaps, listed
        )

    def _copy(self, field: Field) -> ColumnWriter:
        snapshot, column, first = self._snapshot, self._folder.column(field), self._positions.start

        def read(positions: Ints) -> tuple[Ints, Ints, list[bytes] | None, list | None]:
            sizes = snapshot.sizes(positions, [field])[0]
            positions, sizes = positions[sizes >= 0], sizes[sizes >= 0]
            values = None if sizes.sum() > _STREAMED else snapshot.columns(positions, [field], raw=True)[0]
            return (
                positions,
                sizes,
                values,
                snapshot.shapes(positions, field) if field.kind == "array" else None,
            )

        batches = cut_batches(snapshot, self._positions, [field])
        for positions, sizes, values, shapes in read_ahead(read, batches, snapshot.storage.remote):
            if values is None:
                position = int(positions[0])
                column.add_stream(
                    position - first, snapshot.stream(position, field), shapes[0] if shapes else None
                )
            else:
                column.add(positions - first, values, sizes, shapes)
            self._advance(int(sizes.sum()))
        return column

    def _sources(self, reader: SegmentReader) -> Iterator[Source]:
        run = self._snapshot.run
        for source in run(reader.sources):
            residue = None
            # A residue has its members' names, so it goes with the first of them that is deleted.
            if (
                source.residue
                and len(reader.positions_between(source.start, source.start + source.rows)) == source.rows
            ):
                residue = tuple(self._folder.add_blob(run(read_blob, blob)) for blob in source.residue)
            yield replace_source(
                source, start=source.start + reader.segment.base - self._base, residue=residue
            )


def _index_keys(snapshot: Snapshot, positions: range, uploader: Uploader) -> tuple[Run, ...]:
    """One run for these samples, built from their ids, so that nothing is left of deleted ones."""
    storage, runs = snapshot.storage, []
    for start in range(0, len(positions), _KEYS_AT_ONCE):
        own = positions[start : start + _KEYS_AT_ONCE]
        batches = cut_batches(snapshot, own, [KEY_FIELD])
        hashes = np.concatenate(
            [hash_keys(snapshot.columns(b, [KEY_FIELD], raw=True)[0], len(b)) for b in batches]
        )
        numbers = snapshot.numbers_of(np.arange(own.start, own.stop))
        base = int(numbers[0])
        runs.append(
            key_building.merge_runs(
                storage, [MemoryRun(base, int(numbers[-1]) + 1 - base, hashes, numbers - base)]
            )
        )
    if not runs:
        return ()
    run = key_building.merge_runs(storage, runs)
    delete_quietly(storage, key_building.objects_of(runs) if len(runs) > 1 else [])
    uploader.names += run.objects
    return (run,)
