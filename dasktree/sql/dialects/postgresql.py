"""The PostgreSQL dialect, and the syntax that DuckDB shares with it."""

from collections.abc import Sequence
from typing import ClassVar

from dasktree.model.column_types import ColumnType
from dasktree.sql.dialects.base import Dialect, parse_utc_offset
from dasktree.sql.syntax import quote_with_doubling


class PostgreSQLFamily(Dialect):
    """Base class for engines that follow PostgreSQL's rules for literals and time zones."""

    string_type: ClassVar = "VARCHAR"
    casts_literals: ClassVar = True

    def extract_time_part(self, value: str, part: str, zone: str | None) -> str:
        if zone is None:
            local_time = f"CAST({value} AS TIMESTAMP)"
        elif minutes := parse_utc_offset(zone):
            # AT TIME ZONE would interpret an offset by the POSIX convention, with the opposite sign.
            local_time = f"({value} AT TIME ZONE 'UTC') + INTERVAL '{minutes} minutes'"
        else:
            local_time = f"{value} AT TIME ZONE {self.format_string(zone if minutes is None else 'UTC')}"
        if part == "weekday":
            return f"(extract(isodow FROM {local_time}) - 1)"
        return f"extract({part} FROM {local_time})"


class PostgreSQL(PostgreSQLFamily):
    """PostgreSQL, whose column names are case-sensitive and whose strings cannot contain NUL."""

    display_name = "PostgreSQL"
    double_type: ClassVar = "float8"
    nfc_template: ClassVar = "normalize({}, NFC)"
    supports_nul: ClassVar = False
    ignores_case: ClassVar = False

    def format_string(self, string: str) -> str:
        if "\0" in string:
            raise self.make_error(f"hold the NUL character in {string!r}", "Remove it and fit again")
        # In an E'...' literal, backslashes do not depend on the setting standard_conforming_strings.
        prefix = "E" if "\\" in string else ""
        return prefix + quote_with_doubling(string.replace("\\", "\\\\"), "'")

    def format_double(self, number: float) -> str:
        return f"'{float(number)!r}'::float8"

    def to_microseconds(self, value: str, column_type: ColumnType) -> str:
        return f"(extract(epoch FROM {value}) * 1000000)"

    def build_error(self, message: str, value: str) -> str:
        # An invalid cast raises the error. Its operand is not constant, so the planner does not evaluate it.
        return f"CAST(CAST({self.format_string(message)} || {self.cast_to_string(value)} AS integer) AS text)"

    def build_string_type_predicate(self, value: str) -> str:
        return f"CAST(pg_typeof({value}) AS text) IN ('text', 'character varying', 'character')"

    def build_nan_predicates(self, value: str) -> list[str]:
        return [f"{value} = 'NaN'::float8"]

    def build_category_nan_predicates(self, value: str) -> list[str]:
        return [f"CAST({value} AS text) = 'NaN'"]

    def build_array(self, items: Sequence[str]) -> str:
        return f"ARRAY{super().build_array(items)}"

    def _build_single_row(self, select_list: str) -> str:
        # OFFSET stops the planner from inlining each expression at every use.
        return f"(SELECT {select_list} OFFSET 0)"
