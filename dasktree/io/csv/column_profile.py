"""Finds the types and formats that can parse every field of a CSV column, in one pass over a file.

The first non-null field determines the candidate parsers, and each batch eliminates those that reject it.
`model_format` is the column's format in the training data, if a fitted model is reading the file.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from itertools import product
from typing import Any, NamedTuple, Self

import pyarrow as pa
import pyarrow.compute as pc

from dasktree.model import string_parsing as parsing
from dasktree.model.column_format import NON_STRING_NULL_MARKERS, ColumnFormat

MIN_TYPED_VALUES = 10
"""With this many distinct numbers or dates, a value of another form is an outlier and not a category."""
_MAX_SAMPLE_SIZE = 512
_TYPED_SAMPLE_SIZE = 32
"""The number of values that a finalized profile keeps if the column has a parser."""
_MAX_SAMPLE_VALUE_LENGTH = 80
_TIME_FORMATS = ("", " %H:%M:%S", " %H:%M:%S.%f", " %H:%M", " %I:%M:%S %p", " %I:%M %p")
_ZERO_PADDED_PATTERN = r"^0\d"


class FieldParser(NamedTuple):
    """The type and format of one column in one file."""

    arrow_type: pa.DataType
    format: ColumnFormat

    def parse(self, fields: pa.Array) -> pa.Array:
        """Convert raw fields to `arrow_type`, or raise ValueError if one is invalid."""
        # A model whose categories have outer spaces or decomposed accents needs the fields unnormalized.
        if not self.format.is_csv:
            return parsing.mask_null_values(fields, self.format.null_values)
        if self.arrow_type in (parsing.INTEGER, parsing.FLOAT) and not self.format.null_numbers:
            with suppress(ValueError):  # Most batches of numbers parse without cleaning.
                return parsing.parse_strings(fields, self.arrow_type, self.format)
        return parsing.parse_strings(parsing.clean_strings(fields, self.format), self.arrow_type, self.format)


def get_null_values(csv_options: Mapping[str, Any], defaults: tuple[str, ...]) -> tuple[str, ...]:
    """Return the empty string and the markers of the `nullstr` option, or `defaults` if it is not set."""
    if (markers := csv_options.get("nullstr")) is None:
        return defaults
    return ("", *map(str, markers if isinstance(markers, list | tuple) else [markers]))


def make_base_format(csv_options: Mapping[str, Any], model_format: ColumnFormat | None) -> ColumnFormat:
    """Return the null values and separators of a non-string column, from `csv_options` and the model."""
    model_null_values = model_format.null_values if model_format else ()
    null_values = tuple(
        dict.fromkeys([*get_null_values(csv_options, NON_STRING_NULL_MARKERS), *model_null_values])
    )
    thousands = csv_options.get("thousands", "")
    decimal = csv_options.get("decimal_separator", "," if thousands == "." else ".")
    return ColumnFormat(
        is_csv=True, null_values=null_values, decimal_separator=decimal, thousands_separator=thousands
    )


def list_parsers(
    first_value: str, delimiter: str, csv_options: Mapping[str, Any], model_format: ColumnFormat | None
) -> list[FieldParser]:
    """Return the candidate parsers for a column that starts with `first_value`, in order of preference."""
    base = make_base_format(csv_options, model_format)
    number_formats = [base]
    if not csv_options.keys() & {"decimal_separator", "thousands"}:
        if model_format and model_format.is_csv:
            decimal, thousands = model_format.decimal_separator, model_format.thousands_separator
            number_formats.insert(0, replace(base, decimal_separator=decimal, thousands_separator=thousands))
        if delimiter == ";":  # Spreadsheets use semicolons in locales that have a decimal comma.
            number_formats.append(replace(base, decimal_separator=","))
    if unit := re.search("[$€£¥%]", first_value):
        number_formats = [replace(number_format, unit=unit[0]) for number_format in number_formats]
    date_formats = [csv_options[name] for name in ("dateformat", "timestampformat") if name in csv_options]
    model_date_formats = [model_format.date_format] if model_format and model_format.date_format else []
    date_parsers = [
        FieldParser(_get_date_type(date_format), replace(base, date_format=date_format))
        for date_format in date_formats or [*model_date_formats, *_iter_date_formats(first_value)]
    ]
    other_types = (parsing.BOOLEAN, parsing.DATE, parsing.TIMESTAMP, parsing.TIMESTAMP_UTC, parsing.TIME)
    parsers = [
        *date_parsers,  # These come first, since dates in a format such as %Y%m%d are also integers.
        FieldParser(parsing.INTEGER, number_formats[0]),
        *(FieldParser(parsing.FLOAT, number_format) for number_format in number_formats),
        *(FieldParser(arrow_type, base) for arrow_type in other_types),
    ]
    return list(dict.fromkeys(parsers))


def _iter_date_formats(value: str) -> Iterator[str]:
    """Yield the common numeric `strptime` formats that parse `value`."""
    if not (match := re.match(r"\d{1,4}([-/.])\d\d?\1\d", value)):
        return
    separator = match[1]
    orders = ("Ymd", "dmY", "dmy") if separator == "." else ("Ymd", "dmY", "mdY", "dmy", "mdy", "ymd")
    for order, time_format in product(orders, _TIME_FORMATS):
        date_format = separator.join(f"%{directive}" for directive in order) + time_format
        with suppress(ValueError):
            datetime.strptime(value, date_format)
            yield date_format


def _get_date_type(date_format: str) -> pa.DataType:
    if "%z" in date_format.lower():
        return parsing.TIMESTAMP_UTC
    return parsing.TIMESTAMP if re.search("%-?[HIXc]", date_format) else parsing.DATE


@dataclass
class ColumnProfile:
    """Accumulates the evidence about the type of one column in one file."""

    parsers: list[FieldParser] | None = None
    """The parsers that accept every field so far. Empty for a string column; None if all fields are null."""
    sample: pa.Array = field(default_factory=lambda: pa.array([], pa.string()))
    """The first distinct values, truncated."""
    outlier: str | None = None
    """The value that eliminated the last parser."""
    is_identifier: bool = False
    """Whether leading zeros show that the digits are identifiers, such as postal codes. Set by `finalize`."""
    _zero_padded_values: set[str] = field(default_factory=set)

    def add_fields(
        self, fields: pa.Array, base_format: ColumnFormat, list_candidates: Callable[[str], list[FieldParser]]
    ) -> None:
        """Update the profile with a batch. `list_candidates` returns the parsers for a first value."""
        if self.parsers == [] and len(self.sample) >= _MAX_SAMPLE_SIZE:
            return
        values = parsing.clean_strings(fields, base_format).drop_null()
        if not len(values):
            return
        if len(self.sample) < _MAX_SAMPLE_SIZE:
            distinct = pc.utf8_slice_codeunits(
                pc.unique(values)[:_MAX_SAMPLE_SIZE], 0, _MAX_SAMPLE_VALUE_LENGTH
            )
            self.sample = pc.unique(pa.concat_arrays([self.sample, distinct]))[:_MAX_SAMPLE_SIZE]
        if self.parsers is None:
            self.parsers = list_candidates(values[0].as_py())
            self._eliminate_parsers(values[:1])  # One value eliminates most candidates cheaply.
        self._eliminate_parsers(values)
        if self.parsers and len(self._zero_padded_values) < _MAX_SAMPLE_SIZE:
            candidates = values.filter(pc.starts_with(values, "0"))
            padded = candidates.filter(pc.match_substring_regex(candidates, _ZERO_PADDED_PATTERN))
            self._zero_padded_values.update(pc.unique(padded)[:_MAX_SAMPLE_SIZE].to_pylist())

    def _eliminate_parsers(self, values: pa.Array) -> None:
        remaining: list[FieldParser] = []
        for parser in self.parsers or ():
            # Valid integers are also valid floats, so they need not be parsed again.
            is_implied = parser.arrow_type == parsing.FLOAT and (parsing.INTEGER, parser.format) in remaining
            if is_implied or parsing.can_parse(values, *parser):
                remaining.append(parser)
        if self.parsers and not remaining:
            # Prefer the float parser, since the integer parser would report a valid fraction.
            parser = next(
                (item for item in self.parsers if item.arrow_type == parsing.FLOAT), self.parsers[0]
            )
            self.outlier = parsing.find_invalid_string(values, *parser)[:_MAX_SAMPLE_VALUE_LENGTH]
        self.parsers = remaining

    def finalize(self) -> Self:
        """Return a compact copy with `is_identifier` set, to be sent to the client."""
        is_number = any(
            parser.arrow_type in (parsing.INTEGER, parsing.FLOAT) for parser in (self.parsers or [])[:1]
        )
        n_values, n_lengths = len(self.sample), pc.count_distinct(pc.binary_length(self.sample)).as_py()
        # A few padded values among many numbers of varying length do not make the column an identifier.
        is_padding_rare = (
            n_values >= MIN_TYPED_VALUES
            and len(self._zero_padded_values) <= get_max_outliers(n_values)
            and n_lengths > 1
        )
        sample = self.sample[:_TYPED_SAMPLE_SIZE] if self.parsers else self.sample
        is_identifier = is_number and bool(self._zero_padded_values) and not is_padding_rare
        # `concat_arrays` copies the slice, which would otherwise be pickled with its entire buffer.
        return replace(
            self, sample=pa.concat_arrays([sample]), is_identifier=is_identifier, _zero_padded_values=set()
        )


def get_max_outliers(sample_size: int) -> int:
    """Return the number of distinct values in a sample that can be attributed to data entry errors."""
    return max(2, sample_size // 50)
