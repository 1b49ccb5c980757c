"""The first read of a source: finds each column's type and summarizes its values.

`scan_partition` summarizes one partition, and `merge_scan_results` combines adjacent results. Ordered columns
are summarized by a `QuantileSketch` and categorical ones by `CategoryCounts`, both of bounded size.
`dasktree.data.scan_graph` runs these functions as Dask tasks.
"""

import pickle
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache, reduce
from itertools import chain, repeat
from typing import Any, Self

import numpy as np
import pyarrow as pa

from dasktree.data.category_counts import CategoryCounts
from dasktree.data.quantile_sketch import QuantileSketch
from dasktree.data.small_integers import encode_small_integers
from dasktree.data.training_rows import ORDERED, UNORDERED, ColumnRoles, read_labeled_batches
from dasktree.io.base import Partition
from dasktree.model.column_types import ColumnType, format_drop_hint
from dasktree.model.column_values import ColumnValues, is_all_missing

MAX_CATEGORIES = 1024
"""This many categories of a feature get a separate bin, or `max_bins` if greater. The rest share one bin."""
MAX_CLASSES = MAX_CATEGORIES
_MIN_SKETCH_CAPACITY = 2048
_SKETCH_BUCKETS_PER_BIN = 8
_SUMMARY_OBJECT_BYTES = 1000  # The size of a summary's Python objects.


@cache
def _get_empty_sketches(max_bins: int) -> tuple[QuantileSketch, CategoryCounts]:
    """Return empty sketches that all columns share, so that they are created and pickled only once."""
    capacity = max(_MIN_SKETCH_CAPACITY, _SKETCH_BUCKETS_PER_BIN * max_bins)
    return QuantileSketch(capacity), CategoryCounts(max(MAX_CATEGORIES, max_bins))


@dataclass(frozen=True, eq=False)
class ColumnSummary:
    """The type and the distribution of one column, over the rows that have been read."""

    name: str
    sketch: QuantileSketch
    """Stays empty if the column is categorical."""
    category_counts: CategoryCounts
    """Stays empty unless the column is categorical."""
    as_category: bool = False
    """Whether the user declared the column an unordered categorical."""
    column_type: ColumnType | None = None
    """None until a non-missing value has been read."""
    arrow_type: pa.DataType | None = None
    location: str = ""
    """The file or partition that determined the type, for error messages."""
    category_orders: frozenset[tuple[str, ...]] = frozenset()
    """The distinct category orders of the batches that were ordered categoricals."""

    @classmethod
    def create_empty(cls, name: str, max_bins: int | None, as_category: bool = False) -> Self:
        sketch, category_counts = _get_empty_sketches(max_bins or 0)
        return cls(name, sketch, category_counts, as_category)

    @property
    def nbytes(self) -> int:
        if self.column_type is not None and self.column_type.is_categorical:
            order_bytes = sum(map(len, chain.from_iterable(self.category_orders)))
            return _SUMMARY_OBJECT_BYTES + self.category_counts.nbytes + order_bytes
        return _SUMMARY_OBJECT_BYTES + self.sketch.values.nbytes + self.sketch.bucket_counts.nbytes

    def add_values(self, values: ColumnValues, location: str) -> Self:
        """Return a summary that also covers `values`. An all-missing batch may have any type."""
        column_type = values.column_type
        if self.as_category and column_type is not ColumnType.STRING:
            column_type = ColumnType.CATEGORICAL_CODE
        if (column_type is not self.column_type and is_all_missing(values.array)) or not len(values.array):
            return self
        typed = self._unify_type(column_type, values.array.type, location)
        if not column_type.is_categorical:
            if encoded := encode_small_integers(values):
                sketch = self.sketch.add_counts(encoded.dictionary.numeric.values, encoded.count_codes())
            else:
                sketch = self.sketch.add_values(values.numeric.non_missing_values)
            return replace(typed, sketch=sketch)
        order = None if self.as_category else values.category_order
        return replace(
            typed,
            category_counts=self.category_counts.add_values(values.categorical),
            category_orders=self.category_orders | {order} if order else self.category_orders,
        )

    def merge(self, other: Self) -> Self:
        """Return a summary of the rows of both."""
        if other.column_type is None:
            return self
        typed = self._unify_type(other.column_type, other.arrow_type, other.location)
        if not other.column_type.is_categorical:
            return replace(typed, sketch=self.sketch.merge(other.sketch))
        return replace(
            typed,
            category_counts=self.category_counts.merge(other.category_counts),
            category_orders=self.category_orders | other.category_orders,
        )

    def _unify_type(self, column_type: ColumnType, arrow_type: pa.DataType, location: str) -> Self:
        """Return a summary whose type also covers values of this type. Only numeric types may differ."""
        if self.column_type is None:
            return replace(self, column_type=column_type, arrow_type=arrow_type, location=location)
        are_numeric = column_type.is_numeric and self.column_type.is_numeric
        if column_type is not self.column_type and not are_numeric:
            raise TypeError(
                f"Column {self.name!r} contains {self.column_type.plural_name} in {self.location} but "
                f"{column_type.plural_name} in {location}, and must have one type. "
                f"{format_drop_hint(self.name)}"
            )
        if arrow_type == self.arrow_type or not column_type.is_numeric:
            return self
        if ColumnType.NUMBER in (column_type, self.column_type):
            return replace(self, column_type=ColumnType.NUMBER, arrow_type=pa.float64())
        return replace(self, column_type=ColumnType.INTEGER, arrow_type=pa.int64())

    @property
    def no_classes_reason(self) -> str | None:
        """Why the column cannot be a classifier's target, or None. Further rows cannot remove a reason."""
        if self.column_type is None:
            return None
        too_many = f"has more than the limit of {MAX_CLASSES} classes. If it is continuous, use a regressor"
        if self.column_type.is_categorical:
            return too_many if self.category_counts.is_pooled else None
        if not self.column_type.is_numeric:
            return f"contains {self.column_type.plural_name}. Convert it to strings or integers"
        if np.any(self.sketch.sample % 1):
            return "is continuous. Use a regressor, or convert it to classes"
        distinct_values = self.sketch.distinct_values
        return too_many if distinct_values is None or len(distinct_values) > MAX_CLASSES else None


def make_label_type_error(name: str, reason: str) -> ValueError:
    """Return the error for a `no_classes_reason`. scikit-learn's checks match "Unknown label type"."""
    return ValueError(f"Unknown label type: the target {name!r} {reason}.")


@dataclass(frozen=True, eq=False)
class ScanResult:
    """The summaries of consecutive partitions. `DatasetMetadata` describes the per-partition tuples."""

    features: tuple[ColumnSummary, ...]
    """The summaries of the leading features, as many as fit in the scan's byte limit."""
    target: ColumnSummary
    zero_weight_target: ColumnSummary
    """Summarizes the targets of the rows of weight zero, whose classes the model still lists."""
    partition_row_counts: tuple[int, ...] = ()
    content_checksums: tuple[int, ...] = ()
    target_checksums: tuple[int, ...] = ()
    n_unlabelled: int = 0
    min_weight: float = np.inf
    max_weight: float = 0.0
    """Stays zero if the rows are unweighted."""

    @classmethod
    def create_empty(cls, roles: ColumnRoles, max_bins: int | None) -> Self:
        features = tuple(
            ColumnSummary.create_empty(name, max_bins, name in roles.categorical) for name in roles.features
        )
        target = ColumnSummary.create_empty(roles.target, None)
        return cls(features, target, target)

    @property
    def nbytes(self) -> int:
        return sum(summary.nbytes for summary in self.features)

    def __sizeof__(self) -> int:
        """Report the size to Dask, which uses it to decide what to spill and how much to transfer at once."""
        return self.nbytes

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as one byte string. Dask would send thousands of small arrays as separate frames."""
        return _unpickle_scan_result, (pickle.dumps(vars(self), protocol=5),)


def _unpickle_scan_result(content: bytes) -> ScanResult:
    return ScanResult(**pickle.loads(content))


def scan_partition(
    empty: ScanResult, roles: ColumnRoles, max_bytes: float, partition: Partition
) -> ScanResult:
    """Summarize a partition, starting from `empty`. Trailing features beyond `max_bytes` are omitted."""
    features, target, zero_weight_target = empty.features, empty.target, empty.zero_weight_target
    n_rows = n_unlabelled = 0
    content_checksums, target_checksums = np.zeros((2, 2), np.int64)
    min_weight, max_weight = empty.min_weight, empty.max_weight
    for rows in read_labeled_batches(partition, roles):
        target = target.add_values(rows.target, rows.location)
        if roles.needs_classes and (reason := target.no_classes_reason):
            raise make_label_type_error(roles.target, reason)
        target_checksums += rows.hashes.compute_checksums(n_rows)  # No feature has been hashed yet.
        if rows.zero_weight_target is not None:
            zero_weight_target = zero_weight_target.add_values(rows.zero_weight_target, rows.location)
        updated = map(ColumnSummary.add_values, features, rows.features, repeat(rows.location))
        features = _take_within_limit(updated, max_bytes)
        rows.hash_remaining_features()  # The checksum also covers the features that a later scan summarizes.
        content_checksums += rows.hashes.compute_checksums(n_rows)
        n_rows += rows.n_rows
        n_unlabelled += rows.n_unlabelled
        if rows.weight is not None:
            min_weight, max_weight = rows.weight.min(initial=min_weight), rows.weight.max(initial=max_weight)
    return ScanResult(
        features=features,
        target=target,
        zero_weight_target=zero_weight_target,
        partition_row_counts=(n_rows,),
        content_checksums=(int(content_checksums[UNORDERED]),),
        target_checksums=(int(target_checksums[ORDERED]),),
        n_unlabelled=n_unlabelled,
        min_weight=min_weight,
        max_weight=max_weight,
    )


def merge_scan_results(max_bytes: float, *scans: ScanResult) -> ScanResult:
    """Merge the results of consecutive partitions, for the features that all of them cover."""
    by_feature = zip(*(scan.features for scan in scans), strict=False)
    merged_features = (reduce(ColumnSummary.merge, summaries) for summaries in by_feature)
    return ScanResult(
        features=_take_within_limit(merged_features, max_bytes),
        target=reduce(ColumnSummary.merge, (scan.target for scan in scans)),
        zero_weight_target=reduce(ColumnSummary.merge, (scan.zero_weight_target for scan in scans)),
        partition_row_counts=tuple(chain.from_iterable(scan.partition_row_counts for scan in scans)),
        content_checksums=tuple(chain.from_iterable(scan.content_checksums for scan in scans)),
        target_checksums=tuple(chain.from_iterable(scan.target_checksums for scan in scans)),
        n_unlabelled=sum(scan.n_unlabelled for scan in scans),
        min_weight=min(scan.min_weight for scan in scans),
        max_weight=max(scan.max_weight for scan in scans),
    )


def _take_within_limit(summaries: Iterable[ColumnSummary], max_bytes: float) -> tuple[ColumnSummary, ...]:
    """Return the leading summaries, up to and including the one with which the total exceeds `max_bytes`."""
    taken, total_bytes = [], 0
    for summary in summaries:
        taken.append(summary)
        total_bytes += summary.nbytes
        if total_bytes > max_bytes:
            break
    return tuple(taken)
