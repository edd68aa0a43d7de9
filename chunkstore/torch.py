"""A torch `DataLoader` with the order and the resumable state of `chunkstore.Loader`."""

from __future__ import annotations

import inspect
import multiprocessing
import sys
import weakref
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

try:
    import torch.utils.data
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "chunkstore.torch needs PyTorch. Install torch, or use chunkstore.Loader, which needs no framework.",
        name=error.name,
    ) from error

from chunkstore.api.dataset import Dataset
from chunkstore.errors import UsageError
from chunkstore.frameworks.accelerate import accelerated, is_accelerate_running, is_trainer, unprepared
from chunkstore.frameworks.epochs import FrameworkCursor
from chunkstore.frameworks.samplers import RankSampler, StepSampler
from chunkstore.loader import Loader
from chunkstore.loading.batchers import Step
from chunkstore.loading.batches import Delivery, EpochReader
from chunkstore.loading.collation import collate, collate_packed
from chunkstore.loading.mixes import Mix
from chunkstore.loading.packing import Packed
from chunkstore.loading.plan import LoaderPlan
from chunkstore.permutation import derive_key

__all__ = ["DataLoader", "collate_packed"]

_OF_BATCHES = {"dataset", "batch_size", "shuffle", "sampler", "batch_sampler", "collate_fn", "drop_last"}
_OF_WORKERS = sorted(inspect.signature(torch.utils.data.DataLoader).parameters.keys() - _OF_BATCHES)


class DataLoader(Loader, torch.utils.data.DataLoader):  # type: ignore[misc]
    """A `chunkstore.Loader` that is also a torch `DataLoader`, for Lightning, Accelerate and Trainer too.

    Workers read, decode, transform and collate whole batches. The order and the state do not depend on
    their number, and the state counts the batches delivered, not those that they have prepared.

    Args:
        dataset: A dataset, a view, packed rows or a mix.
        batch_size: The samples in each rank's batch.
        **options: Those of `chunkstore.Loader`, and those of torch's `DataLoader` but for its samplers.

    Example:
        >>> from chunkstore.torch import DataLoader
        >>> next(iter(DataLoader(cs.open("photos").select("cls").decode(), 2)))["cls"].shape
        torch.Size([2])
    """

    use_stateful_dataloader = True
    """Makes Accelerate's `save_state` and `load_state` include the loader."""

    _has_told_all = False
    _has_told_share = False
    """Whether `len` has counted all ranks' batches, or one's, before Accelerate prepared the loader."""
    _loop: weakref.ref[Iterator[Any]] | None = None
    _is_predicting = False
    _inner: torch.utils.data.DataLoader | None = None
    """Does the work. The loader's own torch attributes are what training code looks at and sets."""
    _inner_settings: list[Any] | None = None

    def __init__(
        self, dataset: Dataset | Packed | Mix, batch_size: int | None = None, **options: Any
    ) -> None:
        own = {name: options.pop(name) for name in inspect.signature(Loader).parameters if name in options}
        if not options.get("in_order", True):
            raise UsageError("in_order=False would make the state wrong, since that counts batches in order.")
        sampler, steps = options.pop("sampler", None), options.pop("batch_sampler", None)
        if sampler is None and steps is None:
            Loader.__init__(self, dataset, batch_size, **own)
        elif sampler is None and isinstance(getattr(steps, "sampler", None), RankSampler):
            self._copy_for_prediction(steps.sampler.cursor)
        else:
            raise UsageError(
                "This DataLoader shuffles and splits among ranks by itself, so it takes no sampler or "
                "batch_sampler. Leave it out, or give the dataset to torch.utils.data.DataLoader."
            )
        if options.get("collate_fn") is None:
            options["collate_fn"] = collate
        batch_size = self.batch_size
        torch.utils.data.DataLoader.__init__(self, dataset, 1, sampler=RankSampler(self._cursor), **options)  # type: ignore[arg-type]
        self._set_batching(batch_size)

    def _copy_for_prediction(self, original: FrameworkCursor) -> None:
        """Lightning's `predict` builds the loader anew around its sampler, and wants each sample once."""
        plan = original.given_plan
        plan = replace(plan, batcher=replace(plan.batcher, drop_last=False))
        self._cursor = FrameworkCursor(plan, original.ranks)
        self._is_predicting = True
        self.batch_size = plan.batcher.batch_size

    def _set_batching(self, batch_size: int | None) -> None:
        drop_last = self._cursor.given_plan.batcher.drop_last
        sampler = RankSampler(self._cursor)
        steps = StepSampler(sampler, batch_size, drop_last)
        # torch refuses to have these set in the ordinary way.
        vars(self).update(batch_size=batch_size, drop_last=drop_last, sampler=sampler, batch_sampler=steps)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_inner": None, "_inner_settings": None, "_loop": None}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)
        self._set_batching(self.batch_size)

    @property
    def batch_sampler(self) -> Any:
        """Whoever builds a loader on it also copies the workers' settings, which it must allow for."""
        steps: StepSampler = vars(self)["batch_sampler"]
        steps.in_flight = self.num_workers * (self.prefetch_factor or 0)
        context = self.multiprocessing_context or multiprocessing
        method = context.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
        steps.forks = method == "fork"
        return steps

    @batch_sampler.setter
    def batch_sampler(self, _: Any) -> None:
        """torch's constructor sets one, and refuses any later."""

    @property
    def _is_accelerate_prepared(self) -> bool:
        """`accelerator.prepare` asks this, and then keeps the loader instead of splitting it again."""
        if self._has_told_share and is_accelerate_running() and "transformers.trainer" not in sys.modules:
            raise UsageError(
                "len(loader) was taken before the Accelerator was made, or in a loop, so it counted one "
                "rank's batches, and a schedule of that length would run too fast. Make the Accelerator "
                "first, and prepare the loader before a loop."
            )
        self._cursor.is_accelerated = is_accelerate_running()
        return True

    @_is_accelerate_prepared.setter
    def _is_accelerate_prepared(self, _: bool) -> None:
        """`accelerator.prepare` sets it afterwards."""

    def __iter__(self) -> Any:
        loop = super().__iter__()
        self._loop = weakref.ref(loop)
        return loop

    def __len__(self) -> int:
        """The steps in an epoch. Under Accelerate, until it is prepared, those of a single process.

        That is what torch's own loader tells, and a prepared scheduler takes a step for each rank.
        """
        cursor = self._cursor
        is_before_prepare = not cursor.is_accelerated and not is_trainer(sys._getframe(1))
        if is_before_prepare and not cursor.ranks.is_given and self.world_size > 1:
            is_in_loop = getattr(self._loop and self._loop(), "gi_frame", None) is not None
            if is_accelerate_running() and not is_in_loop:
                self._has_told_all = True
                return cursor.given_plan.batcher.count_steps(cursor.run, cursor.epoch)
            self._has_told_share = True
        return cursor.count_steps()

    def _deliveries(self) -> Iterator[Delivery]:
        cursor = self._cursor
        inner = self._inner_for(cursor.plan())
        steps: Any = inner.sampler
        # Persistent workers serve one loop at a time, so a new loop takes their batches from an older one.
        steps.place = (cursor.epoch, cursor.steps())
        deliveries = self._while_newest(iter(inner), steps, steps.place)
        if self._is_predicting:
            deliveries = (delivery for delivery in deliveries if delivery.failures or not delivery.padded)
        if cursor.is_accelerated and is_accelerate_running():
            deliveries = accelerated(deliveries, cursor.length)
        elif self._has_told_all and is_accelerate_running():
            deliveries = unprepared(deliveries)
        return deliveries

    def _inner_for(self, plan: LoaderPlan) -> torch.utils.data.DataLoader:
        """The same one, with its persistent workers, for as long as no setting changes."""
        options = {name: getattr(self, name) for name in _OF_WORKERS}
        settings = [plan.batcher, plan.run, self.collate_fn, *options.values()]
        if self._inner is not None and settings == self._inner_settings:
            return self._inner
        if not self.num_workers:
            options |= {"prefetch_factor": None, "persistent_workers": False, "multiprocessing_context": None}
        if plan.seed_globals and self.generator is None:
            # torch would draw the workers' seed from the caller's generator.
            key = derive_key("workers", plan.run.seed, plan.batcher.rank)
            options["generator"] = torch.Generator().manual_seed(key)
        self._inner = torch.utils.data.DataLoader(
            _Batches(plan, self.collate_fn),
            batch_size=None,
            sampler=_Steps(plan, in_process=not self.num_workers),
            collate_fn=_unchanged,  # type: ignore[arg-type]
            **options,
        )
        self._inner_settings = settings
        return self._inner

    def _while_newest(
        self, deliveries: Iterator[Delivery], steps: _Steps, place: object
    ) -> Iterator[Delivery]:
        for delivery in deliveries:
            yield delivery
            if self.persistent_workers and steps.place is not place:
                raise UsageError(
                    "With persistent_workers=True, only the newest loop over a loader can go on."
                )


class _Steps(torch.utils.data.Sampler):
    """Names each step for a worker. With no workers it reads the batches, so as to keep the read-ahead."""

    def __init__(self, plan: LoaderPlan, in_process: bool) -> None:
        self._plan = plan
        self._in_process = in_process
        self.place: tuple[int, Iterator[Step]] = (0, iter(()))
        """The epoch and the steps of the next loop."""

    def __iter__(self) -> Iterator[tuple[int, Step] | Delivery]:
        epoch, steps = self.place
        if self._in_process:
            return EpochReader(self._plan, epoch).deliveries(steps)
        return ((epoch, step) for step in steps)


class _Batches(torch.utils.data.Dataset):
    """Collated batches by step. A step comes with its epoch, so a persistent worker needs no message."""

    def __init__(self, plan: LoaderPlan, collate_fn: Callable[[list[Any]], Any]) -> None:
        self._plan = plan
        self._collate = collate_fn
        self._reader: EpochReader | None = None

    def __getitem__(self, work: tuple[int, Step] | Delivery) -> Delivery:
        if not isinstance(work, Delivery):
            epoch, step = work
            if self._reader is None or self._reader.epoch != epoch:
                self._reader = EpochReader(self._plan, epoch)
            work = self._reader.delivery(step)
        return work._replace(batch=self._collate(work.batch))


def _unchanged(delivery: Delivery) -> Delivery:
    return delivery
