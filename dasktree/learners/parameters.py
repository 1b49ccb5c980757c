"""Resolves estimator parameters whose meaning depends on the data, and derives seeds from `random_state`."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np

from dasktree.data.metadata import DatasetMetadata
from dasktree.engine.constraints import Constraints
from dasktree.model.schema import get_source_names, require_columns
from dasktree.utils.typing import Array

ClassWeight = Mapping[Any, float] | str | None
MaxFeatures = int | float | str | None
MonotonicConstraints = Mapping[Any, int] | Iterable[int] | None
InteractionConstraints = Iterable[Iterable[Any]] | str | None

_MAX_PATH_FEATURES = {"no_interactions": 1, "pairwise": 2}


def resolve_row_count(size: int | float, n_rows: int) -> float:
    """Convert a size parameter to a number of rows. A float is a fraction of `n_rows`, rounded up."""
    return float(math.ceil(size * n_rows) if isinstance(size, float) else size)


def resolve_feature_count(max_features: MaxFeatures, n_features: int) -> int:
    """Convert `max_features` (None, "sqrt", "log2", a fraction or a count) to a number of features."""
    if max_features is None:
        return n_features
    if isinstance(max_features, str):
        return max(int({"sqrt": math.sqrt, "log2": math.log2}[max_features](n_features)), 1)
    return max(int(max_features * n_features), 1) if isinstance(max_features, float) else max_features


def derive_seeds(random_state: int, index: int, n_seeds: int, purpose: str = "") -> list[int]:
    """Return independent int64 seeds for the tree, boosting round or repetition with this `index`.

    `purpose` separates the random streams of different uses. It is hashed into the seeds, so changing a
    caller's string changes its models.
    """
    sequence = np.random.SeedSequence([random_state, index, *purpose.encode()])
    return sequence.generate_state(n_seeds, np.uint64).view(np.int64).tolist()


def build_constraints(
    metadata: DatasetMetadata,
    n_classes: int,
    monotonic_cst: MonotonicConstraints,
    interaction_cst: InteractionConstraints = None,
) -> Constraints:
    """Validate `monotonic_cst` and `interaction_cst`, and convert them to arrays indexed by feature."""
    n_features = len(metadata.columns)
    constraints = Constraints(n_features, _resolve_monotonic_directions(metadata, n_classes, monotonic_cst))
    if interaction_cst is None:
        return constraints
    if isinstance(interaction_cst, str):
        return replace(constraints, max_path_features=_MAX_PATH_FEATURES[interaction_cst])
    masks = []
    for group in interaction_cst:
        if isinstance(group, str) or not isinstance(group, Iterable):
            raise ValueError(f"interaction_cst must be a list of lists of features; got the entry {group!r}.")
        masks.append(build_feature_mask(metadata, group, "interaction_cst"))
    groups = np.array(masks, bool).reshape(-1, n_features)
    # As in scikit-learn, the features that no group lists form one more group.
    is_unlisted = ~groups.any(axis=0)
    return replace(constraints, interaction_groups=np.vstack([groups, is_unlisted]))


def build_feature_mask(
    metadata: DatasetMetadata, features: Iterable[Any] | None, parameter_name: str
) -> Array:
    """Return a boolean mask of the listed features.

    Listing a timestamp column also selects the features derived from it, such as its hour and weekday.
    `parameter_name` appears in the error for an unknown feature.
    """
    names = set(_resolve_feature_names(metadata, [] if features is None else features, parameter_name))
    return np.array([bool(names & {column.name, column.source_name}) for column in metadata.columns])


def _resolve_feature_names(
    metadata: DatasetMetadata, features: Iterable[Any], parameter_name: str
) -> list[str]:
    """Return the names of features that are specified by name or by index among the input columns."""
    input_names = get_source_names(metadata.columns)
    names = [
        input_names[feature]
        if isinstance(feature, Integral) and 0 <= int(feature) < len(input_names)
        else str(feature)
        for feature in features
    ]
    valid_names = [*input_names, *(column.name for column in metadata.columns)]
    require_columns(names, valid_names, f"the features, for {parameter_name}")
    return names


def _resolve_monotonic_directions(
    metadata: DatasetMetadata, n_classes: int, monotonic_cst: MonotonicConstraints
) -> Array | None:
    """Return -1, 0 or 1 for each feature, or None if no feature is constrained."""
    if monotonic_cst is None:
        return None
    if not isinstance(monotonic_cst, Mapping):
        monotonic_cst = dict(enumerate(monotonic_cst))
        n_inputs = len(get_source_names(metadata.columns))
        if len(monotonic_cst) != n_inputs:
            raise ValueError(
                f"monotonic_cst has {len(monotonic_cst)} entries, but there are {n_inputs} features. "
                "Pass one entry per feature, or a dict keyed by feature name."
            )
    names = _resolve_feature_names(metadata, monotonic_cst, "monotonic_cst")
    directions = dict(zip(names, monotonic_cst.values(), strict=True))
    for column in metadata.columns:
        direction = directions.get(column.name, 0)
        if direction not in (-1, 0, 1):
            raise ValueError(f"monotonic_cst must be -1, 0 or 1; got {direction!r} for {column.name!r}.")
        if direction and column.type.is_categorical:
            raise ValueError(
                f"monotonic_cst requires ordered features, but {column.name!r} is categorical. "
                "Remove its constraint, or convert it to an ordered type."
            )
    if not any(directions.values()):
        return None
    if n_classes > 2:
        raise ValueError(
            f"monotonic_cst needs two classes or a numeric target, but the target has {n_classes} classes."
        )
    return np.array([directions.get(column.name, 0) for column in metadata.columns], np.int64)
