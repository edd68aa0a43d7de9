"""Moves the rows of one piece of a table into a segment.

A column's type depends on all its rows, but reading them all first would double the work. So each segment
takes the types that its own rows call for, and tells what it met. The few that turn out to disagree with the
whole are written once more.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple
from weakref import WeakKeyDictionary

import msgspec
import numpy as np
import xxhash

from chunkstore.codecs.kinds import STR, FieldType
from chunkstore.errors import SchemaError
from chunkstore.format.imported import ShardFacts, Source, pack_marks
from chunkstore.format.limits import MAX_KEY, MAX_SEGMENT_ROWS
from chunkstore.format.manifest import KEY
from chunkstore.format.names import encode_text
from chunkstore.format.rows import Ints
from chunkstore.jobs.receipts import Outcome
from chunkstore.jobs.tasks import Report
from chunkstore.jobs.units import Unit
from chunkstore.tables.inputs import forms, streams
from chunkstore.tables.inputs.cells import REFUSALS, EncodedCells, RowBatch, TableDamage, merge_classes
from chunkstore.tables.inputs.files import TableFile, parts_of_name
from chunkstore.tables.inputs.forms import NO_VALUE, Form
from chunkstore.tables.inputs.options import TextOptions
from chunkstore.tables.inputs.pieces import ColumnChoice, TablePiece
from chunkstore.write.intake import encode_keys
from chunkstore.write.schema import check_field_count, check_field_name
from chunkstore.write.segment_writer import SegmentWriter

_FILE_COST = 256 << 10
_LISTED_FAULTS = 100
_SAMPLED = 64 << 10


class TableRules(NamedTuple):
    """What decides the samples that a table gives."""

    id_from: str | None
    columns: tuple[str, ...] | None
    text: TextOptions
    prefix: bool
    on_error: Literal["raise", "skip", "salvage"]

    def recorded(self) -> list[Any]:
        return ["table", self.id_from, repr((self.columns, *self.text)), self.prefix]


class ColumnFacts(msgspec.Struct):
    """What a unit has learnt of the columns: the `facts` of its outcome.

    Attributes:
        written: The word for the type that each new field has in its segment.
        is_settled: False if it wrote nothing, because its segment's types could not hold its rows.
    """

    forms: dict[str, Form] = {}
    written: dict[str, str] = {}
    met: list[str] = []
    classes: dict[str, list[str]] = {}
    is_settled: bool = True

    @classmethod
    def of(cls, outcome: Outcome) -> ColumnFacts:
        return msgspec.msgpack.decode(outcome.facts, type=cls)


@dataclass
class _SegmentTypes:
    forms: dict[str, Form]
    written: dict[str, str] = field(default_factory=dict)


_segments: WeakKeyDictionary[SegmentWriter, _SegmentTypes] = WeakKeyDictionary()
"""What the earlier units of each open segment have met."""


def sample_digest(file: TableFile) -> bytes:
    """A hash of a file's size and of both its ends, which tells it from others without reading it all."""
    size = file.stat and file.stat.size
    if not size or not streams.has_ranges(file):
        return b""
    with streams.open_seekable(file) as stream:
        head = stream.read(_SAMPLED)
        stream.seek(max(size - _SAMPLED, 0))
        return xxhash.xxh3_128_digest(b"%d %s%s" % (size, head, stream.read(_SAMPLED)))


@dataclass(frozen=True)
class TableUnit(Unit):
    """One piece of a table.

    Attributes:
        stored: The types of the fields that the dataset has.
        forms: Those of the whole columns, once they are known.
    """

    piece: TablePiece
    rules: TableRules
    stored: Mapping[str, FieldType]
    forms: Mapping[str, Form] = field(default_factory=dict)

    @property
    def identity(self) -> object:
        return self.piece.file.origin, self.piece.file.name, self.piece.span

    @property
    def weight(self) -> int:
        return _FILE_COST + self.piece.size

    @property
    def amount(self) -> int:
        return self.piece.size

    def stamp(self) -> object:
        stat = self.piece.file.stat
        return (stat.size, stat.stamp) if stat and stat.stamp else None

    def write(self, writer: SegmentWriter, report: Report) -> Outcome:
        piece = self.piece
        file = piece.file
        assert file.stat
        first_row = writer.rows
        copier = _RowCopier(self, writer)
        damaged = ""
        try:
            for batch in piece.batches(self.rules.text, copier.choice, report):
                copier.add(batch)
            self._check_unchanged()
        except TableDamage as damage:
            if self.rules.on_error == "raise":
                raise SchemaError(f"{damage} Or pass on_error='skip'.") from None
            damaged = self.rules.on_error
            copier.give_up(damage, keeps_rows=damaged == "salvage" and damage.is_prefix_sound)
        outcome = copier.outcome()
        is_first_of_file = piece.dataset is None and not (piece.span and piece.span.start)
        facts = ShardFacts(
            origin=file.origin,
            size=file.stat.size,
            stamp=file.stat.stamp,
            rules=self.rules.recorded(),
            damaged=damaged,
            digest=sample_digest(file) if is_first_of_file and outcome.samples else b"",
            **copier.written_nulls(outcome.samples),
        )
        writer.sources.append(Source(file.name, first_row, outcome.samples, 0, None, facts))
        return outcome

    def _check_unchanged(self) -> None:
        """A download sees a change by itself."""
        file = self.piece.file
        if not file.place.scheme and file.place.files().stat(file.url) != file.stat:
            raise SchemaError(
                f"{file.label} changed while it was being imported. Wait until it is whole, and import it "
                "again."
            )


class _Misfit(Exception):
    """Some row of a batch cannot be stored. The text follows that row's place in a sentence."""


class _Ready(NamedTuple):
    """A batch that has been checked and encoded."""

    keys: list[bytes]
    nulls: dict[str, np.ndarray]
    forms: dict[str, Form]
    columns: dict[str, tuple[FieldType, Ints, EncodedCells] | None]
    """`None` where the type cannot be told yet."""


class _RowCopier:
    def __init__(self, unit: TableUnit, writer: SegmentWriter) -> None:
        self._unit = unit
        self._rules = rules = unit.rules
        self._writer = writer
        self._types = _segments.setdefault(writer, _SegmentTypes(dict(unit.forms)))
        self._stem = parts_of_name(unit.piece.file.name)[0]
        id_columns = [rules.id_from, rules.id_from.partition(".")[0]] if rules.id_from else []
        self.choice = ColumnChoice(rules.columns and [*rules.columns, *id_columns])
        self._facts = ColumnFacts(forms=self._types.forms, written=self._types.written)
        self._samples = 0
        self._nbytes = 0
        self._skipped = 0
        self._errors: list[str] = []
        self._nulls: dict[str, list[tuple[int, np.ndarray]]] = defaultdict(list)
        self._valued: set[str] = set()

    def add(self, batch: RowBatch) -> None:
        for fault in batch.faults:
            self._skip(fault)
        merge_classes(self._facts.classes, batch.classes, batch.label)
        self._nbytes += batch.nbytes
        for ready in self._sound_parts(batch) if len(batch) else ():
            self._types.forms.update(ready.forms)
            self._facts.is_settled &= self._fits_segment(ready)
            if self._facts.is_settled:
                self._write(ready)

    def _skip(self, fault: str) -> None:
        if self._rules.on_error == "raise":
            raise SchemaError(f"{fault} Or pass on_error='skip'.")
        self._skipped += 1
        if self._skipped <= _LISTED_FAULTS:
            self._errors.append(f"{fault} The row was left out.")

    def _sound_parts(self, batch: RowBatch) -> Iterator[_Ready]:
        """All of it; or else each half by itself, down to the rows at fault."""
        try:
            yield self._encode(batch)
        except _Misfit as misfit:
            if len(batch) == 1:
                self._skip(f"{batch.where(0)} {misfit}")
                return
            for half in np.array_split(np.arange(len(batch)), 2):
                yield from self._sound_parts(batch.take(half))

    def _encode(self, batch: RowBatch) -> _Ready:
        ready = _Ready(self._keys(batch), {}, {}, {})
        for name, cells in batch.columns.items():
            if name == KEY or (self._rules.columns and name not in self._rules.columns):
                continue
            own_form = cells.form(name)
            if name in batch.nulls and batch.nulls[name].any():
                ready.nulls[name] = batch.nulls[name]
            try:
                if own_form or name in ready.nulls:
                    check_field_name(name)
            except SchemaError as error:
                raise _Misfit(f"has a key that cannot be a field. {error}") from None
            if not own_form:
                continue
            if name == self._rules.id_from and forms.are_cells(own_form):
                own_form = frozenset({forms.CELL_TEXT})
            form = ready.forms[name] = self._types.forms.get(name, NO_VALUE) | own_form
            own = self._unit.stored.get(name)
            if forms.is_unclear(form) and not (own and (own == STR or own.is_bytes)):
                ready.columns[name] = None
                continue
            own = own or forms.type_for(name, form)
            try:
                places, present = cells.without_gaps(form, own)
                if len(places):
                    ready.columns[name] = own, places, present.encoded(form, own, name)
            except REFUSALS as error:
                holds = f", which holds {own}," if name in self._unit.stored else ""
                raise _Misfit(
                    f"has a value that field {name!r}{holds} cannot take: {str(error).rstrip('.')}."
                ) from None
        return ready

    def _keys(self, batch: RowBatch) -> list[bytes]:
        id_from = self._rules.id_from
        given = _values_at(batch, id_from or KEY)
        if given is None and not id_from:
            stem = encode_text(self._stem).replace(b"%", b"%%") + b"/%d"
            return list(map(stem.__mod__, batch.numbers.tolist()))
        given = given or [None] * len(batch)
        prefix = f"{self._unit.piece.file.name}/" if self._rules.prefix else ""
        if prefix or set(map(type, given)) != {str}:
            given = [self._key(own, prefix, number) for own, number in zip(given, batch.numbers, strict=True)]
        try:
            return encode_keys(given)
        except SchemaError:
            raise _Misfit(
                f"has an id that is empty, not Unicode, or over {MAX_KEY:,} bytes. Mend it."
            ) from None

    def _key(self, given: Any, prefix: str, number: int) -> str:
        source = self._rules.id_from or KEY
        if given is None and not self._rules.id_from:
            return f"{self._stem}/{number}"
        if given is None:
            columns = ", ".join(f"{name!r:.40}" for name in list(self.choice.met)[:20])
            raise _Misfit(
                f"has no {source!r} to take its id from. Check id_from=; the columns are {columns}."
            )
        if type(given) not in (str, int):
            raise _Misfit(
                f"has {given!r:.60} as its {source!r}, but an id is text or a whole number. Mend it."
            )
        return f"{prefix}{given}" if given != "" else ""

    def _fits_segment(self, ready: _Ready) -> bool:
        written = self._types.written
        for name, column in ready.columns.items():
            if column is None or (name in written and written[name] != forms.word_for(column[0])):
                return False
        return True

    def _write(self, ready: _Ready) -> None:
        if self._writer.rows + len(ready.keys) > MAX_SEGMENT_ROWS:
            limit = MAX_SEGMENT_ROWS * 15 // 16
            raise SchemaError(
                f"{self._unit.piece.file.label} has more than the limit of {limit:,} rows. Split it."
            )
        rows = self._writer.add_keys(ready.keys)
        for name, column in ready.columns.items():
            assert column
            own, places, encoded = column
            if name not in self._unit.stored:
                self._types.written[name] = forms.word_for(own)
            self._writer.named_column(name, own).add(rows[places], *encoded)
        for name, marks in ready.nulls.items():
            self._nulls[name].append((self._samples, np.packbits(marks)))
            check_field_count(len(self._nulls), name)
        self._valued.update(ready.columns)
        self._samples += len(rows)

    def written_nulls(self, rows: int) -> dict[str, Any]:
        """A null gives no value, so its column keeps its type. These facts let an export write it again."""
        nulls = {}
        for name, parts in self._nulls.items() if rows else ():
            marks = np.zeros(rows, bool)
            for start, bits in parts:
                marks[start + np.flatnonzero(np.unpackbits(bits))] = True
            nulls[name] = pack_marks(marks)
        return {"nulls": nulls, "valueless": [name for name in nulls if name not in self._valued]}

    def give_up(self, damage: TableDamage, keeps_rows: bool) -> None:
        part = "that part of the file" if self._unit.piece.span else "the file"
        if keeps_rows:
            self._errors.append(f"{damage} The {self._samples:,} rows of {part} before that were kept.")
            return
        self._errors = [f"{damage} All of {part} was left out."]
        self._samples = self._skipped = self._nbytes = 0
        self._facts = ColumnFacts()

    def outcome(self) -> Outcome:
        self._facts.met = list(self.choice.met)
        if self._skipped > _LISTED_FAULTS:
            more = self._skipped - _LISTED_FAULTS
            self._errors.append(f"{more:,} more rows of {self._unit.piece.file.label} were left out.")
        samples = self._samples if self._facts.is_settled else 0
        errors = tuple(error.encode(errors="backslashreplace") for error in self._errors)
        self._facts.met = [name.encode(errors="replace").decode() for name in self._facts.met]
        return Outcome(samples, self._nbytes, self._skipped, errors, msgspec.msgpack.encode(self._facts))


def _values_at(batch: RowBatch, path: str) -> list[Any] | None:
    """A column, whose own name may have dots; or else a key inside one."""
    if path in batch.columns:
        return batch.columns[path].as_written()
    name, *keys = path.split(".")
    if name not in batch.columns:
        return None
    values = batch.columns[name].as_written()
    for key in keys:
        values = [value.get(key) if isinstance(value, dict) else None for value in values]
    return values
