"""The kernels that build and merge the sketches of `dasktree.data.quantile_sketch`.

A sketch consists of buckets and a sample. A bucket holds the values whose float64 sort keys are equal except
in the last `shift` bits. The sample holds the distinct values whose hash ends in `sample_bits` zero bits.
Both parameters are raised from the passed values to the minimum at which that part fits the capacity.

In the docstrings, T is the column's dtype: float32, float64, int64 or uint64. The kernels that write a sketch
all end with the same three arguments, and return (n_values, n_buckets, n_rows, shift, sample_bits):

index_buffer : int64 (capacity + 1,), overwritten.
out_values : T (3 * capacity,), out. Its first n_values are the buckets' minima, their maxima, and the sample.
out_counts : int64 (capacity,), out. Its first n_buckets are the buckets' row counts.

Several loops test 64 values into the bits of a word, which vectorizes, and then visit only the set bits.
"""

import numpy as np

from dasktree.model.sort_keys import float_to_key
from dasktree.utils.intrinsics import count_trailing_zeros
from dasktree.utils.jit import helper, kernel_for, signed, unsigned
from dasktree.utils.random import mix64
from dasktree.utils.typing import Array

_COMMON_DTYPES = (np.float32, np.float64, np.int64)
N_REPLICAS = 8
"""Zero and NaN each rotate through this many table slots, so that runs of them cause no store stalls."""
VECTOR_BATCH_SIZE = 256
"""The number of values whose table slots are computed together, in vector registers."""


@kernel_for(_COMMON_DTYPES, "sorted_values", "out_values")
def sketch_sorted_values(
    sorted_values: Array,
    shift: int,
    sample_bits: int,
    index_buffer: Array,
    out_values: Array,
    out_counts: Array,
) -> tuple[int, ...]:
    """Write a sketch of sorted values.

    sorted_values : T (n_rows,), in. Any NaNs come last, and are ignored.
    """
    n_rows = len(sorted_values)
    while n_rows and sorted_values[n_rows - 1] != sorted_values[n_rows - 1]:
        n_rows -= 1
    if not n_rows:
        return 0, 0, 0, shift, sample_bits
    values = sorted_values[:n_rows]
    return _write_sketch(
        values, values, out_counts[:0], values, shift, sample_bits, index_buffer, out_values, out_counts
    )


@kernel_for(_COMMON_DTYPES, "values", "value_buffer", "out_values")
def merge_sketches(
    values: Array,
    counts: Array,
    n_first_buckets: int,
    n_first_values: int,
    shift: int,
    sample_bits: int,
    value_buffer: Array,
    count_buffer: Array,
    index_buffer: Array,
    out_values: Array,
    out_counts: Array,
) -> tuple[int, ...]:
    """Write the merge of two concatenated sketches.

    values : T, in. The `n_first_values` values of the first sketch, followed by those of the second.
    counts : int64, in. The `n_first_buckets` bucket counts of the first, followed by those of the second.
    value_buffer, count_buffer : like `values` and `counts`, overwritten.
    """
    n_buckets = len(counts)
    n_second_buckets = n_buckets - n_first_buckets
    first, second = values[:n_first_values], values[n_first_values:]
    minima, maxima = value_buffer[:n_buckets], value_buffer[n_buckets : 2 * n_buckets]
    sample = value_buffer[2 * n_buckets :]
    _merge_sorted(first[2 * n_first_buckets :], second[2 * n_second_buckets :], sample, count_buffer[:0])
    _merge_sorted(first[:n_first_buckets], second[:n_second_buckets], minima, count_buffer)
    # `count_buffer` now holds each merged bucket's index in `counts`. Replace that with cumulative counts.
    n_rows, running_max = 0, minima[0]
    for index in range(n_buckets):
        bucket = count_buffer[index]
        # The offset from a bucket's index in `counts` to the position of its maximum in `values`.
        offset = (
            n_first_buckets
            if bucket < n_first_buckets
            else n_first_values + n_second_buckets - n_first_buckets
        )
        running_max = max(running_max, values[unsigned(bucket + offset)])
        n_rows += counts[unsigned(bucket)]
        maxima[index], count_buffer[index] = running_max, n_rows
    return _write_sketch(
        minima, maxima, count_buffer, sample, shift, sample_bits, index_buffer, out_values, out_counts
    )


@helper
def _merge_sorted(first: Array, second: Array, merged: Array, origins: Array) -> None:
    """Merge two sorted arrays, without a branch on the comparison.

    first, second : T, in.
    merged : T (len(first) + len(second),), out.
    origins : int64, out. Unless it is empty, it receives each value's index in the two inputs concatenated.
    """
    left = right = 0
    for index in range(len(merged)):
        if left < len(first) and right < len(second):
            left_value, right_value = first[unsigned(left)], second[unsigned(right)]
            merged[index], is_left = min(left_value, right_value), left_value <= right_value
        else:
            is_left = left < len(first)
            merged[index] = first[left] if is_left else second[right]
        if len(origins):
            origins[index] = left * is_left + (len(first) + right) * (1 - is_left)
        left, right = left + is_left, right + 1 - is_left


@helper
def _write_sketch(
    minima: Array,
    maxima: Array,
    cumulative_counts: Array,
    sample: Array,
    shift: int,
    sample_bits: int,
    index_buffer: Array,
    out_values: Array,
    out_counts: Array,
) -> tuple[int, ...]:
    """Write a sketch of sorted value ranges, coarsening them and thinning the sample until both fit.

    minima, maxima : T (n_ranges,), in. Both are sorted.
    cumulative_counts : int64 (n_ranges,), in; or empty if every range is one row.
    sample : T, in. The sorted candidates for the sample, which may repeat.
    """
    n_buckets, shift = _find_bucket_starts(minima, shift, index_buffer)
    index_buffer[n_buckets], n_rows = len(minima), 0
    for index in range(n_buckets):
        last = unsigned(index_buffer[index + 1] - 1)
        out_values[index], out_values[n_buckets + index] = minima[unsigned(index_buffer[index])], maxima[last]
        total = cumulative_counts[last] if len(cumulative_counts) else index_buffer[index + 1]
        out_counts[index], n_rows = total - n_rows, total
    n_sampled, sample_bits = _find_sample_indices(sample, sample_bits, index_buffer)
    for index in range(n_sampled):
        out_values[2 * n_buckets + index] = sample[unsigned(index_buffer[index])]
    return 2 * n_buckets + n_sampled, n_buckets, n_rows, shift, sample_bits


@kernel_for(_COMMON_DTYPES, "values", "sampled")
def select_sampled_values(values: Array, sample_bits: int, sampled: Array) -> int:
    """Copy the values that belong in the sample, and return their number.

    A repeat of the previously copied value is skipped, because most values of a column may be zeros.

    values : T (n_rows,), in. It is not empty, and need not be sorted.
    sampled : T (n_rows,), out.
    """
    n_sampled, previous = 0, values[0]
    for start in range(0, len(values), 64):
        group, mask = values[start : start + 64], unsigned(0)
        for index in range(len(group)):
            mask |= unsigned(_is_sampled(group[index], sample_bits)) << unsigned(index)
        while mask:
            sampled[unsigned(n_sampled)] = value = group[count_trailing_zeros(mask)]
            n_sampled += (value != previous) | (n_sampled == 0)
            previous, mask = value, mask & (mask - unsigned(1))
    return n_sampled


@kernel_for(_COMMON_DTYPES, "values", "dtype_limits", "bounds")
def count_buckets(
    values: Array, shift: int, dtype_limits: Array, slots: Array, bounds: Array, counts: Array
) -> int:
    """Count unsorted values in a direct-mapped table. Return the number of buckets, or 0 if two collide.

    A bucket's slot consists of its sign and its low bits, so a run of adjacent buckets never collides. Zero,
    whose key is far from those of small numbers, and NaN each have N_REPLICAS slots after the others. On
    success, the non-empty buckets are moved to the start of `bounds` and `counts`, unsorted and without NaN.

    values : T (n_rows,), in.
    dtype_limits : T (2,), in. The lowest and the highest value of T.
    slots : uint32 (VECTOR_BATCH_SIZE,), overwritten.
    bounds : T (2 * len(counts),), out. Each bucket's minimum and maximum, interleaved.
    counts : int64 (a power of two + 2 * N_REPLICAS,), out.
    """
    n_slots = len(counts) - 2 * N_REPLICAS
    counts[:] = 0
    for index in range(len(counts)):
        bounds[2 * index], bounds[2 * index + 1] = dtype_limits[1], dtype_limits[0]
    for start in range(0, len(values), VECTOR_BATCH_SIZE):
        group = values[start : start + VECTOR_BATCH_SIZE]
        for row in range(len(group)):
            key = float_to_key(np.float64(group[row]))
            key_slot = ((key >> (shift & 63)) & (n_slots // 2 - 1)) + (n_slots // 2) * (key < 0)
            zero_slot = n_slots + (row & (N_REPLICAS - 1))
            slots[row] = (
                zero_slot + N_REPLICAS if group[row] != group[row] else key_slot if key else zero_slot
            )
        for row in range(len(group)):
            value, slot = group[row], unsigned(slots[row])
            min_index, max_index = slot + slot, slot + slot + unsigned(1)
            bounds[min_index] = value if value < bounds[min_index] else bounds[min_index]
            bounds[max_index] = value if value > bounds[max_index] else bounds[max_index]
            counts[slot] += 1
    n_buckets = 0
    for index in range(n_slots + N_REPLICAS):
        if counts[index]:
            if _are_in_different_buckets(bounds[2 * index], bounds[2 * index + 1], shift):
                return 0
            bounds[2 * n_buckets], bounds[2 * n_buckets + 1] = bounds[2 * index], bounds[2 * index + 1]
            counts[n_buckets] = counts[index]
            n_buckets += 1
    return n_buckets


@helper
def _find_bucket_starts(values: Array, shift: int, starts: Array) -> tuple[int, int]:
    """Find the index at which each bucket starts, and return the number of buckets and the shift.

    The shift is raised until there are fewer buckets than entries of `starts`.

    values : T, in. It is sorted and not empty.
    starts : int64 (capacity + 1,), out.
    """
    starts[0] = 0
    n_buckets = 1
    while True:
        for start in range(1, len(values), 64):
            group, previous = values[start : _get_group_stop(values, start)], values[start - 1 :]
            mask = unsigned(0)
            for index in range(len(group)):
                is_new = _are_in_different_buckets(group[index], previous[index], shift)
                mask |= unsigned(is_new) << unsigned(index)
            n_buckets = _append_set_bits(mask, start, starts, n_buckets)
            if n_buckets == len(starts):
                break
        else:
            return n_buckets, shift
        n_buckets, shift = 1, _find_min_shift(values, shift + 1, len(starts))


@helper
def _find_min_shift(values: Array, shift: int, bucket_limit: int) -> int:
    """Return the lowest shift from `shift` up that gives the sorted values fewer than `bucket_limit` buckets.

    The binary search tries `shift` itself first, which usually suffices for a merge.
    """
    candidate, sufficient = shift, 63
    while shift < sufficient:
        n_buckets = 1
        for start in range(1, len(values), 64):
            group, previous = values[start : _get_group_stop(values, start)], values[start - 1 :]
            for index in range(len(group)):
                n_buckets += _are_in_different_buckets(group[index], previous[index], candidate)
            if n_buckets >= bucket_limit:
                break
        if n_buckets < bucket_limit:
            sufficient = candidate
        else:
            shift = candidate + 1
        candidate = (shift + sufficient) // 2
    return shift


@helper
def _get_group_stop(values: Array, start: int) -> int:
    """Return the end of the next 64 sorted values, or `start` to skip them if all equal the previous one."""
    stop = min(start + 64, len(values))
    return start if values[stop - 1] == values[start - 1] else stop


@helper
def _append_set_bits(mask: int, offset: int, indices: Array, n_indices: int) -> int:
    """Append `offset` plus the position of each set bit to `indices` until it is full. Return its size."""
    while mask and n_indices < len(indices):
        indices[unsigned(n_indices)] = offset + signed(count_trailing_zeros(mask))
        n_indices, mask = n_indices + 1, mask & (mask - unsigned(1))
    return n_indices


@helper
def _are_in_different_buckets(value: float, other: float, shift: int) -> bool:
    return (float_to_key(np.float64(value)) ^ float_to_key(np.float64(other))) >> (shift & 63) != 0


@helper
def _find_sample_indices(values: Array, sample_bits: int, indices: Array) -> tuple[int, int]:
    """Find the indices of the distinct sampled values, and return their number and `sample_bits`.

    `sample_bits` is raised until there are fewer sampled values than entries of `indices`.

    values : T, in. It is sorted.
    indices : int64 (capacity + 1,), out.
    """
    while True:
        indices[0] = 0
        n_sampled = signed(len(values) > 0 and _is_sampled(values[0], sample_bits))
        for start in range(1, len(values), 64):
            group, previous = values[start : _get_group_stop(values, start)], values[start - 1 :]
            mask = unsigned(0)
            for index in range(len(group)):
                is_new = group[index] != previous[index]
                mask |= unsigned(is_new & _is_sampled(group[index], sample_bits)) << unsigned(index)
            n_sampled = _append_set_bits(mask, start, indices, n_sampled)
            if n_sampled == len(indices):
                break
        else:
            return n_sampled, sample_bits
        sample_bits += 1


@helper
def _is_sampled(value: float, sample_bits: int) -> bool:
    """Return whether a value is in the sample. It is hashed as a float, so 7 and 7.0 are treated alike."""
    mask = (unsigned(1) << unsigned(sample_bits & 63)) - unsigned(1)
    return (sample_bits < 64) & (mix64(float_to_key(np.float64(value)) + 1) & mask == 0)
