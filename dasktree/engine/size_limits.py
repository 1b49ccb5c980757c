"""Limits on size: leaf budgets that stop a tree's growth, and checks that reject an oversized model."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from dasktree.engine.nodes import Splits
from dasktree.model.tree import Tree
from dasktree.utils.typing import Array

DEFAULT_MAX_LEAVES = 2**16
MAX_TREES = 2**21
MAX_MODEL_BYTES = 2**32
_N_NODE_FIELDS = 10  # A node has this many 8-byte numbers in addition to its outputs.
_GROWTH_MEMORY_FACTOR = 4  # Assembling and sending trees takes this multiple of their size.
_SMALL_MODEL_BYTES = 2**27  # A model of this size is allowed under any memory limit.
_N_SAMPLED_TREES = 16


def _estimate_model_bytes(n_nodes: float, n_outputs: int) -> float:
    return 8 * n_nodes * (_N_NODE_FIELDS + n_outputs)


def check_model_size(n_trees: int, n_nodes: float, n_outputs: int) -> None:
    """Raise ValueError if a model with `n_outputs` values per node exceeds MAX_TREES or MAX_MODEL_BYTES."""
    if n_trees > MAX_TREES or _estimate_model_bytes(n_nodes, n_outputs) > MAX_MODEL_BYTES:
        raise ValueError(
            f"The model would exceed the limit of {MAX_TREES:,} trees or {MAX_MODEL_BYTES / 2**30:g} GiB, "
            f"with {n_trees:,} trees and about {n_nodes:,.0f} nodes. Lower n_estimators, max_depth or "
            "max_leaf_nodes, or increase min_samples_leaf."
        )


def check_learner_memory(n_nodes: int, n_outputs: int, memory_limit: float) -> None:
    """Raise ValueError if trees of `n_nodes` nodes cannot be assembled and sent within `memory_limit`."""
    model_bytes = _estimate_model_bytes(n_nodes, n_outputs)
    if model_bytes > max(memory_limit / _GROWTH_MEMORY_FACTOR, _SMALL_MODEL_BYTES):
        raise ValueError(
            f"The trees have reached {n_nodes:,} nodes with {n_outputs:,} outputs each, or "
            f"{model_bytes / 1e6:,.0f} MB. Training needs {_GROWTH_MEMORY_FACTOR} times that, but the memory "
            f"limit of the scheduler (or of this process, without a cluster) is {memory_limit / 1e6:,.0f} "
            "MB. Lower max_depth or max_leaf_nodes, increase min_samples_leaf, or raise the memory limit."
        )


def check_projected_model_size(n_trees: int, existing_trees: Sequence[Tree]) -> None:
    """Raise ValueError if extending `existing_trees` to `n_trees` trees is likely to exceed the size limit.

    Later trees may be smaller, so each counts as only a quarter of the mean size so far.
    """
    sample = existing_trees[:: len(existing_trees) // _N_SAMPLED_TREES + 1]
    # Without existing trees, each planned tree counts as one node.
    mean_nodes = sum(map(len, sample)) / len(sample) if sample else 4
    n_nodes = mean_nodes * (len(existing_trees) + (n_trees - len(existing_trees)) / 4)
    check_model_size(n_trees, n_nodes, existing_trees[0].value.shape[1] if existing_trees else 1)


class LeafBudget(Protocol):
    """Limits the number of leaves in each tree. It filters each level's splits, and finally all splits."""

    @property
    def max_leaves(self) -> int: ...

    def select_splits(self, n_roots: int, splits_by_depth: Sequence[Splits], proposed: Splits) -> Array:
        """Return a mask of the `proposed` splits to apply, given the splits of the previous levels."""

    def finalize_splits(self, n_roots: int, splits: Splits) -> Array:
        """Return a mask of the splits in the final trees. A split is only kept if its parent's is."""


@dataclass
class LevelWiseBudget:
    """Allows complete levels up to `max_leaves` per tree. The last level gets the highest-gain splits."""

    max_leaves: int
    reached_limit: bool = False
    """Whether any split has been rejected."""

    def select_splits(self, n_roots: int, splits_by_depth: Sequence[Splits], proposed: Splits) -> Array:
        is_allowed = np.ones(len(proposed.node_id), bool)
        if proposed.node_id.max(initial=0) + len(proposed.upper_bound) < self.max_leaves:
            return is_allowed  # All trees together are within the limit for one.
        leaf_counts = np.ones(n_roots)
        for splits in splits_by_depth:
            leaf_counts += np.bincount(splits.root_index, splits.n_children - 1, n_roots)
        for root_index, n_leaves in enumerate(leaf_counts):
            indices = np.flatnonzero(proposed.root_index == root_index)
            indices = indices[np.argsort(-proposed.gain[indices], kind="stable")]
            is_allowed[indices] = n_leaves + (proposed.n_children[indices] - 1).cumsum() <= self.max_leaves
        self.reached_limit |= not is_allowed.all()
        return is_allowed

    def finalize_splits(self, n_roots: int, splits: Splits) -> Array:
        return np.ones(len(splits.node_id), bool)


@dataclass(frozen=True)
class BestFirstBudget:
    """Gives the tree of best-first (leaf-wise) growth, although the grower proceeds level by level.

    Best-first growth always splits the leaf with the highest gain. Splits that are found at deeper levels
    can only delay a split in that order. A split that is over budget now is therefore never made, and one
    that is displaced later is removed at the end.
    """

    max_leaves: int
    reached_limit: bool = False
    """Always False. The user set this limit, so reaching it needs no warning."""

    def select_splits(self, n_roots: int, splits_by_depth: Sequence[Splits], proposed: Splits) -> Array:
        splits = Splits.concatenate([*splits_by_depth, proposed])
        return self.finalize_splits(n_roots, splits)[len(splits.node_id) - len(proposed.node_id) :]

    def finalize_splits(self, n_roots: int, splits: Splits) -> Array:
        if (splits.n_children - 1).sum() < self.max_leaves:
            return np.ones(len(splits.node_id), bool)
        heap_entries = {
            node_id: (-gain, index)
            for index, (node_id, gain) in enumerate(zip(splits.node_id, splits.gain, strict=True))
        }
        n_children, child_id_stops = (
            splits.n_children.tolist(),
            (n_roots + splits.n_children.cumsum()).tolist(),
        )
        is_kept = np.zeros(len(heap_entries), bool)
        for root_id in range(n_roots):
            heap = [heap_entries[root_id]] if root_id in heap_entries else []
            n_leaves = 1
            while heap:
                _, index = heapq.heappop(heap)
                n_leaves += n_children[index] - 1
                if n_leaves > self.max_leaves:
                    break
                is_kept[index] = True
                for child_id in range(child_id_stops[index] - n_children[index], child_id_stops[index]):
                    if child_id in heap_entries:
                        heapq.heappush(heap, heap_entries[child_id])
        return is_kept


def make_leaf_budget(
    max_leaf_nodes: int | None, reached_limit: bool, default_max_leaves: int = DEFAULT_MAX_LEAVES
) -> LevelWiseBudget | BestFirstBudget:
    """Return a best-first budget if the user set `max_leaf_nodes`, and otherwise the default safety limit."""
    if max_leaf_nodes is None:
        return LevelWiseBudget(default_max_leaves, reached_limit)
    return BestFirstBudget(max_leaf_nodes)
