"""The interface to files outside any dataset. They are named by whole paths or URLs."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Protocol

from chunkstore.format.byte_ranges import Buffer
from chunkstore.storage.base import Stat


class Reader(Protocol):
    def readinto(self, buffer: memoryview, /) -> int: ...
    def close(self) -> None: ...


class Sink(ABC):
    """A file that is being written. It has its name only after `publish`."""

    @abstractmethod
    def write(self, parts: Sequence[Buffer]) -> None:
        """The parts must not change afterwards."""

    @abstractmethod
    def publish(self) -> None: ...

    @abstractmethod
    def discard(self) -> None: ...


@contextmanager
def publishing(sink: Sink) -> Iterator[Sink]:
    try:
        yield sink
        sink.publish()
    except BaseException:
        sink.discard()
        raise


class Files(ABC):
    remote = True

    @abstractmethod
    def stat(self, url: str) -> Stat | None:
        """`None` unless it is a file."""

    @abstractmethod
    def children(self, url: str) -> dict[str, bool]:
        """The names in a folder, and whether each is a folder. Anything else has none."""

    @abstractmethod
    def read(self, url: str, stat: Stat | None = None) -> Reader: ...

    @abstractmethod
    def write(self, url: str) -> Sink: ...

    @abstractmethod
    def remove(self, url: str) -> None: ...

    def read_bytes(self, url: str, limit: int = 1 << 62) -> bytes:
        """The file, or somewhat more than `limit` bytes of it."""
        data, buffer = bytearray(), memoryview(bytearray(1 << 18))
        with closing(self.read(url)) as reader:
            while len(data) <= limit and (count := reader.readinto(buffer)):
                data += buffer[:count]
        return bytes(data)

    def write_bytes(self, url: str, data: bytes) -> None:
        with publishing(self.write(url)) as sink:
            sink.write([data])
