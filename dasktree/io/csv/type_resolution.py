"""Chooses one type for each column of a set of CSV files, from the profiles of the individual files.

Where the files leave the interpretation open, this raises an error that names the CSV option to set. For
example, 01/02/2024 may be in January or February, and a numeric column with a stray word is probably not
meant to be categorical.
"""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import pyarrow as pa

from dasktree.io.csv.column_profile import (
    MIN_TYPED_VALUES,
    ColumnProfile,
    FieldParser,
    get_max_outliers,
    get_null_values,
    make_base_format,
)
from dasktree.io.csv.reader import CsvFileSchema, format_option
from dasktree.io.files.source import FileOptions
from dasktree.model import string_parsing as parsing
from dasktree.model.column_format import NULL_MARKERS, SPACE_CHARACTERS, ColumnFormat
from dasktree.model.column_types import ColumnType, get_column_type
from dasktree.model.schema import Column

# These permissive patterns only decide between an error and a categorical column. They parse nothing.
_DIGITS = r"(\d*[.,]?\d+([eE][-+]?\d+)?|\d{1,3}([.,\s'\u2019]\d{2,3})+([.,]\d+)?)"
_NUMBER_LIKE = re.compile(rf"[-+\u2212(\s$€£¥]*{_DIGITS}[-)%\s$€£¥]*")
_DATE_LIKE = re.compile(
    r"(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?/\d\d?/\d\d"
    r"|\d\d?\.?[- ][A-Za-z]{3,9}[- ]\d{2,4}|[A-Za-z]{3,9} \d\d?, \d{4})(,?[ T].*)?"
)
_IDENTIFIER_LIKE = re.compile(r"[A-Za-z]+[-. ]?\d.*|\d+[A-Za-z]+\d*")
_AMBIGUOUS_NUMBER = re.compile(r"-?[1-9]\d{0,2}[.,]\d{3}")
"""A number such as 1.234, whose separator may be either a decimal or a thousands separator."""

_DATE_FORMAT_LENGTH = len("%d/%m/%Y")
_SUGGESTED_SEPARATORS = (("", ","), (",", "."), (".", ","), (" ", ","), ("'", "."), ("\u00a0", ","))
"""The (thousands, decimal) pairs that an error message may suggest."""
_MAX_SUGGESTED_NULL_VALUES = 10


class FileProfile(NamedTuple):
    """The result of the profiling pass over one file."""

    location: str
    schema: CsvFileSchema
    columns: Mapping[str, ColumnProfile]


class ResolvedColumn(NamedTuple):
    """How to parse one column."""

    parsers: list[FieldParser]
    """One per file."""
    format: ColumnFormat
    """The format that a model stores, so that it parses later data in the same way."""


@dataclass(frozen=True, eq=False)
class TypeResolver:
    """Chooses the parsers of each column.

    If there is a fitted model, its column determines the type, and its format resolves any ambiguity.
    """

    files: Sequence[FileProfile]
    options: FileOptions

    @property
    def _csv_options(self) -> Mapping[str, Any]:
        return self.options.csv_options or {}

    def resolve_column(self, name: str) -> ResolvedColumn:
        """Return the parsers for column `name`, or raise ValueError if it is ambiguous or invalid."""
        model_column = self.options.model_columns.get(name)
        profiles = [file.columns.get(name, ColumnProfile()) for file in self.files]
        # By file index. A file in which the column is absent or all null has no entry.
        candidates = {
            index: [
                parser
                for parser in profile.parsers
                if model_column is None or _is_compatible(parser, model_column)
            ]
            for index, profile in enumerate(profiles)
            if profile.parsers is not None
        }
        if self._is_string_column(name, model_column, profiles, candidates):
            parser = FieldParser(parsing.STRING, self._get_string_format(model_column))
            return ResolvedColumn([parser] * len(self.files), parser.format)
        selected = {
            index: self._select_parser(name, self.files[index], parsers)
            for index, parsers in candidates.items()
        }
        all_null_parser = FieldParser(
            parsing.FLOAT, make_base_format(self._csv_options, model_column.format if model_column else None)
        )
        # Prefer a file with fractions, since a file of integers does not reveal the decimal separator.
        representative = min(
            selected.values(),
            key=lambda parser: parser.arrow_type == parsing.INTEGER,
            default=all_null_parser,
        )
        parsers = [selected.get(index, representative) for index in range(len(self.files))]
        return ResolvedColumn(parsers, representative.format)

    def _is_string_column(
        self,
        name: str,
        model_column: Column | None,
        profiles: Sequence[ColumnProfile],
        candidates: Mapping[int, Sequence[FieldParser]],
    ) -> bool:
        """Return whether the fields stay strings. Raise ValueError if they should parse, but do not."""
        if model_column and model_column.source_type in (
            ColumnType.STRING,
            ColumnType.ORDINAL,
            ColumnType.DURATION,
        ):
            return True
        families = {_get_type_family(parsers[0]) if parsers else None for parsers in candidates.values()}
        has_common_type = len(families) <= 1 and None not in families
        if model_column:
            if model_column.type is ColumnType.CATEGORICAL_CODE:
                return not has_common_type
            for index, parsers in candidates.items():
                if not parsers:
                    raise _make_type_error(name, model_column, self.files[index].location, profiles[index])
            return False
        if any(profile.is_identifier for profile in profiles):
            return True
        if name in self.options.column_types:  # The user named it in `categorical`.
            return not has_common_type or _has_equal_numbers(list(self._collect_samples(profiles)))
        if not has_common_type:
            outliers = [profile.outlier for profile in profiles if profile.outlier]
            _reject_malformed_column(name, self._collect_samples(profiles), outliers)
        return not has_common_type

    def _collect_samples(self, profiles: Sequence[ColumnProfile]) -> dict[str, str]:
        """Return the sampled values and outliers of one column, each with the location of a file."""
        return {
            value: file.location
            for file, profile in zip(self.files, profiles, strict=True)
            for value in [*profile.sample.to_pylist(), *filter(None, [profile.outlier])]
        }

    def _get_string_format(self, model_column: Column | None) -> ColumnFormat:
        null_values = get_null_values(self._csv_options, NULL_MARKERS)
        if model_column is None:
            return ColumnFormat(is_csv=True, null_values=null_values)
        if model_column.format.is_csv:
            null_values = (*model_column.format.null_values, *get_null_values(self._csv_options, ()))
        # Each category of the model must stay matchable: it is never null, and if it has outer spaces or
        # decomposed accents, the fields are not normalized.
        categories = set(model_column.categories) - {""}
        is_normalized = all(
            category == unicodedata.normalize("NFC", category.strip(SPACE_CHARACTERS))
            for category in categories
        )
        null_values = tuple(value for value in dict.fromkeys(null_values) if value not in categories)
        return ColumnFormat(is_csv=is_normalized, null_values=null_values)

    def _select_parser(self, name: str, file: FileProfile, parsers: Sequence[FieldParser]) -> FieldParser:
        """Choose among the `parsers` that accept a column of one file, or raise ValueError if ambiguous."""
        preferred, model_column = parsers[0], self.options.model_columns.get(name)
        model_format = model_column.format if model_column and model_column.format.is_csv else None
        if preferred.arrow_type == parsing.FLOAT:
            is_explicit = bool(self._csv_options.keys() & {"decimal_separator", "thousands"})
            matches_model = (
                model_format and model_format.decimal_separator == preferred.format.decimal_separator
            )
            if not (is_explicit or matches_model):
                self._require_unambiguous_decimals(name, file, preferred)
        if not preferred.format.date_format:
            return preferred
        date_parsers = [parser for parser in parsers if _get_type_family(parser) is not ColumnType.NUMBER]
        if iso_parsers := [parser for parser in date_parsers if not parser.format.date_format]:
            return iso_parsers[0]
        if len(date_parsers) == 1 or (
            model_format and model_format.date_format == preferred.format.date_format
        ):
            return preferred
        confirmed = [
            parser for parser in date_parsers if _get_date_order(parser) in self._confirmed_date_orders
        ]
        if len(confirmed) != 1:
            option = "dateformat" if preferred.arrow_type == parsing.DATE else "timestampformat"
            raise ValueError(
                f"The date {file.columns[name].sample[0].as_py()!r} in column {name!r} of {file.location} is "
                "ambiguous: the data does not determine the order of day, month and year. Pass the format, "
                f"as in {format_option(option, preferred.format.date_format)}."
            )
        return confirmed[0]

    @cached_property
    def _confirmed_date_orders(self) -> set[str]:
        """The date orders of the columns, in any file, that only one parser accepts."""
        profiles = (profile for file in self.files for profile in file.columns.values())
        return {
            _get_date_order(profile.parsers[0])
            for profile in profiles
            if profile.parsers and len(profile.parsers) == 1
        }

    def _require_unambiguous_decimals(self, name: str, file: FileProfile, parser: FieldParser) -> None:
        """Raise ValueError if all fractions look like 1.234 and no other column confirms the separator."""
        values = _list_values_with_separator(file, file.columns[name])
        if values and all(map(_AMBIGUOUS_NUMBER.fullmatch, values)):
            if self._confirmed_decimal_separators == {parser.format.decimal_separator}:
                return
            separator = values[0][-4]
            raise ValueError(
                f"In column {name!r} of {file.location}, {values[0]!r} is ambiguous: {separator!r} may be a "
                f"decimal or a thousands separator. Pass {format_option('decimal_separator', separator)}, "
                "or set 'thousands' instead."
            )

    @cached_property
    def _confirmed_decimal_separators(self) -> set[str]:
        """The decimal separators of the float columns, in any file, that have an unambiguous fraction."""
        return {
            profile.parsers[0].format.decimal_separator
            for file in self.files
            for profile in file.columns.values()
            if profile.parsers and profile.parsers[0].arrow_type == parsing.FLOAT
            if not all(map(_AMBIGUOUS_NUMBER.fullmatch, _list_values_with_separator(file, profile)))
        }


def _list_values_with_separator(file: FileProfile, profile: ColumnProfile) -> list[str]:
    """Return the sampled values with a comma or period. Only semicolon-delimited files are checked."""
    values = profile.sample.to_pylist() if file.schema.options["delim"] == ";" else []
    return [value for value in values if "," in value or "." in value]


def _get_date_order(parser: FieldParser) -> str:
    """Return the parser's date format without the time of day."""
    return (parser.format.date_format or "")[:_DATE_FORMAT_LENGTH]


def _get_type_family(parser: FieldParser) -> ColumnType:
    """Return the parser's column type, with integers counted as numbers."""
    column_type = get_column_type(parser.arrow_type, "")
    return ColumnType.NUMBER if column_type is ColumnType.INTEGER else column_type


def _is_compatible(parser: FieldParser, model_column: Column) -> bool:
    # To a model that was not trained on percent signs, 5% could mean either 5 or 0.05.
    if parser.format.unit == "%" and model_column.format.unit != "%":
        return False
    return model_column.accepts_type(_get_type_family(parser))


def _has_equal_numbers(values: Sequence[str]) -> bool:
    """Return whether parsing would merge two distinct strings, such as 1.1 and 1.10."""
    numbers = {value.removesuffix(".0") for value in values if re.fullmatch(r"\d+(\.\d+|[eE]\d+)?", value)}
    return len(set(map(float, numbers))) < len(numbers)


def _reject_malformed_column(name: str, locations: Mapping[str, str], outliers: Sequence[str]) -> None:
    """Raise ValueError if a column that no parser accepts nevertheless seems to hold numbers or dates.

    `locations` maps each sampled value to a file that has it.
    """
    if any(re.fullmatch(r"0\d{2,}", value) for value in locations):  # Zero-padded values are identifiers.
        return
    for pattern, type_name in ((_NUMBER_LIKE, "numbers"), (_DATE_LIKE, "dates")):
        mismatches = [value for value in locations if not pattern.fullmatch(value)]
        n_matches = len(locations) - len(mismatches)
        # Identifiers such as V57 among values such as 428 suggest categories. Words such as #DIV/0! suggest
        # errors in numbers, so more of them are attributed to errors.
        max_mismatches = get_max_outliers(n_matches)
        if not any(map(_IDENTIFIER_LIKE.fullmatch, mismatches)):
            max_mismatches = max(max_mismatches, n_matches // 4)
        if not mismatches or (n_matches >= MIN_TYPED_VALUES and len(mismatches) <= max_mismatches):
            example = min(mismatches or outliers or locations, key=len)
            raise ValueError(
                f"Column {name!r} seems to hold {type_name}, but {example!r} in {locations[example]} "
                f"cannot be read as one. {_suggest_option(example, mismatches)}. If the column holds "
                "strings, name it in categorical."
            )


def _make_type_error(name: str, model_column: Column, location: str, profile: ColumnProfile) -> ValueError:
    example = profile.outlier or profile.sample[0].as_py()
    return ValueError(
        f"Column {name!r} contained {model_column.source_type.plural_name} in training, but {example!r} in "
        f"{location} cannot be read as one. {_suggest_option(example, [example])}."
    )


def _suggest_option(example: str, null_candidates: Sequence[str]) -> str:
    """Return a sentence with the CSV option that would probably make the invalid value `example` parse."""
    if _DATE_LIKE.fullmatch(example):
        option = ("timestampformat", "%m/%d/%Y %H:%M") if ":" in example else ("dateformat", "%d %b %Y")
        return f"Pass the format of the column's dates, as in {format_option(*option)}"
    if not _NUMBER_LIKE.fullmatch(example):
        markers = (
            example if len(null_candidates) <= 1 else sorted(null_candidates)[:_MAX_SUGGESTED_NULL_VALUES]
        )
        return f"If it denotes a missing value, pass {format_option('nullstr', markers)}"
    unit = "".join(re.findall("[$€£¥%]", example)[:1])
    for thousands, decimal in _SUGGESTED_SEPARATORS:
        number_format = replace(
            ColumnFormat(unit=unit), decimal_separator=decimal, thousands_separator=thousands
        )
        # A comma before exactly three digits is more likely to be a thousands separator.
        is_plausible = (thousands or decimal) in example and bool(
            thousands or not re.search(r",\d{3}\b", example)
        )
        if is_plausible and parsing.can_parse(pa.array([example]), parsing.FLOAT, number_format):
            if not thousands:
                return f"Pass {format_option('decimal_separator', ',')}, and set 'thousands' if needed"
            return f"If {thousands!r} separates thousands, pass {format_option('thousands', thousands)}"
    return "Write all the column's numbers in one notation, with a minus sign for negative values"
