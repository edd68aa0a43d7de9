"""A loader's place in the run of epochs, and the rules by which loops and states move it."""

from __future__ import annotations

from copy import deepcopy
from dataclasses import replace
from functools import cached_property
from typing import Any

from chunkstore.checks import whole_number
from chunkstore.loading.blocks import BlockShuffle
from chunkstore.loading.plan import LoaderPlan
from chunkstore.loading.prefetch import sources_to_prefetch
from chunkstore.loading.ranks import RankFinder
from chunkstore.loading.state import read_place


class Cursor:
    """A loader and its samplers share one. It refers to none of them, so a dropped loader ends at once.

    A "move" is any change of place but a step. A loop that began before the latest move no longer counts.
    """

    def __init__(self, plan: LoaderPlan, ranks: RankFinder) -> None:
        self.ranks = ranks
        self.given_plan = plan
        """The plan, but for what depends on the rank."""
        self.epoch = 0
        self.start = 0
        """The position at which a loop begins."""
        self.position = 0
        self.moves = 0
        self.delivered_all = False
        self.padded = False
        self.loaded: tuple[int, int] | None = None
        """The place in a loaded state, until a batch is delivered."""
        self._plan: LoaderPlan | None = None
        self._step_counts: dict[int, int] = {}

    @property
    def length(self) -> int:
        return self.given_plan.batcher.length

    @cached_property
    def _pins(self) -> dict[str, Any]:
        return self.given_plan.pins()

    def plan(self) -> LoaderPlan:
        """The plan for the rank that this process has now."""
        rank, world_size = self.ranks.find()
        batcher = replace(self.given_plan.batcher, rank=rank, world_size=world_size)
        if self._plan is None or self._plan.batcher != batcher:
            plan = replace(self.given_plan, batcher=batcher)
            if plan.shuffle == "blocks":
                in_use = batcher.rows_in_use(BlockShuffle(self.length, plan.block_rows, 0))
                plan = replace(plan, prefetched=sources_to_prefetch(plan.mix, in_use))
            self._plan = plan
            self._step_counts = {}
        return self._plan

    def count_steps(self) -> int:
        plan = self.plan()
        epoch = 0 if plan.has_even_epochs else self.epoch
        if epoch not in self._step_counts:
            self._step_counts = {epoch: plan.batcher.count_steps(plan.order(epoch))}
        return self._step_counts[epoch]

    def state(self) -> dict[str, Any]:
        return {"epoch": self.epoch, "position": self.position, **deepcopy(self._pins)}

    def load(self, state: dict[str, Any]) -> None:
        self.loaded = read_place(state, self._pins, self.given_plan.mix.names)
        self.move(*self.loaded)

    def move(self, epoch: int, start: int) -> None:
        self.epoch = epoch
        self.start = start
        self.position = start
        self.moves += 1
        self.delivered_all = False

    def set_epoch(self, epoch: int) -> None:
        if whole_number("epoch", epoch) != self.epoch:
            self.move(int(epoch), 0)
            self.loaded = None
        elif self.delivered_all:
            self.move(self.epoch, self.start)

    def begin_loop(self) -> None:
        if self.delivered_all:
            self.move(self.epoch + 1, 0)
        self.position = self.start

    def note_step(self, reached: int) -> None:
        # The epoch changes only when the loop ends. A state saved at the last step then names the epoch that
        # its owner thinks it is in, and set_epoch() with that one replays nothing.
        self.position = reached
        self.delivered_all = reached == self.length
        self.loaded = None

    def end_loop(self) -> None:
        self.move(self.epoch + 1, 0)
        self.loaded = None
