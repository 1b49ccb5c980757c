"""Bootstrap bias correction for the variable selection of CRUISE and GUIDE (Kim and Loh 2001; Loh 2002).

Chi-square tests select some features too rarely: ordered features in CRUISE, and regressors in GUIDE, which
are uncorrelated with the residuals. The correction is a factor on their normal scores. It is calibrated on
simulated nodes in which no feature predicts the target. These are drawn from the root's histograms and tested
in the local process, so the correction costs no pass over the training data.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from dasktree.data.blocks import BlockBuilder, StoredBlock
from dasktree.data.metadata import DatasetMetadata
from dasktree.data.spill import SpillStore
from dasktree.engine.block_state import BlockState
from dasktree.engine.buffer_pool import BufferPool
from dasktree.engine.local_executor import LocalExecutor
from dasktree.engine.row_statistics import make_classification_init, make_regression_init
from dasktree.model.sort_keys import MISSING_KEY, floats_to_keys
from dasktree.stats.bin_statistics import BinStatistics
from dasktree.stats.node_batch import NodeBatch, iterate_with_histograms, make_detached_nodes
from dasktree.stats.significance import SignificanceResult
from dasktree.stats.variable_selection import CandidateTests
from dasktree.utils.resources import Resources
from dasktree.utils.typing import Array

NULL_SAMPLE_SEED_PURPOSE = "decoys"
"""This string is hashed into the seed of the simulation, so changing it would change fitted models."""

_MIN_NULL_NODES = 10
_MAX_NULL_NODES = 200
_DEFAULT_ROWS_PER_NODE = 250
_MIN_ROWS_PER_FEATURE = 3
_MAX_SIMULATED_VALUES = 2**21
_MAX_CORRECTION = 5.0
_CORRECTION_TOLERANCE = 0.01


def estimate_bias_correction(
    root: NodeBatch,
    seed: int,
    is_corrected: Array,
    run_tests: Callable[[NodeBatch], CandidateTests],
    is_candidate: Array | bool = True,
    prefer_uncorrected: bool = False,
) -> float:
    """Return the factor, between 1 and 5, that makes the selection of the corrected features unbiased.

    Under the null hypothesis, the features marked in `is_corrected` should be selected as often as they occur
    among the non-constant features marked in `is_candidate`. The factor is found by bisection.
    `prefer_uncorrected` is as in `CandidateTests.select_best`.
    """
    root_bins = root.get_bin_statistics(root.all_features)
    corrected_candidates = is_corrected[is_candidate & (root_bins.n_entries_per_pair > 1)]
    if corrected_candidates.all() or not corrected_candidates.any():
        return 1.0
    null_tests = _test_null_nodes(root, root_bins, seed, run_tests)
    low, high = 1.0, _MAX_CORRECTION
    while high - low > _CORRECTION_TOLERANCE:
        correction = (low + high) / 2
        _, features, _ = null_tests.select_best(is_corrected, correction, prefer_uncorrected)
        if is_corrected[features].mean() < corrected_candidates.mean():
            low = correction
        else:
            high = correction
    return low


def _test_null_nodes(
    root: NodeBatch, root_bins: BinStatistics, seed: int, run_tests: Callable[[NodeBatch], CandidateTests]
) -> CandidateTests:
    """Simulate nodes under the null hypothesis, and return their tests."""
    n_features = len(root.metadata.columns)
    root_size = math.ceil(root.node_weights[0] * (1 - 1e-9))  # Rounding error must not add a row.
    rows_per_node = min(max(_DEFAULT_ROWS_PER_NODE, _MIN_ROWS_PER_FEATURE * n_features), root_size)
    n_nodes = min(
        max(_MAX_SIMULATED_VALUES // (rows_per_node * n_features), _MIN_NULL_NODES), _MAX_NULL_NODES
    )
    block = _simulate_block(root, root_bins, np.random.default_rng(seed % 2**64), rows_per_node * n_nodes)
    with LocalExecutor(block.metadata, [block], Resources(math.inf, 1)) as executor:
        if root.is_classification:
            root_init = make_classification_init(block.metadata, np.ones(root.n_labels))
        else:
            root_init = make_regression_init(executor)
        executor.apply_update(root_init)
        executor.apply_update(_DivideRootEqually(rows_per_node, n_nodes))
        node_ids, sums = np.arange(n_nodes), np.zeros((n_nodes, root_init.layout.n_statistics))
        batch = NodeBatch(
            executor, root_init.layout, make_detached_nodes(node_ids, np.zeros_like(node_ids), sums)
        )
        sums[:] = batch.sum_statistics_by_group(1, lambda chunk: np.zeros_like(chunk.node_indices))[:, 0]
        parts = [run_tests(sub_batch) for _, sub_batch in iterate_with_histograms(batch)]
    tests = SignificanceResult(*np.concatenate([part.tests for part in parts], axis=1))
    return replace(parts[0], tests=tests)


def _simulate_block(
    root: NodeBatch, root_bins: BinStatistics, rng: np.random.Generator, n_rows: int
) -> StoredBlock:
    """Draw each feature, and the class, independently from its distribution in the root.

    A numeric target is drawn from the standard normal distribution.
    """

    def sample_indices(weights: Array) -> Array:
        cumulative_probabilities = weights.cumsum() / weights.sum()
        return cumulative_probabilities.searchsorted(rng.random(n_rows)).clip(max=len(weights) - 1)

    metadata = _make_simulated_metadata(root, n_rows)
    builder = BlockBuilder(metadata, 0, n_rows, None)
    for feature in range(len(metadata.columns)):
        entries = root_bins.get_pair_slice(feature)
        builder.write_bins(
            feature, 0, root_bins.bins[entries][sample_indices(root_bins.weights[entries])], None
        )
    builder.target[:] = (
        sample_indices(root.class_counts[0]) if root.is_classification else rng.normal(size=n_rows)
    )
    return builder.build_block((), SpillStore(Resources(math.inf, 1)))


def _make_simulated_metadata(root: NodeBatch, n_rows: int) -> DatasetMetadata:
    """Describe an unweighted dataset with the same bins, each of which holds a single value."""
    original = root.metadata
    is_float = original.is_float.repeat(original.n_bins)
    keys = np.where(is_float, floats_to_keys(original.bin_midpoints), original.bin_max)
    keys[original.bin_offsets[:-1]] = MISSING_KEY
    return replace(
        original,
        bin_min=keys,
        bin_max=keys,
        partition_row_counts=(n_rows,),
        weight_range=None,
        stores_raw_values=False,
        target=original.target if root.is_classification else replace(original.target, classes=None),
    )


@dataclass(frozen=True)
class _DivideRootEqually:
    """A state update that divides the root's rows into consecutive nodes of equal size, with IDs from 0."""

    rows_per_node: int
    n_nodes: int

    def apply(self, state: BlockState, buffers: BufferPool) -> None:
        state.divide_root(np.full(self.n_nodes, self.rows_per_node), buffers)
