"""Writes the result of a query as Parquet."""

from __future__ import annotations

import io
from typing import Any

import pyarrow as pa
import pyarrow.parquet

from chunkstore.storage.base import Sink, publishing


def write_parquet(batches: pa.RecordBatchReader, sink: Sink) -> int:
    """Returns the number of rows. The file gets its name only once it is whole."""
    count = 0
    with publishing(sink), pyarrow.parquet.ParquetWriter(_SinkFile(sink), batches.schema) as writer:
        for batch in batches:
            writer.write(batch)
            count += len(batch)
    return count


class _SinkFile(io.RawIOBase):
    def __init__(self, sink: Sink) -> None:
        self._sink = sink

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._sink.write([bytes(data)])
        return len(data)
