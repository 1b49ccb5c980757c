"""Lists the files of a source, and parses the Hive partition columns (`name=value`) in their paths."""

import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from decimal import Decimal
from functools import partial
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.compute as pc

from dasktree.io.base import VERBATIM_PREFIX
from dasktree.io.expressions import Expression
from dasktree.io.files.path_patterns import FileDetails, PathPattern, walk_pattern
from dasktree.io.files.revisions import Revision
from dasktree.io.files.storage import map_requests
from dasktree.io.files.table_detection import reject_nested_tables
from dasktree.io.filters import PushdownPredicate
from dasktree.io.lossless_casting import cast_losslessly
from dasktree.utils.filesystem import resolve_url
from dasktree.utils.urls import redact_secrets

_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
_PARTITION_COLUMN_TYPES = (
    pa.int64(),
    pa.float64(),
    pa.bool_(),
    pa.date32(),
    pa.timestamp("us"),
    pa.timestamp("us", "UTC"),
)
"""The candidate types of a partition column, in order of preference."""
_INTEGER_PATTERN = re.compile(r"-?\d+")
# In scientific notation, Python writes a signed exponent and Java a decimal point. So 1E5 is an identifier.
_FLOAT_PATTERN = re.compile(r"-?(\d*\.\d+([eE][-+]?\d+)?|\d+([eE][-+]\d+)?)")
_NON_FINITE_PATTERN = re.compile(r"-?(nan|inf|infinity)", re.IGNORECASE)


class NoFilesError(FileNotFoundError, ValueError):
    """Raised if a path matches no data file."""


@dataclass(frozen=True)
class FileFragment:
    """An entire file, consecutive row groups of a Parquet file, or a range of rows in one row group."""

    path: str = field(repr=False)  # Dask logs a failed task's arguments, and a URL may have a signature.
    size: int
    """The size of the entire file in bytes."""
    partition_values: Mapping[str, pa.Scalar] = field(default_factory=dict)
    """The file's value of each partition column."""
    row_groups: tuple[int, ...] | None = None
    """The indices of the row groups, or None for the entire file."""
    revision: Revision | None = field(default=None, repr=False)
    """Detects a later rewrite. None for a data file of a Delta Lake or Iceberg table, which is immutable."""
    row_range: range | None = field(default=None, repr=False)
    """The rows to read from the only entry of `row_groups`, or None for all rows."""

    @property
    def location(self) -> str:
        """The path without secrets, for error messages."""
        return redact_secrets(self.path)


def resolve_patterns(
    urls: Sequence[str], storage_options: dict[str, Any] | None
) -> tuple[Any, list[PathPattern]]:
    """Return the common file system of `urls`, and their paths in it."""
    resolved = [resolve_url(url, storage_options) for url in urls]
    filesystem = resolved[0][0]
    if any(other != filesystem for other, _ in resolved):
        raise ValueError("The listed paths must all be on one file system.")
    filesystem.invalidate_cache()
    paths = [path for _, path in resolved]
    return filesystem, map_requests(filesystem, partial(PathPattern.parse, filesystem), paths)


class FileListing:
    """The data files that match some path patterns, with their revisions and Hive partition values."""

    def __init__(
        self, filesystem: Any, patterns: Sequence[PathPattern], string_columns: Collection[str]
    ) -> None:
        """Partition columns that are named in `string_columns` stay strings, even if they look numeric."""
        self.filesystem = filesystem
        self.location = redact_secrets(patterns[0])
        listings = map_requests(filesystem, partial(_list_files, filesystem), patterns)
        self._files = [(file["name"], Revision.from_details(file)) for files in listings for file in files]
        self._raw_values = [_parse_partition_values(path) for path in self.paths]
        names = dict.fromkeys(name for values in self._raw_values for name in values)
        strings = {
            name: pa.array([values.get(name) for values in self._raw_values], pa.string()) for name in names
        }
        self.partition_columns = {
            name: values if name in string_columns else _cast_partition_column(values)
            for name, values in strings.items()
        }
        """The partition columns by name, each with one value per file."""
        self.verbatim_partition_columns = {
            VERBATIM_PREFIX + name: cast_losslessly(values) for name, values in strings.items()
        }
        """The same columns in types that change no value, for `keep=`, which copies them to the output."""
        root_values = [_parse_partition_values(f"{pattern.root}/").items() for pattern in patterns]
        self.root_partition_names = [
            name for name, value in root_values[0] if all((name, value) in items for items in root_values)
        ]
        """The partition columns of directories that contain all the patterns. They are constant."""

    @property
    def paths(self) -> list[str]:
        return [path for path, _ in self._files]

    def select_fragments(
        self, condition: Expression | None, stored_columns: Collection[str] = ()
    ) -> list[FileFragment]:
        """Return the files whose partition values may satisfy `condition`.

        If there is none, return the first file, which still provides the schema. `stored_columns` are those
        inside the files, which take precedence over partition columns of the same name.
        """
        columns = {
            name: values for name, values in self.partition_columns.items() if name not in stored_columns
        }
        indices: Sequence[int] = range(len(self._files))
        if condition and columns:
            may_match = PushdownPredicate(condition, columns).may_match(len(indices), columns, {})
            indices = may_match.nonzero()[0].tolist() or [0]
        all_columns = columns | self.verbatim_partition_columns
        fragments = []
        for index in indices:
            path, revision = self._files[index]
            values = {
                prefix + name: all_columns[prefix + name][index]
                for name in self._raw_values[index]
                if name in columns
                for prefix in ("", VERBATIM_PREFIX)
            }
            fragments.append(FileFragment(path, revision.size or 0, values, revision=revision))
        return fragments


def _parse_partition_values(path: str) -> dict[str, str | None]:
    """Return the URL-decoded `name=value` pairs among the directories of `path`."""
    directories = (directory.partition("=") for directory in redact_secrets(path).split("/")[:-1])
    return {
        unquote(name): None if value == _HIVE_NULL else unquote(value)
        for name, separator, value in directories
        if name and separator
    }


def _cast_partition_column(strings: pa.Array) -> pa.Array:
    """Cast to the first type that parses all `strings` without merging two values or losing a digit."""
    distinct = pc.unique(strings).drop_null().to_pylist()
    # Months and hours are zero-padded to two digits. A longer value with a leading zero is an identifier.
    if any(re.fullmatch(r"0\d{2,}", value) for value in distinct):
        return strings
    are_integers = all(map(_INTEGER_PATTERN.fullmatch, distinct))
    # Arrow alone is too lenient: it parses 0x1F as an integer, and +4415 or a 20-digit integer as a float.
    is_allowed = {pa.int64(): are_integers, pa.float64(): not are_integers and all(map(_is_float, distinct))}
    for arrow_type in (option for option in _PARTITION_COLUMN_TYPES if is_allowed.get(option, True)):
        with suppress(pa.ArrowInvalid):
            values = strings.cast(arrow_type)
            if pc.count_distinct(values).as_py() == len(distinct):
                return values
    return strings


def _is_float(string: str) -> bool:
    """Return whether `string` is a float in a usual notation, with no more digits than float64 preserves."""
    if not _FLOAT_PATTERN.fullmatch(string):
        return bool(_NON_FINITE_PATTERN.fullmatch(string))
    number = Decimal(string)
    return Decimal(f"{float(string):.{len(number.as_tuple().digits) - 1}e}") == number


def _list_files(filesystem: Any, pattern: PathPattern) -> list[FileDetails]:
    """Return the data files that match `pattern`, in natural order: part.2 comes before part.10."""
    files, entries = walk_pattern(filesystem, pattern)
    if entries:
        reject_nested_tables(filesystem, files, entries)
    if not files:
        raise NoFilesError(f"There are no Parquet or CSV files at {redact_secrets(pattern)}.")
    return sorted(files, key=lambda file: _get_natural_sort_key(file["name"]))


def _get_natural_sort_key(path: str) -> tuple[list[Any], str]:
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", path))], path
