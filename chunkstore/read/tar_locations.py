"""Where a dataset's tars are, and which of them a reader may follow it to. No file is read here."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from chunkstore.errors import UsageError
from chunkstore.storage.base import Storage
from chunkstore.storage.confidential import reduce_confidentially
from chunkstore.storage.place import Grant, Place
from chunkstore.storage.resolve import Options, address_of, check_url
from chunkstore.storage.urls import check_name, local_path, redact, scheme_of

ROOTS_VARIABLE = "CHUNKSTORE_SOURCE_ROOTS"


@dataclass(frozen=True)
class TarAccess:
    """A caller's `source_root=` and `source_options=`."""

    root: str | None = None
    options: Options = None

    @classmethod
    def of(cls, root: str | os.PathLike[str] | None, options: Options) -> TarAccess:
        text = check_url("." if root is None else root, options)
        if root is None:
            return cls(None, options)
        return cls(local_path(text) or text, options)

    def __reduce__(self) -> tuple[Any, ...]:
        build = partial(_access_of, has_options=self.options is not None)
        return reduce_confidentially(build, self.root or "", self.options or {})


def _access_of(root: str, options: Options, has_options: bool) -> TarAccess:
    return TarAccess(root or None, options if has_options else None)


OWN_STORE = TarAccess()


class Address(NamedTuple):
    """A file or a folder, with no credentials, no quoting, and `/` between its parts."""

    store: str
    """A bucket or a host, as a URL; or empty for this machine."""
    path: str

    @classmethod
    def of(cls, url: str) -> Address:
        path = local_path(url)
        if path is not None:
            return cls("", path.replace(os.sep, "/"))
        address = cls.parse(redact(url))
        if scheme_of(url) in ("http", "https"):
            return cls(address.store, unquote(address.path, errors="surrogateescape"))
        return address

    @classmethod
    def parse(cls, text: str) -> Address:
        """From a URL, or from what `str` makes of an address."""
        scheme = scheme_of(text)
        if not scheme:
            return cls("", text)
        rest = text.partition("://")[2]
        host, _, path = rest.partition("/")
        if scheme in ("s3", "s3a"):
            from chunkstore.storage.s3_bucket import split_url

            scheme = "s3"
            host, path = split_url(text)
        elif scheme == "memory":
            host = ""
            path = rest
        return cls(f"{scheme}://{host}", "/" + path.strip("/"))

    def __str__(self) -> str:
        return (
            self.store + self.path.removeprefix("/") if self.store.endswith("/") else self.store + self.path
        )

    def name_in(self, folder: Address) -> str | None:
        """Its name inside the folder, if it is there."""
        prefix = folder.path.rstrip("/") + "/"
        if self.store == folder.store and self.path.startswith(prefix):
            return self.path.removeprefix(prefix)
        return None


class Candidate(NamedTuple):
    """A place to look for a tar: an object of a store or, with no store, a file of this machine."""

    storage: Storage | None
    name: str

    def __str__(self) -> str:
        return self.name if self.storage is None else f"{str(self.storage).rstrip('/')}/{self.name}"


def home_of(storage: Storage) -> Address | None:
    """Where a dataset is, if a relative path can lead from there."""
    address = address_of(storage)
    if address is None:
        return Address.of(str(storage)) if str(storage).startswith("memory://") else None
    url, _, prefix = address
    if local_path(url) is not None:
        return Address.of(os.path.realpath(os.path.join(url, prefix)))
    if "::" in url:
        return None
    store, path = Address.of(url)
    return Address(store, posixpath.normpath(posixpath.join(path, prefix)))


def location_of(place: Place, storage: Storage) -> str:
    """What a dataset in `storage` records of a tar: a relative path within its own store, else a URL."""
    url = place.url
    path = local_path(url)
    if path is not None:
        # ".." must lead to the same folder when it is taken literally.
        folder, name = os.path.split(path)
        url = os.path.join(os.path.realpath(folder), name)
    tar = Address.of(url)
    home = home_of(storage)
    if home is None or home.store != tar.store:
        return str(tar)
    if not tar.store:
        with suppress(ValueError):  # It is on another drive.
            return os.path.relpath(tar.path, home.path).replace(os.sep, "/")
        return str(tar)
    if place.storage().endpoint != storage.endpoint:
        return str(tar)
    return posixpath.relpath(tar.path, home.path)


def real_address(url: str) -> Address:
    """The same for every way to name a local file."""
    path = local_path(url)
    return Address.of(url if path is None else os.path.realpath(path))


def is_relative(location: str) -> bool:
    return not scheme_of(location) and not location.startswith("/") and not os.path.isabs(location)


def _listed_roots() -> list[str]:
    return [prefix.strip() for prefix in os.environ.get(ROOTS_VARIABLE, "").split(",") if prefix.strip()]


class TarLocator:
    """Turns recorded locations into the places that the reader has allowed.

    Those are the dataset's own store, the caller's `source_root`, and the prefixes in the environment. A
    location only ever becomes a name inside one of them, so a dataset cannot choose a host or a protocol.
    """

    def __init__(self, storage: Storage, access: TarAccess) -> None:
        self._storage = storage
        self._access = access
        self._home = home_of(storage)
        self._stores: dict[str, Storage] = {}

    def address(self, location: str) -> Address | None:
        """Where the dataset says that a tar is."""
        if not is_relative(location):
            store, path = Address.parse(location)
        elif self._home:
            store = self._home.store
            path = posixpath.join(self._home.path, location)
        else:
            return None
        return Address(store, posixpath.normpath(path.replace(os.sep, "/")))

    def candidates(self, location: str) -> list[Candidate]:
        """The best first. Raises `UsageError` if there is none."""
        address = self.address(location)
        found = dict.fromkeys(self._allowed(location, address))
        if not found:
            folder = posixpath.dirname(str(address)) + "/" if address else "..."
            raise UsageError(
                f"The dataset at {self._storage} keeps values in {location}, which is outside its own "
                f"store. To allow that, pass source_root={folder!r}, or list that prefix in "
                f"{ROOTS_VARIABLE}."
            )
        return list(found)

    def all_addresses(self, location: str) -> set[Address]:
        """Wherever a tar is recorded to be, or may have moved to."""
        recorded = self.address(location)
        found = set()
        if recorded:
            found.add(recorded if recorded.store else real_address(recorded.path))
        for storage, name in self._allowed(location, recorded):
            if storage is None:
                found.add(real_address(name))
            else:
                store, folder = Address.of(str(storage))
                found.add(Address(store, posixpath.join(folder, name)))
        return found

    def _allowed(self, location: str, address: Address | None) -> Iterator[Candidate]:
        root = self._access.root
        if root is not None:
            yield from self._as_recorded(root, address)
            # The tars may have moved there, with or without the folders that they were in.
            parts = Address.parse(location).path.split("/")
            for first in range(len(parts)):
                yield from self._inside(root, "/".join(parts[first:]))
        if address and self._home and address.store == self._home.store:
            if address.store:
                yield from self._inside(self._own_root(), address.path.lstrip("/"))
            else:
                yield Candidate(None, address.path)
        for prefix in _listed_roots():
            yield from self._as_recorded(prefix, address)

    def _as_recorded(self, root: str, address: Address | None) -> Iterator[Candidate]:
        name = address and address.name_in(real_address(root))
        if name:
            yield from self._inside(root, name)

    def _inside(self, root: str, name: str) -> Iterator[Candidate]:
        try:
            check_name(name)
        except UsageError:
            return
        path = local_path(root)
        if path is not None:
            yield Candidate(None, os.path.join(os.path.realpath(path), name).replace(os.sep, "/"))
            return
        if root not in self._stores:
            self._stores[root] = self._place_of(root).storage()
        yield Candidate(self._stores[root], name)

    def _own_root(self) -> str:
        """The dataset's bucket or host, with whatever credentials its own URL has."""
        assert self._home
        address = address_of(self._storage)
        if address is None or self._home.store.startswith("s3:"):
            return self._home.store
        url = urlsplit(address[0])
        query = "?" + url.query if url.query else ""
        return f"{url.scheme}://{url.netloc}/{query}"

    def _place_of(self, root: str) -> Place:
        """The tars' options are for the roots that the caller named, and the dataset's for its own bucket."""
        store = Address.of(root).store
        named = _listed_roots() if self._access.root is None else [self._access.root]
        is_for_tars = not named or any(Address.of(other).store == store for other in named)
        if self._access.options is not None and is_for_tars:
            grant = Grant(self._access.options)
            # The caller's list says whose they are, and not the root that the dataset leads to first.
            for other in named:
                grant.place(other)
            return grant.place(root)
        address = address_of(self._storage)
        if address and self._home and store == self._home.store:
            return Grant.beside(self._storage, address[1]).place(root)
        return Place.of(root)
