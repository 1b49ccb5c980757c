"""First-order Rao-Scott corrections of significance tests for unequal sampling weights.

A design effect is the factor by which the weights inflate a test statistic under the null hypothesis, so the
statistic is divided by it. The basic estimate for a set of rows is the *weight ratio* sum(w^2) / sum(w). One
factor for the whole dataset is not enough: large weights can be concentrated in a node, category or class.

An entry of a `BinStatistics` is one non-empty bin of a (node, feature) pair.
"""

from typing import NamedTuple, Self

import numpy as np

from dasktree.data.metadata import DatasetMetadata
from dasktree.model.tree import Tree
from dasktree.stats.array_ops import safe_divide, sum_by_group
from dasktree.stats.bin_statistics import BinStatistics
from dasktree.stats.moments import compute_target_moments
from dasktree.stats.node_batch import NodeBatch
from dasktree.stats.row_chunks import RowChunk, scatter_add
from dasktree.utils.typing import Array

_MIN_INFLUENCE = 1e-6  # Keeps the ratios defined where a node's target is constant.


class NodeDesignEffects(NamedTuple):
    """The parts of the design effect that depend only on the node, as arrays of shape (n_nodes,)."""

    weight_ratio: Array
    """sum(w^2) / sum(w) over the node's rows."""
    target_factor: Array
    """How much larger that ratio is when rows count by their contribution to the target's variance."""

    @classmethod
    def from_batch(cls, batch: NodeBatch) -> Self:
        """Compute both factors in a pass over the nodes' rows."""
        if batch.is_classification:
            counts = batch.class_counts
            proportions = safe_divide(counts, counts.sum(axis=1, keepdims=True))
            influence_parameters = safe_divide(1 - proportions + _MIN_INFLUENCE, proportions * batch.n_labels)
        else:
            weight, mean, sum_squares = (array[:, 0, 0] for array in compute_target_moments(batch))
            influence_parameters = np.column_stack([mean, np.sqrt(safe_divide(weight, sum_squares))])
        sums = batch.aggregate_rows((2, 2), _accumulate_node_sums, influence_parameters).astype(np.float64)
        ratios, influence_ratios = safe_divide(sums[:, :, 1], sums[:, :, 0]).T * _get_max_weight(
            batch.metadata
        )
        ratios = np.where(ratios > 0, ratios, 1.0)
        return cls(ratios, np.maximum(influence_ratios / ratios, 1.0))

    def compute_group_effects(self, nodes: Array, group_ratios: Array) -> Array:
        """Return the design effects of groups of rows, given each group's node and weight ratio.

        A small group's ratio is usually an underestimate, so the node's ratio serves as a lower bound.
        """
        return np.maximum(group_ratios, self.weight_ratio[nodes]) * self.target_factor[nodes]


def compute_bin_group_effects(batch: NodeBatch, bin_stats: BinStatistics, groups: Array) -> Array:
    """Return the design effect of each group of entries. `bin_stats` must hold all features of all nodes."""
    n_groups = groups.max(initial=-1) + 1
    squared_weights, weights = sum_by_group(groups, _compute_weight_sums(batch, bin_stats), n_groups)
    nodes = np.zeros(n_groups, np.int64)
    nodes[groups] = bin_stats.pair_indices // len(batch.metadata.columns)
    return NodeDesignEffects.from_batch(batch).compute_group_effects(
        nodes, safe_divide(squared_weights, weights)
    )


def compute_feature_effects(batch: NodeBatch) -> Array:
    """Return the design effect of each feature's test, with shape (n_nodes, n_features).

    The test is linear for an ordered feature and chi-square for a categorical one. Each bin contributes to
    the weight ratio in proportion to its leverage on that test.
    """
    metadata, bin_stats = batch.metadata, batch.get_bin_statistics(batch.all_features).non_missing
    pairs, values = bin_stats.pair_indices, bin_stats.get_midpoints(metadata)
    pair_weights = bin_stats.sum_by_pair(bin_stats.weights)
    deviations = values - safe_divide(bin_stats.sum_by_pair(bin_stats.weights * values), pair_weights)[pairs]
    category_leverages = safe_divide(pair_weights[pairs], bin_stats.weights) - 1
    leverages = np.where(
        bin_stats.get_categorical_mask(metadata), category_leverages, deviations * deviations
    )
    squared_weights, weights = bin_stats.sum_by_pair(leverages * _compute_weight_sums(batch, bin_stats))
    nodes = np.arange(len(batch)).repeat(len(metadata.columns))
    effects = NodeDesignEffects.from_batch(batch).compute_group_effects(
        nodes, safe_divide(squared_weights, weights)
    )
    return effects.reshape(len(batch), -1)


def compute_split_effects(batch: NodeBatch, tree: Tree) -> Array:
    """Return the design effect of the test between each node's children. `batch` has the tree's nodes."""
    effects, parents, node_weights = NodeDesignEffects.from_batch(batch), tree.parent[1:], batch.node_weights
    child_weights = node_weights[1:]
    leverages = (1 - safe_divide(child_weights, node_weights[parents])) * (child_weights > 0)
    terms = np.stack([leverages * effects.weight_ratio[1:], leverages])
    weighted_ratios, total_leverages = sum_by_group(parents, terms, len(tree))
    return effects.compute_group_effects(np.arange(len(tree)), safe_divide(weighted_ratios, total_leverages))


def _get_max_weight(metadata: DatasetMetadata) -> float:
    assert metadata.weight_range is not None
    return metadata.weight_range[1]


def _load_relative_weights(chunk: RowChunk) -> Array:
    """Return the sample weights divided by their maximum.

    Unlike `chunk.weights`, these exclude bootstrap repeats, which tests count as separate rows.
    """
    block = chunk.state.block
    assert block.weight is not None
    return block.weight[chunk.rows] / _get_max_weight(block.metadata)


def _accumulate_node_sums(chunk: RowChunk, accumulator: Array, influence_parameters: Array) -> None:
    """Add w and w^2 to `accumulator[node, 0]`, and the same times the row's influence to `[node, 1]`.

    `influence_parameters[node]` has each class's influence, or the target's mean and inverse standard
    deviation.
    """
    if len(chunk.state.layout.class_weights):
        influences = influence_parameters[chunk.node_indices, chunk.labels]
    else:
        mean, inverse_std = influence_parameters[chunk.node_indices].T
        influences = (np.square((chunk.targets - mean) * inverse_std) + _MIN_INFLUENCE) / 2
    relative_weights = _load_relative_weights(chunk)
    for index, factors in enumerate([1.0, relative_weights, influences, influences * relative_weights]):
        scatter_add(accumulator, chunk.node_indices * 4 + index, chunk.weights * factors)


def _compute_weight_sums(batch: NodeBatch, bin_stats: BinStatistics) -> Array:
    """Return sum(w^2) and sum(w) for each entry, with shape (2, n_entries)."""
    sums = batch.aggregate_rows_by_bin(bin_stats, _accumulate_squared_weights)
    return np.stack([sums * (batch.weight_unit * _get_max_weight(batch.metadata)), bin_stats.weights])


def _accumulate_squared_weights(chunk: RowChunk, histograms: Array) -> None:
    unlabeled = chunk.relabel(np.zeros_like(chunk.labels))
    unlabeled.add_to_histograms(chunk.weights * _load_relative_weights(chunk), histograms)
