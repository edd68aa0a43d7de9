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
        self._rank = _Setting(rank, "get_rank", "RANK")
        self._world_size = _Setting(world_size, "get_world_size", "WORLD_SIZE")
        if self._rank.known is not None and self._world_size.known is not None:
            self.find()

    def find(self) -> tuple[int, int]:
        """The rank and the world size."""
        world_size = self._world_size.find()
        world_size = 1 if world_size is None else whole_number("world_size", world_size, 1)
        rank = self._rank.find()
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


class _Setting:
    """A number that is given, or else comes from the process group, or else from a variable."""

    def __init__(self, given: int | None, getter: str, variable: str) -> None:
        self._getter = getter if given is None else None
        self._variable = variable
        self.known = given
        # What was known at the start outlasts a change to the variables, and the end of the group.
        self.known = self.find()

    def find(self) -> int | None:
        # A process that has not imported torch.distributed is in no process group.
        group = sys.modules.get("torch.distributed")
        if self._getter and group is not None and group.is_available() and group.is_initialized():
            return int(getattr(group, self._getter)())
        if self.known is not None:
            return self.known
        text = os.environ.get(self._variable, "").strip()
        try:
            return int(text) if text else None
        except ValueError:
            raise UsageError(f"The variable {self._variable} must be a whole number, not {text!r}.") from None
