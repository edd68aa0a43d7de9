"""A shard as the plain tar that it holds: read once, front to back, and hashed on the way.

gzip, bzip2, xz and zstd are told by content, and expanded in bounded pieces.
"""

from __future__ import annotations

import bz2
import lzma
import zlib
from collections.abc import Callable, Iterator

import xxhash
import zstandard

from chunkstore.tar.damage import TarDamage
from chunkstore.tar.headers import BLOCK, header_sum

ReadInto = Callable[[memoryview], int]
"""Reads some bytes, returns 0 at the end, and raises `TarDamage` if the end came too soon."""

MAX_DICTIONARY = 128 << 20
"""The most history that an xz or zstd stream may ask its reader to keep."""
_READ = 256 << 10
_PIECE = 1 << 20
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_STEP = 512 << 10
"""Bytes are hashed in pieces, while they are still in the processor's cache."""


class TarStream:
    """A failure ends the stream and is kept in `failure`, so that what came before it can still be used."""

    def __init__(self, read_into: ReadInto) -> None:
        self.size = 0
        self.failure: TarDamage | None = None
        self._read_into = read_into
        self._hash = xxhash.xxh3_128()
        self._ended = False
        head = b""
        try:
            while len(head) < BLOCK:
                more = self._read(BLOCK - len(head))
                if not more:
                    break
                head += more
        except TarDamage as damage:
            self.failure = damage
        self.compression = compression_of(head)
        self._pieces: Iterator[bytes] | None = None
        self._pending = memoryview(head)
        if self.compression:
            self._pieces = _expand_streams(self.compression, head, self._read)
            self._pending = memoryview(b"")

    def digest(self) -> bytes:
        """The xxh3-128 of the bytes read so far."""
        return self._hash.digest()

    def fill(self, buffer: memoryview) -> int:
        """Fill the buffer, or as much of it as the stream has left, and return the count."""
        done = 0
        try:
            while done < len(buffer):
                count = self._next(buffer[done : done + _STEP])
                if not count:
                    break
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
            self._pending = memoryview(piece or b"")
            self._ended = piece is None
        count = min(len(buffer), len(self._pending))
        buffer[:count] = self._pending[:count]
        self._pending = self._pending[count:]
        return count

    def _read(self, count: int) -> bytes:
        buffer = memoryview(bytearray(count))
        return bytes(buffer[: self._read_into(buffer)])


class _Compressed:
    """Compressed bytes, with the offset of the next one."""

    def __init__(self, head: bytes, read: Callable[[int], bytes], name: str) -> None:
        self._buffer = head
        self._at = 0
        self._read = read
        self.name = name
        self.offset = 0

    def peek(self, count: int) -> bytes:
        while len(self._buffer) - self._at < count:
            more = self._read(_READ)
            if not more:
                break
            self._buffer = self._buffer[self._at :] + more
            self._at = 0
        return self._buffer[self._at : self._at + count]

    def skip(self, count: int) -> None:
        self._at += count
        self.offset += count

    def some(self, most: int = _READ) -> bytes:
        """At least one byte, which the stream needs."""
        if not self.peek(1):
            raise TarDamage(f"ends at byte {self.offset:,}, inside its {self.name} stream")
        data = self._buffer[self._at : self._at + most]
        self.skip(len(data))
        return data

    def exactly(self, count: int) -> bytes:
        data = b""
        while len(data) < count:
            data += self.some(count - len(data))
        return data

    def has_more(self) -> bool:
        """Pass over the zeros that tar and xz may add after a stream."""
        while self.peek(1) == b"\0":
            data = self.peek(4096)
            self.skip(len(data) - len(data.lstrip(b"\0")))
        return bool(self.peek(1))


def compression_of(head: bytes) -> str | None:
    """The compression that a file's first block shows. A tar's first name may look like any of them."""
    if header_sum(head) is not None:
        return None
    if head.startswith(b"\x1f\x8b"):
        return "gzip"
    if head.startswith(b"BZh"):
        return "bzip2"
    if head.startswith(b"\xfd7zXZ\0"):
        return "xz"
    if head.startswith(_ZSTD_MAGIC) or _is_skippable(head):
        return "zstd"
    return None


def _expand_streams(name: str, head: bytes, read: Callable[[int], bytes]) -> Iterator[bytes]:
    """The content of all the streams of a file that starts with `head`, with their checksums checked."""
    source = _Compressed(head, read, name)
    expand = {"gzip": _gzip, "zstd": _zstd}.get(name, _bzip2_or_xz)
    while source.has_more():
        if compression_of(source.peek(6)) != name:
            raise TarDamage(f"has other data after its {name} stream, at byte {source.offset:,}")
        yield from expand(source)


def _damaged(source: _Compressed, error: Exception) -> TarDamage:
    if "memory" in str(error).lower():
        return TarDamage(
            f"needs more than {MAX_DICTIONARY >> 20} MiB of history for its {source.name} stream "
            f"at byte {source.offset:,}",
            "Expand it first, or give it as 'pipe:' with the command that does.",
        )
    # A wrong bit may show only in the checksum, far behind the bytes that it spoiled.
    cause = f"has damaged {source.name} data or a bad checksum before byte {source.offset:,} ({error})"
    return TarDamage(cause, "Download it again, or pass on_error='skip'.", prefix_is_sound=False)


def _gzip(source: _Compressed) -> Iterator[bytes]:
    stream = zlib.decompressobj(wbits=31)
    while not stream.eof:
        data = stream.unconsumed_tail or source.some()
        try:
            yield stream.decompress(data, _PIECE)
        except zlib.error as error:
            raise _damaged(source, error) from None
    source.skip(-len(stream.unused_data))


def _bzip2_or_xz(source: _Compressed) -> Iterator[bytes]:
    limit = MAX_DICTIONARY + (4 << 20)
    stream = bz2.BZ2Decompressor() if source.name == "bzip2" else lzma.LZMADecompressor(memlimit=limit)
    while not stream.eof:
        data = source.some() if stream.needs_input else b""
        try:
            yield stream.decompress(data, _PIECE)
        except (OSError, lzma.LZMAError) as error:
            raise _damaged(source, error) from None
    source.skip(-len(stream.unused_data))


def _is_skippable(head: bytes) -> bool:
    return head[1:4] == b"\x2a\x4d\x18" and (head[0] >> 4) == 5


def _zstd(source: _Compressed) -> Iterator[bytes]:
    """One frame, fed a block at a time.

    zstandard's reader takes a cut frame for a whole one, and its decompressor sets no bound on its output.
    """
    if _is_skippable(source.peek(4)):
        left = int.from_bytes(source.exactly(8)[4:], "little")
        while left:
            left -= len(source.some(left))
        return
    stream = zstandard.ZstdDecompressor(max_window_size=MAX_DICTIONARY).decompressobj()
    try:
        header = source.exactly(5)
        stream.decompress(header + source.exactly(zstandard.frame_header_size(header) - 5))
        last = False
        while not last:
            lead = source.exactly(3)
            bits = int.from_bytes(lead, "little")
            last = bool(bits & 1)
            is_one_byte_repeated = ((bits >> 1) & 3) == 1
            size = 1 if is_one_byte_repeated else bits >> 3
            yield stream.decompress(lead + source.exactly(size))
        if not stream.eof:
            yield stream.decompress(source.exactly(4))
        if not stream.eof:
            raise zstandard.ZstdError("the frame does not end after its last block")
    except zstandard.ZstdError as error:
        raise _damaged(source, error) from None
