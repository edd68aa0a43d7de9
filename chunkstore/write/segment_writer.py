"""Writes one new segment. The result is a draft, which belongs to no version until it is committed."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from chunkstore.codecs.kinds import BYTES, FieldType
from chunkstore.format.imported import Source, encode_sources
from chunkstore.format.key_runs import Hashes, Run, hash_keys
from chunkstore.format.manifest import KEY_FIELD, Field
from chunkstore.format.records import Record
from chunkstore.format.rows import Ints
from chunkstore.format.segment import Rows, Segment, Tar
from chunkstore.read.key_index import Entries, MemoryRun
from chunkstore.storage.uploads import Uploader
from chunkstore.write import thresholds
from chunkstore.write.folder_writer import ColumnWriter, FolderWriter
from chunkstore.write.in_place import TarColumnWriter
from chunkstore.write.key_merging import merge_runs
from chunkstore.write.layout import Layout
from chunkstore.write.schema import check_field_count, check_field_name


class Draft(Record, frozen=True):
    """Its row numbers start at 0, and its layers name its own `fields`, by ids of its own."""

    segment: Segment
    fields: tuple[Field, ...]
    """One for each column, with its totals. A field that has several columns is there several times."""
    run: Run | None
    hashes: bytes
    """The hash of each id, where they are too few to be worth a run."""

    @property
    def entries(self) -> Entries:
        if self.run:
            return self.run
        hashes = np.frombuffer(self.hashes, "<u8").astype(np.uint64)
        return MemoryRun(0, self.segment.span, hashes, np.arange(len(hashes)))


def new_field(number: int, name: str, kind: FieldType, layout: Layout) -> Field:
    kind = kind.under_name(name)
    return Field(
        number, check_field_name(name), kind.kind, kind.dtype, *layout.settings(name), media=kind.media
    )


class SegmentWriter:
    """Each id starts a row, which the columns then give values. Its objects go through the uploader."""

    def __init__(self, uploader: Uploader, layout: Layout) -> None:
        self.folder = FolderWriter(uploader)
        self.rows = 0
        self.sources: list[Source] = []
        self._layout = layout
        chunk_size = layout.chunk_size or layout.default.chunk_size
        self._keys = self.folder.column(replace(KEY_FIELD, chunk_size=chunk_size))
        self._hashes: list[Hashes] = []
        self._queued_keys: list[bytes] = []
        self._columns: dict[int, ColumnWriter] = {}
        self._tar_columns: list[TarColumnWriter] = []
        self._named_fields: dict[str, Field] = {}

    @property
    def is_full(self) -> bool:
        return (
            self.rows >= thresholds.SEGMENT_ROWS
            or self.folder.nbytes >= thresholds.SEGMENT_BYTES
            or len(self._tar_columns) >= thresholds.TAR_COLUMNS
        )

    def column(self, field: Field) -> ColumnWriter:
        column = self._columns.get(field.id)
        if column is None:
            column = self._columns[field.id] = self.folder.column(field)
        return column

    def named_column(self, name: str, kind: FieldType = BYTES) -> ColumnWriter:
        """For a caller that numbers no fields of its own."""
        return self.column(self._named_field(name, kind))

    def tar_column(self, name: str, tar: Tar) -> TarColumnWriter:
        """A new column of bytes that stay in the tar. No other column may give the field the same rows."""
        column = TarColumnWriter(self.folder, self._named_field(name, BYTES), tar)
        self._tar_columns.append(column)
        return column

    def _named_field(self, name: str, kind: FieldType) -> Field:
        if name not in self._named_fields:
            number = len(self._named_fields) + 1
            check_field_count(number, name)
            self._named_fields[name] = new_field(number, name, kind, self._layout)
        return self._named_fields[name]

    def add_key(self, key: bytes) -> int:
        """Start a row, and return it."""
        self._queued_keys.append(key)
        self.rows += 1
        if len(self._queued_keys) >= thresholds.QUEUED_VALUES:
            self._flush_keys()
        return self.rows - 1

    def add_keys(self, keys: Sequence[bytes]) -> Ints:
        self._queued_keys += keys
        self.rows += len(keys)
        self._flush_keys()
        return np.arange(self.rows - len(keys), self.rows)

    def _flush_keys(self) -> None:
        keys = self._queued_keys
        self._queued_keys = []
        self._hashes.append(hash_keys(keys, len(keys)))
        sizes = np.fromiter(map(len, keys), np.int64, len(keys))
        self._keys.add(np.arange(self.rows - len(keys), self.rows), b"".join(keys), sizes)

    def finish(self, rows: int | None = None) -> Draft:
        """With `rows`, the later ones are left out. It is durable once the uploader has been waited for."""
        self._flush_keys()
        if rows is None:
            rows = self.rows
        keys = self._keys.finish(rows)
        columns = [column.finish(rows) for column in self._columns.values()]
        columns += [column.finish(rows) for column in self._tar_columns]
        sources = self.folder.add_blob(encode_sources(self.sources)) if self.sources else None
        self.folder.finish()
        layers = tuple(layer for column in (keys, *columns) for layer in column.layers)
        # A segment with no rows still takes one row number, so that no two have the same base.
        segment = Segment(
            id=self.folder.id,
            base=0,
            span=max(rows, 1),
            rows=rows,
            version=0,
            layers=layers,
            numbers=None if rows else Rows(0),
            sources=sources,
        )
        if self._tar_columns:
            columns.sort(key=lambda column: column.field.id)
        fields = tuple(column.field for column in columns if column.layers)
        hashes = np.concatenate(self._hashes)[:rows]
        if rows <= thresholds.DRAFT_KEYS:
            return Draft(segment, fields, None, hashes.astype("<u8").tobytes())
        run = merge_runs(self.folder.uploader, [MemoryRun(0, rows, hashes, np.arange(rows))])
        return Draft(segment, fields, run, b"")
