"""AID and THAID, compared with a brute-force split search."""

import numpy as np
import pytest

from dasktree import AIDRegressor, THAIDClassifier
from tests.helpers.reference_results import (
    compute_node_row_masks,
    is_nominal,
    list_binary_partitions,
    make_mixed_dataset,
    to_numeric_codes,
)


def compute_squared_error_gain(y, is_left):
    return len(y) * y.var() - sum(len(child) * child.var() for child in (y[is_left], y[~is_left]))


def compute_theta_gain(y, is_left):
    return np.bincount(y[is_left]).max() + np.bincount(y[~is_left]).max() - np.bincount(y).max()


def compute_delta_gain(y, is_left):
    proportions = np.bincount(y) / len(y)
    child_counts = (np.bincount(child, minlength=len(proportions)) for child in (y[is_left], y[~is_left]))
    return sum(np.abs(counts - counts.sum() * proportions).sum() for counts in child_counts)


GAIN_FUNCTIONS = {
    "squared_error": compute_squared_error_gain,
    "theta": compute_theta_gain,
    "delta": compute_delta_gain,
}


def find_best_gain(X, y, compute_gain, min_rows):
    """Try every binary split. Missing values may join either side, or form a separate child."""
    masks = []
    for _, column in X.items():
        is_missing = column.isna().to_numpy()
        partitions = list_binary_partitions(to_numeric_codes(column), is_nominal(column))
        masks += [is_missing, *partitions, *(is_left | is_missing for is_left in partitions)]
    valid_masks = (is_left for is_left in masks if min_rows <= is_left.sum() <= len(y) - min_rows)
    return max((compute_gain(y, is_left) for is_left in valid_masks), default=0)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    ("criterion", "n_classes"), [("squared_error", 0), ("theta", 2), ("theta", 4), ("delta", 3)]
)
def test_each_node_makes_the_best_split_down_to_the_minimum_gain(criterion, n_classes, seed):
    X, y = make_mixed_dataset(seed, n_classes=n_classes, missing_fraction=0.15 if seed else 0)
    y, compute_gain = y.to_numpy(), GAIN_FUNCTIONS[criterion]
    parameters = {"min_samples_leaf": 8, "min_gain_fraction": 0.01}
    model = THAIDClassifier(criterion=criterion, **parameters) if n_classes else AIDRegressor(**parameters)
    tree = model.fit(X, y).model_.trees[0]
    min_gain = 0.01 * len(y) * (1 if n_classes else y.var())
    row_masks = compute_node_row_masks(model, X)
    assert len(tree) > 1
    assert tree.weight.tolist() == row_masks.sum(axis=1).tolist()
    for node, rows in enumerate(row_masks):
        expected = find_best_gain(X[rows], y[rows], compute_gain, min_rows=8)
        assert bool(tree.n_children[node]) == (expected > min_gain - 1e-9)
        if tree.n_children[node]:
            actual = compute_gain(y[rows], row_masks[tree.first_child[node], rows])
            assert [actual, tree.gain[node]] == pytest.approx([expected, expected])


def test_missing_values_can_form_a_separate_child():
    X, y = np.append(np.arange(60.0), np.full(30, np.nan))[:, None], np.repeat([1.0, 5.0], [60, 30])
    assert AIDRegressor().fit(X, y).predict(X) == pytest.approx(y)


@pytest.mark.parametrize(("criterion", "n_nodes"), [("theta", 1), ("delta", 3)])
def test_only_delta_splits_when_both_children_keep_the_majority_class(criterion, n_nodes):
    X, y = np.repeat([0.0, 1.0], 100)[:, None], np.repeat([0, 1], [160, 40])
    assert len(THAIDClassifier(criterion=criterion).fit(X, y).model_.trees[0]) == n_nodes


def test_constant_target_is_not_split():
    X, _ = make_mixed_dataset(0)
    assert len(AIDRegressor(min_gain_fraction=0).fit(X, np.full(len(X), 0.1)).model_.trees[0]) == 1
