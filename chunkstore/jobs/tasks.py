"""Runs independent tasks on threads, processes or the caller's executor, with live progress."""

from __future__ import annotations

import concurrent.futures as futures
import mmap
import os
import pickle
import queue
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Generator, Iterable
from contextlib import ExitStack, suppress
from itertools import chain, islice
from typing import Any, NamedTuple, TypeVar

from chunkstore.errors import ChunkstoreError, UsageError
from chunkstore.storage.confidential import dumps_for_worker
from chunkstore.threads import Pool

Task = TypeVar("Task")
Result = TypeVar("Result")
Report = Callable[[int], None]

_POLL_SECONDS = 0.1
_GRACE_SECONDS = 3.0
"""How long a stopped process may take to tidy up before it is killed."""
_EXECUTOR_SLOTS = 4096
"""How many tasks the caller's executor is given at a time."""
_MAX_PROCESSES = 60 if sys.platform == "win32" else sys.maxsize
"""Windows can wait for only so many at once."""


def run_tasks(
    function: Callable[[Task, Report], Result],
    tasks: Iterable[Task],
    workers: int = 1,
    executor: futures.Executor | None = None,
    processes: bool = False,
    advance: Report = lambda amount: None,
) -> Generator[tuple[int, Result], None, None]:
    """Yield `(index, function(task, report))` for each task, as they finish. Tasks are taken in order.

    Amounts given to `report` reach `advance` in the calling thread: live from local workers, and when
    the task ends from a remote one. After an error, Ctrl-C or `close()`, no task starts, and `report`
    raises in the local ones that still run, so that they unwind. With `processes`, this process is one
    of the workers, which hides the time that the others take to start.
    """
    rest = iter(tasks)
    firsts = list(islice(rest, _EXECUTOR_SLOTS if executor else workers))
    count = len(firsts)
    tasks = chain(firsts, rest)
    if executor is None and count <= 1:
        for index, task in enumerate(tasks):
            yield index, function(task, advance)
        return
    if not count:
        return
    with ExitStack() as stack:
        if executor is not None:
            slots = [executor] * count
            tally = _Tally(len(slots))
        elif processes and _can_start_processes(function, firsts[0]):
            count = min(count, _MAX_PROCESSES)
            tally = _shared_tally(count, stack)
            thread = stack.enter_context(Pool(1))
            slots = [thread] + [_process_pool(count - 1, stack)] * (count - 1)
        else:
            tally = _Tally(count)
            slots = [stack.enter_context(Pool(count))] * count
        yield from _dispatch(function, tasks, slots, tally, advance)


def _dispatch(
    function: Callable[[Task, Report], Result],
    tasks: Iterable[Task],
    slots: list[futures.Executor],
    tally: _Tally,
    advance: Report,
) -> Generator[tuple[int, Result], None, None]:
    """Keep one task in each slot until all are done."""
    waiting = enumerate(tasks)
    running: dict[futures.Future[Any], tuple[int, int]] = {}
    finished: queue.SimpleQueue[futures.Future[Any]] = queue.SimpleQueue()
    shown = [0] * len(slots)

    def fill(slot: int) -> None:
        entry = next(waiting, None)
        if entry is None:
            return
        index, task = entry
        tally.amounts[slot] = 0
        shown[slot] = 0
        future = slots[slot].submit(_Call(function, task, tally, slot).run)
        running[future] = index, slot
        future.add_done_callback(finished.put)

    def show(slot: int, amount: int) -> None:
        if amount != shown[slot]:
            advance(amount - shown[slot])
            shown[slot] = amount

    try:
        for slot in range(len(slots)):
            fill(slot)
        while running:
            try:
                future = finished.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                for _, slot in running.values():
                    show(slot, tally.amounts[slot])
                continue
            index, slot = running.pop(future)
            result, amount = future.result()
            if isinstance(result, _Failure):
                result.raise_here()
            show(slot, amount)
            fill(slot)
            yield index, result
    except futures.BrokenExecutor as error:
        raise ChunkstoreError(
            "A worker process died, perhaps for lack of memory. Run the same call again to go on from "
            f"there, with fewer workers if it happens again. The pool said: {error}"
        ) from error
    finally:
        tally.stop()
        futures.wait([future for future in running if not future.cancel()], _GRACE_SECONDS)


class _Stopped(BaseException):
    """Unwinds a task that is no longer wanted. Handlers for bad input do not catch it."""


class _Tally:
    """The amount done in each slot, and a stop flag. Processes share it through a mapped file.

    Without a file, a pickled copy is on its own: it counts for its task, and is never told to stop.
    """

    def __init__(self, slots: int, path: str | None = None) -> None:
        self._arguments = slots, path
        size = 8 * (slots + 1)
        self.amounts = memoryview(bytearray(size)).cast("q")
        if path is None:
            return
        with open(path, "a+b") as file:
            if os.path.getsize(path) == 0:
                # Real blocks, since a write to a hole on a full disk would be a SIGBUS.
                file.write(bytes(size))
                file.flush()
            self.amounts = memoryview(mmap.mmap(file.fileno(), size)).cast("q")

    def __reduce__(self) -> tuple[Any, ...]:
        return _Tally, self._arguments

    def add(self, slot: int, amount: int) -> None:
        if self.amounts[-1]:
            raise _Stopped
        self.amounts[slot] += amount

    def stop(self) -> None:
        self.amounts[-1] = 1

    def unmap(self) -> None:
        self.amounts = memoryview(bytearray(self.amounts)).cast("q")


def _shared_tally(slots: int, stack: ExitStack) -> _Tally:
    """Windows lets nobody else open a `NamedTemporaryFile`, and deletes no file that is still mapped."""
    folder = stack.enter_context(
        tempfile.TemporaryDirectory(prefix="chunkstore-", ignore_cleanup_errors=True)
    )
    path = os.path.join(folder, "tally")
    tally = _Tally(slots, path)
    stack.callback(tally.unmap)
    return tally


class _Failure(NamedTuple):
    """An error on its way from another process. Many lose their notes in a pickle, and some do not load."""

    error: Exception
    notes: list[str]
    trace: str

    @classmethod
    def of(cls, error: Exception) -> _Failure:
        sent: Exception = ChunkstoreError(f"{type(error).__name__}: {error}")
        with suppress(Exception):
            loaded = pickle.loads(dumps_for_worker(error))
            if (type(loaded), str(loaded)) == (type(error), str(error)):
                sent = loaded
        return cls(sent, getattr(error, "__notes__", []), "".join(traceback.format_exception(error)))

    def raise_here(self) -> None:
        if self.notes:
            self.error.__notes__ = self.notes
        raise self.error from ChunkstoreError(f"In a worker:\n{self.trace}")


class _Call:
    """One task, closed up so that Dask neither looks inside it nor answers it with an earlier result."""

    def __init__(self, function: Callable[[Any, Report], Any], task: Any, tally: _Tally, slot: int) -> None:
        self.function = function
        self.task = task
        self.tally = tally
        self.slot = slot
        self.nonce = os.urandom(16)
        self.is_sent = False

    def __reduce__(self) -> tuple[Any, ...]:
        # An executor's own pickler would leave out the credentials that the task needs.
        rest = self.tally, self.slot, self.nonce
        try:
            data = dumps_for_worker((self.function, self.task, *rest))
        except (pickle.PicklingError, TypeError) as error:
            # Raised from here, it would be buried under the executor's own complaints.
            data = dumps_for_worker((_refuse_to_travel, str(error), *rest))
        return _Call._load, (data,)

    @staticmethod
    def _load(data: bytes) -> _Call:
        *arguments, nonce = pickle.loads(data)
        call = _Call(*arguments)
        call.nonce = nonce
        call.is_sent = True
        return call

    def run(self) -> tuple[Any, int]:
        try:
            result = self.function(self.task, lambda amount: self.tally.add(self.slot, int(amount)))
        except Exception as error:
            if not self.is_sent:
                raise
            result = _Failure.of(error)
        return result, self.tally.amounts[self.slot]


def _refuse_to_travel(cause: str, report: Report) -> None:
    raise UsageError(
        f"The work cannot be sent to another process: {cause}. Let the function make such an object at its "
        "first call, or leave out executor=."
    )


def _can_start_processes(*cargo: object) -> bool:
    """A daemon (a data loader's worker, say) may have no children, and a user's object may not pickle."""
    import multiprocessing

    if (
        multiprocessing.current_process().daemon
        or not sys.executable
        or not threading.main_thread().is_alive()
    ):
        return False
    try:
        dumps_for_worker(cargo)
    except Exception:
        return False
    return True


def _process_pool(count: int, stack: ExitStack) -> futures.Executor:
    # loky needs no `__main__` guard, and does not fork a parent that has threads.
    from loky import ProcessPoolExecutor

    pool = ProcessPoolExecutor(
        count, initializer=_follow_parent, initargs=(os.getpid(),), env={"OPENBLAS_NUM_THREADS": "1"}
    )
    stack.callback(pool.shutdown, kill_workers=True)
    return pool


def _follow_parent(parent: int) -> None:
    """Leave Ctrl-C to the parent, and do not outlive it: an orphan would go on writing."""
    import multiprocessing

    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def watch() -> None:
        if sys.platform == "win32":
            # There an orphan keeps its parent's id, but it has a handle to wait on.
            multiprocessing.parent_process().join()
        else:
            while os.getppid() == parent:
                time.sleep(_POLL_SECONDS)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
