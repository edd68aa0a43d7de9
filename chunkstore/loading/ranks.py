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
        self.is_given = world_size is not None
        self._given = {"RANK": 0 if rank is None and world_size == 1 else rank, "WORLD_SIZE": world_size}
        # What was known at the start outlasts a change to the variables, and the end of the group.
        self._at_start: dict[str, int | None] = {}
        self._at_start = {name: self._look_up(name) for name in self._given}
        if None not in self._at_start.values():
            self.find()

    def find(self) -> tuple[int, int]:
        """The rank and the world size."""
        world_size = self._look_up("WORLD_SIZE")
        world_size = 1 if world_size is None else whole_number("world_size", world_size, 1)
        rank = self._look_up("RANK")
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

    def _look_up(self, name: str) -> int | None:
        if self._given[name] is not None:
            return self._given[name]
        # A process that has not imported torch.distributed is in no process group.
        group = sys.modules.get("torch.distributed")
        if group is not None and group.is_available() and group.is_initialized():
            return int(group.get_rank() if name == "RANK" else group.get_world_size())
        if self._at_start.get(name) is not None:
            return self._at_start[name]
        text = os.environ.get(name, "").strip()
        try:
            return int(text) if text else None
        except ValueError:
            raise UsageError(f"The variable {name} must be a whole number, not {text!r}.") from None
