"""One pass through a source, which goes on when the source changes.

A pass begins as a shuffle of a stock. At each change it keeps what is still due, and mixes in a shuffle of
what is new. That sequence may name samples that are gone, and a pass leaves those out as it goes. So it needs
no list of what was given, and its cost follows the size of the changes, not that of the source.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from functools import partial

import numpy as np
from msgspec.structs import replace

from chunkstore.format.records import Record
from chunkstore.format.rows import Ints
from chunkstore.loading.blocks import BlockShuffle, Shuffle, permute_blocks, shuffled
from chunkstore.loading.interleave import spread, unspread
from chunkstore.loading.runs import Runs
from chunkstore.loading.stocks import Holding, Stock, listed
from chunkstore.permutation import derive_key, keyed_hash, permute_each
from chunkstore.read.plans import groups
from chunkstore.threads import lazy_property

Blocks = dict[Hashable, Callable[[], Ints]]
"""Blocks by a name of their own, each with a function that gives its rows."""

_INVERTED_AT_ONCE = 1 << 15


class Lot(Record, frozen=True):
    """A shuffle of one stock's rows: `length` places of a cycle through them, shuffled epoch by epoch.

    Passes that do not end with an epoch share one cycle, so that an epoch has each row about as often.

    Attributes:
        holding: The stock; `None` for what the source holds in this phase.
        cycle: The key that shuffles the cycle, in runs of `grain` rows, if any does.
        count: The places in an epoch. One ends at the place `offset`.
        pool: If not 0, the places are drawn with replacement from so many of the cycle.
    """

    holding: Holding | None
    rows: int
    length: int
    shuffle: Shuffle
    block_rows: int
    key: int
    cycle: int | None = None
    grain: int = 1
    count: int = 0
    offset: int = 0
    pool: int = 0

    def rows_at(self, places: Ints) -> Ints:
        return self._in_cycle(self._in_epochs(places, backward=False))

    def places_of(self, rows: Ints) -> Ints:
        """The places of those of these rows that it has."""
        if self.cycle is not None:
            rows = permute_blocks(rows, self.rows, self.grain, self.cycle, backward=True)
        return self._in_epochs(rows[rows < self.length], backward=True)

    def blocks(self, places: Ints) -> Blocks:
        def rows_in(blocks: BlockShuffle, start: int, run: tuple[int, int]) -> Ints:
            return self._in_cycle(start + blocks.rows_in(run))

        found: Blocks = {}
        for start, length, key, own in self._epochs(places):
            blocks = BlockShuffle(length, self.block_rows, key)
            for run in blocks.runs(places[own] - start):
                found[key, run] = partial(rows_in, blocks, start, run)
        return found

    def _in_cycle(self, places: Ints) -> Ints:
        if self.pool:
            picks = keyed_hash(places // self.grain, self.key) % np.uint64(self.pool)
            places = (picks.astype(np.int64) + places % self.grain) % self.pool
        return places if self.cycle is None else permute_blocks(places, self.rows, self.grain, self.cycle)

    def _in_epochs(self, places: Ints, backward: bool) -> Ints:
        if not self.count:
            return shuffled(places, self.length, self.shuffle, self.block_rows, self.key, backward=backward)
        if self.shuffle is True and self.block_rows == 1:
            starts, stops = self._bounds(places)
            keys = keyed_hash(starts, self.key)
            return starts + permute_each(places - starts, stops - starts, keys, backward=backward)
        moved = np.empty_like(places)
        for start, length, key, own in self._epochs(places):
            inner = places[own] - start
            moved[own] = start + shuffled(
                inner, length, self.shuffle, self.block_rows, key, backward=backward
            )
        return moved

    def _bounds(self, places: Ints) -> tuple[Ints, Ints]:
        """Where each place's epoch starts and stops."""
        starts = places - (places - self.offset) % self.count
        return np.maximum(starts, 0), np.minimum(starts + self.count, self.length)

    def _epochs(self, places: Ints) -> Iterator[tuple[int, int, int, Ints | slice]]:
        """For each epoch that has some of these places: its start, its length, its key, and which."""
        if not self.count:
            yield 0, self.length, self.key, slice(None)
            return
        starts, stops = self._bounds(places)
        for start, own in groups(starts):
            yield start, int(stops[own][0]) - start, derive_key(self.key, start), own


class Turn(Record, frozen=True):
    """A change in a pass: the places that were still due, as `Runs`, and what is new."""

    due: bytes
    added: Lot | None = None


class PassRecord(Record, frozen=True):
    """A pass as a state has it. It `forgets` if samples that are not in the view may count as given."""

    first: Lot
    turns: tuple[Turn, ...] = ()
    forgets: bool = False

    @property
    def parts(self) -> list[Lot]:
        return [self.first, *(turn.added for turn in self.turns if turn.added)]


class Pass:
    """The rows that are left of a pass, of those that the source has at `present`.

    An "index" counts those rows, and a "place" all of the sequence after the last turn.
    """

    def __init__(self, record: PassRecord, present: Stock, restore: Callable[[Holding], Stock]) -> None:
        self.record = record
        self._present = present
        self.stocks = [present if part.holding is None else restore(part.holding) for part in record.parts]
        # Only the last turn may add nothing, so each part but the first is that of the turn before it.
        self._parts = record.parts
        self._dues = [Runs.from_bytes(turn.due) for turn in record.turns]
        self._places = record.first.length
        for due, turn in zip(self._dues, record.turns, strict=True):
            self._places = len(due) + (turn.added.length if turn.added else 0)

    def __len__(self) -> int:
        return self._places if self._kept is None else len(self._kept)

    def trace(self, indexes: Ints) -> Iterator[tuple[Stock, Lot, Ints, Ints]]:
        """For each part that gives some of these: its stock, the part, which of them, and their places."""
        places = indexes if self._kept is None else self._kept.at(indexes)
        where = np.arange(len(places))
        for level in range(len(self._dues), 0, -1):
            due, added = self._dues[level - 1], self.record.turns[level - 1].added
            if added:
                slots = spread(places, [len(due), added.length], added.key) if added.shuffle else places
                is_new = slots >= len(due)
                if is_new.any():
                    yield self.stocks[level], added, where[is_new], slots[is_new] - len(due)
                where, places = where[~is_new], slots[~is_new]
            places = due.at(places)
        if len(places):
            yield self.stocks[0], self.record.first, where, places

    def stopped(self, stop: int, owed: Ints, may_regain: bool) -> PassRecord:
        """The pass once the indexes before `stop` are given, but for the `owed` ones.

        Args:
            stop: An index, or the pass's length.
            owed: Sorted indexes.
            may_regain: Whether samples that were passed over may come back, as into a filtered view.
        """
        everything = Runs.span(0, self._places)
        kept = everything if self._kept is None else self._kept
        cut = int(kept.at(np.array([stop - 1]))[0]) + 1 if stop else 0
        due = Runs.join([Runs.of(kept.at(owed)), Runs.span(cut, self._places)])
        forgets = self.record.forgets or stop < cut
        if may_regain and stop < cut and not self.record.forgets and len(kept.starts) < _INVERTED_AT_ONCE:
            exact = everything.without(kept.picked(Runs.span(0, stop).without(Runs.of(owed))))
            if listed(exact):
                due, forgets = exact, False
        turns = self.record.turns
        if turns and turns[-1].added is None:
            due, turns = self._dues[-1].picked(due), turns[:-1]
        return replace(self.record, turns=(*turns, Turn(due.to_bytes())), forgets=forgets)

    @lazy_property
    def _kept(self) -> Runs | None:
        """The places whose rows the source still has, unless that is all of them."""
        if all(stock is self._present for stock in self.stocks):
            return None
        left = [stock.rows_left_in(self._present) for stock in self.stocks]
        gone = [Runs.span(0, len(stock)).without(own) for stock, own in zip(self.stocks, left, strict=True)]
        if sum(map(len, left)) < sum(map(len, gone)):
            return self._places_of(left)
        return Runs.span(0, self._places).without(self._places_of(gone))

    def _places_of(self, rows: list[Runs]) -> Runs:
        """The places of some rows of each part, as far as they are due, in order."""

        def in_part(level: int) -> Ints:
            numbers = rows[level].numbers()
            pieces = np.split(numbers, range(_INVERTED_AT_ONCE, len(numbers), _INVERTED_AT_ONCE))
            return (
                np.concatenate(list(map(self._parts[level].places_of, pieces))) if len(numbers) else numbers
            )

        places = in_part(0)
        for level, (due, turn) in enumerate(zip(self._dues, self.record.turns, strict=True), 1):
            places = due.find(places)
            places = places[places >= 0]
            if turn.added:
                places = np.concatenate((places, len(due) + in_part(level)))
                if turn.added.shuffle:
                    places = unspread(places, len(due), turn.added.length, turn.added.key)
        return Runs.of(np.sort(places))
