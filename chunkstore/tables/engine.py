"""DuckDB, opened so that SQL can reach nothing but the table that it is given."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import duckdb
import pyarrow as pa

TABLE = "samples"
_SETTINGS: dict[str, Any] = {
    "enable_external_access": False,
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "allow_community_extensions": False,
    "allow_persistent_secrets": False,
    "python_enable_replacements": False,
    "temp_directory": "",
}
_RESULT_ROWS = 1 << 14
_INTERRUPT_SECONDS = 0.01


def _connect(**settings: Any) -> duckdb.DuckDBPyConnection:
    connection = duckdb.connect(":memory:", config=_SETTINGS | settings)
    connection.execute("SET enable_progress_bar = false")
    # Or a condition on times would choose other samples on another machine.
    connection.execute("SET GLOBAL TimeZone = 'UTC'")
    connection.execute("SET disabled_filesystems = 'LocalFileSystem'; SET lock_configuration = true")
    return connection


@cache
def _shared_database(process: int) -> duckdb.DuckDBPyConnection:
    """Opening one takes as long as a condition on a million numbers. It has no threads to lose in a fork."""
    return _connect(threads=1)


class Engine:
    """Locked connections to one database. Several threads may `run` at once. Its errors are DuckDB's."""

    def __init__(self, **settings: Any) -> None:
        """With DuckDB's `settings`, it has a database of its own, and is for one thread."""
        self._connection = _connect(**settings) if settings else _shared_database(os.getpid()).cursor()
        self._idle = [self._connection]
        self._busy: dict[int, duckdb.DuckDBPyConnection] = {}
        self._is_closed = False
        self._lending = threading.Condition()

    def check(self) -> None:
        """Raises if the work is to stop. Long jobs call it between batches."""
        if self._is_closed:
            raise duckdb.ConnectionException("The engine is closed")

    def run(self, sql: str, parameters: Sequence[Any], table: Any = None) -> pa.Table:
        with self._borrowed() as connection:
            return _start(connection, sql, parameters, table).read_all()

    def value(self, sql: str, parameters: Sequence[Any]) -> Any:
        """The one value that a statement with no table gives. It takes half the time of `run`."""
        with self._borrowed() as connection:
            return connection.execute(sql, parameters).fetchall()[0][0]

    @contextmanager
    def _borrowed(self) -> Iterator[duckdb.DuckDBPyConnection]:
        thread = threading.get_ident()
        with self._lending:
            self.check()
            connection = self._idle.pop() if self._idle else _shared_database(os.getpid()).cursor()
            self._busy[thread] = connection
        try:
            yield connection
        except RuntimeError as error:
            # DuckDB raises this in place of what a signal's handler raised, and keeps no trace of that.
            if str(error) == "Query interrupted":
                raise KeyboardInterrupt from None
            raise
        finally:
            with self._lending:
                self._busy.pop(thread, None)
                self._idle.append(connection)
                self._lending.notify()

    def stream(self, sql: str, parameters: Sequence[Any], table: Any = None) -> pa.RecordBatchReader:
        """The result must be read before the next statement is run."""
        return _start(self._connection, sql, parameters, table)

    def close(self) -> None:
        """It stops the statements that other threads still run, as after an error or Ctrl-C."""
        with self._lending:
            self._is_closed = True
            # Ctrl-C may have come before this thread could give its connection back.
            self._busy.pop(threading.get_ident(), None)
            while self._busy:
                # A statement that has not yet begun takes no notice, so once is not enough.
                for connection in self._busy.values():
                    connection.interrupt()
                self._lending.wait(_INTERRUPT_SECONDS)
            while self._idle:
                self._idle.pop().close()


def _start(
    connection: duckdb.DuckDBPyConnection, sql: str, parameters: Sequence[Any], table: Any
) -> pa.RecordBatchReader:
    if table is not None:
        connection.register(TABLE, table)
    return connection.sql(sql, params=list(parameters)).to_arrow_reader(_RESULT_ROWS)
