"""The trees that split a node only if a statistical test is significant: CHAID and CTree."""

from typing import ClassVar

from sklearn.utils import Tags

from dasktree.estimators.parameters import (
    PROBABILITY,
    ZERO_TO_HALF,
    Constraints,
    define_parameters,
    make_integer_constraint,
)
from dasktree.estimators.supervised import Classifier, Regressor
from dasktree.estimators.tree import SingleTree
from dasktree.learners.chaid.category_merging import MAX_GROUPS
from dasktree.learners.chaid.learner import ChaidLearner
from dasktree.learners.ctree import CTreeLearner

_CHAID_CONSTRAINTS: Constraints = {
    "alpha_merge": [PROBABILITY],
    "alpha_split": [PROBABILITY],
    "n_intervals": [make_integer_constraint(2, MAX_GROUPS - 1)],
}
# The text of the $name placeholders below. The others are in `dasktree.estimators.docstrings`.
_CHAID_TEXT = {
    "chaid_parameters": """
        alpha_merge : float, default=$default
            Two groups of categories are merged if the p-value of their difference exceeds this. For an
            ordered feature only adjacent groups can merge, but missing values can merge with any group.
        alpha_split : float, default=$default
            The maximum p-value of a split.
        n_intervals : int, default=$default
            The number of quantile intervals into which a numeric feature is discretized before growth.
        bonferroni : bool, default=$default
            Whether to multiply each p-value by the number of ways to merge the categories.
        min_samples_split : int or float, default=$default
            The minimum weight that a node needs to be split. A float is a fraction of the total weight.
        min_samples_leaf : int or float, default=$default
            The minimum weight of each child. A smaller group is merged with the most similar one. A float
            is a fraction of the total weight.
        """,
    "chaid_reference": """
        G. V. Kass (1980), "An Exploratory Technique for Investigating Large Quantities of Categorical Data".
        """,
}

_CTREE_CONSTRAINTS: Constraints = {
    "min_node_fraction": [ZERO_TO_HALF],
    "max_surrogates": [make_integer_constraint(0)],
}
_CTREE_TEXT = {
    "ctree_parameters": """
        alpha : float, default=$default
            The significance level. A node is split if its smallest p-value, adjusted for the number of
            features, is below it.
        min_node_fraction : float, default=$default
            The minimum fraction of a node's weight in each of its children.
        max_surrogates : int, default=$default
            The maximum number of surrogate splits of a node. A row that lacks the split feature follows
            them, or else goes to the larger child.
        $min_samples_by_weight
        """,
    "ctree_reference": """
        T. Hothorn, K. Hornik and A. Zeileis (2006), "Unbiased Recursive Partitioning: A Conditional
        Inference Framework".
        """,
}


@define_parameters
class CHAIDClassifier(Classifier, SingleTree):
    """Kass's Chi-square Automatic Interaction Detection (CHAID) classification tree.

    Each feature's categories are merged while chi-square tests find no difference between them. The most
    significant feature splits the node, with one branch for each group of categories.

    Parameters
    ----------
    $chaid_parameters
    $single_tree_parameters

    Attributes
    ----------
    $tree_classifier_attributes

    References
    ----------
    $chaid_reference

    Examples
    --------
    $load_iris
    >>> model = dasktree.CHAIDClassifier(min_samples_split=20, min_samples_leaf=10).fit(X, y)
    >>> round(model.score(X, y), 2)
    0.95
    """

    _learner_type = ChaidLearner
    _docstring_text = _CHAID_TEXT
    _parameter_constraints: ClassVar = _CHAID_CONSTRAINTS

    alpha_merge: float = 0.05
    alpha_split: float = 0.05
    n_intervals: int = 10
    bonferroni: bool = True
    min_samples_split: int | float = 100
    min_samples_leaf: int | float = 50
    max_depth: int | None = 3


@define_parameters
class CHAIDRegressor(Regressor, SingleTree):
    """A CHAID regression tree, which uses F-tests and predicts the mean target of each leaf.

    Each feature's categories are merged while the tests find no difference between them. The most
    significant feature splits the node, with one branch for each group of categories.

    Parameters
    ----------
    $chaid_parameters
    $single_tree_parameters

    Attributes
    ----------
    $tree_regressor_attributes

    References
    ----------
    $chaid_reference

    Examples
    --------
    $load_diabetes
    >>> round(dasktree.CHAIDRegressor().fit(X, y).score(X, y), 2)
    0.39
    """

    _learner_type = ChaidLearner
    _docstring_text = _CHAID_TEXT
    _parameter_constraints: ClassVar = _CHAID_CONSTRAINTS

    alpha_merge: float = 0.05
    alpha_split: float = 0.05
    n_intervals: int = 10
    bonferroni: bool = True
    min_samples_split: int | float = 100
    min_samples_leaf: int | float = 50
    max_depth: int | None = 3

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        # With min_samples_leaf=50, scikit-learn's 200-row test data allows at most four leaves.
        tags.regressor_tags.poor_score = True
        return tags


@define_parameters
class CTreeClassifier(Classifier, SingleTree):
    """A conditional inference classification tree, as implemented in R's partykit.

    A permutation test selects the split feature, which avoids a bias toward features with many values.

    Parameters
    ----------
    $ctree_parameters
    $single_tree_parameters

    Attributes
    ----------
    $tree_classifier_attributes

    References
    ----------
    $ctree_reference

    Examples
    --------
    $load_iris
    >>> model = dasktree.CTreeClassifier().fit(X, y)
    >>> model.get_n_leaves(), model.score(X, y)
    (4, 0.96)
    """

    _learner_type = CTreeLearner
    _needs_raw_values = True
    _docstring_text = _CTREE_TEXT
    _parameter_constraints: ClassVar = _CTREE_CONSTRAINTS

    alpha: float = 0.05
    min_node_fraction: float = 0.01
    max_surrogates: int = 0
    min_samples_split: int | float = 20
    min_samples_leaf: int | float = 7


@define_parameters
class CTreeRegressor(Regressor, SingleTree):
    """A conditional inference regression tree, as implemented in R's partykit.

    A permutation test selects the split feature, and each leaf predicts the mean target of its rows.

    Parameters
    ----------
    $ctree_parameters
    $single_tree_parameters

    Attributes
    ----------
    $tree_regressor_attributes

    References
    ----------
    $ctree_reference

    Examples
    --------
    $load_diabetes
    >>> round(dasktree.CTreeRegressor().fit(X, y).score(X, y), 2)
    0.49
    """

    _learner_type = CTreeLearner
    _needs_raw_values = True
    _docstring_text = _CTREE_TEXT
    _parameter_constraints: ClassVar = _CTREE_CONSTRAINTS

    alpha: float = 0.05
    min_node_fraction: float = 0.01
    max_surrogates: int = 0
    min_samples_split: int | float = 20
    min_samples_leaf: int | float = 7
