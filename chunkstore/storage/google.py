"""Datasets and files in Google Cloud Storage.

gcsfs gives the credentials, the endpoint and the connections. Its own calls are not used: they retry for
minutes, follow redirects, take names for patterns, and lose the status of a refusal.
"""

from __future__ import annotations

import base64
import hashlib
import io
import json
import os
import re
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from datetime import datetime
from importlib.util import find_spec
from typing import Any
from urllib.parse import quote, urlencode

import aiohttp
import fsspec.config
from yarl import URL

from chunkstore.errors import StorageError
from chunkstore.storage import cloud, event_loop, web
from chunkstore.storage.base import ObjectInfo, Sink
from chunkstore.storage.cloud_clients import ProcessClient, bad_location, missing_package, time_to_send
from chunkstore.storage.retries import Throttled, Transient, Unreachable, asked_wait, is_transient, refusal
from chunkstore.storage.urls import redact

_LOCATION = re.compile(r"\w+://([\w.-]+)(?:/([^\ud800-\udfff]*))?")
_GENERATION = re.compile(r"(.*)(?:#|\?generation=)([0-9]+)", re.DOTALL)
_MORE_WANTED = 308
_CANCELLED = 499
_DONE = (200, 201, 204)


async def _connect(arguments: dict[str, Any]) -> Any:
    # The package's default class asks for a bucket's layout by gRPC, which does not survive a fork.
    from gcsfs.core import GCSFileSystem

    system = GCSFileSystem(**arguments | {"asynchronous": True, "loop": None})
    session = await system._set_session()
    event_loop.current().keep(session.close)
    return system


class GoogleBucket(cloud.Bucket):
    """A bucket, through the JSON API."""

    condition = "ifGenerationMatch"

    def __init__(self, name: str, options: Mapping[str, Any]) -> None:
        if not find_spec("gcsfs"):
            raise missing_package("gcsfs", "gs")
        options = fsspec.config.conf.get("gs", {}) | fsspec.config.conf.get("gcs", {}) | dict(options)
        endpoint = options.get("endpoint_url") or os.environ.get("STORAGE_EMULATOR_HOST", "")
        super().__init__(f"gs://{name}", redact(endpoint), options)
        self.wants_digests = options.get("consistency", "none") not in (None, "none", "size")
        self._objects = f"/storage/v1/b/{quote(name)}/o"
        self._is_version_aware = options.get("version_aware")
        self._client = ProcessClient(self.url, _connect, options)

    @classmethod
    def split(cls, url: str) -> tuple[str, str]:
        match = _LOCATION.fullmatch(url)
        if match is None:
            raise bad_location(url, "gs://bucket/path")
        return match[1], match[2] or ""

    @asynccontextmanager
    async def get(self, name: str, start: int, end: int | None) -> AsyncIterator[web.Reply]:
        query = {"alt": "media"}
        if self._is_version_aware and (match := _GENERATION.fullmatch(name)):
            name, query["generation"] = match.groups()
        url = await self._url(f"/download{self._objects}/{quote(name, safe='')}", query)
        async with self.request("GET", url, name, web.ANSWERED, web.range_header(start, end)) as response:
            yield web.Reply.of(response)

    async def put_once(self, key: str, data: bytes, if_absent: bool = False) -> None:
        query = {"uploadType": "media", "name": key}
        if if_absent:
            query["ifGenerationMatch"] = "0"
        headers = {"Content-Type": "application/octet-stream"}
        if self.wants_digests:
            headers |= _hash_header(hashlib.md5(data, usedforsecurity=False))
        url = await self._url(f"/upload{self._objects}", query)
        async with self.request("POST", url, None, _DONE, headers, data) as response:
            await self.check_stored(response, key, len(data))

    async def delete_once(self, key: str) -> None:
        url = await self._url(f"{self._objects}/{quote(key, safe='')}", {})
        async with self.request("DELETE", url, key, _DONE):
            pass

    async def page_once(self, prefix: str, by_folder: bool, size: int, token: str | None) -> cloud.Page:
        query = {"prefix": prefix, "maxResults": str(size)}
        if by_folder:
            query["delimiter"] = "/"
        if token:
            query["pageToken"] = token
        async with self.request("GET", await self._url(self._objects, query), None, _DONE) as response:
            page = await self._record(response, "storage#objects")
        objects = [
            ObjectInfo(item["name"], int(item["size"]), datetime.fromisoformat(item["updated"]).timestamp())
            for item in page.get("items", ())
        ]
        return cloud.Page(objects, page.get("prefixes", []), page.get("nextPageToken"))

    def upload(self, key: str) -> Sink:
        return _Resumable(self, key)

    async def begin_once(self, key: str) -> URL:
        """Start a resumable upload, and return where its parts go."""
        url = await self._url(f"/upload{self._objects}", {"uploadType": "resumable", "name": key})
        headers = {"X-Upload-Content-Type": "application/octet-stream", "Content-Type": "application/json"}
        body = json.dumps({"name": key}).encode()
        async with self.request("POST", url, None, _DONE, headers, body) as response:
            if "location" not in response.headers:
                raise self._not_google()
            return URL(response.headers["location"], encoded=True)

    async def check_stored(self, response: aiohttp.ClientResponse, key: str, size: int) -> None:
        stored = await self._record(response, "storage#object")
        if int(stored.get("size", -1)) != size:
            raise StorageError(
                f"The store kept {self.url}/{key} at another size than was sent. Run it again."
            )

    async def _record(self, response: aiohttp.ClientResponse, kind: str) -> dict[str, Any]:
        """The JSON of a good answer. Anything else must not pass for an empty listing or a stored object."""
        body = await response.read()
        with suppress(ValueError, AttributeError):
            record = json.loads(body)
            if record.get("kind") == kind:
                return record
        if not body or (body.startswith(b"{") and not body.rstrip().endswith(b"}")):
            raise Transient("its answer was not whole")
        raise self._not_google()

    async def _url(self, path: str, query: dict[str, str]) -> URL:
        system = await self._client.get()
        encoded = urlencode(system._get_params(query), quote_via=quote)
        return URL(f"{system._location.rstrip('/')}{path}?{encoded}", encoded=True)

    @asynccontextmanager
    async def request(
        self,
        method: str,
        url: URL,
        key: str | None,
        good: tuple[int, ...],
        headers: Mapping[str, str] | None = None,
        body: bytes = b"",
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """One try, whose status must be in `good`. `key` is the object that it needs, if any."""
        system = await self._client.get()
        sent = {"Accept-Encoding": "identity", **(headers or {})}
        # The server chooses where the parts of an upload go. That link is its own credential.
        if url.origin() == URL(system._location).origin():
            sent = self._signed(system, sent)
        timeout = system.requests_timeout or web.session().timeout
        with web.translated(url, "in the variable SSL_CERT_FILE"):
            async with time_to_send(len(body)):
                response = await system.session.request(
                    method,
                    url,
                    headers=sent,
                    data=io.BytesIO(body) if body else None,
                    allow_redirects=False,
                    auto_decompress=False,
                    timeout=timeout,
                )
            self.policy.reached = True
            async with response:
                if response.status not in good:
                    raise await self._failure(response, key, system.credentials.credentials is None)
                yield response

    def _signed(self, system: Any, headers: dict[str, str]) -> dict[str, str]:
        from google.auth.exceptions import TransportError

        try:
            return system._get_headers(headers)
        except TransportError:
            raise Unreachable("the server that renews its credentials takes no connection") from None
        except Exception as error:
            if getattr(error.__cause__, "retryable", False):
                raise Transient("its credentials could not be renewed") from None
            raise refusal(401, f"The credentials for {self.url} cannot be renewed. Log in again.") from None

    async def _failure(
        self, response: aiohttp.ClientResponse, key: str | None, is_anonymous: bool
    ) -> Exception:
        status = response.status
        place = f"{self.url}/{key or ''}"
        message = _message_in(await response.content.read(1 << 16))
        if status == 429:
            return Throttled("it answered 429", asked_wait(response.headers))
        if is_transient(status):
            return Transient(f"it answered {status}")
        if status == 404 and (key is None or "bucket does not exist" in message):
            return refusal(
                404, f"There is no bucket {self.url}. Check its name and the endpoint, or create it."
            )
        if status == 404:
            return FileNotFoundError(f"There is no object {place}.")
        if status == 412 and "ifGenerationMatch" in response.url.query:
            return FileExistsError(f"{self.url}/{response.url.query['name']} exists already.")
        if 300 <= status < 400 and "location" in response.headers:
            return web.redirect_refusal(status, place, response.headers["location"])
        # Google answers 401 for what is closed to the public, where a known user would get 403.
        if status == 403 or (status == 401 and is_anonymous):
            return refusal(
                403, f"Access to {place} is denied ({message}). Check the credentials, and what they may do."
            )
        if status == 401:
            return refusal(
                401, f"The store of {place} does not accept the credentials ({message}). Renew them."
            )
        return refusal(
            status,
            f"A request for {place} was refused ({status} {message}). Check the endpoint and the options.",
        )

    def _not_google(self) -> StorageError:
        return StorageError(
            f"The server of {self.url} does not answer as Google's store would. Check the endpoint."
        )


def _message_in(body: bytes) -> str:
    message = body.decode(errors="replace")
    with suppress(ValueError, LookupError, TypeError):
        message = str(json.loads(message)["error"]["message"])
    return " ".join(redact(message).split())[:400].rstrip(".")


def _hash_header(md5: Any) -> dict[str, str]:
    return {"X-Goog-Hash": "md5=" + base64.b64encode(md5.digest()).decode()}


class GoogleStorage(cloud.CloudStorage):
    bucket_type = GoogleBucket


class GoogleFiles(cloud.CloudFiles):
    bucket_type = GoogleBucket


class _Resumable(cloud.Upload):
    """A resumable upload. Its parts go one after another, and the last makes the object."""

    bucket: GoogleBucket
    parts_in_flight = 1

    def __init__(self, bucket: GoogleBucket, key: str) -> None:
        super().__init__(bucket, key)
        self._link: URL | None = None
        self._digest = hashlib.md5(usedforsecurity=False)
        self._parts_digested = 0

    def begin(self) -> None:
        self._link = self.bucket.run(self.bucket.begin_once, self.key)

    async def send_once(self, number: int, offset: int, data: bytes, is_last: bool) -> None:
        if self.bucket.wants_digests and number > self._parts_digested:
            self._digest.update(data)
            self._parts_digested = number
        end = offset + len(data)
        kept = offset
        while kept < end:
            before = kept
            kept = await self._send_from(kept, data[kept - offset :], is_last)
            if kept <= before:
                raise Transient("it kept nothing of a part")

    async def _send_from(self, offset: int, data: bytes, is_last: bool) -> int:
        """Send bytes, and return how many of the whole object the store has. It may keep only some."""
        assert self._link is not None
        end = offset + len(data)
        headers = {"Content-Range": f"bytes {offset}-{end - 1}/{end if is_last else '*'}"}
        if is_last and self.bucket.wants_digests:
            headers |= _hash_header(self._digest)
        good = (*_DONE, _MORE_WANTED) if is_last else (_MORE_WANTED,)
        try:
            async with self.bucket.request("PUT", self._link, self.key, good, headers, data) as response:
                if response.status != _MORE_WANTED:
                    await self.bucket.check_stored(response, self.key, end)
                    return end
                match = re.fullmatch(r"bytes=0-([0-9]+)", response.headers.get("range", ""))
        except FileNotFoundError:
            raise self.aborted() from None
        kept = int(match[1]) + 1 if match else 0
        if is_last and kept >= end:
            raise Transient("it has every part, but made no object")
        return kept

    def abort(self) -> None:
        async def attempt(link: URL) -> None:
            async with self.bucket.request("DELETE", link, self.key, (*_DONE, _CANCELLED)):
                pass

        if self._link is not None:
            with suppress(StorageError, OSError):
                self.bucket.run(attempt, self._link)
