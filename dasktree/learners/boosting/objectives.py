"""Objectives, which adapt the boosting loop to a loss function.

A loss (see `losses`) only computes per-row gradients, on the workers. An objective runs in the process that
coordinates the fit, and provides everything else that depends on the loss: the link, the baseline prediction,
the default metric, the final leaf values, and each round's fixed-point layout.

Histograms sum gradients as integers, so every round needs a `Precision` for them: a maximum binary exponent
and a number of bits. An objective either derives it from bounds on the loss, or measures the gradients'
exponents in a pass.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from dasktree.engine import array_math
from dasktree.engine.block_state import BlockState
from dasktree.engine.buffer_pool import BufferPool
from dasktree.engine.exact_sums import sum_exactly
from dasktree.engine.executor import Executor
from dasktree.engine.fixed_point import SUM, WEIGHT, FixedPointLayout, Precision, make_fastest_layout
from dasktree.engine.grower import GrownTree
from dasktree.engine.metrics import Metric, iterate_weighted_chunks
from dasktree.engine.raw_predictions import InitRawPredictions
from dasktree.engine.row_statistics import compute_range_precision, count_exponents
from dasktree.engine.sampling import DiscardRoots
from dasktree.learners.boosting.losses import (
    CustomLoss,
    GradientStatistic,
    HuberLoss,
    LogisticLoss,
    Loss,
    SmoothedPinballLoss,
    SoftmaxLoss,
    SquaredErrorLoss,
    TweedieLoss,
)
from dasktree.learners.boosting.quantiles import N_PASSES_FOR_EXACT_RESULT, compute_residual_quantiles
from dasktree.learners.parameters import ClassWeight
from dasktree.learners.weights import compute_class_proportions, compute_class_weights
from dasktree.model.fit_metadata import FitMetadata, ParametrizedLoss
from dasktree.model.links import Link
from dasktree.model.tree import Tree
from dasktree.utils.typing import Array

_MIN_BITS = 4  # The bits of precision that the statistics of the row with the lowest weight retain.
# The fraction of the rows whose statistic may be smaller than one fixed-point unit. It is higher when the
# gradient shares its 64-bit word with a hessian or weight, which leaves fewer bits for each.
_UNDERFLOW_FRACTION = 2**-8
_SHARED_WORD_UNDERFLOW_FRACTION = 2**-4
_MAX_NEWTON_ITERATIONS = 100
# With imbalanced classes, each row outside the largest class counts as this many rows of a balanced dataset.
_EFFECTIVE_ROWS_PER_MINORITY_ROW = 20
_MAX_ROWS_FOR_PRECISE_QUANTILES = 2**16
_GAMMA_POWER = 2.0


class RoundSetup(NamedTuple):
    """What the booster needs in order to grow the next round's trees."""

    gradients: GradientStatistic
    precisions: dict[int, Precision]
    """The range of the weighted gradients (SUM) and, unless they are all 1, of the hessians (WEIGHT)."""
    layout: FixedPointLayout
    null_gain: float
    """The expected gain of a split on noise: the variance of the gradients per unit of hessian."""


class Objective:
    """The objective for squared error, and the base class of the others.

    It assumes that a row's hessian equals its sample weight. The constructor runs passes to find the
    baseline, and leaves every raw prediction at that value.
    """

    link = Link.IDENTITY
    classes: Array | None = None
    class_weights: Array | None = None
    needs_leaf_rows = False
    """Whether `refit_values` reads the rows of each leaf."""
    _initial_max_step = math.inf
    """The limit on the first Newton step of the search for the baseline."""

    def __init__(
        self, executor: Executor, loss: Loss, metric_name: str = "rmse", metric_parameter: float = 0.0
    ) -> None:
        self._executor, self._metadata = executor, executor.metadata
        self._gradients = GradientStatistic(loss, self.class_weights)
        self.metric = Metric(metric_name, self.link, metric_parameter)
        self.baseline = self._compute_baseline()
        executor.apply_update(InitRawPredictions(self.baseline))
        self.total_hessian = self._compute_total_hessian()
        """The scale of the default penalties."""

    @property
    def fit_metadata(self) -> FitMetadata:
        """What `evaluate` needs to know about the loss."""
        has_parameter = self.metric.name in ("pinball", "deviance")
        return FitMetadata(
            loss=ParametrizedLoss(self.metric.name, self.metric.parameter) if has_parameter else None
        )

    @property
    def effective_n_rows(self) -> float:
        """The number of rows, discounted for class imbalance."""
        return self._metadata.n_rows

    def make_gradients(self, executor: Executor) -> GradientStatistic:
        """Return the gradients for the current raw predictions of the rows of `executor`."""
        return self._gradients

    def prepare_round(self, executor: Executor, fraction: float = 1.0) -> RoundSetup:
        """Choose the gradients and their fixed-point layout for a uniform `fraction` of the rows."""
        weight_range, gradients = self._metadata.weight_range, self.make_gradients(executor)
        (exponents,) = count_exponents(executor, gradients, SUM)
        if weight_range is None:
            precisions = {SUM: exponents.compute_precision(_UNDERFLOW_FRACTION)}
        else:
            precisions = {
                SUM: exponents.compute_precision(_SHARED_WORD_UNDERFLOW_FRACTION),
                WEIGHT: _add_bits(compute_range_precision(*weight_range), _MIN_BITS),
            }
        null_gain = exponents.estimate_power_sum(2) / (fraction * self.total_hessian)
        return self._make_setup(gradients, precisions, null_gain)

    def prepare_measured_round(self, executor: Executor) -> RoundSetup:
        """Choose the layout by measuring the gradients and hessians, which suits any loss and weights."""
        gradients = self.make_gradients(executor)
        gradient_exponents, hessian_exponents = count_exponents(executor, gradients, SUM, WEIGHT)
        if gradient_exponents.counts.any() and not hessian_exponents.counts.any():
            raise ValueError(
                "The loss returned no positive hessian. If it has no curvature, return hessians of 1."
            )
        precisions = {
            SUM: gradient_exponents.compute_precision(_SHARED_WORD_UNDERFLOW_FRACTION),
            WEIGHT: _add_bits(hessian_exponents.compute_precision(_SHARED_WORD_UNDERFLOW_FRACTION), 1),
        }
        total_hessian = max(hessian_exponents.estimate_power_sum(1), 1e-300)
        return self._make_setup(
            gradients, precisions, gradient_exponents.estimate_power_sum(2) / total_hessian
        )

    def refit_values(self, executor: Executor, grown: GrownTree) -> Tree:
        """Replace the tree's Newton steps with its final values, before the learning rate is applied."""
        return replace(grown.tree, value=self._convert_newton_steps(grown.tree.value))

    def _make_setup(
        self, gradients: GradientStatistic, precisions: dict[int, Precision], null_gain: float
    ) -> RoundSetup:
        layout = make_fastest_layout(self._metadata.n_rows, precisions)
        return RoundSetup(gradients, precisions, layout, null_gain)

    def _convert_newton_steps(self, newton_steps: Array) -> Array:
        """Convert ratios of total negative gradient to total hessian into changes of the raw prediction."""
        return newton_steps

    def _sum_gradients(self) -> list[float]:
        """Return the totals of the first output's negative gradients and hessians, in one pass."""
        return sum_exactly(self._executor, partial(_iterate_gradient_terms, self._gradients), 2)

    def _compute_total_hessian(self) -> float:
        _, total_hessian = self._sum_gradients()
        return total_hessian

    def _compute_baseline(self) -> Array:
        """Find the constant raw prediction that minimizes the loss, with one pass per iteration.

        This is Newton's method with two safeguards: a limit on the step, which grows with each iteration,
        and bisection whenever a step would leave the interval that is known to contain the minimum.
        """
        constant, low, high, max_step = 0.0, -math.inf, math.inf, self._initial_max_step
        for _ in range(_MAX_NEWTON_ITERATIONS):
            self._executor.apply_update(InitRawPredictions(np.full(1, constant)))
            negative_gradient, hessian = self._sum_gradients()
            low, high = (constant, high) if negative_gradient > 0 else (low, constant)
            if hessian > 0:
                step = float(self._convert_newton_steps(np.array(negative_gradient / hessian)))
            else:
                step = math.copysign(max_step, negative_gradient)
            if abs(step) <= 1e-13 * abs(constant) or not negative_gradient:
                break
            proposal = constant + min(max(step, -max_step), max_step)
            constant = proposal if low < proposal < high else low / 2 + high / 2
            max_step *= 4
            if not math.isfinite(constant):
                raise ValueError(
                    "Cannot find a baseline prediction that minimizes the loss: its total gradient never "
                    "changes sign. Check the sign of the gradients that the loss function returns."
                )
        return np.full(1, constant)


class VariableHessianObjective(Objective):
    """Base class for the losses whose hessians depend on the predictions, and so are measured each round."""

    def prepare_round(self, executor: Executor, fraction: float = 1.0) -> RoundSetup:
        return self.prepare_measured_round(executor)


class CustomRegressionObjective(VariableHessianObjective):
    """The objective for a user's regression loss."""

    _initial_max_step = 1.0


class TweedieObjective(VariableHessianObjective):
    """The objective for the Poisson, gamma and Tweedie deviances, which predict the log of the mean."""

    link = Link.EXP

    def __init__(self, executor: Executor, loss_name: str, power: float) -> None:
        n_negative, n_positive = sum_exactly(executor, _iterate_target_sign_counts, 2)
        metadata, is_gamma = executor.metadata, power == _GAMMA_POWER
        if n_negative or n_positive < (metadata.n_rows if is_gamma else 1):
            requirement = "positive targets" if is_gamma else "non-negative targets that are not all zero"
            raise ValueError(
                f"loss={loss_name!r} requires {requirement}, but {metadata.target.name or 'y'!r} has "
                f"{n_negative:,.0f} negative and {metadata.n_rows - n_negative - n_positive:,.0f} zero "
                "values. Filter those rows, or use another loss."
            )
        super().__init__(executor, TweedieLoss(power), "deviance", power)

    def _convert_newton_steps(self, newton_steps: Array) -> Array:
        # This is the exact minimizer. The floor keeps it finite in a leaf whose targets are all zero.
        return array_math.log1p(np.maximum(newton_steps, -0.95))

    def prepare_round(self, executor: Executor, fraction: float = 1.0) -> RoundSetup:
        if self.metric.parameter == _GAMMA_POWER:  # The gamma loss has a constant hessian.
            return Objective.prepare_round(self, executor, fraction)
        return super().prepare_round(executor)


class _QuantileBasedObjective(Objective):
    """Base class for the robust losses, whose baseline is a quantile of the targets."""

    _quantile = 0.5
    _max_exponent: int
    """Residuals are assumed to be smaller in magnitude than 2 ** _max_exponent."""
    _residual_scale: float
    """The median magnitude of the residuals from the baseline, to within a power of two."""

    def _compute_baseline(self) -> Array:
        # The first estimate is imprecise if an outlier is many orders of magnitude larger, so refine it.
        return self._refine_baseline(self._refine_baseline(np.zeros(1)))

    def _refine_baseline(self, baseline: Array) -> Array:
        """Add the quantile of the residuals to `baseline`, and record their scale."""
        self._executor.apply_update(InitRawPredictions(baseline))
        residuals = GradientStatistic(SquaredErrorLoss(), weighted=False)
        (exponents,) = count_exponents(self._executor, residuals, SUM)
        max_exponent, n_bits = exponents.compute_precision(negligible_fraction=0.5)
        self._max_exponent, self._residual_scale = max_exponent + 2, 2.0 ** (max_exponent - n_bits)
        return baseline + compute_residual_quantiles(
            self._executor, None, self._quantile, self._max_exponent, N_PASSES_FOR_EXACT_RESULT
        )


class PinballObjective(_QuantileBasedObjective):
    """The objective for quantile regression and absolute error.

    Each leaf's value is the quantile of its residuals (Friedman 2001, algorithm 3).
    """

    needs_leaf_rows = True

    def __init__(self, executor: Executor, quantile: float, metric_name: str) -> None:
        self._quantile = quantile
        super().__init__(executor, SquaredErrorLoss(), metric_name, quantile)
        # The smoothing width depends on the residuals' scale, which the search for the baseline measures.
        self._gradients = GradientStatistic(SmoothedPinballLoss(quantile, self._residual_scale / 8))

    def prepare_round(self, executor: Executor, fraction: float = 1.0) -> RoundSetup:
        metadata, quantile = self._metadata, self._quantile
        weight_precision = compute_range_precision(*(metadata.weight_range or (1.0, 1.0)))
        # Away from zero, a gradient's magnitude is the weight times `quantile` or 1 - `quantile`.
        slope_bits = compute_range_precision(min(quantile, 1 - quantile), 1.0).n_bits
        precisions = {SUM: _add_bits(weight_precision, slope_bits + _MIN_BITS)}
        if metadata.weight_range:
            precisions[WEIGHT] = _add_bits(weight_precision, _MIN_BITS)
        null_gain = quantile * (1 - quantile) * self.total_hessian / metadata.n_rows
        return self._make_setup(self._gradients, precisions, null_gain)

    def refit_values(self, executor: Executor, grown: GrownTree) -> Tree:
        tree, values = grown.tree, np.zeros(len(grown.tree))
        is_leaf = tree.n_children == 0
        # More passes determine more bits of each quantile, and are cheap only on a small dataset.
        n_passes = 2 if self._metadata.n_rows > _MAX_ROWS_FOR_PRECISE_QUANTILES else 4
        values[is_leaf] = compute_residual_quantiles(
            executor, grown.node_ids[is_leaf], self._quantile, self._max_exponent, n_passes
        )
        parent = tree.parent
        for nodes in reversed(tree.depth_slices):  # An internal node's value is the mean of its children's.
            parents = parent[nodes]
            np.add.at(values, parents, values[nodes] * tree.n_samples[nodes] / tree.n_samples[parents])
        return replace(tree, value=values[:, None])


class HuberObjective(_QuantileBasedObjective):
    """The objective for Huber's loss.

    If `delta` is None, each round sets it to the `alpha` quantile of the absolute residuals.
    """

    def __init__(self, executor: Executor, alpha: float, delta: float | None) -> None:
        self._alpha, self._delta = alpha, delta
        super().__init__(executor, SquaredErrorLoss(), "mae")

    def make_gradients(self, executor: Executor) -> GradientStatistic:
        delta = self._delta
        if not delta:
            (delta,) = compute_residual_quantiles(
                executor, None, self._alpha, self._max_exponent, n_passes=2, absolute=True
            )
        # If nearly all residuals are zero, so is the quantile, and clipping would zero every gradient.
        return GradientStatistic(HuberLoss(delta) if delta else SquaredErrorLoss())


class ClassificationObjective(VariableHessianObjective):
    """The objective for the log loss, or for a user's classification loss."""

    _initial_max_step = 1.0

    def __init__(
        self, executor: Executor, class_weight: ClassWeight, custom_loss: Callable[..., Any] | None
    ) -> None:
        self.classes = classes = executor.metadata.target.require_classes()
        if len(classes) == 1:
            raise ValueError(
                f"The target has only one class, {classes.tolist()[0]!r}. Boosting requires at least two."
            )
        if len(classes) > 2 and executor.metadata.has_offset:
            raise ValueError(
                f"An offset needs two classes or a numeric target, but the target has {len(classes)} classes."
            )
        self._weight_by_class, self._class_totals = compute_class_weights(executor, class_weight)
        executor.apply_update(DiscardRoots())  # Otherwise they could force the raw predictions to disk.
        self._priors = self._class_totals / self._class_totals.sum()
        self.class_weights = None if class_weight is None else self._weight_by_class
        self.link = Link.LOGISTIC if len(classes) == 2 else Link.SOFTMAX
        self._log_loss = LogisticLoss() if len(classes) == 2 else SoftmaxLoss(len(classes))
        self._is_custom = custom_loss is not None
        loss: Loss = self._log_loss
        if custom_loss:
            loss = CustomLoss(custom_loss, loss.n_outputs, is_classification=True)
        super().__init__(executor, loss, "log_loss")

    @cached_property
    def fit_metadata(self) -> FitMetadata:
        if self.class_weights is None:
            return FitMetadata()
        return FitMetadata(class_proportions=compute_class_proportions(self._executor))

    @property
    def effective_n_rows(self) -> float:
        minority_fraction = 1 - max(self.fit_metadata.class_proportions or self._priors)
        return max(self._metadata.n_rows * min(_EFFECTIVE_ROWS_PER_MINORITY_ROW * minority_fraction, 1), 1)

    def prepare_round(self, executor: Executor, fraction: float = 1.0) -> RoundSetup:
        return super().prepare_round(executor) if self._is_custom else self._log_loss_setup

    def _compute_total_hessian(self) -> float:
        return float(self._class_totals.sum())

    def _compute_baseline(self) -> Array:
        if self.link is Link.LOGISTIC and (self._is_custom or self._metadata.has_offset):
            return super()._compute_baseline()
        log_priors = np.array([array_math.log(max(prior, 1e-15)) for prior in self._priors])
        return log_priors[1:] - log_priors[0] if self.link is Link.LOGISTIC else log_priors

    @cached_property
    def _log_loss_setup(self) -> RoundSetup:
        """The setup of every round. It needs no pass, because the log loss has bounded derivatives.

        A gradient is at most the row's weight. In the first round, it is about as small as that weight times
        the prior of the rarest class.
        """
        priors, class_weights = self._priors, self._weight_by_class
        min_weight, max_weight = self._metadata.weight_range or (1.0, 1.0)
        min_gradient = min(priors[priors > 0].min() / 4, 2.0**-_MIN_BITS)
        lower_scale = min_weight * (class_weights[class_weights > 0].min() * min_gradient)
        upper_scale = max_weight * class_weights.max()
        precisions = {
            statistic: compute_range_precision(lower_scale * bound, upper_scale * bound)
            for statistic, bound in {SUM: 1.0, WEIGHT: self._log_loss.max_hessian}.items()
        }
        return self._make_setup(
            self._gradients, precisions, null_gain=self.total_hessian / self._metadata.n_rows
        )


def make_regression_objective(
    executor: Executor,
    loss: str | Callable[..., Any],
    alpha: float,
    huber_delta: float | None,
    tweedie_power: float,
) -> Objective:
    """Create the objective for a regressor's `loss`, which is a name or a function."""
    executor.metadata.target.require_numeric()
    if not isinstance(loss, str):
        return CustomRegressionObjective(executor, CustomLoss(loss, n_outputs=1, is_classification=False))
    match loss:
        case "squared_error":
            return Objective(executor, SquaredErrorLoss())
        case "absolute_error":
            return PinballObjective(executor, 0.5, "mae")
        case "quantile":
            return PinballObjective(executor, alpha, "pinball")
        case "huber":
            return HuberObjective(executor, alpha, huber_delta)
    powers = {"poisson": 1.0, "gamma": _GAMMA_POWER, "tweedie": float(tweedie_power)}
    return TweedieObjective(executor, loss, powers[loss])


def _add_bits(precision: Precision, n_extra_bits: int) -> Precision:
    max_exponent, n_bits = precision
    return Precision(max_exponent, n_bits + n_extra_bits)


def _iterate_gradient_terms(
    gradients: GradientStatistic, state: BlockState, buffers: BufferPool
) -> Iterator[Sequence[Array]]:
    for _, statistics in gradients.iterate_chunks(state, buffers):
        yield statistics[0, SUM], statistics[0, WEIGHT]


def _iterate_target_sign_counts(state: BlockState, buffers: BufferPool) -> Iterator[Sequence[Array]]:
    """Yield the numbers of negative and of positive targets in each chunk of the block."""
    for rows, _ in iterate_weighted_chunks(state):
        targets = state.block.get_numeric_targets(rows)
        yield np.array([(targets < 0).sum()], np.float64), np.array([(targets > 0).sum()], np.float64)
