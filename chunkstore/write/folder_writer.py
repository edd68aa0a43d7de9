"""Writes columns into one folder of `segments/`: their chunks as they fill, and their index at the end."""

from __future__ import annotations

import tempfile
from collections.abc import Iterable, Sequence
from itertools import count
from typing import IO, NamedTuple, TypeVar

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
from chunkstore.storage import disk
from chunkstore.storage.uploads import Uploader
from chunkstore.write import thresholds
from chunkstore.write.schema import Shape, widen

T = TypeVar("T")


class FinishedColumn(NamedTuple):
    """At most two layers: the removals, and the values. The field's totals are those of these alone."""

    field: Field
    layers: tuple[Layer, ...]


class RowLog:
    """The rows that a column's entries were given to, and the rows that lost their value, in order."""

    def __init__(self) -> None:
        self._steps: list[tuple[range | Ints, np.ndarray | None]] = []
        """Rows, with the sizes of their values, or `None` for a removal."""

    def give(self, rows: Ints, sizes: Ints) -> None:
        narrow_sizes = sizes.astype(np.min_scalar_type(int(sizes.max())))
        if (np.diff(rows) == 1).all():
            self._steps.append((range(int(rows[0]), int(rows[-1]) + 1), narrow_sizes))
        else:
            self._steps.append((rows.astype(np.int32), narrow_sizes))

    def remove(self, rows: Ints) -> None:
        self._steps.append((rows, None))

    def outcome(self, limit: int | None) -> tuple[RowMap, RowMap, int]:
        """Below `limit`: the rows that end up with a value, those that end up removed, and the bytes."""
        in_order = self._rows_if_in_order(limit)
        if in_order is not None:
            nbytes = sum(int(sizes.sum(dtype=np.int64)) for _, sizes in self._steps if sizes is not None)
            return in_order, RowMap.span(0, 0), nbytes
        rows, sizes = self._spelled_out()
        entries = (sizes >= 0).cumsum() - 1
        order = rows.argsort(kind="stable")
        is_last_for_row = np.append(rows[order[1:]] != rows[order[:-1]], True)
        winners = order[is_last_for_row]
        if limit is not None:
            winners = winners[rows[winners] < limit]
        given = winners[sizes[winners] >= 0]
        removed = winners[sizes[winners] < 0]
        return RowMap.of(rows[given], entries[given]), RowMap.of(rows[removed]), int(sizes[given].sum())

    def _rows_if_in_order(self, limit: int | None) -> RowMap | None:
        """The usual case, in which rows only increase, takes no work for each row."""
        if not self._steps:
            return RowMap.span(0, 0)
        spans = [rows for rows, _ in self._steps if isinstance(rows, range)]
        if len(spans) < len(self._steps):
            return None
        starts = np.array([span.start for span in spans], np.int64)
        ends = np.array([span.stop for span in spans], np.int64)
        if (starts[1:] < ends[:-1]).any() or (limit is not None and ends[-1] > limit):
            return None
        apart = starts[1:] != ends[:-1]
        return RowMap(starts[np.append(True, apart)], ends[np.append(apart, True)])

    def _spelled_out(self) -> tuple[Ints, Ints]:
        """Each row of each step, with its value's size, or -1."""
        all_rows = []
        all_sizes = []
        for rows, sizes in self._steps:
            all_rows.append(np.arange(rows.start, rows.stop) if isinstance(rows, range) else rows)
            all_sizes.append(np.full(len(rows), -1) if sizes is None else sizes.astype(np.int64))
        return np.concatenate(all_rows), np.concatenate(all_sizes)


class ColumnWriter:
    """Takes one field's values for rows in any order. Of two for one row, the later wins."""

    def __init__(self, folder: FolderWriter, slot: int, field: Field) -> None:
        self.field = field
        self._folder = folder
        self._slot = slot
        self._encoder = ColumnEncoder(field.compression)
        self._log = RowLog()
        self._queue: list[tuple[int, bytes | None, Shape | None]] = []
        """What came one row at a time, and is not encoded yet. `None` is a removal."""
        self._queued_bytes = 0
        self._finished_chunks = 0
        self._spilled: list[tuple[int, int]] = []
        self._buffers: list[Buffer] = []
        """With `_spilled` before it, the unfinished chunk."""
        self._chunk_bytes = 0
        self._buffered_bytes = 0

    def add_one(self, row: int, data: bytes, shape: Shape | None) -> None:
        self._queue.append((row, data, shape))
        self._queued_bytes += len(data)
        self._folder.account(len(data))
        if len(self._queue) >= thresholds.QUEUED_VALUES or self._queued_bytes >= thresholds.QUEUED_BYTES:
            self.flush()

    def remove(self, row: int) -> None:
        self._queue.append((row, None, None))
        if len(self._queue) >= thresholds.QUEUED_VALUES:
            self.flush()

    def flush(self) -> None:
        if not self._queue:
            return
        latest = {item[0]: item for item in self._queue}.values()
        self._folder.account(-self._queued_bytes)
        self._queue = []
        self._queued_bytes = 0
        removed = [row for row, data, _ in latest if data is None]
        given = [item for item in latest if item[1] is not None]
        if removed:
            self._log.remove(np.array(removed))
        if given:
            rows, values, shapes = zip(*given, strict=True)
            sizes = np.fromiter(map(len, values), np.int64, len(values))
            self.add(np.array(rows), values, sizes, None if shapes[0] is None else shapes)

    def add(
        self, rows: Ints, data: Buffer | Sequence[Buffer], sizes: Ints, shapes: Shapes | None = None
    ) -> None:
        """`data` is the values joined, or each on its own. It must not change afterwards."""
        self.flush()
        if not len(rows):
            return
        for shape in set(shapes or ()):
            self.field = widen(self.field, shape, shape)
        self._log.give(rows, sizes)
        self._write(self._encoder.add(data, sizes, shapes))

    def add_stream(self, row: int, pieces: Iterable[Buffer], shape: Shape | None = None) -> None:
        """One value of any size. If the pieces fail, the value is what came before."""
        self.flush()
        self.field = widen(self.field, shape, shape)
        size = 0
        try:
            for piece in filter(len, pieces):
                size += len(piece)
                self._write(self._encoder.add_piece(piece))
        finally:
            self._encoder.end_values(np.array([size]), None if shape is None else [shape])
            self._log.give(np.array([row]), np.array([size]))

    def _write(self, buffers: Iterable[Buffer]) -> None:
        chunk_size = self.field.chunk_size
        buffered_before = self._buffered_bytes
        for buffer in buffers:
            self._folder.nbytes += len(buffer)
            while self._chunk_bytes + len(buffer) >= chunk_size:
                room = chunk_size - self._chunk_bytes
                whole = memoryview(buffer)
                self._buffers.append(whole[:room])
                self._finish_chunk()
                buffer = whole[room:]
            if len(buffer):
                self._buffers.append(buffer)
                self._chunk_bytes += len(buffer)
                self._buffered_bytes += len(buffer)
        self._folder.account(self._buffered_bytes - buffered_before)

    def _finish_chunk(self) -> None:
        spilled = [self._folder.unspill(offset, size) for offset, size in self._spilled]
        name = names.chunk_name(self._folder.id, self._slot, self._finished_chunks)
        self._folder.uploader.put(name, [*spilled, *self._buffers])
        self._finished_chunks += 1
        self._spilled = []
        self._buffers = []
        self._chunk_bytes = 0
        self._buffered_bytes = 0

    def spill(self) -> None:
        """Move the unfinished chunk out of memory."""
        self.flush()
        if self._buffered_bytes:
            self._spilled.append((self._folder.spill(self._buffers), self._buffered_bytes))
            self._folder.account(-self._buffered_bytes)
            self._buffers = []
            self._buffered_bytes = 0

    def finish(self, limit: int | None = None) -> FinishedColumn:
        """Rows from `limit` on are left without their values."""
        self.flush()
        if self._chunk_bytes:
            self._folder.account(-self._buffered_bytes)
            self._finish_chunk()
        given, removed, nbytes = self._log.outcome(limit)
        layers = []
        stored = 0
        if removed.count:
            layers.append(Layer(self.field.id, self._folder.store_rows(removed), None))
        if given.count:
            column = self._store_index_map()
            layers.append(Layer(self.field.id, self._folder.store_rows(given), column))
            stored = column.stored
        field = replace(self.field, length=given.count, nbytes=nbytes, stored_nbytes=stored)
        return FinishedColumn(field, tuple(layers))

    def _store_index_map(self) -> Column:
        encoder = self._encoder
        table, parts = pack_table(encoder.pages(), names.index_name(self._folder.id), self._folder.index_size)
        self._folder.add_to_index(parts)
        return Column(
            folder=self._folder.id,
            slot=self._slot,
            count=encoder.count,
            nbytes=encoder.nbytes,
            stored=encoder.stored,
            chunk_size=self.field.chunk_size,
            compression=self.field.compression,
            index=table,
            size=_only(encoder.sizes),
            shape=_only(encoder.shapes),
        )


def _only(items: set[T]) -> T | None:
    return next(iter(items)) if len(items) == 1 else None


class FolderWriter:
    """Bounds the memory of its columns together. Its objects belong to whoever owns the uploader."""

    def __init__(self, uploader: Uploader) -> None:
        self.id = names.new_id()
        self.uploader = uploader
        self.nbytes = 0
        """The bytes that its columns have stored, or left in tars, so far."""
        self.index_size = 0
        self._slots = count()
        self._columns: list[ColumnWriter] = []
        self._index: list[bytes] = []
        self._blob_count = 0
        self._buffered = 0
        self._is_spilling = False
        self._spill_file: IO[bytes] | None = None

    def new_slot(self) -> int:
        return next(self._slots)

    def column(self, field: Field) -> ColumnWriter:
        column = ColumnWriter(self, self.new_slot(), field)
        self._columns.append(column)
        return column

    def account(self, change: int) -> None:
        """Note a change in the bytes that the columns hold in memory."""
        self._buffered += change
        if change > 0 and self._buffered > thresholds.BUFFERED_BYTES and not self._is_spilling:
            self._is_spilling = True
            for column in self._columns:
                column.spill()
            self._is_spilling = False

    def spill(self, buffers: Sequence[Buffer]) -> int:
        """Keep the bytes in a temporary file, and return their offset there."""
        try:
            if self._spill_file is None:
                # Unbuffered, so that a forked child that closes it moves no offset that it shares.
                self._spill_file = tempfile.TemporaryFile(buffering=0, prefix="chunkstore-")  # noqa: SIM115
            offset = self._spill_file.seek(0, 2)
            disk.write_all(self._spill_file.fileno(), buffers)
        except OSError as error:
            raise disk.failure("write a temporary file in", tempfile.gettempdir(), error) from error
        return offset

    def unspill(self, offset: int, size: int) -> bytes:
        assert self._spill_file
        return disk.read_at(self._spill_file.fileno(), offset, size)

    def add_to_index(self, parts: Sequence[bytes]) -> None:
        self._index += parts
        self.index_size += sum(map(len, parts))

    def add_blob(self, data: bytes) -> Blob:
        """Small ones share the index object."""
        if len(data) <= thresholds.INLINE_BLOB and self.index_size <= thresholds.INLINE_BLOBS:
            blob = Blob.of(names.index_name(self.id), data, self.index_size)
            self.add_to_index([data])
            return blob
        blob = Blob.of(names.blob_name(self.id, self._blob_count), data)
        self._blob_count += 1
        self.uploader.put(blob.name, [data])
        return blob

    def store_rows(self, rows: RowMap) -> Rows:
        if len(rows.starts) <= thresholds.INLINE_ROW_RUNS:
            return Rows(rows.count, tuple(rows.deltas().tolist()))
        return Rows(rows.count, (), self.add_blob(rows.to_bytes()))

    def finish(self) -> None:
        """Follows the `finish` of each column that is wanted."""
        if self._index:
            self.uploader.put(names.index_name(self.id), self._index)
        self.close()

    def close(self) -> None:
        """Free its memory and its temporary file."""
        if self._spill_file:
            self._spill_file.close()
        self._spill_file = None
        self._columns = []
        self._index = []
