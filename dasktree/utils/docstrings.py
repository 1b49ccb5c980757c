"""Substitution of shared numpydoc text, so that each public docstring is complete but written only once.

A docstring line that consists of ``$name`` is a placeholder. It is replaced with ``texts[name]``, indented
like the placeholder. Shared text may itself contain placeholders.
"""

import inspect
import re
import textwrap
from collections.abc import Mapping

_PLACEHOLDER = re.compile(r"^( *)\$(\w+)$", re.MULTILINE)

DATA_TEXT = {
    "data_formats": """
        Parquet, CSV or TSV files, as a path, directory, glob, URL or list of those; a Delta Lake or
        Iceberg table, as its path, a ``DeltaTable`` or a pyiceberg ``Table``; a Dask, pandas or Polars
        DataFrame; an Arrow table or dataset; or a Dask or NumPy array.
        """,
    "filters": """
        filters : str or list, default=None
            The rows to use: an SQL condition, a list of ``(column, operator, value)`` tuples that must
            all hold, or a list of such lists of which one must hold. Partition directories and Parquet
            row groups that cannot match are not read.
        """,
    "storage_options": """
        storage_options : dict, default=None
            Options for the fsspec file system, such as credentials or an endpoint URL.
        """,
    "csv_options": """
        csv_options : dict, default=None
            Options for DuckDB's CSV reader that it cannot detect, such as ``encoding``,
            ``decimal_separator`` or ``dateformat``.
        """,
    "version": """
        version : int, default=None
            The version of a Delta Lake table, or the snapshot id of an Iceberg table. None reads the
            latest.
        """,
    "read_options": """
        $filters
        $storage_options
        $csv_options
        $version
        """,
}
"""The text of data arguments and of the options for reading them, by placeholder name."""


def expand_placeholders(docstring: str, texts: Mapping[str, str]) -> str:
    """Return `docstring` with each placeholder replaced. Raise KeyError for a name that `texts` lacks."""

    def expand(placeholder: re.Match[str]) -> str:
        indent, name = placeholder.groups()
        text = inspect.cleandoc(texts[name]).rstrip()
        return textwrap.indent(expand_placeholders(text, texts), indent)

    return _PLACEHOLDER.sub(expand, docstring)


def fill_docstring[Documented](documented: Documented, texts: Mapping[str, str] = DATA_TEXT) -> Documented:
    """Replace the placeholders in the docstring of a function or class, in place. Use it as a decorator."""
    if documented.__doc__:  # `python -OO` removes docstrings.
        documented.__doc__ = expand_placeholders(documented.__doc__, texts)
    return documented
