"""What a loader must ask of Lightning's fit loop, which has no hook to tell it."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from chunkstore.errors import UsageError

_FRAMES_SEARCHED = 4


def calling_fit_loop() -> Any:
    """The loop that is naming an epoch, if the caller's caller is Lightning's."""
    frame: Any = sys._getframe(2)
    for _ in range(_FRAMES_SEARCHED):
        if frame.f_globals.get("__name__", "").endswith(".loops.fit_loop"):
            return frame.f_locals.get("self")
        frame = frame.f_back or frame
    return None


def load_waiting_states(loop: Any) -> None:
    """Give the loaders the checkpoint's states, if Lightning has not.

    It does not if `estimated_stepping_batches` set the loaders up before the checkpoint was read. Nor does it
    between epochs, though the number of an epoch does not tell how far each source of a mix has got.
    """
    states = getattr(loop, "_combined_loader_states_to_load", None)
    if not states:
        return
    loop._combined_loader_states_to_load = []
    # Between epochs, a run may go on with any other loader.
    with suppress(*(() if loop.restarting else (UsageError, RuntimeError))):
        loop._combined_loader._load_state_dicts(states)


def has_ended_epoch(loop: Any) -> bool:
    """Whether a resumed loop has no more to do in the checkpoint's epoch, as under `limit_train_batches`."""
    return not loop.restarting or bool(loop.epoch_loop.batch_progress.is_last_batch)


def make_room(loop: Any, count_steps_left: Callable[[], int]) -> None:
    """Set back the count of the epoch's batches, if it would reach `len` before the rest is given.

    That happens after a resume on more ranks, or once samples that were given have been deleted.
    """
    limit = loop.trainer.limit_train_batches
    if len(loop._combined_loader.flattened) > 1 or not isinstance(limit, float) or limit < 1:
        return
    done = loop.epoch_loop.batch_progress.current
    excess = min(done.ready + count_steps_left() - loop.max_batches, done.ready)
    for name in ("ready", "started", "processed", "completed") if excess > 0 else ():
        setattr(done, name, getattr(done, name) - excess)


def renew_length(loop: Any) -> None:
    """Lightning keeps the `len` of the epoch that it resumed, which a change may have made the shortest."""
    old = loop.max_batches
    with suppress(NotImplementedError, TypeError):
        loop.max_batches = max(old, len(loop._combined_loader))
    if loop.trainer.val_check_batch == old and isinstance(loop.trainer.val_check_interval, float):
        loop.trainer.val_check_batch = loop.max_batches
