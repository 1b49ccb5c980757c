"""A low-latency fork-join thread pool."""

import threading
from collections.abc import Callable, Sequence
from queue import SimpleQueue
from typing import Any, Self

_MIN_ELEMENTS_PER_THREAD = 2**16  # Processing fewer array elements is faster than waking a thread.


class ThreadPool:
    """A pool of `n_threads` threads, one of which is the calling thread. The others start on first use.

    A single item therefore needs no thread switch. Plain queues have a third of the latency of
    `concurrent.futures`, which is significant for passes over small datasets.
    """

    def __init__(self, n_threads: int) -> None:
        self.n_threads = n_threads
        self._threads: list[threading.Thread] = []
        self._task_queue: SimpleQueue[Any] = SimpleQueue()

    def map[Item, Result](self, function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        """Call `function` on at most `n_threads` items concurrently, and return the results in order.

        If calls fail, the first item's exception is raised after all calls have finished.
        """
        if len(items) <= 1:
            return [function(item) for item in items]
        while len(self._threads) < len(items) - 1:
            self._threads.append(
                threading.Thread(target=_run_tasks, args=[self._task_queue], name="dasktree", daemon=True)
            )
            self._threads[-1].start()
        calls = _Calls(function, items, self._task_queue)
        calls.enqueue_children(0)
        try:
            first_result = function(items[0])
        finally:
            calls.finished.get()
        outcomes = [calls.outcomes.pop(index) for index in range(1, len(items))]
        for _, error in outcomes:
            if error is not None:
                raise error
        return [first_result, *(result for result, _ in outcomes)]

    def map_ranges(self, function: Callable[[int, int], object], size: int, n_elements: int) -> None:
        """Call `function(start, stop)` concurrently on ranges that cover `range(size)`.

        `n_elements` is the total number of array elements that the calls process, which limits the threads.
        """
        n_ranges = self.count_useful_threads(n_elements)
        self.map(
            lambda index: function(size * index // n_ranges, size * (index + 1) // n_ranges), range(n_ranges)
        )

    def count_useful_threads(self, n_elements: int) -> int:
        """Return how many threads should share the processing of `n_elements` array elements."""
        return min(self.n_threads, int(n_elements) // _MIN_ELEMENTS_PER_THREAD + 1)

    def close(self) -> None:
        """Stop and join the pool's threads."""
        for _ in self._threads:
            self._task_queue.put(None)
        while self._threads:
            self._threads.pop().join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class _Calls:
    """The calls of one `ThreadPool.map`. Each starts two more, so that no thread has to wake all others."""

    def __init__(
        self, function: Callable[[Any], Any], items: Sequence[Any], task_queue: SimpleQueue[Any]
    ) -> None:
        self._function, self._items, self._task_queue = function, items, task_queue
        self.outcomes: dict[int, tuple[Any, BaseException | None]] = {}
        """The result or the exception of each item but the first, by index."""
        self.finished: SimpleQueue[None] = SimpleQueue()

    def enqueue_children(self, index: int) -> None:
        for child in range(2 * index + 1, min(2 * index + 3, len(self._items))):
            self._task_queue.put((self, child))

    def run_item(self, index: int) -> None:
        self.enqueue_children(index)
        try:
            self.outcomes[index] = self._function(self._items[index]), None
        except BaseException as error:
            self.outcomes[index] = None, error
        if len(self.outcomes) == len(self._items) - 1:
            self.finished.put(None)


def _run_tasks(task_queue: SimpleQueue[Any]) -> None:
    """Run queued tasks until the queue yields None."""
    while task := task_queue.get():
        _Calls.run_item(*task)
        del task  # Otherwise its arrays would stay allocated until the next task arrives.
