"""Numbered locks in one file, for the threads and processes of a machine. They end with their holder."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from chunkstore.storage import platform

_PATIENCE_SECONDS = 10.0
_open: set[Locks] = set()


class Locks:
    """Where locks cannot be had (a read-only folder, a platform other than Linux), every try succeeds."""

    def __init__(self, path: str) -> None:
        self.descriptor = -1
        with suppress(OSError):
            self.descriptor = os.open(path, os.O_RDWR | os.O_CREAT | platform.BINARY, 0o666)
        _open.add(self)

    def _set(self, locked: bool, number: int, count: int = 1) -> bool:
        if self.descriptor < 0:
            return True
        return platform.set_lock(self.descriptor, locked, number, count)

    def try_lock(self, number: int, count: int = 1) -> bool:
        """Take `count` consecutive locks, if all are free."""
        return self._set(True, number, count)

    def release_all(self) -> None:
        self._set(False, 0, 0)

    def acquire(self, number: int, deadline: float, count: int = 1) -> bool:
        pause = 0.0005
        while not self.try_lock(number, count):
            if time.monotonic() > deadline:
                return False
            time.sleep(pause)
            pause = min(1.5 * pause, 0.01)
        return True

    def wait_for(self, number: int, count: int, deadline: float) -> None:
        if self.acquire(number, deadline, count):
            self._set(False, number, count)

    @contextmanager
    def held(self, number: int) -> Iterator[None]:
        if self.descriptor < 0 or not self.acquire(number, time.monotonic() + _PATIENCE_SECONDS):
            raise TimeoutError("the lock cannot be had")
        try:
            yield
        finally:
            self._set(False, number)

    def close(self) -> None:
        self.release_all()
        self._forget()

    def _forget(self) -> None:
        _open.discard(self)
        descriptor = self.descriptor
        self.descriptor = -1
        if descriptor >= 0:
            os.close(descriptor)


def _after_fork() -> None:
    # A child's copy of a descriptor would keep its locks alive after the parent is killed.
    for locks in list(_open):
        locks._forget()


platform.after_fork(_after_fork)
