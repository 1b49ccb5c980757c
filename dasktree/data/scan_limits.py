"""The memory limits of the scan, the first read of a source, which summarizes its columns.

Two things grow with the number of columns. The column summaries are temporary, and the scan bounds them by
working on groups of columns. The metadata, which holds all bin edges and category strings, is copied to every
process, so a dataset whose metadata would not fit is rejected.
"""

from collections.abc import Callable, Iterable
from functools import cached_property, partial

from dask.utils import format_bytes

from dasktree.data.metadata import DENSE_BIN_COUNT, DatasetMetadata
from dasktree.io.base import GraphRunner
from dasktree.model.column_types import format_drop_hint
from dasktree.utils.resources import Resources

MIN_SUMMARY_LIMIT = 2**24
_MAX_SUMMARY_LIMIT = 2**28
_MAX_NARROW_COLUMNS = 256  # The summaries of this many numeric columns are within MIN_SUMMARY_LIMIT.

MIN_METADATA_LIMIT = 2**26
_METADATA_MEMORY_FRACTION = 1 / 6  # The metadata may take this fraction of a process's memory limit.
_COLUMN_BYTES = 1500  # The size of a column's Python objects.
_BIN_BYTES = 16  # A bin's lowest and highest key.
_N_CATEGORY_COPIES = 4  # Categories exist as Python strings, as Arrow for hashing, pickled, and as JSON.

CategoryCheck = Callable[[Iterable[str]], None]
"""Raises ValueError if the category strings are too large."""


class ScanLimits:
    """Sets the size of the column groups, and tracks the size of the metadata during a scan.

    It queries the memory limit, which on a cluster is a round trip, only for data large enough to need it.
    """

    def __init__(self, runner: GraphRunner, n_columns: int, n_partitions: int) -> None:
        self._runner, self._n_columns, self._n_partitions = runner, n_columns, n_partitions
        self._n_scanned_columns = 0
        self._metadata_bytes = _COLUMN_BYTES * n_columns
        self._pending_category_bytes = 0  # Those of the current group, not yet in `_metadata_bytes`.
        self._require_metadata_fits()

    @cached_property
    def _resources(self) -> Resources:
        return self._runner.get_resources()

    @property
    def _metadata_limit(self) -> float:
        return max(_METADATA_MEMORY_FRACTION * self._resources.memory_limit, MIN_METADATA_LIMIT)

    def get_summary_limit(self, is_first_group: bool) -> float:
        """Return the maximum size in bytes of the column summaries that one task returns."""
        if is_first_group and self._n_columns <= _MAX_NARROW_COLUMNS:
            return MIN_SUMMARY_LIMIT
        # A merge task holds the summaries of four tasks, and their pickled copies while they are in transfer.
        # A single partition needs no merge.
        budget_fraction = 3 / 4 if self._n_partitions == 1 else 3 / 8
        max_bytes = budget_fraction * self._resources.thread_budget_bytes
        return min(max(max_bytes, MIN_SUMMARY_LIMIT), _MAX_SUMMARY_LIMIT)

    def record_metadata(self, metadata: DatasetMetadata, n_columns: int) -> None:
        """Account for a scanned group of `n_columns` source columns, and raise if the total is too large."""
        categories = (category for column in metadata.columns for category in column.categories)
        bin_bytes = metadata.bin_min.nbytes + metadata.bin_max.nbytes
        self._metadata_bytes += bin_bytes + _count_category_bytes(categories)
        self._n_scanned_columns += n_columns
        self._pending_category_bytes = 0
        self._require_metadata_fits()

    def record_categories(self, name: str, categories: Iterable[str]) -> None:
        """Account for the categories of one column of the current group, and raise if they are too large."""
        self._pending_category_bytes += _count_category_bytes(categories)
        _require_category_bytes(name, self._metadata_limit, self._pending_category_bytes)

    def make_category_check(self, name: str) -> CategoryCheck:
        """Return a picklable check of the categories of column `name`, for use in tasks."""
        return partial(_require_categories_fit, name, self._metadata_limit)

    def _require_metadata_fits(self) -> None:
        if self._metadata_bytes <= MIN_METADATA_LIMIT or self._metadata_bytes <= self._metadata_limit:
            return
        # For the message, extrapolate from the columns that have been scanned to all of them.
        bytes_per_column: float = _BIN_BYTES * DENSE_BIN_COUNT
        if self._n_scanned_columns:
            scanned_bytes = self._metadata_bytes - _COLUMN_BYTES * self._n_columns
            bytes_per_column = scanned_bytes / self._n_scanned_columns
        total_bytes = self._n_columns * (_COLUMN_BYTES + bytes_per_column)
        size, limit = format_bytes(int(total_bytes)), format_bytes(int(self._resources.memory_limit))
        required_limit = format_bytes(int(total_bytes / _METADATA_MEMORY_FRACTION))
        raise ValueError(
            f"The bins and categories of {self._n_columns:,} feature columns take about {size} in every "
            f"process, which is too much for a memory limit of {limit}. Use fewer columns with "
            f"Dataset(..., columns=[...]), lower max_bins, or raise the memory limit to {required_limit}."
        )


def _count_category_bytes(categories: Iterable[str]) -> int:
    return _N_CATEGORY_COPIES * sum(map(len, categories))


def _require_categories_fit(name: str, max_bytes: float, categories: Iterable[str]) -> None:
    _require_category_bytes(name, max_bytes, _count_category_bytes(categories))


def _require_category_bytes(name: str, max_bytes: float, category_bytes: int) -> None:
    if category_bytes > max_bytes:
        size = format_bytes(int(max_bytes / _N_CATEGORY_COPIES))
        raise ValueError(
            f"With column {name!r}, the model would hold over {size} of category strings, which is too much "
            f"for the memory limit. {format_drop_hint(name)} Alternatively, replace its values with shorter "
            "codes, or raise the memory limit."
        )
