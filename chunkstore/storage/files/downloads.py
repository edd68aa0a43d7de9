"""Reads a remote file from front to back, ahead of its reader. A broken download goes on from its offset."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Mapping
from concurrent.futures import Future

from chunkstore.errors import StorageError
from chunkstore.storage import web
from chunkstore.storage.base import Stat
from chunkstore.storage.retries import Transient

_PIECE = 8 << 20
_PIECES_AHEAD = 4
_STREAMED_AHEAD = 32


class Download:
    """Several ranges at once where the server gives ranges, and else one stream."""

    def __init__(self, site: web.Site, name: str, stat: Stat) -> None:
        self._site, self._name, self._stat = site, name, stat
        self._rest, self._asked, self._ended = memoryview(b""), 0, False
        self._pending: deque[Future] = deque()
        self._queue: asyncio.Queue[bytes | Exception] | None = None
        if not (stat.ranges and stat.size is not None):
            self._queue = asyncio.Queue(_STREAMED_AHEAD)
            self._pending.append(web.start(self._pump(self._queue)))

    def readinto(self, buffer: memoryview, /) -> int:
        if not self._rest and not self._ended:
            self._rest = memoryview(self._next())
            self._ended = not self._rest
        count = min(len(buffer), len(self._rest))
        buffer[:count], self._rest = self._rest[:count], self._rest[count:]
        return count

    def close(self) -> None:
        for future in self._pending:
            future.cancel()

    def _next(self) -> bytes:
        if self._queue:
            if isinstance(piece := web.run(self._queue.get()), Exception):
                raise piece
            return piece
        size = self._stat.size or 0
        while len(self._pending) < _PIECES_AHEAD and self._asked < size:
            start, self._asked = self._asked, min(self._asked + _PIECE, size)
            self._site.url_of(self._name)
            self._pending.append(web.start(self._piece(start, self._asked)))
        return self._pending.popleft().result() if self._pending else b""

    def _check_unchanged(self, headers: Mapping[str, str], whole: bool = True) -> None:
        if not whole or (self._stat.stamp and web.stamp_of(headers) not in ("", self._stat.stamp)):
            raise StorageError(
                f"A file of {self._site.policy.place} changed while it was being read. Run it again."
            )

    async def _piece(self, start: int, end: int) -> bytes:
        data, headers = await self._site.retrying(self._site.read_once, self._name, start, end)
        self._check_unchanged(headers, len(data) == end - start)
        return data

    async def _pump(self, queue: asyncio.Queue[bytes | Exception]) -> None:
        offset = 0

        async def attempt() -> bool:
            nonlocal offset
            began = offset
            try:
                async with self._site.get(self._name, offset, None) as reply:
                    if reply.status == 416:
                        return True
                    self._check_unchanged(reply.headers)
                    at = web.sent_range(reply)[0] if reply.status == 206 else 0
                    if at > offset:
                        raise Transient("it sent other bytes than were asked for")
                    while piece := await reply.content.readany():
                        if at + len(piece) > offset:
                            await queue.put(piece[offset - at :])
                            offset = at + len(piece)
                        at += len(piece)
                    return True
            except Transient:
                # Progress earns a fresh deadline.
                if offset == began:
                    raise
                return False

        try:
            while not await self._site.retrying(attempt):
                pass
            await queue.put(b"")
        except Exception as error:
            await queue.put(error)
