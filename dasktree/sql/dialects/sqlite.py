"""The SQLite dialect.

SQLite has no NaN, no timestamp type and no `strptime`. Timestamps are ISO 8601 strings, durations are
integer microseconds, and every field of an imported CSV file is a string.
"""

import math
import re
from collections.abc import Sequence
from decimal import Decimal
from typing import ClassVar

from dasktree.model.column_types import ColumnType
from dasktree.sql.dialects.base import Dialect, parse_utc_offset
from dasktree.sql.syntax import build_case, join_operands, quote_with_doubling

_MAX_FUNCTION_ARGUMENTS = 127
_MIN_EXACT_LITERAL = 1e-250
_TINY_NUMBER_SCALE = 2.0**400
_MONTH_NAMES = "'janfebmaraprmayjunjulaugsepoctnovdec'"
_SEPARATOR_PATTERN = r"[-/.:, ]"
_DIRECTIVE_PATTERN = r"%[YymbBdHIMSp]"


class SQLite(Dialect):
    """SQLite, whose columns are dynamically typed."""

    display_name = "SQLite"
    double_type: ClassVar = "REAL"
    string_type: ClassVar = "TEXT"
    min_max_functions: ClassVar = ("min", "max")
    identifier_quote: ClassVar = "`"  # In double quotes, a missing column's name would be read as a string.
    max_nesting: ClassVar = 6  # Each level takes 6 of the 100 entries of the parser's stack.
    has_timestamps: ClassVar = False

    def format_string(self, string: str) -> str:
        return (
            f"CAST(x'{string.encode().hex()}' AS TEXT)"
            if "\0" in string
            else quote_with_doubling(string, "'")
        )

    def format_integer(self, number: int) -> str:
        if number >= 2**63:
            raise self.make_error(
                f"represent an integer as large as {number}",
                "Convert its column to strings or floats and fit again",
            )
        return str(number)

    def format_double(self, number: float) -> str:
        number = float(number)
        if math.isinf(number):
            return "9e999" if number > 0 else "-9e999"
        # SQLite's parser is not correctly rounded. It can misread a tiny number, which is therefore scaled by
        # a power of two, and digits that are nearly halfway between two floats, which get more digits.
        if 0 < abs(number) < _MIN_EXACT_LITERAL:
            scaled_number = self.format_double(number * _TINY_NUMBER_SCALE)
            return f"({scaled_number} / {self.format_double(_TINY_NUMBER_SCALE)})"
        is_repr_close = abs(Decimal(repr(number)) - Decimal(number)) <= Decimal(math.ulp(number)) / 5
        return repr(number) if is_repr_close else f"{number:.18e}"

    def cast_boolean_to_number(self, value: str) -> str:
        return value

    def cast_time(self, value: str, column_type: ColumnType) -> str:
        return value

    def to_comparable_category(self, value: str) -> str:
        return self.cast_to_string(value)

    def to_microseconds(self, value: str, column_type: ColumnType) -> str:
        if column_type is ColumnType.DURATION:
            return value
        value = f"'1970-01-01 ' || {value}" if column_type is ColumnType.TIME else value
        microseconds = f"CAST(('0' || substr({value}, 20, 7)) * 1e6 + 0.5 AS INTEGER)"
        return f"(strftime('%s', {_truncate_to_seconds(value)}) * 1000000 + {microseconds})"

    def extract_time_part(self, value: str, part: str, zone: str | None) -> str:
        if (minutes := parse_utc_offset(zone or "UTC")) is None:
            remedy = f"Store the {part} of {value} in a separate column and fit again, without time_parts"
            raise self.make_error(f"convert timestamps to the time zone {zone!r}", remedy)
        directive = {"hour": "%H", "weekday": "%w", "month": "%m"}[part]
        digits = f"strftime('{directive}', {_truncate_to_seconds(value)}, '{minutes} minutes')"
        return f"(({digits} + 6) % 7)" if part == "weekday" else f"CAST({digits} AS INTEGER)"

    def build_error(self, message: str, value: str) -> str:
        # An invalid JSON path raises an error that quotes the path.
        return f"json_extract('0', {self.format_string(message)} || {value})"

    def parse_number(self, string: str, type_name: str, error: str) -> str:
        # A cast ignores what it cannot parse, but a comparison converts a string only if all of it is valid.
        number = f"CAST({string} AS {type_name})"
        whens = [
            (f"{number} = {string}", number),
            (f"lower({string}) IN ('inf', '+inf', 'infinity', '+infinity')", self.format_double(math.inf)),
            (f"lower({string}) IN ('-inf', '-infinity')", self.format_double(-math.inf)),
        ]
        return build_case(whens, error)

    def parse_time(self, string: str, column_type: ColumnType, date_format: str | None, error: str) -> str:
        converted = date_format and _convert_to_iso(string, date_format)
        candidates = [converted, string] if converted else [string]
        pattern = "'[0-9][0-9]:*'" if column_type is ColumnType.TIME else "'[0-9][0-9][0-9][0-9]-*'"
        return build_case(
            [(f"{iso} GLOB {pattern} AND julianday({iso}) > 0", iso) for iso in candidates], error
        )

    def build_string_type_predicate(self, value: str) -> str:
        return f"typeof({value}) = 'text'"

    def build_nan_predicates(self, value: str) -> list[str]:
        return []

    def build_array(self, items: Sequence[str]) -> str:
        if len(items) <= _MAX_FUNCTION_ARGUMENTS:
            return f"json_array({', '.join(items)})"
        tokens = [token for item in items for token in ("','", f"({item})")][1:]
        return f"json({join_operands('||', [self.format_string('['), *tokens, self.format_string(']')])})"

    def select_by_index(self, index: str, items: Sequence[str]) -> str:
        return build_case(list(enumerate(items)), operand=index)


def _truncate_to_seconds(timestamp: str) -> str:
    """Remove the fractional seconds, which SQLite would round, and keep the UTC offset."""
    return f"substr({timestamp}, 1, 19) || ltrim(substr({timestamp}, 20), '.0123456789')"


def _convert_to_iso(string: str, date_format: str) -> str | None:
    """Return SQL that converts `string` from a `strptime` format to ISO 8601.

    Return None unless the format consists of calendar fields with separators between them.
    """
    if not re.fullmatch(f"{_DIRECTIVE_PATTERN}({_SEPARATOR_PATTERN}+{_DIRECTIVE_PATTERN})+", date_format):
        return None
    # SQLite has no split function, so rewrite the string as a JSON array of its fields.
    for separator in sorted(set(re.sub(_DIRECTIVE_PATTERN, "", date_format)) - {" "}):
        string = f"replace({string}, {quote_with_doubling(separator, "'")}, ' ')"
    array = f"""'["' || replace({string}, ' ', '","') || '"]'"""
    directives = re.split(_SEPARATOR_PATTERN, date_format)
    fields = {
        directive[1:]: f"json_extract({array}, '$[{index}]')" for index, directive in enumerate(directives)
    }
    if short_year := fields.get("y"):  # As in strptime, two-digit years range from 1969 to 2068.
        fields["Y"] = f"(({short_year} + 31) % 100 + 1969)"
    if month_name := fields.get("b") or fields.get("B"):
        fields["m"] = f"((instr({_MONTH_NAMES}, lower(substr({month_name}, 1, 3))) + 2) / 3)"
    if "I" in fields and "p" in fields:
        fields["H"] = f"({fields['I']} % 12 + 12 * (upper({fields['p']}) = 'PM'))"
    defaults = {"Y": "1900", "m": "1", "d": "1", "H": fields.get("I", "0"), "M": "0", "S": "0"}
    arguments = ", ".join(fields.get(letter, default) for letter, default in defaults.items())
    iso = f"printf('%04d-%02d-%02d %02d:%02d:%02d', {arguments})"
    return build_case([(f"json_array_length({array}) = {len(directives)}", iso)])
