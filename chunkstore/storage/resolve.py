"""From what the user gave as a dataset's location to its store, and back."""

from __future__ import annotations

import os
from collections.abc import Mapping, MutableMapping
from typing import Any

from chunkstore.storage.base import Storage, UrlStorage
from chunkstore.storage.local import LocalStorage
from chunkstore.storage.memory import MappingStorage
from chunkstore.storage.place import Place
from chunkstore.storage.prefixed import PrefixedStorage

Url = str | os.PathLike[str] | Storage | MutableMapping[str, bytes]
Options = Mapping[str, Any] | None


def resolve(url: Url, storage_options: Options = None) -> Storage:
    if isinstance(url, Storage):
        return url
    if isinstance(url, MutableMapping):
        return MappingStorage(url)
    return Place.of(url, storage_options).storage()


def place_of(storage: Storage) -> tuple[Place, str] | None:
    """Where a store was opened, and its prefix there. One in memory, or the user's own, has neither."""
    if type(storage) is PrefixedStorage:
        parent = place_of(storage.parent)
        return parent and (parent[0], parent[1] + storage.prefix)
    if type(storage) is LocalStorage:
        return Place(storage.root), ""
    if isinstance(storage, UrlStorage):
        return Place(storage.url, storage.options), ""
    return None
