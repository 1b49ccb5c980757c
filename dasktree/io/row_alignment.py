"""Aligns the rows of a Dask collection, which Dask may have reordered, with rows that are in memory.

scikit-learn pairs X and y by position. That is wrong after `from_pandas` has sorted a frame by its index, or
after a shuffle. In those cases the rows are paired by index if possible, and otherwise an error is raised.
"""

from enum import Enum, auto
from typing import Any

import numpy as np
import pandas as pd

from dasktree.compat.dask import find_reorderings

PAIRING_REMEDY = " Put the features and the target in one frame and name the target, as in fit(ddf, 'y')."
"""The last sentence of every error about rows of X and y that cannot be paired."""


class RowOrder(Enum):
    """How the row order of a Dask collection relates to that of its inputs."""

    UNCHANGED = auto()
    SHUFFLED = auto()
    """Reordered at the user's request, identically in every computation."""
    SORTED_IMPLICITLY = auto()
    """Reordered by `from_pandas`, which sorts by the index unless sort=False is passed."""
    NONDETERMINISTIC = auto()
    """Reordered by the disk shuffle that Dask uses without a cluster, which depends on thread timing."""


def find_row_order(collection: Any) -> RowOrder:
    """Return the least predictable reordering in the plan of a Dask frame. An array counts as unchanged."""
    if not hasattr(collection, "divisions"):
        return RowOrder.UNCHANGED
    reorderings = find_reorderings(collection)
    if reorderings.has_disk_shuffle:
        return RowOrder.NONDETERMINISTIC
    if reorderings.has_implicit_sort:
        return RowOrder.SORTED_IMPLICITLY
    return RowOrder.SHUFFLED if reorderings.has_shuffle else RowOrder.UNCHANGED


def align_rows(values: Any, index: pd.Index | None, order: RowOrder, name: str) -> Any:
    """Return the column `values` in the row order of X, or raise ValueError if that order is ambiguous.

    `index` is the index of X, if it has one. Either X or `values` comes from a Dask collection, whose row
    order is `order`. `name` is the column's name in error messages.
    """
    is_reordered = order is not RowOrder.UNCHANGED
    if index is not None and isinstance(values, pd.Series):
        if index.equals(values.index):
            return values
        are_unique = index.is_unique and values.index.is_unique
        is_permutation = are_unique and len(index) == len(values) and bool(np.all(index.isin(values.index)))
        if is_permutation and is_reordered:
            return values.reindex(index)
        if is_permutation or is_reordered:
            raise ValueError(
                f"X and {name} have their rows in different orders according to their index, and only one "
                f"is a Dask collection, so it is ambiguous which rows belong together.{PAIRING_REMEDY}"
            )
    elif is_reordered and len(pd.unique(np.asarray(values))) > 1:  # A constant column matches any order.
        require_positional_order(order, name)
    return values


def require_positional_order(order: RowOrder, name: str) -> None:
    """Raise ValueError if rows in `order` cannot be paired by position with the column `name`."""
    causes = {
        RowOrder.SORTED_IMPLICITLY: "dask.dataframe.from_pandas has sorted one of them by its index",
        RowOrder.NONDETERMINISTIC: "a shuffle orders the rows of one of them differently in each computation",
    }
    if order in causes:
        raise ValueError(f"X and {name} cannot be paired by position, since {causes[order]}.{PAIRING_REMEDY}")


def require_repeatable_order(frame: Any) -> None:
    """Raise ValueError if lazy predictions for a Dask frame would not line up with the frame's rows."""
    if find_row_order(frame) is RowOrder.NONDETERMINISTIC:
        raise ValueError(
            "This Dask frame is shuffled on disk, which shuffle, merge, set_index and sort_values do without "
            "a cluster. Its row order differs between computations, so the predictions would not line up "
            "with its rows. Call persist() on it, use predict_frame(X, keep=[...]), or build it under "
            "dask.config.set({'dataframe.shuffle.method': 'tasks'})."
        )
