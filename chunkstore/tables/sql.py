"""Conditions and queries over a selection. DuckDB runs them, and is given only what they name."""

from __future__ import annotations

import json
import warnings
from collections.abc import Iterator, Sequence, Set
from contextlib import closing, contextmanager, suppress
from difflib import get_close_matches
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from chunkstore.codecs.values import numpy_dtype
from chunkstore.errors import ChunkstoreError, UnknownKeyError, UsageError
from chunkstore.format.manifest import KEY, Field
from chunkstore.format.rows import Ints
from chunkstore.parallel import usable_cores
from chunkstore.read.selection import Criterion, Selection, unknown_field
from chunkstore.tables.documents import DocumentColumn
from chunkstore.tables.engine import Engine
from chunkstore.tables.forms import is_document
from chunkstore.tables.references import SOURCE, TABLE, Name, Node, References, quoted, sql_name
from chunkstore.tables.streams import SampleTable

_INDEX = "__index of the sample__"
_SELECT = f"SELECT {quoted(_INDEX)} FROM {TABLE} WHERE\n"
_CLAUSES = ("modifiers", "group_expressions", "group_sets", "having", "qualify", "sample")
_SAMPLES_FOR_HINTS = 100
_ENGINE_ERRORS = (duckdb.Error, pa.ArrowException, OSError)
"""An error that DuckDB meets after its first batch comes through Arrow."""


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
    if not isinstance(condition, str) or not condition.strip():
        raise UsageError(
            f'A condition is SQL, such as "cls = 3"; not {condition!r:.60}. For a function, use filter.'
        )
    statement = _Statement(selection, _SELECT + condition, parameters, engine, "condition")
    if statement.tree["type"] != "SELECT_NODE" or any(map(statement.tree.get, _CLAUSES)):
        raise UsageError("A condition is only what follows WHERE. For ORDER BY, LIMIT and such, use a query.")
    return selection.chosen(statement.matching_indexes(), statement.criterion)


@contextmanager
def query(selection: Selection, sql: str) -> Iterator[pa.RecordBatchReader]:
    """The result of one SELECT over the table `samples`. It must be read inside the block."""
    with closing(Engine(threads=usable_cores())) as engine:
        yield _Statement(selection, sql, (), engine, "query").result()


class _Statement:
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
        self._sql = sql
        self._parameters = list(map(_as_parameter, parameters))
        self._engine = engine
        self._noun = noun
        self._names = [KEY, *selection.snapshot.manifest.fields, SOURCE]
        self.tree = self._parse()
        self._references = References(self.tree, self._names)
        named = self._references.wanted
        wanted = {name: named[name] for name in self._names if name in named}
        _check_cases([(name, *path) for name, own in wanted.items() for path in own.paths])
        for field in selection.snapshot.manifest.schema:
            if noun == "condition" and field.name in wanted and _is_float(field):
                wanted[field.name].only_presence = False  # A NaN is there, and counts as null.
        self._table = SampleTable(selection, wanted)
        if noun == "condition" or not wanted:
            self._table.index_column = _INDEX
        self._read_error: Exception | None = None

    @property
    def criterion(self) -> Criterion:
        schema = self._selection.snapshot.manifest.schema
        fields = tuple(field for field in schema if field.name in self._references.wanted)
        return Criterion(fields, self._selection.rows if self._references.table_count > 1 else None)

    def _parse(self) -> Node:
        try:
            self._sql.encode()
            reply = self._engine.run("SELECT json_serialize_sql(?::VARCHAR)", [self._sql])
            parsed = json.loads(reply[0][0].as_py())
        except (UnicodeError, RecursionError):
            raise UsageError(f"The {self._noun} is not valid Unicode, or is nested too deeply.") from None
        if parsed["error"] and parsed["error_type"] == "parser":
            raise UsageError(f"The {self._noun} is not valid SQL: {parsed['error_message']}.")
        if parsed["error"] or len(parsed["statements"]) != 1:
            raise UsageError(f"The {self._noun} must be one statement that only reads, such as a SELECT.")
        return parsed["statements"][0]["node"]

    def matching_indexes(self) -> Ints:
        self._try_on_no_samples()
        if self._references.table_count > 1:
            self._table.settle()
            found = [self._run(_Rescanned(self, hides_nan=True))]
        else:
            found = self._match_batches()
        self._check_spellings()
        self._warn_of_json_text()
        return np.concatenate([np.empty(0, np.int64), *found])

    def _try_on_no_samples(self) -> None:
        """Find a mistaken name before anything is read. The first batch, if there is one, shows the rest."""
        doubtful = set(self._references.unknown) - {(_INDEX,)}
        if not doubtful and len(self._selection):
            return
        try:
            self._engine.run(self._sql, self._parameters, self._table.schema.empty_table())
        except duckdb.Error as error:
            if not self._table.settles or self._unknown_name(error):
                raise self._explain(error) from None

    def _match_batches(self) -> list[Ints]:
        results = self._table.map_settling(self._match_batch, self._engine.check)
        for result in results:
            if isinstance(result, Exception):
                raise self._explain(result) from None
        return results

    def _match_batch(self, batch: pa.RecordBatch) -> Any:
        """The indexes; or the error, if it may yet go away under wider types."""
        try:
            return self._indexes(pa.table(self._hide_nan(batch)))
        except _ENGINE_ERRORS as error:
            if not self._table.settles or isinstance(error, duckdb.CatalogException):
                raise self._explain(error) from None
            return error.with_traceback(None)

    def _hide_nan(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        arrays = [self._without_nan(batch[name], (name,)) for name in batch.schema.names]
        return pa.record_batch(arrays, schema=batch.schema)

    def _without_nan(self, array: pa.Array, name: Name) -> pa.Array:
        """DuckDB puts NaN above every number, so that `score > 0.9` would choose the scores that failed."""
        if pa.types.is_struct(array.type):
            children = [
                self._without_nan(array.field(place), (*name, field.name))
                for place, field in enumerate(array.type)
            ]
            return pa.StructArray.from_arrays(children, fields=list(array.type), mask=array.is_null())
        if pa.types.is_floating(array.type) and name not in self._references.tested_for_nan:
            # A minimum passes on any NaN, and takes a fifth of the time of a test of each value.
            may_have_nan = array.null_count or np.isnan(array.to_numpy().min(initial=0))
            if may_have_nan:
                return pc.if_else(pc.is_nan(array), None, array)
        return array

    def _indexes(self, table: Any) -> Ints:
        # A subquery becomes a join, which keeps no order.
        return np.sort(self._engine.run(self._sql, self._parameters, table)[0].to_numpy(), kind="stable")

    def _run(self, table: Any) -> Ints:
        try:
            return self._indexes(table)
        except _ENGINE_ERRORS as error:
            raise self._explain(error) from None

    def result(self) -> pa.RecordBatchReader:
        if self._references.unknown:
            self._try_on_no_samples()
        self._table.settle()
        self._check_spellings()
        try:
            reader = self._engine.stream(self._sql, self._parameters, _Rescanned(self, hides_nan=False))
        except _ENGINE_ERRORS as error:
            raise self._explain(error) from None
        self._warn_of_json_text()
        return pa.RecordBatchReader.from_batches(reader.schema, self._explained(reader))

    def _explained(self, reader: pa.RecordBatchReader) -> Iterator[pa.RecordBatch]:
        try:
            yield from reader
        except _ENGINE_ERRORS as error:
            raise self._explain(error) from None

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

    def _check_spellings(self) -> None:
        """In an object that is read whole, DuckDB would take the first of `W` and `w` for either."""
        for name, wanted in self._references.wanted.items():
            for path in wanted.paths:
                found = self._table.spellings(name, path)
                if len(found) > 1:
                    raise UsageError(
                        f"{sql_name(*found[0])} and {sql_name(*found[1])} differ only in case, which SQL "
                        "cannot tell apart. Name only the one key, and not the object that has both."
                    )

    def _warn_of_json_text(self) -> None:
        for name in self._references.compared.intersection(self._table.json_text_names()):
            warnings.warn(_json_text_note(name), stacklevel=6)

    def _explain(self, error: Exception) -> Exception:
        if self._read_error:
            return self._read_error
        name = self._unknown_name(error)
        if name:
            return self._unknown_column(name)
        cause = str(error).partition("\n\nLINE ")[0].partition("\n\tCandidate")[0].strip().removesuffix(".")
        if isinstance(error, duckdb.PermissionException):
            return UsageError(f"The {self._noun} failed: SQL here sees no file. To bring one in, use join.")
        notes = [_json_text_note(name) for name in self._table.json_text_names()[:1]]
        return UsageError(" ".join([f"The {self._noun} failed. {cause}.", *notes]))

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
        near = get_close_matches(typed.lower(), spellings, 1, 0.75)
        near = near or get_close_matches(name[0].lower(), spellings, 1, 0.7)
        if not near:
            spellings = self._first_keys() | spellings
            near = get_close_matches(typed.lower(), spellings, 1)
        if near:
            return UnknownKeyError(f"There is no column {typed!r}. Did you mean {spellings[near[0]]}?")
        error = unknown_field(typed, self._names[:-1])
        if quoted(typed) in self._sql:
            return UnknownKeyError(f"{error} Text goes in single quotes.")
        return error

    def _first_keys(self) -> dict[str, str]:
        keys = {}
        snapshot = self._selection.snapshot
        for field in filter(is_document, snapshot.manifest.schema):
            column = DocumentColumn(snapshot, field)
            with suppress(ChunkstoreError):
                column.settle(self._selection.positions(0, _SAMPLES_FOR_HINTS))
            keys.update({key.lower(): sql_name(field.name, key) for key in column.parts[()].keys})
        return keys


class _Rescanned:
    """What DuckDB takes for a table, and may scan several times."""

    def __init__(self, statement: _Statement, hides_nan: bool) -> None:
        self._statement = statement
        self._hides_nan = hides_nan

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any:
        return self._statement.scan(self._hides_nan).__arrow_c_stream__(requested_schema)


def _as_parameter(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, Set):
        return list(value)
    return value


def _is_float(field: Field) -> bool:
    return bool(field.dtype) and field.kind != "array" and numpy_dtype(field.dtype).kind not in "biu"


def _json_text_note(name: Name) -> str:
    typed = sql_name(*name)
    return (
        f"No one type holds all the values of {typed}, so it is JSON text, in which strings have their "
        f"quotes. Use ({typed} ->> '$') for plain text, or TRY_CAST({typed} AS DOUBLE) for numbers."
    )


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
