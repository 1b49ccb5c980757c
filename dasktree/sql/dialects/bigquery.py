"""The BigQuery dialect. Its output has never been run on BigQuery itself."""

from collections.abc import Sequence
from typing import ClassVar

from dasktree.model.column_types import ColumnType
from dasktree.sql.dialects.base import Dialect
from dasktree.sql.syntax import join_operands, quote_with_backslashes

_MICROSECONDS_PER_UNIT = {
    "DAY": 86400 * 10**6,
    "HOUR": 3600 * 10**6,
    "MINUTE": 60 * 10**6,
    "SECOND": 10**6,
    "MICROSECOND": 1,
}


class BigQuery(Dialect):
    """GoogleSQL, which has few implicit conversions, so that comparisons need explicit casts."""

    display_name = "BigQuery"
    double_type: ClassVar = "FLOAT64"
    wide_integer_type: ClassVar = "NUMERIC"
    time_types: ClassVar = {ColumnType.TIMESTAMP: "DATETIME", ColumnType.TIMESTAMP_TZ: "TIMESTAMP"}
    nfc_template: ClassVar = "normalize({}, NFC)"
    reads_int96_as_utc: ClassVar = True

    def _is_valid_identifier(self, name: str) -> bool:
        return super()._is_valid_identifier(name) and "." not in name

    def _quote_identifier(self, name: str) -> str:
        return quote_with_backslashes(name, "`")

    def format_string(self, string: str) -> str:
        return quote_with_backslashes(string, "'")

    def format_integer(self, number: int) -> str:
        return str(number) if number < 2**63 else f"NUMERIC '{number}'"

    def format_timestamp(self, string: str, column_type: ColumnType) -> str:
        return (
            f"TIMESTAMP '{string}+00'" if column_type is ColumnType.TIMESTAMP_TZ else f"DATETIME '{string}'"
        )

    def cast_boolean_to_number(self, value: str) -> str:
        # There is no cast from BOOL to FLOAT64.
        return self.cast_to_double(
            f"replace(replace({self.cast_to_string(value)}, 'true', '1'), 'false', '0')"
        )

    def to_comparable_number(self, value: str) -> str:
        # In a comparison with a NUMERIC column, the literal would be rounded to NUMERIC.
        return self.cast_to_double(value)

    def to_comparable_timestamp(self, value: str) -> str:
        return f"CAST({value} AS DATETIME)"

    def to_comparable_category(self, value: str) -> str:
        return self.cast_to_string(value)

    def to_microseconds(self, value: str, column_type: ColumnType) -> str:
        if column_type is ColumnType.TIME:
            return f"time_diff({value}, TIME '00:00:00', MICROSECOND)"
        if column_type is ColumnType.DURATION:
            terms = [
                f"extract({unit} FROM {value}) * {size}" for unit, size in _MICROSECONDS_PER_UNIT.items()
            ]
            return f"({join_operands('+', terms)})"
        return f"unix_micros(CAST({value} AS TIMESTAMP))"

    def extract_time_part(self, value: str, part: str, zone: str | None) -> str:
        local_time = (
            f"{value} AT TIME ZONE {self.format_string(zone)}"
            if zone
            else self.to_comparable_timestamp(value)
        )
        if part == "weekday":  # DAYOFWEEK is 1 on Sunday.
            return f"mod(extract(DAYOFWEEK FROM {local_time}) + 5, 7)"
        return f"extract({part.upper()} FROM {local_time})"

    def build_string_type_predicate(self, value: str) -> str:
        return f"typeof({value}) = 'STRING'"

    def build_nan_predicates(self, value: str) -> list[str]:
        return [f"is_nan({value})"]

    def select_by_index(self, index: str, items: Sequence[str]) -> str:
        return f"{self.build_array(items)}[OFFSET({index})]"

    def _build_single_row(self, select_list: str) -> str:
        return f"UNNEST([STRUCT({select_list})])"
