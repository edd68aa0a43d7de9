"""A run of epochs: its phases, between which the data or the mix changed, and the order of each epoch."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from chunkstore.format.records import Record
from chunkstore.format.rows import Ints
from chunkstore.loading.blocks import Shuffle, choose_block_rows
from chunkstore.loading.order import FormatOneOrder, Order, Shares, StreamOrder, WeightedOrder, run_rows
from chunkstore.loading.packing import Packed
from chunkstore.loading.sources import MixSource, Sampling, Sources
from chunkstore.loading.stocks import LiveStock, Stock
from chunkstore.loading.streams import SourceRecord, Standing, Stream
from chunkstore.threads import lazy_property


class Phase(Record, frozen=True):
    """A stretch of a run with the same samples and the same mix, from a position of an epoch on.

    Attributes:
        batches: Those before it in its first epoch, if they were by cost or bucket.
        settings: The loader's arguments that decide the order, beside the seed and the shuffle.
        format_one_epoch: An epoch that has the order of a state of format 1.
    """

    epoch: int
    position: int
    batches: int
    sources: tuple[SourceRecord, ...]
    takes_turns: bool
    block_rows: int
    settings: dict[str, Any]
    format_one_epoch: int | None = None

    @property
    def regroups(self) -> bool:
        return "cost" in self.settings or "bucket_by" in self.settings

    @property
    def is_weighted(self) -> bool:
        return "weights" in self.settings

    def counts(self, epoch: int) -> list[int]:
        return [source.first if epoch == self.epoch else source.count for source in self.sources]

    def start(self, epoch: int) -> int:
        return self.position if epoch == self.epoch else 0

    def stop(self, epoch: int) -> int:
        return self.start(epoch) + sum(self.counts(epoch))


class TrainingRun:
    """The orders of a loader's epochs. It never changes: `after` makes one with a history.

    Args:
        mix: What the loader reads.
        shuffle, seed, allow_changes: The loader's.
        settings: As in `Phase`.
        shares: As for `WeightedOrder`, if the samples have weights.
    """

    def __init__(
        self,
        mix: Sources,
        shuffle: Shuffle = False,
        seed: int = 0,
        allow_changes: bool = False,
        settings: dict[str, Any] | None = None,
        shares: list[Shares] | None = None,
    ) -> None:
        self.mix = mix
        self.shuffle = shuffle
        self.seed = seed
        self.allow_changes = allow_changes
        self.stocks = [LiveStock(source.dataset, allow_changes) for source in mix.sources]
        self._shares = shares
        self.phases: tuple[Phase, ...] = (self._first_phase(settings or {}),)
        self.resting: tuple[SourceRecord, ...] = ()
        """Sources that were taken out of the mix, each with its place."""
        self.batch_counts: dict[int | None, int] = {}
        """For the batcher, which must read a whole column to tell one."""
        self._latest: Order | None = None
        self._first_rows: dict[Stock, int] = {}

    def after(self, phases: Sequence[Phase], resting: Sequence[SourceRecord]) -> TrainingRun:
        """The run with these phases, of which the last has its sources."""
        run = copy.copy(self)
        vars(run).pop("_streams", None)
        run.phases, run.resting = tuple(phases), tuple(resting)
        run.batch_counts, run._latest, run._first_rows = {}, None, {}
        for number, (live, stream) in enumerate(zip(self.stocks, run._streams, strict=True)):
            for stock in stream.carried.stocks if stream and stream.carried is not None else ():
                if isinstance(live.data, Packed) and stock.cut and stock is not live:
                    run._first_rows[stock] = run.mix.first_rows[-1]
                    rows = live.data.as_cut_before(stock.cut, stock.members, live.members)
                    run.mix = run.mix.extended([(number, rows)])
        return run

    def regular(self) -> TrainingRun:
        """The same run, with every epoch in today's order."""
        run = copy.copy(self)
        run.phases = (replace(self.phase, format_one_epoch=None),)
        return run

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_latest": None}

    @property
    def phase(self) -> Phase:
        return self.phases[-1]

    @property
    def period(self) -> int | None:
        """After how many epochs the same samples come again; `None` if they are drawn anew."""
        used = [
            (source, count) for source, count in zip(self.mix.sources, self.mix.counts, strict=True) if count
        ]
        if self._shares or any(s.sampling.resampled or s.pool < len(s.dataset) for s, _ in used):
            return None
        return math.lcm(*(source.pool // math.gcd(source.pool, count) for source, count in used))

    def order(self, epoch: int) -> Order:
        order = self._latest
        if order is None or order.epoch != epoch:
            basics = (self.mix, self.shuffle, self.seed, epoch, self.phase.block_rows)
            if self._shares:
                order = WeightedOrder(*basics, self._shares)
            elif epoch == self.phase.format_one_epoch:
                order = FormatOneOrder(*basics, self.phase.regroups)
            else:
                order = self.stream_order(self.phase, epoch, self._streams)
            self._latest = order
        return order

    def places(self, epoch: int, stop: int, owed: Ints) -> list[Standing] | None:
        """As `StreamOrder.places`. Of an epoch in another order, they are known only at its ends."""
        if not has_places(self.phase, epoch, stop):
            return None
        return self.stream_order(self.phase, epoch, self._streams).places(stop, owed)

    def streams_of(self, phase: Phase, stocks: Sequence[LiveStock | None]) -> list[Stream | None]:
        """Those of a phase, given what each of its sources has become."""
        block_rows = phase.block_rows
        if self.shuffle == "blocks":
            # Each source has lanes of its own, and all share the cache.
            block_rows = max(block_rows // max(sum(bool(source.count) for source in phase.sources), 1), 1)
        return [
            None if stock is None else Stream(source, stock, self.seed, self.shuffle, block_rows, phase.epoch)
            for source, stock in zip(phase.sources, stocks, strict=True)
        ]

    def stream_order(self, phase: Phase, epoch: int, streams: Sequence[Stream | None]) -> StreamOrder:
        return StreamOrder(
            self.mix,
            self.shuffle,
            self.seed,
            epoch,
            start=phase.start(epoch),
            streams=streams,
            counts=phase.counts(epoch),
            takes_turns=phase.takes_turns,
            first_rows=self._first_rows,
        )

    @lazy_property
    def _streams(self) -> list[Stream | None]:
        return self.streams_of(self.phase, self.stocks)

    def _first_phase(self, settings: dict[str, Any]) -> Phase:
        mix = self.mix
        records = []
        for number, (source, stock, count) in enumerate(
            zip(mix.sources, self.stocks, mix.counts, strict=True)
        ):
            may_widen = not self._shares and source.pool == len(stock) and not source.sampling.resampled
            is_wide = may_widen and stock.needs_widening(self.shuffle == "blocks")
            records.append(
                SourceRecord(number, source.name, _pins(source, stock), None, count, count, is_wide)
            )
        phase = Phase(0, 0, 0, tuple(records), not (mix.weighted or self.shuffle), 1, settings)
        if self.shuffle == "blocks":
            return replace(phase, block_rows=choose_block_rows(len(mix), sample_bytes(mix)))
        return replace(phase, block_rows=run_rows(len(mix))) if self.shuffle and phase.regroups else phase


def has_places(phase: Phase, epoch: int, position: int) -> bool:
    is_by_streams = not phase.is_weighted and epoch != phase.format_one_epoch
    return is_by_streams or position in (phase.start(epoch), phase.stop(epoch))


def sample_bytes(mix: Sources) -> int:
    """The mean stored size of the samples of an epoch."""
    used = zip(mix.sources, mix.counts, strict=True)
    return sum(s.stored.nbytes * count // len(s.dataset) for s, count in used if count) // max(len(mix), 1)


def _pins(source: MixSource, stock: LiveStock) -> dict[str, Any]:
    pins: dict[str, Any] = {"dataset": stock.view.snapshot.manifest.lineage.hex()}
    if source.shards:
        pins = {"shards": source.shards}
    if stock.packed is not None:
        pins |= {f"pack's {name}": value for name, value in stock.packed.packing._asdict().items()}
        del pins["pack's labels"], pins["pack's pad_id"]
    defaults = vars(Sampling())
    options = {name: value for name, value in vars(source.sampling).items() if value != defaults[name]}
    return pins | {name: value for name, value in options.items() if name not in ("weight", "count")}
