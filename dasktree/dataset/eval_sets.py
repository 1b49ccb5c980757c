"""Prepares the `eval_set` argument of `fit`, whose rows are scored after each boosting round.

A view of the training `Dataset` reuses its bins. Any other evaluation set is read onto the same backend.
"""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from itertools import groupby
from typing import Any

from dasktree.data.scan_graph import scan_source
from dasktree.data.training_rows import ColumnRoles
from dasktree.dataset.binned_data import BinnedData
from dasktree.dataset.binned_source import BinnedSource
from dasktree.dataset.dataset import Dataset, get_binned_data
from dasktree.dataset.inputs import (
    LabeledSource,
    make_file_options,
    match_columns,
    open_labeled_source,
    require_target,
    to_column_name,
)
from dasktree.engine.executor import ExecutorInput
from dasktree.io.base import EXTRA_TARGET_COLUMN
from dasktree.io.conformed_source import ConformedSource
from dasktree.io.factory import get_urls
from dasktree.model.schema import get_source_names


@contextmanager
def open_eval_sets(train: BinnedData, eval_set: Any) -> Iterator[list[ExecutorInput]]:
    """Yield an executor input for each evaluation set, and free any new blocks on exit.

    `eval_set` is None, a `Dataset`, data that has the target column, a tuple `(X, y)` or
    `(X, y, sample_weight)`, or a list of those. A list of paths is one evaluation set.
    """
    if eval_set is None:
        eval_sets = []
    elif isinstance(eval_set, list) and not get_urls(eval_set):
        eval_sets = eval_set
    else:
        eval_sets = [eval_set]
    with ExitStack() as stack:
        yield [_open_eval_set(train, data, stack) for data in eval_sets]


def _open_eval_set(train: BinnedData, data: Any, stack: ExitStack) -> ExecutorInput:
    if isinstance(data, Dataset):
        binned_data = get_binned_data(data)
        if binned_data.binned_source is train.binned_source:
            return train.make_eval_input(binned_data.rows)
        labeled_source = _open_other_dataset(train, binned_data)
    else:
        labeled_source = _open_raw_data(train, data)
    return stack.enter_context(closing(_load_unbinned(train, labeled_source))).make_executor_input()


def _open_other_dataset(train: BinnedData, data: BinnedData) -> LabeledSource:
    """Return the source of a dataset that does not share the training blocks."""
    roles = data.roles
    if roles.offset != train.roles.offset:
        raise ValueError(
            f"eval_set must have the same offset as the training data, {train.roles.offset!r}; got "
            f"{roles.offset!r}."
        )
    source = ConformedSource(data.source, {roles.target: train.metadata.target.column})
    return LabeledSource(source, roles.target, roles.weight, offset=roles.offset)


def _open_raw_data(train: BinnedData, eval_set: Any) -> LabeledSource:
    """Open data or a tuple of `fit` arguments with the training data's options and column types."""
    roles = train.roles
    if not isinstance(eval_set, tuple):
        data = eval_set
        target = None if roles.target == EXTRA_TARGET_COLUMN else roles.target
        weight = roles.weight if roles.weight in train.base_source.columns else None
    elif len(eval_set) in (2, 3):
        data, target = eval_set[:2]
        weight = eval_set[2] if len(eval_set) == 3 else None
    else:
        raise ValueError(
            f"A tuple in eval_set must be (X, y) or (X, y, sample_weight); got {len(eval_set)} items."
        )
    target = to_column_name(require_target(target), data)
    target_name = target if isinstance(target, str) else EXTRA_TARGET_COLUMN
    target_columns = {target_name: train.metadata.target.column}
    # A timestamp precedes its time parts, which have the same `source_name`. In reverse, it is the one kept.
    feature_columns = {column.source_name: column for column in reversed(train.metadata.columns)}
    options = make_file_options(
        storage_options=train.file_options.storage_options,
        csv_options=train.file_options.csv_options,
        model_columns=feature_columns | target_columns,
    )
    labeled_source = open_labeled_source(data, target, weight, options, roles.offset)
    return labeled_source._replace(source=ConformedSource(labeled_source.source, target_columns))


def _load_unbinned(train: BinnedData, labeled_source: LabeledSource) -> BinnedSource:
    """Load blocks that store sort keys, the order-preserving int64 encoding of values, instead of bins.

    A threshold may lie anywhere between two training values, so bins would not route these rows exactly.
    """
    source, columns, backend = labeled_source.source, train.metadata.columns, train.binned_source.backend
    train_names = get_source_names(columns)
    eval_names = match_columns(train_names, train.base_source.has_column_names, source, "eval_set's model")
    to_eval_name = dict(zip(train_names, eval_names, strict=True))
    features = tuple(to_eval_name[name] for name, _ in groupby(column.source_name for column in columns))
    categorical = frozenset(
        to_eval_name[column.source_name] for column in columns if column.type.has_categories
    )
    roles = ColumnRoles(
        features, labeled_source.target, labeled_source.weight, labeled_source.offset, categorical
    )
    partitions = source.build_partitions(roles.columns, backend)
    metadata = replace(
        scan_source(backend, partitions, roles, max_bins=None),
        is_unbinned=True,
        columns=columns,
        bin_offsets=train.metadata.bin_offsets,
        bin_min=train.metadata.bin_min,
        bin_max=train.metadata.bin_max,
    )
    return BinnedSource(source, roles, backend, partitions, metadata)
