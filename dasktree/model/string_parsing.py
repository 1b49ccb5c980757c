"""Parsing strings as a column's values. The CSV reader and every other source share these functions."""

from contextlib import suppress

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dasktree.model.column_format import SPACE_CHARACTERS, ColumnFormat

INTEGER, FLOAT, BOOLEAN, DATE = pa.int64(), pa.float64(), pa.bool_(), pa.date32()
TIMESTAMP, TIMESTAMP_UTC = pa.timestamp("us"), pa.timestamp("us", "UTC")
TIME, DURATION, STRING = pa.time64("us"), pa.duration("us"), pa.string()
BOOLEAN_PATTERN = r"(?i)^(true|false)$"
TIME_PATTERN = r"^\d\d?:\d\d(:\d\d(\.\d+)?)?$"


def normalize_strings(strings: pa.Array) -> pa.Array:
    """Strip spaces and compose accents (NFC)."""
    if pc.all(pc.string_is_ascii(strings), min_count=0).as_py():
        return pc.ascii_trim(strings, " ")
    return pc.utf8_normalize(pc.utf8_trim(strings, SPACE_CHARACTERS), "NFC")


def mask_null_values(strings: pa.Array, null_values: tuple[str, ...]) -> pa.Array:
    """Return `strings` with each of `null_values` replaced by null."""
    is_null = pc.is_in(strings, pa.array(null_values, strings.type))
    return pc.if_else(is_null, None, strings) if is_null.true_count else strings


def clean_strings(strings: pa.Array, column_format: ColumnFormat) -> pa.Array:
    """Return `strings` normalized, with the format's null values as null."""
    return mask_null_values(normalize_strings(strings), column_format.null_values)


def parse_strings(strings: pa.Array, arrow_type: pa.DataType, column_format: ColumnFormat) -> pa.Array:
    """Convert cleaned strings to one of this module's types, or raise ValueError.

    INTEGER returns uint64 if the values exceed the range of int64.
    """
    if arrow_type == STRING:
        return strings
    if arrow_type in (INTEGER, FLOAT):
        return _parse_numbers(to_standard_numbers(strings, column_format), arrow_type)
    if arrow_type == BOOLEAN:
        _require_match(strings, BOOLEAN_PATTERN)
        return strings.cast(BOOLEAN)
    if arrow_type == TIME:
        _require_match(strings, TIME_PATTERN)
        # Arrow cannot cast strings to times, so pad the hour and parse a timestamp on 1970-01-01.
        timestamps = pc.replace_substring_regex(strings, r"^0?(\d:)", r"0\1")
        timestamps = pc.utf8_replace_slice(timestamps, 0, 0, "1970-01-01 ")
        return _parse_iso_timestamps(timestamps, TIMESTAMP).cast(TIME)
    if arrow_type != DURATION and column_format.date_format is None:
        return _parse_iso_timestamps(strings, arrow_type)
    encoded = strings.dictionary_encode()
    return _parse_with_pandas(encoded.dictionary, arrow_type, column_format).take(encoded.indices)


def find_invalid_string(strings: pa.Array, arrow_type: pa.DataType, column_format: ColumnFormat) -> str:
    """Return the first of `strings` that `parse_strings` rejects, by bisection. There must be one."""
    while len(strings) > 1:
        half = len(strings) // 2
        strings = strings[half:] if can_parse(strings[:half], arrow_type, column_format) else strings[:half]
    return strings[0].as_py()


def can_parse(strings: pa.Array, arrow_type: pa.DataType, column_format: ColumnFormat) -> bool:
    """Return whether `parse_strings` accepts all of `strings`."""
    try:
        parse_strings(strings, arrow_type, column_format)
    except ValueError:
        return False
    return True


def to_standard_numbers(strings: pa.Array, column_format: ColumnFormat) -> pa.Array:
    """Remove the unit and thousands separators, and make the decimal separator a point.

    A number in a different notation becomes unparsable, and never a different number.
    """
    if column_format.unit:
        strings = pc.utf8_trim(pc.replace_substring(strings, column_format.unit, ""), SPACE_CHARACTERS)
    if separator := column_format.thousands_separator:
        escaped = rf"\x{{{ord(separator):x}}}"
        # Groups of two digits are the Indian notation.
        pattern = rf"^[-+]?\d{{1,3}}({escaped}\d{{2,3}})*{escaped}\d{{3}}([^\d{escaped}]\d*)?$"
        is_grouped = pc.match_substring_regex(strings, pattern)
        strings = pc.if_else(is_grouped, pc.replace_substring(strings, separator, ""), strings)
    if column_format.decimal_separator != ".":
        strings = pc.replace_substring(strings, ".", "?")  # A point must now fail to parse.
        strings = pc.replace_substring(strings, column_format.decimal_separator, ".")
    return strings


def _require_match(strings: pa.Array, pattern: str) -> None:
    if pc.match_substring_regex(strings, pattern).false_count:
        raise ValueError(f"A string does not match {pattern}.")


def _parse_numbers(strings: pa.Array, arrow_type: pa.DataType) -> pa.Array:
    if arrow_type == FLOAT:
        return strings.cast(FLOAT)
    # Arrow's integer parser accepts hexadecimal and rejects a plus sign.
    if not pc.all(pc.ascii_is_decimal(strings), min_count=0).as_py():
        _require_match(strings, r"^[-+]?\d+$")
        strings = pc.ascii_ltrim(strings, "+")
    with suppress(pa.ArrowInvalid):
        return strings.cast(INTEGER)
    return strings.cast(pa.uint64())


def _parse_iso_timestamps(strings: pa.Array, arrow_type: pa.DataType) -> pa.Array:
    with suppress(pa.ArrowInvalid):
        return strings.cast(arrow_type)
    strings = pc.replace_substring_regex(strings, r"(\.\d{6})\d+", r"\1")  # Truncate to microseconds.
    return pc.replace_substring_regex(strings, " UTC$", "Z").cast(arrow_type)


def _parse_with_pandas(strings: pa.Array, arrow_type: pa.DataType, column_format: ColumnFormat) -> pa.Array:
    """Parse durations or formatted dates. Arrow's `strptime` lacks fractional seconds and accepts Feb 30."""
    values = strings.to_numpy(zero_copy_only=False)
    if arrow_type == DURATION:
        return pa.array(pd.to_timedelta(values).as_unit("us"))
    date_format = str(column_format.date_format).replace("%-", "%")  # DuckDB's %-d is unpadded %d.
    parsed = pd.to_datetime(values, format=date_format, utc=arrow_type == TIMESTAMP_UTC)
    return pa.array(parsed.as_unit("us")).cast(arrow_type)
