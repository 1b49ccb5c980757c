"""Piecewise linear regression: the M5 and M5' model trees, and MARS."""

from typing import Any, ClassVar

import pandas as pd

from dasktree.estimators.docstrings import fill_method_docstring
from dasktree.estimators.parameters import (
    NON_NEGATIVE,
    POSITIVE_INTEGER,
    define_parameters,
    make_integer_constraint,
)
from dasktree.estimators.supervised import Regressor, Supervised, format_leaf_limit_warning
from dasktree.explain.frames import build_term_frame
from dasktree.learners.m5.learner import M5Learner
from dasktree.learners.mars.learner import MarsLearner

# The text of the $name placeholders below. The others are in `dasktree.estimators.docstrings`.
_MODEL_TREE_TEXT = {
    "model_tree_parameters": """
        min_deviation : float, default=$default
            A node is not split if the standard deviation of its targets is below this fraction of the root's.
        pruning_factor : float, default=$default
            The penalty for model size. The error of a model with v parameters on n rows is multiplied by
            ``(n + pruning_factor * v) / (n - v)``. Larger values give smaller trees.
        smoothing : float, default=$default
            The weight, in rows, with which each ancestor's model is blended into a leaf's model. 0 disables
            smoothing.
        $min_samples_by_weight
        $max_depth
        $max_leaf_nodes
        $weight_and_run_parameters
        """
}


@define_parameters
class BaseModelTree(Supervised):
    """Base class of M5 and M5', which have their own pruning method."""

    _progress_unit = "level"
    _needs_raw_values = True
    _is_prime: ClassVar[bool]
    """Whether the algorithm is M5' rather than M5."""
    _docstring_text = _MODEL_TREE_TEXT
    _parameter_constraints: ClassVar = {
        "min_deviation": [NON_NEGATIVE],
        "pruning_factor": [NON_NEGATIVE],
        "smoothing": [NON_NEGATIVE],
    }

    min_deviation: float = 0.05
    pruning_factor: float = 2.0
    smoothing: float = 15.0
    min_samples_split: int | float = 4
    min_samples_leaf: int | float = 2
    max_depth: int | None = None
    max_leaf_nodes: int | None = None
    frequency_weights: bool = False

    def _build_learner(self, seed: int, sample_weight: Any = None) -> M5Learner:
        return M5Learner(**self._get_learner_arguments(seed), is_prime=self._is_prime)

    @property
    def _size_limit_warning(self) -> str:
        return format_leaf_limit_warning(M5Learner.default_max_leaves)


@define_parameters
class M5PrimeRegressor(Regressor, BaseModelTree):
    """Wang and Witten's M5' model tree, whose leaves are linear models.

    Each node gets the binary split that reduces the standard deviation of the target most.

    Parameters
    ----------
    $model_tree_parameters

    Attributes
    ----------
    $fitted_attributes

    References
    ----------
    Y. Wang and I. H. Witten (1996), "Induction of Model Trees for Predicting Continuous Classes".

    Examples
    --------
    $load_diabetes
    >>> round(dasktree.M5PrimeRegressor(max_depth=2).fit(X, y).score(X, y), 2)
    0.46
    """

    _is_prime = True


@define_parameters
class M5Regressor(Regressor, BaseModelTree):
    """Quinlan's M5 model tree, whose leaves are linear models.

    Unlike in M5', a categorical split has one branch per category, and pruning uses the absolute error.

    Parameters
    ----------
    $model_tree_parameters

    Attributes
    ----------
    $fitted_attributes

    References
    ----------
    J. R. Quinlan (1992), "Learning with Continuous Classes".

    Examples
    --------
    $load_diabetes
    >>> round(dasktree.M5Regressor(max_depth=2).fit(X, y).score(X, y), 2)
    0.47
    """

    _is_prime = False

    pruning_factor: float = 1.0


@define_parameters
class MARSRegressor(Regressor, Supervised):
    """Friedman's multivariate adaptive regression splines (MARS), as implemented in R's earth.

    The model is a sum of terms, each a product of hinge functions whose knots lie at bin edges. A forward
    pass adds terms, and a backward pass keeps those that minimize the generalized cross-validation (GCV)
    error.

    Parameters
    ----------
    max_degree : int, default=1
        The maximum number of factors in a term. 1 gives an additive model.
    max_terms : int or None, default=None
        The maximum number of terms in the forward pass, from 3 to 1,000. None means twice the number of
        variables plus one, clipped to 21 to 201. A feature with k categories counts as k - 1 variables.
    penalty : float or None, default=None
        The GCV penalty for each knot. None means 2, or 3 if `max_degree` allows interactions.
    min_gain : float, default=0.001
        The forward pass stops when R² increases by less than this, or is within this of 1.
    min_span : int or None, default=None
        The minimum weight between two knots. None uses Friedman's formula of the numbers of rows and
        features.
    end_span : int or None, default=None
        The minimum weight beyond the outermost knots. None uses Friedman's formula.
    cubic : bool, default=False
        Whether to smooth each hinge with a cubic polynomial, which makes the derivatives continuous.
    $weight_and_run_parameters

    Attributes
    ----------
    gcv_ : float
        The generalized cross-validation estimate of the mean squared error.
    $fitted_attributes

    References
    ----------
    J. H. Friedman (1991), "Multivariate Adaptive Regression Splines".

    Examples
    --------
    $load_diabetes
    >>> round(dasktree.MARSRegressor().fit(X, y).score(X, y), 2)
    0.55
    """

    _progress_unit = "term"
    _needs_raw_values = True
    _parameter_constraints: ClassVar = {
        "max_degree": [POSITIVE_INTEGER],
        "max_terms": [make_integer_constraint(3, 1000), None],
        "penalty": [NON_NEGATIVE, None],
        "min_gain": [NON_NEGATIVE],
        "min_span": [POSITIVE_INTEGER, None],
        "end_span": [POSITIVE_INTEGER, None],
    }

    max_degree: int = 1
    max_terms: int | None = None
    penalty: float | None = None
    min_gain: float = 0.001
    min_span: int | None = None
    end_span: int | None = None
    cubic: bool = False
    frequency_weights: bool = False

    @property
    def gcv_(self) -> float:
        """The generalized cross-validation estimate of the mean squared error."""
        return self._get_fit_metadata("gcv", requirement="refitting the model")

    @fill_method_docstring
    def terms(self) -> pd.DataFrame:
        """Return the terms of the model.

        Returns
        -------
        pandas.DataFrame
            A row for each term, starting with the intercept. The columns are ``term`` (its factors, as a
            string), ``coefficient`` and ``degree``.

        Examples
        --------
        $load_diabetes
        >>> dasktree.MARSRegressor(max_terms=3).fit(X, y).terms()["degree"].tolist()
        [0, 1]
        """
        return build_term_frame(self._model)

    def _build_learner(self, seed: int, sample_weight: Any = None) -> MarsLearner:
        arguments = self._get_learner_arguments(seed)
        del arguments["random_state"]  # MARS makes no random choices.
        return MarsLearner(**arguments)
