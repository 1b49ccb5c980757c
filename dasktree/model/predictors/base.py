"""The interface that the flat, bit-sliced and generic predictors share."""

from typing import Protocol

from dasktree.utils.typing import Array


class TreePredictor(Protocol):
    """A sequence of trees, compiled for prediction."""

    def add_leaf_values(self, keys: Array, outputs: Array) -> None:
        """Add each tree's prediction for each row to `outputs`.

        Trees are added in order, so all predictors round identically.

        keys : int64 (n_used_features, at least n_rows), in. The sort keys of the model's used features.
        outputs : float64 (n_outputs, n_rows), in and out.
        """

    @property
    def nbytes(self) -> int:
        """The approximate size of the predictor's arrays."""
