"""Each pruning method, compared with a reference implementation on binary and multiway trees."""

import math
from dataclasses import dataclass, field, replace
from itertools import product

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats
from sklearn import tree as sklearn_tree

from dasktree import DecisionTreeClassifier, DecisionTreeRegressor, GUIDERegressor, ID3Classifier
from dasktree.engine.folds import Folds
from dasktree.engine.histogram import HistogramQuery
from dasktree.engine.local_executor import LocalExecutor

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

CLASSIFIER_TYPES = [DecisionTreeClassifier, ID3Classifier]
ESTIMATOR_TYPES = [*CLASSIFIER_TYPES, DecisionTreeRegressor]
N_ROWS, N_CLASSES = 600, 3


def make_dataset(estimator_type, seed=0):
    """Return three categorical features, one numeric feature, and a target that suits `estimator_type`."""
    rng = np.random.default_rng(seed)
    codes = rng.integers(0, [3, 4, 3], (N_ROWS, 3))
    X = pd.DataFrame(np.array(list("pqrs"))[codes], columns=["a", "b", "c"])
    X["x"] = rng.integers(0, 8, N_ROWS).astype(float)
    y = (
        codes[:, 0]
        + (codes[:, 1] % 2) * (codes[:, 0] - 1.5)
        + X.x.to_numpy() / 6
        + rng.normal(0, 0.7, N_ROWS)
    )
    return X, y if estimator_type is DecisionTreeRegressor else np.digitize(y, [0.7, 2])


@dataclass
class ReferenceNode:
    path: tuple
    """The conditions from the root to the node, as printed."""
    rows: np.ndarray
    """The mask of the dataset's rows that reach the node."""
    column: str | None = None
    children: list = field(default_factory=list)

    def list_leaves(self):
        return [leaf for child in self.children for leaf in child.list_leaves()] or [self]

    def to_leaf(self):
        return replace(self, children=[])


def parse_tree(model, X):
    """Rebuild the model's tree from its printed conditions, and return the root."""
    frame, nodes = model.to_frame(), [ReferenceNode((), np.ones(len(X), bool))]
    for parent, condition in zip(frame.parent[1:], frame.condition[1:], strict=True):
        parent_node = nodes[parent]
        name, test = condition.removesuffix(" or missing").split(" ", 1)
        if "{" in test:
            matches = X[name].isin(test.split("{")[1][:-1].split(", ")) != test.startswith("not")
        else:
            matches = X.eval(f"{name} {test}")
        nodes.append(ReferenceNode((*parent_node.path, condition), parent_node.rows & matches.to_numpy()))
        parent_node.children.append(nodes[-1])
        parent_node.column = name
    return nodes[0]


def list_leaf_paths(root):
    return [leaf.path for leaf in root.list_leaves()]


def assert_pruned_to(model, X, expected, unpruned):
    """Check that `model` has the leaves of `expected`, which must be neither a single leaf nor `unpruned`."""
    assert 1 < len(expected.list_leaves()) < len(unpruned.list_leaves())
    assert list_leaf_paths(parse_tree(model, X)) == list_leaf_paths(expected)


def compute_losses(y, train_rows, test_rows):
    """Return the loss of each of `test_rows` in a leaf that was fitted to `train_rows`."""
    if y.dtype == float:
        return (y[test_rows] - y[train_rows].mean()) ** 2
    return y[test_rows] != np.bincount(y[train_rows], minlength=1).argmax()


def find_optimal_subtree(node, compute_leaf_cost, compute_split_cost=lambda node: 0.0, margin=1e-9):
    """Return the pruned subtree of lowest cost, and that cost."""
    if node.children:
        child_results = [
            find_optimal_subtree(child, compute_leaf_cost, compute_split_cost, margin)
            for child in node.children
        ]
        subtree_cost = sum(cost for _, cost in child_results) + compute_split_cost(node)
        if subtree_cost < compute_leaf_cost(node) - margin:
            return replace(node, children=[child for child, _ in child_results]), subtree_cost
    return node.to_leaf(), compute_leaf_cost(node)


def iterate_subtrees(node):
    """Yield every pruned version of the subtree at `node`."""
    yield node.to_leaf()
    if node.children:
        for children in product(*map(iterate_subtrees, node.children)):
            yield replace(node, children=list(children))


@pytest.mark.parametrize(("estimator_type", "depth"), list(zip(ESTIMATOR_TYPES, [4, 2, 4], strict=True)))
def test_cost_complexity_keeps_the_best_of_all_subtrees(estimator_type, depth):
    X, y = make_dataset(estimator_type)
    subtrees = list(iterate_subtrees(parse_tree(estimator_type(max_depth=depth).fit(X, y), X)))
    sizes = np.array([len(subtree.list_leaves()) for subtree in subtrees])
    risks = np.array(
        [
            sum(compute_losses(y, leaf.rows, leaf.rows).sum() for leaf in subtree.list_leaves())
            for subtree in subtrees
        ]
    )
    cp_table = estimator_type(max_depth=depth, pruning="cost_complexity").fit(X, y).cp_table_
    assert len(cp_table) > 2
    for cp_row in cp_table.itertuples():
        for cp, is_optimal in ((cp_row.cp + 1e-8, True), (cp_row.cp - 1e-8, False)):
            best = (risks / risks[0] + cp * sizes).argmin()
            assert cp < 0 or (sizes[best] == cp_row.n_leaves) == is_optimal
        assert cp_row.error == pytest.approx(risks[sizes == cp_row.n_leaves].min() / risks[0])


@pytest.mark.parametrize("estimator_type", ESTIMATOR_TYPES)
def test_cross_validation_equals_growing_and_pruning_each_fold_separately(estimator_type):
    X, y = make_dataset(estimator_type)
    folds = np.arange(N_ROWS) % 4
    depth = 2 if estimator_type is ID3Classifier else 4
    model = estimator_type(max_depth=depth, pruning="cost_complexity", cv=folds).fit(X, y)
    cp_table, root_risk = model.cp_table_, compute_losses(y, folds >= 0, folds >= 0).sum()
    cp = cp_table.cp.to_numpy()
    # The geometric means of adjacent cp values, scaled to the 3/4 of the rows that a fold's tree has.
    alphas = np.append(10 * cp[0], np.sqrt(cp[1:] * cp[:-1])) * root_risk * 3 / 4
    errors = np.zeros((len(cp_table), N_ROWS))
    for train_rows in folds != np.arange(4)[:, None]:
        unpruned = parse_tree(estimator_type(max_depth=depth).fit(X[train_rows], y[train_rows]), X)
        for alpha_index, alpha in enumerate(alphas):

            def compute_leaf_cost(node, train_rows=train_rows, alpha=alpha):
                return compute_losses(y, node.rows & train_rows, node.rows & train_rows).sum() + alpha

            for leaf in find_optimal_subtree(unpruned, compute_leaf_cost)[0].list_leaves():
                errors[alpha_index, leaf.rows & ~train_rows] = compute_losses(
                    y, leaf.rows & train_rows, leaf.rows & ~train_rows
                )
    cv_errors, standard_errors = errors.sum(axis=1) / root_risk, errors.std(axis=1) * N_ROWS**0.5 / root_risk
    np.testing.assert_allclose(cp_table[["cv_error", "cv_std"]].T, [cv_errors, standard_errors])
    selected = (cv_errors <= cv_errors.min() + standard_errors[cv_errors.argmin()]).argmax()
    assert model.get_n_leaves() == cp_table.n_leaves[selected] == cp_table.n_leaves[cp_table.chosen].item()


@pytest.mark.parametrize("estimator_type", ESTIMATOR_TYPES)
def test_reduced_error_minimizes_the_loss_on_the_first_fold(estimator_type):
    X, y = make_dataset(estimator_type)
    folds = np.arange(N_ROWS) % 3
    train_rows = folds > 0
    depth = 2 if estimator_type is ID3Classifier else 4
    unpruned = parse_tree(estimator_type(max_depth=depth).fit(X[train_rows], y[train_rows]), X)
    expected, _ = find_optimal_subtree(
        unpruned, lambda node: compute_losses(y, node.rows & train_rows, node.rows & ~train_rows).sum()
    )
    assert_pruned_to(
        estimator_type(max_depth=depth, pruning="reduced_error", cv=folds).fit(X, y), X, expected, unpruned
    )


@pytest.mark.slow
@pytest.mark.parametrize("confidence", [0.25, 0.02])
@pytest.mark.parametrize("estimator_type", CLASSIFIER_TYPES)
def test_error_based_pruning_uses_the_upper_confidence_limit(estimator_type, confidence):
    X, y = make_dataset(estimator_type)
    z = stats.norm.isf(confidence)

    def compute_leaf_cost(node):
        size, errors = node.rows.sum(), compute_losses(y, node.rows, node.rows).sum()
        if not errors:
            return size * (1 - confidence ** (1 / size)) if size else 0
        rate = (errors + 0.5) / size
        # Wilson's upper limit is the larger root of this quadratic.
        return size * np.roots([1 + z * z / size, -2 * rate - z * z / size, rate**2]).max()

    unpruned = parse_tree(estimator_type().fit(X, y), X)
    model = estimator_type(pruning="error_based", confidence=confidence).fit(X, y)
    assert_pruned_to(model, X, find_optimal_subtree(unpruned, compute_leaf_cost, margin=0.1)[0], unpruned)


@pytest.mark.parametrize("estimator_type", ESTIMATOR_TYPES)
def test_significance_pruning_collapses_children_that_do_not_differ(estimator_type):
    X, y = make_dataset(estimator_type)

    def compute_p_value(node):
        groups = [y[child.rows] for child in node.children if child.rows.any()]
        if y.dtype == float:
            return stats.f_oneway(*groups).pvalue
        counts = np.array([np.bincount(group, minlength=N_CLASSES) for group in groups])
        return stats.chi2_contingency(counts[:, counts.any(axis=0)], correction=False).pvalue

    def prune_subtree(node):
        node = replace(node, children=[prune_subtree(child) for child in node.children])
        has_only_leaves = node.children and not any(child.children for child in node.children)
        return node.to_leaf() if has_only_leaves and compute_p_value(node) > 0.01 else node

    unpruned = parse_tree(estimator_type(max_depth=5).fit(X, y), X)
    model = estimator_type(max_depth=5, pruning="significance", significance=0.01).fit(X, y)
    assert_pruned_to(model, X, prune_subtree(unpruned), unpruned)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("estimator_type", CLASSIFIER_TYPES)
def test_mdl_pruning_keeps_the_shortest_description(estimator_type, seed):
    X, y = make_dataset(estimator_type, seed)

    def compute_leaf_bits(node):
        counts, prior_counts = np.bincount(y[node.rows], minlength=N_CLASSES), np.full(N_CLASSES, 0.5)
        log_beta = [
            special.gammaln(alphas).sum() - special.gammaln(alphas.sum())
            for alphas in (prior_counts, counts + prior_counts)
        ]
        return 1 + (log_beta[0] - log_beta[1]) / math.log(2)

    def compute_split_bits(node):
        n_values = min(X[node.column].nunique(), node.rows.sum())
        n_assignments = 1 if len(node.children) >= n_values else 2**n_values - 2
        return 1 + math.log2(X.shape[1] * (n_values - 1 if node.column == "x" else n_assignments))

    unpruned = parse_tree(estimator_type().fit(X, y), X)
    assert_pruned_to(
        estimator_type(pruning="mdl").fit(X, y),
        X,
        find_optimal_subtree(unpruned, compute_leaf_bits, compute_split_bits)[0],
        unpruned,
    )


@pytest.mark.parametrize("scale", [1e-6, 1, 1e9])
def test_mdl_pruning_finds_the_true_steps_of_a_numeric_target_at_any_scale(scale):
    rng = np.random.default_rng(0)
    X = rng.random((N_ROWS, 3))
    y = 3 * (X[:, 0] > 0.5) + 2 * (X[:, 1] > 0.3) + rng.normal(0, 0.5, N_ROWS)
    assert DecisionTreeRegressor(pruning="mdl").fit(X, y * scale).get_n_leaves() == 4


@pytest.mark.parametrize("criterion", ["gini", "entropy", "squared_error"])
def test_ccp_alpha_and_its_path_match_scikit_learn(criterion):
    rng = np.random.default_rng(0)
    X = rng.integers(0, 200, (N_ROWS, 4)).astype(float)
    weights = rng.integers(512, 2048, N_ROWS) / 1024  # Inexact sums make scikit-learn split pure nodes.
    y = np.sin(X[:, 0] / 30) + X[:, 1] / 100 + rng.normal(0, 0.5, N_ROWS)
    estimator_type = DecisionTreeRegressor if criterion == "squared_error" else DecisionTreeClassifier
    y = y if criterion == "squared_error" else np.digitize(y, [0.7, 1.5])
    actual_model, reference_model = (
        model_type(criterion=criterion, min_samples_leaf=8, random_state=0)
        for model_type in (estimator_type, getattr(sklearn_tree, estimator_type.__name__))
    )
    path, expected = (
        model.cost_complexity_pruning_path(X, y, weights) for model in (actual_model, reference_model)
    )
    np.testing.assert_allclose([path.ccp_alphas, path.impurities], [expected.ccp_alphas, expected.impurities])
    for alpha in expected.ccp_alphas[1::5] * 1.000001:
        for model in (actual_model, reference_model):
            model.set_params(ccp_alpha=alpha).fit(X, y, weights)
        assert actual_model.get_n_leaves() == reference_model.get_n_leaves()
        np.testing.assert_allclose(actual_model.predict(X), reference_model.predict(X))


def test_branches_with_equal_alphas_have_separate_path_entries():
    X, y = np.arange(8.0)[:, None], np.array([0, 1, 10, 11, 100, 101, 110, 111.0])
    path = DecisionTreeRegressor().cost_complexity_pruning_path(X, y)
    expected = sklearn_tree.DecisionTreeRegressor().cost_complexity_pruning_path(X, y)
    np.testing.assert_allclose([path.ccp_alphas, path.impurities], [expected.ccp_alphas, expected.impurities])


@pytest.mark.parametrize("parameters", [{"cp": 0.0}, {"ccp_alpha": 1e-3}])
def test_outlying_target_does_not_cause_other_splits_to_be_pruned(parameters):
    x = np.arange(41.0)
    y = np.where(x == 40, 1e15, x // 10)
    np.testing.assert_allclose(DecisionTreeRegressor(**parameters).fit(x[:, None], y).predict(x[:, None]), y)


def test_cp_is_relative_to_the_root_model_error_with_leaf_models():
    rng = np.random.default_rng(0)
    X = rng.random((400, 3))
    y = 1000 * (X[:, 0] + 0.002 * np.abs(X[:, 1] - 0.5) + 0.001 * np.abs(X[:, 2] - 0.5))
    models = [
        GUIDERegressor(leaf_model="multiple", pruning=None, max_depth=6, cp=cp).fit(X, y) for cp in (0.0, 0.3)
    ]
    cp_table = models[0].cp_table_
    assert models[1].get_n_leaves() == cp_table.n_leaves[cp_table.cp <= 0.3].iloc[0] > 1


def test_fold_trees_grow_in_the_same_passes(monkeypatch):
    rng = np.random.default_rng(0)
    X = rng.integers(0, 20, (60_000, 3))
    y = X.sum(axis=1) + rng.normal(0, 5, len(X)) > 30
    queries, original_run_query = [], LocalExecutor.run_query

    def record_query(executor, query):
        queries.append(query)
        return original_run_query(executor, query)

    monkeypatch.setattr(LocalExecutor, "run_query", record_query)

    def count_passes(**parameters):
        """Return the numbers of histogram passes and of all passes."""
        queries.clear()
        DecisionTreeClassifier(max_depth=3, **parameters).fit(X, y)
        return sum(isinstance(query, HistogramQuery) for query in queries), len(queries)

    n_histogram_passes, n_passes = count_passes()
    n_cv_histogram_passes, n_cv_passes = count_passes(pruning="cost_complexity", cv=10)
    assert n_cv_histogram_passes == n_histogram_passes >= 3
    assert n_cv_passes == n_passes + 1  # The extra pass computes the held-out losses.


def test_folds_have_equal_sizes_and_are_independent_of_block_boundaries():
    folds = Folds(7, seed=3)
    expected = folds.assign_rows(0, 700)
    assert set(np.bincount(expected)) == {100}
    np.testing.assert_array_equal(
        np.concatenate([folds.assign_rows(0, 45), folds.assign_rows(45, 655)]), expected
    )
