"""Offloading of small nodes to single threads, and merging of their subtrees back into the growing trees.

A level-wise pass costs a full histogram per node, however few rows the node has. For small nodes it is
cheaper to gather the rows on one thread and compute the whole subtree there. The splits are identical to
those that passes would find, so offloading affects only the speed.

The grower still receives the splits level by level, because the leaf budget and the node IDs depend on all
nodes of a level. A task numbers its nodes from zero, and this module maps those local IDs to the grower's.
The frontier is the level that the grower is splitting, and a task's top nodes are the roots of its subtrees.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import batched, pairwise

import numpy as np

from dasktree.engine.executor import Executor
from dasktree.engine.fixed_point import COUNT, FLUSH_INTERVAL, FixedPointLayout
from dasktree.engine.nodes import Nodes, Splits
from dasktree.engine.splitter import Splitter
from dasktree.engine.subtree_builder import SubtreeTask
from dasktree.utils.jit import kernel
from dasktree.utils.typing import Array

# The cost model, in approximate nanoseconds.
_HISTOGRAM_ELEMENT_NS = 2.5  # To process one element of a full histogram.
_DENSE_UPDATE_NS = 0.25  # To add one feature of one row to a full histogram.
_SUBTREE_UPDATE_NS = 1.0  # To add one feature of one row within a subtree.
_SUBTREE_SEARCH_NS = 2.0  # To search one feature of one row within a subtree.
_GATHER_ROW_NS = 40.0
_LEVEL_OVERHEAD_NS = 3e5  # The Python calls of one level-wise pass.
_TASK_OVERHEAD_NS = 4e6  # Less work than this does not justify a round of tasks.
_MAX_MODELED_LEVELS = 4  # The cost model assumes that a subtree has at most this many levels.

_MAX_TASK_ROWS = 2**18
_MAX_TASK_ROUNDS = 32  # Each round of tasks reads all blocks.
_MAX_SPECULATION_FACTOR = 4  # Subtrees may have this multiple of the leaves that the budget allows.
_REJECTED = -1  # The node ID of a node that the leaf budget excluded from its tree.

_CURSOR_DTYPE = np.dtype([(name, np.int64) for name in ("node_offset", "split", "split_stop", "level_stop")])
"""The progress of `_interleave_splits` in one task's result: the offset of its nodes among all tasks' nodes,
the range of its remaining splits, and the local node ID at which its current level ends."""


@dataclass
class _PendingSubtrees:
    """The result of one task, and the level of it that corresponds to the grower's frontier."""

    splits: Splits
    """All splits in breadth-first order, with local node IDs."""
    node_ids: Array
    """The grower's ID of each node in the level, or _REJECTED if the leaf budget removed it."""
    n_remaining_levels: float
    """The number of levels, including this one, that the task was allowed to split."""
    first_local_id: int = 0
    """The local ID of the level's first node."""
    first_split: int = 0
    """The index of the level's first split."""

    @property
    def stop_split(self) -> int:
        """The index after the level's last split."""
        return int(self.splits.node_id.searchsorted(self.first_local_id + len(self.node_ids)))


class SubtreeScheduler:
    """Decides which nodes to offload, and holds their subtrees until the grower reaches each level."""

    def __init__(
        self,
        executor: Executor,
        splitter: Splitter,
        layout: FixedPointLayout,
        max_total_leaves: int,
        check_size: Callable[[int], None],
    ) -> None:
        """`check_size` is called with a lower bound on the number of nodes in all trees, and may raise."""
        self._executor, self._splitter, self._layout = executor, splitter, layout
        self._max_total_leaves, self._check_size = max_total_leaves, check_size
        # A gathered row consists of its bins, its packed statistics and its target.
        self._row_bytes = executor.metadata.row_bytes + 8 * layout.n_words + 8
        self._n_offloaded_nodes = 0
        self._pending: list[_PendingSubtrees] = []

    def mark_computed_nodes(self, frontier: Nodes) -> Array:
        """Return a mask of the frontier nodes that a task has already split or found to be leaves."""
        is_computed = np.zeros(len(frontier.node_id), bool)
        for pending in self._pending:
            is_computed[pending.node_ids[pending.node_ids != _REJECTED] - frontier.node_id[0]] = True
        return is_computed

    def offload_small_nodes(self, frontier: Nodes, splittable: Array) -> Array:
        """Compute the subtrees of the `splittable` nodes for which that is faster, and return their mask.

        This also fills in `frontier.sums` for offloaded roots.
        """
        budget = self._executor.budget
        if frontier.depth:
            row_counts = frontier.sums[:, COUNT]
        else:
            row_counts = np.full(len(splittable), float(self._executor.metadata.n_rows))
        # A task returns up to two nodes per row, which with many classes take more memory than the rows.
        max_rows = min(
            budget.pass_bytes // 2 // self._row_bytes, budget.pass_bytes // (8 * self._layout.n_statistics)
        )
        n_threads = budget.n_total_threads
        is_offloaded = self._select_nodes(frontier.depth, row_counts, splittable, max_rows, n_threads)
        if not is_offloaded.any():
            return is_offloaded
        max_levels = self._compute_max_levels(frontier.depth, row_counts[splittable])
        groups = _group_nodes(is_offloaded.nonzero()[0], row_counts, min(max_rows, _MAX_TASK_ROWS), n_threads)
        for batch in batched(groups, n_threads, strict=False):
            tasks = [
                SubtreeTask(frontier.take(group), self._splitter, self._layout.compact_layout, max_levels)
                for group in batch
            ]
            for group, (node_sums, splits) in zip(batch, self._executor.run_gather_tasks(tasks), strict=True):
                frontier.sums[group] = node_sums
                self._pending.append(_PendingSubtrees(splits, frontier.node_id[group], max_levels))
                self._n_offloaded_nodes += len(splits.upper_bound)
            self._check_size(min(self._n_offloaded_nodes, self._max_total_leaves))
        return is_offloaded

    def get_frontier_splits(self, frontier: Nodes) -> list[Splits]:
        """Return each task's splits of frontier nodes, with the grower's node IDs."""
        parts = []
        for pending in self._pending:
            split_indices = np.arange(pending.first_split, pending.stop_split)
            node_ids = pending.node_ids[pending.splits.node_id[split_indices] - pending.first_local_id]
            is_in_tree = node_ids != _REJECTED
            splits, node_ids = pending.splits.take(split_indices[is_in_tree]), node_ids[is_in_tree]
            root_indices = frontier.root_index[node_ids - frontier.node_id[0]]
            parts.append(splits._replace(node_id=node_ids, root_index=root_indices))
        return parts

    def advance_frontier(self, frontier: Nodes, splits: Splits) -> None:
        """Move to the next level of every subtree, given the `splits` that the grower makes in `frontier`."""
        self._pending = [
            pending
            for pending in self._pending
            if pending.n_remaining_levels > 1 and pending.stop_split > pending.first_split
        ]
        if not self._pending:
            return
        # This is indexed by position in the frontier. The extra last entry is for rejected nodes.
        first_child_ids = np.full(len(frontier.node_id) + 1, _REJECTED)
        first_child_ids[splits.node_id - frontier.node_id[0]] = (
            frontier.node_id[-1] + 1 + splits.n_children.cumsum() - splits.n_children
        )
        for pending in self._pending:
            level = slice(pending.first_split, pending.stop_split)
            n_children = pending.splits.n_children[level]
            parent_ids = pending.node_ids[pending.splits.node_id[level] - pending.first_local_id]
            parent_indices = np.where(parent_ids == _REJECTED, -1, parent_ids - frontier.node_id[0])
            first_sibling_ids = first_child_ids[parent_indices].repeat(n_children)
            branches = np.arange(len(first_sibling_ids)) - (n_children.cumsum() - n_children).repeat(
                n_children
            )
            pending.first_local_id += len(pending.node_ids)
            pending.first_split = level.stop
            pending.node_ids = np.where(
                first_sibling_ids == _REJECTED, _REJECTED, first_sibling_ids + branches
            )
            pending.n_remaining_levels -= 1

    def get_complete_splits(self, frontier: Nodes) -> Splits | None:
        """Return the splits of all remaining levels, as if the grower had accepted each level in turn.

        This saves the Python overhead of each level, which dominates for small datasets. The result is None
        unless all subtrees are binary, start at `frontier`, and were grown to their full depth.
        """
        if not self._pending or self._splitter.fused_splitter is None:
            return None
        n_levels = self._splitter.max_depth - frontier.depth
        if any(pending.first_local_id or pending.n_remaining_levels < n_levels for pending in self._pending):
            return None
        splits = Splits.concatenate([pending.splits for pending in self._pending])
        top_ids = np.concatenate([pending.node_ids for pending in self._pending])
        n_top_nodes = np.array([len(pending.node_ids) for pending in self._pending])
        n_splits = np.array([len(pending.splits.node_id) for pending in self._pending])
        # A task's nodes are its top nodes, which are in the frontier, followed by two children per split.
        cursors = np.empty(len(self._pending), _CURSOR_DTYPE)
        cursors["split_stop"], cursors["level_stop"] = n_splits.cumsum(), n_top_nodes
        cursors["split"] = cursors["split_stop"] - n_splits
        cursors["node_offset"] = n_top_nodes.cumsum() - n_top_nodes + 2 * cursors["split"]
        node_map = np.empty((2, len(top_ids) + len(splits.upper_bound)), np.int64)
        top_indices = np.arange(len(top_ids)) + 2 * cursors["split"].repeat(n_top_nodes)
        node_map[:, top_indices] = top_ids, frontier.root_index[top_ids - frontier.node_id[0]]
        order, node_ids, root_indices = np.empty((3, len(splits.node_id)), np.int64)
        next_id = frontier.node_id[-1] + 1
        _interleave_splits(splits.node_id, next_id, cursors, node_map, order, node_ids, root_indices)
        if len(self._pending) > 1:
            splits = splits.take(order)
        return splits._replace(node_id=node_ids, root_index=root_indices)

    def _select_nodes(
        self, depth: int, row_counts: Array, splittable: Array, max_task_rows: int, n_threads: int
    ) -> Array:
        """Return a mask of the nodes that the cost model predicts to be faster to offload."""
        metadata, splitter = self._executor.metadata, self._splitter
        candidate_rows = row_counts[splittable]
        n_nodes, n_rows = len(candidate_rows), candidate_rows.sum()
        n_levels = min(splitter.max_depth - depth, _MAX_MODELED_LEVELS)
        histogram_size = int(metadata.bin_offsets[-1]) * self._layout.n_channels
        # Offloading saves a node the histograms of its descendants, at an extra cost for each of its rows.
        histograms_cost = _HISTOGRAM_ELEMENT_NS * histogram_size * (2**n_levels - 1)
        subtree_update_cost = _SUBTREE_UPDATE_NS * (splitter.max_features + 1)
        row_cost = _GATHER_ROW_NS + n_levels * (
            subtree_update_cost - _DENSE_UPDATE_NS * len(metadata.columns)
        )
        max_node_rows: float = min(max_task_rows, _MAX_TASK_ROWS // 2)
        if self._layout.is_quantized:  # Subtrees use the compact layout, which is never flushed.
            max_node_rows = min(max_node_rows, FLUSH_INTERVAL)

        # Offloading all nodes also saves all further passes, but too few nodes would leave threads idle.
        fit_in_one_round = candidate_rows.max() <= max_node_rows and n_rows <= n_threads * max_task_rows
        if splitter.fused_splitter is not None and fit_in_one_round:
            is_negligible_work = (
                n_rows * n_levels * _SUBTREE_SEARCH_NS * splitter.max_features < _TASK_OVERHEAD_NS
            )
            passes_cost = n_nodes * histograms_cost + n_levels * _LEVEL_OVERHEAD_NS
            if (is_negligible_work or n_nodes >= n_threads) and n_rows * row_cost < passes_cost:
                return splittable

        if not depth or n_nodes * histograms_cost < _TASK_OVERHEAD_NS:
            return np.zeros_like(splittable)
        if n_rows > _MAX_TASK_ROUNDS * n_threads * max_task_rows:
            # With so many rows, only offload nodes whose rows take fewer bytes than their histograms.
            max_node_rows = min(max_node_rows, 2**n_levels * 8 * histogram_size / self._row_bytes)
        savings = histograms_cost - row_counts * row_cost
        is_small = splittable & (savings > 0) & (row_counts <= max_node_rows)
        return is_small & (savings[is_small].sum() >= _TASK_OVERHEAD_NS)

    def _compute_max_levels(self, depth: int, row_counts: Array) -> float:
        """Return the depth limit of subtrees, which bounds the work on leaves that the budget will reject."""
        max_levels = self._splitter.max_depth - depth
        max_leaves = _MAX_SPECULATION_FACTOR * self._max_total_leaves
        if row_counts.sum() <= max_leaves:
            return max_levels
        return min(max_levels, math.ceil(max(math.log2(max_leaves / len(row_counts)), 2)))


def _group_nodes(node_indices: Array, row_counts: Array, max_rows: int, n_threads: int) -> list[Array]:
    """Divide the nodes into contiguous groups with about equal rows, and as many groups for each thread."""
    if len(node_indices) == 1:
        return [node_indices]
    cumulative_rows = row_counts[node_indices].cumsum()
    n_groups = n_threads * math.ceil(cumulative_rows[-1] / (n_threads * max_rows))
    midpoints = cumulative_rows - row_counts[node_indices] / 2
    boundaries = np.unique(np.searchsorted(midpoints, np.linspace(0, cumulative_rows[-1], n_groups + 1)))
    return [node_indices[start:stop] for start, stop in pairwise(boundaries)]


@kernel
def _interleave_splits(
    local_ids: Array,
    next_id: int,
    cursors: Array,
    node_map: Array,
    order: Array,
    node_ids: Array,
    root_indices: Array,
) -> None:
    """Merge the binary splits of several tasks into one breadth-first order, and assign node IDs.

    local_ids : int64 (n_splits,), in. The local node ID of each split, concatenated over the tasks.
    next_id : the first unused node ID.
    cursors : _CURSOR_DTYPE (n_tasks,), in and overwritten.
    node_map : int64 (2, n_nodes), in and out. The node ID and root index of all tasks' nodes. On entry only
        those of the top nodes are set.
    order, node_ids, root_indices : int64 (n_splits,), out. For each split in merged order, its index in
        `local_ids`, its node ID and its root index.
    """
    n_merged = 0
    while n_merged < len(local_ids):
        for cursor in cursors:  # Merge one level of each task.
            split, child = cursor["split"], cursor["level_stop"]
            task_ids, task_roots = node_map[0, cursor["node_offset"] :], node_map[1, cursor["node_offset"] :]
            while split < cursor["split_stop"] and local_ids[split] < cursor["level_stop"]:
                parent = local_ids[split]
                order[n_merged] = split
                node_ids[n_merged], root_indices[n_merged] = task_ids[parent], task_roots[parent]
                for branch in range(2):
                    task_ids[child + branch], task_roots[child + branch] = (
                        next_id + branch,
                        task_roots[parent],
                    )
                split, n_merged = split + 1, n_merged + 1
                child, next_id = child + 2, next_id + 2
            cursor["split"], cursor["level_stop"] = split, child
