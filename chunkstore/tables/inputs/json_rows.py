"""Reads JSON Lines, and files that are one JSON array of objects."""

from __future__ import annotations

import codecs
import io
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, repeat
from typing import IO, Any, NamedTuple

import msgspec
import numpy as np

from chunkstore.errors import SchemaError
from chunkstore.format.limits import MAX_FIELDS, MAX_NESTING
from chunkstore.tables.inputs import streams
from chunkstore.tables.inputs.cells import BATCH_ROWS, PlainCells, RowBatch, TableDamage

Wants = Callable[[str], bool]
"""Whether a column is to be read."""

_BLOCK = 2 << 20
"""Small enough for the values of a block to stay in the processor's cache."""
_decode_object = msgspec.json.Decoder(dict).decode
_SPACE = re.compile(r"[ \t\r\n]*")


class LineCount(NamedTuple):
    """Lines, and those of them that are not blank."""

    lines: int = 0
    rows: int = 0


def lines_in(
    stream: IO[bytes], size: float = math.inf, is_inside: bool = False
) -> Iterator[list[bytes | None]]:
    """The lines that begin in the next `size` bytes, some at a time. One past the limit is `None`.

    A stream that `is_inside` stands at the last byte before those, which ends a line or belongs to one.
    """
    rest = b""
    is_skipping = is_inside
    size += is_inside
    while block := stream.read(_BLOCK if size > 0 else _BLOCK >> 5):
        is_last = False
        if size <= len(block):
            end = block.find(b"\n", int(max(size - 1, 0)))
            is_last = end >= 0
            block = block[: end + 1] if is_last else block
        size -= len(block)
        lines: list[Any] = io.BytesIO(block).readlines()
        if is_skipping:
            is_skipping = not lines.pop(0).endswith(b"\n")
        elif rest:
            lines[0] = rest + lines[0]
        rest = lines.pop() if lines and not lines[-1].endswith(b"\n") else b""
        if lines and len(lines[0]) > streams.MAX_LINE:
            lines[0] = None
        if len(rest) > streams.MAX_LINE:
            lines.append(None)
            rest = b""
            is_skipping = True
        for start in range(0, len(lines), BATCH_ROWS):
            yield lines[start : start + BATCH_ROWS]
        if is_last or (is_skipping and size <= 0):
            return
    if rest:
        yield [rest]


def count_lines(blocks: Iterable[list[bytes | None]]) -> LineCount:
    lines = 0
    blank = 0
    for block in blocks:
        lines += len(block)
        blank += sum(map(_is_blank, block))
    return LineCount(lines, lines - blank)


def _is_blank(line: bytes | None) -> bool:
    return line is not None and not line.startswith(b"{") and not line.removeprefix(codecs.BOM_UTF8).strip()


def starts_an_array(head: bytes) -> bool:
    return head.removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"[")


def read_lines(
    blocks: Iterable[list[bytes | None]], label: str, wants: Wants, before: LineCount
) -> Iterator[RowBatch]:
    line, row = before
    for block in blocks:
        lines = np.arange(line + 1, line + 1 + len(block))
        line += len(block)
        faults: list[str] = []
        try:
            records = list(map(_decode_object, block))  # type: ignore[arg-type]
            numbers = np.arange(row, row + len(block))
            row += len(block)
        except (msgspec.DecodeError, ValueError, TypeError, RecursionError):
            filled = [place for place, text in enumerate(block) if not _is_blank(text)]
            parsed = [_parse(block[place], f"{label}, line {lines[place]:,}", faults) for place in filled]
            records = [record for record in parsed if record is not None]
            is_sound = np.array([record is not None for record in parsed], bool)
            lines = lines[filled][is_sound]
            numbers = row + np.flatnonzero(is_sound)
            row += len(filled)
        nbytes = sum(map(len, filter(None, block)))
        yield _with_records(RowBatch(label, {}, numbers, lines, faults, nbytes=nbytes), records, wants)


def _finite(text: str) -> float:
    if math.isinf(number := float(text)):
        raise ValueError(f"the number {text:.30} is too large for a float")
    return number


_lenient = json.JSONDecoder(parse_float=_finite)
"""Python's own also takes what Python writes: NaN, and halves of surrogate pairs."""


def _parse(line: bytes | None, where: str, faults: list[str]) -> dict[str, Any] | None:
    if line is None:
        faults.append(f"{where} is longer than the limit of {streams.MAX_LINE >> 20} MiB. Split the row.")
        return None
    try:
        return _decode_object(line)
    except (msgspec.DecodeError, ValueError, RecursionError):
        pass
    try:
        text = line.decode("utf-8-sig")
        record = _lenient.decode(text)
        if isinstance(record, dict):
            return record
        cause = f"is no JSON object: {text.strip()!r:.60}. Write one object to a line"
    except UnicodeError:
        cause = "is not UTF-8. Save the file as UTF-8"
    except RecursionError:
        cause = f"is nested more than {MAX_NESTING} deep. Flatten it"
    except ValueError as error:
        why = (
            f"{error.msg}, at column {error.pos + 1:,}" if isinstance(error, json.JSONDecodeError) else error
        )
        cause = f"is not one whole JSON object ({why}): {text.strip()!r:.60}. Write one object to a line"
    faults.append(f"{where} {cause}.")
    return None


def _with_records(batch: RowBatch, records: list[dict[str, Any]], wants: Wants) -> RowBatch:
    names = list(filter(wants, dict.fromkeys(chain.from_iterable(records))))
    if len(names) > MAX_FIELDS + 1:
        raise SchemaError(
            f"The rows of {batch.label} have more than {MAX_FIELDS:,} different keys, such as "
            f"{names[-1]!r:.60}, which is the limit for fields. Choose some with columns=, or put them "
            "inside one object."
        )
    for name in names:
        values = list(map(dict.get, records, repeat(name)))
        batch.columns[name] = PlainCells(values)
        if None in values:
            marks = np.array([record.get(name, 0) is None for record in records])
            if marks.any():
                batch.nulls[name] = marks
    return batch


class _ArrayText:
    """The text of a JSON array, of which only the item at hand need be in memory."""

    def __init__(self, stream: IO[bytes], label: str) -> None:
        self.line = 1
        self.taken = 0
        self._stream = stream
        self._label = label
        self._decoder = codecs.getincrementaldecoder("utf-8-sig")()
        self._text = ""
        self._at = 0

    def _read_more(self) -> bool:
        data = self._stream.read(max(_BLOCK, len(self._text) - self._at))
        try:
            self._text = self._text[self._at :] + self._decoder.decode(data, final=not data)
        except UnicodeError:
            raise TableDamage(
                f"{self._label} is not UTF-8, after line {self.line:,}. Save it as UTF-8."
            ) from None
        self._at = 0
        return bool(data)

    def _move_to(self, end: int) -> None:
        self.line += self._text.count("\n", self._at, end)
        self.taken += end - self._at
        self._at = end

    def next_character(self) -> str:
        """Pass over spaces, and look at what follows. The end is empty."""
        while True:
            self._move_to(_SPACE.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def take(self, allowed: str) -> str:
        character = self.next_character()
        if not character or character not in allowed:
            raise self.damage(f"{character!r} is out of place" if character else "it ends too soon")
        self._move_to(self._at + 1)
        return character

    def item(self) -> Any:
        while True:
            try:
                value, end = _lenient.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                if len(self._text) - self._at > streams.MAX_LINE:
                    limit = f"{streams.MAX_LINE >> 20} MiB"
                    raise self.damage(
                        f"{error.msg}, or the item is longer than the limit of {limit}"
                    ) from None
                if not self._read_more():
                    raise self.damage(error.msg) from None
            except RecursionError:
                raise self.damage(f"it is nested more than {MAX_NESTING} deep") from None
            except ValueError as error:
                raise self.damage(str(error)) from None
            else:
                self._move_to(end)
                return value

    def damage(self, cause: str) -> TableDamage:
        return TableDamage(
            f"{self._label} is not one JSON array of objects, from line {self.line:,} on: {cause}. Mend it, "
            "or write one object to a line."
        )

    def items(self) -> Iterator[tuple[int, dict[str, Any]]]:
        """Each object, after its line."""
        self.take("[")
        has_more = self.next_character() != "]"
        if not has_more:
            self.take("]")
        while has_more:
            if self.next_character() != "{":
                raise self.damage("an item is no object" if self.next_character() else "it ends too soon")
            yield self.line, self.item()
            has_more = self.take(",]") == ","
        if self.next_character():
            raise self.damage("there is more after its end")


def read_array(stream: IO[bytes], label: str, wants: Wants) -> Iterator[RowBatch]:
    text = _ArrayText(stream, label)
    lines: list[int] = []
    records: list[dict[str, Any]] = []
    row = 0

    def finish_batch() -> RowBatch:
        nonlocal row
        numbers = np.arange(row, row + len(records))
        batch = _with_records(
            RowBatch(label, {}, numbers, np.array(lines), nbytes=text.taken), records, wants
        )
        row += len(records)
        text.taken = 0
        lines.clear()
        records.clear()
        return batch

    try:
        for line, record in text.items():
            lines.append(line)
            records.append(record)
            if text.taken >= _BLOCK or len(records) >= BATCH_ROWS:
                yield finish_batch()
    except TableDamage:
        yield finish_batch()
        raise
    yield finish_batch()
