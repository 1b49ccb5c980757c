"""M5 and M5', compared with Weka's results, known functions, and a reference implementation on raw rows."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import pytest

from dasktree import M5PrimeRegressor, M5Regressor
from tests.helpers.reference_results import (
    is_nominal,
    load_reference_dataset,
    load_reference_result,
    make_mixed_dataset,
    to_numeric_codes,
)

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

DATASETS = "airquality", "cpu", "cpu_vendor", "mtcars", "ozone_la", "trees"


@dataclass
class ReferenceNode:
    rows: np.ndarray
    children: list = field(default_factory=list)
    variables: set = field(default_factory=set)
    """The (is_nominal, feature, rank threshold) of each test at or below the node."""
    predictions: np.ndarray = None
    """The predictions of the node's linear model for all rows of the dataset."""


class ReferenceModelTree:
    """Grows, prunes and smooths a tree recursively, with the parameters of the estimator `model`."""

    def __init__(self, X, y, model):
        self.y, self.model = y.to_numpy(), model
        self.is_prime = isinstance(model, M5PrimeRegressor)
        self.columns = [
            self.rank_categories(column) if is_nominal(column) else to_numeric_codes(column)
            for _, column in X.items()
        ]
        self.n_categories = [column.nunique() if is_nominal(column) else 0 for _, column in X.items()]
        self.root = self.grow_subtree(np.arange(len(X)))
        self.prune_subtree(self.root)

    def rank_categories(self, column):
        means = pd.Series(self.y).groupby(column.cat.codes).transform("mean")
        return np.unique(means, return_inverse=True)[1]

    def iterate_splits(self, rows):
        """Yield each admissible split's score, feature, thresholds and children's rows."""
        for feature, (column, n_categories) in enumerate(zip(self.columns, self.n_categories, strict=True)):
            known_rows = rows[~np.isnan(column[rows])]
            x = column[known_rows]
            # M5' scales the score by Wang and Witten's penalty for features with many categories.
            beta = np.exp(7 * min(2 - n_categories, 0) / len(rows)) if self.is_prime else 1
            all_thresholds = np.unique(x)[:-1]
            is_multiway = n_categories and not self.is_prime
            for thresholds in [all_thresholds] if is_multiway else all_thresholds[:, None]:
                branches = thresholds.searchsorted(x)
                child_rows = [known_rows[branches == branch] for branch in range(len(thresholds) + 1)]
                if sum(len(child) >= self.model.min_samples_leaf for child in child_rows) > 1:
                    child_deviations = sum(len(child) * self.y[child].std() for child in child_rows)
                    reduction = len(known_rows) * self.y[known_rows].std() - child_deviations
                    yield beta * reduction, feature, thresholds, child_rows

    def grow_subtree(self, rows):
        splits = list(self.iterate_splits(rows)) if len(rows) >= self.model.min_samples_split else []
        best_score = max((split[0] for split in splits), default=0)
        if best_score <= 0 or self.y[rows].std() < 0.05 * self.y.std():
            return ReferenceNode(rows)
        _, feature, thresholds, child_rows = next(
            split for split in splits if split[0] >= best_score * (1 - 1e-9)
        )
        x = self.columns[feature]
        missing_branch = int(np.nanmean(x[rows]) > (x[child_rows[0]].max() + x[child_rows[1]].min()) / 2)
        child_rows[missing_branch] = np.append(child_rows[missing_branch], rows[np.isnan(x[rows])])
        children = [self.grow_subtree(child) for child in child_rows]
        if self.n_categories[feature]:
            variables = {(True, feature, threshold) for threshold in thresholds}
        else:
            variables = {(False, feature, -1)}
        return ReferenceNode(rows, children, variables.union(*(child.variables for child in children)))

    def fit_node_model(self, node):
        """Set `node.predictions` by backward elimination, and return the number of parameters."""
        rows = node.rows
        pruning_factor = 0 if self.is_prime else self.model.pruning_factor
        terms = [np.ones(len(self.y))]
        for is_indicator, feature, threshold in sorted(node.variables):
            x = self.columns[feature]
            term = x > threshold if is_indicator else np.nan_to_num(x - np.nanmean(x[rows]))
            if np.linalg.matrix_rank(np.column_stack([*terms, term])[rows]) > len(terms):
                terms.append(term)

        def fit_and_predict(design):
            return design @ np.linalg.lstsq(design[rows], self.y[rows], rcond=None)[0]

        def estimate_error(design):
            n_rows, n_parameters = len(rows), design.shape[1]
            rmse = (self.y - fit_and_predict(design))[rows].std()
            return rmse * (n_rows + pruning_factor * n_parameters) / (n_rows - n_parameters)

        design = np.column_stack(terms)
        while design.shape[1] > 1:
            reduced_designs = (np.delete(design, term, axis=1) for term in range(1, design.shape[1]))
            reduced = min(reduced_designs, key=estimate_error)
            if estimate_error(reduced) > estimate_error(design):
                break
            design = reduced
        node.predictions = fit_and_predict(design)
        return design.shape[1]

    def prune_subtree(self, node):
        """Prune in place, and return the subtree's residuals and its number of parameters."""
        n_rows = len(node.rows)
        power = 2 if self.is_prime else 1  # M5' uses the RMSE, and M5 the mean absolute error.

        def estimate_error(residuals, size):
            inflation = (n_rows + self.model.pruning_factor * size) / (n_rows - size) if n_rows > size else 10
            return np.mean(np.abs(residuals) ** power) ** (1 / power) * inflation

        n_parameters = self.fit_node_model(node)
        leaf_result = (self.y - node.predictions)[node.rows], n_parameters
        if node.children:
            residuals, sizes = zip(*map(self.prune_subtree, node.children), strict=True)
            subtree_result = np.concatenate(residuals), sum(sizes) + len(sizes) - 1
            if estimate_error(*subtree_result) < estimate_error(*leaf_result) * (1 - 1e-9):
                return subtree_result
        node.children = []
        return leaf_result

    def predict(self, node):
        """Return predictions, smoothed from the leaves up. Only the entries of the node's rows are valid."""
        predictions, smoothing = node.predictions.copy(), self.model.smoothing
        for child in node.children:
            n_rows = len(child.rows)
            smoothed = (n_rows * self.predict(child) + smoothing * node.predictions) / (n_rows + smoothing)
            predictions[child.rows] = smoothed[child.rows]
        return predictions


def make_nonlinear_dataset(seed, missing_fraction):
    X, y = make_mixed_dataset(seed, 250, n_classes=0, missing_fraction=missing_fraction)
    return X, y + 3 * X["smooth"].fillna(0).abs() * np.where(X["kind"].isin(["u", "x"]), 2, -1)


def make_piecewise_linear_dataset(n_rows, seed=0):
    X = np.random.default_rng(seed).uniform(-1, 1, (n_rows, 3))
    X[:, 0] = X[:, 0].round(1)
    return X, np.where(X[:, 0] > 0.25, 10 + 3 * X[:, 1], -2 * X[:, 1] + 2 * X[:, 2])


@pytest.mark.parametrize("estimator_type", [M5Regressor, M5PrimeRegressor])
@pytest.mark.parametrize(
    ("seed", "missing_fraction", "parameters"),
    [
        (0, 0, {}),
        (1, 0, {"smoothing": 0}),
        (2, 0, {"pruning_factor": 0.5, "smoothing": 40}),
        (3, 0, {"pruning_factor": 2.5}),
        (4, 0.1, {"smoothing": 0}),
        (5, 0.1, {"smoothing": 0}),
    ],
)
def test_predictions_match_the_reference_implementation(estimator_type, seed, missing_fraction, parameters):
    X, y = make_nonlinear_dataset(seed, missing_fraction)
    model = estimator_type(min_samples_split=16, min_samples_leaf=5, **parameters).fit(X, y)
    reference = ReferenceModelTree(X, y, model)
    assert model.get_n_leaves() > 2
    np.testing.assert_allclose(model.predict(X), reference.predict(reference.root), atol=1e-7)


def test_m5_prime_penalizes_a_high_cardinality_feature():
    rng = np.random.default_rng(0)
    x = np.arange(60.0)
    X, y = pd.DataFrame({"id": (x // 2).astype(str), "x": x}), 10 * (x > 29) + rng.normal(size=60)
    assert M5PrimeRegressor(max_depth=1).fit(X, y).model_.trees[0].feature[0] == 1


@pytest.mark.parametrize(("algorithm", "smoothing"), [("m5p", 15), ("m5p_unsmoothed", 0)])
def test_error_is_below_wekas_with_a_similar_leaf_count(shared, algorithm, smoothing):
    """The errors are training errors, so Weka's provide only an upper bound."""
    ratios = []
    for name in DATASETS:
        X, y = load_reference_dataset(name)
        reference = load_reference_result(algorithm, name)
        model = M5PrimeRegressor(smoothing=smoothing).fit(X, y)
        rmse = np.sqrt(np.mean((model.predict(X) - y) ** 2))
        ratios.append([rmse / reference["train_rmse"], model.get_n_leaves() / reference["n_leaves"]])
    error_ratio, size_ratio = np.exp(np.log(ratios).mean(axis=0))
    assert error_ratio < 1
    assert size_ratio == pytest.approx(1, abs=0.3)


@pytest.mark.parametrize("estimator_type", [M5Regressor, M5PrimeRegressor])
@pytest.mark.parametrize("n_rows", [500, 5000])
def test_recovers_a_piecewise_linear_function(estimator_type, n_rows):
    model = estimator_type(smoothing=0).fit(*make_piecewise_linear_dataset(n_rows))
    X_test, y_test = make_piecewise_linear_dataset(300, seed=1)
    assert model.get_n_leaves() == 2
    np.testing.assert_allclose(model.predict(X_test), y_test, atol=1e-7)


@pytest.mark.parametrize("outlier", [np.inf, -np.inf, 1e15, np.nan])
def test_one_outlier_affects_few_predictions(outlier):
    X, y = make_piecewise_linear_dataset(2000)
    X_test, y_test = make_piecewise_linear_dataset(300, seed=1)
    X[0, 1] = outlier
    assert np.median(np.abs(M5PrimeRegressor().fit(X, y).predict(X_test) - y_test)) < 0.1


def test_unseen_category_is_treated_as_the_most_frequent():
    X = pd.DataFrame({"kind": np.repeat(["a", "b", "c"], [20, 50, 20])})
    y = np.repeat([0.0, 5.0, 9.0], [20, 50, 20])
    predictions = M5PrimeRegressor().fit(X, y).predict(pd.DataFrame({"kind": ["b", "new", None]}))
    np.testing.assert_allclose(predictions, 5)


@pytest.mark.parametrize("estimator_type", [M5Regressor, M5PrimeRegressor])
def test_frequency_weights_equal_repeated_rows(estimator_type):
    X, y = make_nonlinear_dataset(6, 0.1)
    weights = np.random.default_rng(0).integers(0, 4, len(X))
    rows = np.arange(len(X)).repeat(weights)
    weighted = estimator_type(frequency_weights=True).fit(X, y, sample_weight=weights)
    repeated = estimator_type().fit(X.iloc[rows], y.iloc[rows])
    np.testing.assert_allclose(weighted.predict(X), repeated.predict(X), atol=1e-7)


@pytest.mark.parametrize("n_rows", [1, 2, 3])
def test_too_few_rows_to_split_predict_the_mean(n_rows):
    X, y = make_mixed_dataset(0, n_rows, n_classes=0)
    np.testing.assert_allclose(M5PrimeRegressor().fit(X, y).predict(X), y.mean())
