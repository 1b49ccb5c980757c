"""The base class of the estimators that grow one tree and optionally prune it."""

# Without this, inspect.signature would evaluate the annotations that name optional packages.
from __future__ import annotations

from dataclasses import replace
from numbers import Real
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pandas as pd
from sklearn.base import clone, is_classifier
from sklearn.utils import Bunch

from dasktree.compat.sklearn import Interval, StrOptions
from dasktree.estimators.docstrings import fill_method_docstring
from dasktree.estimators.parameters import (
    NON_NEGATIVE,
    PROBABILITY,
    Constraints,
    define_parameters,
    make_integer_constraint,
)
from dasktree.estimators.supervised import Supervised, format_leaf_limit_warning
from dasktree.explain.frames import build_surrogate_frame
from dasktree.learners.base import TreeLearner
from dasktree.learners.pruning.pruner import Pruner
from dasktree.utils.typing import Array

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_FOLDS = 100
_NEVER_HELD_OUT = -2
"""The fold index of a row that is in no test set of explicit (train, test) splits."""

_PRUNING_CONSTRAINTS: Constraints = {
    "pruning": [StrOptions({"cost_complexity", "reduced_error", "error_based", "significance", "mdl"}), None],
    "ccp_alpha": [NON_NEGATIVE],
    "cp": [NON_NEGATIVE, None],
    "cv": [make_integer_constraint(2, _MAX_FOLDS), "array-like", None],
    "se_rule": [NON_NEGATIVE],
    "confidence": [Interval(Real, 0, 0.5, closed="right")],
    "significance": [PROBABILITY],
}
"""The constraints of the parameters that go to the `Pruner`, rather than to the learner itself."""


@define_parameters
class SingleTree(Supervised):
    """Base class of the estimators that grow one tree and support all pruning methods."""

    _progress_unit = "level"
    _parameter_constraints: ClassVar = _PRUNING_CONSTRAINTS
    # Set only on the temporary clone that `cost_complexity_pruning_path` fits.
    _records_ccp_path = False

    max_depth: int | None = None
    max_leaf_nodes: int | None = None
    pruning: str | None = None
    ccp_alpha: float = 0.0
    cp: float | None = None
    cv: Any = None
    se_rule: float = 1.0
    confidence: float = 0.25
    significance: float = 0.05
    frequency_weights: bool = False

    @property
    def cp_table_(self) -> pd.DataFrame:
        """The nested subtrees of cost-complexity pruning, from smallest to largest.

        Each row has the minimum `cp` that gives the subtree, its number of leaves, and its error relative to
        the root's. With cross-validation, it also has the cross-validated error and its standard error.
        """
        return pd.DataFrame(self._get_fit_metadata("cp_table", requirement='cp or pruning="cost_complexity"'))

    @fill_method_docstring
    def cost_complexity_pruning_path(self, X: Any, y: Any = None, sample_weight: Any = None) -> Bunch:
        """Grow an unpruned tree and compute its minimal cost-complexity pruning path, as scikit-learn does.

        This estimator is not modified.

        Parameters
        ----------
        $training_data

        Returns
        -------
        sklearn.utils.Bunch
            ``ccp_alphas`` contains the values of `ccp_alpha` at which the tree loses leaves, and
            ``impurities`` the total leaf impurity of the corresponding subtrees.

        Examples
        --------
        $fit_iris_tree
        >>> model.cost_complexity_pruning_path(X, y).ccp_alphas.round(2).tolist()
        [0.0, 0.26, 0.33]
        """
        unpruned = clone(self).set_params(pruning=None, ccp_alpha=0.0, cp=None)
        unpruned._records_ccp_path = True
        path = unpruned.fit(X, y, sample_weight).model_.fit_metadata.ccp_path
        assert path is not None
        return Bunch(**{name: np.array(values) for name, values in path.items()})

    @fill_method_docstring
    def plot_pruning_path(
        self, X: Any = None, y: Any = None, sample_weight: Any = None, ax: Axes | None = None
    ) -> Axes:
        """Draw the errors of the subtrees in `cp_table_`, or the `cost_complexity_pruning_path` of data.

        Parameters
        ----------
        X : Dataset, path, DataFrame or array-like, default=None
            Training data on which an unpruned tree is grown, to draw its impurity against `ccp_alpha`.
            None draws the `cp_table_` of the fitted tree.
        y : str or array-like of shape (n_samples,), default=None
            The target of `X`: a column name, an SQL expression, or a value for each row.
        $sample_weight
        $ax

        Returns
        -------
        $returns_axes

        Examples
        --------
        $load_iris
        >>> model = dasktree.DecisionTreeClassifier(pruning="cost_complexity").fit(X, y)
        >>> ax = model.plot_pruning_path()
        """
        from dasktree.explain.plots.charts import draw_ccp_path, draw_cp_table

        if X is not None:
            return draw_ccp_path(self.cost_complexity_pruning_path(X, y, sample_weight), ax)
        if self._model.fit_metadata.cp_table is None:
            raise ValueError(
                f"This {type(self).__name__} has no cp_table_ to plot. Fit it with cp or "
                'pruning="cost_complexity", or pass the data, as in plot_pruning_path(X, y).'
            )
        return draw_cp_table(self.cp_table_, ax)

    @fill_method_docstring
    def surrogates(self) -> pd.DataFrame:
        """Return the surrogate splits, which route a row whose value for the primary split is missing.

        Returns
        -------
        pandas.DataFrame
            A row for each surrogate split of each node, in the order in which they are tried.

        Examples
        --------
        $load_iris
        >>> model = dasktree.DecisionTreeClassifier(max_depth=1, max_surrogates=2).fit(X, y)
        >>> model.surrogates()["feature"].tolist()
        ['petal width (cm)', 'sepal length (cm)']
        """
        return build_surrogate_frame(self._model)

    def _build_learner(self, seed: int, sample_weight: Any = None) -> TreeLearner:
        if self.pruning == "error_based" and not is_classifier(self):
            raise ValueError(
                f'pruning="error_based" needs classes, but {type(self).__name__} is a regressor. Use '
                '"cost_complexity" or another pruning method.'
            )
        arguments = self._get_learner_arguments(seed)
        pruning_arguments = {name: arguments.pop(name) for name in _PRUNING_CONSTRAINTS}
        pruner = Pruner(**pruning_arguments, records_ccp_path=self._records_ccp_path)
        if pruner.uses_held_out_rows and not isinstance(pruner.cv, int | None):
            pruner = replace(pruner, cv=_resolve_fold_indices(self.cv, sample_weight))
        return self._learner_type(**arguments, pruner=pruner)

    @property
    def _size_limit_warning(self) -> str:
        return format_leaf_limit_warning(self._learner_type.default_max_leaves)


def _resolve_fold_indices(cv: Any, sample_weight: Any) -> Array:
    """Return each training row's zero-based fold, from fold labels or from (train, test) splits."""
    if len(cv) and isinstance(next(iter(cv)), list | tuple):
        fold_indices = _convert_splits_to_fold_indices(cv)
    else:
        fold_indices = pd.factorize(np.asarray(cv).ravel(), sort=True, use_na_sentinel=False)[0]
    if isinstance(sample_weight, np.ndarray | pd.Series | list) and len(sample_weight) == len(fold_indices):
        # Rows of zero weight are dropped when the data is binned.
        fold_indices = fold_indices[np.asarray(sample_weight) != 0]
    n_folds = len(np.unique(fold_indices))
    if fold_indices.max(initial=0) >= _MAX_FOLDS or n_folds < 2:
        raise ValueError(f"cv must define from 2 to {_MAX_FOLDS} folds; got {n_folds:,}.")
    return fold_indices.astype(np.int16)


def _convert_splits_to_fold_indices(splits: Any) -> Array:
    row_indices = np.concatenate([np.asarray(rows, np.int64) for split in splits for rows in split])
    fold_indices = np.full(row_indices.max() + 1, _NEVER_HELD_OUT)
    for fold_index, (train, test) in enumerate(splits):
        if (
            row_indices.min() < 0
            or (fold_indices[test] >= 0).any()
            or len(np.union1d(train, test)) < len(fold_indices)
        ):
            raise ValueError(
                f"Split {fold_index} of cv is invalid: the splits must have non-negative row indices, test "
                "no row twice, and each train on all the rows that it does not test."
            )
        fold_indices[test] = fold_index
    return fold_indices
