"""Data, brute-force statistics and assertions that the tests of FACT, QUEST and CRUISE share.

A *reference split* is a function `(X, y, class_weights)` that returns a branch for each row of one node. In
these helpers, `x` is a column of a data frame, `values` are its numeric values or discriminant coordinates
with NaN for missing, and `y` holds class indices from 0 to 2.
"""

import numpy as np
import pandas as pd
import pytest
from scipy import linalg, stats

N_CLASSES = 3
_NO_MIN_LEAF = {"min_samples_leaf": 1e-9}  # With priors or costs, a row can weigh less than 1.
WITH_PRIORS = _NO_MIN_LEAF | {"priors": [0.2, 0.3, 0.5]}
WITH_COSTS = _NO_MIN_LEAF | {"costs": [[0, 1, 1], [2, 0, 1], [3, 3, 0]]}

parametrize_data_and_costs = pytest.mark.parametrize(
    ("n_rows", "missing_fraction", "cost_parameters"),
    [(600, 0.0, {}), (600, 0.15, {}), (3000, 0.1, {}), (600, 0.0, WITH_PRIORS), (600, 0.0, WITH_COSTS)],
)


def make_three_class_data(n_rows, missing_fraction=0.0, seed=0):
    """Generate classes of unequal size that differ in means, variances and category frequencies."""
    rng = np.random.default_rng(seed)
    y = rng.choice(N_CLASSES, n_rows, p=[0.45, 0.35, 0.2])
    category_codes = np.where(rng.random(n_rows) < 0.35, 2 * y, rng.integers(6, size=n_rows))
    columns = {
        "normal": rng.normal(0.8 * y),
        "skewed": rng.lognormal(0.8 * (y == 1)),
        "unequal_variance": rng.normal(0, 1 + 2 * (y == 2)),
        "integer": rng.poisson(4 + y).astype(float),
        "category": np.array(list("abcdef"), object)[category_codes],
    }
    X = pd.DataFrame(columns)
    return X.mask(rng.random(X.shape) < missing_fraction), y


def is_numeric(x):
    return x.dtype == float


def group_by_class(values, y):
    """Return the non-missing values of each class that has any."""
    groups = [values[(y == label) & ~np.isnan(values)] for label in np.unique(y)]
    return [np.asarray(group) for group in groups if len(group)]


def run_chi_square_test(groups, y):
    """Run Pearson's test of the class against `groups`, without the rows whose group is missing."""
    counts = pd.Series(1, [np.asarray(groups), y]).groupby(level=[0, 1]).size().unstack(fill_value=0)
    return stats.chi2_contingency(counts.to_numpy(), correction=False)


def run_levene_test(x, y):
    return stats.levene(*group_by_class(x, y), center="mean")


def compute_main_effect_p_value(x, y):
    return (stats.f_oneway(*group_by_class(x, y)) if is_numeric(x) else run_chi_square_test(x, y)).pvalue


def select_quest_feature(X, y):
    """Return the name of the feature that QUEST selects, and whether Levene's test selected it."""
    p_values = {name: compute_main_effect_p_value(X[name], y) for name in X}
    best_name = min(p_values, key=lambda name: np.nan_to_num(p_values[name], nan=np.inf))
    if p_values[best_name] >= 0.05 / len(p_values):
        levene_p_values = {name: run_levene_test(X[name], y).pvalue for name in X if is_numeric(X[name])}
        if min(levene_p_values.values()) < 0.05 / (len(p_values) + len(levene_p_values)):
            return min(levene_p_values, key=levene_p_values.get), True
    return best_name, False


def compute_canonical_variate(matrix, y):
    """Return the direction that maximizes between-class over total scatter."""
    centered = matrix - matrix.mean(axis=0)
    class_means = pd.DataFrame(centered).groupby(y).transform("mean").to_numpy()
    _, eigenvectors = linalg.eigh(class_means.T @ class_means, centered.T @ centered)
    return eigenvectors[:, -1]


def convert_to_numeric(x, y):
    """Return a numeric column's values, or a categorical one's discriminant coordinate.

    The coordinate is computed from indicator columns, and signed so that the first class has a negative mean.
    """
    if is_numeric(x):
        return x.to_numpy()
    is_present, values = x.notna().to_numpy(), np.full(len(x), np.nan)
    indicators, y = pd.get_dummies(x[is_present], drop_first=True).to_numpy(float), y[is_present]
    scores = indicators @ compute_canonical_variate(indicators, y)
    scores -= scores.mean()
    values[is_present] = scores * -np.sign(scores[y == y.min()].mean())
    return values


def compute_imputed_value(x, values, rows=slice(None)):
    """Return the mean value of `rows`, or the value of their most frequent category."""
    return np.nanmean(values[rows]) if is_numeric(x) else values[x == x[rows].mode()[0]][0]


def compute_class_imputed_values(x, values, y):
    """Return the imputed value of each class that occurs in `y`."""
    return np.array([compute_imputed_value(x, values, y == label) for label in np.unique(y)])


def compute_absolute_deviations(values):
    return np.abs(values - np.nanmean(values))


def build_imputed_matrix(X, y):
    """Convert the non-constant columns to numbers, with the mean or mode in place of missing values."""
    columns = []
    for _, x in X.items():
        if x.nunique() > 1:
            values = convert_to_numeric(x, y)
            columns.append(np.where(np.isnan(values), compute_imputed_value(x, values), values))
    return np.column_stack(columns)


def compute_lda_scores(training_values, y, class_weights, query_values):
    """Fit LDA to the complete training rows, and return scores of shape (n_queries, n_classes_present)."""
    training, queries = (array.reshape(len(array), -1) for array in (training_values, query_values))
    is_complete = ~np.isnan(training).any(axis=1)
    training = training[is_complete]
    labels, y = np.unique(y[is_complete], return_inverse=True)
    means = np.array([training[y == index].mean(axis=0) for index in range(len(labels))])
    pooled_covariance = (training - means[y]).T @ (training - means[y]) / (len(y) - len(labels))
    coefficients = np.linalg.solve(pooled_covariance, means.T)
    log_priors = np.log(np.bincount(y) * class_weights[labels])
    return queries @ coefficients - (means * coefficients.T).sum(axis=1) / 2 + log_priors


def split_by_lda(X, y, class_weights, min_variance_ratio=0.0):
    """Compute the reference linear split of FACT and CRUISE, on the large enough principal components."""
    columns = [(x, convert_to_numeric(x, y)) for _, x in X.items() if x.nunique() > 1]
    scales = [np.sqrt(np.nanmean((values - compute_imputed_value(x, values)) ** 2)) for x, values in columns]
    matrix = build_imputed_matrix(X, y) / scales
    variances, axes = np.linalg.eigh(np.cov(matrix.T))
    components = matrix @ axes[:, variances > min_variance_ratio * variances.max()]
    return compute_lda_scores(components, y, class_weights, components).argmax(axis=1)


def assert_splits_match_reference(reference_split, model, X, y):
    """Fit `model`, and check that every node partitions its rows, or is a leaf, as `reference_split` says."""
    tree = model.fit(X, y).model_.trees[0]
    # Leaf probabilities reflect only the priors, whereas the split search also weights classes by cost.
    prior_weights = np.ones(N_CLASSES) if model.priors is None else np.array(model.priors) / np.bincount(y)
    class_weights = prior_weights * (1 if model.costs is None else np.sum(model.costs, axis=1))
    class_weights = class_weights * len(y) / class_weights[y].sum()
    assert len(tree) > 1
    pending = [(0, X, y)]
    while pending:
        node, X, y = pending.pop()
        may_split = tree.depth[node] < model.max_depth and class_weights[y].sum() >= model.min_samples_split
        branches = reference_split(X, y, class_weights) if may_split and len(set(y)) > 1 else np.zeros_like(y)
        expected_masks = [branches == branch for branch in np.unique(branches)]
        if len(expected_masks) == 1:
            expected_masks = []
        children = tree.first_child[node] + np.arange(tree.n_children[node])
        children = children[tree.n_samples[children] > 0]
        assert len(children) == len(expected_masks)
        for rows in expected_masks:
            counts = np.bincount(y[rows], minlength=N_CLASSES) * prior_weights
            matches = [
                child
                for child in children
                if tree.n_samples[child] == rows.sum()
                and np.allclose(tree.value[child], counts / counts.sum())
            ]
            assert matches, f"Node {node} has no child that matches the {rows.sum()} expected rows."
            pending.append((matches[0], X[rows], y[rows]))


def assert_predictions_match_training_leaves(model, X):
    """Check that `predict_proba` returns each leaf's probabilities for as many rows as it was trained on."""
    tree = model.model_.trees[0]
    is_leaf = tree.n_children == 0
    expected = tree.value[is_leaf].repeat(tree.n_samples[is_leaf], axis=0).round(9)
    assert sorted(map(tuple, model.predict_proba(X).round(9))) == sorted(map(tuple, expected))


def assert_splits_on_absolute_deviation(reference_split, model, n_rows):
    """Check the root split of three classes that differ only in the variance of one feature."""
    rng, y = np.random.default_rng(1), np.arange(n_rows) % 3
    X = pd.DataFrame({"noise": rng.normal(size=n_rows), "unequal_variance": rng.normal(5, 4.0**y)})
    X.loc[::20, "unequal_variance"] = np.nan
    X -= 0.9 * X.groupby(y).transform("mean")  # No difference of means may be significant by chance.
    assert_splits_match_reference(reference_split, model.set_params(max_depth=1), X, y)
    # The five intervals are symmetric, with the class of the smallest variance in the middle.
    assert model.model_.trees[0].split_info[0].primary_test.branches.tolist() == [2, 1, 0, 1, 2]
    assert_predictions_match_training_leaves(model, X)
