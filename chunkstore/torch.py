"""A torch `DataLoader` with the order and the resumable state of `chunkstore.Loader`."""

from __future__ import annotations

import inspect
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
from chunkstore.loading.batches import Batch, EpochReader, Plan
from chunkstore.loading.loader import Loader
from chunkstore.loading.mixes import Mix

__all__ = ["DataLoader"]

_Step = tuple[int, int, int]
"""An epoch, the position at which its loop began, and a step from there."""


class DataLoader(Loader, torch.utils.data.DataLoader):  # type: ignore[misc]
    """Takes the arguments of `chunkstore.Loader` and of torch's `DataLoader`, and has the methods of both.

    Workers read, decode, transform and collate whole batches. The order and the state do not depend on
    their number, and the state counts the batches delivered, not those that they have prepared.
    """

    def __init__(self, dataset: Dataset | Mix, batch_size: int = 1, **options: Any) -> None:
        own = {name: options.pop(name) for name in inspect.signature(Loader).parameters if name in options}
        for name in ("sampler", "batch_sampler"):
            if options.pop(name, None) is not None:
                raise UsageError(
                    f"This DataLoader shuffles and splits among ranks by itself, so it takes no {name}. "
                    "Leave it out, or give the dataset to torch.utils.data.DataLoader."
                )
        if not options.get("in_order", True):
            raise UsageError("in_order=False would make the state wrong, since that counts batches in order.")
        Loader.__init__(self, dataset, batch_size, **own)
        schedule = self._plan.schedule
        # This gives the attributes that training code looks at. The inner loader does the work.
        torch.utils.data.DataLoader.__init__(
            self,
            dataset,  # type: ignore[arg-type]
            self.batch_size,
            sampler=_EpochSetter(self),
            drop_last=schedule.drop_last,
            **options,
        )
        self._steps = _Steps(self._plan, in_process=not self.num_workers)
        self._inner = torch.utils.data.DataLoader(
            _Batches(self._plan, self.collate_fn),
            batch_size=None,
            sampler=self._steps,
            **{**options, "collate_fn": _unchanged},
        )

    def _batches(self, epoch: int, start: int) -> Iterator[Batch]:
        # Persistent workers serve one loop at a time, so a new loop takes their batches from an older one.
        self._steps.place = place = [epoch, start]
        return self._while_newest(iter(self._inner), place)

    def _while_newest(self, batches: Iterator[Batch], place: list[int]) -> Iterator[Batch]:
        for batch in batches:
            yield batch
            if self.persistent_workers and self._steps.place is not place:
                raise UsageError(
                    "With persistent_workers=True, only the newest loop over a loader can go on."
                )


class _EpochSetter(torch.utils.data.Sampler):
    """Stands as `loader.sampler`, on which code written for `DistributedSampler` calls `set_epoch`."""

    def __init__(self, loader: Loader) -> None:
        self.set_epoch = loader.set_epoch


class _Steps(torch.utils.data.Sampler):
    """Names each step for a worker. With no workers it reads the batches, so as to keep the read-ahead."""

    def __init__(self, plan: Plan, in_process: bool) -> None:
        self._plan = plan
        self._in_process = in_process
        self.place = [0, 0]

    def __iter__(self) -> Iterator[_Step | Batch]:
        epoch, start = self.place
        if self._in_process:
            return EpochReader(self._plan, epoch, start).batches()
        return ((epoch, start, step) for step in range(replace(self._plan.schedule, start=start).steps))


class _Batches(torch.utils.data.Dataset):
    """Collated batches by step. A step names its epoch, so a persistent worker needs no other message."""

    def __init__(self, plan: Plan, collate: Callable[[list[Any]], Any]) -> None:
        self._plan = plan
        self._collate = collate
        self._readers: dict[tuple[int, int], EpochReader] = {}

    def __getitem__(self, step: _Step | Batch) -> Batch:
        batch = step if isinstance(step, Batch) else self._read(*step)
        return batch._replace(samples=self._collate(batch.samples))

    def _read(self, epoch: int, start: int, step: int) -> Batch:
        if (epoch, start) not in self._readers:
            self._readers = {(epoch, start): EpochReader(self._plan, epoch, start)}
        return self._readers[epoch, start].batch(step)


def _unchanged(batch: Batch) -> Batch:
    return batch
