"""The short path to one sample of a local dataset. `Snapshot.columns` is its plain twin."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from chunkstore.dataset.fetching import corruption
from chunkstore.dataset.segments import SegmentReader
from chunkstore.dataset.snapshot import Snapshot
from chunkstore.dataset.stacks import Stack
from chunkstore.dataset.typed import converter
from chunkstore.format.manifest import KEY, KEY_FIELD, Field
from chunkstore.format.records import Damage, checksum
from chunkstore.storage.mapping import zeros

Sample = dict[str, Any]
Table = tuple[list[int], list[Callable[[int], Any]]]
"""Sorted cuts, and for the stretch before each cut and after the last, the function that serves it."""


def _with(table: Table, start: int, end: int, function: Callable[[int], Any]) -> Table:
    cuts, functions = table
    at = bisect_right(cuts, start)
    if at % 2:
        return table  # Another thread has added it.
    return [*cuts[:at], start, end, *cuts[at:]], [*functions[: at + 1], function, *functions[at:]]


class SingleReader:
    """Its tables are replaced whole, so threads need no lock."""

    def __init__(self, snapshot: Snapshot, fields: Sequence[Field]) -> None:
        self._snapshot, self._fields = snapshot, fields
        self._numbers_of = snapshot.key_index.numbers_of
        self.clear()
        snapshot.fetcher.dependents.add(self)

    def clear(self) -> None:
        self.table: Table = [], [self._load]
        self._by_number: Table = [], [self._load_number]

    def get(self, position: int) -> Sample:
        cuts, readers = self.table
        return readers[bisect_right(cuts, position)](position)

    def take(self, positions: Sequence[int]) -> list[Sample]:
        cuts, readers = self.table
        return [readers[bisect_right(cuts, position)](position) for position in positions]

    def candidates(self, key: bytes) -> list[int]:
        """The positions of the samples whose ids have this one's hash."""
        cuts, locators = self._by_number
        positions = []
        for number in self._numbers_of(checksum(key)):
            if (position := locators[bisect_right(cuts, number)](number)) >= 0:
                positions.append(position)
        return positions

    def by_key(self, key: str) -> Sample | None:
        """The sample, in the plain case that just one has this id's hash and that it has the id."""
        try:
            numbers = self._numbers_of(checksum(key.encode()))
        except UnicodeError:
            return None
        if len(numbers) != 1:
            return None
        cuts, locators = self._by_number
        position = locators[bisect_right(cuts, numbers[0])](numbers[0])
        if position < 0:
            return None
        cuts, readers = self.table
        sample = readers[bisect_right(cuts, position)](position)
        return sample if sample[KEY] == key else None

    def _load(self, position: int) -> Sample:
        cuts, readers = self.table
        if (at := bisect_right(cuts, position)) % 2:
            return readers[at](position)
        snapshot = self._snapshot
        segment = snapshot.run(snapshot.catalog.at, position)
        stacks = snapshot.run(segment.all_stacks, [field.id for field in (KEY_FIELD, *self._fields)])
        read = self._reader(segment, stacks)
        self.table = _with(self.table, segment.start, segment.start + segment.segment.live, read)
        return read(position)

    def _load_number(self, number: int) -> int:
        segment = self._snapshot.run(self._snapshot.catalog.covering, number)
        if segment is None:
            return -1
        base, span = segment.segment.base, segment.segment.span
        locate = segment.position_of if segment.kept or segment.numbered else (segment.start - base).__add__
        self._by_number = _with(self._by_number, base, base + span, locate)
        return locate(number)

    def _reader(self, segment: SegmentReader, stacks: list[Stack]) -> Callable[[int], Sample]:
        start, row_at = segment.start, segment.kept and segment.kept.row_at
        never = zeros(segment.segment.rows, np.uint8).data

        def shortcut(field: Field, stack: Stack) -> tuple[Any, ...]:
            general, base = self._general(field, stack), stack.base
            if base and (field.kind == "bytes" or field is KEY_FIELD):
                return field.name, base.checked, base.buffer, base.offsets, general
            return field.name, never, None, None, general

        _, key_checked, keys, key_offsets, general_key = shortcut(KEY_FIELD, stacks[0])
        fields = [shortcut(*pair) for pair in zip(self._fields, stacks[1:], strict=True) if pair[1].map.count]

        def read(position: int) -> Sample:
            row = row_at(position - start) if row_at else position - start
            after = row + 1
            if key_checked[row]:
                sample = {KEY: keys[key_offsets[row] : key_offsets[after]].decode("utf-8", "surrogateescape")}
            else:
                sample = {KEY: general_key(row)}
            for name, checked, data, offsets, general in fields:
                if checked[row]:
                    sample[name] = data[offsets[row] : offsets[after]]
                elif (value := general(row)) is not None:
                    sample[name] = value
            return sample

        return read

    def _general(self, field: Field, stack: Stack) -> Callable[[int], Any]:
        convert, find, storage = converter(field), stack.find, self._snapshot.storage

        def value(row: int) -> Any:
            if (found := find(row)) is None:
                return None
            column, entry = found
            try:
                return convert(column, entry, column.get(entry)) if convert else column.get(entry)
            except Damage as error:
                raise corruption(storage, error) from None

        return value
