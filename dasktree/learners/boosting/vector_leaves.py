"""One tree per round for all outputs, with a vector in each leaf (SketchBoost: Iosipoi and Vakhrushev 2022).

Splits are searched on a sketch of the gradients: each output is added, with a random sign, to one of a few
sums. The squares of those sums estimate the sum of all outputs' squares, and so the total gain. Histograms
therefore cost the same for any number of outputs. One further pass sums all gradients by leaf, so the values
are exact Newton steps.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from dasktree.engine.block_state import IN_BAG, BlockState
from dasktree.engine.buffer_pool import BufferPool
from dasktree.engine.criteria import Criterion, compute_leaf_values
from dasktree.engine.executor import Executor, SumQuery
from dasktree.engine.fixed_point import (
    SUM,
    WEIGHT,
    FixedPointLayout,
    Precision,
    encode_statistics,
    make_exact_layout,
    make_precise_layout,
)
from dasktree.engine.grower import GrownTree
from dasktree.engine.row_statistics import FloatStatistic
from dasktree.engine.sampling import InitRoots
from dasktree.engine.size_limits import check_learner_memory
from dasktree.learners.boosting.objectives import RoundSetup
from dasktree.model.tree import Tree
from dasktree.utils.jit import kernel
from dasktree.utils.random import random_uniform_array
from dasktree.utils.typing import Array

SKETCH_SIZE = 4
"""The number of sums in a sketch. With no more outputs than this, the sketch is the gradients themselves."""
_EXTRA_BITS = 4  # A sketch is rounded to nearest, so it needs more bits than stochastic rounding does.
_MAX_DECODED_VALUES = 2**15  # This bounds the temporary arrays, which are ten times as large as the values.


@dataclass(frozen=True, eq=False)
class GradientSketch:
    """The row statistic whose WEIGHT is the mean hessian, followed by signed sums of the gradients."""

    gradients: FloatStatistic
    sum_indices: Array
    """int64 (n_outputs,). The sum to which each output is added."""
    signs: Array
    """float64 (n_outputs,). -1 or 1."""
    n_roots: int = 1

    @classmethod
    def draw(cls, gradients: FloatStatistic, seed: int) -> GradientSketch:
        """Divide the outputs evenly and randomly among the sums."""
        n_outputs = gradients.n_roots
        ranks, sign_draws = random_uniform_array(seed, np.arange(2 * n_outputs)).reshape(2, n_outputs)
        return cls(
            gradients, ranks.argsort(kind="stable") % SKETCH_SIZE, np.where(sign_draws < 0.5, -1.0, 1.0)
        )

    def write_packed(
        self, state: BlockState, seed: int, buffers: BufferPool, packed_statistics: Array
    ) -> None:
        for start, statistics in self.gradients.iterate_chunks(state, buffers):
            n_rows = statistics.shape[2]
            sketch = buffers.get_array("vector_leaves.sketch", (1, SUM + SKETCH_SIZE, n_rows), np.float64)
            _compute_sketch(statistics, self.sum_indices, self.signs, sketch[0])
            rounding_offsets = np.full(n_rows, 0.5)
            encode_statistics(state.layout.row_fields, sketch, rounding_offsets, start, packed_statistics)


def make_sketch_roots(root_init: InitRoots, setup: RoundSetup, n_rows: int) -> InitRoots:
    """Return the update that starts one tree on a sketch, in place of the trees that `root_init` starts."""
    n_outputs, gradient, hessian = setup.gradients.n_roots, setup.precisions[SUM], setup.precisions[WEIGHT]
    sum_bits = (math.ceil(n_outputs / SKETCH_SIZE) - 1).bit_length()
    sum_precision = Precision(gradient.max_exponent + sum_bits, gradient.n_bits + sum_bits + _EXTRA_BITS)
    precisions = dict.fromkeys(range(SUM, SUM + min(n_outputs, SKETCH_SIZE)), sum_precision)
    precisions[WEIGHT] = Precision(hessian.max_exponent, hessian.n_bits + _EXTRA_BITS)
    sketch = GradientSketch.draw(setup.gradients, root_init.rounding_seed)
    return replace(root_init, statistic=sketch, layout=make_exact_layout(n_rows, precisions))


def make_sketch_criterion(criterion: Criterion, n_outputs: int) -> Criterion:
    """Adapt one output's criterion to a sketch, whose gain is the total over all outputs."""
    categorical = criterion.categorical._replace(penalty=criterion.categorical.penalty * n_outputs)
    # The L1 penalty of a sum of gradients says nothing about that of its terms.
    return criterion._replace(l1=0.0, categorical=categorical)


def fit_vector_values(executor: Executor, grown: GrownTree, setup: RoundSetup, criterion: Criterion) -> Tree:
    """Return the tree with every output's Newton step in each node. The rows must be in their leaves."""
    tree, n_outputs = grown.tree, setup.gradients.n_roots
    check_learner_memory(len(tree), n_outputs, executor.budget.learner_memory_limit)
    layout = make_precise_layout(executor.metadata.n_rows, setup.precisions)
    (leaves,) = (tree.n_children == 0).nonzero()
    leaf_sums = np.empty((len(leaves), n_outputs, layout.n_words), np.int64)
    batch_size = max(executor.budget.pass_bytes // leaf_sums[0].nbytes - 1, 1)
    for start in range(0, len(leaves), batch_size):
        query = _LeafSumQuery(setup.gradients, layout, grown.node_ids[leaves[start : start + batch_size]])
        leaf_sums[start : start + batch_size] = executor.run_query(query)[:, :, :-1].transpose(2, 0, 1)

    values, chunk_size = np.empty((len(tree), n_outputs)), max(_MAX_DECODED_VALUES // len(tree), 1)
    for start in range(0, n_outputs, chunk_size):
        chunk = leaf_sums[:, start : start + chunk_size]
        packed_sums = np.zeros((len(tree), *chunk.shape[1:]), np.int64)
        packed_sums[leaves] = chunk
        sums = layout.decode(tree.sum_over_subtrees(packed_sums).reshape(-1, layout.n_words))
        # The splits limit only the mean hessian, so one output's could be tiny and give a huge step.
        sums[:, WEIGHT] = np.maximum(sums[:, WEIGHT], criterion.limits.min_weight)
        values[:, start : start + chunk_size] = compute_leaf_values(criterion, sums).reshape(len(tree), -1)
    return replace(tree, value=values)


@dataclass(frozen=True, eq=False)
class _LeafSumQuery(SumQuery):
    """Sums the encoded hessians and negative gradients of each output in each leaf."""

    gradients: FloatStatistic
    layout: FixedPointLayout
    leaf_ids: Array

    @property
    def shape(self) -> tuple[int, ...]:
        """(n_outputs, n_words, n_leaves + 1). The extra leaf takes the out-of-bag rows and any others."""
        return self.gradients.n_roots, self.layout.n_words, len(self.leaf_ids) + 1

    def accumulate(self, state: BlockState, buffers: BufferPool, accumulator: Array) -> None:
        row_leaves = buffers.get_array("vector_leaves.row_leaves", (len(state),), np.uint32)
        row_ranges = state.node_ranges.read()[self.leaf_ids, IN_BAG]
        _find_row_leaves(row_ranges, state.row_indices.read(), row_leaves)
        for start, statistics in self.gradients.iterate_chunks(state, buffers):
            n_rows = statistics.shape[2]
            words = buffers.get_array("vector_leaves.words", (*accumulator.shape[:2], n_rows))
            encode_statistics(self.layout.row_fields, statistics, np.full(n_rows, 0.5), 0, words)
            _add_to_leaves(words, row_leaves[start:], accumulator)


@kernel
def _compute_sketch(statistics: Array, sum_indices: Array, signs: Array, sketch: Array) -> None:
    """Compute the statistics of `GradientSketch` for a chunk of rows.

    statistics : float64 (n_outputs, SUM + 1, n_rows), in.
    sketch : float64 (SUM + SKETCH_SIZE, n_rows), out.
    """
    sketch[:] = 0.0
    mean_hessians, hessian_factor = sketch[WEIGHT], 1.0 / len(statistics)
    for output in range(len(statistics)):
        hessians, gradients = statistics[output, WEIGHT], statistics[output, SUM]
        sums, sign = sketch[SUM + sum_indices[output]], signs[output]
        for row in range(len(sums)):
            sums[row] += sign * gradients[row]
        for row in range(len(sums)):
            mean_hessians[row] += hessian_factor * hessians[row]


@kernel
def _find_row_leaves(row_ranges: Array, row_indices: Array, row_leaves: Array) -> None:
    """Set uint32 (n_rows,) `row_leaves` to the index of each row's range, or to the number of ranges.

    row_ranges : uint32 (n_leaves, 2), in. The starts and stops of the rows in `row_indices[0]`.
    """
    row_leaves[:] = len(row_ranges)
    for leaf in range(len(row_ranges)):
        for row in row_indices[0, row_ranges[leaf, 0] : row_ranges[leaf, 1]]:
            row_leaves[row] = leaf


@kernel
def _add_to_leaves(words: Array, row_leaves: Array, sums: Array) -> None:
    """Add a chunk of rows to the accumulator of `_LeafSumQuery`.

    words : int64 (n_outputs, n_words, n_rows), in.
    row_leaves : uint32 (at least n_rows,), in.
    """
    for output in range(len(words)):
        for word_index in range(words.shape[1]):
            row_words, leaf_sums = words[output, word_index], sums[output, word_index]
            for row in range(len(row_words)):
                leaf_sums[row_leaves[row]] += row_words[row]
