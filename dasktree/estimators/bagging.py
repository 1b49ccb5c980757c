"""Bootstrap aggregation (bagging) of any single-tree estimator."""

from dataclasses import field
from typing import Any, ClassVar, Self

from sklearn.base import is_classifier

from dasktree.compat.sklearn import validate_parameters
from dasktree.estimators.cart import DecisionTreeClassifier, DecisionTreeRegressor
from dasktree.estimators.model_trees import BaseModelTree
from dasktree.estimators.parameters import define_parameters
from dasktree.estimators.supervised import Classifier, Regressor, Supervised
from dasktree.estimators.tree import SingleTree
from dasktree.learners.forest import BaggingLearner
from dasktree.utils.typing import JsonObject

# The text of the $name placeholders below. The others are in `dasktree.estimators.docstrings`.
_BAGGING_TEXT = {
    "bagging_parameters": """
        n_estimators : int, default=$default
            The number of trees.
        max_samples : int, float or None, default=$default
            The size of each bootstrap sample. A float is a fraction of the rows, and None means 1.0.
        $max_bins
        $run_parameters
        """,
    "estimator_description": """
        Each tree is pruned as this estimator specifies, but bagging works best without pruning. Its
        `random_state`, `n_jobs` and `verbose` are superseded by the parameters below, and its `max_bins`
        must be None or equal to the one below.
        """,
    "bagging_reference": """
        L. Breiman (1996), "Bagging Predictors".
        """,
}


@define_parameters
class BaseBagging(Supervised):
    """Base class of the bagging estimators."""

    _progress_unit = "tree"
    _default_estimator_type: ClassVar[type[SingleTree]]
    _docstring_text = _BAGGING_TEXT
    _parameter_constraints: ClassVar = {"estimator": [SingleTree, BaseModelTree, None]}

    estimator: SingleTree | BaseModelTree | None = field(default=None, kw_only=False)
    n_estimators: int = field(default=10, kw_only=False)
    max_samples: int | float | None = None

    @property
    def _tree_estimator(self) -> SingleTree | BaseModelTree:
        return self._default_estimator_type() if self.estimator is None else self.estimator

    @property
    def _needs_raw_values(self) -> bool:
        return self._tree_estimator._needs_raw_values

    @property
    def _size_limit_warning(self) -> str:
        return self._tree_estimator._size_limit_warning

    def _get_fixed_n_estimators(self) -> int | None:
        return self.n_estimators

    def _build_learner(self, seed: int, sample_weight: Any = None) -> BaggingLearner:
        tree = self._tree_estimator
        if is_classifier(tree) != is_classifier(self):
            expected_kind = "classifier" if is_classifier(self) else "regressor"
            raise ValueError(
                f"{type(self).__name__} cannot bag {type(tree).__name__}: estimator must be a "
                f"{expected_kind}."
            )
        if tree.max_bins not in (None, self.max_bins):
            raise ValueError(
                "The bagged estimator cannot set max_bins, because all trees share the same bins. Pass "
                f"max_bins={tree.max_bins} to {type(self).__name__} instead."
            )
        validate_parameters(tree)
        arguments = self._get_learner_arguments(seed)
        for name in ("estimator", "random_state", "is_classification"):
            del arguments[name]  # These are passed through the tree's learner.
        return BaggingLearner(tree._build_learner(seed, sample_weight), **arguments)

    def _to_config(self) -> JsonObject:
        config = super()._to_config()
        if self.estimator is not None:
            config["parameters"]["estimator"] = self.estimator._to_config()
        return config

    @classmethod
    def _from_config(cls, config: JsonObject) -> Self:
        # Imported here because the registry imports this module.
        from dasktree.estimators.registry import get_estimator_type

        bagging = super()._from_config(config)
        if tree_config := config["parameters"].get("estimator"):
            bagging.set_params(estimator=get_estimator_type(tree_config)._from_config(tree_config))
        return bagging


@define_parameters
class BaggingClassifier(Classifier, BaseBagging):
    """An ensemble of classification trees of any kind, each grown on a bootstrap sample.

    The predicted probabilities are the mean of the trees' probabilities.

    Parameters
    ----------
    estimator : single-tree classifier or None, default=None
        The tree to bag. None means ``DecisionTreeClassifier()``.
        $estimator_description
    $bagging_parameters

    Attributes
    ----------
    $classifier_attributes

    References
    ----------
    $bagging_reference

    Examples
    --------
    $load_iris
    >>> model = dasktree.BaggingClassifier(dasktree.C45Classifier(pruning=None), n_estimators=5)
    >>> model.fit(X, y).predict(X[::50])
    array([0, 1, 2])
    """

    _default_estimator_type = DecisionTreeClassifier


@define_parameters
class BaggingRegressor(Regressor, BaseBagging):
    """An ensemble of regression trees of any kind, each grown on a bootstrap sample.

    The prediction is the mean of the trees' predictions.

    Parameters
    ----------
    estimator : single-tree regressor or None, default=None
        The tree to bag. None means ``DecisionTreeRegressor()``.
        $estimator_description
    $bagging_parameters

    Attributes
    ----------
    $fitted_attributes

    References
    ----------
    $bagging_reference

    Examples
    --------
    $load_diabetes
    >>> model = dasktree.BaggingRegressor(dasktree.DecisionTreeRegressor(max_depth=3)).fit(X, y)
    >>> round(model.score(X, y), 2)
    0.55
    """

    _default_estimator_type = DecisionTreeRegressor
