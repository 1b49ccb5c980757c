"""Link functions, which convert a model's raw predictions to values or class probabilities.

The results are bit-identical on every CPU.
"""

from enum import StrEnum

import numpy as np

from dasktree.utils.exp_log import exp, exp_array
from dasktree.utils.jit import kernel
from dasktree.utils.typing import Array


class Link(StrEnum):
    """How the sum of a model's trees becomes a prediction. The values are part of the model file format."""

    IDENTITY = "identity"
    LOGISTIC = "logistic"
    """The single output is the log odds of the second class."""
    SOFTMAX = "softmax"
    EXP = "exp"
    MEAN = "mean"
    """The sum is divided by the number of trees, which `Ensemble.predict_raw` does."""


def apply_link(link: Link, raw_predictions: Array) -> Array:
    """Convert (n_outputs, n_rows) raw predictions to (n_classes, n_rows), or (1, n_rows) for regression."""
    if link in (Link.IDENTITY, Link.MEAN):
        return raw_predictions
    if link is Link.EXP:
        return exp_array(raw_predictions)
    if link is Link.LOGISTIC:
        raw_predictions = np.concatenate([np.zeros_like(raw_predictions), raw_predictions])
    probabilities = np.empty_like(raw_predictions)
    softmax(raw_predictions, 0, np.empty(raw_predictions.shape[1]), probabilities)
    return probabilities


@kernel
def softmax(logits: Array, first_row: int, buffer: Array, probabilities: Array) -> None:
    """Compute the softmax over classes for the `len(buffer)` rows that start at `first_row`.

    logits : float64 (n_classes, at least first_row + n_rows), in.
    buffer : float64 (n_rows,), overwritten with each row's maximum and then its sum.
    probabilities : float64 (n_classes, at least n_rows), out.
    """
    n_rows = len(buffer)
    buffer[:] = -np.inf
    for class_index in range(len(logits)):
        class_logits = logits[class_index, first_row:]
        for row in range(n_rows):
            buffer[row] = class_logits[row] if class_logits[row] > buffer[row] else buffer[row]
    for class_index in range(len(logits)):
        class_logits, class_probabilities = logits[class_index, first_row:], probabilities[class_index]
        for row in range(n_rows):
            class_probabilities[row] = exp(class_logits[row] - buffer[row])
    buffer[:] = 0.0
    for class_probabilities in probabilities:
        for row in range(n_rows):
            buffer[row] += class_probabilities[row]
    for class_probabilities in probabilities:
        for row in range(n_rows):
            class_probabilities[row] /= buffer[row]
