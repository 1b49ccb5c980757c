"""The format-independent part of file sources: options, schema discovery and grouping into partitions.

A format subclasses `FileSource`, which runs on the client, and implements `FileReader`, which is pickled
and runs in tasks. Partition columns, whose values come from paths, are handled here for all formats.
They follow Hive's `name=value` convention, and are unrelated to a `FilePartition`, which one task reads.
"""

from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import pyarrow as pa

from dasktree.io.base import COALESCE_THRESHOLD, VERBATIM_PREFIX, GraphRunner, PartitionGraph, Source
from dasktree.io.batches import Batch, BatchIterator, add_columns, coalesce_batches
from dasktree.io.expressions import Expression
from dasktree.io.files.listing import FileFragment, FileListing
from dasktree.io.files.revisions import ListedFiles
from dasktree.io.graph import make_partition_graph
from dasktree.model.column_types import ColumnType
from dasktree.model.schema import Column, require_columns

MAX_PARTITION_BYTES = 2**27
_MIN_PARTITION_BYTES = 2**20
_TARGET_PARTITIONS_PER_THREAD = 4


class TableVersion(NamedTuple):
    """Identifies a snapshot of a Delta Lake or Iceberg table, so that it can be opened again."""

    version: int
    """The Delta Lake version or the Iceberg snapshot id."""
    schema_id: int | None = None
    """Iceberg's schema id, since its schema can change without a new snapshot."""


@dataclass(frozen=True)
class FileOptions:
    """The options for opening a source."""

    storage_options: dict[str, Any] | None = field(default=None, repr=False)
    csv_options: Mapping[str, Any] | None = None
    condition: Expression | None = None
    """The row filter. File sources use it only to skip files and row groups; the caller filters the rows."""
    column_types: Mapping[str, ColumnType] = field(default_factory=dict)
    """The known types of some columns, for CSV fields and partition values, which are untyped."""
    version: int | None = None
    """The Delta Lake version or Iceberg snapshot id. None selects the latest."""
    uses_all_columns: bool = False
    """Whether all columns will be used, in which case a column that only some files have is an error."""
    model_columns: Mapping[str, Column] = field(default_factory=dict, repr=False)
    """The fitted model's columns and target by source name, which determine how CSV fields are parsed."""
    resumed_version: TableVersion | None = None
    """The snapshot that a checkpoint was trained on. It is ignored if `version` selects another one."""

    @property
    def table_version(self) -> TableVersion | None:
        """The snapshot to read, or None for the latest."""
        if self.version is None or (self.resumed_version and self.resumed_version.version == self.version):
            return self.resumed_version
        return TableVersion(int(self.version))

    @property
    def string_columns(self) -> set[str]:
        """The columns whose values must not be parsed as numbers or dates."""
        string_types = (ColumnType.STRING, ColumnType.ORDINAL)
        return {name for name, column_type in self.column_types.items() if column_type in string_types}


@dataclass(frozen=True)
class ExpectedColumns:
    """The columns that each file must have, and those that it may have."""

    required: Sequence[str]
    """The columns to read."""
    allowed: Collection[str] | None
    """None allows any further column."""

    def validate(self, names: Sequence[str], fragment: FileFragment) -> None:
        """Raise ValueError if a file's column `names` lack a required column or have an unexpected one."""
        require_columns(self.required, names, fragment.location)
        for name in names:
            if self.allowed is not None and name not in self.allowed:
                raise ValueError(
                    f"Column {name!r} is in {fragment.location} but not in the first file. All files must "
                    "have the same columns, unless Dataset(..., columns=[...]) selects the features."
                )


class FileReader(Protocol):
    """Reads the files of one format."""

    def read_batches(
        self, fragments: Sequence[FileFragment], expected: ExpectedColumns, by_column: bool
    ) -> Iterator[tuple[FileFragment, Batch]]:
        """Yield batches of the required columns. They have the right length even if none is required.

        `by_column` allows lazily loaded columns, as in `Partition.iter_batches`.
        """


@dataclass(frozen=True, eq=False)
class FilePartition:
    """Consecutive file fragments that one task reads."""

    reader: FileReader = field(repr=False)
    fragments: Sequence[FileFragment]
    partition_column_names: Collection[str]
    """The columns whose values come from `FileFragment.partition_values`, and not from the reader."""
    allowed_columns: Collection[str] | None = field(repr=False)
    filesystem: Any = field(repr=False)

    @property
    def listed_files(self) -> ListedFiles:
        """The files' sizes and modification times, with which `verify_revisions` detects a rewrite."""
        revisions = {fragment.path: fragment.revision for fragment in self.fragments if fragment.revision}
        return ListedFiles(self.filesystem, revisions)

    @property
    def location(self) -> str:
        first, last = self.fragments[0].location, self.fragments[-1].location
        return first if first == last else f"the files from {first} to {last}"

    def iter_batches(self, columns: Sequence[str], by_column: bool = False) -> BatchIterator:
        batches = self._iter_file_batches(columns, by_column)
        return (
            coalesce_batches(batches, len(columns)) if len(self.fragments) > COALESCE_THRESHOLD else batches
        )

    def _iter_file_batches(self, columns: Sequence[str], by_column: bool) -> BatchIterator:
        partition_names = [name for name in columns if name in self.partition_column_names]
        stored_names = [name for name in columns if name not in self.partition_column_names]
        unprefixed_names = [name.removeprefix(VERBATIM_PREFIX) for name in partition_names]
        expected = ExpectedColumns(stored_names, self.allowed_columns)
        for fragment, batch in self.reader.read_batches(self.fragments, expected, by_column):
            values = fragment.partition_values
            require_columns(unprefixed_names, list(values), f"the directories of {fragment.location}")
            constants = {name: repeat_value(values[name], len(batch)) for name in partition_names}
            yield fragment.location, add_columns(batch, constants)


def repeat_value(value: pa.Scalar, length: int) -> pa.Array:
    """Return a constant array. A string is dictionary-encoded, so that it is stored and hashed once."""
    if value.type != pa.string() or not value.is_valid:
        return pa.repeat(value, length)
    return pa.DictionaryArray.from_arrays(pa.repeat(pa.scalar(0, pa.int32()), length), pa.repeat(value, 1))


class FileSource(Source):
    """Base class for sources that read files.

    Its columns are those of the first and the last non-empty file, followed by the partition columns.
    """

    urls: Sequence[str] = ()
    """The paths, directories and globs that the user passed."""
    table_version: TableVersion | None = None
    """The snapshot that is read, if the files belong to a Delta Lake or Iceberg table."""

    def __init__(self, listing: FileListing, options: FileOptions) -> None:
        self._filesystem, self._options, self.location = listing.filesystem, options, listing.location
        self._fragments = listing.select_fragments(options.condition)
        stored_names = self._discover_stored_columns()
        if listing.partition_columns.keys() & stored_names:
            # A stored column takes precedence, so the partition column of that name must not skip files.
            self._fragments = listing.select_fragments(options.condition, stored_names)
        self._partition_types = {
            name: values.type
            for name, values in listing.partition_columns.items()
            if name not in stored_names
        }
        # A verbatim column has the values as written in the paths, such as "01" for the month 1.
        self._verbatim_partition_types = {
            VERBATIM_PREFIX + name: listing.verbatim_partition_columns[VERBATIM_PREFIX + name].type
            for name in self._partition_types
        }
        self.columns = list(dict.fromkeys([*stored_names, *self._partition_types]))
        constant_names = [name for name in listing.root_partition_names if name not in stored_names]
        self.excluded_by_default = [*self.excluded_by_default, *constant_names]

    def _discover_stored_columns(self) -> list[str]:
        """Return the columns of the first and the last non-empty file, or of the first if all are empty."""
        for first_index, fragment in enumerate(self._fragments):
            if first_names := self._read_column_names(fragment):
                later_names = map(self._read_column_names, reversed(self._fragments[first_index + 1 :]))
                return [*first_names, *next(filter(None, later_names), [])]
        return self._read_column_names(self._fragments[0], even_if_empty=True)

    @abstractmethod
    def _read_column_names(self, fragment: FileFragment, even_if_empty: bool = False) -> list[str]:
        """Return a file's column names. A file without rows has none, unless `even_if_empty` is set."""

    @abstractmethod
    def _read_file_schemas(self, columns: Sequence[str], runner: GraphRunner) -> list[pa.Schema]:
        """Return schemas whose unification gives the types of the stored `columns`."""

    def get_verbatim_name(self, name: str) -> str:
        return VERBATIM_PREFIX + name if VERBATIM_PREFIX + name in self._verbatim_partition_types else name

    def get_column_types(self, columns: Sequence[str], runner: GraphRunner) -> dict[str, pa.DataType]:
        partition_types = self._partition_types | self._verbatim_partition_types
        stored_names = [name for name in columns if name not in partition_types]
        try:
            schemas = [
                pa.schema([]),
                *(self._read_file_schemas(stored_names, runner) if stored_names else []),
            ]
            unified = pa.unify_schemas(schemas, promote_options="permissive")
        except pa.ArrowException as error:
            raise TypeError(f"The files of {self.location} disagree on a column's type. {error}") from None
        types = dict(zip(unified.names, unified.types, strict=True)) | partition_types
        return {name: types.get(name, pa.null()) for name in columns}

    def _get_target_partition_bytes(self, runner: GraphRunner) -> int:
        total_bytes = sum(fragment.size for fragment in self._fragments)
        target_bytes = total_bytes // (_TARGET_PARTITIONS_PER_THREAD * runner.n_threads)
        return min(max(target_bytes, _MIN_PARTITION_BYTES), MAX_PARTITION_BYTES)

    def _group_into_partitions(
        self,
        sized_fragments: Sequence[tuple[FileFragment, int]],
        target_bytes: int,
        create_reader: Callable[[Sequence[FileFragment]], FileReader],
    ) -> PartitionGraph:
        """Group consecutive (fragment, size in bytes) pairs into partitions of about `target_bytes`."""
        allowed_columns = frozenset(self.columns) if self._options.uses_all_columns else None
        partition_names = frozenset(self._partition_types | self._verbatim_partition_types)
        partitions = []
        for indices in group_by_size([size for _, size in sized_fragments], target_bytes):
            fragments = [sized_fragments[index][0] for index in indices]
            reader = create_reader(fragments)
            partitions.append(
                FilePartition(reader, fragments, partition_names, allowed_columns, self._filesystem)
            )
        return make_partition_graph("files", partitions)


def group_by_size(sizes: Sequence[int], target_size: int) -> Iterator[tuple[int, ...]]:
    """Yield groups of consecutive indices whose `sizes` add up to about `target_size`."""
    start = total = 0
    for index, size in enumerate(sizes):
        if index > start and total + size / 2 > target_size:
            yield tuple(range(start, index))
            start, total = index, 0
        total += size
    if sizes:
        yield tuple(range(start, len(sizes)))
