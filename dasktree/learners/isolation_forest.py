"""Isolation trees (Liu, Ting and Zhou 2008).

Each tree splits a small sample of rows at random, and anomalies end up in shallow leaves. The samples are so
small that the trees grow here in NumPy, all at once and one depth at a time, without an executor.

The trees split on sort keys, the order-preserving int64 encoding of the exact values (or a category's index).
Bins would hide exactly what the method measures: how far the extreme values lie from the others. A missing
value has the key `MISSING_KEY`, which is below all others, and no key exceeds `MAX_KEY`.
"""

from collections.abc import Sequence

import numpy as np

from dasktree.engine.fixed_point import COUNT, SUM
from dasktree.engine.grower import assemble_trees
from dasktree.engine.nodes import Nodes, Splits
from dasktree.model.anomaly_scores import get_average_path_length
from dasktree.model.schema import Column
from dasktree.model.sort_keys import MAX_KEY, MISSING_KEY, floats_to_keys, keys_to_floats
from dasktree.model.tree import Tree
from dasktree.utils.typing import Array


def grow_isolation_trees(
    columns: Sequence[Column], keys: Array, samples: Array, n_features: int, rng: np.random.Generator
) -> list[Tree]:
    """Grow one isolation tree per sample, each on a random subset of `n_features` features.

    `keys` is the (n_columns, n_rows) array of sort keys, and `samples` the (n_trees, sample_size) array of
    row indices. A node's value is its depth plus the average path length of a random tree on its rows.
    """
    n_trees, sample_size = samples.shape
    feature_masks = rng.permuted(np.tile(np.arange(len(columns)) < n_features, (n_trees, 1)), axis=1)
    # A node's three sums are its row count, its weight (the same) and, in the column SUM, its depth.
    frontier = roots = Nodes.make_roots(np.arange(n_trees), SUM + 1)
    roots.sums[:] = sample_size, sample_size, 0
    rows, splits_by_depth = samples.ravel(), list[Splits]()
    # The depth limit is ceil(log2(sample_size)).
    while len(rows) and (not splits_by_depth or 2**frontier.depth < sample_size):
        splits, rows = _split_frontier(columns, keys, frontier, rows, feature_masks[frontier.root_index], rng)
        splits_by_depth.append(splits)
        frontier = frontier.make_children(splits)
    return [grown.tree for grown in assemble_trees(roots, splits_by_depth, _compute_path_lengths)]


def _compute_path_lengths(node_sums: Array) -> Array:
    """Return each node's depth plus c(n), the average path length of a random tree on its n rows."""
    row_counts, indices = np.unique(node_sums[:, COUNT, None], return_inverse=True)
    average_lengths = np.array([get_average_path_length(int(count)) for count in row_counts])
    return node_sums[:, SUM:] + average_lengths[indices]


def _split_frontier(
    columns: Sequence[Column],
    keys: Array,
    frontier: Nodes,
    rows: Array,
    feature_masks: Array,
    rng: np.random.Generator,
) -> tuple[Splits, Array]:
    """Split each node at random, on one of its allowed features that is not constant in the node.

    `rows` holds the row indices grouped by node, and `feature_masks` has the shape (n_nodes, n_columns).
    Return the splits, and the rows of the split nodes grouped by child.
    """
    sizes = frontier.sums[:, COUNT].astype(np.int64)
    starts = sizes.cumsum() - sizes
    # The feature with the highest random priority is selected. An ineligible feature has priority zero.
    priorities = rng.random(feature_masks.shape) * feature_masks
    for feature, feature_keys in enumerate(keys):
        values = feature_keys[rows]
        priorities[:, feature] *= np.minimum.reduceat(values, starts) < np.maximum.reduceat(values, starts)
    is_split = priorities.max(axis=1) > 0
    features = priorities.argmax(axis=1)[is_split]
    rows, sizes = rows[is_split.repeat(sizes)], sizes[is_split]
    n_splits, starts = len(sizes), sizes.cumsum() - sizes

    row_split_indices = np.arange(n_splits).repeat(sizes)
    values = keys[features[row_split_indices], rows]
    is_float = np.array([column.type.is_float for column in columns])[features]
    thresholds = _draw_thresholds(values, starts, is_float, rng)
    missing_branch = np.where(thresholds == MAX_KEY, 1, rng.integers(0, 2, n_splits))
    goes_right = np.where(
        values == MISSING_KEY, missing_branch[row_split_indices], values > thresholds[row_split_indices]
    )

    # A categorical split replaces its threshold with a list of the left child's categories.
    n_categories, categories = np.zeros((n_splits, 2), np.int64), [np.empty(0, np.int64)]
    is_categorical = np.array([column.type.is_categorical for column in columns])[features]
    for split in np.flatnonzero(is_categorical):
        node_rows = slice(starts[split], starts[split] + sizes[split])
        pooled_key = len(columns[features[split]].categories)
        left_keys = _draw_left_categories(values[node_rows], pooled_key, rng)
        goes_right[node_rows] = ~np.isin(values[node_rows], left_keys)
        missing_branch[split], thresholds[split] = MISSING_KEY not in left_keys, MAX_KEY
        categories.append(left_keys[left_keys != MISSING_KEY])
        n_categories[split, 0] = len(categories[-1])

    row_child_indices = 2 * row_split_indices + goes_right
    child_sizes = np.bincount(row_child_indices, minlength=2 * n_splits)
    splits = Splits(
        node_id=frontier.node_id[is_split],
        root_index=frontier.root_index[is_split],
        feature=features,
        gain=np.ones(n_splits),
        missing_branch=missing_branch,
        n_children=np.full(n_splits, 2),
        upper_bound=np.column_stack([thresholds, np.full(n_splits, MAX_KEY)]).ravel(),
        n_categories=n_categories.ravel(),
        child_sums=np.column_stack([child_sizes, child_sizes, np.full(2 * n_splits, frontier.depth + 1.0)]),
        categories=np.concatenate(categories),
    )
    return splits, rows[row_child_indices.argsort(kind="stable")]


def _draw_thresholds(values: Array, starts: Array, is_float: Array, rng: np.random.Generator) -> Array:
    """Draw each node's threshold uniformly between its minimum and maximum value, as a sort key.

    If a node has only one non-missing value, the result is `MAX_KEY`: all values go left, and the missing
    ones go right.
    """
    min_keys = np.minimum.reduceat(np.where(values == MISSING_KEY, MAX_KEY, values), starts)
    max_keys = np.maximum.reduceat(values, starts)
    fractions = rng.random(len(starts))
    min_values, max_values = (
        np.nan_to_num(np.where(is_float, keys_to_floats(keys), keys)) for keys in (min_keys, max_keys)
    )
    drawn_values = (1 - fractions) * min_values + fractions * max_values
    # 2**63 - 1024 is the largest float64 that fits in an int64.
    integer_keys = np.floor(drawn_values.clip(-(2.0**63), 2.0**63 - 1024)).astype(np.int64)
    thresholds = np.where(is_float, floats_to_keys(drawn_values), integer_keys)
    # Clipping guarantees that both children receive rows, despite rounding.
    thresholds = thresholds.clip(min_keys, np.maximum(max_keys - 1, min_keys))
    return np.where(min_keys < max_keys, thresholds, MAX_KEY)


def _draw_left_categories(values: Array, pooled_key: int, rng: np.random.Generator) -> Array:
    """Divide a node's categories into two random non-empty sets, and return the left child's set.

    Unseen categories go right, so the right child gets the smaller set of rows, where they appear more
    anomalous. But `pooled_key`, the one key that all rare categories share, cannot be listed in a split and
    must go right.
    """
    categories, counts = np.unique(values, return_counts=True)
    is_left = rng.permutation(len(categories)) < rng.integers(1, len(categories))
    has_pooled = categories[-1] == pooled_key
    swaps_sides = is_left[-1] if has_pooled else 2 * counts[is_left].sum() < len(values)
    return categories[is_left != swaps_sides]
