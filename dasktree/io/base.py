"""The interfaces that all data sources implement.

A source is an ordered list of partitions. One task reads one partition, as a sequence of Arrow batches of
bounded size.
"""

import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import pyarrow as pa

from dasktree.io.batches import BatchIterator
from dasktree.model.column_format import ColumnFormat
from dasktree.utils.resources import Resources

# Reserved column names for a target or weights that were passed as arrays, separately from X.
EXTRA_TARGET_COLUMN = "<y>"
EXTRA_WEIGHT_COLUMN = "<sample_weight>"
NO_TARGET = "<no target>"
"""The target name of an unsupervised fit."""
VERBATIM_PREFIX = "<kept>"
"""Marks a request for a column's values exactly as stored. See `Source.get_verbatim_name`."""
UNNAMED_INDEX_PATTERN = re.compile(r"__index_level_\d+__|__null_dask_index__")
"""The column names under which pandas and Dask store an unnamed index. Such columns are ignored."""
COALESCE_THRESHOLD = 8
"""A partition with more files or frames than this concatenates their small batches.

Error messages then name a range of files instead of a single file.
"""

TaskGraph = dict[Any, Any]
"""A Dask graph, which maps task keys to tasks."""


class Partition(Protocol):
    """A contiguous range of a source's rows that one task reads."""

    @property
    def location(self) -> str:
        """The description of the partition in error messages, such as a file name."""

    def iter_batches(self, columns: Sequence[str], by_column: bool = False) -> BatchIterator:
        """Yield (location, batch) pairs that contain `columns`, in row order.

        With `by_column`, the caller promises to access one column at a time, in the order of `columns`.
        A batch may then load its columns lazily, and so have more rows.
        """


class PartitionWrapper:
    """Base class for a partition that transforms the batches of another. Subclasses define `base`."""

    base: Partition

    @property
    def location(self) -> str:
        return self.base.location


class PartitionGraph(NamedTuple):
    """A Dask graph, and the keys in it that evaluate to a source's partitions, in row order."""

    graph: TaskGraph
    keys: list[Any]


class GraphRunner(Protocol):
    """Computes Dask graphs, on local threads or on a cluster."""

    n_threads: int
    """The total number of threads in all processes."""

    def get_resources(self) -> Resources:
        """Return the resources of the process that has the least memory per thread."""

    def compute(self, graph: TaskGraph, keys: list[Any]) -> list[Any]:
        """Return the values of `keys`."""


class Source(ABC):
    """Tabular input that can be read repeatedly, partition by partition."""

    columns: list[str]
    location = "the data"
    """The description of the source in error messages."""
    is_process_local = False
    """Whether only this process can read it, so that its partitions cannot be sent to workers."""
    has_column_names = True
    """False for arrays and headerless CSV files, whose columns are identified by position."""
    has_stable_order = True
    """False if the rows are computed, so that their order may differ between reads."""
    excluded_by_default: Sequence[str] = ()
    """Columns that are features only on request, such as a stored pandas index."""
    categorical_columns: Sequence[str] = ()
    """Columns that the source's metadata marks as categorical, even if they are read as numbers."""

    def require_header(self) -> None:  # noqa: B027
        """Raise ValueError if the column names may be a row of data.

        Callers that look up no column by name need this check, since nothing else would reveal the problem.
        """

    def get_verbatim_name(self, name: str) -> str:
        """Return the column name under which the values of column `name` are read exactly as stored.

        It differs from `name` if the values are parsed from strings, which would merge `1E5` and `100000`.
        `build_partitions` and `get_column_types` accept both names. Prediction uses it for `keep=`, which
        copies input columns to the output.
        """
        return name

    def get_column_formats(self, columns: Sequence[str], runner: GraphRunner) -> dict[str, ColumnFormat]:
        """Return the formats of those `columns` whose Arrow type does not show how they were stored."""
        return {}

    @abstractmethod
    def build_partitions(self, columns: Sequence[str], runner: GraphRunner) -> PartitionGraph:
        """Return partitions that provide `columns`, enough to occupy the runner's threads if possible.

        The assignment of rows to partitions must not depend on `columns`.
        """

    def get_column_types(self, columns: Sequence[str], runner: GraphRunner) -> dict[str, pa.DataType]:
        """Return an Arrow type for each column that can hold all its values.

        This is never called for a frame or array in memory.
        """
        raise TypeError(f"The column types of {self.location} are unknown until it has been read.")


def parse_pandas_metadata(schema: pa.Schema) -> tuple[list[str], list[str]]:
    """Return the names of the index columns and of the unordered categorical columns that pandas recorded.

    Parquet preserves the categorical type only for strings, so other categoricals need this metadata.
    """
    metadata = schema.pandas_metadata or {}
    index_names = [name for name in schema.names if UNNAMED_INDEX_PATTERN.fullmatch(name)]
    index_names += [name for name in metadata.get("index_columns", []) if isinstance(name, str)]
    categorical_names = [
        column["field_name"]
        for column in metadata.get("columns", [])
        if column["pandas_type"] == "categorical" and not (column.get("metadata") or {}).get("ordered")
    ]
    return index_names, categorical_names


def make_positional_names(n_columns: int) -> list[str]:
    """Return the names x0, x1, ... for columns that have none."""
    return [f"x{index}" for index in range(n_columns)]


def validate_column_names(labels: Iterable[Any], location: str) -> list[str]:
    """Return `labels` as strings, or raise ValueError if two are equal."""
    names = [str(label) for label in labels]
    for name, count in Counter(names).items():
        if count > 1:
            raise ValueError(
                f"Column {name!r} appears {count} times in {location}. Rename the duplicate columns."
            )
    return names


def get_data_columns(schema: pa.Schema, location: str) -> list[str]:
    """Return the validated column names of `schema`, without those of an unnamed index."""
    names = validate_column_names(schema.names, location)
    return [name for name in names if not UNNAMED_INDEX_PATTERN.fullmatch(name)]
