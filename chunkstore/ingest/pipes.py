"""Shards that a shell command gives or takes."""

from __future__ import annotations

import subprocess
from collections.abc import Sequence

from chunkstore.errors import StorageError
from chunkstore.format.byte_ranges import Buffer
from chunkstore.storage import platform
from chunkstore.storage.base import Sink
from chunkstore.storage.disk import write_all
from chunkstore.tar.damage import TarDamage

PIPE = "pipe:"


class CommandOutput:
    """What a command prints. If the command fails, so does the last read."""

    def __init__(self, command: str) -> None:
        self._process = subprocess.Popen(
            command, shell=True, bufsize=0, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE
        )
        self._size = 0

    def readinto(self, buffer: memoryview, /) -> int:
        count = self._process.stdout.readinto(buffer)  # type: ignore[union-attr]
        self._size += count
        if not count and self._process.wait():
            status = self._process.returncode
            cause = f"comes from a command that failed with status {status}, at byte {self._size:,}"
            raise TarDamage(cause, "Run the command by itself to see why.")
        return count

    def close(self) -> None:
        with self._process:
            self._process.kill()


class CommandInput(Sink):
    """A file that a command takes as its input. It counts as published once the command has succeeded."""

    def __init__(self, command: str, label: str) -> None:
        self._process = platform.start_pipeline(command)
        self._label = label

    def write(self, parts: Sequence[Buffer]) -> None:
        try:
            write_all(self._process.stdin.fileno(), parts)  # type: ignore[union-attr]
        except OSError as error:
            if not platform.is_broken_pipe(error):
                raise
            raise self._failure() from None

    def publish(self) -> None:
        self._process.stdin.close()  # type: ignore[union-attr]
        if self._process.wait():
            raise self._failure()

    def discard(self) -> None:
        """The command is killed before its input ends, so that it does not take the part for the whole."""
        with self._process:
            platform.kill_pipeline(self._process)

    def _failure(self) -> StorageError:
        return StorageError(
            f"The command that takes {self._label} ended with status {self._process.wait()}, "
            "or before it had read all of it. Run the command by itself to see why."
        )
