"""Boosting's losses, offsets and constraints, checked directly and against scikit-learn."""

from functools import partial

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, softmax
from sklearn import metrics
from sklearn.ensemble import GradientBoostingRegressor as SklearnBoostingRegressor
from sklearn.ensemble import HistGradientBoostingRegressor

import dasktree
from dasktree import (
    Dataset,
    DecisionTreeClassifier,
    DecisionTreeRegressor,
    ExtraTreesClassifier,
    GradientBoostingClassifier,
    GradientBoostingRegressor,
    RandomForestRegressor,
)
from dasktree.utils.exp_log import clipped_log_array, exp_array
from tests.helpers.assertions import assert_same_model
from tests.helpers.datasets import FEATURES, make_loans, make_small_estimator, to_dask_frame

METRIC_BY_LOSS = {
    "squared_error": metrics.root_mean_squared_error,
    "absolute_error": metrics.mean_absolute_error,
    "huber": metrics.mean_absolute_error,
    "quantile": partial(metrics.mean_pinball_loss, alpha=0.9),
    "poisson": metrics.mean_poisson_deviance,
    "gamma": metrics.mean_gamma_deviance,
    "tweedie": partial(metrics.mean_tweedie_deviance, power=1.5),
}


def make_skewed_dataset(n_rows, seed=0):
    """Return features, a positive and skewed target, and sample weights."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, 4))
    return X, rng.gamma(2, np.exp(0.6 * X[:, 0] - 0.4 * (X[:, 1] > 0))), rng.uniform(0.2, 3, n_rows)


def test_portable_exp_and_log_are_accurate():
    values = np.geomspace(1e-290, 1e290, 5001)
    np.testing.assert_allclose(clipped_log_array(values), np.log(values), rtol=1e-15, atol=1e-15)
    np.testing.assert_allclose(exp_array(np.log(values)), values, rtol=1e-12)


@pytest.mark.parametrize(
    "loss", ["squared_error", "absolute_error", "quantile", "poisson", "gamma", "tweedie"]
)
@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_one_round_with_learning_rate_one_gives_each_leaf_its_optimal_constant(loss, scale):
    X, y, weights = make_skewed_dataset(999)
    group, y = (X[:, :1] > 0) + 2 * (X[:, 1:2] > 0), scale * y
    model = GradientBoostingRegressor(loss=loss, n_estimators=1, learning_rate=1, l2_regularization=0).fit(
        group, y, weights
    )
    for label in range(4):
        rows, quantile = group[:, 0] == label, {"absolute_error": 0.5, "quantile": 0.9}.get(loss)
        expected = (
            np.quantile(y[rows], quantile, weights=weights[rows], method="inverted_cdf")
            if quantile
            else np.average(y[rows], weights=weights[rows])
        )
        assert model.predict([[label]])[0] == pytest.approx(expected, rel=1e-3 if quantile is None else 1e-6)


@pytest.mark.long
@pytest.mark.parametrize("loss", METRIC_BY_LOSS)
def test_held_out_loss_and_reported_metrics_match_scikit_learn(loss):
    (X, y, _), (X_test, y_test, weights_test) = make_skewed_dataset(4000), make_skewed_dataset(4000, seed=1)
    tree_parameters = {"max_depth": 3, "min_samples_leaf": 20}
    model = GradientBoostingRegressor(loss=loss, n_estimators=60, **tree_parameters).fit(
        X, y, eval_set=(X_test, y_test, weights_test)
    )
    if loss == "huber":
        reference = SklearnBoostingRegressor(loss=loss, n_estimators=60, random_state=0, **tree_parameters)
    else:
        reference = HistGradientBoostingRegressor(
            loss.replace("tweedie", "poisson"), quantile=0.9, max_iter=60, **tree_parameters
        )
    actual_loss, reference_loss = (
        METRIC_BY_LOSS[loss](y_test, estimator.predict(X_test), sample_weight=weights_test)
        for estimator in (model, reference.fit(X, y))
    )
    assert actual_loss < 1.02 * reference_loss
    evaluation = model.evaluate(X_test, y_test, sample_weight=weights_test)
    assert evaluation[model.history_.columns.name] == pytest.approx(actual_loss)
    assert model.history_.validation[60] == pytest.approx(actual_loss, rel=1e-12)
    assert model.history_.train[60] == pytest.approx(METRIC_BY_LOSS[loss](y, model.predict(X)), rel=1e-12)


@pytest.mark.parametrize("loss", METRIC_BY_LOSS)
def test_model_is_independent_of_partitioning_after_save_and_load(loss, client, tmp_path):
    X, y, weights = make_skewed_dataset(70_000)
    frame = pd.DataFrame(X).add_prefix("x").assign(y=y, w=weights)
    make_estimator = partial(make_small_estimator, GradientBoostingRegressor, loss=loss, subsample=0.8)
    model = make_estimator().fit(frame, "y", "w")
    make_estimator().fit(to_dask_frame(frame, [9, 40_000, 29_991]), "y", "w").save(tmp_path / "model.json")
    loaded = dasktree.load(tmp_path / "model.json")
    assert_same_model(loaded, model)
    np.testing.assert_array_equal(loaded.predict(frame), model.predict(frame))


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"loss": "absolute_error"}, {"loss": "huber"}, {"loss": "huber", "huber_delta": 1.0}], ids=str
)
def test_robust_losses_ignore_outlying_targets(options):
    X, _, _ = make_skewed_dataset(3000)
    y = np.where(np.arange(3000) % 50 == 0, 1e7, 1e6 + 3 * X[:, 0])
    model = GradientBoostingRegressor(n_estimators=150, max_depth=3, min_samples_leaf=20, **options).fit(X, y)
    assert np.median(np.abs(model.predict(X) - y)) < 0.2


def test_quantile_predictions_have_the_nominal_coverage():
    (X, y, _), (X_test, y_test, _) = make_skewed_dataset(80_000), make_skewed_dataset(20_000, seed=1)
    model = GradientBoostingRegressor(loss="quantile", quantile=0.2, n_estimators=40, max_depth=3).fit(X, y)
    assert (y_test < model.predict(X_test)).mean() == pytest.approx(0.2, abs=0.01)


def compute_softmax_gradients(labels, raw_predictions):
    probabilities = softmax(raw_predictions, axis=1)
    return probabilities - np.eye(3)[labels], 1.5 * probabilities * (1 - probabilities)


@pytest.mark.parametrize(
    ("estimator_type", "target", "loss_function"),
    [
        (
            GradientBoostingRegressor,
            "risk",
            lambda y, raw_predictions: (raw_predictions - y, np.ones_like(y)),
        ),
        (
            GradientBoostingClassifier,
            "late",
            lambda y, raw_predictions: (
                expit(raw_predictions) - y,
                expit(raw_predictions) * expit(-raw_predictions),
            ),
        ),
        (GradientBoostingClassifier, "grade", compute_softmax_gradients),
    ],
)
def test_custom_loss_matches_the_built_in_loss(estimator_type, target, loss_function, client, tmp_path):
    frame = make_loans(2000)[[*FEATURES, target]]
    # Disable category_penalty: its unit is measured for a custom loss, but fixed for the log loss.
    make_estimator = partial(make_small_estimator, estimator_type, category_penalty=0)
    make_estimator(loss=loss_function).fit(dd.from_pandas(frame, 3), target).save(tmp_path / "model.json")
    custom, built_in = dasktree.load(tmp_path / "model.json"), make_estimator().fit(frame, target)
    np.testing.assert_allclose(
        custom.predict_frame(frame).iloc[:, -1], built_in.predict_frame(frame).iloc[:, -1], atol=1e-4
    )


def test_offset_is_added_in_training_and_in_prediction(tmp_path, backend):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.integers(0, 2, 3000), "exposure": rng.uniform(0.1, 9, 3000)})
    frame["y"] = rng.poisson(frame.exposure * (1 + 2 * frame.x))
    with Dataset(dd.from_pandas(frame, 3), "y", offset="ln(exposure)", drop="exposure") as data:
        train, test = data.split()
        model = GradientBoostingRegressor(
            loss="poisson", n_estimators=1, learning_rate=1, l2_regularization=0
        )
        model.fit(train, eval_set=[frame, test])
        assert model.history_.validation_0[1] == pytest.approx(
            metrics.mean_poisson_deviance(frame.y, model.predict(frame))
        )
        model.fit(data).save(tmp_path / "model.json")
    rates = frame.groupby("x").y.transform("sum") / frame.groupby("x").exposure.transform("sum")
    np.testing.assert_allclose(
        dasktree.load(tmp_path / "model.json").predict(frame), rates * frame.exposure, rtol=1e-3
    )
    with pytest.raises(ValueError, match="no column 'exposure'"):
        model.predict(frame[["x"]])


def test_classifier_baseline_accounts_for_the_offset():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": 0, "prior": rng.normal(-20, 2, 5000)})
    frame["y"] = rng.random(5000) < expit(frame.prior + 19)
    model = GradientBoostingClassifier(n_estimators=1).fit(frame, "y", offset="prior")
    assert model.predict_proba(frame)[:, 1].mean() == pytest.approx(frame.y.mean())
    assert model.feature_names_in_.tolist() == ["x"]


@pytest.mark.parametrize(
    ("estimator", "target"),
    [
        (DecisionTreeRegressor(), "risk"),
        (DecisionTreeClassifier(criterion="entropy"), "late"),
        (RandomForestRegressor(5), "risk"),
        (ExtraTreesClassifier(5), "late"),
        (GradientBoostingClassifier(n_estimators=30, l1_regularization=0.5), "late"),
        (GradientBoostingRegressor(n_estimators=30, loss="quantile"), "risk"),
        (GradientBoostingRegressor(n_estimators=30, loss="gamma"), "exp(risk)"),
    ],
    ids=str,
)
def test_monotonic_constraints_hold_and_preserve_a_monotonic_effect(estimator, target):
    frame = make_loans(3000)
    data, directions = Dataset(frame, target, columns=FEATURES), {"income": -1, "noise": 1}
    estimator.set_params(monotonic_cst=directions).fit(data)
    for name, direction in directions.items():
        # Repeat each of 150 rows with ascending values of the constrained feature.
        grid = frame[:150].drop(columns=name).merge(frame[name].dropna().sort_values()[::25], how="cross")
        increments = direction * np.diff(
            estimator.predict_frame(grid).iloc[:, -1].to_numpy().reshape(150, -1)
        )
        assert increments.min() >= 0
        # Only "income" has a true effect.
        assert name == "noise" or increments.sum(axis=1).mean() > 0.3


@pytest.mark.parametrize(
    ("constraint", "is_allowed"),
    [
        (
            [["income", "age"], [1, "region"]],
            lambda features: any(
                features <= group
                for group in ({"income", "age"}, {"age", "region"}, {"owner", "opened", "noise"})
            ),
        ),
        ("pairwise", lambda features: len(features) <= 2),
        ("no_interactions", lambda features: len(features) <= 1),
    ],
)
def test_interaction_constraints_hold_on_every_path(constraint, is_allowed):
    frame = make_loans(3000)
    model = GradientBoostingRegressor(n_estimators=20, interaction_cst=constraint, max_features=3).fit(
        frame[FEATURES], frame.risk
    )
    path_features = {}
    for node in model.to_frame().itertuples():
        path_features[node.tree, node.node] = path_features.get((node.tree, node.parent), set()) | (
            set() if node.is_leaf else {node.feature}
        )
    assert all(map(is_allowed, path_features.values()))
    assert {"income", "age", "region", "owner"} <= set().union(*path_features.values())


@pytest.mark.parametrize(
    ("estimator", "target", "options", "message"),
    [
        (GradientBoostingRegressor(loss="poisson"), "risk", {}, "'poisson' requires non-negative targets"),
        (GradientBoostingRegressor(loss="gamma"), "late", {}, "'gamma' requires positive targets"),
        (GradientBoostingRegressor(loss=lambda y, raw_predictions: y), "risk", {}, "gradients and hessians"),
        (
            GradientBoostingRegressor(loss=lambda y, raw_predictions: (y * np.nan, y)),
            "risk",
            {},
            "NaN or infinite",
        ),
        (
            GradientBoostingRegressor(),
            "risk",
            {"offset": "income"},
            "offset 'income' must be a finite number",
        ),
        (GradientBoostingClassifier(), "grade", {"offset": "age"}, "offset needs two classes"),
        (DecisionTreeRegressor(), "risk", {"offset": "age"}, "Only boosting takes an offset"),
        (DecisionTreeClassifier(monotonic_cst={"age": 1}), "grade", {}, "needs two classes"),
        (DecisionTreeRegressor(monotonic_cst={"region": 1}), "risk", {}, "'region' is categorical"),
        (DecisionTreeRegressor(monotonic_cst={"agee": 1}), "risk", {}, "Did you mean 'age'"),
        (DecisionTreeRegressor(monotonic_cst=[1]), "risk", {}, "1 entries, but there are 6"),
        (GradientBoostingRegressor(interaction_cst=["age"]), "risk", {}, "list of lists"),
    ],
)
def test_invalid_loss_offset_or_constraint_raises(estimator, target, options, message):
    with pytest.raises(ValueError, match=message):
        estimator.fit(Dataset(make_loans(200), target, columns=FEATURES, **options))


@pytest.mark.parametrize("loss", ["quantile", "absolute_error"])
def test_quantile_regression_converges_with_tied_targets(loss):
    X = np.random.default_rng(0).random((1000, 1))
    y = np.round(1 + 5 * X[:, 0])
    assert np.abs(GradientBoostingRegressor(loss=loss, n_estimators=300).fit(X, y).predict(X) - y).max() < 0.1


def test_custom_loss_with_zero_hessians_raises():
    X, y, _ = make_skewed_dataset(100)
    model = GradientBoostingRegressor(loss=lambda y, raw_predictions: (np.sign(raw_predictions - y), 0 * y))
    with pytest.raises(ValueError, match="no positive hessian"):
        model.fit(X, y)
