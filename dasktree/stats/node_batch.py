"""A batch of tree nodes, with their histograms and the means to run further passes over their rows.

`NodeBatch` is the only view of the data that a classic learner has. Methods named `get_*` and `find_*` read
the histograms, which the grower has already built. `aggregate_rows` and the methods based on it each cost one
pass over the rows of the batch's nodes, or several if the result exceeds the executor's memory budget.

A row's label is its class, a value that a `RowLabeler` assigns to it, or 0 in regression. A global bin is an
index into the concatenated bins of all features.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from dasktree.data.metadata import DatasetMetadata
from dasktree.engine.block_state import IN_BAG
from dasktree.engine.criteria import NO_SPLIT, Criterion
from dasktree.engine.executor import Executor
from dasktree.engine.fixed_point import COUNT, SUM, WEIGHT, FixedPointLayout, make_label_layout
from dasktree.engine.histogram_pool import (
    HistogramGetter,
    HistogramPool,
    HistogramView,
    make_histogram_getter,
)
from dasktree.engine.nodes import Nodes
from dasktree.engine.split_search import EMPTY, find_best_bin_sides, find_best_gains
from dasktree.engine.splitter import NO_SPLIT_CONSTRAINTS
from dasktree.stats.bin_statistics import BinStatistics
from dasktree.stats.row_aggregation import NodeRanges, RowChunkQuery
from dasktree.stats.row_chunks import RowChunk, compute_weight_unit
from dasktree.utils.typing import Array

ChunkAccumulator = Callable[..., None]
"""Called as `accumulate(chunk, accumulator, *node_data)` to add a `RowChunk` to an int64 accumulator.

`chunk.node_indices` indexes the first axis of the accumulator and of each item of `node_data`.
"""

_BYTES_PER_VALUE = 8


@dataclass(frozen=True, eq=False)
class NodeRecord:
    """Base class of dataclasses that can be indexed by node like an array, to serve as `node_data`.

    Each field is an array whose first axis is the node, another `NodeRecord`, or a function that is shared
    by all nodes.
    """

    def __getitem__(self, nodes: slice | Array) -> Self:
        return replace(self, **{name: value[nodes] for name, value in self._get_node_fields().items()})

    def replace_nodes(self, nodes: Array, other: Self) -> Self:
        """Return a copy in which `nodes` have the values of `other`, which holds exactly those nodes."""
        values = self._get_node_fields()
        for name, replacement in other._get_node_fields().items():
            if isinstance(replacement, NodeRecord):
                values[name] = values[name].replace_nodes(nodes, replacement)
            else:
                values[name] = np.array(values[name])
                values[name][nodes] = replacement
        return replace(self, **values)

    def _get_node_fields(self) -> dict[str, Any]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value for name, value in values.items() if not callable(value)}


class CachedSums(NamedTuple):
    """The sums of one node, and the number of rows that they cover."""

    n_rows: float
    sums: Array


class ParentSumCache:
    """Per-node sums of the current and the previous depth, for deriving a child's sums by subtraction.

    A cache miss costs time but never changes a result.
    """

    def __init__(self) -> None:
        self._entries_by_depth: dict[int, dict[tuple[bytes, int], CachedSums]] = {}

    def advance_to_depth(self, depth: int) -> None:
        """Evict all depths but `depth` and `depth - 1`. Depth 0 starts a new tree and evicts everything."""
        if depth == 0:
            self._entries_by_depth = {0: {}}
        else:
            self._entries_by_depth = {
                kept_depth: self._entries_by_depth.get(kept_depth, {}) for kept_depth in (depth - 1, depth)
            }

    def get_sums(self, cache_key: bytes, depth: int, node_id: int) -> CachedSums | None:
        """Return the sums stored for a node under `cache_key`, which identifies what was summed."""
        return self._entries_by_depth.get(depth, {}).get((cache_key, node_id))

    def store_sums(self, cache_key: bytes, nodes: Nodes, sums: Array, max_bytes: int) -> None:
        """Store `sums[i]` for each node i, unless this depth already uses a quarter of `max_bytes`."""
        entries = self._entries_by_depth[nodes.depth]
        if len(entries) * sums[0].nbytes < max_bytes / 4:
            row_counts = nodes.sums[:, COUNT].tolist()
            for node_id, n_rows, node_sums in zip(nodes.node_id.tolist(), row_counts, sums, strict=True):
                entries[cache_key, node_id] = CachedSums(n_rows, node_sums)


class RowLabeler(NamedTuple):
    """Replaces the rows' classes with computed labels, such as the sign of a residual."""

    compute_labels: Callable[[RowChunk, Any], Array]
    """Called as `compute_labels(chunk, node_data)`. A negative label excludes its row."""
    node_data: Any
    """An array or a `NodeRecord`, with an item for each node."""


@dataclass(frozen=True, eq=False)
class NodeBatch:
    """Some nodes, with access to their histograms and their rows."""

    executor: Executor
    layout: FixedPointLayout
    """How the statistics are encoded in the histograms. It also holds the class weights."""
    nodes: Nodes
    histogram_getter: HistogramGetter | None = None
    histogram_indices: Array | None = None
    """(n_nodes,): each node's index in `histogram_getter`. None means its index in this batch."""
    labeler: RowLabeler | None = None
    bag: int = IN_BAG
    """Selects whether passes read the training rows (IN_BAG) or the held-out rows (OUT_OF_BAG)."""
    parent_sum_cache: ParentSumCache | None = None
    parent_ids: Array | None = None
    """For the training rows of finished trees: the parent's ID, or -1, indexed by node ID."""

    def __len__(self) -> int:
        return len(self.nodes.node_id)

    @property
    def metadata(self) -> DatasetMetadata:
        return self.executor.metadata

    @property
    def weight_unit(self) -> float:
        """The factor that converts an accumulated sum of `RowChunk.weights` to a true weight."""
        return compute_weight_unit(self.metadata)

    @property
    def n_labels(self) -> int:
        """The number of classes, or 1 in regression."""
        return max(len(self.layout.class_weights), 1)

    @property
    def is_classification(self) -> bool:
        return len(self.layout.class_weights) > 0

    @property
    def class_counts(self) -> Array:
        """(n_nodes, n_classes): the total sample weight of each class, without class weights."""
        return self.remove_class_weights(self.nodes.sums[:, SUM:].T).T

    @property
    def node_weights(self) -> Array:
        """(n_nodes,): the total sample weight, without class weights."""
        if self.is_classification:
            return (self.nodes.sums[:, SUM:] / self.layout.class_weights).sum(axis=1)
        return self.nodes.sums[:, WEIGHT]

    @property
    def is_impure(self) -> Array:
        """(n_nodes,): whether the node contains more than one class."""
        return np.count_nonzero(self.nodes.sums[:, SUM:], axis=1) > 1

    @property
    def all_features(self) -> Array:
        """(n_nodes, n_features): the indices of all features, for each node."""
        return self.broadcast_to_nodes(np.arange(len(self.metadata.columns)))

    @property
    def ordered_features(self) -> Array:
        """(n_nodes, n_ordered): the indices of the non-categorical features, for each node."""
        return self.broadcast_to_nodes(self.metadata.ordered_features)

    @property
    def categorical_features(self) -> Array:
        """(n_nodes, n_categorical): the indices of the categorical features, for each node."""
        return self.broadcast_to_nodes(self.metadata.categorical_features)

    def broadcast_to_nodes(self, features: Array) -> Array:
        """Return a read-only (n_nodes, len(features)) view that repeats `features` for each node."""
        return np.broadcast_to(features, (len(self), len(features)))

    def remove_class_weights(self, sums: Array) -> Array:
        """Divide `sums`, of shape (n_classes, ...), by the class weights.

        Significance tests need the observed counts, regardless of priors and misclassification costs.
        """
        return np.ascontiguousarray((sums.T / self.layout.class_weights).T)

    def take(self, selection: Array) -> Self:
        """Return a batch of the nodes selected by a Boolean mask, or by indices, which may repeat."""
        indices = np.flatnonzero(selection) if selection.dtype == bool else selection
        labeler = self.labeler
        if labeler is not None:
            labeler = labeler._replace(node_data=labeler.node_data[indices])
        return replace(
            self,
            nodes=self.nodes.take(indices),
            histogram_indices=indices if self.histogram_indices is None else self.histogram_indices[indices],
            labeler=labeler,
        )

    def iterate_sub_batches(self, n_values_per_node: int) -> Iterator[tuple[slice, Self]]:
        """Yield (node slice, sub-batch) pairs, sized so that this many values per node fit in one pass."""
        batch_size = max(self.executor.budget.pass_bytes // (_BYTES_PER_VALUE * max(n_values_per_node, 1)), 1)
        for start in range(0, len(self), batch_size):
            node_slice = slice(start, start + batch_size)
            yield node_slice, self if batch_size >= len(self) else self.take(np.arange(len(self))[node_slice])

    def aggregate_rows(
        self,
        shape: tuple[int, ...],
        accumulate: ChunkAccumulator,
        *node_data: Any,
        values_per_row: int = 1,
        merge: np.ufunc = np.add,
        identity: int = 0,
    ) -> Array:
        """Run `accumulate` over the nodes' rows, and return the int64 accumulator of shape (n_nodes, *shape).

        Each item of `node_data` is an array or a `NodeRecord` that is indexed by node. `values_per_row` is
        about how many values `accumulate` loads for each row. Accumulators start at `identity`, and `merge`
        combines them.
        """
        result = np.empty((len(self), *shape), np.int64)
        if not result.size:
            return result
        for node_slice, sub_batch in self.iterate_sub_batches(math.prod(shape)):
            node_ranges = NodeRanges(sub_batch.nodes.node_id, np.array(sub_batch.nodes.root_index), self.bag)
            sliced_data = [data[node_slice] for data in node_data]
            accumulate_chunk = partial(_relabel_and_accumulate, accumulate, sub_batch.labeler, sliced_data)
            query = RowChunkQuery(
                node_ranges, accumulate_chunk, (len(sub_batch), *shape), values_per_row, merge, identity
            )
            result[node_slice] = self.executor.run_query(query)
        return result

    def aggregate_rows_by_bin(
        self, bin_stats: BinStatistics, accumulate: ChunkAccumulator, *node_data: Any
    ) -> Array:
        """Return an int64 sum for each entry of `bin_stats`, which must hold all features of all nodes.

        `accumulate` adds to histograms of shape (n_nodes, 1, n_global_bins).
        """
        histograms = self.aggregate_rows((1, int(self.metadata.bin_offsets[-1])), accumulate, *node_data)
        nodes = bin_stats.pair_indices // len(self.metadata.columns)
        return histograms[nodes, 0, bin_stats.get_global_bins(self.metadata)]

    def sum_statistics_by_group(
        self, n_groups: int, compute_groups: Callable[..., Array], *node_data: Any
    ) -> Array:
        """Sum the rows' counts, weights and sums by group, as (n_nodes, n_groups, n_statistics).

        `compute_groups(chunk, *node_data)` returns each row's group, or a negative number to skip the row.
        """
        shape = n_groups, self.layout.n_channels
        accumulate = partial(_accumulate_statistics, compute_groups)
        return self.layout.decode(self.aggregate_rows(shape, accumulate, *node_data))

    def relabel(self, n_labels: int, labeler: RowLabeler) -> Self:
        """Return a batch whose classes are the labels of `labeler`. One pass builds its histograms."""
        layout = make_label_layout(n_labels, self.weight_unit)
        batch = replace(self, layout=layout, labeler=labeler, histogram_indices=None)
        metadata = self.metadata
        histograms = batch.aggregate_rows((n_labels, int(metadata.bin_offsets[-1])), accumulate_bin_weights)
        nodes = self.nodes._replace(sums=layout.decode_node_sums(histograms[:, :, : metadata.n_bins[0]]))
        getter = make_histogram_getter(metadata, layout, histograms, np.arange(len(self)))
        return replace(batch, nodes=nodes, histogram_getter=getter)

    def iterate_histograms(
        self, nodes: Array, features: Array
    ) -> Iterator[tuple[Array | slice, HistogramView]]:
        """Yield views of the histograms of the pairs (nodes[i], features[i]), as (pair indices, view)."""
        assert self.histogram_getter is not None
        indices = nodes if self.histogram_indices is None else self.histogram_indices[nodes]
        return self.histogram_getter(indices, features)

    def _iterate_views(self, features: Array) -> Iterator[tuple[Array | slice, HistogramView]]:
        if features.size:
            nodes = np.arange(len(self)).repeat(features.size // len(self))
            yield from self.iterate_histograms(nodes, features.flatten())

    def get_bin_statistics(self, features: Array) -> BinStatistics:
        """Return the non-empty bins of each node's features.

        `features` has shape (n_nodes,) or (n_nodes, n_columns), and the pairs are in its row-major order.
        """
        views = self._iterate_views(features)
        return BinStatistics.from_histograms(
            self.metadata, features.flatten(), views, self.layout.n_statistics
        )

    def get_missing_sums(self, features: Array) -> Array:
        """Return the statistics of each feature's missing values, as (*features.shape, n_statistics)."""
        sums = np.empty((features.size, self.layout.n_channels), np.int64)
        for pairs, view in self._iterate_views(features):
            sums[pairs] = view.histograms[view.slots, :, view.bin_offsets]
        return self.layout.decode(sums.reshape(*features.shape, self.layout.n_channels))

    def find_best_gains(self, criterion: Criterion, features: Array) -> Array:
        """Return the gain of the best binary split on each of `features`, or a negative number if none."""
        gains, flat_features = np.full(features.size, NO_SPLIT), features.flatten()
        for pairs, view in self._iterate_views(features):
            gains[pairs] = find_best_gains(
                self.metadata,
                criterion,
                view,
                flat_features[pairs],
                NO_SPLIT_CONSTRAINTS,
                self.executor.buffers,
            )
        return gains.reshape(features.shape)

    def find_best_bin_sides(self, criterion: Criterion, features: Array) -> Array:
        """Return each bin's side (LEFT, RIGHT or EMPTY) in the best binary split, as (n_pairs, max_n_bins).

        Every (node, feature) pair must have a valid split.
        """
        sides = np.full((features.size, self.metadata.max_n_bins), EMPTY, np.int8)
        flat_features = features.flatten()
        for pairs, view in self._iterate_views(features):
            sides[pairs] = find_best_bin_sides(
                self.metadata,
                criterion,
                view,
                flat_features[pairs],
                NO_SPLIT_CONSTRAINTS,
                self.executor.buffers,
            )[0]
        return sides

    def find_best_entry_sides(self, criterion: Criterion, bin_stats: BinStatistics) -> Array:
        """Return `find_best_bin_sides` for each entry of `bin_stats`, which has one feature per node."""
        return self.find_best_bin_sides(criterion, bin_stats.features)[bin_stats.pair_indices, bin_stats.bins]


def make_detached_nodes(node_ids: Array, root_indices: Array, sums: Array) -> Nodes:
    """Describe existing nodes of any depths, for use after their parents' histograms have been dropped."""
    # A nonzero depth stops the histogram pool from treating them as roots and overwriting their sums.
    nodes = Nodes.make_roots(node_ids, 0)
    return nodes._replace(depth=1, node_id=node_ids, root_index=root_indices, sums=sums)


def iterate_with_histograms(batch: NodeBatch) -> Iterator[tuple[Array, NodeBatch]]:
    """Build the nodes' histograms, and yield (node indices, sub-batch that has them) within the budget.

    Do not call this while a tree is growing: it reuses the memory of the grower's histogram pool.
    """
    if not len(batch):
        return
    pool = HistogramPool(batch.executor, batch.layout)
    for node_indices, getter in pool.iterate_batches(batch.nodes, np.ones(len(batch), bool)):
        loaded = replace(batch.take(node_indices), histogram_getter=getter, histogram_indices=None)
        for node_slice, sub_batch in loaded.iterate_sub_batches(estimate_bin_statistics_size(batch)):
            yield node_indices[node_slice], sub_batch


def estimate_bin_statistics_size(batch: NodeBatch) -> int:
    """Return the number of values per node to budget when the bin statistics of all features are needed."""
    return int(batch.metadata.bin_offsets[-1]) * batch.layout.n_statistics // 4


def accumulate_bin_weights(chunk: RowChunk, histograms: Array) -> None:
    """Add each row's weight to `histograms[node, label, global_bin]` for every feature."""
    chunk.add_to_histograms(chunk.weights, histograms)


def _relabel_and_accumulate(
    accumulate: ChunkAccumulator,
    labeler: RowLabeler | None,
    node_data: list[Any],
    chunk: RowChunk,
    accumulator: Array,
) -> None:
    if labeler is not None:
        chunk = chunk.relabel(labeler.compute_labels(chunk, labeler.node_data))
    accumulate(chunk, accumulator, *node_data)


def _accumulate_statistics(
    compute_groups: Callable[..., Array], chunk: RowChunk, accumulator: Array, *node_data: Any
) -> None:
    chunk.add_statistics(compute_groups(chunk, *node_data), accumulator)
