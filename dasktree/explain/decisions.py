"""Bayes decision rule for `decide`: choose the action with the best expected utility or cost."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from dasktree.model.ensemble import Ensemble, compute_expected_values, select_classes
from dasktree.utils.typing import Array


@dataclass(frozen=True, eq=False)
class PayoffMatrix:
    """The utility or the cost of each action for each true class."""

    actions: pd.Index
    payoffs: Array
    """float64 (n_classes, n_actions)."""
    are_costs: bool
    """Whether the expected payoff is minimized rather than maximized."""

    @classmethod
    def from_user_input(cls, model: Ensemble, utilities: Any, costs: Any) -> Self:
        """Validate the arguments of `decide`. Exactly one is a frame or a mapping with a row per action."""
        if (utilities is None) == (costs is None):
            received = "neither" if utilities is None else "both"
            raise ValueError(f"Pass either utilities or costs; got {received}.")
        assert model.classes is not None
        are_costs = utilities is None
        parameter, matrix = ("costs", costs) if are_costs else ("utilities", utilities)
        rows = dict(matrix.iterrows()) if isinstance(matrix, pd.DataFrame) else matrix
        if not isinstance(rows, Mapping):
            raise ValueError(f"{parameter} must be a DataFrame or a dict; got {type(matrix).__name__}.")
        if not len(rows) == len(matrix) > 0:
            raise ValueError(
                f"{parameter} must have one row for each action, and at least one action; got "
                f"{len(matrix)} rows for {len(rows)} distinct actions."
            )
        classes = model.classes.tolist()
        payoffs = np.column_stack(
            [_parse_row(parameter, action, row, classes) for action, row in rows.items()]
        )
        return cls(pd.Index(list(rows), tupleize_cols=False), payoffs, are_costs)

    def select_actions(self, probabilities: Array) -> dict[str, Any]:
        """Return the result columns of `decide` for `probabilities` of shape (n_rows, n_classes).

        The first action wins a tie.
        """
        # `select_classes` minimizes the expected cost over the columns of any cost matrix.
        action_indices = select_classes(probabilities, self.payoffs if self.are_costs else -self.payoffs)
        expected_payoffs = compute_expected_values(probabilities, self.payoffs)
        payoff_column = "expected_cost" if self.are_costs else "expected_utility"
        return {
            "action": self.actions[action_indices].array,
            payoff_column: expected_payoffs[np.arange(len(action_indices)), action_indices],
        }

    def select_actions_from_outputs(self, model: Ensemble, outputs: Array) -> dict[str, Any]:
        """Return the result columns of `decide` for raw predictions of shape (n_outputs, n_rows)."""
        return self.select_actions(model.to_probabilities(outputs))


def _parse_row(parameter: str, action: Any, row: Any, classes: list[Any]) -> Array:
    """Return one action's payoffs in the order of `classes`. Entries for other labels are ignored."""
    if isinstance(row, Mapping | pd.Series):
        payoff_by_class = dict(row.items())
        if missing_classes := [label for label in classes if label not in payoff_by_class]:
            raise ValueError(
                f"In {parameter}, the action {action!r} has no value for the class {missing_classes[0]!r}; "
                f"got values for {list(payoff_by_class)}. Pass a row per action and a column per class."
            )
        row = [payoff_by_class[label] for label in classes]
    with suppress(TypeError, ValueError):
        payoffs = np.array(row, np.float64)
        if payoffs.shape == (len(classes),) and np.isfinite(payoffs).all():
            return payoffs
    raise ValueError(
        f"In {parameter}, the action {action!r} requires a finite number for each of the classes {classes}; "
        f"got {row!r}."
    )
