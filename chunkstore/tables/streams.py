"""A selection as a stream of Arrow batches, in bounded memory."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from itertools import islice
from weakref import WeakKeyDictionary

import numpy as np
import pyarrow as pa

from chunkstore.checks import suggest
from chunkstore.codecs.kinds import is_document, type_of_field
from chunkstore.errors import UnknownKeyError
from chunkstore.format.manifest import KEY, KEY_FIELD, Field
from chunkstore.format.rows import Ints
from chunkstore.read.passes import cut_by_size, read_ahead
from chunkstore.read.selection import Selection
from chunkstore.storage.mapping import keep_freed_memory
from chunkstore.tables.arrow_columns import (
    ArrowColumn,
    PresenceColumn,
    SourceColumn,
    column_of,
)
from chunkstore.tables.buffers import read_sizes
from chunkstore.tables.documents import DocumentColumn, Fetched
from chunkstore.tables.references import SOURCE, KeyPath, Wanted, sql_name
from chunkstore.tables.settling import StandIns
from chunkstore.threads import usable_cores

_BATCH_BYTES = 8 << 20
_DECODED_BATCH_BYTES = 6 << 20
"""Values that become Python objects grow several times over."""
_NUMBERS_BYTES = 4 << 20
_BATCH_ROWS = 1 << 18
_DECODED_BATCH_ROWS = 1 << 15
_LISTED_KEYS = 20

_settled: WeakKeyDictionary[Selection, dict[tuple[Field, ...], SampleTable]] = WeakKeyDictionary()


class SampleTable:
    """Some columns of a selection's samples. It can be streamed any number of times."""

    def __init__(
        self,
        selection: Selection,
        wanted: Mapping[str, Wanted],
        stand_ins: StandIns = None,
        tolerant: Collection[str] = (),
    ) -> None:
        """The broken documents of the `tolerant` fields are null."""
        self.stand_ins = stand_ins
        self._tolerant = tolerant
        # With a snapshot of its own, a scan neither fills nor evicts what the dataset keeps for other reads.
        self.selection = selection.but(snapshot=selection.snapshot.for_one_pass())
        self.columns: dict[str, ArrowColumn] = {}
        self._unsettled: list[str] = []
        for name, own in wanted.items():
            self.add(name, self._column(name, own))
        self.index_column: str | None = None
        """The name of one more column, if there is to be one, with each sample's index in the selection."""

    def add(self, name: str, column: ArrowColumn) -> None:
        column.stand_ins = self.stand_ins
        self.columns[name] = column
        if column.settles:
            self._unsettled.append(name)

    def _column(self, name: str, wanted: Wanted) -> ArrowColumn:
        snapshot = self.selection.snapshot
        if name == SOURCE:
            return SourceColumn(snapshot, KEY_FIELD)
        field = self.selection.stored_field(name)
        column = _column_for(self.selection, field, wanted.paths, name in self._tolerant)
        # A document may be there and hold null.
        if wanted.only_presence and not isinstance(column, DocumentColumn):
            return PresenceColumn(snapshot, field)
        return column

    @property
    def settles(self) -> bool:
        return any(column.settles for column in self.columns.values())

    @property
    def schema(self) -> pa.Schema:
        """It is final once every batch has been read or settled."""
        fields = [(name, column.type) for name, column in self.columns.items()]
        if self.index_column:
            fields.append((self.index_column, pa.int64()))
        return pa.schema(fields)

    def spans(self, documents: Collection[Field] = ()) -> Iterator[slice]:
        """The indexes of each batch. It leaves room for these fields, which the caller decodes beside it."""
        keep_freed_memory()
        columns = self.columns.values()
        fields = [column.field for column in columns if not isinstance(column, PresenceColumn | SourceColumn)]
        return self._spans(
            self.selection, [*dict.fromkeys([*fields, *documents])], self.settles or bool(documents)
        )

    @staticmethod
    def _spans(selection: Selection, fields: list[Field], decodes: bool) -> Iterator[slice]:
        budget = _DECODED_BATCH_BYTES if decodes else _BATCH_BYTES
        most = _DECODED_BATCH_ROWS if decodes else _BATCH_ROWS
        numbers = [field for field in fields if type_of_field(field).is_number]
        if numbers and len(numbers) == len(fields):
            most = max(_NUMBERS_BYTES // (8 * len(numbers)), 1)
        for first in range(0, len(selection), most):
            if len(numbers) == len(fields):
                yield slice(first, min(first + most, len(selection)))
                continue
            positions = selection.rows[first : first + most]
            sizes = np.full(len(positions), 8 * len(numbers))
            for field in fields:
                if field not in numbers:
                    sizes += np.maximum(read_sizes(selection.snapshot, positions, field), 8)
            for part in cut_by_size(sizes, budget, most):
                yield slice(first + part.start, first + part.stop)

    def batches(self) -> Iterator[pa.RecordBatch]:
        return (batch for _, batch in self._spans_and_batches())

    def _spans_and_batches(self) -> Iterator[tuple[slice, pa.RecordBatch]]:
        documents = {name: own for name, own in self.columns.items() if isinstance(own, DocumentColumn)}
        for span, fetched in self._fetch_ahead(documents, self.spans()):
            yield span, self.read(span, fetched)

    def _fetch_ahead(
        self, columns: Mapping[str, DocumentColumn], spans: Iterator[slice]
    ) -> Iterator[tuple[slice, dict[str, Fetched]]]:
        """Threads fetch the later batches, if the first has settled types that Arrow can parse."""

        def fetch(span: slice) -> tuple[slice, dict[str, Fetched]]:
            if not columns:
                return span, {}
            positions = self.selection.rows[span]
            return span, {name: column.fetch(positions) for name, column in columns.items()}

        yield from map(fetch, islice(spans, 1))
        parses = any(column.parses_in_fetch for column in columns.values())
        yield from read_ahead(fetch, spans, enabled=parses and usable_cores() > 1)

    def read(self, span: slice, fetched: Mapping[str, Fetched]) -> pa.RecordBatch:
        """It reads the columns that have not been fetched."""
        return self.as_batch(span, self.read_arrays(span, fetched))

    def read_arrays(self, span: slice, fetched: Mapping[str, Fetched]) -> dict[str, pa.Array]:
        """`read`, but for the index."""
        positions = self.selection.rows[span]
        arrays = {}
        for name, column in self.columns.items():
            if isinstance(column, DocumentColumn) and name in fetched:
                arrays[name] = column.finish(fetched[name])
            else:
                arrays[name] = column.read(positions)
        return arrays

    def as_batch(self, span: slice, arrays: dict[str, pa.Array]) -> pa.RecordBatch:
        if self.index_column:
            arrays = arrays | {self.index_column: pa.array(np.arange(span.start, span.stop))}
        return pa.record_batch(arrays)

    def read_all(self) -> pa.Table:
        """The whole table, most often in one pass.

        Types are settled as the batches go by. Those that were read under narrower ones are read again.
        """
        runs = []
        types = None
        for span, batch in self._spans_and_batches():
            # JSON text has the type of text, so the schema would not show a change from one to the other.
            own_types = (batch.schema, self.json_text_names())
            if own_types != types:
                types = own_types
            runs.append((span, types, batch))
        self._unsettled = []
        batches = [batch if own is types else self.read(span, {}) for span, own, batch in runs]
        return pa.Table.from_batches(batches, self.schema)

    def json_text_names(self) -> list[KeyPath]:
        """The fields and keys whose values have no one type."""
        return [
            (name, *path, *inner)
            for name, column in self.columns.items()
            if isinstance(column, DocumentColumn)
            for path, part in column.parts.items()
            for inner in part.json_text_paths()
        ]

    def spellings(self, name: str, path: KeyPath) -> list[KeyPath]:
        """What SQL would take for this key, where it is read as a part of something larger."""
        column = self.columns[name]
        if not isinstance(column, DocumentColumn):
            return []
        return [
            (name, *outer, *rest)
            for outer, part in column.parts.items()
            if path[: len(outer)] == outer
            for rest in part.spellings(path[len(outer) :])
        ]

    def settle(self) -> None:
        """Make the schema final, by one pass over the fields whose types depend on their values."""
        for name in self._unsettled:
            column = self.columns[name]
            if isinstance(column, DocumentColumn):
                spans = self._spans(self.selection, [column.field], decodes=True)
                for _, fetched in self._fetch_ahead({name: column}, spans):
                    column.settle_fetched(fetched[name])
            else:
                for positions in self._batches_of(self.selection, column.field):
                    column.settle(positions)
        self._unsettled = []

    def _batches_of(self, selection: Selection, field: Field) -> Iterator[Ints]:
        for span in self._spans(selection, [field], decodes=True):
            yield selection.positions(span.start, span.stop)

    def check_keys(self) -> None:
        """Once all is settled, refuse a key that no sample has. One that only this view lacks is null."""
        for column in self.columns.values():
            if isinstance(column, DocumentColumn):
                for path, part in column.parts.items():
                    if path and not part.kinds:
                        self.check_key(column.field, path)

    def check_key(self, field: Field, path: KeyPath, before_batch: Callable[[], None] = lambda: None) -> None:
        """Refuse a key that no sample of the dataset has."""
        snapshot = self.selection.snapshot
        column = DocumentColumn(snapshot, field, skips_broken=True)
        known: dict[str, None] = {}
        deepest = 0
        for positions in self._batches_of(Selection.whole(snapshot), field):
            before_batch()
            values = column.values_at_paths(column.fetch(positions))[()]
            for depth, key in enumerate(path):
                objects = [value for value in values if isinstance(value, dict)]
                values = [item[key] for item in objects if key in item]
                if depth > deepest:
                    known = {}
                    deepest = depth
                if not values:
                    if depth == deepest and len(known) < 100 * _LISTED_KEYS:
                        known.update((str(name), None) for item in objects for name in item)
                    break
            else:
                return
        if field.length:
            raise _unknown_path((field.name, *path[:deepest]), path[deepest], list(known))

    def reader(self) -> pa.RecordBatchReader:
        self.settle()
        return pa.RecordBatchReader.from_batches(self.schema, self.batches())


def is_left_as_bytes(selection: Selection, field: Field) -> bool:
    """Whether the view decodes, but not this field."""
    return type_of_field(field).is_bytes and selection.decoder is not None and not selection.decoder_of(field)


def _column_for(
    selection: Selection, field: Field, paths: Collection[KeyPath], skips_broken: bool
) -> ArrowColumn:
    """`paths` are the parts of its values that are wanted, if they have parts."""
    snapshot = selection.snapshot
    if is_left_as_bytes(selection, field):
        return ArrowColumn(snapshot, field)
    if is_document(field):
        return DocumentColumn(snapshot, field, paths, skips_broken)
    return column_of(snapshot, field)


def _unknown_path(parent: KeyPath, key: str, known: list[str]) -> UnknownKeyError:
    near = suggest(key, known)
    if near:
        remedy = f"Did you mean {sql_name(*parent, near)}?"
    elif known:
        remedy = f"The keys of {sql_name(*parent)} are: {', '.join(map(sql_name, known[:_LISTED_KEYS]))}"
        remedy += ", ..." if len(known) > _LISTED_KEYS else "."
    else:
        remedy = f"{sql_name(*parent)} has no keys."
    return UnknownKeyError(f"No sample has {sql_name(*parent, key)}. {remedy}")


def stream_of(selection: Selection, fields: tuple[Field, ...]) -> pa.RecordBatchReader:
    """The id and these fields. Their types are settled only once, since DuckDB asks for several streams."""
    tables = _settled.setdefault(selection, {})
    if fields not in tables:
        names = [KEY, *(field.name for field in fields)]
        if selection.with_source:
            names.append(SOURCE)
        table = SampleTable(selection, {name: Wanted.whole() for name in names})
        table.settle()
        tables[fields] = table
    return tables[fields].reader()
