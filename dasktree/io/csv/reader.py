"""Detects a CSV file's dialect and header, and reads its fields as strings. DuckDB does the tokenizing."""

import glob
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from dasktree.io.base import make_positional_names, validate_column_names
from dasktree.io.batches import coalesce_batches, estimate_read_row_count, split_by_bytes
from dasktree.io.csv.streams import StreamFileSystem, count_content_bytes, is_compressed
from dasktree.io.duckdb_connection import OFFLINE_SETTINGS
from dasktree.io.files.listing import FileFragment
from dasktree.io.files.storage import is_local, wrap_read_errors
from dasktree.model.column_format import NON_STRING_NULL_MARKERS

DIALECT_OPTIONS = ("delim", "quote", "escape", "skip", "comment", "encoding", "null_padding")
"""The keys of `csv_options` that are passed on to DuckDB."""
UNNAMED_PREFIX = "Unnamed: "
"""A column with an empty header field is named by this prefix and its index, as in pandas."""

_SNIFFER_COLUMNS = {"delim": "Delimiter", "quote": "Quote", "escape": "Escape", "skip": "SkipRows"}
"""The column of `sniff_csv`'s result that reports each option of `read_csv`."""
_SNIFFER_SAMPLE_OPTIONS = {"sample_size": 2048}
# DuckDB's memory limit for one file depends on its number of columns, within these bounds.
_MIN_MEMORY_BYTES = 48 * 10**6
_MAX_MEMORY_BYTES = 256 * 10**6
_MEMORY_BYTES_PER_COLUMN = 120_000
_DUCKDB_SETTINGS = OFFLINE_SETTINGS | {"memory_limit": f"{_MAX_MEMORY_BYTES}B", "temp_directory": ""}
_BUFFER_BYTES = 2**22
"""DuckDB allocates several buffers, of 32 MB by default. One must exceed the longest line, which is 2 MB."""
_MAX_TITLE_LINES = 20
"""If the sniffer skips more lines than this, it has probably taken a malformed row for the header."""
_SAMPLE_ROWS = 16
_MAX_ROWS_PER_READ = 2**13
"""Small reads bound the memory if later rows are much longer than those of the sample."""
_MAX_ERROR_LENGTH = 700
_NUMBER_PATTERN = re.compile(r"[-+]?(\d+[.,]?\d*|\.\d+)([eE][-+]?\d+)?")


def format_option(name: str, value: Any) -> str:
    """Return the Python and command-line syntax that sets a CSV option, for error messages."""
    return f"csv_options={{{name!r}: {value!r}}} (on the command line, --csv {name}={value!r})"


@dataclass(frozen=True)
class CsvFileSchema:
    """The dialect and column names of one file."""

    options: Mapping[str, Any]
    """The arguments for DuckDB's `read_csv`."""
    size: int = 0
    """The number of bytes to read, after decompression."""
    names: list[str] = field(default_factory=list)
    has_rows: bool = False
    batch_rows: int = 1
    """The row count that keeps a batch within the byte limits, as estimated from the first rows."""
    header_may_be_data: bool = False
    """Whether the row that was taken as the header looks like data."""


class _DuckDbReader:
    """Runs DuckDB's CSV functions on one file. The path and options are bound as parameters, never as SQL."""

    def __init__(self, connection: Any, url: str) -> None:
        self._connection, self._url = connection, url

    def _query_function(self, select_list: str, function: str, options: Mapping[str, Any]) -> Any:
        options = {"hive_partitioning": False, "compression": "none", "buffer_size": _BUFFER_BYTES, **options}
        arguments = "".join(f", {name} = ?" for name in options)
        query = f"SELECT {select_list} FROM {function}(?{arguments})"
        return self._connection.sql(query, params=[self._url, *options.values()])

    def sniff_dialect(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """Return the result row of `sniff_csv`, which detects whatever `options` do not specify."""
        relation = self._query_function("*", "sniff_csv", {"header": True, "all_varchar": True, **options})
        return relation.to_arrow_table().to_pylist()[0]

    def limit_memory(self, n_columns: int) -> None:
        """Set the lowest workable memory limit, since DuckDB caches a file that it sniffs up to the limit."""
        limit = min(_MIN_MEMORY_BYTES + n_columns * _MEMORY_BYTES_PER_COLUMN, _MAX_MEMORY_BYTES)
        self._connection.execute(f"SET memory_limit = '{limit}B'").fetchall()

    def select_fields(self, select_list: str, n_columns: int, options: Mapping[str, Any]) -> Any:
        """Return a relation over string columns named c0, c1 and so on. An empty field is null."""
        columns = {f"c{index}": "VARCHAR" for index in range(n_columns)}
        return self._query_function(
            select_list, "read_csv", {"auto_detect": False, "columns": columns, **options}
        )

    def read_first_rows(self, n_columns: int, options: Mapping[str, Any]) -> pa.Table:
        """Return the first rows, including the header."""
        relation = self.select_fields("*", n_columns, {**options, "header": False})
        return relation.limit(_SAMPLE_ROWS).to_arrow_table()


@contextmanager
def _open_reader(filesystem: Any, file: FileFragment, size: int) -> Iterator[_DuckDbReader]:
    """Open a DuckDB connection for reading `file`, whose decompressed content has `size` bytes."""
    import duckdb

    with wrap_read_errors(file.path, qualifier="as CSV"), ExitStack() as stack:
        # The inner stack closes the streams only after the connection that reads them has closed.
        streams = StreamFileSystem(filesystem, file, size, stack.enter_context(ExitStack()))
        connection = stack.enter_context(duckdb.connect(config=_DUCKDB_SETTINGS))
        connection.execute("SET enable_progress_bar = false").fetchall()
        url = glob.escape(file.path)
        if not is_local(filesystem) or is_compressed(file):
            connection.register_filesystem(streams)
            url = f"{streams.protocol}://file"
        try:
            yield _DuckDbReader(connection, url)
        except (duckdb.Error, OSError) as error:
            if streams.first_error:
                raise streams.first_error from None
            raise ValueError(f"Cannot read {file.location} as CSV: {_summarize_error(str(error))}") from None


def _summarize_error(message: str) -> str:
    """Return the cause in DuckDB's error message, without its long list of settings."""
    if "not utf-8 encoded" in message:
        return f"its encoding is not UTF-8. Save it as UTF-8, or pass {format_option('encoding', 'latin-1')}."
    if "Out of Memory" in message:
        return "it exceeds the limit of about 2,000 columns, or its rows are too long. Convert it to Parquet."
    if "detect the CSV parsing dialect" in message:
        return (
            "no delimiter fits all its rows. Check for mixed line endings, or a quote that is never closed."
        )
    cause = re.split(r"\n\s*\n|Possible (?:fix|[Ss]olution)|The search space", message)[0]
    return " ".join(cause[:_MAX_ERROR_LENGTH].split())


def sniff_schema(
    filesystem: Any, file: FileFragment, csv_options: Mapping[str, Any], scan_all_rows: bool
) -> CsvFileSchema:
    """Detect the dialect and the header of `file`.

    A sample is enough for the column names. Reading the rows requires `scan_all_rows`, since the first
    quoted field may come after the sample.
    """
    options: dict[str, Any] = {"comment": ""} | {
        name: csv_options[name] for name in DIALECT_OPTIONS if name in csv_options
    }
    size = count_content_bytes(filesystem, file, scan_all_rows)
    if not size:
        return CsvFileSchema(options)
    with _open_reader(filesystem, file, size) as reader:
        if scan_all_rows and size > _MIN_MEMORY_BYTES:
            reader.limit_memory(len(reader.sniff_dialect(options | _SNIFFER_SAMPLE_OPTIONS)["Columns"]))
        options, n_columns = _detect_dialect(reader, file, options, scan_all_rows)
        sample = reader.read_first_rows(n_columns, options)
        if not len(sample):
            return CsvFileSchema(options)
        headerless = CsvFileSchema(
            options | {"header": False}, size, has_rows=True, batch_rows=estimate_read_row_count(sample)
        )
        if csv_options.get("header") is False:
            return replace(headerless, names=make_positional_names(n_columns))
        header, *rows = zip(*(column.to_pylist() for column in sample.columns), strict=True)
        header_may_be_data = "header" not in csv_options and _resembles_data(header, rows)
        if header_may_be_data and options["skip"] and "skip" not in csv_options:
            # R omits the header field of the row names, so the sniffer skips that header as a title.
            previous_line_options = options | {
                "skip": options["skip"] - 1,
                "null_padding": True,
                "parallel": False,
            }
            previous_line = reader.read_first_rows(n_columns, previous_line_options).to_pylist()[0]
            *short_header, last_field = previous_line.values()
            if len(short_header) > 1 and all(short_header) and last_field is None:
                return replace(headerless, names=_parse_header([None, *short_header], file))
        if header_may_be_data and len(set(header)) < n_columns:
            raise make_header_error(file.location)
        return replace(
            headerless,
            options=options | {"header": True},
            names=_parse_header(header, file),
            has_rows=bool(rows),
            header_may_be_data=header_may_be_data,
        )


def _detect_dialect(
    reader: _DuckDbReader, file: FileFragment, user_options: dict[str, Any], scan_all_rows: bool
) -> tuple[dict[str, Any], int]:
    """Return `user_options` completed by the sniffer, and the number of columns."""
    sniffer_options = user_options | ({"sample_size": -1} if scan_all_rows else _SNIFFER_SAMPLE_OPTIONS)
    result = reader.sniff_dialect(sniffer_options)
    # If the apostrophe were the quote character, any two would merge the rows between them into one field.
    if result["Quote"] == "'" and "quote" not in user_options:
        result = reader.sniff_dialect(sniffer_options | {"quote": '"'})
    if result["SkipRows"] > _MAX_TITLE_LINES and "skip" not in user_options:
        raise ValueError(
            f"Line {result['SkipRows'] + 1} of {file.location} has a different number of fields from "
            "the lines above. Fix it, or if it is the header, pass "
            f"{format_option('skip', result['SkipRows'])}."
        )
    detected = {
        name: "" if result[column] == "(empty)" else result[column]
        for name, column in _SNIFFER_COLUMNS.items()
        if result[column] is not None
    }
    return detected | user_options, len(result["Columns"])


def _resembles_data(first_row: Sequence[str | None], later_rows: Sequence[Sequence[str | None]]) -> bool:
    """Return whether `first_row` contains a number, and has no word above a number in the second row."""
    if list(first_row) == [str(index) for index in range(len(first_row))]:  # pandas' default names
        return False

    def is_number(value: str | None) -> bool:
        return bool(_NUMBER_PATTERN.fullmatch((value or "").strip()))

    def is_word(value: str | None) -> bool:
        return bool(value) and value not in NON_STRING_NULL_MARKERS and not is_number(value)

    has_word_above_number = bool(later_rows) and any(
        is_word(above) and is_number(below) for above, below in zip(first_row, later_rows[0], strict=True)
    )
    return any(map(is_number, first_row)) and not has_word_above_number


def make_header_error(location: str) -> ValueError:
    """Return the error for a file whose first row may be either the header or data."""
    return ValueError(
        f"The first row of {location} looks like data, so the file may have no header. Pass "
        f"{format_option('header', False)} to name the columns x0, x1 and so on, or True if it is the header."
    )


def _parse_header(fields: Sequence[str | None], file: FileFragment) -> list[str]:
    """Return the normalized column names, or raise ValueError if `fields` cannot be the real header."""
    names = [unicodedata.normalize("NFC", name or "").strip() for name in fields]
    # If the rows have unequal field counts, the sniffer falls back to a single column.
    if len(names) == 1 and re.search(r"[,;\t|]", names[0]):
        raise ValueError(
            f"The rows of {file.location} do not all have the same number of fields. Check for a note below "
            "the table, a short or whitespace-only row, or an unquoted delimiter, or pass "
            f"{format_option('null_padding', True)}."
        )
    n_named = sum(map(bool, names))
    is_indexed_series = len(names) == 2 and names[1]  # pandas writes an unnamed index and one column.
    if n_named <= 1 < len(names) and not is_indexed_series:
        raise ValueError(
            f"The first row of {file.location} names {n_named} of its {len(names)} columns, so it is "
            "probably a title or an empty row. Pass the number of rows above the header, as in "
            f"{format_option('skip', 2)}."
        )
    return validate_column_names(
        (name or f"{UNNAMED_PREFIX}{index}" for index, name in enumerate(names)), file.location
    )


def read_fields(
    filesystem: Any, file: FileFragment, schema: CsvFileSchema, names: Sequence[str]
) -> Iterator[pa.Table]:
    """Yield the named columns as unparsed strings, in tables of bounded size."""
    index_by_name = {name: index for index, name in enumerate(schema.names)}
    select_list = ", ".join(f"c{index_by_name[name]}" for name in names)
    with _open_reader(filesystem, file, schema.size) as reader:
        relation = reader.select_fields(select_list, len(schema.names), schema.options)
        with relation.to_arrow_reader(min(schema.batch_rows, _MAX_ROWS_PER_READ)) as batches:
            tables = (part for batch in batches for part in split_by_bytes(pa.table(batch.columns, names)))
            for _, table in coalesce_batches(((file.location, table) for table in tables), len(names)):
                yield table


def require_no_quoted_rows(strings: pa.Array, name: str, file: FileFragment, schema: CsvFileSchema) -> None:
    """Raise ValueError if a value of column `name` seems to be several rows between two stray quotes."""
    delimiter, n_delimiters = re.escape(schema.options["delim"]), len(schema.names) - 1
    if n_delimiters and schema.options["quote"]:
        multiline_values = strings.filter(pc.match_substring(strings, "\n"))
        row_pattern = rf"\n([^{delimiter}\n]*{delimiter}){{{min(n_delimiters, 100)}}}"
        if pc.any(pc.greater(pc.count_substring_regex(multiline_values, row_pattern), 1)).as_py():
            raise ValueError(
                f"A value in column {name!r} of {file.location} seems to hold whole rows. If its quotes are "
                f"literal characters, pass {format_option('quote', '')}. Otherwise set 'quote' explicitly."
            )
