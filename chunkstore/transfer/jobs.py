"""How a long job runs its tasks."""

from __future__ import annotations

from concurrent.futures import Executor, ThreadPoolExecutor

from chunkstore.errors import UsageError
from chunkstore.storage.base import Storage


def check_shared(storage: Storage, executor: Executor | None) -> None:
    if storage.in_process and executor is not None and not isinstance(executor, ThreadPoolExecutor):
        raise UsageError(
            f"{storage} is in this process's memory, where the executor's workers cannot reach it. "
            "Leave out executor=."
        )
