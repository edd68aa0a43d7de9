"""Runs coroutines for ordinary code. Each process has one event loop, on a thread of its own."""

from __future__ import annotations

import asyncio
import atexit
import ctypes
import os
import threading
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

from chunkstore.threads import Pool

T = TypeVar("T")
Closer = Callable[[], Awaitable[Any]]

_LOOKUP_THREADS = 8
"""For what the loop cannot do itself, such as looking up a host's address."""


class EventLoop:
    """The loop, and the connections that live on it.

    A forked child must leave its parent's loop untouched, and even unfinalised: closing any part of it
    would act on sockets that the two share. So whatever holds connections is kept alive from here.
    """

    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        self.loop.set_default_executor(Pool(_LOOKUP_THREADS))
        self.shared: dict[str, Any] = {}
        """What the modules above keep for this process. Only the loop's thread uses it."""
        self._pid = os.getpid()
        self._closers: set[Closer] = set()
        threading.Thread(target=self.loop.run_forever, name="chunkstore-http", daemon=True).start()

    def keep(self, closer: Closer) -> None:
        """Call `closer` at exit, or at `release`."""
        self._closers.add(closer)

    def release(self, closer: Closer) -> None:
        """Any thread may call this, and so may a forked child, in which it does nothing."""
        if self._pid == os.getpid():
            asyncio.run_coroutine_threadsafe(self._close([closer]), self.loop)

    async def _close(self, closers: list[Closer]) -> None:
        for closer in closers:
            self._closers.discard(closer)
            with suppress(Exception):
                await closer()

    def leave(self) -> None:
        if self._pid != os.getpid():
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
            return
        with suppress(Exception):
            asyncio.run_coroutine_threadsafe(self._close(list(self._closers)), self.loop).result(1)


_loops: dict[int, EventLoop] = {}
_locks: dict[int, threading.Lock] = {}


def current() -> EventLoop:
    pid = os.getpid()
    if pid not in _loops:
        with _locks.setdefault(pid, threading.Lock()):
            if pid not in _loops:
                _loops[pid] = EventLoop()
    return _loops[pid]


def start(work: Coroutine[Any, Any, T]) -> Future[T]:
    return asyncio.run_coroutine_threadsafe(work, current().loop)


def run(work: Coroutine[Any, Any, T]) -> T:
    future = start(work)
    try:
        return future.result()
    finally:
        future.cancel()


@atexit.register
def _leave_all() -> None:
    for loop in _loops.values():
        loop.leave()
