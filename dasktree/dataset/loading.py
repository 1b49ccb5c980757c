"""Opens, scans and bins a user's data, for the `Dataset` constructor and for a `fit` on raw data."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np

from dasktree.data.metadata import MAX_BINS
from dasktree.data.training_rows import ColumnRoles
from dasktree.dataset.binned_data import BinnedData
from dasktree.dataset.binned_source import BinnedSource
from dasktree.dataset.inputs import (
    ColumnNames,
    LabeledSource,
    StorageOptions,
    assign_column_roles,
    get_model_columns,
    make_file_options,
    open_labeled_source,
    order_features_for_model,
    require_explicit_logarithm,
    resolve_column_names,
    to_column_name,
    to_name_list,
)
from dasktree.io.conformed_source import ConformedSource
from dasktree.io.derived_sources import get_table_version
from dasktree.io.files.source import FileOptions, TableVersion
from dasktree.io.filters import Filters
from dasktree.model.column_types import ColumnType
from dasktree.model.ensemble import Ensemble
from dasktree.model.schema import Column, get_source_names


@dataclass(frozen=True, kw_only=True)
class DatasetOptions:
    """The keyword arguments of `Dataset`, which documents them."""

    columns: ColumnNames = None
    drop: ColumnNames = None
    categorical: ColumnNames = None
    weight: Any = None
    offset: str | None = None
    filters: Filters = None
    time_parts: ColumnNames | bool = False
    max_bins: int | None = None
    storage_options: StorageOptions = None
    csv_options: Mapping[str, Any] | None = None
    version: int | None = None
    n_jobs: int | None = None


@dataclass(frozen=True, kw_only=True)
class FitRequirements:
    """What one fit requires of its data. Knowing it before the scan avoids binning the data twice."""

    start_model: Ensemble | None = None
    """The model of a warm start or of a checkpoint. The bins are aligned with its splits."""
    is_warm_start: bool = False
    """False if `start_model` comes only from the fit's own checkpoint."""
    needs_classes: bool = False
    """Whether to fail as soon as the scan shows that the target cannot be treated as classes."""
    needs_raw_values: bool = False
    """Whether the learner reads raw feature values in addition to bins."""
    resumed_version: TableVersion | None = None
    """The Delta Lake or Iceberg snapshot that the checkpoint was written for."""

    @property
    def warm_start_model(self) -> Ensemble | None:
        """The model that determines the features and their types, if any.

        It is None for a fit that only resumes a checkpoint, which must read the data as its first run did.
        """
        return self.start_model if self.is_warm_start else None


def load_binned_data(
    data: Any, target: Any, options: DatasetOptions, requirements: FitRequirements | None = None
) -> BinnedData:
    """Read `data` twice, to compute bin edges and then to bin it. The caller must close the result."""
    requirements = requirements or FitRequirements()
    max_bins = options.max_bins
    if max_bins is not None and not (isinstance(max_bins, Integral) and 2 <= max_bins <= MAX_BINS):
        raise ValueError(f"max_bins must be an integer from 2 to {MAX_BINS}; got {max_bins!r}.")
    options = replace(options, categorical=to_name_list(options.categorical))  # It may be an iterator.
    target = to_column_name(target, data)
    warm_start_model = requirements.warm_start_model
    model_columns = get_model_columns(warm_start_model, target) if warm_start_model else {}

    file_options = _build_file_options(options, requirements, model_columns)
    labeled_source = open_labeled_source(data, target, options.weight, file_options, options.offset)
    _check_expressions(labeled_source, file_options, requirements.start_model)
    if warm_start_model:
        labeled_source = labeled_source._replace(source=ConformedSource(labeled_source.source, model_columns))
    source, roles = labeled_source.source, _assign_roles(labeled_source, options, requirements)
    binned_source = BinnedSource.from_source(
        source, roles, max_bins, options.n_jobs, requirements.start_model, requirements.needs_raw_values
    )

    load_table_version = None
    if get_table_version(source) and options.version is None:
        load_table_version = partial(_load_table_version, data, target, options, requirements)
    return BinnedData(
        binned_source,
        base_source=source,
        base_metadata=binned_source.metadata,
        roles=roles,
        file_options=file_options,
        max_bins=max_bins,
        offset_is_column=options.offset not in labeled_source.expressions,
        has_explicit_columns=options.columns is not None,
        load_table_version=load_table_version,
        features=np.arange(len(binned_source.metadata.columns)),
    )


def _load_table_version(
    data: Any, target: Any, options: DatasetOptions, requirements: FitRequirements, version: TableVersion
) -> BinnedData:
    return load_binned_data(data, target, options, replace(requirements, resumed_version=version))


def _build_file_options(
    options: DatasetOptions, requirements: FitRequirements, model_columns: Mapping[str, Column]
) -> FileOptions:
    file_options = make_file_options(
        options.filters, options.storage_options, options.csv_options, options.version, model_columns
    )
    declared_types = {str(name): ColumnType.CATEGORICAL_CODE for name in to_name_list(options.categorical)}
    return replace(
        file_options,
        column_types=declared_types | dict(file_options.column_types),
        uses_all_columns=options.columns is None and not requirements.warm_start_model,
        resumed_version=requirements.resumed_version,
    )


def _check_expressions(
    labeled_source: LabeledSource, file_options: FileOptions, start_model: Ensemble | None
) -> None:
    """Reject an ambiguous log() in any SQL expression, except the offset that `start_model` already has."""
    expressions = list(labeled_source.expressions)
    if file_options.condition:
        expressions.append(file_options.condition.text)
    for expression in expressions:
        if not (start_model and expression == start_model.offset):
            require_explicit_logarithm(expression)


def _assign_roles(
    labeled_source: LabeledSource, options: DatasetOptions, requirements: FitRequirements
) -> ColumnRoles:
    """Assign the column roles from the user's options, and from the start model if there is one."""
    source, columns, time_parts = labeled_source.source, options.columns, options.time_parts
    categorical = to_name_list(options.categorical)
    if model := requirements.start_model:
        time_parts = time_parts or get_source_names(column for column in model.columns if column.time_part)
        # An input of the offset remains a feature if it is one of the model's.
        offset_inputs = [name for name in labeled_source.offset_inputs if name not in model.input_names]
        labeled_source = labeled_source._replace(offset_inputs=offset_inputs)
    if model := requirements.warm_start_model:
        columns = order_features_for_model(model, source, resolve_column_names(columns, source))
        categorical += [column.name for column in model.columns if column.type is ColumnType.CATEGORICAL_CODE]
    roles = assign_column_roles(labeled_source, columns, options.drop, categorical, time_parts)
    return replace(roles, needs_classes=requirements.needs_classes)
