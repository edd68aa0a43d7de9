"""`Place`: a location that has been parsed once, with its own options."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from chunkstore.errors import UsageError
from chunkstore.storage import memory
from chunkstore.storage.base import Files, Storage
from chunkstore.storage.confidential import holds_secrets, reduce_confidentially
from chunkstore.storage.local import LocalFiles, LocalStorage
from chunkstore.storage.prefixed import child
from chunkstore.storage.urls import local_path, redact, scheme_of

CLOUDS = {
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
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}
_STORES = {"s3": "S3", "gs": "Google", "az": "Azure", "http": "Http", "https": "Http"}
"""The schemes that have a module of their own. fsspec serves the others."""
_LINKS = re.compile(r"::(?![^\[]*\])")
"""What joins the links of a chain, and is not inside the brackets of an IPv6 address."""


class Address(NamedTuple):
    """A place as a dataset may record it: with no credentials, no quoting, and `/` between its parts."""

    store: str
    """A bucket or a host, as a URL; or empty for this machine."""
    path: str

    @classmethod
    def parse(cls, text: str) -> Address:
        """The reverse of `str`."""
        scheme = scheme_of(text)
        if not scheme:
            return cls("", text)
        rest = text.partition("://")[2]
        host, _, path = rest.partition("/")
        if CLOUDS.get(scheme) == "s3":
            from chunkstore.storage.s3_bucket import split_url

            scheme = "s3"
            host, path = split_url(text)
        elif scheme == "memory":
            host = ""
            path = rest
        return cls(f"{scheme}://{host}", "/" + path.strip("/"))

    def __str__(self) -> str:
        if self.store.endswith("/"):
            return self.store + self.path.removeprefix("/")
        return self.store + self.path

    def name_in(self, folder: Address) -> str | None:
        """Its name inside the folder, if it is there."""
        prefix = folder.path.rstrip("/") + "/"
        if self.store == folder.store and self.path.startswith(prefix):
            return self.path.removeprefix(prefix)
        return None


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
    def of(cls, url: object, options: Mapping[str, Any] | None = None) -> Place:
        """Check what a caller typed."""
        if not isinstance(url, str | os.PathLike):
            raise UsageError(f"A location must be a path, a URL or a Storage, not {type(url).__name__}.")
        if options is not None and not isinstance(options, Mapping):
            raise UsageError(f"storage_options must be a dict, not {type(options).__name__}.")
        text = os.fsdecode(url)
        if not text:
            raise UsageError("The location is empty. Give a path or a URL; '.' is the current folder.")
        # On Windows, a pathlib.Path also turns the slashes round.
        scheme, _, rest = text.replace(os.sep, "/").partition(":/")
        if scheme in ("s3", "gs", "az", "http", "https", "memory") and not rest.startswith("/"):
            raise UsageError(
                f"{redact(f'{scheme}://{rest}')} has lost a slash, as URLs do in a pathlib.Path. "
                f"Pass it as a str that starts with {scheme}://."
            )
        return cls(local_path(text) or text, dict(options or {}))

    def __str__(self) -> str:
        return redact(self.url)

    def __repr__(self) -> str:
        return f"Place({str(self)!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return reduce_confidentially(Place, self.url, self.options)

    @property
    def scheme(self) -> str:
        """In lower case, with any fsspec chain in front of it. A path has none."""
        return scheme_of(self.url)

    @property
    def address(self) -> Address:
        if not self.scheme:
            return Address("", self.url.replace(os.sep, "/"))
        address = Address.parse(str(self))
        if self.scheme in _DEFAULT_PORTS:
            return address._replace(path=unquote(address.path, errors="surrogateescape"))
        return address

    @property
    def real_address(self) -> Address:
        """The same for every way to name a local file."""
        return self.address if self.scheme else Place(os.path.realpath(self.url)).address

    @property
    def service(self) -> str:
        """Who receives the options. It is the same for two places only if that is. A path has none."""
        scheme = self.scheme
        if scheme in ("", "memory"):
            return ""
        if scheme in CLOUDS or scheme in _DEFAULT_PORTS:
            return _service_of_link(self.url)
        # An fsspec chain, such as zip://a.tar::s3://bucket/shards.zip, reads from its last link.
        *outer, last = _LINKS.split(self.url)
        return "::".join([*(link.partition("://")[0] for link in outer), _service_of_link(last)])

    @property
    def holds_secrets(self) -> bool:
        return str(self) != self.url or holds_secrets(self.options)

    def storage(self) -> Storage:
        """The objects under it. Nothing is created, and a store of our own makes no request."""
        if not self.scheme:
            return LocalStorage(self.url)
        if self.scheme == "memory":
            folder = self.address.path.strip("/")
            return child(memory.SHARED, folder + "/" if folder else "")
        return self._remote("Storage")(self.url, dict(self.options))

    def files(self) -> Files:
        """What serves the file there, and the others of its service."""
        return self._remote("Files")(dict(self.options)) if self.scheme else LocalFiles()

    def _remote(self, role: str) -> Any:
        """A remote store is slow to import, so that waits until it is used."""
        kind = _STORES.get(CLOUDS.get(self.scheme, self.scheme), "Fsspec")
        return getattr(import_module(f"chunkstore.storage.{kind.lower()}"), kind + role)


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
    if scheme not in CLOUDS:
        return f"{scheme}://{host.removesuffix(_DEFAULT_PORTS.get(scheme, ''))}"
    # In abfs://container@account.dfs.core.windows.net, the URL does choose the server.
    if user and CLOUDS[scheme] == "az":
        return f"az://{host}"
    return CLOUDS[scheme]
