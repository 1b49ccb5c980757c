"""Fixed-point sums never overflow, and are as accurate as float64 sums at any scale of the inputs."""

import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dasktree import (
    Dataset,
    DecisionTreeClassifier,
    DecisionTreeRegressor,
    GradientBoostingClassifier,
    GradientBoostingRegressor,
)
from dasktree.dataset.dataset import get_binned_data
from dasktree.engine.fixed_point import (
    COUNT,
    SUM,
    WEIGHT,
    Precision,
    compute_safe_unit,
    encode_statistics,
    make_exact_layout,
    make_fastest_layout,
    make_label_layout,
)
from dasktree.engine.local_executor import LocalExecutor

N_GROUPS = 8
ONE_ROW_PER_GROUP = np.arange(N_GROUPS)[:, None]
SCALE_CASES = ["offset", "tiny", "outliers", "weights"]
ROW_COUNTS = [800, 150_000]  # Only the larger dataset can use a quantized layout.
UNREGULARIZED_BOOSTING = {
    "n_estimators": 30,
    "learning_rate": 0.5,
    "max_depth": 7,
    "l2_regularization": 0,
    "min_child_weight": 0,
}


def make_grouped_data(case, n_rows):
    """Return each row's group, a target that depends on the group, and sample weights or None."""
    rng = np.random.default_rng(0)
    groups = rng.integers(0, N_GROUPS, n_rows)
    y, weights = groups + 1 + rng.normal(0, 0.1, n_rows), None
    if case == "offset":
        y += 1e10
    elif case == "tiny":
        y *= 1e-6
    elif case == "outliers":
        y[np.flatnonzero(groups == 7)[:3]] *= 1e6
    else:
        weights = 10.0 ** (np.linspace(-6, 5, N_GROUPS)[groups] + rng.random(n_rows))
    return groups, y, weights


def compute_group_means(groups, y, weights):
    weights = np.ones(len(y)) if weights is None else weights
    masks = [groups == group for group in range(N_GROUPS)]
    return np.array([math.fsum((weights * y)[mask]) / math.fsum(weights[mask]) for mask in masks])


@pytest.mark.parametrize("n_rows", ROW_COUNTS)
@pytest.mark.parametrize("case", SCALE_CASES)
def test_tree_leaves_equal_the_group_means(case, n_rows):
    groups, y, weights = make_grouped_data(case, n_rows)
    tree = DecisionTreeRegressor().fit(groups[:, None], y, weights)
    expected = compute_group_means(groups, y, weights)
    rtol = 1e-15 if case == "offset" else 1e-9
    np.testing.assert_allclose(tree.predict(ONE_ROW_PER_GROUP), expected, rtol=rtol)


@pytest.mark.parametrize("n_rows", ROW_COUNTS)
@pytest.mark.parametrize("case", SCALE_CASES)
def test_boosting_converges_to_the_group_means(case, n_rows):
    groups, y, weights = make_grouped_data(case, n_rows)
    model = GradientBoostingRegressor(**UNREGULARIZED_BOOSTING).fit(groups[:, None], y, weights)
    means = compute_group_means(groups, y, weights)
    # Each round halves the residual, so this much remains even in exact arithmetic.
    residuals = 0.5**30 * (means - np.average(y, weights=weights))
    rtol = 1e-15 if case == "offset" else 1e-5
    np.testing.assert_allclose(model.predict(ONE_ROW_PER_GROUP), means - residuals, rtol=rtol)


@pytest.mark.parametrize("n_rows", ROW_COUNTS)
def test_class_probabilities_are_accurate_for_tiny_weights(n_rows):
    groups, y, weights = make_grouped_data("weights", n_rows)
    is_positive = y > groups + 0.95 + groups / 70
    expected = compute_group_means(groups, is_positive, weights)
    booster = GradientBoostingClassifier(**UNREGULARIZED_BOOSTING)
    for model, rtol in ((DecisionTreeClassifier(), 1e-9), (booster, 1e-5)):
        model.fit(groups[:, None], is_positive, weights)
        np.testing.assert_allclose(model.predict_proba(ONE_ROW_PER_GROUP)[:, 1], expected, rtol=rtol)


@given(st.integers(0, 2**32), st.integers(1, 40), st.integers(1, 100), st.integers(-300, 300))
def test_exact_layout_does_not_overflow(seed, log2_rows, n_bits, max_exponent):
    """Decode the sum of `n_rows` copies of one row, whose values may be the extremes of the range."""
    rng, n_rows = np.random.default_rng(seed), 2**log2_rows - 1
    precision = Precision(max_exponent, n_bits)
    layout = make_exact_layout(n_rows, {SUM: precision, WEIGHT: precision})
    row = np.array([1, rng.choice([1, rng.random()]), rng.choice([-1, 1, rng.uniform(-1, 1)])])
    row *= 2.0**max_exponent
    words = np.empty((1, layout.n_words, 1), np.int64)
    encode_statistics(layout.row_fields, row.reshape(1, 3, 1).copy(), np.array([0.5]), 0, words)
    (sums,) = layout.decode_node_sums(words * n_rows)
    assert sums[COUNT] == n_rows
    for statistic_index in (WEIGHT, SUM):
        error = abs(Fraction(sums[statistic_index]) / n_rows - Fraction(row[statistic_index]))
        assert error <= 2.0**max_exponent * max(2.0**-n_bits, 2.0**-51)


@pytest.mark.parametrize("n_rows", [2**16, 2**25, 10**11])
def test_quantized_layout_does_not_overflow_its_channels(n_rows):
    layout = make_fastest_layout(n_rows, {SUM: Precision(0, 8), WEIGHT: Precision(-2, 8)})
    assert layout.is_quantized
    extreme_values = {COUNT: 1, WEIGHT: 0.25, SUM: -1}
    channel_sums = [0] * layout.n_channels
    for statistic_index, channel, shift, _, unit, _ in layout.histogram_fields.tolist():
        channel_sums[channel] += int(extreme_values[statistic_index] / unit) * n_rows << shift
    decoded = layout.decode_node_sums(np.array(channel_sums, np.int64).reshape(1, -1, 1))
    assert decoded.tolist() == [[n_rows, n_rows / 4, -n_rows]]


@given(st.integers(-1070, 1000), st.integers(1, 2**40))
def test_safe_unit_is_normal_and_bounds_the_sum(max_exponent, n_terms):
    unit = compute_safe_unit(max_exponent, n_terms)
    assert unit >= np.finfo(float).smallest_normal
    assert Fraction(2) ** max_exponent * n_terms / Fraction(unit) < 2**62


@given(st.lists(st.integers(-(2**63), 2**63 - 1), min_size=1))
def test_decoding_rounds_to_the_nearest_float(sums):
    sums += [2**53 + 1, 2**53 + 3, -(2**53) - 1, 2**63 - 1, -(2**63), 2**32, -(2**32), -1, 0]
    decoded = make_label_layout(1, 1.0).decode(np.array(sums)[:, None])
    assert decoded[:, SUM].tolist() == list(map(float, sums))


def test_counts_are_exact_for_four_billion_rows(monkeypatch):
    """Simulate 2**32 rows with eight, by scaling every sum as if each row had 2**29 copies."""
    X, y = np.array([[0, 0, 0, 0, 1, 1, 1, 1], [0, 1] * 4]).T, [0, 0, 0, 1, 1, 1, 1, 1]
    run_query = LocalExecutor.run_query

    def run_scaled_query(executor, query, *args):
        return run_query(executor, query, *args) * (2**29 if query.merge is np.add else 1)

    monkeypatch.setattr(LocalExecutor, "run_query", run_scaled_query)
    data = Dataset(X, y)
    vars(get_binned_data(data).metadata)["n_rows"] = 2**32
    nodes = DecisionTreeClassifier(max_depth=1).fit(data).to_frame()
    assert nodes.n_samples.tolist() == [2**32, 2**31, 2**31]
    assert (nodes.feature[0], nodes.probability_1.tolist()) == ("x0", [5 / 8, 1 / 4, 1])
