"""Monotonic and interaction constraints on trees of binary splits.

A split on a monotonic feature bounds the values in its two subtrees at the midpoint of the children's values.
Interaction constraints restrict a node's features according to those used on the path from the root.
"""

from dataclasses import dataclass, replace

import numpy as np

from dasktree.engine.nodes import Nodes, Splits
from dasktree.model.tree import Tree
from dasktree.utils.typing import Array

_LOWER, _UPPER = range(2)


@dataclass(frozen=True, eq=False)
class Constraints:
    """The constraints of one fit. An instance without any is falsy."""

    n_features: int = 0
    monotonic_directions: Array | None = None
    """For each feature, 1 if the last output must be nondecreasing in it, -1 if nonincreasing, or else 0."""
    interaction_groups: Array | None = None
    """bool (n_groups, n_features). All features on a path must belong to one group."""
    max_path_features: int | None = None
    """The maximum number of distinct features on a path. It is ignored if there are groups."""

    def __bool__(self) -> bool:
        return self.monotonic_directions is not None or self.limits_features

    @property
    def limits_features(self) -> bool:
        """Whether there are interaction constraints."""
        return self.interaction_groups is not None or self.max_path_features is not None

    def get_allowed_features(self, nodes: Nodes) -> Array:
        """Return the bool (n_nodes, n_features) mask of usable features. This requires `limits_features`."""
        is_used = self._get_used_features(nodes)
        if self.interaction_groups is None:
            return is_used | (is_used.sum(axis=1, keepdims=True) < self.max_path_features)
        # A group contains the path if no used feature is outside it. Boolean `@` is an OR of ANDs.
        group_contains_path = ~(is_used @ ~self.interaction_groups.T)
        return group_contains_path @ self.interaction_groups

    def propagate_to_children(self, splits: Splits, children: Nodes, child_values: Array) -> Nodes:
        """Return `children` with the used features and the value bounds that `splits` imply."""
        if self.limits_features:
            is_used = self._get_used_features(children)
            is_used[np.arange(len(is_used)), splits.feature.repeat(2)] = True
            children = children._replace(used_features=is_used)
        if self.monotonic_directions is not None:
            directions = self.monotonic_directions[splits.feature]
            bounds = _split_bounds(children.value_bounds, child_values, directions)
            children = children._replace(value_bounds=bounds)
        return children

    def clip_leaf_values(self, tree: Tree) -> Tree:
        """Return `tree` with all node values clipped to their bounds. Class probabilities still sum to 1."""
        if self.monotonic_directions is None:
            return tree
        values, bounds = tree.value[:, -1].copy(), np.tile([-np.inf, np.inf], (len(tree), 1))
        parents = tree.parent
        for nodes in tree.depth_slices:
            directions = self.monotonic_directions[tree.feature[parents[nodes][::2]]]
            bounds[nodes] = _split_bounds(bounds[parents[nodes]], values[nodes], directions)
            values[nodes] = values[nodes].clip(*bounds[nodes].T)
        # A binary classification tree has two outputs, and any other constrained tree has one.
        n_outputs = tree.value.shape[1]
        return replace(tree, value=np.stack([1 - values, values], axis=1)[:, -n_outputs:].copy())

    def _get_used_features(self, nodes: Nodes) -> Array:
        if nodes.used_features.shape[1]:
            return nodes.used_features
        return np.zeros((len(nodes.node_id), self.n_features), bool)


def _split_bounds(inherited_bounds: Array, values: Array, directions: Array) -> Array:
    """Return the (2 * n_splits, 2) value bounds of pairs of siblings, given those of their parents.

    Where a split has a direction, the siblings' intervals meet at the midpoint of their clipped values.
    """
    midpoints = values.clip(*inherited_bounds.T).reshape(-1, 2).mean(axis=1)
    bounds = inherited_bounds.reshape(-1, 2, 2).copy()
    for direction, low_child, high_child in ((1, 0, 1), (-1, 1, 0)):
        mask = directions == direction
        bounds[mask, low_child, _UPPER] = bounds[mask, high_child, _LOWER] = midpoints[mask]
    return bounds.reshape(-1, 2)
