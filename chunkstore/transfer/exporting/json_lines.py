"""A shard as JSON Lines: an object for each sample, with a key for each value that it has."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date
from typing import Any

import numpy as np

from chunkstore.codecs.decoding import Decoder
from chunkstore.codecs.encoding import as_plain
from chunkstore.codecs.extensions import DOCUMENTS
from chunkstore.codecs.kinds import format_of, type_of_field
from chunkstore.errors import SchemaError
from chunkstore.format.imported import marks_at
from chunkstore.format.manifest import KEY, Field
from chunkstore.format.rows import Ints
from chunkstore.jobs.tasks import Report
from chunkstore.read.passes import read_ahead
from chunkstore.read.selection import Selection, decode_values
from chunkstore.transfer.exporting.sinks import Output, Written
from chunkstore.transfer.exporting.tasks import ExportTask, Form, Portion

SOURCE = "__url__"
_PORTION_BYTES = 2 << 20
_DECODED = ("int", "text", "npy", *DOCUMENTS)


def _in_json_types(value: Any) -> Any:
    if isinstance(value, date):
        return value.isoformat()
    if isinstance(value, np.ndarray | np.generic) and value.dtype.char not in "gGMm":
        return value.tolist()
    raise TypeError(f"JSON cannot hold a value of type {type(value).__name__}")


_ENCODER = json.JSONEncoder(
    ensure_ascii=False, allow_nan=False, separators=(",", ":"), default=_in_json_types
)


@dataclass(frozen=True)
class JsonLines(Form):
    with_source: bool

    @classmethod
    def of(cls, selection: Selection) -> JsonLines:
        for field in selection.fields:
            if field.length and type_of_field(field).is_bytes and format_of(field) not in _DECODED:
                raise SchemaError(
                    f"Field {field.name!r} holds {field.media or 'bytes'}, which JSON cannot. Export to "
                    "Parquet, or leave it out with select()."
                )
        return cls(selection.with_source)

    def write(self, task: ExportTask, output: Output, report: Report) -> Written:
        def lines(portion: Portion) -> tuple[bytes, int]:
            text = "".join(map(_line, self._rows(task, portion)))
            # A lone surrogate becomes the escape that JSON has for it.
            return text.encode("utf-8", "backslashreplace"), portion.nbytes

        for data, nbytes in read_ahead(lines, task.portions(_PORTION_BYTES), task.snapshot.remote):
            output.write([data])
            report(nbytes)
        return output.finish(len(task.numbers))

    def _rows(self, task: ExportTask, portion: Portion) -> list[dict[str, Any]]:
        snapshot = task.snapshot
        positions = portion.positions
        keys = snapshot.keys(positions)
        rows: list[dict[str, Any]] = [{KEY: key} for key in keys]
        for field, stored in zip(task.fields, snapshot.columns(positions, task.fields), strict=True):
            name = field.name
            values = _values(field, stored, keys)
            # A document may be there and hold null.
            for place in snapshot.present(positions, field).nonzero()[0].tolist():
                rows[place][name] = values[place]
        for name, places in _written_nulls(task, positions):
            for place in places.tolist():
                rows[place].setdefault(name, None)
        if self.with_source:
            for row, source in zip(rows, snapshot.source_names(positions), strict=True):
                row[SOURCE] = source
        return rows


def _written_nulls(task: ExportTask, positions: Ints) -> Iterator[tuple[str, Ints]]:
    """The columns in which imported JSON had nulls, each with those places among the positions."""
    snapshot = task.snapshot
    exported = {field.name for field in task.fields}
    has_all = exported.issuperset(snapshot.manifest.fields)
    for segment, where in snapshot.run(snapshot.catalog.split, positions):
        sources = [own for own in snapshot.run(segment.sources) if own.facts.nulls and not own.facts.partial]
        if not sources:
            continue
        places = np.arange(len(positions))[where]
        numbers = segment.numbers_of(segment.rows_at(positions[where])) - segment.segment.base
        for source in sources:
            is_inside = (numbers >= source.start) & (numbers < source.start + source.rows)
            for name, packed in source.facts.nulls.items() if is_inside.any() else ():
                if name in exported or (has_all and name in source.facts.valueless):
                    yield (
                        name,
                        places[is_inside][marks_at(packed, source.rows, numbers[is_inside] - source.start)],
                    )


def _values(field: Field, values: list[Any], keys: list[str]) -> list[Any]:
    decode = Decoder().for_field(field.name) if type_of_field(field).is_bytes else None
    if decode:
        values = decode_values(decode, values, field.name, keys.__getitem__)
    if format_of(field) == "msgpack":
        for key, value in zip(keys, values, strict=True):
            try:
                as_plain(value, "JSON")  # The encoder would turn a key that is a number into text.
            except (TypeError, ValueError) as error:
                raise _refusal(field.name, key, error) from error
    return values


def _line(row: dict[str, Any]) -> str:
    try:
        return _ENCODER.encode(row) + "\n"
    except (TypeError, ValueError):
        for name, value in row.items():
            try:
                _ENCODER.encode(value)
            except TypeError as error:
                raise _refusal(name, row[KEY], error) from error
            except ValueError as error:
                raise _refusal(name, row[KEY], "JSON has no NaN or infinity") from error
        raise


def _refusal(name: str, key: str, cause: object) -> SchemaError:
    return SchemaError(
        f"Cannot export field {name!r} of sample {key!r}: {cause}. Export to Parquet, or leave out the field "
        "or the sample."
    )
