"""Takes a table in any of its forms, and gives its columns in the form that a writer takes."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from chunkstore.codecs.extensions import FORMATS, split_extension
from chunkstore.codecs.kinds import is_text, type_of_field
from chunkstore.errors import SchemaError
from chunkstore.format.manifest import KEY, Field
from chunkstore.read.by_id import is_frame, is_pandas, labels_of
from chunkstore.storage.resolve import Options
from chunkstore.tables.extra import names_files
from chunkstore.tables.files import Choose, TableFiles, check_unique_names, parquet_batches
from chunkstore.write.staging import Staging

_ROWS_AT_ONCE = 1 << 16
_BYTES_AT_ONCE = 16 << 20
_PYTHON_NUMBERS = (pa.int64(), pa.float64(), pa.bool_())


def extend_from(staging: Staging, table: Any) -> None:
    """Append every row. If it stops after some of them, the staging is torn."""
    appended = staging.pending.appended
    try:
        for batch in _batches_of(table, lambda name: holds_text(staging, name)):
            check_unique_names(batch.schema.names)
            step = min(max(_BYTES_AT_ONCE * len(batch) // (_size_of(batch) + 1), 1), _ROWS_AT_ONCE)
            for start in range(0, len(batch), step):
                arrays = zip(batch.schema.names, batch.slice(start, step).columns, strict=True)
                staging.extend(
                    {name: to_values(name, own, staging.field_named(name)) for name, own in arrays}
                )
    except BaseException:
        staging.is_torn |= staging.pending.appended > appended
        raise


def _size_of(batch: pa.RecordBatch) -> int:
    try:
        return batch.nbytes
    except pa.ArrowTypeError:
        # Older pyarrow cannot measure the string views that Polars gives.
        return batch.get_total_buffer_size()


def holds_text(staging: Staging, name: str) -> bool:
    """Whether a column of this name is text, even if all its cells look like numbers."""
    field = staging.field_named(name)
    if field:
        return is_text(field)
    return name == KEY or FORMATS.get(split_extension(name)[1]) == "text"


def _batches_of(table: Any, is_text: Callable[[str], bool]) -> Iterator[pa.RecordBatch]:
    if names_files(table):
        return TableFiles(table).batches(is_text)
    if isinstance(table, pyarrow.parquet.ParquetFile):
        return parquet_batches(table)
    return iter(_reader_of(table))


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
        "A table is an Arrow stream, a frame, or a path to Parquet, CSV or JSON Lines; "
        f"not a {type(table).__name__}."
    )


def read_table(table: Any, choose: Choose, is_text: Callable[[str], bool], options: Options) -> pa.Table:
    """The chosen columns of all the rows."""
    if names_files(table):
        return TableFiles(table, options).read(choose, is_text)
    if isinstance(table, pyarrow.parquet.ParquetFile):
        return table.read(choose(table.schema_arrow.names))
    if is_pandas(table):
        return _table_of_frame(table if is_frame(table) else table.to_frame(), choose)
    reader = _reader_of(pa.table(table) if isinstance(table, dict) else table)
    names = choose(reader.schema.names)
    return pa.Table.from_batches(
        (batch.select(names) for batch in reader), reader.schema.empty_table().select(names).schema
    )


def _table_of_frame(frame: Any, choose: Choose) -> pa.Table:
    columns = dict(frame.items())
    check_unique_names(frame.columns)
    if frame.index.name is not None:
        columns.setdefault(frame.index.name, frame.index)
    elif labels_of(frame) is not None:
        columns.setdefault(KEY, frame.index)
    arrays = {}
    for name in choose(list(columns)):
        if not isinstance(name, str):
            raise SchemaError(f"A column's name must be a str, not {name!r}. Rename it.")
        try:
            arrays[name] = pa.array(columns[name], from_pandas=True)
        except (pa.ArrowException, OverflowError) as error:
            raise SchemaError(f"Column {name!r} has no one type: {error}. Use update_many.") from None
    return pa.table(arrays)


def to_values(name: str, array: pa.Array, field: Field | None) -> Any:
    """A list or a NumPy array with the column's values, for the field if there is one already."""
    if isinstance(array.type, pa.FixedShapeTensorType) and len(array) and not array.null_count:
        return array.to_numpy_ndarray()
    array = _plain(name, array)
    kind = array.type
    if array.null_count == len(array):
        return [None] * len(array)
    if _is_number(kind):
        return _numbers(array, as_python=kind in _PYTHON_NUMBERS and not (field and field.dtype))
    if _is_list(kind) and _holds_arrays(name, kind, field):
        return _arrays(name, array)
    if _is_json_file(name, array, field):
        array = array.cast(pa.large_binary())
    try:
        return array.to_pylist(maps_as_pydicts="strict")
    except KeyError as error:
        raise SchemaError(f"Column {name!r} has a map that no dict can hold: {error}") from None


def _plain(name: str, array: pa.Array) -> pa.Array:
    """Without dictionaries and extension types, and with the types that no field has as text."""
    if isinstance(array, pa.ExtensionArray):
        array = array.storage
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    if pa.types.is_string_view(array.type):
        array = array.cast(pa.large_string())
    storable = _storable_type(array.type)
    if storable == array.type:
        return array
    warnings.warn(f"Column {name!r} has times or decimals, which are stored as text.", stacklevel=2)
    return array.cast(storable)


def _storable_type(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_temporal(kind) or pa.types.is_decimal(kind):
        return pa.string()
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_storable_type(field.type)) for field in kind])
    if _is_list(kind) and _storable_type(kind.value_type) != kind.value_type:
        return pa.large_list(_storable_type(kind.value_type))
    return kind


def _is_number(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)


def _is_list(kind: pa.DataType) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def _numbers(array: pa.Array, as_python: bool) -> Any:
    """Those of Python's own widths make fields of plain numbers, and the others keep their dtypes."""
    numbers = array.drop_null().to_numpy(zero_copy_only=False)
    return _with_gaps(numbers.tolist() if as_python else numbers, array)


def _with_gaps(values: Any, array: pa.Array) -> Any:
    """The values that are not null, with `None` where the array has a null."""
    if not array.null_count:
        return values
    rest = iter(values)
    return [next(rest) if is_valid else None for is_valid in array.is_valid().to_pylist()]


def _holds_arrays(name: str, kind: pa.DataType, field: Field | None) -> bool:
    """It goes by types and not by values, so that all the batches of a stream agree."""
    may_be_ragged = False
    kind = kind.value_type
    while _is_list(kind):
        may_be_ragged |= not pa.types.is_fixed_size_list(kind)
        kind = kind.value_type
    if not _is_number(kind):
        return False
    if field and not type_of_field(field).is_bytes:
        return type_of_field(field).has_shapes
    form = FORMATS.get(split_extension(name)[1])
    return form == "npy" or (form not in ("json", "msgpack") and not may_be_ragged)


def _arrays(name: str, lists: pa.Array) -> Any:
    present = lists.drop_null()
    whole = _as_one_array(name, present)
    if whole is not None:
        return _with_gaps(whole, lists)
    arrays = [_as_one_array(name, item.values) for item in present]
    if any(array is None for array in arrays):
        raise SchemaError(f"Column {name!r} has lists of uneven lengths in one value, so that is no array.")
    return _with_gaps(arrays, lists)


def _as_one_array(name: str, items: pa.Array) -> np.ndarray | None:
    """`None` unless the lists of each depth have one length."""
    shape = [len(items)]
    while True:
        if items.null_count:
            raise SchemaError(f"Column {name!r} has a null inside a list of numbers. Fill it in, or drop it.")
        if not _is_list(items.type):
            return items.to_numpy(zero_copy_only=False).reshape(shape)
        lengths = pc.unique(pc.list_value_length(items)).to_pylist()
        if len(lengths) > 1:
            return None
        shape.append(lengths[0] if lengths else getattr(items.type, "list_size", 0))
        items = items.flatten()


def _is_json_file(name: str, array: pa.Array, field: Field | None) -> bool:
    """Text in a column named `json` is a file's content. Taken for a string, it would be encoded twice."""
    is_string = pa.types.is_string(array.type) or pa.types.is_large_string(array.type)
    is_typed = field and not type_of_field(field).is_bytes
    if not is_string or FORMATS.get(split_extension(name)[1]) != "json" or is_typed:
        return False
    return pc.all(pc.match_substring_regex(array, r"^\s*[\[{]")).as_py()
