"""Reads Parquet and Arrow files, and the tables that a program holds."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from types import NoneType
from typing import Any

import msgpack
import pyarrow as pa
import pyarrow.parquet as pq

from chunkstore.errors import ChunkstoreError, SchemaError
from chunkstore.read.by_id import index_columns, is_frame, is_pandas
from chunkstore.storage.listing import InputFile
from chunkstore.tables.inputs import streams
from chunkstore.tables.inputs.arrow_cells import Features, features_of, names_in, row_batches
from chunkstore.tables.inputs.cells import BATCH_BYTES, PlainCells, RowBatch, TableDamage, check_unique_names
from chunkstore.tables.inputs.json_rows import Wants

_MOST_ROWS = 1 << 14
"""A row group's size does not show what its dictionaries expand to."""
_DATASET_ROWS = 256
_HELD = "The table"


@contextmanager
def _blaming(where: str, form: str) -> Iterator[None]:
    try:
        yield
    except (ChunkstoreError, MemoryError):
        raise
    except (pa.ArrowException, OSError, UnicodeError) as error:
        if getattr(error, "errno", None):
            raise
        cause = str(error).strip().rstrip(".")
        raise TableDamage(f"Cannot read {where} as {form}: {cause}. Download or write it again.") from None


@contextmanager
def _opened(file: InputFile, is_compressed: bool) -> Iterator[Any]:
    if not file.place.scheme and not is_compressed:
        with pa.OSFile(file.url) as local:  # It is read without Python's lock.
            yield local
        return
    with streams.open_seekable(file, is_compressed) as stream:
        yield stream


@contextmanager
def _parquet(file: InputFile, is_compressed: bool = False) -> Iterator[pq.ParquetFile]:
    with _opened(file, is_compressed) as stream:
        try:
            with _blaming(file.label, "Parquet"):
                # Without a buffer, each column of a row group would be read whole.
                buffer = 8 << 20 if file.place.scheme else 1 << 20
                parquet = pq.ParquetFile(
                    stream,
                    buffer_size=buffer,
                    pre_buffer=False,
                    page_checksum_verification=True,
                    # As nanoseconds, Spark's times outside the years 1678 to 2261 would wrap around.
                    coerce_int96_timestamp_unit="us",
                )
        except TableDamage as damage:
            stream.seek(0)
            raise streams.not_text(stream.read(256).replace(b"\0", b"?"), file.label) or damage from None
        yield parquet


def row_groups(file: InputFile) -> list[tuple[int, int]]:
    """The rows and the stored bytes of each."""
    with _parquet(file) as parquet:
        groups = map(parquet.metadata.row_group, range(parquet.num_row_groups))
        return [(group.num_rows, _stored_size(group)) for group in groups]


def _stored_size(group: pq.RowGroupMetaData) -> int:
    return sum(group.column(number).total_compressed_size for number in range(group.num_columns))


def read_parquet(
    file: InputFile, is_compressed: bool, groups: range | None, wants: Wants, advance: streams.Advance
) -> Iterator[RowBatch]:
    with _parquet(file, is_compressed) as parquet:
        yield from _parquet_batches(parquet, file.label, groups, wants, advance)


def _parquet_batches(
    parquet: pq.ParquetFile, label: str, groups: range | None, wants: Wants, advance: streams.Advance
) -> Iterator[RowBatch]:
    schema = parquet.schema_arrow
    features = features_of(schema)
    columns = [stored for stored, name in names_in(schema).items() if wants(name)]
    check_unique_names([name for name in schema.names if name in columns], label)
    ranges = {name: own for name, own in _named_ranges(parquet).items() if wants(name)}
    groups = groups or range(parquet.num_row_groups)
    row = sum(parquet.metadata.row_group(number).num_rows for number in range(groups.start))
    if not parquet.metadata.num_rows:
        yield from row_batches(_empty(schema), label, 0, features, wants)
    for number in groups:
        group = parquet.metadata.row_group(number)
        rows = min(max(BATCH_BYTES * group.num_rows // max(group.total_byte_size, 1), 1), _MOST_ROWS)
        with _blaming(f"row group {number} of {label}", "Parquet"):
            for batch in parquet.iter_batches(rows, [number], columns, use_threads=False):
                for name, numbers in ranges.items():
                    batch = batch.append_column(name, pa.array(numbers[row : row + len(batch)], pa.int64()))
                yield from row_batches(batch, label, row, features, wants)
                row += len(batch)
                advance(_stored_size(group) * len(batch) // group.num_rows)


def _named_ranges(parquet: pq.ParquetFile) -> dict[str, range]:
    """pandas saves an index such as the ids 10, 11, 12 as a range in its metadata, and not as a column."""
    schema = parquet.schema_arrow
    with suppress(KeyError, TypeError, ValueError):
        (index,) = schema.pandas_metadata["index_columns"]
        numbers = range(index["start"], index["stop"], index["step"])
        is_named = isinstance(index["name"], str) and index["name"] not in schema.names
        if is_named and len(numbers) == parquet.metadata.num_rows:
            return {index["name"]: numbers}
    return {}


def read_arrow(
    file: InputFile, is_compressed: bool, wants: Wants, advance: streams.Advance
) -> Iterator[RowBatch]:
    with _opened(file, is_compressed) as stream, _blaming(file.label, "Arrow"):
        head = stream.read(256)
        stream.seek(0)
        if not head.startswith((b"ARROW1", b"\xff\xff\xff\xff")) and (
            damage := streams.not_text(head, file.label)
        ):
            raise damage
        if head.startswith(b"ARROW1"):
            reader = pa.ipc.open_file(stream)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            reader = batches = pa.ipc.open_stream(stream)
        for batch in _numbered(map(_validated, batches), file.label, 0, features_of(reader.schema), wants):
            advance(batch.nbytes)
            yield batch


def _validated(batch: pa.RecordBatch) -> pa.RecordBatch:
    """An Arrow file's offsets are used as they are, so damaged ones would lead outside its buffers."""
    batch.validate(full=True)
    return batch


def _numbered(
    batches: Iterable[pa.RecordBatch], label: str, row: int, features: Features, wants: Wants
) -> Iterator[RowBatch]:
    for batch in batches:
        yield from row_batches(batch, label, row, features, wants)
        row += len(batch)


def read_dataset(dataset: Any, label: str, rows: range | None, wants: Wants) -> Iterator[RowBatch]:
    """A `datasets.Dataset` in its own order, with the files that it only names."""
    from datasets.table import embed_table_storage

    if rows is not None:
        dataset = dataset.select(rows, keep_in_memory=True)
    features = dataset.features.to_dict() if dataset.features else {}
    tables = dataset.with_format("arrow").iter(_DATASET_ROWS)
    batches = (
        batch for table in tables for batch in embed_table_storage(table).combine_chunks().to_batches()
    )
    return _numbered(batches, label, rows.start if rows else 0, features, wants)


def read_held(table: Any, wants: Wants) -> Iterator[RowBatch]:
    """A frame, a dict of columns, or any Arrow stream."""
    if isinstance(table, pq.ParquetFile):
        return _parquet_batches(table, _HELD, None, wants, lambda count: None)
    if hasattr(table, "with_format") and hasattr(table, "features"):
        return read_dataset(table, _HELD, None, wants)
    if is_pandas(table):
        frame = table if is_frame(table) else table.to_frame()
        check_unique_names(frame.columns, _HELD)
        table = index_columns(frame) | dict(frame.items())
    if isinstance(table, dict):
        return _read_columns(table, wants)
    reader = _reader_of(table)
    batches = chain([_empty(reader.schema)], reader)
    return _numbered(batches, _HELD, 0, features_of(reader.schema), wants)


def _empty(schema: pa.Schema) -> pa.RecordBatch:
    """A table with no rows still tells its columns."""
    return pa.RecordBatch.from_arrays([pa.nulls(0, own.type) for own in schema], schema=schema)


def _reader_of(table: Any) -> pa.RecordBatchReader:
    if isinstance(table, pa.RecordBatchReader):
        return table
    # Read in Python, a dataset's errors keep their types.
    if hasattr(table, "field_names") and hasattr(table, "to_arrow"):
        return table.to_arrow()
    if hasattr(table, "__arrow_c_stream__"):
        return pa.RecordBatchReader.from_stream(table)
    if hasattr(table, "scanner"):
        return table.scanner().to_reader()
    raise SchemaError(
        "A table is an Arrow stream, a frame, a datasets.Dataset, or a path to Parquet, CSV or JSON Lines; "
        f"not a {type(table).__name__}."
    )


def _read_columns(columns: dict[str, Any], wants: Wants) -> Iterator[RowBatch]:
    arrays = {}
    documents = {}
    for name in filter(wants, columns):
        if not isinstance(name, str):
            raise SchemaError(f"A column's name must be a str, not {name!r}. Rename it.")
        column = columns[name]
        if items := _documents_in(column):
            documents[name] = items
            column = pa.nulls(len(items))
        try:
            is_arrow = isinstance(column, pa.Array | pa.ChunkedArray)
            arrays[name] = column if is_arrow else pa.array(column)
        except (pa.ArrowException, OverflowError) as error:
            raise SchemaError(f"Column {name!r} has no one type: {error}. Use update_many.") from None
    for batch in read_held(pa.table(arrays), wants):
        for name, items in documents.items():
            batch.columns[name] = PlainCells([items[number] for number in batch.numbers.tolist()])
        yield batch


def _documents_in(column: Any) -> list[Any] | None:
    """Its plain dicts and lists, if it has no others. Arrow would pad their keys and make floats of ints."""
    if not isinstance(column, list) and str(getattr(column, "dtype", "")) != "object":
        return None
    items = [None if isinstance(item, float) and item != item else item for item in column]
    types = set(map(type, items)) - {NoneType}
    are_files = any(type(item) is dict and item.keys() == {"bytes", "path"} for item in items)
    if types and types <= {dict, list} and not are_files:
        with suppress(TypeError, ValueError, OverflowError):
            msgpack.packb(items, strict_types=True)
            return items
    return None
