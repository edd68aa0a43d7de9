"""The tables that people keep in files: Parquet, CSV and JSON Lines."""

from __future__ import annotations

import csv
import io
import json
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import IO, Any

import fsspec
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from chunkstore.errors import ChunkstoreError, SchemaError, UsageError
from chunkstore.storage import paths
from chunkstore.storage.base import Sink, publishing
from chunkstore.storage.grant import Grant
from chunkstore.storage.listing import InputFile, Lister, walk
from chunkstore.storage.resolve import Options
from chunkstore.tables.settling import Settled

Choose = Callable[[list[str]], list[str]]
"""From the names of a table's columns to those that are to be read."""

_FORMATS = {
    "parquet": "Parquet",
    "pq": "Parquet",
    "csv": "CSV",
    "tsv": "CSV",
    "jsonl": "JSON Lines",
    "ndjson": "JSON Lines",
    "json": "JSON Lines",
}
_BATCH_BYTES = 16 << 20
_WHOLE = r"^[+-]?(0|[1-9][0-9]*)$"
_NUMBER = r"(?i)^[+-]?(((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)(e[+-]?[0-9]{1,3})?|inf|infinity|nan)$"
_LONG_WHOLE = r"^[+-]?[0-9]{16,}$"
_LIKE_A_NUMBER = r"^[-+−($€£ ]*[0-9][0-9.,'\x{a0}\x{202f} ]*[-%)€ ]*$"  # noqa: RUF001
_GROUPED_BY_POINTS = r"^[+-]?[0-9]{1,3}(\.[0-9]{3})*$"
_PADDED = r"^0[0-9]+$"
_NO_VALUE = pa.array(["", "NA", "N/A", "#N/A", "n/a", "NULL", "null", "None"])


class TableFiles:
    """The files that paths, URLs, folders or patterns name, in order. All have one format."""

    def __init__(self, given: Any, options: Options = None) -> None:
        self._files = _TableLister(Grant(options)).find(given)
        self.label = self._files[0].label + (" and the others" if len(self._files) > 1 else "")
        formats = {_format_of(file.url) for file in self._files}
        if None in formats or len(formats) > 1:
            raise UsageError(
                f"{self.label} must name files of one kind, that end in .parquet, .csv, .tsv or .jsonl."
            )
        (self.format,) = formats

    def read(self, choose: Choose, is_text: Callable[[str], bool]) -> pa.Table:
        """All the rows. The columns of a CSV for which `is_text` holds stay text, whatever they look like."""
        if self.format == "JSON Lines":
            return _table_of_records(list(chain.from_iterable(self._each(_read_records))), choose, is_text)
        read = _read_csv if self.format == "CSV" else _read_parquet
        tables = list(self._each(lambda file: read(file, choose)))
        try:
            table = pa.concat_tables(tables, promote_options="permissive")
        except pa.ArrowException as error:
            raise SchemaError(f"The files of {self.label} disagree: {error}.") from None
        if self.format == "Parquet":
            return table
        columns = dict(zip(table.column_names, table.columns, strict=True))
        open_names = [name for name in columns if not is_text(name)]
        has_decimal_commas = any(_has_decimal_commas(columns[name]) for name in open_names)
        for name in open_names:
            columns[name] = _typed(name, columns[name], has_decimal_commas)
        return pa.table(columns)

    def batches(self, is_text: Callable[[str], bool]) -> Iterator[pa.RecordBatch]:
        """Only Parquet streams. The types of the others depend on all their rows."""
        if self.format != "Parquet":
            yield from self.read(list, is_text).to_batches()
            return
        for file in self._files:
            with self._opened(file) as stream:
                yield from parquet_batches(pyarrow.parquet.ParquetFile(stream))

    def _each(self, read: Callable[[IO[bytes]], Any]) -> Iterator[Any]:
        for file in self._files:
            with self._opened(file) as stream:
                yield read(stream)

    @contextmanager
    def _opened(self, file: InputFile) -> Iterator[IO[bytes]]:
        name = file.label
        try:
            with fsspec.open(file.url, compression="infer", expand=False, **file.place.options) as stream:
                yield stream
        except ChunkstoreError:
            raise
        except UnicodeError:
            raise SchemaError(f"{name} is not UTF-8. Save it as UTF-8.") from None
        except (ValueError, EOFError, csv.Error, pa.ArrowException) as error:
            remedy = " Save it as UTF-8." if "UTF8" in str(error) else ""
            raise SchemaError(
                f"Cannot read {name} as {self.format}: {str(error).rstrip('.')}.{remedy}"
            ) from None


class _TableLister(Lister[InputFile]):
    file_type = InputFile
    noun = "table"

    def of_folder(self, folder: str, entries: dict[str, bool]) -> list[InputFile]:
        found = walk(self.children, folder, lambda name: name.startswith((".", "_")))
        inside = [paths.join(folder, *steps) for steps, is_folder in found if not is_folder]
        tables = sorted(filter(_format_of, inside), key=paths.natural)
        # Beside its Parquet, a download's folder often has statistics in JSON.
        return self.look([url for url in tables if _format_of(url) == "Parquet"] or tables)

    def of_glob(self, pattern: str, urls: list[str]) -> list[InputFile]:
        return self.look(urls)

    def missing(self, label: str, more: str = "") -> Exception:
        return FileNotFoundError(f"There is no table at {label}. Check the path.{more}")

    def unmatched(self, pattern: str) -> Exception:
        return self.missing(pattern)


def _format_of(path: str) -> str | None:
    name = path.partition("?")[0].lower()
    if fsspec.utils.infer_compression(name):
        name = name.rpartition(".")[0]
    return _FORMATS.get(name.rpartition(".")[2])


def parquet_batches(file: pyarrow.parquet.ParquetFile) -> Iterator[pa.RecordBatch]:
    """A row group at a time, in batches that suit the size of its rows."""
    for group in range(file.num_row_groups):
        facts = file.metadata.row_group(group)
        rows = max(_BATCH_BYTES * facts.num_rows // max(facts.total_byte_size, 1), 1)
        yield from file.iter_batches(min(rows, 1 << 16), row_groups=[group])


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


def _read_parquet(stream: IO[bytes], choose: Choose) -> pa.Table:
    file = pyarrow.parquet.ParquetFile(stream)
    return file.read(choose(file.schema_arrow.names))


def _read_records(stream: IO[bytes]) -> list[dict[str, Any]]:
    records = []
    for number, line in enumerate(stream, 1):
        text = line.decode("utf-8-sig")
        if not text.strip():
            continue
        try:
            record = json.loads(text)
        except (json.JSONDecodeError, RecursionError):
            record = None
        if not isinstance(record, dict):
            raise ValueError(
                f"line {number:,} is not one whole JSON object: {text.strip()!r:.60}. Write one to a line, "
                "and nothing else"
            )
        records.append(record)
    return records


def _table_of_records(
    records: list[dict[str, Any]], choose: Choose, is_text: Callable[[str], bool]
) -> pa.Table:
    """pyarrow's own reader would make timestamps of text, and round large integers."""
    columns = {}
    for name in choose(list(dict.fromkeys(chain.from_iterable(records)))):
        values = [record.get(name) for record in records]
        if is_text(name) and str in map(type, values):
            # As JSON text, the strings would get quotes, and match no id.
            values = [str(value) if type(value) is int else value for value in values]
        settled = Settled()
        columns[name] = settled.add_and_convert(values)
        if settled.json_text_paths():
            warnings.warn(
                f"No one type holds the values of column {name!r}, so some are JSON text.", stacklevel=2
            )
    return pa.table(columns)


def _read_csv(stream: IO[bytes], choose: Choose) -> pa.Table:
    """Every cell as text, and an empty one as null."""
    data = stream.read()
    header = next((line for line in data[: 1 << 20].splitlines() if line.strip()), b"").decode("utf-8-sig")
    if "\0" in header:
        raise UnicodeError
    delimiter = max(",\t;|", key=header.count)
    titles = next(csv.reader([header], delimiter=delimiter), [])
    table = pyarrow.csv.read_csv(
        pa.BufferReader(data),
        pyarrow.csv.ReadOptions(use_threads=False),
        pyarrow.csv.ParseOptions(delimiter=delimiter, newlines_in_values=True, invalid_row_handler=_bad_row),
        pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys(titles, pa.string()), null_values=[""], strings_can_be_null=True
        ),
    )
    table = table.rename_columns([title.strip() for title in table.column_names])
    has_value = pa.repeat(False, len(table))
    for cells in table.columns:
        has_value = pc.or_(has_value, cells.is_valid())
    # A column with no title is the row numbers of pandas, or a spreadsheet's margin.
    return table.filter(has_value).select(choose(list(filter(None, table.column_names))))


def _bad_row(row: pyarrow.csv.InvalidRow) -> str:
    return "error" if row.text.strip() else "skip"


def _has_decimal_commas(cells: pa.ChunkedArray) -> bool:
    if not pc.any(pc.match_substring(cells, ",")).as_py():
        return False
    return _all_match(cells, r"^ *[+-]?[0-9.]+(,[0-9]+)? *$")


def _typed(name: str, cells: pa.ChunkedArray, has_decimal_commas: bool) -> pa.ChunkedArray:
    """Numbers or booleans if all the cells plainly are that, and else the text. So `007` stays text."""
    trimmed = pc.utf8_trim_whitespace(cells)
    values = pc.if_else(pc.is_in(trimmed, _NO_VALUE), None, trimmed)
    if values.null_count == len(values):
        return cells
    if _all_match(values, "(?i)^(true|false)$"):
        return pc.equal(pc.utf8_lower(values), "true")
    if _all_match(values, _WHOLE):
        try:
            return pc.utf8_ltrim(values, "+").cast(pa.int64())
        except pa.ArrowInvalid:
            return cells
    if has_decimal_commas and _all_match(values, _GROUPED_BY_POINTS):
        warnings.warn(
            f"Column {name!r} stays text: the table has decimal commas, so its points may mark thousands. "
            "Write numbers like 1234.5.",
            stacklevel=2,
        )
        return cells
    if _all_match(values, _NUMBER) and not _count_matches(values, _LONG_WHOLE):
        numbers = values.cast(pa.float64())
        # A hash such as `12e345` only looks like a number.
        overflows = pc.and_(pc.is_inf(numbers), pc.match_substring_regex(values, "[0-9]"))
        return cells if pc.any(overflows).as_py() else numbers
    _warn_of_unclear_numbers(name, values)
    return cells


def _warn_of_unclear_numbers(name: str, values: pa.ChunkedArray) -> None:
    """`1,234` or `5%` among numbers would make text of the whole column, and `score > 0.5` a puzzle."""
    count = len(values) - values.null_count
    if _count_matches(values, _PADDED) or 2 * _count_matches(values, _LIKE_A_NUMBER) < count:
        return
    odd = values.filter(pc.invert(pc.match_substring_regex(values, _NUMBER)))
    if len(odd):
        warnings.warn(
            f"Column {name!r} stays text, because {odd[0].as_py()!r:.60} is not a plain number. If it is to "
            "hold numbers, write them like 1234.5.",
            stacklevel=2,
        )


def _count_matches(values: pa.ChunkedArray, pattern: str) -> int:
    return pc.sum(pc.match_substring_regex(values, pattern)).as_py() or 0


def _all_match(values: pa.ChunkedArray, pattern: str) -> bool:
    return _count_matches(values, pattern) == len(values) - values.null_count


def check_unique_names(names: Collection[str]) -> None:
    seen = set()
    for name in names:
        if name in seen:
            raise SchemaError(f"The table has two columns named {name!r}. Rename one.")
        seen.add(name)
