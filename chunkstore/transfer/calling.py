"""Calls a user's function on samples, and names the sample that it fails for."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from chunkstore.api.dataset import Dataset
from chunkstore.checks import check_choice
from chunkstore.errors import CorruptionError, StorageError, UsageError
from chunkstore.format.rows import Ints
from chunkstore.read.selection import Sample, Selection

BatchFunction = Callable[[list[Sample]], Any]

_NOT_THE_SAMPLES = (StorageError, CorruptionError, MemoryError)
"""Errors of the store or the machine, which are never skipped."""


def check_call(name: str, ds: object, function: object, on_error: object, job: object) -> None:
    """Check the arguments that `map` and `derive` share."""
    if not isinstance(ds, Dataset):
        raise UsageError(f"{name} takes a Dataset from chunkstore.open, not a {type(ds).__name__}.")
    if not callable(function):
        raise UsageError(f"{name} takes a function as its second argument, not {function!r:.60}.")
    check_choice("on_error", on_error, ("raise", "skip"))
    if job is not None and not (isinstance(job, str) and job):
        raise UsageError(f"job must be a name for what the function does, such as 'v2'; not {job!r:.60}.")


class Failures:
    """What becomes of a function's errors."""

    def __init__(self, skips: bool) -> None:
        self.skips = skips
        self.skipped: list[str] = []

    def blame(self, key: str, error: Exception) -> None:
        """Note that the sample is left out, or raise the error, which keeps its type."""
        if isinstance(error, _NOT_THE_SAMPLES):
            raise error
        if not self.skips:
            error.add_note(f"This was raised for sample {key!r}.")
            raise error
        self.skipped.append(f"Sample {key!r} was left out: {type(error).__name__}: {error}")


def call_on_batch(
    function: BatchFunction, view: Selection, positions: Ints, failures: Failures
) -> Iterator[tuple[Ints, Any]]:
    """Yield positions with their results. A batch that fails is tried again, a sample at a time."""
    try:
        results = _call(function, view, positions)
    except _NOT_THE_SAMPLES:
        raise
    except Exception as error:
        keys = view.snapshot.keys(positions)
        if len(keys) == 1:
            failures.blame(keys[0], error)
        elif failures.skips:
            for one in positions[:, None]:
                yield from call_on_batch(function, view, one, failures)
        else:
            error.add_note(f"This was raised for the batch of samples from {keys[0]!r} to {keys[-1]!r}.")
            for key, one in zip(keys, positions[:, None], strict=True):
                if _fails_alike(function, view, one, error):
                    failures.blame(key, error)
            raise
    else:
        yield positions, results


def _call(function: BatchFunction, view: Selection, positions: Ints) -> Any:
    results = function(view.finish(view.read(positions), positions))
    return list(results) if isinstance(results, Iterator) else results


def _fails_alike(function: BatchFunction, view: Selection, positions: Ints, error: Exception) -> bool:
    try:
        _call(function, view, positions)
    except Exception as own:
        return type(own) is type(error)
    return False
