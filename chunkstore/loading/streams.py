"""A source's draws in one phase of a run: the rest of a pass that was under way, then whole passes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from chunkstore.format.records import Record
from chunkstore.format.rows import Ints
from chunkstore.loading.blocks import Shuffle, choose_block_rows
from chunkstore.loading.passes import Lot, Pass, PassRecord
from chunkstore.loading.sources import Sampling
from chunkstore.loading.stocks import Holding, LiveStock, Stock
from chunkstore.permutation import derive_key
from chunkstore.read.plans import groups
from chunkstore.threads import lazy_property

MIN_PICKS = 64
"""A source that is picked from by blocks has at least this many picked, so that they are a fair sample."""
_PASSES_KEPT = 4


class Standing(Record, frozen=True):
    """How far a source has got.

    Attributes:
        next_pass: The number of the first pass that has not begun.
        carried: The one before it.
        is_spent: Whether that has nothing left.
        is_current: Whether it has given anything in this epoch.
    """

    next_pass: int = 0
    carried: PassRecord | None = None
    is_spent: bool = True
    is_current: bool = False


class SourceRecord(Record, frozen=True):
    """One source in one phase.

    Attributes:
        number: Stays the source's own through the run, and keys its shuffles.
        pins: What must not change: the dataset, the packing and the options of sampling.
        holding: What it has; `None`, until it is saved, in the loader's own phase.
        count: Its draws in an epoch.
        first: Those in what the phase has of its first epoch.
        is_wide: Whether its passes shuffle row numbers, with gaps, and not positions.
    """

    number: int
    name: str | None
    pins: dict[str, Any]
    holding: Holding | None
    count: int
    first: int
    is_wide: bool
    place: Standing = Standing()

    @property
    def origin(self) -> Any:
        """What tells its dataset from others."""
        return self.pins.get("dataset") or self.pins.get("shards")

    @property
    def sampling(self) -> Sampling:
        return Sampling(**{option: self.pins[option] for option in vars(Sampling()) if option in self.pins})


class Stream:
    """The endless sequence of a source's draws, numbered from the phase's beginning."""

    def __init__(
        self, record: SourceRecord, live: LiveStock, seed: int, shuffle: Shuffle, block_rows: int, epoch: int
    ) -> None:
        """`epoch` is the phase's first."""
        self.record = record
        self._live = live
        self._seed = seed
        self._epoch = epoch
        self._sampling = record.sampling
        self._shuffle = shuffle or self._sampling.epoch_shuffle
        self._block_rows = block_rows
        self._passes: dict[int, Pass] = {}

    @lazy_property
    def present(self) -> Stock:
        return self._live if self.record.holding is None else self._live.restore(self.record.holding)

    @lazy_property
    def carried(self) -> Pass | None:
        record = self.record.place.carried
        return None if record is None else Pass(record, self.present, self._live.restore)

    def drawn_before(self, epoch: int) -> int:
        return (
            0 if epoch == self._epoch else self.record.first + (epoch - self._epoch - 1) * self.record.count
        )

    def trace(self, draws: Ints) -> Iterator[tuple[Stock, Lot, Ints, Ints]]:
        """As `Pass.trace`."""
        numbers, indexes = self._locate(draws)
        where = np.arange(len(draws))
        for number, own in groups(numbers):
            for stock, part, inner, places in self._pass(number).trace(indexes[own]):
                yield stock, part, where[own][inner], places

    def place(self, epoch: int, stop: int, owed: Ints) -> Standing:
        """How far it has got with the first `stop` draws of an epoch, less the `owed` ones."""
        before = self.drawn_before(epoch)
        is_current = stop > 0 or (epoch == self._epoch and self.record.place.is_current)
        if before + stop == 0 and self.carried is None:
            return self.record.place
        number, reached = -1, 0
        if before + stop:
            numbers, indexes = self._locate(np.array([before + stop - 1]))
            number, reached = int(numbers[0]), int(indexes[0]) + 1
        next_pass = self.record.place.next_pass + number + 1
        if self._sampling.resampled:
            return Standing(next_pass)
        current = self._pass(number)
        numbers, indexes = self._locate(before + owed)
        owed = np.sort(indexes[numbers == number])
        record = current.stopped(reached, owed, may_regain=not self._live.view.is_whole)
        return Standing(next_pass, record, reached == len(current) and not len(owed), is_current)

    def added(self, stock: Stock, key: int) -> Lot:
        """A shuffle of samples that come into a pass."""
        length = self._sampling.pool(len(stock))
        shuffle = self._shuffle or self._sampling.shuffle
        block_rows = self._block_rows_for(length)
        cycle = key if length < len(stock) else None
        return Lot(
            stock.holding, len(stock), length, shuffle, block_rows, key, cycle, _grain(block_rows, length)
        )

    @lazy_property
    def _pass_length(self) -> int:
        return self.record.count if self._sampling.resampled else self._sampling.pool(len(self.present))

    @lazy_property
    def _rest(self) -> int:
        return 0 if self.carried is None else len(self.carried)

    @lazy_property
    def _wide(self) -> Stock | None:
        return self.present.widened() if self.record.is_wide else None

    def _locate(self, draws: Ints) -> tuple[Ints, Ints]:
        """Each draw's pass, with -1 for the carried one, and its index there."""
        numbers, indexes = np.divmod(draws - self._rest, max(self._pass_length, 1))
        return np.maximum(numbers, -1), np.where(numbers < 0, draws, indexes)

    def _pass(self, number: int) -> Pass:
        if number < 0 and self.carried is not None:
            return self.carried
        found = self._passes.get(number)
        if found is None:
            found = Pass(PassRecord(self._part(number)), self.present, lambda _: self._wide or self.present)
            # Threads share it, so it is replaced, not changed.
            self._passes = dict([*self._passes.items(), (number, found)][-_PASSES_KEPT:])
        return found

    def _part(self, number: int) -> Lot:
        record, sampling = self.record, self._sampling
        rows = len(self._wide or self.present)
        pool = sampling.pool(rows)
        length = record.count if sampling.resampled else pool
        start = self._rest + number * self._pass_length - record.first
        key = derive_key("epoch", self._seed, record.place.next_pass + number)
        if record.number:
            key = derive_key(key, record.number)
        block_rows = self._block_rows_for(min(record.count, length))
        is_ragged = bool(self._shuffle and (record.count % self._pass_length or start % self._pass_length))
        cycle = None
        if pool < rows:
            cycle = derive_key(
                "subsample", self._seed, record.number, self._epoch + 1 + start // record.count
            )
        elif is_ragged or sampling.shuffle or sampling.epoch_shuffle:
            cycle = derive_key("cycle", self._seed, record.number)
        holding = None if self._wide is None else self._wide.holding
        grain = _grain(block_rows, min(record.count, pool))
        epochs = (record.count, -start % record.count) if is_ragged else (0, 0)
        pool = pool if sampling.resampled else 0
        return Lot(holding, rows, length, self._shuffle, block_rows, key, cycle, grain, *epochs, pool)

    def _block_rows_for(self, length: int) -> int:
        return min(self._block_rows, choose_block_rows(length, 1))


def _grain(block_rows: int, picked: int) -> int:
    """Under "blocks", neighbouring draws must stay neighbouring rows."""
    return max(1, min(block_rows, picked // MIN_PICKS))
