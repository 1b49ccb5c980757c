"""Sampling weights: neither their scale nor their variance may inflate the tests' false positive rate."""

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone, is_classifier

import dasktree as dt
from tests.helpers.assertions import assert_same_model
from tests.helpers.model_files import rewrite_model_file

N_ROWS = 2_000
TEST_BASED_TREES = [dt.CTreeClassifier(), dt.CTreeRegressor(), dt.CHAIDClassifier(), dt.CHAIDRegressor()]
# These limits leave a single candidate split, so that no multiple-testing adjustment is needed.
SIGNIFICANCE_PRUNED_TREES = [
    dt.DecisionTreeClassifier(pruning="significance", max_depth=1, max_features=1, max_bins=2),
    dt.DecisionTreeRegressor(pruning="significance", max_depth=1, max_features=1, max_bins=2),
]


def make_null_dataset(seed, estimator, design):
    """Return features, an independent target, and the sampling weights that `design` names."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame({"x": rng.normal(size=N_ROWS), "region": rng.choice(list("abcd"), N_ROWS)})
    X["stratum"] = np.where(rng.random(N_ROWS) < 0.04, "undersampled", "other")
    y = rng.normal(size=N_ROWS)
    if is_classifier(estimator):
        y = y > (1.75 if design == "by_target" else 0)
    weights = {
        "uniform": rng.uniform(500, 1_500, N_ROWS),
        "lognormal": 1_000 * rng.lognormal(size=N_ROWS),
        "by_stratum": np.where(X.stratum == "undersampled", 6_000, 1_000),
        "by_target": np.where(y if is_classifier(estimator) else y > 1.75, 6_000, 1_000),
    }
    return X, y, weights[design]


def count_false_positives(estimator, design, columns):
    """Return the number of datasets, out of 40 with an independent target, that the estimator splits."""
    datasets = (make_null_dataset(seed, estimator, design) for seed in range(40))
    return sum(clone(estimator).fit(X[columns], y, weights).get_n_leaves() > 1 for X, y, weights in datasets)


@pytest.mark.slow
@pytest.mark.parametrize("design", ["uniform", "lognormal", "by_stratum", "by_target"])
@pytest.mark.parametrize("estimator", TEST_BASED_TREES + SIGNIFICANCE_PRUNED_TREES, ids=repr)
def test_false_positive_rate_stays_at_the_significance_level(estimator, design):
    """At the level 0.05, more than 6 rejections in 40 have the probability 0.003."""
    column = "stratum" if design == "by_stratum" else "x"
    assert count_false_positives(estimator, design, [column]) <= 6


@pytest.mark.parametrize("estimator", TEST_BASED_TREES + SIGNIFICANCE_PRUNED_TREES, ids=repr)
def test_frequency_weights_count_as_observations(estimator):
    X, y, weights = make_null_dataset(0, estimator, "uniform")
    assert clone(estimator).set_params(frequency_weights=True).fit(X[["x"]], y, weights).get_n_leaves() > 1


@pytest.mark.parametrize("estimator", TEST_BASED_TREES, ids=repr)
def test_true_effect_is_detected_and_estimated_with_the_weights(estimator):
    X, y, weights = make_null_dataset(0, dt.CTreeRegressor(), "lognormal")
    is_shifted = (X.region == "a").to_numpy()
    y = y + is_shifted > 0.5 if is_classifier(estimator) else y + is_shifted
    model = clone(estimator).set_params(max_depth=1).fit(X, y, weights)
    root = model.to_frame().iloc[0]
    assert (root.feature, root.weight) == ("region", pytest.approx(weights.sum()))
    outputs = model.predict_proba(X)[:, 1] if is_classifier(model) else model.predict(X)
    np.testing.assert_allclose(outputs[is_shifted], np.average(y[is_shifted], weights=weights[is_shifted]))


@pytest.mark.slow
@pytest.mark.parametrize(
    "estimator",
    [
        dt.CTreeClassifier(),
        dt.C45Classifier(),
        dt.GUIDEClassifier(max_depth=3, cv=3),
        dt.DecisionTreeClassifier(pruning="mdl"),
        dt.BaggingClassifier(dt.CHAIDClassifier(), n_estimators=2),
        dt.RipperClassifier(),
        dt.M5PrimeRegressor(max_depth=3),
        dt.MARSRegressor(),
    ],
    ids=repr,
)
def test_predictions_are_invariant_to_the_scale_of_the_weights(estimator):
    X, y, weights = make_null_dataset(1, dt.CTreeRegressor(), "lognormal")
    y = y + X.x > 0 if is_classifier(estimator) else y + X.x.abs()

    def fit_and_predict(sample_weight):
        return clone(estimator).fit(X, y, sample_weight).predict_frame(X)

    pd.testing.assert_frame_equal(
        fit_and_predict(weights), fit_and_predict(weights / weights.sum()), atol=1e-7
    )
    pd.testing.assert_frame_equal(fit_and_predict(np.full(N_ROWS, 1_000)), fit_and_predict(None), atol=1e-7)


def test_version_2_checkpoint_with_weights_resumes_only_with_frequency_weights(tmp_path):
    """A version 2 checkpoint has no `frequency_weights` parameter."""
    path, estimator = tmp_path / "checkpoint.json", dt.CTreeClassifier(max_depth=2, frequency_weights=True)
    data = make_null_dataset(0, estimator, "uniform")
    expected = clone(estimator).fit(*data, checkpoint=path)
    rewrite_model_file(path, lambda document: document["estimator"]["parameters"].pop("frequency_weights"))
    with pytest.raises(ValueError, match="written with frequency_weights=True, not False"):
        dt.CTreeClassifier(max_depth=2).fit(*data, checkpoint=path)
    assert_same_model(estimator.fit(*data, checkpoint=path), expected)


@pytest.mark.parametrize("initial_value", [False, True])
@pytest.mark.parametrize("is_bagged", [False, True])
def test_resuming_with_different_frequency_weights_raises(tmp_path, initial_value, is_bagged):
    def fit_model(frequency_weights):
        tree = dt.CTreeClassifier(max_depth=2, frequency_weights=frequency_weights)
        estimator = dt.BaggingClassifier(tree, n_estimators=2) if is_bagged else tree
        return estimator.fit(*make_null_dataset(0, tree, "uniform"), checkpoint=tmp_path / "checkpoint.json")

    assert fit_model(initial_value).get_n_leaves() == fit_model(initial_value).get_n_leaves()
    with pytest.raises(ValueError, match="frequency_weights"):
        fit_model(not initial_value)
