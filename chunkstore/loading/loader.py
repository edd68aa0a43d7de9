"""The loader: its arguments, and its place in the run of epochs."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, get_args

from chunkstore.api.dataset import Dataset
from chunkstore.checks import whole_number
from chunkstore.errors import UsageError
from chunkstore.loading.batches import Batch, EpochReader, OnError, Plan, too_many_errors
from chunkstore.loading.blocks import BlockShuffle, choose_block_rows
from chunkstore.loading.mixes import Mix, MixSource
from chunkstore.loading.order import Shuffle
from chunkstore.loading.prefetch import sample_bytes, sources_to_prefetch
from chunkstore.loading.schedule import Schedule, find_rank
from chunkstore.loading.state import pinned, read_place

logger = logging.getLogger("chunkstore.loader")

_READ_AHEAD_BYTES = 64 << 20
_READ_AHEAD_SAMPLES = 1024


class Loader:
    """Lists of samples from a dataset or a mix, in an order that any number of ranks can resume.

    Each loop is one epoch, from its beginning or from a loaded position. Finishing it moves on to the next.
    `batch_size` is for each rank; `shuffle` is `False`, `True` or `"blocks"`. `on_error` says what becomes of
    a sample that cannot be read, decoded or transformed, up to `max_errors` times an epoch. `read_ahead` is
    how many batches threads read in advance: by default some for remote data, and none for local.
    """

    def __init__(
        self,
        dataset: Dataset | Mix,
        batch_size: int = 1,
        *,
        shuffle: Shuffle = False,
        seed: int = 0,
        drop_last: bool = False,
        transform: Callable[[dict[str, Any]], Any] | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        epoch_size: int | None = None,
        on_error: OnError = "raise",
        max_errors: int = 100,
        read_ahead: int | None = None,
    ) -> None:
        if shuffle not in (None, False, True, "blocks"):
            raise UsageError(f'shuffle must be False, True or "blocks", not {shuffle!r}.')
        if on_error not in get_args(OnError):
            raise UsageError(f'on_error must be "raise", "replace" or "skip", not {on_error!r}.')
        if transform is not None and not callable(transform):
            raise UsageError(f"transform must be a function of one sample, not {transform!r}.")
        self.dataset = dataset
        self.batch_size = whole_number("batch_size", batch_size, 1)
        self.rank, self.world_size = find_rank(rank, world_size)
        mix = _as_mix(dataset, epoch_size)
        block_rows, prefetched = (
            _plan_blocks(mix, self.world_size) if shuffle == "blocks" else (1, frozenset())
        )
        if read_ahead is None:
            read_ahead = _default_read_ahead(mix, self.batch_size)
        self._plan = Plan(
            mix=mix,
            schedule=Schedule(len(mix), self.batch_size, bool(drop_last), self.rank, self.world_size),
            shuffle="blocks" if shuffle == "blocks" else bool(shuffle),
            seed=whole_number("seed", seed, None),
            block_rows=block_rows,
            prefetched=prefetched,
            transform=transform,
            on_error=on_error,
            max_errors=whole_number("max_errors", max_errors),
            read_ahead=whole_number("read_ahead", read_ahead),
        )
        self._pins: dict[str, Any] | None = None
        self._padded = False
        self._epoch = self._start = self._position = self._moves = 0
        self._delivered_all = False

    @property
    def epoch(self) -> int:
        """The current epoch, from 0."""
        return self._epoch

    @property
    def padded(self) -> bool:
        """Whether the latest batch is only a repeat that keeps this rank in step with the others."""
        return self._padded

    def __len__(self) -> int:
        """The steps in a whole epoch, which are the same on every rank."""
        return self._plan.schedule.steps

    def __repr__(self) -> str:
        return (
            f"<{type(self).__name__}: {len(self):,} batches of {self.batch_size}, "
            f"shuffle={self._plan.shuffle!r}, rank {self.rank} of {self.world_size}, epoch {self._epoch}>"
        )

    def __iter__(self) -> Iterator[Any]:
        if self._delivered_all:
            self._move(self._epoch + 1, 0)
        self._position = self._start
        return self._deliver(self._batches(self._epoch, self._start), self._start, self._moves)

    def set_epoch(self, epoch: int) -> None:
        """Go to the beginning of an epoch. In the current one, a loaded position is kept."""
        if whole_number("epoch", epoch) != self._epoch:
            self._move(int(epoch), 0)
        elif self._delivered_all:
            self._move(self._epoch, self._start)

    def state_dict(self) -> dict[str, Any]:
        """The place after the batches delivered so far: small, fit for JSON, and the same on every rank."""
        pins = self._pinned()
        sources = [dict(source) for source in pins["sources"]]
        return {"epoch": self._epoch, "position": self._position, **pins, "sources": sources}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Make the next loop go on from a state, which may be from other ranks, workers and batch sizes."""
        self._move(*read_place(state, self._pinned(), self._plan.mix.names))

    def _pinned(self) -> dict[str, Any]:
        if self._pins is None:
            plan = self._plan
            self._pins = pinned(plan.mix, plan.shuffle, plan.seed, plan.block_rows)
        return self._pins

    def _move(self, epoch: int, start: int) -> None:
        self._epoch = epoch
        self._start = self._position = start
        self._delivered_all = False
        self._moves += 1

    def _batches(self, epoch: int, start: int) -> Iterator[Batch]:
        return EpochReader(self._plan, epoch, start).batches()

    def _deliver(self, batches: Iterator[Batch], start: int, moves: int) -> Iterator[Any]:
        """Count batches as the caller gets them. A loop begun before the latest move no longer counts."""
        plan = self._plan
        schedule = replace(plan.schedule, start=start)
        steps, errors = schedule.steps, 0
        for step, (samples, failures, padded) in enumerate(batches, 1):
            for failure in failures:
                errors += 1
                if errors > plan.max_errors:
                    raise too_many_errors(plan.max_errors, failure)
                done = "Skipped" if plan.on_error == "skip" else "Replaced"
                logger.warning("%s a bad sample. %s", done, failure.message)
            self._padded = padded
            if moves == self._moves:
                # The epoch changes only when the loop ends. A state saved at the last step then names the
                # epoch that its owner thinks it is in, and set_epoch() with that one replays nothing.
                self._delivered_all = step == steps
                self._position = schedule.length if step == steps else schedule.reached(step)
            yield samples
        if moves == self._moves:
            self._move(self._epoch + 1, 0)


def _as_mix(dataset: Dataset | Mix, epoch_size: int | None) -> Mix:
    if epoch_size is not None:
        epoch_size = whole_number("epoch_size", epoch_size, 1)
    if isinstance(dataset, Dataset):
        return Mix([MixSource(dataset)], epoch_size)
    if isinstance(dataset, Mix):
        return dataset if epoch_size is None else Mix(dataset.sources, epoch_size)
    raise UsageError(
        f"A loader reads what chunkstore.open, mix or load_mix returns, not a {type(dataset).__name__}."
    )


def _plan_blocks(mix: Mix, world_size: int) -> tuple[int, frozenset[int]]:
    block_rows = choose_block_rows(len(mix), sample_bytes(mix))
    return block_rows, sources_to_prefetch(mix, BlockShuffle(len(mix), block_rows, 0).rows_in_use(world_size))


def _default_read_ahead(mix: Mix, batch_size: int) -> int:
    # A local read is quicker than handing its samples from one thread to another.
    if not any(source.dataset.remote for source in mix.sources):
        return 0
    fitting = _READ_AHEAD_BYTES // max(sample_bytes(mix) * batch_size, 1)
    return max(2, min(fitting, max(4, _READ_AHEAD_SAMPLES // batch_size)))
