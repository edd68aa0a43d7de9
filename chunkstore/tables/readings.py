"""How one place in a statement reads the documents of a field: which part, and as what kind of value."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from types import NoneType
from typing import Any, Literal, NamedTuple, TypeAlias

import msgspec
import numpy as np
import pyarrow as pa

from chunkstore.codecs.kinds import format_of
from chunkstore.format.manifest import Field
from chunkstore.read.passes import Positions
from chunkstore.read.snapshot import Snapshot
from chunkstore.tables.arrow_columns import ArrowColumn
from chunkstore.tables.buffers import StoredValues, read_stored
from chunkstore.tables.documents import QUICK_ERRORS, DocumentColumn, Fetched
from chunkstore.tables.references import KeyPath
from chunkstore.tables.scanning import Scanned, Token, can_scan, scan
from chunkstore.tables.settling import Settled, json_text

Kind = Literal["text", "number", "boolean", "presence", "validity", "json", "plain"]
Step = str | int
"""A key, or a place in a list as SQL counts it: from 1, or backwards from -1."""

TYPES_OF_KIND: dict[Kind, set[type]] = {"text": {str}, "number": {int, float}, "boolean": {bool}}
SCALAR_TYPES = {bool: pa.bool_(), int: pa.int64(), float: pa.float64(), str: pa.string()}
_TOKENS_OF_KIND: dict[Kind, Token] = {
    "text": Token.PLAIN_TEXT,
    "plain": Token.PLAIN_TEXT,
    "number": Token.WHOLE | Token.FRACTION,
    "boolean": Token.BOOLEAN,
}


class Need(NamedTuple):
    """What a place in a statement takes. Any other value is null there.

    Attributes:
        kind: `text`, `number` and `boolean` take only those. The others take every value: `presence` to
            test it for null, `validity` to test whether it is JSON at all, `json` as JSON text, and `plain`
            as text, which has no quotes if the value is a string.
        depth: How many lists deep the values of that kind are.
        or_text: Whether text will do in place of a list.
    """

    kind: Kind
    depth: int = 0
    or_text: bool = False


class Reading(NamedTuple):
    """A part of a field's documents. Without a `need`, each value is taken as what it is."""

    field: str
    steps: tuple[Step, ...]
    need: Need | None = None
    keeps_nan: bool = False

    @property
    def path(self) -> KeyPath:
        """The keys before the first list."""
        keys = []
        for step in self.steps:
            if not isinstance(step, str):
                break
            keys.append(step)
        return tuple(keys)

    @property
    def takes_stored_text(self) -> bool:
        """Whether whole documents need only be checked for it, and not decoded."""
        return not self.steps and self.need in (Need("presence"), Need("validity"), Need("json"))


Values: TypeAlias = list[Any] | pa.Array
"""A value for each document. They are an array where they came as one."""


def is_scanned(field: Field, reading: Reading) -> bool:
    """Whether the scanner is tried first for it."""
    return can_scan() and format_of(field) == "json" and (bool(reading.path) or reading.takes_stored_text)


class FieldReadings:
    """All the readings of one field, from one decoding of each batch. Several threads may read at once."""

    def __init__(
        self, snapshot: Snapshot, field: Field, readings: Iterable[Reading], skips_broken: bool
    ) -> None:
        self.readings = list(dict.fromkeys(readings))
        paths = {reading.path for reading in self.readings if not reading.takes_stored_text}
        self._column = DocumentColumn(snapshot, field, paths or [()], skips_broken)
        self.unseen = {path for path in paths if path}
        """The paths at which no document has had a value so far."""
        self._scans = all(is_scanned(field, reading) for reading in self.readings)

    def read(self, positions: Positions) -> tuple[StoredValues, dict[Reading, Values]]:
        """The documents that these samples have, and what each reading makes of them."""
        stored = read_stored(self._column.snapshot, positions, self._column.field)
        if self._scans:
            with suppress(*QUICK_ERRORS):
                scanned = self._scanned(stored)
                if scanned is not None:
                    return stored, scanned
        fetched = self._column.prepare(stored)
        decoded = [reading for reading in self.readings if not reading.takes_stored_text]
        found = self._of_parts(fetched, decoded) if decoded else {}
        whole = [reading for reading in self.readings if reading.takes_stored_text]
        if whole:
            texts = self._column.json_texts(fetched)
            found.update((reading, _of_texts(texts, reading)) for reading in whole)
        return stored, found

    def _scanned(self, stored: StoredValues) -> dict[Reading, Values] | None:
        parts = scan(stored, dict.fromkeys(reading.path for reading in self.readings))
        if parts is None:
            return None
        if () in parts and (parts[()].tokens != Token.OBJECT or parts[()].is_absent.any()):
            return None
        found = {}
        for reading in self.readings:
            if reading.takes_stored_text:
                found[reading] = _of_texts(stored.values.cast(pa.string()), reading)
            else:
                found[reading] = _of_scanned(parts[reading.path], reading)
        self.unseen.difference_update([path for path, part in parts.items() if part.tokens])
        return found

    def _of_parts(self, fetched: Fetched, readings: list[Reading]) -> dict[Reading, Values]:
        if all(map(self._takes_whole_numbers, readings)):
            numbers = self._column.whole_numbers(fetched)
            if numbers is not None:
                self.unseen.clear()
                return {reading: numbers[reading.path] for reading in readings}
        found: dict[Reading, Any] = {reading: [] for reading in readings}
        for piece in fetched.pieces():
            parts = self._column.values_at_paths(piece)
            for reading in readings:
                outer = next(path for path in parts if reading.path[: len(path)] == path)
                values = _follow(parts[outer], reading.path[len(outer) :])
                if reading.path in self.unseen and values.count(None) < len(values):
                    self.unseen.discard(reading.path)
                found[reading] += _follow(values, reading.steps[len(reading.path) :])
        return {reading: _finished(values, reading.need) for reading, values in found.items()}

    def _takes_whole_numbers(self, reading: Reading) -> bool:
        return reading.steps in self._column.parts and reading.need in (
            None,
            Need("number"),
            Need("presence"),
        )


class ReadingColumn(ArrowColumn):
    """A reading as a column of a query's table, with one type for all the samples."""

    settles = True

    def __init__(self, snapshot: Snapshot, field: Field, reading: Reading, skips_broken: bool) -> None:
        super().__init__(snapshot, field)
        self.settled = Settled()
        self.source = FieldReadings(snapshot, field, [reading], skips_broken)
        self._reading = reading
        if reading.need and reading.need.kind in ("json", "plain", "validity"):
            self.settled.add([""])
            self.settles = False

    @property
    def type(self) -> pa.DataType:
        return self.settled.type

    def settle(self, positions: Positions) -> None:
        self.read(positions)

    def read(self, positions: Positions) -> pa.Array:
        stored, found = self.source.read(positions)
        values = found[self._reading]
        values = values.to_pylist() if isinstance(values, pa.Array) else values
        return stored.spread(self.settled.add_and_convert(values, self.stand_ins))


def _of_texts(texts: Values, reading: Reading) -> Values:
    """`texts` are as `DocumentColumn.json_texts` gives them."""
    if isinstance(texts, pa.Array):
        return texts if reading.need != Need("presence") else pa.array(np.ones(len(texts), bool))
    if reading.need == Need("validity"):
        return [text and "null" for text in texts]
    return [None if text in ("", "null", "NaN") else text for text in texts]


def _of_scanned(part: Scanned, reading: Reading) -> Values:
    need = reading.need
    steps = reading.steps[len(reading.path) :]
    if not steps and need == Need("presence"):
        return part.presence()
    if need is None:
        # In a list, a null has no type.
        takes_all = not part.is_absent.any()
    else:
        takes_all = not need.depth and part.tokens in _TOKENS_OF_KIND.get(need.kind, Token.NOTHING)
    array = part.array() if takes_all and not steps else None
    return _finished(_follow(part.values(), steps), need) if array is None else array


def _follow(values: list[Any], steps: Sequence[Step]) -> list[Any]:
    for step in steps:
        if isinstance(step, str):
            values = [value.get(step) if type(value) is dict else None for value in values]
        else:
            values = [_item_at(value, step) for value in values]
    return values


def _item_at(value: Any, place: int) -> Any:
    if type(value) not in (list, str):
        return None
    if not 0 < abs(place) <= len(value):
        return "" if type(value) is str else None
    return value[place - 1 if place > 0 else place]


def _finished(values: list[Any], need: Need | None) -> Values:
    """The values as needed; and as an array if all are of one type that is, which saves a pass over them."""
    if need and not need.depth and need.kind in TYPES_OF_KIND:
        types = set(map(type, values)) - {NoneType}
        if types <= TYPES_OF_KIND[need.kind]:
            with suppress(OverflowError, UnicodeError):
                return pa.array(values, SCALAR_TYPES[types.pop()]) if len(types) == 1 else values
    return _as_needed(values, need)


def _as_needed(values: list[Any], need: Need | None) -> list[Any]:
    if need is None:
        return values
    if need.kind == "presence":
        return [
            None if value is None or (type(value) is float and math.isnan(value)) else True
            for value in values
        ]
    if need.kind == "plain":
        return [value if value is None or type(value) is str else json_text(value) for value in values]
    if need.kind not in TYPES_OF_KIND:
        return list(map(_as_json, values))
    if need.depth:
        return [_items_as_needed(value, need) for value in values]
    types = TYPES_OF_KIND[need.kind] | {NoneType}
    return [value if type(value) in types else None for value in values]


def _items_as_needed(value: Any, need: Need) -> Any:
    if type(value) is list:
        return _as_needed(value, Need(need.kind, need.depth - 1))
    return value if need.or_text and type(value) is str else None


def _as_json(value: Any) -> str | None:
    """Text that spells an object or a list is taken as that, since tools store EXIF and such in that way."""
    if type(value) is str and value.startswith(("{", "[")):
        with suppress(msgspec.DecodeError, ValueError, RecursionError):
            msgspec.json.decode(value)
            return value
    return None if value is None else json_text(value)
