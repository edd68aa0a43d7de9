"""The loader: its arguments and its loops."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from itertools import count
from typing import Any, get_args

import numpy as np

from chunkstore.api.dataset import Dataset
from chunkstore.checks import check_choice, weight, whole_number
from chunkstore.errors import UsageError
from chunkstore.frameworks.epochs import EpochSetter, FrameworkCursor
from chunkstore.loading.batchers import Batcher
from chunkstore.loading.batches import Delivery, EpochReader, report_failures
from chunkstore.loading.blocks import Shuffle
from chunkstore.loading.grouping import GroupBatcher
from chunkstore.loading.measures import Measure
from chunkstore.loading.mixes import Mix
from chunkstore.loading.packing import Packed
from chunkstore.loading.plan import LoaderPlan, OnError
from chunkstore.loading.ranks import RankFinder
from chunkstore.loading.run import TrainingRun, sample_bytes
from chunkstore.loading.sources import MixSource, Sources
from chunkstore.loading.weights import digest_of_shares, shares_of

_READ_AHEAD_BYTES = 64 << 20
_READ_AHEAD_SAMPLES = 1024
# What read-ahead assumes of batches that only max_cost bounds.
_TYPICAL_BATCH_SIZE = 64


class Loader:
    """Lists of samples from a dataset or a mix, in an order that any number of ranks can resume.

    Each loop is one epoch, from its beginning or from a loaded position. Finishing it moves on to the next.

    Args:
        dataset: A dataset, a view, packed rows or a mix.
        batch_size: The samples in each rank's batch. By default 1, or no cap with `max_cost`.
        shuffle: `True` for an exact shuffle, or `"blocks"` for one that reads remote data in large pieces.
        seed: Decides the shuffle, and the draws of `random_transform`.
        drop_last: Leave out a last step that is not full.
        transform: A function of each sample.
        random_transform: A function of that result and a generator, which draws the same after a resume.
        seed_globals: Seed the generators of `random`, NumPy and torch in that way before each sample.
        threads: How many threads read, decode and transform, in each worker. The order stays the same.
        cost: A field, a JSON key such as `"json.duration"`, or a number for each sample, to batch by.
            An array or a list costs its length.
        max_cost: The most that a batch's count times its largest cost may be. A dearer sample is an error.
        bucket_by: Given as `cost` is. A batch has one value of it, or one shape of an array field.
        weights: Given as `cost` is. A sample comes as often as its share of the epoch, rounded up or down.
        balance_by: Given as `cost` is. Each value gets the same share of the epoch.
        allow_changes: Also load a state from before samples were added or deleted, or the mix changed. The
            epoch goes on with what it has not yet given.
        rank: This process's number. By default that of torch.distributed, else `RANK`, else 0.
        world_size: The number of processes. By default that of torch.distributed, else `WORLD_SIZE`, else 1.
        epoch_size: The samples in an epoch. Each goes on through the data where the last one stopped,
            and a pass ends before the next begins.
        on_error: `"raise"`, `"replace"` or `"skip"` a sample that cannot be read, decoded or transformed.
        max_errors: How many samples an epoch may replace or skip.
        read_ahead: The batches that threads read in advance. By default some for remote data, else none.

    Example:
        >>> loader = cs.Loader(cs.open("photos")[:6], 2, shuffle=True)
        >>> batch, state = next(iter(loader)), loader.state_dict()
        >>> loader.load_state_dict(state)
        >>> [len(batch) for batch in loader]
        [2, 2]
    """

    def __init__(
        self,
        dataset: Dataset | Packed | Mix,
        batch_size: int | None = None,
        *,
        shuffle: Shuffle = False,
        seed: int = 0,
        drop_last: bool = False,
        transform: Callable[[dict[str, Any]], Any] | None = None,
        random_transform: Callable[[Any, np.random.Generator], Any] | None = None,
        seed_globals: bool = False,
        threads: int | None = None,
        cost: str | Collection[float] | None = None,
        max_cost: float | None = None,
        bucket_by: str | Collection[Any] | None = None,
        weights: str | Collection[float] | None = None,
        balance_by: str | Collection[Any] | None = None,
        allow_changes: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
        epoch_size: int | None = None,
        on_error: OnError = "raise",
        max_errors: int = 100,
        read_ahead: int | None = None,
    ) -> None:
        if shuffle not in (None, False, True, "blocks"):
            raise UsageError(f'shuffle must be False, True or "blocks", not {shuffle!r}.')
        check_choice("on_error", on_error, get_args(OnError))
        for name, function in {"transform": transform, "random_transform": random_transform}.items():
            if function is not None and not callable(function):
                raise UsageError(f"{name} must be a function, not {function!r}.")
        threads = 0 if threads is None else whole_number("threads", threads)
        if seed_globals and threads:
            raise UsageError(
                "seed_globals cannot go with threads, which would share the global generators. Use "
                "random_transform, or the num_workers of chunkstore.torch.DataLoader."
            )
        _check_budget(cost, max_cost, batch_size)
        if batch_size is not None:
            batch_size = whole_number("batch_size", batch_size, 1)
        elif max_cost is None:
            batch_size = 1
        ranks = RankFinder(rank, world_size)
        mix = _as_sources(dataset, epoch_size)
        typical_size = batch_size or _TYPICAL_BATCH_SIZE
        if read_ahead is None:
            read_ahead = _default_read_ahead(mix, typical_size)
        batcher = Batcher(typical_size, bool(drop_last))
        if cost is not None or bucket_by is not None:
            batcher = GroupBatcher(
                **vars(batcher),
                cost=None if cost is None else Measure("cost", cost, mix, on_error),
                max_cost=None if max_cost is None else float(max_cost),
                bucket_by=None if bucket_by is None else Measure("bucket_by", bucket_by, mix, on_error),
                most=batch_size,
            )
        settings = batcher.settings()
        shares = None
        if weights is not None or balance_by is not None:
            shares = shares_of(mix, weights, balance_by)
            settings["weights"] = digest_of_shares(shares)
        shuffle = shuffle if shuffle == "blocks" else bool(shuffle)
        seed = whole_number("seed", seed, None)
        plan = LoaderPlan(
            run=TrainingRun(mix, shuffle, seed, bool(allow_changes), settings, shares),
            batcher=batcher,
            transform=transform,
            on_error=on_error,
            max_errors=whole_number("max_errors", max_errors),
            read_ahead=whole_number("read_ahead", read_ahead),
            random_transform=random_transform,
            seed_globals=bool(seed_globals),
            threads=threads,
        )
        self.dataset = dataset
        self.batch_size = batch_size
        self._cursor = FrameworkCursor(plan, ranks)
        self.sampler = EpochSetter(self._cursor)
        # This warns at once of a cache that is too small, if the rank is known yet.
        with suppress(UsageError):
            self._cursor.plan()

    @property
    def rank(self) -> int:
        return self._cursor.ranks.find()[0]

    @property
    def world_size(self) -> int:
        return self._cursor.ranks.find()[1]

    @property
    def epoch(self) -> int:
        """The current epoch, from 0."""
        return self._cursor.epoch

    @property
    def padded(self) -> bool:
        """Whether the latest batch is only a repeat that keeps this rank in step with the others."""
        return self._cursor.padded

    def __len__(self) -> int:
        """The steps in a whole epoch, which are the same on every rank. With `cost` or `bucket_by`, the first
        call reads all of that column."""
        return self._cursor.count_steps()

    def __repr__(self) -> str:
        plan = self._cursor.given_plan
        batches = "by cost or bucket" if plan.batcher.regroups else f"of {self.batch_size}"
        samples = f"{len(plan.run.mix):,} samples in batches {batches}"
        return f"<{type(self).__name__}: {samples}, shuffle={plan.run.shuffle!r}, epoch {self.epoch}>"

    def __iter__(self) -> Iterator[Any]:
        self._cursor.begin_loop()
        return self._deliver(self._deliveries(), self._cursor.moves)

    def set_epoch(self, epoch: int) -> None:
        """Go to the beginning of an epoch. In the current one, a loaded position is kept.

        Args:
            epoch: Its number, from 0.
        """
        self._cursor.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The place after the batches delivered so far: small, fit for JSON, and the same on every rank."""
        return self._cursor.state()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Make the next loop go on from a state.

        Args:
            state: What `state_dict` gave, with any ranks, workers and batch size.
        """
        self._cursor.load(state)

    def keys_at(self, step: int, *, epoch: int | None = None) -> list[str | None]:
        """The ids in a step, on all ranks, in rank order; for packed rows, those of their documents.

        It reads no other value, and knows of no pad or replacement. An id is `None` if its source has left
        the mix, or if its sample is deleted and `gc` has expired the version that had it.

        Args:
            step: Its number in the epoch, from 0.
            epoch: By default, the current one.
        """
        return self._cursor.recall(epoch).keys_at(whole_number("step", step))

    def steps_of(self, id: str, *, epoch: int | None = None) -> list[int]:
        """The steps of an epoch that hold a sample or a document. It goes through the epoch's whole order.

        Args:
            id: The sample's.
            epoch: By default, the current one.
        """
        return self._cursor.recall(epoch).steps_of(id)

    def _deliveries(self) -> Iterator[Delivery]:
        """Those from the cursor's present start."""
        cursor = self._cursor
        return EpochReader(cursor.plan(), cursor.epoch).deliveries(cursor.steps())

    def _deliver(self, deliveries: Iterator[Delivery], moves: int) -> Iterator[Any]:
        """Count batches as the caller gets them. `moves` is the cursor's count when the loop began."""
        cursor = self._cursor
        if moves != cursor.moves and cursor.moved_by_framework:
            moves = cursor.moves
            deliveries = self._deliveries()
        errors = count(1)
        for delivery in deliveries:
            report_failures(cursor.given_plan, delivery, errors)
            cursor.padded = delivery.padded
            if moves == cursor.moves:
                cursor.note_step(delivery.reached)
            yield delivery.batch
            del delivery  # If the caller has dropped the batch too, the next one reuses its memory.
        if moves == cursor.moves:
            cursor.end_loop()


def _check_budget(cost: object, max_cost: object, batch_size: int | None) -> None:
    if cost is not None and max_cost is None and batch_size is None:
        raise UsageError("cost needs max_cost or batch_size, to say how large a batch may be.")
    if cost is None and max_cost is not None:
        raise UsageError("max_cost needs cost, such as cost='json.duration'.")
    if max_cost is not None and not weight("max_cost", max_cost):
        raise UsageError("max_cost must be above 0.")


def _as_sources(dataset: Dataset | Packed | Mix, epoch_size: int | None) -> Sources:
    if isinstance(dataset, Dataset | Packed):
        return Sources([MixSource(dataset)], epoch_size)
    if isinstance(dataset, Mix):
        return dataset if epoch_size is None else Mix(dataset.sources, epoch_size)
    raise UsageError(
        f"A loader reads what chunkstore.open, pack, mix or load_mix returns, not a {type(dataset).__name__}."
    )


def _default_read_ahead(mix: Sources, batch_size: int) -> int:
    # A local read is quicker than handing its samples from one thread to another.
    if not any(source.stored.remote for source in mix.sources):
        return 0
    fitting = _READ_AHEAD_BYTES // max(sample_bytes(mix) * batch_size, 1)
    return max(2, min(fitting, max(4, _READ_AHEAD_SAMPLES // batch_size)))
