"""Opens a shard for one pass, with a way to go back for the members that its links lead to."""

from __future__ import annotations

import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import cached_property
from typing import IO

from chunkstore.errors import StorageError
from chunkstore.storage import disk
from chunkstore.storage.files import Reader, files_at
from chunkstore.storage.resolve import Options
from chunkstore.tar.damage import TarDamage
from chunkstore.tar.links import Links
from chunkstore.tar.stream import ReadInto, TarStream
from chunkstore.transfer.pipes import PIPE, CommandOutput
from chunkstore.transfer.sources import STDIN, Shard

_MAX_SPOOL = 4 << 30
_PIECE = 1 << 20


class OpenShard:
    """A stream that cannot be read twice is copied to a temporary file first, as far as there is room."""

    def __init__(
        self, shard: Shard, options: Options, report: Callable[[int], None], stack: ExitStack
    ) -> None:
        self._shard, self._options, self._report, self._stack = shard, options, report, stack
        self._reader = self._open()
        self._spool: IO[bytes] | None = None
        self._spooled = self._offset = 0
        self._ending: TarDamage | bool = False
        self._once = shard.is_piped or (
            shard.stat is not None and shard.stat.size is None and "://" not in shard.url
        )
        if self._once:
            self._fill_spool()
        self.stream = TarStream(self._read_into)

    def _open(self) -> Reader:
        url = self._shard.url
        if url == STDIN:
            return sys.stdin.buffer  # type: ignore[return-value]
        try:
            reader = (
                CommandOutput(url[len(PIPE) :])
                if self._shard.is_piped
                else files_at(url, self._options).read(url, self._shard.stat)
            )
        except FileNotFoundError:
            raise TarDamage("does not exist", "Check that every worker can reach it.") from None
        return self._stack.enter_context(closing(reader))

    def _read_source(self, buffer: memoryview) -> int:
        try:
            count = self._reader.readinto(buffer)
        except OSError as error:
            raise TarDamage(
                f"cannot be read after byte {self._offset:,} ({error.strerror or error})"
            ) from error
        self._report(count)
        return count

    @contextmanager
    def _temporary(self) -> Iterator[IO[bytes]]:
        try:
            file = self._stack.enter_context(tempfile.TemporaryFile(prefix="chunkstore-"))  # noqa: SIM115
            yield file
            file.flush()
        except OSError as error:
            raise disk.failure("write a temporary file in", tempfile.gettempdir(), error) from error

    def _fill_spool(self) -> None:
        room, buffer = (
            min(_MAX_SPOOL, shutil.disk_usage(tempfile.gettempdir()).free // 16),
            memoryview(bytearray(_PIECE)),
        )
        with self._temporary() as self._spool:
            try:
                while self._spooled < room and not self._ending:
                    count = self._read_source(buffer)
                    self._spooled += self._spool.write(buffer[:count])
                    self._ending = not count
            except TarDamage as damage:
                self._ending = damage

    def _read_into(self, buffer: memoryview) -> int:
        if self._spool and self._offset < self._spooled:
            self._spool.seek(self._offset)
            count = self._spool.readinto(buffer)  # type: ignore[attr-defined]
        elif isinstance(self._ending, TarDamage):
            raise self._ending
        else:
            count = 0 if self._ending else self._read_source(buffer)
        self._offset += count
        return count

    @cached_property
    def links(self) -> Links:
        if self._once and not self._ending:
            raise StorageError(
                f"{self._shard.label} holds links, and is too long to go back in. Save it to a file first."
            )
        source = self._spool or self._open()
        if not self.stream.compression and hasattr(source, "fileno"):
            return Links(source)  # type: ignore[arg-type]
        if self._spool:
            self._spool.seek(0)
        read_into: ReadInto = source.readinto  # type: ignore[union-attr]
        tar, buffer = TarStream(read_into), memoryview(bytearray(_PIECE))
        with self._temporary() as plain:
            while count := tar.fill(buffer):
                plain.write(buffer[:count])
        return Links(plain)


@contextmanager
def open_shard(shard: Shard, options: Options, report: Callable[[int], None]) -> Iterator[OpenShard]:
    with ExitStack() as stack:
        yield OpenShard(shard, options, report, stack)
