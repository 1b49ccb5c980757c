"""Weighted sums of the powers 0, 1 and 2 of standardized feature values, by node and label.

Learners that test means spend most of their time here. One pass reads all requested features of each row.
Where possible, the largest child of each split is not read: its sums are its parent's minus its siblings'.
In a finished tree only the leaves are read, and a parent's sums are the total of its children's.

A row's label is its class, a value that a `RowLabeler` assigns to it, or 0 in regression.
"""

from collections.abc import Callable
from functools import partial
from itertools import compress

import numpy as np

from dasktree.engine.fixed_point import COUNT
from dasktree.engine.generic_partition import STRIP_ROWS, load_numbers, prefetch_strip_part
from dasktree.model.predictors.compiled_tests import RowKeys
from dasktree.stats.node_batch import NodeBatch, ParentSumCache
from dasktree.stats.row_chunks import RowChunk, find_run_stop
from dasktree.stats.truncated_sums import find_max_magnitude, sum_truncated_products
from dasktree.utils.jit import kernel, signed
from dasktree.utils.typing import Array

_MIN_SCALE = 1e-140
_NO_TARGETS = np.empty(0)

# The sums that `compute_power_sums` returns. z is the standardized feature and y the standardized target.
_WEIGHT, _Z, _Z_SQUARED, _Z_TIMES_Y, _Y_WHERE_MISSING, _Y_SQUARED_WHERE_MISSING = range(6)
_N_FEATURE_SUMS = 3
_N_SUMS_WITH_TARGET = 6


def make_standardizers(centers: Array, scales: Array) -> Array:
    """Stack the (n_nodes, n_labels, n_columns) centers and reciprocal scales on a new axis 2.

    The reciprocal of a negligible scale is 0, so that a constant column is standardized to 0.
    """
    inverse_scales = np.divide(1, scales, out=np.zeros(scales.shape), where=scales > _MIN_SCALE)
    return np.stack([centers, inverse_scales], axis=2)


def compute_power_sums(
    batch: NodeBatch,
    features: Array,
    centers: Array,
    scales: Array,
    *,
    allow_derived_sums: bool = False,
    use_absolute_values: bool = False,
    target_standardizers: Array | None = None,
) -> Array:
    """Return the weighted sums of 1, z and z^2 over the non-missing x, where z = (x - center) / scale.

    `features` has shape (n_nodes, n_columns), `centers` and `scales` (n_nodes, n_labels, n_columns), and the
    result (n_sums, n_nodes, n_labels, n_columns).

    Set `allow_derived_sums` only if each feature has the same center and scale in all nodes of all depths.
    `use_absolute_values` replaces z by |z|. `target_standardizers`, of shape (n_nodes, 2), holds the center
    and reciprocal scale of the target y. It adds three sums: of z * y, and of y and y^2 where x is missing.
    """
    node_data = [features, make_standardizers(centers, scales)]
    n_sums = _N_FEATURE_SUMS
    if target_standardizers is not None:
        node_data.append(target_standardizers)
        n_sums = _N_SUMS_WITH_TARGET
    shape = batch.n_labels, n_sums, features.shape[1]

    def read_sums(nodes: Array) -> Array:
        accumulate = partial(_accumulate_power_sums, use_absolute_values)
        return batch.take(nodes).aggregate_rows(shape, accumulate, *(data[nodes] for data in node_data))

    cache = batch.parent_sum_cache
    has_same_features = features.size > 0 and (features == features[0]).all()
    can_derive = allow_derived_sums and batch.labeler is None and has_same_features
    if can_derive and cache is not None:
        sums = _compute_sums_by_subtraction(batch, cache, features[0].tobytes(), shape, read_sums)
    elif can_derive and batch.parent_ids is not None:
        sums = _compute_sums_by_addition(batch, batch.parent_ids[batch.nodes.node_id], shape, read_sums)
    else:
        sums = read_sums(np.arange(len(batch)))
    return np.moveaxis(sums, 2, 0) * batch.weight_unit


def _compute_sums_by_subtraction(
    batch: NodeBatch,
    cache: ParentSumCache,
    cache_key: bytes,
    shape: tuple[int, ...],
    read_sums: Callable[[Array], Array],
) -> Array:
    """Return and cache each node's int64 sums, calling `read_sums` only where they cannot be derived.

    The largest child's sums are derived if its parent's are cached and all its siblings are in the batch.
    """
    nodes, row_counts = batch.nodes, batch.nodes.sums[:, COUNT]
    parent_ids, first_children, parent_indices = np.unique(
        nodes.parent_id, return_index=True, return_inverse=True
    )
    cached = [cache.get_sums(cache_key, nodes.depth - 1, parent_id) for parent_id in parent_ids.tolist()]
    cached_row_counts = np.array([entry.n_rows if entry else -1 for entry in cached])
    has_all_children = cached_row_counts == np.bincount(parent_indices, row_counts)
    derived_nodes = np.lexsort((-row_counts, parent_indices))[first_children][has_all_children]

    sums = np.zeros((len(batch), *shape), np.int64)
    read_nodes = np.setdiff1d(np.arange(len(batch)), derived_nodes)
    sums[read_nodes] = read_sums(read_nodes)
    if len(derived_nodes):
        parent_sums = np.array([entry.sums for entry in compress(cached, has_all_children) if entry])
        sums[derived_nodes] = parent_sums - np.add.reduceat(sums, first_children)[has_all_children]
    cache.store_sums(cache_key, nodes, sums, batch.executor.budget.cache_bytes)
    return sums


def _compute_sums_by_addition(
    batch: NodeBatch, parent_ids: Array, shape: tuple[int, ...], read_sums: Callable[[Array], Array]
) -> Array:
    """Return each node's int64 sums, calling `read_sums` unless its children in the batch have all its rows.

    `parent_ids` has shape (n_nodes,). A child's ID exceeds its parent's.
    """
    node_ids, first_indices, id_indices = np.unique(
        batch.nodes.node_id, return_index=True, return_inverse=True
    )
    row_counts, parent_ids = batch.nodes.sums[first_indices, COUNT], parent_ids[first_indices]
    children = np.flatnonzero(np.isin(parent_ids, node_ids))
    parents = node_ids.searchsorted(parent_ids[children])
    is_derived = (np.bincount(parents, row_counts[children], len(node_ids)) == row_counts) & (row_counts > 0)

    sums = np.zeros((len(node_ids), *shape), np.int64)
    sums[~is_derived] = read_sums(first_indices[~is_derived])
    for child, parent in reversed(np.column_stack([children, parents])[is_derived[parents]].tolist()):
        sums[parent] += sums[child]
    return sums[id_indices]


def _accumulate_power_sums(
    use_absolute_values: bool,
    chunk: RowChunk,
    accumulator: Array,
    features: Array,
    standardizers: Array,
    target_standardizers: Array | None = None,
) -> None:
    chunk, targets = chunk.sort_by_label(accumulator.shape[1]), _NO_TARGETS
    if target_standardizers is not None:
        centers = target_standardizers[:, 0].take(chunk.node_indices)
        inverse_scales = target_standardizers[:, 1].take(chunk.node_indices)
        targets = (chunk.targets - centers) * inverse_scales
    _add_power_sums(
        chunk.get_value_keys(features.shape[1]),
        np.array(features),
        standardizers,
        use_absolute_values,
        chunk.rows,
        chunk.node_indices,
        chunk.labels,
        chunk.weights,
        targets,
        np.empty((4, STRIP_ROWS)),
        accumulator,
    )


@kernel
def _add_power_sums(
    row_keys: RowKeys,
    features: Array,
    standardizers: Array,
    use_absolute_values: bool,
    rows: Array,
    node_indices: Array,
    labels: Array,
    weights: Array,
    targets: Array,
    buffer: Array,
    accumulator: Array,
) -> None:
    """Add the power sums of a chunk of rows, as dot products over runs of one node and label.

    features : int64 (n_nodes, n_columns), in.
    standardizers : float64 (n_nodes, n_labels, 2, n_columns), in. Centers and reciprocal scales.
    rows, node_indices, labels : int64 (n_rows,), in. Each node's rows are sorted by label.
    weights : float64 (n_rows,), in.
    targets : float64 (n_rows,), in. The standardized target, or empty to omit its three sums.
    buffer : float64 (4, STRIP_ROWS), overwritten.
    accumulator : int64 (n_nodes, n_labels, n_sums, n_columns), in and out.
    """
    start, n_columns, ones = 0, features.shape[1], buffer[0]
    ones[:] = 1.0
    while start < len(rows):
        stop = find_run_stop(labels, start, find_run_stop(node_indices, start, start + STRIP_ROWS))
        node, label, n_rows = node_indices[start], labels[start], stop - start
        sums, w, y = accumulator[node, label], weights[start:stop], targets[start:stop]
        z, weighted_z, weighted_y = buffer[1, :n_rows], buffer[2, :n_rows], buffer[3, :n_rows]
        for index in range(len(y)):
            weighted_y[index] = w[index] * y[index]
        max_weight, max_y = find_max_magnitude(w), find_max_magnitude(y)
        total_weight = sum_truncated_products(w, ones, max_weight)
        for column in range(n_columns):
            prefetch_strip_part(row_keys, rows[stop : stop + n_rows], column, n_columns)
            load_numbers(row_keys, features[node, column], rows[start:], z)
            center, inverse_scale = (
                standardizers[node, label, 0, column],
                standardizers[node, label, 1, column],
            )
            n_missing = 0
            for index in range(n_rows):
                value = (z[index] - center) * inverse_scale
                z[index] = abs(value) if use_absolute_values else value
                n_missing += value != value
            sums[_WEIGHT, column] += total_weight
            # Cancel the contribution of each NaN, so that the other loops need no branch.
            for index in range(n_rows if n_missing else 0):
                if z[index] != z[index]:
                    z[index] = 0.0
                    sums[_WEIGHT, column] -= signed(w[index])
                    if len(y):
                        sums[_Y_WHERE_MISSING, column] += signed(weighted_y[index])
                        sums[_Y_SQUARED_WHERE_MISSING, column] += signed(weighted_y[index] * y[index])
            for index in range(n_rows):
                weighted_z[index] = w[index] * z[index]
            max_z = find_max_magnitude(z)
            sums[_Z, column] += sum_truncated_products(z, w, max_weight * max_z)
            sums[_Z_SQUARED, column] += sum_truncated_products(z, weighted_z, max_weight * max_z * max_z)
            if len(y):
                sums[_Z_TIMES_Y, column] += sum_truncated_products(z, weighted_y, max_weight * max_y * max_z)
        start = stop
