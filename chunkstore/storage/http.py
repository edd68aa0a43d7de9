"""Datasets and files that a web server serves. They can only be read."""

from __future__ import annotations

import asyncio
import os
import re
import string
import urllib.request
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from contextlib import asynccontextmanager, suppress
from functools import cache
from typing import Any
from urllib.parse import quote, urljoin

import aiohttp
from yarl import URL

from chunkstore.errors import StorageError, UsageError
from chunkstore.format.byte_ranges import Range
from chunkstore.storage import web
from chunkstore.storage.base import Files, ObjectInfo, Reader, Sink, Stat, UrlStorage
from chunkstore.storage.downloads import download
from chunkstore.storage.retries import Policy, Transient, asked_wait, is_transient, refusal
from chunkstore.storage.urls import check_name, redact

_OPTIONS = ("headers", "verify", "retry_seconds")
_REDIRECTS = (301, 302, 303, 307, 308)
_MAX_REDIRECTS = 10
_MAX_TARGETS = 8192
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0a-\x1f\x7f]")
_WEB_PAGE = re.compile(rb"(\xef\xbb\xbf)?\s*<(!doctype html|html|head|!--)", re.IGNORECASE)
_PUBLIC_HEADERS = ("user-agent", "accept", "accept-language")
"""Any other header of the user's may be a secret, which is for the URL's own origin alone."""

_redirect_counts: dict[URL, int] = {}
"""For each origin, how many times in a row it has lately redirected a request."""


class HttpSite(web.Site):
    """The name "" is the URL itself. A query string goes with every request.

    A hub counts requests, and redirects each to a signed link. So for ranges, a redirect's target is kept
    until it is refused, and while one request finds a target, the others for that object wait. A link may
    be signed for just the range that it was asked with, so a request that should be redirected has none.
    """

    def __init__(self, url: str, options: dict[str, Any]) -> None:
        super().__init__(Policy(redact(url), options))
        self._root = _parse(url)
        self._headers = _check_headers(options.get("headers") or {})
        if self._root.user and "authorization" in map(str.lower, self._headers):
            raise UsageError(
                f"{redact(url)} has a user name, and there is an Authorization header too. Give only one."
            )
        self._public_headers = {
            name: value for name, value in self._headers.items() if name.lower() in _PUBLIC_HEADERS
        }
        self._tls = options.get("verify", True)
        if isinstance(self._tls, str | os.PathLike):
            self._tls = web.tls_context(os.fspath(self._tls))
        self._proxies: dict[tuple[str, str], str | None] = {}
        self._targets: dict[str, URL] = {}
        self._finding: dict[tuple[int, str], asyncio.Event] = {}
        self._redirects: bool | None = None
        """Whether this server redirects requests for ranges; `None` before the first."""

    def url_of(self, name: str) -> URL:
        if not name:
            return self._root
        path = self._root.raw_path.rstrip("/") + "/" + quote(name, errors="surrogateescape")
        return self._root.with_path(path, encoded=True, keep_query=True)

    @asynccontextmanager
    async def get(self, name: str, start: int, end: int | None) -> AsyncIterator[web.Reply]:
        wanted = web.range_header(start, end)
        with web.translated(self._root, "with storage_options={'verify': ...}"):
            if wanted:
                response = await self._get_range(name, wanted)
            else:
                response, _ = await self._follow_from_origin(name, wanted)
            async with response:
                if response.status not in web.ANSWERED:
                    raise self._failure(name, response)
                if name.endswith(".msgpack"):
                    self._refuse_compressed(name, response)
                yield web.Reply.of(response)

    def _refuse_compressed(self, name: str, response: aiohttp.ClientResponse) -> None:
        """A range of a compressed object cannot be read, and its bytes would pass for damage."""
        encoding = response.headers.get("content-encoding", "").lower()
        if encoding in ("gzip", "br", "zstd", "deflate"):
            raise StorageError(
                f"The server of {self.policy.place} sends {name} compressed with {encoding}, though it was "
                "asked not to. Upload and serve the dataset's files as they are, with no Content-Encoding."
            )

    async def _get_range(self, name: str, wanted: dict[str, str]) -> aiohttp.ClientResponse:
        # A forked child must not wait for a request of its parent's.
        key = os.getpid(), name
        while True:
            if name in self._targets:
                response = await self._try_target(name, wanted)
                if response is not None:
                    return response
            elif key in self._finding and self._redirects is not False:
                await self._finding[key].wait()
                await self.policy.wait_if_asked()
            else:
                break
        found = self._finding.setdefault(key, asyncio.Event())
        try:
            return await self._find_target(name, wanted)
        finally:
            self._finding.pop(key, None)
            found.set()

    async def _try_target(self, name: str, wanted: dict[str, str]) -> aiohttp.ClientResponse | None:
        """The answer of the kept target, or `None` once that has been forgotten."""
        target = self._targets[name]
        with suppress(aiohttp.ClientError, TimeoutError):
            response, _, _ = await self._follow(target, wanted)
            if response.status in web.ANSWERED or response.status == 429:
                return response
            response.release()
        if self._targets.get(name) is target:
            del self._targets[name]
        return None

    async def _find_target(self, name: str, wanted: dict[str, str]) -> aiohttp.ClientResponse:
        response, target = await self._follow_from_origin(name, wanted)
        if response.status not in web.ANSWERED:
            return response
        if target == self.url_of(name):
            self._redirects = bool(self._redirects)
        else:
            self._redirects = True
        if self._redirects:
            if len(self._targets) >= _MAX_TARGETS:
                self._targets.clear()
            self._targets[name] = target
        return response

    async def _follow_from_origin(
        self, name: str, wanted: dict[str, str]
    ) -> tuple[aiohttp.ClientResponse, URL]:
        origin = self._root.origin()
        expected = _redirect_counts.get(origin, 0)
        response, target, count = await self._follow(self.url_of(name), wanted, expected)
        # A hub may serve its small files itself, and those are the ones that are read whole.
        if response.status in web.ANSWERED and (wanted or count > expected):
            _redirect_counts[origin] = count
        return response, target

    async def _follow(
        self, url: URL, wanted: dict[str, str], expected_redirects: int = 0
    ) -> tuple[aiohttp.ClientResponse, URL, int]:
        """The last answer, its URL, and how many redirects led there."""
        for count in range(_MAX_REDIRECTS + 1):
            asks_for_link = count < expected_redirects and self._is_own_origin(url)
            response = await self._request(url, {} if asks_for_link else wanted)
            if asks_for_link and wanted and response.status == 200:
                response.release()
                response = await self._request(url, wanted)
            location = response.headers.get("location")
            if response.status not in _REDIRECTS or not location:
                return response, url, count
            response.release()
            url = self._redirected(url, location)
        raise StorageError(f"Cannot fetch {self.policy.place}: it redirects in a circle. Check the URL.")

    def _redirected(self, url: URL, location: str) -> URL:
        # A signature covers the link as it was given, so only what no URL may hold is quoted.
        location = quote(location, safe=string.punctuation, errors="surrogateescape")
        with suppress(ValueError):
            target = URL(urljoin(str(url.with_user(None)), location), encoded=True)
            if target.scheme in ("http", "https") and target.host and target.port:
                return target
        raise StorageError(f"Cannot fetch {self.policy.place}: it redirects to what is no web address.")

    async def _request(self, url: URL, wanted: dict[str, str]) -> aiohttp.ClientResponse:
        headers = self._public_headers
        if self._is_own_origin(url):
            headers = self._headers
            if self._root.user and not url.user:
                url = url.with_user(self._root.user).with_password(self._root.password)
        response = await web.session().get(
            url, headers=headers | wanted, allow_redirects=False, proxy=self._proxy_for(url), ssl=self._tls
        )
        self.policy.reached = True
        return response

    def _is_own_origin(self, url: URL) -> bool:
        root = self._root
        if url.host != root.host:
            return False
        is_upgrade = (root.scheme, root.port, url.scheme, url.port) == ("http", 80, "https", 443)
        return is_upgrade or (url.scheme, url.port) == (root.scheme, root.port)

    def _proxy_for(self, url: URL) -> str | None:
        server = url.scheme, f"{url.host}:{url.port}"
        if server not in self._proxies:
            self._proxies[server] = _proxy_from_environment(*server)
        return self._proxies[server]

    def _failure(self, name: str, response: aiohttp.ClientResponse) -> Exception:
        status = response.status
        if is_transient(status):
            return Transient(f"it answered {status} {response.reason}", asked_wait(response.headers))
        place = redact(str(self.url_of(name)))
        if status in (404, 410):
            return FileNotFoundError(f"There is nothing at {place}.")
        remedy = "Check the URL."
        if status in (401, 403):
            remedy = "Pass credentials in storage_options={'headers': ...}."
        return refusal(status, f"The server answered {status} for {place}. {remedy}")


def _parse(text: str) -> URL:
    is_quoted = "%" in text and " " not in text and text.isascii()
    with suppress(ValueError):
        url = URL(text, encoded=is_quoted)
        if url.host and url.port:
            return url
    raise UsageError(f"{redact(text)} is not a valid URL.")


def _check_headers(given: Any) -> dict[str, str]:
    """The headers, without the line break that ends a token read from a file. No message shows a value."""
    try:
        headers = dict(given)
    except (TypeError, ValueError):
        raise UsageError(f"headers must be a dict of names and values, not {type(given).__name__}.") from None
    for name, value in headers.items():
        if not isinstance(name, str) or not _HEADER_NAME.fullmatch(name):
            raise UsageError("A name in headers is not valid. Write it with no colon and no space.")
        if not isinstance(value, str) or _CONTROL_CHARACTER.search(value.strip()):
            raise UsageError(f"The value of the header {name} must be a str of one line.")
    return {name: value.strip() for name, value in headers.items()}


def redirect_guard(headers: Iterable[str]) -> aiohttp.TraceConfig | None:
    """What stops another library's session at a redirect that would take these headers to another origin."""
    # aiohttp itself keeps Authorization from another origin.
    if {*_PUBLIC_HEADERS, "authorization"}.issuperset(map(str.lower, headers)):
        return None
    return _refusing_trace()


@cache
def _refusing_trace() -> aiohttp.TraceConfig:
    """There is only one, since fsspec shares a client only among equal options."""

    async def refuse(_session: Any, _context: Any, redirect: aiohttp.TraceRequestRedirectParams) -> None:
        target = redirect.url.join(URL(redirect.response.headers.get("location", "")))
        if target.origin() != redirect.url.origin():
            redirect.response.close()
            raise StorageError(
                f"{redact(str(redirect.url))} redirects to {target.host}, which would get your headers. "
                "Give the final URL, or download the file first."
            )

    trace = aiohttp.TraceConfig()
    trace.on_request_redirect.append(refuse)
    return trace


def _proxy_from_environment(scheme: str, host_and_port: str) -> str | None:
    proxy = urllib.request.getproxies().get(scheme)
    if not proxy or urllib.request.proxy_bypass(host_and_port):
        return None
    if "://" not in proxy:
        return "http://" + proxy
    return proxy


class HttpStorage(UrlStorage):
    listable = False

    def __init__(self, url: str, options: dict[str, Any]) -> None:
        super().__init__(url, options)
        for name in options:
            if name not in _OPTIONS:
                raise UsageError(f"An HTTP store has no option {name!r}. It has {', '.join(_OPTIONS)}.")
        self._site = HttpSite(url, options)

    def read(self, name: str, start: int = 0, end: int | None = None) -> bytes:
        data = self._site.read(check_name(name), start, end)
        # A chunk may hold a web page, but a manifest may not.
        if name.endswith(".msgpack") and not start and _WEB_PAGE.match(data):
            raise StorageError(
                f"The server of {self} sent a web page in place of {name}. If it wants a login, pass "
                "credentials in storage_options={'headers': ...}. Otherwise give the URL of the raw files, "
                "on a server that answers 404 for what it does not have."
            )
        return data

    def read_ranges(self, ranges: Sequence[Range]) -> Sequence[bytes | None]:
        return self._site.read_ranges([(check_name(name), start, end) for name, start, end in ranges])

    def put(self, name: str, data: bytes) -> None:
        raise self._read_only()

    def create(self, name: str, data: bytes) -> None:
        raise self._read_only()

    def list(self, prefix: str = "") -> Iterator[ObjectInfo]:
        raise self._read_only()

    def delete(self, name: str) -> None:
        raise self._read_only()

    def check_exclusive_create(self) -> None:
        raise self._read_only()

    def _read_only(self) -> StorageError:
        return StorageError(
            f"{self} is served over HTTP, which can only fetch. Use the folder or bucket behind it."
        )


class HttpFiles(Files):
    def __init__(self, options: dict[str, Any]) -> None:
        self._options = options

    def stat(self, url: str) -> Stat | None:
        try:
            return HttpSite(url, self._options).stat("")
        except FileNotFoundError:
            return None

    def children(self, url: str) -> dict[str, bool]:
        return {}

    def read(self, url: str, stat: Stat | None = None) -> Reader:
        return download(HttpSite(url, self._options), "", stat)

    def write(self, url: str) -> Sink:
        raise self._read_only(url)

    def remove(self, url: str) -> None:
        raise self._read_only(url)

    def _read_only(self, url: str) -> StorageError:
        return StorageError(
            f"Cannot write {redact(url)}: HTTP can only fetch. Use a path, a bucket, or pipe:."
        )
