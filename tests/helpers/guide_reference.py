"""Brute-force statistics and tree inspection that the tests of GUIDE share."""

import copy
import math
from dataclasses import replace

import numpy as np
import pandas as pd
from scipy import integrate, stats

from tests.helpers.reference_results import compute_node_row_masks


def compute_row_masks(model, X):
    """Return whether each row passes through each node, as (n_nodes, n_rows), for a tree with leaf models."""
    constant_model = copy.copy(model)
    constant_model.model_ = replace(model.model_, trees=(replace(model.model_.trees[0], leaf_models=None),))
    return compute_node_row_masks(constant_model, X)


def iterate_splits(model, X):
    """Yield each split's row mask, feature name, mask of its rows that go left, and `SplitInfo`."""
    tree, row_masks = model.model_.trees[0], compute_row_masks(model, X)
    assert len(tree) > 1
    for node in np.flatnonzero(tree.n_children):
        goes_left = row_masks[tree.first_child[node]][row_masks[node]]
        yield row_masks[node], X.columns[tree.feature[node]], goes_left, tree.split_info[node]


def is_numeric(x):
    return x.dtype == float


def encode_categories(x):
    """Return an integer code for each value, treating missing as one more category."""
    return pd.factorize(x, use_na_sentinel=False)[0]


def compute_pearson_statistic(groups, labels):
    """Return Pearson's chi-square statistic and its degrees of freedom."""
    result = stats.chi2_contingency(stats.contingency.crosstab(groups, labels).count, correction=False)
    return result.statistic, result.dof


def compute_chi_square_log_p(statistic, dof):
    """Return the log p-value, by numerical integration where SciPy's underflows."""
    if statistic < 1000:
        return stats.chi2.logsf(statistic, dof)
    area, _ = integrate.quad(lambda t: (1 + t / statistic) ** (dof / 2 - 1) * math.exp(-t / 2), 0, np.inf)
    return stats.chi2.logpdf(statistic, dof) + math.log(area)


def list_left_masks(x):
    """Return the left child of every binary split as (n_splits, n_rows), with missing values on each side."""
    if is_numeric(x):
        values = np.asarray(x)
        is_below = values <= np.unique(values[~np.isnan(values)])[:, None]
        return np.concatenate([is_below, is_below | np.isnan(values)])
    codes = encode_categories(x)
    subsets = np.arange(1, 2 ** codes.max())[:, None]
    return ((subsets >> codes) & 1).astype(bool)


def compute_split_errors(left_masks, targets, min_rows):
    """Return the children's sum of squared errors for each split, or infinity if a child is too small.

    If the targets are class indicators, this is the children's weighted Gini impurity.
    """
    targets, errors = targets.reshape(len(targets), -1), 0
    for masks in (left_masks, ~left_masks):
        n_rows = masks.sum(axis=1)
        explained = ((masks @ targets) ** 2).sum(axis=1) / np.maximum(n_rows, 1)
        errors = errors + np.where(n_rows >= min_rows, -explained, np.inf)
    return errors + (targets**2).sum()
