"""Reads Parquet fragments: validates their columns, skips row groups by statistics, and yields batches.

A fragment is a file, some of its row groups, or part of one. A `footer` is a `pq.ParquetFile`, with a file's
metadata.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from dasktree.io.batches import Batch, get_max_batch_rows
from dasktree.io.files.listing import FileFragment
from dasktree.io.files.source import ExpectedColumns, group_by_size
from dasktree.io.files.storage import prefetch_files, wrap_read_errors
from dasktree.io.filters import PushdownPredicate
from dasktree.io.parquet.row_groups import AS_PARQUET, READER_OPTIONS, ColumnSelection, RowGroupReader


@dataclass(frozen=True, eq=False)
class ParquetReader:
    """The `FileReader` for Parquet files."""

    filesystem: Any = field(repr=False)
    predicate: PushdownPredicate | None
    """Selects the row groups to read. The caller must still filter their rows."""
    max_decoder_bytes: float = math.inf
    """The memory limit for the pages of all columns that are streamed together."""

    def read_batches(
        self, fragments: Sequence[FileFragment], expected: ExpectedColumns, by_column: bool
    ) -> Iterator[tuple[FileFragment, Batch]]:
        selection = None
        files = [(fragment.path, fragment.size) for fragment in fragments]
        with closing(prefetch_files(self.filesystem, files)) as openers:
            for fragment, opener in zip(fragments, openers, strict=True):
                with wrap_read_errors(fragment.path, AS_PARQUET), opener() as file:
                    footer = pq.ParquetFile(file, pre_buffer=False, **READER_OPTIONS)
                    if footer.metadata.num_rows:
                        # Reuse the selection while the schema is the same, since it costs time per column.
                        if selection is None or not selection.matches_schema(footer):
                            selection = ColumnSelection(footer, fragment, expected)
                        for batch in self._iter_batches(file, footer, fragment, selection, by_column):
                            yield fragment, batch

    def read_open_file(
        self,
        file: Any,
        footer: pq.ParquetFile,
        fragment: FileFragment,
        expected: ExpectedColumns,
        by_column: bool,
    ) -> Iterator[Batch]:
        """Return the batches of a fragment whose file and footer the caller has opened."""
        return self._iter_batches(
            file, footer, fragment, ColumnSelection(footer, fragment, expected), by_column
        )

    def _iter_batches(
        self,
        file: Any,
        footer: pq.ParquetFile,
        fragment: FileFragment,
        selection: ColumnSelection,
        by_column: bool,
    ) -> Iterator[Batch]:
        row_groups = list(self._select_row_groups(footer.metadata, fragment, selection).items())
        # Read small consecutive row groups together, up to the largest batch size.
        for indices in group_by_size([group.num_rows for _, group in row_groups], get_max_batch_rows(1)):
            groups = dict(row_groups[index] for index in indices)
            reader = RowGroupReader(file, footer, selection, groups, fragment.row_range)
            yield from reader.iter_batches(fragment.path, by_column, self.max_decoder_bytes)

    def _select_row_groups(
        self, metadata: pq.FileMetaData, fragment: FileFragment, selection: ColumnSelection
    ) -> dict[int, pq.RowGroupMetaData]:
        """Return the fragment's non-empty row groups that may satisfy the predicate, by index."""
        indices = fragment.row_groups or range(metadata.num_row_groups)
        groups = {index: metadata.row_group(index) for index in indices}
        groups = {index: group for index, group in groups.items() if group.num_rows}
        if not (self.predicate and self.predicate.range_columns and groups):
            return groups
        constants = {name: pa.repeat(value, len(groups)) for name, value in fragment.partition_values.items()}
        ranges = {
            name: selection.get_value_ranges(name, list(groups.values()))
            for name in self.predicate.range_columns
        }
        may_match = self.predicate.may_match(len(groups), constants, ranges)
        return {
            index: groups[index] for index, is_selected in zip(groups, may_match, strict=True) if is_selected
        }
