"""From what the user typed to a store."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from chunkstore.errors import UsageError
from chunkstore.storage import memory
from chunkstore.storage.base import Storage
from chunkstore.storage.local import LocalStorage
from chunkstore.storage.names import local_path, redact, scheme_of
from chunkstore.storage.prefixed import child

Url = str | os.PathLike[str] | Storage
Options = Mapping[str, Any] | None


def resolve(url: Url, storage_options: Options = None) -> Storage:
    """The store at a path or URL. No request is made, and nothing is created."""
    if isinstance(url, Storage):
        return url
    text = check_url(url, storage_options)
    if (path := local_path(text)) is not None:
        return LocalStorage(path)
    options = dict(storage_options or {})
    scheme = scheme_of(text)
    if scheme == "memory":
        folder = text[len("memory://") :].strip("/")
        return child(memory.SHARED, folder and folder + "/")
    if scheme in ("s3", "s3a"):
        from chunkstore.storage.s3 import S3Storage

        return S3Storage(text, options)
    if scheme in ("http", "https"):
        from chunkstore.storage.http import HttpStorage

        return HttpStorage(text, options)
    from chunkstore.storage.fsspec import FsspecStorage

    return FsspecStorage(text, options)


def check_url(url: object, storage_options: object) -> str:
    """`url` as text, once it and its options are known to be of the right kind."""
    if not isinstance(url, str | os.PathLike):
        raise UsageError(f"A location must be a path, a URL or a Storage, not {type(url).__name__}.")
    if storage_options is not None and not isinstance(storage_options, Mapping):
        raise UsageError(f"storage_options must be a dict, not {type(storage_options).__name__}.")
    text = os.fsdecode(url)
    if not text:
        raise UsageError("The location is empty. Give a path or a URL; '.' is the current folder.")
    scheme, _, rest = text.partition(":/")
    if scheme in ("s3", "gs", "az", "http", "https", "memory") and not rest.startswith("/"):
        raise UsageError(
            f"{redact(f'{scheme}://{rest}')} has lost a slash, as URLs do in a pathlib.Path. "
            f"Pass it as a str that starts with {scheme}://."
        )
    return text
