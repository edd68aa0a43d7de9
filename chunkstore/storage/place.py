"""Locations, and the rule for which of them get which options."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from chunkstore.errors import UsageError
from chunkstore.storage.base import Files, Storage
from chunkstore.storage.confidential import holds_secrets, reduce_confidentially
from chunkstore.storage.resolve import Options, Url, address_of, check_url, files_at, resolve
from chunkstore.storage.urls import local_path, redact, scheme_of

_CLOUDS = {
    "s3": "s3",
    "s3a": "s3",
    "gs": "gs",
    "gcs": "gs",
    "az": "az",
    "abfs": "az",
    "abfss": "az",
    "hf": "hf",
}
"""In these schemes the options choose the server, and the URL only a bucket on it."""
_LINKS = re.compile(r"::(?![^\[]*\])")
"""What joins the links of a chain, and is not inside the brackets of an IPv6 address."""
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}


@dataclass(frozen=True)
class Place:
    """A location, with the options that are meant for its store.

    Attributes:
        url: An absolute path, or a URL.
        options: What opens it. A pickle leaves out their secrets, and those of the URL.
    """

    url: str
    options: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)

    @classmethod
    def of(cls, url: object, options: Options = None) -> Place:
        """Check what a caller typed."""
        text = check_url(url, options)
        return cls(local_path(text) or text, dict(options or {}))

    def __str__(self) -> str:
        return redact(self.url)

    def __repr__(self) -> str:
        return f"Place({str(self)!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return reduce_confidentially(Place, self.url, self.options)

    @property
    def service(self) -> str:
        """Who receives the options. It is the same for two places only if that is. A path has none."""
        scheme = scheme_of(self.url)
        if scheme in ("", "file", "local", "memory"):
            return ""
        if scheme in _CLOUDS or scheme in _DEFAULT_PORTS:
            return _service_of_link(self.url)
        # An fsspec chain, such as zip://a.tar::s3://bucket/shards.zip, reads from its last link.
        *outer, last = _LINKS.split(self.url)
        return "::".join([*(link.partition("://")[0] for link in outer), _service_of_link(last)])

    @property
    def holds_secrets(self) -> bool:
        return str(self) != self.url or holds_secrets(self.options)

    def storage(self) -> Storage:
        """The objects under it."""
        return resolve(self.url, self.options)

    def files(self) -> Files:
        """What serves the file there, and the others of its service."""
        return files_at(self.url, self.options)


def _service_of_link(url: str) -> str:
    scheme, separator, rest = url.partition("://")
    scheme = scheme.lower()
    if not separator:
        return scheme
    try:
        host = urlsplit("//" + rest).netloc
    except ValueError:
        host = redact(url).partition("://")[2]
    user, _, host = host.lower().rpartition("@")
    if scheme not in _CLOUDS:
        return f"{scheme}://{host.removesuffix(_DEFAULT_PORTS.get(scheme, ''))}"
    # In abfs://container@account.dfs.core.windows.net, the URL does choose the server.
    if user and _CLOUDS[scheme] == "az":
        return f"az://{host}"
    return _CLOUDS[scheme]


class Grant:
    """Options, and the one service that may be given them. Every expanded location of a job passes here.

    Options that came with a remote dataset, list or mix file are for its service, and other places get none.
    Options that came with no such place are for the first service that would be sent a secret from them.
    """

    def __init__(self, options: Options) -> None:
        check_url(".", options)
        self._options = dict(options or {})
        self._service: str | None = None
        self._is_settled = False
        """Whether a place of another service gets no options, and is not refused as ambiguous."""

    @classmethod
    def beside(cls, url: Url, options: Options, own_options: Options | Grant = None) -> Grant:
        """For a job's other places: their `own_options`, or else the `options` of the dataset at `url`."""
        if isinstance(own_options, Grant):
            return own_options
        if own_options is not None:
            return cls(own_options)
        grant = cls(options)
        if isinstance(url, Storage):
            address = address_of(url)
            url = address[0] if address else "."
        if isinstance(url, str | os.PathLike):
            grant._service = Place.of(url).service or None
            grant._is_settled = grant._service is not None
        return grant

    def place(self, url: object) -> Place:
        """The location, with the options if they are for its service."""
        place = Place.of(url)
        service = place.service
        if not service or not self._options:
            return place
        # A remote file may name a bucket, whose server the options choose, but not a server.
        may_be_chosen = self._service is None and service in _CLOUDS.values()
        if service != self._service and self._is_settled and not may_be_chosen:
            return place
        if service != self._service and self._would_send_secrets(service):
            if self._service is not None:
                raise UsageError(
                    f"The options hold credentials, and it is not clear whether those are for "
                    f"{self._service} or for {service}. Take the files of each store in a call of its own."
                )
            self._service = service
        return Place(place.url, self._options)

    def settle(self) -> None:
        """Keep the options from any further service. What a remote file names must not choose one."""
        self._is_settled = True

    def _would_send_secrets(self, service: str) -> bool:
        if service.startswith(("http://", "https://")):
            return bool(self._options.get("headers"))
        return holds_secrets(self._options)
