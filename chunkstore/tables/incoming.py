"""Takes a table in any of its forms, and gives its columns in the form that a writer takes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import closing
from typing import Any

import numpy as np

from chunkstore.codecs.kinds import BOOL, FLOAT, INT, JSON, FieldType, type_of_field
from chunkstore.codecs.values import cast_exactly
from chunkstore.errors import SchemaError, UsageError
from chunkstore.format.manifest import KEY
from chunkstore.format.rows import Ints
from chunkstore.storage.grant import Grant
from chunkstore.storage.resolve import Options
from chunkstore.tables.extra import names_files
from chunkstore.tables.inputs import forms
from chunkstore.tables.inputs.cells import REFUSALS, RowBatch, TableDamage, merge_classes, new_class_attrs
from chunkstore.tables.inputs.files import TableFile, find_tables, with_splits_by_name
from chunkstore.tables.inputs.forms import Form
from chunkstore.tables.inputs.json_rows import Wants
from chunkstore.tables.inputs.options import TextOptions
from chunkstore.tables.inputs.pieces import ColumnChoice, TablePiece, with_usual_key
from chunkstore.write.intake import Documents
from chunkstore.write.staging import Staging


class IncomingTable:
    """Files, or a table that the program holds, and what has been seen of its columns so far."""

    def __init__(self, table: Any, text: TextOptions, options: Options | Grant) -> None:
        self.forms: dict[str, Form] = defaultdict(frozenset)
        self.classes: dict[str, list[str]] = {}
        grant = options if isinstance(options, Grant) else Grant(options)
        self.files = find_tables(table, grant, is_text=text.says_text) if names_files(table) else []
        self.given = table
        self._text = text

    def batches(self, wants: Wants) -> Iterator[RowBatch]:
        if not self.files:
            from chunkstore.tables.inputs.arrow_rows import read_held

            yield from map(with_usual_key, read_held(self.given, wants))
        for file in self.files:
            yield from self.batches_of(file, wants)

    def batches_of(self, file: TableFile, wants: Wants) -> Iterator[RowBatch]:
        try:
            for batch in TablePiece.of(file).batches(self._text, wants):
                if batch.faults:
                    raise SchemaError(batch.faults[0])
                yield batch
        except TableDamage as damage:
            raise SchemaError(str(damage)) from None

    def note(self, batch: RowBatch) -> None:
        merge_classes(self.classes, batch.classes, batch.label)
        for name, cells in batch.columns.items():
            if name != KEY:
                self.forms[name] |= cells.form(name)

    def survey(self) -> None:
        """Learn the columns' forms, if the table can be read twice. Of typed files, the start may tell."""
        if hasattr(self.given, "num_rows") and hasattr(self.given, "to_batches"):
            for batch in self.batches(ColumnChoice(None)):
                self.note(batch)
        for file in self.files:
            with closing(self.batches_of(file, ColumnChoice(None))) as batches:  # type: ignore[type-var]
                for batch in batches:
                    self.note(batch)
                    if batch.lines is None and all(
                        cells.is_typical(name) for name, cells in batch.columns.items()
                    ):
                        break

    def check_classes(self, attrs: Mapping[str, Any], staging: Staging) -> None:
        """Refuse class names that differ from those which the same fields have."""
        if self.classes:
            label = self.files[0].label if self.files else "the table"
            merge_classes(dict(staging.classes), self.classes, label)
            fields = [*staging.field_names, *self.forms]
            new_class_attrs(attrs, self.classes, staging.successors, fields, label)

    def type_of(self, name: str, staging: Staging) -> FieldType:
        field = staging.field_named(name)
        return type_of_field(field) if field else forms.type_for(name, self.forms[name])

    def values(self, batch: RowBatch, name: str, own: FieldType) -> tuple[Ints, Any]:
        """The places in the batch that have a value for a field of this type, and those values."""
        form = self.forms[name]
        if forms.is_unclear(form) and own.is_number:
            forms.type_for(name, form)
        try:
            places, cells = batch.columns[name].without_gaps(form, own)
            values = cells.values_for(form, own, name) if len(places) else []
            if isinstance(values, np.ndarray):
                is_of_field = own.has_shapes if values.ndim > 1 else own.is_number
                values = cast_exactly(values, own.dtype) if is_of_field else values
            return places, values
        except REFUSALS as error:
            if len(batch) > 1:
                for half in np.array_split(np.arange(len(batch)), 2):
                    self.values(batch.take(half), name, own)
            raise SchemaError(
                f"{batch.where(0)} has a value that field {name!r}, which holds {own}, cannot take: {error}."
            ) from None


def for_writer(values: Any, own: FieldType, is_new: bool = True) -> Any:
    """The values in the form from which a writer makes a field of this type. A list may have gaps."""
    needs_plain = own == JSON or (is_new and own in (INT, FLOAT, BOOL))
    if needs_plain and isinstance(values, np.ndarray) and values.ndim == 1:
        values = values.tolist()
    if own == JSON:
        return Documents(values)
    if own.media:
        return [own.mark(value) if type(value) is bytes else value for value in values]  # type: ignore[attr-defined]
    return values


def extend_from(staging: Staging, table: IncomingTable, attrs: dict[str, Any]) -> None:
    """Append every row. If it stops after some of them, the staging is torn."""
    _refuse_splits(table.files, table.given)
    table.survey()
    appended = staging.pending.appended
    try:
        for batch in table.batches(ColumnChoice(None)):
            table.note(batch)
            if len(batch):
                table.check_classes(attrs, staging)
                staging.extend(_columns_of(batch, table, staging))
                staging.classes |= table.classes
    except BaseException:
        staging.is_torn |= staging.pending.appended > appended
        raise


def _refuse_splits(files: list[TableFile], given: Any) -> None:
    """Files that were named one by one are meant."""
    if not files or (isinstance(given, list | tuple) and len(given) == len(files) and not files[0].split):
        return
    splits = sorted({file.split or "" for file in with_splits_by_name(files)})
    if len(splits) > 1:
        raise UsageError(
            f"The files are of the splits {', '.join(splits)}, which extend would merge. Use import_tables, "
            "which keeps them apart; or name the files of one split."
        )


def _columns_of(batch: RowBatch, table: IncomingTable, staging: Staging) -> dict[str, Any]:
    columns: dict[str, Any] = {}
    for name, cells in batch.columns.items():
        if name == KEY:
            columns[KEY] = [str(key) if type(key) is int else key for key in cells.as_written()]
        elif table.forms[name]:
            own = table.type_of(name, staging)
            places, values = table.values(batch, name, own)
            if len(places) < len(batch):
                values = _with_gaps(for_writer(values, own), places, len(batch))
            columns[name] = for_writer(values, own)
    return columns or {"empty": [None] * len(batch)}


def _with_gaps(values: Any, places: Ints, length: int) -> list[Any]:
    spread: list[Any] = [None] * length
    for place, value in zip(places.tolist(), values, strict=True):
        spread[place] = value
    return spread
