"""Row filters: parsing the `filters` argument, and pushing the predicate down to files and row groups."""

import copy
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa

from dasktree.io.expressions import Expression, quote_identifier
from dasktree.io.syntax_tree import ParsedExpression
from dasktree.utils.typing import Array

Filters = str | Sequence[Any] | None
"""An SQL condition, or (column, operator, value) tuples in disjunctive normal form, as in pyarrow."""

_MIRROR_OPERATOR = str.maketrans("<>", "><")
_MAX_PUSHDOWN_IN_VALUES = 64
"""An IN list of this length or more is not pushed down, since each value needs a separate range test."""


def parse_filters(filters: Filters) -> Expression | None:
    """Return `filters` as one condition, or None if there are none."""
    if isinstance(filters, str):
        return Expression.from_sql(filters)
    if filters is None or (isinstance(filters, list | tuple) and not filters):
        return None
    if not isinstance(filters, list | tuple) or not all(
        isinstance(item, list | tuple) and item for item in filters
    ):
        raise TypeError(
            "filters must be an SQL string, as in 'month <= 8', or a list of tuples, as in "
            f"[('month', '<=', 8)]; got {filters!r}."
        )
    conjunctions = [filters] if isinstance(filters[0][0], str) else filters
    return Expression.from_sql(
        " OR ".join(" AND ".join(map(_format_filter, terms)) for terms in conjunctions)
    )


def _format_filter(term: Any) -> str:
    """Return the SQL for one (column, operator, value) tuple."""
    if not isinstance(term, list | tuple) or len(term) != 3:
        raise ValueError(f"Each filter must be a (column, operator, value) tuple; got {term!r}.")
    name, operator, value = term
    column = quote_identifier(str(name))
    if operator in ("in", "not in"):
        if isinstance(value, str) or not isinstance(value, Collection):
            raise TypeError(f"The filter {term!r} needs a list of values.")
        literals = ", ".join(_format_literal(item) for item in value if item is not None) or "NULL"
        is_member = f"{column} IN ({literals})"
        if any(item is None for item in value):
            is_member += f" OR {column} IS NULL"
        return f"({is_member})" if operator == "in" else f"({is_member}) IS NOT TRUE"
    if value is None and operator in ("=", "==", "is"):
        return f"{column} IS NULL"
    if value is None and operator in ("!=", "is not"):
        return f"{column} IS NOT NULL"
    if operator not in ("=", "==", "!=", "<", "<=", ">", ">="):
        raise ValueError(
            f"The filter {term!r} has an unknown operator. Use =, !=, <, <=, >, >=, in or not in."
        )
    return f"{column} {operator} {_format_literal(value)}"


def _format_literal(value: Any) -> str:
    import duckdb

    if isinstance(value, np.datetime64):
        value = value.astype("M8[us]")  # With nanoseconds, `item` would return an integer.
    return str(duckdb.ConstantExpression(value.item() if isinstance(value, np.generic) else value))


class _Bound(NamedTuple):
    """One end of a column's value range."""

    column: str
    side: int
    """0 for the minimum and 1 for the maximum."""


class PushdownPredicate:
    """A conservative test of whether a file or row group can contain a row that satisfies a condition.

    The condition is rewritten in terms of the columns that are constant within the fragment, such as Hive
    partition columns, and of the minimum and maximum of the other columns. For example, `x < 5` becomes
    `min(x) < 5`. A subexpression that cannot be rewritten becomes `true`, so no matching row is skipped.
    """

    def __init__(self, condition: Expression, constant_columns: Collection[str]) -> None:
        self._constant_columns = set(constant_columns)
        self._bounds: dict[str, _Bound] = {}  # By placeholder column of the rewritten condition.
        self._uses_constants = False
        sql = self._rewrite(ParsedExpression.from_sql(condition.text))
        self._rewritten = Expression.from_sql(sql) if self._uses_constants or self._bounds else None

    @property
    def range_columns(self) -> set[str]:
        """The columns whose minimum or maximum the predicate uses."""
        return {bound.column for bound in self._bounds.values()}

    def rename_ranges(self, new_names: Mapping[str, str]) -> Self:
        """Return a copy that looks up each column's range as `new_names[column]`, and ignores the others."""
        renamed = copy.copy(self)
        renamed._bounds = {
            placeholder: _Bound(new_names[column], side)
            for placeholder, (column, side) in self._bounds.items()
            if column in new_names
        }
        return renamed

    def may_match(
        self, n_fragments: int, constants: Mapping[str, pa.Array], ranges: Mapping[str, Sequence[pa.Array]]
    ) -> Array:
        """Return a boolean mask of the fragments that may contain a matching row.

        `constants` has each constant column's value per fragment. `ranges` has a (minimums, maximums) pair
        of arrays per column, with nulls where the statistics are unknown.
        """
        inputs = dict(constants)
        for placeholder, (column, side) in self._bounds.items():
            if column in ranges:
                inputs[placeholder] = ranges[column][side]
        if self._rewritten:
            arrays = {name: inputs.get(name, pa.nulls(n_fragments)) for name in self._rewritten.columns}
            # Filtering the rows will raise the same error, with a message that quotes the user's condition.
            with suppress(ValueError, TypeError):
                return self._rewritten.evaluate_mask(arrays, "").to_numpy(zero_copy_only=False)
        return np.ones(n_fragments, bool)

    def _rewrite(self, condition: ParsedExpression) -> str:
        """Return SQL that is true for every fragment in which some row can satisfy `condition`."""
        if self._constant_columns.issuperset(condition.column_names):
            self._uses_constants |= bool(condition.column_names)
            return f"coalesce({condition.sql}, false)"
        operator = condition.predicate_operator
        if operator in ("AND", "OR"):
            return "(" + f" {operator} ".join(map(self._rewrite, condition.operands)) + ")"
        if operator is None or condition.has_collation:  # String statistics are in byte order.
            return "true"
        left, *values = condition.operands
        if operator == "BETWEEN":
            lower_predicate = self._rewrite_comparison(left, ">=", values[0])
            upper_predicate = self._rewrite_comparison(left, "<=", values[1])
            return f"({lower_predicate} AND {upper_predicate} OR {_build_mixed_float_predicate(values)})"
        if operator == "IN":
            if len(values) >= _MAX_PUSHDOWN_IN_VALUES:
                return "true"
            predicates = [self._rewrite_comparison(left, "=", value) for value in values]
            return f"({' OR '.join(predicates)} OR {_build_mixed_float_predicate(values)})"
        if left.column_names:
            return self._rewrite_comparison(left, operator, values[0])
        return self._rewrite_comparison(values[0], operator.translate(_MIRROR_OPERATOR), left)

    def _rewrite_comparison(self, column: ParsedExpression, operator: str, value: ParsedExpression) -> str:
        """Return SQL for whether some value in the column's range satisfies `column <operator> value`."""
        if not column.is_column or value.column_names:
            return "true"
        if operator == "=":
            min_predicate = self._rewrite_comparison(column, "<=", value)
            max_predicate = self._rewrite_comparison(column, ">=", value)
            return f"({min_predicate} AND {max_predicate})"
        bound = _Bound(column.column_names[0], side=int(">" in operator))
        placeholder = f"<{('min', 'max')[bound.side]} {bound.column}>"
        self._bounds[placeholder] = bound
        return f"coalesce({quote_identifier(placeholder)} {operator} {value.sql}, true)"


def _build_mixed_float_predicate(values: Sequence[ParsedExpression]) -> str:
    """Return SQL for whether some but not all of `values` are floats.

    IN and BETWEEN then compare all of them as floats, so an exact test of each value would lose rows.
    """
    if any(value.column_names for value in values):
        return "true"
    predicates = ", ".join(f"typeof({value.sql}) IN ('FLOAT', 'DOUBLE')" for value in values)
    return f"list_unique([{predicates}]) > 1"
