"""Opening the data that is passed to a fitted estimator, and matching its columns to the model's."""

from typing import Any

from dasktree.dataset.dataset import Dataset, get_binned_data
from dasktree.dataset.inputs import (
    LabeledSource,
    ReadOptions,
    get_model_columns,
    make_file_options,
    match_columns,
    open_data,
    open_labeled_source,
    require_target,
    to_column_name,
)
from dasktree.inference.batch_predictor import BatchPredictor, ResultBuilder
from dasktree.io.base import NO_TARGET, Source
from dasktree.io.conformed_source import ConformedSource
from dasktree.io.dask_collections import is_dask_frame
from dasktree.io.derived_sources import resolve_expression
from dasktree.io.factory import get_urls
from dasktree.model.ensemble import Ensemble
from dasktree.model.schema import require_columns


def open_prediction_source(model: Ensemble, data: Any, options: ReadOptions) -> Source:
    """Open `data` for prediction. Files are parsed with the column types that the model was trained on."""
    if isinstance(data, Dataset):
        _reject_dataset_arguments(**options._asdict())
        return get_binned_data(data).source
    model_columns = get_model_columns(model) if get_urls(data) or is_dask_frame(data) else None
    return open_data(data, make_file_options(*options, model_columns))


def open_evaluation_source(
    model: Ensemble, data: Any, target: Any, sample_weight: Any, options: ReadOptions
) -> LabeledSource:
    """Open `data` with its targets, which are converted to the type of the model's target."""
    if isinstance(data, Dataset):
        check_dataset_arguments(data, target, sample_weight, **options._asdict())
        binned = get_binned_data(data)
        labeled_source = LabeledSource(binned.source, binned.roles.target, binned.roles.weight)
        columns = get_model_columns(model, labeled_source.target)
    else:
        target = to_column_name(require_target(model.target if target is None else target), data)
        columns = get_model_columns(model, target)
        labeled_source = open_labeled_source(
            data, target, sample_weight, make_file_options(*options, columns)
        )
    source = ConformedSource(labeled_source.source, {labeled_source.target: columns[labeled_source.target]})
    return labeled_source._replace(source=source)


def build_predictor(
    model: Ensemble,
    data: Any,
    source: Source,
    *,
    has_feature_names: bool,
    estimator_name: str,
    build_results: ResultBuilder,
) -> BatchPredictor:
    """Return a predictor that reads each of the model's inputs, and its offset, from `source`.

    `data` is the user's argument, from which `source` was opened. `has_feature_names` says whether the
    training data had column names. `estimator_name` is for error messages.
    """
    input_names = model.input_names
    if isinstance(data, Dataset) and not has_feature_names and set(input_names) <= set(source.columns):
        # The model and a Dataset of an array both name columns x0, x1, ..., but the Dataset may have more.
        matched_names = input_names
    else:
        matched_names = match_columns(input_names, has_feature_names, source, estimator_name)
    offset = None
    if model.offset:
        if model.fit_metadata.offset_is_column:
            # Otherwise a missing column with a name such as "a-b" would be evaluated as an expression.
            require_columns([model.offset], source.columns, source.location)
        offset = resolve_expression(model.offset, source)
    return BatchPredictor(model, dict(zip(input_names, matched_names, strict=True)), offset, build_results)


def check_dataset_arguments(dataset: Dataset, target: Any, sample_weight: Any, **options: Any) -> None:
    """Raise ValueError if `dataset` has no target, or if an argument would override one of its settings."""
    dataset_target = get_binned_data(dataset).roles.target
    require_target(None if dataset_target == NO_TARGET else dataset_target)
    is_same_target = isinstance(target, str) and target == dataset_target
    _reject_dataset_arguments(target=None if is_same_target else target, weight=sample_weight, **options)


def _reject_dataset_arguments(**arguments: Any) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise ValueError(
                f"Cannot pass {name} together with a Dataset, which has its own target, weights and read "
                f"options. Pass {name} to Dataset(...) instead."
            )
