"""`map_partitions`: the Dask graph that applies a fitted model to every partition of a source.

Prediction, writing, evaluation, permutation importance and partial dependence all use it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

from dasktree.dataset.backends import Backend
from dasktree.inference.batch_predictor import BatchPredictor
from dasktree.inference.model_transfer import add_predictor
from dasktree.io.base import PartitionGraph, TaskGraph
from dasktree.io.graph import add_reduce, add_tasks


@dataclass(frozen=True)
class PartitionTasks[Result]:
    """A graph with one task for each partition, which has not been computed yet."""

    graph: TaskGraph
    keys: list[Any]
    """The tasks' keys, in partition order."""
    backend: Backend

    def compute(self) -> list[Result]:
        """Return the result of each task."""
        return self.backend.compute(self.graph, self.keys)

    def reduce(self, merge: Callable[[Result, Result], Result]) -> Result:
        """Merge the results in partition order with a tree reduction, and fetch only the final one."""
        graph = dict(self.graph)
        key = add_reduce(graph, self.keys, partial(_merge_results, merge))
        return self.backend.compute(graph, [key])[0]


def map_partitions[Result](
    function: Callable[..., Result],
    predictor: BatchPredictor,
    partitions: PartitionGraph,
    backend: Backend,
    *,
    task_name: str,
    needs_trees: bool = False,
    pass_index: bool = False,
) -> PartitionTasks[Result]:
    """Return tasks that call `function(predictor, partition)`, and share one copy of the model per worker.

    `task_name` appears in Dask's dashboard. Set `needs_trees` if `function` reads `predictor.model.trees`,
    which a large model otherwise leaves on the client. With `pass_index`, `function` also receives the
    keyword argument `partition_index`.
    """
    graph = dict(partitions.graph)
    predictor_key = add_predictor(graph, predictor, backend, needs_trees)
    calls = [
        (partial(function, partition_index=index) if pass_index else function, [predictor_key, partition_key])
        for index, partition_key in enumerate(partitions.keys)
    ]
    return PartitionTasks(graph, add_tasks(graph, task_name, calls), backend)


def _merge_results[Result](merge: Callable[[Result, Result], Result], *results: Result) -> Result:
    return reduce(merge, results)
