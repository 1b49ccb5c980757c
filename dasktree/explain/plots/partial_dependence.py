"""Partial dependence plots: lines for a continuous feature, dots for a discrete one, a heatmap for a pair."""

import datetime
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.ticker import MaxNLocator

from dasktree.explain.plots.axes import (
    DEFAULT_FIGURE_SIZE,
    INCHES_PER_CHARACTER,
    LITERAL_TEXT,
    MAX_CURVES,
    add_legend,
    format_label,
    prepare_axes,
    prepare_row_axes,
    select_plotted_classes,
)
from dasktree.model.column_types import ColumnType
from dasktree.model.ensemble import Ensemble
from dasktree.model.schema import Column

_SECONDS_PER_UNIT = {"days": 86_400, "hours": 3600, "minutes": 60, "seconds": 1}
_MAX_TICKS = 12
_INCHES_PER_CELL = 0.2
_MAX_HORIZONTAL_LABEL_INCHES = 0.35
_ROTATED_TEXT: dict[str, Any] = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}


def draw_partial_dependence(
    model: Ensemble, columns: Sequence[Column], means: pd.DataFrame, classes: Any, ax: Axes | None
) -> Axes:
    """Plot the partial dependence on one or two `columns`, and return the axes.

    `means` is indexed by the grid of feature values, and has the mean prediction or a column of mean
    probabilities per class. `classes` is the user's selection of classes, or None.
    """
    max_classes = MAX_CURVES if len(columns) == 1 else 1
    responses, response_label = _select_responses(model, means, classes, max_classes)
    n_responses = responses.shape[1]
    if len(columns) == 2:
        if n_responses > 1:
            raise ValueError(
                f"A pair of features is plotted for one class at a time; got classes={classes!r}. Pass a "
                "single class."
            )
        return _draw_heatmap(columns, responses.iloc[:, 0], response_label, ax)

    draw = _draw_dots if _is_discrete(columns[0]) or responses.index.hasnans else _draw_lines
    ax = draw(columns[0], responses, response_label, ax)
    if n_responses > 1:
        title = None
        if classes is None and n_responses < means.shape[1]:
            title = f"The {n_responses} of {means.shape[1]:,} classes\nthat vary most"
        entries = list(zip(ax.lines[-n_responses:], responses.columns, strict=True))
        add_legend(ax, entries, loc="upper left", bbox_to_anchor=(1, 1), frameon=False, title=title)
    return ax


def _select_responses(
    model: Ensemble, means: pd.DataFrame, classes: Any, max_classes: int
) -> tuple[pd.DataFrame, str]:
    """Return the columns of `means` to plot, and the label of their axis."""
    if model.classes is None:
        if classes is not None:
            raise ValueError(f"classes must be None for a model that has no classes; got {classes!r}.")
        if model.is_isolation_forest:
            return means, "Mean score (lower is more anomalous)"
        return means, f"Mean predicted {format_label(model.target or 'y')}"
    model_classes = model.classes.tolist()
    class_indices = select_plotted_classes(model_classes, classes, means.max() - means.min(), max_classes)
    names = [format_label(model_classes[index]) for index in class_indices]
    label = "Mean probability" if len(names) > 1 else f"Mean probability of {names[0]}"
    return means.iloc[:, class_indices].set_axis(names, axis=1), label


def _is_discrete(column: Column) -> bool:
    return column.type.has_categories or column.type is ColumnType.BOOLEAN


def _format_axis_label(column: Column) -> str:
    label = format_label(column.name)
    if column.time_part is not None and column.time_part.part == "weekday":
        label += " (0 is Monday)"
    if column.type is ColumnType.TIMESTAMP_TZ:
        label += " (UTC)"
    return label


def _draw_lines(column: Column, responses: pd.DataFrame, response_label: str, ax: Axes | None) -> Axes:
    responses = responses.sort_index()
    x, xlabel = responses.index, _format_axis_label(column)
    if column.type in (ColumnType.TIME, ColumnType.DURATION):
        # Use the largest unit of which the grid reaches at least two.
        seconds = pd.to_timedelta(x.astype(str)).total_seconds()
        max_seconds = abs(seconds).max()
        unit = next((unit for unit, size in _SECONDS_PER_UNIT.items() if max_seconds >= 2 * size), "seconds")
        x, xlabel = seconds / _SECONDS_PER_UNIT[unit], f"{xlabel} ({unit})"
    ax = prepare_axes(ax, xlabel, response_label)
    ax.plot(x, responses.to_numpy(), marker=".")
    if column.type.is_timestamp:
        locator = AutoDateLocator(tz=datetime.UTC)
        ax.xaxis.set(major_locator=locator, major_formatter=ConciseDateFormatter(locator, tz=datetime.UTC))
    elif np.all(x == np.round(x)):
        ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    ax.grid(alpha=0.25)
    return ax


def _draw_dots(column: Column, responses: pd.DataFrame, response_label: str, ax: Axes | None) -> Axes:
    if column.type.is_categorical:  # Categories have no order, so sort them by the first response.
        responses = responses.iloc[np.argsort(-responses.to_numpy()[:, 0], kind="stable")]
    ax = prepare_row_axes(ax, response_label, _format_axis_label(column), _format_grid(responses.index))
    ax.plot(responses.to_numpy(), range(len(responses)), "o")
    ax.grid(alpha=0.25)
    return ax


def _draw_heatmap(
    columns: Sequence[Column], response: pd.Series, response_label: str, ax: Axes | None
) -> Axes:
    """Draw cells of equal size, so that a skewed feature does not compress most of them into a corner."""
    x_column, y_column = columns
    x_labels, y_labels = _format_grid(response.index.unique(0)), _format_grid(response.index.unique(1))
    x_label_inches = INCHES_PER_CHARACTER * max(map(len, x_labels))
    y_label_inches = INCHES_PER_CHARACTER * max(map(len, y_labels))
    min_width, min_height = DEFAULT_FIGURE_SIZE
    width = max(min_width, 2 + _INCHES_PER_CELL * len(x_labels)) + y_label_inches
    height = max(min_height, 1 + _INCHES_PER_CELL * len(y_labels)) + 0.7 * x_label_inches  # sin(45°) is 0.7.
    ax = prepare_axes(ax, _format_axis_label(x_column), _format_axis_label(y_column), (width, height))

    cells = response.to_numpy().reshape(len(x_labels), len(y_labels)).T
    image = ax.imshow(cells, origin="lower", aspect="auto", interpolation="nearest")
    ax.figure.colorbar(image, ax=ax).set_label(response_label, **LITERAL_TEXT)
    x_style = _ROTATED_TEXT if x_label_inches > _MAX_HORIZONTAL_LABEL_INCHES else {}
    _set_heatmap_ticks(ax.xaxis, x_column, x_labels, **x_style)
    _set_heatmap_ticks(ax.yaxis, y_column, y_labels)
    ax.grid(False)
    return ax


def _set_heatmap_ticks(axis: Axis, column: Column, labels: list[str], **style: Any) -> None:
    step = 1 if _is_discrete(column) else math.ceil(len(labels) / _MAX_TICKS)
    axis.set_ticks(range(0, len(labels), step), labels[::step], **LITERAL_TEXT, **style)


def _format_grid(grid: pd.Index) -> list[str]:
    """Return tick labels, with dates and floats rounded unless that would make two labels equal."""
    full_labels = ["missing" if pd.isna(value) else format_label(value) for value in grid]
    if isinstance(grid, pd.DatetimeIndex):
        utc_times = grid.tz_convert(None) if grid.tz else grid
        rounded_labels = list(utc_times.strftime("%Y-%m-%d").fillna("missing"))
    elif grid.dtype.kind == "f":
        rounded_labels = [f"{value:,.0f}" if 1e3 <= abs(value) < 1e12 else f"{value:.4g}" for value in grid]
        rounded_labels = ["missing" if label == "nan" else label for label in rounded_labels]
    else:
        return full_labels
    return rounded_labels if len(set(rounded_labels)) == len(rounded_labels) else full_labels
