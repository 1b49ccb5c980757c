"""Saved and exported models contain no values from columns or rows that the model does not use."""

import pickle
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone, is_regressor

import dasktree as dt
from dasktree.estimators.checkpoint import Checkpointer
from dasktree.model.sort_keys import floats_to_keys
from tests.helpers.assertions import assert_same_model
from tests.helpers.datasets import make_loans
from tests.helpers.export_runtimes import assert_onnx_and_treelite_match

SALARY = 987_654.0  # A distinctive value to search for in the outputs.


@pytest.fixture(scope="module")
def data():
    """(X, y), where y depends only on the column `x`, so no model uses the other columns."""
    rng = np.random.default_rng(0)
    tiers = ["secret-b", "secret-a"]
    X = pd.DataFrame(
        {
            "x": np.arange(300) % 2 * 1.0,
            "email": [f"secret{index}@example.org" for index in range(300)],
            "tier": pd.Categorical(rng.choice(tiers, 300), tiers, ordered=True),
            "salary": rng.choice([1.0, SALARY], 300),
        }
    )
    return X, X.x > 0


@pytest.mark.parametrize(
    "estimator",
    [
        dt.DecisionTreeClassifier(),
        dt.CTreeClassifier(),
        dt.GradientBoostingClassifier(n_estimators=2, max_depth=1),
    ],
    ids=repr,
)
def test_no_output_contains_a_value_of_an_unused_column(data, estimator, tmp_path):
    X, y = data
    model = clone(estimator).fit(X, y, checkpoint=tmp_path / "checkpoint.json")
    assert model.model_.used_input_names == ["x"]
    model.save(tmp_path / "model.json")
    outputs = [path.read_bytes() for path in tmp_path.iterdir()]
    outputs += [
        model.to_onnx().SerializeToString(),
        model.to_treelite().serialize_bytes(),
        pickle.dumps(model),
    ]
    outputs += [model.to_html().encode(), model.describe().encode()]
    sort_key = int(floats_to_keys(np.array([SALARY]))[0])
    for value in (b"secret", b"987654", b"987,654", str(sort_key).encode(), sort_key.to_bytes(8, "little")):
        assert [index for index, output in enumerate(outputs) if value in output] == []
    assert (dt.load(tmp_path / "model.json").predict(X) == y).all()
    assert_onnx_and_treelite_match(model, X)


def test_partial_dependence_reads_categories_of_an_unused_column_from_the_data(data):
    X, y = data
    model = dt.DecisionTreeClassifier().fit(X, y)
    assert model.partial_dependence(X, "tier").index.tolist() == ["secret-b", "secret-a"]
    dependence = model.partial_dependence(X, "email")
    assert dependence.index.isin(X.email).all()
    assert (dependence == 0.5).all(axis=None)


@pytest.mark.parametrize("tree_type", [dt.DecisionTreeRegressor, dt.CTreeRegressor])
def test_resumed_fit_splits_a_column_that_its_checkpoint_did_not_use(tmp_path, tree_type):
    frame, path = make_loans(2_000), tmp_path / "checkpoint.json"
    X, y = frame[["owner", "region"]], frame.risk + 10 * frame.owner
    save_if_due = Checkpointer.save_if_due

    def save_and_interrupt(checkpointer, progress):
        save_if_due(checkpointer, progress)
        if path.exists():
            raise KeyboardInterrupt

    with (
        mock.patch.object(Checkpointer, "save_if_due", save_and_interrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        tree_type(max_depth=3).fit(X, y, checkpoint=dt.Checkpoint(path, interval=0))
    assert dt.load(path).model_.used_input_names == ["owner"]
    resumed = tree_type(max_depth=3).fit(X, y, checkpoint=path)
    assert resumed.model_.used_input_names == ["owner", "region"]
    assert_same_model(resumed, tree_type(max_depth=3).fit(X, y))


def test_warm_start_splits_a_column_that_the_model_did_not_use():
    frame = make_loans(2_000)
    X, y = frame[["owner", "region"]], frame.risk + 10 * frame.owner
    model = dt.GradientBoostingRegressor(n_estimators=1, learning_rate=1.0, max_depth=1, warm_start=True)
    expected = clone(model).set_params(n_estimators=3).fit(X, y)
    assert model.fit(X, y).model_.columns[1].categories == ()
    assert model.set_params(n_estimators=3).fit(X, y).model_.used_input_names == ["owner", "region"]
    assert_same_model(model, expected)


@pytest.mark.parametrize(
    "estimator",
    [
        dt.GradientBoostingClassifier(n_estimators=5),
        dt.ID3Classifier(),
        dt.OneRClassifier(),
        dt.M5PrimeRegressor(),
        dt.MARSRegressor(),
        dt.IsolationForest(n_estimators=5),
    ],
    ids=lambda estimator: type(estimator).__name__,
)
def test_model_fitted_on_a_view_contains_no_value_of_excluded_rows(estimator, tmp_path):
    frame = make_loans(900)[["region", "age", "risk"]]
    is_excluded = frame.index % 3 == 0
    frame.loc[is_excluded, "region"] = frame.region + "-secret"
    frame.loc[0, "age"] = 987_654
    target = "risk" if is_regressor(estimator) else "risk > 0.5"
    with dt.Dataset(frame.assign(is_excluded=is_excluded), target, drop="is_excluded") as dataset:
        clone(estimator).fit(dataset.where("NOT is_excluded")).save(tmp_path / "model.json")
    model = dt.load(tmp_path / "model.json")
    assert "region" in model.model_.used_input_names
    for output in ((tmp_path / "model.json").read_text(), model.to_html()):
        assert "secret" not in output
        assert "987654" not in output.replace(",", "")
    expected = clone(estimator).fit(dt.Dataset(frame[~is_excluded], target))
    pd.testing.assert_frame_equal(model.predict_frame(frame), expected.predict_frame(frame))


def test_categories_absent_from_a_view_are_unseen_in_eval_sets_and_added_by_warm_start():
    frame = make_loans(900)[["region", "age", "late"]]
    with dt.Dataset(frame, "late") as dataset:
        train_view, eval_view = dataset.where("region < 'r2'"), dataset.where("region >= 'r2'")
        model = dt.GradientBoostingClassifier(n_estimators=3).fit(train_view, eval_set=eval_view)
        assert model.history_.validation.iloc[-1] == pytest.approx(model.evaluate(eval_view)["log_loss"])
        expected = clone(model).set_params(warm_start=True).fit(frame[frame.region < "r2"], "late")
        expected.set_params(n_estimators=6).fit(frame[frame.region >= "r2"], "late")
        model.set_params(warm_start=True, n_estimators=6).fit(eval_view)
    np.testing.assert_allclose(model.predict_proba(frame), expected.predict_proba(frame), atol=1e-9)
