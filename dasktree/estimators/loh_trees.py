"""The trees of Wei-Yin Loh and colleagues: FACT, QUEST, CRUISE and GUIDE.

They select the split feature by statistical tests first, and only then search for its split point.
"""

from typing import Any, ClassVar

from dasktree.compat.sklearn import StrOptions
from dasktree.estimators.parameters import (
    FLOAT_FRACTION,
    NON_NEGATIVE,
    POSITIVE_INTEGER,
    define_parameters,
    make_integer_constraint,
)
from dasktree.estimators.supervised import Classifier, Regressor
from dasktree.estimators.tree import SingleTree
from dasktree.learners.cruise import CruiseLearner
from dasktree.learners.fact import FactLearner
from dasktree.learners.guide.classification import GuideClassificationLearner
from dasktree.learners.guide.regression import GuideRegressionLearner
from dasktree.learners.quest import QuestLearner


@define_parameters
class FACTClassifier(Classifier, SingleTree):
    """Loh and Vanichsetakul's FACT classification tree.

    The feature with the largest F-ratio is split by linear discriminant analysis, into at most one child per
    class. A node is split only if that decreases the training error.

    Parameters
    ----------
    f_threshold : float, default=4.0
        If the largest F-ratio is below this, the absolute deviations from the mean are tested instead.
    linear_splits : bool, default=False
        Whether to split on linear combinations of all features.
    min_samples_class : int or float, default=10
        The minimum weight that at least two classes need in a node for it to be split. A float is a fraction
        of the total weight.
    $min_samples_by_weight
    $priors_and_costs
    $single_tree_parameters

    Attributes
    ----------
    $tree_classifier_attributes

    References
    ----------
    W.-Y. Loh and N. Vanichsetakul (1988), "Tree-Structured Classification via Generalized Discriminant
    Analysis".

    Examples
    --------
    $load_iris
    >>> round(dasktree.FACTClassifier().fit(X, y).score(X, y), 2)
    0.95
    """

    _learner_type = FactLearner
    _needs_raw_values = True
    _parameter_constraints: ClassVar = {
        "f_threshold": [NON_NEGATIVE],
        "min_samples_class": [POSITIVE_INTEGER, FLOAT_FRACTION],
    }

    f_threshold: float = 4.0
    linear_splits: bool = False
    min_samples_class: int | float = 10
    min_samples_split: int | float = 5
    min_samples_leaf: int | float = 1
    priors: Any = None
    costs: Any = None


@define_parameters
class QUESTClassifier(Classifier, SingleTree):
    """Loh and Shih's QUEST classification tree, with unbiased feature selection.

    F-tests and chi-square tests select the feature. The classes are grouped into two superclasses, which a
    binary split separates.

    Parameters
    ----------
    alpha : float, default=0.05
        The significance level, which is divided by the number of features. If no feature's test is
        significant, Levene's test of unequal variances is tried.
    split_point : {"discriminant", "exhaustive"}, default="discriminant"
        How the split point is found: by quadratic discriminant analysis, or by searching for the largest
        likelihood ratio.
    linear_splits : bool, default=False
        Whether to split on the leading discriminant coordinate of all features instead of on one feature.
    $min_samples_by_weight
    $priors_and_costs
    $single_tree_parameters

    Attributes
    ----------
    $tree_classifier_attributes

    References
    ----------
    W.-Y. Loh and Y.-S. Shih (1997), "Split Selection Methods for Classification Trees".

    Examples
    --------
    $load_iris
    >>> round(dasktree.QUESTClassifier().fit(X, y).score(X, y), 2)
    0.97
    """

    _learner_type = QuestLearner
    _needs_raw_values = True
    _parameter_constraints: ClassVar = {"split_point": [StrOptions({"discriminant", "exhaustive"})]}

    alpha: float = 0.05
    split_point: str = "discriminant"
    linear_splits: bool = False
    min_samples_split: int | float = 5
    min_samples_leaf: int | float = 1
    priors: Any = None
    costs: Any = None
    pruning: str | None = "cost_complexity"
    se_rule: float = 0.5


@define_parameters
class CRUISEClassifier(Classifier, SingleTree):
    """Kim and Loh's CRUISE classification tree, with unbiased feature selection and multiway splits.

    Statistical tests select the feature, and discriminant analysis splits it into at most one child per
    class.

    Parameters
    ----------
    interactions : bool, default=True
        Whether each pair of features is tested too, which is the paper's 2D method. Otherwise the feature
        is selected as in QUEST.
    alpha : float, default=0.05
        The significance level if `interactions` is False. It is divided by the number of features, and
        if no feature's test is significant, Levene's test of unequal variances is tried.
    linear_splits : bool, default=False
        Whether to split by linear discriminant analysis of all features instead of on one feature.
    leaf_model : {"constant", "discriminant"}, default="constant"
        What a leaf predicts: its class proportions, or a linear discriminant model of the best two features.
    $min_samples_by_weight
    $priors_and_costs
    $single_tree_parameters

    Attributes
    ----------
    $tree_classifier_attributes

    References
    ----------
    H. Kim and W.-Y. Loh (2001), "Classification Trees with Unbiased Multiway Splits".

    H. Kim and W.-Y. Loh (2003), "Classification Trees with Bivariate Linear Discriminant Node Models".

    Examples
    --------
    $load_iris
    >>> round(dasktree.CRUISEClassifier(cv=3).fit(X, y).score(X, y), 2)
    0.96
    """

    _learner_type = CruiseLearner
    _needs_raw_values = True
    _parameter_constraints: ClassVar = {"leaf_model": [StrOptions({"constant", "discriminant"})]}

    interactions: bool = True
    alpha: float = 0.05
    linear_splits: bool = False
    leaf_model: str = "constant"
    min_samples_split: int | float = 5
    min_samples_leaf: int | float = 1
    priors: Any = None
    costs: Any = None
    pruning: str | None = "cost_complexity"


@define_parameters
class GUIDEClassifier(Classifier, SingleTree):
    """Loh's GUIDE classification tree, with unbiased feature selection and interaction detection.

    Each feature gets a chi-square test. If none is significant, each pair of features is tested.

    Parameters
    ----------
    alpha : float, default=0.05
        The significance level of each stage of tests, which is divided by the number of tests.
    interactions : bool, default=True
        Whether pairs of features are tested for interaction. The split of a selected pair is found by a
        search that is two levels deep.
    linear_splits : bool or "first", default=False
        Whether a linear combination of two features may split a node where no other test is significant.
        With "first", a combination of the two most significant features is also tried before anything
        else. Linear splits require ``leaf_model="constant"``.
    leaf_model : {"constant", "kernel", "nearest_neighbors"}, default="constant"
        What a leaf predicts: its class proportions, or a kernel or nearest-neighbor model of the one or
        two features that would be selected to split it.
    $min_samples_by_weight
    $priors_and_costs
    $single_tree_parameters

    Attributes
    ----------
    $tree_classifier_attributes

    References
    ----------
    W.-Y. Loh (2009), "Improving the Precision of Classification Trees".

    Examples
    --------
    $load_iris
    >>> round(dasktree.GUIDEClassifier(cv=3).fit(X, y).score(X, y), 2)
    0.96
    """

    _learner_type = GuideClassificationLearner
    _needs_raw_values = True
    _parameter_constraints: ClassVar = {
        "linear_splits": ["boolean", StrOptions({"first"})],
        "leaf_model": [StrOptions({"constant", "kernel", "nearest_neighbors"})],
    }

    alpha: float = 0.05
    interactions: bool = True
    linear_splits: bool | str = False
    leaf_model: str = "constant"
    min_samples_split: int | float = 10
    min_samples_leaf: int | float = 2
    priors: Any = None
    costs: Any = None
    pruning: str | None = "cost_complexity"
    se_rule: float = 0.25


@define_parameters
class GUIDERegressor(Regressor, SingleTree):
    """Loh's GUIDE regression tree, with constant, linear or polynomial leaf models.

    Each node fits a model, and is split on the feature that is most associated with the signs of its
    residuals. A prediction is clipped to the range of the training targets in its leaf.

    Parameters
    ----------
    leaf_model : {"constant", "simple", "multiple", "stepwise", "polynomial"}, default="constant"
        The model of each node:

        - "constant" is the mean.
        - "simple" is a linear regression on the best ordered feature.
        - "multiple" is a linear regression on all ordered features.
        - "stepwise" is a linear regression on the ordered features that F-tests select.
        - "polynomial" is a polynomial in the best ordered feature.
    degree : int, default=2
        The degree of a "polynomial" leaf model, from 2 to 5.
    criterion : {"squared_error", "least_median"}, default="squared_error"
        How the models are fitted. "least_median" minimizes the median squared residual, which is robust to
        outliers, and prunes the tree by absolute error.
    split_point : {"exhaustive", "median"} or None, default=None
        Whether to search for the split point with the lowest squared error, or to use the feature's median.
        None means "median" for the criterion "least_median", and otherwise "exhaustive".
    interactions : bool, default=True
        Whether each pair of features is tested too.
    fit_only : list of str, default=None
        Features that the models may use, but that may not split a node.
    split_only : list of str, default=None
        Features that may split a node, but that the models may not use. This always applies to categorical
        features.
    min_samples_split : int or float, default=10
        The minimum weight that a node needs to be split. A float is a fraction of the total weight.
    min_samples_leaf : int or float, default=2
        The minimum weight of each child. A float is a fraction of the total weight. A child also needs
        twice as many observations as its model has parameters.
    $single_tree_parameters

    Attributes
    ----------
    $tree_regressor_attributes

    References
    ----------
    W.-Y. Loh (2002), "Regression Trees with Unbiased Variable Selection and Interaction Detection".

    Examples
    --------
    $load_diabetes
    >>> model = dasktree.GUIDERegressor(leaf_model="stepwise", max_depth=1, pruning=None).fit(X, y)
    >>> round(model.score(X, y), 2)
    0.54
    """

    _learner_type = GuideRegressionLearner
    _parameter_constraints: ClassVar = {
        "leaf_model": [StrOptions({"constant", "simple", "multiple", "stepwise", "polynomial"})],
        "degree": [make_integer_constraint(2, 5)],
        "criterion": [StrOptions({"squared_error", "least_median"})],
        "split_point": [StrOptions({"exhaustive", "median"}), None],
        "fit_only": ["array-like", None],
        "split_only": ["array-like", None],
    }

    leaf_model: str = "constant"
    degree: int = 2
    criterion: str = "squared_error"
    split_point: str | None = None
    interactions: bool = True
    fit_only: Any = None
    split_only: Any = None
    min_samples_split: int | float = 10
    min_samples_leaf: int | float = 2
    pruning: str | None = "cost_complexity"
    se_rule: float = 0.25

    @property
    def _needs_raw_values(self) -> bool:
        return self.leaf_model != "constant"
