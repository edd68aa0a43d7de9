"""Following the epochs that a framework names."""

from __future__ import annotations

from typing import Any

from chunkstore.checks import whole_number
from chunkstore.errors import UsageError
from chunkstore.frameworks import lightning
from chunkstore.loading.cursor import Cursor


class FrameworkCursor(Cursor):
    """A cursor that frameworks may also move, through a loader's samplers.

    A framework's count of epochs may begin anew after a resume, or run ahead. So a loaded state decides, and
    the framework's later numbers are relative to it.
    """

    moved_by_framework = False
    is_accelerated = False
    _is_inexact = False
    """Whether the state is one of format 1 that counts batches which workers still held."""
    _is_epoch_named = False
    _framework_epoch: int | None = None
    _framework_lead = 0
    _is_resuming = False
    """Whether Lightning has named an epoch since the state was loaded."""
    _steps_since_resume: int | None = None
    """Counted from Lightning's resume at an epoch's end, until it names another epoch."""

    def load(self, state: dict[str, Any]) -> None:
        super().load(state)
        self._is_inexact = bool(state.get("inexact"))
        self._is_resuming = False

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
        self._is_epoch_named = False
        if self._steps_since_resume is not None:
            self._steps_since_resume += 1

    def begin_loop(self) -> None:
        super().begin_loop()
        if self._is_inexact:
            raise UsageError(
                f"The state was saved near the end of epoch {self.epoch}, at an unknown step. Call "
                "loader.set_epoch(epoch), and skip_first_batches if that epoch is unfinished."
            )

    def follow_framework(self, named: int) -> None:
        """`sampler.set_epoch`. A loop that has given no batch yet follows it, as with torch's samplers."""
        named = whole_number("epoch", named)
        moves = self.moves
        loop = lightning.calling_fit_loop()
        if loop is not None:
            lightning.load_waiting_states(loop)
            self._follow_lightning(named, loop)
        elif self._is_placed_against(named):
            self._framework_lead = named - self.epoch
        else:
            if named - 1 != self._framework_epoch:
                self._framework_lead = 0
            Cursor.set_epoch(self, named - self._framework_lead)
        self._framework_epoch = named
        # Lightning may have loaded our state when it named the epoch to another loader.
        if self.moves != moves or loop is not None:
            self.moved_by_framework = True

    def _is_placed_against(self, named: int) -> bool:
        """Whether this is Fabric's count of its own loops, which ignores a place that the user chose."""
        if self.loaded is None and not self._is_epoch_named:
            return False
        is_next = named - 1 == self._framework_epoch
        return named <= self.epoch or (is_next and (self.loaded is None or self.position < self.length))

    def _follow_lightning(self, named: int, loop: Any) -> None:
        is_next = named - 1 == self._framework_epoch
        if self.loaded is not None:
            # It counts an epoch that `max_steps` cut short as done, though it goes on with the rest; and it
            # may count an empty one before it goes on.
            if lightning.has_ended_epoch(loop) or (self._is_resuming and is_next):
                self.move(self.loaded[0] + 1, 0)
                self._steps_since_resume = 0
            elif self.position == self.length:
                self.move(self.loaded[0] + 1, 0)
            else:
                lightning.make_room(loop, self.count_steps_left)
            self._is_resuming = True
        elif self._steps_since_resume == 1 and not self.delivered_all:
            # With max_steps, Lightning may add one batch to the epoch that it had finished.
            self.move(self.epoch, self.position)
        elif is_next:
            # The shorter of two loaders has several passes in one of Lightning's epochs.
            self.move(max(named - self._framework_lead, self.epoch + (self.position > 0)), 0)
        else:
            Cursor.set_epoch(self, named)
        if self.epoch > self.run.phase.epoch or self.run.phase.format_one_epoch is not None:
            lightning.renew_length(loop)
        self._framework_lead = named - self.epoch

    def begin_whole_epoch(self) -> None:
        """Begin a loop that starts at the epoch's first step, since its owner skips what was done."""
        is_over = self.delivered_all or (self.position == self.length and not self._is_epoch_named)
        if not is_over and self.run.phase.start(self.epoch):
            raise UsageError(
                "The data changed in this epoch, so its batches cannot be counted from the first. Leave out "
                "skip_first_batches: the loader goes on from its state by itself."
            )
        self.move(self.epoch + is_over, 0)


class EpochSetter:
    """Stands as `loader.sampler`, on which Lightning and code for `DistributedSampler` call `set_epoch`."""

    def __init__(self, cursor: FrameworkCursor) -> None:
        self.cursor = cursor
        self.set_epoch = cursor.follow_framework
