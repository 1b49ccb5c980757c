"""`eval_set`, early stopping, and the automatic choice of the number of rounds and the learning rate."""

import dask.dataframe as dd
import numpy as np
import pytest
from sklearn.base import clone
from sklearn.metrics import log_loss

import dasktree
from dasktree import Checkpoint, Dataset, GradientBoostingClassifier, GradientBoostingRegressor
from dasktree.engine.local_executor import LocalExecutor
from tests.helpers.assertions import assert_same_model
from tests.helpers.datasets import FEATURES, make_loans, to_dask_frame, write_parquet_files
from tests.helpers.fault_injection import inject_before_passes

ESTIMATOR = GradientBoostingClassifier(n_estimators=200, learning_rate=0.4, max_depth=4, n_iter_no_change=5)


@pytest.fixture(scope="module")
def frames():
    """A training frame and a test frame."""
    frame = make_loans(3000)[[*FEATURES, "grade"]]
    return frame[:2000], frame[2000:]


def test_history_has_the_loss_of_each_round_and_the_model_ends_at_the_best(frames, tmp_path):
    train, test = frames
    clone(ESTIMATOR).fit(train, "grade", eval_set=test).save(tmp_path / "model.json")
    model = dasktree.load(tmp_path / "model.json")
    history, best = model.history_, model.best_iteration_
    assert (history.validation.idxmin(), len(history), history.columns.name) == (best, best + 5, "log_loss")
    for n_rounds in (best + 5, 1, best):
        fixed = clone(ESTIMATOR).set_params(n_estimators=n_rounds, n_iter_no_change=None).fit(train, "grade")
        for name, frame in (("train", train), ("validation", test)):
            expected = log_loss(frame.grade, fixed.predict_proba(frame))
            assert history[name][n_rounds] == pytest.approx(expected, rel=1e-12)
    assert_same_model(model, fixed)


def test_every_eval_set_format_gives_the_same_history(frames, tmp_path, client):
    train, test = frames
    expected = clone(ESTIMATOR).fit(train, "grade", eval_set=test)
    directory = write_parquet_files(test, tmp_path, 3)
    unbalanced = to_dask_frame(test[test.columns[::-1]], [0, 1000, 0])
    with Dataset(dd.from_pandas(train, 3), "grade") as data:
        for eval_set in (
            (test[FEATURES], test.grade),
            [(test, "grade")],
            directory,
            unbalanced,
            Dataset(directory, "grade"),
        ):
            model = clone(ESTIMATOR).fit(data, eval_set=eval_set)
            assert_same_model(model, expected)
            assert model.history_.equals(expected.history_)
    assert clone(ESTIMATOR).fit(train, "grade", eval_set=unbalanced).history_.equals(expected.history_)


def test_eval_view_on_a_subset_of_the_workers_gives_the_global_metric(client):
    frame = make_loans(120_000)[[*FEATURES, "grade"]].assign(id=np.arange(120_000))
    histories = []
    for source in (frame, dd.from_pandas(frame, 5)):
        data = Dataset(source, "grade", drop="id")
        test = data.where("id >= 119000 and grade <> 'A'")
        model = clone(ESTIMATOR).set_params(n_estimators=6, eval_metric="error")
        model.fit(data.where("id < 119000").drop("noise"), eval_set=test)
        histories.append(model.history_)
        assert model.history_.validation[model.best_iteration_] == pytest.approx(1 - model.score(test))
    assert histories[0].equals(histories[1])


def test_validation_fraction_is_held_out_without_an_eval_set(frames):
    train, _ = frames
    model = clone(ESTIMATOR).set_params(validation_fraction=0.25).fit(train, "grade")
    assert len(model.history_) == model.best_iteration_ + 5 < 100
    assert model.model_.trees[0].n_samples[0] == pytest.approx(1500, abs=60)


def test_explicit_parameters_override_the_automatic_choice(frames):
    train, test = frames
    for parameters, n_rounds, learning_rate in [
        ({"n_estimators": 150, "learning_rate": 0.9}, 150, 0.9),
        ({"n_estimators": 7}, 7, 0.1),
        ({"learning_rate": 0.3}, 100, 0.3),
    ]:
        model = GradientBoostingRegressor(**parameters).fit(train, "age", eval_set=test)
        assert model.n_estimators_ == len(model.history_) == n_rounds
        assert model.learning_rate_ == learning_rate
    assert GradientBoostingRegressor(max_depth=2).fit(train, "income is null").get_depth() <= 2


@pytest.mark.slow
def test_automatic_total_shrinkage_grows_with_the_signal():
    rng = np.random.default_rng(0)
    X, noise = rng.normal(size=(4000, 5)), rng.normal(size=4000)
    signal = np.sin(3 * X[:, 0]) * X[:, 1]
    noise_model, signal_model = (GradientBoostingRegressor().fit(X[:3000], y[:3000]) for y in (noise, signal))
    assert noise_model.score(X[3000:], noise[3000:]) > -0.01
    assert signal_model.score(X[3000:], signal[3000:]) > 0.9
    noise_shrinkage = noise_model.n_estimators_ * noise_model.learning_rate_
    assert 10 * noise_shrinkage < signal_model.n_estimators_ * signal_model.learning_rate_


def test_uninformative_high_cardinality_feature_has_low_importance():
    random_ids = np.random.default_rng(1).integers(0, 800, 20_000).astype(str)
    frame = make_loans(20_000)[[*FEATURES, "late"]].assign(random_id=random_ids)
    assert GradientBoostingClassifier(n_estimators=60).fit(frame, "late").feature_importances_[-1] < 0.03


@pytest.mark.slow
@pytest.mark.parametrize("estimator", [ESTIMATOR, GradientBoostingClassifier()], ids=["explicit", "auto"])
def test_resumed_fit_stops_at_the_same_round(estimator, frames, tmp_path):
    (train, test), path = frames, tmp_path / "checkpoint.json"

    def interrupt_after_checkpoint(executor):
        if path.exists():
            raise KeyboardInterrupt

    checkpoint, expected = Checkpoint(path, 0), clone(estimator).fit(train, "grade", eval_set=test)
    with (
        pytest.raises(KeyboardInterrupt),
        inject_before_passes(dict.fromkeys(range(25, 5000), interrupt_after_checkpoint), LocalExecutor),
    ):
        clone(estimator).fit(train, "grade", eval_set=test, checkpoint=checkpoint)
    for _ in range(2):  # Resume from the unfinished checkpoint, and then from the finished one.
        model = clone(estimator).fit(train, "grade", eval_set=test, checkpoint=checkpoint.url)
        assert_same_model(model, expected)
        assert model.history_.equals(expected.history_)


def test_invalid_eval_set_error_names_the_cause(frames):
    train, test = frames
    for eval_set, message in [
        (test.assign(grade="Z"), "class 'Z'"),
        (test.drop(columns="age"), "no column 'age'"),
        (test.assign(age="old"), "'age' contained numbers"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            clone(ESTIMATOR).fit(train, "grade", eval_set=eval_set)


def test_warm_start_keeps_its_rounds_learning_rate_and_link():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(3000, 3))
    model = GradientBoostingRegressor(warm_start=True).fit(X[:1000], X[:1000, 0] + rng.normal(size=1000))
    n_rounds, learning_rate = model.n_estimators_, model.learning_rate_
    model.set_params(n_estimators=n_rounds + 200, n_iter_no_change=5).fit(X, 3 * X[:, 1])
    assert (model.n_estimators_, model.learning_rate_) == (n_rounds + 200, learning_rate)
    with pytest.raises(ValueError, match=r"\(link 'exp'\): the existing model has link 'identity'"):
        model.set_params(loss="poisson").fit(X, X[:, 0] ** 2)
