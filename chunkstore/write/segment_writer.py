"""Writes one new segment. The result is a draft, which belongs to no version until it is committed."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from chunkstore.codecs.values import ValueType
from chunkstore.format.key_runs import Hashes, Run, hash_keys
from chunkstore.format.manifest import KEY_FIELD, Field
from chunkstore.format.records import Record
from chunkstore.format.rows import Ints
from chunkstore.format.segment import Rows, Segment
from chunkstore.format.sources import Source, encode_sources
from chunkstore.read.key_index import Entries, MemoryRun
from chunkstore.storage.uploads import Uploader
from chunkstore.write.folder_writer import ColumnWriter, FolderWriter
from chunkstore.write.key_building import merge_runs
from chunkstore.write.layout import Layout
from chunkstore.write.schema import check_field_count, check_field_name

SEGMENT_BYTES = 1 << 30
SEGMENT_ROWS = 1 << 22
_LOOSE_KEYS = 4096


class Draft(Record, frozen=True):
    """Its row numbers start at 0, and its layers name its own `fields`, by ids of its own."""

    segment: Segment
    fields: tuple[Field, ...]
    run: Run | None
    hashes: bytes
    """The hash of each id, where they are too few to be worth a run."""

    @property
    def entries(self) -> Entries:
        hashes = np.frombuffer(self.hashes, "<u8").astype(np.uint64)
        return self.run or MemoryRun(0, self.segment.span, hashes, np.arange(len(hashes)))


def new_field(number: int, name: str, kind: ValueType, layout: Layout) -> Field:
    return Field(number, check_field_name(name), *kind, *layout.settings(name))


class SegmentWriter:
    def __init__(self, uploader: Uploader, layout: Layout) -> None:
        self.folder, self._layout = FolderWriter(uploader), layout
        self.rows = 0
        self.sources: list[Source] = []
        self._keys = self.folder.column(
            replace(KEY_FIELD, chunk_size=layout.chunk_size or layout.default_chunk_size)
        )
        self._hashes: list[Hashes] = []
        self._loose_keys: list[bytes] = []
        self._columns: dict[int, ColumnWriter] = {}
        self._byte_fields: dict[str, Field] = {}

    @property
    def is_full(self) -> bool:
        return self.rows >= SEGMENT_ROWS or self.folder.nbytes >= SEGMENT_BYTES

    def column(self, field: Field) -> ColumnWriter:
        if (column := self._columns.get(field.id)) is None:
            column = self._columns[field.id] = self.folder.column(field)
        return column

    def byte_column(self, name: str) -> ColumnWriter:
        """For a caller that has only bytes, and so no fields of its own."""
        if (field := self._byte_fields.get(name)) is None:
            check_field_count(len(self._byte_fields) + 1, name)
            field = new_field(len(self._byte_fields) + 1, name, ValueType("bytes"), self._layout)
            self._byte_fields[name] = field
        return self.column(field)

    def add_key(self, key: bytes) -> int:
        """Start a row, and return it."""
        self._loose_keys.append(key)
        self.rows += 1
        if len(self._loose_keys) >= _LOOSE_KEYS:
            self._flush_keys()
        return self.rows - 1

    def add_keys(self, keys: Sequence[bytes]) -> Ints:
        self._loose_keys += keys
        self.rows += len(keys)
        self._flush_keys()
        return np.arange(self.rows - len(keys), self.rows)

    def _flush_keys(self) -> None:
        keys, self._loose_keys = self._loose_keys, []
        self._hashes.append(hash_keys(keys, len(keys)))
        sizes = np.fromiter(map(len, keys), np.int64, len(keys))
        self._keys.add(np.arange(self.rows - len(keys), self.rows), b"".join(keys), sizes)

    def finish(self, rows: int | None = None) -> Draft:
        """With `rows`, the later ones are left out.

        The draft is durable once the uploader has been waited for.
        """
        self._flush_keys()
        rows = self.rows if rows is None else rows
        keys, *columns = (column.finish(rows) for column in (self._keys, *self._columns.values()))
        sources = self.folder.add_blob(encode_sources(self.sources)) if self.sources else None
        self.folder.finish()
        layers = tuple(layer for column in (keys, *columns) for layer in column.layers)
        segment = Segment(
            self.folder.id, 0, rows or 1, rows, 0, layers, None, None if rows else Rows(0), sources
        )
        fields = tuple(column.field for column in columns if column.layers)
        hashes = np.concatenate(self._hashes)[:rows]
        if rows <= _LOOSE_KEYS:
            return Draft(segment, fields, None, hashes.astype("<u8").tobytes())
        uploader = self.folder.uploader
        run = merge_runs(uploader.storage, [MemoryRun(0, rows, hashes, np.arange(rows))])
        uploader.names += run.objects
        return Draft(segment, fields, run, b"")
