"""Tests of GUIDE regression against NumPy's least squares and a reference implementation of Loh (2002)."""

from functools import partial
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import KFold, cross_val_predict

from dasktree import DecisionTreeRegressor, GUIDERegressor
from tests.helpers.guide_reference import (
    compute_chi_square_log_p,
    compute_pearson_statistic,
    compute_row_masks,
    compute_split_errors,
    encode_categories,
    is_numeric,
    iterate_splits,
    list_left_masks,
)
from tests.helpers.reference_results import load_reference_dataset, load_reference_result

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

LINEAR_MODELS = ["simple", "multiple", "stepwise", "polynomial"]

make_unpruned = partial(GUIDERegressor, pruning=None)
make_single_leaf = partial(make_unpruned, min_samples_split=10**6)


def compute_ols_residuals(regressors, y):
    design = np.column_stack([np.ones(len(y)), regressors])
    return y - design @ np.linalg.lstsq(design, y, rcond=None)[0]


def compute_rss(regressors, y):
    return (compute_ols_residuals(regressors, y) ** 2).sum()


def select_stepwise(regressors, y):
    """Return the columns chosen by stepwise selection, with F-to-enter 4 and F-to-remove 3.99."""

    def compute_partial_f(column, selected):
        full_rss = compute_rss(regressors[:, sorted(selected | {column})], y)
        reduced_rss = compute_rss(regressors[:, sorted(selected - {column})], y)
        return (reduced_rss - full_rss) / full_rss * (len(y) - len(selected | {column}) - 1)

    selected = set()
    while True:
        f_ratios = {column: compute_partial_f(column, selected) for column in range(regressors.shape[1])}
        weakest = min(selected, key=f_ratios.get, default=None)
        best = max(set(f_ratios) - selected, key=f_ratios.get, default=None)
        if weakest is not None and f_ratios[weakest] < 3.99:
            selected.remove(weakest)
        elif best is not None and f_ratios[best] >= 4:
            selected.add(best)
        else:
            return sorted(selected)


def center_and_impute(X):
    """Subtract the column means, and impute missing values with the mean, which is now 0."""
    return (X - X.mean()).fillna(0).to_numpy()


def compute_model_residuals(leaf_model, regressors, y, degree=2):
    """Fit the reference version of a node model, and return its residuals."""
    if leaf_model in ("simple", "polynomial"):
        powers = np.arange(1, 2 if leaf_model == "simple" else degree + 1)
        designs = [(column[:, None] / (column.std() or 1)) ** powers for column in regressors.T]
        regressors = min(designs, key=lambda design: compute_rss(design, y))
    elif leaf_model == "stepwise":
        regressors = regressors[:, select_stepwise(regressors, y)]
    elif leaf_model == "constant":
        regressors = regressors[:, :0]
    return compute_ols_residuals(regressors, y)


def group_by_quantiles(x, n_groups):
    """Return each row's category or quantile interval. Missing values form a separate group."""
    if not is_numeric(x) or x.isna().all():
        return encode_categories(x)
    quantiles = np.nanquantile(x, np.arange(1, n_groups) / n_groups, method="inverted_cdf")
    return np.where(x.isna(), n_groups, np.searchsorted(quantiles, x))


def run_sign_tests(X, signs):
    """Return the log p-value of each curvature and interaction test, keyed by its tuple of features."""

    def compute_log_p(groups):
        statistic, dof = compute_pearson_statistic(groups, signs)
        return compute_chi_square_log_p(statistic, dof) if dof else 0.0

    names = [name for name in X if X[name].nunique(dropna=False) > 1]
    curvature_tests = {(name,): compute_log_p(group_by_quantiles(X[name], 4)) for name in names}
    halves = {name: group_by_quantiles(X[name], 2) for name in names}
    pairs = combinations([name for name in names if np.ptp(halves[name])], 2)
    return curvature_tests | {(a, b): compute_log_p(halves[a] * 100 + halves[b]) for a, b in pairs}


def compute_children_rss(leaf_model, X, y, goes_left, imputed_by_child=None):
    """Return the total residual sum of squares of the two children's models.

    Missing values are imputed with the node's mean, but in the feature `imputed_by_child` with the child's.
    """
    X = X.select_dtypes(float)
    regressors, rss = center_and_impute(X), 0
    for rows in (goes_left, ~goes_left):
        child = regressors[rows]
        if imputed_by_child is not None:
            column, is_missing = (
                X.columns.get_loc(imputed_by_child),
                X[imputed_by_child].isna().to_numpy()[rows],
            )
            child[is_missing, column] = child[~is_missing, column].sum() / max((~is_missing).sum(), 1)
        rss += (compute_model_residuals(leaf_model, child, y[rows]) ** 2).sum()
    return rss


def check_splits(model, X, y):
    """Fit `model`, check every split against the reference, and return the feature count of each best test.

    The reference has no bias correction, so the leaves must be constant or every feature a regressor.
    """
    feature_counts, leaf_model, min_rows = [], model.leaf_model, model.min_samples_leaf
    for rows, name, goes_left, info in iterate_splits(model.fit(X, y), X):
        node_X, target = X[rows], y[rows].to_numpy()
        compute_split_rss = partial(compute_children_rss, leaf_model, node_X, target)
        signs = (
            compute_model_residuals(leaf_model, center_and_impute(node_X.select_dtypes(float)), target) > 1e-9
        )

        # Check the selection of the feature.
        log_p = run_sign_tests(node_X, signs)
        assert info.log_p == pytest.approx(min(log_p.values()))
        best_test = next(key for key in log_p if name in key and log_p[key] == pytest.approx(info.log_p))
        if all(is_numeric(node_X[member]) for member in best_test):
            mean_split_rss = {
                member: compute_split_rss((node_X[member] > node_X[member].mean()).to_numpy())
                for member in best_test
            }
            assert mean_split_rss[name] == pytest.approx(min(mean_split_rss.values()))
        else:
            assert log_p[name,] == min(log_p[member,] for member in best_test)

        # Check the partition of its values.
        left_masks = list_left_masks(node_X[name])
        if is_numeric(node_X[name]) and leaf_model != "constant":
            valid_masks = [
                mask
                for mask in np.unique(left_masks, axis=0)
                if min_rows <= mask.sum() <= len(mask) - min_rows
            ]
            expected = min(compute_split_rss(mask, imputed_by_child=name) for mask in valid_masks)
            actual = compute_split_rss(goes_left, imputed_by_child=name)
        else:
            response = target if is_numeric(node_X[name]) else signs.astype(float)
            expected = compute_split_errors(left_masks, response, min_rows).min()
            actual = compute_split_errors(goes_left[None], response, min_rows)[0]
        assert actual == pytest.approx(expected)
        feature_counts.append(len(best_test))
    return feature_counts


def make_normal_data(n_rows, n_features, seed):
    """Return standard normal features named a, b, c and so on, and a vector of standard normal noise."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(rng.normal(size=(n_rows, n_features)), columns=list("abcdefgh"[:n_features]))
    return X, rng.normal(size=n_rows)


def get_root_feature_name(model, X):
    return X.columns[model.model_.trees[0].feature[0]]


@pytest.mark.parametrize("name", ["airquality", "cpu", "ozone_la"])
def test_splits_with_constant_models_match_reference_implementation(shared, name):
    assert (
        len(check_splits(make_unpruned(max_depth=3, min_samples_split=30), *load_reference_dataset(name))) > 3
    )


@pytest.mark.slow
@pytest.mark.parametrize("leaf_model", LINEAR_MODELS)
def test_splits_with_linear_models_match_reference_implementation(leaf_model):
    X, noise = make_normal_data(160, 3, seed=0)
    X = X.assign(c=X.c.mask(X.c > 1.3))
    y = X.a.abs() + X.a * X.b + 0.3 * noise
    X = X.assign(a=X.a.mask(X.c < -1.3), b=X.b.mask(X.b > 1.3))
    model = make_unpruned(leaf_model=leaf_model, max_depth=2, min_samples_split=50, min_samples_leaf=12)
    assert 2 in check_splits(model, X, y)


@pytest.mark.parametrize("n_rows", [200, 3000], ids=["counted by pair", "counted by bundle"])
@pytest.mark.parametrize("pair", ["ab", "ag", "gh"])
def test_significant_interaction_splits_on_one_of_its_features(n_rows, pair):
    X, noise = make_normal_data(n_rows, 8, seed=1)
    X = X.round(1)
    y = np.sign(X[pair[0]] - 0.05) * np.sign(X[pair[1]] - 0.05) + 0.3 * noise
    X = X.assign(g=np.array(list("wxyz"))[np.digitize(X.g, [-0.7, 0.05, 0.7])], h=(X.h > 0).astype(str))
    assert check_splits(make_unpruned(max_depth=1, n_jobs=1), X, y) == [2]


@pytest.mark.parametrize(("split_only", "regressor"), [("a", "b"), ("b", "a")])
def test_interaction_with_one_regressor_splits_on_the_other_feature(split_only, regressor):
    X, noise = make_normal_data(400, 2, seed=2)
    model = make_unpruned(leaf_model="multiple", max_depth=1, split_only=[split_only])
    model.fit(X, X[regressor] * np.sign(X[split_only]) + 0.1 * noise)
    assert get_root_feature_name(model, X) == split_only
    leaves = model.model_.trees[0].leaf_models[1:]
    assert {X.columns[leaf.functions.features].item() for leaf in leaves} == {regressor}


def test_fit_only_feature_is_never_split_on():
    X, noise = make_normal_data(300, 3, seed=3)
    y = X.a.abs() + X.a + 0.1 * noise
    assert get_root_feature_name(make_unpruned(leaf_model="simple", max_depth=1).fit(X, y), X) == "a"
    tree = make_unpruned(leaf_model="simple", max_depth=3, fit_only=["a"]).fit(X, y).model_.trees[0]
    assert set(tree.feature) == {-1, 1, 2}
    assert tree.leaf_models[-1].functions.features.tolist() == [0]
    with pytest.raises(ValueError, match=r"fit_only must not contain categorical features.*\['a'\]"):
        make_unpruned(fit_only=["a"]).fit(X.astype(str), y)


@pytest.mark.parametrize("n_rows", [100, 101])
@pytest.mark.parametrize("leaf_model", ["constant", "simple"])
def test_median_split_point_splits_at_node_median(n_rows, leaf_model):
    X, noise = make_normal_data(n_rows, 2, seed=4)
    X = X.assign(a=X.a.round(1))
    model = make_unpruned(leaf_model=leaf_model, split_point="median", max_depth=2).fit(
        X, X.a**2 + X.b**2 + noise
    )
    for rows, name, goes_left, _ in iterate_splits(model, X):
        np.testing.assert_array_equal(goes_left, X[name][rows] <= X[name][rows].median())


def test_split_can_separate_missing_from_non_missing_values():
    X, noise = make_normal_data(300, 2, seed=5)
    is_missing = noise > 0.5
    X, y = X.assign(b=X.b.mask(is_missing)), X.a + 5 * is_missing
    model = GUIDERegressor(leaf_model="multiple", interactions=False, cv=3).fit(X, y)
    assert model.get_n_leaves() == 2
    np.testing.assert_allclose(model.predict(X), y, atol=1e-9)


@pytest.mark.parametrize("leaf_model", ["constant", *LINEAR_MODELS])
def test_leaves_predict_least_squares_fit_clipped_to_target_range(leaf_model):
    X, noise = make_normal_data(1500, 5, seed=6)
    y = (X.a * X.b + X.c + X.a**2 + 0.2 * X.d + noise).to_numpy()
    X = X.assign(b=X.b * 1e-6, c=X.c.mask(X.e > 1) + 1e6, e=X.c + X.d + 0.3 * X.e)
    model = make_unpruned(leaf_model=leaf_model, degree=3, max_depth=2, min_samples_leaf=30).fit(X, y)
    for rows in compute_row_masks(model, X)[model.model_.trees[0].n_children == 0]:
        fitted = y[rows] - compute_model_residuals(leaf_model, center_and_impute(X[rows]), y[rows], degree=3)
        np.testing.assert_allclose(model.predict(X[rows]), fitted.clip(min(y[rows]), max(y[rows])), atol=1e-6)


def test_stepwise_selection_removes_regressor_that_later_ones_explain():
    X, noise = make_normal_data(200, 3, seed=7)
    X = X.assign(c=X.a + X.b + 0.5 * X.c)
    y = X.a + X.b + 0.1 * noise

    def fit_and_get_regressors(leaf_model):
        tree = make_single_leaf(leaf_model=leaf_model).fit(X, y).model_.trees[0]
        return tree.leaf_models[0].functions.features.tolist()

    assert fit_and_get_regressors("simple") == [2]
    assert fit_and_get_regressors("stepwise") == [0, 1]


def test_extrapolation_is_clipped_and_non_finite_values_are_imputed_with_the_mean():
    x = np.arange(20.0)[:, None]
    model = make_single_leaf(leaf_model="multiple").fit(np.hstack([x, 2 * x, 0 * x]), 3 * x[:, 0])
    queries = np.array([[-1e9], [1e9], [np.nan], [np.inf]]) * [1, 2, 1]
    np.testing.assert_allclose(model.predict(queries), [0, 57, 28.5, 28.5])


@pytest.mark.slow
@pytest.mark.parametrize(("n_features", "outlier_fraction"), [(1, 0.4), (3, 0.4), (8, 0.3)])
@pytest.mark.parametrize(("x_shift", "y_shift"), [(0, 20), (0, 1e15), (20, 0), (10, -15), (1e15, 0)], ids=str)
def test_least_median_ignores_outliers(n_features, outlier_fraction, x_shift, y_shift):
    X, noise = make_normal_data(1200, n_features, seed=8)
    expected, is_outlier = 1 + 2 * X.sum(axis=1), np.arange(1200) < outlier_fraction * 1200
    model = make_single_leaf(leaf_model="multiple", criterion="least_median")
    model.fit(X.assign(a=X.a + x_shift * is_outlier), expected + 0.1 * noise + y_shift * is_outlier)
    assert np.abs(model.predict(X) - expected).quantile(0.9) < 0.06


def test_least_median_constant_fits_the_majority_cluster():
    X, noise = make_normal_data(500, 1, seed=9)
    model = make_single_leaf(criterion="least_median").fit(X, 3 + 0.1 * noise + 1e9 * (np.arange(500) < 200))
    assert model.predict(X[:1])[0] == pytest.approx(3, abs=0.03)


@pytest.mark.slow
@pytest.mark.parametrize("leaf_model", LINEAR_MODELS)
def test_pruning_recovers_piecewise_linear_function(leaf_model):
    X, noise = make_normal_data(900, 3, seed=10)
    expected = np.where(X.a > 0.4, 2 * X.b + 3, -X.b)
    model = GUIDERegressor(leaf_model=leaf_model, cv=5).fit(X, expected + 0.1 * noise)
    assert model.get_n_leaves() == 2
    np.testing.assert_array_equal(compute_row_masks(model, X)[2], X.a > 0.4)
    assert np.abs(model.predict(X) - expected).mean() < 0.02


@pytest.mark.slow
def test_pruning_with_least_median_recovers_piecewise_linear_function_despite_outliers():
    X, noise = make_normal_data(600, 2, seed=11)
    expected = np.where(X.a > 0, 2 * X.b + 3, -X.b)
    X = X.assign(a=(X.a > 0).astype(str))
    y = expected + 0.1 * noise + 8 * (np.arange(600) < 60)
    model = GUIDERegressor(leaf_model="simple", criterion="least_median", cv=3, max_depth=3).fit(X, y)
    assert model.get_n_leaves() == 2
    assert np.abs(model.predict(X) - expected).mean() < 0.05


@pytest.mark.parametrize("name", ["cpu", "ozone_la"])
def test_cross_validated_error_is_no_worse_than_cart(shared, name):
    X, y = load_reference_dataset(name)

    def compute_cv_error(model):
        return np.mean((cross_val_predict(model, X, y, cv=KFold(5, shuffle=True, random_state=0)) - y) ** 2)

    cart_error = compute_cv_error(DecisionTreeRegressor(pruning="cost_complexity"))
    relative_errors = {
        leaf_model: compute_cv_error(GUIDERegressor(leaf_model=leaf_model)) / cart_error
        for leaf_model in ("constant", *LINEAR_MODELS)
    }
    assert max(relative_errors.values()) <= 1, relative_errors


@pytest.mark.parametrize("name", ["airquality", "cpu", "cpu_vendor", "ozone_la"])
def test_training_error_is_close_to_that_of_guide_version_41(shared, name):
    X, y = load_reference_dataset(name)
    reference_predictions = load_reference_result("guide_constant_depth3", name)["predictions"]
    predictions = make_unpruned(max_depth=3).fit(X, y).predict(X)
    assert np.std(predictions - y) < 1.05 * np.std(reference_predictions - y)
