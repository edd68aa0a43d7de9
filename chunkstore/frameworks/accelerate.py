"""What Accelerate's own wrapper does for a prepared loader, since ours is prepared without one."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

from chunkstore.loading.batches import Delivery


def is_accelerate_running() -> bool:
    state = sys.modules.get("accelerate.state")
    return state is not None and state.is_initialized()


class _LoopState:
    """What `accumulate` and `gather_for_metrics` ask of the loader in use."""

    end_of_dataloader = False
    remainder = 0
    """The samples of all ranks in the last step. What is gathered beyond those is a pad."""


def accelerated(deliveries: Iterator[Delivery], length: int) -> Iterator[Delivery]:
    """Put each batch on the device, and tell Accelerate which is the last of the epoch's `length` samples."""
    from accelerate.state import GradientState, PartialState
    from accelerate.utils import send_to_device

    device = PartialState().device
    gradients = GradientState()
    loop = _LoopState()
    gradients._add_dataloader(loop)
    try:
        for delivery in deliveries:
            loop.end_of_dataloader = delivery.reached == length
            loop.remainder = delivery.samples_of_all_ranks
            batch: Any = delivery.batch
            if device.type != "cpu":
                batch = send_to_device(batch, device)
            yield delivery._replace(batch=batch)
    finally:
        # Accelerate may have been reset while this loop lay unfinished.
        if gradients.initialized and loop in gradients.dataloader_references:
            gradients._remove_dataloader(loop)
