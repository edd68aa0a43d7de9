"""The check that comes before any import of the modules that need pyarrow or DuckDB."""

from importlib.util import find_spec


def require_sql(what: str) -> None:
    if find_spec("pyarrow") is None or find_spec("duckdb") is None:
        raise ImportError(
            f"{what} needs pyarrow and DuckDB, which are the extra 'sql'. Run `pip install pyarrow duckdb`."
        )
