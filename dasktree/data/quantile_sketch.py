"""An exactly mergeable quantile sketch of an ordered column, and equal-frequency bins computed from it.

The sketch has two parts. Each is as fine as the capacity allows, and depends only on the multiset of values,
never on their order or batching. So the bin edges are the same for any partitioning.

- Buckets count the values whose float64 sort keys are equal except in the last `shift` bits. That scale is
  logarithmic, so heavy tails take few buckets.
- The sample holds the distinct values whose hash ends in `sample_bits` zero bits. If a column has few
  distinct values, that is all of them. The sample resolves a dense cluster of values inside one bucket.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import numpy as np

from dasktree.data.quantile_sketch_kernels import (
    N_REPLICAS,
    VECTOR_BATCH_SIZE,
    count_buckets,
    merge_sketches,
    select_sampled_values,
    sketch_sorted_values,
)
from dasktree.model.column_types import ColumnType
from dasktree.model.sort_keys import floats_to_keys, integers_to_keys
from dasktree.utils.arrays import allocate_temporary, as_read_only
from dasktree.utils.jit import kernel
from dasktree.utils.typing import Array

_MIN_COUNTED_VALUES_PER_BUCKET = 32
"""From this many times the capacity, counting a batch in a direct-mapped table is faster than sorting it."""
_TABLE_SLOTS_PER_BUCKET = 16
_MIN_PRESAMPLE_BITS = 2  # With fewer, the sample has too many of the values to be cheap to sort.


@dataclass(frozen=True, eq=False)
class QuantileSketch:
    """An immutable sketch with at most `capacity` buckets, and at most `capacity` sampled values.

    Its methods make few NumPy and kernel calls, because with thousands of columns, threads would otherwise
    wait for the GIL after each.
    """

    capacity: int
    values: Array = field(default_factory=partial(np.empty, 0, np.int64))
    """The concatenation of `bucket_min`, `bucket_max` and `sample`, in the column's dtype. Each is sorted."""
    bucket_counts: Array = field(default_factory=partial(np.empty, 0, np.int64))
    """The number of rows in each bucket, in the smallest signed dtype that holds their total."""
    shift: int = 0
    sample_bits: int = 0

    @property
    def bucket_min(self) -> Array:
        return self.values[: len(self.bucket_counts)]

    @property
    def bucket_max(self) -> Array:
        return self.values[len(self.bucket_counts) : 2 * len(self.bucket_counts)]

    @property
    def sample(self) -> Array:
        return self.values[2 * len(self.bucket_counts) :]

    @property
    def distinct_values(self) -> Array | None:
        """All distinct values, or None if there are too many for the sample."""
        return self.sample if self.sample_bits == 0 else None

    def add_values(self, values: Array) -> Self:
        """Return a sketch that also covers `values`. NaN is ignored."""
        sketch = None
        if len(values) >= _MIN_COUNTED_VALUES_PER_BUCKET * self.capacity:
            sketch = self._sketch_by_counting(as_read_only(values))
        return self.merge(sketch or self._sketch_by_sorting(values, self.sample_bits))

    def add_counts(self, values: Array, counts: Array) -> Self:
        """Return a sketch that also covers `counts[i]` rows of each `values[i]`.

        `values` are increasing, at most `capacity` in number, and distinct as float64.
        """
        values, counts = values[counts > 0], counts[counts > 0]
        return self.merge(type(self)(self.capacity, np.tile(values, 3), _narrow_counts(counts, counts.sum())))

    def _sketch_by_sorting(self, values: Array, sample_bits: int) -> Self:
        """Return a sketch of `values` alone, with at least this sketch's shift and `sample_bits`."""
        sorted_values = allocate_temporary(len(values), values.dtype)
        sorted_values[:] = values
        sorted_values.sort()
        return self._build_with_kernel(sketch_sorted_values, sorted_values, self.shift, sample_bits)

    def _sketch_presample(self, values: Array) -> Self | None:
        """Return a sketch of a presample: a subset of `values`, selected by hash, that contains their sample.

        Return None if the presample would be a large fraction of the values.
        """
        is_first_batch = not len(self.bucket_counts)
        # The first batch must guess `sample_bits`. If the sample then overflows, the guess was not too high.
        sample_bits = (len(values) // self.capacity).bit_length() - 2 if is_first_batch else self.sample_bits
        buffer = allocate_temporary(len(values), values.dtype)
        while sample_bits >= _MIN_PRESAMPLE_BITS:
            n_sampled = select_sampled_values(values, sample_bits, buffer)
            sketch = self._sketch_by_sorting(buffer[:n_sampled], sample_bits)
            if sketch.sample_bits > sample_bits or not is_first_batch:
                return sketch
            sample_bits -= (self.capacity // max(len(sketch.sample), 1)).bit_length()
        return None

    def _sketch_by_counting(self, values: Array) -> Self | None:
        """Return a sketch of `values` alone without sorting them, or None if this fast path fails.

        The values are counted in a direct-mapped table of buckets, with the shift that the presample needs.
        """
        presample = self._sketch_presample(values)
        if presample is None:
            return None
        n_bucket_slots = 1 << ((_TABLE_SLOTS_PER_BUCKET * self.capacity).bit_length() - 1)
        n_slots = n_bucket_slots + 2 * N_REPLICAS
        bounds, counts = allocate_temporary(2 * n_slots, values.dtype), allocate_temporary(n_slots, np.int64)
        dtype_limits, slot_buffer = _get_dtype_limits(values.dtype), np.empty(VECTOR_BATCH_SIZE, np.uint32)
        n_buckets = count_buckets(values, presample.shift, dtype_limits, slot_buffer, bounds, counts)
        if not n_buckets:
            return None
        order = bounds[: 2 * n_buckets : 2].argsort()
        sketch_values = np.concatenate([bounds[::2][order], bounds[1::2][order], presample.sample])
        # Merging with an empty second sketch raises the shift to the one that all the values need.
        return self._merge_concatenated(
            sketch_values,
            counts[order],
            n_buckets,
            len(sketch_values),
            presample.shift,
            presample.sample_bits,
        )

    def merge(self, other: Self) -> Self:
        """Return a sketch of the values of both."""
        if not len(self.bucket_counts) or not len(other.bucket_counts):
            return other if len(other.bucket_counts) else self
        dtype = np.result_type(self.values, other.values)
        are_integers = self.values.dtype.kind != "f" and other.values.dtype.kind != "f"
        if are_integers and dtype.kind == "f" and min(self.bucket_min[0], other.bucket_min[0]) >= 0:
            dtype = np.dtype(np.uint64)  # NumPy promotes int64 and uint64 to float64, which would round.
        return self._merge_concatenated(
            np.concatenate([self.values, other.values], dtype=dtype, casting="unsafe"),
            np.concatenate([self.bucket_counts, other.bucket_counts], dtype=np.int64),
            len(self.bucket_counts),
            len(self.values),
            max(self.shift, other.shift),
            max(self.sample_bits, other.sample_bits),
        )

    def _merge_concatenated(
        self,
        values: Array,
        counts: Array,
        n_first_buckets: int,
        n_first_values: int,
        shift: int,
        sample_bits: int,
    ) -> Self:
        """Merge two sketches whose `values` and bucket `counts` have been concatenated."""
        buffers = np.empty_like(values), np.empty_like(counts)
        return self._build_with_kernel(
            merge_sketches, values, counts, n_first_buckets, n_first_values, shift, sample_bits, *buffers
        )

    def _build_with_kernel(
        self, write_sketch: Callable[..., tuple[int, ...]], values: Array, *args: Any
    ) -> Self:
        """Call a kernel that writes a sketch into buffers, and return that sketch.

        Only the used part of each buffer is kept, which matters for a dataset with thousands of columns.
        """
        out_values, out_counts = np.empty(3 * self.capacity, values.dtype), np.empty(self.capacity, np.int64)
        index_buffer = np.empty(self.capacity + 1, np.int64)
        n_values, n_buckets, n_rows, shift, sample_bits = write_sketch(
            values, *args, index_buffer, out_values, out_counts
        )
        counts = _narrow_counts(out_counts[:n_buckets], n_rows)
        return type(self)(self.capacity, out_values[:n_values].copy(), counts, shift, sample_bits)

    def compute_bins(self, max_bins: int, column_type: ColumnType) -> tuple[Array, Array]:
        """Return the lowest and highest sort key of each of at most `max_bins` bins of similar row counts.

        If there are at most `max_bins` distinct values, each gets a separate bin.
        """
        keys = (
            floats_to_keys(self.values)
            if column_type.is_float
            else integers_to_keys(self.values, column_type)
        )
        key_sketch = replace(self, values=keys)
        if self.sample_bits == 0 and len(self.sample) <= max_bins:
            return key_sketch.sample, key_sketch.sample
        return _compute_equal_frequency_bins(key_sketch, max_bins)


def _narrow_counts(counts: Array, total: int) -> Array:
    """Return a copy of `counts` in the smallest signed dtype that holds `total`."""
    return counts.astype(np.min_scalar_type(-total - 1))


def _get_dtype_limits(dtype: np.dtype[Any]) -> Array:
    if dtype.kind == "f":
        return np.array([-np.inf, np.inf], dtype)
    return np.array([np.iinfo(dtype).min, np.iinfo(dtype).max], dtype)


def _compute_equal_frequency_bins(sketch: QuantileSketch, max_bins: int) -> tuple[Array, Array]:
    """Return each bin's lowest and highest key, from a sketch whose values are sort keys.

    Buckets that hold over half a bin's rows are subdivided into intervals, and then adjacent intervals are
    grouped into bins.
    """
    counts = sketch.bucket_counts.astype(np.int64)
    n_rows, max_intervals = counts.sum(), len(counts) + len(sketch.sample)
    (interval_min, interval_max), sizes = np.empty((2, max_intervals), np.int64), np.empty(max_intervals)
    max_count = n_rows / (2 * max_bins)
    n_intervals = _subdivide_buckets(
        sketch.bucket_min,
        sketch.bucket_max,
        counts,
        sketch.sample,
        max_count,
        interval_min,
        interval_max,
        sizes,
    )
    interval_min, interval_max = interval_min[:n_intervals], interval_max[:n_intervals]
    sizes = sizes[:n_intervals]
    if n_intervals <= max_bins:
        return interval_min, interval_max
    # An interval cannot be divided, so each large one fills one bin, and the others share the remaining bins.
    # `large_totals[k]` is the size of the k largest, and the minimum over k is an ordinary bin's size.
    large_totals = np.concatenate([[0], np.cumsum(np.sort(sizes)[:-max_bins:-1])])
    bin_size = ((n_rows - large_totals) / (max_bins - np.arange(max_bins))).min()
    bin_starts = np.empty(max_bins, np.int64)
    n_bins = _group_intervals(np.minimum(sizes, bin_size), bin_size, bin_starts)
    bin_starts = bin_starts[:n_bins]
    return interval_min[bin_starts], interval_max[np.append(bin_starts[1:], n_intervals) - 1]


@kernel
def _subdivide_buckets(
    bucket_min: Array,
    bucket_max: Array,
    bucket_counts: Array,
    sample: Array,
    max_count: float,
    interval_min: Array,
    interval_max: Array,
    interval_sizes: Array,
) -> int:
    """Split each bucket of over `max_count` rows after its sampled keys, and return the number of intervals.

    A bucket's rows are attributed equally to its intervals. Any other bucket becomes one interval.

    bucket_min, bucket_max, bucket_counts : int64 (n_buckets,), in.
    sample : int64 (n_sampled,), in. Sorted keys.
    interval_min, interval_max : int64 (n_buckets + n_sampled,), out.
    interval_sizes : float64 (n_buckets + n_sampled,), out. Estimated row counts.
    """
    n_intervals = index = 0
    for bucket in range(len(bucket_counts)):
        first_interval, start = n_intervals, bucket_min[bucket]
        while (
            bucket_counts[bucket] > max_count and index < len(sample) and sample[index] < bucket_max[bucket]
        ):
            if sample[index] >= start:
                interval_min[n_intervals], interval_max[n_intervals] = start, sample[index]
                n_intervals, start = n_intervals + 1, sample[index] + 1
            index += 1
        interval_min[n_intervals], interval_max[n_intervals] = start, bucket_max[bucket]
        n_intervals += 1
        interval_sizes[first_interval:n_intervals] = bucket_counts[bucket] / (n_intervals - first_interval)
    return n_intervals


@kernel
def _group_intervals(sizes: Array, bin_size: float, bin_starts: Array) -> int:
    """Greedily group adjacent intervals into bins of similar size, and return the number of bins.

    An interval of the full `bin_size` gets a separate bin, unless the later bins would grow by half.

    sizes : float64 (n_intervals,), in. Row counts of at most `bin_size`.
    bin_starts : int64 (max_bins,), out. The first interval of each bin.
    """
    remaining_size = bin_size * len(bin_starts)
    bin_starts[0] = 0
    n_bins, current_size = 1, sizes[0]
    for index in range(1, len(sizes)):
        target_size = remaining_size / (len(bin_starts) - n_bins + 1)
        borders_full_interval = (
            max(sizes[index], sizes[index - 1]) == bin_size and target_size < 1.5 * bin_size
        )
        if n_bins < len(bin_starts) and (
            current_size + sizes[index] / 2 > target_size or borders_full_interval
        ):
            bin_starts[n_bins] = index
            n_bins += 1
            remaining_size -= current_size
            current_size = 0.0
        current_size += sizes[index]
    return n_bins
