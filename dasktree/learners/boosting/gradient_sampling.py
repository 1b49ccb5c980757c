"""Gradient-based row sampling: minimal variance sampling (Ibragimov and Gusev 2019).

A row's score is sqrt(g**2 + regularization * h**2), from its gradients g and hessians h. It is kept with a
probability in proportion to its score, up to 1, and its weight is divided by that probability. The sums of
gradients and hessians therefore remain unbiased, with less variance than a uniform sample's.

The constant of proportionality is solved from exact counts of the scores of a small, fixed calibration
sample. So it is the same for any partitioning, and needs no pass over all rows.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from dasktree.engine.block_state import BlockState
from dasktree.engine.buffer_pool import BufferPool
from dasktree.engine.executor import Executor, SumQuery
from dasktree.engine.fixed_point import SUM, WEIGHT
from dasktree.engine.row_statistics import FloatStatistic, count_exponents
from dasktree.engine.sampling import RowSample, list_drawn_rows
from dasktree.utils.jit import kernel
from dasktree.utils.typing import Array

MIN_RELATIVE_PROBABILITY = 1 / 16
"""No row is less likely to be kept than this multiple of the sampled fraction, which bounds the weights."""
_HESSIAN_TERM = 0.3  # The mean of sqrt(regularization) * h, relative to the mean of abs(g).
# Scores are relative to the mean of abs(g). They are clipped to this range, and counted in buckets that have
# equal bits apart from the lowest _BUCKET_SHIFT, so that a bucket is at most 1.6% wide.
_MIN_SCORE, _MAX_SCORE = 2.0**-20, 2.0**12
_BUCKET_SHIFT = 46
_FIRST_BUCKET, _LAST_BUCKET = (np.array([_MIN_SCORE, _MAX_SCORE]).view(np.int64) >> _BUCKET_SHIFT).tolist()
_N_BISECTIONS = 16


@dataclass(frozen=True, eq=False)
class GradientSelector:
    """A `RowSelector` that keeps a row with probability `score / threshold`, within limits."""

    gradients: FloatStatistic
    gradient_scale: float
    hessian_scale: float
    """The score is the Euclidean norm of the gradients and the hessians, each times its scale."""
    seed: int
    validation_sample: RowSample
    """The rows that are never kept."""
    min_probability: float
    threshold: float = 1.0

    def compute_scores(self, statistics: Array, buffers: BufferPool) -> Array:
        scores = buffers.get_array("gradient_sampling.scores", statistics.shape[2:], np.float64)
        _compute_scores(statistics, self.gradient_scale, self.hessian_scale, scores)
        return scores

    def select_rows(self, state: BlockState, buffers: BufferPool) -> tuple[Array, Array]:
        rows = buffers.get_array("gradient_sampling.rows", (len(state),))
        factors = buffers.get_array("gradient_sampling.factors", (len(state),), np.float64)
        first_row, n_kept = state.block.first_row, 0
        for start, statistics in self.gradients.iterate_chunks(state, buffers):
            probabilities = self.compute_scores(statistics, buffers)
            _convert_to_probabilities(1 / self.threshold, self.min_probability, probabilities)
            kept = rows[n_kept : n_kept + len(probabilities)]
            n_drawn = list_drawn_rows(
                probabilities, self.seed, *self.validation_sample, first_row + start, kept
            )
            kept = kept[:n_drawn]
            np.divide(1.0, probabilities.take(kept), out=factors[n_kept : n_kept + n_drawn])
            kept += start
            n_kept += n_drawn
        return rows[:n_kept], factors[:n_kept]


def make_gradient_selector(
    calibration_rows: Executor, gradients: FloatStatistic, sample: RowSample, validation_sample: RowSample
) -> GradientSelector:
    """Return the selector that keeps `sample.probability` of `calibration_rows`, in two passes."""
    gradient_exponents, hessian_exponents = count_exponents(calibration_rows, gradients, SUM, WEIGHT)
    n_values = max(int(hessian_exponents.counts.sum()), 1)

    def invert_mean(total: float) -> float:
        return min(n_values / total, 1e300) if total else 0.0

    selector = GradientSelector(
        gradients,
        gradient_scale=invert_mean(gradient_exponents.estimate_power_sum(1)),
        hessian_scale=_HESSIAN_TERM * invert_mean(hessian_exponents.estimate_power_sum(1)),
        seed=sample.seed,
        validation_sample=validation_sample,
        min_probability=MIN_RELATIVE_PROBABILITY * sample.probability,
    )
    counts = calibration_rows.run_query(_ScoreCountQuery(selector))
    return replace(selector, threshold=_solve_threshold(counts, sample.probability, selector.min_probability))


def _solve_threshold(bucket_counts: Array, fraction: float, min_probability: float) -> float:
    """Return the threshold at which the mean probability of the counted scores is `fraction`."""
    buckets = np.flatnonzero(bucket_counts)
    counts, midpoint_bits = bucket_counts[buckets], 1 << _BUCKET_SHIFT - 1
    scores = ((buckets + _FIRST_BUCKET) << _BUCKET_SHIFT | midpoint_bits).view(np.float64)
    n_expected, low, high = fraction * int(counts.sum()), _MIN_SCORE, _MAX_SCORE / fraction
    for _ in range(_N_BISECTIONS):
        middle = math.sqrt(low * high)
        # A cumulative sum has a fixed order of addition, and so the same result on every CPU.
        n_kept = np.cumulative_sum(counts * (scores / middle).clip(min_probability, 1), include_initial=True)
        low, high = (middle, high) if n_kept[-1] > n_expected else (low, middle)
    return high


@dataclass(frozen=True, eq=False)
class _ScoreCountQuery(SumQuery):
    """Counts the rows by the bucket of their score."""

    selector: GradientSelector
    shape = (_LAST_BUCKET - _FIRST_BUCKET + 1,)

    def accumulate(self, state: BlockState, buffers: BufferPool, accumulator: Array) -> None:
        for _, statistics in self.selector.gradients.iterate_chunks(state, buffers):
            buckets = self.selector.compute_scores(statistics, buffers).view(np.int64) >> _BUCKET_SHIFT
            accumulator += np.bincount(buckets - _FIRST_BUCKET, minlength=len(accumulator))


@kernel
def _compute_scores(statistics: Array, gradient_scale: float, hessian_scale: float, scores: Array) -> None:
    """Compute each row's clipped score over all outputs. A NaN becomes _MAX_SCORE, so its row is kept.

    statistics : float64 (n_outputs, SUM + 1, n_rows), in.
    scores : float64 (n_rows,), out.
    """
    for output in range(len(statistics)):
        gradients, hessians = statistics[output, SUM], statistics[output, WEIGHT]
        for row in range(len(scores)):
            gradient, hessian = gradients[row] * gradient_scale, hessians[row] * hessian_scale
            scores[row] = (scores[row] if output else 0.0) + (gradient * gradient + hessian * hessian)
    for row in range(len(scores)):
        score = np.sqrt(scores[row])
        scores[row] = max(score if score < _MAX_SCORE else _MAX_SCORE, _MIN_SCORE)


@kernel
def _convert_to_probabilities(scale: float, min_probability: float, scores: Array) -> None:
    """Multiply float64 (n_rows,) `scores` by `scale`, and clip them to [min_probability, 1]."""
    for row in range(len(scores)):
        scores[row] = min(max(scores[row] * scale, min_probability), 1.0)
