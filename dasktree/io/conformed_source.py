"""A source whose columns are converted to the representation that a fitted model had in training."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import pyarrow as pa

from dasktree.io.base import GraphRunner, Partition, PartitionGraph, PartitionWrapper, Source
from dasktree.io.batches import Batch, BatchIterator, get_column
from dasktree.io.derived_sources import DerivedSource
from dasktree.io.graph import wrap_partitions
from dasktree.model.column_format import ColumnFormat
from dasktree.model.column_values import ColumnValues
from dasktree.model.schema import Column


class ConformedSource(DerivedSource):
    """Applies a fitted model's conversions, such as date parsing and float32 rounding, to `base`.

    It is needed where rows are scanned and binned again, or where targets are read. Prediction does not need
    it, since `Column.compute_keys` applies the same conversions.
    """

    def __init__(self, base: Source, model_columns: Mapping[str, Column]) -> None:
        """`model_columns` has the model's columns by their names in `base`. Other columns are unchanged."""
        super().__init__(base)
        self._model_columns = model_columns

    def get_column_formats(self, columns: Sequence[str], runner: GraphRunner) -> dict[str, ColumnFormat]:
        formats = super().get_column_formats(columns, runner)
        return formats | {
            name: self._model_columns[name].format for name in columns if name in self._model_columns
        }

    def build_partitions(self, columns: Sequence[str], runner: GraphRunner) -> PartitionGraph:
        partitions = self.base.build_partitions(columns, runner)
        wrap = partial(_ConformedPartition, self._model_columns)
        return wrap_partitions(partitions, [wrap] * len(partitions.keys))


@dataclass(frozen=True, eq=False)
class _ConformedPartition(PartitionWrapper):
    model_columns: Mapping[str, Column] = field(repr=False)
    base: Partition

    def iter_batches(self, columns: Sequence[str], by_column: bool = False) -> BatchIterator:
        for location, batch in self.base.iter_batches(columns, by_column):
            yield location, _ConformedBatch(batch, self.model_columns)


@dataclass(frozen=True, eq=False)
class _ConformedBatch:
    """Converts each column on access, since `base` may hold only a few columns in memory at a time."""

    base: Batch
    model_columns: Mapping[str, Column]

    def __getitem__(self, name: str) -> pa.Array | pa.ChunkedArray:
        if name not in self.model_columns:
            return self.base[name]
        return self.model_columns[name].convert_values(ColumnValues(get_column(self.base, name), name)).array

    def __len__(self) -> int:
        return len(self.base)
