"""Partial dependence (Friedman 2001): the mean prediction when every row is given the same feature value.

One pass counts the rows, further passes choose each feature's grid of values from a sample, and a last pass
predicts each sampled row once per grid point. Rows are sampled by their index in the entire source, so the
result does not depend on the partitioning.

A response is a value that is averaged: a class probability, a prediction or an anomaly score. A sort key is
the order-preserving int64 encoding of a value, which is the model's input.
"""

import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, pairwise, product
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from dasktree.dataset.backends import Backend
from dasktree.inference.batch_predictor import PREDICTION_COLUMN, BatchPredictor
from dasktree.inference.feature_grids import FeatureGrid, make_custom_grid, make_default_grid
from dasktree.inference.partition_tasks import map_partitions
from dasktree.io.base import Partition, PartitionGraph, PartitionWrapper, Source
from dasktree.io.batches import Batch, BatchIterator, FilteredBatch, add_columns, get_column
from dasktree.io.graph import wrap_partitions
from dasktree.model.column_types import ColumnType
from dasktree.model.column_values import ColumnValues
from dasktree.model.ensemble import Ensemble
from dasktree.model.schema import Column, require_columns
from dasktree.utils.typing import Array

_GRID_SAMPLE_ROWS = 2**16
_RowSample = Sequence[Array]
"""For each partition, the ascending indices of its sampled rows."""


def resolve_features(model: Ensemble, features: Any) -> list[Column]:
    """Return the model's columns for one feature or a pair. An array's features may be given by index."""
    columns = {column.name: column for column in model.columns}
    names = []
    for label in features if pd.api.types.is_list_like(features) else [features]:
        is_array_index = str(label) not in columns and f"x{label}" in columns
        names.append(f"x{label}" if is_array_index else str(label))
    if len(names) not in (1, 2) or len(set(names)) < len(names):
        raise ValueError(f"features must be one column, or a pair of different columns; got {features!r}.")
    require_columns(names, list(columns), "the model")
    return [columns[name] for name in names]


@dataclass(frozen=True)
class PartialDependence:
    """A model, and the source whose rows its predictions are averaged over."""

    predictor: BatchPredictor
    source: Source
    backend: Backend

    def compute_means(
        self,
        columns: Sequence[Column],
        grid_resolution: int,
        custom_values: Mapping[Any, Any],
        max_rows: int | None,
    ) -> pd.DataFrame:
        """Return the mean responses over at most `max_rows` rows, indexed by the grid points of `columns`.

        A column's grid is its entry in `custom_values`, or else up to `grid_resolution` values of the data.
        """
        model, custom_grids = self.predictor.model, dict[Column, FeatureGrid]()
        for name, values in custom_values.items():
            column = resolve_features(model, name)[0]
            if column not in columns:
                raise ValueError(f"custom_values has the key {name!r}, which is not among the features.")
            custom_grids[column] = make_custom_grid(column, values)
        row_counts = self._map_reduce(
            _count_rows, _concatenate, self.predictor.required_columns[:1], sample=None
        )
        if not row_counts.sum():
            raise ValueError(
                f"There are no rows in {self.source.location} to average over. Check the filters."
            )
        grids = [
            custom_grids.get(column) or self._choose_grid(column, row_counts, grid_resolution)
            for column in columns
        ]
        sample = _sample_rows(row_counts, max_rows)
        sums = self._map_reduce(
            partial(_sum_responses, grids), operator.add, self.predictor.required_columns, sample
        )
        indexes = [grid.index for grid in grids]
        index = indexes[0] if len(indexes) == 1 else pd.MultiIndex.from_product(indexes)
        return pd.DataFrame(sums[:, 1:] / sums[:, :1], index, _get_response_names(model))

    def _choose_grid(self, column: Column, row_counts: Array, grid_resolution: int) -> FeatureGrid:
        name = self.predictor.column_names[column.source_name]
        sample = _sample_rows(row_counts, _GRID_SAMPLE_ROWS)
        if column.type.has_categories and not column.categories:  # A model stores none for an unused column.
            categories = self._map_reduce(partial(_list_categories, name), _merge_categories, [name], sample)
            is_ordered = column.type is ColumnType.ORDINAL
            column = replace(column, categories=tuple(categories if is_ordered else sorted(categories)))
        sort_keys = self._map_reduce(partial(_read_sort_keys, column), _concatenate, [name], sample)
        return make_default_grid(column, sort_keys, grid_resolution)

    def _map_reduce[Result](
        self,
        summarize: Callable[[BatchPredictor, Iterator[Batch]], Result],
        merge: Callable[[Result, Result], Result],
        columns: list[str],
        sample: _RowSample | None,
    ) -> Result:
        """Call `summarize(predictor, batches)` on each partition's sampled rows, or on all, and merge."""
        partitions = self.source.build_partitions(columns, self.backend)
        if sample is not None:
            graph, task_keys = wrap_partitions(
                partitions, [partial(_SampledPartition, rows) for rows in sample]
            )
            sampled_keys = [task_key for task_key, rows in zip(task_keys, sample, strict=True) if len(rows)]
            partitions = PartitionGraph(graph, sampled_keys)
        function = partial(_summarize_partition, summarize, columns)
        tasks = map_partitions(function, self.predictor, partitions, self.backend, task_name="dependence")
        return tasks.reduce(merge)


def _sample_rows(row_counts: Array, max_rows: int | None) -> _RowSample | None:
    """Draw `max_rows` rows from partitions of `row_counts` rows. Return None if all rows are used."""
    if max_rows is None or row_counts.sum() <= max_rows:
        return None
    rows = np.sort(np.random.default_rng(0).choice(row_counts.sum(), max_rows, replace=False))
    return [_select_range(rows, start, stop) for start, stop in pairwise([0, *row_counts.cumsum()])]


def _select_range(sorted_rows: Array, start: int, stop: int) -> Array:
    """Return the entries of `sorted_rows` in `range(start, stop)`, relative to `start`."""
    return sorted_rows[sorted_rows.searchsorted(start) : sorted_rows.searchsorted(stop)] - start


@dataclass(frozen=True, eq=False)
class _SampledPartition(PartitionWrapper):
    """The rows of `base` that have the ascending indices `rows`."""

    rows: Array
    base: Partition

    def iter_batches(self, columns: Sequence[str], by_column: bool = False) -> BatchIterator:
        start = 0
        for location, batch in self.base.iter_batches(columns):
            is_sampled = np.zeros(len(batch), bool)
            is_sampled[_select_range(self.rows, start, start + len(batch))] = True
            start += len(batch)
            yield location, FilteredBatch(batch, pa.array(is_sampled))


def _summarize_partition(
    summarize: Callable[..., Any], columns: list[str], predictor: BatchPredictor, partition: Partition
) -> Any:
    return summarize(predictor, (batch for _, batch in partition.iter_batches(columns) if len(batch)))


def _count_rows(_: BatchPredictor, batches: Iterator[Batch]) -> Array:
    return np.array([sum(map(len, batches))])


def _read_sort_keys(column: Column, predictor: BatchPredictor, batches: Iterator[Batch]) -> Array:
    name = predictor.column_names[column.source_name]
    values_by_batch = (ColumnValues(get_column(batch, name), column.source_name) for batch in batches)
    return _concatenate(*(column.compute_keys(values).copy() for values in values_by_batch))


def _list_categories(name: str, _: BatchPredictor, batches: Iterator[Batch]) -> list[str]:
    """Return a column's distinct values as strings. Those of an ordered categorical are in its order."""
    columns = (ColumnValues(get_column(batch, name), name) for batch in batches)
    return _merge_categories(
        *(values.category_order or values.categorical.strings.drop_null().to_pylist() for values in columns)
    )


def _merge_categories(*parts: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(chain.from_iterable(parts)))


def _concatenate(*parts: Array) -> Array:
    return np.concatenate([np.empty(0, np.int64), *parts])


def _sum_responses(
    grids: Sequence[FeatureGrid], predictor: BatchPredictor, batches: Iterator[Batch]
) -> Array:
    """Return an array with one row per grid point: the row count, followed by the sum of each response."""
    model, grid_sizes = predictor.model, [len(grid.values) for grid in grids]
    # The grid of a time part, such as the hour, is applied last so that it overrides that of its timestamp.
    axes = sorted(range(len(grids)), key=lambda axis: grids[axis].column.time_part is not None)
    overrides = [
        (feature, axis, grid_keys)
        for axis in axes
        for feature, column in enumerate(model.used_columns)
        if (grid_keys := grids[axis].compute_keys(column)) is not None
    ]
    sums = np.zeros((math.prod(grid_sizes), 1 + len(_get_response_names(model))))
    for batch in batches:
        n_rows = len(batch)
        sort_keys, offsets = predictor.compute_keys(batch), predictor.compute_offsets(batch)
        for point_sums, point in zip(sums, product(*map(range, grid_sizes)), strict=True):
            for feature, axis, grid_keys in overrides:
                sort_keys[feature] = grid_keys[point[axis]]
            if offset_inputs := _make_offset_inputs(predictor, grids, point, n_rows):
                offsets = predictor.compute_offsets(add_columns(batch, offset_inputs))
            responses = _compute_responses(predictor, model.predict_raw(sort_keys, n_rows, offsets))
            point_sums[0] += n_rows
            point_sums[1:] += responses.sum(axis=0)
    return sums


def _make_offset_inputs(
    predictor: BatchPredictor, grids: Sequence[FeatureGrid], point: Sequence[int], n_rows: int
) -> dict[str, pa.Array]:
    """Return constant columns for the grid point's features that the offset expression reads."""
    inputs = {}
    for grid, index in zip(grids, point, strict=True):
        name = predictor.column_names.get(grid.column.name)
        if name is not None and predictor.offset and name in predictor.offset.columns:
            inputs[name] = pa.repeat(grid.values[index], n_rows)
    return inputs


def _get_response_names(model: Ensemble) -> list[str]:
    return model.probability_names or ["score" if model.is_isolation_forest else PREDICTION_COLUMN]


def _compute_responses(predictor: BatchPredictor, raw_outputs: Array) -> Array:
    """Return the probabilities, anomaly scores or predictions, of shape (n_rows, n_responses)."""
    model = predictor.model
    if model.classes is not None:
        return model.to_probabilities(raw_outputs)
    if model.is_isolation_forest:
        return predictor.build_results(model, raw_outputs)["score"][:, None]
    return model.to_predictions(raw_outputs)[:, None]
