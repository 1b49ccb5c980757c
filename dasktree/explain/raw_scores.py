"""The display of a boosted model's raw scores: its baseline, and what each tree adds to which class."""

from typing import Any

import numpy as np

from dasktree.explain.formatting import escape_unprintable
from dasktree.model.ensemble import Ensemble
from dasktree.model.links import Link
from dasktree.model.tree import Tree
from dasktree.utils.typing import Array

_ROUNDING_TOLERANCE = 1e-12  # Relative to the largest magnitude among a tree's values.
_MAX_LISTED_SCORES = 3


def format_baseline(model: Ensemble) -> str:
    """Return the line that gives the initial raw score of each output."""
    return "baseline: " + ", ".join(f"{value:.6g}" for value in model.baseline)


def get_scored_classes(model: Ensemble, tree: Tree) -> list[Any]:
    """Return the class that each of a leaf's values adds to, in a boosted classifier."""
    assert model.classes is not None
    # A binary classifier has a single output, which is the log odds of the second class.
    first_class = 1 if model.link is Link.LOGISTIC else tree.first_output
    return list(model.classes[first_class : first_class + tree.value.shape[1]])


def get_score_names(model: Ensemble) -> list[str]:
    """Return the name of each class's column of raw scores, for the frames of a model with vector leaves."""
    assert model.classes is not None
    return [f"score_{label}" for label in model.classes.tolist()]


def get_largest_scores(node_values: Array) -> Array:
    """Return the value of largest magnitude in each row of (n_nodes, n_outputs) `node_values`."""
    return node_values[np.arange(len(node_values)), abs(node_values).argmax(axis=1)]


def format_node_scores(model: Ensemble, tree: Tree) -> list[str]:
    """Return what each node adds. A vector is abbreviated to its values of largest magnitude."""
    # The value of the first tree's root is zero apart from rounding errors, so print it as zero.
    values = np.where(abs(tree.value) < _ROUNDING_TOLERANCE * abs(tree.value).max(), 0, tree.value)
    if not model.has_vector_leaves:
        return [f"{value:+.4g}" for value in values[:, 0]]
    labels = [escape_unprintable(label) for label in get_scored_classes(model, tree)]
    ellipsis = ["..."] if len(labels) > _MAX_LISTED_SCORES else []
    listed_outputs = np.argsort(-abs(values), axis=1, kind="stable")[:, :_MAX_LISTED_SCORES]
    return [
        ", ".join([f"{labels[output]} {scores[output]:+.3g}" for output in outputs] + ellipsis)
        for scores, outputs in zip(values, listed_outputs, strict=True)
    ]
