"""Reads a remote file from front to back, ahead of its reader. A broken download goes on from its offset."""

from __future__ import annotations

import asyncio
from abc import ABC, abstractmethod
from collections import deque
from concurrent.futures import Future

import xxhash

from chunkstore.errors import StorageError
from chunkstore.storage import event_loop
from chunkstore.storage.base import Reader, Stat
from chunkstore.storage.retries import Transient
from chunkstore.storage.web import Reply, Site

_PIECE = 8 << 20
_PIECES_AHEAD = 4
_STREAMED_AHEAD = 32


def download(site: Site, name: str, stat: Stat | None) -> Reader:
    stat = stat or site.stat(name)
    if stat.ranges and stat.size is not None:
        return _RangeDownload(site, name, stat)
    return _StreamDownload(site, name, stat)


class _Download(ABC):
    def __init__(self, site: Site, name: str, stat: Stat) -> None:
        self._site = site
        self._name = name
        self._stat = stat
        self._pending: deque[Future] = deque()
        self._rest = memoryview(b"")
        self._ended = False

    @abstractmethod
    def _next_piece(self) -> bytes:
        """Gives nothing at the end."""

    def readinto(self, buffer: memoryview, /) -> int:
        if not self._rest and not self._ended:
            self._rest = memoryview(self._next_piece())
            self._ended = not self._rest
        count = min(len(buffer), len(self._rest))
        buffer[:count] = self._rest[:count]
        self._rest = self._rest[count:]
        return count

    def close(self) -> None:
        for future in self._pending:
            future.cancel()

    def _check_stamp(self, reply: Reply) -> None:
        if self._stat.stamp and reply.stamp() not in ("", self._stat.stamp.strip('"')):
            raise self._changed()

    def _changed(self) -> StorageError:
        return StorageError(
            f"A file of {self._site.policy.place} changed while it was being read. Run it again."
        )


class _RangeDownload(_Download):
    """Several ranges at once."""

    _asked = 0

    def _next_piece(self) -> bytes:
        size = self._stat.size or 0
        while len(self._pending) < _PIECES_AHEAD and self._asked < size:
            start = self._asked
            self._asked = min(start + _PIECE, size)
            self._pending.append(event_loop.start(self._fetch(start, self._asked)))
        if not self._pending:
            return b""
        return self._pending.popleft().result()

    def read_at(self, start: int, end: int) -> bytes:
        return event_loop.run(self._fetch(start, end))

    async def _fetch(self, start: int, end: int) -> bytes:
        data, reply = await self._site.policy.run(self._site.read_once, self._name, start, end)
        self._check_stamp(reply)
        if len(data) != end - start or reply.whole_size() not in (None, self._stat.size):
            raise self._changed()
        return data


class _StreamDownload(_Download):
    """One stream, for a server that gives no ranges or no size.

    Such a server may make the file anew for each request. So what it sends twice must be the same twice.
    """

    def __init__(self, site: Site, name: str, stat: Stat) -> None:
        super().__init__(site, name, stat)
        self._offset = 0
        self._size = stat.size
        self._digest = xxhash.xxh3_64()
        self._queue: asyncio.Queue[bytes | Exception] = asyncio.Queue(_STREAMED_AHEAD)
        self._pending.append(event_loop.start(self._pump()))

    def _next_piece(self) -> bytes:
        piece = event_loop.run(self._queue.get())
        if isinstance(piece, Exception):
            raise piece
        return piece

    async def _pump(self) -> None:
        try:
            finished = False
            while not finished:
                finished = await self._site.policy.run(self._attempt)
            await self._queue.put(b"")
        except Exception as error:
            await self._queue.put(error)

    async def _attempt(self) -> bool:
        """Whether it reached the end. A try that breaks after some progress earns a fresh deadline."""
        began = self._offset
        try:
            async with self._site.get(self._name, began, None) as reply:
                if reply.status != 416:
                    await self._pass_on(reply)
                elif self._size not in (None, began):
                    raise self._changed()
        except Transient:
            if self._offset == began:
                raise
            return False
        return True

    async def _pass_on(self, reply: Reply) -> None:
        """Queue what the reply holds beyond what was queued before."""
        self._check_stamp(reply)
        self._note_size(reply)
        start = 0
        if reply.status == 206:
            start, _, _ = reply.sent_range()
        if start == self._offset:
            piece = await reply.read_some()
        elif start == 0:
            piece = await self._skip_repeat(reply)
        else:
            raise Transient("it sent other bytes than were asked for")
        while piece:
            await self._queue.put(piece)
            self._digest.update(piece)
            self._offset += len(piece)
            piece = await reply.read_some()
        if self._size is not None and self._offset < self._size:
            raise Transient("its answer was not whole")

    def _note_size(self, reply: Reply) -> None:
        size = reply.whole_size()
        if size is None:
            return
        if self._offset and self._size not in (None, size):
            raise self._changed()
        self._size = size

    async def _skip_repeat(self, reply: Reply) -> bytes:
        """Read past what was queued before, and return the first piece after it."""
        digest = xxhash.xxh3_64()
        left = self._offset
        rest = b""
        while left:
            piece = await reply.read_some()
            if not piece:
                raise Transient("its answer was not whole")
            repeated = piece[:left]
            rest = piece[left:]
            digest.update(repeated)
            left -= len(repeated)
        if digest.digest() != self._digest.digest():
            raise self._changed()
        return rest or await reply.read_some()
