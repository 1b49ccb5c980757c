"""The registry of estimator classes, by which saved models and the command-line interface find them."""

import os
import re
from difflib import get_close_matches
from typing import Any

from sklearn.base import is_classifier

from dasktree.dataset.inputs import StorageOptions
from dasktree.estimators.bagging import BaggingClassifier, BaggingRegressor
from dasktree.estimators.base import Estimator
from dasktree.estimators.boosting import GradientBoostingClassifier, GradientBoostingRegressor
from dasktree.estimators.cart import DecisionTreeClassifier, DecisionTreeRegressor
from dasktree.estimators.classic_trees import AIDRegressor, C45Classifier, ID3Classifier, THAIDClassifier
from dasktree.estimators.docstrings import fill_method_docstring
from dasktree.estimators.forest import (
    ExtraTreesClassifier,
    ExtraTreesRegressor,
    RandomForestClassifier,
    RandomForestRegressor,
)
from dasktree.estimators.isolation_forest import IsolationForest
from dasktree.estimators.loh_trees import (
    CRUISEClassifier,
    FACTClassifier,
    GUIDEClassifier,
    GUIDERegressor,
    QUESTClassifier,
)
from dasktree.estimators.model_trees import M5PrimeRegressor, M5Regressor, MARSRegressor
from dasktree.estimators.rules import (
    BayesianRuleListClassifier,
    OneRClassifier,
    RipperClassifier,
    SequentialCoveringClassifier,
)
from dasktree.estimators.significance_trees import (
    CHAIDClassifier,
    CHAIDRegressor,
    CTreeClassifier,
    CTreeRegressor,
)
from dasktree.model.ensemble import Ensemble
from dasktree.model.serialization.model_file import read_model
from dasktree.utils.typing import JsonObject

FAMILIES: dict[str, tuple[type[Estimator], ...]] = {
    "tree": (DecisionTreeClassifier, DecisionTreeRegressor),
    "boosting": (GradientBoostingClassifier, GradientBoostingRegressor),
    "forest": (RandomForestClassifier, RandomForestRegressor),
    "extra-trees": (ExtraTreesClassifier, ExtraTreesRegressor),
    "isolation": (IsolationForest,),
    "bagging": (BaggingClassifier, BaggingRegressor),
    "id3": (ID3Classifier,),
    "c45": (C45Classifier,),
    "aid": (THAIDClassifier, AIDRegressor),
    "chaid": (CHAIDClassifier, CHAIDRegressor),
    "ctree": (CTreeClassifier, CTreeRegressor),
    "fact": (FACTClassifier,),
    "quest": (QUESTClassifier,),
    "cruise": (CRUISEClassifier,),
    "guide": (GUIDEClassifier, GUIDERegressor),
    "m5": (M5Regressor,),
    "m5-prime": (M5PrimeRegressor,),
    "mars": (MARSRegressor,),
    "oner": (OneRClassifier,),
    "covering": (SequentialCoveringClassifier,),
    "ripper": (RipperClassifier,),
    "bayesian-rules": (BayesianRuleListClassifier,),
}
"""The estimators of each `--model` name. A classifier precedes the corresponding regressor."""
ESTIMATORS = {
    estimator_type.__name__: estimator_type for family in FAMILIES.values() for estimator_type in family
}
"""All estimators, by class name."""


def find_estimator_types(name: str) -> tuple[type[Estimator], ...]:
    """Return the estimators that `name` selects, ignoring case and punctuation.

    `name` is a key of `FAMILIES`, a class name, or a class name without "Classifier" or "Regressor".
    """
    types_by_name = {"cart": FAMILIES["tree"]}
    for class_name, estimator_type in ESTIMATORS.items():
        algorithm_name = re.sub("(Classifier|Regressor)$", "", class_name)
        types_by_name[algorithm_name] = (*types_by_name.get(algorithm_name, ()), estimator_type)
        types_by_name[class_name] = (estimator_type,)
    types_by_name |= FAMILIES

    canonical_names = {_normalize_name(canonical_name): canonical_name for canonical_name in types_by_name}
    normalized_name = _normalize_name(name)
    if normalized_name in canonical_names:
        return types_by_name[canonical_names[normalized_name]]
    matches = get_close_matches(normalized_name, canonical_names, 1)
    suggestion = f" Did you mean {canonical_names[matches[0]]!r}?" if matches else ""
    raise ValueError(
        f"Unknown model {name!r}.{suggestion} Choose from {', '.join([*FAMILIES, *ESTIMATORS])}."
    )


def _normalize_name(name: str) -> str:
    return re.sub(r"[-_. ]", "", name).lower()


@fill_method_docstring
def load(path: str | os.PathLike[str], storage_options: StorageOptions = None) -> Any:
    """Load an estimator that `save` wrote. The file contains only data, so loading it runs no code.

    Parameters
    ----------
    path : str or path-like
        The path or fsspec URL of a model file or a checkpoint.
    $storage_options

    Returns
    -------
    estimator
        A fitted estimator of the class that was saved.

    Raises
    ------
    ValueError
        If the file is not a dasktree model, is damaged, or has a newer format.

    Examples
    --------
    $fit_iris_tree
    >>> model.save("model.json")
    >>> dasktree.load("model.json").predict(X[::50])
    array([0, 1, 2])
    """
    return read_model(os.fspath(path), storage_options, _restore_estimator)


def get_estimator_type(config: JsonObject) -> type[Estimator]:
    """Return the class that the estimator section of a model file names."""
    if config["class"] not in ESTIMATORS:
        raise ValueError(f"this release has no estimator {config['class']!r}")
    return ESTIMATORS[config["class"]]


def _restore_estimator(config: JsonObject, model: Ensemble) -> Estimator:
    """Return the fitted estimator of a model file. `read_model` prefixes errors with the file's name."""
    estimator = get_estimator_type(config)._from_config(config)
    has_classes = model.classes is not None
    is_isolation_forest = isinstance(estimator, IsolationForest)
    if is_classifier(estimator) != has_classes or is_isolation_forest != model.is_isolation_forest:
        raise ValueError(f"its model does not match the estimator class {config['class']}")
    estimator._set_fitted_state(model, config["named_features"], config["n_unlabelled"])
    return estimator
