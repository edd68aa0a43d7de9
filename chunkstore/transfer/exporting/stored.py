"""One shard of a dataset as a tar: read in batches, and written with its stored bytes unchanged."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import chain
from operator import eq
from typing import Any

import numpy as np

from chunkstore.codecs.encoding import encoder_for
from chunkstore.codecs.extensions import split_extension
from chunkstore.codecs.kinds import type_of_field
from chunkstore.codecs.media import SIGNATURE_BYTES
from chunkstore.codecs.values import numpy_dtype
from chunkstore.errors import CorruptionError, SchemaError
from chunkstore.format.manifest import KEY_FIELD, Field
from chunkstore.format.rows import Ints
from chunkstore.jobs.tasks import Report
from chunkstore.read.passes import read_ahead
from chunkstore.transfer.exporting.members import (
    LargeValue,
    NamedValue,
    Style,
    TarWriter,
    are_plain_keys,
    in_order,
    running_key,
    suffix_of,
    to_members,
)
from chunkstore.transfer.exporting.sinks import Output, Written
from chunkstore.transfer.exporting.tasks import ExportTask, Form, Portion

_BATCH_ROWS = 1024
_BATCH_BYTES = 4 << 20
_STREAMED = 32 << 20
"""A sample of more bytes is written as it is read."""


@dataclass(frozen=True)
class Tars(Form):
    style: Style

    @property
    def skips_bad_samples(self) -> bool:
        return self.style.on_error == "skip"

    def write(self, task: ExportTask, output: Output, report: Report) -> Written:
        writer = TarWriter(output, self.style)
        _SampleCopier(task, writer, self.style).run(report)
        return writer.finish()


class _SampleCopier:
    def __init__(self, task: ExportTask, writer: TarWriter, style: Style) -> None:
        self._task = task
        self._writer = writer
        self._snapshot = task.snapshot
        self._style = style
        byte_fields = (field for field in task.fields if type_of_field(field).is_bytes)
        self._bytes = sorted(byte_fields, key=lambda field: field.stored_name)
        self._typed = [field for field in task.fields if not type_of_field(field).is_bytes]

    def run(self, report: Report) -> None:
        task = self._task
        remote = self._snapshot.remote
        portions = task.portions(2 * _BATCH_BYTES) if remote else task.portions(_BATCH_BYTES, _BATCH_ROWS)
        for portion, columns in read_ahead(self._try_to_read, portions, remote):
            if columns is None:
                for number, position in enumerate(portion.positions.tolist(), portion.first):
                    self._add_alone(position, number, portion.nbytes > _STREAMED)
            else:
                self._add(portion.first, *columns)
            report(portion.nbytes)

    def _try_to_read(self, portion: Portion) -> tuple[Portion, list[list[Any]] | None]:
        """A portion that is too large, or damaged, is left to be read a sample at a time."""
        if portion.nbytes > _STREAMED:
            return portion, None
        try:
            return portion, self._read(portion.positions)
        except CorruptionError:
            return portion, None

    def _read(self, positions: Ints) -> list[list[Any]]:
        """The ids, the byte fields and the typed ones."""
        columns = self._snapshot.columns(positions, (KEY_FIELD, *self._bytes), raw=True)
        if self._typed:
            columns += self._snapshot.columns(positions, self._typed)
        return columns

    def _add(self, first: int, stored_keys: list[Any], *columns: list[Any]) -> None:
        writer = self._writer
        style = self._style
        if style.renumber:
            keys = list(map(running_key, range(first, first + len(stored_keys))))
        else:
            keys = list(map(bytes, stored_keys))
        if self._are_plain(keys, columns):
            suffixes = [suffix_of(field.name, style.key_split) for field in self._bytes]
            if writer.add_alike(keys, suffixes, list(chain.from_iterable(zip(*columns, strict=True)))):
                return
        fields = [field.name for field in (*self._bytes, *self._typed)]
        media = [(place, field) for place, field in enumerate(self._bytes) if field.media]
        for key, stored_key, *values in zip(keys, stored_keys, *columns, strict=True):
            for place, field in media:
                fields[place] = type_of_field(field).member_name(field.name, values[place] or b"")
            try:
                members = to_members(bytes(stored_key), zip(fields, values, strict=True), style.key_split)
                writer.check(key, members)
            except SchemaError as error:
                writer.reject(error)
            else:
                writer.add(key, members)

    def _are_plain(self, keys: list[bytes], columns: tuple[list[Any], ...]) -> bool:
        """Whether every sample has every field as bytes, and nothing in their names needs a closer look."""
        names = {field.name.lower() for field in self._bytes}
        return (
            0 < len(names) == len(columns)
            and not any(name.startswith("__") for name in names)
            and not any(field.media for field in self._bytes)
            and not any(type(None) in set(map(type, column)) for column in columns)
            and are_plain_keys(keys, self._style.key_split)
            and not any(map(eq, keys, [self._writer.last_key, *keys]))
        )

    def _add_alone(self, position: int, number: int, large: bool) -> None:
        snapshot = self._snapshot
        positions = np.array([position])
        try:
            if not large:
                return self._add(number, *self._read(positions))
            stored_key = bytes(snapshot.columns(positions, [KEY_FIELD], raw=True)[0][0])
            key = running_key(number) if self._style.renumber else stored_key
            members = in_order(
                stored_key,
                [m for field in self._task.fields for m in self._large_member(stored_key, position, field)],
            )
            self._writer.check(key, members)
        except (CorruptionError, SchemaError) as error:
            if self._style.on_error == "skip":
                error = type(error)(f"Sample at position {position:,}{self._id_of(positions)}: {error}")
            return self._writer.reject(error)
        self._writer.add(key, members)

    def _id_of(self, positions: Ints) -> str:
        try:
            return f", {self._snapshot.keys(positions)[0]!r}"
        except CorruptionError:
            return ""

    def _large_member(self, key: bytes, position: int, field: Field) -> list[NamedValue]:
        snapshot = self._snapshot
        key_split = self._style.key_split
        positions = np.array([position])
        size = int(snapshot.sizes(positions, [field])[0, 0])
        if size < 0:
            return []
        name = field.name
        head = b""
        own = type_of_field(field)
        npy_name = own.has_shapes and _npy_name(field)
        if npy_name:
            name = npy_name
            head = own.file_head(snapshot.shapes(positions, field)[0])
        elif not own.is_bytes:
            return to_members(key, [(name, snapshot.columns(positions, [field])[0][0])], key_split)
        elif own.media:
            name = own.member_name(name, b"".join(snapshot.stream(position, field, 0, SIGNATURE_BYTES)))
        if self._style.on_error == "skip":
            # Damage must show before any of the sample is written.
            for _ in snapshot.stream(position, field):
                pass
        pieces = chain([head], snapshot.stream(position, field))
        return [(suffix_of(name, key_split), LargeValue(len(head) + size, pieces))]


def _npy_name(field: Field) -> str | None:
    """The name under which an array field goes out as npy, unless its extension has another encoding."""
    if split_extension(field.name)[1] == "npy":
        return field.name
    if encoder_for(field.name, np.empty(1, numpy_dtype(field.dtype))):
        return None
    return f"{field.name}.npy"
