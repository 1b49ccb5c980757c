"""The protocol by which a learner chooses splits, and the greedy binary splitter of CART and boosting."""

from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import ClassVar, NamedTuple, Protocol

import numpy as np

from dasktree.engine.binary_splits import make_binary_splits
from dasktree.engine.block_state import IN_BAG, BlockState
from dasktree.engine.buffer_pool import BufferPool
from dasktree.engine.constraints import Constraints
from dasktree.engine.criteria import (
    MAX_VALUE,
    MIN_VALUE,
    MONOTONIC_DIRECTION,
    N_SPLIT_CONSTRAINTS,
    NO_SPLIT,
    THRESHOLD_DRAW,
    Criterion,
    compute_leaf_values,
)
from dasktree.engine.executor import BaseQuery, Executor
from dasktree.engine.histogram_pool import HistogramGetter, HistogramView
from dasktree.engine.nodes import Nodes, Splits
from dasktree.engine.split_search import NO_GROUPS, find_best_bin_sides, find_best_gains
from dasktree.engine.split_selection import (
    CHECK_CONSTANT_TARGET,
    CONSTANT_TARGET,
    REJECT,
    StoppingConfig,
    draw_feature_ranks,
    mark_splittable_nodes,
    select_best_features,
)
from dasktree.model.sort_keys import MAX_KEY, MISSING_KEY, floats_to_keys
from dasktree.utils.jit import kernel
from dasktree.utils.random import random_uniform_array
from dasktree.utils.typing import Array

NO_SPLIT_CONSTRAINTS = np.empty((0, N_SPLIT_CONSTRAINTS))


class Splitter(Protocol):
    """The part of a tree algorithm that decides which nodes are split, and how."""

    @property
    def max_depth(self) -> float:
        """The depth at which nodes are no longer split, or infinity."""

    @property
    def max_features(self) -> int:
        """The typical number of features searched per node, which is used to estimate costs."""

    @property
    def fused_splitter(self) -> BestSplitter | None:
        """The parameters with which `subtree_kernel` finds the same splits, or None if it cannot."""

    def mark_splittable(self, nodes: Nodes) -> Array:
        """Return a mask of the nodes that need a histogram, based on their depth and sums."""

    def find_splits(self, executor: Executor, nodes: Nodes, get_histograms: HistogramGetter) -> Splits:
        """Return the splits of some or all of `nodes`, in the same order. This may run further queries."""

    def make_children(self, frontier: Nodes, splits: Splits) -> Nodes:
        """Return the next frontier, which consists of the children of `splits`."""


class BinAssignments(NamedTuple):
    """The selected splits as assignments of bins to sides, before their conversion to thresholds."""

    node_indices: Array
    features: Array
    gains: Array
    bin_sides: Array
    """int8 (n_splits, max_n_bins). EMPTY, LEFT or RIGHT."""
    child_sums: Array
    """float64 (n_splits, 2, n_statistics)."""


@dataclass(frozen=True, eq=False)
class BestSplitter:
    """A `Splitter` that makes the binary split with the highest gain."""

    criterion: Criterion
    stopping_rule: int
    """PURE_NODE, CONSTANT_TARGET or MIN_GAIN, which are defined in `split_selection`."""
    features: Array
    """The features that may be used, in ascending order."""
    max_features: int
    """The number of features sampled per node. If none has a valid split, more are sampled until one does."""
    seed: int = 0
    max_depth: float = np.inf
    min_samples_split: float = 2
    min_gain: float = 0.0
    constraints: Constraints = field(default_factory=Constraints)
    random_cuts: bool = False
    """Whether each feature proposes a random allowed split instead of its best, as in extra trees."""

    @property
    def fused_splitter(self) -> BestSplitter | None:
        return None if self.constraints or self.criterion.skips_missing else self

    @cached_property
    def stopping_config(self) -> StoppingConfig:
        return StoppingConfig(
            rule=self.stopping_rule,
            max_depth=float(self.max_depth),
            min_rows=float(max(self.min_samples_split, 2 * self.criterion.limits.min_rows)),
            min_gain=float(self.min_gain),
            l2=float(self.criterion.l2),
        )

    def mark_splittable(self, nodes: Nodes) -> Array:
        splittable = np.empty(len(nodes.node_id), bool)
        mark_splittable_nodes(self.stopping_config, nodes.depth, np.ascontiguousarray(nodes.sums), splittable)
        return splittable

    def find_splits(self, executor: Executor, nodes: Nodes, get_histograms: HistogramGetter) -> Splits:
        best = self.find_bin_sides(executor, nodes, get_histograms)
        node_ids, root_indices = nodes.node_id[best.node_indices], nodes.root_index[best.node_indices]
        return make_binary_splits(
            executor.metadata,
            node_ids,
            root_indices,
            best.features,
            best.gains,
            best.bin_sides,
            best.child_sums,
        )

    def make_children(self, frontier: Nodes, splits: Splits) -> Nodes:
        children = frontier.make_children(splits)
        if not self.constraints:
            return children
        child_values = compute_leaf_values(self.criterion, splits.child_sums)[:, -1]
        return self.constraints.propagate_to_children(splits, children, child_values)

    def find_bin_sides(
        self, executor: Executor, nodes: Nodes, get_histograms: HistogramGetter
    ) -> BinAssignments:
        """Return the best split of each node that should be split.

        The first search computes only gains. The winning feature is searched again for its bin sides.
        """
        gains = self._compute_gains(executor, nodes, get_histograms)
        node_indices, features = self._select_features(executor, nodes, gains)
        bin_sides = np.empty((len(node_indices), executor.metadata.max_n_bins), np.int8)
        child_sums = np.empty((len(node_indices), 2, nodes.sums.shape[1]))
        for pairs, view in get_histograms(node_indices, features):
            split_constraints = self._make_split_constraints(nodes, node_indices[pairs], features[pairs])
            bin_sides[pairs], child_sums[pairs] = find_best_bin_sides(
                executor.metadata, self.criterion, view, features[pairs], split_constraints, executor.buffers
            )
        return BinAssignments(node_indices, features, gains.max(axis=1)[node_indices], bin_sides, child_sums)

    def _compute_gains(self, executor: Executor, nodes: Nodes, get_histograms: HistogramGetter) -> Array:
        """Return (n_nodes, len(self.features)) gains. Those below a node's highest may be NO_SPLIT."""
        n_features = len(self.features)
        gains = np.full((len(nodes.node_id), n_features), NO_SPLIT)
        is_allowed = np.ones(gains.shape, bool)
        if self.constraints.limits_features:
            is_allowed = self.constraints.get_allowed_features(nodes)[:, self.features]
        fill_gains = partial(self._fill_gains, executor, nodes, get_histograms, gains)
        if self.max_features >= n_features:
            fill_gains(is_allowed)
            return gains
        ranks = draw_feature_ranks(self.seed, nodes.path_hash, n_features)
        is_sampled = ranks < self.max_features
        fill_gains(is_sampled & is_allowed)
        unsplit = np.flatnonzero(gains.max(axis=1) < 0)
        if not len(unsplit):
            return gains
        # Where no sampled feature can be split, search all others and keep the first in rank order that can.
        is_fallback = np.zeros(gains.shape, bool)
        is_fallback[unsplit] = is_allowed[unsplit] & ~is_sampled[unsplit]
        fill_gains(is_fallback, needs_all_gains=True)
        first_rank = np.where(gains[unsplit] < 0, n_features, ranks[unsplit]).min(axis=1, keepdims=True)
        gains[unsplit] = np.where(ranks[unsplit] == first_rank, gains[unsplit], NO_SPLIT)
        return gains

    def _fill_gains(
        self,
        executor: Executor,
        nodes: Nodes,
        get_histograms: HistogramGetter,
        gains: Array,
        mask: Array,
        needs_all_gains: bool = False,
    ) -> None:
        """Search the (node, feature) pairs in `mask`, and write their entries of `gains`."""
        (flat_indices,) = mask.ravel().nonzero()
        node_indices, feature_indices = np.divmod(flat_indices, len(self.features))
        features = self.features[feature_indices]
        for pairs, view in get_histograms(node_indices, features):
            split_constraints = self._make_split_constraints(nodes, node_indices[pairs], features[pairs])
            groups = NO_GROUPS if needs_all_gains else node_indices[pairs]
            pair_gains = self._search_in_parallel(executor, view, features[pairs], groups, split_constraints)
            gains.reshape(-1)[flat_indices[pairs]] = pair_gains

    def _search_in_parallel(
        self,
        executor: Executor,
        view: HistogramView,
        features: Array,
        groups: Array,
        split_constraints: Array,
    ) -> Array:
        """Call `find_best_gains`, dividing the pairs among the learner's threads."""
        metadata, n_pairs = executor.metadata, len(features)
        n_elements = view.layout.n_channels * int(metadata.n_bins[features].sum())
        n_threads = executor.thread_pool.count_useful_threads(n_elements)

        def search_pairs(thread_index: int) -> Array:
            pairs = slice(n_pairs * thread_index // n_threads, n_pairs * (thread_index + 1) // n_threads)
            return find_best_gains(
                metadata,
                self.criterion,
                HistogramView(view.layout, view.histograms, view.slots[pairs], view.bin_offsets[pairs]),
                features[pairs],
                split_constraints[pairs],
                executor.buffers,
                thread_index,
                groups[pairs],
            )

        return np.concatenate(executor.thread_pool.map(search_pairs, range(n_threads)))

    def _select_features(self, executor: Executor, nodes: Nodes, gains: Array) -> tuple[Array, Array]:
        """Return the indices of the nodes to split, and the best feature of each."""
        best_indices, decisions = np.empty((2, len(gains)), np.int64)
        node_sums = np.ascontiguousarray(nodes.sums)
        select_best_features(self.stopping_config, nodes.depth, node_sums, gains, best_indices, decisions)
        if self.stopping_rule == CONSTANT_TARGET:
            undecided = np.flatnonzero(decisions == CHECK_CONSTANT_TARGET)
            if len(undecided):
                query = TargetRangeQuery(nodes.node_id[undecided], nodes.root_index[undecided])
                max_keys, inverted_min_keys = executor.run_query(query)
                decisions[undecided[max_keys == ~inverted_min_keys]] = REJECT
        (node_indices,) = (decisions != REJECT).nonzero()
        return node_indices, self.features[best_indices[node_indices]]

    def _make_split_constraints(self, nodes: Nodes, node_indices: Array, features: Array) -> Array:
        """Return the (n_pairs, N_SPLIT_CONSTRAINTS) constraints, or NO_SPLIT_CONSTRAINTS."""
        directions = self.constraints.monotonic_directions
        if directions is None and not self.random_cuts:
            return NO_SPLIT_CONSTRAINTS
        split_constraints = np.full((len(features), N_SPLIT_CONSTRAINTS), np.nan)
        split_constraints[:, MONOTONIC_DIRECTION] = 0 if directions is None else directions[features]
        split_constraints[:, MIN_VALUE : MAX_VALUE + 1] = nodes.value_bounds[node_indices]
        if self.random_cuts:
            # The inverted seed gives a random stream that is independent of the feature sampling.
            stream_indices = nodes.path_hash[node_indices] + features
            split_constraints[:, THRESHOLD_DRAW] = random_uniform_array(~self.seed, stream_indices)
        return split_constraints


@dataclass(frozen=True, eq=False)
class TargetRangeQuery(BaseQuery):
    """Finds the sort keys of the maximum and minimum target in each node.

    The minimum is bitwise inverted, so that both can be merged with `np.maximum`.
    """

    node_ids: Array
    root_indices: Array

    merge: ClassVar[np.ufunc] = np.maximum
    identity: ClassVar[int] = MISSING_KEY

    @property
    def shape(self) -> tuple[int, ...]:
        return 2, len(self.node_ids)

    def accumulate(self, state: BlockState, buffers: BufferPool, accumulator: Array) -> None:
        row_ranges = state.node_ranges.read()[self.node_ids, IN_BAG]
        target_keys = floats_to_keys(state.block.target)
        _update_extremes(row_ranges, self.root_indices, state.row_indices.read(), target_keys, accumulator)


@kernel
def _update_extremes(
    row_ranges: Array, root_indices: Array, row_indices: Array, target_keys: Array, extremes: Array
) -> None:
    """Merge one block's targets into each node's maximum and inverted minimum.

    row_ranges : uint32 (n_nodes, 2), in. The start and stop of each node's rows in `row_indices`.
    target_keys : int64 (n_rows,), in.
    extremes : int64 (2, n_nodes), in and out.
    """
    for node in range(len(row_ranges)):
        min_key, max_key = MAX_KEY, MISSING_KEY
        for row in row_indices[root_indices[node], row_ranges[node, 0] : row_ranges[node, 1]]:
            min_key, max_key = min(min_key, target_keys[row]), max(max_key, target_keys[row])
        extremes[0, node] = max(extremes[0, node], max_key)
        extremes[1, node] = max(extremes[1, node], ~min_key)
