"""Small NumPy operations that the statistics modules share."""

import numpy as np

from dasktree.utils.typing import Array

_MIN_FINITE_SCORE = -1e300
_ARGMAX_TOLERANCE = 1e-9


def sum_by_group(group_indices: Array, values: Array, n_groups: int) -> Array:
    """Sum `values`, of shape (..., n_items), by group. The result has shape (..., n_groups).

    Items are added in index order, so the rounding is the same on every machine.
    """
    rows = values.reshape(int(np.prod(values.shape[:-1])), len(group_indices))
    sums = np.zeros((len(rows), n_groups))
    for row_sums, row in zip(sums, rows, strict=True):
        row_sums += np.bincount(group_indices, row, n_groups)
    return sums.reshape(*values.shape[:-1], n_groups)


def repeat_indices(counts: Array) -> Array:
    """Repeat each index i `counts[i]` times. Given each split's child count, this is each child's split."""
    return np.arange(len(counts)).repeat(counts)


def argmax_with_tolerance(scores: Array) -> Array:
    """Return the first index along the last axis whose score equals the maximum up to rounding error."""
    max_scores = scores.max(axis=-1, keepdims=True, initial=_MIN_FINITE_SCORE)
    return (scores >= max_scores - _ARGMAX_TOLERANCE * np.abs(max_scores)).argmax(axis=-1)


def take_per_row(array: Array, columns: Array) -> Array:
    """Return `array[i, columns[i]]` for each row i."""
    return array[np.arange(len(columns)), columns]


def safe_divide(numerator: Array | float, denominator: Array | float) -> Array:
    """Divide elementwise, and return 0 wherever the denominator is not positive."""
    quotient = np.zeros(np.broadcast(numerator, denominator).shape)
    return np.divide(numerator, denominator, out=quotient, where=denominator > 0)
