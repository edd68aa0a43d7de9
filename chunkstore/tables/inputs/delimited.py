"""Reads CSV and other delimited text.

Python's reader cuts the cells, since pyarrow's takes a stray quote without a word and tells no line.
"""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import chain, islice

import numpy as np

from chunkstore.errors import SchemaError
from chunkstore.storage.listing import InputFile
from chunkstore.tables.inputs import streams
from chunkstore.tables.inputs.cells import (
    BATCH_BYTES,
    BATCH_ROWS,
    Cells,
    RowBatch,
    TableDamage,
    check_unique_names,
)
from chunkstore.tables.inputs.json_rows import Wants
from chunkstore.tables.inputs.options import TextOptions
from chunkstore.tables.inputs.text_cells import EITHER_MARK, USUAL_MARK, TextCells, show_decimal_commas
from chunkstore.tables.inputs.titles import ROW_NUMBER, check_are_titles, names_of_columns

_DELIMITERS = ",\t;|"
_ALWAYS_QUOTED = ",;"
_SAMPLE_LINES = 50
_MOST_CAPTIONS = 6
_SAMPLE_BYTES = 1 << 20
_NOT_UTF8 = re.compile("[\udc80-\udcff]")


@dataclass
class _Dialect:
    delimiter: str
    skips_spaces: bool = False
    is_quoted: bool = True

    def reader(self, lines: Iterable[str], strict: bool = True) -> Iterator[list[str]]:
        return csv.reader(
            lines,
            delimiter=self.delimiter,
            skipinitialspace=self.skips_spaces,
            quoting=csv.QUOTE_MINIMAL if self.is_quoted else csv.QUOTE_NONE,
            strict=strict,
        )

    def rows_of(self, lines: list[str]) -> list[list[str]]:
        """Those of a sample that are not blank. Its last may be cut short."""
        return [row for row in self.reader(lines, strict=False) if _filled(row)]


def _filled(row: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in row)


@contextmanager
def _lines_of(file: InputFile, advance: streams.Advance = lambda count: None) -> Iterator[Iterator[str]]:
    def lines() -> Iterator[str]:
        for number, line in enumerate(iter(lambda: text.readline(streams.MAX_LINE + 1), ""), 1):
            if len(line) > streams.MAX_LINE:
                raise TableDamage(
                    f"{file.label}, line {number:,} is longer than the limit of {streams.MAX_LINE >> 20} "
                    "MiB. Split the row."
                )
            yield line

    # The limit is the whole process's, so it is only ever raised.
    csv.field_size_limit(max(csv.field_size_limit(), streams.MAX_LINE))
    with streams.open_plain(file, advance) as stream:
        buffered = io.BufferedReader(stream, 1 << 18)
        if damage := streams.not_text(buffered.peek(), file.label):
            raise damage
        text = io.TextIOWrapper(buffered, "utf-8-sig", "surrogateescape", newline="")
        yield lines()


def read_delimited(
    file: InputFile, is_tsv: bool, options: TextOptions, wants: Wants, advance: streams.Advance
) -> Iterator[RowBatch]:
    with _lines_of(file, advance) as lines:
        sample = _sample_of(lines)
        start, dialect = _find_start(sample, is_tsv, options, file.label)
        if start == len(sample):
            return
        if options.quoted is not None:
            dialect.is_quoted = options.quoted
        elif dialect.delimiter not in _ALWAYS_QUOTED:
            dialect.is_quoted = _is_quoted(file, start, dialect)
        if _NOT_UTF8.search(sample[start]):
            raise TableDamage(f"{file.label} is not UTF-8. Save it as UTF-8.")
        rows = dialect.rows_of(sample[start:]) or [[]]
        titles = [title.strip() for title in rows[0]]
        has_titles = options.names is None or titles == list(options.names)
        if options.names is None:
            check_are_titles(titles, rows[1:], f"{file.label}, line {start + 1:,}")
            names = names_of_columns(titles, rows[1:])
        else:
            names = list(options.names)
        # Only beside semicolons is 1,5 likelier a number than a list of two.
        decimal = options.decimal or (EITHER_MARK if dialect.delimiter == ";" else USUAL_MARK)
        table = _Table(file.label, names, titles if has_titles else None, wants, decimal)
        yield from table.batches(dialect.reader(chain(sample[start:], lines)), start)


def _sample_of(lines: Iterator[str]) -> list[str]:
    sample = []
    size = 0
    for line in lines:
        sample.append(line)
        size += len(line)
        if (len(sample) >= _SAMPLE_LINES and line.strip()) or (size > _SAMPLE_BYTES and len(sample) > 2):
            break
    return sample


def _find_start(sample: list[str], is_tsv: bool, options: TextOptions, label: str) -> tuple[int, _Dialect]:
    """The line of the titles, below any blank lines, `sep=` and captions; and how the cells are parted."""
    delimiter = options.delimiter
    filled = [number for number, line in enumerate(sample) if line.strip(_DELIMITERS + " \r\n")]
    if filled and (named := re.fullmatch(r'"?sep=(.)"?[,;\s]*', sample[filled[0]], re.IGNORECASE)):
        delimiter = delimiter or named[1]
        del filled[0]
    if not filled:
        return len(sample), _Dialect(",")
    start = filled[0]
    if options.names is None:
        start = _below_captions(sample, filled, delimiter or _DELIMITERS)
    dialect = _Dialect(delimiter or _find_delimiter(sample[start:], is_tsv, options, label))
    first_row = next(dialect.reader(sample[start:], strict=False))
    later_cells = [cell for cell in first_row[1:] if cell]
    dialect.skips_spaces = bool(later_cells) and all(cell.startswith(" ") for cell in later_cells)
    return start, dialect


def _below_captions(sample: list[str], filled: list[int], delimiters: str) -> int:
    """A caption is a row with only its first cell, above three titles or more."""
    dialects = list(map(_Dialect, delimiters))

    def has_titles(number: int, dialect: _Dialect, least: int) -> bool:
        row = next(dialect.reader(sample[number:], strict=False))
        return _filled(row) >= least and _widths(dialect, sample[number:]) == {len(row)}

    # One word right above the rest may as well be the title of one column, whose text has commas.
    is_one_word = sample[filled[0]].strip("\r\n").isidentifier() and filled[0] + 1 in filled
    if is_one_word or any(has_titles(filled[0], dialect, 2) for dialect in dialects):
        return filled[0]
    for dialect in dialects:
        for number in filled[:_MOST_CAPTIONS]:
            if has_titles(number, dialect, 3):
                return number
            if _filled(next(dialect.reader([sample[number]], strict=False))[1:]):
                break
    return filled[0]


def _widths(dialect: _Dialect, lines: list[str]) -> set[int]:
    """How many cells the rows have, whether quotes enclose those or are just text."""
    marks = {line.count(dialect.delimiter) for line in lines if line.strip()}
    if dialect.delimiter not in _ALWAYS_QUOTED and len(marks) == 1 and min(marks):
        return {min(marks) + 1}
    rows = dialect.rows_of(lines)
    return set(map(len, rows[:-1] if len(lines) >= _SAMPLE_LINES // 2 and len(rows) > 1 else rows))


def _find_delimiter(lines: list[str], is_tsv: bool, options: TextOptions, label: str) -> str:
    if is_tsv and "\t" in lines[0]:
        return "\t"
    unquoted = re.sub(r'"[^"]*"', "", "".join(lines)).partition("\n")[0].partition("\r")[0]
    found = sorted((mark for mark in _DELIMITERS if mark in unquoted), key=unquoted.count, reverse=True)
    if options.names is not None:
        marks = len(options.names) - 1
        found = [
            mark for mark in _DELIMITERS if marks and marks in (unquoted.count(mark), lines[0].count(mark))
        ]
    even = [mark for mark in found if len(_widths(_Dialect(mark), lines)) == 1]
    if len(even) > 1 and options.decimal in even:
        even.remove(",")
    if len(even) > 1:
        raise SchemaError(
            f"The cells of {label} may be parted by {even[0]!r} or by {even[1]!r}. Say which, with "
            "delimiter=."
        )
    if found:
        return (even or found)[0]
    usual = "\t" if is_tsv else ","
    for mark in _DELIMITERS.replace(usual, "") if options.names is None and len(lines) > 2 else ():
        widths = _widths(_Dialect(mark), lines[1:])
        if len(widths) == 1 and min(widths) > 1:
            raise SchemaError(
                f"The first line of {label} has one title, but the others have cells parted by {mark!r}. If "
                f"it is a caption, remove it. If there is one column, pass delimiter={usual!r}."
            )
    return usual


def _is_quoted(file: InputFile, start: int, dialect: _Dialect) -> bool:
    """Whether quotes enclose cells, as in a spreadsheet's files, or are text, as in most with tabs."""
    mark = dialect.delimiter
    cell = rf'(?: *"(?:[^"]|"")*+"|[^"{re.escape(mark)}\r\n]*+)'
    well_quoted = re.compile(rf"{cell}(?:{re.escape(mark)}{cell})*+[\r\n]*")
    taken: list[str] = []
    doubt = None
    width = 0
    has_escapes = False

    def noted(line: str) -> str:
        taken.append(line)
        return line

    with _lines_of(file) as lines, suppress(TableDamage):
        reader = dialect.reader(map(noted, islice(lines, start, None)))
        try:
            for row in reader:
                width = width or len(row)
                text = "".join(taken)
                if '"' in text:
                    if len(row) != width or not well_quoted.fullmatch(text):
                        return has_escapes and _unless_in_doubt(doubt, file)
                    is_uneven = any(line.count(mark) != width - 1 for line in taken)
                    if is_uneven and len(taken) > 1:
                        return True
                    # A file may have such cells, and stray quotes further down.
                    if is_uneven or '"' in "".join(row):
                        has_escapes = True
                    elif len(taken) > 1:
                        doubt = doubt or start + reader.line_num - len(taken) + 1  # type: ignore[attr-defined]
                taken.clear()
        except csv.Error:
            return has_escapes and _unless_in_doubt(doubt, file)
    return _unless_in_doubt(doubt, file)


def _unless_in_doubt(doubt: int | None, file: InputFile) -> bool:
    """True, unless the quotes from that line on would make one row of several."""
    if doubt:
        raise SchemaError(
            f"{file.label}, line {doubt:,} has a quote that a later line closes. If they enclose one cell, "
            "pass quoted=True. If they are text, and each line is a row, pass quoted=False."
        )
    return True


class _Table:
    """Gathers the rows below the titles into batches. A column with no name must be empty."""

    def __init__(
        self, label: str, names: list[str], titles: list[str] | None, wants: Wants, decimal: str
    ) -> None:
        self._label = label
        self._names = names
        self._titles = titles
        self._decimal = decimal
        self._width = max((place + 1 for place, name in enumerate(names) if name), default=0)
        self._untitled = [place for place, name in enumerate(names[: self._width]) if not name]
        self._wanted = [(place, name) for place, name in enumerate(names) if name and name != ROW_NUMBER]
        self._wanted = [(place, name) for place, name in self._wanted if wants(name)]
        self._row = 0
        self._shows_commas = False
        self._with_values: set[str] = set()
        self._start_batch()
        check_unique_names([name for _, name in self._wanted], label)

    def _start_batch(self) -> None:
        self._rows: list[list[str]] = []
        self._numbers: list[int] = []
        self._lines: list[int] = []
        self._faults: list[str] = []
        self._size = 0

    def batches(self, reader: Iterator[list[str]], start: int) -> Iterator[RowBatch]:
        line = start + 1
        try:
            if self._titles is not None:
                next(reader)
                line = start + reader.line_num + 1  # type: ignore[attr-defined]
            for row in reader:
                self._add(row, line)
                line = start + reader.line_num + 1  # type: ignore[attr-defined]
                if self._size >= BATCH_BYTES or len(self._rows) + len(self._faults) >= BATCH_ROWS:
                    yield self._finish_batch()
        except csv.Error as error:
            yield self._finish_batch()
            raise TableDamage(
                f"{self._label}, line {line:,} has a quote that is not closed, or has text right behind it "
                f"({error}). Mend it; or, if quotes are just text in this file, pass quoted=False."
            ) from None
        except TableDamage:
            yield self._finish_batch()
            raise
        yield self._finish_batch()

    def _add(self, row: list[str], line: int) -> None:
        text = "".join(row)
        if not text or text.isspace():
            return
        if fault := self._fault_of(row, text):
            self._faults.append(f"{self._label}, line {line:,} {fault}.")
        else:
            self._rows.append(row)
            self._numbers.append(self._row)
            self._lines.append(line)
        self._row += 1
        self._size += len(text) + len(row)

    def _fault_of(self, row: list[str], text: str) -> str | None:
        if not text.isascii() and _NOT_UTF8.search(text):
            return "is not UTF-8. Save the file as UTF-8"
        if len(row) < self._width or (len(row) > len(self._names) and _filled(row[len(self._names) :])):
            return (
                f"has {len(row):,} cells, not {len(self._names):,}. Mend the row, remove any caption above "
                "the titles, or check delimiter= and names="
            )
        if self._untitled or len(row) > self._width:
            for place in chain(self._untitled, range(self._width, len(row))):
                if row[place].strip():
                    return (
                        f"has {row[place]!r:.60} in column {place + 1}, which has no title. Give it one, and "
                        "remove any caption above the titles"
                    )
        if self._names[0] == ROW_NUMBER and not row[0].strip().isdecimal():
            return f"has {row[0]!r:.60} among the row numbers of a first column with no title. Give it one"
        if row == self._titles and len(row) > 1:
            return "repeats the titles, as where files were joined. Remove it"
        return None

    def _finish_batch(self) -> RowBatch:
        if self._decimal == USUAL_MARK and not self._shows_commas:
            self._shows_commas = show_decimal_commas(chain.from_iterable(self._rows))
        columns: dict[str, Cells] = {}
        for place, name in self._wanted:
            cells = columns[name] = TextCells.of((row[place] for row in self._rows), self._decimal)
            if cells.has_values:
                self._with_values.add(name)
            # A column that has any form becomes a field.
            cells.is_beside_commas = self._shows_commas and name in self._with_values
        numbers = np.array(self._numbers, np.int64)
        batch = RowBatch(
            self._label, columns, numbers, np.array(self._lines), self._faults, nbytes=self._size
        )
        self._start_batch()
        return batch
