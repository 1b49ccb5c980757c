"""Sources that wrap another source, to filter its rows or to add columns computed by SQL expressions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import pyarrow as pa

from dasktree.io.base import GraphRunner, Partition, PartitionGraph, PartitionWrapper, Source
from dasktree.io.batches import BatchIterator, FilteredBatch, add_columns, get_column
from dasktree.io.expressions import Expression, collect_input_columns
from dasktree.io.files.source import FileSource, TableVersion
from dasktree.io.graph import wrap_partitions
from dasktree.model.column_format import ColumnFormat
from dasktree.model.schema import format_missing_column_error


class DerivedSource(Source):
    """Base class for a source that transforms the partitions of `base`, and inherits its properties."""

    def __init__(self, base: Source) -> None:
        self.base = base
        self.columns = base.columns
        self.location = base.location
        self.is_process_local = base.is_process_local
        self.has_column_names = base.has_column_names
        self.has_stable_order = base.has_stable_order
        self.excluded_by_default = base.excluded_by_default
        self.categorical_columns = base.categorical_columns

    def get_column_types(self, columns: Sequence[str], runner: GraphRunner) -> dict[str, pa.DataType]:
        return self.base.get_column_types(columns, runner)

    def get_verbatim_name(self, name: str) -> str:
        return self.base.get_verbatim_name(name)

    def get_column_formats(self, columns: Sequence[str], runner: GraphRunner) -> dict[str, ColumnFormat]:
        stored = set(self.base.columns)
        return self.base.get_column_formats([name for name in columns if name in stored], runner)


def get_root_source(source: Source) -> Source:
    """Return the innermost source, which reads the user's data."""
    while isinstance(source, DerivedSource):
        source = source.base
    return source


def get_table_version(source: Source) -> TableVersion | None:
    """Return the snapshot that `source` reads, if it is a Delta Lake or Iceberg table or derives from one."""
    root = get_root_source(source)
    return root.table_version if isinstance(root, FileSource) else None


class ExpressionSource(DerivedSource):
    """The rows of `base` that satisfy `condition`, with a computed column for each of `expressions`.

    A computed column is requested by its expression's SQL text, and is not listed in `columns`.
    """

    def __init__(
        self, base: Source, condition: Expression | None, expressions: Sequence[Expression] = ()
    ) -> None:
        super().__init__(base)
        if condition:
            condition.require_inputs(base.columns, f"{base.location}, which the filter needs")
        self.condition = condition
        self._expressions = {expression.text: expression for expression in expressions}

    def build_partitions(self, columns: Sequence[str], runner: GraphRunner) -> PartitionGraph:
        requested = {name: self._expressions[name] for name in columns if name in self._expressions}
        partitions = self.base.build_partitions(_get_base_columns(columns, self.condition, requested), runner)
        wrap = partial(_ExpressionPartition, self.condition, requested)
        return wrap_partitions(partitions, [wrap] * len(partitions.keys))


def _get_base_columns(
    columns: Sequence[str], condition: Expression | None, expressions: Mapping[str, Expression]
) -> list[str]:
    """Return the stored columns that must be read: the expressions' inputs first, then the others."""
    stored = [name for name in columns if name not in expressions]
    return list(dict.fromkeys([*collect_input_columns([condition, *expressions.values()]), *stored]))


@dataclass(frozen=True, eq=False)
class _ExpressionPartition(PartitionWrapper):
    """Filters each batch of `base` by `condition`, and then evaluates `expressions` on the remaining rows."""

    condition: Expression | None
    expressions: Mapping[str, Expression]
    base: Partition

    def iter_batches(self, columns: Sequence[str], by_column: bool = False) -> BatchIterator:
        input_names = collect_input_columns([self.condition, *self.expressions.values()])
        base_columns = _get_base_columns(columns, self.condition, self.expressions)
        for location, batch in self.base.iter_batches(base_columns, by_column):
            inputs = {name: get_column(batch, name) for name in input_names}
            if self.condition:
                mask = self.condition.evaluate_mask(inputs, location)
                if mask.true_count < len(mask):
                    batch = FilteredBatch(batch, mask)
                    inputs = {name: values.filter(mask) for name, values in inputs.items()}
            if len(batch):
                computed = {
                    name: expression.evaluate(inputs, location)
                    for name, expression in self.expressions.items()
                }
                yield location, add_columns(batch, inputs | computed)


def resolve_expression(text: str, source: Source) -> Expression | None:
    """Parse `text` as an SQL expression on the columns of `source`. Return None if it is a column name."""
    if text in source.columns:
        return None
    missing_column_message = format_missing_column_error(text, source.columns, source.location)
    try:
        expression = Expression.from_sql(text)
        if expression.columns != (text,):
            expression.require_inputs(source.columns, "it")
            return expression
    except ValueError as error:
        # A string of only words is probably a misspelled name, and the SQL error would mislead.
        if not text.replace(" ", "").replace("_", "").isalnum():
            raise ValueError(f"{missing_column_message} Nor is it a valid SQL expression: {error}") from None
    raise ValueError(missing_column_message)
