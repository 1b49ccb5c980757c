"""The operations on one level of growing trees: finding splits, creating children and moving the rows.

`TreeGrower` applies them to a whole dataset, and `SubtreeTask` to the rows that one thread has gathered.
The frontier is the deepest level. `layout` is the fixed-point encoding of the histograms.
"""

from dasktree.engine.executor import Executor
from dasktree.engine.fixed_point import FixedPointLayout
from dasktree.engine.generic_partition import make_partition_update
from dasktree.engine.histogram_pool import HistogramSourceFactory
from dasktree.engine.nodes import Nodes, Splits
from dasktree.engine.sparse_node_sums import compress_splits, expand_splits
from dasktree.engine.splitter import Splitter
from dasktree.utils.typing import Array


class LevelBuilder:
    """Extends trees by one level at a time, starting from `roots`, whose rows the executor already holds."""

    def __init__(
        self,
        executor: Executor,
        splitter: Splitter,
        layout: FixedPointLayout,
        make_histogram_source: HistogramSourceFactory,
        roots: Nodes,
    ) -> None:
        self.frontier = roots
        self.splits_by_depth: list[Splits] = []
        self._executor, self._splitter = executor, splitter
        self._histogram_source = make_histogram_source(executor, layout, self.splits_by_depth)
        self._n_partitioned_levels = 0

    def mark_splittable(self) -> Array:
        """Return a mask of the frontier nodes that should be searched for a split."""
        return self._splitter.mark_splittable(self.frontier)

    def find_splits(self, splittable: Array) -> list[Splits]:
        """Search the frontier nodes in the mask `splittable`, and return their splits.

        There is one result for each batch of nodes whose histograms are in memory together.
        """
        self.partition_rows()
        return [
            self._splitter.find_splits(self._executor, self.frontier.take(node_indices), get_histograms)
            for node_indices, get_histograms in self._histogram_source.iterate_batches(
                self.frontier, splittable
            )
        ]

    def add_level(self, splits: Splits) -> None:
        """Apply `splits`, which must be sorted by node ID. Their children become the frontier."""
        self.add_final_splits(splits)
        self.frontier = self._splitter.make_children(self.frontier, expand_splits(splits))

    def add_final_splits(self, splits: Splits) -> None:
        """Apply `splits` without updating the frontier. They may span several levels."""
        self.splits_by_depth.append(compress_splits(splits))

    def partition_rows(self) -> None:
        """Move the rows down all splits that they have not yet followed.

        This is deferred until the rows are needed, so the last levels of a tree often never partition them.
        """
        pending = self.splits_by_depth[self._n_partitioned_levels :]
        if pending and pending[0].split_info is None:
            # One update can apply several levels of splits that each depend only on one feature's bin.
            pending = [Splits.concatenate(pending)]
        for splits in pending:
            self._executor.apply_update(make_partition_update(self._executor.metadata, splits))
        self._n_partitioned_levels = len(self.splits_by_depth)
