"""The interface between chunkstore and a place that keeps bytes."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from chunkstore.format.byte_ranges import Buffer, Range


class ObjectInfo(NamedTuple):
    """One entry of a listing. `mtime` is in seconds since 1970, by the store's own clock."""

    name: str
    size: int
    mtime: float


class Stat(NamedTuple):
    """A file outside any dataset. `stamp` changes when its content does, or is empty if nothing tells."""

    size: int | None
    stamp: str
    ranges: bool = True
    """Whether it can be read from the middle."""


class Storage(ABC):
    """Named byte strings under one root. Names are relative, with `/` between their parts.

    A provider implements the five abstract methods; the others have working defaults. It must be safe
    across threads and `fork`, and it must pickle to be used from worker processes.
    """

    remote: bool = False
    """Whether a request is slow enough that reads should be merged, made ahead and cached."""

    listable: bool = True
    """Whether `list` works. A store that cannot list is read-only."""

    in_process: bool = False
    """Whether the objects live in this process's memory, so that only threads can share them."""

    endpoint: str = ""
    """The server, where `str(storage)` could mean a place on any of several."""

    @abstractmethod
    def read(self, name: str, start: int = 0, end: int | None = None) -> bytes:
        """Return the bytes from `start` up to `end`, or fewer only if the object ends first.

        Raises `FileNotFoundError` if there is no such object.
        """

    @abstractmethod
    def put(self, name: str, data: bytes) -> None:
        """Store an object, replacing any other. It appears whole or not at all, and is durable on return."""

    @abstractmethod
    def create(self, name: str, data: bytes) -> None:
        """Like `put`, but raise `FileExistsError` if the name is taken. Of racing callers, one wins."""

    @abstractmethod
    def list(self, prefix: str = "") -> Iterator[ObjectInfo]:
        """Yield every object under the folder `prefix` (empty, or ending in `/`), sorted by name."""

    @abstractmethod
    def delete(self, name: str) -> None:
        """Remove an object, if it exists."""

    def read_ranges(self, ranges: Sequence[Range]) -> Sequence[bytes | None]:
        """`read` each range, as concurrently as suits the store. A missing object gives `None`."""
        results: list[bytes | None] = []
        for name, start, end in ranges:
            try:
                results.append(self.read(name, start, end))
            except FileNotFoundError:
                results.append(None)
        return results

    def put_parts(self, name: str, parts: Sequence[Buffer]) -> None:
        """`put` the parts, joined."""
        self.put(name, b"".join(parts))

    def mappable_path(self, name: str) -> str | None:
        """The object's file, if it is on a local disk where mapping it into memory is safe."""
        return None

    def check_exclusive_create(self) -> None:
        """Raise `StorageError` if the store is read-only or lets `create` replace an object."""
        return None

    def __str__(self) -> str:
        """The location, for messages and to tell stores apart. It holds no secret."""
        return f"<{type(self).__name__}>"
