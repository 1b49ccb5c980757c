"""Every use of Dask's private API for inspecting collections and task graphs.

`dask.dataframe` is imported inside the functions, since it is slow to import and only frames need it.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from dask._task_spec import GraphNode, convert_legacy_graph


def get_empty_frame(frame: Any) -> Any:
    """Return a pandas frame without rows that has the columns and dtypes of a Dask frame."""
    return frame._meta


def get_example_frame(frame: Any) -> Any:
    """Return a pandas frame of placeholder rows that has the columns and dtypes of a Dask frame."""
    return frame._meta_nonempty


def get_path_argument(operation: Any) -> Any:
    """Return the `path` argument of a Dask expression that reads files, or None for any other expression."""
    return operation.operand("path") if "path" in operation._parameters else None


def split_independent_graphs(graph: Mapping[Any, Any], keys: Sequence[Any]) -> list[dict[Any, Any]] | None:
    """Return the subgraph that computes each of `keys`.

    Return None if two subgraphs would share a task, or if one refers to data that is persisted on a cluster.
    """
    unclaimed_tasks = convert_legacy_graph(graph)
    subgraphs = []
    for key in keys:
        subgraph, pending_keys = {}, [key]
        while pending_keys:
            task_key = pending_keys.pop()
            if task_key in subgraph:
                continue
            subgraph[task_key] = task = unclaimed_tasks.pop(task_key, None)
            # A future of persisted data appears as a task that depends on its own key.
            if not isinstance(task, GraphNode) or task_key in task.dependencies:
                return None
            pending_keys += task.dependencies
        subgraphs.append(subgraph)
    return subgraphs


def is_from_array(array: Any) -> bool:
    """Return whether all inputs of a Dask array come from `dask.array.from_array`."""
    input_layers = [name for name, dependencies in array.dask.dependencies.items() if not dependencies]
    return all(name.startswith(("array-", "original-")) for name in input_layers)


class Reorderings(NamedTuple):
    """The kinds of operations that reorder rows while a Dask frame is computed."""

    has_disk_shuffle: bool
    has_implicit_sort: bool
    """Whether `from_pandas` sorts a frame whose index was not already sorted."""
    has_shuffle: bool
    """Whether there is a shuffle, sort or hash join of any kind."""


def find_reorderings(frame: Any) -> Reorderings:
    """Inspect the physical plan of a Dask frame or series."""
    from dask.dataframe.dask_expr import _merge, _shuffle, io

    operations = list(frame.expr.lower_completely().walk())
    shuffle_types = (
        _shuffle.ShuffleBase,
        _shuffle.SortValuesBlockwise,
        _shuffle.SortIndexBlockwise,
        _merge.HashJoinP2P,
    )
    return Reorderings(
        has_disk_shuffle=any(isinstance(operation, _shuffle.DiskShuffle) for operation in operations),
        has_implicit_sort=any(
            operation.sort and not operation.operand("frame").index.is_monotonic_increasing
            for operation in operations
            if isinstance(operation, io.FromPandas)
        ),
        has_shuffle=any(isinstance(operation, shuffle_types) for operation in operations),
    )


class ParquetScan:
    """One `dask.dataframe.read_parquet` call in the plan of a Dask frame."""

    def __init__(self, operation: Any) -> None:
        self._operation = operation

    @property
    def schema(self) -> Any:
        """The Arrow schema of the files."""
        return self._operation._dataset_info["schema"]

    @property
    def used_columns(self) -> set[str]:
        """The columns that the scan returns, filters on or uses as the index."""
        filters = self._operation.operand("filters") or []
        conjunctions = [filters] if filters and isinstance(filters[0][0], str) else filters
        filtered_names = {term[0] for terms in conjunctions for term in terms}
        return {*self._operation.columns, *filtered_names, self._operation._meta.index.name}

    def list_fragments(self) -> list[Any]:
        """Return a `pyarrow.dataset.ParquetFileFragment` for each file."""
        info = self._operation._dataset_info
        if "fragments" in info:  # read_parquet(filesystem="arrow")
            return [wrapper.fragment for wrapper in info["fragments"]]
        return list(info["ds"].get_fragments())


def find_parquet_scans(frame: Any) -> list[ParquetScan]:
    """Return the `read_parquet` calls that a Dask frame or series depends on."""
    from dask.dataframe.dask_expr.io.parquet import ReadParquet

    return [ParquetScan(operation) for operation in frame.expr.find_operations(ReadParquet)]


def find_origin_scan(frame: Any, label: Any) -> ParquetScan | None:
    """Return the `read_parquet` call whose values are in column `label`, unmodified, or None if unknown."""
    from dask.dataframe.dask_expr import _expr, _repartition, _shuffle
    from dask.dataframe.dask_expr.io.parquet import ReadParquet

    value_preserving_types = (
        _expr.Projection,
        _expr.Filter,
        _expr.DropnaFrame,
        _repartition.Repartition,
        _shuffle.ShuffleBase,
        _shuffle.SortValues,
    )
    operation = frame[[label]].simplify().expr
    while isinstance(operation, value_preserving_types):
        operation = operation.frame
    return ParquetScan(operation) if isinstance(operation, ReadParquet) else None
