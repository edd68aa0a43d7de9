"""Fits a query, or a condition with a subquery, to a table whose columns have one type for all the samples.

A use whose part of the documents is not what it needs gets a column of its own. Values that no one type holds
are JSON text, which may be shown and counted. Any other use of them is refused, since its quotes would count.
"""

from __future__ import annotations

from collections.abc import Collection

import pyarrow as pa

from chunkstore.errors import UsageError
from chunkstore.tables.documents import DocumentColumn
from chunkstore.tables.readings import SCALAR_TYPES, TYPES_OF_KIND, Need, Reading, ReadingColumn
from chunkstore.tables.references import Name, References, sql_name
from chunkstore.tables.rewriting import Rewriter
from chunkstore.tables.settling import Settled
from chunkstore.tables.streams import SampleTable
from chunkstore.tables.syntax import Node, function_of
from chunkstore.tables.uses import Use


def fit_to_table(
    table: SampleTable, uses: list[Use], rewriter: Rewriter, references: References, tolerant: Collection[str]
) -> None:
    """Add columns to the settled table, and change the statement to use them."""
    can_add = not rewriter.has_inner_tables and not rewriter.shadows({use.reading.field for use in uses})
    uses = _with_kinds_of_kin(table, uses)
    added: dict[Reading, ReadingColumn] = {}
    for use in uses:
        reading = use.reading
        part = _part_at(table, reading)
        if reading.need is None and use.parent.get("type") == "OPERATOR_CAST" and part and part.is_json_text:
            reading = reading._replace(need=Need("plain"))
        if not can_add:
            _check_spellings(table, reading)
        elif part is None or not _gives(part, reading.need):
            if reading not in added:
                field = table.selection.stored_field(reading.field)
                added[reading] = ReadingColumn(
                    table.selection.snapshot, field, reading, field.name in tolerant
                )
            mark = f"#{list(added).index(reading) + 1}"
            name = rewriter.give_column(use._replace(reading=reading), mark)
            if name not in table.columns:
                table.add(name, added[reading])
                table.settle()
                if part is None and reading.path:
                    table.check_key(added[reading].field, reading.path)
            part = added[reading].settled
        _check_use(use, part, rewriter.tree, references, can_add)
    _check_other_names(table, references)


def _part_at(table: SampleTable, reading: Reading) -> Settled | None:
    """What is settled about a reading's values, if SQL finds just those under its name."""
    column = table.columns[reading.field]
    assert isinstance(column, DocumentColumn)
    outer = next(path for path in column.parts if reading.path[: len(path)] == path)
    part: Settled | None = column.parts[outer]
    for step in reading.steps[len(outer) :]:
        if part is None or part.is_json_text:
            return None
        if isinstance(step, int):
            part = part.items
        else:
            part = part.keys.get(step) if len(part.spellings((step,))) == 1 else None
    return part


def _gives(part: Settled, need: Need | None) -> bool:
    if need is None or need.kind == "presence":
        return True
    if need.kind == "plain":
        return part.is_uniform and part.kinds <= SCALAR_TYPES.keys()
    if need.or_text and part.kinds == {str}:
        return True
    if need.kind not in TYPES_OF_KIND:
        return False
    if need.depth and part.kinds:
        return (
            part.kinds == {list}
            and part.items is not None
            and _gives(part.items, Need(need.kind, need.depth - 1))
        )
    return part.kinds <= TYPES_OF_KIND[need.kind]


def _with_kinds_of_kin(table: SampleTable, uses: list[Use]) -> list[Use]:
    """Uses that are compared with each other all need the kind that the first of them has."""
    needs: dict[int, Need] = {}
    fitted = []
    for use in uses:
        part = None if use.reading.need else _part_at(table, use.reading)
        for kind, types in TYPES_OF_KIND.items():
            if part and part.kinds and part.kinds <= types:
                use = use._replace(reading=use.reading._replace(need=needs.setdefault(use.kin, Need(kind))))
        fitted.append(use)
    return fitted


def _check_use(use: Use, part: Settled | None, tree: Node, references: References, can_add: bool) -> None:
    """Refuse a use that would take JSON text for what it spells."""
    name = (use.reading.field, *use.reading.path)
    need = use.reading.need
    if part and part.may_round and need == Need("number"):
        raise _no_one_type(name)
    if part is None or not part.json_text_paths() or need == Need("presence"):
        return
    if not can_add and need in (Need("json"), Need("validity")):
        return
    if function_of(use.parent) == "count" or (use.only_counts and pa.types.is_list(part.type)):
        return
    if use.parent is tree and use.node.get("alias", "").lower() not in _other_names(references):
        return
    # Its keys that are JSON text can be reached only by names, which `_check_other_names` sees.
    if use.parent.get("type") == "SELECT_NODE" and () not in part.json_text_paths():
        return
    raise _no_one_type((*name, *part.json_text_paths()[0]))


def _other_names(references: References) -> set[str]:
    return {part.lower() for name in references.unknown for part in name}


def _check_other_names(table: SampleTable, references: References) -> None:
    """Refuse a name that may reach JSON text through an alias or a table of the statement's own."""
    others = _other_names(references)
    for name in table.json_text_names():
        if name[-1].lower() in others:
            raise _no_one_type(name)


def _check_spellings(table: SampleTable, reading: Reading) -> None:
    """In an object that is read whole, DuckDB would take the first of `W` and `w` for either."""
    found = table.spellings(reading.field, reading.path)
    if len(found) > 1:
        raise UsageError(
            f"{sql_name(*found[0])} and {sql_name(*found[1])} differ only in case, which SQL cannot tell "
            "apart. Name only the one key, and not the object that has both."
        )


def _no_one_type(name: Name) -> UsageError:
    typed = sql_name(*name)
    return UsageError(
        f"No one type holds all the values of {typed}, and the statement does not say which kind it means. "
        f"Where it is read from the samples, write ({typed} ->> '$') for text, or TRY_CAST({typed} AS "
        "DOUBLE) for numbers."
    )
