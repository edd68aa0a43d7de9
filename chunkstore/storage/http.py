"""A dataset that a web server serves. It can only be read."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from yarl import URL

from chunkstore.errors import StorageError, UsageError
from chunkstore.format.byte_ranges import Range
from chunkstore.storage.base import ObjectInfo, Storage
from chunkstore.storage.names import check_name, redact
from chunkstore.storage.retries import Policy, refusal
from chunkstore.storage.web import Site

_OPTIONS = ("headers", "verify", "retry_seconds")


class HttpSite(Site):
    """The name "" is the URL itself. A query string goes with every request."""

    def __init__(self, url: str, options: dict[str, Any]) -> None:
        try:
            self._root = URL(url, encoded="%" in url and " " not in url and url.isascii())
            if not self._root.host:
                raise ValueError
        except ValueError:
            raise UsageError(f"{redact(url)} is not a valid URL.") from None
        super().__init__(
            Policy(redact(url), options), options.get("headers") or {}, options.get("verify", True)
        )

    def url_of(self, name: str) -> URL:
        root = self._root
        return (
            root.with_path(f"{root.raw_path.rstrip('/')}/{name}", encoded=True, keep_query=True)
            if name
            else root
        )

    def failure(self, name: str, status: int, headers: Mapping[str, str], body: bytes) -> Exception:
        place = redact(str(self.url_of(name)))
        if status in (404, 410):
            return FileNotFoundError(f"There is nothing at {place}.")
        remedy = (
            "Pass credentials in storage_options={'headers': ...}."
            if status in (401, 403)
            else "Check the URL."
        )
        return refusal(status, f"The server answered {status} for {place}. {remedy}")


class HttpStorage(Storage):
    remote = True
    listable = False

    def __init__(self, url: str, options: dict[str, Any]) -> None:
        if unknown := [name for name in options if name not in _OPTIONS]:
            raise UsageError(f"An HTTP store has no option {unknown[0]!r}. It has {', '.join(_OPTIONS)}.")
        self._url, self._options, self._site = url, options, HttpSite(url, options)

    def read(self, name: str, start: int = 0, end: int | None = None) -> bytes:
        return self._site.read(check_name(name), start, end)

    def read_ranges(self, ranges: Sequence[Range]) -> Sequence[bytes | None]:
        return self._site.read_ranges([(check_name(name), start, end) for name, start, end in ranges])

    def _read_only(self) -> StorageError:
        return StorageError(
            f"{self} is served over HTTP, which can only fetch. Use the folder or bucket behind it."
        )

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

    def __reduce__(self) -> tuple[Any, ...]:
        return HttpStorage, (self._url, self._options)

    def __str__(self) -> str:
        return redact(self._url).rstrip("/")
