"""Tests of the invariants that hold for every supervised estimator, over all of `CASES`."""

import pickle
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import dask
import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone, is_classifier
from sklearn.utils.estimator_checks import check_estimator

import dasktree as dt
from dasktree.cluster.executor import ClusterExecutor
from dasktree.engine import histogram_budget
from dasktree.engine.generic_partition import PartitionRowsGeneric
from dasktree.engine.partition import PartitionRows
from dasktree.estimators.checkpoint import Checkpointer
from dasktree.estimators.registry import ESTIMATORS
from dasktree.learners.rules.bitmaps import BuildBitmaps
from tests.helpers.assertions import assert_same_model
from tests.helpers.clusters import start_cluster
from tests.helpers.datasets import FEATURES, make_loans, to_dask_frame, write_parquet_files
from tests.helpers.estimator_cases import CASES, PRIORS_AND_COSTS, get_target_name
from tests.helpers.fault_injection import SendSignal, assert_no_leaked_resources, get_worker_pids

N_ROWS = 48_000  # Enough for bins that hold many values, and for a shard on each of two workers.
for_each_case = pytest.mark.parametrize("name", CASES)
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "ignore:.*(limit|truncated):UserWarning")


def clone_with(estimator, **parameters):
    """Return a clone with those of `parameters` that the estimator has."""
    applicable = {name: value for name, value in parameters.items() if hasattr(estimator, name)}
    return clone(estimator).set_params(**applicable)


@contextmanager
def open_case_fitter(data, **options):
    """Bin `data` once for each target, and yield a function that fits a case by name."""
    with (
        dt.Dataset(data, "grade", columns=FEATURES, weight="weight", **options) as classification_data,
        dt.Dataset(data, "risk", columns=FEATURES, weight="weight", **options) as regression_data,
    ):

        def fit_case(name, **parameters):
            estimator = clone(CASES[name]).set_params(**parameters)
            return estimator.fit(classification_data if is_classifier(estimator) else regression_data)

        yield fit_case


@pytest.fixture(scope="module")
def frame():
    return make_loans(N_ROWS)


@pytest.fixture(scope="module")
def expected_models(frame):
    """The model of each case from a single thread."""
    with open_case_fitter(frame, n_jobs=1) as fit_case:
        return {name: fit_case(name, n_jobs=1) for name in CASES}


def test_cases_cover_every_supervised_estimator():
    assert set(ESTIMATORS) - {type(estimator).__name__ for estimator in CASES.values()} == {"IsolationForest"}


@for_each_case
def test_model_generalizes_to_new_rows(name, expected_models):
    model = expected_models[name]
    min_score = 0.42 if is_classifier(model) else 0.2
    assert model.score(make_loans(4_000, seed=1), get_target_name(model)) > min_score


@pytest.fixture(scope="module")
def cluster_models(frame, three_workers):
    with (
        three_workers.as_current(),
        open_case_fitter(to_dask_frame(frame, [3, 0, 30_000, 997, 16_999, 1])) as fit_case,
    ):
        return {name: fit_case(name) for name in CASES}


@pytest.mark.slow
@for_each_case
def test_model_is_independent_of_partitioning_on_a_cluster(name, expected_models, cluster_models):
    assert_same_model(cluster_models[name], expected_models[name])


@pytest.fixture(scope="module")
def spilled_models(frame, tmp_path_factory):
    directory = write_parquet_files(frame, tmp_path_factory.mktemp("loans"), 5, row_group_size=3_000)
    small_histogram_budget = mock.patch.object(histogram_budget, "_MIN_TARGET_BYTES", 2**16)
    with (
        dask.config.set({"dasktree.memory-limit": "20MB"}),
        small_histogram_budget,
        open_case_fitter(directory, n_jobs=2) as fit_case,
    ):
        return {name: fit_case(name, n_jobs=2) for name in CASES}


@pytest.mark.long
@for_each_case
def test_model_is_unchanged_by_spilling_to_disk(name, expected_models, spilled_models):
    assert_same_model(spilled_models[name], expected_models[name])


def has_started_training(executor):
    """Return whether the fit has partitioned rows, or for a method that never does, is in its main loop."""
    row_updates = PartitionRows | PartitionRowsGeneric | BuildBitmaps
    return executor._attempt_id > 20 or any(isinstance(update, row_updates) for update in executor._journal)


@pytest.fixture(scope="module")
def models_after_worker_loss(frame, tmp_path_factory):
    """Run all fits concurrently, and once all have started, kill one worker in the middle of a pass."""
    directory = write_parquet_files(frame, tmp_path_factory.mktemp("loans"), 4)
    run_query = ClusterExecutor.run_query
    started_executors = set()
    barrier = threading.Barrier(len(CASES) - 1, timeout=200)

    def run_query_after_barrier(executor, query):
        if executor not in started_executors and has_started_training(executor):
            started_executors.add(executor)
            if barrier.wait() == 0:  # Exactly one thread gets this index.
                executor.apply_update(SendSignal(killed_pid))
        return run_query(executor, query)

    with start_cluster([1, 1]) as client:
        initial_pids = set(get_worker_pids(client).values())
        killed_pid = min(initial_pids)
        with (
            client.as_current(),
            open_case_fitter(directory) as fit_case,
            mock.patch.object(ClusterExecutor, "run_query", run_query_after_barrier),
            ThreadPoolExecutor(len(CASES)) as pool,
        ):
            names = [name for name in CASES if name != "oner"]
            models = dict(zip(names, pool.map(fit_case, names), strict=True))
            models["oner"] = fit_case("oner")  # OneR never partitions rows, so it runs on the rebuilt shards.
        client.wait_for_workers(2)
        assert initial_pids - set(get_worker_pids(client).values()) == {killed_pid}
        assert_no_leaked_resources(client)
    return models


@pytest.mark.slow
@for_each_case
def test_model_is_unchanged_by_the_loss_of_a_worker(name, expected_models, models_after_worker_loss):
    assert_same_model(models_after_worker_loss[name], expected_models[name])


@pytest.mark.slow
@for_each_case
def test_model_round_trips_through_save_and_pickle(name, expected_models, frame, tmp_path):
    model, rows = expected_models[name], frame[:2_000]
    model.save(tmp_path / "model.json")
    for restored in (dt.load(tmp_path / "model.json"), pickle.loads(pickle.dumps(model))):
        assert repr(restored) == repr(model)
        assert_same_model(restored, model)
        pd.testing.assert_frame_equal(
            restored.predict_frame(rows), model.predict_frame(rows), check_exact=True
        )
        pd.testing.assert_frame_equal(restored.to_frame(), model.to_frame())
        assert (restored.export_text(), restored.describe()) == (model.export_text(), model.describe())


@pytest.mark.slow
@for_each_case
def test_resumed_fit_equals_uninterrupted_fit(name, tmp_path):
    rows, estimator = make_loans(3_000), CASES[name]
    write_checkpoint = Checkpointer._write
    training_data = rows[FEATURES], rows[get_target_name(estimator)]
    checkpoint = dt.Checkpoint(tmp_path / "progress.json", interval=0)

    def write_and_interrupt(*arguments):
        write_checkpoint(*arguments)
        if checkpoint.url.exists():
            raise KeyboardInterrupt

    with mock.patch.object(Checkpointer, "_write", write_and_interrupt), pytest.raises(KeyboardInterrupt):
        clone(estimator).fit(*training_data, checkpoint=checkpoint)
    assert_same_model(
        clone(estimator).fit(*training_data, checkpoint=checkpoint), clone(estimator).fit(*training_data)
    )


SINGLE_TREE_CASES = [name for name, estimator in CASES.items() if hasattr(estimator, "pruning")]
OTHER_DETERMINISTIC_CASES = ["m5", "m5-prime", "mars", "oner", "covering", "bayesian-rules"]
"""The cases without pruning parameters that do not sample rows."""


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        name
        for name in SINGLE_TREE_CASES + OTHER_DETERMINISTIC_CASES
        if name not in ("cart-linear", "cart-deep")
    ],
)
def test_frequency_weights_equal_repeated_rows(name):
    """CART's size limits count rows rather than weight, so the cases that reach one are excluded."""
    rows = make_loans(400)
    counts, folds = np.random.default_rng(1).integers(0, 4, len(rows)), np.arange(len(rows)) % 3
    rows, counts, folds = rows[counts > 0], counts[counts > 0], folds[counts > 0]
    repeated, target = rows.iloc[np.arange(len(rows)).repeat(counts)], get_target_name(CASES[name])
    weighted = clone_with(CASES[name], cv=folds, frequency_weights=True).fit(
        rows[FEATURES], rows[target], counts
    )
    unweighted = clone_with(CASES[name], cv=folds.repeat(counts)).fit(repeated[FEATURES], repeated[target])
    assert weighted.get_n_leaves() == unweighted.get_n_leaves()
    np.testing.assert_allclose(weighted.to_frame().weight, unweighted.to_frame().weight, rtol=1e-9, atol=1e-9)
    pd.testing.assert_frame_equal(weighted.predict_frame(rows), unweighted.predict_frame(rows), atol=1e-7)


# QUEST is excluded, because in training it imputes a missing value from the row's class. Its own tests check
# this invariant on complete rows.
@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [name for name in SINGLE_TREE_CASES if CASES[name].pruning != "reduced_error" and name != "quest"]
)
def test_prediction_routes_rows_to_the_same_leaves_as_training(name, expected_models, frame):
    model = expected_models[name].model_
    (tree,) = model.trees
    node_indices = np.arange(len(tree))
    # With one class per node, predict_proba gives the fraction of each row that reaches each leaf.
    indicator_tree = replace(tree, value=np.eye(len(tree)), leaf_models=None)
    indicator_model = replace(
        model, trees=(indicator_tree,), baseline=np.zeros(len(tree)), classes=node_indices, costs=None
    )
    leaf_classifier = dt.DecisionTreeClassifier()
    leaf_classifier._set_fitted_state(indicator_model, has_feature_names=True, n_null_targets=0)
    weights = frame.weight.to_numpy() * compute_prior_weights(expected_models[name], frame)
    batches = np.arange(N_ROWS).reshape(12, -1)
    leaf_weights = sum(weights[rows] @ leaf_classifier.predict_proba(frame.iloc[rows]) for rows in batches)
    np.testing.assert_allclose(leaf_weights, tree.weight * (tree.n_children == 0), rtol=1e-5, atol=1e-6)


def compute_prior_weights(model, frame):
    """Return the factor by which the model's priors and costs scale the weight of each row."""
    if getattr(model, "priors", None) is None:
        return 1.0
    class_totals = frame.groupby("grade").weight.sum()
    # CART's altered priors: each prior times the total cost of misclassifying its class.
    altered_priors = pd.Series(PRIORS_AND_COSTS["priors"]) * [2, 2, 4]
    factors = altered_priors / altered_priors.sum() * class_totals.sum() / class_totals
    return frame.grade.map(factors).to_numpy()


SIGNIFICANCE_TEST_CASES = [
    "chaid",
    "chaid-regressor",
    "ctree",
    "ctree-regressor",
    "fact",
    "quest",
    "cruise",
    "guide",
    "guide-regressor",
]


@pytest.mark.parametrize("name", SIGNIFICANCE_TEST_CASES)
def test_strongest_feature_is_selected_when_p_values_underflow(name):
    """The weights amount to ten million rows, so every p-value is below the smallest float."""
    rng = np.random.default_rng(0)
    signal = rng.normal(size=1_000)
    noise_scales = {"weak": 3.0, "fair": 1.5, "strong": 0.3, "poor": 2.0}
    X = pd.DataFrame(
        {column: signal + noise * rng.normal(size=1_000) for column, noise in noise_scales.items()}
    )
    estimator = type(CASES[name])(max_depth=1, pruning=None, frequency_weights=True)
    y = signal > 0 if is_classifier(estimator) else signal
    root = estimator.fit(X, y, np.full(1_000, 10_000)).to_frame().iloc[0]
    assert root.feature == "strong"
    assert -1e9 < root.log_p_value < -1e6
    assert 1e6 < root.statistic < 1e10


def generate_degenerate_datasets():
    """Yield (description, X, y) for data at the edge of what a learner can handle."""
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=120), np.arange(120) % 3
    yield "one row", pd.DataFrame({"x": [1.0]}), y[:1]
    yield "constant target", pd.DataFrame({"x": x, "c": list("ab") * 60}), y * 0
    yield "constant features", pd.DataFrame({"x": 1.0, "null": np.nan, "c": "a"}, range(120)), y
    yield "only categories", pd.DataFrame({"c": y.astype(str), "id": np.arange(120).astype(str)}), y
    yield (
        "only missingness is informative",
        pd.DataFrame({"x": np.where(y, x, np.nan), "c": np.where(y == 1, None, "a")}),
        y,
    )
    extremes = np.concatenate([[np.inf, -np.inf, 1e300, -1e300, 1e15, 5e-324], x[6:] + y[6:]])
    yield (
        "extremes",
        pd.DataFrame({"x": extremes, "duplicate": extremes, "big": 2**62 + y * 2**20, "tiny": x * 1e-200}),
        y,
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [*SINGLE_TREE_CASES, *OTHER_DETERMINISTIC_CASES, "ripper", "bagging", "bagging-regressor"]
)
def test_degenerate_data_gives_valid_predictions(name):
    for description, X, y in generate_degenerate_datasets():
        has_grades = is_classifier(CASES[name]) and y.max() == 2
        estimator = clone(CASES[name]) if has_grades else clone_with(CASES[name], priors=None, costs=None)
        model = estimator.fit(X, np.array(list("ABC"))[y] if has_grades else y)
        outputs = model.predict_proba(X) if is_classifier(model) else model.predict(X)
        assert np.isfinite(outputs).all(), description
        if is_classifier(model):
            np.testing.assert_allclose(outputs.sum(axis=1), 1, err_msg=description)
        else:
            max_relative_error = 2 if "robust" in name else 1.2
            assert np.mean((outputs - y) ** 2) <= max_relative_error * y.var() + 1e-9, description


EXPECTED_FAILURES = {
    "check_array_api_input": "scikit-learn runs it only in a process started with SCIPY_ARRAY_API set.",
}
ROW_SAMPLING_FAILURES = {
    "check_sample_weight_equivalence_on_dense_data": (
        "Repeated rows are sampled independently, whereas a weighted row is sampled as a whole."
    ),
}


@pytest.mark.long
@pytest.mark.parametrize("name", ESTIMATORS)
def test_estimator_passes_scikit_learn_checks(name):
    estimator = ESTIMATORS[name]()
    if estimator.get_params().get("n_estimators") == 100:
        estimator.set_params(n_estimators=10)
    # One check compares integer weights with repeated rows, which requires frequency weights.
    estimator = clone_with(estimator, max_iter=2_000, frequency_weights=True)
    with warnings.catch_warnings(action="ignore"):
        results = check_estimator(estimator, on_fail=None, on_skip=None)
    samples_rows = getattr(estimator, "bootstrap", "Bagging" in name or "Ripper" in name)
    expected_failures = EXPECTED_FAILURES | (ROW_SAMPLING_FAILURES if samples_rows else {})
    failures = {
        result["check_name"]: result["exception"] for result in results if result["status"] != "passed"
    }
    assert len(results) > (40 if name == "IsolationForest" else 50)
    assert {check: error for check, error in failures.items() if check not in expected_failures} == {}
