"""Weighted quantiles of the residuals in each leaf, by radix selection on their float64 bits.

Sorting would need all residuals in one process. Instead, each pass builds a histogram of the residuals, and
the next pass subdivides the bucket that contains the quantile. The bit patterns of non-negative floats are
ordered like their values, so a bucket is a range of bit patterns. The first pass has four buckets per power
of two for each sign, and each later pass divides the selected bucket into 256.
"""

import math
from dataclasses import dataclass

import numpy as np

from dasktree.engine.block_state import IN_BAG, BlockState
from dasktree.engine.buffer_pool import BufferPool
from dasktree.engine.executor import Executor, SumQuery
from dasktree.engine.fixed_point import compute_safe_unit
from dasktree.model.sort_keys import MAX_KEY
from dasktree.utils.intrinsics import float_to_bits
from dasktree.utils.jit import kernel, unsigned
from dasktree.utils.typing import Array

N_PASSES_FOR_EXACT_RESULT = 8
"""The number of passes that determines every bit of a quantile."""
_N_MANTISSA_BITS = 52
_EXPONENT_BIAS = 1023
_FIRST_PASS_SHIFT = 50  # The number of low bits that the first pass ignores.
_BITS_PER_PASS = 8  # The number of bits that each later pass determines.
# The first pass covers 48 powers of two for each sign. Smaller residuals count as zero.
_BUCKETS_PER_SIGN = 4 * 48
_MAX_NODES_PER_PASS = 2**11
_NO_WEIGHTS = np.empty(0)


def compute_residual_quantiles(
    executor: Executor,
    node_ids: Array | None,
    quantile: float,
    max_exponent: int,
    n_passes: int,
    absolute: bool = False,
) -> Array:
    """Return each node's smallest residual at which the cumulative weight fraction reaches `quantile`.

    A residual is the target minus the raw prediction, or its magnitude if `absolute` is true. `node_ids`
    selects the in-bag rows of those nodes, and None all rows as one group. Magnitudes are capped at
    2 ** max_exponent. The result is truncated to the bits that `n_passes` determine. It is zero for a
    node without rows.
    """
    if node_ids is not None and len(node_ids) > _MAX_NODES_PER_PASS:
        batches = np.array_split(node_ids, math.ceil(len(node_ids) / _MAX_NODES_PER_PASS))
        return np.concatenate(
            [
                compute_residual_quantiles(executor, batch, quantile, max_exponent, n_passes, absolute)
                for batch in batches
            ]
        )
    metadata, n_nodes = executor.metadata, 1 if node_ids is None else len(node_ids)
    _, max_weight = metadata.weight_range or (1.0, 1.0)
    # Weights relative to the maximum are at most 2**0.
    weight_scale = 1 / compute_safe_unit(0, metadata.n_rows) / max_weight

    def count_residuals(windows: Array, shift: int, n_buckets: int) -> Array:
        shape = n_nodes, n_buckets
        return executor.run_query(
            _ResidualHistograms(node_ids, windows, shift, absolute, weight_scale, shape)
        )

    shift = _FIRST_PASS_SHIFT
    max_bits = (max_exponent + _EXPONENT_BIAS) << _N_MANTISSA_BITS
    min_bits = max(max_bits - (_BUCKETS_PER_SIGN << shift), 0)
    counts = count_residuals(np.tile([0, min_bits], (n_nodes, 1)), shift, 2 * _BUCKETS_PER_SIGN + 1)
    # The factor keeps rounding from increasing a rank that is exactly an integer.
    ranks = np.ceil(quantile * counts.sum(axis=1) * (1 - 2.0**-50)).astype(np.int64).clip(1)
    buckets, ranks = _select_buckets(counts, ranks)
    signs = np.sign(buckets - _BUCKETS_PER_SIGN) * counts.any(axis=1)
    magnitude_bits = min_bits + (np.abs(buckets - _BUCKETS_PER_SIGN) << shift)

    for _ in range(n_passes - 1):
        n_bits = min(_BITS_PER_PASS, shift)
        shift -= n_bits
        windows = np.stack([signs | 1, magnitude_bits], axis=1)
        counts = count_residuals(windows, shift, 2**n_bits + 1)[:, :-1]
        # The buckets ascend by magnitude, which is the descending order for negative residuals.
        buckets, ranks = _select_buckets(np.where(signs[:, None] < 0, counts[:, ::-1], counts), ranks)
        magnitude_bits += np.where(signs < 0, 2**n_bits - 1 - buckets, buckets) << shift
    return signs * magnitude_bits.view(np.float64)


def _select_buckets(counts: Array, ranks: Array) -> tuple[Array, Array]:
    """Return the bucket of `counts` that contains each node's 1-based rank, and the rank within it."""
    cumulative_counts, nodes = counts.cumsum(axis=1), np.arange(len(counts))
    buckets = (cumulative_counts < ranks[:, None]).sum(axis=1).clip(max=counts.shape[1] - 1)
    return buckets, ranks - (cumulative_counts[nodes, buckets] - counts[nodes, buckets])


@dataclass(frozen=True, eq=False)
class _ResidualHistograms(SumQuery):
    """A query for the (n_nodes, n_buckets) weights of the residuals in each bucket."""

    node_ids: Array | None
    """None stands for one group of all rows."""
    windows: Array
    """(n_nodes, 2): the sign and the lowest bit pattern of the residuals to count.

    A sign of 0 marks the first pass, which counts both signs.
    """
    shift: int
    """A bucket spans 2 ** shift bit patterns."""
    absolute: bool
    weight_scale: float
    """The factor that converts a sample weight to fixed point."""
    shape: tuple[int, ...]

    def accumulate(self, state: BlockState, buffers: BufferPool, accumulator: Array) -> None:
        block, residuals = state.block, buffers.get_array("residuals", (len(state),), np.float64)
        np.subtract(block.get_numeric_targets(slice(None)), state.raw_predictions.read()[0], out=residuals)
        if self.absolute:
            np.abs(residuals, out=residuals)
        if self.node_ids is None:
            ranges, row_indices = np.array([[0, len(state)]], np.uint32), np.empty(0, np.uint32)
        else:
            ranges, row_indices = state.node_ranges.read()[self.node_ids, IN_BAG], state.row_indices.read()[0]
        weights = _NO_WEIGHTS if block.weight is None else block.weight
        _count_residuals(
            ranges, row_indices, residuals, weights, self.weight_scale, self.windows, self.shift, accumulator
        )


@kernel
def _count_residuals(
    node_ranges: Array,
    row_indices: Array,
    residuals: Array,
    weights: Array,
    weight_scale: float,
    windows: Array,
    shift: int,
    counts: Array,
) -> None:
    """Add each row's fixed-point weight to the bucket of its residual.

    In the first pass, the middle bucket stands for zero. In later passes, the last bucket collects the
    residuals outside the window.

    node_ranges : uint32 (n_nodes, 2), in. Each node's start and stop in `row_indices`.
    row_indices : uint32, in. If it is empty, the ranges refer to the rows directly.
    residuals : float64 (n_rows,), in.
    weights : float64 (n_rows,), in. If it is empty, every row counts as 1.
    windows : int64 (n_nodes, 2), in. See `_ResidualHistograms`.
    counts : int64 (n_nodes, n_buckets), in and out.
    """
    for node in range(len(node_ranges)):
        node_counts, window_sign, min_bits = counts[node], windows[node, 0], windows[node, 1]
        for index in range(node_ranges[node, 0], node_ranges[node, 1]):
            row = unsigned(row_indices[index]) if len(row_indices) else unsigned(index)
            bits = float_to_bits(residuals[row])
            # MAX_KEY masks off the sign bit.
            magnitude, sign = ((bits & MAX_KEY) - min_bits) >> shift, bits >> 63 | 1
            if window_sign:
                last_bucket = unsigned(len(node_counts) - 1)
                # A negative magnitude wraps around, and so also lands in the last bucket.
                bucket = min(unsigned(magnitude), last_bucket) if sign == window_sign else last_bucket
            else:
                bucket = unsigned(_BUCKETS_PER_SIGN + sign * min(max(magnitude, 0), _BUCKETS_PER_SIGN))
            node_counts[bucket] += np.int64(weights[row] * weight_scale) + 1 if len(weights) else 1
