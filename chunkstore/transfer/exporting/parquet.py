"""A shard as Parquet. All of an export's have one schema, with the features that `datasets` reads."""

from __future__ import annotations

import base64
import io
import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from chunkstore.codecs.extensions import DOCUMENTS
from chunkstore.codecs.kinds import format_of, is_document, medium_of, type_of_field
from chunkstore.codecs.labels import class_names, label_paths
from chunkstore.errors import SchemaError
from chunkstore.format.manifest import KEY_FIELD, Field
from chunkstore.format.rows import Ints
from chunkstore.jobs.tasks import Report
from chunkstore.jobs.workers import Workers
from chunkstore.read.passes import read_ahead
from chunkstore.read.selection import Selection
from chunkstore.read.snapshot import Snapshot
from chunkstore.storage.mapping import keep_freed_memory
from chunkstore.tables.arrow_columns import ArrowColumn, SourceColumn, column_of
from chunkstore.tables.exact import ExactDocuments, common_type
from chunkstore.tables.files import write_row_groups
from chunkstore.tables.references import SOURCE
from chunkstore.tables.streams import is_left_as_bytes
from chunkstore.transfer.exporting import nested
from chunkstore.transfer.exporting.sinks import Output, Written
from chunkstore.transfer.exporting.tasks import ExportTask, Form, Portion

_PORTION_BYTES = 4 << 20
_ROW_GROUP_BYTES = 32 << 20
"""Readers hold a row group whole, and share out a file by them."""
_LONG_VALUE = 1024

Types = dict[str, pa.DataType | None]
"""By a field's name, the type that holds some of its values; `None` if there is none."""


@dataclass(frozen=True)
class Parquet(Form):
    """How a view goes out as Parquet.

    Attributes:
        with_source: Whether a column names the shard that each sample came from.
        raw: The fields that the view leaves as bytes.
        classes: The names of each field's labels.
        inner_classes: Those of the labels inside documents, by their paths.
    """

    most_threads = 2

    with_source: bool
    raw: tuple[str, ...]
    classes: dict[str, list[str]]
    inner_classes: dict[str, list[str]]

    @classmethod
    def of(cls, selection: Selection) -> Parquet:
        snapshot = selection.snapshot
        raw = tuple(field.name for field in selection.fields if is_left_as_bytes(selection, field))
        classes = {}
        inner_classes = {}
        attrs = snapshot.attrs
        for field in selection.fields:
            for path in label_paths(attrs, field.name, snapshot.manifest.fields):
                names = class_names(attrs, path, snapshot.manifest.fields) or []
                # `datasets` takes no name twice.
                is_usable = all(isinstance(name, str) for name in names) and len(set(names)) == len(names)
                if not names or not is_usable or field.name in raw:
                    continue
                if is_document(field):
                    inner_classes[path] = names
                elif path == field.name and _holds_labels(field):
                    classes[path] = names
        return cls(selection.with_source, raw, classes, inner_classes)

    def _column(self, snapshot: Snapshot, field: Field) -> ArrowColumn:
        if field.name in self.raw:
            return ArrowColumn(snapshot, field)
        return ExactDocuments(snapshot, field) if is_document(field) else column_of(snapshot, field)

    def is_bound_by_python(self, field: Field) -> bool:
        return not type_of_field(field).has_shapes and format_of(field) in ("npy", *DOCUMENTS)

    def settle(self, tasks: list[ExportTask], workers: Workers, processes: bool) -> str:
        """The schema. It takes a pass over the fields whose types depend on their values."""
        if not tasks:
            return ""
        snapshot = tasks[0].snapshot
        fields = tasks[0].fields
        open_fields = tuple(
            own for own in fields if own.name in self.classes or self._column(snapshot, own).settles
        )
        surveys = [replace(task, fields=open_fields) for task in tasks if open_fields]
        found = (
            sorted(workers.run("types", self._survey, surveys, None, processes=processes)) if surveys else []
        )
        types = {
            field.name: reduce(common_type, (own[field.name] for _, (own, _) in found))
            for field in open_fields
        }
        features = {field.name: feature for field in fields if (feature := self._feature(field, types))}
        findings = {finding for _, (_, own) in found for finding in own}
        for name in (field.name for field in open_fields if is_document(field)):
            if (own := types[name]) is not None and nested.may_have_features(own, name, self.inner_classes):
                types[name], features[name] = nested.described(own, name, self.inner_classes, findings)
        columns = [
            (KEY_FIELD.name, pa.string()),
            *((own.name, self._type(snapshot, own, types)) for own in fields),
        ]
        if self.with_source:
            columns.append((SOURCE, pa.string()))
        metadata = {"huggingface": json.dumps({"info": {"features": features}})} if features else None
        return base64.b64encode(pa.schema(columns, metadata).serialize()).decode()

    def _survey(self, task: ExportTask, report: Report) -> tuple[Types, nested.Findings]:
        types: Types = {field.name: pa.null() for field in task.fields}
        findings: nested.Findings = set()
        for portion in task.portions(_PORTION_BYTES):
            for field in task.fields:
                if types[field.name] is not None:
                    own = self._type_in(task.snapshot, field, portion.positions, findings)
                    types[field.name] = common_type(types[field.name], own)
            report(portion.nbytes)
        return types, findings

    def _type_in(
        self, snapshot: Snapshot, field: Field, positions: Ints, findings: nested.Findings
    ) -> pa.DataType | None:
        column = self._column(snapshot, field)
        if isinstance(column, ExactDocuments):
            own = column.type_of(positions)
            if own is not None and nested.may_have_features(own, field.name, self.inner_classes):
                array = column.read_as(positions, own)
                findings.update(nested.findings_in(array, field.name, self.inner_classes))
            return own
        array = column.read(positions)
        if field.name not in self.classes:
            return array.type if array.null_count < len(array) else pa.null()
        is_list = type_of_field(field).has_shapes
        least, most = pc.min_max(array.flatten() if is_list else array).as_py().values()
        # To `datasets`, -1 is no label.
        if most is not None and not -1 <= least <= most < len(self.classes[field.name]):
            return None
        return pa.list_(pa.int64()) if is_list else pa.int64()

    def _type(self, snapshot: Snapshot, field: Field, types: Types) -> pa.DataType:
        if medium_of(field):
            return nested.MEDIA_TYPE
        own = types.get(field.name, pa.null())
        if own is None and field.name not in self.classes:
            return pa.json_() if is_document(field) else pa.binary()
        if own is None or own == pa.null():
            own = self._column(snapshot, field).type
        # Several readers fail on a null where a list has a fixed size.
        return own if field.length == len(snapshot) else _of_any_size(own)

    def _feature(self, field: Field, types: Types) -> dict[str, Any] | None:
        medium = medium_of(field)
        if medium:
            return {"_type": medium.capitalize()}
        if field.name not in self.classes or types[field.name] is None:
            return None
        label = {"names": self.classes[field.name], "_type": "ClassLabel"}
        return {"feature": label, "_type": "Sequence"} if type_of_field(field).has_shapes else label

    def write(self, task: ExportTask, output: Output, report: Report) -> Written:
        keep_freed_memory()
        schema = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(task.settled)))
        row_groups = self._row_groups(task, schema, report)
        write_row_groups(row_groups, schema, output.write, **_settings(schema, task.fields))
        return output.finish(len(task.numbers))

    def _row_groups(
        self, task: ExportTask, schema: pa.Schema, report: Report
    ) -> Iterator[list[pa.RecordBatch]]:
        snapshot = task.snapshot
        fields = (KEY_FIELD, *task.fields)

        def read(portion: Portion) -> tuple[pa.RecordBatch, int]:
            positions = portion.positions
            arrays = [
                self._array(snapshot, *own, positions) for own in zip(fields, schema.types, strict=False)
            ]
            if self.with_source:
                arrays.append(SourceColumn(snapshot, KEY_FIELD).read(positions))
            return pa.record_batch(arrays, schema=schema), portion.nbytes

        batches = []
        held = 0
        for batch, nbytes in read_ahead(read, task.portions(_PORTION_BYTES), snapshot.remote):
            batches.append(batch)
            held += batch.nbytes
            report(nbytes)
            if held >= _ROW_GROUP_BYTES:
                yield batches
                batches.clear()
                held = 0
        if batches:
            yield batches

    def _array(self, snapshot: Snapshot, field: Field, arrow_type: pa.DataType, positions: Ints) -> pa.Array:
        if medium_of(field):
            files = ArrowColumn(snapshot, field).read(positions)
            children = [files, pa.nulls(len(files), pa.string())]
            return pa.StructArray.from_arrays(children, fields=list(arrow_type), mask=files.is_null())
        column = self._column(snapshot, field)
        if isinstance(column, ExactDocuments):
            return column.read_as(positions, arrow_type)
        if arrow_type == pa.binary() and type_of_field(field).is_bytes:
            column = ArrowColumn(snapshot, field)
        try:
            return column.read(positions).cast(arrow_type)
        except pa.ArrowInvalid as error:
            raise SchemaError(
                f"No one column holds all of field {field.name!r}: {error}. Leave it out with select()."
            ) from error


def _holds_labels(field: Field) -> bool:
    """Whether each value is a whole number, or one list of them."""
    if format_of(field) == "int":
        return True
    ranks = {len(field.min_shape or ()), len(field.max_shape or ())}
    is_whole = (field.dtype or "").startswith(("int", "uint"))
    return is_whole and ranks == {int(type_of_field(field).has_shapes)}


def _of_any_size(arrow_type: pa.DataType) -> pa.DataType:
    is_list = pa.types.is_fixed_size_list(arrow_type) or pa.types.is_list(arrow_type)
    return pa.list_(_of_any_size(arrow_type.value_type)) if is_list else arrow_type


def _settings(schema: pa.Schema, fields: tuple[Field, ...]) -> dict[str, Any]:
    """Media files are compressed already, and long values are not worth a dictionary or bounds."""
    pq.write_metadata(schema, empty := io.BytesIO())
    media = {f"{field.name}.bytes" for field in fields if medium_of(field)}
    long = {field.name for field in fields if field.nbytes > _LONG_VALUE * field.length}
    others = [leaf.path for leaf in pq.read_metadata(empty).schema if leaf.path not in media]
    short = [path for path in others if path not in long]
    return {
        "compression": dict.fromkeys(others, "snappy"),
        "use_dictionary": short,
        "write_statistics": short,
    }
