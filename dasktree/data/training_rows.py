"""Reads the training rows of a partition, validates their targets and weights, and computes checksums.

Rows with a null target or a weight of zero are dropped here, so later stages never see or number them. The
checksums detect a partition that returns different rows, or a different order, when it is read again.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dasktree.io.base import EXTRA_WEIGHT_COLUMN, NO_TARGET, Partition
from dasktree.io.batches import Batch, FilteredBatch, get_column
from dasktree.model.column_types import ColumnType, get_column_type
from dasktree.model.column_values import ColumnValues, decode_dictionary, is_all_missing
from dasktree.model.sort_keys import MISSING_KEY
from dasktree.utils.arrays import allocate_temporary, as_read_only
from dasktree.utils.jit import kernel, kernel_for, signed, unsigned
from dasktree.utils.random import mix64
from dasktree.utils.typing import Array

UNORDERED, ORDERED = 0, 1
"""The indices of the two checksums that `RowHashes.compute_checksums` returns."""
_MAX_TARGET_OR_WEIGHT = 1e100  # With this limit, weight * target**2 stays finite.


@dataclass(frozen=True)
class ColumnRoles:
    """Which columns of a source are used, and for what."""

    features: tuple[str, ...]
    target: str
    """NO_TARGET if there is none. Every row then gets the target 0."""
    weight: str | None = None
    offset: str | None = None
    """The column that is added to the raw predictions, like XGBoost's base margin."""
    categorical: frozenset[str] = frozenset()
    """The columns to treat as unordered categories, whatever their type."""
    time_parts: frozenset[str] | bool = False
    """The timestamp columns whose hour, weekday and month are also features. True selects all."""
    needs_classes: bool = False
    """Whether the scan fails as soon as it finds that the target cannot be treated as classes."""

    @property
    def columns(self) -> list[str]:
        """The distinct columns that must be read."""
        names = dict.fromkeys([self.target, self.weight, self.offset, *self.features])
        return [name for name in names if name is not None and name != NO_TARGET]


class LabeledBatch(NamedTuple):
    """The rows of a batch that have a target and a positive weight."""

    location: str
    """The file or partition, for error messages."""
    batch: Batch
    features: Iterator[ColumnValues]
    """The feature columns. Each is read, and added to `hashes`, when the iterator reaches it."""
    target: ColumnValues
    weight: Array | None
    offset: Array | None
    n_unlabelled: int
    """The number of rows that were dropped because their target is null."""
    hashes: RowHashes
    """Covers the target, the weight, the offset, and the features that have been read so far."""
    zero_weight_target: ColumnValues | None = None
    """The targets of the rows that were dropped for a weight of zero. The model still lists their classes."""

    @property
    def n_rows(self) -> int:
        return len(self.target.array)

    def hash_remaining_features(self) -> None:
        """Exhaust `features`, so that `hashes` covers all of them."""
        for _ in self.features:
            pass


def read_labeled_batches(
    partition: Partition, roles: ColumnRoles, by_column: bool = True, extra_columns: Sequence[str] = ()
) -> Iterator[LabeledBatch]:
    """Yield the batches of `partition`, without the rows whose target is null or whose weight is zero.

    With `by_column`, the caller must access the features only through `LabeledBatch.features`, which lets a
    reader use longer batches. `extra_columns` are available from `LabeledBatch.batch`.
    """
    columns = list(dict.fromkeys([*roles.columns, *extra_columns]))
    for location, batch in partition.iter_batches(columns, by_column):
        target_array = _read_target_column(batch, roles.target)
        is_kept = ~pc.is_null(target_array, nan_is_null=True).to_numpy(zero_copy_only=False)
        n_unlabelled = int(len(is_kept) - np.count_nonzero(is_kept))
        weight = offset = zero_weight_target = None
        if roles.weight is not None:
            weight = _convert_weights(get_column(batch, roles.weight), is_kept, roles.weight, location)
            has_zero_weight = is_kept & (weight == 0)
            if has_zero_weight.any():
                zero_weight_target = ColumnValues(target_array.filter(has_zero_weight), roles.target)
            is_kept &= weight > 0
            weight = weight[is_kept]
        if not is_kept.all():
            batch, target_array = FilteredBatch(batch, pa.array(is_kept)), target_array.filter(is_kept)
        target, hashes = ColumnValues(target_array, roles.target), RowHashes(len(target_array))
        _check_target(target, location)
        hashes.add_column(target)
        if roles.offset is not None:
            offset = convert_offsets(get_column(batch, roles.offset), roles.offset, location)
        for values in (weight, offset):
            if values is not None:
                hashes.add_column(ColumnValues(pa.array(values), EXTRA_WEIGHT_COLUMN))
        features = _read_features(batch, roles, hashes)
        yield LabeledBatch(
            location, batch, features, target, weight, offset, n_unlabelled, hashes, zero_weight_target
        )


def _read_target_column(batch: Batch, name: str) -> pa.Array:
    """Return the target column, with extension types and dictionaries of non-strings decoded."""
    target_array = pa.repeat(0, len(batch)) if name == NO_TARGET else get_column(batch, name)
    if isinstance(target_array, pa.ExtensionArray):
        target_array = ColumnValues(target_array, name).array
    if get_column_type(target_array.type, name) is ColumnType.CATEGORICAL_CODE:
        target_array = decode_dictionary(target_array)
    return target_array


def _read_features(batch: Batch, roles: ColumnRoles, hashes: RowHashes) -> Iterator[ColumnValues]:
    for name in roles.features:
        values = ColumnValues(get_column(batch, name), name)
        hashes.add_column(values)
        yield values


def convert_offsets(array: pa.Array, name: str, location: str) -> Array:
    """Return the offsets as float64, or raise ValueError unless all are finite numbers."""
    values = ColumnValues(decode_dictionary(array), name)
    if not values.column_type.is_numeric or array.null_count or not np.isfinite(values.numeric.values).all():
        raise ValueError(
            f"The offset {name!r} must be a finite number in every row, but is not in {location}. Filter "
            "those rows, or replace their values with an SQL expression such as coalesce()."
        )
    return values.numeric.values.astype(np.float64)


def _check_target(target: ColumnValues, location: str) -> None:
    """Raise ValueError if a numeric target has a value that is too large to train on."""
    if not target.column_type.is_numeric:
        return
    values = target.numeric.values
    if values.dtype == np.uint64:
        raise ValueError(
            f"The target {target.name!r} has integers of 2**63 or more in {location}. Convert it to strings "
            "or floats."
        )
    if values.dtype.kind == "f":
        max_magnitude = max(float(values.max(initial=0)), -float(values.min(initial=0)))
        if max_magnitude > _MAX_TARGET_OR_WEIGHT:
            raise ValueError(
                f"The target {target.name!r} has an infinite value, or one beyond {_MAX_TARGET_OR_WEIGHT:g}, "
                f"in {location}. Remove those rows, or make their target null."
            )


def _convert_weights(array: pa.Array, has_target: Array, name: str, location: str) -> Array:
    """Return the weights as float64. Only those of the rows that have a target must be valid."""
    subject = "sample_weight" if name == EXTRA_WEIGHT_COLUMN else f"The weight column {name!r}"
    array = decode_dictionary(array)
    column_type = get_column_type(array.type, name)
    if not column_type.is_numeric and not is_all_missing(array):
        raise TypeError(
            f"{subject} must be numeric, but it contains {column_type.plural_name} in {location}."
        )
    weight = array.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    is_invalid = has_target & ~((weight >= 0) & (weight <= _MAX_TARGET_OR_WEIGHT))
    if is_invalid.any():
        value = weight[is_invalid][0]
        problem = "an infinite or too large"
        if np.isnan(value):
            problem = "a missing"
        elif value < 0:
            problem = "a negative"
        raise ValueError(
            f"{subject} has {problem} weight ({value}) in {location}. Weights must be from 0 to "
            f"{_MAX_TARGET_OR_WEIGHT:g}."
        )
    return weight


class RowHashes:
    """A 64-bit hash of each row of a batch, which is updated one column at a time."""

    def __init__(self, n_rows: int) -> None:
        self._hashes = allocate_temporary(n_rows, np.uint64)
        self._hashes.fill(0)

    def add_column(self, values: ColumnValues) -> None:
        bits = _get_value_bits(values)
        _mix_column(as_read_only(bits.view(f"u{bits.itemsize}")), self._hashes)

    def compute_checksums(self, first_row: int) -> Array:
        """Return two int64 checksums, which can be summed over batches.

        The one at UNORDERED ignores the row order. The one at ORDERED includes each row's index, counted from
        `first_row`.
        """
        sums = np.zeros(2, np.int64)
        _sum_hashes(self._hashes, first_row, sums)
        return sums


def _get_value_bits(values: ColumnValues) -> Array:
    """Return 32 or 64 bits for each row that identify its value."""
    if values.column_type.is_categorical:
        return values.categorical.expand_to_rows(values.categorical.hashes)
    numbers, is_missing = values.numeric
    if is_missing is None:
        return numbers
    return np.where(is_missing, MISSING_KEY, numbers.view(f"i{numbers.itemsize}"))


@kernel_for([np.uint32, np.uint64], "bits")
def _mix_column(bits: Array, hashes: Array) -> None:
    """Mix one column into the row hashes, with a multiplication and an xorshift.

    bits : uint32 or uint64 (n_rows,), in.
    hashes : uint64 (n_rows,), in and out.
    """
    for row in range(len(hashes)):
        mixed = (hashes[row] ^ unsigned(bits[row])) * unsigned(0x9E3779B97F4A7C15)
        hashes[row] = mixed ^ (mixed >> unsigned(29))


@kernel
def _sum_hashes(hashes: Array, first_row: int, sums: Array) -> None:
    """Compute the two checksums of `RowHashes.compute_checksums`, with wrapping addition.

    hashes : uint64 (n_rows,), in.
    sums : int64 (2,), out.
    """
    unordered = ordered = 0
    for row in range(len(hashes)):
        row_hash = mix64(hashes[row] + unsigned(1))
        unordered += signed(row_hash)
        ordered += signed(mix64(row_hash + unsigned(first_row + row)))
    sums[UNORDERED], sums[ORDERED] = unordered, ordered
