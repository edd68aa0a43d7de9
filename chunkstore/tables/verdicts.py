"""Runs a condition so that each sample's verdict depends on that sample alone.

Each use of a document is a column of its own. A batch is cut into groups of samples whose values have the
same types, and DuckDB judges each group under those types. Nothing is settled over the whole view, so any
range of samples can be judged by itself.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from decimal import Decimal
from itertools import chain
from types import NoneType
from typing import Any, NamedTuple

import duckdb
import numpy as np
import pyarrow as pa

from chunkstore.errors import UsageError
from chunkstore.format.rows import Ints
from chunkstore.read.passes import as_array
from chunkstore.read.plans import groups
from chunkstore.tables.buffers import StoredValues
from chunkstore.tables.engine import Engine
from chunkstore.tables.readings import SCALAR_TYPES, FieldReadings, Reading, Values
from chunkstore.tables.references import sql_name
from chunkstore.tables.settling import Settled, text_array, without_nan
from chunkstore.tables.streams import SampleTable
from chunkstore.tables.syntax import function_of
from chunkstore.tables.thresholds import Thresholds
from chunkstore.tables.uses import Use

_JSON_TYPES = [*SCALAR_TYPES.values(), *map(pa.list_, (pa.null(), pa.int64(), pa.string()))]
"""The types of JSON, but for objects. A use that takes none of them is a mistake in the condition."""
_WAITING_BYTES = 4 << 20
_DECIMAL_BOUND = 10**38
_OF_VECTORS = re.compile(r"list_\w*(similarity|distance|_product)|<->|<=>")


class _Typed(NamedTuple):
    """Values as an array. If it `is_mixed`, some lists have items of several kinds, which are JSON text."""

    array: pa.Array
    is_mixed: bool = False


class Condition(NamedTuple):
    """A condition that is ready to be run.

    Attributes:
        sql: The statement, which gives the index of each sample that meets it.
        parameters: Its parameters.
        thresholds: The same condition, if it has that form.
        hide_nan: Puts null in place of NaN in a batch's other columns, where the statement needs that.
    """

    sql: str
    parameters: Sequence[Any]
    thresholds: Thresholds | None
    hide_nan: Callable[[pa.RecordBatch], pa.RecordBatch]


class Judge:
    """Finds the samples that meet a condition. Several threads may use it at once.

    Args:
        table: The other columns that the condition names, and the index of each sample.
        uses: Each use of a document, by the name of the column that the condition has in its place.
        condition: What the samples must meet.
        engine: What runs it.
        tolerant: The fields whose broken documents are null.
        item_keys: Keys that it names in the items of lists, which are null in an item that lacks them.
    """

    def __init__(
        self,
        table: SampleTable,
        uses: Mapping[str, Use],
        condition: Condition,
        engine: Engine,
        tolerant: Collection[str],
        item_keys: Collection[str],
    ) -> None:
        self._table = table
        self._uses = uses
        self._condition = condition
        self._engine = engine
        self._item_keys = item_keys
        self._takes: dict[tuple[str, pa.DataType], bool] = {}
        selection = table.selection
        self.sources: dict[str, FieldReadings] = {}
        for name in dict.fromkeys(use.reading.field for use in uses.values()):
            readings = [use.reading for use in uses.values() if use.reading.field == name]
            field = selection.stored_field(name)
            self.sources[name] = FieldReadings(selection.snapshot, field, readings, name in tolerant)

    @property
    def is_quick(self) -> bool:
        """Whether the condition only compares stored numbers with constants."""
        return not self.sources and self._condition.thresholds is not None

    def empty_table(self) -> pa.Table:
        """The statement's table with no rows, where each use is of the type that fits anywhere."""
        return pa.schema([*self._table.schema, *blank_columns(self._uses)]).empty_table()

    def matching(self, spans: Iterable[slice]) -> Ints:
        """The indexes of the samples that meet it, in some ranges of the view.

        A run of the statement has a cost of its own, so small tables of the same types share one.
        """
        parts = []
        waiting: list[pa.Table] = []

        def run_waiting() -> None:
            if waiting:
                table = pa.concat_tables(waiting)
                waiting.clear()
                parts.append(self._run(table)[0].to_numpy())

        try:
            for part in chain.from_iterable(map(self._parts, spans)):
                if isinstance(part, np.ndarray):
                    parts.append(part)
                    continue
                if waiting and waiting[0].schema != part.schema:
                    run_waiting()
                waiting.append(part)
                if sum(own.get_total_buffer_size() for own in waiting) >= _WAITING_BYTES:
                    run_waiting()
        except Exception:
            run_waiting()  # An error in earlier samples comes first.
            raise
        run_waiting()
        # A subquery becomes a join, which keeps no order.
        return np.sort(np.concatenate(parts), kind="stable")

    def _run(self, table: pa.Table) -> pa.Table:
        return self._engine.run(self._condition.sql, self._condition.parameters, table)

    def _parts(self, span: slice) -> Iterator[Ints | pa.Table]:
        """A batch as the indexes that meet the thresholds, and as tables for the statement."""
        self._engine.check()
        arrays = self._table.read_arrays(span, {})
        verdicts = None if self.sources else self._verdicts(pa.table(arrays))
        if verdicts is not None:
            yield verdicts.nonzero()[0] + span.start
            return
        batch = self._condition.hide_nan(self._table.as_batch(span, arrays))
        found: dict[Reading, Values] = {}
        for source in self.sources.values():
            stored, own = source.read(self._table.selection.rows[span])
            found.update((reading, _spread(stored, values)) for reading, values in own.items())
        for group, typed in self._groups(batch, found):
            table = self._with_uses(pa.table(group), typed)
            verdicts = self._verdicts(table) if self.sources else None
            if verdicts is None:
                yield table
            else:
                yield table[self._table.index_column].to_numpy()[verdicts.nonzero()[0]]

    def _verdicts(self, table: pa.Table) -> np.ndarray | None:
        thresholds = self._condition.thresholds
        return thresholds.verdicts(table) if thresholds else None

    def _groups(
        self, batch: pa.RecordBatch, found: Mapping[Reading, Any]
    ) -> Iterator[tuple[pa.RecordBatch, dict[Reading, _Typed]]]:
        """The batch in parts, within which each reading has one type."""
        typed = {}
        for reading, values in found.items():
            own = _as_one_type(values, self._item_keys)
            if own is None:
                break
            typed[reading] = own
        else:
            yield batch, typed
            return
        for _, where in groups(_type_codes(values)):
            rows = np.arange(len(batch))[where]
            part = {other: _take(typed.get(other, found[other]), rows) for other in found}
            part[reading] = _convert(part[reading], self._item_keys)
            yield from self._groups(batch.take(rows), part)

    def _with_uses(self, table: pa.Table, typed: Mapping[Reading, _Typed]) -> pa.Table:
        kinds = defaultdict(list)
        for use in self._uses.values():
            own_type = typed[use.reading].array.type
            if use.reading.need is None and not pa.types.is_null(own_type):
                kinds[use.kin].append(_kind_of(own_type))
        for name, use in self._uses.items():
            own = typed[use.reading]
            array = own.array if use.reading.keeps_nan else without_nan(own.array)
            if use.reading.need is None and not self._fits(name, use, own, kinds[use.kin]):
                array = pa.nulls(len(array))
            if pa.types.is_null(array.type):
                array = pa.nulls(len(array), _blank_type(use))
            table = table.append_column(name, array)
        return table

    def _fits(self, name: str, use: Use, typed: _Typed, kinds: list[object]) -> bool:
        """Whether a use with no need takes these values. `kinds` are those of its kin that are not null."""
        own_type = typed.array.type
        if pa.types.is_null(own_type):
            return True
        if len(set(kinds)) > 1:
            return False
        if not self._is_taken(name, own_type):
            if not any(self._is_taken(name, other) for other in _JSON_TYPES):
                self._bind(name, own_type)
            return False
        if typed.is_mixed and not use.only_counts:
            if use.parent.get("try_cast"):
                return False
            has_null_kin = len(kinds) == 1 and sum(other.kin == use.kin for other in self._uses.values()) > 1
            if not (has_null_kin and use.parent["type"].startswith("COMPARE_")):
                raise _mixed_list(use)
        return True

    def _is_taken(self, name: str, arrow_type: pa.DataType) -> bool:
        if (name, arrow_type) not in self._takes:
            try:
                self._bind(name, arrow_type)
            except duckdb.BinderException:
                self._takes[name, arrow_type] = False
            else:
                self._takes[name, arrow_type] = True
        return self._takes[name, arrow_type]

    def _bind(self, name: str, arrow_type: pa.DataType) -> None:
        """Raises DuckDB's error if a use cannot take this type."""
        table = self.empty_table()
        table = table.set_column(table.schema.get_field_index(name), name, pa.array([], arrow_type))
        self._run(table)


def blank_columns(uses: Mapping[str, Use]) -> list[pa.Field]:
    """The columns of these uses, where no sample has a value."""
    return [pa.field(name, _blank_type(use)) for name, use in uses.items()]


def _blank_type(use: Use) -> pa.DataType:
    """The type of null fits anywhere, but in some functions of lists."""
    function = function_of(use.parent)
    if _OF_VECTORS.fullmatch(function):
        return pa.list_(pa.float64())
    return pa.list_(pa.null()) if function == "unnest" else pa.null()


def _mixed_list(use: Use) -> UsageError:
    name = sql_name(use.reading.field, *use.reading.path)
    return UsageError(
        f"A sample's {name} holds values of several kinds in one list, and the condition does not say which "
        f"it means. Compare them with a value, as in 'cat' IN {name}; or use JSON's functions."
    )


def _spread(stored: StoredValues, values: Values) -> Values:
    """A value for each document, as a value for each sample."""
    if isinstance(values, pa.Array):
        return stored.spread(values)
    if isinstance(stored.places, range) and len(values) == len(stored.positions):
        return values
    spread = np.full(len(stored.positions), None, object)
    spread[as_array(stored.places)] = np.fromiter(values, object, len(values))
    return spread.tolist()


def _take(values: Any, rows: Ints) -> Any:
    if isinstance(values, _Typed):
        return _Typed(values.array.take(rows), values.is_mixed)
    if isinstance(values, pa.Array):
        return values.take(rows)
    return list(map(values.__getitem__, rows.tolist()))


def _as_one_type(values: Any, item_keys: Collection[str]) -> _Typed | None:
    """The values as an array, if each has in it the type that it would have alone."""
    if isinstance(values, _Typed):
        return values
    if isinstance(values, pa.Array):
        return _Typed(values)
    types = set(map(type, values)) - {NoneType}
    if not types:
        return _Typed(pa.nulls(len(values)))
    if len(types) > 1 or dict in types:
        return None
    if types == {str}:
        return _Typed(text_array(values, []))
    (only,) = types
    if only in SCALAR_TYPES:
        try:
            return _Typed(pa.array(values, SCALAR_TYPES[only]))
        except OverflowError:
            return None
    settled = Settled()
    settled.add(values)
    settled.add_keys(item_keys)
    return _Typed(settled.to_array(values, [])) if settled.is_uniform else None


def _convert(values: list[Any], item_keys: Collection[str]) -> _Typed:
    """Values of one `_type_of` as an array."""
    own_type = _type_of(values[0])
    if own_type is Decimal:
        return _Typed(pa.array(list(map(Decimal, values)), pa.decimal128(38)))
    if own_type == "beyond decimals":
        return _Typed(pa.array([float(Decimal(value)) for value in values]))
    if own_type in SCALAR_TYPES or own_type is NoneType:
        typed = _as_one_type(values, item_keys)
        assert typed
        return typed
    settled = Settled()
    settled.add(values)
    settled.add_keys(item_keys)
    if settled.is_json_text:
        return _Typed(pa.nulls(len(values)))  # No struct holds an empty object, or one of too many keys.
    return _Typed(settled.to_array(values, []), is_mixed=bool(settled.json_text_paths()))


def _type_codes(values: Any) -> Ints:
    """Numbers that are equal where the values have the same `_type_of`."""
    types = list(map(type, values))
    if {list, dict}.isdisjoint(types):
        codes = np.fromiter(map(id, types), np.int64, len(types))
        whole = _take(values, np.flatnonzero(codes == id(int)))
        if _type_of(min(whole, default=0)) is _type_of(max(whole, default=0)) is int:
            return np.unique(codes, return_inverse=True)[1]
    numbers: dict[object, int] = {}
    return np.array([numbers.setdefault(_type_of(value), len(numbers)) for value in values])


def _type_of(value: Any) -> object:
    """What decides a value's type in SQL."""
    if type(value) is list:
        return frozenset(map(_type_of, value))
    if type(value) is dict:
        return tuple((key, _type_of(item)) for key, item in value.items())
    if type(value) is int and not -(1 << 63) <= value < 1 << 63:
        return Decimal if abs(value) < _DECIMAL_BOUND else "beyond decimals"
    return type(value)


def _kind_of(arrow_type: pa.DataType) -> object:
    """What is equal for types that may be compared with each other."""
    if pa.types.is_integer(arrow_type) or pa.types.is_floating(arrow_type) or pa.types.is_decimal(arrow_type):
        return "number"
    return type(arrow_type) if arrow_type.num_fields else arrow_type
