"""A loader's place in the run of epochs, and the rules by which loops and states move it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from msgspec import structs

from chunkstore.checks import whole_number
from chunkstore.errors import UsageError
from chunkstore.loading.batchers import Mark, Pace, Step
from chunkstore.loading.blocks import BlockShuffle
from chunkstore.loading.changes import resume
from chunkstore.loading.format_one import read_format_one
from chunkstore.loading.plan import LoaderPlan
from chunkstore.loading.prefetch import sources_to_prefetch
from chunkstore.loading.ranks import RankFinder
from chunkstore.loading.recall import EpochRecall
from chunkstore.loading.state import Saved, place_in, read_state, write_state

_MAX_PACES = 256


class Cursor:
    """A loader and its samplers share one. It refers to none of them, so a dropped loader ends at once.

    A "move" is any change of place but a step. A loop that began before the latest move no longer counts.
    """

    def __init__(self, plan: LoaderPlan, ranks: RankFinder) -> None:
        self.ranks = ranks
        self.given_plan = plan
        """The plan, but for what depends on the rank and on a loaded state."""
        self.run = plan.run
        self.epoch = 0
        self.start = 0
        """The position at which a loop begins."""
        self.position = 0
        self.moves = 0
        self.delivered_all = False
        self.padded = False
        self.loaded: tuple[int, int] | None = None
        """The place in a loaded state, until a batch is delivered."""
        self._is_length_told = False
        self._plan: LoaderPlan | None = None
        self._saved: Saved | None = None
        """The loaded state, unless the cursor has gone back before it."""
        self._mark: Callable[[], Mark] | None = None
        """That of the latest step."""
        self._marks: dict[int, Callable[[], Mark]] = {}
        """Those of steps that are planned but not delivered, by the position that they reach."""

    @property
    def length(self) -> int:
        return self.run.phase.stop(self.epoch)

    def plan(self) -> LoaderPlan:
        """The plan for the rank that this process has now."""
        rank, world_size = self.ranks.find()
        batcher = replace(self.given_plan.batcher, rank=rank, world_size=world_size)
        if self._plan is None or (self._plan.batcher, self._plan.run) != (batcher, self.run):
            plan = replace(self.given_plan, batcher=batcher, run=self.run)
            if self.run.shuffle == "blocks":
                in_use = batcher.rows_in_use(BlockShuffle(len(self.run.mix), self.run.phase.block_rows, 0))
                plan = replace(plan, prefetched=sources_to_prefetch(self.run.mix, in_use))
            self._plan = plan
        return self._plan

    def count_steps(self) -> int:
        self._is_length_told = True
        return self.plan().batcher.count_steps(self.run, self.epoch)

    def count_steps_left(self) -> int:
        """Those from `start` on."""
        batcher = self.plan().batcher
        if batcher.regroups:
            return sum(1 for _ in self.steps())
        whole, rest = divmod(self.length - self.start, batcher.batch_size * batcher.world_size)
        return whole + bool(rest and not batcher.drop_last)

    def steps(self) -> Iterator[Step]:
        """Those from `start` on. Their marks stay here, since a step may be sent to a worker."""
        saved = self._saved_here(self.start)
        batcher = replace(self.plan().batcher, is_length_told=self._is_length_told)
        steps = batcher.steps(self.run, self.epoch, self.start, saved.mark if saved else None)
        marks = self._marks

        def unmarked(step: Step) -> Step:
            if step.mark is not None:
                marks[step.reached] = step.mark
            return step._replace(mark=None)

        return map(unmarked, steps) if self.given_plan.batcher.regroups else steps

    def recall(self, epoch: int | None) -> EpochRecall:
        epoch = self.epoch if epoch is None else whole_number("epoch", epoch)
        if self._saved and epoch <= self._saved.edited_in:
            raise UsageError(
                f"The field of cost or bucket_by has been edited since epoch {epoch} began, so its batches "
                "cannot be planned again. Ask a loader on the version of that time, with a state from then."
            )
        return EpochRecall(self.run, self.plan().batcher, self._paces(), epoch)

    def state(self) -> dict[str, Any]:
        run, epoch, position = self.run, self.epoch, self.position
        mark, batches = None, 0
        if self._mark is not None:
            mark = self._mark()
            batches = mark.batches
        elif loaded := self._saved_here(position):
            mark, batches = loaded.mark, loaded.batches
        owed = self.given_plan.batcher.owed(position, mark)
        if position in (run.phase.start(epoch), self.length):
            mark, owed = None, (position, np.empty(0, np.int64))
        pairs = zip(run.phase.sources, run.stocks, strict=True)
        sources = tuple(structs.replace(source, holding=stock.holding) for source, stock in pairs)
        phases = (*run.phases[:-1], structs.replace(run.phase, sources=sources))
        places = run.places(epoch, *owed) if owed else None
        fields = [stock.identity["fields"] for stock in run.stocks]
        saved = Saved(epoch, position, phases, places, fields, run.resting, self._paces(), mark, batches)
        edited_in = self._saved.edited_in if self._saved else -1
        stamp = self.given_plan.batcher.stamp()
        return write_state(run, structs.replace(saved, stamp=stamp, edited_in=edited_in))

    def load(self, state: dict[str, Any]) -> None:
        place = place_in(state)
        fresh = self.given_plan.run
        saved = read_format_one(state, fresh) if state["format"] == 1 else read_state(state)
        run, has_changed = resume(fresh, saved, state)
        if not has_changed and saved.stamp not in (None, self.given_plan.batcher.stamp()):
            saved = _after_an_edit(saved)
        self.run = run
        self._saved = structs.replace(saved, mark=None) if has_changed else saved
        self.move(*place)
        self.loaded = place

    def move(self, epoch: int, start: int) -> None:
        if (epoch, start) < (self.run.phase.epoch, self.run.phase.position):
            # What came before the latest change cannot be given again, so this is a run with no past.
            self.run = self.given_plan.run
        if self._saved and (epoch, start) < (self._saved.epoch, self._saved.position):
            self._saved = None
        self.epoch = epoch
        self.start = start
        self.position = start
        self.moves += 1
        self.delivered_all = False
        self._mark = None
        self._marks = {}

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
        self._mark = None

    def note_step(self, reached: int) -> None:
        # The epoch changes only when the loop ends. A state saved at the last step then names the epoch that
        # its owner thinks it is in, and set_epoch() with that one replays nothing.
        self.position = reached
        self.delivered_all = reached == self.length
        self.loaded = None
        self._mark = self._marks.pop(reached, None)

    def end_loop(self) -> None:
        self.move(self.epoch + 1, 0)
        self.loaded = None

    def _saved_here(self, position: int) -> Saved | None:
        saved = self._saved
        return saved if saved and (saved.epoch, saved.position) == (self.epoch, position) else None

    def _paces(self) -> tuple[Pace, ...]:
        """Those of the loaded state, and this loader's if it is another."""
        saved, batcher = self._saved, self.given_plan.batcher
        paces = saved.paces if saved else ()
        with suppress(UsageError):
            size = (batcher.units, self.ranks.find()[1])
            paces = paces or (Pace(0, 0, *size),)
            if saved is None:
                return paces
            pace = Pace(saved.epoch, saved.batches if batcher.regroups else saved.position, *size)
            paces = tuple(own for own in paces if (own.epoch, own.start) < (pace.epoch, pace.start))
            if paces and (paces[-1].batch_size, paces[-1].world_size) == size:
                gone = pace.start - (paces[-1].start if paces[-1].epoch == pace.epoch else 0)
                if gone % (size[0] * size[1]) == 0:
                    return paces
            paces = (*paces, pace)[-_MAX_PACES:]
        return paces


def _after_an_edit(saved: Saved) -> Saved:
    """A state whose costs or buckets may be others now. Only its mark tells what the epoch has given."""
    phase = saved.phases[-1]
    if saved.mark is None and saved.position not in (phase.start(saved.epoch), phase.stop(saved.epoch)):
        raise UsageError(
            "The field of cost or bucket_by has been edited, and the state knows its place only by the old "
            "values. allow_changes would not do. Finish the epoch on the version of that time, or give up "
            "the position and call set_epoch()."
        )
    return structs.replace(saved, edited_in=saved.epoch - (saved.position == 0))
