"""Shards that a shell command gives or takes."""

from __future__ import annotations

import os
import signal
import subprocess
from collections.abc import Sequence
from contextlib import suppress

from chunkstore.errors import StorageError
from chunkstore.format.byte_ranges import Buffer
from chunkstore.storage.disk import write_all
from chunkstore.storage.files import Sink
from chunkstore.tar.damage import TarDamage

PIPE = "pipe:"


class CommandOutput:
    def __init__(self, command: str) -> None:
        self._process, self._size = (
            subprocess.Popen(
                command, shell=True, bufsize=0, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE
            ),
            0,
        )

    def readinto(self, buffer: memoryview, /) -> int:
        count = self._process.stdout.readinto(buffer)  # type: ignore[union-attr]
        self._size += count
        if not count and (status := self._process.wait()):
            cause = f"comes from a command that failed with status {status}, at byte {self._size:,}"
            raise TarDamage(cause, "Run the command by itself to see why.")
        return count

    def close(self) -> None:
        with self._process:
            self._process.kill()


class CommandInput(Sink):
    def __init__(self, command: str, label: str) -> None:
        # In a group of its own, so that a whole pipeline can be stopped.
        self._process = subprocess.Popen(
            command, shell=True, bufsize=0, stdin=subprocess.PIPE, process_group=0
        )
        self._label = label

    def _failure(self) -> StorageError:
        return StorageError(
            f"The command that takes {self._label} ended with status {self._process.wait()}, "
            "or before it had "
            "read all of it. Run the command by itself to see why."
        )

    def write(self, parts: Sequence[Buffer]) -> None:
        try:
            write_all(self._process.stdin.fileno(), parts)  # type: ignore[union-attr]
        except BrokenPipeError:
            raise self._failure() from None

    def publish(self) -> None:
        self._process.stdin.close()  # type: ignore[union-attr]
        if self._process.wait():
            raise self._failure()

    def discard(self) -> None:
        """The command is killed before its input ends, so that it does not take the part for the whole."""
        with self._process, suppress(ProcessLookupError):
            if self._process.returncode is None:
                os.killpg(self._process.pid, signal.SIGKILL)
