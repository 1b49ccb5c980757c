"""Sorts, merges and sums the weighted keys of `roc_curves`.

`keys` is a non-negative int64 array of shape (n_keys,), and `weights` is float64 (2, n_keys). Sorting and
merging are stable, so the order in which weights are added does not depend on the CPU.
"""

import numpy as np

from dasktree.utils.arrays import allocate_temporary, as_read_only
from dasktree.utils.jit import kernel, unsigned
from dasktree.utils.typing import Array

_DIGIT_BITS = 10
_DIGIT_MASK = 2**_DIGIT_BITS - 1


def allocate_entries(n_keys: int) -> tuple[Array, Array]:
    """Return uninitialized keys and weights."""
    return allocate_temporary(n_keys, np.int64), allocate_temporary(2 * n_keys, np.float64).reshape(2, n_keys)


def sort_entries(keys: Array, weights: Array) -> tuple[Array, Array]:
    """Return the keys in ascending order, with their weights."""
    keys = as_read_only(keys)
    if _is_sorted(keys):
        return keys, weights
    sorted_keys, sorted_weights = allocate_entries(len(keys))
    buffers = allocate_temporary(4 * len(keys), np.int64).reshape(2, len(keys), 2)
    offsets = np.empty(_DIGIT_MASK + 1, np.int64)
    _radix_sort(keys, as_read_only(weights), buffers, offsets, sorted_keys, sorted_weights)
    return sorted_keys, sorted_weights


def merge_entries(first: tuple[Array, Array], second: tuple[Array, Array]) -> tuple[Array, Array]:
    """Merge two sorted (keys, weights) pairs. Equal keys remain separate entries."""
    keys, weights = allocate_entries(len(first[0]) + len(second[0]))
    first_keys, first_weights, second_keys, second_weights = map(as_read_only, (*first, *second))
    _merge_sorted(first_keys, first_weights, second_keys, second_weights, keys, weights)
    return keys, weights


def count_distinct_keys(keys: Array, shift: int) -> int:
    """Return the number of distinct values of sorted `keys`, ignoring their lowest `shift` bits."""
    return _count_distinct(as_read_only(keys), shift)


def sum_equal_keys(keys: Array, weights: Array, shift: int) -> tuple[Array, Array]:
    """Clear the lowest `shift` bits of sorted `keys`, and return each distinct key with its total weights."""
    distinct_keys, totals = allocate_entries(count_distinct_keys(keys, shift))
    _sum_runs(as_read_only(keys), as_read_only(weights), shift, distinct_keys, totals)
    return distinct_keys, totals


@kernel
def _is_sorted(keys: Array) -> bool:
    """Return whether `keys`, int64 (n_keys,), is in ascending order."""
    n_descents = 0
    for index in range(1, len(keys)):
        n_descents += keys[unsigned(index)] < keys[unsigned(index - 1)]
    return n_descents == 0


@kernel
def _radix_sort(
    keys: Array, weights: Array, buffers: Array, offsets: Array, sorted_keys: Array, sorted_weights: Array
) -> None:
    """Sort by one digit at a time from the least significant, skipping the bits that all keys share.

    keys : int64 (n_keys,), in. Not empty.
    weights : float64 (2, n_keys), in.
    buffers : int64 (2, n_keys, 2), overwritten with pairs of a key and its index.
    offsets : int64 (2**_DIGIT_BITS,), overwritten.
    sorted_keys : int64 (n_keys,), out.
    sorted_weights : float64 (2, n_keys), out.
    """
    source, target = buffers[0], buffers[1]
    varying_bits = 0
    for index in range(len(keys)):
        source[index, 0], source[index, 1] = keys[index], index
        varying_bits |= keys[index] ^ keys[0]
    shift = 0
    while shift < 63 and varying_bits >> shift:
        if not varying_bits >> shift & 1:
            shift += 1
            continue
        offsets[:] = 0
        for index in range(len(keys)):
            offsets[unsigned(source[index, 0] >> shift & _DIGIT_MASK)] += 1
        total = 0
        for digit in range(len(offsets)):
            offsets[digit], total = total, total + offsets[digit]
        for index in range(len(keys)):
            key = source[index, 0]
            key_digit = unsigned(key >> shift & _DIGIT_MASK)
            position = unsigned(offsets[key_digit])
            offsets[key_digit] += 1
            target[position, 0], target[position, 1] = key, source[index, 1]
        source, target = target, source
        shift += _DIGIT_BITS
    for index in range(len(keys)):
        sorted_keys[index], origin = source[index, 0], unsigned(source[index, 1])
        sorted_weights[0, index], sorted_weights[1, index] = weights[0, origin], weights[1, origin]


@kernel
def _merge_sorted(
    first_keys: Array,
    first_weights: Array,
    second_keys: Array,
    second_weights: Array,
    keys: Array,
    weights: Array,
) -> None:
    """Merge two sorted sequences. Of equal keys, those of the first come first.

    first_keys, second_keys : int64 (n_first,) and (n_second,), in.
    first_weights, second_weights : float64 (2, n_first) and (2, n_second), in.
    keys : int64 (n_first + n_second,), out.
    weights : float64 (2, n_first + n_second), out.
    """
    first = second = 0
    while first < len(first_keys) and second < len(second_keys):
        i, j, position = unsigned(first), unsigned(second), unsigned(first + second)
        is_first = first_keys[i] <= second_keys[j]
        keys[position] = min(first_keys[i], second_keys[j])
        for side in range(2):  # Selecting by multiplication avoids an unpredictable branch.
            weights[side, position] = first_weights[side, i] * is_first + second_weights[side, j] * (
                1 - is_first
            )
        first, second = first + is_first, second + 1 - is_first
    for index in range(first, len(first_keys)):
        keys[index + second] = first_keys[index]
        for side in range(2):
            weights[side, index + second] = first_weights[side, index]
    for index in range(second, len(second_keys)):
        keys[first + index] = second_keys[index]
        for side in range(2):
            weights[side, first + index] = second_weights[side, index]


@kernel
def _count_distinct(keys: Array, shift: int) -> int:
    """Return the number of distinct values of `keys >> shift`. `keys` is int64 (n_keys,), ascending."""
    count = min(len(keys), 1)
    for index in range(1, len(keys)):
        count += unsigned(keys[unsigned(index)] ^ keys[unsigned(index - 1)]) >> unsigned(shift) != 0
    return count


@kernel
def _sum_runs(keys: Array, weights: Array, shift: int, distinct_keys: Array, totals: Array) -> None:
    """Add up the weights of consecutive keys that differ only in their lowest `shift` bits.

    keys : int64 (n_keys,), in. Ascending.
    weights : float64 (2, n_keys), in.
    distinct_keys : int64 (n_distinct,), out. Their lowest `shift` bits are zero.
    totals : float64 (2, n_distinct), out.
    """
    run, previous, negative_total, positive_total = -1, -1, 0.0, 0.0
    for index in range(len(keys)):
        key = keys[index] >> shift << shift
        continues_run = key == previous
        run, previous = run + 1 - continues_run, key
        negative_total = negative_total * continues_run + weights[0, index]
        positive_total = positive_total * continues_run + weights[1, index]
        distinct_keys[unsigned(run)] = key
        totals[0, unsigned(run)], totals[1, unsigned(run)] = negative_total, positive_total
