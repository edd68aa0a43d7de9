"""The order of an epoch: a pure function of the seed, the epoch and the position.

It is made in two steps. A position maps to a slot, which says "the k-th sample that this source gives", and
the slot maps to one of the source's rows. Saved states depend on both, so they must not change between
releases.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import accumulate
from typing import Literal

import numpy as np

from chunkstore.loading.blocks import BlockShuffle, permute_blocks
from chunkstore.loading.interleave import spread, take_turns
from chunkstore.loading.sources import Sources, split_by_source
from chunkstore.permutation import derive_key, keyed_hash, permute

Shuffle = bool | Literal["blocks"]

# A source that is picked from by blocks has at least this many picked, so that they are a fair sample.
_MIN_PICKS = 64
# A window of single samples from a longer epoch would need nearly every index page of the cost's column.
_RUNS_FROM = 1 << 21
_RUN_ROWS = 16


class EpochOrder:
    """Maps the positions of one epoch to rows of a mix. A plain dataset is a mix of one source.

    With `fixed_slots`, a position has the same slot in every epoch, and only the draws move on. That is for
    batches by cost, which shuffle each window again, so a long epoch's slots may come in short runs.
    """

    def __init__(
        self,
        mix: Sources,
        shuffle: Shuffle,
        seed: int,
        epoch: int,
        block_rows: int = 1,
        fixed_slots: bool = False,
    ) -> None:
        self._mix = mix
        self.shuffle = shuffle
        self.seed = seed
        self.epoch = epoch
        self._block_rows = block_rows
        self._key = derive_key("epoch", seed, epoch)
        self._first_slots = [0, *accumulate(mix.counts)]
        self._slot_key = derive_key("epoch", seed, 0) if fixed_slots else self._key
        self.blocks = None
        if shuffle == "blocks":
            self.blocks = BlockShuffle(len(mix), block_rows, self._slot_key)
        elif shuffle and fixed_slots and len(mix) >= _RUNS_FROM:
            self._block_rows = _RUN_ROWS

    def rows(self, positions: np.ndarray) -> np.ndarray:
        return self.rows_of_slots(self._slots(positions))

    def rows_of_slots(self, slots: np.ndarray) -> np.ndarray:
        rows = np.empty_like(slots)
        for number, where, draws in split_by_source(slots, self._first_slots):
            rows[where] = self._mix.first_rows[number] + self._draw(number, draws)
        return rows

    def stand_ins(self, position: int) -> Iterator[int]:
        """A position's row, and then the others of its source, in the order in which they may replace it."""
        ((number, _, (own,)),) = split_by_source(self.rows(np.array([position])), self._mix.first_rows)
        yield self._mix.first_rows[number] + int(own)
        others = len(self._mix.sources[number].dataset) - 1
        key = derive_key(self._key, "stand-in", position)
        for attempt in range(others):
            other = int(permute(np.array([attempt]), others, key)[0])
            yield self._mix.first_rows[number] + other + int(other >= own)

    def _slots(self, positions: np.ndarray) -> np.ndarray:
        if self.blocks is not None:
            return self.blocks(positions)
        if self.shuffle and self._block_rows > 1:
            return permute_blocks(positions, len(self._mix), self._block_rows, self._slot_key)
        if self.shuffle:
            return permute(positions, len(self._mix), self._slot_key)
        if self._mix.weighted or len(self._mix.sources) == 1:
            return spread(positions, self._mix.counts, self._slot_key)
        return take_turns(positions, self._mix.counts)

    def _draw(self, number: int, draws: np.ndarray) -> np.ndarray:
        """The positions in a source's dataset of its draws, which are numbered from 0 in each epoch."""
        source = self._mix.sources[number]
        count = self._mix.counts[number]
        options = source.sampling
        length = len(source.dataset)
        pool = source.pool
        # Under "blocks", neighbouring draws must stay neighbouring rows.
        grain = max(1, min(self._block_rows, min(count, pool) // _MIN_PICKS))
        if options.resampled:
            picks = keyed_hash(draws // grain, derive_key(self._key, "resample", number)) % np.uint64(pool)
            draws = (picks.astype(np.int64) + draws % grain) % pool
        else:
            if options.epoch_shuffle and not self.shuffle:
                draws = permute(draws, count, derive_key(self._key, "shuffle", number))
            if count != pool:
                # Epochs are successive stretches of one endless cycle through the source, so no sample
                # comes again before all the others have come.
                draws = (self.epoch * count % pool + draws) % pool
        if pool < length:
            return permute_blocks(draws, length, grain, derive_key(self._key, "subsample", number))
        if self.shuffle:
            # A shuffled epoch needs a shuffled cycle only where it holds a part of it.
            shuffles_cycle = count % pool != 0
        else:
            shuffles_cycle = options.shuffle or options.epoch_shuffle
        if shuffles_cycle:
            return permute_blocks(draws, length, grain, derive_key("cycle", self.seed, number))
        return draws
