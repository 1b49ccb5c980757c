"""Computes a dataset's features, bin edges and classes from the column summaries of `data.scan`."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from dasktree.data.metadata import DEFAULT_MAX_BINS, DatasetMetadata, TargetMetadata
from dasktree.data.scan import ColumnSummary, ScanResult
from dasktree.data.training_rows import ColumnRoles
from dasktree.model.column_format import ColumnFormat
from dasktree.model.column_types import ColumnType
from dasktree.model.column_values import merge_category_orders
from dasktree.model.schema import TIME_PARTS, Column, TimePart
from dasktree.model.sort_keys import MISSING_KEY, floats_to_keys
from dasktree.utils.typing import Array

MAX_EXACT_BINNING_ROWS = 1024
"""By default, a dataset with at most this many rows gets one bin for every distinct value."""
_MIN_PADDED_BINS = 0.75 * DEFAULT_MAX_BINS
"""A feature with more bins is padded with empty ones to the default count, whose histograms are faster."""


class _FeatureBins(NamedTuple):
    """A feature, and the lowest and highest sort key of each bin other than that of missing values."""

    column: Column
    bin_min: Array
    bin_max: Array


def build_metadata(scan: ScanResult, roles: ColumnRoles, max_bins: int | None) -> DatasetMetadata:
    """Return the metadata for the features that `scan` covers."""
    n_rows = sum(scan.partition_row_counts)
    if not n_rows:
        reason = "0 sample(s) pass the filters and have a weight above zero"
        if scan.n_unlabelled:
            reason = "the target is null in all of them"
        raise ValueError(f"There are no rows to train on: {reason}.")
    max_bins = max_bins or (MAX_EXACT_BINNING_ROWS if n_rows <= MAX_EXACT_BINNING_ROWS else DEFAULT_MAX_BINS)
    features, exact_types = [], {}
    for summary in scan.features:
        feature = _bin_feature(summary, max_bins)
        features.append(feature._replace(column=replace(feature.column, format=_get_format(summary))))
        if (arrow_type := _find_exact_type(summary, feature)) is not None:
            exact_types[summary.name] = arrow_type
        features += _bin_time_parts(summary, roles)
    return DatasetMetadata(
        columns=tuple(feature.column for feature in features),
        bin_offsets=np.cumsum([0, *(len(feature.bin_min) + 1 for feature in features)]),
        bin_min=np.concatenate([keys for feature in features for keys in ([MISSING_KEY], feature.bin_min)]),
        bin_max=np.concatenate([keys for feature in features for keys in ([MISSING_KEY], feature.bin_max)]),
        target=_build_target(scan.target).with_classes(_build_target(scan.zero_weight_target).classes),
        partition_row_counts=scan.partition_row_counts,
        content_checksums=scan.content_checksums,
        target_checksums=scan.target_checksums,
        n_unlabelled=scan.n_unlabelled,
        weight_range=(scan.min_weight, scan.max_weight) if scan.max_weight else None,
        exact_types=exact_types,
        has_offset=roles.offset is not None,
    )


def _bin_feature(summary: ColumnSummary, max_bins: int) -> _FeatureBins:
    """Return bins of ordered categories, one bin per unordered category, or equal-frequency bins."""
    if summary.category_orders:
        order = merge_category_orders(summary.category_orders, summary.name)
        # If an unordered partition has further categories, the column is treated as unordered.
        if summary.category_counts.is_subset_of(order):
            n_bins = min(len(order), max_bins)
            edges = np.arange(n_bins + 1) * len(order) // n_bins
            column = Column(summary.name, ColumnType.ORDINAL, tuple(order))
            return _FeatureBins(column, edges[:-1], edges[1:] - 1)
    column = _build_column(summary)
    if column.type.is_categorical:
        keys = np.arange(len(column.categories) + 1)  # The last bin is for all other categories.
        return _FeatureBins(column, keys, keys)
    bin_min, bin_max = summary.sketch.compute_bins(max_bins, column.type)
    if _MIN_PADDED_BINS < len(bin_max) < DEFAULT_MAX_BINS:
        padded = np.arange(DEFAULT_MAX_BINS).clip(max=len(bin_max) - 1)  # It repeats the last bin.
        bin_min, bin_max = bin_min[padded], bin_max[padded]
    return _FeatureBins(column, bin_min, bin_max)


def _get_format(summary: ColumnSummary) -> ColumnFormat:
    """Return the format that the Arrow type implies. `Source.get_column_formats` may override it later."""
    arrow_type = summary.arrow_type or pa.null()
    arrow_type = arrow_type.value_type if pa.types.is_dictionary(arrow_type) else arrow_type
    return ColumnFormat(
        float_bits=arrow_type.bit_width if pa.types.is_floating(arrow_type) else 64,
        is_duration=pa.types.is_duration(arrow_type) and summary.column_type is ColumnType.CATEGORICAL_CODE,
    )


def _build_column(summary: ColumnSummary) -> Column:
    """Return the column with its final type and categories. One with only missing values is numeric."""
    column_type, counts = summary.column_type or ColumnType.NUMBER, summary.category_counts
    if column_type.is_categorical:
        return Column(summary.name, column_type, counts.select_categories(), counts.is_pooled)
    if column_type is ColumnType.INTEGER:
        dtype = summary.sketch.values.dtype
        if dtype.kind == "f" or _is_exact_in_float64(summary):
            column_type = ColumnType.NUMBER  # The values 7 and 7.0 must give the same model.
        elif dtype == np.uint64:
            column_type = ColumnType.UNSIGNED
    return Column(summary.name, column_type)


def _is_exact_in_float64(summary: ColumnSummary) -> bool:
    """Return whether float64 can represent every integer in the column's range."""
    return bool(-(2**53) < summary.sketch.bucket_min[0] <= summary.sketch.bucket_max[-1] < 2**53)


def _find_exact_type(summary: ColumnSummary, feature: _FeatureBins) -> pa.DataType | None:
    """Return the column's type in SQL expressions if its bins determine its values, and otherwise None."""
    column = feature.column
    if column.type is ColumnType.STRING:
        return None if column.has_pooled_categories else pa.large_string()
    if not (column.type.is_float and summary.column_type) or pa.types.is_decimal(summary.arrow_type):
        return None
    if summary.sketch.distinct_values is None or not _is_exact_in_float64(summary):
        return None
    if not np.array_equal(feature.bin_min, feature.bin_max):
        return None
    if summary.column_type is ColumnType.BOOLEAN:
        return pa.bool_()
    if summary.column_type is ColumnType.INTEGER:
        return pa.int64()
    return pa.float32() if summary.arrow_type == pa.float32() else pa.float64()


def _bin_time_parts(summary: ColumnSummary, roles: ColumnRoles) -> Iterator[_FeatureBins]:
    """Yield the column's hour, weekday and month features if `roles` requests them, with a bin per value."""
    is_named = not isinstance(roles.time_parts, bool) and summary.name in roles.time_parts
    if summary.column_type is None or not summary.column_type.is_timestamp:
        if is_named and summary.column_type:
            raise TypeError(
                f"time_parts names {summary.name!r}, which contains {summary.column_type.plural_name}. It "
                "must name only timestamp columns."
            )
    elif is_named or roles.time_parts is True:
        for part, values in TIME_PARTS.items():
            name = f"{summary.name}.{part}"
            if name in roles.features:
                raise ValueError(
                    f"time_parts would create a second column {name!r}. Drop or rename the existing one."
                )
            time_part = TimePart(summary.name, part, getattr(summary.arrow_type, "tz", None))
            keys = floats_to_keys(np.array(values, np.float64))
            yield _FeatureBins(Column(name, ColumnType.NUMBER, time_part=time_part), keys, keys)


def _build_target(summary: ColumnSummary) -> TargetMetadata:
    column, arrow_type = _build_column(summary), summary.arrow_type
    if summary.column_type is None:
        return TargetMetadata(column, None, "has no value")
    if reason := summary.no_classes_reason:
        return TargetMetadata(column, None, reason)
    if column.type.is_categorical:
        return TargetMetadata(column, np.array(column.categories, object), None)
    assert arrow_type is not None
    classes = summary.sketch.sample + 0  # The addition converts -0.0 to 0.0.
    if not pa.types.is_decimal(arrow_type):
        classes = classes.astype(arrow_type.to_pandas_dtype())
    return TargetMetadata(column, classes, None)
