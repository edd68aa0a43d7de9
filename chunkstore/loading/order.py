"""The order of an epoch: a pure function of the seed, the epoch, the position and the run's changes.

A position maps to a slot, which says "the k-th sample that this source gives", and the slot to one of the
source's rows. Saved states depend on both, so they must not change between releases.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from chunkstore.format.rows import Ints
from chunkstore.loading import interleave
from chunkstore.loading.blocks import BlockShuffle, Shuffle, permute_blocks, shuffled
from chunkstore.loading.passes import Blocks, Lot
from chunkstore.loading.sources import Sources, split_by_source
from chunkstore.loading.stocks import Stock
from chunkstore.loading.streams import MIN_PICKS, Standing, Stream
from chunkstore.permutation import derive_key, keyed_hash, permute
from chunkstore.threads import lazy_property

# A window of single samples from a longer epoch would need nearly every index page of the cost's column.
_RUNS_FROM = 1 << 21
_RUN_ROWS = 16


def run_rows(length: int) -> int:
    """How many neighbours an exact shuffle keeps together for a batcher that shuffles each window again."""
    return _RUN_ROWS if length >= _RUNS_FROM else 1


class Order(ABC):
    """Maps the positions of one epoch, from `start` up to `stop`, to rows of a mix.

    A plain dataset is a mix of one source. Only an epoch in which the data changed starts after 0.
    """

    def __init__(self, mix: Sources, shuffle: Shuffle, seed: int, epoch: int) -> None:
        self.mix = mix
        self.shuffle = shuffle
        self.seed = seed
        self.epoch = epoch
        self.start = 0
        self.stop = len(mix)
        self._key = derive_key("epoch", seed, epoch)

    @abstractmethod
    def rows(self, positions: Ints) -> Ints: ...

    @abstractmethod
    def blocks(self, positions: Ints) -> Blocks:
        """Those of a "blocks" shuffle that hold these positions."""

    def stand_ins(self, position: int) -> Iterator[int]:
        """A position's row, and then the others of its source, in the order in which they may replace it."""
        first_rows = self.mix.first_rows
        ((number, _, (own,)),) = split_by_source(self.rows(np.array([position])), first_rows)
        yield first_rows[number] + int(own)
        others = first_rows[number + 1] - first_rows[number] - 1
        key = derive_key(self._key, "stand-in", position)
        for attempt in range(others):
            other = int(permute(np.array([attempt]), others, key)[0])
            yield first_rows[number] + other + int(other >= own)


class StreamOrder(Order):
    """The sources' streams, interleaved. Each gives its draws in order, so one number tells its place."""

    def __init__(
        self,
        mix: Sources,
        shuffle: Shuffle,
        seed: int,
        epoch: int,
        *,
        start: int,
        streams: Sequence[Stream | None],
        counts: list[int],
        takes_turns: bool,
        first_rows: Mapping[Stock, int],
    ) -> None:
        """A source that has left the mix is `None`. `first_rows` places earlier packings in the mix."""
        super().__init__(mix, shuffle, seed, epoch)
        self.start = start
        self.stop = start + sum(counts)
        self.streams = streams
        self._counts = counts
        self._takes_turns = takes_turns and len(counts) > 1
        self._is_in_lanes = shuffle == "blocks" and interleave.suits_lanes(counts)
        self._first_rows = first_rows

    def draws(self, positions: Ints) -> Iterator[tuple[int, Ints, Ints]]:
        """For each source that gives some of these: its number, which of them, and its draws in the epoch."""
        positions = positions - self.start
        if self._takes_turns:
            slots = interleave.take_turns(positions, self._counts)
        elif self._is_in_lanes:
            slots = interleave.spread_in_lanes(positions, self._counts, self._key)
        else:
            slots = interleave.spread(positions, self._counts, self._key)
        return split_by_source(slots, [0, *accumulate(self._counts)])

    def trace(self, positions: Ints) -> Iterator[tuple[int, Stock, Lot, Ints, Ints]]:
        """As `Pass.trace`, with the source's number first."""
        for number, where, draws in self.draws(positions):
            stream = self.streams[number]
            if stream is not None:
                for stock, part, inner, places in stream.trace(stream.drawn_before(self.epoch) + draws):
                    yield number, stock, part, where[inner], places

    def rows(self, positions: Ints) -> Ints:
        rows = np.empty_like(positions)
        for number, stock, part, where, places in self.trace(positions):
            rows[where] = self._in_mix(number, stock, part.rows_at(places))
        return rows

    def blocks(self, positions: Ints) -> Blocks:
        def rows_in(number: int, stock: Stock, own_rows: partial[Ints]) -> Ints:
            rows = self._in_mix(number, stock, own_rows())
            return rows[rows >= 0]

        return {
            (number, name): partial(rows_in, number, stock, partial(own_rows))
            for number, stock, part, _, places in self.trace(positions)
            for name, own_rows in part.blocks(places).items()
        }

    def places(self, stop: int, owed: Ints) -> list[Standing]:
        """How far each source has got with the positions before `stop`, less the `owed` ones."""
        count = interleave.count_in_lanes if self._is_in_lanes else interleave.count_spread
        counts = count(stop - self.start, self._counts, self._key)
        if self._takes_turns:
            counts = interleave.count_turns(stop - self.start, self._counts)
        owed = np.concatenate((owed, np.arange(stop, self.start + sum(counts))))
        owing = {number: draws for number, _, draws in self.draws(owed)}
        return [
            stream.place(self.epoch, counts[number], owing.get(number, owed[:0])) if stream else Standing()
            for number, stream in enumerate(self.streams)
        ]

    def _in_mix(self, number: int, stock: Stock, rows: Ints) -> Ints:
        """A stock's rows as the mix's; -1 for one that is gone."""
        if stock is stock.live:
            return self.mix.first_rows[number] + rows
        if stock.cut:
            return self._first_rows[stock] + rows
        rows = stock.live.members.find(stock.members.at(rows))
        return np.where(rows < 0, -1, self.mix.first_rows[number] + rows)


class _SlotOrder(Order):
    """One shuffle of all the epoch's slots."""

    def __init__(self, mix: Sources, shuffle: Shuffle, seed: int, epoch: int, block_rows: int) -> None:
        super().__init__(mix, shuffle, seed, epoch)
        self._block_rows = block_rows
        self._slot_key = self._key

    @abstractmethod
    def _rows_of_slots(self, slots: Ints) -> Ints: ...

    def rows(self, positions: Ints) -> Ints:
        if self.shuffle:
            slots = shuffled(positions, self.stop, self.shuffle, self._block_rows, self._slot_key)
        elif self.mix.weighted or len(self.mix.sources) == 1:
            slots = interleave.spread(positions, self.mix.counts, self._slot_key)
        else:
            slots = interleave.take_turns(positions, self.mix.counts)
        return self._rows_of_slots(slots)

    def blocks(self, positions: Ints) -> Blocks:
        blocks = BlockShuffle(self.stop, self._block_rows, self._slot_key)

        def rows_in(run: tuple[int, int]) -> Ints:
            return self._rows_of_slots(blocks.rows_in(run))

        return {run: partial(rows_in, run) for run in blocks.runs(positions)}


class Shares(NamedTuple):
    """How often each of some consecutive rows comes in an epoch, on average. They add up to a whole number.

    The rows of one label together also get their share, rounded up or down.
    """

    values: np.ndarray
    labels: Ints | None


class WeightedOrder(_SlotOrder):
    """Each row as often as its share of the epoch, rounded up or down so that it is right on average."""

    def __init__(
        self, mix: Sources, shuffle: Shuffle, seed: int, epoch: int, block_rows: int, shares: list[Shares]
    ) -> None:
        super().__init__(mix, shuffle, seed, epoch, block_rows)
        self._shares = shares

    def stand_ins(self, position: int) -> Iterator[int]:
        # A row of weight 0 must not come even so.
        yield from self.rows(np.array([position])).tolist()
        key = derive_key(self._key, "stand-in", position)
        for attempt in range(self.stop):
            yield from self._rows_of_slots(permute(np.array([attempt]), self.stop, key)).tolist()

    def _rows_of_slots(self, slots: Ints) -> Ints:
        return self._ends.searchsorted(slots, "right")

    @lazy_property
    def _ends(self) -> Ints:
        keys = (derive_key(self._key, "rounding", number) for number in range(len(self._shares)))
        return np.cumsum(np.concatenate(list(map(_rounded, self._shares, keys))))


def _rounded(shares: Shares, key: int) -> Ints:
    """Systematic sampling: the fractions are laid end to end in a random order, and each that holds one of
    some evenly spaced points is rounded up."""
    counts = shares.values.astype(np.int64)
    uneven = np.flatnonzero(shares.values != counts)
    if len(uneven):
        uneven = uneven[np.argsort(keyed_hash(uneven, key))]
        if shares.labels is not None:
            uneven = uneven[np.argsort(keyed_hash(shares.labels[uneven], key), kind="stable")]
        ends = np.cumsum(shares.values[uneven] - counts[uneven])
        points = np.floor(ends / ends[-1] * round(ends[-1]) + ((key >> 48) + 0.5) / (1 << 16))
        counts[uneven] += np.diff(points, prepend=0).astype(np.int64)
    return counts


class FormatOneOrder(_SlotOrder):
    """The order in which a state of format 1 finishes its epoch.

    With `fixed_slots`, for batches by cost or bucket, a position has the same slot in every epoch.
    """

    def __init__(
        self, mix: Sources, shuffle: Shuffle, seed: int, epoch: int, block_rows: int, fixed_slots: bool
    ) -> None:
        super().__init__(mix, shuffle, seed, epoch, block_rows)
        if fixed_slots:
            self._slot_key = derive_key("epoch", seed, 0)

    def _rows_of_slots(self, slots: Ints) -> Ints:
        rows = np.empty_like(slots)
        for number, where, draws in split_by_source(slots, [0, *accumulate(self.mix.counts)]):
            rows[where] = self.mix.first_rows[number] + self._draw(number, draws)
        return rows

    def _draw(self, number: int, draws: Ints) -> Ints:
        """The positions in a source's dataset of its draws, which are numbered from 0 in each epoch."""
        source = self.mix.sources[number]
        count = self.mix.counts[number]
        options = source.sampling
        length = len(source.dataset)
        pool = source.pool
        grain = max(1, min(self._block_rows, min(count, pool) // MIN_PICKS))
        if options.resampled:
            picks = keyed_hash(draws // grain, derive_key(self._key, "resample", number)) % np.uint64(pool)
            draws = (picks.astype(np.int64) + draws % grain) % pool
        else:
            if options.epoch_shuffle and not self.shuffle:
                draws = permute(draws, count, derive_key(self._key, "shuffle", number))
            if count != pool:
                draws = (self.epoch * count % pool + draws) % pool
        if pool < length:
            return permute_blocks(draws, length, grain, derive_key(self._key, "subsample", number))
        shuffles_cycle = count % pool != 0 if self.shuffle else options.shuffle or options.epoch_shuffle
        if shuffles_cycle:
            return permute_blocks(draws, length, grain, derive_key("cycle", self.seed, number))
        return draws
