"""Conditions that only compare numbers with constants, such as `score > 0.9 AND json.width >= ?`.

NumPy judges them in a fifth of DuckDB's time. It takes a comparison only where the constant has one plain
meaning in the column's own type, and leaves all else to DuckDB, whose results the tests hold it to.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from chunkstore.tables import syntax
from chunkstore.tables.syntax import Node

_Compare = Callable[[Any, Any], np.ndarray]

_JOINS: dict[str, np.ufunc] = {"CONJUNCTION_AND": np.logical_and, "CONJUNCTION_OR": np.logical_or}
_COMPARISONS: dict[str, _Compare] = {
    "COMPARE_EQUAL": np.equal,
    "COMPARE_NOTEQUAL": lambda values, constant: (values < constant) | (values > constant),  # Not NaN.
    "COMPARE_LESSTHAN": np.less,
    "COMPARE_LESSTHANOREQUALTO": np.less_equal,
    "COMPARE_GREATERTHAN": np.greater,
    "COMPARE_GREATERTHANOREQUALTO": np.greater_equal,
}
_MAX_DEPTH = 16


class _Comparison(NamedTuple):
    compare: _Compare
    column: str
    constant: int | float | Decimal

    def verdicts(self, table: pa.Table) -> np.ndarray | None:
        if self.column not in table.column_names:
            return None
        values = table[self.column]
        constant = _in_type(self.constant, values.type)
        if constant is None:
            return None
        if not values.null_count:
            return self.compare(values.to_numpy(), constant)
        return self.compare(values.fill_null(0).to_numpy(), constant) & values.is_valid().to_numpy()


class Thresholds(NamedTuple):
    """Parts that are joined by AND or by OR. With no NOT among them, null may count as false."""

    join: np.ufunc
    parts: list[Thresholds | _Comparison]

    def verdicts(self, table: pa.Table) -> np.ndarray | None:
        """Whether each row meets it, or `None` if DuckDB must say. NaN passes no comparison."""
        found = None
        for part in self.parts:
            own = part.verdicts(table)
            if own is None:
                return None
            found = own if found is None else self.join(found, own)
        return found


def thresholds_of(condition: Node, parameters: Sequence[Any]) -> Thresholds | None:
    """The condition in this form, if it has it."""
    named = {own["identifier"] for own, _ in syntax.nodes_of(condition) if own["type"] == "VALUE_PARAMETER"}
    by_name = {str(number): value for number, value in enumerate(parameters, 1)}
    return _parse(condition, by_name, 0) if named == by_name.keys() else None


def _parse(node: Node, parameters: dict[str, Any], depth: int) -> Thresholds | None:
    kind = node["type"]
    parts: list[Any]
    if kind in _JOINS and depth < _MAX_DEPTH:
        parts = [_parse(child, parameters, depth + 1) for child in node["children"]]
    elif kind in _COMPARISONS:
        parts = [_comparison(_COMPARISONS[kind], node["left"], node["right"], parameters)]
    elif kind == "COMPARE_BETWEEN":
        parts = [
            _comparison(np.greater_equal, node["input"], node["lower"], parameters),
            _comparison(np.less_equal, node["input"], node["upper"], parameters),
        ]
    else:
        return None
    return None if None in parts else Thresholds(_JOINS.get(kind, np.logical_and), parts)


def _comparison(compare: _Compare, left: Node, right: Node, parameters: dict[str, Any]) -> _Comparison | None:
    if left["type"] != "COLUMN_REF" or len(left["column_names"]) != 1:
        return None
    if right["type"] == "VALUE_PARAMETER":
        constant = parameters[right["identifier"]]
        is_number = type(constant) in (int, float)
    else:
        constant = syntax.decimal_of(right) if syntax.is_fraction(right) else syntax.constant_of(right)
        is_number = type(constant) in (int, Decimal)
    return _Comparison(compare, left["column_names"][0], constant) if is_number else None


def _in_type(constant: int | float | Decimal, arrow_type: pa.DataType) -> np.number | None:
    """The constant as DuckDB compares it with such a column, if that is beyond doubt."""
    if pa.types.is_integer(arrow_type):
        bounds = np.iinfo(str(arrow_type))
        is_within = isinstance(constant, int) and bounds.min <= constant <= bounds.max
        return bounds.dtype.type(constant) if is_within else None
    if arrow_type not in (pa.float32(), pa.float64()):
        return None
    if isinstance(constant, float):
        return np.float64(constant) if arrow_type == pa.float64() and math.isfinite(constant) else None
    as_float = np.float32 if arrow_type == pa.float32() else np.float64
    sign, digits, exponent = Decimal(constant).as_tuple()
    scale = -int(exponent)
    if max(len(digits), scale) > np.finfo(as_float).precision:
        return None
    # Both numbers are exact, so the quotient is the nearest float.
    return as_float(int(Decimal((sign, digits, 0)))) / as_float(10**scale)
