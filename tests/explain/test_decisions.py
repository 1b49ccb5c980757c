"""Tests of `decide` and `decide_leaves`, which choose the action with the best expected utility or cost."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

import dasktree as dt
from tests.helpers.datasets import FEATURES, make_loans

# The columns are deliberately not in the order of `classes_`.
UTILITIES = pd.DataFrame({"C": [-9, -1, 0], "A": [5, 2, 0], "B": [1, 1.5, 0]}, ["lend", "insure", "decline"])
TRAIN = make_loans(600)
TEST = make_loans(200, seed=1).set_axis(range(500, 700))


@pytest.fixture(scope="module")
def tree():
    return dt.DecisionTreeClassifier(max_depth=3).fit(TRAIN[FEATURES], TRAIN.grade)


@pytest.mark.parametrize(
    "model",
    [
        dt.C45Classifier(max_depth=3),
        dt.RipperClassifier(),
        dt.RandomForestClassifier(n_estimators=3, max_depth=3),
        dt.GradientBoostingClassifier(n_estimators=5),
    ],
    ids=lambda model: type(model).__name__,
)
def test_decide_selects_action_with_best_expected_payoff(model):
    model.fit(TRAIN[FEATURES], TRAIN.grade)
    expected_utilities = model.predict_proba(TEST) @ UTILITIES[model.classes_].T.to_numpy()
    expected_actions = list(UTILITIES.index[expected_utilities.argmax(axis=1)])
    by_utility, by_cost = model.decide(TEST, UTILITIES), model.decide(TEST, costs=-UTILITIES)
    assert by_utility.action.tolist() == by_cost.action.tolist() == expected_actions
    assert by_utility.expected_utility.to_numpy() == pytest.approx(expected_utilities.max(axis=1))
    assert by_cost.expected_cost.to_numpy() == pytest.approx(-expected_utilities.max(axis=1))
    assert by_utility.index.equals(TEST.index)


def test_decide_accepts_dicts_lists_and_extra_classes(tree):
    lists_in_class_order = UTILITIES[tree.classes_].T.to_dict("list")
    for utilities in (UTILITIES.to_dict("index"), lists_in_class_order, UTILITIES.assign(other=7)):
        pd.testing.assert_frame_equal(tree.decide(TEST, utilities), tree.decide(TEST, UTILITIES))


@pytest.mark.parametrize("actions", [("b", "a"), (7, 3), (True, False), (0.5, "none"), ((1, 2), (3, 4))])
def test_first_action_wins_tie(tree, actions):
    utilities = {action: [0.1, 0.2, 0.3] for action in actions}
    assert set(tree.decide(TEST, utilities).action) == {actions[0]}
    assert set(tree.decide_leaves(utilities).action) == {actions[0]}


def test_decide_is_lazy_for_dask_frames_and_files(tree, tmp_path):
    computed_sizes = []

    def record_size(partition):
        computed_sizes.append(len(partition))
        return partition

    dask_frame = dd.from_pandas(TEST, npartitions=3)
    from_dask = tree.decide(
        dask_frame.map_partitions(record_size, meta=dask_frame._meta), UTILITIES, keep="grade"
    )
    assert not any(computed_sizes)
    TEST.to_parquet(tmp_path / "test.parquet", index=False)
    from_file = tree.decide(tmp_path / "test.parquet", UTILITIES, keep="grade")
    expected = tree.decide(TEST, UTILITIES, keep="grade")
    assert list(expected) == ["grade", "action", "expected_utility"]
    for lazy_result in (from_dask, from_file):
        assert lazy_result.compute().to_dict("list") == expected.to_dict("list")


def test_decide_rejects_kept_column_named_like_result(tree):
    with pytest.raises(ValueError, match="action"):
        tree.decide(TEST.assign(action=1), UTILITIES, keep="action")


def test_decide_leaves_selects_best_action_for_each_leaf(tree):
    leaves = tree.decide_leaves(UTILITIES)
    probabilities = tree.to_frame().loc[leaves.node, [f"probability_{label}" for label in UTILITIES]]
    expected_utilities = probabilities.to_numpy() @ UTILITIES.T.to_numpy()
    assert leaves.action.tolist() == UTILITIES.index[expected_utilities.argmax(axis=1)].tolist()
    assert leaves.expected_utility.to_numpy() == pytest.approx(expected_utilities.max(axis=1))
    assert leaves.action.nunique() > 1


def test_decide_leaves_rejects_ensemble():
    with pytest.raises(ValueError, match="Use decide"):
        dt.RandomForestClassifier(n_estimators=2).fit(TRAIN[FEATURES], TRAIN.grade).decide_leaves(UTILITIES)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "either utilities or costs; got neither"),
        ({"utilities": UTILITIES, "costs": UTILITIES}, "either utilities or costs; got both"),
        ({"costs": {}}, "one row for each action"),
        ({"costs": UTILITIES.to_numpy()}, "costs must be a DataFrame or a dict; got ndarray"),
        ({"costs": pd.concat([UTILITIES, UTILITIES])}, "one row for each action"),
        ({"costs": UTILITIES.T}, "no value for the class 'A'"),
        ({"costs": {"go": [1, 2]}}, "'go' requires a finite number for each"),
        ({"costs": {"go": [1, 2, np.inf]}}, "finite number"),
        ({"costs": {"go": [1, 2, None]}}, "finite number"),
        ({"costs": {"go": [1, 2, "much"]}}, "finite number"),
        ({"costs": {"go": 1}}, "finite number"),
    ],
)
def test_invalid_payoff_matrix_raises(tree, arguments, message):
    with pytest.raises(ValueError, match=message):
        tree.decide(TEST, **arguments)
    with pytest.raises(ValueError, match=message):
        tree.decide_leaves(**arguments)
