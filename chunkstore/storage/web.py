"""Reading objects with GET, many at once: what S3 and web servers have in common."""

from __future__ import annotations

import asyncio
import os
import re
import ssl
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, contextmanager, suppress
from functools import lru_cache
from typing import NamedTuple

import aiohttp
from yarl import URL

from chunkstore.errors import StorageError, UsageError
from chunkstore.format.byte_ranges import Range
from chunkstore.storage import event_loop, platform
from chunkstore.storage.base import Stat
from chunkstore.storage.retries import Policy, Refusal, Transient, Unreachable, refusal
from chunkstore.storage.urls import redact

IN_FLIGHT = 128
CONNECT_SECONDS = 5
READ_SECONDS = 30
ANSWERED = (200, 206, 416)
"""The whole object, a part of it, or word that the range starts past its end."""

_STARTED_AT_ONCE = 4
_CONTENT_RANGE = re.compile(r"bytes (\d+)-(\d+)/(\d+|\*)")


class Reply(NamedTuple):
    """An answer whose status is one of `ANSWERED`. `headers` knows lower-case names."""

    status: int
    headers: Mapping[str, str]
    read_all: Callable[[], Awaitable[bytes]]
    read_some: Callable[[], Awaitable[bytes]]
    """Gives nothing at the end."""

    @classmethod
    def of(cls, response: aiohttp.ClientResponse) -> Reply:
        return cls(response.status, response.headers, response.read, response.content.readany)

    @classmethod
    def holding(cls, status: int, headers: Mapping[str, str], body: bytes) -> Reply:
        """An answer whose body has been read already."""
        pieces = [body]

        async def read() -> bytes:
            return pieces.pop() if pieces else b""

        return cls(status, headers, read, read)

    def sent_range(self) -> tuple[int, int, int | None]:
        """The start and the end of a partial answer, and the size of the whole object if it is told."""
        match = _CONTENT_RANGE.fullmatch(self.headers.get("content-range", ""))
        if match is None:
            raise Transient("it sent a part without saying which")
        size = None if match[3] == "*" else int(match[3])
        return int(match[1]), int(match[2]) + 1, size

    def whole_size(self) -> int | None:
        """The size of the object, if a 200 or a 206 tells it."""
        if self.status == 206:
            _, _, size = self.sent_range()
            return size
        length = self.headers.get("content-length")
        return int(length) if length else None

    def stamp(self) -> str:
        return self.headers.get("etag", "").strip('"') or self.headers.get("last-modified", "")


def range_header(start: int, end: int | None) -> dict[str, str]:
    if end is not None:
        return {"Range": f"bytes={start}-{end - 1}"}
    if start:
        return {"Range": f"bytes={start}-"}
    return {}


def connection_limit() -> int:
    files = platform.open_files_limit()
    if files is None:
        return IN_FLIGHT
    # There are two pools, ours and that of s3fs, and the program needs files too.
    return max(min(IN_FLIGHT, files // 6), 4)


def session() -> aiohttp.ClientSession:
    """This process's session. Call it on the event loop."""
    loop = event_loop.current()
    if "session" not in loop.shared:
        loop.shared["session"] = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=connection_limit()),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=CONNECT_SECONDS, sock_read=READ_SECONDS),
            auto_decompress=False,
            cookie_jar=aiohttp.DummyCookieJar(),
            headers={"Accept-Encoding": "identity"},
            read_bufsize=1 << 20,
            requote_redirect_url=False,
        )
        loop.keep(loop.shared["session"].close)
    return loop.shared["session"]


@lru_cache(maxsize=8)
def tls_context(authorities: str) -> ssl.SSLContext:
    """A context that trusts the certificates in a file or a folder."""
    try:
        if os.path.isdir(authorities):
            return ssl.create_default_context(capath=authorities)
        return ssl.create_default_context(cafile=authorities)
    except OSError as error:
        raise UsageError(f"Cannot load certificates from {authorities}: {error}. Check the path.") from None


def failed_handshake(server: str) -> Unreachable:
    return Unreachable(f"{server} fails the TLS handshake, as a server of plain http:// would")


def redirect_refusal(status: int, place: str, location: str) -> Refusal:
    return refusal(
        status,
        f"The request for {place} is redirected to {redact(location).partition('?')[0]}, and credentials "
        "follow no redirect. If that server is the store, give it as the endpoint.",
    )


@contextmanager
def translated(url: URL, how_to_trust: str) -> Iterator[None]:
    """Replaces aiohttp's errors, whose own messages hold the URL, which may be signed.

    `how_to_trust` ends the advice for a certificate that is not accepted.
    """
    try:
        yield
    except aiohttp.ClientConnectorSSLError:
        raise failed_handshake(f"{url.host}:{url.port}") from None
    except aiohttp.ClientHttpProxyError as error:
        raise Unreachable(f"the proxy answered {error.status}") from None
    except aiohttp.ClientSSLError as error:
        raise StorageError(
            f"The certificate of {url.host} was not accepted ({type(error).__name__}). "
            f"Name its authority's file {how_to_trust}."
        ) from None
    except aiohttp.ClientConnectorError as error:
        raise Unreachable(f"{error.host}:{error.port} says {error.os_error.strerror or 'nothing'}") from None
    except aiohttp.ConnectionTimeoutError:
        raise Unreachable(f"{url.host}:{url.port} does not answer") from None
    except (aiohttp.InvalidURL, aiohttp.NonHttpUrlClientError) as error:
        raise StorageError(f"Cannot fetch from {url.host}: {type(error).__name__}. Check the URL.") from None
    except (aiohttp.ClientError, TimeoutError, ConnectionError) as error:
        raise Transient(f"the connection broke ({type(error).__name__})") from None


class Site(ABC):
    """Objects that are read with GET. A subclass makes one try; this checks the answer, and tries again."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy

    @abstractmethod
    def get(self, name: str, start: int, end: int | None) -> AbstractAsyncContextManager[Reply]:
        """One try. What may pass raises `Transient`, also while the body is being read."""

    async def read_once(self, name: str, start: int, end: int | None) -> tuple[bytes, Reply]:
        async with self.get(name, start, end) as reply:
            if reply.status == 416:
                return b"", reply
            if reply.status == 200:
                return await _cut_from_whole(reply, start, end), reply
            data = await reply.read_all()
            sent_start, sent_end, size = reply.sent_range()
            ends_right = sent_end == end or size in (None, sent_end)
            if sent_start != start or sent_end - sent_start != len(data) or not ends_right:
                raise Transient("it sent other bytes than were asked for")
            if end is not None and sent_end > end:
                data = data[: end - start]
            return data, reply

    async def _read(self, name: str, start: int, end: int | None) -> bytes:
        if end is not None and end <= start:
            # No request can ask for nothing, but a missing object must still be reported.
            await self.policy.run(self.read_once, name, 0, 1)
            return b""
        data, _ = await self.policy.run(self.read_once, name, start, end)
        return data

    def read(self, name: str, start: int = 0, end: int | None = None) -> bytes:
        return event_loop.run(self._read(name, start, end))

    def read_ranges(self, ranges: Sequence[Range]) -> list[bytes | None]:
        results: list[bytes | None] = [None] * len(ranges)
        waiting = deque(enumerate(ranges))

        async def work() -> None:
            while waiting:
                index, wanted = waiting.popleft()
                with suppress(FileNotFoundError):
                    results[index] = await self._read(*wanted)

        async def work_side_by_side() -> None:
            # A new connection takes several turns of the loop. If all started in one turn, no request
            # would leave until the last was connected. Those of earlier reads are probably still open.
            connections = event_loop.current().shared.setdefault("connections", {})
            opened = connections.get(self.policy.place, 0)
            count = max(opened, _STARTED_AT_ONCE)
            tasks: list[asyncio.Future[None]] = []
            try:
                while waiting and len(tasks) < IN_FLIGHT:
                    count = min(count, len(waiting), IN_FLIGHT - len(tasks))
                    tasks += [asyncio.ensure_future(work()) for _ in range(count)]
                    count = _STARTED_AT_ONCE
                    await asyncio.sleep(0)
                connections[self.policy.place] = max(opened, len(tasks))
                await asyncio.gather(*tasks)
            finally:
                for task in tasks:
                    task.cancel()

        if ranges:
            event_loop.run(work_side_by_side())
        return results

    def stat(self, name: str) -> Stat:
        """It asks for the first byte, since a signed link may allow only GET, and HEAD explains no error."""

        async def attempt() -> Stat:
            async with self.get(name, 0, 1) as reply:
                if reply.status == 416:
                    return Stat(0, reply.stamp())
                if reply.status == 200:
                    return Stat(reply.whole_size(), reply.stamp(), ranges=False)
                await reply.read_all()
                return Stat(reply.whole_size(), reply.stamp())

        return event_loop.run(self.policy.run(attempt))


async def _cut_from_whole(reply: Reply, start: int, end: int | None) -> bytes:
    """The wanted bytes of a whole object, which is also what a server that ignores Range sends."""
    if not start and end is None:
        return await reply.read_all()
    parts = []
    position = 0
    while end is None or position < end:
        part = await reply.read_some()
        if not part:
            break
        stop = len(part) if end is None else end - position
        parts.append(part[max(start - position, 0) : stop])
        position += len(part)
    return b"".join(parts)
