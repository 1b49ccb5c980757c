"""The geometry of the HTML report's line chart of training curves, which chart.svg.jinja draws.

Coordinates are SVG user units, with y increasing downward.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from dasktree.explain.training_history import TrainingCurves
from dasktree.utils.typing import Array

_MAX_POINTS = 400
_MAX_TICK_INTERVALS = 5
_MAX_LEAVES_ON_LINEAR_AXIS = 40
_LOG_TICKS = np.outer(10.0 ** np.arange(9), [1, 3]).ravel()  # 1, 3, 10, 30, ...


class Canvas(NamedTuple):
    """The size of the image, and the edges of the plot area within it."""

    width: int = 420
    height: int = 220
    left: int = 54
    right: int = 404
    top: int = 16
    bottom: int = 182


class Tick(NamedTuple):
    coordinate: float
    label: str


class LineChart(NamedTuple):
    """The content of a line chart, in image coordinates."""

    canvas: Canvas
    title: str
    x_label: str
    x_ticks: list[Tick]
    y_ticks: list[Tick]
    series: dict[str, list[tuple[float, float]]]
    """The (x, y) vertices of each named line."""
    selected_x: float | None
    """The position of the vertical line that marks the selected step, if there is one."""
    has_legend: bool


def build_line_chart(curves: TrainingCurves) -> LineChart | None:
    """Scale `curves` to the canvas and choose the ticks. Return None if no value is finite."""
    canvas, steps = Canvas(), np.array(curves.steps, float)
    values_by_name = {name: np.array(values, float) for name, values in curves.series.items()}
    all_values = np.concatenate(list(values_by_name.values()))
    if not np.isfinite(all_values).any():
        return None
    y_tick_values = _compute_ticks(all_values[np.isfinite(all_values)])
    # On a pruning path the small trees matter most, and a linear axis would crowd them together.
    is_logarithmic = curves.step_label == "leaves" and steps[-1] > _MAX_LEAVES_ON_LINEAR_AXIS
    x_tick_values = _LOG_TICKS if is_logarithmic else _compute_ticks(steps)
    transform = np.log if is_logarithmic else np.asarray

    def scale_x(step: ArrayLike) -> Array:
        return np.interp(transform(step), transform(steps[[0, -1]]), [canvas.left, canvas.right]).round(1)

    def scale_y(value: Array) -> Array:
        return np.interp(value, y_tick_values[[0, -1]], [canvas.bottom, canvas.top]).round(1)

    return LineChart(
        canvas,
        curves.title,
        curves.step_label,
        x_ticks=[
            Tick(float(scale_x(step)), f"{step:,.0f}")
            for step in x_tick_values
            if steps[0] <= step <= steps[-1] and step.is_integer()
        ],
        y_ticks=[Tick(float(scale_y(value)), f"{value:.5g}") for value in y_tick_values],
        series={
            name: _downsample(scale_x(steps), scale_y(values)) for name, values in values_by_name.items()
        },
        selected_x=float(scale_x(curves.selected_step)) if curves.selected_step else None,
        has_legend=list(curves.series) != ["gain"],  # The title of a gain chart already names its only line.
    )


def _downsample(x: Array, y: Array) -> list[tuple[float, float]]:
    """Return at most _MAX_POINTS evenly spaced points, omitting those whose y is not finite."""
    indices = np.unique(np.linspace(0, len(x) - 1, _MAX_POINTS).round().astype(int))
    return [(float(x[index]), float(y[index])) for index in indices if np.isfinite(y[index])]


def _compute_ticks(values: Array) -> Array:
    """Return ticks that enclose `values`, spaced by 1, 2 or 5 times a power of ten."""
    low, high = values.min(), values.max()
    if math.isclose(low, high):
        low, high = low - (abs(low) or 1), high + (abs(high) or 1)
    min_spacing = (high - low) / _MAX_TICK_INTERVALS
    power_of_ten = 10.0 ** math.floor(math.log10(min_spacing))
    spacing = next(power_of_ten * factor for factor in (1, 2, 5, 10) if power_of_ten * factor >= min_spacing)
    return np.arange(math.floor(low / spacing), math.ceil(high / spacing) + 1) * spacing
