"""The tree that DuckDB's parser makes of a statement, as DuckDB 1 or 2 gives it: to read, and to change."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from copy import deepcopy
from decimal import Decimal
from typing import Any

from chunkstore.errors import UsageError
from chunkstore.tables.engine import Engine

Node = dict[str, Any]


def parse(engine: Engine, sql: str, noun: str) -> Node:
    """The tree of one SELECT. `noun` is what an error calls it."""
    try:
        sql.encode()
        parsed = json.loads(engine.value("SELECT json_serialize_sql(?::VARCHAR)", [sql]))
    except (UnicodeError, RecursionError):
        raise UsageError(f"The {noun} is not valid Unicode, or is nested too deeply.") from None
    if parsed["error"] and parsed["error_type"] == "parser":
        raise UsageError(f"The {noun} is not valid SQL: {parsed['error_message']}.")
    if parsed["error"] or len(parsed["statements"]) != 1:
        raise UsageError(f"The {noun} must be one statement that only reads, such as a SELECT.")
    return parsed["statements"][0]["node"]


def sql_of(engine: Engine, tree: Node) -> str:
    tree = deepcopy(tree)
    for node, _ in list(nodes_of(tree)):
        if node["type"] == "VALUE_CONSTANT" and "value" in node and node["value"]["type"]["id"] == "DOUBLE":
            # DuckDB 1 would write it as a decimal, which need not come back as the same float.
            number = float(node["value"]["value"])
            (cast,) = parse(engine, f"SELECT '{number}'::DOUBLE", "query")["select_list"]
            replace(node, cast)
    parsed = {"error": False, "statements": [{"node": tree, "named_param_map": []}]}
    return engine.value("SELECT json_deserialize_sql(?::JSON)", [json.dumps(parsed)])


def text_of(engine: Engine, expression: Node) -> str:
    """An expression as SQL."""
    tree = parse(engine, "SELECT 1", "query")
    tree["select_list"] = [expression | {"alias": ""}]
    return sql_of(engine, tree).removeprefix("SELECT ")


def column(*names: str) -> Node:
    return {"class": "COLUMN_REF", "type": "COLUMN_REF", "column_names": list(names)}


def replace(node: Node, other: Node) -> None:
    """Make a node into another, where it is in its tree. It keeps its alias."""
    alias = node.get("alias", "")
    node.clear()
    node.update(other, alias=alias)


def replaced(node: Node, olds: list[Node], new: Node) -> Node:
    """A copy of a tree in which each of these nodes has become the new one."""
    # `deepcopy` takes what its memo has for a node's copy.
    return deepcopy(node, {id(old): new for old in olds})


def nodes_of(tree: Node) -> Iterator[tuple[Node, Node]]:
    """Each node, with the nearest one above it that has a type."""
    waiting: list[tuple[Any, Node]] = [(tree, {})]
    while waiting:
        item, parent = waiting.pop()
        if isinstance(item, list):
            waiting += [(child, parent) for child in reversed(item)]
        elif isinstance(item, dict):
            if isinstance(item.get("type"), str):
                yield item, parent
                parent = item
            waiting += [(child, parent) for child in reversed(item.values())]


def function_of(node: Node) -> str:
    """The name of the function that a node calls, if it calls one."""
    return node.get("function_name", "").lower()


def arguments_of(call: Node) -> list[Node]:
    if "arguments" in call:
        return [argument["expression"] for argument in call["arguments"]]
    return call.get("children", [])


def operand_slots(comparison: Node) -> list[tuple[Any, int | str]]:
    """Where each operand of a comparison is: what holds it, and under which key."""
    children = comparison.get("children", [])
    names = [name for name in ("left", "right", "input", "lower", "upper") if name in comparison]
    return [*((children, place) for place in range(len(children))), *((comparison, name) for name in names)]


def constant_of(node: Node) -> Any:
    """The value of a constant that is text or a whole number, and else `None`."""
    if node.get("type") != "VALUE_CONSTANT":
        return None
    if "literal" in node:
        convert = {"STRING": str, "INTEGER": int}.get(node["literal"]["kind"])
        return convert and convert(node["literal"]["text"])
    is_plain = node["value"]["type"]["id"] in ("VARCHAR", "INTEGER", "BIGINT")
    return node["value"].get("value") if is_plain else None


def is_fraction(node: Node) -> bool:
    """Whether it is a constant such as `0.5`."""
    if node.get("type") != "VALUE_CONSTANT":
        return False
    kind = node["literal"]["kind"] if "literal" in node else node["value"]["type"]["id"]
    return kind in ("NUMERIC", "DECIMAL", "DOUBLE")


def decimal_of(fraction: Node) -> Decimal | None:
    """The value of a constant that `is_fraction`, if it is a short one with no exponent."""
    if "literal" in fraction:
        text = fraction["literal"]["text"]
        return Decimal(text) if re.fullmatch(r"-?\d{0,9}\.\d{1,18}", text) else None
    value = fraction["value"]
    if value["type"]["id"] != "DECIMAL" or type(value.get("value")) is not int:
        return None
    return Decimal(f"{value['value']}e-{value['type']['type_info']['scale']}")
