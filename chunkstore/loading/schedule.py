"""How the positions of an epoch are dealt to ranks and steps."""

from __future__ import annotations

import os
import sys
from dataclasses import dataclass

import numpy as np

from chunkstore.checks import whole_number
from chunkstore.errors import UsageError


@dataclass(frozen=True)
class Schedule:
    """One rank's steps through positions `start` to `length`.

    A step is the next `batch_size * world_size` positions, of which rank r takes those with
    p mod `world_size` = r. So a global batch depends on nothing but its size.
    """

    length: int
    batch_size: int
    drop_last: bool
    rank: int
    world_size: int
    start: int = 0

    @property
    def steps(self) -> int:
        whole, rest = divmod(self.length - self.start, self.batch_size * self.world_size)
        return whole + (rest > 0 and not self.drop_last)

    def reached(self, steps: int) -> int:
        """The first position that no rank has had after this many steps."""
        return min(self.start + steps * self.batch_size * self.world_size, self.length)

    def positions(self, first_step: int, stop_step: int) -> np.ndarray:
        """This rank's positions in these steps. Only an epoch's last step may be short, or empty."""
        first = self.reached(first_step)
        first += (self.rank - first) % self.world_size
        return np.arange(first, self.reached(stop_step), self.world_size, dtype=np.int64)


def find_rank(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """Fill in what is not given from torch.distributed, else from RANK and WORLD_SIZE, else one process."""
    if world_size is None:
        world_size = _of_cluster("get_world_size", "WORLD_SIZE")
    elif world_size == 1 and rank is None:
        rank = 0
    if rank is None:
        rank = _of_cluster("get_rank", "RANK")
    world_size = 1 if world_size is None else whole_number("world_size", world_size, 1)
    if rank is None and world_size > 1:
        raise UsageError(
            f"world_size is {world_size}, but this process's rank is unknown. Pass rank=, or set RANK."
        )
    rank = 0 if rank is None else whole_number("rank", rank)
    if rank >= world_size:
        raise UsageError(f"rank must be below world_size, but rank is {rank} and world_size is {world_size}.")
    return rank, world_size


def _of_cluster(getter: str, variable: str) -> int | None:
    # A process that has not imported torch.distributed is in no process group.
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return int(getattr(distributed, getter)())
    text = os.environ.get(variable, "").strip()
    try:
        return int(text) if text else None
    except ValueError:
        raise UsageError(f"The variable {variable} must be a whole number, not {text!r}.") from None
