"""Behavior that C4.5, QUEST and the other classic methods share: raw values, bagging, files and the CLI."""

import json

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from sklearn.base import clone

import dasktree as dt
from dasktree.cli import command_group
from dasktree.dataset.dataset import wrap_binned_data
from dasktree.dataset.loading import DatasetOptions, FitRequirements, load_binned_data
from dasktree.estimators.registry import FAMILIES
from dasktree.learners.base import FrequencyWeightedLearner
from dasktree.learners.forest import make_bootstrap_init
from tests.helpers.assertions import assert_same_model
from tests.helpers.datasets import FEATURES, make_loans, to_dask_frame
from tests.helpers.fault_injection import CountingReader
from tests.helpers.model_files import rewrite_model_file

QUEST_ESTIMATOR = dt.QUESTClassifier(max_depth=3, pruning=None)


@pytest.fixture(scope="module")
def frame():
    return make_loans(6_000)[[*FEATURES, "grade", "risk"]]


def test_dataset_is_reread_once_for_all_fits_that_need_raw_values(frame, tmp_path):
    reader = CountingReader(tmp_path)
    with dt.Dataset(to_dask_frame(frame, [3_000] * 2, reader), "grade", columns=FEATURES) as data:
        dt.C45Classifier(max_depth=2).fit(data)
        assert reader.max_read_count == 2
        models = [clone(QUEST_ESTIMATOR).fit(data) for _ in range(2)]
        dt.CTreeClassifier(max_depth=2).fit(data.where("age > 30"))
        assert reader.max_read_count == 3
    assert_same_model(models[1], clone(QUEST_ESTIMATOR).fit(frame[FEATURES], frame.grade))


def test_view_provides_the_raw_values_of_its_rows_and_columns(frame):
    columns = ["noise", "region", "income"]
    with dt.Dataset(frame, "grade", columns=FEATURES) as data:
        actual = clone(QUEST_ESTIMATOR).fit(data.where("age > 40").select(columns)).to_frame()
    rows = frame[frame.age > 40]
    expected = clone(QUEST_ESTIMATOR).fit(rows[columns], rows.grade).to_frame()
    assert actual.n_samples.tolist() == expected.n_samples.tolist()
    np.testing.assert_allclose(actual.threshold.astype(float), expected.threshold.astype(float), rtol=1e-9)


@pytest.mark.slow
def test_storing_raw_values_does_not_change_local_subtrees(frame):
    estimator = dt.DecisionTreeRegressor(max_surrogates=1)
    options, requirements = DatasetOptions(columns=FEATURES), FitRequirements(needs_raw_values=True)
    with wrap_binned_data(load_binned_data(frame, "risk", options, requirements)) as data:
        assert_same_model(clone(estimator).fit(data), estimator.fit(frame[FEATURES], frame.risk))


@pytest.mark.parametrize("tree", [dt.CTreeRegressor(), dt.GUIDERegressor(max_depth=3, pruning=None)], ids=str)
def test_each_bagged_tree_is_the_tree_of_its_bootstrap_sample(tree):
    rows = make_loans(500)
    X, y = rows[["age", "owner"]], rows.risk
    bagging = dt.BaggingRegressor(tree, n_estimators=3)
    bootstrap_init = make_bootstrap_init(
        None,
        random_state=0,
        n_rows=len(rows),
        n_draws=len(rows),
        keeps_out_of_bag=False,
        tree_indices=range(3),
    )
    tree_predictions = []
    for index in range(3):
        draw_counts = np.empty(len(rows), np.uint8)
        bootstrap_init.count_row_draws(index, 0, len(rows), draw_counts)
        tree_predictions.append(
            clone(tree).fit(X.loc[X.index.repeat(draw_counts)], y.repeat(draw_counts)).predict(X)
        )
    np.testing.assert_allclose(bagging.fit(X, y).predict(X), np.mean(tree_predictions, axis=0), rtol=1e-9)


@pytest.mark.parametrize(
    ("estimator", "message"),
    [
        (dt.BaggingClassifier(dt.AIDRegressor()), "cannot bag AIDRegressor"),
        (dt.BaggingClassifier(dt.RandomForestClassifier()), "'estimator' parameter"),
        (dt.BaggingClassifier(dt.C45Classifier(max_bins=9)), "Pass max_bins=9 to BaggingClassifier"),
        (dt.QUESTClassifier(cv=[0, 1, 2]), "folds of 3 rows, but there are 6,000"),
        (dt.QUESTClassifier(cv=np.zeros(6_000)), "from 2 to 100 folds"),
        (dt.QUESTClassifier(cv=[([0], [1, 2]), ([0], [2])]), "test no row twice"),
    ],
)
def test_invalid_bagging_or_cv_parameters_raise(frame, estimator, message):
    with pytest.raises(ValueError, match=message):
        estimator.fit(frame[FEATURES], frame.grade)


def test_leaf_limit_warns_only_if_it_affects_the_pruned_tree(frame, monkeypatch, recwarn):
    monkeypatch.setattr(FrequencyWeightedLearner, "default_max_leaves", 200)
    dt.QUESTClassifier(cp=0.02, pruning=None).fit(frame[FEATURES], frame.grade)
    assert not recwarn
    with pytest.warns(UserWarning, match="default limit of 200 leaves"):
        assert dt.QUESTClassifier(pruning=None).fit(frame[FEATURES], frame.grade).get_n_leaves() == 200


def find_entry(tree, list_key, entry_key):
    """Return the first entry of a saved tree's list that has the key `entry_key`."""
    return next(entry for entry in tree[list_key] if entry and entry_key in entry)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("estimator", "corrupt_tree"),
    [
        (
            dt.CRUISEClassifier(),
            lambda tree: find_entry(tree, "details", "surrogates")["surrogates"][0].update(feature=99),
        ),
        (
            dt.CRUISEClassifier(),
            lambda tree: find_entry(tree, "details", "surrogates")["surrogates"][0]["branches"].append(0),
        ),
        (
            dt.QUESTClassifier(linear_splits=True),
            lambda tree: tree["details"][0]["lead"].update(branches=[0, 2]),
        ),
        (dt.QUESTClassifier(linear_splits=True), lambda tree: tree["details"][0]["lead"]["centres"].pop()),
        (dt.QUESTClassifier(linear_splits=True), lambda tree: tree["details"][0]["lead"].update(scores=[])),
        (
            dt.GUIDEClassifier(leaf_model="kernel"),
            lambda tree: find_entry(tree, "models", "axes")["values"].pop(),
        ),
        (
            dt.M5Regressor(),
            lambda tree: find_entry(tree, "models", "features")["features"].__setitem__(0, -1),
        ),
        (dt.M5Regressor(), lambda tree: tree["models"].pop()),
        (dt.MARSRegressor(), lambda tree: tree["models"][0]["coefficients"].pop()),
        (dt.RipperClassifier(), lambda tree: tree["details"][0]["lead"]["conditions"][0].update(feature=99)),
    ],
)
def test_invalid_index_in_a_model_file_raises(estimator, corrupt_tree, tmp_path):
    rows = make_loans(400)
    y = rows.risk if "Regressor" in type(estimator).__name__ else rows.grade
    if hasattr(estimator, "pruning"):
        estimator.set_params(pruning=None, max_depth=2)
    path = tmp_path / "model.json"
    estimator.fit(rows[FEATURES], y).save(path)
    rewrite_model_file(path, lambda document: corrupt_tree(document["model"]["trees"][0]))
    with pytest.raises(ValueError, match=r"is damaged: (?!its checksum)"):
        dt.load(path)


@pytest.mark.slow
@pytest.mark.parametrize("family", [name for name in FAMILIES if name not in ("isolation", "boosting")])
def test_cli_trains_shows_and_predicts_with_each_family(family, tmp_path):
    target = "grade" if "Classifier" in FAMILIES[family][0].__name__ else "risk"
    data_path = str(tmp_path / "rows.parquet")
    make_loans(300)[[*FEATURES, target]].to_parquet(data_path)
    model_path, output_directory = str(tmp_path / "model.json"), str(tmp_path / "out")
    for arguments in (
        ["train", data_path, "--target", target, "--model", family, "--out", model_path],
        ["show", model_path],
        ["predict", model_path, data_path, "--out", output_directory],
    ):
        result = CliRunner().invoke(command_group, arguments)
        assert result.exit_code == 0, result.output
    saved_class_name = json.loads((tmp_path / "model.json").read_text())["estimator"]["class"]
    assert saved_class_name == FAMILIES[family][0].__name__
    expected = dt.load(model_path).predict(data_path)
    assert pd.read_parquet(output_directory).prediction.tolist() == expected.tolist()
