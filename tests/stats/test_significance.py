"""Tests of the chi-square and F log p-values against SciPy, or closed forms where SciPy underflows."""

import math

import numpy as np
import pytest
from scipy import integrate, special, stats

from dasktree.stats.array_ops import argmax_with_tolerance
from dasktree.stats.significance import (
    apply_wilson_hilferty,
    run_chi_square_test,
    run_f_test,
    run_pearson_test,
)

P_VALUES = np.array([1 - 1e-9, 0.99, 0.6, 0.4, 0.05, 1e-5, 1e-14])


def compute_chi_square_log_p(statistic, dof):
    statistic = np.atleast_1d(statistic).astype(float)
    return run_chi_square_test(statistic, np.full(statistic.shape, dof)).log_p


def compute_f_log_p(statistic, dof, residual_dof):
    """Run the F test on sums of squares that give this statistic and these degrees of freedom."""
    ones = np.ones(np.size(statistic))
    between, within = statistic * dof * ones, residual_dof * ones
    return run_f_test(
        between, within, n_groups=(dof + 1) * ones, weight=(dof + residual_dof + 1) * ones
    ).log_p


def integrate_log_tail(log_density, start):
    """Return the log of the tail integral, computed relative to the density at `start` to avoid underflow."""
    decay_length = start * 1e-4 / (log_density(start) - log_density(start * (1 + 1e-4)))

    def compute_relative_density(t):
        return math.exp(log_density(start + t * decay_length) - log_density(start))

    area, _ = integrate.quad(compute_relative_density, 0, 100, epsrel=1e-5)
    return log_density(start) + math.log(area * decay_length)


@pytest.mark.parametrize("dof", [1, 2, 3, 10, 57, 3000, 57_000])
def test_chi_square_p_values_match_scipy(dof):
    statistic = stats.chi2.isf([*P_VALUES, 1e-100, 1e-290], dof)
    expected = stats.chi2.logsf(statistic, dof)
    assert compute_chi_square_log_p(statistic, dof) == pytest.approx(expected, rel=1e-8)


@pytest.mark.parametrize("dof", [1, 2, 9, 3000])
@pytest.mark.parametrize("residual_dof", [1, 4, 150, 10**4, 10**7])
def test_f_p_values_match_scipy(dof, residual_dof):
    statistic = stats.f.isf(P_VALUES, dof, residual_dof)
    expected = stats.f.logsf(statistic, dof, residual_dof)
    assert compute_f_log_p(statistic, dof, residual_dof) == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("statistic", [999.0, 1001.0, 1e5, 1e7, 1e12])
def test_extreme_chi_square_tail_with_one_dof_matches_normal_tail(statistic):
    expected = math.log(2) + special.log_ndtr(-math.sqrt(statistic))
    assert compute_chi_square_log_p(statistic, 1) == pytest.approx(expected, rel=1e-13)


@pytest.mark.parametrize("dof", [2, 4, 20, 6000])
@pytest.mark.parametrize("statistic", [2e4, 1e7, 1e12])
def test_extreme_chi_square_tail_with_even_dof_matches_poisson_sum(statistic, dof):
    counts = np.arange(dof // 2)
    expected = (
        special.logsumexp(counts * math.log(statistic / 2) - special.gammaln(counts + 1)) - statistic / 2
    )
    assert compute_chi_square_log_p(statistic, dof) == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("dof", [1, 2, 9, 64])
@pytest.mark.parametrize("statistic", [1e4, 1e7, 1e15])
def test_extreme_f_tail_with_ten_million_rows_matches_numerical_integral(statistic, dof):
    expected = integrate_log_tail(stats.f(dof, 1e7).logpdf, statistic)
    assert compute_f_log_p(statistic, dof, 1e7) == pytest.approx(expected, rel=1e-9)


def test_f_test_with_zero_within_variance_has_finite_log_p():
    result = run_f_test(np.array([5.0, 0.0]), np.zeros(2), np.full(2, 3), np.full(2, 1e7))
    assert -np.inf < result.log_p[0] < -1e7
    assert (result.dof[1], result.log_p[1]) == (0, 0)


def test_pearson_test_ignores_empty_groups_and_classes():
    table = np.array([[5.0, 1, 9], [2, 8, 3], [4, 4, 1]])
    padded = np.insert(np.insert(table, 1, 0, axis=0), 2, 0, axis=1)
    actual, expected = run_pearson_test(np.array([0, 4, 4]), padded.T), stats.chi2_contingency(table)
    assert actual.statistic == pytest.approx([expected.statistic, 0])
    assert np.exp(actual.log_p) == pytest.approx([expected.pvalue, 1])
    assert actual.dof.tolist() == [4, 0]


def test_wilson_hilferty_approximately_preserves_p_value():
    dof = np.array([1, 3, 20])
    result = apply_wilson_hilferty(run_chi_square_test(stats.chi2.isf(0.01, dof), dof))
    assert np.exp(result.log_p) == pytest.approx(0.01, rel=0.1)


def test_argmax_returns_first_of_scores_that_differ_by_rounding_error():
    scores = np.array([[1.0, 1 + 1e-13, 0.5], [1.0, 1.001, 0.5], [-np.inf, -np.inf, -3.0]])
    assert argmax_with_tolerance(scores).tolist() == [0, 1, 2]
