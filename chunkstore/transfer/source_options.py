"""Decides whether a job may use a dataset's `storage_options` for its sources too."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from typing import Any

from chunkstore.read.tar_locations import Address
from chunkstore.storage.base import Storage
from chunkstore.storage.resolve import Options, address_of
from chunkstore.storage.urls import scheme_of


def with_shared_options(sources: Any, root: Storage, options: Options) -> tuple[Any, Options]:
    """The sources, which can still be iterated, and the options for them where the caller has given none.

    Options may hold the dataset's credentials, which never go to another store. A local dataset needs none,
    so those given with it are meant for the sources.
    """
    address = address_of(root)
    if address is None or not address[1]:
        return sources, options
    if isinstance(sources, Iterator):
        sources = list(sources)
    is_several = isinstance(sources, Iterable) and not isinstance(sources, str | dict)
    given = sources if is_several else [sources]
    urls = [os.path.expandvars(source) for source in given if isinstance(source, str)]
    if all(_service_of(url) == _service_of(address[0]) for url in urls if scheme_of(url) not in ("", "file")):
        return sources, options
    return sources, None


def _service_of(url: str) -> str:
    """The options name an S3 service, so they reach no other, whichever bucket a URL names."""
    store = Address.of(url).store
    return "s3" if store.startswith("s3:") else store
