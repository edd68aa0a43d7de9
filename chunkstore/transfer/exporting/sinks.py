"""What takes an export's bytes, other than a store's own files and commands."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from contextlib import suppress

from chunkstore.errors import DatasetExistsError, UsageError
from chunkstore.format.byte_ranges import Buffer
from chunkstore.storage.base import Files, Sink
from chunkstore.storage.retries import Refusal
from chunkstore.storage.urls import redact


def taken(url: str) -> DatasetExistsError:
    return DatasetExistsError(
        f"{redact(url)} exists already, and is not from an unfinished export of the same samples. "
        "Pass overwrite=True, or use another pattern or start_shard."
    )


class NewFile(Sink):
    """A file whose name must still be free when it is whole: another export may have run meanwhile."""

    def __init__(self, files: Files, url: str, sink: Sink) -> None:
        self._files = files
        self._url = url
        self._sink = sink

    def write(self, parts: Sequence[Buffer]) -> None:
        self._sink.write(parts)

    def publish(self) -> None:
        # Credentials may allow writing and not reading.
        with suppress(Refusal):
            if self._files.stat(self._url):
                raise taken(self._url)
        self._sink.publish()

    def discard(self) -> None:
        self._sink.discard()


class Comparison(Sink):
    """Refuses a file unless it holds just the bytes that are written. It changes nothing."""

    def __init__(self, files: Files, url: str) -> None:
        self._url = url
        try:
            self._reader = files.read(url)
        except FileNotFoundError:  # It is a link that leads nowhere.
            raise taken(url) from None

    def write(self, parts: Sequence[Buffer]) -> None:
        expected = b"".join(parts)
        if self._read(len(expected)) != expected:
            raise taken(self._url)

    def publish(self) -> None:
        if self._read(1):
            raise taken(self._url)
        self._reader.close()

    def discard(self) -> None:
        self._reader.close()

    def _read(self, size: int) -> bytearray:
        data = bytearray(size)
        filled = 0
        while filled < size and (count := self._reader.readinto(memoryview(data)[filled:])):
            filled += count
        return data[:filled]


class StandardOutput(Sink):
    """A discarded tar has no end marker, so its reader can tell."""

    def __init__(self) -> None:
        if sys.stdout.isatty():
            raise UsageError("A tar is binary, and the output is a terminal. Send it on with | or >.")
        sys.stdout.flush()

    def write(self, parts: Sequence[Buffer]) -> None:
        rest = memoryview(b"".join(parts))
        # Unbuffered output (python -u) may take only a part.
        while rest:
            rest = rest[sys.stdout.buffer.write(rest) :]

    def publish(self) -> None:
        sys.stdout.buffer.flush()

    def discard(self) -> None:
        pass
