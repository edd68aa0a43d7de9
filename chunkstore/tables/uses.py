"""Finds each place where a statement uses a field's documents, and what kind of value that place takes.

The kind comes from the statement alone, and never from the samples. So `json.lang != 'en'` compares text, and
`json.width > 5` numbers, whatever any sample holds.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection
from typing import NamedTuple

from chunkstore.tables.readings import Kind, Need, Reading, Step
from chunkstore.tables.references import NAN_TESTS, NULL_TESTS, Name, References, name_of
from chunkstore.tables.syntax import (
    Node,
    arguments_of,
    column,
    constant_of,
    function_of,
    nodes_of,
    operand_slots,
)

_CHOOSERS = ("coalesce", "ifnull", "nullif", "greatest", "least")
"""Each gives one of its arguments."""
_PICKERS = ("min", "max", "any_value", "first", "last")
"""Each gives one of the values of its first argument."""
_SEARCHES = (
    "contains",
    "list_contains",
    "list_has",
    "list_position",
    "list_indexof",
    "array_contains",
    "array_has",
    "array_position",
    "array_indexof",
)
_LIST_COMPARISONS = ("list_has_any", "list_has_all", "array_has_any", "array_has_all", "&&", "@>", "<@")
_LOGIC = ("CONJUNCTION_AND", "CONJUNCTION_OR", "OPERATOR_NOT")
_NUMBER_TYPE = re.compile(r"U?(TINY|SMALL|BIG|HUGE)INT|U?INTEGER|FLOAT|DOUBLE|DECIMAL.*|BIGNUM")

TypeOf = Callable[[Node], str]
"""Gives DuckDB's name for the type of an expression, or nothing if the statement alone does not tell it."""


class Use(NamedTuple):
    """One place where a statement names a field of documents, or a part of them.

    Attributes:
        node: The name, with its keys and subscripts.
        parent: What it is an operand of.
        table: The name of the table before it, if there is one.
        reading: What it reads.
        kin: Uses that have no need and the same `kin` are compared with each other, so must be of one kind.
    """

    node: Node
    parent: Node
    table: Name
    reading: Reading
    kin: int

    @property
    def only_counts(self) -> bool:
        """Whether it asks only for a length, for which the kinds of a list's items do not matter."""
        return function_of(self.parent) in ("len", "length", "array_length")


class Uses:
    """The uses of some fields in one statement."""

    def __init__(self, tree: Node, references: References, fields: Collection[str]) -> None:
        self._references = references
        self._fields = fields
        for node, _ in list(nodes_of(tree)):
            self._spell_out_method(node)
        pairs = list(nodes_of(tree))
        self._parents = {id(node): parent for node, parent in pairs}
        self.nodes = [node for node, parent in pairs if self._is_use(node, parent)]

    def found(self, type_of: TypeOf) -> list[Use]:
        uses = []
        for node in self.nodes:
            resolved = self._resolve(node)
            assert resolved
            table, field, steps = resolved
            parent = self._parents[id(node)]
            need, kin = self._need(node, type_of)
            if need == Need("validity") and steps:
                need = Need("json")
            reading = Reading(field, steps, need, keeps_nan=function_of(parent) in NAN_TESTS)
            uses.append(Use(node, parent, table, reading, kin))
        return uses

    def _is_use(self, node: Node, parent: Node) -> bool:
        return bool(self._resolve(node)) and not self._resolve(parent)

    def _resolve(self, node: Node) -> tuple[Name, str, tuple[Step, ...]] | None:
        """The table, the field and the steps, if the node names a part of documents."""
        steps = _steps_of(node)
        for skipped in (0, 1) if steps else ():
            first = steps[skipped] if skipped < len(steps) else None
            field = self._references.column_named(first) if isinstance(first, str) else None
            if field is not None:
                table = tuple(map(str, steps[:skipped]))
                return (table, field, steps[skipped + 1 :]) if field in self._fields else None
            if str(first).lower() not in self._references.table_names:
                break
        return None

    def _spell_out_method(self, node: Node) -> None:
        """Make `json.lang.upper()` into `upper(json.lang)`, in which the name is a node of its own."""
        if not function_of(node) or not node.get("schema"):
            return
        path = node.get("qualified_name", {}).get("path") or [node["catalog"], node["schema"], ""]
        owner = column(*filter(None, path[:-1]))
        if not self._resolve(owner):
            return
        node.update(catalog="", schema="")
        if "qualified_name" in node:
            node["qualified_name"] = {"path": path[-1:]}
        if "arguments" in node:
            node["arguments"].insert(0, {"name": "", "expression": owner})
        else:
            node["children"].insert(0, owner)

    def _need(self, node: Node, type_of: TypeOf) -> tuple[Need | None, int]:
        """What the place of an expression takes, and the `kin` of the uses that give its value."""
        parent = self._parents[id(node)]
        need = self._fixed_need(node, parent, type_of)
        if need:
            return need, id(node)
        if function_of(parent) in _SEARCHES and len(arguments_of(parent)) == 2:
            return _need_in_search(node, parent, type_of), id(node)
        if function_of(parent) == "unnest":
            return _deeper(self._need(parent, type_of)[0], 1), id(node)
        if parent.get("type") == "SELECT_NODE" and _is_among(node, parent["select_list"]):
            outer = self._parents[id(parent)]
            parent = outer if "subquery_type" in outer else parent
        peers, gives_one = _peers_in(parent)
        if not _is_among(node, peers):
            return None, id(node)
        for peer in peers:
            need = None if peer is node else _need_of_type(type_of(peer))
            if need:
                return need, id(parent)
        return self._need(parent, type_of) if gives_one else (None, id(parent))

    def _fixed_need(self, node: Node, parent: Node, type_of: TypeOf) -> Need | None:
        """The need of a place that takes one kind, whatever the other operands are."""
        kind = parent.get("type")
        function = function_of(parent)
        if kind in NULL_TESTS:
            return Need("presence")
        if kind in _LOGIC or _is_among(node, _conditions_in(parent)):
            return Need("boolean")
        if function == "json_valid":
            return Need("validity")
        if kind == "LAMBDA" and node is parent["lhs"]:
            return Need("json")  # The parser takes the `->` of JSON for that of a lambda.
        if _reads_json(function) and node is arguments_of(parent)[0]:
            return Need("json")
        if kind != "OPERATOR_CAST":
            return None
        target = type_of(parent)
        # The parser makes a cast of `IS TRUE`.
        if target == "BOOLEAN" and "DISTINCT_FROM" in self._parents[id(parent)].get("type", ""):
            return Need("boolean")
        return {"JSON": Need("json"), "VARCHAR": Need("plain")}.get(target)


def _steps_of(node: Node) -> tuple[Step, ...]:
    """The parts of a name such as `json.boxes[1]['w']`, if the node is one."""
    if node.get("type") == "COLUMN_REF":
        return name_of(node) or ()
    if node.get("type") not in ("ARRAY_EXTRACT", "STRUCT_EXTRACT"):
        return ()
    inner, index = node["children"]
    steps = _steps_of(inner)
    step = constant_of(index)
    return (*steps, step) if steps and type(step) in (str, int) else ()


def _reads_json(function: str) -> bool:
    builds = function.startswith(("json_object", "json_array", "json_group", "json_quote"))
    return function in ("->>", "from_json", "json", "json_array_length") or (
        function.startswith("json_") and not builds
    )


def _is_among(node: Node, nodes: list[Node]) -> bool:
    return any(node is other for other in nodes)


def _conditions_in(node: Node) -> list[Node]:
    clauses = [node.get(name) for name in ("where_clause", "having", "qualify", "filter")]
    return [*filter(None, clauses), *(check["when_expr"] for check in node.get("case_checks", ()))]


def _peers_in(node: Node) -> tuple[list[Node], bool]:
    """The operands that must be of one kind, and whether the node's value is one of them."""
    kind = node.get("type", "")
    function = function_of(node)
    if kind.startswith("COMPARE_"):
        return [holder[slot] for holder, slot in operand_slots(node)], False
    if kind == "OPERATOR_COALESCE":
        return node["children"], True
    if kind == "CASE_EXPR":
        return [*(check["then_expr"] for check in node["case_checks"]), node["else_expr"]], True
    if "subquery_type" in node:
        selected = node["subquery"]["node"].get("select_list", [])
        child = node.get("child")
        return ([child, *selected], False) if child else (selected, node["subquery_type"] == "SCALAR")
    if function in _CHOOSERS or function in _LIST_COMPARISONS:
        return arguments_of(node), function in _CHOOSERS
    if function in _PICKERS and len(arguments_of(node)) == 1:
        return arguments_of(node), True
    return [], False


def _need_in_search(node: Node, search: Node, type_of: TypeOf) -> Need | None:
    holder, item = arguments_of(search)
    if node is item:
        need = _need_of_type(type_of(holder))
        return _deeper(need, -1) if need and need.depth else need
    need = _deeper(_need_of_type(type_of(item)), 1)
    if need == Need("text", 1) and function_of(search) == "contains":
        return Need("text", 1, or_text=True)
    return need


def _deeper(need: Need | None, levels: int) -> Need | None:
    if need is None or need.kind not in ("text", "number", "boolean"):
        return None
    return Need(need.kind, need.depth + levels)


def _need_of_type(name: str) -> Need | None:
    inner = name.partition("[")[0]
    kind: Kind
    if inner == "VARCHAR":
        kind = "text"
    elif inner == "BOOLEAN":
        kind = "boolean"
    elif _NUMBER_TYPE.fullmatch(inner):
        kind = "number"
    else:
        return None
    return Need(kind, name.count("["))
