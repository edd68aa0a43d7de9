"""Conditions and queries over a selection. DuckDB runs them, and is given only what they name."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence, Set
from contextlib import closing, contextmanager, suppress
from itertools import chain, islice
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa

from chunkstore.checks import suggest
from chunkstore.codecs.kinds import is_document, type_of_field
from chunkstore.codecs.values import numpy_dtype
from chunkstore.errors import ChunkstoreError, UnknownKeyError, UsageError
from chunkstore.format.manifest import KEY, Field
from chunkstore.format.rows import Ints
from chunkstore.read.selection import Criterion, Selection, unknown_field
from chunkstore.tables import syntax
from chunkstore.tables.documents import DocumentColumn
from chunkstore.tables.engine import TABLE, Engine
from chunkstore.tables.readings import Need, is_scanned
from chunkstore.tables.references import SOURCE, KeyPath, Name, References, Wanted, quoted, sql_name
from chunkstore.tables.rewriting import Rewriter
from chunkstore.tables.settled_uses import fit_to_table
from chunkstore.tables.settling import STAND_IN, json_text, not_unicode, with_stand_ins, without_nan
from chunkstore.tables.streams import SampleTable, is_left_as_bytes
from chunkstore.tables.thresholds import thresholds_of
from chunkstore.tables.uses import Uses
from chunkstore.tables.verdicts import Condition, Judge, blank_columns
from chunkstore.threads import ordered_map, usable_cores

_INDEX = "__index of the sample__"
_SELECT = f"SELECT {quoted(_INDEX)} FROM {TABLE} WHERE\n"
_CLAUSES = ("modifiers", "group_expressions", "group_sets", "having", "qualify", "sample")
_SAMPLES_FOR_HINTS = 100
_BATCHES_A_TURN = 4
_QUICK_TURNS = 4
"""So many turns of a quick condition are over before new threads would have paid for their memory."""
MOST_THREADS = 8
"""Each holds a batch, and more would only wait for the GIL."""
_ENGINE_ERRORS = (duckdb.Error, pa.ArrowException, OSError)
"""An error that DuckDB meets after its first batch comes through Arrow."""

UnseenKeys = set[tuple[str, KeyPath]]
"""The keys that a condition names and no judged sample has, each with its field."""


def where(
    selection: Selection,
    condition: str,
    parameters: Sequence[Any] = (),
    engine: Engine | None = None,
) -> Selection:
    """The samples for which the condition is true. A `Sandbox` as the engine bounds the work."""
    if engine is None:
        with closing(Engine()) as own:
            return where(selection, condition, parameters, own)
    statement = condition_on(selection, condition, parameters, engine)
    return selection.chosen(statement.matching_indexes(), statement.criterion)


def condition_on(
    selection: Selection, condition: str, parameters: Sequence[Any], engine: Engine
) -> Statement:
    if not isinstance(condition, str) or not condition.strip():
        raise UsageError(
            f'A condition is SQL, such as "cls = 3"; not {condition!r:.60}. For a function, use filter.'
        )
    statement = Statement(selection, _SELECT + condition, parameters, engine, "condition")
    if statement.tree["type"] != "SELECT_NODE" or any(map(statement.tree.get, _CLAUSES)):
        raise UsageError("A condition is only what follows WHERE. For ORDER BY, LIMIT and such, use a query.")
    return statement


@contextmanager
def query(selection: Selection, sql: str) -> Iterator[pa.RecordBatchReader]:
    """The result of one SELECT over the table `samples`. It must be read inside the block."""
    with closing(Engine(threads=usable_cores())) as engine:
        yield Statement(selection, sql, (), engine, "query").result()


class Statement:
    """One SELECT, parsed, and the table of what it names."""

    def __init__(
        self,
        selection: Selection,
        sql: str,
        parameters: Sequence[Any],
        engine: Engine,
        noun: str,
    ) -> None:
        self._selection = selection
        self._typed = sql
        self._sql = sql
        """What is run, once the statement has been rewritten."""
        self._parameters = list(map(_as_parameter, parameters))
        self._engine = engine
        self._noun = noun
        self._read_error: Exception | None = None
        schema = selection.snapshot.manifest.schema
        self._names = [KEY, *(field.name for field in schema), SOURCE]
        self.tree = syntax.parse(engine, sql, noun)
        self._references = References(self.tree, self._names)
        self._documents = {
            field.name: field
            for field in schema
            if is_document(field) and not is_left_as_bytes(selection, field)
        }
        uses = Uses(self.tree, self._references, self._documents)
        self._table = self._table_of(self._wanted(but=self._documents))
        self._rewriter = Rewriter(self.tree, engine, self._parameters, self._references)
        self._uses = uses.found(lambda node: self._rewriter.type_of(node, self._table.schema, uses.nodes))
        self._tolerant = {use.reading.field for use in self._uses if use.reading.need == Need("validity")}

    def _wanted(self, but: Collection[str] = ()) -> dict[str, Wanted]:
        named = self._references.wanted
        wanted = {name: named[name] for name in self._names if name in named and name not in but}
        _check_cases([(name, *path) for name, own in wanted.items() for path in own.paths])
        for field in self._selection.snapshot.manifest.schema:
            if self._noun == "condition" and field.name in wanted and _is_float(field):
                wanted[field.name].only_presence = False  # A NaN is there, and counts as null.
        return wanted

    def _table_of(self, wanted: dict[str, Wanted], tolerant: Collection[str] = ()) -> SampleTable:
        table = SampleTable(self._selection, wanted, stand_ins=[], tolerant=tolerant)
        if self._noun == "condition" or not self._references.wanted:
            table.index_column = _INDEX
        return table

    @property
    def criterion(self) -> Criterion:
        schema = self._selection.snapshot.manifest.schema
        fields = tuple(field for field in schema if field.name in self._references.wanted)
        return Criterion(fields, self._selection.rows if self._references.table_count > 1 else None)

    @property
    def is_by_sample(self) -> bool:
        """Whether a condition can judge each sample alone."""
        is_plain = self._references.table_count == 1 and not self._references.wants_all
        with self._explaining():
            return is_plain and not self._rewriter.shadows(self._documents)

    @property
    def settles(self) -> bool:
        """Whether a batch's types depend on the batches before it, as those of npy files do."""
        return self._table.settles

    @property
    def holds_the_gil(self) -> bool:
        """Whether it must decode documents into Python objects, which threads cannot do side by side."""
        return not all(is_scanned(self._documents[use.reading.field], use.reading) for use in self._uses)

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except _ENGINE_ERRORS as error:
            raise self._explain(error) from None

    def matching_indexes(self) -> Ints:
        if self.is_by_sample:
            indexes, unseen = self.judge(lambda amount: None, usable_cores())
            self.check_keys(unseen)
            return indexes
        with self._explaining():
            self._settle()
            found = self._engine.run(self._sql, self._parameters, _Rescanned(self, hides_nan=True))[0]
        # A subquery becomes a join, which keeps no order.
        return np.sort(found.to_numpy(), kind="stable").astype(np.int64)

    def judge(self, advance: Callable[[int], None], threads: int) -> tuple[Ints, UnseenKeys]:
        """The indexes that meet a condition which `is_by_sample`. The threads change no result."""
        with self._explaining():
            return self._judge_batches(advance, 1 if self.settles else min(threads, MOST_THREADS))

    def check_keys(self, unseen: UnseenKeys) -> None:
        """Refuse a key that no sample of the whole version has."""
        for name, path in sorted(unseen):
            self._table.check_key(self._documents[name], path, self._engine.check)

    def _judge_batches(self, advance: Callable[[int], None], threads: int) -> tuple[Ints, UnseenKeys]:
        judge = self._make_judge()
        count = len(self._selection)
        spans = self._table.spans([self._documents[name] for name in judge.sources])
        turns = _in_turns(spans, count // (2 * threads) if judge.sources else 0)
        first = list(islice(turns, 1))
        turns_alone = _QUICK_TURNS if judge.is_quick else 1
        is_shared = threads > 1 and bool(first) and first[0][-1].stop * turns_alone < count

        def take_turn(turn: list[slice]) -> tuple[int, Ints]:
            return turn[-1].stop - turn[0].start, judge.matching(turn)

        found = [np.empty(0, np.int64)]
        with closing(ordered_map(take_turn, chain(first, turns), threads if is_shared else 0)) as results:
            for judged, indexes in results:
                found.append(indexes)
                advance(judged)
        unseen = {(name, path) for name, source in judge.sources.items() for path in source.unseen}
        return np.concatenate(found), unseen

    def _make_judge(self) -> Judge:
        table = self._table
        if table.settles:
            # The first batch shows what arrays hold, which decides where a NaN may be.
            for span in islice(table.spans(), 1):
                table.read(span, {})
        uses = {self._rewriter.give_column(use, f"#{turn}"): use for turn, use in enumerate(self._uses, 1)}
        self._rewriter.hide_nan(pa.schema([*table.schema, *blank_columns(uses)]), True)
        self._sql = self._rewriter.sql(self._typed)
        item_keys = {key for name in self._references.unknown for key in name[1:]}
        thresholds = thresholds_of(self.tree["where_clause"], self._parameters)
        condition = Condition(self._sql, self._parameters, thresholds, self._hide_nan)
        judge = Judge(table, uses, condition, self._engine, self._tolerant, item_keys)
        # A mistaken name is found before anything is read. The first batch, if there is one, shows the rest.
        if self._has_doubtful_name() or not len(self._selection):
            self._engine.run(self._sql, self._parameters, judge.empty_table())
        return judge

    def _has_doubtful_name(self) -> bool:
        return bool(set(self._references.unknown) - {(_INDEX,)})

    def _settle(self) -> None:
        """Give each column one type for all the samples, and fit the statement to those types."""
        self._table = self._table_of(self._wanted(), self._tolerant)
        if self._has_doubtful_name():
            try:
                self._engine.run(self._sql, self._parameters, self._table.schema.empty_table())
            except duckdb.Error as error:
                if not self._table.settles or self._unknown_name(error):
                    raise
        self._table.settle()
        self._table.check_keys()
        fit_to_table(self._table, self._uses, self._rewriter, self._references, self._tolerant)
        self._rewriter.hide_nan(self._table.schema, self._noun == "condition")
        self._sql = self._rewriter.sql(self._typed)

    def _hide_nan(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        tested = {name[0] for name in self._references.tested_for_nan} | self._rewriter.columns_with_nan
        arrays = [batch[name] if name in tested else without_nan(batch[name]) for name in batch.schema.names]
        return pa.record_batch(arrays, schema=batch.schema)

    def result(self) -> pa.RecordBatchReader:
        with self._explaining():
            self._settle()
            reader = self._engine.stream(self._sql, self._parameters, _Rescanned(self, hides_nan=False))
        # `*` also gives the columns that were added for uses.
        shown = [
            place for place, name in enumerate(reader.schema.names) if name not in self._rewriter.columns
        ]
        schema = pa.schema(map(reader.schema.field, shown))
        return pa.RecordBatchReader.from_batches(schema, self._explained(reader, shown))

    def _explained(self, reader: pa.RecordBatchReader, shown: list[int]) -> Iterator[pa.RecordBatch]:
        stand_ins = self._table.stand_ins
        with self._explaining():
            for batch in (whole.select(shown) for whole in reader):
                if stand_ins and STAND_IN.search(json_text([own.to_pylist() for own in batch.columns])):
                    raise not_unicode(stand_ins[0])
                yield batch

    def scan(self, hides_nan: bool) -> pa.RecordBatchReader:
        def batches() -> Iterator[pa.RecordBatch]:
            try:
                for batch in self._table.batches():
                    yield self._hide_nan(batch) if hides_nan else batch
            except ChunkstoreError as error:
                # Only its text would come back through DuckDB.
                self._read_error = error
                raise

        return pa.RecordBatchReader.from_batches(self._table.schema, batches())

    def _explain(self, error: Exception) -> Exception:
        if self._read_error:
            return self._read_error
        name = self._unknown_name(error)
        if name:
            return self._unknown_column(name)
        cause = str(error).partition("\n\nLINE ")[0].partition("\n\tCandidate")[0].strip().removesuffix(".")
        if isinstance(error, duckdb.PermissionException):
            return UsageError(f"The {self._noun} failed: SQL here sees no file. To bring one in, use join.")
        return UsageError(f"The {self._noun} failed. {cause}.")

    def _unknown_name(self, error: Exception) -> Name | None:
        for name in self._references.unknown:
            for kind in ("column", "table"):
                if f'Referenced {kind} "{name[0]}' in str(error) or f'column named "{name[0]}"' in str(error):
                    return name
        return None

    def _unknown_column(self, name: Name) -> UnknownKeyError:
        """Its hint may be a field whose name has a dot, or a key of the first samples' JSON."""
        typed = ".".join(name)
        spellings = {known.lower(): sql_name(known) for known in self._names}
        for known in self._names:
            if typed.startswith(f"{known}."):
                spellings[typed.lower()] = sql_name(known, *typed[len(known) + 1 :].split("."))
        near = suggest(typed, spellings, 0.75) or suggest(name[0], spellings, 0.7)
        if not near:
            spellings = self._first_keys() | spellings
            near = suggest(typed, spellings)
        if near:
            return UnknownKeyError(f"There is no column {typed!r}. Did you mean {spellings[near]}?")
        error = unknown_field(typed, self._names[:-1])
        if quoted(typed) in self._typed:
            return UnknownKeyError(f"{error} Text goes in single quotes.")
        return error

    def _first_keys(self) -> dict[str, str]:
        keys = {}
        snapshot = self._selection.snapshot
        for field in filter(is_document, snapshot.manifest.schema):
            column = DocumentColumn(snapshot, field, skips_broken=True)
            with suppress(ChunkstoreError):
                column.settle(self._selection.positions(0, _SAMPLES_FOR_HINTS))
            keys.update({key.lower(): sql_name(field.name, key) for key in column.parts[()].keys})
        return keys


class _Rescanned:
    """What DuckDB takes for a table, and may scan several times."""

    def __init__(self, statement: Statement, hides_nan: bool) -> None:
        self._statement = statement
        self._hides_nan = hides_nan

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any:
        return self._statement.scan(self._hides_nan).__arrow_c_stream__(requested_schema)


def _in_turns(spans: Iterator[slice], samples: int) -> Iterator[list[slice]]:
    """The batches that a thread takes at once: a few, or fewer once they have so many samples."""
    turn: list[slice] = []
    for span in spans:
        turn.append(span)
        if len(turn) == _BATCHES_A_TURN or span.stop - turn[0].start >= samples:
            yield turn
            turn = []
    if turn:
        yield turn


def _as_parameter(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        if value.dtype == "M8[ns]":
            value = value.astype("M8[us]")  # Or it would become a number.
        return _as_parameter(value.tolist())
    if isinstance(value, Set | list | tuple):
        return list(map(_as_parameter, value))
    if isinstance(value, str):
        return with_stand_ins(value)
    return value


def _is_float(field: Field) -> bool:
    return type_of_field(field).is_number and numpy_dtype(field.dtype).kind not in "biu"


def _check_cases(names: list[Name]) -> None:
    """DuckDB would take one of two such names for the other."""
    seen: dict[Name, Name] = {}
    for name in names:
        for depth in range(1, len(name) + 1):
            own = name[:depth]
            other = seen.setdefault(tuple(part.lower() for part in own), own)
            if other != own:
                raise UsageError(
                    f"{sql_name(*other)} and {sql_name(*own)} differ only in case, which SQL cannot tell "
                    "apart. Name one of them at a time."
                )
