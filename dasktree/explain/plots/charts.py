"""Charts of feature importances, learning curves, pruning paths, ROC curves and calibration.

Each function draws on `ax`, or on a new figure if that is None, and returns the axes.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, NullFormatter

from dasktree.explain.model_summary import get_importance_title
from dasktree.explain.plots.axes import (
    REFERENCE_LINE_STYLE,
    add_legend,
    format_label,
    prepare_axes,
    prepare_row_axes,
    select_plotted_classes,
)
from dasktree.model.ensemble import Ensemble
from dasktree.utils.typing import Array

_MAX_MARKED_POINTS = 40
_MAX_LEAVES_ON_LINEAR_AXIS = 40


def draw_importances(model: Ensemble, max_features: int | None, ax: Axes | None) -> Axes:
    """Draw a horizontal bar for each of the `max_features` most important features that the model uses."""
    names = [format_label(column.name) for column in model.columns]
    importances = pd.Series(model.compute_feature_importances(), names)
    importances = importances[importances > 0].sort_values(ascending=False, kind="stable")
    if importances.empty:
        raise ValueError("Cannot plot feature importances: the model uses no feature.")
    plotted = importances.iloc[:max_features]
    omitted = importances.iloc[len(plotted) :]
    xlabel = get_importance_title(model)
    if len(omitted):
        xlabel += f"\n{omitted.sum():.1%} is in {len(omitted):,} more"
    ax = prepare_row_axes(ax, xlabel, "", list(plotted.index))
    bars = ax.barh(range(len(plotted)), plotted, height=0.7)
    ax.bar_label(bars, fmt="{:.1%}", padding=3, fontsize="small")
    ax.xaxis.set_major_formatter(lambda fraction, _: f"{100 * fraction:g}%")
    ax.margins(x=0.12)
    return ax


def draw_learning_curve(history: pd.DataFrame, n_model_rounds: int, ax: Axes | None) -> Axes:
    """Draw each column of `history_`, and mark the model's last round if early stopping discarded others."""
    ax = prepare_axes(ax, "Round", format_label(history.columns.name))
    marker = _select_marker(len(history))
    entries = [(ax.plot(history[name], marker=marker)[0], name) for name in history]
    if n_model_rounds < len(history):
        entries.append(
            (ax.axvline(n_model_rounds, **REFERENCE_LINE_STYLE), f"best round: {n_model_rounds:,}")
        )
    ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    add_legend(ax, entries, loc="upper right")
    return ax


def draw_cp_table(cp_table: pd.DataFrame, ax: Axes | None) -> Axes:
    """Draw the errors in `cp_table_` against the number of leaves, and mark the subtree that was selected."""
    ax = prepare_axes(ax, "Leaves", "Error relative to the root")
    n_leaves, marker = cp_table["n_leaves"], _select_marker(len(cp_table))
    entries = [(ax.plot(n_leaves, cp_table["error"], marker=marker)[0], "training")]
    if "cv_error" in cp_table:
        errors, standard_errors = cp_table["cv_error"], cp_table["cv_std"]
        (line,) = ax.plot(n_leaves, errors, marker=marker)
        lower, upper = errors - standard_errors, errors + standard_errors
        ax.fill_between(n_leaves, lower, upper, color=line.get_color(), alpha=0.2, linewidth=0)
        entries.append((line, "cross-validation, ± 1 standard error"))
    n_selected_leaves = n_leaves[cp_table["chosen"]].item()
    entries.append(
        (ax.axvline(n_selected_leaves, **REFERENCE_LINE_STYLE), f"selected: {n_selected_leaves:,}")
    )
    if n_leaves.max() > _MAX_LEAVES_ON_LINEAR_AXIS:
        ax.set_xscale("log")
        ax.xaxis.set(major_formatter="{x:,.0f}", minor_formatter=NullFormatter())
    else:
        ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
    add_legend(ax, entries, loc="best")
    return ax


def draw_ccp_path(path: Mapping[str, Array], ax: Axes | None) -> Axes:
    """Draw the result of `cost_complexity_pruning_path`: the leaves' impurity against `ccp_alpha`."""
    ax, alphas = prepare_axes(ax, "ccp_alpha", "Total impurity of the leaves"), path["ccp_alphas"]
    ax.plot(alphas, path["impurities"], drawstyle="steps-post", marker=_select_marker(len(alphas)))
    if alphas.max() > 0:
        # The alphas span orders of magnitude but start at zero, so the axis is linear only near zero.
        min_log_alpha = max(alphas[alphas > 0].min(), alphas.max() * 1e-6)
        linear_threshold = 10 ** np.floor(np.log10(min_log_alpha))
        ax.set_xscale("symlog", linthresh=linear_threshold, linscale=0.5)
        ax.set_xlim(-linear_threshold / 4, alphas.max() * 1.5)
    return ax


def draw_roc(
    roc_curves: pd.DataFrame, class_weights: pd.Series, classes: Any, name: str | None, ax: Axes | None
) -> Axes:
    """Draw `Evaluation.roc_curves`. `class_weights` ranks the classes if the user's `classes` is None."""
    model_classes, classes_with_curves = class_weights.index.tolist(), set(roc_curves.index.unique())
    selected = [
        model_classes[index] for index in select_plotted_classes(model_classes, classes, class_weights)
    ]
    labels = [label for label in selected if label in classes_with_curves]
    if not labels or (classes is not None and labels != selected):
        invalid_label = next(label for label in selected if label not in classes_with_curves)
        raise ValueError(
            f"The class {invalid_label!r} has no ROC curve. A curve requires rows of that class and of "
            "another, and a binary classifier has a curve only for its second class."
        )
    ax = _prepare_unit_square(ax, "False positive rate", "True positive rate")
    entries = []
    for label in labels:
        false_positive_rate, true_positive_rate = roc_curves[roc_curves.index == label].to_numpy().T
        (line,) = ax.plot(false_positive_rate, true_positive_rate)
        prefix = f"{format_label(name)}: " if name else ""
        auc = np.trapezoid(true_positive_rate, false_positive_rate)
        entries.append((line, f"{prefix}{format_label(label)} (AUC {auc:.3f})"))
    title = None
    if classes is None and len(labels) < len(classes_with_curves):
        title = f"The {len(labels)} most frequent of {len(model_classes):,} classes"
    add_legend(ax, entries, loc="lower right", title=title)
    return ax


def draw_calibration(
    model_classes: list[Any], calibration: pd.DataFrame, name: str | None, ax: Axes | None
) -> Axes:
    """Draw `Evaluation.calibration`, with each marker's area increasing with its bin's weight."""
    class_name = format_label(model_classes[1]) if len(model_classes) == 2 else "the predicted class"
    ax = _prepare_unit_square(
        ax, f"Probability of {class_name}", "Observed frequency (larger markers have more rows)"
    )
    predicted, observed = calibration["predicted"], calibration["observed"]
    (line,) = ax.plot(predicted, observed)
    marker_areas = 8 + 250 * calibration["weight"] / calibration["weight"].max()
    ax.scatter(predicted, observed, marker_areas, color=line.get_color(), alpha=0.6, clip_on=False)
    if name:
        add_legend(ax, [(line, format_label(name))], loc="lower right")
    return ax


def _select_marker(n_points: int) -> str:
    return "." if n_points <= _MAX_MARKED_POINTS else ""


def _prepare_unit_square(ax: Axes | None, xlabel: str, ylabel: str) -> Axes:
    """Return square axes from 0 to 1, with the diagonal as a reference line."""
    ax = prepare_axes(ax, xlabel, ylabel, figure_size=(5, 5))
    ax.plot([0, 1], [0, 1], **REFERENCE_LINE_STYLE)
    ax.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02), aspect="equal")
    return ax
