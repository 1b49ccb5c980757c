"""The decision tree that every learner produces, stored as parallel arrays."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from dasktree.model.node_types import ALL_BRANCHES
from dasktree.utils.typing import Array

_ESTIMATED_OBJECT_BYTES = 1000  # The size of one `SplitInfo` or `LeafModel`.


def count_array_bytes(values: Iterable[object]) -> int:
    """Return the total size of those `values` that are arrays."""
    return sum(value.nbytes for value in values if isinstance(value, np.ndarray))


def get_segment_indices(segment_sizes: Array, segments: Array) -> Array:
    """Return the element indices of the selected segments of an array that concatenates all segments.

    For `segment_sizes=[2, 1, 3]` and `segments=[2, 0]`, the result is [3, 4, 5, 0, 1].
    """
    lengths = segment_sizes[segments]
    return (segment_sizes.cumsum()[segments] - lengths.cumsum()).repeat(lengths) + np.arange(lengths.sum())


@dataclass(frozen=True, eq=False)
class Tree:
    """A multiway tree as arrays with one entry per node, in breadth-first order, so siblings are adjacent.

    A row goes to the first child that accepts it. If the parent tests an ordered feature, a child accepts
    sort keys up to its `upper_bound`. If it tests a categorical feature, a child accepts the categories that
    it lists. The last child accepts all remaining values, including unseen categories, unless it lists
    categories too, in which case unlisted ones are treated as missing.

    A sort key is the order-preserving int64 encoding of a value (see `sort_keys`). `value`, `weight` and
    `gain` are float64, and the other numeric arrays are integers.
    """

    n_children: Array
    """0 for a leaf."""
    feature: Array
    """The index of the feature that the node tests, or -1 for a leaf."""
    missing_branch: Array
    """The index among the node's children of the one that receives missing values, or ALL_BRANCHES."""
    upper_bound: Array
    """The largest sort key of the parent's feature that the node accepts."""
    n_categories: Array
    """The number of categories of the parent's feature that the node lists."""
    categories: Array
    """The category indices that the nodes list, concatenated. Its length is `n_categories.sum()`."""
    value: Array
    """Shape (n_nodes, n_tree_outputs). What a row that ends in the node adds to the raw predictions."""
    n_samples: Array
    """The number of training rows in the node."""
    weight: Array
    """The total weight of those rows, or in a boosted tree their total hessian."""
    gain: Array
    """The improvement in the training criterion due to the node's split."""
    first_output: int = 0
    """The model output that the first column of `value` adds to."""
    split_info: Array | None = None
    """An object array with each node's `SplitInfo` or None."""
    leaf_models: Array | None = None
    """An object array with each node's `LeafModel`, which predicts instead of `value`, or None."""

    def __len__(self) -> int:
        return len(self.n_children)

    @property
    def nbytes(self) -> int:
        """The size in memory, with an estimate for `split_info` and `leaf_models`."""
        object_count = sum(
            np.count_nonzero(array) for array in (self.split_info, self.leaf_models) if array is not None
        )
        return count_array_bytes(vars(self).values()) + _ESTIMATED_OBJECT_BYTES * int(object_count)

    @property
    def first_child(self) -> Array:
        """The index of each node's first child. Like `parent` and `depth`, it is not cached."""
        return 1 + np.cumsum(self.n_children) - self.n_children

    @property
    def parent(self) -> Array:
        """The index of each node's parent, or -1 for the root."""
        return np.concatenate([[-1], np.repeat(np.arange(len(self)), self.n_children)])

    @property
    def depth_slices(self) -> list[slice]:
        """The range of nodes at each depth, starting with depth 1."""
        children_stop, start, slices = self.first_child + self.n_children, 1, []
        while start < len(self):
            stop = children_stop[start - 1]
            slices.append(slice(start, stop))
            start = stop
        return slices

    @property
    def depth(self) -> Array:
        """The depth of each node. The root has depth 0."""
        depth_starts = [nodes.start for nodes in self.depth_slices]
        return np.searchsorted(depth_starts, np.arange(len(self)), side="right")

    @property
    def n_leaves(self) -> int:
        return int(np.count_nonzero(self.n_children == 0))

    def sum_over_subtrees(self, node_values: Array) -> Array:
        """Return, for each node, the sum of `node_values` over the node and all its descendants."""
        sums, parent = node_values.copy(), self.parent
        for nodes in reversed(self.depth_slices):
            np.add.at(sums, parent[nodes], sums[nodes])
        return sums

    def route_missing_to_heaviest_child(self) -> Self:
        """Return a copy in which each ALL_BRANCHES is replaced by the first child of maximum weight."""
        missing_branch, first_child = self.missing_branch.copy(), self.first_child
        for node in np.flatnonzero((missing_branch == ALL_BRANCHES) & (self.n_children > 0)):
            missing_branch[node] = self.weight[first_child[node] :][: self.n_children[node]].argmax()
        return replace(self, missing_branch=missing_branch)

    def take_nodes(self, nodes: Array, split_nodes: Array, is_split: Array) -> Self:
        """Return a tree that consists of `nodes`, in that order.

        New node i has the split of `split_nodes[i]` if `is_split[i]`, and is a leaf otherwise. For pruning,
        `split_nodes` equals `nodes`. For subtree raising, it names the descendant that moves up.
        """
        split_info = self.split_info
        if split_info is not None:
            split_info = np.where(is_split, split_info[split_nodes], np.array(None))
        return replace(
            self,
            upper_bound=self.upper_bound[nodes],
            n_categories=self.n_categories[nodes],
            categories=self.categories[get_segment_indices(self.n_categories, nodes)],
            value=self.value[nodes],
            n_samples=self.n_samples[nodes],
            weight=self.weight[nodes],
            leaf_models=None if self.leaf_models is None else self.leaf_models[nodes],
            n_children=self.n_children[split_nodes] * is_split,
            feature=np.where(is_split, self.feature[split_nodes], -1),
            missing_branch=self.missing_branch[split_nodes] * is_split,
            gain=self.gain[split_nodes] * is_split,
            split_info=split_info,
        )

    def prune_splits(self, keeps_split: Array) -> tuple[Self, Array]:
        """Turn each node where `keeps_split` is False into a leaf, and remove its descendants.

        Return the pruned tree, and the original index of each of its nodes.
        """
        is_retained, parent = np.ones(len(self), bool), self.parent
        for nodes in self.depth_slices:
            is_retained[nodes] = is_retained[parent[nodes]] & keeps_split[parent[nodes]]
        retained = np.flatnonzero(is_retained)
        is_split = keeps_split[retained] & (self.n_children[retained] > 0)
        return self.take_nodes(retained, retained, is_split), retained


class TreeSplitArrays(NamedTuple):
    """The split nodes of one or more trees, with the fields of `Tree`.

    The first four arrays have one entry per split, and the next two have one per child. The class implements
    the protocol `predictors.compiled_splits.SplitArrays`.
    """

    feature: Array
    missing_branch: Array
    n_children: Array
    split_info: Array | None
    upper_bound: Array
    n_categories: Array
    categories: Array

    @classmethod
    def from_trees(cls, trees: Sequence[Tree], nodes_by_tree: Sequence[Array] | None = None) -> Self:
        """Concatenate the splits of the given nodes of each tree, or by default of all split nodes."""
        nodes_by_tree = nodes_by_tree or [np.flatnonzero(tree.n_children) for tree in trees]
        splits_by_tree = [cls._from_tree(*pair) for pair in zip(trees, nodes_by_tree, strict=True)]
        return cls._make(map(np.concatenate, zip(*splits_by_tree, strict=True)))

    @classmethod
    def _from_tree(cls, tree: Tree, nodes: Array) -> Self:
        children = 1 + get_segment_indices(tree.n_children, nodes)
        return cls(
            feature=tree.feature[nodes],
            missing_branch=tree.missing_branch[nodes],
            n_children=tree.n_children[nodes],
            split_info=np.full(len(nodes), None) if tree.split_info is None else tree.split_info[nodes],
            upper_bound=tree.upper_bound[children],
            n_categories=tree.n_categories[children],
            categories=tree.categories[get_segment_indices(tree.n_categories, children)],
        )
