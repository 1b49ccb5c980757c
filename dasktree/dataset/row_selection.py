"""Computes the row sets behind `Dataset.where`, `Dataset.split` and `Dataset.folds`.

A selection is computed from the stored bins where possible, and otherwise by reading the source again. In
both functions, `rows` is the set to select from, and None stands for all rows.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

from dasktree.data.subset_source import evaluate_condition, read_group_keys, read_time_keys
from dasktree.data.subsets import RowSet, require_viewable_row_count
from dasktree.dataset.binned_source import BinnedSource
from dasktree.dataset.inputs import require_explicit_logarithm, resolve_column_names, resolve_seed
from dasktree.engine.subset_queries import RowFilterQuery, run_query_and_copy, split_rows_randomly
from dasktree.io.derived_sources import resolve_expression
from dasktree.io.expressions import Expression
from dasktree.learners.parameters import derive_seeds

_SPLIT_SEED_PURPOSE = "split"  # It is hashed into the seed, so changing it changes every split.


def filter_rows(binned_source: BinnedSource, rows: RowSet | None, condition_sql: str) -> RowSet:
    """Return the members of `rows` that satisfy an SQL condition."""
    if not isinstance(condition_sql, str):
        raise TypeError(
            "where() requires an SQL condition as a string, such as 'month <= 8'; got "
            f"{type(condition_sql).__name__}."
        )
    require_explicit_logarithm(condition_sql)
    condition = Expression.from_sql(condition_sql)
    condition.require_inputs(binned_source.source.columns, binned_source.source.location)
    metadata = binned_source.metadata
    bitmap_shape = (RowSet.count_bitmap_words(metadata.n_rows),)
    if metadata.exact_types.keys() >= set(condition.columns):  # The bins determine every input value.
        query = RowFilterQuery(rows, condition, bitmap_shape)
        return RowSet(binned_source.run(partial(run_query_and_copy, query)))
    # The rows are split by the condition's value, where the threshold 0.5 separates False from True.
    source = binned_source.get_subset_source(rows)
    _, matching_rows = source.split_rows(condition.columns, partial(evaluate_condition, condition), [0.5])
    return matching_rows


def split_rows(
    binned_source: BinnedSource,
    rows: RowSet | None,
    cumulative_fractions: Sequence[float],
    *,
    stratify: bool,
    group: Any,
    time: Any,
    random_state: Any,
) -> list[RowSet]:
    """Order `rows`, split them at each of `cumulative_fractions`, and return the resulting parts.

    The order is by `time`, by a random key for each value of `group`, or random. The keyword arguments are
    those of `Dataset.split`.
    """
    if (group is not None) + (time is not None) + bool(stratify) > 1:
        raise ValueError(
            f"Pass only one of group, time and stratify; got group={group!r}, time={time!r} and "
            f"stratify={stratify!r}."
        )
    (seed,) = derive_seeds(resolve_seed(random_state), 0, 1, purpose=_SPLIT_SEED_PURPOSE)
    require_viewable_row_count(binned_source.metadata.n_rows)
    if group is None and time is None:
        if stratify:
            binned_source.metadata.target.require_classes()
        split_randomly = partial(split_rows_randomly, rows, cumulative_fractions, seed, bool(stratify))
        return binned_source.run(split_randomly)

    parameter, name = ("time", time) if group is None else ("group", group)
    if isinstance(name, list | tuple):
        raise TypeError(
            f"{parameter} must be one column or SQL expression, such as \"concat(a, '/', b)\"; got {name!r}."
        )
    if not isinstance(name, str):
        (name,) = resolve_column_names([name], binned_source.source)
    source = binned_source.get_subset_source(rows, resolve_expression(name, binned_source.source))
    read_keys = partial(read_time_keys, name) if group is None else partial(read_group_keys, name, seed)
    thresholds = source.find_split_thresholds([name], read_keys, cumulative_fractions)
    if thresholds is None:
        raise ValueError(
            f"{parameter}={name!r} has too few distinct values to split the rows into "
            f"{len(cumulative_fractions) + 1} parts. Use fewer folds, or another column."
        )
    return source.split_rows([name], read_keys, thresholds)
