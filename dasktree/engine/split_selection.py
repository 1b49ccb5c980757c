"""The rules for whether a node is split, which features it samples, and which of them it is split on.

Level-wise growth (`splitter`) and the subtree kernel (`subtree_kernel`) call the same functions, so they
grow the same tree.
"""

from typing import NamedTuple

import numpy as np

from dasktree.engine.fixed_point import COUNT, SUM, WEIGHT
from dasktree.engine.split_search import TIE_TOLERANCE
from dasktree.utils.jit import helper, inlined, kernel
from dasktree.utils.random import random_uniform
from dasktree.utils.typing import Array

PURE_NODE, CONSTANT_TARGET, MIN_GAIN = range(3)
"""The stopping rules, which apply in addition to the limits on depth, rows and gain:

- PURE_NODE splits any node with several classes, even for zero gain. A later split may gain, as with XOR.
- CONSTANT_TARGET does the same for a numeric target.
- MIN_GAIN requires a gain strictly above `min_gain` and above the rounding error of the node's score.
"""

REJECT, ACCEPT, CHECK_CONSTANT_TARGET = range(3)
"""The decisions on a split. CHECK_CONSTANT_TARGET accepts it unless all rows of the node have the same
target, which cannot be determined from sums."""

_RELATIVE_ROUNDING_ERROR = 2.0**-40


class StoppingConfig(NamedTuple):
    """The conditions under which a node remains a leaf."""

    rule: int
    max_depth: float
    min_rows: float
    """The minimum number of rows in a node that is split."""
    min_gain: float
    l2: float


@inlined
def is_splittable(stopping: StoppingConfig, depth: int, node_sums: Array) -> bool:
    """Return whether a node with float64 (n_statistics,) `node_sums` should be searched for a split."""
    n_classes = 0
    for label in range(SUM, len(node_sums)):
        n_classes += node_sums[label] != 0.0
    is_pure = stopping.rule == PURE_NODE and n_classes < 2
    return node_sums[COUNT] >= stopping.min_rows and depth < stopping.max_depth and not is_pure


@inlined
def select_best_feature(stopping: StoppingConfig, node_sums: Array, gains: Array) -> tuple[int, int]:
    """Return the first index in `gains` that ties with the maximum, and the decision on that split.

    node_sums : float64 (n_statistics,), in.
    gains : float64 (n_features,), in. NO_SPLIT for features that were not searched or cannot be split.
    """
    best_gain, index = gains[0], 0
    for gain in gains:
        best_gain = max(best_gain, gain)
    min_tied_gain = best_gain * (1 - TIE_TOLERANCE)
    while best_gain >= 0.0 and gains[index] < min_tied_gain:
        index += 1
    weight = node_sums[WEIGHT] + stopping.l2
    rounding_error = 0.0
    if weight > 0.0:
        for total in node_sums[SUM:]:
            rounding_error += _RELATIVE_ROUNDING_ERROR * total * (total / weight)
    if best_gain < stopping.min_gain:
        return index, REJECT
    if stopping.rule == MIN_GAIN and best_gain <= max(stopping.min_gain, rounding_error):
        return index, REJECT
    if stopping.rule == CONSTANT_TARGET and best_gain <= rounding_error:
        return index, CHECK_CONSTANT_TARGET
    return index, ACCEPT


@kernel
def mark_splittable_nodes(stopping: StoppingConfig, depth: int, node_sums: Array, splittable: Array) -> None:
    """Fill bool (n_nodes,) `splittable` from float64 (n_nodes, n_statistics) `node_sums`."""
    for node in range(len(splittable)):
        splittable[node] = is_splittable(stopping, depth, node_sums[node])


@kernel
def select_best_features(
    stopping: StoppingConfig,
    depth: int,
    node_sums: Array,
    gains: Array,
    best_indices: Array,
    decisions: Array,
) -> None:
    """Call `select_best_feature` for each node, and reject the nodes that are not splittable.

    A root's sums are unknown until its histogram is built, so it may have been searched regardless.

    node_sums : float64 (n_nodes, n_statistics), in.
    gains : float64 (n_nodes, n_features), in.
    best_indices, decisions : int64 (n_nodes,), out.
    """
    for node in range(len(gains)):
        best_indices[node], decision = select_best_feature(stopping, node_sums[node], gains[node])
        decisions[node] = decision if is_splittable(stopping, depth, node_sums[node]) else REJECT


def draw_feature_ranks(seed: int, path_hashes: Array, n_features: int) -> Array:
    """Return one random permutation of `range(n_features)` per node, determined by `seed` and its hash."""
    ranks = np.empty((len(path_hashes), n_features), np.int32)
    _draw_permutations(seed, path_hashes, ranks)
    return ranks


@kernel
def _draw_permutations(seed: int, path_hashes: Array, permutations: Array) -> None:
    for node in range(len(path_hashes)):
        draw_permutation(seed, path_hashes[node], permutations[node])


@helper
def draw_permutation(seed: int, path_hash: int, permutation: Array) -> None:
    """Fill int32 (n,) `permutation` by an inside-out Fisher-Yates shuffle of `range(n)`."""
    for index in range(len(permutation)):
        swap_index = int(random_uniform(seed, path_hash * len(permutation) + index) * (index + 1))
        permutation[index] = permutation[swap_index]
        permutation[swap_index] = index
