"""Class weights, and the normalization of sampling weights.

Significance tests, pruning rules and size limits all interpret a sum of weights as a number of observations.
That is correct for frequency weights, but the scale of sampling weights is arbitrary. They are therefore
divided by a constant, so that their sum is Kish's effective sample size, sum(w) ** 2 / sum(w ** 2).
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from dasktree.engine.block_state import BlockState
from dasktree.engine.buffer_pool import BufferPool
from dasktree.engine.exact_sums import sum_exactly
from dasktree.engine.executor import DivideWeights, Executor
from dasktree.engine.fixed_point import SUM
from dasktree.engine.row_statistics import compute_root_sums, make_classification_init
from dasktree.learners.parameters import ClassWeight
from dasktree.model.tree import Tree
from dasktree.utils.typing import Array


def compute_class_weights(executor: Executor, class_weight: ClassWeight) -> tuple[Array, Array]:
    """Resolve `class_weight`, in one pass.

    Return each class's weight, and the total weight of each class's rows after multiplying by it.
    """
    classes = executor.metadata.target.require_classes().tolist()
    weights = np.ones(len(classes))
    totals = compute_root_sums(executor, make_classification_init(executor.metadata, weights))[SUM:]
    if class_weight == "balanced":
        # A class is empty if all its rows have zero weight, or if only a warm start's model has it.
        weights = np.divide(totals.sum(), np.count_nonzero(totals) * totals, out=weights, where=totals > 0)
    elif isinstance(class_weight, Mapping):
        unknown_labels = [label for label in class_weight if label not in classes]
        if unknown_labels and not all(label in class_weight for label in classes):
            raise ValueError(f"class_weight names {unknown_labels[0]!r}, but the classes are {classes}.")
        weights = np.array([class_weight.get(label, 1.0) for label in classes], np.float64)
        if not (np.isfinite(weights).all() and weights.min() >= 0 and weights.any()):
            raise ValueError(
                f"class_weight must be finite, non-negative and not all zero; got {class_weight}."
            )
    return weights, weights * totals


def compute_class_proportions(executor: Executor) -> list[float]:
    """Return the class proportions before class weighting, which `evaluate` uses as its baseline."""
    _, totals = compute_class_weights(executor, None)
    return (totals / totals.sum()).tolist()


def normalize_weights(executor: Executor) -> float:
    """Rescale the sample weights to sum to the effective sample size, and return the divisor.

    The executor's weights stay rescaled for the rest of the fit.
    """
    if executor.metadata.weight_range is None:
        return 1.0
    min_weight, max_weight = executor.metadata.weight_range
    divisor = max_weight
    if min_weight < max_weight:
        # Scaling by a power of two is exact, and keeps the squares from overflowing or underflowing.
        scale = math.ldexp(1.0, math.frexp(max_weight)[1])
        total, sum_squares = sum_exactly(executor, partial(_iterate_weight_powers, scale), 2)
        divisor = sum_squares / total * scale
    update = DivideWeights(divisor, (min_weight / divisor, max_weight / divisor))
    executor.apply_update(update)
    executor.metadata = replace(executor.metadata, weight_range=update.weight_range)
    return divisor


def _iterate_weight_powers(
    scale: float, state: BlockState, buffers: BufferPool
) -> Iterator[tuple[Array, Array]]:
    """Yield the per-row terms of two sums: the weights divided by `scale`, and their squares."""
    assert state.block.weight is not None
    weights = state.block.weight / scale
    yield weights, weights * weights


def restore_weight_units(tree: Tree, divisor: float) -> Tree:
    """Express a finished tree's weights and gains in the units of `sample_weight`."""
    return tree if divisor == 1 else replace(tree, weight=tree.weight * divisor, gain=tree.gain * divisor)
