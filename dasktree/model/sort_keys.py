"""Sort keys: an order-preserving int64 encoding of the values of every column type.

The key of an integer or a time is its value, that of a float is derived from its bits, and that of a category
is its index in the column's categories. Bins, thresholds and predictors compare only keys, so one set of
kernels serves all column types without loss of precision.
"""

from typing import Any

import numpy as np

from dasktree.model.column_types import ColumnType
from dasktree.utils.arrays import allocate_temporary, as_read_only
from dasktree.utils.intrinsics import bits_to_float, float_to_bits
from dasktree.utils.jit import helper, kernel_for, unsigned
from dasktree.utils.typing import Array

MISSING_KEY = -(2**63)
"""The key of null and NaN. It is less than the key of every value."""
MAX_KEY = 2**63 - 1
"""The largest key. As an upper bound it accepts all values, and so separates them from missing ones."""
UNSIGNED_COLLISION_KEY = 0x5DEECE66D1234567
"""The key that two uint64 values share, since MISSING_KEY leaves 2**64 - 1 keys for 2**64 values.

It is an arbitrary number that is unlikely to occur in data."""
_ROWS_PER_STRIP = 128  # This many rows of a matrix stay in the CPU cache while their columns are read.


@helper
def float_to_key(value: float) -> int:
    """Return the key of a float that is not NaN: its bits, with all but the sign flipped if negative."""
    bits = float_to_bits(value + 0.0)  # Adding zero converts -0.0 to 0.0.
    return bits ^ ((bits >> 63) & MAX_KEY)


@helper
def key_to_float(key: int) -> float:
    """Invert `float_to_key`."""
    return bits_to_float(key ^ ((key >> 63) & MAX_KEY))


def floats_to_keys(values: Array) -> Array:
    """Return the keys of a 1-D array of numbers, for a float column. NaN becomes MISSING_KEY."""
    keys = allocate_temporary(len(values), np.int64)
    floats = values if values.dtype == np.float32 else values.astype(np.float64, copy=False)
    _write_float_keys(as_read_only(floats), keys)
    return keys


@kernel_for([np.float32, np.float64], "values")
def _write_float_keys(values: Array, keys: Array) -> None:
    """Write the key of each value.

    values : float32 or float64 (n_rows,), in.
    keys : int64 (n_rows,), out.
    """
    for row in range(len(values)):
        value = values[row]
        keys[row] = float_to_key(value) if value == value else MISSING_KEY


def keys_to_floats(keys: Array) -> Array:
    """Return the float64 values of a float column's keys. MISSING_KEY and MAX_KEY decode to NaN."""
    return (keys ^ ((keys >> 63) & MAX_KEY)).view(np.float64)


def write_matrix_keys(matrix: Array, column_indices: Any, keys: Array) -> None:
    """Set keys[i, row] to the key of matrix[row, column_indices[i]], for a float matrix in C or F order."""
    is_column_major = matrix.flags.f_contiguous
    values = as_read_only(matrix.T if is_column_major else matrix).ravel()
    row_stride, column_stride = (1, len(matrix)) if is_column_major else (matrix.shape[1], 1)
    _write_matrix_keys(values, len(matrix), row_stride, column_stride, column_indices, keys)


@kernel_for([np.float32, np.float64], "values")
def _write_matrix_keys(
    values: Array, n_rows: int, row_stride: int, column_stride: int, column_indices: Array, keys: Array
) -> None:
    """Write the keys of selected columns of a matrix, one strip of rows at a time.

    values : float32 or float64 (n_rows * n_columns,), in. The matrix, with strides counted in elements.
    column_indices : int64 (n_selected,), in.
    keys : int64 (n_selected, at least n_rows), out.
    """
    for start in range(0, n_rows, _ROWS_PER_STRIP):
        for index in range(len(column_indices)):
            strip_values = values[start * row_stride + column_indices[index] * column_stride :]
            strip_keys = keys[index, start:]
            for row in range(min(_ROWS_PER_STRIP, n_rows - start)):
                value = strip_values[unsigned(row * row_stride)]
                strip_keys[row] = float_to_key(value) if value == value else MISSING_KEY


def integers_to_keys(values: Array, column_type: ColumnType) -> Array:
    """Return the keys of `values` for an integer or temporal column.

    `values` may be float, int64 or uint64, and are clipped to the range of `column_type`. The caller must
    set the keys of missing values.
    """
    is_unsigned = column_type is ColumnType.UNSIGNED
    min_value, max_value = (0, 2**64 - 1) if is_unsigned else (MISSING_KEY + 1, MAX_KEY)
    dtype = np.uint64 if is_unsigned else np.int64
    if values.dtype.kind == "f":
        # For an integer threshold t, x <= t if and only if ceil(x) <= t.
        limits = np.nextafter([float(min_value), float(max_value)], 0)
        values = np.ceil(np.nan_to_num(values.astype(np.float64))).clip(*limits)
    elif values.dtype != dtype:
        values = values.clip(0, MAX_KEY)
    keys = values.astype(dtype, copy=False).view(np.int64)
    if not is_unsigned:
        return np.maximum(keys, min_value, out=allocate_temporary(len(keys), np.int64))
    keys = keys ^ MISSING_KEY  # Flipping the top bit subtracts 2**63.
    return keys + (keys < UNSIGNED_COLLISION_KEY)
