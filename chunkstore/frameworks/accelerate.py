"""What Accelerate's own wrapper does for a prepared loader, since ours is prepared without one."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

from chunkstore.errors import UsageError
from chunkstore.loading.batchers import Step
from chunkstore.loading.batches import Delivery


def is_accelerate_running() -> bool:
    state = sys.modules.get("accelerate.state")
    return state is not None and state.is_initialized()


def is_trainer(frame: Any) -> bool:
    """Whether a frame is Trainer's, which sizes its schedule for one rank."""
    return bool(frame.f_globals.get("__name__", "").startswith("transformers."))


class LoopState:
    """What `accumulate` and `gather_for_metrics` ask of the loader in use."""

    end_of_dataloader = False
    remainder = 0
    """The samples of all ranks in the last step. What is gathered beyond those is a pad."""

    def note(self, step: Delivery | Step, length: int) -> None:
        self.end_of_dataloader = step.reached == length
        self.remainder = step.samples_of_all_ranks


@contextmanager
def loop_in_use(is_prepared: bool) -> Iterator[LoopState]:
    """The state of a loop, which Accelerate knows of meanwhile if the loader is prepared."""
    loop = LoopState()
    if not is_prepared or not is_accelerate_running():
        yield loop
        return
    from accelerate.state import GradientState

    gradients = GradientState()
    gradients._add_dataloader(loop)
    try:
        yield loop
    finally:
        # Accelerate may have been reset while this loop lay unfinished.
        if gradients.initialized and loop in gradients.dataloader_references:
            gradients._remove_dataloader(loop)


def accelerated(deliveries: Iterator[Delivery], length: int) -> Iterator[Delivery]:
    """Put each batch on the device, and tell Accelerate which is the last of the epoch's `length` samples."""
    from accelerate.state import PartialState
    from accelerate.utils import send_to_device

    device = PartialState().device
    with loop_in_use(True) as loop:
        for delivery in deliveries:
            loop.note(delivery, length)
            batch: Any = delivery.batch
            if device.type != "cpu":
                batch = send_to_device(batch, device)
            yield delivery._replace(batch=batch)


def unprepared(deliveries: Iterator[Delivery]) -> Iterator[Delivery]:
    """A look at the first batch, of a loader whose `len` has counted the batches of all ranks."""
    yield from islice(deliveries, 1)
    raise UsageError(
        "Until a loader is prepared, len() counts the batches of all ranks, as Accelerate expects, but this "
        "loop has only one rank's. Call accelerator.prepare(loader), or pass rank= and world_size=."
    )
