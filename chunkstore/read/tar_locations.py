"""Where a dataset's tars are, and which of them a reader may follow it to. No file is read here."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from chunkstore.errors import UsageError
from chunkstore.storage.base import Storage
from chunkstore.storage.confidential import reduce_confidentially
from chunkstore.storage.grant import Grant
from chunkstore.storage.place import Address, Place
from chunkstore.storage.resolve import Options, place_of
from chunkstore.storage.urls import check_name, local_path, scheme_of

ROOTS_VARIABLE = "CHUNKSTORE_SOURCE_ROOTS"


@dataclass(frozen=True)
class TarAccess:
    """A caller's `source_root=` and `source_options=`."""

    root: str | None = None
    options: Options = None

    @classmethod
    def of(cls, root: str | os.PathLike[str] | None, options: Options) -> TarAccess:
        place = Place.of("." if root is None else root, options)
        return cls(None if root is None else place.url, options)

    @property
    def holds_secrets(self) -> bool:
        return Place(self.root or "", self.options or {}).holds_secrets

    def __reduce__(self) -> tuple[Any, ...]:
        build = partial(_access_of, has_options=self.options is not None)
        return reduce_confidentially(build, self.root or "", self.options or {})


def _access_of(root: str, options: Options, has_options: bool) -> TarAccess:
    return TarAccess(root or None, options if has_options else None)


OWN_STORE = TarAccess()


class Candidate(NamedTuple):
    """A place to look for a tar: an object of a store or, with no store, a file of this machine."""

    storage: Storage | None
    name: str

    def __str__(self) -> str:
        return self.name if self.storage is None else f"{str(self.storage).rstrip('/')}/{self.name}"


def home_of(storage: Storage) -> Address | None:
    """Where a dataset is, if a relative path can lead from there."""
    home = place_of(storage)
    if home is None:
        return Address.parse(str(storage)) if str(storage).startswith("memory://") else None
    place, prefix = home
    if not place.scheme:
        return Place(os.path.join(place.url, prefix)).real_address
    if "::" in place.url:
        return None
    store, path = place.address
    return Address(store, posixpath.normpath(posixpath.join(path, prefix)))


def location_of(place: Place, storage: Storage) -> str:
    """What a dataset in `storage` records of a tar: a relative path within its own store, else a URL."""
    if not place.scheme:
        # ".." must lead to the same folder when it is taken literally.
        folder, name = os.path.split(place.url)
        place = Place(os.path.join(os.path.realpath(folder), name))
    tar = place.address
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
            found.add(recorded if recorded.store else Place.of(recorded.path).real_address)
        for storage, name in self._allowed(location, recorded):
            if storage is None:
                found.add(Place.of(name).real_address)
            else:
                store, folder = Place.of(str(storage)).address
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
        name = address and address.name_in(Place.of(root).real_address)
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
        home = place_of(self._storage)
        if home is None or self._home.store.startswith("s3:"):
            return self._home.store
        url = urlsplit(home[0].url)
        query = "?" + url.query if url.query else ""
        return f"{url.scheme}://{url.netloc}/{query}"

    def _place_of(self, root: str) -> Place:
        """The tars' options are for the roots that the caller named, and the dataset's for its own bucket."""
        store = Place.of(root).address.store
        named = _listed_roots() if self._access.root is None else [self._access.root]
        is_for_tars = not named or any(Place.of(other).address.store == store for other in named)
        if self._access.options is not None and is_for_tars:
            grant = Grant(self._access.options)
            # The caller's list says whose they are, and not the root that the dataset leads to first.
            for other in named:
                grant.place(other)
            return grant.place(root)
        home = place_of(self._storage)
        if home and self._home and store == self._home.store:
            return Grant.beside(self._storage, home[0].options).place(root)
        return Place.of(root)
