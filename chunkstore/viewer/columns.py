"""What the page can sort by, narrow by and sum up: a field, a key of its documents, or its size.

A value that cannot be decoded is unreadable, and fails nothing, since the page is for finding such samples.
"""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import UTC, date, datetime
from functools import cache
from typing import Any, NamedTuple

import msgspec
import numpy as np
import xxhash

from chunkstore.codecs.decoding import Decoder
from chunkstore.codecs.kinds import format_of, is_document, medium_of, type_of_field
from chunkstore.display.text import plain, printable
from chunkstore.errors import CorruptionError, UsageError
from chunkstore.format.manifest import KEY, KEY_FIELD, Field
from chunkstore.format.rows import Ints
from chunkstore.read.gathering import Gatherer
from chunkstore.read.passes import as_array, cut_by_size, read_ahead
from chunkstore.read.selection import Selection
from chunkstore.read.snapshot import Snapshot

NUMBER = -1
MISSING = -2
UNREADABLE = -3
"""The codes of the values that are not labels."""

_SIZE = "size of "
_WINDOW = 1 << 14
_READ_BYTES = 8 << 20
_LONGEST_LABEL = 120
_SAMPLES_FOR_KEYS = 200
_DEEPEST_KEY = 4
_MOST_KEYS = 500
_EXACT_INTEGERS = 1 << 53
_BROKEN = object()
# Never loads a pickle, whatever the view that is shown allows.
_DECODER = Decoder(image=None, audio=None)


class PageColumn(NamedTuple):
    field: Field
    path: tuple[str, ...] = ()
    is_size: bool = False

    @property
    def name(self) -> str:
        return printable(_SIZE * self.is_size + ".".join((self.field.name, *self.path)))

    @property
    def unit(self) -> str:
        """What its numbers are: bytes, times (as seconds since 1970), or nothing special."""
        if self.is_size:
            return "bytes"
        return "time" if format_of(self.field) == "time" else ""


class PageCells:
    """A column's values for some samples.

    Attributes:
        codes: For each sample, the place of its label, or else `NUMBER`, `MISSING` or `UNREADABLE`.
        numbers: For each sample, its number if it has one.
    """

    def __init__(self, count: int) -> None:
        self.codes = np.full(count, MISSING, np.int32)
        self.numbers = np.zeros(count)
        self.labels: dict[str, int] = {}
        """Text is labelled with a `"` in front, and anything else by its JSON."""

    def put(self, start: int, values: list[Any] | np.ndarray) -> None:
        where = slice(start, start + len(values))
        if isinstance(values, np.ndarray):
            self.numbers[where] = values
            self.codes[where] = np.where(values < 0, MISSING, NUMBER)
            return
        kinds = set(map(type, values))
        if all(issubclass(kind, int | float | np.integer | np.floating) for kind in kinds - {bool}):
            with suppress(OverflowError):
                numbers = np.array(values, np.float64)
                if bool not in kinds and (np.abs(numbers) < _EXACT_INTEGERS).all():
                    self.numbers[where] = numbers
                    self.codes[where] = NUMBER
                    return
        labels = self.labels
        self.codes[where] = [
            labels.setdefault(f'"{value}', len(labels))
            if type(value) is str and len(value) < _LONGEST_LABEL
            else self._code_of(place, value)
            for place, value in enumerate(values, start)
        ]

    def _code_of(self, place: int, value: Any) -> int:
        if value is None:
            return MISSING
        if value is _BROKEN:
            return UNREADABLE
        number = _as_number(value)
        if number is None:
            return self.labels.setdefault(_label_of(value), len(self.labels))
        self.numbers[place] = number
        return NUMBER


def _as_number(value: Any) -> float | None:
    """One that a float could not tell from its neighbours, such as a hash, is a label."""
    if isinstance(value, np.generic):
        value = value.item()
    if type(value) is float:
        return value if math.isfinite(value) else None
    if type(value) is int:
        return value if abs(value) <= _EXACT_INTEGERS else None
    if isinstance(value, date):
        time = value if isinstance(value, datetime) else datetime(value.year, value.month, value.day)
        return time.replace(tzinfo=time.tzinfo or UTC).timestamp()
    return None


def _label_of(value: Any) -> str:
    """A long one ends in its hash, which keeps it apart from others that begin alike."""
    if isinstance(value, bytes):
        value = value.decode(errors="surrogateescape")
    if isinstance(value, float | np.floating):
        return json.dumps(float(value))
    text = f'"{value}' if isinstance(value, str) else json.dumps(plain(value), ensure_ascii=False)
    if len(text) <= _LONGEST_LABEL:
        return text
    return f"{text[:_LONGEST_LABEL]}…{xxhash.xxh3_64_hexdigest(text.encode(errors='surrogatepass'))}"


def label_text(label: str) -> str:
    """Text is quoted only where it could pass for something else."""
    if len(label) > _LONGEST_LABEL:
        label = label[: _LONGEST_LABEL + 1]
    if not label.startswith('"'):
        return printable(label)
    text = printable(label[1:])
    is_plain = (
        text[:1].isalpha()
        and text == text.strip()
        and text not in ("true", "false", "missing", "unreadable", "NaN", "Infinity")
    )
    return text if is_plain else f'"{text}"'


def columns_of(view: Selection) -> dict[str, PageColumn]:
    """By name. The keys are those of some samples from all over the view."""
    found = [PageColumn(KEY_FIELD)]
    for field in view.fields:
        if is_document(field):
            found += [PageColumn(field, path) for path in _key_paths(view, field)]
        elif _has_plain_values(field):
            found.append(PageColumn(field))
        if not type_of_field(field).is_number and not PageColumn(field).unit:
            found.append(PageColumn(field, is_size=True))
    return {column.name: column for column in found}


def _has_plain_values(field: Field) -> bool:
    own = type_of_field(field)
    if own.is_bytes and format_of(field) is None and medium_of(field) is None:
        return field.nbytes <= _LONGEST_LABEL * field.length
    return format_of(field) in ("text", "int") or not (own.is_bytes or own.has_shapes)


def _key_paths(view: Selection, field: Field) -> list[tuple[str, ...]]:
    indexes = np.unique(np.linspace(0, len(view) - 1, min(len(view), _SAMPLES_FOR_KEYS)).astype(np.int64))
    if view.snapshot.remote:
        indexes = np.arange(len(indexes))
    paths: dict[tuple[str, ...], None] = {}

    def visit(value: Any, path: tuple[str, ...]) -> None:
        if isinstance(value, dict) and len(path) < _DEEPEST_KEY:
            for key, item in value.items():
                if isinstance(key, str) and len(paths) < _MOST_KEYS:
                    visit(item, (*path, key))
        elif value is not None and value is not _BROKEN:
            paths[path] = None

    for document in _read(view.snapshot, PageColumn(field), view.positions_at(indexes)):
        visit(document, ())
    return list(paths)


def column_named(view: Selection, known: dict[str, PageColumn], name: str) -> PageColumn:
    """A key that is too rare to be among the known ones is taken by its dots."""
    if name in known:
        return known[name]
    for field in sorted(view.fields, key=lambda field: -len(field.name)):
        if name == field.name and not medium_of(field) and not type_of_field(field).has_shapes:
            return PageColumn(field)
        if is_document(field) and name.startswith(f"{field.name}."):
            return PageColumn(field, tuple(name[len(field.name) + 1 :].split(".")))
    raise UsageError(f"There is no field or key {printable(name)!r}. Choose one from the list, or {KEY}.")


def fill(cells: PageCells, view: Selection, column: PageColumn) -> Iterator[int]:
    """Read the column for the view's samples. Yields how many are done, so that the caller can stop."""
    snapshot = view.snapshot.for_one_pass()
    starts = range(0, len(view), _WINDOW)
    windows = (as_array(view.rows[start : start + _WINDOW]) for start in starts)
    read = read_ahead(lambda positions: _read(snapshot, column, positions), windows, snapshot.remote)
    for start, values in zip(starts, read, strict=True):
        cells.put(start, values)
        yield start + len(values)


def cells_of(
    view: Selection, column: PageColumn, is_abandoned: Callable[[], bool] = lambda: False
) -> PageCells:
    cells = PageCells(len(view))
    for _ in fill(cells, view, column):
        if is_abandoned():
            raise UsageError("The search was cancelled.")
    return cells


def unreadable_in(view: Selection, field: Field, check: Callable[[], None]) -> np.ndarray:
    """For each sample, whether its value cannot be decoded. `check` may raise, to stop."""
    snapshot = view.snapshot.for_one_pass()
    verdicts = []
    for start in range(0, len(view), _WINDOW):
        check()
        values = _read(snapshot, PageColumn(field), view.positions(start, start + _WINDOW))
        verdicts += [value is _BROKEN for value in values]
    return np.array(verdicts, bool)


def _read(snapshot: Snapshot, column: PageColumn, positions: Ints) -> list[Any] | np.ndarray:
    """The values; or for sizes an array, with -1 where there is none."""
    try:
        (sizes,) = snapshot.sizes(positions, [column.field])
        if column.is_size:
            return sizes
        is_number = type_of_field(column.field).is_number
        if is_number and (numbers := Gatherer(snapshot, column.field).gather(positions)) is not None:
            return numbers.tolist()
        values = []
        for part in cut_by_size(sizes.clip(0), _READ_BYTES, _WINDOW):
            values += _decoded(column, *snapshot.columns(positions[part], [column.field]))
        return values
    except CorruptionError:
        if len(positions) == 1:
            return [_BROKEN]
    halves = [_read(snapshot, column, half) for half in np.array_split(positions, 2)]
    return [None if column.is_size and value == -1 else value for half in halves for value in half]


def _decoded(column: PageColumn, stored: list[Any]) -> list[Any]:
    field = column.field
    decode = _DECODER.for_field(field.name) if type_of_field(field).is_bytes else None
    if decode is None and not column.path:
        return stored
    if decode and column.path and format_of(field) == "json":
        # The quick way takes only what is plainly there; a batch with anything else goes one by one.
        with suppress(ValueError, TypeError, RecursionError):
            # It would skip bad UTF-8 under other keys, and a verdict must not depend on the batch.
            b" ".join(stored).decode()
            values = list(map(_key_decoder(column.path), stored))
            for _ in column.path:
                values = [value.item for value in values]
            return values

    def one(value: Any) -> Any:
        try:
            value = decode(value) if decode and value is not None else value
        except (ValueError, OSError, EOFError):
            return _BROKEN
        for key in column.path:
            value = value.get(key) if isinstance(value, dict) else None
        return value

    return list(map(one, stored))


@cache
def _key_decoder(path: tuple[str, ...]) -> Callable[[bytes], Any]:
    """Parses only this key of a document, into records that each hold the next as `item`."""
    inner: Any = ("item", Any, None)
    for key in reversed(path):
        record = msgspec.defstruct("Key", [inner], rename={"item": key}, gc=False)
        inner = ("item", record)
    return msgspec.json.Decoder(record).decode
