"""Opens a table's file: as its plain bytes from front to back, or for reading in any order."""

from __future__ import annotations

import io
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import IO, Any

from chunkstore.errors import DatasetNotFoundError
from chunkstore.storage.listing import InputFile
from chunkstore.tables.inputs.cells import TableDamage
from chunkstore.tar.damage import TarDamage
from chunkstore.tar.stream import TarStream

MAX_LINE = 64 << 20
"""The most bytes in a line, an item of a JSON array, or a cell of delimited text."""

Advance = Callable[[int], None]
"""Is told how many more of a file's own bytes have been read."""


@contextmanager
def _reader_of(file: InputFile) -> Iterator[Any]:
    try:
        reader = file.place.files().read(file.url, file.stat)
    except FileNotFoundError:
        raise DatasetNotFoundError(f"{file.label} has gone. Check that every worker can reach it.") from None
    with closing(reader):
        yield reader


class _Expanded(io.RawIOBase):
    """The content of a file that may be compressed. Damage is raised once what came before it is read."""

    def __init__(self, file: InputFile, reader: Any, advance: Advance) -> None:
        def read_into(buffer: memoryview) -> int:
            count = reader.readinto(buffer)
            advance(count)
            return count

        self._label = file.label
        self._stream = TarStream(read_into)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count = self._stream.fill(memoryview(buffer))
        if not count and self._stream.failure:
            raise _damage(self._label, self._stream.failure)
        return count


def _damage(label: str, failure: TarDamage) -> TableDamage:
    remedy = "Expand it first." if "history" in failure.cause else "Download it again."
    damage = TableDamage(f"Cannot read {label}: it {failure.cause}. {remedy}")
    damage.is_prefix_sound = failure.prefix_is_sound
    return damage


@contextmanager
def open_plain(file: InputFile, advance: Advance = lambda count: None) -> Iterator[Any]:
    """A raw stream: one read gives what there is before any damage, and the next raises `TableDamage`."""
    with _reader_of(file) as reader:
        yield _Expanded(file, reader, advance)


class _Ranged(io.RawIOBase):
    """A remote file, of which each read is one request."""

    def __init__(self, read_at: Callable[[int, int], bytes], size: int) -> None:
        self._read_at = read_at
        self._size = size
        self._offset = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._offset = offset + (0, self._offset, self._size)[whence]
        return self._offset

    def read(self, size: int = -1) -> bytes:
        end = self._size if size < 0 else min(self._offset + size, self._size)
        data = self._read_at(self._offset, end) if end > self._offset else b""
        self._offset += len(data)
        return data


def has_ranges(file: InputFile) -> bool:
    return bool(file.stat and file.stat.ranges and file.stat.size is not None)


@contextmanager
def open_seekable(file: InputFile, expand: bool = False) -> Iterator[IO[bytes]]:
    """What cannot be read from the middle is copied to a temporary file first."""
    if expand or not has_ranges(file):
        with open_plain(file) as stream, tempfile.TemporaryFile(prefix="chunkstore-") as copy:
            shutil.copyfileobj(stream, copy)
            copy.seek(0)
            yield copy
        return
    with _reader_of(file) as reader:
        yield reader if isinstance(reader, io.FileIO) else _Ranged(reader.read_at, file.stat.size)  # type: ignore


def not_text(head: bytes, label: str) -> TableDamage | None:
    """Name what people get in place of a table."""
    text = head.lstrip(b"\xef\xbb\xbf \t\r\n").lower()
    if text.startswith(b"version https://git-lfs"):
        return TableDamage(f"{label} is a Git LFS pointer, not a table. Run `git lfs pull` to fetch it.")
    if text.startswith((b"<!doctype html", b"<html", b"<?xml")):
        return TableDamage(f"{label} is an HTML or XML page, not a table. Look at it, and download it again.")
    if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        return TableDamage(f"{label} is a zip file or a workbook, not text. Unpack it, or save it as CSV.")
    if head.startswith((b"\xff\xfe", b"\xfe\xff")) or b"\0" in head[:4]:
        return TableDamage(f"{label} is not UTF-8. Save it as UTF-8.")
    return None
