"""Opens a shard for one pass, with a way to go back for the members that its links lead to."""

from __future__ import annotations

import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import IO, Any

from chunkstore.errors import StorageError
from chunkstore.ingest.pipes import PIPE, CommandOutput
from chunkstore.ingest.shards import STDIN, Shard
from chunkstore.storage import disk
from chunkstore.tar.damage import TarDamage
from chunkstore.tar.links import Links
from chunkstore.tar.stream import TarStream

_MAX_SPOOL = 4 << 30
_PIECE = 1 << 20


def is_local_stream(shard: Shard) -> bool:
    """Whether it is standard input or a named pipe, which not even a second opening gives again."""
    has_no_size = shard.stat is not None and shard.stat.size is None
    return shard.url == STDIN or (has_no_size and not shard.is_piped and "://" not in shard.url)


class OpenShard:
    """A stream that cannot be read twice is copied to a temporary file first, as far as there is room."""

    def __init__(self, shard: Shard, report: Callable[[int], None], stack: ExitStack) -> None:
        self._shard = shard
        self._report = report
        self._stack = stack
        self._reader = self._open()
        self._offset = 0
        self._spool: Any = None
        self._spooled = 0
        self._is_all_spooled = False
        self._spool_failure: TarDamage | None = None
        self._links: Links | None = None
        if shard.is_piped or is_local_stream(shard):
            self._fill_spool()
        self.stream = TarStream(self._read_into)

    def _open(self) -> Any:
        url = self._shard.url
        if url == STDIN:
            return sys.stdin.buffer
        if self._shard.is_piped:
            return self._stack.enter_context(closing(CommandOutput(url.removeprefix(PIPE))))
        try:
            return self._stack.enter_context(closing(self._shard.place.files().read(url, self._shard.stat)))
        except FileNotFoundError:
            raise TarDamage("does not exist", "Check that every worker can reach it.") from None

    def _read_shard(self, buffer: memoryview) -> int:
        try:
            count = self._reader.readinto(buffer)
        except OSError as error:
            cause = error.strerror or error
            raise TarDamage(f"cannot be read after byte {self._offset:,} ({cause})") from error
        self._report(count)
        return count

    @contextmanager
    def _temporary_file(self) -> Iterator[IO[bytes]]:
        """It is written inside the block, and lasts as long as the shard is open."""
        try:
            file = self._stack.enter_context(tempfile.TemporaryFile(prefix="chunkstore-"))  # noqa: SIM115
            yield file
            file.flush()
        except OSError as error:
            raise disk.failure("write a temporary file in", tempfile.gettempdir(), error) from error

    def _fill_spool(self) -> None:
        room = min(_MAX_SPOOL, shutil.disk_usage(tempfile.gettempdir()).free // 16)
        buffer = memoryview(bytearray(_PIECE))
        with self._temporary_file() as self._spool:
            try:
                while self._spooled < room and not self._is_all_spooled:
                    count = self._read_shard(buffer)
                    self._spooled += self._spool.write(buffer[:count])
                    self._is_all_spooled = not count
            except TarDamage as damage:
                self._spool_failure = damage
                self._is_all_spooled = True

    def _read_into(self, buffer: memoryview) -> int:
        if self._offset < self._spooled:
            self._spool.seek(self._offset)
            count = self._spool.readinto(buffer)
        elif self._spool_failure:
            raise self._spool_failure
        elif self._is_all_spooled:
            count = 0
        else:
            count = self._read_shard(buffer)
        self._offset += count
        return count

    @property
    def links(self) -> Links:
        if self._links is None:
            self._links = Links(self._plain_file())
        return self._links

    def _plain_file(self) -> IO[bytes]:
        """The tar once more, uncompressed, in a file that can be read from the middle."""
        if self._spool and not self._is_all_spooled:
            raise StorageError(
                f"{self._shard.label} holds links, and is too long to go back in. Save it to a file first."
            )
        again = self._spool or self._open()
        if not self.stream.compression and hasattr(again, "fileno"):
            return again
        if self._spool:
            self._spool.seek(0)
        stream = TarStream(again.readinto)
        buffer = memoryview(bytearray(_PIECE))
        with self._temporary_file() as plain:
            while count := stream.fill(buffer):
                plain.write(buffer[:count])
        return plain


@contextmanager
def open_shard(shard: Shard, report: Callable[[int], None]) -> Iterator[OpenShard]:
    with ExitStack() as stack:
        yield OpenShard(shard, report, stack)


def digest_of(shard: Shard) -> bytes | None:
    """That of the plain tar, which takes reading it; or `None` if it is damaged."""
    try:
        with open_shard(shard, lambda amount: None) as opened:
            opened.stream.drain()
    except TarDamage:
        return None
    return None if opened.stream.failure else opened.stream.digest()
