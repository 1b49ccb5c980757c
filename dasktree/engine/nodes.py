"""The nodes and splits of growing trees, stored as parallel arrays.

Trees that grow together share one sequence of node IDs. The roots come first, and then the children of each
split in the order of the splits, so every level is a contiguous range in which siblings are adjacent.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from dasktree.model.tree import Tree, get_segment_indices
from dasktree.utils.jit import helper, kernel, signed, unsigned
from dasktree.utils.random import mix64
from dasktree.utils.typing import Array

_UNBOUNDED = np.array([[-np.inf, np.inf]])


class Nodes(NamedTuple):
    """Some nodes of equal depth. The frontier consists of all nodes at the depth that is being split."""

    depth: int
    node_id: Array
    root_index: Array
    """The index of the node's tree among those that grow together."""
    parent_id: Array
    """-1 for a root."""
    sums: Array
    """float64 (n_nodes, n_statistics). The count, weight and per-output sums of the training rows."""
    path_hash: Array
    """A hash of the tree's index and the path from its root. It seeds the node's random choices, so that
    they do not depend on where or when the node is split."""
    value_bounds: Array
    """float64 (n_nodes, 2). The minimum and maximum value that monotonic constraints allow."""
    used_features: Array
    """bool (n_nodes, n_features). The features on the path from the root. It has no columns for roots, or
    without interaction constraints."""

    @classmethod
    def make_roots(cls, tree_indices: Array, n_statistics: int) -> Self:
        """Return one root per tree, with sums of zero until its histogram is built."""
        n_roots = len(tree_indices)
        node_ids = np.arange(n_roots)
        return cls(
            depth=0,
            node_id=node_ids,
            root_index=node_ids,
            parent_id=np.full(n_roots, -1),
            sums=np.zeros((n_roots, n_statistics)),
            path_hash=tree_indices,
            value_bounds=_UNBOUNDED.repeat(n_roots, axis=0),
            used_features=np.zeros((n_roots, 0), bool),
        )

    def take(self, indices: Array) -> Self:
        """Return the nodes at `indices`."""
        return type(self)._make([self.depth, *(array[indices] for array in self[1:])])

    def make_children(self, splits: Splits) -> Self:
        """Return the children of `splits`. `self` must be a complete frontier."""
        parent_ids, first_child_id = splits.node_id.repeat(splits.n_children), self.node_id[-1] + 1
        parent_indices = parent_ids - self.node_id[0]
        path_hashes = self.path_hash[parent_indices]
        _hash_child_paths(parent_ids, path_hashes)
        return type(self)(
            depth=self.depth + 1,
            node_id=np.arange(first_child_id, first_child_id + len(parent_ids)),
            root_index=self.root_index[parent_indices],
            parent_id=parent_ids,
            sums=splits.child_sums,
            path_hash=path_hashes,
            value_bounds=self.value_bounds[parent_indices],
            used_features=self.used_features[parent_indices],
        )


@kernel
def _hash_child_paths(parent_ids: Array, path_hashes: Array) -> None:
    """Replace each parent's hash in int64 (n_children,) `path_hashes` by the hash of the child."""
    branch = 0
    for node in range(len(path_hashes)):
        branch = branch + 1 if node and parent_ids[node] == parent_ids[node - 1] else 0
        path_hashes[node] = hash_child_path(path_hashes[node], branch)


@helper
def hash_child_path(parent_hash: int, branch: int) -> int:
    """Return the path hash of the child at index `branch`."""
    return signed(mix64(mix64(parent_hash) + unsigned(branch + 1)))


class Splits(NamedTuple):
    """Splits with two or more children each, in the representation that `Tree` uses."""

    # These arrays have one entry per split.
    node_id: Array
    root_index: Array
    feature: Array
    gain: Array
    missing_branch: Array
    """The index of the child that takes missing values."""
    n_children: Array
    # These arrays have one entry per child.
    upper_bound: Array
    """The largest value that a child of a numeric split accepts, as an order-preserving int64 sort key."""
    n_categories: Array
    """The number of the child's entries in `categories`. The last child takes all unlisted categories."""
    child_sums: Array
    """float64 (n_children, n_statistics)."""

    categories: Array
    """The category codes of all children, concatenated."""
    split_info: Array | None = None
    """The `SplitInfo` of each split. If None, every split is determined by the bin of its feature."""

    @classmethod
    def from_tree(cls, tree: Tree, node_sums: Array) -> Self:
        """Return all splits of `tree`, whose nodes have (n_nodes, n_statistics) `node_sums`."""
        node_ids = np.flatnonzero(tree.n_children)
        return cls(
            node_id=node_ids,
            root_index=np.zeros_like(node_ids),
            feature=tree.feature[node_ids],
            gain=tree.gain[node_ids],
            missing_branch=tree.missing_branch[node_ids],
            n_children=tree.n_children[node_ids],
            upper_bound=tree.upper_bound[1:],
            n_categories=tree.n_categories[1:],
            child_sums=node_sums[1:],
            categories=tree.categories,
            split_info=None if tree.split_info is None else tree.split_info[node_ids],
        )

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """Return the splits of all `parts`, of which there must be at least one."""
        if len(parts) == 1:
            return parts[0]
        arrays_by_field = zip(*parts, strict=True)
        return cls._make(None if arrays[0] is None else np.concatenate(arrays) for arrays in arrays_by_field)

    def take(self, indices: Array) -> Self:
        """Return the splits at `indices`."""
        child_indices = get_segment_indices(self.n_children, indices)
        return type(self)(
            node_id=self.node_id[indices],
            root_index=self.root_index[indices],
            feature=self.feature[indices],
            gain=self.gain[indices],
            missing_branch=self.missing_branch[indices],
            n_children=self.n_children[indices],
            upper_bound=self.upper_bound[child_indices],
            n_categories=self.n_categories[child_indices],
            child_sums=self.child_sums[child_indices],
            categories=self.categories[get_segment_indices(self.n_categories, child_indices)],
            split_info=None if self.split_info is None else self.split_info[indices],
        )
