"""Tests of resuming from a checkpoint, and of warm starts."""

import json
import os
import signal
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone

import dasktree
from dasktree import (
    Checkpoint,
    Dataset,
    DecisionTreeClassifier,
    DecisionTreeRegressor,
    GradientBoostingClassifier,
    GradientBoostingRegressor,
)
from dasktree.engine.local_executor import LocalExecutor
from dasktree.learners.base import TreeLearner
from dasktree.model.serialization.model_file import model_file_exists
from tests.helpers.assertions import assert_same_model
from tests.helpers.cli_runner import CLI_COMMAND, get_error_lines, run_cli_subprocess
from tests.helpers.clusters import wait_until
from tests.helpers.datasets import (
    FEATURES,
    make_loans,
    make_small_estimator,
    to_dask_frame,
    write_parquet_files,
)
from tests.helpers.fault_injection import CountingReader, Delay, inject_before_passes
from tests.helpers.paths import SAVED_MODELS_DIRECTORY

SUBSAMPLING = {"n_estimators": 5, "subsample": 0.7, "max_features": 3}
FIT_CASES = [
    (DecisionTreeClassifier(max_depth=9, max_features=3, class_weight="balanced"), "grade"),
    (DecisionTreeClassifier(max_leaf_nodes=60), "late"),
    (DecisionTreeRegressor(max_depth=8), "risk"),
    (make_small_estimator(GradientBoostingClassifier, **SUBSAMPLING), "late"),
    (make_small_estimator(GradientBoostingClassifier, **SUBSAMPLING), "grade"),
    (make_small_estimator(GradientBoostingRegressor, **SUBSAMPLING), "risk"),
]
BOOSTING = FIT_CASES[3][0]


@pytest.fixture(scope="module")
def frame():
    return make_loans(70_000)


@pytest.fixture
def checkpoint(tmp_path):
    return Checkpoint(tmp_path / "checkpoint.json", interval=0)


def raise_interrupt(executor):
    raise KeyboardInterrupt


def fit_until_pass(pass_index, estimator, *arguments, **options):
    """Start a fit, and interrupt it just before the pass with this index."""
    with inject_before_passes({pass_index: raise_interrupt}, LocalExecutor), pytest.raises(KeyboardInterrupt):
        estimator.fit(*arguments, **options)


def make_train_arguments(directory, model_path, checkpoint):
    """Return the arguments of a `dasktree train` command that saves a checkpoint after every round."""
    options = ["--target", "late", "--set", "n_estimators=5", "--out", model_path]
    return ["train", directory, *options, "--checkpoint", checkpoint.url, "--checkpoint-interval", "0"]


@pytest.mark.slow
@pytest.mark.parametrize(("estimator", "target"), FIT_CASES)
def test_resumed_fit_is_identical_on_any_backend_and_partitioning(
    frame, checkpoint, backend, estimator, target
):
    data = frame[[*FEATURES, target, "weight"]]
    expected = clone(estimator).fit(data, target, "weight")
    pass_index = 4 if "Tree" in type(estimator).__name__ else 8
    leaf_counts = []
    for _ in range(2):  # The second run gets further than the first with the same number of passes.
        fit_until_pass(pass_index, clone(estimator), data, target, "weight", checkpoint=checkpoint)
        leaf_counts.append(dasktree.load(checkpoint.url).get_n_leaves())
    assert 1 < leaf_counts[0] < leaf_counts[1]
    repartitioned = to_dask_frame(data, [10_000, 0, 60_000])
    for _ in range(2):  # The second run finds a completed checkpoint.
        resumed = clone(estimator).fit(repartitioned, target, "weight", checkpoint=checkpoint.url)
        assert_same_model(resumed, expected)
    assert_same_model(dasktree.load(checkpoint.url), expected)


def test_tree_that_reached_the_default_leaf_limit_resumes(frame, checkpoint, monkeypatch):
    monkeypatch.setattr(TreeLearner, "default_max_leaves", 20)
    with pytest.warns(UserWarning, match="default limit"):
        expected = DecisionTreeClassifier().fit(frame[FEATURES], frame.late)
    fit_until_pass(6, DecisionTreeClassifier(), frame[FEATURES], frame.late, checkpoint=checkpoint)
    with pytest.warns(UserWarning, match="default limit"):
        assert_same_model(
            DecisionTreeClassifier().fit(frame[FEATURES], frame.late, checkpoint=checkpoint), expected
        )


def test_resumed_fit_reuses_a_randomly_drawn_seed(frame, checkpoint):
    X, y, unseeded = frame[FEATURES], frame.late, clone(BOOSTING).set_params(random_state=None)
    fit_until_pass(10, unseeded, X, y, checkpoint=checkpoint)
    seed = json.loads(checkpoint.url.read_text())["estimator"]["checkpoint"]["seed"]
    expected = clone(BOOSTING).set_params(random_state=seed).fit(X, y)
    assert_same_model(unseeded.fit(X, y, checkpoint=checkpoint), expected)


@pytest.mark.parametrize(
    ("estimator", "modify_data", "message"),
    [
        (BOOSTING, lambda X: X.assign(age=X.age.mask(X.index == 7, 17)), "other data"),
        (BOOSTING, lambda X: X[::-1], "other data"),
        (BOOSTING, lambda X: X.assign(more=1), "other data"),
        (clone(BOOSTING).set_params(learning_rate=0.2), None, "learning_rate='auto', not 0.2"),
        (clone(BOOSTING).set_params(n_estimators=3), None, "at least the 5 rounds"),
        (DecisionTreeClassifier(), None, "written by a GradientBoostingClassifier"),
    ],
)
def test_checkpoint_of_another_fit_raises_and_is_not_overwritten(
    frame, checkpoint, estimator, modify_data, message
):
    data = frame[[*FEATURES, "late"]][:2000]
    clone(BOOSTING).fit(data, "late", checkpoint=checkpoint)
    original = checkpoint.url.read_bytes()
    with pytest.raises(ValueError, match=message):
        clone(estimator).fit(modify_data(data) if modify_data else data, "late", checkpoint=checkpoint)
    assert checkpoint.url.read_bytes() == original


def test_file_that_is_not_a_checkpoint_raises_and_is_not_overwritten(frame, checkpoint):
    X, y = frame[FEATURES][:500], frame.late[:500]
    clone(BOOSTING).fit(X, y).save(checkpoint.url)
    model_bytes = checkpoint.url.read_bytes()
    for content, message in [
        (model_bytes, "a saved model"),
        (model_bytes[:900], "damaged"),
        (b"notes", "not a dasktree"),
    ]:
        checkpoint.url.write_bytes(content)
        with pytest.raises((ValueError, FileExistsError), match=message):
            clone(BOOSTING).fit(X, y, checkpoint=checkpoint)
        assert checkpoint.url.read_bytes() == content


@pytest.mark.parametrize(
    "path", sorted(SAVED_MODELS_DIRECTORY.glob("checkpoint-*.json")), ids=lambda path: path.name
)
def test_checkpoints_of_every_format_version_resume(path, checkpoint):
    rows, estimator = pd.read_parquet(path.with_name("checkpoint-rows.parquet")), clone(dasktree.load(path))
    checkpoint.url.write_bytes(path.read_bytes())
    # The saved rounds are kept, even if the current defaults would give different trees.
    is_boosted = "warm_start" in estimator.get_params()
    expected = dasktree.load(path).set_params(warm_start=True) if is_boosted else clone(estimator)
    expected.fit(rows, "grade")
    assert dasktree.load(path).get_n_leaves() < expected.get_n_leaves()
    assert_same_model(estimator.fit(rows, "grade", checkpoint=checkpoint), expected)


def test_cluster_fit_resumes_from_a_checkpoint_on_s3(frame, client, bucket, tmp_path):
    directory, url = write_parquet_files(frame[[*FEATURES, "late"]], tmp_path, 3), f"{bucket}/checkpoint.json"

    def fail_once_saved(executor):
        wait_until(lambda: model_file_exists(url) and dasktree.load(url).model_.n_rounds == 3)
        raise ZeroDivisionError

    with inject_before_passes({13: fail_once_saved}), pytest.raises(ZeroDivisionError):
        clone(BOOSTING).fit(directory, "late", checkpoint=Checkpoint(url, interval=0))
    resumed = clone(BOOSTING).fit(directory, "late", checkpoint=url)
    assert_same_model(resumed, clone(BOOSTING).fit(frame[FEATURES], frame.late))


def test_cli_resumes_after_its_client_is_killed(frame, client, tmp_path, checkpoint):
    directory = write_parquet_files(frame[[*FEATURES, "late"]], tmp_path / "loans", 3)
    arguments = make_train_arguments(directory, tmp_path / "model.json", checkpoint)

    def kill_once_saved(executor):
        wait_until(lambda: checkpoint.url.exists() and dasktree.load(checkpoint.url).model_.n_rounds == 2)
        first_run.kill()
        executor.apply_update(Delay(1))

    with inject_before_passes({15: kill_once_saved}):
        first_run = subprocess.Popen([*CLI_COMMAND, *arguments, "--scheduler", client.scheduler.address])
        assert first_run.wait() == -signal.SIGKILL
    run_cli_subprocess(*arguments)
    expected = GradientBoostingClassifier(n_estimators=5).fit(frame[FEATURES], frame.late)
    assert_same_model(dasktree.load(tmp_path / "model.json"), expected)


@pytest.mark.long
def test_cli_resumes_after_its_scheduler_is_killed(frame, tmp_path, checkpoint):
    directory = write_parquet_files(frame[[*FEATURES, "late"]], tmp_path / "loans", 3)
    cluster_script = """
import threading
from tests.helpers.fault_injection import inject_before_passes
from tests.helpers.clusters import start_cluster
with start_cluster([1]) as client, inject_before_passes({15: lambda executor: threading.Event().wait()}):
    print(client.scheduler.address, flush=True)
    threading.Event().wait()
"""
    arguments = make_train_arguments(directory, tmp_path / "model.json", checkpoint)
    with subprocess.Popen(
        [sys.executable, "-c", cluster_script], stdout=subprocess.PIPE, text=True, process_group=0
    ) as scheduler:
        try:
            address = scheduler.stdout.readline().strip()
            first_run = subprocess.Popen(
                [*CLI_COMMAND, *arguments, "--scheduler", address], stderr=subprocess.PIPE, text=True
            )
            wait_until(lambda: checkpoint.url.exists() and dasktree.load(checkpoint.url).model_.n_rounds == 2)
        finally:
            os.killpg(scheduler.pid, signal.SIGKILL)
    assert get_error_lines(first_run.communicate()[1]) == [
        "dasktree: error: The Dask client has closed, or has lost its connection to the scheduler."
    ]
    assert first_run.returncode == os.EX_TEMPFAIL
    run_cli_subprocess(*arguments)
    expected = GradientBoostingClassifier(n_estimators=5).fit(frame[FEATURES], frame.late)
    assert_same_model(dasktree.load(tmp_path / "model.json"), expected)


@pytest.mark.parametrize(("estimator", "target"), FIT_CASES[3:])
def test_warm_start_on_the_same_rows_equals_a_single_fit(frame, backend, tmp_path, estimator, target):
    reader = CountingReader(tmp_path)
    with Dataset(to_dask_frame(frame, [70_000], reader), target, columns=FEATURES) as data:
        warm_started = clone(estimator).set_params(n_estimators=2, warm_start=True).fit(data)
        assert_same_model(warm_started.set_params(n_estimators=5).fit(data), clone(estimator).fit(data))
    assert reader.max_read_count == 2


@pytest.mark.parametrize("as_dataset", [False, True])
def test_warm_start_on_new_rows_fits_the_residuals_of_the_existing_trees(frame, as_dataset):
    """With learning_rate=1 and no regularization, each new leaf is the mean residual of its rows."""
    unregularized = {"max_depth": 5, "learning_rate": 1.0, "l2_regularization": 0}
    model = GradientBoostingRegressor(n_estimators=6, warm_start=True, **unregularized).fit(
        frame[FEATURES], frame.risk
    )
    new_rows = make_loans(5_000, seed=1)
    new_rows["region"] = new_rows.region.replace({"r3": "unseen", "r4": "r5"})
    X, y = new_rows[["weight", *reversed(FEATURES)]].assign(owner=None), new_rows.risk + new_rows.weight
    old_predictions = model.predict(X)
    training_data = [Dataset(X, y)] if as_dataset else [X, y]
    model.set_params(n_estimators=7).fit(*training_data)
    increments = (model.predict(X) - old_predictions).round(9)
    assert 16 < len(set(increments)) <= 32
    np.testing.assert_allclose(
        (y - old_predictions).groupby(increments).transform("mean"), increments, atol=1e-5
    )


@pytest.mark.parametrize(
    ("modify_data", "message"),
    [
        (lambda rows: rows.replace({"grade": {"B": "D"}}), r"needs the model's classes, \['A', 'B', 'C'\]"),
        (lambda rows: rows.drop(columns="age"), "no column 'age'"),
        (lambda rows: rows.assign(age=rows.age.astype(str)), "'age' contained numbers"),
    ],
)
def test_failed_warm_start_keeps_the_existing_model(frame, modify_data, message):
    rows = frame[[*FEATURES, "grade"]][:2000]
    model = make_small_estimator(GradientBoostingClassifier, warm_start=True).fit(rows, "grade")
    original = model.model_
    with pytest.raises((ValueError, TypeError), match=message):
        model.set_params(n_estimators=9).fit(modify_data(rows), "grade")
    assert model.model_ is original


def test_warm_start_resumes_only_from_a_checkpoint_of_the_same_model(frame, checkpoint):
    def make_warm_estimator(n_rows):
        model = clone(BOOSTING).set_params(n_estimators=2, warm_start=True)
        return model.fit(frame[FEATURES][:n_rows], frame.late[:n_rows]).set_params(n_estimators=5)

    X, y = frame[FEATURES][-9000:], frame.late[-9000:]
    fit_until_pass(7, make_warm_estimator(3000), X, y, checkpoint=checkpoint)
    for other_estimator in (make_warm_estimator(4000), clone(BOOSTING)):
        with pytest.raises(ValueError, match="another model"):
            other_estimator.fit(X, y, checkpoint=checkpoint)
    assert_same_model(
        make_warm_estimator(3000).fit(X, y, checkpoint=checkpoint), make_warm_estimator(3000).fit(X, y)
    )


@pytest.mark.slow
def test_cli_warm_start_adds_trees(frame, tmp_path):
    directory = write_parquet_files(frame[[*FEATURES, "late"]], tmp_path / "loans", 2)
    model_path = tmp_path / "model.json"
    clone(BOOSTING).set_params(n_estimators=2).fit(directory, "late").save(model_path)
    run_cli_subprocess(
        "train",
        directory,
        "--target",
        "late",
        "--warm-start",
        model_path,
        "--set",
        "n_estimators=5",
        "--out",
        model_path,
    )
    assert_same_model(dasktree.load(model_path), clone(BOOSTING).fit(directory, "late"))


HUBER_FIT_SCRIPT = """
import sys, numpy as np, dasktree
DELTA = float(sys.argv[2])
def loss(targets, raw_predictions):
    return np.clip(raw_predictions - targets, -DELTA, DELTA), np.ones_like(raw_predictions)
X = np.arange(200.0).reshape(100, 2)
dasktree.GradientBoostingRegressor(loss=loss, n_estimators=2).fit(X, X[:, 0], checkpoint=sys.argv[1])
"""


@pytest.mark.long
def test_checkpoint_resumes_only_with_the_same_regression_loss(checkpoint):
    def make_loss(delta):
        return lambda targets, raw_predictions: (
            np.clip(raw_predictions - targets, -delta, delta),
            np.ones(len(raw_predictions)),
        )

    subprocess.run([sys.executable, "-c", HUBER_FIT_SCRIPT, checkpoint.url, "30"], check=True)
    X, estimator = np.arange(200.0).reshape(100, 2), GradientBoostingRegressor(n_estimators=4)
    with pytest.raises(ValueError, match="loss function that returns other values"):
        estimator.set_params(loss=make_loss(30.01)).fit(X, X[:, 0], checkpoint=checkpoint)
    estimator.set_params(loss=make_loss(30)).fit(X, X[:, 0], checkpoint=checkpoint)
    assert_same_model(estimator, clone(estimator).fit(X, X[:, 0]))


@pytest.mark.parametrize("target", ["late", "grade"])
def test_checkpoint_resumes_only_with_the_same_classification_loss(frame, checkpoint, target):
    def make_loss(second_class_weight):
        def compute_gradients(labels, raw_predictions):
            expected = labels if raw_predictions.ndim == 1 else np.eye(raw_predictions.shape[1])[labels]
            gradients = (raw_predictions - expected).T * np.where(labels == 1, second_class_weight, 1)
            return gradients.T, np.ones_like(raw_predictions)

        return compute_gradients

    def fit_with_loss(loss):
        estimator = make_small_estimator(GradientBoostingClassifier, loss=loss)
        return estimator.fit(frame[FEATURES][:500], frame[target][:500], checkpoint=checkpoint)

    assert_same_model(fit_with_loss(make_loss(2)), fit_with_loss(make_loss(2)))
    with pytest.raises(ValueError, match="loss function that returns other values"):
        fit_with_loss(make_loss(3))
