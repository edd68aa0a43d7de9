"""Tells gzip, bzip2, xz and zstd by content, and expands them in bounded pieces."""

from __future__ import annotations

import bz2
import lzma
import zlib
from collections.abc import Callable, Iterator

import zstandard

from chunkstore.tar.damage import TarDamage
from chunkstore.tar.headers import header_sum

MAX_DICTIONARY = 128 << 20
"""The most history that an xz or zstd stream may ask its reader to keep."""
_READ = 256 << 10
_PIECE = 1 << 20
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"


class _Input:
    """Compressed bytes, with the offset of the next one."""

    def __init__(self, head: bytes, read: Callable[[int], bytes], name: str) -> None:
        self._buffer, self._at, self._read = head, 0, read
        self.name, self.offset = name, 0

    def peek(self, count: int) -> bytes:
        while len(self._buffer) - self._at < count and (more := self._read(_READ)):
            self._buffer, self._at = self._buffer[self._at :] + more, 0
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
    return "zstd" if head.startswith(_ZSTD_MAGIC) or _is_skippable(head) else None


def expand_streams(name: str, head: bytes, read: Callable[[int], bytes]) -> Iterator[bytes]:
    """The content of all the streams of a file that starts with `head`, with their checksums checked."""
    source = _Input(head, read, name)
    expand = {"gzip": _gzip, "zstd": _zstd}.get(name, _bzip2_or_xz)
    while source.has_more():
        if compression_of(source.peek(6)) != name:
            raise TarDamage(f"has other data after its {name} stream, at byte {source.offset:,}")
        yield from expand(source)


def _damaged(source: _Input, error: Exception) -> TarDamage:
    if "memory" in str(error).lower():
        return TarDamage(
            f"needs more than {MAX_DICTIONARY >> 20} MiB of history for its {source.name} stream "
            f"at byte {source.offset:,}",
            "Expand it first, or give it as 'pipe:' with the command that does.",
        )
    # A wrong bit may show only in the checksum, far behind the bytes that it spoiled.
    cause = f"has damaged {source.name} data or a bad checksum before byte {source.offset:,} ({error})"
    return TarDamage(cause, "Download it again, or pass on_error='skip'.", prefix_is_sound=False)


def _gzip(source: _Input) -> Iterator[bytes]:
    stream = zlib.decompressobj(wbits=31)
    while not stream.eof:
        data = stream.unconsumed_tail or source.some()
        try:
            yield stream.decompress(data, _PIECE)
        except zlib.error as error:
            raise _damaged(source, error) from None
    source.skip(-len(stream.unused_data))


def _bzip2_or_xz(source: _Input) -> Iterator[bytes]:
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
    return head[1:4] == b"\x2a\x4d\x18" and head[0] >> 4 == 5


def _zstd(source: _Input) -> Iterator[bytes]:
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
            last, is_run = bool(bits & 1), bits >> 1 & 3 == 1
            yield stream.decompress(lead + source.exactly(1 if is_run else bits >> 3))
        if not stream.eof:
            yield stream.decompress(source.exactly(4))
        if not stream.eof:
            raise zstandard.ZstdError("the frame does not end after its last block")
    except zstandard.ZstdError as error:
        raise _damaged(source, error) from None
