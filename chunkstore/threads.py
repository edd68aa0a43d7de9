"""Threads that are only an aid: where Python refuses them, the same work runs in the caller's own."""

from __future__ import annotations

import math
import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from typing import Any, Generic, TypeVar, cast

T = TypeVar("T")
R = TypeVar("R")


def usable_cores() -> int:
    """The cores that this process may use, within its affinity mask and its container's quota."""
    cores = os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = len(os.sched_getaffinity(0))
    with suppress(OSError, ValueError), open("/sys/fs/cgroup/cpu.max") as file:
        quota, period = map(int, file.read().split())
        cores = min(cores, math.ceil(quota / period))
    return max(cores, 1)


class Pool(ThreadPoolExecutor):
    """A thread pool that runs a call inline when it cannot have a thread, as after the main one has ended."""

    def __init__(self, threads: int) -> None:
        super().__init__(threads, "chunkstore")

    def submit(self, function: Callable[..., R], /, *arguments: Any, **options: Any) -> Future[R]:
        turn = threading.Lock()

        def once() -> Any:
            return function(*arguments, **options) if turn.acquire(blocking=False) else None

        try:
            return super().submit(once)
        except RuntimeError:
            # The call may be in the pool's queue all the same.
            turn.acquire(blocking=False)
        future: Future[R] = Future()
        try:
            future.set_result(function(*arguments, **options))
        except Exception as error:
            future.set_exception(error)
        return future


def ordered_map(
    function: Callable[[T], R], items: Iterable[T], threads: int, ahead: int | None = None
) -> Generator[R, None, None]:
    """`map`, with a bounded number of calls under way in threads.

    Closing it cancels the calls that have not begun, and does not wait for the others. A forked child that
    goes on with it does so without threads, and may call the function again for an item.

    Args:
        function: What to call with each item.
        items: They are taken in the caller's thread, as there is room for them.
        threads: How many calls run at once. With 0, each runs in the caller's thread when its turn comes.
        ahead: How many may be under way, or finished and waiting. By default, four for each thread.
    """
    items = iter(items)
    taken: deque[T] = deque()
    if threads:
        owner = os.getpid()
        pool = Pool(threads)
        pending: deque[Future[R]] = deque()
        try:
            while os.getpid() == owner:
                for item in islice(items, (ahead or 4 * threads) - len(pending)):
                    taken.append(item)
                    pending.append(pool.submit(function, item))
                if not pending:
                    return
                taken.popleft()
                yield pending.popleft().result()
        finally:
            # A child may have copied the pool's locks while they were held.
            if os.getpid() == owner:
                pool.shutdown(wait=False, cancel_futures=True)
    yield from map(function, taken)
    yield from map(function, items)


class lazy_property(Generic[T]):
    """`functools.cached_property` with no lock, which a fork could copy while another thread holds it.

    Threads that race may each compute the value. All of them get the one that was stored first.
    """

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute = compute

    def __get__(self, instance: Any, owner: type | None = None) -> T:
        if instance is None:
            return cast(T, self)
        value: T = vars(instance).setdefault(self._compute.__name__, self._compute(instance))
        return value
