"""Stores objects in the background, with a bound on the bytes that are waiting."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from types import TracebackType

from chunkstore.errors import ChunkstoreError
from chunkstore.format.byte_ranges import Buffer
from chunkstore.storage.base import Storage

_MAX_WAITING = 256


class Uploader:
    """A failure is raised by a later call. Leaving the block waits for all, unless it is left by an error."""

    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self.names: list[str] = []
        self._threads, self._budget = (8, 64 << 20) if storage.remote else (3, 48 << 20)
        self._pool: ThreadPoolExecutor | None = None
        self._pending: deque[tuple[Future[None], int]] = deque()
        self._waiting = 0

    def put(self, name: str, parts: Sequence[Buffer]) -> None:
        """The parts must not change afterwards."""
        size = sum(map(len, parts))
        pending = self._pending
        while pending and (
            self._waiting + size > self._budget or len(pending) > _MAX_WAITING or pending[0][0].done()
        ):
            self._finish_one()
        self._pool = self._pool or ThreadPoolExecutor(self._threads, "chunkstore-upload")
        self.names.append(name)
        pending.append((self._pool.submit(self.storage.put_parts, name, parts), size))
        self._waiting += size

    def _finish_one(self) -> None:
        # A failed upload stays at the front, so that no later call can take the work for done.
        future, size = self._pending[0]
        future.result()
        self._pending.popleft()
        self._waiting -= size

    def wait(self) -> None:
        """Return once everything is durable."""
        while self._pending:
            self._finish_one()
        self.stop()

    def stop(self) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)
            self._pool = None

    def discard(self) -> None:
        """Stop, and remove what was stored. What cannot be removed is left for `gc`."""
        self.stop()
        delete_quietly(self.storage, self.names)
        self.names = []

    def __enter__(self) -> Uploader:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        try:
            if error is None:
                self.wait()
        finally:
            self.stop()


def delete_all(storage: Storage, names: Sequence[str]) -> None:
    if not storage.remote:
        for name in names:
            storage.delete(name)
        return
    with ThreadPoolExecutor(16) as pool:
        for start in range(0, len(names), _MAX_WAITING):
            list(pool.map(storage.delete, names[start : start + _MAX_WAITING]))


def delete_quietly(storage: Storage, names: Sequence[str]) -> None:
    with suppress(ChunkstoreError, OSError):
        delete_all(storage, names)
