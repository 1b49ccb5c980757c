"""Sparse storage for the sums of finished nodes.

A node's statistics are its row count, its weight and the weight of each class. With many classes, most nodes
contain only a few. Storing only the nonzero sums reduces the memory use of growing trees.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from dasktree.engine.nodes import Splits
from dasktree.model.tree import get_segment_indices
from dasktree.utils.typing import Array

MAX_DENSE_STATISTICS = 32


@dataclass(frozen=True, eq=False)
class SparseNodeSums:
    """A float64 (n_nodes, n_statistics) array in compressed sparse row form.

    It supports the operations that `Splits` needs: row indexing, `np.concatenate` and `np.asarray`.
    """

    n_stored: Array
    """The number of stored values of each node."""
    statistic_indices: Array
    """The column of each stored value."""
    values: Array
    """The nonzero sums, in row-major order."""
    n_statistics: int

    @classmethod
    def from_dense(cls, node_sums: Array) -> Self:
        is_stored = node_sums.view(np.int64) != 0  # Comparing the bits preserves -0.0.
        statistic_indices = is_stored.nonzero()[1].astype(np.int32)
        return cls(is_stored.sum(axis=1), statistic_indices, node_sums[is_stored], node_sums.shape[1])

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        """Implement `np.concatenate` of sparse and dense arrays, with a sparse result."""
        if function is not np.concatenate:
            return NotImplemented
        parts = [self.from_dense(part) if isinstance(part, np.ndarray) else part for part in args[0]]
        return type(self)(
            np.concatenate([part.n_stored for part in parts]),
            np.concatenate([part.statistic_indices for part in parts]),
            np.concatenate([part.values for part in parts]),
            self.n_statistics,
        )

    def __getitem__(self, node_indices: Array) -> Self:
        value_indices = get_segment_indices(self.n_stored, node_indices)
        return type(self)(
            self.n_stored[node_indices],
            self.statistic_indices[value_indices],
            self.values[value_indices],
            self.n_statistics,
        )

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        node_sums = np.zeros((len(self.n_stored), self.n_statistics))
        node_sums[np.arange(len(node_sums)).repeat(self.n_stored), self.statistic_indices] = self.values
        return node_sums


def compress_splits(splits: Splits) -> Splits:
    """Return `splits` with sparse `child_sums` if there are more than MAX_DENSE_STATISTICS statistics."""
    if isinstance(splits.child_sums, SparseNodeSums) or splits.child_sums.shape[1] <= MAX_DENSE_STATISTICS:
        return splits
    return splits._replace(child_sums=SparseNodeSums.from_dense(splits.child_sums))  # type: ignore[arg-type]


def expand_splits(splits: Splits) -> Splits:
    """Return `splits` with dense `child_sums`."""
    return splits._replace(child_sums=np.asarray(splits.child_sums))
