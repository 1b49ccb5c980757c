"""Memory limits for histograms. They affect the number of passes over the data, never the model.

The learner is the process that holds the growing trees: the scheduler on a cluster, and otherwise the caller.
"""

import math
from typing import NamedTuple

from dasktree.data.metadata import DatasetMetadata
from dasktree.utils.resources import Resources

_MIN_TARGET_BYTES, _MAX_TARGET_BYTES = 2**24, 2**28
# Besides an accumulator per thread, a process holds a result's received, merged and compressed copies.
_N_RESULT_COPIES = 6


class HistogramBudget(NamedTuple):
    """The resources that determine how many nodes are processed per pass."""

    pass_bytes: int
    """The maximum size of one query result."""
    cache_bytes: int
    """The maximum size of the histograms that the learner keeps from one tree level to the next."""
    n_total_threads: int
    """The number of threads that run queries, over all workers."""
    learner_memory_limit: float = math.inf
    """The memory limit, in bytes, of the process that holds the growing trees."""


def compute_histogram_budget(
    metadata: DatasetMetadata, n_total_threads: int, worker: Resources, learner_memory_limit: float
) -> HistogramBudget:
    """Return the byte limits for the histograms of one pass and for the histogram cache.

    `worker` describes the most constrained of the processes that hold blocks.
    """
    # Small results stay in the CPU cache. Allow larger ones when each extra pass would scan much data.
    bin_bytes_per_thread = metadata.n_rows * metadata.row_bytes / n_total_threads
    target_bytes = min(max(bin_bytes_per_thread / 16, _MIN_TARGET_BYTES), _MAX_TARGET_BYTES)
    # Results may take a sixth of a worker's memory, and a tenth of the learner's.
    worker_max_bytes = worker.memory_limit / 6 / (worker.n_threads + _N_RESULT_COPIES)
    learner_max_bytes = learner_memory_limit / 10 / _N_RESULT_COPIES
    return HistogramBudget(
        pass_bytes=int(min(target_bytes, worker_max_bytes, learner_max_bytes)),
        cache_bytes=int(min(8 * target_bytes, learner_memory_limit / 16)),
        n_total_threads=n_total_threads,
        learner_memory_limit=learner_memory_limit,
    )
