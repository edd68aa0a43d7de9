"""The short path to one sample of a local dataset."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from chunkstore.errors import CorruptionError
from chunkstore.format.manifest import KEY, KEY_FIELD, Field
from chunkstore.format.records import checksum
from chunkstore.format.rows import Ints
from chunkstore.read.key_table import MAX_KEYS, UNSURE, build_key_table
from chunkstore.read.row_reader import RowReader, Sample
from chunkstore.read.snapshot import Snapshot

_TOUCHED_FROM, _TOUCHED_UP_TO = 64, 2048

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
        self._snapshot, self._fields = snapshot, (KEY_FIELD, *fields)
        self._numbers_of = snapshot.key_index.numbers_of
        self.clear()
        snapshot.fetcher.dependents.add(self)

    def clear(self) -> None:
        self.table: Table = [], [self._load]
        self._segments: list[RowReader] = []
        self._by_number: Table = [], [self._load_number]
        self._key_table = memoryview(b""), 0
        # The table is built once single look-ups have cost about as much as it does.
        keys = sum(run.count for run in self._snapshot.manifest.runs)
        self._until_key_table = 16 + keys // 128 if 0 < keys <= MAX_KEYS else -1

    def get(self, position: int) -> Sample:
        cuts, readers = self.table
        return readers[bisect_right(cuts, position)](position)

    def take(self, positions: Ints) -> list[Sample]:
        if len(self._segments) * _TOUCHED_FROM <= len(positions) <= _TOUCHED_UP_TO:
            for segment in self._segments:
                segment.touch(positions)
        cuts, readers = self.table
        return [readers[bisect_right(cuts, position)](position) for position in positions.tolist()]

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
            digest = checksum(key.encode())
        except UnicodeError:
            return None
        slots, shift = self._key_table
        if shift:
            at = (digest >> shift) * 2
            while (found := slots[at]) != digest:
                if not found:
                    return None
                at += 2
            position = slots[at + 1]
            if position == UNSURE or not digest:
                return None
        elif (position := self._only_candidate(digest)) < 0:
            return None
        cuts, readers = self.table
        sample = readers[bisect_right(cuts, position)](position)
        return sample if sample[KEY] == key else None

    def _only_candidate(self, digest: int) -> int:
        self._until_key_table -= 1
        if not self._until_key_table:
            # Damage anywhere in the index leaves each id to its own bucket.
            with suppress(CorruptionError):
                self._key_table = build_key_table(self._snapshot)
        numbers, (cuts, locators) = self._numbers_of(digest), self._by_number
        return locators[bisect_right(cuts, numbers[0])](numbers[0]) if len(numbers) == 1 else -1

    def _load(self, position: int) -> Sample:
        cuts, readers = self.table
        if (at := bisect_right(cuts, position)) % 2:
            return readers[at](position)
        snapshot = self._snapshot
        segment = snapshot.run(snapshot.catalog.at, position)
        stacks = snapshot.run(segment.all_stacks, [field.id for field in self._fields])
        reader = RowReader(segment, self._fields, stacks, snapshot.fetcher)
        self._segments.append(reader)
        self.table = _with(self.table, segment.start, segment.start + segment.segment.live, reader.read)
        return reader.read(position)

    def _load_number(self, number: int) -> int:
        segment = self._snapshot.run(self._snapshot.catalog.covering, number)
        if segment is None:
            return -1
        base, span = segment.segment.base, segment.segment.span
        locate = segment.position_of if segment.kept or segment.numbered else (segment.start - base).__add__
        self._by_number = _with(self._by_number, base, base + span, locate)
        return locate(number)
