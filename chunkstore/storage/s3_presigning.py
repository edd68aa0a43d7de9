"""Reads from S3 by presigned URLs, which are kept for a while."""

from __future__ import annotations

import time
from typing import Any
from urllib.parse import quote, urlsplit

import aiohttp
from botocore.auth import S3SigV4QueryAuth
from botocore.awsrequest import AWSRequest
from botocore.credentials import ReadOnlyCredentials
from yarl import URL

from chunkstore.storage import web

_SIGNED_SECONDS = 3600
_RESIGN_SECONDS = 300
_FORM_SECONDS = 1
_FRESH_SECONDS = 30
_MAX_URLS = 8192
_MAX_REFUSALS = 3
_REST_SECONDS = 600


def quote_key(key: str) -> str:
    return quote(key, safe="/~")


class _Form:
    """What the URLs under one address have in common, if they are signed at one time.

    botocore spends most of a signature on building and parsing the query, which is the same for every key.
    """

    def __init__(self, address: str, credentials: ReadOnlyCredentials, region: str) -> None:
        self.signed_at = time.time()
        self._address = address
        self._folder = urlsplit(address).path
        self._auth = S3SigV4QueryAuth(credentials, "s3", region, _SIGNED_SECONDS)
        self._request = AWSRequest("GET", address)
        self._auth.add_auth(self._request)
        self._request.url, _, _ = self._request.url.rpartition("&X-Amz-Signature=")
        self._query = urlsplit(self._request.url).query
        _method, _path, self._after_path = self._auth.canonical_request(self._request).split("\n", 2)

    def url_of(self, key: str) -> str:
        quoted = quote_key(key)
        canonical = f"GET\n{self._folder}{quoted}\n{self._after_path}"
        signature = self._auth.signature(self._auth.string_to_sign(self._request, canonical), self._request)
        return f"{self._address}{quoted}?{self._query}&X-Amz-Signature={signature}"


class Presigner:
    """Reads the keys under one address. A `region` of `None` means that requests are not signed."""

    def __init__(self, address: str, signer: Any, region: str | None, settings: dict[str, Any]) -> None:
        self._address = address
        self._signer = signer
        self._region = region
        self._settings = settings
        self._urls: dict[str, tuple[URL, float]] = {}
        self._form: _Form | None = None
        self._refusals = 0
        self._refused_at = 0.0

    def is_resting(self) -> bool:
        """Whether presigned reads were lately refused where s3fs was not, as by a bucket's policy."""
        return self._refusals >= _MAX_REFUSALS and time.monotonic() - self._refused_at < _REST_SECONDS

    async def get(self, key: str, headers: dict[str, str]) -> aiohttp.ClientResponse:
        url = await self._url_of(key)
        response = await web.session().get(url, headers=headers, allow_redirects=False, **self._settings)
        if response.status in web.ANSWERED:
            self._refusals = 0
        return response

    def note_refusal(self, key: str) -> None:
        """s3fs has read a key that this could not. An old URL may only have outlived its credentials."""
        self._form = None
        _, signed_at = self._urls.pop(key, (None, 0.0))
        if time.time() - signed_at < _FRESH_SECONDS:
            self._refusals += 1
            self._refused_at = time.monotonic()
        else:
            self._urls.clear()

    async def _url_of(self, key: str) -> URL:
        url, signed_at = self._urls.get(key, (None, 0.0))
        if url is not None and 0 <= time.time() - signed_at < _RESIGN_SECONDS:
            return url
        if self._region is None:
            text = self._address + quote_key(key)
        else:
            form = await self._fresh_form(self._region)
            text = form.url_of(key)
        if len(self._urls) >= _MAX_URLS:
            self._urls.clear()
        url = URL(text, encoded=True)
        self._urls[key] = url, time.time()
        return url

    async def _fresh_form(self, region: str) -> _Form:
        if self._form is None or not 0 <= time.time() - self._form.signed_at < _FORM_SECONDS:
            # This renews credentials that are about to expire.
            auth = await self._signer.get_auth_instance("s3", region, "s3v4-query", expires=_SIGNED_SECONDS)
            self._form = _Form(self._address, auth.credentials, region)
        return self._form
