"""Tests of `shap_values`, `apply` and `decision_path`, against brute-force reference implementations."""

import itertools
import math
import pickle
import tracemalloc
import warnings
from dataclasses import replace
from functools import partial

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, softmax
from sklearn.base import clone, is_classifier

import dasktree as dt
from dasktree.explain.shap import _CoalitionGame
from tests.helpers.brute_force import compute_node_masks
from tests.helpers.datasets import FEATURES, make_loans, to_dask_frame, write_parquet_files
from tests.helpers.estimator_cases import CASES, get_target_name
from tests.helpers.schedulers import fail_on_compute

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "ignore:.*(limit|truncated):UserWarning")


@pytest.fixture(scope="module")
def models():
    loans = make_loans(1500)
    estimators = CASES | {"isolation": dt.IsolationForest(n_estimators=3, max_samples=32)}
    return {
        name: clone(estimator).fit(
            loans[FEATURES], None if name == "isolation" else loans[get_target_name(estimator)]
        )
        for name, estimator in estimators.items()
    }


@pytest.fixture(scope="module")
def X_test():
    """Rows with a non-default index and an unseen category."""
    frame = make_loans(150, seed=1)[FEATURES].set_axis(np.arange(150)[::-1] * 3)
    frame.loc[frame.index[::7], "region"] = "never seen"
    return frame


def compute_branch_masks(model, tree, frame):
    """Return, for each node, a mask of the rows that its parent's split would send only to that node."""
    masks = [np.ones(len(frame), bool)]
    categories = np.split(tree.categories, tree.n_categories.cumsum())
    for node in np.flatnonzero(tree.n_children):
        column = model.columns[tree.feature[node]]
        values = frame[column.name]
        children = range(tree.first_child[node], tree.first_child[node] + tree.n_children[node])
        is_unassigned, child_masks = values.notna().to_numpy(), []
        for child in children:
            if column.type.is_categorical:
                indices = values.map({category: index for index, category in enumerate(column.categories)})
                is_default_child = child == children[-1] and not len(categories[child])
                is_listed = indices.fillna(len(column.categories)).isin(categories[child]).to_numpy()
                accepts = is_default_child | is_listed
            else:
                upper_bound = column.decode_key(tree.upper_bound[child])
                accepts = True if upper_bound == np.inf else (values <= upper_bound).to_numpy()
            child_masks.append(is_unassigned & accepts)
            is_unassigned = is_unassigned & ~child_masks[-1]
        if tree.missing_branch[node] >= 0:
            child_masks[tree.missing_branch[node]] |= is_unassigned | values.isna().to_numpy()
        masks += child_masks
    return masks


def compute_coalition_value(model, tree, branch_masks, coalition):
    """Return the tree's (n_rows, n_outputs) expected output if only the columns in `coalition` are known.

    A split on any other column divides the row among its children in proportion to their training cover.
    """
    covers = model.get_node_cover(tree)

    def evaluate_subtree(node):
        children = range(tree.first_child[node], tree.first_child[node] + tree.n_children[node])
        if not children:
            return np.tile(tree.value[node], (len(branch_masks[0]), 1))
        fractions = [covers[child] / covers[list(children)].sum() for child in children]
        if model.columns[tree.feature[node]].source_name in coalition:
            is_divided = ~np.any([branch_masks[child] for child in children], axis=0)
            fractions = [
                (branch_masks[child] + is_divided * fraction)[:, None]
                for child, fraction in zip(children, fractions, strict=True)
            ]
        return sum(
            fraction * evaluate_subtree(child) for child, fraction in zip(children, fractions, strict=True)
        )

    return evaluate_subtree(0)


def compute_shapley_values(players, value_function):
    """Apply the definition of Shapley values. The result has the players on its second axis."""
    coalitions = [
        frozenset(members)
        for size in range(len(players) + 1)
        for members in itertools.combinations(players, size)
    ]
    values = {coalition: value_function(coalition) for coalition in coalitions}
    weighted_sums = [
        sum(
            (values[coalition | {player}] - values[coalition]) / math.comb(len(players) - 1, len(coalition))
            for coalition in coalitions
            if player not in coalition
        )
        for player in players
    ]
    return np.stack(weighted_sums, axis=1) / len(players)


@pytest.mark.parametrize(
    "name",
    [
        "boosting",
        "boosting-vector-leaves",
        "boosting-regressor",
        "forest",
        "extra-trees-regressor",
        "c45",
        "id3",
        "isolation",
    ],
)
def test_shap_values_match_definition(name, models, X_test):
    estimator, X = models[name], X_test[:40]
    model = estimator.model_
    expected = np.zeros((len(X), len(FEATURES), len(model.baseline)))
    for tree in model.trees:
        value_function = partial(compute_coalition_value, model, tree, compute_branch_masks(model, tree, X))
        tree_values = compute_shapley_values(FEATURES, value_function)
        expected[:, :, tree.first_output : tree.first_output + tree_values.shape[2]] += tree_values
    expected /= 1 if model.is_boosted else len(model.trees)
    np.testing.assert_allclose(estimator.shap_values(X).reshape(expected.shape), expected, atol=1e-12)


@pytest.mark.parametrize("name", CASES)
def test_shap_values_sum_to_prediction(name, models, X_test):
    estimator = models[name]
    total = estimator.shap_values(X_test).sum(axis=1) + estimator.expected_value_
    expected = estimator.predict_proba(X_test) if is_classifier(estimator) else estimator.predict(X_test)
    is_raw_score = isinstance(estimator, dt.GradientBoostingClassifier)
    np.testing.assert_allclose(softmax(total, axis=1) if is_raw_score else total, expected, atol=1e-9)


@pytest.mark.parametrize("name", ["cart", "cart-deep", "chaid", "quest", "ctree", "bagging"])
def test_tree_shap_matches_enumeration_of_coalitions(name, models, X_test, monkeypatch):
    estimator = models[name]
    assert _CoalitionGame(estimator.model_).supports_tree_shap
    tree_shap_values = estimator.shap_values(X_test)
    monkeypatch.setattr(estimator, "model_", replace(estimator.model_))  # A copy has no cached explainer.
    monkeypatch.setattr(_CoalitionGame, "supports_tree_shap", False)
    np.testing.assert_allclose(estimator.shap_values(X_test), tree_shap_values, atol=1e-12)


def test_shap_values_sum_to_prediction_for_deep_tree_with_many_columns():
    rng = np.random.default_rng(0)
    X = (rng.random((3000, 90)) < 0.02).astype(float)
    y = X @ rng.normal(size=90)
    tree = dt.DecisionTreeRegressor().fit(X, y)
    assert tree.get_depth() > 60
    assert tree.expected_value_ == pytest.approx(y.mean())
    total = tree.shap_values(X[:50]).sum(axis=1) + y.mean()
    np.testing.assert_allclose(total, tree.predict(X[:50]), atol=1e-9)


@pytest.mark.parametrize(("n_columns", "is_estimated"), [(4, False), (14, True)])
def test_shap_values_of_linear_model_are_its_centered_terms(n_columns, is_estimated):
    rng = np.random.default_rng(0)
    X, slopes = rng.uniform(-1, 1, (2000, n_columns)), np.arange(1.0, n_columns + 1)
    model = dt.GUIDERegressor(leaf_model="multiple", min_samples_split=5000, pruning=None).fit(X, X @ slopes)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        shap_values = model.shap_values(X[:20] / 3)
    assert len(caught) == (1 if is_estimated else 0)
    assert all("estimates" in str(warning.message) for warning in caught)
    np.testing.assert_allclose(shap_values, (X[:20] / 3 - X.mean(axis=0)) * slopes, atol=1e-6)


def test_time_parts_are_attributed_to_their_timestamp_and_offset_is_excluded():
    frame = make_loans(2000).assign(y=lambda loans: loans.opened.dt.hour + loans.age > 65, shift=0.5)
    dataset = dt.Dataset(frame, "y", columns=["opened", "age"], time_parts=True, offset="shift")
    model = dt.GradientBoostingClassifier(n_estimators=5, max_depth=3).fit(dataset)
    shap_values = model.shap_values(frame[["age", "opened"]])
    assert shap_values.shape == (2000, 2)
    assert np.abs(shap_values).mean(axis=0).min() > 0.05
    log_odds = shap_values.sum(axis=1) + model.expected_value_ + 0.5
    np.testing.assert_allclose(expit(log_odds), model.predict_proba(frame)[:, 1])


def test_single_leaf_tree_has_zero_shap_values_and_an_empty_path(X_test):
    single_leaf = dt.DecisionTreeRegressor().fit(X_test, np.full(len(X_test), 2.5))
    assert single_leaf.shap_values(X_test).tolist() == [[0.0] * 6] * 150
    assert single_leaf.expected_value_ == 2.5
    assert single_leaf.apply(X_test[:2]).tolist() == [0, 0]
    assert single_leaf.decision_path(X_test[:1]).tolist() == [""]


def test_zero_rows_give_empty_shap_values_of_the_right_shape(models, X_test):
    assert models["forest"].shap_values(X_test[:0]).shape == (0, 6, 3)
    assert models["mars"].shap_values(X_test[:0]).shape == (0, 6)


@pytest.mark.parametrize("name", ["forest", "cart-deep"])
def test_results_are_lazy_for_dask_frame_and_equal_for_files(name, models, X_test, tmp_path, backend):
    directory = write_parquet_files(X_test, tmp_path, 3)
    for method in (models[name].shap_values, models[name].apply, models[name].decision_path):
        with dask.config.set(scheduler=fail_on_compute):
            lazy_result = method(to_dask_frame(X_test, [100, 0, 50]))
        expected, actual = method(X_test), lazy_result.compute()
        assert actual.index.equals(X_test.index)
        np.testing.assert_array_equal(actual.to_numpy().reshape(expected.shape), expected)
        np.testing.assert_array_equal(method(directory), expected)


def test_results_are_lazy_for_dask_array():
    X = np.random.default_rng(0).normal(size=(200, 4))
    forest = dt.RandomForestClassifier(n_estimators=2, max_depth=3).fit(
        X, np.digitize(X.sum(axis=1), [-1, 1])
    )
    for method in (forest.shap_values, forest.apply, forest.decision_path):
        with dask.config.set(scheduler=fail_on_compute):
            lazy_result = method(da.from_array(X, chunks=(70, 3)))
        assert lazy_result.shape == method(X).shape
        np.testing.assert_array_equal(lazy_result.compute(), method(X), strict=True)


@pytest.mark.filterwarnings("ignore")
def test_shap_package_plots_explanation(models, X_test):
    pytest.importorskip("matplotlib").use("agg")
    import matplotlib.pyplot as plt
    import shap

    regressor = models["boosting-regressor"]
    regression = regressor.shap_explanation(X_test)
    np.testing.assert_allclose(
        regression.values.sum(axis=1) + regression.base_values, regressor.predict(X_test)
    )
    for explanation in (regression, models["forest"].shap_explanation(X_test)[:, :, "B"]):
        for draw, argument in (
            (shap.plots.beeswarm, explanation),
            (shap.plots.bar, explanation),
            (shap.plots.waterfall, explanation[0]),
        ):
            ax = draw(argument, show=False).figure.axes[0]
            labels = " ".join(label.get_text() for label in ax.get_yticklabels())
            assert all(name in labels for name in FEATURES)
            plt.close("all")
    with pytest.raises(TypeError, match="in memory"):
        models["forest"].shap_explanation(to_dask_frame(X_test, [150]))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("columns", [FEATURES, ["opened"], ["age"]])
def test_shap_package_draws_scatter_plot_for_any_column_type(columns):
    pytest.importorskip("matplotlib").use("agg")
    import matplotlib.pyplot as plt
    import shap

    loans = make_loans(40).convert_dtypes()
    loans.loc[3, FEATURES] = None
    explanation = (
        dt.DecisionTreeRegressor(max_depth=3).fit(loans[columns], loans.risk).shap_explanation(loans)
    )
    for name in columns:
        with np.errstate(invalid="ignore"):  # shap compares the NaN in an object array.
            assert shap.plots.scatter(explanation[:, name], show=False).get_xlabel() == name
        plt.close("all")


@pytest.mark.parametrize("name", ["boosting", "forest", "isolation"])
def test_apply_matches_brute_force_traversal(name, models, X_test):
    model, leaves = models[name].model_, models[name].apply(X_test)
    for tree, tree_leaves in zip(model.trees, leaves.T, strict=True):
        node_masks = np.array(compute_node_masks(model, tree, X_test))
        assert node_masks[tree_leaves, np.arange(len(X_test))].all()
        assert (tree.n_children[tree_leaves] == 0).all()


@pytest.mark.parametrize("name", ["cart", "cart-linear", "chaid", "quest-linear", "ripper", "oner", "c45"])
def test_leaf_from_apply_has_the_prediction(name, models, X_test):
    tree = models[name]
    # C4.5 averages several leaves for a missing value or an unseen category.
    X = X_test.dropna().query("region != 'never seen'") if name == "c45" else X_test
    nodes = tree.to_frame().iloc[tree.apply(X)]
    assert nodes.is_leaf.all()
    assert nodes["prediction" if is_classifier(tree) else "value"].tolist() == tree.predict(X).tolist()


def test_decision_path_uses_column_names_and_values():
    X = pd.DataFrame({"age": [20, 20, 40, 40, 40] * 20, "town": ["a", "b", "a", "b", "b"] * 20})
    tree = dt.DecisionTreeRegressor().fit(X, [0, 0, 5, 6, 6] * 20)
    first, second = tree.decision_path(X[1:3])
    assert first == "age <= 30"
    assert second in ("age > 30 or missing -> town in {a}", "age > 30 or missing -> town not in {b}")
    rule_list = dt.RipperClassifier().fit(X, X.age < 30)
    assert rule_list.decision_path(X[1:3]).tolist() == ["age <= 30", "not (age <= 30)"]
    with pytest.raises(ValueError, match="from 0 to 0"):
        tree.decision_path(X, tree=1)


def test_decision_path_rejects_invalid_tree_index(models, X_test):
    for tree_index in (1.0, -1, "1", None):
        with pytest.raises(ValueError, match="an integer from 0 to 2"):
            models["forest"].decision_path(X_test, tree_index)


@pytest.mark.parametrize("name", ["mars", "bagging-regressor"])
def test_decomposition_into_components_does_not_change_shap_values(name, models, X_test):
    estimator = models[name]
    games = estimator._shap_explainer._component_games
    assert min(len(game.players) for game in games) < len(estimator.model_.used_input_names)
    undecomposed = pickle.loads(pickle.dumps(estimator))
    explainer = undecomposed._shap_explainer
    vars(explainer)["_component_games"] = [explainer._full_game]
    np.testing.assert_allclose(estimator.shap_values(X_test), undecomposed.shap_values(X_test), atol=1e-12)


@pytest.mark.filterwarnings("error:.*SHAP values are estimate")
def test_additive_spline_with_many_columns_has_exact_shap_values():
    X = np.random.default_rng(0).uniform(-1, 1, (1500, 15))
    mars = dt.MARSRegressor(max_terms=41).fit(X, np.abs(X).sum(axis=1))
    assert len(mars.model_.used_input_names) == 15
    intercept = mars.predict(np.full((1, 15), np.nan))
    main_effects = [
        mars.predict(np.where(np.arange(15) == column, X[:20], np.nan)) - intercept for column in range(15)
    ]
    np.testing.assert_allclose(mars.shap_values(X[:20]), np.transpose(main_effects), atol=1e-12)


@pytest.mark.parametrize("name", ["forest", "mars"])
def test_shap_cache_is_not_mutable_by_caller_or_pickled(name, models, X_test):
    estimator = pickle.loads(pickle.dumps(models[name]))
    pickle_size, expected_value = len(pickle.dumps(estimator)), np.copy(estimator.expected_value_)
    shap_values = estimator.shap_values(X_test)
    np.asarray(estimator.expected_value_)[...] = 7
    np.testing.assert_array_equal(estimator.expected_value_, expected_value)
    assert len(pickle.dumps(estimator)) == pickle_size
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(estimator)).shap_values(X_test), shap_values)


@pytest.mark.parametrize("method_name", ["apply", "shap_values"])
def test_peak_memory_is_close_to_size_of_wide_result(method_name):
    X = np.random.default_rng(0).normal(size=(100_000, 2))
    labels = X[:3000, 0].argsort().argsort() // 30  # 100 classes.
    model = dt.GradientBoostingClassifier(n_estimators=2, max_depth=1, n_jobs=1).fit(X[:3000], labels)
    method = getattr(model, method_name)
    expected_tail = method(X[-3000:])  # This also compiles the kernels before memory is traced.
    tracemalloc.start()
    try:
        result = method(X)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 1.9 * result.nbytes
    np.testing.assert_array_equal(result[-3000:], expected_tail)
