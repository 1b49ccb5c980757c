"""Per-row results other than predictions: leaf indices, SHAP values, and Treelite's input matrix."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from dasktree.dataset.backends import select_backend
from dasktree.export.treelite import build_input_matrix
from dasktree.inference.batch_predictor import BatchPredictor, OutputConverter, Scorer, select_kept_columns
from dasktree.inference.partition_tasks import map_partitions
from dasktree.inference.source_prediction import predict_array
from dasktree.io.base import Partition, Source
from dasktree.io.batches import get_column
from dasktree.io.in_memory import FrameSource
from dasktree.model.column_values import ColumnValues
from dasktree.model.ensemble import Ensemble
from dasktree.utils.typing import Array


def compute_row_outputs(
    predictor: BatchPredictor,
    source: Source,
    convert: OutputConverter,
    column_names: list[str] | str,
    n_jobs: int | None,
    scorer: Scorer | None = None,
) -> Any:
    """Return `convert(model, raw outputs)` for all rows: a NumPy array, or lazy for a Dask collection.

    The raw outputs are an array whose last axis is the rows. A `scorer` computes them instead of the
    predictor's model. `column_names` labels the result for a Dask DataFrame, and one string gives a Series.
    """
    predictor = replace(predictor, scorer=scorer, build_results=partial(_to_columns, convert, column_names))
    return predict_array(predictor, source, convert, column_names, n_jobs)


def _to_columns(
    convert: OutputConverter, column_names: list[str] | str, model: Ensemble, raw_outputs: Array
) -> dict[str, Any]:
    array = convert(model, raw_outputs)
    if isinstance(column_names, str):
        return {column_names: pd.Series(array, dtype="str" if array.dtype == object else None)}
    return dict(zip(column_names, array.reshape(len(array), len(column_names)).T, strict=True))


def get_shap_column_names(model: Ensemble) -> list[str]:
    """Return a name for each input column, or with several outputs for each (column, class) pair."""
    if model.classes is None or len(model.baseline) == 1:
        return model.input_names
    return [f"{name}: {label}" for name in model.input_names for label in model.classes.tolist()]


def transpose_shap_values(model: Ensemble, values: Array) -> Array:
    """Convert (columns, outputs, rows) to (rows, columns, outputs), dropping the axis of a single output."""
    by_row = values.transpose(2, 0, 1)
    return np.ascontiguousarray(by_row if values.shape[1] > 1 else by_row[:, :, 0])


def build_shap_plot_data(predictor: BatchPredictor, source: FrameSource) -> Array:
    """Return the model's input columns as floats or strings, the only types that shap can draw and sort."""
    frame = select_kept_columns(source.frame, list(predictor.column_names.values())).infer_objects()
    columns = {}
    for name, column in frame.items():
        if pd.api.types.is_numeric_dtype(column):
            columns[name] = column.astype(float)
        else:
            columns[name] = column.astype(str).mask(column.isna(), "missing")
    return pd.DataFrame(columns).to_numpy()


def compute_treelite_matrix(predictor: BatchPredictor, source: Source, n_jobs: int | None) -> Array:
    """Return all rows of `source` as the float64 (n_rows, n_features) input of the Treelite model."""
    backend = select_backend(source, n_jobs)
    partitions = source.build_partitions(list(predictor.column_names.values()), backend)
    tasks = map_partitions(_encode_partition, predictor, partitions, backend, task_name="matrix")
    matrices = [matrix for partition_matrices in tasks.compute() for matrix in partition_matrices]
    return np.concatenate([np.empty((0, len(predictor.model.columns))), *matrices])


def _encode_partition(predictor: BatchPredictor, partition: Partition) -> list[Array]:
    """Return a Treelite input matrix for each batch of the partition."""
    matrices = []
    for _, batch in partition.iter_batches(list(predictor.column_names.values())):
        columns = {
            input_name: ColumnValues(get_column(batch, column_name), input_name)
            for input_name, column_name in predictor.column_names.items()
        }
        matrices.append(build_input_matrix(predictor.model, columns))
    return matrices
