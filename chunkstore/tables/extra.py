"""The checks that come before any import of the modules that need pyarrow or DuckDB."""

import os
from importlib.util import find_spec


def names_files(table: object) -> bool:
    """Whether a table is given as a path, or as a list of them."""
    paths = table if isinstance(table, list | tuple) else [table]
    return bool(paths) and all(isinstance(path, str | os.PathLike) for path in paths)


def require_arrow(what: str) -> None:
    if find_spec("pyarrow") is None:
        raise ImportError(f"{what} needs pyarrow, which is in the extra 'sql'. Run `pip install pyarrow`.")


def require_sql(what: str) -> None:
    if find_spec("pyarrow") is None or find_spec("duckdb") is None:
        raise ImportError(
            f"{what} needs pyarrow and DuckDB, which are the extra 'sql'. Run `pip install pyarrow duckdb`."
        )
