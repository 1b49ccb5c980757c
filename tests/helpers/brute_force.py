"""Brute-force reference implementations of prediction and split search, which share no code with dasktree."""

from itertools import combinations

import numpy as np
import pandas as pd


def compute_node_masks(model, tree, frame):
    """Return, for each node of a binary tree, the mask of the rows of `frame` that reach it."""
    masks = [np.ones(len(frame), bool)]
    category_offsets = np.cumsum(tree.n_categories) - tree.n_categories
    for node in np.flatnonzero(tree.n_children):
        column, left_child = model.columns[tree.feature[node]], len(masks)
        values = frame[column.name]
        if column.type.is_categorical:
            codes = tree.categories[category_offsets[left_child] :][: tree.n_categories[left_child]]
            goes_left = values.isin([column.categories[code] for code in codes])
        else:
            threshold = column.decode_key(tree.upper_bound[left_child])
            goes_left = values.notna() if threshold is np.inf else values <= threshold
        goes_left = np.where(values.isna(), tree.missing_branch[node] == 0, goes_left)
        masks += [masks[node] & goes_left, masks[node] & ~goes_left]
    return masks


def predict_tree(model, tree, frame):
    """Return the (n_rows, n_outputs) values of the leaves that the rows of `frame` reach."""
    values = np.zeros((len(frame), tree.value.shape[1]))
    for node, mask in enumerate(compute_node_masks(model, tree, frame)):
        values[mask] = tree.value[node]  # Children come later, and overwrite their parent's value.
    return values


def enumerate_left_masks(values):
    """Yield the left child's row mask for every split of one column, with missing values on each side."""
    is_missing = values.isna().to_numpy()
    distinct_values = sorted(values.dropna().unique())
    if pd.api.types.is_numeric_dtype(values):
        left_masks = [values <= threshold for threshold in distinct_values]
    else:
        sizes = range(1, len(distinct_values) + 1)
        left_masks = [values.isin(subset) for size in sizes for subset in combinations(distinct_values, size)]
    for left in left_masks:
        yield left.to_numpy() & ~is_missing
        yield left.to_numpy() | is_missing


def find_best_gain(frame, compute_cost, min_rows):
    """Return the largest decrease in `compute_cost(row_mask)`, or None if `min_rows` allows no split."""
    parent_cost = compute_cost(np.ones(len(frame), bool))
    left_masks = [left for name in frame for left in enumerate_left_masks(frame[name])]
    allowed_masks = [left for left in left_masks if min(left.sum(), (~left).sum()) >= min_rows]
    return max(
        (parent_cost - compute_cost(left) - compute_cost(~left) for left in allowed_masks), default=None
    )


def compute_impurity(criterion, y, weights):
    """Return the impurity of a node, multiplied by its total weight."""
    if criterion == "squared_error":
        return weights @ (y - np.average(y, weights=weights)) ** 2
    proportions = np.array([weights[y == label].sum() for label in np.unique(y)]) / weights.sum()
    if criterion == "gini":
        return weights.sum() * (1 - proportions @ proportions)
    return weights.sum() * (-proportions @ np.log2(proportions))


def make_random_frame(rng, n_rows, n_categories=5):
    """Return columns of distinct floats, tied integers and strings, each of which may have nulls."""
    frame = pd.DataFrame(
        {
            "float": rng.normal(size=n_rows),
            "tied": rng.integers(0, 4, n_rows).astype(float),
            "string": rng.choice(list("abcdefghijklmnop")[:n_categories], n_rows),
        }
    )
    return frame.mask(rng.random(frame.shape) < rng.choice([0, 0.25], 3))
