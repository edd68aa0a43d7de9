"""Finds the fields and the keys that a statement names, in the tree that DuckDB's parser makes of it."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from chunkstore.errors import UsageError
from chunkstore.tables.engine import TABLE
from chunkstore.tables.syntax import Node, constant_of, nodes_of

SOURCE = "__url__"

KeyPath = tuple[str, ...]
"""The keys that lead to a part of a value. The whole value has none."""
Name = tuple[str, ...]
"""The parts of a dotted name."""

NULL_TESTS = ("OPERATOR_IS_NULL", "OPERATOR_IS_NOT_NULL")
NAN_TESTS = ("isnan", "isfinite", "isinf")
_EXTRACTIONS = ("ARRAY_EXTRACT", "STRUCT_EXTRACT")
_ALL_COLUMNS = ("STAR", "POSITIONAL_REFERENCE", "PIVOT", "SHOW_REF")
_TABLE_FUNCTIONS = ("range", "generate_series", "unnest", "json_each", "json_tree")
"""Those that only compute. The others look at files, or at the engine itself."""


@dataclass
class Wanted:
    """What is to be read of one field."""

    paths: set[Name] = field(default_factory=set)
    """The keys that lead to each part of its values. The whole value has none."""
    only_presence: bool = False

    @classmethod
    def whole(cls) -> Wanted:
        return cls({()})


class References:
    """It may find more than the statement reads, and never less."""

    def __init__(self, tree: Node, columns: Sequence[str]) -> None:
        self.wanted: dict[str, Wanted] = {}
        self.unknown: list[Name] = []
        """Names that are no field's: mistakes, but also aliases and the arguments of lambdas."""
        self.tested_for_nan: set[Name] = set()
        self.wants_all = False
        """Whether it takes columns without naming them, as `*` does."""
        self._columns = columns
        nodes = list(nodes_of(tree))
        tables = [node for node, _ in nodes if node.get("type") == "BASE_TABLE"]
        self.table_count = len(tables)
        self.table_names = {TABLE, *(table["alias"].lower() for table in tables)}
        for node, parent in nodes:
            self._visit(node, parent)

    def _visit(self, node: Node, parent: Node) -> None:
        kind = node.get("type")
        if kind == "TABLE_FUNCTION":
            _check_table_function(node["function"].get("function_name", ""))
        renames_columns = kind == "BASE_TABLE" and node.get("column_name_alias")
        if kind in _ALL_COLUMNS or renames_columns or node.get("ref_type") == "NATURAL":
            self._want_all()
        for column in node.get("using_columns", ()):
            self._want((column,), {})
        if kind == "FUNCTION" and node.get("schema"):
            # In `txt.lower()`, the parser takes the column for the function's schema.
            qualified = node.get("qualified_name", {}).get("path") or [node["catalog"], node["schema"], ""]
            self._want(tuple(filter(None, qualified[:-1])), node)
        name = name_of(node)
        if name and not name_of(parent):
            self._want(name, parent)

    def _want_all(self) -> None:
        self.wants_all = True
        for column in self._columns:
            if column != SOURCE:
                self._add(column, (), False)

    def _want(self, name: Name, parent: Node) -> None:
        readings = [name]
        if name[0].lower() in self.table_names:
            readings.append(name[1:])
        is_known = False
        for reading in readings:
            column = self.column_named(reading[0]) if reading else None
            if column is not None:
                is_known = True
                self._add(column, reading[1:], parent.get("type") in NULL_TESTS and len(reading) == 1)
                if parent.get("function_name") in NAN_TESTS:
                    self.tested_for_nan.add((column, *reading[1:]))
        if not is_known and not readings[-1]:
            self._want_all()
        elif not is_known:
            self.unknown.append(readings[-1])

    def _add(self, column: str, path: Name, only_presence: bool) -> None:
        wanted = self.wanted.setdefault(column, Wanted(only_presence=True))
        wanted.paths.add(path)
        wanted.only_presence &= only_presence

    def column_named(self, name: str) -> str | None:
        if name in self._columns:
            return name
        return next((column for column in self._columns if column.lower() == name.lower()), None)


def name_of(node: Node) -> Name | None:
    """The name, if the node is one, such as `json.size` or `json['size']`."""
    if node.get("type") == "COLUMN_REF":
        parts = tuple(node["column_names"])
        has_schema = len(parts) > 2 and (parts[0].lower(), parts[1].lower()) == ("main", TABLE)
        return parts[1:] if has_schema else parts
    if node.get("type") not in _EXTRACTIONS:
        return None
    inner, index = node["children"]
    name = name_of(inner)
    key = constant_of(index)
    if name and key and isinstance(key, str):
        return (*name, key)
    return None


def _check_table_function(name: str) -> None:
    if name.lower() not in _TABLE_FUNCTIONS:
        raise UsageError(
            f"{name}() is not available: SQL here sees only the samples, and no file, network or extension. "
            "To bring in a table, use join."
        )


def quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def sql_name(*parts: str) -> str:
    """A dotted name as it is typed in SQL."""
    return ".".join(part if re.fullmatch(r"[^\W\d]\w*", part) else quoted(part) for part in parts)
