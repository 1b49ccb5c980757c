"""`DatasetMetadata`: the features, bin edges, classes and row counts of a scanned dataset, without its rows.

Bin edges are sort keys, the order-preserving int64 encoding of values (see `dasktree.model.sort_keys`). Bin 0
of every feature holds the missing values. Each other bin of an ordered feature is a range of keys. A
categorical feature has one bin for each entry of `Column.categories`, and a last one for the unlisted
categories, which are too rare or were never seen. A global bin index numbers the bins of all features
consecutively, and a global row index numbers the training rows of all partitions.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import pyarrow as pa

from dasktree.data.scan import MAX_CLASSES, make_label_type_error
from dasktree.io.base import EXTRA_TARGET_COLUMN, NO_TARGET
from dasktree.model.bin_lookup import find_bins
from dasktree.model.column_format import ColumnFormat
from dasktree.model.column_types import ColumnType
from dasktree.model.column_values import ColumnValues
from dasktree.model.fit_metadata import DataSummary
from dasktree.model.node_types import MAX_MAGNITUDE
from dasktree.model.schema import Column
from dasktree.model.sort_keys import MISSING_KEY, keys_to_floats
from dasktree.utils.typing import Array

BIN_DTYPES = (np.uint8, np.uint16)
MAX_BINS = 2**16 - 2
"""The limit on `max_bins`. With the bins for missing and unlisted values, an index still fits in uint16."""
DEFAULT_MAX_BINS = 255
DENSE_BIN_COUNT = DEFAULT_MAX_BINS + 1
"""The bin count of a feature that uses every uint8 value, for which histograms have a faster kernel."""


@dataclass(frozen=True, eq=False)
class TargetMetadata:
    """The target column, and its classes if a classifier can be trained on it."""

    column: Column
    classes: Array | None
    """The sorted distinct values, if they are few and discrete. Blocks then store indices into them."""
    no_classes_reason: str | None
    """If `classes` is None, a clause that completes the message "the target 'y' ..."."""

    @property
    def name(self) -> str | None:
        """The column name or SQL expression. It is None if the target was passed as values, or is absent."""
        return None if self.column.name in (EXTRA_TARGET_COLUMN, NO_TARGET) else self.column.name

    @cached_property
    def _class_keys(self) -> Array:
        assert self.classes is not None
        return self.column.compute_keys(ColumnValues(pa.array(self.classes), self.column.name))

    def encode_values(self, values: ColumnValues) -> Array:
        """Return what blocks store: class indices, numbers, or zeros for a target that is neither."""
        if self.classes is None:
            return values.numeric.values if self.column.type.is_numeric else np.zeros(len(values.array))
        return self.column.compute_keys(values, lambda keys: find_bins(self._class_keys, keys))

    def with_classes(self, classes: Array | None) -> Self:
        """Return a copy that also lists `classes`, even if no row has them.

        Return self if they add nothing, have an incompatible type, or would exceed `MAX_CLASSES`.
        """
        if self.classes is None or classes is None:
            return self
        if (classes.dtype == object) != (self.classes.dtype == object):
            return self
        union = np.union1d(self.classes, classes)
        if not len(self.classes) < len(union) <= MAX_CLASSES:
            return self
        categories = tuple(union) if self.column.type.is_categorical else ()
        return replace(self, column=replace(self.column, categories=categories), classes=union)

    def require_classes(self) -> Array:
        """Return the classes, or raise ValueError if the target is unsuitable for classification."""
        if self.classes is None:
            raise make_label_type_error(self.column.name, str(self.no_classes_reason))
        return self.classes

    def require_numeric(self) -> None:
        """Raise ValueError if the target is unsuitable for regression."""
        if not self.column.type.is_numeric:
            raise ValueError(
                f"The target {self.column.name!r} contains {self.column.type.plural_name}, but a regressor "
                "needs numbers. Use a classifier, or convert the target."
            )


@dataclass(frozen=True, eq=False)
class DatasetMetadata:
    """Everything about a dataset except its rows. The `is_*` properties have one entry per feature."""

    columns: tuple[Column, ...]
    """The features. A timestamp is followed by its time parts (hour, weekday and month), if it has any."""
    bin_offsets: Array
    """The global index of each feature's bin 0, followed by the total number of bins."""
    bin_min: Array
    """The lowest key of each global bin."""
    bin_max: Array
    """The highest key of each global bin."""
    target: TargetMetadata
    partition_row_counts: tuple[int, ...]
    content_checksums: tuple[int, ...]
    """For each partition, a checksum of its rows that does not depend on their order."""
    target_checksums: tuple[int, ...]
    """For each partition, a checksum of its targets, weights and offsets that depends on their order."""
    n_unlabelled: int
    """The number of rows that were dropped because their target is null."""
    weight_range: tuple[float, float] | None
    """The minimum and maximum sample weight, or None if the rows are unweighted."""
    exact_types: Mapping[str, pa.DataType]
    """For each column whose values can be recovered from the bins, the type that SQL expressions see."""
    has_offset: bool = False
    """Whether each row has a term that is added to its raw prediction, like XGBoost's base margin."""
    is_unbinned: bool = False
    """Whether blocks store keys instead of bins, so that any tree can be applied to them exactly."""
    stores_raw_values: bool = False
    """Whether blocks also store the keys of the features that have more than one value in some bin."""

    def with_formats(self, formats: Mapping[str, ColumnFormat]) -> Self:
        """Return a copy whose features and target have `formats`, which is keyed by source column name."""

        def set_format(column: Column) -> Column:
            if column.source_name not in formats:
                return column
            return replace(column, format=formats[column.source_name])

        target = replace(self.target, column=set_format(self.target.column))
        return replace(self, columns=tuple(map(set_format, self.columns)), target=target)

    @cached_property
    def n_rows(self) -> int:
        return sum(self.partition_row_counts)

    @cached_property
    def partition_offsets(self) -> Array:
        """The global index of each partition's first row, followed by `n_rows`."""
        return np.cumsum([0, *self.partition_row_counts])

    def get_bin_slice(self, feature: int) -> slice:
        """Return the range of a feature's global bin indices."""
        return slice(self.bin_offsets[feature], self.bin_offsets[feature + 1])

    @cached_property
    def n_bins(self) -> Array:
        """Each feature's bin count, including the bin for missing values."""
        return np.diff(self.bin_offsets)

    @cached_property
    def max_n_bins(self) -> int:
        return int(self.n_bins.max())

    @cached_property
    def is_categorical(self) -> Array:
        """Whether each feature has unordered categories."""
        return np.array([column.type.is_categorical for column in self.columns])

    @cached_property
    def is_ordinal(self) -> Array:
        """Whether each feature has ordered categories."""
        return np.array([column.type is ColumnType.ORDINAL for column in self.columns])

    @cached_property
    def is_nominal(self) -> Array:
        """Whether each feature is categorical or boolean."""
        return np.array(
            [column.type.is_categorical or column.type is ColumnType.BOOLEAN for column in self.columns]
        )

    @cached_property
    def is_float(self) -> Array:
        """Whether each feature's keys encode floats."""
        return np.array([column.type.is_float for column in self.columns])

    @cached_property
    def is_exact(self) -> Array:
        """Whether every bin of each feature holds a single value."""
        return np.logical_and.reduceat(self.bin_min == self.bin_max, self.bin_offsets[:-1])

    @cached_property
    def raw_features(self) -> Array:
        """The features whose keys are stored in `Block.raw_keys`, in its column order: floats first."""
        features = np.flatnonzero(~self.is_exact & self.stores_raw_values)
        return features[(~self.is_float[features]).argsort(kind="stable")]

    @cached_property
    def ordered_features(self) -> Array:
        """The non-categorical features, starting with `raw_features`, which is the fastest order to read."""
        others = np.setdiff1d(np.flatnonzero(~self.is_categorical), self.raw_features)
        return np.concatenate([self.raw_features, others])

    @cached_property
    def categorical_features(self) -> Array:
        return np.flatnonzero(self.is_categorical)

    @cached_property
    def bin_value_ranges(self) -> tuple[Array, Array]:
        """Each global bin's lowest and highest value as floats clipped to MAX_MAGNITUDE; NaN if missing."""
        is_float = self.is_float.repeat(self.n_bins) | (self.bin_max == MISSING_KEY)
        keys = np.stack([self.bin_min, self.bin_max])
        low, high = np.where(is_float, keys_to_floats(keys), keys)
        return low.clip(-MAX_MAGNITUDE, MAX_MAGNITUDE), high.clip(-MAX_MAGNITUDE, MAX_MAGNITUDE)

    @cached_property
    def bin_midpoints(self) -> Array:
        low, high = self.bin_value_ranges
        return low / 2 + high / 2

    @cached_property
    def feature_value_ranges(self) -> tuple[Array, Array]:
        """Each feature's lowest and highest value, as in `bin_value_ranges`."""
        (low, high), starts = self.bin_value_ranges, self.bin_offsets[:-1]
        return np.fmin.reduceat(low, starts), np.fmax.reduceat(high, starts)

    @cached_property
    def has_exact_midpoints(self) -> Array:
        """Whether each feature's `bin_midpoints` equal its rows' values: it is exact, and not clipped."""
        low, high = self.feature_value_ranges
        return self.is_exact & ~(np.maximum(-low, high) >= MAX_MAGNITUDE)

    @property
    def data_summary(self) -> DataSummary:
        """What a model records about its training data: the row count, and ordered features' key ranges."""
        last_bins = self.bin_offsets[1:] - 1
        first_bins = np.minimum(self.bin_offsets[:-1] + 1, last_bins)
        key_ranges = np.column_stack([self.bin_min[first_bins], self.bin_max[last_bins]]).tolist()
        has_range = ~self.is_categorical & (self.n_bins > 1)
        ranges = [key_range if has_range[feature] else None for feature, key_range in enumerate(key_ranges)]
        return DataSummary(int(self.n_rows), ranges)

    @property
    def bin_dtype(self) -> type:
        """The dtype in which blocks store bin indices, or keys if the dataset is unbinned."""
        if self.is_unbinned:
            return np.int64
        return np.uint8 if self.max_n_bins <= DENSE_BIN_COUNT else np.uint16

    @property
    def row_bytes(self) -> int:
        """The size of one copy of a row's bins, plus its raw keys."""
        return len(self.columns) * np.dtype(self.bin_dtype).itemsize + 8 * len(self.raw_features)
