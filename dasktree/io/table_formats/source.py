"""The source for one snapshot of a Delta Lake or Iceberg table.

A data file is live if the snapshot includes it. The directory may also have removed and uncommitted files.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from dasktree.io.base import UNNAMED_INDEX_PATTERN, GraphRunner
from dasktree.io.files.listing import NoFilesError
from dasktree.io.files.path_patterns import PathPattern
from dasktree.io.files.source import FileOptions, FileReader, TableVersion
from dasktree.io.files.table_detection import TableRoot
from dasktree.io.filters import PushdownPredicate
from dasktree.io.parquet.source import ParquetSource
from dasktree.io.table_formats.reader import ColumnMapping, DataFile, SnapshotReader
from dasktree.utils.typing import Array
from dasktree.utils.urls import redact_secrets


@dataclass(frozen=True)
class TableSnapshot:
    """The schema and the live files of one version of a table, in a format-independent form."""

    filesystem: Any
    root: TableRoot
    version: TableVersion
    schema: pa.Schema
    column_mapping: ColumnMapping
    files: Sequence[DataFile]
    """The live files, in an order that depends only on the snapshot."""
    get_bounds: Callable[[str], Sequence[pa.Array]] | None = None
    """Returns the lower bounds and the upper bounds of a column in `files`, with nulls where unknown."""

    def __str__(self) -> str:
        return f"version {self.version.version} of {self.root}"


class SnapshotSource(ParquetSource):
    """Reads the live files of a snapshot. It keeps their list, so later commits do not affect it."""

    def __init__(
        self, snapshot: TableSnapshot, patterns: Sequence[PathPattern], options: FileOptions
    ) -> None:
        """If there are `patterns`, only the live files that match one are read."""
        # The log replaces the listing and the footers, so `FileSource.__init__` is not called.
        self._snapshot, self._filesystem, self._options = snapshot, snapshot.filesystem, options
        self.location, self.table_version = str(snapshot.root), snapshot.version
        self.columns = [name for name in snapshot.schema.names if not UNNAMED_INDEX_PATTERN.fullmatch(name)]
        files = snapshot.files
        if not files:
            raise NoFilesError(f"There are no rows in {snapshot}.")
        # Iceberg's partitioning can change, so a column may be a partition column in only some files.
        self._partition_types = {
            name: snapshot.schema.field(name).type
            for name in files[0].partition_values
            if all(name in file.partition_values for file in files)
        }
        self._verbatim_partition_types = {}
        matches_patterns = self._match_patterns(patterns)
        indices = np.flatnonzero(matches_patterns & self._match_condition()).tolist()
        # A source needs a partition even if the filter excludes every file.
        self._fragments = [files[index] for index in indices or [int(matches_patterns.argmax())]]

    def _match_patterns(self, patterns: Sequence[PathPattern]) -> Array:
        """Return a mask of the live files that match any of `patterns`."""
        root, paths = self._snapshot.root, [file.path for file in self._snapshot.files]
        table_aliases = {root.path, root.log_directory, f"{root.path}/data"}
        if not patterns or any(str(pattern) in table_aliases for pattern in patterns):
            return np.ones(len(paths), bool)
        is_selected = np.zeros(len(paths), bool)
        index_by_path = {path: index for index, path in enumerate(paths)}
        for pattern in patterns:
            if str(pattern) in index_by_path:
                is_selected[index_by_path[str(pattern)]] = True
            elif (matches := np.array([pattern.matches(path) for path in paths])).any():
                is_selected |= matches
            else:
                raise NoFilesError(
                    f"{redact_secrets(pattern)} matches no live file of {self._snapshot}. Pass the table's "
                    "root directory, with filters= to select rows or version= for an earlier snapshot."
                )
        return is_selected

    def _match_condition(self) -> Array:
        """Return a mask of the live files whose partition values and bounds may satisfy the filter."""
        files, get_bounds = self._snapshot.files, self._snapshot.get_bounds
        if not (condition := self._options.condition):
            return np.ones(len(files), bool)
        predicate = PushdownPredicate(condition, self._partition_types)
        constants = {
            name: pa.array([file.partition_values[name] for file in files], arrow_type)
            for name, arrow_type in self._partition_types.items()
        }
        range_columns = predicate.range_columns & set(self.columns)
        ranges = {name: get_bounds(name) for name in range_columns} if get_bounds else {}
        return predicate.may_match(len(files), constants, ranges)

    def get_column_types(self, columns: Sequence[str], runner: GraphRunner) -> dict[str, pa.DataType]:
        return {name: self._snapshot.schema.field(name).type for name in columns}

    def _create_reader(self, n_columns: int, runner: GraphRunner) -> FileReader:
        snapshot, parquet_reader = self._snapshot, self._create_parquet_reader(n_columns, runner)
        extra_name = snapshot.root.format.name.lower()
        return SnapshotReader(parquet_reader, snapshot.schema, snapshot.column_mapping, extra_name)
