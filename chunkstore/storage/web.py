"""Many HTTP requests at once, from ordinary code. Each process has one event loop, on a thread of its own."""

from __future__ import annotations

import asyncio
import atexit
import ctypes
import os
import re
import ssl
import threading
import time
import urllib.request
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Mapping, Sequence
from concurrent.futures import Future
from contextlib import asynccontextmanager, suppress
from functools import lru_cache
from typing import Any, TypeVar

import aiohttp
from yarl import URL

from chunkstore.errors import StorageError
from chunkstore.format.byte_ranges import Range
from chunkstore.storage.base import Stat
from chunkstore.storage.retries import Policy, Transient, Unreachable, is_transient

T = TypeVar("T")

IN_FLIGHT = 128
_TIMEOUT = aiohttp.ClientTimeout(total=None, sock_connect=5, sock_read=30)
_CONTENT_RANGE = re.compile(r"bytes (\d+)-(\d+)/(\d+|\*)")


class _Loop:
    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        threading.Thread(target=self.loop.run_forever, name="chunkstore-http", daemon=True).start()
        self.session = asyncio.run_coroutine_threadsafe(self._open(), self.loop).result()

    async def _open(self) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=_connection_limit()),
            timeout=_TIMEOUT,
            auto_decompress=False,
            cookie_jar=aiohttp.DummyCookieJar(),
            headers={"Accept-Encoding": "identity"},
            read_bufsize=1 << 20,
        )


def _connection_limit() -> int:
    with suppress(ImportError):
        import resource

        if (files := resource.getrlimit(resource.RLIMIT_NOFILE)[0]) > 0:
            return max(min(IN_FLIGHT, files // 4), 4)
    return IN_FLIGHT


# A forked child keeps its parent's entry untouched: closing it would act on sockets that the two share.
_loops: dict[int, _Loop] = {}
_locks: dict[int, threading.Lock] = {}


def _own_loop() -> _Loop:
    pid = os.getpid()
    if pid not in _loops:
        with _locks.setdefault(pid, threading.Lock()):
            if pid not in _loops:
                _loops[pid] = _Loop()
    return _loops[pid]


@atexit.register
def _close() -> None:
    for pid, own in _loops.items():
        if pid == os.getpid():
            with suppress(Exception):
                asyncio.run_coroutine_threadsafe(own.session.close(), own.loop).result(1)
        else:
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(own))  # Not even at exit may it be finalised.


def start(work: Coroutine[Any, Any, T]) -> Future[T]:
    return asyncio.run_coroutine_threadsafe(work, _own_loop().loop)


def run(work: Coroutine[Any, Any, T]) -> T:
    future = start(work)
    try:
        return future.result()
    finally:
        future.cancel()


@lru_cache(maxsize=64)
def _proxy_for(scheme: str, host: str) -> str | None:
    return None if urllib.request.proxy_bypass(host) else urllib.request.getproxies().get(scheme)


@lru_cache(maxsize=8)
def tls_context(verify: bool | str) -> ssl.SSLContext | bool:
    """`verify` may be the path of a bundle of certificates."""
    return ssl.create_default_context(cafile=verify) if isinstance(verify, str) else verify


def stamp_of(headers: Mapping[str, str]) -> str:
    return headers.get("ETag", "").strip('"') or headers.get("Last-Modified", "")


class Site:
    """Objects that are read with GET. A subclass says where each is, and what an error means."""

    def __init__(self, policy: Policy, headers: Mapping[str, str], verify: bool | str = True) -> None:
        self.policy, self._headers, self._verify = policy, dict(headers), verify

    def url_of(self, name: str) -> URL:
        raise NotImplementedError

    def failure(self, name: str, status: int, headers: Mapping[str, str], body: bytes) -> Exception:
        """What to raise for an answer that is neither a success nor plainly transient."""
        raise NotImplementedError

    @asynccontextmanager
    async def get(self, name: str, start: int, end: int | None) -> AsyncIterator[aiohttp.ClientResponse]:
        """One try. The answer has status 200, 206 or 416."""
        url, headers = self.url_of(name), self._headers
        if start or end is not None:
            headers = headers | {"Range": f"bytes={start}-{'' if end is None else end - 1}"}
        options: dict[str, Any] = {
            "proxy": _proxy_for(url.scheme, url.host or ""),
            "ssl": tls_context(self._verify),
        }
        try:
            async with _own_loop().session.get(url, headers=headers, **options) as reply:
                self.policy.reached = True
                if is_transient(reply.status):
                    raise Transient(f"it answered {reply.status} {reply.reason}")
                if reply.status not in (200, 206, 416):
                    raise self.failure(name, reply.status, reply.headers, await reply.content.read(1 << 16))
                yield reply
        # The library's own messages hold the URL, which may be signed.
        except aiohttp.ClientSSLError as error:
            raise StorageError(
                f"The certificate of {url.host} was not accepted ({type(error).__name__})."
            ) from None
        except aiohttp.ClientConnectorError as error:
            raise Unreachable(f"{url.host}:{url.port} says {error.os_error.strerror or 'nothing'}") from None
        except aiohttp.ConnectionTimeoutError:
            raise Unreachable(f"{url.host}:{url.port} does not answer") from None
        except (aiohttp.TooManyRedirects, aiohttp.InvalidURL, aiohttp.NonHttpUrlClientError) as error:
            raise StorageError(
                f"Cannot fetch {self.policy.place}: {type(error).__name__}. Check the URL."
            ) from None
        except (aiohttp.ClientError, TimeoutError, ConnectionError) as error:
            raise Transient(f"the connection broke ({type(error).__name__})") from None

    async def retrying(self, attempt: Callable[..., Awaitable[T]], *arguments: Any) -> T:
        failures, since = 0, 0.0
        while True:
            try:
                return await attempt(*arguments)
            except Transient as error:
                failures, since = failures + 1, since or time.monotonic()
                await asyncio.sleep(self.policy.pause(error, failures, since))

    async def read_once(self, name: str, start: int, end: int | None) -> tuple[bytes, Mapping[str, str]]:
        async with self.get(name, start, end) as reply:
            if reply.status == 416:
                return b"", reply.headers
            if reply.status == 200:
                if not start and end is None:
                    return await reply.read(), reply.headers
                # The server ignores Range, so the wanted bytes are cut from the whole object.
                parts, at = [], 0
                while (end is None or at < end) and (part := await reply.content.readany()):
                    parts.append(part[max(start - at, 0) : None if end is None else end - at])
                    at += len(part)
                return b"".join(parts), reply.headers
            data = await reply.read()
            first, last, size = sent_range(reply)
            if first != start or last - first != len(data) or last not in (end, size or last):
                raise Transient("it sent other bytes than were asked for")
            return data, reply.headers

    def read(self, name: str, start: int = 0, end: int | None = None) -> bytes:
        self.url_of(name)
        empty = end is not None and end <= start
        data, _ = run(self.retrying(self.read_once, name, *((0, 1) if empty else (start, end))))
        return b"" if empty else data

    def read_ranges(self, ranges: Sequence[Range]) -> list[bytes | None]:
        results: list[bytes | None] = [None] * len(ranges)
        waiting = iter(enumerate(ranges))

        async def work() -> None:
            for index, (name, start, end) in waiting:
                with suppress(FileNotFoundError):
                    data, _ = await self.retrying(self.read_once, name, start, max(end, start + 1))
                    results[index] = data if end > start else b""

        async def all_work() -> None:
            tasks = [asyncio.ensure_future(work()) for _ in range(min(len(ranges), IN_FLIGHT))]
            try:
                await asyncio.gather(*tasks)
            finally:
                for task in tasks:
                    task.cancel()

        if ranges:
            # The first URL may have to find credentials, which should not hold up the loop.
            self.url_of(ranges[0][0])
            run(all_work())
        return results

    def stat(self, name: str) -> Stat:
        async def attempt() -> Stat:
            async with self.get(name, 0, 1) as reply:
                if reply.status == 200:
                    return Stat(reply.content_length, stamp_of(reply.headers), ranges=False)
                await reply.read()
                return Stat(sent_range(reply)[2] if reply.status == 206 else 0, stamp_of(reply.headers))

        self.url_of(name)
        return run(self.retrying(attempt))


def sent_range(reply: aiohttp.ClientResponse) -> tuple[int, int, int | None]:
    """The start and the end of a partial answer, and the size of the whole object if it is told."""
    match = _CONTENT_RANGE.fullmatch(reply.headers.get("Content-Range", ""))
    if match is None:
        raise Transient("it sent a part without saying which")
    return int(match[1]), int(match[2]) + 1, None if match[3] == "*" else int(match[3])
