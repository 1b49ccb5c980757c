"""Recovering the value type of a column's category strings, and their alternative spellings.

A model stores every category as its canonical string (see `column_values.to_strings`). Exports need these
functions to match categories against typed or differently spelled input.
"""

import re
import unicodedata
from functools import lru_cache

from dasktree.model.column_types import ColumnType
from dasktree.model.schema import Column

_TIME_PATTERN = r"\d\d:\d\d:\d\d\.\d{6}"
_CANONICAL_PATTERNS = {
    ColumnType.BOOLEAN: r"[01]",
    ColumnType.INTEGER: r"0|-?[1-9]\d*",
    ColumnType.NUMBER: r"-?(inf|(0|[1-9]\d*)(\.\d+)?(e[+-]?\d+)?)",
    ColumnType.TIME: _TIME_PATTERN,
    ColumnType.TIMESTAMP: rf"-?\d+-\d\d-\d\d {_TIME_PATTERN}",
    ColumnType.TIMESTAMP_TZ: rf"-?\d+-\d\d-\d\d {_TIME_PATTERN}Z",
}


def infer_category_type(column: Column) -> ColumnType:
    """Return the narrowest type whose canonical strings include all of the column's categories."""
    return ColumnType.DURATION if column.format.is_duration else _match_type(column.categories)


@lru_cache
def _match_type(categories: tuple[str, ...]) -> ColumnType:
    for column_type, pattern in _CANONICAL_PATTERNS.items():
        if all(re.fullmatch(pattern, category, re.ASCII) for category in categories):
            return column_type
    return ColumnType.STRING


def map_python_spellings(column: Column) -> dict[str, str]:
    """Map Python's `str` of each numeric, boolean or temporal category to its canonical string."""
    if column.type is ColumnType.STRING:
        return {}
    value_type, categories_by_spelling = infer_category_type(column), {}
    for category in column.categories:
        if value_type is ColumnType.BOOLEAN:
            categories_by_spelling[str(category == "1")] = category
        if value_type.is_numeric and (value_type is ColumnType.NUMBER or float(category) == int(category)):
            categories_by_spelling[str(float(category))] = category
        elif value_type is ColumnType.TIME or value_type.is_timestamp:
            categories_by_spelling[category.replace(".000000", "").replace("Z", "+00:00")] = category
    return categories_by_spelling


def map_decomposed_categories(column: Column) -> dict[str, str]:
    """Map each category's Unicode NFD form to the category, where they differ and the column is normalized.

    Only columns that were read from CSV are normalized.
    """
    if not column.format.is_csv:
        return {}
    categories_by_nfd = {unicodedata.normalize("NFD", category): category for category in column.categories}
    return {nfd: category for nfd, category in categories_by_nfd.items() if nfd != category}
