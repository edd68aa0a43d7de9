"""A torch `DataLoader` with the order and the resumable state of `chunkstore.Loader`."""

from __future__ import annotations

import inspect
import multiprocessing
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
from chunkstore.loading.accelerated import accelerated, is_accelerate_running
from chunkstore.loading.batches import Delivery, EpochReader
from chunkstore.loading.collation import collate
from chunkstore.loading.cursor import Cursor
from chunkstore.loading.loader import Loader
from chunkstore.loading.mixes import Mix
from chunkstore.loading.plan import LoaderPlan
from chunkstore.loading.samplers import RankSampler, StepSampler
from chunkstore.loading.schedule import Step
from chunkstore.permutation import derive_key

__all__ = ["DataLoader"]

_OF_WORKERS = (
    "num_workers",
    "pin_memory",
    "pin_memory_device",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "generator",
    "prefetch_factor",
    "persistent_workers",
)


class DataLoader(Loader, torch.utils.data.DataLoader):  # type: ignore[misc]
    """Takes the arguments of `chunkstore.Loader` and of torch's `DataLoader`, and has the methods of both.

    Workers read, decode, transform and collate whole batches. The order and the state do not depend on
    their number, and the state counts the batches delivered, not those that they have prepared.
    It works as it is in Lightning, Accelerate and Hugging Face's Trainer.
    """

    use_stateful_dataloader = True
    """Makes Accelerate's `save_state` and `load_state` include the loader."""

    _is_accelerated = False
    _is_predicting = False
    _inner: torch.utils.data.DataLoader | None = None
    """Does the work. The loader's own torch attributes are what training code looks at and sets."""
    _inner_settings: list[Any] | None = None

    def __init__(self, dataset: Dataset | Mix, batch_size: int | None = None, **options: Any) -> None:
        own = {name: options.pop(name) for name in inspect.signature(Loader).parameters if name in options}
        if not options.get("in_order", True):
            raise UsageError("in_order=False would make the state wrong, since that counts batches in order.")
        original = _own_sampler(options.pop("sampler", None), options.pop("batch_sampler", None))
        if original is None:
            Loader.__init__(self, dataset, batch_size, **own)
        else:
            self._copy_for_prediction(original.cursor)
        if options.get("collate_fn") is None:
            options["collate_fn"] = collate
        batch_size = self.batch_size
        torch.utils.data.DataLoader.__init__(self, dataset, 1, sampler=RankSampler(self._cursor), **options)  # type: ignore[arg-type]
        self._set_batching(batch_size)

    def _copy_for_prediction(self, original: Cursor) -> None:
        """Lightning's `predict` builds the loader anew around its sampler, and wants each sample once."""
        plan = original.given_plan
        plan = replace(plan, schedule=replace(plan.schedule, drop_last=False))
        self._cursor = Cursor(plan, original.ranks)
        self._is_predicting = True
        self.batch_size = plan.schedule.batch_size

    def _set_batching(self, batch_size: int | None) -> None:
        drop_last = self._cursor.given_plan.schedule.drop_last
        sampler = RankSampler(self._cursor)
        steps = StepSampler(sampler, batch_size, drop_last)
        # torch refuses to have these set in the ordinary way.
        vars(self).update(batch_size=batch_size, drop_last=drop_last, sampler=sampler, batch_sampler=steps)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_inner": None, "_inner_settings": None}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        super().__setstate__(attributes)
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
        self._is_accelerated = is_accelerate_running()
        return True

    @_is_accelerate_prepared.setter
    def _is_accelerate_prepared(self, _: bool) -> None:
        """`accelerator.prepare` sets it afterwards."""

    def set_epoch(self, epoch: int) -> None:
        """Go to the beginning of an epoch. In the current one, a loaded position is kept."""
        super().set_epoch(epoch)
        if is_accelerate_running():
            self._cursor.warn_if_longer()

    def _deliveries(self) -> Iterator[Delivery]:
        cursor = self._cursor
        inner = self._inner_for(cursor.plan())
        steps: Any = inner.sampler
        # Persistent workers serve one loop at a time, so a new loop takes their batches from an older one.
        steps.place = [cursor.epoch, cursor.start]
        deliveries = self._while_newest(iter(inner), steps, steps.place)
        if self._is_predicting:
            deliveries = (delivery for delivery in deliveries if delivery.failures or not delivery.padded)
        if self._is_accelerated and is_accelerate_running():
            deliveries = accelerated(deliveries, cursor.length)
        return deliveries

    def _inner_for(self, plan: LoaderPlan) -> torch.utils.data.DataLoader:
        """The same one, with its persistent workers, for as long as no setting changes."""
        options = {name: getattr(self, name) for name in _OF_WORKERS if hasattr(self, name)}
        settings = [plan.schedule, self.collate_fn, *options.values()]
        if self._inner is not None and settings == self._inner_settings:
            return self._inner
        if not self.num_workers:
            options |= {"prefetch_factor": None, "persistent_workers": False, "multiprocessing_context": None}
        if plan.seed_globals and self.generator is None:
            # torch would draw the workers' seed from the caller's generator.
            key = derive_key("workers", plan.seed, plan.schedule.rank)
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
        self, deliveries: Iterator[Delivery], steps: _Steps, place: list[int]
    ) -> Iterator[Delivery]:
        for delivery in deliveries:
            yield delivery
            if self.persistent_workers and steps.place is not place:
                raise UsageError(
                    "With persistent_workers=True, only the newest loop over a loader can go on."
                )


def _own_sampler(sampler: Any, batch_sampler: Any) -> RankSampler | None:
    """The sampler of the loader that Lightning is copying, if it is. Any other is refused."""
    inside = getattr(batch_sampler, "sampler", None)
    if isinstance(inside, RankSampler) and sampler is None:
        return inside
    for name, given in (("sampler", sampler), ("batch_sampler", batch_sampler)):
        if given is not None:
            raise UsageError(
                f"This DataLoader shuffles and splits among ranks by itself, so it takes no {name}. "
                "Leave it out, or give the dataset to torch.utils.data.DataLoader."
            )
    return None


class _Steps(torch.utils.data.Sampler):
    """Names each step for a worker. With no workers it reads the batches, so as to keep the read-ahead."""

    def __init__(self, plan: LoaderPlan, in_process: bool) -> None:
        self._plan = plan
        self._in_process = in_process
        self.place = [0, 0]
        """The epoch and the position at which the next loop begins."""

    def __iter__(self) -> Iterator[tuple[int, Step] | Delivery]:
        epoch, start = self.place
        if self._in_process:
            return EpochReader(self._plan, epoch).deliveries(start)
        return ((epoch, step) for step in self._plan.steps(epoch, start))


class _Batches(torch.utils.data.Dataset):
    """Collated batches by step. A step comes with its epoch, so a persistent worker needs no message."""

    def __init__(self, plan: LoaderPlan, collate_fn: Callable[[list[Any]], Any]) -> None:
        self._plan = plan
        self._collate = collate_fn
        self._readers: dict[int, EpochReader] = {}

    def __getitem__(self, work: tuple[int, Step] | Delivery) -> Delivery:
        delivery = work if isinstance(work, Delivery) else self._read(*work)
        return delivery._replace(batch=self._collate(delivery.batch))

    def _read(self, epoch: int, step: Step) -> Delivery:
        if epoch not in self._readers:
            self._readers = {epoch: EpochReader(self._plan, epoch)}
        return self._readers[epoch].delivery(step)


def _unchanged(delivery: Delivery) -> Delivery:
    return delivery


# Released pickles of loaders name it so.
_EpochSetter = RankSampler
