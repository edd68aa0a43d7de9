"""Stores objects in the background, with a bound on the bytes that are waiting."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future

from chunkstore.format.byte_ranges import Buffer
from chunkstore.storage.base import Storage, requests_at_once
from chunkstore.threads import Pool, ordered_map

_MAX_WAITING = 256


class Uploader:
    """Lists in `names` each object before its upload starts, and never deletes one.

    A failure is raised by a later call.
    """

    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self.names: list[str] = []
        self._threads = 8 if storage.remote else 3
        self._budget = 64 << 20 if storage.remote else 48 << 20
        self._pool: Pool | None = None
        self._pending: deque[tuple[Future[None], int]] = deque()
        self._waiting = 0

    def put(self, name: str, parts: Sequence[Buffer]) -> None:
        """The parts must not change afterwards."""
        size = sum(map(len, parts))
        while self._pending and self._must_wait(size):
            self._finish_one()
        if self._pool is None:
            self._pool = Pool(self._threads)
        if self.storage.remote:
            # A request takes one body. Joining here frees the parts, and the larger buffers that they view.
            parts = [b"".join(parts)]
        self.expect(name)
        future = self._pool.submit(self.storage.put_parts, name, parts)
        self._pending.append((future, size))
        self._waiting += size

    def expect(self, name: str) -> None:
        """List an object that the caller, or a worker of its own, stores and waits for."""
        self.names.append(name)

    def _must_wait(self, size: int) -> bool:
        oldest, _ = self._pending[0]
        return oldest.done() or self._waiting + size > self._budget or len(self._pending) > _MAX_WAITING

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
        """Return once no upload is under way. Those that have not started never will."""
        if self._pool:
            self._pool.shutdown(cancel_futures=True)
            self._pool = None


def delete_all(storage: Storage, names: Sequence[str]) -> None:
    """Only a `Transaction` and `gc` know what may be deleted."""
    for _ in ordered_map(storage.delete, names, requests_at_once(storage)):
        pass
