"""`TablePiece`: a table, or a part of one that can be read by itself. Every file is read through it."""

from __future__ import annotations

import io
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

from chunkstore.errors import SchemaError
from chunkstore.format.limits import RESERVED_FIELDS
from chunkstore.format.manifest import KEY
from chunkstore.storage.mapping import keep_freed_memory
from chunkstore.tables.extra import require_arrow
from chunkstore.tables.inputs import json_rows, streams
from chunkstore.tables.inputs.cells import RowBatch, TableDamage
from chunkstore.tables.inputs.files import TableFile, parts_of_name
from chunkstore.tables.inputs.json_rows import LineCount, Wants
from chunkstore.tables.inputs.options import TextOptions
from chunkstore.tar.stream import compression_of

PIECE_BYTES = 64 << 20
"""A file of four times this size or more is cut, if its format allows."""
_HEAD = 4096


class ColumnChoice:
    """Which columns are read. It notes the names of all that the readers meet."""

    def __init__(self, wanted: Sequence[str] | None) -> None:
        self.met: dict[str, None] = {}
        self._wanted = wanted

    def __call__(self, name: str) -> bool:
        is_key = str(name).lower() == KEY
        if len(self.met) < 10_000:
            self.met[KEY if is_key else name] = None
        return is_key or (name not in RESERVED_FIELDS and (self._wanted is None or name in self._wanted))


@dataclass(frozen=True)
class TablePiece:
    """A whole file, unless it has a `span`: of bytes in JSON Lines, of row groups in Parquet, or of rows.

    Attributes:
        size: Its share of the file's bytes.
        before: In JSON Lines, the lines that begin before its span.
        dataset: A `datasets.Dataset`, which its file only stands for.
    """

    file: TableFile
    size: int
    span: range | None = None
    before: LineCount = LineCount()  # noqa: RUF009
    dataset: Any = None

    @classmethod
    def of(cls, file: TableFile) -> TablePiece:
        return cls(file, (file.stat and file.stat.size) or 0)

    def batches(
        self, options: TextOptions, wants: Wants, advance: streams.Advance = lambda count: None
    ) -> Iterator[RowBatch]:
        """Raises `TableDamage` where the rest cannot be read."""
        keep_freed_memory()
        partitions = {name: value for name, value in self.file.partitions.items() if wants(name)}
        if partitions:
            require_arrow(f"Reading {self.file.label}")
            from chunkstore.tables.inputs.text_cells import TextCells
        for batch in self._read(options, wants, advance):
            for name, value in partitions.items():
                batch.columns.setdefault(name, TextCells.of([value] * len(batch)))
            yield with_usual_key(batch)

    def _read(self, options: TextOptions, wants: Wants, advance: streams.Advance) -> Iterator[RowBatch]:
        file = self.file
        if file.format == "JSON":
            return self._read_json(wants, advance)
        require_arrow(f"Reading {file.label}")
        from chunkstore.tables.inputs import arrow_rows, delimited

        _, ending, is_compressed = parts_of_name(file.path_parts[-1])
        if self.dataset is not None:
            advance(self.size)
            return arrow_rows.read_dataset(self.dataset, file.name, self.span, wants)
        if file.format == "Parquet":
            return arrow_rows.read_parquet(file, is_compressed, self.span, wants, advance)
        if file.format == "Arrow":
            return arrow_rows.read_arrow(file, is_compressed, wants, advance)
        return delimited.read_delimited(file, ending == "tsv", options, wants, advance)

    def _read_json(self, wants: Wants, advance: streams.Advance) -> Iterator[RowBatch]:
        label = self.file.label
        if self.span:
            for batch in json_rows.read_lines(self._lines(), label, wants, self.before):
                advance(batch.nbytes)
                yield batch
            return
        with streams.open_plain(self.file, advance) as raw:
            stream: Any = _Restarted(raw)
            if damage := streams.not_text(stream.head, label):
                raise damage
            if json_rows.starts_an_array(stream.head):
                yield from json_rows.read_array(stream, label, wants)
                return
            batches = json_rows.read_lines(json_rows.lines_in(stream), label, wants, self.before)
            is_document = parts_of_name(self.file.path_parts[-1])[1] == "json"
            yield from _unless_one_document(batches) if is_document else batches

    def _lines(self) -> Iterator[list[bytes | None]]:
        assert self.span
        with streams.open_seekable(self.file) as stream:
            stream.seek(max(self.span.start - 1, 0))
            yield from json_rows.lines_in(stream, len(self.span), is_inside=self.span.start > 0)


class _Restarted:
    """A stream whose first bytes have been looked at."""

    def __init__(self, stream: io.RawIOBase) -> None:
        self.head = stream.read(_HEAD) or b""
        self._left = self.head
        self._stream = stream

    def read(self, size: int) -> bytes:
        data = self._left or self._stream.read(size) or b""
        self._left = b""
        return data


def _unless_one_document(batches: Iterator[RowBatch]) -> Iterator[RowBatch]:
    """A `.json` of one object may hold a whole table, as {"data": [...]} or by columns. That is no row."""
    first = []
    for batch in batches:
        first.append(batch)
        if sum(map(len, first)) > 1 or batch.faults:
            break
    rows = [batch for batch in first if len(batch)]
    faults = [fault for batch in first for fault in batch.faults]
    is_spread = bool(faults) and faults[0].endswith("'{'. Write one object to a line.")
    if sum(map(len, rows)) == 1 and not faults:
        values = [cells.as_written()[0] for cells in rows[0].columns.values()]
        has_rows = any(isinstance(own, list) and len(own) > 1 and isinstance(own[0], dict) for own in values)
        is_spread = has_rows or (bool(values) and all(isinstance(own, dict | list) for own in values))
    if is_spread:
        raise TableDamage(
            f"{first[0].label} is one JSON object, but a table is an array of objects, or an object on each "
            "line. Write its rows so. If it is one row, put it on one line of a .jsonl."
        )
    return chain(first, batches)


def with_usual_key(batch: RowBatch) -> RowBatch:
    """`__KEY__` is `__key__`."""
    names = [name for name in batch.columns if name.lower() == KEY]
    if len(names) > 1:
        raise SchemaError(f"{batch.label} has both {names[0]!r} and {names[1]!r} for the ids. Rename one.")
    if names and names[0] != KEY:
        batch.columns[KEY] = batch.columns.pop(names[0])
    return batch


def cut_tables(
    files: Sequence[TableFile], map_tasks: Callable[[Callable[[Any], Any], Sequence[Any]], list[Any]]
) -> list[TablePiece]:
    """The files as pieces of a handy size, whoever is to read them. To cut JSON Lines, it counts them."""
    whole = list(map(TablePiece.of, files))
    large = [piece for piece in whole if piece.size >= 4 * PIECE_BYTES and streams.has_ranges(piece.file)]
    cuts = dict(zip(map(id, large), map_tasks(_cut, large), strict=True))
    pieces = [own for piece in whole for own in cuts.get(id(piece), [piece])]
    counted = [
        place
        for place, piece in enumerate(pieces)
        if piece.span and piece.file.format == "JSON" and piece.span.stop < piece.file.stat.size  # type: ignore
    ]
    counts = map_tasks(_count, [pieces[place] for place in counted])
    for place, count in zip(counted, counts, strict=True):
        lines, rows = pieces[place].before
        pieces[place + 1] = replace(
            pieces[place + 1], before=LineCount(lines + count.lines, rows + count.rows)
        )
    return pieces


def _count(piece: TablePiece) -> LineCount:
    return json_rows.count_lines(piece._lines())


def _cut(whole: TablePiece) -> list[TablePiece]:
    file = whole.file
    if parts_of_name(file.path_parts[-1])[2]:
        return [whole]
    if file.format == "Parquet":
        return _by_row_groups(whole)
    if file.format != "JSON":
        return [whole]
    with streams.open_seekable(file) as stream:
        head = stream.read(_HEAD)
    if compression_of(head) or not head.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b'{"'):
        return [whole]
    step = -(-whole.size // (whole.size // PIECE_BYTES))
    spans = (range(start, min(start + step, whole.size)) for start in range(0, whole.size, step))
    return [TablePiece(file, len(span), span) for span in spans]


def _by_row_groups(whole: TablePiece) -> list[TablePiece]:
    require_arrow(f"Reading {whole.file.label}")
    from chunkstore.tables.inputs.arrow_rows import row_groups

    try:
        groups = row_groups(whole.file)
    except TableDamage:
        return [whole]  # Its reader meets the same damage, and knows what to do about it.
    pieces = []
    start = 0
    size = 0
    for stop, (_, stored) in enumerate(groups, 1):
        size += stored
        if size >= PIECE_BYTES or stop == len(groups):
            pieces.append(TablePiece(whole.file, size, range(start, stop)))
            start = stop
            size = 0
    return pieces or [whole]
