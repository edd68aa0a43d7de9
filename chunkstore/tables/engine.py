"""DuckDB, opened so that SQL can reach nothing but the table that it is given."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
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

    def check(self) -> None:
        """Raises if the work is to stop. Long jobs call it between batches."""

    def run(self, sql: str, parameters: Sequence[Any], table: Any = None) -> pa.Table:
        with self._borrowed() as connection:
            return _start(connection, sql, parameters, table).read_all()

    def value(self, sql: str, parameters: Sequence[Any]) -> Any:
        """The one value that a statement with no table gives. It takes half the time of `run`."""
        with self._borrowed() as connection:
            return connection.execute(sql, parameters).fetchall()[0][0]

    @contextmanager
    def _borrowed(self) -> Iterator[duckdb.DuckDBPyConnection]:
        try:
            connection = self._idle.pop()
        except IndexError:
            connection = _shared_database(os.getpid()).cursor()
        try:
            yield connection
        finally:
            self._idle.append(connection)

    def stream(self, sql: str, parameters: Sequence[Any], table: Any = None) -> pa.RecordBatchReader:
        """The result must be read before the next statement is run."""
        return _start(self._connection, sql, parameters, table)

    def close(self) -> None:
        """A connection that a thread still uses is closed when that thread lets go of it."""
        with suppress(IndexError):
            while True:
                self._idle.pop().close()


def _start(
    connection: duckdb.DuckDBPyConnection, sql: str, parameters: Sequence[Any], table: Any
) -> pa.RecordBatchReader:
    if table is not None:
        connection.register(TABLE, table)
    return connection.sql(sql, params=list(parameters)).to_arrow_reader(_RESULT_ROWS)
