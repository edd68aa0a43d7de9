"""Writes Parquet to any store."""

from __future__ import annotations

import io
from collections.abc import Callable, Iterable
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from chunkstore.storage.base import Sink, publishing


def write_parquet(batches: pa.RecordBatchReader, sink: Sink) -> int:
    """Returns the number of rows. The file gets its name only once it is whole."""
    with publishing(sink):
        return write_row_groups(([batch] for batch in batches), batches.schema, sink.write)


def write_row_groups(
    groups: Iterable[list[pa.RecordBatch]],
    schema: pa.Schema,
    write: Callable[[list[bytes]], None],
    **options: Any,
) -> int:
    """Give `write` the bytes of a file, a row group at a time. Returns the number of rows."""
    count = 0
    file = _Collected()
    with pq.ParquetWriter(file, schema, write_page_checksum=True, **options) as writer:
        for batches in groups:
            rows = sum(map(len, batches))
            writer.write_table(pa.Table.from_batches(batches, schema), row_group_size=max(rows, 1))
            write(file.take())
            count += rows
    write(file.take())
    return count


class _Collected(io.RawIOBase):
    """Keeps what pyarrow writes, so that a store's errors never have to pass through it."""

    def __init__(self) -> None:
        self._parts: list[bytes] = []

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._parts.append(bytes(data))
        return len(data)

    def take(self) -> list[bytes]:
        parts = self._parts
        self._parts = []
        return parts
