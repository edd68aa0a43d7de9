"""Changes a statement's tree before it is run, and asks DuckDB for the types of its expressions."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import Any

import duckdb
import pyarrow as pa

from chunkstore.tables import syntax
from chunkstore.tables.engine import TABLE, Engine
from chunkstore.tables.references import References, name_of, sql_name
from chunkstore.tables.syntax import Node, operand_slots
from chunkstore.tables.uses import Use

_ORDERINGS = ("THAN", "THANOREQUALTO", "BETWEEN", "NOTEQUAL")
"""How the names end of the comparisons that DuckDB lets a NaN pass."""
_TYPE_NAMES = {str: "VARCHAR", bool: "BOOLEAN", int: "BIGINT", float: "DOUBLE"}


class Rewriter:
    """Owns the tree of one statement. The columns of its result keep their names, whatever is changed."""

    def __init__(self, tree: Node, engine: Engine, parameters: Sequence[Any], references: References) -> None:
        self.tree = tree
        self.columns: set[str] = set()
        """Those that it has put in the place of uses."""
        self.columns_with_nan: set[str] = set()
        self._engine = engine
        self._parameters = parameters
        self._references = references
        self._nodes = list(syntax.nodes_of(tree))
        self._is_changed = False

    def sql(self, typed: str) -> str:
        """The statement as it is now. `typed` is how it was given."""
        return syntax.sql_of(self._engine, self.tree) if self._is_changed else typed

    def shadows(self, names: Collection[str]) -> bool:
        """Whether an alias or a lambda gives one of these names another meaning."""
        given = []
        for node, parent in self._nodes:
            given += [node.get("alias", ""), *node.get("column_name_alias", ())]
            if node.get("type") == "LAMBDA" and _is_function(node, parent):
                given += [name[0] for own, _ in syntax.nodes_of(node["lhs"]) if (name := name_of(own))]
        return not set(map(str.lower, given)).isdisjoint(map(str.lower, names))

    @property
    def has_inner_tables(self) -> bool:
        """Whether it selects from a table of its own making, which may lack a column that is added."""
        return any(
            node.get("cte_map", {}).get("map") or node.get("type") == "PIVOT" or _is_subquery_table(node)
            for node, _ in self._nodes
        )

    def type_of(self, node: Node, schema: pa.Schema, unknown: list[Node]) -> str:
        """DuckDB's name for an expression's type, if it has one whatever the `unknown` nodes are."""
        value = self._value_of(node)
        if type(value) in _TYPE_NAMES:
            return _TYPE_NAMES[type(value)]
        if syntax.is_fraction(node):
            return "DOUBLE"
        if any(node is other for other in unknown):
            return ""
        probe = syntax.parse(self._engine, f"SELECT typeof(NULL) FROM {TABLE}", "query")
        (argument,) = syntax.arguments_of(probe["select_list"][0])
        syntax.replace(argument, syntax.replaced(node, unknown, dict(argument)))
        # DuckDB refuses parameters that a statement does not use.
        probe["select_list"] += [own for own, _ in self._nodes if own.get("type") == "VALUE_PARAMETER"]
        row = pa.table({"": [0]} | {field.name: pa.nulls(1, field.type) for field in schema})
        try:
            names = self._engine.run(syntax.sql_of(self._engine, probe), self._parameters, row)[0]
        except duckdb.Error:
            return ""
        return names[0].as_py() if len(names) else ""

    def _value_of(self, node: Node) -> Any:
        """That of a plain constant or of a parameter, and else `None`."""
        number = node.get("identifier", "") if node.get("type") == "VALUE_PARAMETER" else ""
        if number.isdecimal() and 0 < int(number) <= len(self._parameters):
            return self._parameters[int(number) - 1]
        return syntax.constant_of(node)

    def give_column(self, use: Use, mark: str) -> str:
        """Put a column in the place of a use, and return its name, which ends in `mark`."""
        name = f"{sql_name(use.reading.field, *map(str, use.reading.steps))} {mark}"
        self._before_change(use.node)
        syntax.replace(use.node, syntax.column(*use.table, name))
        self.columns.add(name)
        if use.reading.keeps_nan:
            self.columns_with_nan.add(name)
        return name

    def hide_nan(self, schema: pa.Schema, is_hidden_in_columns: bool) -> None:
        """Make each operand of a comparison null where it would be NaN."""
        trusts_columns = is_hidden_in_columns and not self._references.tested_for_nan
        comparisons = [node for node, _ in self._nodes if _is_ordering(node)]
        for comparison in reversed(comparisons):
            for holder, slot in operand_slots(comparison):
                operand = holder[slot]
                is_trusted = trusts_columns and operand["type"] == "COLUMN_REF"
                if not is_trusted and self._may_be_nan(operand, schema):
                    self._before_change(operand)
                    (call,) = syntax.parse(self._engine, "SELECT nullif(0, 'nan')", "query")["select_list"]
                    syntax.replace(syntax.arguments_of(call)[0], operand)
                    holder[slot] = call

    def _may_be_nan(self, node: Node, schema: pa.Schema) -> bool:
        if node["type"] in ("VALUE_CONSTANT", "VALUE_PARAMETER"):
            value = self._value_of(node)
            return isinstance(value, float) and math.isnan(value)
        return self.type_of(node, schema, []) in ("FLOAT", "DOUBLE")

    def _before_change(self, node: Node) -> None:
        """Fix the names of the columns that are computed from a node."""
        for select, _ in self._nodes:
            for item in select.get("select_list", ()):
                if not item.get("alias") and any(own is node for own, _ in syntax.nodes_of(item)):
                    is_name = item["type"] == "COLUMN_REF"
                    item["alias"] = (
                        item["column_names"][-1] if is_name else syntax.text_of(self._engine, item)
                    )
        self._is_changed = True


def _is_function(arrow: Node, parent: Node) -> bool:
    """Whether a lambda is one, and not the `->` of JSON, which has no name on its right."""
    is_argument = any(arrow is argument for argument in syntax.arguments_of(parent)[1:])
    return is_argument and bool(syntax.function_of(parent)) and syntax.constant_of(arrow["expr"]) is None


def _is_subquery_table(node: Node) -> bool:
    return node.get("type") == "SUBQUERY" and "subquery_type" not in node


def _is_ordering(node: Node) -> bool:
    kind = node.get("type", "")
    return kind.startswith("COMPARE_") and kind.endswith(_ORDERINGS)
