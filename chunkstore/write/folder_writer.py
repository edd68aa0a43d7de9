"""Writes columns into one folder of `segments/`: their chunks as they fill, and their index at the end."""

from __future__ import annotations

import tempfile
from collections.abc import Iterable, Sequence
from typing import IO, NamedTuple

import numpy as np
from msgspec.structs import replace

from chunkstore.format import names
from chunkstore.format.byte_ranges import Buffer
from chunkstore.format.column_encoder import ColumnEncoder, Shapes
from chunkstore.format.manifest import Field
from chunkstore.format.records import Blob
from chunkstore.format.rows import Ints, RowMap
from chunkstore.format.segment import Column, Layer, Rows
from chunkstore.format.tables import pack_table
from chunkstore.storage.disk import failure
from chunkstore.storage.uploads import Uploader
from chunkstore.write.schema import widen

_MAX_BUFFERED = 128 << 20
"""Unfinished chunks beyond this wait in a temporary file."""
_LOOSE_VALUES, _LOOSE_BYTES = 4096, 1 << 20
_INLINE_RUNS = 4
_INLINE_BLOB, _INLINE_TOTAL = 256 << 10, 8 << 20


class Written(NamedTuple):
    """A finished column. The field's totals are those of this column alone."""

    field: Field
    layers: tuple[Layer, ...]


class ColumnWriter:
    """Takes one field's values for rows in any order. Of two for one row, the later wins."""

    def __init__(self, folder: FolderWriter, slot: int, field: Field) -> None:
        self._folder, self._slot, self.field = folder, slot, field
        self._encoder = ColumnEncoder(field.compression)
        self._buffers: list[Buffer] = []
        self._spilled: list[tuple[int, int]] = []
        self.buffered = self._filled = self._chunks = 0
        self._loose: list[tuple[int, bytes | None, tuple[int, ...] | None]] = []
        self._loose_bytes = 0
        self._log: list[tuple[range | Ints, np.ndarray | None]] = []
        """Rows, with the sizes of the values that they were given, or `None` for a removal."""

    def add_one(self, row: int, data: bytes, shape: tuple[int, ...] | None) -> None:
        self._loose.append((row, data, shape))
        self._loose_bytes += len(data)
        self._folder.account(len(data))
        if len(self._loose) >= _LOOSE_VALUES or self._loose_bytes >= _LOOSE_BYTES:
            self.flush()

    def flush(self) -> None:
        if self._loose:
            last = {item[0]: item for item in self._loose}.values()
            self._folder.account(-self._loose_bytes)
            self._loose, self._loose_bytes = [], 0
            if removed := [row for row, data, _ in last if data is None]:
                self._log.append((np.array(removed), None))
            if len(removed) < len(last):
                rows, values, shapes = zip(*(item for item in last if item[1] is not None), strict=True)
                sizes = np.fromiter(map(len, values), np.int64, len(values))
                self.add(np.array(rows), values, sizes, None if shapes[0] is None else shapes)

    def add(
        self, rows: Ints, data: Buffer | Sequence[Buffer], sizes: Ints, shapes: Shapes | None = None
    ) -> None:
        """`data` is the values joined, or each on its own. It must not change afterwards."""
        self.flush()
        if len(rows):
            if shapes is not None:
                for shape in set(shapes):
                    self.field = widen(self.field, shape, shape)
            self._note(rows, sizes)
            self._write(self._encoder.add(data, sizes, shapes))

    def add_stream(self, row: int, pieces: Iterable[Buffer], shape: tuple[int, ...] | None = None) -> None:
        """One value of any size. If the pieces fail, the value is what came before."""
        self.flush()
        size = 0
        try:
            for piece in pieces:
                size += len(piece)
                self._write(self._encoder.add_piece(piece) if len(piece) else ())
        finally:
            self._encoder.end_values(np.array([size]), None if shape is None else [shape])
            self._note(np.array([row]), np.array([size]))

    def remove(self, row: int) -> None:
        self._loose.append((row, None, None))
        if len(self._loose) >= _LOOSE_VALUES:
            self.flush()

    def _note(self, rows: Ints, sizes: Ints) -> None:
        in_step = (np.diff(rows) == 1).all()
        compact = range(int(rows[0]), int(rows[-1]) + 1) if in_step else rows.astype(np.int32)
        self._log.append((compact, sizes.astype(np.min_scalar_type(int(sizes.max())))))  # type: ignore[arg-type]

    def _write(self, buffers: Iterable[Buffer]) -> None:
        chunk_size, before, stored = self.field.chunk_size, self.buffered, 0
        for buffer in buffers:
            stored += len(buffer)
            while self._filled + len(buffer) >= chunk_size:
                view, room = memoryview(buffer), chunk_size - self._filled
                self._buffers.append(view[:room])
                self._emit()
                buffer = view[room:]
            if len(buffer):
                self._buffers.append(buffer)
                self._filled += len(buffer)
                self.buffered += len(buffer)
        self._folder.nbytes += stored
        self._folder.account(self.buffered - before)

    def _emit(self) -> None:
        parts = [*(self._folder.unspill(*piece) for piece in self._spilled), *self._buffers]
        self._folder.uploader.put(names.chunk_name(self._folder.id, self._slot, self._chunks), parts)
        self._buffers, self._spilled, self._chunks = [], [], self._chunks + 1
        self.buffered = self._filled = 0

    def spill(self) -> int:
        """Move the unfinished chunk out of memory, and return its size."""
        freed, self.buffered = self.buffered, 0
        if freed:
            self._spilled.append((self._folder.spill(self._buffers), freed))
            self._buffers = []
        return freed

    def finish(self, limit: int | None = None) -> Written:
        """Rows from `limit` on are left without their values."""
        self.flush()
        if self._filled:
            self._folder.account(-self.buffered)
            self._emit()
        values, removed, nbytes = self._resolve(limit)
        encoder, field, layers = self._encoder, self.field, []
        if removed.count:
            layers.append(Layer(field.id, self._folder.store_rows(removed), None))
        if values.count:
            table, parts = pack_table(
                encoder.pages(), names.index_name(self._folder.id), self._folder.index_size
            )
            self._folder.add_to_index(parts)
            size = next(iter(encoder.sizes)) if len(encoder.sizes) == 1 else None
            shape = next(iter(encoder.shapes)) if len(encoder.shapes) == 1 else None
            totals = encoder.count, encoder.nbytes, encoder.stored
            column = Column(
                self._folder.id, self._slot, *totals, field.chunk_size, field.compression, table, size, shape
            )
            layers.append(Layer(field.id, self._folder.store_rows(values), column))
        stored = encoder.stored if values.count else 0
        return Written(
            replace(field, length=values.count, nbytes=nbytes, stored_nbytes=stored), tuple(layers)
        )

    def _resolve(self, limit: int | None) -> tuple[RowMap, RowMap, int]:
        """The rows that end up with a value, those that end up removed, and the bytes of those values."""
        nothing, log = RowMap.span(0, 0), self._log
        if all(isinstance(rows, range) and sizes is not None for rows, sizes in log):
            starts, ends = np.array([(rows[0], rows[-1] + 1) for rows, _ in log], np.int64).reshape(-1, 2).T
            if (starts[1:] >= ends[:-1]).all() and (limit is None or not log or ends[-1] <= limit):
                apart = starts[1:] != ends[:-1]
                joined = RowMap(starts[np.r_[True, apart]], ends[np.r_[apart, True]]) if log else nothing
                return joined, nothing, self._encoder.nbytes
        rows = np.concatenate([np.arange(r.start, r.stop) if isinstance(r, range) else r for r, _ in log])
        sizes = np.concatenate([np.full(len(r), -1) if s is None else s.astype(np.int64) for r, s in log])
        entries = (sizes >= 0).cumsum() - 1
        order = rows.argsort(kind="stable")
        order = order[np.r_[rows[order[1:]] != rows[order[:-1]], True]]
        if limit is not None:
            order = order[rows[order] < limit]
        given, removed = order[sizes[order] >= 0], order[sizes[order] < 0]
        return RowMap.of(rows[given], entries[given]), RowMap.of(rows[removed]), int(sizes[given].sum())


class FolderWriter:
    def __init__(self, uploader: Uploader) -> None:
        self.id, self.uploader = names.new_id(), uploader
        self.nbytes = self.index_size = self._buffered = self._blobs = 0
        self._columns: list[ColumnWriter] = []
        self._index: list[bytes] = []
        self._spill_file: IO[bytes] | None = None

    def column(self, field: Field) -> ColumnWriter:
        self._columns.append(ColumnWriter(self, len(self._columns), field))
        return self._columns[-1]

    def account(self, change: int) -> None:
        self._buffered += change
        if change > 0 and self._buffered > _MAX_BUFFERED:
            self._buffered -= _MAX_BUFFERED  # So that the flushes do not come back here.
            for column in self._columns:
                column.flush()
                self._buffered -= column.spill()
            self._buffered += _MAX_BUFFERED

    def spill(self, buffers: Sequence[Buffer]) -> int:
        try:
            self._spill_file = self._spill_file or tempfile.TemporaryFile(prefix="chunkstore-")  # noqa: SIM115
            offset = self._spill_file.seek(0, 2)
            self._spill_file.writelines(buffers)
            self._spill_file.flush()
        except OSError as error:
            raise failure("write a temporary file in", tempfile.gettempdir(), error) from error
        return offset

    def unspill(self, offset: int, size: int) -> bytes:
        assert self._spill_file
        self._spill_file.seek(offset)
        return self._spill_file.read(size)

    def add_to_index(self, parts: Sequence[bytes]) -> None:
        self._index += parts
        self.index_size += sum(map(len, parts))

    def add_blob(self, data: bytes) -> Blob:
        """Small ones share the index object."""
        if len(data) <= _INLINE_BLOB and self.index_size <= _INLINE_TOTAL:
            blob = Blob.of(names.index_name(self.id), data, self.index_size)
            self.add_to_index([data])
            return blob
        blob = Blob.of(names.blob_name(self.id, self._blobs), data)
        self._blobs += 1
        self.uploader.put(blob.name, [data])
        return blob

    def store_rows(self, rows: RowMap) -> Rows:
        if len(rows.starts) <= _INLINE_RUNS:
            return Rows(rows.count, tuple(rows.deltas().tolist()))
        return Rows(rows.count, (), self.add_blob(rows.to_bytes()))

    def finish(self) -> None:
        """Follows the `finish` of each column that is wanted."""
        if self._index:
            self.uploader.put(names.index_name(self.id), self._index)
        self.close()

    def close(self) -> None:
        if self._spill_file:
            self._spill_file.close()
        self._columns, self._index, self._spill_file = [], [], None
