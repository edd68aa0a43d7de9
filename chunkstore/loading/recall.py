"""What the steps of an epoch held, or will: `keys_at` and `steps_of`."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import pairwise
from typing import NamedTuple, TypeVar

import numpy as np

from chunkstore.errors import UnknownKeyError, UsageError
from chunkstore.format.rows import Ints
from chunkstore.loading.batchers import Batcher, Pace
from chunkstore.loading.order import StreamOrder
from chunkstore.loading.run import Phase, TrainingRun, has_places
from chunkstore.loading.sources import split_by_source
from chunkstore.loading.stocks import Stock

T = TypeVar("T")

_SCANNED_AT_ONCE = 1 << 15


class _Leg(NamedTuple):
    """Steps of one size, from the `first` on. `start` and `stop` count samples, or batches if those vary."""

    first: int
    start: int
    stop: int
    pace: Pace

    @property
    def stride(self) -> int:
        return self.pace.batch_size * self.pace.world_size

    @property
    def steps(self) -> range:
        return range(self.first, self.first - (self.start - self.stop) // self.stride)


class EpochRecall:
    """One epoch of a run, as its phases and its numbers of ranks had it."""

    def __init__(self, run: TrainingRun, batcher: Batcher, paces: Sequence[Pace], epoch: int) -> None:
        self._run = run
        self._batcher = batcher
        self._epoch = epoch
        self._paces = _in_force(paces, [(pace.epoch, pace.start) for pace in paces], epoch)
        self._phases = _in_force(run.phases, [(phase.epoch, phase.position) for phase in run.phases], epoch)
        self._orders: dict[int, StreamOrder] = {}
        if not self._phases or (paces[0].epoch, paces[0].start) > (epoch, 0):
            raise UsageError(f"The state no longer reaches back to epoch {epoch}. Load one from that time.")
        if self._phases[-1] is not run.phase and (batcher.regroups or self._phases[-1].regroups):
            raise self._forgotten()

    def keys_at(self, step: int) -> list[str | None]:
        leg = next((leg for leg in self._legs() if step in leg.steps), None)
        positions = np.empty(0, np.int64) if leg is None else self._positions(leg, step)
        if not len(positions):
            raise UsageError(f"Epoch {self._epoch} has no step {step:,}. Steps count from 0 in each epoch.")
        keys: list[list[str | None]] = [[] for _ in positions]
        for stock, where, samples in self._samples(positions):
            for place, key in zip(where.tolist(), stock.keys(samples), strict=True):
                keys[place].append(key)
        return [key for own in keys for key in own or [None]]

    def steps_of(self, key: str) -> list[int]:
        indexes_in = cache(lambda stock: stock.indexes_of(key))
        steps: set[int] = set()
        for positions, numbers in self._all_steps():
            for stock, where, samples in self._samples(positions):
                steps.update(numbers[where[np.isin(samples, indexes_in(stock))]].tolist())
        if not steps and not any(len(indexes_in(stock)) for stock in self._run.stocks):
            raise UnknownKeyError(f"The loader has no sample with the id {key!r}.")
        return sorted(steps)

    def _legs(self) -> Iterator[_Leg]:
        starts = [0, *(pace.start for pace in self._paces[1:])]
        stop = self._batcher.count_units(self._run, self._phases[-1], self._epoch)
        first = 0
        for pace, start, end in zip(self._paces, starts, [*starts[1:], None], strict=True):
            leg = _Leg(first, start, stop if end is None else end, pace)
            if self._batcher.drop_last:
                leg = leg._replace(stop=leg.stop - (leg.stop - start) % leg.stride)
            yield leg
            first = leg.steps.stop

    def _positions(self, leg: _Leg, step: int) -> Ints:
        """Those of a step, in rank order."""
        start = leg.start + (step - leg.first) * leg.stride
        stop = min(start + leg.stride, leg.stop)
        if not self._batcher.regroups:
            positions = np.arange(start, stop)
            return positions[np.argsort(positions % leg.pace.world_size, kind="stable")]
        batches = [np.empty(0, np.int64)]
        for number, positions in self._batches(start):
            if number >= stop:
                break
            if number >= start:
                batches.append(positions)
        return np.concatenate(batches)

    def _all_steps(self) -> Iterator[tuple[Ints, Ints]]:
        """Positions of one phase, and the step of each."""
        legs = list(self._legs())
        if self._batcher.regroups:
            for number, positions in self._batches(0):
                for leg in legs:
                    if leg.start <= number < leg.stop:
                        yield (
                            positions,
                            np.full(len(positions), leg.first + (number - leg.start) // leg.stride),
                        )
            return
        for leg in legs:
            edges = [phase.start(self._epoch) for phase in self._phases]
            edges = sorted({*range(leg.start, leg.stop, _SCANNED_AT_ONCE), leg.stop, *edges})
            for start, stop in pairwise(edge for edge in edges if leg.start <= edge <= leg.stop):
                positions = np.arange(start, stop)
                yield positions, leg.first + (positions - leg.start) // leg.stride

    def _batches(self, least: int) -> Iterator[tuple[int, Ints]]:
        """The number and the positions of each batch by cost or bucket, if they are known from `least` on."""
        phase = self._run.phase
        first = phase.batches if phase.epoch == self._epoch else 0
        if least < first:
            raise self._forgotten()
        alone = replace(self._batcher, rank=0, world_size=1)
        steps = alone.steps(self._run, self._epoch, phase.start(self._epoch))
        return enumerate((step.positions for step in steps), first)

    def _samples(self, positions: Ints) -> Iterator[tuple[Stock, Ints, Ints]]:
        """The samples at positions of one phase, by stock: which position has each, and its index."""
        run = self._run
        number = sum(phase.start(self._epoch) <= positions[0] for phase in self._phases) - 1
        if number < 0:
            raise self._forgotten()
        phase = self._phases[number]
        order = run.order(self._epoch) if phase is run.phase else self._earlier_order(number, phase)
        if not isinstance(order, StreamOrder):
            for source, where, rows in split_by_source(order.rows(positions), run.mix.first_rows):
                owners, samples = run.stocks[source].samples_in(rows)
                yield run.stocks[source], where[owners], samples
            return
        try:
            for source, stock, part, where, places in order.trace(positions):
                owners, samples = stock.samples_in(part.rows_at(places))
                stream = order.streams[source]
                if stream and stock is not stream.present:
                    samples = stream.present.members.find(stock.members.at(samples))
                    stock, owners, samples = stream.present, owners[samples >= 0], samples[samples >= 0]
                yield stock, where[owners], samples
        except UsageError as cause:
            raise UsageError(f"The steps before a change cannot be told, since {cause}.") from None

    def _earlier_order(self, number: int, phase: Phase) -> StreamOrder:
        if phase.regroups or not has_places(phase, self._epoch, -1):
            raise self._forgotten()
        if number not in self._orders:
            run = self._run
            stocks = {
                source.number: stock for source, stock in zip(run.phase.sources, run.stocks, strict=True)
            }
            streams = run.streams_of(phase, [stocks.get(source.number) for source in phase.sources])
            self._orders[number] = run.stream_order(phase, self._epoch, streams)
        return self._orders[number]

    def _forgotten(self) -> UsageError:
        return UsageError(
            f"The state does not tell what epoch {self._epoch} held before its data changed. Ask a loader "
            "that is built as it was then, on that version, and has loaded a state from that time."
        )


def _in_force(items: Sequence[T], starts: list[tuple[int, int]], epoch: int) -> Sequence[T]:
    """Of things that each last until the next one starts, those that an epoch has."""
    return items[max(bisect_right(starts, (epoch, 0)) - 1, 0) : bisect_left(starts, (epoch + 1, 0))]
