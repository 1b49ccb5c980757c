"""CART classification and regression trees."""

from typing import Any, ClassVar

from dasktree.compat.sklearn import StrOptions
from dasktree.estimators.parameters import define_parameters, make_integer_constraint
from dasktree.estimators.supervised import Classifier, Regressor
from dasktree.estimators.tree import SingleTree
from dasktree.learners.cart.learner import CartLearner
from dasktree.learners.parameters import ClassWeight, MaxFeatures, MonotonicConstraints

# The text of the $name placeholders below. The others are in `dasktree.estimators.docstrings`.
_CART_TEXT = {
    "cart_split_parameters": """
        max_surrogates : int or None, default=$default
            The maximum number of surrogate splits of a node. With None, each split learns which child is
            better for missing values. With an int, including 0, the tree is grown as in rpart: a split
            needs a positive gain and is scored on the rows that have the feature, and a row that lacks
            the feature follows the surrogate splits, or else goes to the larger child.
        linear_splits : bool, default=$default
            Whether a large node may split on a linear combination of the ordered features.
        """,
    "cart_reference": """
        L. Breiman, J. Friedman, R. Olshen and C. Stone (1984), "Classification and Regression Trees".
        """,
}


@define_parameters
class DecisionTreeClassifier(Classifier, SingleTree):
    """A CART classification tree.

    Each node gets the binary split that decreases the impurity most, and each leaf predicts the class
    proportions of its training rows. Categorical features and missing values need no preprocessing.

    Parameters
    ----------
    criterion : {"gini", "entropy", "log_loss", "twoing"}, default="gini"
        The measure of split quality. "log_loss" is another name for "entropy".
    $cart_growth_parameters
    $class_weight
    $priors_and_costs
    $cart_split_parameters
    $pruning_parameters
    $weight_and_run_parameters

    Attributes
    ----------
    $tree_classifier_attributes

    References
    ----------
    $cart_reference

    Examples
    --------
    $load_iris
    >>> model = dasktree.DecisionTreeClassifier(max_depth=2).fit(X, y)
    >>> model.score(X, y)
    0.96
    """

    _learner_type = CartLearner
    _docstring_text = _CART_TEXT
    _parameter_constraints: ClassVar = {
        "criterion": [StrOptions({"gini", "entropy", "log_loss", "twoing"})],
        "max_surrogates": [make_integer_constraint(0), None],
    }

    criterion: str = "gini"
    min_samples_split: int | float = 2
    min_samples_leaf: int | float = 1
    min_weight_fraction_leaf: float = 0.0
    min_impurity_decrease: float = 0.0
    max_features: MaxFeatures = None
    monotonic_cst: MonotonicConstraints = None
    class_weight: ClassWeight = None
    priors: Any = None
    costs: Any = None
    max_surrogates: int | None = None
    linear_splits: bool = False

    @property
    def _needs_raw_values(self) -> bool:
        return bool(self.linear_splits)


@define_parameters
class DecisionTreeRegressor(Regressor, SingleTree):
    """A CART regression tree.

    Each node gets the binary split that decreases the squared error most, and each leaf predicts the mean
    target of its training rows. Categorical features and missing values need no preprocessing.

    Parameters
    ----------
    criterion : {"squared_error"}, default="squared_error"
        The measure of split quality.
    $cart_growth_parameters
    $cart_split_parameters
    $pruning_parameters
    $weight_and_run_parameters

    Attributes
    ----------
    $tree_regressor_attributes

    References
    ----------
    $cart_reference

    Examples
    --------
    $load_diabetes
    >>> model = dasktree.DecisionTreeRegressor(max_depth=2).fit(X, y)
    >>> round(model.score(X, y), 2)
    0.43
    """

    _learner_type = CartLearner
    _docstring_text = _CART_TEXT
    _parameter_constraints: ClassVar = {
        "criterion": [StrOptions({"squared_error"})],
        "max_surrogates": [make_integer_constraint(0), None],
    }

    criterion: str = "squared_error"
    min_samples_split: int | float = 2
    min_samples_leaf: int | float = 1
    min_weight_fraction_leaf: float = 0.0
    min_impurity_decrease: float = 0.0
    max_features: MaxFeatures = None
    monotonic_cst: MonotonicConstraints = None
    max_surrogates: int | None = None
    linear_splits: bool = False

    @property
    def _needs_raw_values(self) -> bool:
        return bool(self.linear_splits)
