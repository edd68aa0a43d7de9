"""Writes one shard: compressed as its name says, and published only when it is whole."""

from __future__ import annotations

import bz2
import hashlib
import lzma
import re
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import zstandard

from chunkstore.errors import ChunkstoreError
from chunkstore.format.byte_ranges import Buffer
from chunkstore.storage.files import files_at
from chunkstore.storage.resolve import Options
from chunkstore.tar import packing
from chunkstore.transfer.exporting.members import Member, check_key
from chunkstore.transfer.pipes import PIPE, CommandInput

_COMPRESSORS: dict[str, Callable[[], Any]] = {
    r"\.t?gz": lambda: zlib.compressobj(6, wbits=31),
    r"\.t?zstd?": lambda: zstandard.ZstdCompressor(write_checksum=True).compressobj(),
    r"\.t?bz2": bz2.BZ2Compressor,
    r"\.t?xz": lambda: lzma.LZMACompressor(preset=3),
}
_FLUSH_MEMBERS, _FLUSH_BYTES = 2048, 4 << 20


@dataclass(frozen=True)
class Style:
    """What decides a shard's bytes, and what is told about it."""

    renumber: bool
    key_split: Literal["first", "last"]
    on_error: Literal["raise", "skip"]
    md5: bool


class Written(NamedTuple):
    samples: int
    size: int
    md5: str | None
    errors: list[str]


class Stream(NamedTuple):
    """A value that is too large to hold."""

    size: int
    pieces: Iterable[Buffer]


def running_key(number: int) -> bytes:
    return b"%09d" % number


class ShardWriter:
    def __init__(self, url: str, label: str, style: Style, options: Options) -> None:
        self.style = style
        self._sink = (
            CommandInput(url[len(PIPE) :], label)
            if url.startswith(PIPE)
            else files_at(url, options).write(url)
        )
        makers = (
            make
            for end, make in _COMPRESSORS.items()
            if re.search(f"(?i){end}$", url) and not url.startswith(PIPE)
        )
        self._compressor = next(makers, lambda: None)()
        self._md5 = hashlib.md5(usedforsecurity=False) if style.md5 else None
        self._names: list[bytes] = []
        self._values: list[Buffer] = []
        self._plain = self._size = self._waiting = 0
        self.samples = self.value_bytes = 0
        self.last_key: bytes | None = None
        self.errors: list[str] = []

    def reject(self, error: ChunkstoreError) -> None:
        """Apply the policy to a bad sample."""
        if self.style.on_error == "raise":
            raise error
        self.errors.append(str(error))

    def check_key(self, key: bytes) -> None:
        check_key(key, self.last_key, self.style.key_split)

    def add(self, key: bytes, members: Sequence[Member]) -> None:
        for suffix, value in members:
            if isinstance(value, Stream):
                self._flush()
                self._write([packing.header(key + suffix, value.size)])
                for piece in value.pieces:
                    self._write([piece])
                self._write([packing.padding(value.size)])
            else:
                self._names.append(key + suffix)
                self._values.append(value)
                self._waiting += len(value)
                self.value_bytes += len(value)
        self.samples, self.last_key = self.samples + 1, key
        if len(self._names) >= _FLUSH_MEMBERS or self._waiting >= _FLUSH_BYTES:
            self._flush()

    def add_packed(self, keys: Sequence[bytes], parts: Sequence[Buffer]) -> None:
        self._flush()
        self._write(parts)
        self.samples, self.last_key = self.samples + len(keys), keys[-1]

    def _flush(self) -> None:
        self._write(packing.pack_members(self._names, self._values))
        self._names, self._values, self._waiting = [], [], 0

    def _write(self, parts: Sequence[Buffer]) -> None:
        self._plain += sum(map(len, parts))
        self._emit([b"".join(map(self._compressor.compress, parts))] if self._compressor else parts)

    def _emit(self, parts: Sequence[Buffer]) -> None:
        self._size += sum(map(len, parts))
        for part in parts if self._md5 else ():
            self._md5.update(part)  # type: ignore[union-attr]
        if parts:
            self._sink.write(parts)

    def finish(self) -> Written:
        self._flush()
        self._write([packing.ending(self._plain)])
        if self._compressor:
            self._emit([self._compressor.flush()])
        self._sink.publish()
        return Written(self.samples, self._size, self._md5.hexdigest() if self._md5 else None, self.errors)

    def discard(self) -> None:
        self._sink.discard()
