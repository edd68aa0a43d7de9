"""`ReadOptions`: how a dataset was opened."""

from __future__ import annotations

from dataclasses import dataclass

from chunkstore.read.fetching import INDEX_MEMORY, ONE_PASS_MEMORY
from chunkstore.read.tar_locations import OWN_STORE, TarAccess
from chunkstore.storage.cache import DiskCache


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """All that decides how a version is read, and nothing that decides what it holds."""

    cache: DiskCache | None = None
    memory_map: bool = True
    memory: int = INDEX_MEMORY
    """The bytes of indexes and small fields that are kept."""
    tars: TarAccess = OWN_STORE


DEFAULT = ReadOptions()
ONE_PASS = ReadOptions(memory=ONE_PASS_MEMORY)
"""For a job that reads each thing once."""
