"""The interfaces between chunkstore and a place that keeps bytes."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from typing import Any, NamedTuple, Protocol

from chunkstore.errors import StorageError
from chunkstore.format.byte_ranges import Buffer, Range
from chunkstore.format.names import probe_name
from chunkstore.storage.confidential import reduce_confidentially
from chunkstore.storage.urls import redact


class ObjectInfo(NamedTuple):
    """One entry of a listing. `mtime` is in seconds since 1970, by the store's own clock.

    Example:
        >>> cs.ObjectInfo("latest", size=412, mtime=1.7e9).size
        412
    """

    name: str
    size: int
    mtime: float


class Storage(ABC):
    """Named byte strings under one root. Names are relative, with `/` between their parts.

    A provider implements the five abstract methods; the others have working defaults. It must be safe
    across threads and `fork`, and it must pickle to be used from worker processes.

    Example:
        >>> class Announcing(cs.MemoryStorage):
        ...     def delete(self, name):
        ...         print("deleting", name)
        ...         super().delete(name)
        >>> cs.create(Announcing()).close()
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
        """Return the bytes of the object `name` from `start` up to `end`, or fewer if it ends first.

        Raises `FileNotFoundError` if there is no such object.
        """

    @abstractmethod
    def put(self, name: str, data: bytes) -> None:
        """Store `data` as `name`, replacing any other. It appears whole or not at all, and is durable."""

    @abstractmethod
    def create(self, name: str, data: bytes) -> None:
        """`put` the `data`, but raise `FileExistsError` if the `name` is taken. Of racers, one wins."""

    @abstractmethod
    def list(self, prefix: str = "") -> Iterator[ObjectInfo]:
        """Yield every object under the folder `prefix` (empty, or ending in `/`).

        Any order is right. With names in sorted order, the newest version is found sooner.
        """

    @abstractmethod
    def delete(self, name: str) -> None:
        """Remove the object `name`, if it exists."""

    def read_ranges(self, ranges: Sequence[Range]) -> Sequence[bytes | None]:
        """`read` the `ranges`, as concurrently as suits the store. A missing object gives `None`."""
        results: list[bytes | None] = []
        for name, start, end in ranges:
            try:
                results.append(self.read(name, start, end))
            except FileNotFoundError:
                results.append(None)
        return results

    def put_parts(self, name: str, parts: Sequence[Buffer]) -> None:
        """`put` the `parts`, joined, as `name`."""
        self.put(name, b"".join(parts))

    def offer(self, name: str, data: bytes) -> None:
        """`put` `data` that readers can do without as `name`. A store may drop it rather than wait."""
        self.put(name, data)

    def mappable_path(self, name: str) -> str | None:
        """The file of the object `name`, if it is on a local disk where mapping it is safe."""
        return None

    def check_exclusive_create(self) -> None:
        """Raise `StorageError` if the store is read-only or lets `create` replace an object."""
        return None

    def __str__(self) -> str:
        """The location, for messages and to tell stores apart. It holds no secret."""
        return f"<{type(self).__name__}>"


def requests_at_once(storage: Storage) -> int:
    """The `threads` of an `ordered_map` of small requests."""
    return 16 if storage.remote else 0


def has_location(storage: Storage) -> bool:
    """Whether `str(storage)` tells it from other stores. The default names only its class."""
    return not re.match(r"<\w+>(/|$)", str(storage))


class UrlStorage(Storage):
    """A remote store that its URL and options describe in full."""

    remote = True

    def __init__(self, url: str, options: dict[str, Any]) -> None:
        self.url = url
        self.options = options

    def __reduce__(self) -> tuple[Any, ...]:
        return reduce_confidentially(type(self), self.url, self.options)

    def __str__(self) -> str:
        return redact(self.url).rstrip("/")


def read_if_there(storage: Storage, name: str) -> bytes | None:
    with suppress(FileNotFoundError):
        return storage.read(name)
    return None


def probe_exclusive_create(storage: Storage, create: Callable[[str, bytes], None], cause: str) -> None:
    """Raise `StorageError` unless `create` refuses a name that is taken. `cause` says why it might not.

    `create` must not stand in for a missing condition with a look beforehand; it raises
    `NotImplementedError` where the store says that it has none.
    """
    name = probe_name()
    storage.put(name, b"first")
    try:
        create(name, b"second")
    except FileExistsError:
        return
    except NotImplementedError:
        pass
    finally:
        with suppress(StorageError):
            storage.delete(name)
    raise needs_single_writer(cause)


def needs_single_writer(cause: str) -> StorageError:
    return StorageError(
        f"{cause}, so two writers could overwrite each other's commits. "
        "Pass single_writer=True if only one will ever write at a time."
    )


class Stat(NamedTuple):
    """A file outside any dataset. `stamp` changes when its content does, or is empty if nothing tells."""

    size: int | None
    stamp: str
    ranges: bool = True
    """Whether it can be read from the middle."""


class Reader(Protocol):
    """A file that is being read from front to back. A remote one with ranges has `read_at(start, end)`."""

    def readinto(self, buffer: memoryview, /) -> int: ...
    def close(self) -> None: ...


class Sink(ABC):
    """A file that is being written. Its owner must call `publish` or `discard`, as `publishing` does."""

    @abstractmethod
    def write(self, parts: Sequence[Buffer]) -> None:
        """The parts must not change afterwards."""

    @abstractmethod
    def publish(self) -> None:
        """Give the file its name, replacing any other. Until then, nothing new has that name."""

    @abstractmethod
    def discard(self) -> None:
        """Remove what was written. It may follow a `publish` that failed."""


@contextmanager
def publishing(sink: Sink) -> Iterator[Sink]:
    try:
        yield sink
        sink.publish()
    except BaseException:
        sink.discard()
        raise


class Files(ABC):
    """Whole files outside any dataset, such as shards. They are named by whole paths or URLs."""

    remote = True

    @abstractmethod
    def stat(self, url: str) -> Stat | None:
        """`None` unless it is a file."""

    @abstractmethod
    def children(self, url: str) -> dict[str, bool]:
        """The names in a folder, and whether each is a folder. Anything else has none."""

    @abstractmethod
    def read(self, url: str, stat: Stat | None = None) -> Reader:
        """Open a file. Given its `stat`, a remote store saves a request, and notices a change."""

    @abstractmethod
    def write(self, url: str) -> Sink:
        """Start a file, making its folders if need be."""

    @abstractmethod
    def remove(self, url: str) -> None:
        """Remove a file, if it exists."""

    def remove_leftovers(self, urls: Iterable[str]) -> None:
        """Remove the temporary files that killed writes of these files have left. None may be under way."""
        return None

    def read_bytes(self, url: str, limit: int = 1 << 62) -> bytes:
        """The file, or somewhat more than `limit` bytes of it."""
        data = bytearray()
        buffer = memoryview(bytearray(1 << 18))
        with closing(self.read(url)) as reader:
            while len(data) <= limit and (count := reader.readinto(buffer)):
                data += buffer[:count]
        return bytes(data)

    def write_bytes(self, url: str, data: bytes) -> None:
        with publishing(self.write(url)) as sink:
            sink.write([data])
