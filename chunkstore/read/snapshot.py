"""One version of a dataset, read in bulk by position."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from chunkstore.codecs.values import unpack_plain
from chunkstore.errors import ChunkstoreError, DatasetNotFoundError, StorageError
from chunkstore.format.imported import Source
from chunkstore.format.key_runs import hash_keys
from chunkstore.format.manifest import (
    KEY_FIELD,
    TARS_IN_PLACE,
    Field,
    Manifest,
)
from chunkstore.format.progress import RowNumbers
from chunkstore.format.records import Blob, damage
from chunkstore.format.rows import Entry, Ints, Position
from chunkstore.format.segment import Tar
from chunkstore.read.catalog import Catalog
from chunkstore.read.columns import ColumnReader
from chunkstore.read.compiled import FORM, LocalReader
from chunkstore.read.fetching import ONE_PASS_MEMORY, Fetcher, as_corruption, corruption
from chunkstore.read.key_index import KeyIndex
from chunkstore.read.mapped import why_field_is_unmapped, why_unmapped
from chunkstore.read.options import DEFAULT, ReadOptions
from chunkstore.read.plans import Plan, Where, read_blob, scatter, together, within
from chunkstore.read.segments import SegmentReader
from chunkstore.read.tar_files import TarFiles
from chunkstore.read.tar_locations import OWN_STORE, TarAccess
from chunkstore.read.typed import convert_all
from chunkstore.read.versions import reopen
from chunkstore.storage.base import Storage
from chunkstore.storage.resolve import place_of

Part = tuple[ColumnReader, Where, Ints]
"""A column, the places that it has values for, and their entries."""
Spread = list[tuple[SegmentReader, Where]]
"""The segments of a batch, each with its places in the batch."""

_PIECE = 8 << 20
_SEGMENTS_SAMPLED = 16


class PlacedShard(NamedTuple):
    """An imported shard, and the positions of those of its samples that are left."""

    source: Source
    positions: range


class Snapshot:
    """Its plans serve every store. On one that is not remote, `local` takes over the reads that it can.

    It owns the fetcher, and nothing that it owns refers back to it. So its files and memory are given back
    as soon as the last reference to it goes. It pickles as a reference to its version.
    """

    def __init__(self, storage: Storage, manifest: Manifest, options: ReadOptions = DEFAULT) -> None:
        self.storage = storage
        self.manifest = manifest
        self.options = options
        self._length = manifest.samples
        self._done: dict[bytes, RowNumbers] = {}
        self._packed_attrs: bytes | Blob = manifest.attrs
        tars = None
        if TARS_IN_PLACE in manifest.reader_features:
            tars = TarFiles(storage, options.tars, manifest.commit)
        self.fetcher = Fetcher(storage, options.cache, options.memory_map, options.memory, tars)
        self.run = self.fetcher.run
        with as_corruption(storage):
            self.catalog = Catalog(manifest, self.fetcher)
        self.key_index = KeyIndex(manifest.runs, self.fetcher)
        self.remote = storage.remote or self._has_remote_tars()
        """Whether values come over a network, so that reads should be large, made ahead and cached."""
        if not self.remote:
            self.fetcher.cache = None
        self.why_unmapped = "its tars are remote" if self.remote else why_unmapped(self.fetcher)
        self.local = None
        if not self.remote:
            may_map = self.why_unmapped is None
            self.local = LocalReader(manifest.schema, self.catalog, self.key_index, self.fetcher, may_map)
        # What the fetcher keeps refers back to it, and would otherwise wait for the cycle collector.
        weakref.finalize(self, self.fetcher.release).atexit = False

    def _has_remote_tars(self) -> bool:
        """The first tar stands for all. A wrong guess makes reads slower, and no less right."""
        if self.fetcher.tars:
            with suppress(ChunkstoreError):
                for reader in islice(self.catalog, _SEGMENTS_SAMPLED):
                    for tar in reader.segment.tars:
                        return self.fetcher.tars.is_remote(tar)
        return False

    def of_version(self, manifest: Manifest) -> Snapshot:
        """Another version of the dataset, read in the same way."""
        return Snapshot(self.storage, manifest, self.options)

    def for_one_pass(self, cached: bool = True, memory: int = ONE_PASS_MEMORY) -> Snapshot:
        """The same version, keeping little of what it has read; without `cached`, nothing on disk either."""
        cache = self.options.cache if cached else None
        return Snapshot(self.storage, self.manifest, replace(self.options, cache=cache, memory=memory))

    def columns_in_tars(self) -> Iterator[tuple[Field, Tar, int]]:
        """Each column that is in a tar: its field, the tar, and its bytes, those of dead values too."""
        fields = {field.id: field for field in self.manifest.schema}
        for reader in self.catalog if self.fetcher.tars else ():
            for layer in reader.segment.layers:
                if layer.column and layer.column.tar and layer.field in fields:
                    yield fields[layer.field], layer.column.tar, layer.column.nbytes

    def maps(self, field: Field) -> bool:
        """Whether the field's values are cut out of mapped files, so that one by one is as quick as any."""
        return self.why_unmapped is None and why_field_is_unmapped(field) is None

    def describe_reading(self) -> str:
        """How the data is read and, where that is not the quickest way, why."""
        if self.remote:
            return "by range requests"
        if self.why_unmapped:
            return f"by plain reads, since {self.why_unmapped}; the reader is {FORM}"
        notes = ["from mapped files"]
        for field in self.manifest.schema:
            cause = why_field_is_unmapped(field)
            if cause:
                notes.append(f"{field.name!r} by plain reads, since {cause}")
        if self.fetcher.tars:
            notes.append("its tars by plain reads, checked each time, since other programs may change them")
        notes.append(f"the reader is {FORM}")
        return "; ".join(notes)

    def __reduce__(self) -> tuple[Any, ...]:
        manifest = self.manifest
        home = place_of(self.storage)
        needs_secrets = self.options.tars.holds_secrets or (home is not None and home[0].holds_secrets)
        spare = manifest if needs_secrets else None
        return _restore, (self.storage, manifest.version, manifest.commit, self.options, spare)

    def __len__(self) -> int:
        return self._length

    @property
    def attrs(self) -> dict[str, Any]:
        """A fresh copy of the user's metadata."""
        packed = self._packed_attrs
        if isinstance(packed, Blob):
            packed = self.run(read_blob, packed)
            self._packed_attrs = packed
        with suppress(ValueError, TypeError):
            attrs = unpack_plain(packed)
            if isinstance(attrs, dict):
                return attrs
        raise corruption(self.storage, damage(self.manifest.name, "holds malformed attrs"))

    def done_by(self, job: bytes) -> RowNumbers:
        """The samples that the job with this fingerprint has overwritten."""
        if job not in self._done:
            self._done[job] = self._read_progress(job)
        return self._done[job]

    def _read_progress(self, job: bytes) -> RowNumbers:
        for record in (own for own in self.manifest.progress if own.job == job):
            packed = self.run(read_blob, record.packed) if isinstance(record.packed, Blob) else record.packed
            with as_corruption(self.storage):
                return RowNumbers.unpack(packed, record.bounds, self.manifest.name)
        return RowNumbers(np.empty(0, np.int64))

    def parts(self, positions: Ints, field: Field, spread: Spread | None = None) -> Plan[list[Part]]:
        """Where the field's values at these positions are. An absent one is in no part."""
        if spread is None:
            spread = yield from self.catalog.split(positions)
        stacks = yield from together(segment.stack(field.id) for segment, _ in spread)
        return [
            (column, within(where, inner), entries)
            for (segment, where), stack in zip(spread, stacks, strict=True)
            for column, inner, entries in stack.split(segment.rows_at(positions[where]))
        ]

    def columns(self, positions: Ints, fields: Sequence[Field], raw: bool = False) -> list[list[Any]]:
        """Each field's values, `None` where absent. With `raw`, their stored bytes, perhaps as views."""
        mapped = [field for field in fields if self.maps(field)]
        planned = [field for field in fields if not self.maps(field)]
        found: dict[Field, list[Any]] = {}
        if mapped and self.local is not None:
            found.update(
                zip(mapped, self.local.columns(positions, self.local.fields(mapped), raw), strict=True)
            )
        if planned:
            found.update(zip(planned, self.run(self.read_columns, positions, planned, raw), strict=True))
        return [found[field] for field in fields]

    def read_columns(self, positions: Ints, fields: Sequence[Field], raw: bool) -> Plan[list[list[Any]]]:
        """`columns`, as a plan."""
        spread = yield from self.catalog.split(positions)
        return (yield from together(self._read_column(positions, field, spread, raw) for field in fields))

    def _read_column(self, positions: Ints, field: Field, spread: Spread, raw: bool) -> Plan[list[Any]]:
        parts = yield from self.parts(positions, field, spread)
        found = yield from together(column.read(entries) for column, _, entries in parts)
        out: list[Any] = [None] * len(positions)
        for (column, where, entries), values in zip(parts, found, strict=True):
            if not raw:
                values = convert_all(field, column, entries, values)
            scatter(out, where, values)
        return out

    def keys(self, positions: Ints) -> list[str]:
        return self.columns(positions, [KEY_FIELD])[0]

    def sizes(self, positions: Ints, fields: Sequence[Field]) -> Ints:
        """A row for each field, with the size of each value, or -1."""
        return self.run(self._read_sizes, positions, fields)

    def _read_sizes(self, positions: Ints, fields: Sequence[Field]) -> Plan[Ints]:
        spread = yield from self.catalog.split(positions)
        found = yield from together(self.parts(positions, field, spread) for field in fields)
        parts = [(row, *part) for row, own in enumerate(found) for part in own]
        sizes = yield from together(column.sizes(entries) for _, column, _, entries in parts)
        out = np.full((len(fields), len(positions)), -1, np.int64)
        for (row, _, where, _), own_sizes in zip(parts, sizes, strict=True):
            out[row, where] = own_sizes
        return out

    def shapes(self, positions: Ints, field: Field) -> list[Any]:
        """The shape of each array, or `None`."""
        out: list[Any] = [None] * len(positions)
        for column, where, entries in self.run(self.parts, positions, field):
            scatter(out, where, self.run(column.shapes, entries))
        return out

    def present(self, positions: Ints, field: Field) -> np.ndarray:
        mask = np.zeros(len(positions), bool)
        for _, where, _ in self.run(self.parts, positions, field):
            mask[where] = True
        return mask

    def entry(self, position: Position, field: Field) -> Plan[tuple[ColumnReader, Entry] | None]:
        """The column and the entry that hold a sample's value."""
        segment = yield from self.catalog.at(position)
        stack = yield from segment.stack(field.id)
        return stack.find(segment.row_at(position))

    def stream(self, position: int, field: Field, start: int = 0, end: int = 1 << 62) -> Iterator[bytes]:
        """The stored bytes of one value, or some of them, in pieces."""
        found = self.run(self.entry, Position(position), field)
        if found is None:
            return
        column, entry = found
        for at in range(start, end, _PIECE):
            piece = self.run(column.read_span, entry, at, min(at + _PIECE, end))
            if not piece:
                return
            yield piece

    def numbers_of(self, positions: Ints) -> Ints:
        """The samples' permanent row numbers."""
        numbers = np.empty(len(positions), np.int64)
        for segment, where in self.run(self.catalog.split, positions):
            numbers[where] = segment.numbers_of(segment.rows_at(positions[where]))
        return numbers

    def positions_of(self, numbers: Ints) -> Ints:
        """The positions of these row numbers; -1 for a sample that is gone."""
        positions = np.full(len(numbers), -1, np.int64)
        for segment, where in self.run(self.catalog.split, numbers, True):
            positions[where] = segment.positions_of(numbers[where])
        return positions

    def candidates(self, keys: Sequence[bytes]) -> tuple[Ints, Ints]:
        """Pairs of a place among `keys` and the position of a sample whose id has that key's hash."""
        places, numbers = self.run(self.key_index.candidates, hash_keys(keys, len(keys)))
        positions = self.positions_of(numbers)
        order = np.lexsort((positions, places))
        order = order[positions[order] >= 0]
        return places[order], positions[order]

    def sources(self) -> Iterator[PlacedShard]:
        for segment in self.catalog:
            for source in self.run(segment.sources):
                yield PlacedShard(source, segment.positions_between(source.start, source.start + source.rows))

    def source_names(self, positions: Ints) -> list[str | None]:
        """The name of the shard that each sample came from."""
        out: list[str | None] = [None] * len(positions)
        for segment, where in self.run(self.catalog.split, positions):
            sources = self.run(segment.sources)
            if sources:
                numbers = segment.numbers_of(segment.rows_at(positions[where]))
                scatter(out, where, _names_at(sources, numbers - segment.segment.base))
        return out


def uncached(storage: Storage, manifest: Manifest, tars: TarAccess = OWN_STORE) -> Snapshot:
    """A version that is read once, from the store itself, with no file mapped."""
    return Snapshot(storage, manifest, ReadOptions(memory_map=False, memory=ONE_PASS_MEMORY, tars=tars))


def _names_at(sources: list[Source], numbers: Ints) -> Iterator[str | None]:
    """The name of the source that has each of these row numbers, which count from the segment's base."""
    owners = np.searchsorted([source.start for source in sources], numbers, "right") - 1
    for owner, number in zip(owners.tolist(), numbers.tolist(), strict=True):
        source = sources[owner]
        yield source.name if source.start <= number < source.start + source.rows else None


def _restore(
    storage: Storage, version: int, commit: bytes, options: ReadOptions, spare: Manifest | None
) -> Snapshot:
    try:
        manifest = reopen(storage, version, commit, options.cache)
    except (StorageError, DatasetNotFoundError):
        if spare is None:
            raise
        # A checkpoint that holds a dataset must load where its credentials are not known. A read will fail.
        manifest = spare
    return Snapshot(storage, manifest, options)
