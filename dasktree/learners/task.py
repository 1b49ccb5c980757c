"""The learning task: the target, and the class weights, priors and misclassification costs that apply to it.

Throughout the learners, `node_sums` is a float64 array with one row per node. Its columns are the row count
(`COUNT`), the total weight (`WEIGHT`) and, from `SUM` on, either the weight of each class or the weighted sum
of a numeric target.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from dasktree.engine.executor import Executor, Snapshot
from dasktree.engine.fixed_point import SUM, WEIGHT
from dasktree.engine.row_statistics import compute_root_sums, make_classification_init, make_regression_init
from dasktree.engine.sampling import InitRoots
from dasktree.engine.split_search import TIE_TOLERANCE
from dasktree.learners.parameters import ClassWeight
from dasktree.learners.weights import (
    compute_class_proportions,
    compute_class_weights,
    normalize_weights,
)
from dasktree.model.ensemble import Ensemble, ModelKind, select_classes
from dasktree.model.fit_metadata import FitMetadata
from dasktree.model.tree import Tree
from dasktree.stats.array_ops import safe_divide
from dasktree.stats.node_batch import NodeBatch, iterate_with_histograms, make_detached_nodes
from dasktree.utils.typing import Array


class CostModel(NamedTuple):
    """The cost of prediction errors. For regression, the arrays are empty and only `error_power` applies."""

    prior_weights: Array
    """The weight of one row of each class, from `class_weight` or `priors`."""
    cost_weights: Array
    """A further factor for each class, proportional to the total cost of misclassifying it.

    Node sums include it, so that the costs influence the split search.
    """
    costs: Array | None = None
    """The cost matrix, indexed by (true class, predicted class). None means that every error costs 1."""
    error_power: int = 2
    """The power of the absolute error in regression: 2 for squared error, 1 for absolute error."""

    def get_class_counts(self, node_sums: Array) -> Array:
        """Return the (n_nodes, n_classes) weight of each class, without the factor `cost_weights`."""
        return node_sums[:, SUM:] / self.cost_weights

    def get_prediction_costs(self, predicted_classes: Array) -> Array:
        """Return the (n_predictions, n_classes) cost of each prediction for each true class."""
        if self.costs is None:
            return np.arange(len(self.cost_weights)) != predicted_classes[:, None]
        return self.costs.T[predicted_classes]

    def compute_risks(self, node_sums: Array) -> Array:
        """Return each node's total misclassification cost, if it predicts the class of lowest cost."""
        counts = self.get_class_counts(node_sums)
        return (counts * self.get_prediction_costs(select_classes(counts, self.costs))).sum(axis=1)


class Task(NamedTuple):
    """What a learner needs to know about the target during one fit."""

    root_init: InitRoots
    """The update that writes each row's statistics and puts all rows in the root."""
    cost_model: CostModel
    total_weight: float
    """The total weight of the rows that one tree is grown on."""
    empty_model: Ensemble
    """A model with the schema, classes and fit metadata, but no trees."""
    weight_divisor: float = 1.0
    """The constant by which the sample weights were divided."""
    needs_design_effects: bool = False
    """Whether significance tests must correct for unequal sampling weights."""

    def resolve_weight(self, size: int | float) -> float:
        """Convert a size parameter to a minimum weight. A float is a fraction of `total_weight`.

        The result is slightly lowered, so that rounding cannot reject a node of exactly that size.
        """
        return (size * self.total_weight if isinstance(size, float) else size) * (1 - TIE_TOLERANCE)

    def compute_leaf_values(self, node_sums: Array) -> Array:
        """Return the (n_nodes, n_outputs) predictions: class probabilities, or the mean target."""
        if self.cost_model.costs is None:
            return safe_divide(node_sums[:, SUM:], node_sums[:, WEIGHT, None])
        counts = self.cost_model.get_class_counts(node_sums)
        return safe_divide(counts, counts.sum(axis=1, keepdims=True))

    def set_node_values(self, tree: Tree, node_sums: Array) -> Tree:
        """Return the tree with values computed from `node_sums`. An empty node takes its parent's value."""
        values = self.compute_leaf_values(node_sums)
        empty_nodes = np.flatnonzero(node_sums[:, WEIGHT] <= 0)
        if len(empty_nodes):
            for node, parent in zip(empty_nodes, tree.parent[empty_nodes], strict=True):
                values[node] = values[parent]
        return replace(tree, value=values)

    def make_root_batch(self, executor: Executor) -> NodeBatch:
        """Return a batch of one node that holds all rows, with its histogram.

        The batch is valid until the roots are initialized again to grow a tree.
        """
        root_ids = np.zeros(1, np.int64)
        nodes = make_detached_nodes(root_ids, root_ids, compute_root_sums(executor, self.root_init)[None])
        _, batch = next(iterate_with_histograms(NodeBatch(executor, self.root_init.layout, nodes)))
        return batch


@dataclass(frozen=True, kw_only=True)
class BaseLearner:
    """Base class of the learners that fit the target itself, as opposed to the gradients of a loss."""

    is_classification: bool
    class_weight: ClassWeight = None
    priors: Any = None
    costs: Any = None
    frequency_weights: bool = False

    @property
    def uses_sample_size(self) -> bool:
        """Whether the method treats a sum of weights as a sample size, so that their scale matters."""
        return True

    @property
    def error_power(self) -> int:
        """The power of the absolute error that pruning minimizes in regression."""
        return 2

    def make_task(
        self,
        executor: Executor,
        *,
        with_replacement: bool = False,
        sample_fraction: float = 1.0,
        start: Snapshot | None = None,
    ) -> Task:
        """Normalize the sample weights and build the task. Call this once per fit, before any other pass.

        `with_replacement` states that a tree may draw a row several times, and `sample_fraction` is the
        fraction of the total weight that each tree receives. `start` is the snapshot to resume from, if any.
        """
        has_sampling_weights = self.uses_sample_size and not self.frequency_weights
        divisor = normalize_weights(executor) if has_sampling_weights else 1.0
        if start and start.model.fit_metadata.weight_divisor != divisor:
            raise ValueError(
                f"The checkpoint was written with frequency_weights={has_sampling_weights}, not "
                f"{not has_sampling_weights}. Set that parameter to resume it, or remove the checkpoint."
            )
        if self.is_classification:
            task = self._make_classification_task(executor, with_replacement, sample_fraction)
        else:
            task = self._make_regression_task(executor, with_replacement, sample_fraction)
        model = task.empty_model
        if divisor != 1:
            model = replace(model, fit_metadata=replace(model.fit_metadata, weight_divisor=divisor))
        min_weight, max_weight = executor.metadata.weight_range or (1, 1)
        return task._replace(
            empty_model=model,
            weight_divisor=divisor,
            needs_design_effects=has_sampling_weights and min_weight < max_weight,
        )

    def _make_regression_task(
        self, executor: Executor, with_replacement: bool, sample_fraction: float
    ) -> Task:
        metadata = executor.metadata
        metadata.target.require_numeric()
        root_init = make_regression_init(executor, with_replacement)
        return Task(
            root_init=root_init,
            cost_model=CostModel(np.empty(0), np.empty(0), error_power=self.error_power),
            total_weight=sample_fraction * compute_root_sums(executor, root_init)[WEIGHT],
            empty_model=Ensemble(
                metadata.columns, metadata.target.name, None, (), np.zeros(1), kind=ModelKind.TREE
            ),
        )

    def _make_classification_task(
        self, executor: Executor, with_replacement: bool, sample_fraction: float
    ) -> Task:
        metadata = executor.metadata
        prior_weights, class_totals = compute_class_weights(executor, self.class_weight)
        classes = metadata.target.require_classes()
        if self.priors is not None:
            if self.class_weight is not None:
                raise ValueError("priors and class_weight cannot both be set. Set one of them to None.")
            priors = _resolve_priors(self.priors, classes.tolist())
            has_rows = class_totals > 0
            if not has_rows.all():  # The prior of an empty class is redistributed to the others.
                priors = priors * has_rows / priors[has_rows].sum()
            prior_totals = priors * class_totals.sum()
            prior_weights = np.divide(prior_totals, class_totals, out=prior_weights, where=has_rows)
            class_totals = prior_totals

        costs, cost_weights = None, np.ones(len(classes))
        if self.costs is not None:
            costs = _resolve_costs(self.costs, classes.tolist())
            class_costs = costs.sum(axis=1)
            # Normalized so that the total weight is unchanged.
            cost_weights = class_costs * class_totals.sum() / (class_costs * class_totals).sum()

        is_reweighted = self.class_weight is not None or self.priors is not None
        empty_model = Ensemble(
            metadata.columns,
            metadata.target.name,
            classes,
            trees=(),
            baseline=prior_weights * 0,
            kind=ModelKind.TREE,
            fit_metadata=FitMetadata(
                class_proportions=compute_class_proportions(executor) if is_reweighted else None
            ),
            costs=costs,
        )
        return Task(
            root_init=make_classification_init(metadata, prior_weights * cost_weights, with_replacement),
            cost_model=CostModel(prior_weights, cost_weights, costs),
            total_weight=sample_fraction * class_totals.sum(),
            empty_model=empty_model,
        )


def _resolve_priors(priors: Any, classes: list[Any]) -> Array:
    """Convert `priors` (a dict by class, a sequence or "equal") to probabilities that sum to 1."""
    if isinstance(priors, str):
        values = np.ones(len(classes))
    elif isinstance(priors, Mapping):
        values = np.array([priors.get(label, np.nan) for label in classes], np.float64)
    else:
        values = np.asarray(priors, np.float64)
    if values.shape != (len(classes),) or not (np.isfinite(values).all() and values.min() > 0):
        raise ValueError(
            f"priors must have a positive value for each of the classes {classes}; got {priors}."
        )
    return values / values.sum()


def _resolve_costs(costs: Any, classes: list[Any]) -> Array:
    """Convert `costs` to a matrix indexed by (true class, predicted class).

    A dict is keyed by such pairs of labels, and the errors that it omits cost 1.
    """
    if isinstance(costs, Mapping):
        matrix = 1 - np.eye(len(classes))
        for pair, cost in costs.items():
            if not (isinstance(pair, tuple) and len(pair) == 2 and all(label in classes for label in pair)):
                raise ValueError(
                    f"The keys of costs must be (true, predicted) pairs of the classes {classes}; "
                    f"got {pair!r}."
                )
            matrix[classes.index(pair[0]), classes.index(pair[1])] = cost
    else:
        matrix = np.array(costs, np.float64)
    is_finite_square = matrix.shape == (len(classes), len(classes)) and np.isfinite(matrix).all()
    if not is_finite_square or matrix.min() < 0 or matrix.trace() or not matrix.any(axis=1).all():
        raise ValueError(
            f"costs must be a square matrix indexed by (true, predicted) class for the classes {classes}, "
            "with a zero diagonal, no negative entry, and a positive entry in every row; "
            f"got {matrix.tolist()}."
        )
    return matrix
