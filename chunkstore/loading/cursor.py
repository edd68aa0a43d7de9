"""A loader's place in the run of epochs, and the rules by which loops, states and frameworks move it."""

from __future__ import annotations

import warnings
from dataclasses import replace
from typing import Any

from chunkstore.checks import whole_number
from chunkstore.errors import UsageError
from chunkstore.loading.blocks import BlockShuffle
from chunkstore.loading.grouping import WINDOW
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
        self.is_inexact = False
        """Whether another loader's workers may still hold the last batches that `position` counts."""
        self.moved_by_framework = False
        self._plan: LoaderPlan | None = None
        self._pins: dict[str, Any] | None = None
        self._step_counts: dict[int, int] = {}
        self._told_steps: int | None = None
        self._is_epoch_named = False
        self._loaded: tuple[int, int] | None = None
        """The place in a loaded state, until a batch is delivered."""
        self._has_waiting_loop = False
        self._framework_epoch: int | None = None
        self._framework_lead = 0
        self._steps_since_resume: int | None = None
        """Counted from Lightning's resume at an epoch's end, until it names another epoch."""

    @property
    def length(self) -> int:
        return self.given_plan.schedule.length

    def plan(self) -> LoaderPlan:
        """The plan for the rank that this process has now."""
        rank, world_size = self.ranks.find()
        schedule = replace(self.given_plan.schedule, rank=rank, world_size=world_size)
        if self._plan is None or self._plan.schedule != schedule:
            prefetched = _prefetched(self.given_plan, world_size)
            self._plan = replace(self.given_plan, schedule=schedule, prefetched=prefetched)
            self._step_counts = {}
        return self._plan

    def tell_steps(self) -> int:
        """The steps of the current epoch, for a caller who may take them for those of every epoch."""
        self._told_steps = self._count_steps()
        return self._told_steps

    def _count_steps(self) -> int:
        plan = self.plan()
        epoch = 0 if plan.has_even_epochs else self.epoch
        if epoch not in self._step_counts:
            self._step_counts = {epoch: plan.count_steps(epoch)}
        return self._step_counts[epoch]

    def state(self) -> dict[str, Any]:
        pins = self._pinned()
        sources = [dict(source) for source in pins["sources"]]
        state = {"epoch": self.epoch, "position": self.position, **pins, "sources": sources}
        if self.is_inexact:
            state["inexact"] = True
        return state

    def load(self, state: dict[str, Any]) -> None:
        place = read_place(state, self._pinned(), self.given_plan.mix.names)
        self.move(*place)
        self.is_inexact = bool(state.get("inexact"))
        self._loaded = place
        self._has_waiting_loop = False
        self._framework_epoch = None
        self._framework_lead = 0

    def _pinned(self) -> dict[str, Any]:
        if self._pins is None:
            self._pins = self.given_plan.pins()
        return self._pins

    def move(self, epoch: int, start: int) -> None:
        self.epoch = epoch
        self.start = start
        self.position = start
        self.moves += 1
        self.delivered_all = False
        self.is_inexact = False
        self.moved_by_framework = False
        self._is_epoch_named = False
        self._steps_since_resume = None

    def set_epoch(self, epoch: int) -> None:
        if whole_number("epoch", epoch) != self.epoch:
            self.move(int(epoch), 0)
            self._loaded = None
        elif self.delivered_all:
            self.move(self.epoch, self.start)
        self._is_epoch_named = True

    def follow_framework(self, epoch: int) -> None:
        """`sampler.set_epoch`. A loop that has given no batch yet follows it, as with torch's samplers."""
        epoch = whole_number("epoch", epoch)
        moves = self.moves
        if self._loaded is not None and self._has_waiting_loop:
            self._resume_in_lightning(epoch, *self._loaded)
        elif self._steps_since_resume == 1 and not self.delivered_all:
            # With max_steps, Lightning may add one batch to the epoch that it had finished.
            self.move(self.epoch, self.position)
            self._framework_lead = epoch - self.epoch
        else:
            self.set_epoch(max(epoch - self._framework_lead, 0))
        if self.moves != moves:
            self.moved_by_framework = True
        self.warn_if_longer()

    def _resume_in_lightning(self, named: int, epoch: int, position: int) -> None:
        """Lightning loads the state, begins a loop, and only then names an epoch, which may be one too high.

        It counts an epoch that `max_steps` cut short as done, though it goes on with the rest; and it may
        count an empty one before it goes on. So the state decides, and later numbers are relative to this.
        """
        was_left_empty = self._framework_epoch not in (None, named)
        if position == self.length or was_left_empty:
            self.move(epoch + 1, 0)
            self._steps_since_resume = 0
        self._framework_epoch = named
        self._framework_lead = named - self.epoch

    def warn_if_longer(self) -> None:
        if self._told_steps is None or self.given_plan.has_even_epochs:
            return
        steps = self._count_steps()
        if steps > self._told_steps:
            warnings.warn(
                f"Epoch {self.epoch} draws other samples, and has {steps:,} batches where len() gave "
                f"{self._told_steps:,}. Lightning and Trainer ask only once, and leave out the rest. For "
                "equal epochs, take whole datasets: no epoch_size, weights, subsample or resampling.",
                stacklevel=4,
            )

    def begin_loop(self) -> None:
        if self.delivered_all:
            self.move(self.epoch + 1, 0)
        self._refuse_inexact()
        self.position = self.start
        self._has_waiting_loop = True

    def begin_whole_epoch(self) -> None:
        """Begin a loop that starts at the epoch's first step, since its owner skips what was done."""
        if self.delivered_all:
            self.move(self.epoch + 1, 0)
        elif self.position == self.length and not self._is_epoch_named:
            self._refuse_inexact()
            self.move(self.epoch + 1, 0)
        else:
            self.move(self.epoch, 0)

    def _refuse_inexact(self) -> None:
        if self.is_inexact:
            raise UsageError(
                f"The state was saved near the end of epoch {self.epoch} under skip_first_batches, whose "
                "workers hide the exact step. Call loader.set_epoch(epoch), and skip_first_batches if that "
                "epoch is unfinished."
            )

    def note_step(self, reached: int) -> None:
        # The epoch changes only when the loop ends. A state saved at the last step then names the epoch that
        # its owner thinks it is in, and set_epoch() with that one replays nothing.
        self.position = reached
        self.delivered_all = reached == self.length
        self._loaded = None
        if self._steps_since_resume is not None:
            self._steps_since_resume += 1

    def end_loop(self) -> None:
        self.move(self.epoch + 1, 0)
        self._loaded = None


def _prefetched(plan: LoaderPlan, world_size: int) -> frozenset[int]:
    if plan.shuffle != "blocks":
        return frozenset()
    length = len(plan.mix)
    blocks = BlockShuffle(length, plan.block_rows, 0)
    if plan.grouping is None:
        return sources_to_prefetch(plan.mix, blocks.rows_in_use(world_size))
    # A batch by cost draws on every lane, and on a whole window.
    return sources_to_prefetch(plan.mix, min(blocks.rows_in_use(1) + WINDOW, length))
