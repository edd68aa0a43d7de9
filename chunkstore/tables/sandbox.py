"""DuckDB in a process of its own, for conditions that need a bound on their time and memory.

DuckDB's own limit and interrupt do not reach into one call of a function, such as `repeat('x', 4000000000)`.
"""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa

from chunkstore.errors import UsageError
from chunkstore.tables.engine import Engine


class Sandbox(Engine):
    """An engine for one search. Its time runs from the start of its block. Any thread may `cancel` it."""

    def __init__(self, seconds: float = 60, memory: int = 1 << 30) -> None:
        self._memory = memory
        self._why_stopped: str | None = None
        self._turn = threading.Lock()
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"}
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(memory), str(seconds)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=environment,
        )
        why = f"took more than {seconds:g} seconds. Narrow it, or run it with `chunkstore ls --where`"
        self._timer = threading.Timer(seconds, self._stop, [why])
        self._timer.daemon = True

    def __enter__(self) -> Sandbox:
        self._timer.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def cancel(self) -> None:
        self._stop("was cancelled")

    def _stop(self, why: str) -> None:
        self._why_stopped = self._why_stopped or why
        self._process.kill()

    def check(self) -> None:
        if self._why_stopped:
            raise UsageError(f"The search {self._why_stopped}.")

    def run(self, sql: str, parameters: Sequence[Any], table: Any = None) -> pa.Table:
        assert self._process.stdin and self._process.stdout
        if not (table is None or isinstance(table, pa.Table)):
            raise UsageError(
                "Here a condition cannot query the samples. Run it with `chunkstore ls --where`."
            )
        try:
            with self._turn:
                pickle.dump((sql, parameters, table), self._process.stdin)
                self._process.stdin.flush()
                reply = pickle.load(self._process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            reply = MemoryError()
        if isinstance(reply, MemoryError | duckdb.OutOfMemoryException):
            self._stop(f"needs more than {self._memory >> 20:,} MiB of memory. Simplify it")
        self.check()
        if isinstance(reply, Exception):
            raise reply
        return reply

    def value(self, sql: str, parameters: Sequence[Any]) -> Any:
        return self.run(sql, parameters)[0][0].as_py()

    def close(self) -> None:
        assert self._process.stdin and self._process.stdout
        self._timer.cancel()
        self.cancel()
        self._process.wait()
        self._process.stdout.close()
        with suppress(OSError):
            self._process.stdin.close()


def _limit_memory(memory: int) -> None:
    """Only Linux enforces this. Elsewhere DuckDB's own limit is the only one."""
    if sys.platform == "linux":
        import resource

        data_pages = int(Path("/proc/self/statm").read_text().split()[5])
        limit = data_pages * resource.getpagesize() + memory
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with suppress(ValueError):  # There is a lower limit already.
            resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))


def _serve(memory: int, seconds: float) -> None:
    # Should the parent be killed, nothing else would end a statement that runs for ever.
    timer = threading.Timer(seconds + 1, os._exit, [1])
    timer.daemon = True
    engine = Engine(threads=1, memory_limit=f"{memory}B")
    # The first statement imports and reserves much, which is not to count against the condition.
    engine.run("FROM samples WHERE x = ?", [0], pa.table({"x": [0]}))
    _limit_memory(memory)
    sys.stdin.buffer.peek(1)  # type: ignore[union-attr]
    timer.start()
    while True:
        try:
            request = pickle.load(sys.stdin.buffer)
        except EOFError:
            return
        try:
            reply = engine.run(*request)
        except Exception as error:
            reply = error
        pickle.dump(reply, sys.stdout.buffer)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    _serve(int(sys.argv[1]), float(sys.argv[2]))
