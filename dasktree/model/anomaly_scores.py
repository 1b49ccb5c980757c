"""Converting an isolation forest's mean path lengths to anomaly scores, identically on every CPU.

As in scikit-learn, the score of a row with mean depth d is -2 ** (-d / c(n)), where n is the number of rows
per tree and c is `get_average_path_length`. Lower scores are more anomalous.
"""

from bisect import bisect_left
from dataclasses import dataclass
from decimal import Context
from functools import cache, lru_cache

import numpy as np

from dasktree.model.sort_keys import floats_to_keys, keys_to_floats
from dasktree.model.tree import Tree
from dasktree.utils.typing import Array

_DECIMAL = Context(prec=40)  # Unlike libm, decimal arithmetic does not depend on the platform.
_TABLE_SIZE = 64
_TAYLOR_DEGREE = 6
_LN2 = 0.6931471805599453
_MAX_DEPTH = 1e6  # The upper limit of the search in `find_min_inlier_depth`.


@dataclass(frozen=True)
class AnomalyScoring:
    """How an isolation forest converts mean depths to scores, and scores to labels."""

    threshold: float
    """A row whose score is below this is an anomaly."""
    depth_scale: float
    """The normalizer c(n) of the mean depths. It is zero if each tree was trained on one row."""
    is_portable: bool = True
    """False for older models, whose threshold may equal a score that `numpy.exp2` computed."""

    def compute_scores(self, mean_depths: Array) -> Array:
        """Return `score_samples` for each mean depth."""
        if not self.depth_scale:
            return np.full(len(mean_depths), -0.5)
        exp2 = _exp2 if self.is_portable else np.exp2
        return -exp2(-mean_depths / self.depth_scale)

    def find_min_inlier_depth(self) -> float:
        """Return the smallest mean depth whose score reaches the threshold, by bisection over all floats.

        Exports compare depths rather than scores, because a score may equal the threshold exactly, and
        other runtimes round powers differently.
        """

        def compute_score(depth_key: int) -> float:
            return self.compute_scores(keys_to_floats(np.array([depth_key])))[0]

        # Consecutive sort keys enumerate the non-negative floats in ascending order.
        depth_keys = range(floats_to_keys(np.array([_MAX_DEPTH]))[0])
        min_key = bisect_left(depth_keys, self.threshold, key=compute_score)
        return float(keys_to_floats(np.array([min_key]))[0])


@lru_cache(2**12)
def get_average_path_length(row_count: int) -> float:
    """Return c(n) of Liu et al.: the mean depth of a row in a random binary tree of `row_count` rows."""
    if row_count <= 2:
        return max(row_count - 1.0, 0.0)
    return 2 * (float(_DECIMAL.ln(row_count - 1)) + np.euler_gamma) - 2 * (row_count - 1) / row_count


def compute_depth_scale(tree: Tree) -> float:
    """Return `AnomalyScoring.depth_scale` for the forest that contains `tree`."""
    return get_average_path_length(int(tree.n_samples[0]))


@cache
def _tabulate_powers() -> Array:
    """Return a (2, _TABLE_SIZE) array of each 2 ** (index / _TABLE_SIZE) and its rounding error."""
    powers = [_DECIMAL.power(2, _DECIMAL.divide(index, _TABLE_SIZE)) for index in range(_TABLE_SIZE)]
    errors = [_DECIMAL.subtract(power, _DECIMAL.create_decimal_from_float(float(power))) for power in powers]
    return np.array([powers, errors], np.float64)


def _exp2(exponents: Array) -> Array:
    """Return 2 ** exponents to within 0.52 units in the last place, as monotonicity requires."""
    # 2**exponents = 2**integer_part * 2**(table_index / _TABLE_SIZE) * exp(remainder).
    table_steps = np.rint(exponents * _TABLE_SIZE)
    remainder = (exponents - table_steps / _TABLE_SIZE) * _LN2
    integer_part, table_index = np.divmod(table_steps.astype(np.int64), _TABLE_SIZE)
    expm1 = np.zeros_like(remainder)
    for degree in range(_TAYLOR_DEGREE, 0, -1):
        expm1 = (1 + expm1) * remainder / degree
    power, error = _tabulate_powers()[:, table_index]
    return np.ldexp(power + (error + power * expm1), integer_part)
