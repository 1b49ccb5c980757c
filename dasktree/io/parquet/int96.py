"""Parquet's legacy INT96 timestamps, which Spark, Hive and Impala write.

By default Arrow converts INT96 to int64 nanoseconds, which silently overflow outside the years 1677 to 2262:
the common sentinel 9999-12-31 becomes 1816-03-29. Wherever dasktree controls the reader, it requests
microseconds. Where another library does the reading, it can only check the files and raise an error.

A "fragment" in this module is a `pyarrow.dataset.Fragment`.
"""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

import dask
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from dasktree.io.files.storage import wrap_read_errors
from dasktree.model.column_types import format_drop_hint
from dasktree.utils.urls import redact_secrets

INT96_UNIT = "us"

# Both ranges are in microseconds since 1970.
_SUPPORTED_RANGE = range(*np.array(["0001-01-01", "10000-01-01"], "M8[us]").view(np.int64))
_NANOSECOND_RANGE = range(-(2**63 // 1000), 2**63 // 1000)
_MAX_CHECK_TASKS = 256


def find_int96_columns(metadata: pq.FileMetaData) -> set[str]:
    """Return the names of the columns that a file stores as INT96."""
    return {leaf.path for leaf in pq.ParquetSchema(metadata) if leaf.physical_type == "INT96"}


def require_supported_years(timestamps: pa.ChunkedArray, name: str) -> None:
    """Raise ValueError if an INT96 column that was read in microseconds has an implausible value."""
    if not _is_within(timestamps, _SUPPORTED_RANGE):
        raise ValueError(
            f"Column {name!r} has an INT96 timestamp outside the years 1 to 9999, which Arrow may "
            f"misread. {format_drop_hint(name)}"
        )


def _is_within(timestamps: pa.Array | pa.ChunkedArray, microseconds: range) -> bool:
    extremes = pc.min_max(timestamps.cast(pa.int64())).as_py()
    return extremes["min"] is None or (extremes["min"] in microseconds and extremes["max"] in microseconds)


def select_timestamp_columns(schema: pa.Schema, names: Collection[str]) -> list[str]:
    """Return those `names` that are timestamps in `schema`. No other column requires reading a footer."""
    return [field.name for field in schema if pa.types.is_timestamp(field.type) and field.name in names]


def find_fragment_int96_columns(fragment: Any, names: Iterable[str]) -> set[str]:
    """Return those `names` that `fragment` stores as INT96. Fragments of other formats have none."""
    if not names or not hasattr(type(fragment), "row_groups"):
        return set()
    with wrap_read_errors(fragment.path):
        return find_int96_columns(fragment.metadata).intersection(names)


def sample_int96_columns(fragments: Sequence[Any], names: Sequence[str]) -> set[str]:
    """Return those `names` that the first or the last of `fragments` stores as INT96."""
    samples = [*fragments[:1], *fragments[1:][-1:]]
    return {name for fragment in samples for name in find_fragment_int96_columns(fragment, names)}


def reads_nanoseconds(fragment: Any) -> bool:
    """Return whether a Parquet fragment has Arrow's default INT96 unit, and so can overflow."""
    return fragment.format.read_options.coerce_int96_timestamp_unit == "ns"


def reopen_in_microseconds(fragment: Any) -> Any:
    """Return a Parquet fragment with the same rows and options that reads INT96 as microseconds."""
    read_options = fragment.format.read_options  # This is a copy.
    read_options.coerce_int96_timestamp_unit = INT96_UNIT
    file_format = type(fragment.format)(
        read_options, default_fragment_scan_options=fragment.format.default_fragment_scan_options
    )
    return file_format.make_fragment(
        fragment.path if fragment.buffer is None else fragment.buffer,
        fragment.filesystem,
        fragment.partition_expression,
        row_groups=[row_group.id for row_group in fragment.row_groups],
    )


def to_microsecond_schema(schema: pa.Schema, names: Iterable[str]) -> pa.Schema:
    """Return `schema` with the timestamp columns `names` in microseconds."""
    for name in names:
        field = schema.field(name)
        schema = schema.set(schema.get_field_index(name), field.with_type(pa.timestamp("us", field.type.tz)))
    return schema


def require_no_overflow(fragments: Sequence[Any], names: Sequence[str], reader_name: str) -> None:
    """Raise ValueError if Arrow would misread an INT96 value in the timestamp columns `names`.

    INT96 columns have no statistics, so this reads them, in Dask tasks. It reads only two footers if the
    first and the last file have no such column. `reader_name` names the library call in the message.
    """
    if not sample_int96_columns(fragments, names):
        return
    n_tasks = min(len(fragments), _MAX_CHECK_TASKS)
    find_overflow = dask.delayed(_find_overflow)
    results = dask.compute([find_overflow(fragments[index::n_tasks], names) for index in range(n_tasks)])[0]
    if overflow := next(filter(None, results), None):
        name, path = overflow
        raise ValueError(
            f"Column {name!r} of {redact_secrets(path)} has INT96 timestamps outside the years 1677 to 2262, "
            f"which {reader_name} silently converts to wrong dates. Pass the path of the files instead, "
            "with filters= to select rows, or exclude the column when you open the files."
        )


def _find_overflow(fragments: Sequence[Any], names: Sequence[str]) -> tuple[str, str] | None:
    """Return the column name and file path of the first INT96 value that overflows nanoseconds, if any."""
    for fragment in fragments:
        int96_names = sorted(find_fragment_int96_columns(fragment, names))
        if not (int96_names and reads_nanoseconds(fragment)):
            continue
        with wrap_read_errors(fragment.path):
            for batch in reopen_in_microseconds(fragment).to_batches(columns=int96_names, batch_readahead=1):
                for name in int96_names:
                    if not _is_within(batch[name], _NANOSECOND_RANGE):
                        return name, fragment.path
    return None
