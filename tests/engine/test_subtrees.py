"""Subtrees that are grown from gathered rows are identical to those grown by level-wise passes."""

from unittest import mock

import numpy as np
import pytest
from sklearn.base import clone

import dasktree as dt
from dasktree.engine import subtree_kernel
from dasktree.engine.subtree_builder import SubtreeTask
from dasktree.engine.subtree_scheduler import SubtreeScheduler
from dasktree.learners import forest
from dasktree.learners.base import BaseTreeLearner
from tests.helpers.assertions import assert_same_model
from tests.helpers.datasets import FEATURES, make_loans, to_dask_frame
from tests.helpers.estimator_cases import get_target_name

DEEP_TREE_CASES = [
    (dt.RandomForestClassifier(5, oob_score=True, class_weight="balanced"), "grade"),
    (dt.ExtraTreesRegressor(3, min_samples_leaf=3, monotonic_cst={"income": -1}), "risk"),
    (dt.RandomForestClassifier(3, max_leaf_nodes=700), "late"),
    (dt.DecisionTreeRegressor(), "age"),
    (dt.GradientBoostingClassifier(n_estimators=2, max_depth=13, subsample=0.8, max_features=3), "grade"),
    (dt.GradientBoostingRegressor(n_estimators=2, max_depth=13, interaction_cst="pairwise"), "risk"),
]


@pytest.fixture(scope="module")
def large_frame():
    frame = make_loans(70_000)
    return frame.assign(other=frame.noise * frame.income)


def disable_offloading(monkeypatch):
    monkeypatch.setattr(
        SubtreeScheduler, "offload_small_nodes", lambda self, frontier, splittable: np.zeros_like(splittable)
    )


@pytest.mark.parametrize("weight", [None, "weight"])
@pytest.mark.parametrize(
    "estimator",
    [
        dt.DecisionTreeClassifier(criterion="entropy", min_impurity_decrease=1e-3),
        dt.DecisionTreeRegressor(max_features=1, min_samples_split=6),
        dt.DecisionTreeRegressor(max_leaf_nodes=40),
        dt.ExtraTreesClassifier(5, max_features=2),
        dt.RandomForestRegressor(5, oob_score=True, min_samples_leaf=3),
        dt.GradientBoostingClassifier(n_estimators=4, subsample=0.7, random_cuts=0.5, l1_regularization=0.5),
        dt.GradientBoostingRegressor(n_estimators=4, loss="quantile", colsample_bytree=0.7, max_features=2),
    ],
    ids=repr,
)
def test_fused_kernel_matches_level_wise_growth(estimator, weight, monkeypatch):
    frame = make_loans(1200)
    frame["risk"] = frame.risk.round()  # This gives some nodes a constant target.
    kernel_spy = mock.Mock(wraps=subtree_kernel._split_nodes)
    monkeypatch.setattr(subtree_kernel, "_split_nodes", kernel_spy)
    monkeypatch.setattr(subtree_kernel, "_INITIAL_CAPACITY", 64)  # The output arrays must then be enlarged.
    with dt.Dataset(frame, get_target_name(estimator), columns=FEATURES, weight=weight) as data:
        fused_model = clone(estimator).fit(data)
        assert kernel_spy.called
        disable_offloading(monkeypatch)
        assert_same_model(fused_model, clone(estimator).fit(data))


@pytest.mark.filterwarnings("ignore:A tree stopped")
@pytest.mark.parametrize(("estimator", "target"), DEEP_TREE_CASES, ids=lambda value: type(value).__name__)
def test_offloading_small_nodes_does_not_change_the_model(
    estimator, target, large_frame, client, monkeypatch
):
    monkeypatch.setattr(BaseTreeLearner, "default_max_leaves", 3000)
    X, y = large_frame[[*FEATURES, "other"]].drop(columns=target, errors="ignore"), large_frame[target]
    with mock.patch.object(SubtreeTask, "run", autospec=True, side_effect=SubtreeTask.run) as run_spy:
        offloaded_model = clone(estimator).fit(X, y)
    assert run_spy.called
    cluster_model = clone(estimator).fit(to_dask_frame(X.assign(y=y), [30_000, 0, 40_000]), "y")
    assert_same_model(cluster_model, offloaded_model)

    disable_offloading(monkeypatch)
    monkeypatch.setattr(forest, "_MAX_CONCURRENT_TREES", 2)
    level_wise_model = clone(estimator).fit(X, y)
    assert_same_model(level_wise_model, offloaded_model)
    assert level_wise_model.model_.fit_metadata == offloaded_model.model_.fit_metadata
