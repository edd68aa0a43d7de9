"""What takes an export's bytes: compression, and sinks other than a store's own files and commands."""

from __future__ import annotations

import bz2
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import zstandard

from chunkstore.errors import DatasetExistsError, UsageError
from chunkstore.format.byte_ranges import Buffer
from chunkstore.storage.base import Files, Sink
from chunkstore.storage.retries import Refusal
from chunkstore.storage.urls import redact

_COMPRESSORS: dict[str, Callable[[], Any]] = {
    r"\.t?gz": lambda: zlib.compressobj(6, wbits=31),
    r"\.t?zstd?": lambda: zstandard.ZstdCompressor(write_checksum=True).compressobj(),
    r"\.t?bz2": bz2.BZ2Compressor,
    r"\.t?xz": lambda: lzma.LZMACompressor(preset=3),
}


class Written(NamedTuple):
    """One finished shard."""

    samples: int
    size: int
    md5: str | None
    errors: list[str]
    notes: Sequence[str] = ()
    """What the report should mention."""


def is_compressed(name: str) -> bool:
    return _compressor_for(name) is not None


def _compressor_for(name: str) -> Callable[[], Any] | None:
    for ending, make in _COMPRESSORS.items():
        if re.search(f"{ending}$", name, re.IGNORECASE):
            return make
    return None


class Output:
    """One shard's bytes on their way to a sink, compressed as its name says. Call `finish` or `discard`.

    Attributes:
        size: The bytes so far, before compression.
        md5: A hash to give the stored bytes to, if one is wanted.
    """

    def __init__(self, sink: Sink, name: str = "") -> None:
        self._sink = sink
        make_compressor = _compressor_for(name)
        self._compressor = make_compressor() if make_compressor else None
        self._stored_size = 0
        self.size = 0
        self.md5: Any = None

    def write(self, parts: Sequence[Buffer]) -> None:
        self.size += sum(map(len, parts))
        if self._compressor:
            parts = [b"".join(map(self._compressor.compress, parts))]
        self._emit(parts)

    def finish(self, samples: int) -> Written:
        if self._compressor:
            self._emit([self._compressor.flush()])
        self._sink.publish()
        return Written(samples, self._stored_size, self.md5 and self.md5.hexdigest(), [])

    def discard(self) -> None:
        self._sink.discard()

    def _emit(self, parts: Sequence[Buffer]) -> None:
        self._stored_size += sum(map(len, parts))
        if self.md5:
            for part in parts:
                self.md5.update(part)
        if parts:
            self._sink.write(parts)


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
