"""The per-row gradients and hessians of boosting's loss functions. This code runs on the workers.

The kernels use the package's own `exp`, so that every platform computes the same bits.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import cloudpickle
import numpy as np

from dasktree.data.blocks import Block
from dasktree.engine.block_state import BlockState
from dasktree.engine.buffer_pool import BufferPool
from dasktree.engine.fixed_point import SUM, WEIGHT
from dasktree.engine.row_statistics import FloatStatistic
from dasktree.model.links import softmax
from dasktree.utils.arrays import as_read_only
from dasktree.utils.exp_log import exp
from dasktree.utils.jit import kernel
from dasktree.utils.typing import Array


class Loss(Protocol):
    """A loss function that is twice differentiable in the raw predictions, or is treated as if it were."""

    @property
    def n_outputs(self) -> int:
        """The number of raw predictions per row."""

    def compute_gradients(
        self, block: Block, raw_predictions: Array, rows: slice, buffers: BufferPool, statistics: Array
    ) -> None:
        """Compute the unweighted negative gradients and hessians of a slice of the block's rows.

        raw_predictions : float64 (n_outputs, len(block)), in.
        statistics : float64 (n_outputs, SUM + 1, n_rows), out. The negative gradients go to
            statistics[:, SUM], and the hessians to statistics[:, WEIGHT].
        """


@dataclass(frozen=True, eq=False)
class GradientStatistic(FloatStatistic):
    """The per-row statistic that boosting builds histograms of, with one root per output of the loss."""

    loss: Loss
    class_weights: Array | None = None
    weighted: bool = True
    """Whether to multiply by the sample weights."""

    @property
    def n_roots(self) -> int:
        return self.loss.n_outputs

    def compute_values(self, state: BlockState, rows: slice, buffers: BufferPool, statistics: Array) -> None:
        self.loss.compute_gradients(state.block, state.raw_predictions.read(), rows, buffers, statistics)
        if self.class_weights is not None:
            statistics[:, WEIGHT:] *= self.class_weights[state.block.target[rows]]


@dataclass(frozen=True)
class SquaredErrorLoss:
    """Half the squared error, whose negative gradient is the residual."""

    n_outputs: int = 1

    def compute_gradients(
        self, block: Block, raw_predictions: Array, rows: slice, buffers: BufferPool, statistics: Array
    ) -> None:
        statistics[0, WEIGHT] = 1.0
        np.subtract(block.get_numeric_targets(rows), raw_predictions[0, rows], out=statistics[0, SUM])


@dataclass(frozen=True)
class HuberLoss:
    """Huber's loss, whose negative gradient is the residual clipped to `delta`. The hessian is set to 1."""

    delta: float
    n_outputs: int = 1

    def compute_gradients(
        self, block: Block, raw_predictions: Array, rows: slice, buffers: BufferPool, statistics: Array
    ) -> None:
        SquaredErrorLoss().compute_gradients(block, raw_predictions, rows, buffers, statistics)
        np.clip(statistics[0, SUM], -self.delta, self.delta, out=statistics[0, SUM])


@dataclass(frozen=True)
class SmoothedPinballLoss:
    """The pinball loss, made quadratic for residuals within `smoothing_width` of zero.

    The exact gradient depends only on the residual's sign. Tied targets that the predictions approach from
    one side would then be indistinguishable from targets far beyond them, and learning would stall.
    """

    quantile: float
    smoothing_width: float
    n_outputs: int = 1

    def compute_gradients(
        self, block: Block, raw_predictions: Array, rows: slice, buffers: BufferPool, statistics: Array
    ) -> None:
        width = self.smoothing_width
        HuberLoss(width).compute_gradients(block, raw_predictions, rows, buffers, statistics)
        _scale_by_sign(self.quantile / width, (1 - self.quantile) / width, statistics[0, SUM])


@kernel
def _scale_by_sign(positive_factor: float, negative_factor: float, values: Array) -> None:
    """Multiply each value by the factor for its sign.

    values : float64 (n_rows,), in and out.
    """
    for row in range(len(values)):
        values[row] *= positive_factor if values[row] > 0.0 else negative_factor


@dataclass(frozen=True)
class TweedieLoss:
    """The Tweedie deviance with a log link: Poisson for `power` 1, and gamma for 2.

    The hessian is its expected value, the Fisher information, which does not depend on the target.
    """

    power: float
    n_outputs: int = 1

    def compute_gradients(
        self, block: Block, raw_predictions: Array, rows: slice, buffers: BufferPool, statistics: Array
    ) -> None:
        _compute_tweedie_gradients(
            self.power,
            as_read_only(block.get_numeric_targets(rows)),
            raw_predictions[0, rows],
            statistics[0, WEIGHT],
            statistics[0, SUM],
        )


@kernel
def _compute_tweedie_gradients(
    power: float, targets: Array, log_means: Array, hessians: Array, negative_gradients: Array
) -> None:
    """Compute the hessians mean ** (2 - power), and target * mean ** (1 - power) minus those.

    targets, log_means : float64 (n_rows,), in.
    hessians, negative_gradients : float64 (n_rows,), out.
    """
    for row in range(len(targets)):
        hessians[row] = exp((2.0 - power) * log_means[row]) if power != 2.0 else 1.0
    for row in range(len(targets)):
        negative_gradients[row] = (
            targets[row] * (exp((1.0 - power) * log_means[row]) if power != 1.0 else 1.0) - hessians[row]
        )


class CustomLoss:
    """Wraps a user's function of (targets, raw_predictions) that returns (gradients, hessians).

    For classification, the targets are class indices. With several outputs, the other arrays have the shape
    (n_rows, n_outputs).
    """

    def __init__(
        self, function: Callable[[Array, Array], Any], n_outputs: int, is_classification: bool
    ) -> None:
        # Unlike pickle, cloudpickle can send a lambda or a notebook's function to the workers.
        self._pickled_function = cloudpickle.dumps(function)
        self.n_outputs, self._is_classification = n_outputs, is_classification

    @cached_property
    def _function(self) -> Callable[[Array, Array], Any]:
        return cloudpickle.loads(self._pickled_function)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_function"}

    def compute_gradients(
        self, block: Block, raw_predictions: Array, rows: slice, buffers: BufferPool, statistics: Array
    ) -> None:
        # The function receives copies, so that it cannot modify the training state.
        if self._is_classification:
            targets = block.target[rows].astype(np.int64)
        else:
            targets = block.get_numeric_targets(rows).copy()
        predictions = (raw_predictions[0, rows] if self.n_outputs == 1 else raw_predictions[:, rows].T).copy()
        result = self._function(targets, predictions)
        is_pair = isinstance(result, tuple | list) and len(result) == 2
        if not is_pair or np.shape(result[0]) != predictions.shape:
            received = f"shape {np.shape(result[0])}" if is_pair else type(result).__name__
            raise ValueError(
                "The loss function must return a pair of gradients and hessians, each with the shape "
                f"{predictions.shape} of the raw predictions; got {received}."
            )
        gradients, hessians = result
        statistics[:, SUM] = -np.transpose(gradients)
        statistics[:, WEIGHT] = np.maximum(np.transpose(hessians), 0)
        if not np.isfinite(statistics[:, WEIGHT:]).all():
            raise ValueError("The loss function returned a gradient or hessian that is NaN or infinite.")


@dataclass(frozen=True)
class LogisticLoss:
    """The log loss for two classes. The raw prediction is the log odds of the second class."""

    n_outputs: int = 1
    max_hessian: float = 0.25

    def compute_gradients(
        self, block: Block, raw_predictions: Array, rows: slice, buffers: BufferPool, statistics: Array
    ) -> None:
        _compute_logistic_gradients(
            block.target[rows], raw_predictions[0, rows], statistics[0, WEIGHT], statistics[0, SUM]
        )


@kernel
def _compute_logistic_gradients(
    labels: Array, log_odds: Array, hessians: Array, negative_gradients: Array
) -> None:
    """Compute p * (1 - p) and label - p, where p is the predicted probability.

    labels : integer (n_rows,), in. 0 or 1.
    log_odds : float64 (n_rows,), in.
    hessians, negative_gradients : float64 (n_rows,), out.
    """
    for row in range(len(labels)):
        probability = 1.0 / (1.0 + exp(-log_odds[row]))
        hessians[row] = probability * (1.0 - probability)
        negative_gradients[row] = labels[row] - probability


@dataclass(frozen=True)
class SoftmaxLoss:
    """The log loss for three or more classes, with one raw prediction per class."""

    n_outputs: int

    @property
    def _hessian_factor(self) -> float:
        """Shortens each class's step, because all classes move at once (Friedman 2001, algorithm 6)."""
        return self.n_outputs / (self.n_outputs - 1)

    @property
    def max_hessian(self) -> float:
        return 0.25 * self._hessian_factor

    def compute_gradients(
        self, block: Block, raw_predictions: Array, rows: slice, buffers: BufferPool, statistics: Array
    ) -> None:
        labels = block.target[rows]
        buffer = buffers.get_array("class_probabilities", (self.n_outputs + 1, len(labels)), np.float64)
        probabilities, workspace = buffer[:-1], buffer[-1]
        softmax(raw_predictions, rows.start, workspace, probabilities)
        _compute_softmax_gradients(labels, probabilities, self._hessian_factor, statistics)


@kernel
def _compute_softmax_gradients(
    labels: Array, probabilities: Array, hessian_factor: float, statistics: Array
) -> None:
    """Compute each class's negative gradients and scaled diagonal hessians.

    labels : integer (n_rows,), in. Class indices.
    probabilities : float64 (n_classes, n_rows), in.
    statistics : float64 (n_classes, SUM + 1, n_rows), out.
    """
    for label in range(len(probabilities)):
        predicted = probabilities[label]
        hessians, negative_gradients = statistics[label, WEIGHT], statistics[label, SUM]
        for row in range(len(labels)):
            hessians[row] = hessian_factor * predicted[row] * (1.0 - predicted[row])
            negative_gradients[row] = (labels[row] == label) - predicted[row]
