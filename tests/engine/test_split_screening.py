"""Screening may skip a feature only if the full search would not select it."""

import numpy as np
import pandas as pd
import pytest

import dasktree as dt
from dasktree.engine import splitter, subtree_scheduler
from dasktree.engine.criteria import NO_SPLIT
from dasktree.engine.split_search import TIE_TOLERANCE, find_best_gains


def make_frame(rng, n_rows):
    """Return features with nulls, categories, and duplicates whose gains tie."""
    X = pd.DataFrame(rng.normal(size=(n_rows, 6)).round(2)).add_prefix("x")
    X["x1"] = X.x1.mask(rng.random(n_rows) < 0.3)
    return X.assign(
        few=rng.choice(list("abc"), n_rows),
        many=rng.integers(0, 30, n_rows).astype(str),
        negated=-X.x0,
        copy=X.x0,
    )


@pytest.mark.parametrize(
    ("estimator", "make_target"),
    [
        (dt.DecisionTreeClassifier(max_depth=7), lambda signal: np.digitize(signal, [-1, 0, 1])),
        (dt.DecisionTreeRegressor(max_depth=7), lambda signal: signal),
        (dt.DecisionTreeRegressor(max_depth=7), lambda signal: signal * 1e-90),
        (dt.DecisionTreeRegressor(max_depth=7), lambda signal: signal * 1e90),
        (dt.GradientBoostingClassifier(n_estimators=3, l2_regularization=0), lambda signal: signal > 0),
        (dt.GradientBoostingRegressor(n_estimators=3, l1_regularization=5), lambda signal: signal**3),
        (dt.GradientBoostingRegressor(n_estimators=3, monotonic_cst={"x2": 1}), lambda signal: signal),
    ],
)
@pytest.mark.parametrize("weight_decades", [0, 6])
def test_screened_gains_are_below_the_best_gain(estimator, make_target, weight_decades, monkeypatch):
    rng, n_screened = np.random.default_rng(0), []

    def find_and_check_gains(*arguments):
        *search_arguments, groups = arguments
        gains, all_gains = find_best_gains(*arguments), find_best_gains(*search_arguments)
        best_gains = pd.Series(all_gains).groupby(groups).transform("max").to_numpy()
        is_screened = gains != all_gains
        assert (gains[is_screened] == NO_SPLIT).all()
        assert (all_gains < best_gains * (1 - TIE_TOLERANCE))[is_screened].all()
        n_screened.append(is_screened.sum())
        return gains

    monkeypatch.setattr(splitter, "find_best_gains", find_and_check_gains)
    monkeypatch.setattr(subtree_scheduler, "_GATHER_ROW_NS", np.inf)  # Search every node from histograms.
    X = make_frame(rng, 1_500)
    y = make_target(X.x0 + np.sin(3 * X.x2) + X.x1.isna() + rng.normal(size=len(X)))
    estimator.fit(X, y, sample_weight=10 ** (weight_decades * rng.random(len(X))))
    assert sum(n_screened) > 50


def test_best_feature_is_found_if_the_product_of_the_weights_overflows():
    X = pd.DataFrame(np.random.default_rng(0).normal(size=(500, 2)), columns=["noise", "signal"])
    model = dt.GradientBoostingRegressor(n_estimators=1, max_depth=1, l2_regularization=1e160)
    assert model.fit(X, (X.signal > 0) * 1.0).to_frame().feature[0] == "signal"
