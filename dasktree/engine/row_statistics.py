"""The statistics that each row adds to a histogram bin, and the fixed-point precision that they need.

Classification sums a weight per class, and regression sums the weight and the weighted target. Other
learners subclass `FloatStatistic`. The precision of a floating-point statistic is derived from a histogram
of its binary exponents, which takes one pass.

A packed word is an int64 that holds several fixed-point statistics of one row (see `fixed_point`).
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dasktree.data.metadata import DatasetMetadata
from dasktree.engine.block_state import BlockState
from dasktree.engine.buffer_pool import BufferPool
from dasktree.engine.executor import Executor, SumQuery
from dasktree.engine.fixed_point import (
    SUM,
    WEIGHT,
    Precision,
    draw_row_uniforms,
    encode_statistics,
    make_class_count_layout,
    make_class_weight_layout,
    make_exact_layout,
)
from dasktree.engine.histogram import HistogramQuery
from dasktree.engine.sampling import InitRoots
from dasktree.utils.intrinsics import float_to_bits
from dasktree.utils.jit import kernel, unsigned
from dasktree.utils.typing import Array

_CHUNK_ROWS = 2**14  # The statistics of this many rows fit in the L2 cache.
_MIN_CHUNK_ROWS = 2**8
_FLOAT64_EQUIVALENT_BITS = 56  # A float64 has 53 bits. The others absorb the rounding of many rows.
_MIN_SIGNIFICANT_BITS = 24  # Even the smallest value keeps this precision.
_N_EXPONENTS = 2048
_N_COUNTER_REPLICAS = 4  # Consecutive rows use different counters, which avoids store-to-load stalls.
_TYPICAL_SIGNIFICAND = 1.45  # About 1 / ln(2), the mean significand of log-uniform values.


@dataclass(frozen=True, eq=False)
class ClassCountStatistic:
    """Counts unweighted rows by class."""

    class_words: Array
    """int64 (n_classes,). The packed word that a row of each class adds."""
    n_roots: int = 1

    def write_packed(
        self, state: BlockState, seed: int, buffers: BufferPool, packed_statistics: Array
    ) -> None:
        _look_up_class_words(self.class_words, state.block.target, packed_statistics[0, 0])


@kernel
def _look_up_class_words(class_words: Array, labels: Array, words: Array) -> None:
    """Set int64 (n_rows,) `words` to `class_words[labels]`."""
    for row in range(len(labels)):
        words[row] = class_words[labels[row]]


class FloatStatistic(ABC):
    """The base class of row statistics that are computed as floats and then rounded to fixed point."""

    weighted: bool = True
    """Whether the values are multiplied by the sample weights."""

    @property
    def n_roots(self) -> int:
        return 1

    @abstractmethod
    def compute_values(self, state: BlockState, rows: slice, buffers: BufferPool, statistics: Array) -> None:
        """Write the unweighted WEIGHT and SUM of `rows` to `statistics[root, statistic, row]`."""

    def iterate_chunks(self, state: BlockState, buffers: BufferPool) -> Iterator[tuple[int, Array]]:
        """Yield each chunk's first row index and its weighted (n_roots, 3, n_rows) statistics.

        The array is overwritten by the next chunk.
        """
        block = state.block
        chunk_size = max(_CHUNK_ROWS // self.n_roots, _MIN_CHUNK_ROWS)
        for start in range(0, len(block), chunk_size):
            rows = slice(start, min(start + chunk_size, len(block)))
            shape = self.n_roots, SUM + 1, rows.stop - start
            statistics = buffers.get_array("row_statistics.values", shape, np.float64)
            self.compute_values(state, rows, buffers, statistics)
            if block.weight is not None and self.weighted:
                statistics[:, WEIGHT:] *= block.weight[rows]
            yield start, statistics

    def write_packed(
        self, state: BlockState, seed: int, buffers: BufferPool, packed_statistics: Array
    ) -> None:
        """Encode all rows, rounding stochastically if the layout is quantized, and else to nearest."""
        block = state.block
        max_chunk_size = min(_CHUNK_ROWS, len(block))
        offsets = buffers.get_array("row_statistics.rounding_offsets", (max_chunk_size,), np.float64)
        offsets.fill(0.5)
        for start, statistics in self.iterate_chunks(state, buffers):
            if state.layout.is_quantized:
                first_row = block.first_row + (0 if len(block.source_rows) else start)
                draw_row_uniforms(seed, first_row, block.source_rows[start:], offsets[: statistics.shape[2]])
            encode_statistics(state.layout.row_fields, statistics, offsets, start, packed_statistics)


class WeightStatistic(FloatStatistic):
    """Sums the sample weights."""

    def compute_values(self, state: BlockState, rows: slice, buffers: BufferPool, statistics: Array) -> None:
        statistics[0, WEIGHT:] = 1.0


class TargetStatistic(FloatStatistic):
    """Sums the sample weights and the weighted target."""

    def compute_values(self, state: BlockState, rows: slice, buffers: BufferPool, statistics: Array) -> None:
        statistics[0, WEIGHT], statistics[0, SUM] = 1.0, state.block.get_numeric_targets(rows)


@dataclass(frozen=True, eq=False)
class ExponentCountQuery(SumQuery):
    """Counts the values of each of `statistic_indices` by biased float64 exponent."""

    statistic: FloatStatistic
    statistic_indices: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.statistic_indices), _N_EXPONENTS, _N_COUNTER_REPLICAS

    def accumulate(self, state: BlockState, buffers: BufferPool, accumulator: Array) -> None:
        for _, statistics in self.statistic.iterate_chunks(state, buffers):
            for statistic_index, counts in zip(self.statistic_indices, accumulator, strict=True):
                _add_exponent_counts(statistics, statistic_index, counts)


@kernel
def _add_exponent_counts(statistics: Array, statistic_index: int, counts: Array) -> None:
    """Count the values of one statistic by exponent, over all roots.

    statistics : float64 (n_roots, n_statistics, n_rows), in.
    counts : int64 (_N_EXPONENTS, _N_COUNTER_REPLICAS), in and out.
    """
    for root in range(len(statistics)):
        values = statistics[root, statistic_index]
        for row in range(len(values)):
            exponent = float_to_bits(values[row]) >> 52 & (_N_EXPONENTS - 1)
            counts[unsigned(exponent), row & (_N_COUNTER_REPLICAS - 1)] += 1


class ExponentCounts(NamedTuple):
    """The distribution of the magnitudes of a statistic's nonzero values."""

    counts: Array
    """`counts[i]` is the number of magnitudes in [2**(i - 1022), 2**(i - 1021))."""

    def compute_precision(self, negligible_fraction: float = 0.0) -> Precision:
        """Return the precision at which all but `negligible_fraction` of the values are at least one unit."""
        cumulative_counts = self.counts.cumsum()
        n_values = cumulative_counts[-1]
        if not n_values:
            return Precision(0, 1)
        ranks = [negligible_fraction * n_values, n_values - 1]
        min_index, max_index = np.searchsorted(cumulative_counts, ranks, side="right")
        return Precision(int(max_index) - 1021, int(max_index - min_index) + 1)

    def estimate_power_sum(self, power: int) -> float:
        """Estimate the sum of `abs(value) ** power`, to within about 10%."""
        indices = np.flatnonzero(self.counts)
        exponents = (power * (indices - 1022)).clip(max=900)  # The limit keeps the sum finite.
        return math.fsum(self.counts[indices] * np.ldexp(_TYPICAL_SIGNIFICAND**power, exponents))


def count_exponents(
    executor: Executor, statistic: FloatStatistic, *statistic_indices: int
) -> list[ExponentCounts]:
    """Return the distribution of magnitudes for each of `statistic_indices`, in one pass."""
    counts = executor.run_query(ExponentCountQuery(statistic, statistic_indices)).sum(axis=2)
    if counts[:, -1].any():  # The largest biased exponent encodes infinity and NaN.
        raise ValueError(
            "Training diverged: a row's gradient, hessian or weighted target is infinite or NaN. For "
            "boosting, use a smaller learning_rate. Otherwise, rescale the target or the sample weights."
        )
    # Biased exponent 0 holds the zeros and the subnormal numbers, which are ignored.
    return [ExponentCounts(statistic_counts[1:]) for statistic_counts in counts]


def compute_range_precision(min_value: float, max_value: float) -> Precision:
    """Return the precision at which all values in a positive range are at least one unit."""
    significand, max_exponent = math.frexp(max_value)
    if significand == 0.5:  # max_value is a power of two, which Precision includes in its range.
        max_exponent -= 1
    return Precision(max_exponent, max_exponent - math.frexp(min_value)[1] + 1)


def _extend_to_float64(precision: Precision) -> Precision:
    """Add enough bits to make fixed-point sums as accurate as float64 sums."""
    n_bits = max(precision.n_bits + _MIN_SIGNIFICANT_BITS, _FLOAT64_EQUIVALENT_BITS)
    return Precision(precision.max_exponent, n_bits)


def _compute_weight_precision(metadata: DatasetMetadata, with_replacement: bool) -> Precision | None:
    """Return the precision of the WEIGHT statistic, or None if the row count can serve as the weight."""
    if metadata.weight_range is None:
        return compute_range_precision(1.0, 1.0) if with_replacement else None
    return _extend_to_float64(compute_range_precision(*metadata.weight_range))


def make_classification_init(
    metadata: DatasetMetadata, class_weights: Array, with_replacement: bool = False
) -> InitRoots:
    """Return the root initializer that sums the weight of each class.

    `with_replacement` allows bootstrap sampling, in which a row that is drawn several times has its weight
    multiplied but still counts as one row.
    """
    if precision := _compute_weight_precision(metadata, with_replacement):
        layout = make_class_weight_layout(metadata.n_rows, precision, class_weights)
        return InitRoots(WeightStatistic(), layout)
    layout, class_words = make_class_count_layout(metadata.n_rows, class_weights)
    return InitRoots(ClassCountStatistic(class_words), layout)


def make_regression_init(executor: Executor, with_replacement: bool = False) -> InitRoots:
    """Return the root initializer that sums the weight and the weighted target. This takes one pass.

    `with_replacement` has the same meaning as in `make_classification_init`.
    """
    metadata, statistic = executor.metadata, TargetStatistic()
    (target_exponents,) = count_exponents(executor, statistic, SUM)
    precisions = {SUM: _extend_to_float64(target_exponents.compute_precision())}
    if precision := _compute_weight_precision(metadata, with_replacement):
        precisions[WEIGHT] = precision
    return InitRoots(statistic, make_exact_layout(metadata.n_rows, precisions))


def compute_root_sums(executor: Executor, root_init: InitRoots) -> Array:
    """Apply `root_init`, and return the (n_statistics,) sums of the first root."""
    executor.apply_update(root_init)
    # Every feature's histogram has the same total, so only that of the first feature is built.
    root, n_bins = np.zeros(1, np.int64), int(executor.metadata.n_bins[0])
    query = HistogramQuery(root, root, root_init.layout.n_channels, first_feature=0, n_bins=n_bins)
    return root_init.layout.decode_node_sums(executor.run_query(query))[0]
