"""The source for in-memory data. A "frame" here is a pandas frame, an Arrow table or a 2-D NumPy array."""

import datetime
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from dasktree.io.base import (
    GraphRunner,
    PartitionGraph,
    Source,
    make_positional_names,
    parse_pandas_metadata,
    validate_column_names,
)
from dasktree.io.batches import BatchIterator, get_max_batch_rows, get_read_row_count, split_by_bytes
from dasktree.io.graph import make_partition_graph
from dasktree.model.schema import require_columns

_MIN_PARTITION_VALUES = 2**17  # Less work than this does not justify another thread.
_MAX_PARTITION_ROWS = 2**20
_TRANSPOSE_TILE_VALUES = 2**16
_MIN_TRANSPOSE_TILE_ROWS = 64


def get_column_names(frame: Any, location: str) -> list[str]:
    """Return the column names of a frame or Dask collection. An array's are x0, x1, and so on."""
    if isinstance(frame, pa.Table):
        return validate_column_names(frame.column_names, location)
    if hasattr(frame, "columns"):
        return validate_column_names(frame.columns, location)
    return make_positional_names(frame.shape[1])


def slice_rows(values: Any, start: int, stop: int) -> Any:
    """Return rows `start` to `stop` of a frame or column, by position and without copying."""
    if start == 0 and stop >= len(values):
        return values
    return getattr(values, "iloc", values)[start:stop]


def to_arrow(values: Any, name: str, may_mix_types: bool = False) -> pa.Array | pa.ChunkedArray:
    """Convert one column to Arrow, or raise TypeError if its values have no common type.

    With `may_mix_types`, an object column of both strings and numbers is converted to strings.
    """
    if isinstance(values, pd.Series):
        if isinstance(values.dtype, pd.SparseDtype):
            values = values.sparse.to_dense()
        elif isinstance(getattr(values.dtype, "categories", None), pd.IntervalIndex | pd.PeriodIndex):
            values = values.cat.rename_categories(str)
        values = values.to_numpy() if isinstance(values.dtype, np.dtype) else values.array
    if isinstance(values, np.ndarray) and not values.dtype.isnative:
        values = values.astype(values.dtype.newbyteorder())
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    try:
        # NaN in a float column already counts as missing, and converting it to null would cost a pass.
        array = pa.array(values, from_pandas=values.dtype.kind != "f")
        is_inferred_time = values.dtype == object and pa.types.is_temporal(array.type)
        return _convert_mixed_times(values, array) if is_inferred_time else array
    except (pa.ArrowException, OverflowError, ValueError) as error:
        if may_mix_types and all(isinstance(value, str | Real) for value in values[pd.notna(values)]):
            return pa.array(pd.array(np.asarray(values), "str"))
        # scikit-learn's estimator checks match "argument must be .* string.* number".
        raise TypeError(
            f"Column {name!r} must hold values of one type ({error}). Convert it, drop it, or name it in "
            "categorical: each column of the argument must be all strings, all numbers or all times."
        ) from None


def _convert_mixed_times(values: np.ndarray, array: pa.Array) -> pa.Array:
    """Correct `array`, which is Arrow's conversion of an object column of dates and datetimes.

    Arrow infers the type from the first object. It drops the time of day if that object is a date, and
    accepts a mix of naive and zone-aware values.
    """
    datetimes = [value for value in values[pd.notna(values)] if isinstance(value, datetime.datetime)]
    n_aware = sum(value.tzinfo is not None for value in datetimes)
    if 0 < n_aware < len(array) - array.null_count:
        raise ValueError("some have a time zone, and some do not")
    return pa.array(pd.to_datetime(values)) if datetimes and pa.types.is_date(array.type) else array


@dataclass(frozen=True, eq=False)
class FramePartition:
    """An in-memory frame, which is converted to Arrow one batch at a time."""

    location: str
    frame: Any = field(repr=False)
    extra_columns: Mapping[str, Any] = field(repr=False)
    """Columns that were passed separately, such as the target, each with one value per row of `frame`."""
    mixed_columns: Collection[str] = field(default=(), repr=False)
    """Columns that may mix strings and numbers, as `pandas.read_csv` produces for a long file."""

    def iter_batches(self, columns: Sequence[str], by_column: bool = False) -> BatchIterator:
        available_names = get_column_names(self.frame, self.location)
        frame_names = [name for name in columns if name not in self.extra_columns]
        require_columns(frame_names, available_names, self.location)
        index_by_name = {name: index for index, name in enumerate(available_names)}
        column_indices = [index_by_name[name] for name in frame_names]
        # An array may be copied to transpose it, so the byte limit applies too.
        is_array = isinstance(self.frame, np.ndarray)
        batch_rows = get_read_row_count(len(columns)) if is_array else get_max_batch_rows(len(columns))
        for start in range(0, len(self.frame), batch_rows):
            stop = start + batch_rows
            rows = slice_rows(self.frame, start, stop)
            batch = dict(zip(frame_names, _select_columns(rows, column_indices), strict=True))
            batch |= {name: slice_rows(values, start, stop) for name, values in self.extra_columns.items()}
            table = pa.table(
                {name: to_arrow(batch[name], name, name in self.mixed_columns) for name in columns}
            )
            for part in split_by_bytes(table):
                yield self.location, part


def _select_columns(frame: Any, indices: list[int]) -> list[Any]:
    """Return the columns at `indices`. Those of a NumPy array are contiguous."""
    if isinstance(frame, pa.Table):
        return [frame.column(index) for index in indices]
    if isinstance(frame, pd.DataFrame):
        labels = list(frame.columns)
        return [frame[labels[index]] for index in indices]
    if frame.flags.f_contiguous:
        return [frame[:, index] for index in indices]
    # Transpose in tiles that fit the CPU cache. Copying by column would scan the entire batch per column.
    columns = np.empty((len(indices), len(frame)), frame.dtype)
    tile_rows = max(_TRANSPOSE_TILE_VALUES // frame.shape[1], _MIN_TRANSPOSE_TILE_ROWS)
    selection = slice(None) if indices == list(range(frame.shape[1])) else indices
    for start in range(0, len(frame), tile_rows):
        columns[:, start : start + tile_rows] = frame[start : start + tile_rows, selection].T
    return list(columns)


class FrameSource(Source):
    """An in-memory frame, partitioned into row ranges without copying."""

    is_process_local = True
    mixed_columns: Collection[str] = ()
    """Columns that may mix strings and numbers. Such a column is read as strings."""

    def __init__(self, frame: Any, extra_columns: Mapping[str, Any]) -> None:
        self.frame = frame
        self.columns = get_column_names(frame, self.location)
        self.has_column_names = not isinstance(frame, np.ndarray)
        if isinstance(frame, pa.Table):
            self.excluded_by_default, self.categorical_columns = parse_pandas_metadata(frame.schema)
        self._extra_columns = extra_columns
        for name, values in extra_columns.items():
            require_same_length(len(frame), len(values), name, self.location)

    def build_partitions(self, columns: Sequence[str], runner: GraphRunner) -> PartitionGraph:
        n_rows = len(self.frame)
        n_useful_threads = min(runner.n_threads, n_rows * len(self.columns) // _MIN_PARTITION_VALUES)
        n_partitions = max(n_useful_threads, -(-n_rows // _MAX_PARTITION_ROWS), 1)
        boundaries = [n_rows * index // n_partitions for index in range(n_partitions + 1)]
        partitions = [
            FramePartition(
                self.location if n_partitions == 1 else f"rows {start} to {stop - 1}",
                slice_rows(self.frame, start, stop),
                {name: slice_rows(values, start, stop) for name, values in self._extra_columns.items()},
                self.mixed_columns,
            )
            for start, stop in pairwise(boundaries)
        ]
        return make_partition_graph("rows", partitions)


def require_same_length(n_rows: int, n_values: int, name: str, location: str, remedy: str = "") -> None:
    """Raise ValueError unless the extra column `name` has one value per row of X."""
    if n_rows != n_values:
        raise ValueError(
            f"X and {name.strip('<>')} have inconsistent numbers of samples in {location}: "
            f"{n_rows} and {n_values}.{remedy}"
        )
