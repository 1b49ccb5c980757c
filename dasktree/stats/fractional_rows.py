"""Fractional rows: a row with a missing split value goes to every child with part of its weight.

This is the missing value treatment of C4.5 (Quinlan 1993). Such a row is never copied. It stays in the row
range of the node whose split could not route it, and each pass distributes it from there again. So a row uses
no more memory for being in many nodes.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from dasktree.engine.executor import Executor
from dasktree.engine.fixed_point import SUM, WEIGHT, FixedPointLayout, make_label_layout
from dasktree.engine.histogram_pool import HistogramGetter, make_histogram_getter
from dasktree.engine.nodes import Nodes, Splits
from dasktree.model.predictors.compiled_splits import (
    NO_NODE,
    ChildLinks,
    CompiledSplits,
    compile_splits,
    compute_branch_fractions,
    find_leaves,
)
from dasktree.model.predictors.compiled_tests import RowKeys
from dasktree.model.tree import get_segment_indices
from dasktree.stats.node_batch import accumulate_bin_weights
from dasktree.stats.row_aggregation import NodeRanges, RowChunkQuery
from dasktree.stats.row_chunks import MANY_FEATURES, RowChunk, compute_weight_unit, scatter_add
from dasktree.utils.jit import kernel
from dasktree.utils.typing import Array

_CHUNK_SIZE = 2**15  # The number of (row, leaf) pairs that are accumulated together.


def make_fractional_query(
    node_ranges: NodeRanges,
    start_nodes: Array,
    splits: CompiledSplits,
    links: ChildLinks,
    accumulate: Callable[[RowChunk, Array], None],
    shape: tuple[int, ...],
) -> RowChunkQuery:
    """Build a query that routes rows through `splits` and `links`, and accumulates them where they end.

    The rows of the i-th node of `node_ranges` enter at `start_nodes[i]`, which is a split's index or
    `~leaf_index`. `accumulate` receives a row once for each leaf that it reaches, with the leaf's index in
    `node_indices` and its weight multiplied by the fraction that arrives there.
    """
    return RowChunkQuery(
        node_ranges, partial(_route_and_accumulate, start_nodes, splits, links, accumulate), shape
    )


def accumulate_class_weights(chunk: RowChunk, accumulator: Array) -> None:
    """Add each row's weight to `accumulator[node, class]`."""
    scatter_add(accumulator, chunk.node_indices * accumulator.shape[1] + chunk.labels, chunk.weights)


class FractionalHistogramSource:
    """Builds class weight histograms that include fractional rows.

    It caches nothing, because a parent's histogram minus its other children's would not be exact.
    `splits_by_depth` is the grower's list of the splits made so far, which grows with the tree.
    """

    def __init__(
        self, executor: Executor, layout: FixedPointLayout, splits_by_depth: Sequence[Splits]
    ) -> None:
        self._executor = executor
        self._splits_by_depth = splits_by_depth
        self._layout = make_label_layout(layout.n_statistics - SUM, compute_weight_unit(executor.metadata))

    def iterate_batches(self, frontier: Nodes, splittable: Array) -> Iterator[tuple[Array, HistogramGetter]]:
        """Yield the indices and histograms of the splittable nodes, a pass at a time. Set the roots' sums."""
        metadata, node_indices = self._executor.metadata, np.flatnonzero(splittable)
        histogram_shape = self._layout.n_channels, int(metadata.bin_offsets[-1])
        batch_size = max(self._executor.budget.pass_bytes // (8 * math.prod(histogram_shape)), 1)
        splits = Splits.concatenate(self._splits_by_depth) if self._splits_by_depth else None
        for start in range(0, len(node_indices), batch_size):
            batch_indices = node_indices[start : start + batch_size]
            nodes = frontier.take(batch_indices)
            shape = len(batch_indices), *histogram_shape
            if splits is None:
                query = RowChunkQuery(
                    NodeRanges(nodes.node_id, nodes.root_index), accumulate_bin_weights, shape
                )
            else:
                # Every node but a root is the child of one split.
                n_roots = frontier.node_id[-1] + 1 - len(splits.upper_bound)
                query = self._make_query(splits, n_roots, nodes, shape)
            histograms = self._executor.run_query(query).copy()
            if not frontier.depth:
                first_feature = histograms[:, :, : metadata.n_bins[0]]
                frontier.sums[batch_indices] = self._layout.decode_node_sums(first_feature)
            slots = np.arange(len(batch_indices))
            yield batch_indices, make_histogram_getter(metadata, self._layout, histograms, slots)

    def _make_query(
        self, splits: Splits, n_roots: int, nodes: Nodes, shape: tuple[int, ...]
    ) -> RowChunkQuery:
        """Build a query over the rows in `nodes` and the fractional rows that stayed in their ancestors."""
        first_child_ids = n_roots + splits.n_children.cumsum() - splits.n_children
        ancestor_indices = _find_ancestor_splits(splits, first_child_ids, nodes)
        ancestors, first_child_ids = splits.take(ancestor_indices), first_child_ids[ancestor_indices]
        n_ancestors = len(ancestor_indices)

        # Form a subtree whose splits are the ancestors and whose leaves are `nodes`.
        node_ids = np.concatenate([ancestors.node_id, nodes.node_id])
        start_nodes = np.concatenate([np.arange(n_ancestors), ~np.arange(len(nodes.node_id))])
        child_ids = n_roots + get_segment_indices(splits.n_children, ancestor_indices)
        child_indices = node_ids.searchsorted(child_ids).clip(max=len(node_ids) - 1)
        next_nodes = np.where(node_ids[child_indices] == child_ids, start_nodes[child_indices], NO_NODE)
        fractions = compute_branch_fractions(
            ancestors.n_children, np.asarray(ancestors.child_sums)[:, WEIGHT]
        )
        links = ChildLinks(next_nodes, fractions, np.full(n_ancestors, NO_NODE))

        # An ancestor contributes only the rows that are in none of its children.
        excluded_nodes = np.full((len(node_ids), 2), -1)
        last_child_ids = first_child_ids + ancestors.n_children - 1
        excluded_nodes[:n_ancestors] = np.column_stack([first_child_ids, last_child_ids])
        root_indices = np.concatenate([ancestors.root_index, nodes.root_index])
        node_ranges = NodeRanges(node_ids, root_indices, excluded_nodes=excluded_nodes)
        compiled = compile_splits(ancestors._replace(split_info=None), self._executor.metadata.is_categorical)
        return make_fractional_query(node_ranges, start_nodes, compiled, links, accumulate_bin_weights, shape)


def _find_ancestor_splits(splits: Splits, first_child_ids: Array, nodes: Nodes) -> Array:
    """Return the ascending indices in `splits` of all ancestors of `nodes`."""
    indices_by_depth, node_ids = [], nodes.node_id
    for _ in range(nodes.depth):
        parent_splits = np.unique(first_child_ids.searchsorted(node_ids, "right") - 1)
        indices_by_depth.append(parent_splits)
        node_ids = splits.node_id[parent_splits]
    return np.concatenate(indices_by_depth[::-1])


def _route_and_accumulate(
    start_nodes: Array,
    splits: CompiledSplits,
    links: ChildLinks,
    accumulate: Callable[[RowChunk, Array], None],
    chunk: RowChunk,
    accumulator: Array,
) -> None:
    # The last row that starts within _CHUNK_SIZE may still reach every leaf.
    capacity = _CHUNK_SIZE + len(links.next_node) + len(links.undecided_leaf) + 1
    source_indices, leaves = chunk.buffers.get_array("fractional_rows.leaves", (2, capacity))
    fractions = chunk.buffers.get_array("fractional_rows.fractions", (capacity,), np.float64)
    buffer = np.empty(splits.tests.buffer_size)
    row_keys, row_start_nodes = chunk.get_row_keys(MANY_FEATURES), start_nodes[chunk.node_indices]
    next_row = 0
    while next_row < len(chunk.rows):
        next_row, n_outputs = _route_rows(
            splits,
            links,
            row_keys,
            chunk.rows,
            row_start_nodes,
            next_row,
            buffer,
            source_indices,
            leaves,
            fractions,
        )
        sources = source_indices[:n_outputs]
        routed = replace(
            chunk,
            rows=chunk.rows[sources],
            labels=chunk.labels[sources],
            node_indices=leaves[:n_outputs],
            weights=chunk.weights[sources] * fractions[:n_outputs],
        )
        accumulate(routed, accumulator)


@kernel
def _route_rows(
    splits: CompiledSplits,
    links: ChildLinks,
    row_keys: RowKeys,
    rows: Array,
    start_nodes: Array,
    next_row: int,
    buffer: Array,
    source_indices: Array,
    leaves: Array,
    fractions: Array,
) -> tuple[int, int]:
    """List the leaves of `rows[next_row:]` until _CHUNK_SIZE are listed. Return the next row and their count.

    rows, start_nodes : int64 (n_rows,), in.
    buffer : float64 (splits.tests.buffer_size,), overwritten.
    source_indices, leaves : int64 (capacity,), out. An index into `rows`, and a leaf that this row reaches.
    fractions : float64 (capacity,), out. The fraction of the row that reaches the leaf.
    """
    n_outputs = 0
    while next_row < len(rows) and n_outputs < _CHUNK_SIZE:
        stop = find_leaves(
            splits,
            links,
            start_nodes[next_row],
            row_keys,
            rows[next_row],
            buffer,
            n_outputs,
            leaves,
            fractions,
        )
        source_indices[n_outputs:stop] = next_row
        next_row, n_outputs = next_row + 1, stop
    return next_row, n_outputs
