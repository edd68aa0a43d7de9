"""One version of a dataset, read in bulk by position."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from chunkstore.codecs.values import unpack_plain
from chunkstore.format.key_runs import hash_keys
from chunkstore.format.manifest import KEY_FIELD, Field, Manifest
from chunkstore.format.records import Blob, Damage, damage
from chunkstore.format.rows import Ints
from chunkstore.format.sources import Source
from chunkstore.read.catalog import Catalog
from chunkstore.read.columns import ColumnReader
from chunkstore.read.fetching import INDEX_MEMORY, ONE_PASS_MEMORY, Fetcher, corruption
from chunkstore.read.key_index import KeyIndex
from chunkstore.read.plans import Plan, Where, read_blob, scatter, together, within
from chunkstore.read.segments import SegmentReader
from chunkstore.read.typed import convert_all
from chunkstore.read.versions import reopen
from chunkstore.storage.base import Storage
from chunkstore.storage.cache import DiskCache

Part = tuple[ColumnReader, Where, Ints]
"""A column, the places that it has values for, and their entries."""
Spread = list[tuple[SegmentReader, Where]]

_PIECE = 8 << 20


class PlacedShard(NamedTuple):
    """An imported shard, and the positions of those of its samples that are left."""

    source: Source
    positions: range


class Snapshot:
    """It pickles as a reference to its version."""

    def __init__(
        self,
        storage: Storage,
        manifest: Manifest,
        cache: DiskCache | None = None,
        memory_map: bool = True,
        memory: int = INDEX_MEMORY,
    ) -> None:
        self.storage, self.manifest = storage, manifest
        self.cache, self.memory_map, self._memory = cache, memory_map, memory
        self.fetcher = Fetcher(storage, cache, memory_map, memory)
        self.run = self.fetcher.run
        try:
            self.catalog = Catalog(manifest, self.fetcher)
        except Damage as error:
            raise corruption(storage, error) from None
        self.key_index = KeyIndex(manifest.runs, self.fetcher)

    def for_one_pass(self) -> Snapshot:
        """The same version, keeping little of what it has read."""
        return Snapshot(self.storage, self.manifest, self.cache, self.memory_map, ONE_PASS_MEMORY)

    def __reduce__(self) -> tuple[Any, ...]:
        manifest = self.manifest
        return _restore, (
            self.storage,
            manifest.version,
            manifest.commit,
            self.cache,
            self.memory_map,
            self._memory,
        )

    def __len__(self) -> int:
        return self.manifest.samples

    @cached_property
    def _packed_attrs(self) -> bytes:
        stored = self.manifest.attrs
        return self.run(read_blob, stored) if isinstance(stored, Blob) else stored

    @property
    def attrs(self) -> dict[str, Any]:
        """A fresh copy of the user's metadata."""
        data = self._packed_attrs
        try:
            if isinstance(attrs := unpack_plain(data), dict):
                return attrs
        except (ValueError, TypeError):
            pass
        raise corruption(self.storage, damage(self.manifest.name, "holds malformed attrs"))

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
        return self.run(self.read_columns, positions, fields, raw)

    def read_columns(self, positions: Ints, fields: Sequence[Field], raw: bool) -> Plan[list[list[Any]]]:
        spread = yield from self.catalog.split(positions)
        return (yield from together(self._read_column(positions, field, spread, raw) for field in fields))

    def _read_column(self, positions: Ints, field: Field, spread: Spread, raw: bool) -> Plan[list[Any]]:
        parts = yield from self.parts(positions, field, spread)
        found = yield from together(column.read(entries, raw) for column, _, entries in parts)
        out: list[Any] = [None] * len(positions)
        for (column, where, entries), values in zip(parts, found, strict=True):
            scatter(out, where, values if raw else convert_all(field, column, entries, values))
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

    def entry(self, position: int, field: Field) -> Plan[tuple[ColumnReader, int] | None]:
        segment = yield from self.catalog.at(position)
        rank = position - segment.start
        return (yield from segment.stack(field.id)).find(segment.kept.row_at(rank) if segment.kept else rank)

    def stream(self, position: int, field: Field, start: int = 0, end: int = 1 << 62) -> Iterator[bytes]:
        """The stored bytes of one value, or some of them, in pieces."""
        if found := self.run(self.entry, position, field):
            column, entry = found
            for at in range(start, end, _PIECE):
                if not (piece := self.run(column.read_span, entry, at, min(at + _PIECE, end))):
                    break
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
            if sources := self.run(segment.sources):
                numbers = segment.numbers_of(segment.rows_at(positions[where])) - segment.segment.base
                owners = np.searchsorted([source.start for source in sources], numbers, "right") - 1
                found = zip((sources[owner] for owner in owners.tolist()), numbers.tolist(), strict=True)
                scatter(out, where, [s.name if s.start <= n < s.start + s.rows else None for s, n in found])
        return out


def _restore(
    storage: Storage, version: int, commit: bytes, cache: DiskCache | None, memory_map: bool, memory: int
) -> Snapshot:
    return Snapshot(storage, reopen(storage, version, commit, cache), cache, memory_map, memory)
