"""Chi-square and F tests, vectorized over many tests.

All p-values are natural logarithms, because with a million rows most of them underflow to 0. The tail
probabilities use the series and continued fractions of the incomplete gamma and beta functions, evaluated
with the library's portable `exp` and `log`, so they have the same bits on every machine.
"""

from typing import NamedTuple

import numpy as np

from dasktree.engine import array_math
from dasktree.engine.scalar_math import exp, lgamma, log, log1p
from dasktree.stats.array_ops import take_per_row
from dasktree.utils.jit import helper, kernel
from dasktree.utils.typing import Array

_MAX_STATISTIC = 1e300
_MIN_DENOMINATOR = 1e-300
_CONVERGENCE_TOLERANCE = 1e-15
_MAX_TERMS = 100_000


class SignificanceResult(NamedTuple):
    """The results of many tests, as arrays of equal shape, typically (n_nodes, n_tests)."""

    statistic: Array
    dof: Array
    """The (numerator) degrees of freedom. It is 0 where no test was possible, as for a constant feature."""
    log_p: Array

    @property
    def neg_log_p(self) -> Array:
        """A score that increases with significance, and is -inf where no test was possible."""
        return np.where(self.dof > 0, -self.log_p, -np.inf)

    def reshape(self, *shape: int) -> SignificanceResult:
        return SignificanceResult(*(array.reshape(shape) for array in self))

    def take_per_node(self, test_indices: Array) -> SignificanceResult:
        """Select one test for each node."""
        return SignificanceResult(*(take_per_row(array, test_indices) for array in self))


def combine_feature_tests(n_features: int, *parts: tuple[Array, SignificanceResult]) -> SignificanceResult:
    """Assemble (n_nodes, n_features) results from (features, their results) pairs. Others are untested."""
    n_nodes = len(parts[0][1].dof)
    combined = np.zeros((3, n_nodes, n_features))
    for features, result in parts:
        combined[:, :, features] = result
    return SignificanceResult(*combined)


def run_chi_square_test(statistic: Array, dof: Array) -> SignificanceResult:
    """Compute the upper tail probabilities of chi-square statistics."""
    return _make_result(statistic, dof, np.full(statistic.shape, np.inf))


def run_f_test(between: Array, within: Array, n_groups: Array, weight: Array) -> SignificanceResult:
    """Run one-way ANOVA F tests, given the between-group and within-group sums of squares.

    `weight` is the total weight, which serves as the sample size.
    """
    is_testable = (weight > n_groups) & (between + within > 0)
    dof, residual_dof = (n_groups - 1) * is_testable, weight - n_groups
    with np.errstate(all="ignore"):
        return _make_result(between / dof / (within / residual_dof), dof, residual_dof)


def run_pearson_test(table_offsets: Array, counts: Array) -> SignificanceResult:
    """Run Pearson's chi-square test of independence on each of many contingency tables.

    Table i is `counts[:, table_offsets[i] : table_offsets[i + 1]]`, with shape (n_classes, n_groups). Empty
    classes and groups do not count toward the degrees of freedom.
    """
    statistic, dof = np.empty((2, len(table_offsets) - 1))
    buffer = np.empty(len(counts))
    _compute_pearson_statistics(table_offsets, np.ascontiguousarray(counts), buffer, statistic, dof)
    return run_chi_square_test(statistic, dof)


def apply_wilson_hilferty(tests: SignificanceResult) -> SignificanceResult:
    """Convert chi-square statistics to about equally significant ones with one degree of freedom.

    For v > 1 degrees of freedom, the Wilson-Hilferty approximation as used by Loh (2009) gives
    max(0, (7/9 + sqrt(v) * ((chi2 / v)^(1/3) - 1 + 2 / (9 v)))^3).
    """
    dof = np.maximum(tests.dof, 1)
    cube_root = array_math.exp(array_math.log(tests.statistic / dof) / 3)
    base = 7 / 9 + np.sqrt(dof) * (cube_root - 1 + 2 / (9 * dof))
    return run_chi_square_test(np.where(dof > 1, base * base * base, tests.statistic), tests.dof > 0)


def _make_result(statistic: Array, dof: Array, residual_dof: Array) -> SignificanceResult:
    """Clip the statistics and add their p-values. An infinite `residual_dof` denotes a chi-square test."""
    dof = np.maximum(dof, 0).astype(np.float64)
    statistic = np.where(dof > 0, np.clip(statistic, 0, _MAX_STATISTIC), 0.0)
    log_p = np.empty(dof.shape)
    residual_dof = residual_dof.astype(np.float64)
    _compute_log_p_values(statistic.flatten(), dof.flatten(), residual_dof.flatten(), log_p.reshape(-1))
    return SignificanceResult(statistic, dof, log_p)


@kernel
def _compute_pearson_statistics(
    table_offsets: Array, counts: Array, buffer: Array, statistic: Array, dof: Array
) -> None:
    """Compute Pearson's statistic for each table.

    table_offsets : int64 (n_tables + 1,), in.
    counts : float64 (n_classes, n_groups), in.
    buffer : float64 (n_classes,), overwritten.
    statistic, dof : float64 (n_tables,), out.
    """
    for table in range(len(statistic)):
        start, stop = table_offsets[table], table_offsets[table + 1]
        statistic[table], dof[table] = compute_pearson_statistic(counts, start, stop, buffer)


@helper
def compute_pearson_statistic(
    counts: Array, start: int, stop: int, class_totals: Array
) -> tuple[float, float]:
    """Return the sum of (observed - expected)^2 / expected in `counts[:, start:stop]`, and its dof.

    counts : float64 (n_classes, n_groups), in.
    class_totals : float64 (n_classes,), overwritten.
    """
    total, n_classes, n_groups, statistic = 0.0, 0, 0, 0.0
    for label in range(len(counts)):
        class_totals[label] = 0.0
        for group in range(start, stop):
            class_totals[label] += counts[label, group]
        total += class_totals[label]
        n_classes += class_totals[label] > 0.0
    for group in range(start, stop):
        group_fraction = 0.0
        for label in range(len(counts)):
            group_fraction += counts[label, group] / total
        n_groups += group_fraction > 0.0
        for label in range(len(counts)):
            expected = group_fraction * class_totals[label]
            if expected > 0.0:
                statistic += (counts[label, group] - expected) ** 2 / expected
    return statistic, float(max(n_groups - 1, 0) * max(n_classes - 1, 0))


@kernel
def _compute_log_p_values(statistic: Array, dof: Array, residual_dof: Array, log_p: Array) -> None:
    """Compute the log p-value of each F test, or chi-square test where `residual_dof` is infinite.

    statistic, dof, residual_dof : float64 (n_tests,), in.
    log_p : float64 (n_tests,), out.
    """
    for index in range(len(log_p)):
        if residual_dof[index] == np.inf:
            log_p[index] = compute_chi_square_log_p(statistic[index], dof[index])
        else:
            log_p[index] = compute_f_log_p(statistic[index], dof[index], residual_dof[index])


@helper
def compute_chi_square_log_p(statistic: float, dof: float) -> float:
    """Return log Q(dof / 2, statistic / 2), where Q is the regularized upper incomplete gamma function."""
    a, x = dof / 2, statistic / 2
    if not (a > 0.0 and x > 0.0):
        return 0.0
    if dof == 2.0:
        return -x
    log_prefactor = a * log(x) - x - lgamma(a)
    if x < max(a + 1, 4.0):
        # Up to about the mean, sum the series of the lower tail.
        term = series = 1 / a
        for n in range(1, _MAX_TERMS):
            term *= x / (a + n)
            series += term
            if term < _CONVERGENCE_TOLERANCE * series:
                break
        return log1p(-min(series * exp(log_prefactor), 1 - _CONVERGENCE_TOLERANCE))
    # Above it, evaluate the continued fraction of the upper tail.
    fraction = c = x + 1 - a
    d = 0.0
    for n in range(1, _MAX_TERMS):
        c, d = _apply_lentz_step(n * (a - n), x + 2 * n + 1 - a, c, d)
        fraction *= c * d
        if abs(c * d - 1) < _CONVERGENCE_TOLERANCE:
            break
    return log_prefactor - log(fraction)


@helper
def compute_f_log_p(statistic: float, dof: float, residual_dof: float) -> float:
    """Return the log upper tail probability of the F distribution.

    The probability is the regularized incomplete beta function I_x(a, b), with a = residual_dof / 2,
    b = dof / 2, x = 1 / (1 + odds) and odds = statistic * dof / residual_dof.
    """
    if not (dof > 0.0 and residual_dof > 0.0 and statistic > 0.0):
        return 0.0
    a, b = residual_dof / 2, dof / 2
    odds = min(statistic / residual_dof, _MAX_STATISTIC / dof) * dof
    log_powers = b * log(odds) - (a + b) * log1p(odds)
    log_prefactor = log_powers + lgamma(a + b) - lgamma(a) - lgamma(b)
    if odds / (1 + odds) > (b + 1) / (a + b + 2):
        return min(log_prefactor - log(a * _evaluate_beta_fraction(a, b, 1 / (1 + odds))), 0.0)
    # The continued fraction converges slowly here, so use I_x(a, b) = 1 - I_(1-x)(b, a).
    lower_tail = exp(log_prefactor) / (b * _evaluate_beta_fraction(b, a, odds / (1 + odds)))
    return log1p(-min(lower_tail, 1 - _CONVERGENCE_TOLERANCE))


@helper
def _evaluate_beta_fraction(a: float, b: float, x: float) -> float:
    """Return the continued fraction f for which I_x(a, b) = x^a (1 - x)^b / (a B(a, b) f)."""
    fraction, c, d = 1.0, 1.0, 0.0
    for n in range(1, _MAX_TERMS):
        m = n // 2
        coefficient = -(a + m) * (a + b + m) if n % 2 else m * (b - m)
        c, d = _apply_lentz_step(coefficient * x / ((a + n - 1) * (a + n)), 1.0, c, d)
        fraction *= c * d
        if n % 2 and abs(c * d - 1) < _CONVERGENCE_TOLERANCE:
            break
    return fraction


@helper
def _apply_lentz_step(numerator: float, denominator: float, c: float, d: float) -> tuple[float, float]:
    """Update C and D of the modified Lentz method for one term. The fraction is then multiplied by C * D."""
    c, d = denominator + numerator / c, denominator + numerator * d
    c = c if abs(c) > _MIN_DENOMINATOR else _MIN_DENOMINATOR
    d = d if abs(d) > _MIN_DENOMINATOR else _MIN_DENOMINATOR
    return c, 1 / d
