"""Helpers that all charts share: creating axes, adding legends, and labels that are not parsed as markup."""

from collections.abc import Sequence
from typing import Any

import matplotlib.pyplot as plt
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes

from dasktree.explain.formatting import escape_unprintable

LITERAL_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}
"""Text properties that stop Matplotlib from interpreting names from the data as mathtext or LaTeX."""
REFERENCE_LINE_STYLE: dict[str, Any] = {"color": "#808080", "linestyle": "--", "linewidth": 1}
MAX_CURVES = 10
"""The number of colors in Matplotlib's default cycle."""
INCHES_PER_CHARACTER = 0.08
DEFAULT_FIGURE_SIZE = (6.4, 4.2)  # The width and height in inches.

_MAX_FIGURE_HEIGHT_INCHES = 200
_MAX_LABEL_LENGTH = 40
_MAX_CLASSES_IN_ERROR = 20


def prepare_axes(
    ax: Axes | None, xlabel: str, ylabel: str, figure_size: tuple[float, float] = DEFAULT_FIGURE_SIZE
) -> Axes:
    """Label `ax` and return it. If it is None, first create a figure of `figure_size` inches."""
    if ax is None:
        _, ax = plt.subplots(figsize=figure_size, layout="constrained")
        ax.spines[["top", "right"]].set_visible(False)
    ax.set_xlabel(xlabel, **LITERAL_TEXT)
    ax.set_ylabel(ylabel, **LITERAL_TEXT)
    return ax


def prepare_row_axes(ax: Axes | None, xlabel: str, ylabel: str, row_labels: Sequence[str]) -> Axes:
    """Return axes for a horizontal bar or dot chart, with `row_labels` at y = 0, 1, ... from the top down."""
    width = 5.6 + INCHES_PER_CHARACTER * max(map(len, row_labels))
    height = min(1.3 + 0.25 * len(row_labels), _MAX_FIGURE_HEIGHT_INCHES)
    ax = prepare_axes(ax, xlabel, ylabel, (width, height))
    ax.set_yticks(range(len(row_labels)), row_labels, **LITERAL_TEXT)
    ax.set_ylim(len(row_labels) - 0.4, -0.6)
    return ax


def format_label(name: object) -> str:
    """Return a printable label. A long one loses its middle, because names often differ only at the ends."""
    text, half_length = escape_unprintable(name), _MAX_LABEL_LENGTH // 2
    return text if len(text) <= _MAX_LABEL_LENGTH else f"{text[:half_length]}…{text[1 - half_length :]}"


def add_legend(ax: Axes, entries: Sequence[tuple[Artist, str]], **legend_options: Any) -> None:
    """Append (artist, label) `entries` to the legend of `ax`, so that several models can share the axes."""
    if existing_legend := ax.get_legend():
        pairs = zip(existing_legend.legend_handles, existing_legend.get_texts(), strict=True)
        entries = [*((handle, text.get_text()) for handle, text in pairs if handle), *entries]
    handles, labels = zip(*entries, strict=True)
    # Set the labels afterwards, because Matplotlib may skip an entry whose label starts with an underscore.
    legend = ax.legend(
        handles, [" "] * len(handles), fontsize="small", title_fontsize="small", **legend_options
    )
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=label, **LITERAL_TEXT)


def select_plotted_classes(
    model_classes: list[Any], requested: Any, priorities: pd.Series, max_classes: int = MAX_CURVES
) -> list[int]:
    """Return the indices of the classes to plot, given the user's `classes` argument as `requested`.

    The default is the second of two classes, or else the `max_classes` with the highest `priorities`.
    """
    if requested is None:
        if len(model_classes) == 2:
            return [1]
        return sorted(priorities.reset_index(drop=True).nlargest(max_classes).index)
    labels = list(requested) if pd.api.types.is_list_like(requested) else [requested]
    if not labels or any(label not in model_classes for label in labels):
        valid_labels = ", ".join(map(repr, model_classes[:_MAX_CLASSES_IN_ERROR]))
        if len(model_classes) > _MAX_CLASSES_IN_ERROR:
            valid_labels += ", ..."
        raise ValueError(f"classes must be among the model's classes, {valid_labels}; got {requested!r}.")
    return [model_classes.index(label) for label in labels]
