"""SQL expressions over the columns of a row, as used for filters and for computed targets and weights.

DuckDB evaluates them on Arrow arrays, with no access to files or the network.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

import pyarrow as pa

from dasktree.io.batches import find_row_ranges
from dasktree.io.duckdb_connection import get_connection
from dasktree.io.syntax_tree import CURRENT_TIME_FUNCTIONS, ParsedExpression, make_current_time_error
from dasktree.model.column_types import ColumnType, get_column_type
from dasktree.model.column_values import (
    ColumnValues,
    decode_dictionary,
    is_all_missing,
    to_microsecond_array,
    to_strings,
)
from dasktree.model.schema import require_columns

_CURRENT_TIME_KEYWORDS = CURRENT_TIME_FUNCTIONS - {"ago", "now", "today"}
"""Names such as current_date, which DuckDB parses as a column if they have no parentheses."""


def quote_identifier(name: str) -> str:
    """Return `name` as a quoted DuckDB identifier."""
    return '"' + name.replace('"', '""') + '"'


@dataclass(frozen=True)
class Expression:
    """A validated SQL expression that computes one value per row. It can be pickled and sent to workers."""

    text: str
    """The expression as the user wrote it."""
    columns: tuple[str, ...]
    """The input columns, in order of first use."""
    sql: str
    """The expression with `columns` renamed to c0, c1, ..., since DuckDB's names are case-insensitive."""
    order_compared_columns: Collection[str] = ()
    """The input columns that are operands of <, <=, >, >= or BETWEEN."""

    @classmethod
    def from_sql(cls, text: str) -> Self:
        """Parse `text`, or raise ValueError unless it is one deterministic expression of a row's columns."""
        parsed = ParsedExpression.from_sql(text)
        columns = tuple(parsed.column_names)
        renamed = parsed.rename_columns({name: f"c{index}" for index, name in enumerate(columns)})
        return cls(text, columns, renamed.sql, parsed.find_order_compared_columns())

    def require_inputs(self, available_names: Sequence[str], location: str) -> None:
        """Raise ValueError if an input column is not among `available_names`."""
        for name in self.columns:
            if name.lower() in _CURRENT_TIME_KEYWORDS and name not in available_names:
                raise make_current_time_error(self.text, name)
        require_columns(self.columns, available_names, location)

    def evaluate(self, arrays: Mapping[str, pa.Array], location: str) -> pa.Array:
        """Return the value for each row of `arrays`, which has the input columns by name.

        `location` describes the rows in error messages.
        """
        for name in self.order_compared_columns:
            if ColumnValues(arrays[name], name).category_order:
                raise TypeError(
                    f"{self.text!r} would compare the ordered categorical {name!r} alphabetically, ignoring "
                    f"its category order. List the categories instead, as in {name} IN ('a', 'b')."
                )
        columns = [arrays[name] for name in self.columns]
        # Evaluate by row range, since decoding a dictionary of long strings multiplies its size.
        results = [
            self._evaluate_range([column[start:stop] for column in columns], location)
            for start, stop in find_row_ranges(columns, len(columns[0]))
        ]
        # A range of nulls may have a different result type from the other ranges.
        return pa.concat_tables(results, promote_options="permissive").column(0).combine_chunks()

    def evaluate_mask(self, arrays: Mapping[str, pa.Array], location: str) -> pa.BooleanArray:
        """Evaluate the expression as a condition. A null result counts as false, as in a WHERE clause."""
        result = self.evaluate(arrays, location)
        if not pa.types.is_boolean(result.type) and not is_all_missing(result):
            raise TypeError(f"The condition {self.text!r} must be true or false, but has type {result.type}.")
        return result.cast(pa.bool_()).fill_null(False)

    def _evaluate_range(self, columns: Sequence[pa.Array], location: str) -> pa.Table:
        inputs = pa.table(
            {f"c{index}": _normalize_input(columns[index], name) for index, name in enumerate(self.columns)}
        )
        with self._wrap_duckdb_errors(location):
            result = self._run_projection(inputs)
        if result.shape != (len(inputs), 1):
            raise ValueError(f"{self.text!r} must give one value for each row.")
        if pa.types.is_interval(result.schema.types[0]):
            raise TypeError(f"{self.text!r} is an interval. Convert it to seconds with epoch({self.text}).")
        return result

    def _run_projection(self, inputs: pa.Table) -> pa.Table:
        import duckdb

        try:
            with get_connection().cursor() as cursor:
                return cursor.from_arrow(inputs).project(self.sql).to_arrow_table()
        except duckdb.BinderException:
            if pa.null() not in inputs.schema.types:
                raise
        # An all-null column has no type, so DuckDB cannot choose among the overloads of a date or time
        # function. Retry with such columns as timestamps.
        types = [
            pa.timestamp("us") if arrow_type == pa.null() else arrow_type
            for arrow_type in inputs.schema.types
        ]
        return self._run_projection(inputs.cast(pa.schema(zip(inputs.column_names, types, strict=True))))

    @contextmanager
    def _wrap_duckdb_errors(self, location: str) -> Iterator[None]:
        """Convert a DuckDB error to a ValueError that uses the original column names."""
        import duckdb

        try:
            yield
        except duckdb.Error as error:
            cause = str(error).splitlines()[0]
            # Highest index first, so that c1 does not match the start of c10.
            for index, name in reversed(list(enumerate(self.columns))):
                cause = cause.replace(f"column c{index}", f"column {name}")
            raise ValueError(f"Cannot evaluate {self.text!r} in {location}: {cause}") from None


def _normalize_input(array: pa.Array, name: str) -> pa.Array:
    """Convert a column for DuckDB, so that narrow integer types do not overflow and NaN is null."""
    array = decode_dictionary(array)
    if is_all_missing(array) and not pa.types.is_temporal(array.type):
        return pa.nulls(len(array))
    column_type = get_column_type(array.type, name)
    if column_type is ColumnType.STRING:
        return to_strings(array, name)
    if (
        column_type is ColumnType.BOOLEAN
        or pa.types.is_date32(array.type)
        or pa.types.is_decimal128(array.type)
    ):
        return array
    if not column_type.is_numeric:
        return to_microsecond_array(ColumnValues(array, name), "UTC")
    values, is_missing = ColumnValues(array, name).numeric
    if values.dtype.kind == "f":
        return pa.array(values, from_pandas=True)
    return pa.array(values, mask=is_missing)


def collect_input_columns(expressions: Sequence[Expression | None]) -> list[str]:
    """Return the distinct input columns of `expressions`, in order of first use. None is skipped."""
    return list(
        dict.fromkeys(name for expression in filter(None, expressions) for name in expression.columns)
    )
