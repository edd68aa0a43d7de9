"""Following the epochs that a framework names."""

from __future__ import annotations

import warnings
from typing import Any

from chunkstore.checks import whole_number
from chunkstore.errors import UsageError
from chunkstore.loading.cursor import Cursor


class FrameworkCursor(Cursor):
    """A cursor that frameworks may also move, through a loader's samplers."""

    _is_inexact = False
    """Whether the state is a released one that counts batches which workers still held."""
    moved_by_framework = False
    _told_steps: int | None = None
    _is_epoch_named = False
    _has_waiting_loop = False
    _framework_epoch: int | None = None
    _framework_lead = 0
    _steps_since_resume: int | None = None
    """Counted from Lightning's resume at an epoch's end, until it names another epoch."""

    def tell_steps(self) -> int:
        """The steps of the current epoch, for a caller who may take them for those of every epoch."""
        self._told_steps = self.count_steps()
        return self._told_steps

    def load(self, state: dict[str, Any]) -> None:
        super().load(state)
        self._is_inexact = bool(state.get("inexact"))
        self._has_waiting_loop = False
        self._framework_epoch = None
        self._framework_lead = 0

    def move(self, epoch: int, start: int) -> None:
        super().move(epoch, start)
        self._is_inexact = False
        self.moved_by_framework = False
        self._is_epoch_named = False
        self._steps_since_resume = None

    def set_epoch(self, epoch: int) -> None:
        super().set_epoch(epoch)
        self._is_epoch_named = True

    def note_step(self, reached: int) -> None:
        super().note_step(reached)
        if self._steps_since_resume is not None:
            self._steps_since_resume += 1

    def begin_loop(self) -> None:
        super().begin_loop()
        if self._is_inexact:
            raise UsageError(
                f"The state was saved near the end of epoch {self.epoch}, at an unknown step. Call "
                "loader.set_epoch(epoch), and skip_first_batches if that epoch is unfinished."
            )
        self._has_waiting_loop = True

    def follow_framework(self, epoch: int) -> None:
        """`sampler.set_epoch`. A loop that has given no batch yet follows it, as with torch's samplers."""
        epoch = whole_number("epoch", epoch)
        moves = self.moves
        if self.loaded is not None and self._has_waiting_loop:
            self._resume_in_lightning(epoch, *self.loaded)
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
        steps = self.count_steps()
        if steps > self._told_steps:
            warnings.warn(
                f"Epoch {self.epoch} draws other samples, and has {steps:,} batches where len() gave "
                f"{self._told_steps:,}. Lightning and Trainer ask only once, and leave out the rest. For "
                "equal epochs, take whole datasets: no epoch_size, weights, subsample or resampling.",
                stacklevel=4,
            )

    def begin_whole_epoch(self) -> None:
        """Begin a loop that starts at the epoch's first step, since its owner skips what was done."""
        is_over = self.delivered_all or (self.position == self.length and not self._is_epoch_named)
        self.move(self.epoch + is_over, 0)


class EpochSetter:
    """Stands as `loader.sampler`, on which Lightning and code for `DistributedSampler` call `set_epoch`."""

    def __init__(self, cursor: FrameworkCursor) -> None:
        self.cursor = cursor
        self.set_epoch = cursor.follow_framework
