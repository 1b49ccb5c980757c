"""Helpers that build Dask task graphs.

Each `add_*` function adds tasks to `graph` in place and returns their keys. `name` becomes part of those
keys, and so labels the tasks in Dask's dashboard.
"""

import uuid
from collections.abc import Callable, Sequence
from typing import Any

from dask.task_spec import DataNode, Task, TaskRef

from dasktree.io.base import Partition, PartitionGraph, TaskGraph

_REDUCTION_FAN_IN = 4


class _Task(Task):
    """A task that Dask identifies by its unique key, instead of hashing its arguments, which can be large."""

    def __dask_tokenize__(self) -> Any:
        return self.key


class _DataNode(DataNode):
    """A constant that Dask identifies by its key, like a `_Task`."""

    __dask_tokenize__ = _Task.__dask_tokenize__


def make_task_keys(name: str, count: int) -> list[Any]:
    """Return globally unique keys, so that Dask never reuses a result from before a file was rewritten."""
    group = f"dasktree-{name}-{uuid.uuid4().hex}"
    return [(group, index) for index in range(count)]


def add_values(graph: TaskGraph, name: str, values: Sequence[Any]) -> list[Any]:
    """Add each of `values` as a constant."""
    keys = make_task_keys(name, len(values))
    graph.update({key: _DataNode(key, value) for key, value in zip(keys, values, strict=True)})
    return keys


def add_tasks(
    graph: TaskGraph, name: str, calls: Sequence[tuple[Callable[..., Any], Sequence[Any]]]
) -> list[Any]:
    """Add a task for each (function, argument keys) pair in `calls`."""
    keys = make_task_keys(name, len(calls))
    for key, (function, argument_keys) in zip(keys, calls, strict=True):
        graph[key] = _Task(key, function, *map(TaskRef, argument_keys))
    return keys


def add_ordered_tasks(
    graph: TaskGraph, name: str, function: Callable[..., Any], values: Sequence[Any]
) -> list[Any]:
    """Add a sequential chain of tasks: `function(values[0])`, then `function(value, previous_result)`."""
    keys = make_task_keys(name, len(values))
    for index, (key, value) in enumerate(zip(keys, values, strict=True)):
        previous = [TaskRef(keys[index - 1])] if index else []
        graph[key] = _Task(key, function, value, *previous)
    return keys


def add_map_reduce(
    graph: TaskGraph, name: str, keys: Sequence[Any], summarize: Callable[..., Any], merge: Callable[..., Any]
) -> Any:
    """Apply `summarize` to the value of each key, and reduce the results as `add_reduce` does."""
    task_keys = make_task_keys(name, len(keys))
    for task_key, key in zip(task_keys, keys, strict=True):
        # Dask runs a task on the worker that has its dependency, and divides constants unevenly among the
        # workers. A task that contains its constant has no dependency, and goes to the next idle worker.
        argument = graph[key] if isinstance(graph.get(key), DataNode) else TaskRef(key)
        graph[task_key] = _Task(task_key, summarize, argument)
    return add_reduce(graph, task_keys, merge)


def add_reduce(graph: TaskGraph, keys: Sequence[Any], merge: Callable[..., Any]) -> Any:
    """Add a tree reduction and return the key of its result. `merge` gets adjacent values, in order."""
    while len(keys) > 1:
        groups = [keys[start : start + _REDUCTION_FAN_IN] for start in range(0, len(keys), _REDUCTION_FAN_IN)]
        keys = add_tasks(graph, "merge", [(merge, group) for group in groups])
    return keys[0]


def make_partition_graph(name: str, partitions: Sequence[Partition]) -> PartitionGraph:
    """Return a graph that holds `partitions` as constants."""
    graph: TaskGraph = {}
    return PartitionGraph(graph, add_values(graph, name, partitions))


def wrap_partitions(
    partitions: PartitionGraph, wrappers: Sequence[Callable[[Partition], Partition]]
) -> PartitionGraph:
    """Return a graph in which each partition is replaced by `wrapper(partition)`, with one wrapper each."""
    graph, pairs = dict(partitions.graph), list(zip(wrappers, partitions.keys, strict=True))
    # Constants are wrapped immediately, which avoids a task per partition.
    if all(isinstance(graph.get(key), DataNode) for key in partitions.keys):
        return PartitionGraph(
            graph, add_values(graph, "rows", [wrap(graph.pop(key).value) for wrap, key in pairs])
        )
    return PartitionGraph(graph, add_tasks(graph, "rows", [(wrap, [key]) for wrap, key in pairs]))
