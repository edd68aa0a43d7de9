"""Reads single samples of one local segment. `Snapshot.columns` is its plain twin."""

from __future__ import annotations

import struct
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from chunkstore.format.manifest import Field
from chunkstore.format.records import Damage
from chunkstore.format.rows import Ints
from chunkstore.read.columns import ColumnReader
from chunkstore.read.fetching import Fetcher, corruption
from chunkstore.read.segments import SegmentReader
from chunkstore.read.stacks import Stack
from chunkstore.read.typed import converter, plain_converter
from chunkstore.read.unrolled import Form, row_reader
from chunkstore.storage.mapping import zeros

Sample = dict[str, Any]

_STRETCH_BITS = 12
_FIRST_FILL = 8
_LINE, _TOUCHED_UP_TO = 64, 512


class RowReader:
    """`read(position)` gives a sample.

    Where values have been checked, their places go in a table with a row for each sample, so that a read
    finds them all in one line of the processor's cache.
    """

    def __init__(
        self, segment: SegmentReader, fields: Sequence[Field], stacks: Sequence[Stack], fetcher: Fetcher
    ) -> None:
        """The id is the first field."""
        self._segment, self._fetcher = segment, fetcher
        used = [(field, stack) for field, stack in zip(fields, stacks, strict=True) if stack.map.count]
        self._getters = [(field.name, self._getter(field, stack)) for field, stack in used]
        self._columns: list[ColumnReader] = []
        self._misses: Counter[int] = Counter()
        forms: list[Form] = []
        buffers, functions = [], []
        for (field, stack), (_, getter) in zip(used, self._getters, strict=True):
            base = stack.base if stack.base and stack.base.buffer is not None else None
            convert = base and plain_converter(field, base.column)
            form: Form = "typed" if convert else "bytes" if base and field.kind == "bytes" else "general"
            # Where many rows are overlaid, the table would serve few.
            if base and base.visible is not None and base.visible.mean() < 0.5:
                form = "general"
            if base and form != "general":
                self._columns.append(base)
            forms.append(form)
            buffers.append(base and base.buffer)
            functions.append(getter if form == "general" else convert)
        self._lines: list[tuple[int, np.ndarray, np.ndarray]] = []
        self.read: Callable[[int], Sample] = self._assemble
        if forms[0] != "general":
            code = "I" if max(column.column.nbytes for column in self._columns) < 1 << 32 else "Q"
            self._row = struct.Struct(f"{2 * len(self._columns)}{code}")
            self._table = zeros(segment.segment.live * 2 * len(self._columns), np.dtype(code).type)
            self._memory = self._table.data
            for number, column in enumerate(self._columns):
                if 0 < (mean := column.column.nbytes / column.column.count) <= _TOUCHED_UP_TO:
                    steps = np.arange(0, mean + _LINE // 2, _LINE, dtype=np.intp)[:, None]
                    self._lines.append((2 * number, np.frombuffer(column.buffer, np.uint8), steps))
            names = [name for name, _ in self._getters]
            make = row_reader(tuple(forms[1:]))
            self.read = make(
                self._row.unpack_from,
                self._memory,
                self._row.size,
                segment.start,
                self._miss,
                names,
                buffers,
                functions,
            )

    def touch(self, positions: Ints) -> None:
        """Bring those of these samples that are ready into the processor's cache.

        NumPy waits for many lines of memory at once, where the interpreter would wait for each in turn.
        """
        ranks = positions - self._segment.start
        if self._lines and len(ranks := ranks[ranks.view(np.uint64) < self._segment.segment.live]):
            bounds = self._table.reshape(self._segment.segment.live, -1).take(ranks, axis=0).astype(np.intp)
            for number, data, steps in self._lines:
                data.take(np.minimum(bounds[:, number] + steps, bounds[:, number + 1] - 1), mode="clip")

    def _assemble(self, position: int) -> Sample:
        return {name: value for name, get in self._getters if (value := get(position)) is not None}

    def _miss(self, position: int) -> Sample:
        sample, segment = self._assemble(position), self._segment
        rank = position - segment.start
        stretch = rank >> _STRETCH_BITS
        misses = self._misses[stretch] = self._misses[stretch] + 1
        if misses == 1:
            self._fetcher.hold(self._row.size * min(segment.segment.live, 1 << _STRETCH_BITS))
        if misses >= _FIRST_FILL and not misses & misses - 1:
            self._fill(stretch)
        row = segment.kept.row_at(rank) if segment.kept else rank
        bounds: list[int] = []
        for column in self._columns:
            if not column.checked[row]:
                return sample
            bounds += column.offsets[row], column.offsets[row + 1]
        self._row.pack_into(self._memory, rank * self._row.size, *bounds)
        return sample

    def _fill(self, stretch: int) -> None:
        segment = self._segment
        ranks = np.arange(stretch << _STRETCH_BITS, min(stretch + 1 << _STRETCH_BITS, segment.segment.live))
        rows = segment.rows_at(ranks + segment.start)
        ready = np.logical_and.reduce([np.asarray(column.checked)[rows] for column in self._columns])
        rows, places = rows[ready], ranks[ready] * 2 * len(self._columns)
        # The id's end marks a row as ready, so it is written last, for the sake of other threads.
        for number, column in reversed(list(enumerate(self._columns))):
            offsets = np.asarray(column.offsets)
            self._table[places + 2 * number] = offsets[rows]
            self._table[places + (2 * number + 1)] = offsets[rows + 1]

    def _getter(self, field: Field, stack: Stack) -> Callable[[int], Any]:
        convert, find, storage = converter(field), stack.find, self._fetcher.storage
        start, kept = self._segment.start, self._segment.kept

        def get(position: int) -> Any:
            if (found := find(kept.row_at(position - start) if kept else position - start)) is None:
                return None
            column, entry = found
            try:
                return convert(column, entry, column.get(entry)) if convert else column.get(entry)
            except Damage as error:
                raise corruption(storage, error) from None

        return get
