"""A fused kernel that grows entire subtrees from gathered rows.

It builds and searches the histogram of one node and one feature at a time, so the histogram stays in the L1
cache, and a level needs no Python calls. It gives the same splits as `BestSplitter`, with which it shares
the split search and the stopping rules. Only the loop over the sampled features is written separately.

The top nodes are the roots of the subtrees. A word is an int64 that packs a row's fixed-point statistics, and
a channel is the array of one word's sums by bin (see `fixed_point`).
"""

from typing import NamedTuple

import numpy as np

from dasktree.data.metadata import DatasetMetadata
from dasktree.engine.binary_splits import BinRanges, encode_split
from dasktree.engine.buffer_pool import BufferPool
from dasktree.engine.criteria import NO_SPLIT, THRESHOLD_DRAW
from dasktree.engine.fixed_point import FixedPointLayout
from dasktree.engine.nodes import Nodes, Splits, hash_child_path
from dasktree.engine.partition import partition_stably
from dasktree.engine.split_search import (
    SearchConfig,
    SearchWorkspace,
    get_search_workspace,
    search_histogram,
)
from dasktree.engine.split_selection import (
    ACCEPT,
    CHECK_CONSTANT_TARGET,
    StoppingConfig,
    draw_permutation,
    is_splittable,
    select_best_feature,
)
from dasktree.engine.splitter import BestSplitter
from dasktree.model.sort_keys import MAX_KEY
from dasktree.utils.intrinsics import load_uint64
from dasktree.utils.jit import inlined, kernel, signed, unsigned
from dasktree.utils.random import random_uniform
from dasktree.utils.simd import VECTOR_WIDTH, store_vector
from dasktree.utils.typing import Array

_INITIAL_CAPACITY = 2**15  # The initial size of the output arrays, which are doubled when they fill up.
_LEAF = -1  # The feature of a node that is not split.

_NODE_DTYPE = np.dtype(
    [
        ("start", np.int64),  # The node's rows are GatheredRows.row_indices[start:stop].
        ("stop", np.int64),
        ("depth", np.int64),
        ("path_hash", np.int64),
        ("upper_bound", np.int64),  # This and the following fields are those of Splits.
        ("n_categories", np.int64),
        ("feature", np.int64),
        ("missing_branch", np.int64),
        ("gain", np.float64),
    ]
)

# The rows of `_Workspace.row_data`: each row's byte offset in a tile, the offset of its first channel in the
# histogram, a temporary value, and then its words.
_ROW_OFFSET, _CHANNEL_OFFSET, _TEMPORARY, _FIRST_WORD = range(4)


class GatheredRows(NamedTuple):
    """The rows of the subtrees' top nodes."""

    bin_bytes: Array
    """uint8. The bin of a row is the 8 bytes at `feature_offsets[feature] + row * row_stride`, masked with
    `bin_mask`. The array is padded so that the last load is valid."""
    feature_offsets: Array
    row_stride: int
    bin_mask: int
    packed_statistics: Array
    """int64 (n_words, n_rows)."""
    first_channels: Array
    """int64 (n_rows,). The channel of each row's first word. Empty if that does not depend on the class."""
    targets: Array
    """float64 (n_rows,). Empty unless the stopping rule is CONSTANT_TARGET."""
    row_indices: Array
    """int64 (n_rows,). Grouped by node, and reordered as nodes are split."""

    def compute_node_sums(self, layout: FixedPointLayout, row_counts: Array) -> Array:
        """Return the (n_nodes, n_statistics) sums of consecutive groups of `row_indices`."""
        packed_sums = np.zeros((len(row_counts), layout.n_channels), np.int64)
        _sum_nodes(self, row_counts, packed_sums)
        return layout.decode(packed_sums)


@kernel
def _sum_nodes(rows: GatheredRows, row_counts: Array, packed_sums: Array) -> None:
    """Add the words of each node's rows to int64 (n_nodes, n_channels) `packed_sums`."""
    start = 0
    for node in range(len(row_counts)):
        for word in range(len(rows.packed_statistics)):
            for row in rows.row_indices[start : start + row_counts[node]]:
                channel = word + (rows.first_channels[row] if len(rows.first_channels) else 0)
                packed_sums[node, channel] += rows.packed_statistics[word, row]
        start += row_counts[node]


class _FeatureSampling(NamedTuple):
    """The fields of `BestSplitter` that select the features and thresholds to search."""

    features: Array
    max_features: int
    seed: int
    random_cuts: bool


class _Workspace(NamedTuple):
    """The temporary arrays for one node."""

    histogram: Array
    """int64 (n_channels, max_n_bins + VECTOR_WIDTH). It is reset to zero after each feature."""
    row_data: Array
    """int64 (_FIRST_WORD + n_words, max_node_rows). Contiguous copies of the data of the node's rows."""
    feature_ranks: Array
    feature_order: Array
    """int32 (n_features,). The inverse permutation of `feature_ranks`."""
    gains: Array
    """float64 (n_features,)."""
    bin_sides: Array
    """int8 (max_n_bins,)."""
    split_constraints: Array


def build_subtrees(
    metadata: DatasetMetadata,
    splitter: BestSplitter,
    layout: FixedPointLayout,
    rows: GatheredRows,
    top_nodes: Nodes,
    row_counts: Array,
    max_levels: float,
    buffers: BufferPool,
) -> Splits:
    """Return the splits of up to `max_levels` levels below `top_nodes`, in breadth-first order.

    The top nodes get the IDs from zero, and have consecutive groups of `row_counts` rows.
    """
    n_top_nodes, n_features = len(row_counts), len(splitter.features)
    nodes = np.zeros(2 * n_top_nodes + max(_INITIAL_CAPACITY // layout.n_statistics // 8, 8), _NODE_DTYPE)
    node_sums = np.empty((len(nodes), layout.n_statistics))
    categories = np.empty(_INITIAL_CAPACITY, np.int64)
    top_records, row_stops = nodes[:n_top_nodes], row_counts.cumsum()
    top_records["start"], top_records["stop"] = row_stops - row_counts, row_stops
    top_records["depth"], top_records["path_hash"] = top_nodes.depth, top_nodes.path_hash
    node_sums[:n_top_nodes] = top_nodes.sums

    search_config = SearchConfig.from_metadata(metadata, splitter.criterion, layout)
    search_workspace = get_search_workspace(metadata, search_config, layout, buffers)
    max_depth = min(splitter.max_depth, top_nodes.depth + max_levels)
    stopping = splitter.stopping_config._replace(max_depth=float(max_depth))
    sampling = _FeatureSampling(
        splitter.features, int(splitter.max_features), splitter.seed, bool(splitter.random_cuts)
    )
    workspace = _Workspace(
        histogram=np.zeros((layout.n_channels, metadata.max_n_bins + VECTOR_WIDTH), np.int64),
        row_data=np.empty((_FIRST_WORD + layout.n_words, row_counts.max()), np.int64),
        feature_ranks=np.empty(n_features, np.int32),
        feature_order=np.arange(n_features, dtype=np.int32),
        gains=np.empty(n_features),
        bin_sides=np.empty(metadata.max_n_bins, np.int8),
        split_constraints=np.array([0.0, -np.inf, np.inf, 0.0]),  # Only THRESHOLD_DRAW is used.
    )
    ranges = BinRanges.from_metadata(metadata)

    # Kernels cannot allocate, so this one returns whenever an output array may be too small.
    n_processed, n_nodes, n_categories = 0, n_top_nodes, 0
    while True:
        n_processed, n_nodes, n_categories = _split_nodes(
            search_config,
            search_workspace,
            stopping,
            sampling,
            ranges,
            rows,
            workspace,
            n_processed,
            n_nodes,
            n_categories,
            nodes,
            node_sums,
            categories,
        )
        if n_processed == n_nodes:
            return _convert_to_splits(
                nodes[:n_nodes], node_sums[:n_nodes], categories[:n_categories], n_top_nodes
            )
        if n_nodes + 2 > len(nodes):
            nodes, node_sums = np.concatenate([nodes, nodes]), np.concatenate([node_sums, node_sums])
        else:
            categories = np.concatenate([categories, categories])


def _convert_to_splits(nodes: Array, node_sums: Array, categories: Array, n_top_nodes: int) -> Splits:
    (node_ids,) = (nodes["feature"] != _LEAF).nonzero()
    return Splits(
        node_id=node_ids,
        root_index=np.zeros(len(node_ids), np.int64),
        feature=nodes["feature"][node_ids],
        gain=nodes["gain"][node_ids],
        missing_branch=nodes["missing_branch"][node_ids],
        n_children=np.full(len(node_ids), 2),
        upper_bound=nodes["upper_bound"][n_top_nodes:].copy(),
        n_categories=nodes["n_categories"][n_top_nodes:].copy(),
        child_sums=node_sums[n_top_nodes:],
        categories=categories,
    )


@kernel
def _split_nodes(
    search_config: SearchConfig,
    search_workspace: SearchWorkspace,
    stopping: StoppingConfig,
    sampling: _FeatureSampling,
    ranges: BinRanges,
    rows: GatheredRows,
    workspace: _Workspace,
    n_processed: int,
    n_nodes: int,
    n_categories: int,
    nodes: Array,
    node_sums: Array,
    categories: Array,
) -> tuple[int, int, int]:
    """Split nodes in breadth-first order until none is left, or an output array may be too small.

    Return the updated `n_processed`, `n_nodes` and `n_categories`.

    nodes : _NODE_DTYPE (capacity,), in and out. `nodes[n_processed:n_nodes]` is the work queue.
    node_sums : float64 (capacity, n_statistics), in and out.
    categories : int64, in and out. The first `n_categories` entries are in use.
    """
    max_n_bins = len(workspace.bin_sides)
    while (
        n_processed < n_nodes and n_nodes + 2 <= len(nodes) and n_categories + max_n_bins <= len(categories)
    ):
        node, sums = nodes[n_processed], node_sums[n_processed]
        n_processed += 1
        node["feature"] = _LEAF
        if not is_splittable(stopping, node["depth"], sums):
            continue
        node_rows = rows.row_indices[node["start"] : node["stop"]]
        child_sums = node_sums[n_nodes : n_nodes + 2]
        _copy_row_data(rows, node_rows, workspace.histogram.shape[1], workspace.row_data)
        feature = _find_split(
            search_config,
            search_workspace,
            stopping,
            sampling,
            rows,
            workspace,
            node["path_hash"],
            node_rows,
            sums,
            child_sums,
        )
        if feature == _LEAF:
            continue
        missing_branch, upper_bound, n_listed, first_side = encode_split(
            ranges, feature, workspace.bin_sides, child_sums, categories[n_categories:]
        )
        node["feature"], node["missing_branch"], node["gain"] = feature, missing_branch, NO_SPLIT
        for gain in workspace.gains:
            node["gain"] = max(node["gain"], gain)
        middle = node["start"] + _partition_node(rows, feature, first_side, workspace, node_rows)
        for branch in range(2):
            child = nodes[n_nodes + branch]
            child["start"], child["stop"] = (middle, node["stop"]) if branch else (node["start"], middle)
            child["upper_bound"], child["n_categories"] = (MAX_KEY, 0) if branch else (upper_bound, n_listed)
            child["depth"], child["path_hash"] = node["depth"] + 1, hash_child_path(node["path_hash"], branch)
        n_nodes += 2
        n_categories += n_listed
    return n_processed, n_nodes, n_categories


@inlined
def _find_split(
    search_config: SearchConfig,
    search_workspace: SearchWorkspace,
    stopping: StoppingConfig,
    sampling: _FeatureSampling,
    rows: GatheredRows,
    workspace: _Workspace,
    path_hash: int,
    node_rows: Array,
    node_sums: Array,
    child_sums: Array,
) -> int:
    """Return the feature on which to split a node, or _LEAF.

    `workspace.row_data` must hold the node's rows. The outputs are `workspace.gains`, `workspace.bin_sides`,
    and float64 (2, n_statistics) `child_sums`.
    """
    n_features, histogram = len(sampling.features), workspace.histogram
    if sampling.max_features < n_features:
        draw_permutation(sampling.seed, path_hash, workspace.feature_ranks)
        for index in range(n_features):
            workspace.feature_order[workspace.feature_ranks[index]] = index
    workspace.gains[:] = NO_SPLIT
    split_constraints = workspace.split_constraints[: len(workspace.split_constraints) * sampling.random_cuts]
    # `bin_sides` and `child_sums` hold the split of the highest gain so far. If a tied feature is selected
    # instead, it is searched again in the same loop, so that `search_histogram` is inlined only once.
    rank, best_index, best_gain, is_final_search = 0, 0, NO_SPLIT, False
    while True:
        if rank < n_features and (rank < sampling.max_features or best_gain < 0.0):
            index = signed(workspace.feature_order[rank])
            rank += 1
        else:
            index, decision = select_best_feature(stopping, node_sums, workspace.gains)
            is_final_search = decision == ACCEPT or (
                decision == CHECK_CONSTANT_TARGET and _has_distinct_targets(rows.targets, node_rows)
            )
            if not is_final_search:
                return _LEAF
            if index == best_index:
                return sampling.features[index]
            best_gain = NO_SPLIT
        feature = sampling.features[index]
        if sampling.random_cuts:
            split_constraints[THRESHOLD_DRAW] = random_uniform(~sampling.seed, path_hash + feature)
        _build_histogram(rows, feature, len(node_rows), workspace.row_data, histogram)
        outputs = workspace.bin_sides, child_sums
        gain = search_histogram(
            search_config, search_workspace, histogram, 0, feature, split_constraints, best_gain, *outputs
        )
        for channel in histogram:
            for start in range(0, search_config.n_bins[feature], VECTOR_WIDTH):
                store_vector(channel, start, 0)
        if is_final_search:
            return feature
        workspace.gains[index] = gain
        if gain > best_gain:
            best_index, best_gain = index, gain


@inlined
def _copy_row_data(rows: GatheredRows, node_rows: Array, channel_size: int, row_data: Array) -> None:
    """Fill `row_data` for a node, so that the loop over each feature reads contiguous memory."""
    for index in range(len(node_rows)):
        row_data[_ROW_OFFSET, index] = node_rows[index] * rows.row_stride
    for index in range(len(node_rows) if len(rows.first_channels) else 0):
        row_data[_CHANNEL_OFFSET, index] = rows.first_channels[node_rows[index]] * channel_size
    for word in range(len(rows.packed_statistics)):
        for index in range(len(node_rows)):
            row_data[_FIRST_WORD + word, index] = rows.packed_statistics[word, node_rows[index]]


@inlined
def _build_histogram(
    rows: GatheredRows, feature: int, n_rows: int, row_data: Array, histogram: Array
) -> None:
    """Fill the zeroed `histogram` for one feature of the node whose rows are in `row_data`.

    If most rows share one bin, each addition to it would wait for the previous one. The first row's bin is
    the likeliest such bin, so its rows alternate among VECTOR_WIDTH replicas at the end of the channel.
    """
    bin_bytes = rows.bin_bytes[rows.feature_offsets[feature] :]
    bin_mask, row_offsets, bins = rows.bin_mask, row_data[_ROW_OFFSET], row_data[_TEMPORARY]
    replicated_bin = signed(load_uint64(bin_bytes, row_offsets[0])) & bin_mask
    first_replica = histogram.shape[1] - VECTOR_WIDTH
    has_class_channels = len(rows.first_channels) > 0
    for index in range(n_rows):
        bins[index] = signed(load_uint64(bin_bytes, row_offsets[index]))
    for index in range(n_rows):
        bin_index = bins[index] & bin_mask
        replica_offset = first_replica - replicated_bin + (index & (VECTOR_WIDTH - 1))
        bin_index += replica_offset & -signed(bin_index == replicated_bin)
        bins[index] = bin_index + (row_data[_CHANNEL_OFFSET, index] if has_class_channels else 0)
    for word in range(len(rows.packed_statistics)):
        channel, words = histogram[word], row_data[_FIRST_WORD + word]
        for index in range(n_rows):
            channel[unsigned(bins[index])] += words[index]
    for channel in histogram:
        total = 0
        for replica in range(VECTOR_WIDTH):
            total += channel[unsigned(first_replica + replica)]
        channel[unsigned(replicated_bin)] = total
        store_vector(channel, first_replica, 0)


@inlined
def _partition_node(
    rows: GatheredRows, feature: int, first_side: int, workspace: _Workspace, node_rows: Array
) -> int:
    """Move the first child's rows to the front of `node_rows`, and return their number.

    This overwrites `workspace.row_data`.
    """
    bin_bytes = rows.bin_bytes[rows.feature_offsets[feature] :]
    row_offsets, goes_right = workspace.row_data[_ROW_OFFSET], workspace.row_data[_TEMPORARY]
    for index in range(len(node_rows)):
        bin_index = load_uint64(bin_bytes, row_offsets[index]) & unsigned(rows.bin_mask)
        goes_right[index] = workspace.bin_sides[bin_index] != first_side
    return partition_stably(goes_right, row_offsets, node_rows)


@inlined
def _has_distinct_targets(targets: Array, node_rows: Array) -> bool:
    is_distinct = False
    for row in node_rows:
        is_distinct |= targets[row] != targets[node_rows[0]]
    return is_distinct
