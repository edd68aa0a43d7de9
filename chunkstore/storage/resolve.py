"""From what the user typed to a store. A remote store is slow to import, so that waits until it is used."""

from __future__ import annotations

import os
from collections.abc import Mapping, MutableMapping
from typing import Any

from chunkstore.errors import UsageError
from chunkstore.storage import memory
from chunkstore.storage.base import Files, Storage, UrlStorage
from chunkstore.storage.local import LocalFiles, LocalStorage
from chunkstore.storage.prefixed import PrefixedStorage, child
from chunkstore.storage.urls import local_path, redact, scheme_of

Url = str | os.PathLike[str] | Storage | MutableMapping[str, bytes]
Options = Mapping[str, Any] | None

_S3 = ("s3", "s3a")
_HTTP = ("http", "https")


def resolve(url: Url, storage_options: Options = None) -> Storage:
    """The store at a path or URL. Nothing is created, and a store of our own makes no request."""
    if isinstance(url, Storage):
        return url
    if isinstance(url, MutableMapping):
        return memory.MappingStorage(url)
    text = check_url(url, storage_options)
    path = local_path(text)
    if path is not None:
        return LocalStorage(path)
    options = dict(storage_options or {})
    scheme = scheme_of(text)
    if scheme == "memory":
        folder = text[len("memory://") :].strip("/")
        return child(memory.SHARED, folder + "/" if folder else "")
    if scheme in _S3:
        from chunkstore.storage.s3 import S3Storage

        return S3Storage(text, options)
    if scheme in _HTTP:
        from chunkstore.storage.http import HttpStorage

        return HttpStorage(text, options)
    from chunkstore.storage.fsspec import FsspecStorage

    return FsspecStorage(text, options)


def files_at(url: Any, options: Options = None) -> Files:
    """What serves the file at this URL, and the others of its store."""
    text = check_url(url, options)
    if local_path(text) is not None:
        return LocalFiles()
    options = dict(options or {})
    if scheme_of(text) in _S3:
        from chunkstore.storage.s3 import S3Files

        return S3Files(options)
    if scheme_of(text) in _HTTP:
        from chunkstore.storage.http import HttpFiles

        return HttpFiles(options)
    from chunkstore.storage.fsspec import FsspecFiles

    return FsspecFiles(options)


def address_of(storage: Storage) -> tuple[str, dict[str, Any], str] | None:
    """The URL, options and prefix for which `child(resolve(url, options), prefix)` is the same store.

    A store in memory has none, and nor has one of the user's own class.
    """
    if type(storage) is PrefixedStorage:
        address = address_of(storage.parent)
        if address is None:
            return None
        url, options, prefix = address
        return url, options, prefix + storage.prefix
    if type(storage) is LocalStorage:
        return storage.root, {}, ""
    if isinstance(storage, UrlStorage):
        return storage.url, storage.options, ""
    return None


def check_url(url: object, storage_options: object) -> str:
    """`url` as text, once it and its options are known to be of the right kind."""
    if not isinstance(url, str | os.PathLike):
        raise UsageError(f"A location must be a path, a URL or a Storage, not {type(url).__name__}.")
    if storage_options is not None and not isinstance(storage_options, Mapping):
        raise UsageError(f"storage_options must be a dict, not {type(storage_options).__name__}.")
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
    return text
