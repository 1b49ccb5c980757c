"""The source for CSV and TSV files.

A first pass over all files detects each one's dialect and profiles its columns, from which `TypeResolver`
chooses one type per column. Later passes read the fields as strings and parse them with
`dasktree.model.string_parsing`, so that they get the same values as strings from any other source.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import pyarrow as pa

from dasktree.io.base import VERBATIM_PREFIX, GraphRunner, PartitionGraph, TaskGraph
from dasktree.io.batches import Batch, get_column
from dasktree.io.csv.column_profile import ColumnProfile, FieldParser, list_parsers, make_base_format
from dasktree.io.csv.reader import (
    DIALECT_OPTIONS,
    UNNAMED_PREFIX,
    CsvFileSchema,
    make_header_error,
    read_fields,
    require_no_quoted_rows,
    sniff_schema,
)
from dasktree.io.csv.streams import DECOMPRESSORS
from dasktree.io.csv.type_resolution import FileProfile, ResolvedColumn, TypeResolver
from dasktree.io.files.listing import FileFragment, FileListing
from dasktree.io.files.source import ExpectedColumns, FileOptions, FileSource
from dasktree.io.graph import add_tasks
from dasktree.io.lossless_casting import LOSSLESS_TYPES, is_lossless
from dasktree.io.source_errors import SourceChangedError
from dasktree.model.column_format import ColumnFormat
from dasktree.utils.urls import redact_secrets

CSV_OPTIONS = (
    *DIALECT_OPTIONS,
    "header",
    "nullstr",
    "decimal_separator",
    "thousands",
    "dateformat",
    "timestampformat",
)
"""The valid keys of `csv_options`. They have the names of DuckDB's `read_csv` arguments."""
_EXTENSION_PATTERN = re.compile(rf"\.(csv|tsv|tab|txt)(\.({'|'.join(DECOMPRESSORS)}))?$", re.IGNORECASE)


def is_csv(path: str) -> bool:
    """Return whether `path` has the extension of a CSV or TSV file, compressed or not."""
    return bool(_EXTENSION_PATTERN.search(redact_secrets(path)))


def _validate_options(csv_options: Mapping[str, Any]) -> None:
    for name, value in csv_options.items():
        if name not in CSV_OPTIONS:
            raise ValueError(f"There is no CSV option {name!r}. Choose from {', '.join(CSV_OPTIONS)}.")
        if name == "header" and not isinstance(value, bool):
            raise TypeError(f"The CSV option 'header' must be True or False, got {value!r}.")
        if name.endswith("format") and not (isinstance(value, str) and "%" in value):
            raise ValueError(f"The CSV option {name!r} must be a format such as '%d/%m/%Y', got {value!r}.")
        is_separator = isinstance(value, str) and (len(value) == 1 or (name == "thousands" and not value))
        if name in ("decimal_separator", "thousands") and not is_separator:
            raise ValueError(f"The CSV option {name!r} must be one character, got {value!r}.")
    if csv_options.get("thousands", "") == csv_options.get("decimal_separator"):
        raise ValueError("The CSV options 'thousands' and 'decimal_separator' must differ.")


def _profile_file(
    filesystem: Any,
    csv_options: Mapping[str, Any],
    model_formats: Mapping[str, ColumnFormat],
    file: FileFragment,
) -> FileProfile:
    """Read an entire file to find its dialect, and the parsers that accept each of its columns."""
    schema = sniff_schema(filesystem, file, csv_options, scan_all_rows=True)
    profiles = {name: ColumnProfile() for name in schema.names}
    for table in read_fields(filesystem, file, schema, schema.names) if schema.has_rows else ():
        for name, profile in profiles.items():
            fields, model_format = get_column(table, name), model_formats.get(name)
            list_candidates = partial(
                list_parsers,
                delimiter=schema.options["delim"],
                csv_options=csv_options,
                model_format=model_format,
            )
            profile.add_fields(fields, make_base_format(csv_options, model_format), list_candidates)
            if profile.parsers == [] and "quote" not in csv_options:
                require_no_quoted_rows(fields, name, file, schema)
    return FileProfile(
        file.location, schema, {name: profile.finalize() for name, profile in profiles.items()}
    )


def _find_lossless_types(
    filesystem: Any, file: FileFragment, schema: CsvFileSchema, names: Sequence[str]
) -> dict[str, set[pa.DataType]]:
    """Return the types that preserve all fields of each named column in one file."""
    types = {name: set(LOSSLESS_TYPES) for name in names}
    stored_names = [name for name in names if name in schema.names]
    for table in (
        read_fields(filesystem, file, schema, stored_names) if schema.has_rows and stored_names else ()
    ):
        for name in stored_names:
            types[name] = set(filter(partial(is_lossless, get_column(table, name)), types[name]))
    return types


@dataclass(frozen=True, eq=False)
class _CsvReader:
    """The `FileReader` for the CSV files of one partition."""

    filesystem: Any = field(repr=False)
    schemas: Sequence[CsvFileSchema]
    """One per file."""
    parsers: Sequence[Mapping[str, FieldParser]]
    """For each file, the parser of each column."""
    verbatim_types: Mapping[str, pa.DataType]
    """The types of the verbatim columns, which are cast and not parsed, so that `keep=` changes no value."""

    def read_batches(
        self, fragments: Sequence[FileFragment], expected: ExpectedColumns, by_column: bool
    ) -> Iterator[tuple[FileFragment, Batch]]:
        stored_names = {name: name.removeprefix(VERBATIM_PREFIX) for name in expected.required}
        required = list(dict.fromkeys(stored_names.values()))
        for file, schema, parsers in zip(fragments, self.schemas, self.parsers, strict=True):
            if not schema.has_rows:
                continue
            replace(expected, required=required).validate(schema.names, file)
            # If no column is required, read one to get the row count.
            for table in read_fields(self.filesystem, file, schema, required or schema.names[:1]):
                columns = {}
                for name, stored_name in stored_names.items():
                    fields = get_column(table, stored_name)
                    try:
                        if name in self.verbatim_types:
                            columns[name] = fields.cast(self.verbatim_types[name])
                        else:
                            columns[name] = parsers[name].parse(fields)
                    except ValueError:  # The profiling pass has already accepted every field.
                        raise SourceChangedError(
                            f"column {stored_name!r} of {file.location} has a different type"
                        ) from None
                yield file, pa.table(columns) if columns else table


class CsvSource(FileSource):
    """CSV files, which may differ in dialect and column order. Types are inferred on first use."""

    def __init__(self, listing: FileListing, options: FileOptions) -> None:
        self._csv_options = dict(options.csv_options or {})
        _validate_options(self._csv_options)
        self._resolver: TypeResolver | None = None
        self._resolved_columns: dict[str, ResolvedColumn] = {}
        self._verbatim_types: dict[str, pa.DataType] = {}
        self._stored_names: set[str] = set()
        self._headerless_location: str | None = None
        super().__init__(listing, options)

    def require_header(self) -> None:
        if self._headerless_location:
            raise make_header_error(self._headerless_location)

    def get_verbatim_name(self, name: str) -> str:
        return VERBATIM_PREFIX + name if name in self._stored_names else super().get_verbatim_name(name)

    def get_column_formats(self, columns: Sequence[str], runner: GraphRunner) -> dict[str, ColumnFormat]:
        return {name: self._resolved_columns[name].format for name in self._resolve_types(columns, runner)}

    def build_partitions(self, columns: Sequence[str], runner: GraphRunner) -> PartitionGraph:
        resolved = {
            name: self._resolved_columns[name]
            for name in self._resolve_types(columns, runner)
            if name in self._resolved_columns
        }
        profiles = self._get_resolver(runner).files
        index_by_id = {id(file): index for index, file in enumerate(self._fragments)}

        def create_reader(files: Sequence[FileFragment]) -> _CsvReader:
            indices = [index_by_id[id(file)] for file in files]
            schemas = [profiles[index].schema for index in indices]
            parsers = [
                {name: column.parsers[index] for name, column in resolved.items()} for index in indices
            ]
            return _CsvReader(self._filesystem, schemas, parsers, dict(self._verbatim_types))

        sized_files = [(file, file.size) for file in self._fragments]
        return self._group_into_partitions(
            sized_files, self._get_target_partition_bytes(runner), create_reader
        )

    def _read_column_names(self, fragment: FileFragment, even_if_empty: bool = False) -> list[str]:
        """Return the file's column names, and record its unnamed columns and whether it may lack a header."""
        schema = sniff_schema(self._filesystem, fragment, self._csv_options, scan_all_rows=False)
        unnamed_columns = [name for name in schema.names if name.startswith(UNNAMED_PREFIX)]
        self.excluded_by_default = [*self.excluded_by_default, *unnamed_columns]
        self._stored_names.update(schema.names)
        if schema.header_may_be_data:
            self._headerless_location = fragment.location
        if self._csv_options.get("header") is False:
            self.has_column_names = False
        return schema.names if schema.has_rows or even_if_empty else []

    def _read_file_schemas(self, columns: Sequence[str], runner: GraphRunner) -> list[pa.Schema]:
        """Return the types of verbatim columns, which are the only ones whose types callers request."""
        return [
            pa.schema({name: self._verbatim_types[name] for name in self._resolve_types(columns, runner)})
        ]

    def _get_resolver(self, runner: GraphRunner) -> TypeResolver:
        """Return the type resolver. The first call profiles all files."""
        if self._resolver is None:
            formats = {name: column.format for name, column in self._options.model_columns.items()}
            profile_file = partial(_profile_file, self._filesystem, self._csv_options, formats)
            graph: TaskGraph = {}
            keys = add_tasks(graph, "sniff", [(partial(profile_file, file), ()) for file in self._fragments])
            self._resolver = TypeResolver(runner.compute(graph, keys), self._options)
        return self._resolver

    def _resolve_types(self, columns: Sequence[str], runner: GraphRunner) -> list[str]:
        """Determine and cache the types of those `columns` that the files store, and return their names."""
        resolver = self._get_resolver(runner)
        names = [name for name in columns if name.removeprefix(VERBATIM_PREFIX) in self._stored_names]
        new_verbatim_names = []
        for name in names:
            if not name.startswith(VERBATIM_PREFIX):
                if name not in self._resolved_columns:
                    self._resolved_columns[name] = resolver.resolve_column(name)
            elif name not in self._verbatim_types:
                new_verbatim_names.append(name.removeprefix(VERBATIM_PREFIX))
        if new_verbatim_names:
            self._resolve_verbatim_types(new_verbatim_names, runner)
        return names

    def _resolve_verbatim_types(self, names: Sequence[str], runner: GraphRunner) -> None:
        """Read the named columns of all files, and cache the first type that is lossless for each."""
        graph: TaskGraph = {}
        calls = [
            (partial(_find_lossless_types, self._filesystem, file, profile.schema, names), ())
            for file, profile in zip(self._fragments, self._get_resolver(runner).files, strict=True)
        ]
        types_by_file = runner.compute(graph, add_tasks(graph, "sniff", calls))
        for name in names:
            common_types = (
                arrow_type
                for arrow_type in LOSSLESS_TYPES
                if all(arrow_type in types[name] for types in types_by_file)
            )
            self._verbatim_types[VERBATIM_PREFIX + name] = next(common_types, pa.string())
