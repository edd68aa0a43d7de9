"""Which rank this process is, and of how many."""

from __future__ import annotations

import os
import sys

from chunkstore.checks import whole_number
from chunkstore.errors import UsageError


class RankFinder:
    """Looks each time that it is asked, since a loader is often made before its process group.

    What is not given comes from torch.distributed, else from RANK and WORLD_SIZE, else is one process.
    """

    def __init__(self, rank: int | None, world_size: int | None) -> None:
        if world_size is not None:
            world_size = whole_number("world_size", world_size, 1)
        if rank is not None:
            rank = whole_number("rank", rank)
        elif world_size == 1:
            rank = 0
        self._rank = rank
        self._world_size = world_size
        # What was known at the start outlasts a change to the variables, and the end of the group.
        self._first_rank = rank
        self._first_world_size = world_size
        if rank is None:
            self._first_rank = _find("get_rank", None, "RANK")
        if world_size is None:
            self._first_world_size = _find("get_world_size", None, "WORLD_SIZE")
        if self._first_rank is not None and self._first_world_size is not None:
            self.find()

    def find(self) -> tuple[int, int]:
        """The rank and the world size."""
        world_size = self._world_size
        if world_size is None:
            world_size = _find("get_world_size", self._first_world_size, "WORLD_SIZE")
        world_size = 1 if world_size is None else whole_number("world_size", world_size, 1)
        rank = self._rank
        if rank is None:
            rank = _find("get_rank", self._first_rank, "RANK")
        if rank is None and world_size > 1:
            raise UsageError(
                f"world_size is {world_size}, but this process's rank is unknown. Pass rank=, set RANK, or "
                "start the process group before the loader is used."
            )
        rank = whole_number("rank", rank or 0)
        if rank >= world_size:
            raise UsageError(
                f"rank must be below world_size, but rank is {rank} and world_size is {world_size}."
            )
        return rank, world_size


def _find(getter: str, first: int | None, variable: str) -> int | None:
    # A process that has not imported torch.distributed is in no process group.
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return int(getattr(distributed, getter)())
    if first is not None:
        return first
    text = os.environ.get(variable, "").strip()
    try:
        return int(text) if text else None
    except ValueError:
        raise UsageError(f"The variable {variable} must be a whole number, not {text!r}.") from None
