"""The classic trees that score candidate splits directly by their gain: ID3, C4.5, AID and THAID."""

from typing import ClassVar

from dasktree.compat.sklearn import StrOptions
from dasktree.estimators.parameters import NON_NEGATIVE, define_parameters
from dasktree.estimators.supervised import Classifier, Regressor
from dasktree.estimators.tree import SingleTree
from dasktree.learners.aid import AidLearner
from dasktree.learners.c45.learner import C45Learner, Id3Learner

# The text of the $name placeholders below. The others are in `dasktree.estimators.docstrings`.
_QUINLAN_TEXT = {
    "quinlan_min_samples": """
        min_samples_split : int or float, default=$default
            The minimum weight that a node needs to be split. A float is a fraction of the total weight.
        min_samples_leaf : int or float, default=$default
            The minimum weight that at least two children of a split must have. A float is a fraction of
            the total weight.
        """
}


@define_parameters
class ID3Classifier(Classifier, SingleTree):
    """Quinlan's ID3 tree, which chooses the split with the highest information gain.

    A categorical split has one branch per category, and a numeric split has two. A row with a missing value
    is distributed among all branches.

    Parameters
    ----------
    min_gain : float or None, default=None
        The information gain, in bits per row, that a split must exceed. None also allows splits with no
        gain, so that interactions such as XOR can be learned.
    $quinlan_min_samples
    $single_tree_parameters

    Attributes
    ----------
    $tree_classifier_attributes

    References
    ----------
    J. R. Quinlan (1986), "Induction of Decision Trees".

    Examples
    --------
    $load_iris
    >>> dasktree.ID3Classifier(max_depth=2).fit(X, y).score(X, y)
    0.96
    """

    _learner_type = Id3Learner
    _docstring_text = _QUINLAN_TEXT
    _parameter_constraints: ClassVar = {"min_gain": [NON_NEGATIVE, None]}

    min_gain: float | None = None
    min_samples_split: int | float = 2
    min_samples_leaf: int | float = 1


@define_parameters
class C45Classifier(Classifier, SingleTree):
    """Quinlan's C4.5 tree, as implemented in Weka's J48.

    Splits are chosen by gain ratio, with one branch per category. A row with a missing value is distributed
    among all branches. By default the tree is pruned by a pessimistic estimate of its error.

    Parameters
    ----------
    subtree_raising : bool, default=True
        Whether "error_based" pruning may replace a node with its largest branch.
    $quinlan_min_samples
    $single_tree_parameters

    Attributes
    ----------
    $tree_classifier_attributes

    References
    ----------
    J. R. Quinlan (1993), "C4.5: Programs for Machine Learning".

    Examples
    --------
    $load_iris
    >>> model = dasktree.C45Classifier().fit(X, y)
    >>> model.get_n_leaves(), model.score(X, y)
    (5, 0.98)
    """

    _learner_type = C45Learner
    _docstring_text = _QUINLAN_TEXT

    subtree_raising: bool = True
    min_samples_split: int | float = 2
    min_samples_leaf: int | float = 2
    pruning: str | None = "error_based"


@define_parameters
class AIDRegressor(Regressor, SingleTree):
    """Morgan and Sonquist's Automatic Interaction Detection (AID) regression tree.

    Each node gets the binary split that minimizes the squared error, until the gain is too small.

    Parameters
    ----------
    min_gain_fraction : float, default=0.006
        The minimum fraction of the root's squared error that a split must remove.
    $min_samples_by_weight
    $single_tree_parameters

    Attributes
    ----------
    $tree_regressor_attributes

    References
    ----------
    J. N. Morgan and J. A. Sonquist (1963), "Problems in the Analysis of Survey Data, and a Proposal".

    Examples
    --------
    $load_diabetes
    >>> round(dasktree.AIDRegressor().fit(X, y).score(X, y), 2)
    0.52
    """

    _learner_type = AidLearner
    _parameter_constraints: ClassVar = {"min_gain_fraction": [NON_NEGATIVE]}

    min_gain_fraction: float = 0.006
    min_samples_split: int | float = 2
    min_samples_leaf: int | float = 25


@define_parameters
class THAIDClassifier(Classifier, SingleTree):
    """Messenger and Mandell's THAID, the classification counterpart of AID.

    Parameters
    ----------
    criterion : {"theta", "delta"}, default="theta"
        The measure of split quality. "theta" counts the rows that the children's majority classes predict
        correctly. "delta" is the distance between the children's class proportions and the node's, and so
        also finds splits that do not change the majority class.
    min_gain_fraction : float, default=0.006
        The minimum gain of a split, as a fraction of the root's weight.
    $min_samples_by_weight
    $single_tree_parameters

    Attributes
    ----------
    $tree_classifier_attributes

    References
    ----------
    R. Messenger and L. Mandell (1972), "A Modal Search Technique for Predictive Nominal Scale Multivariate
    Analysis".

    Examples
    --------
    $load_iris
    >>> dasktree.THAIDClassifier().fit(X, y).score(X, y)
    0.96
    """

    _learner_type = AidLearner
    _parameter_constraints: ClassVar = {
        "criterion": [StrOptions({"theta", "delta"})],
        "min_gain_fraction": [NON_NEGATIVE],
    }

    criterion: str = "theta"
    min_gain_fraction: float = 0.006
    min_samples_split: int | float = 2
    min_samples_leaf: int | float = 25
