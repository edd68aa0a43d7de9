"""A shard as the plain tar that it holds: read once, front to back, and hashed on the way."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import xxhash

from chunkstore.tar.damage import TarDamage
from chunkstore.tar.decompress import compression_of, expand_streams
from chunkstore.tar.headers import BLOCK

ReadInto = Callable[[memoryview], int]
"""Reads some bytes, returns 0 at the end, and raises `TarDamage` if the end came too soon."""

_STEP = 512 << 10
"""Bytes are hashed in pieces, while they are still in the processor's cache."""


class TarStream:
    """A failure ends the stream and is kept in `failure`, so that what came before it can still be used."""

    def __init__(self, read_into: ReadInto) -> None:
        self.size = 0
        self.failure: TarDamage | None = None
        self._read_into, self._hash, self._ended = read_into, xxhash.xxh3_128(), False
        head = b""
        try:
            while len(head) < BLOCK and (more := self._read(BLOCK - len(head))):
                head += more
        except TarDamage as damage:
            self.failure = damage
        self.compression = compression_of(head)
        self._pieces: Iterator[bytes] | None = None
        self._pending = memoryview(head)
        if self.compression:
            self._pieces, self._pending = expand_streams(self.compression, head, self._read), memoryview(b"")

    def digest(self) -> bytes:
        """The xxh3-128 of the bytes read so far."""
        return self._hash.digest()

    def fill(self, buffer: memoryview) -> int:
        """Fill the buffer, or as much of it as the stream has left, and return the count."""
        done = 0
        try:
            while done < len(buffer) and (count := self._next(buffer[done : done + _STEP])):
                self._hash.update(buffer[done : done + count])
                done += count
        except TarDamage as damage:
            self.failure = damage
        self.size += done
        return done

    def drain(self) -> None:
        """Read to the end, for the hash and for any failure on the way."""
        buffer = memoryview(bytearray(_STEP))
        while self.fill(buffer):
            pass

    def _next(self, buffer: memoryview) -> int:
        while not self._pending:
            if self.failure or self._ended:
                return 0
            if self._pieces is None:
                count = self._read_into(buffer)
                self._ended = not count
                return count
            piece = next(self._pieces, None)
            self._pending, self._ended = memoryview(piece or b""), piece is None
        count = min(len(buffer), len(self._pending))
        buffer[:count], self._pending = self._pending[:count], self._pending[count:]
        return count

    def _read(self, count: int) -> bytes:
        buffer = memoryview(bytearray(count))
        return bytes(buffer[: self._read_into(buffer)])
