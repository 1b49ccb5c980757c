"""An accumulator that all threads of a pass share, so that its cost does not grow with their number.

The result is divided into slices, such as the histograms of nodes. A thread adds to a slice while it holds
one of that slice's replicas: the first that no other thread holds. There are as many replicas as threads, so
it never waits. A replica is zeroed on first use, and only the used ones are merged. Threads start at
different slices, so most slices need few replicas. The sums are integers, so the result does not depend on
which replicas were used.
"""

from functools import partial
from typing import NamedTuple, Self

import numpy as np

from dasktree.engine.buffer_pool import BufferPool
from dasktree.utils.intrinsics import exchange_atomically
from dasktree.utils.jit import helper, kernel
from dasktree.utils.threadpool import ThreadPool
from dasktree.utils.typing import Array

_UNUSED, _RELEASED, _ACQUIRED = range(3)


class SharedSums(NamedTuple):
    """One thread's handle to the accumulator."""

    replicas: Array
    """int64 (n_threads, size), uninitialized where unused."""
    states: Array
    """int64 (n_slices, n_threads). The state of each replica of each slice."""
    slice_offsets: Array
    """int64 (n_slices + 1,). Where each slice starts in a replica, followed by `size`."""
    first_slice: int
    """The slice with which the thread should start."""

    @classmethod
    def create_handles(cls, slice_offsets: Array, n_threads: int, buffers: BufferPool) -> list[Self]:
        """Return each thread's handle to a new accumulator, which is valid until the next one is created."""
        n_slices = len(slice_offsets) - 1
        replicas = buffers.get_array("shared_sums.replicas", (n_threads, int(slice_offsets[-1])))
        states = np.full((n_slices, n_threads), _UNUSED)
        return [
            cls(replicas, states, slice_offsets, n_slices * index // n_threads) for index in range(n_threads)
        ]

    def merge_replicas(self, thread_pool: ThreadPool) -> Array:
        """Return the flat result, after all threads have finished."""
        size = self.replicas.shape[1]
        n_merged = size * np.count_nonzero(self.states[:, 1:]) // len(self.states)
        thread_pool.map_ranges(partial(_merge_replicas, self), size, n_merged)
        return self.replicas[0]


@helper
def acquire_slice(sums: SharedSums, index: int) -> int:
    """Return the number of a replica of a slice, which the thread holds until it calls `release_slice`."""
    replica, state = -1, _ACQUIRED
    while state == _ACQUIRED:
        replica = (replica + 1) % len(sums.replicas)
        state = exchange_atomically(sums.states[index], replica, _ACQUIRED)
    if state == _UNUSED:
        sums.replicas[replica, sums.slice_offsets[index] : sums.slice_offsets[index + 1]] = 0
    return replica


@helper
def release_slice(sums: SharedSums, index: int, replica: int) -> None:
    exchange_atomically(sums.states[index], replica, _RELEASED)


@kernel
def _merge_replicas(sums: SharedSums, start: int, stop: int) -> None:
    """Add the elements from `start` to `stop` of all used replicas to the first replica."""
    for index in range(len(sums.states)):
        low, high = max(start, sums.slice_offsets[index]), min(stop, sums.slice_offsets[index + 1])
        total = sums.replicas[0, low:high]
        if sums.states[index, 0] == _UNUSED:
            total[:] = 0
        for replica in range(1, len(sums.replicas) if len(total) else 0):
            if sums.states[index, replica] != _UNUSED:
                addends = sums.replicas[replica, low:high]
                for position in range(len(total)):
                    total[position] += addends[position]
