"""Checks of the arguments that import, export and restore share."""

from __future__ import annotations

from concurrent.futures import Executor, ThreadPoolExecutor
from numbers import Integral

from chunkstore.errors import UsageError
from chunkstore.storage.base import Storage


def check_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise UsageError(f"{name} must be one of {', '.join(map(repr, choices))}; not {value!r}.")


def check_seed(seed: object) -> int | None:
    if seed is not None and (isinstance(seed, bool) or not isinstance(seed, Integral)):
        raise UsageError(f"shuffle_seed must be a whole number or None, not {seed!r}.")
    return None if seed is None else int(seed)


def check_shared(storage: Storage, executor: Executor | None) -> None:
    if storage.in_process and executor is not None and not isinstance(executor, ThreadPoolExecutor):
        raise UsageError(
            f"{storage} is in this process's memory, where the executor's workers cannot reach it. "
            "Leave out executor=."
        )
