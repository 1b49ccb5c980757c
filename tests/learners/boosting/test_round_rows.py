"""Sampled rounds: compact copies, gradient-based sampling, and the pass that updates the other rows."""

import threading
from dataclasses import dataclass
from unittest import mock

import dask
import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.base import clone
from sklearn.metrics import log_loss

import dasktree as dt
from dasktree.data.blocks import StoredBlock
from dasktree.engine import compact_sample, tree_traversal
from dasktree.engine.local_executor import LocalExecutor
from dasktree.learners.boosting import auto_parameters, round_rows
from tests.helpers.assertions import assert_same_model
from tests.helpers.datasets import FEATURES, make_loans, to_dask_frame
from tests.helpers.estimator_cases import get_target_name

N_ROWS = 70_000  # Enough for a uniform sample to be copied.
SAMPLING_METHODS = ["uniform", "gradient_based"]
REGRESSION_LOSSES = ["squared_error", "absolute_error", "huber", "poisson"]


@pytest.fixture(scope="module")
def loans():
    frame = make_loans(N_ROWS)
    return frame.assign(risk=frame.risk - frame.risk.min())


def open_dataset(data, estimator, **options):
    return dt.Dataset(data, get_target_name(estimator), columns=FEATURES, **options)


def fit_model(estimator, data, **options):
    with open_dataset(data, estimator, **options) as dataset:
        return clone(estimator).fit(dataset)


@pytest.fixture
def drawn_samples(monkeypatch):
    """Return a list that receives the rows and weight factors of each round's sample, on one thread."""
    samples, copy_rows = [], compact_sample._SampleState.copy_rows

    def record_and_copy(sample, source, rows, weight_factors, buffers):
        if sample._name == round_rows._SAMPLE:
            samples.append((rows.copy(), None if weight_factors is None else weight_factors.copy()))
        copy_rows(sample, source, rows, weight_factors, buffers)

    monkeypatch.setattr(compact_sample._SampleState, "copy_rows", record_and_copy)
    return samples


@pytest.mark.parametrize(
    "estimator",
    [
        dt.GradientBoostingClassifier(n_estimators=4, max_depth=7, subsample=0.3),
        dt.GradientBoostingClassifier(
            n_estimators=3, subsample=0.5, n_iter_no_change=5, class_weight="balanced"
        ),
        dt.GradientBoostingRegressor(n_estimators=3, subsample=0.2, loss="quantile", max_depth=12),
        dt.GradientBoostingClassifier(n_estimators=2, subsample=1e-5),
    ],
    ids=["multiclass", "validation", "quantile", "empty sample"],
)
@pytest.mark.parametrize("weight", [None, "weight"])
def test_copied_sample_gives_the_model_of_sampling_in_place(estimator, weight, loans, monkeypatch):
    with open_dataset(loans, estimator, weight=weight) as data:
        copied_model = clone(estimator).fit(data)
        monkeypatch.setattr(round_rows, "_MIN_ROWS_TO_COPY", np.inf)
        assert_same_model(copied_model, clone(estimator).fit(data))


@pytest.mark.parametrize("has_many_categories", [False, True], ids=["8-bit", "16-bit"])
def test_traversal_and_partitioning_give_the_same_model(has_many_categories, loans, monkeypatch):
    frame = loans[[*FEATURES, "grade"]]
    if has_many_categories:
        frame = frame.assign(code=(loans.risk * 40).astype(int).mod(400).astype(str))
    estimator = dt.GradientBoostingClassifier(n_estimators=3, subsample=0.4, sampling_method="gradient_based")
    with dt.Dataset(frame, "grade") as data:
        traversed_model = clone(estimator).fit(data)
        monkeypatch.setattr(tree_traversal, "_MAX_NODES", 0)
        assert_same_model(traversed_model, clone(estimator).fit(data))


@pytest.mark.parametrize("subsample", [0.05, 0.3, 0.9])
@pytest.mark.parametrize("learning_rate", [0.1, 1.0])
@pytest.mark.parametrize("loss", REGRESSION_LOSSES)
def test_gradient_based_sample_has_the_requested_size(loss, learning_rate, subsample, loans, drawn_samples):
    estimator = dt.GradientBoostingRegressor(
        loss=loss, n_estimators=4, learning_rate=learning_rate, subsample=subsample, n_jobs=1
    )
    fit_model(estimator.set_params(sampling_method="gradient_based"), loans, n_jobs=1)
    for rows, weight_factors in drawn_samples:
        assert len(rows) == pytest.approx(subsample * N_ROWS, rel=0.06)
        assert weight_factors.sum() == pytest.approx(N_ROWS, rel=0.08)  # An unbiased estimate of the count.
    assert len(drawn_samples) == 5


def test_gradient_based_leaves_are_newton_steps_of_the_reweighted_sample(drawn_samples):
    rng = np.random.default_rng(0)
    X, weights = rng.integers(0, 30, (5_000, 3)), rng.uniform(0.5, 2, 5_000)
    y = rng.random(5_000) < expit((X[:, 0] - X[:, 1]) / 5 - 2)
    parameters = {"subsample": 0.3, "sampling_method": "gradient_based", "l2_regularization": 0, "n_jobs": 1}
    estimator = dt.GradientBoostingClassifier(n_estimators=3, max_depth=2, learning_rate=0.5, **parameters)
    model = estimator.fit(X, y, weights).model_
    raw_predictions, leaves_by_tree = (
        np.full(5_000, model.baseline[0]),
        estimator.apply(X).reshape(5_000, -1).T,
    )
    for tree, leaves, (rows, weight_factors) in zip(model.trees, leaves_by_tree, drawn_samples, strict=False):
        probabilities = expit(raw_predictions)
        gradients, hessians = weights * (y - probabilities), weights * probabilities * (1 - probabilities)
        for leaf in np.unique(leaves):
            factors = weight_factors * (leaves[rows] == leaf)
            newton_step = (factors @ gradients[rows]) / (factors @ hessians[rows])
            assert tree.value[leaf, 0] == pytest.approx(0.5 * newton_step, rel=1e-3)
            assert tree.n_samples[leaf] == np.count_nonzero(leaves == leaf)
        assert np.abs(gradients[rows]).mean() > 1.3 * np.abs(gradients).mean()
        raw_predictions += tree.value[leaves, 0]


def test_gradient_based_sampling_is_more_accurate_for_a_rare_class():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200_000, 6))
    y = rng.random(len(X)) < expit(X[:, 0] * X[:, 1] + X[:, 2] - 5)

    def compute_test_loss(**sampling):
        model = dt.GradientBoostingClassifier(n_estimators=60, max_depth=4, **sampling)
        return log_loss(y[100_000:], model.fit(X[:100_000], y[:100_000]).predict_proba(X[100_000:]))

    gradient_based_loss = compute_test_loss(subsample=0.05, sampling_method="gradient_based")
    assert gradient_based_loss < 1.02 * compute_test_loss()
    assert gradient_based_loss < compute_test_loss(subsample=0.05)


def test_constant_target_is_sampled_uniformly(drawn_samples):
    estimator = dt.GradientBoostingRegressor(n_estimators=2, subsample=0.5, sampling_method="gradient_based")
    X = np.arange(4_000.0)[:, None]
    np.testing.assert_array_equal(estimator.fit(X, np.full(4_000, 7.0)).predict(X), 7.0)
    assert [len(rows) for rows, _ in drawn_samples] == pytest.approx([2_000] * 3, rel=0.06)


@pytest.mark.parametrize("scale", [1e-90, 1e90])
def test_gradient_based_sample_is_independent_of_the_target_scale(scale, loans):
    estimator = dt.GradientBoostingRegressor(n_estimators=5, subsample=0.2, sampling_method="gradient_based")
    X, y = loans[FEATURES][:5_000], loans.risk[:5_000]
    assert clone(estimator).fit(X, y * scale).score(X, y * scale) == pytest.approx(
        estimator.fit(X, y).score(X, y), abs=0.01
    )


def make_sampled_estimators():
    for method in SAMPLING_METHODS:
        sampling = {"n_estimators": 3, "subsample": 0.2, "sampling_method": method}
        yield dt.GradientBoostingClassifier(max_depth=9, n_iter_no_change=3, **sampling)
        yield dt.GradientBoostingClassifier(multi_strategy="multi_output_tree", **sampling)
        yield dt.GradientBoostingRegressor(loss="huber", **sampling)
        yield dt.GradientBoostingRegressor(loss="absolute_error", **sampling)
        yield dt.GradientBoostingRegressor(
            **sampling | {"subsample": 1e-4}
        )  # Some blocks have no sampled row.


for_each_estimator = pytest.mark.parametrize("estimator", list(make_sampled_estimators()), ids=repr)


@pytest.mark.slow
@for_each_estimator
def test_sampled_model_is_independent_of_partitioning(estimator, loans, three_workers):
    expected = fit_model(estimator, loans, weight="weight", n_jobs=1)
    with three_workers.as_current():
        actual = fit_model(estimator, to_dask_frame(loans, [3, 0, 50_000, 997, 18_999, 1]), weight="weight")
    assert_same_model(actual, expected)


@for_each_estimator
def test_sampled_model_is_unchanged_by_spilling(estimator, loans):
    expected = fit_model(estimator, loans)
    with dask.config.set({"dasktree.memory-limit": "20MB"}):
        assert_same_model(fit_model(estimator, loans), expected)


@for_each_estimator
def test_sampled_model_is_unchanged_by_replaying_the_journal(estimator, loans):
    expected, run_query = fit_model(estimator, loans), LocalExecutor.run_query

    def discard_state_and_run_query(executor, query):
        if len(executor.journal) % 7 == 0:  # A worker that takes over a shard starts without state too.
            executor._states, executor._assignments = {}, None
        return run_query(executor, query)

    with mock.patch.object(LocalExecutor, "run_query", discard_state_and_run_query):
        assert_same_model(fit_model(estimator, loans), expected)


@pytest.mark.parametrize("sampling_method", SAMPLING_METHODS)
def test_warm_start_equals_one_sampled_fit(sampling_method, loans):
    estimator = dt.GradientBoostingRegressor(n_estimators=5, subsample=0.2, sampling_method=sampling_method)
    with open_dataset(loans, estimator) as data:
        continued = clone(estimator).set_params(n_estimators=2, warm_start=True).fit(data)
        assert_same_model(continued.set_params(n_estimators=5).fit(data), estimator.fit(data))


@pytest.mark.parametrize("sampling_method", SAMPLING_METHODS)
@pytest.mark.parametrize("loss", REGRESSION_LOSSES)
def test_each_round_opens_spilled_blocks_once(loss, sampling_method, loans):
    estimator = dt.GradientBoostingRegressor(
        loss=loss, subsample=0.2, sampling_method=sampling_method, n_iter_no_change=9, n_jobs=1
    )
    with (
        dask.config.set({"dasktree.memory-limit": "100MB"}),
        open_dataset(loans, estimator, n_jobs=1) as data,
    ):

        def count_opened_rows(n_rounds):
            with mock.patch.object(
                StoredBlock, "open_rows", autospec=True, wraps=StoredBlock.open_rows
            ) as spy:
                estimator.set_params(n_estimators=n_rounds).fit(data)
            return sum(
                call.args[1].stop - call.args[1].start for call in spy.mock_calls if call.args[0].is_spilled
            )

        assert count_opened_rows(5) - count_opened_rows(2) == 3 * N_ROWS


@pytest.mark.parametrize(
    ("sample_rows", "explicit", "resolved"),
    [
        (1_000, {}, {"subsample": 0.25, "sampling_method": "gradient_based"}),
        (10, {}, {"subsample": 0.05, "sampling_method": "gradient_based"}),
        (2_001, {}, {"subsample": 0.8, "sampling_method": "uniform"}),
        (1_000, {"subsample": 0.6}, {"sampling_method": "uniform"}),
        (1_000, {"sampling_method": "uniform"}, {"subsample": 0.8}),
    ],
)
def test_automatic_sampling_applies_to_large_data_only(sample_rows, explicit, resolved, loans, monkeypatch):
    monkeypatch.setattr(auto_parameters, "_SAMPLE_ROWS", sample_rows)
    estimator = dt.GradientBoostingRegressor(n_iter_no_change=1, tol=0.01, **explicit)
    assert_same_model(
        fit_model(estimator, loans[:4_000]), fit_model(estimator.set_params(**resolved), loans[:4_000])
    )


def test_fractional_min_samples_leaf_is_a_fraction_of_a_gradient_based_sample(loans):
    estimator = dt.GradientBoostingRegressor(
        n_estimators=1, min_samples_leaf=0.03, subsample=0.05, sampling_method="gradient_based"
    )
    (tree,) = fit_model(estimator, loans).model_.trees
    assert tree.n_leaves >= 12
    assert tree.n_samples.min() > 0.01 * N_ROWS


@pytest.mark.parametrize("sampling_method", SAMPLING_METHODS)
@pytest.mark.parametrize("loss", REGRESSION_LOSSES)
def test_round_with_an_empty_sample_changes_no_prediction(loss, sampling_method, loans):
    estimator = dt.GradientBoostingRegressor(
        loss=loss, n_estimators=3, subsample=1e-9, sampling_method=sampling_method
    )
    assert [tree.value.tolist() for tree in fit_model(estimator, loans[:30]).model_.trees] == [[[0.0]]] * 3


def test_unsampled_rows_keep_only_their_raw_predictions(loans):
    estimator = dt.GradientBoostingClassifier(n_estimators=2, subsample=0.1, class_weight="balanced")
    bytes_per_row, close = [], LocalExecutor.close

    def record_and_close(executor):
        for (state,) in executor._states.values():
            if state.samples:
                bytes_per_row.append(sum(array._capacity_bytes for array in state._arrays) / len(state))
        close(executor)

    with mock.patch.object(LocalExecutor, "close", record_and_close):
        fit_model(estimator, loans)
    assert max(bytes_per_row) == pytest.approx(3 * 8, abs=0.1)  # One float64 for each of three classes.


@dataclass(frozen=True, eq=False)
class ThreadCheckingSample(compact_sample.DrawSample):
    def apply(self, state, buffers):
        assert threading.current_thread() is not threading.main_thread()
        super().apply(state, buffers)


@pytest.mark.parametrize("sampling_method", SAMPLING_METHODS)
def test_pass_over_all_rows_does_not_block_a_workers_event_loop(sampling_method, loans, client, monkeypatch):
    monkeypatch.setattr(round_rows, "DrawSample", ThreadCheckingSample)
    estimator = dt.GradientBoostingRegressor(n_estimators=8, subsample=0.1, sampling_method=sampling_method)
    assert fit_model(estimator, to_dask_frame(loans, [N_ROWS])).n_estimators_ == 8


def test_unknown_sampling_method_is_rejected():
    with pytest.raises(ValueError, match="'sampling_method' parameter"):
        dt.GradientBoostingRegressor(sampling_method="goss").fit(pd.DataFrame({"x": [1, 2]}), [1.0, 2.0])
