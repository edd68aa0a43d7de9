"""Who does a job's tasks, and under which progress bar."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from chunkstore.checks import whole_number
from chunkstore.errors import UsageError
from chunkstore.jobs.tasks import Report, run_tasks
from chunkstore.progress import track
from chunkstore.storage.base import Storage
from chunkstore.threads import usable_cores

Task = TypeVar("Task")
Result = TypeVar("Result")

_CLUSTER_TASKS = 32
"""An executor does not tell its size, so its work is cut into at least this many tasks."""


class Workers:
    """A caller's `workers=`, `executor=` and `progress=`, checked."""

    def __init__(self, workers: int | None, executor: Executor | None, progress: bool | None) -> None:
        if executor is not None and not isinstance(executor, Executor):
            raise UsageError(
                f"executor must be a concurrent.futures.Executor, not {type(executor).__name__}. "
                "For Dask, pass client.get_executor()."
            )
        self.count = usable_cores() if workers is None else whole_number("workers", workers, 1)
        self.executor = executor
        self.progress = progress

    @property
    def least_tasks(self) -> int:
        """How many tasks it takes to keep them busy."""
        return max(self.count, _CLUSTER_TASKS) if self.executor else self.count

    def check_reach(self, storage: Storage) -> None:
        is_elsewhere = self.executor is not None and not isinstance(self.executor, ThreadPoolExecutor)
        if storage.in_process and is_elsewhere:
            raise UsageError(
                f"{storage} is in this process's memory, where the executor's workers cannot reach it. "
                "Leave out executor=."
            )

    def run(
        self,
        label: str,
        function: Callable[[Task, Report], Result],
        tasks: Iterable[Task],
        total: int | None,
        unit: str = "bytes",
        processes: bool = False,
    ) -> Generator[tuple[int, Result], None, None]:
        """Yield each task's index and result, as they finish, under a bar that the tasks' reports advance."""
        with track(label, total, self.progress, unit) as advance:
            yield from run_tasks(function, tasks, self.count, self.executor, processes, advance)

    def map(self, function: Callable[[Any], Any], tasks: Sequence[Any]) -> list[Any]:
        """The results in order, with no bar."""
        results = dict(run_tasks(partial(_quietly, function), tasks, self.count, self.executor))
        return [results[index] for index in range(len(tasks))]


def _quietly(function: Callable[[Any], Any], task: Any, report: Report) -> Any:
    return function(task)
