"""The process-wide DuckDB connection for SQL expressions, which has no file or network access."""

from functools import cache
from typing import Any

OFFLINE_SETTINGS = {"threads": 1, "autoinstall_known_extensions": False, "autoload_known_extensions": False}
"""Settings for every DuckDB connection: no extension downloads, and one thread, as in a Dask task."""


@cache
def get_connection() -> Any:
    """Return the shared in-memory connection. Each thread must use it through a separate cursor."""
    import duckdb

    connection = duckdb.connect(
        config=OFFLINE_SETTINGS | {"enable_external_access": False, "temp_directory": ""}
    )
    connection.execute("SET GLOBAL TimeZone = 'UTC'").fetchall()
    return connection


def run_query(query: str, *parameters: Any) -> list[tuple[Any, ...]]:
    """Return the result rows of `query`, with `parameters` bound to its placeholders."""
    with get_connection().cursor() as cursor:
        return cursor.execute(query, parameters).fetchall()
