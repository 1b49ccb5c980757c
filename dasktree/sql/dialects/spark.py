"""The Spark SQL dialect."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

from dasktree.model.column_format import SPACE_CHARACTERS
from dasktree.model.column_types import ColumnType
from dasktree.sql.dialects.base import BodyBuilder, Dialect
from dasktree.sql.syntax import MAX_INFIX_TERMS, join_aliases, quote_with_backslashes

_EPOCH = "1970-01-01 00:00:00"


class Spark(Dialect):
    """Spark SQL. The results depend neither on ANSI mode nor on the session's time zone."""

    display_name = "Spark"
    time_types: ClassVar = {ColumnType.TIMESTAMP: "TIMESTAMP_NTZ", ColumnType.TIMESTAMP_TZ: "TIMESTAMP"}
    identifier_quote: ClassVar = "`"
    reads_int96_as_utc: ClassVar = True

    def _is_valid_identifier(self, name: str) -> bool:
        # Spark substitutes a variable for ${x}, even inside a quoted name.
        return super()._is_valid_identifier(name) and "${" not in name

    def format_string(self, string: str) -> str:
        return quote_with_backslashes(string, "'")

    def format_timestamp(self, string: str, column_type: ColumnType) -> str:
        return (
            f"TIMESTAMP '{string}Z'"
            if column_type is ColumnType.TIMESTAMP_TZ
            else f"TIMESTAMP_NTZ '{string}'"
        )

    def to_microseconds(self, value: str, column_type: ColumnType) -> str:
        if column_type is ColumnType.TIMESTAMP_TZ:
            return f"unix_micros({value})"
        if column_type is ColumnType.TIME:
            raise self.make_error(
                f"compare the times of day in {value}", "Convert them to numbers and fit again"
            )
        if column_type is ColumnType.TIMESTAMP:
            interval = f"CAST({value} AS TIMESTAMP_NTZ) - TIMESTAMP_NTZ '{_EPOCH}'"
        else:
            # The addition fails for a plain number, which the cast would silently interpret as seconds.
            interval = f"{value} + INTERVAL '0' SECOND"
        return f"CAST(CAST(CAST({interval} AS INTERVAL SECOND) AS DECIMAL(20, 6)) * 1000000 AS BIGINT)"

    def extract_time_part(self, value: str, part: str, zone: str | None) -> str:
        if zone is None:
            return f"{part}(CAST({value} AS TIMESTAMP_NTZ))"
        # Avoid the session's time zone, in which an hour occurs twice when daylight saving time ends.
        utc_time = f"TIMESTAMP_NTZ '{_EPOCH}' + make_dt_interval(0, 0, 0, unix_seconds({value}))"
        return f"{part}(convert_timezone('UTC', {self.format_string(zone)}, {utc_time}))"

    def trim_spaces(self, string: str) -> str:
        return f"btrim({string}, {self.format_string(SPACE_CHARACTERS)})"

    def build_error(self, message: str, value: str) -> str:
        return f"raise_error({self.format_string(message)} || {self.cast_to_string(value)})"

    def parse_number(self, string: str, type_name: str, error: str) -> str:
        # Outside ANSI mode, an invalid cast would silently return null.
        return f"coalesce(try_cast({string} AS {type_name}), {error})"

    def parse_time(self, string: str, column_type: ColumnType, date_format: str | None, error: str) -> str:
        cast = super().parse_time(string, column_type, date_format, error)
        return f"coalesce(try_{cast}, {error})"  # The prefix turns CAST(...) into TRY_CAST(...).

    def build_string_type_predicate(self, value: str) -> str:
        return f"startswith(typeof({value}), 'string')"

    def sum_terms(self, terms: Sequence[str]) -> str:
        if len(terms) <= MAX_INFIX_TERMS:
            return super().sum_terms(terms)
        return f"aggregate({self.build_array(terms)}, 0e0, (total, term) -> total + term)"

    def build_array(self, items: Sequence[str]) -> str:
        return f"array({', '.join(items)})"

    def select_by_index(self, index: str, items: Sequence[str]) -> str:
        return f"{self.build_array(items)}[{index}]"

    def select_by_argmax(self, values: Sequence[str], results: Sequence[str]) -> str:
        # With CASE, the planner would copy the operand for each WHEN.
        index = f"int(array_position({self.build_array(values)}, {self.select_max(values)})) - 1"
        return self.select_by_index(index, results)

    def _bind_values(self, variable: str, values: Sequence[str], build_body: BodyBuilder) -> str:
        # A lambda that is applied to a one-element array acts as a let expression.
        names = [f"{variable}[{index}]" for index in range(len(values))]
        return f"transform(array({self.build_array(values)}), {variable} -> {build_body(names)})[0]"

    def _bind_row(self, variable: str, fields: Mapping[str, str], body: str) -> str:
        return f"transform(array(struct({join_aliases(fields)})), {variable} -> {body})[0]"
