"""Detection of partitions whose rows change order between reads.

Sampling depends on global row indices. A partition that is read again, for example after a worker failure,
must therefore yield its rows in the same order, or the model would silently differ.
"""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from dasktree.engine.block_state import BlockState
from dasktree.engine.buffer_pool import BufferPool
from dasktree.engine.executor import BaseQuery, Executor, ProgressCallback
from dasktree.io.source_errors import SourceChangedError
from dasktree.model.sort_keys import MISSING_KEY
from dasktree.utils.typing import Array


@dataclass(frozen=True)
class _ChecksumQuery(BaseQuery):
    """Collects the order-sensitive checksum of each partition."""

    shape: tuple[int, ...]

    merge: ClassVar[np.ufunc] = np.maximum
    identity: ClassVar[int] = MISSING_KEY

    def accumulate(self, state: BlockState, buffers: BufferPool, accumulator: Array) -> None:
        for partition in state.block.checksums:
            index = partition.partition_index
            accumulator[index] = max(accumulator[index], partition.checksum)


@dataclass(frozen=True, eq=False)
class VerifyChecksums:
    """A state update that raises SourceChangedError if a block's rows were read in a different order."""

    checksums: Array
    """The expected checksum of each partition, or MISSING_KEY if no block was built from it."""

    @property
    def fingerprint(self) -> int:
        """An order-sensitive checksum of all rows, which is independent of the partitioning."""
        return int(self.checksums[self.checksums != MISSING_KEY].sum())

    def apply(self, state: BlockState, buffers: BufferPool) -> None:
        for partition in state.block.checksums:
            if partition.checksum != self.checksums[partition.partition_index]:
                raise SourceChangedError(f"the rows of {partition.location} were read in a different order")


def record_checksums(executor: Executor, on_progress: ProgressCallback) -> VerifyChecksums:
    """Record the current row order, and return the update that must start every fit on these blocks."""
    n_partitions = len(executor.metadata.partition_row_counts)
    return VerifyChecksums(executor.run_query(_ChecksumQuery((n_partitions,))).copy())
