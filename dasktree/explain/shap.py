"""SHAP values: the contribution of each input column to the difference between an output and its mean.

They are the Shapley values of a game whose players are the input columns. A timestamp and the parts derived
from it, such as its hour, are one player. The value of a coalition is the model's output when every split
that reads a column outside the coalition sends the row to all children, weighted by the training rows that
each received, its cover (path-dependent TreeSHAP, Lundberg et al., 2020). A leaf model treats those columns
as missing.

Rows are passed as `keys`, an int64 matrix of sort keys (order-preserving encodings of the values) with a row
for each feature that the model uses and a column for each data row.

Each tree is explained by the first of these methods that applies:

1. TreeSHAP (see `tree_shap`), if every split reads one column and every leaf is a constant.
2. Enumeration of all 2**n coalitions, if the tree reads n <= MAX_EXACT_COLUMNS columns.
3. An estimate from N_PERMUTATIONS permutations of the columns, at the cost of n + 1 predictions for each.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from dasktree.explain.tree_shap import add_tree_shap
from dasktree.model.ensemble import Ensemble
from dasktree.model.links import Link
from dasktree.model.node_types import (
    ALL_BRANCHES,
    Conjunction,
    LinearTest,
    NodeTest,
    SplineLeaf,
    to_object_array,
)
from dasktree.model.predictors.compiled_splits import compute_branch_fractions
from dasktree.model.predictors.generic import GenericPredictor, compile_generic_predictor
from dasktree.model.sort_keys import MISSING_KEY
from dasktree.model.tree import Tree, TreeSplitArrays
from dasktree.utils.typing import Array

MAX_EXACT_COLUMNS = 12
N_PERMUTATIONS = 128
_NO_TEST = -1


@dataclass(frozen=True, eq=False)
class ShapExplainer:
    """Computes SHAP values through the prediction interface of `Ensemble`, so batch inference can run it.

    Shapley values are additive, so the model is decomposed into components that are explained separately. A
    component reads fewer columns than the model, and so has fewer coalitions.
    """

    model: Ensemble

    def __getstate__(self) -> dict[str, Any]:
        """Omit the cached properties from pickles."""
        return {"model": self.model}

    @cached_property
    def _full_game(self) -> _CoalitionGame:
        return _CoalitionGame(self.model)

    @cached_property
    def _component_games(self) -> list[_CoalitionGame]:
        """One game for each group of trees that share a method and, for enumeration, the same players."""
        if self._full_game.supports_tree_shap:
            return [self._full_game]
        trees_by_method: dict[object, list[Tree]] = defaultdict(list)
        for tree in self.model.trees:
            for component in _decompose_spline(tree):
                game = _CoalitionGame(replace(self.model, trees=(component,)))
                if game.supports_tree_shap:
                    trees_by_method["tree_shap"].append(component)
                elif game.is_exact:
                    trees_by_method[tuple(game.players)].append(component)
                else:
                    trees_by_method["sampling"].append(component)
        return [_CoalitionGame(replace(self.model, trees=tuple(trees))) for trees in trees_by_method.values()]

    @property
    def is_exact(self) -> bool:
        """Whether no component is estimated by sampling."""
        return all(game.is_exact for game in self._component_games)

    @property
    def nanoseconds_per_row(self) -> int:
        """A rough estimate of the time that `predict_raw` takes."""
        return sum(game.nanoseconds_per_row for game in self._component_games)

    @cached_property
    def expected_value(self) -> Array:
        """The value of the empty coalition, of shape (n_outputs,)."""
        model = self.model
        empty_coalition = np.zeros(len(model.input_names), bool)
        unused_keys = np.zeros((len(model.used_columns), 1), np.int64)
        tree_sums = self._full_game.evaluate_coalition(empty_coalition, unused_keys, n_rows=1)[:, 0]
        return (tree_sums + model.baseline) / self._n_averaged_trees

    def predict_raw(self, keys: Array, n_rows: int, offset: None = None) -> Array:
        """Return SHAP values of shape (n_inputs, n_outputs, n_rows). They exclude the model's offset."""
        model = self.model
        shap_values = np.zeros((len(model.input_names), len(model.baseline), n_rows))
        if n_rows:
            for game in self._component_games:
                game_keys = keys[np.isin(model.used_features, game.model.used_features)]
                game.add_shap_values(game_keys, shap_values)
        shap_values /= self._n_averaged_trees
        return shap_values

    @property
    def _n_averaged_trees(self) -> int:
        """The divisor of the sum of the trees: their number in a forest, and otherwise 1."""
        return len(self.model.trees) if self.model.link is Link.MEAN else 1


class _SplitInputs(NamedTuple):
    """Parallel arrays with an entry for each feature that each split reads.

    Entry i, for i < n_splits, is the first feature of split i. The splits' other features follow.
    """

    splits: Array
    inputs: Array
    """The feature's input column, as an index into `Ensemble.input_names`."""


@dataclass(frozen=True, eq=False)
class _CoalitionGame:
    """The cooperative game whose value function is the sum of the trees of `model`, without its baseline."""

    model: Ensemble

    @cached_property
    def _splits(self) -> TreeSplitArrays:
        return TreeSplitArrays.from_trees(self.model.trees)

    @cached_property
    def _predictor(self) -> GenericPredictor:
        """A predictor that divides a row among children in proportion to their training cover."""
        model = self.model
        predictor = compile_generic_predictor(model.trees, model.columns)[0]
        child_covers = np.concatenate(
            [model.get_node_cover(tree)[1:] for tree in model.trees], dtype=np.float64
        )
        branch_fractions = compute_branch_fractions(self._splits.n_children, child_covers)
        return predictor._replace(links=predictor.links._replace(branch_fractions=branch_fractions))

    @cached_property
    def _input_by_feature(self) -> Array:
        """For each feature, the index of its input column in `Ensemble.input_names`."""
        input_indices = {name: index for index, name in enumerate(self.model.input_names)}
        return np.array([input_indices[column.source_name] for column in self.model.columns])

    @cached_property
    def _input_by_used_feature(self) -> Array:
        """For each row of the key matrix, the index of its input column."""
        return self._input_by_feature[self.model.used_features]

    @cached_property
    def _split_inputs(self) -> _SplitInputs:
        """The columns that each split reads. A surrogate's effect is attributed to its split's columns."""
        split_indices = list(range(len(self._splits.feature)))
        features = self._splits.feature.tolist()
        for split, info in enumerate([] if self._splits.split_info is None else self._splits.split_info):
            if info and info.primary_test:
                features[split], *other_features = _list_tested_features(info.primary_test, features[split])
                split_indices += [split] * len(other_features)
                features += other_features
        return _SplitInputs(np.array(split_indices, np.int64), self._input_by_feature[features])

    @cached_property
    def _tree_depths(self) -> Array:
        return np.array([len(tree.depth_slices) for tree in self.model.trees])

    @cached_property
    def players(self) -> Array:
        """The indices of the input columns that a split or a leaf model reads."""
        return np.union1d(self._split_inputs.inputs, self._input_by_feature[self._predictor.leaves.features])

    @cached_property
    def supports_tree_shap(self) -> bool:
        """Whether every split reads one input column and no leaf has a model."""
        splits, inputs = self._split_inputs
        has_leaf_models = any(
            tree.leaf_models is not None and any(tree.leaf_models) for tree in self.model.trees
        )
        return not has_leaf_models and bool((inputs == inputs[splits]).all())

    @property
    def is_exact(self) -> bool:
        return self.supports_tree_shap or len(self.players) <= MAX_EXACT_COLUMNS

    @property
    def nanoseconds_per_row(self) -> int:
        n_traversals = 2 if self.supports_tree_shap else 2 ** min(len(self.players), MAX_EXACT_COLUMNS)
        return sum(tree.value.size for tree in self.model.trees) * n_traversals

    def add_shap_values(self, keys: Array, shap_values: Array) -> None:
        """Add this game's Shapley values to `shap_values`, of shape (n_inputs, n_outputs, n_rows)."""
        if self.supports_tree_shap:
            add_tree_shap(
                self._predictor,
                upper_bounds=self._splits.upper_bound,
                split_inputs=self._split_inputs.inputs,
                tree_depths=self._tree_depths,
                n_used_inputs=len(self.model.used_input_names),
                keys=keys,
                shap_values=shap_values,
            )
            return
        iterate_coalitions = _enumerate_coalitions if self.is_exact else _sample_coalitions
        coalition = np.zeros(len(shap_values), bool)
        for is_member, weights in iterate_coalitions(len(self.players)):
            coalition[self.players] = is_member
            coalition_value = self.evaluate_coalition(coalition, keys, n_rows=shap_values.shape[2])
            for player in np.flatnonzero(weights):
                shap_values[self.players[player]] += weights[player] * coalition_value

    def evaluate_coalition(self, coalition: Array, keys: Array, n_rows: int) -> Array:
        """Return the value of `coalition`, a boolean mask over the inputs, with shape (n_outputs, n_rows)."""
        # A split without a test uses its missing branch, which is set here to all branches.
        disabled_splits = self._split_inputs.splits[~coalition[self._split_inputs.inputs]]
        splits = self._predictor.splits
        first_test, missing_branch = splits.first_test.copy(), splits.missing_branch.copy()
        first_test[disabled_splits], missing_branch[disabled_splits] = _NO_TEST, ALL_BRANCHES
        predictor = self._predictor._replace(
            splits=splits._replace(first_test=first_test, missing_branch=missing_branch)
        )
        leaf_model_keys = np.where(coalition[self._input_by_used_feature, None], keys, MISSING_KEY)
        outputs = np.zeros((len(self.model.baseline), n_rows))
        predictor.add_leaf_values(keys, outputs, leaf_model_keys)
        return outputs


def _decompose_spline(tree: Tree) -> list[Tree]:
    """Split a MARS model into one spline per distinct set of features. Return any other tree unchanged.

    Each spline retains all coefficients, so the terms whose factors it lacks become constants. Constants do
    not affect Shapley values.
    """
    if len(tree) > 1 or tree.leaf_models is None or not isinstance(spline := tree.leaf_models[0], SplineLeaf):
        return [tree]
    factors, terms_by_features = spline.factors, defaultdict(list)
    for term in np.unique(factors["term"]):
        terms_by_features[frozenset(factors["feature"][factors["term"] == term])].append(term)
    components = [
        replace(spline, factors=factors[np.isin(factors["term"], terms)])
        for terms in terms_by_features.values()
    ]
    return [replace(tree, leaf_models=to_object_array([component])) for component in components]


def _list_tested_features(primary_test: NodeTest, fallback_feature: int) -> list[int]:
    """Return the features that a split reads, of which there is at least one.

    `fallback_feature` is that of the split's axis-aligned test, which applies if `primary_test` is undecided.
    """
    if isinstance(primary_test, Conjunction):
        return [condition.feature for condition in primary_test.conditions] or [fallback_feature]
    if isinstance(primary_test, LinearTest):
        features = primary_test.functions.features.tolist()
        if primary_test.requires_all_values or not features:
            features.append(fallback_feature)
        return features
    return [primary_test.feature, fallback_feature]


def _enumerate_coalitions(n_players: int) -> Iterator[tuple[Array, Array]]:
    """Yield each coalition's membership mask, and the weight of its value in every player's Shapley value."""
    # Entry k is the probability that a given set of k players precedes a player in a random permutation.
    probabilities = [1 / (n_players * math.comb(n_players - 1, size)) for size in range(n_players)] + [0.0]
    for bitmask in range(2**n_players):
        is_member = (bitmask >> np.arange(n_players)) & 1 == 1
        size = bitmask.bit_count()
        yield is_member, np.where(is_member, probabilities[size - 1], -probabilities[size])


def _sample_coalitions(n_players: int) -> Iterator[tuple[Array, Array]]:
    """Yield the prefixes of random permutations, in the format of `_enumerate_coalitions`.

    Each permutation is paired with its reverse (antithetic sampling), which is exact for pairwise
    interactions.
    """
    rng = np.random.default_rng(0)
    for _ in range(N_PERMUTATIONS // 2):
        permutation = rng.permutation(n_players)
        for positions in (permutation, n_players - 1 - permutation):
            for size in range(n_players + 1):
                # The prefix's value counts for the player that joined last, and against the one that is next.
                signs = (positions == size - 1).astype(float) - (positions == size)
                yield positions < size, signs / N_PERMUTATIONS
