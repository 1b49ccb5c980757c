"""Configured estimators that together cover every kind of split, leaf model and pruning method."""

from sklearn.base import is_classifier

import dasktree as dt

CROSS_VALIDATED = {"max_depth": 4, "cv": 3}
UNPRUNED = {"max_depth": 4, "pruning": None}
PRIORS_AND_COSTS = {"priors": {"A": 0.5, "B": 0.2, "C": 0.3}, "costs": {("C", "A"): 3.0}}
CASES = {
    "cart": dt.DecisionTreeClassifier(
        criterion="twoing",
        max_surrogates=3,
        cp=1e-4,
        pruning="cost_complexity",
        **PRIORS_AND_COSTS,
        **CROSS_VALIDATED,
    ),
    "cart-linear": dt.DecisionTreeRegressor(linear_splits=True, max_surrogates=1, max_depth=3),
    "cart-deep": dt.DecisionTreeRegressor(max_surrogates=1, min_samples_leaf=40, pruning="mdl"),
    "id3": dt.ID3Classifier(max_depth=3, pruning="reduced_error"),
    "c45": dt.C45Classifier(max_depth=6, min_samples_leaf=10),
    "aid": dt.AIDRegressor(pruning="significance"),
    "thaid": dt.THAIDClassifier(criterion="delta", max_depth=5),
    "chaid": dt.CHAIDClassifier(),
    "chaid-regressor": dt.CHAIDRegressor(),
    "ctree": dt.CTreeClassifier(max_depth=5, max_surrogates=2),
    "ctree-regressor": dt.CTreeRegressor(max_depth=5),
    "fact": dt.FACTClassifier(max_depth=4),
    "fact-linear": dt.FACTClassifier(max_depth=3, linear_splits=True),
    "quest": dt.QUESTClassifier(**PRIORS_AND_COSTS, **CROSS_VALIDATED),
    "quest-linear": dt.QUESTClassifier(linear_splits=True, **UNPRUNED),
    "cruise": dt.CRUISEClassifier(**UNPRUNED),
    "cruise-discriminant": dt.CRUISEClassifier(interactions=False, leaf_model="discriminant", **UNPRUNED),
    "guide": dt.GUIDEClassifier(linear_splits="first", **CROSS_VALIDATED),
    "guide-kernel": dt.GUIDEClassifier(leaf_model="kernel", **UNPRUNED),
    "guide-neighbors": dt.GUIDEClassifier(leaf_model="nearest_neighbors", **UNPRUNED),
    "guide-regressor": dt.GUIDERegressor(**CROSS_VALIDATED),
    "guide-stepwise": dt.GUIDERegressor(leaf_model="stepwise", **CROSS_VALIDATED),
    "guide-robust": dt.GUIDERegressor(
        leaf_model="polynomial", criterion="least_median", max_depth=2, pruning=None
    ),
    "bagging": dt.BaggingClassifier(dt.C45Classifier(max_depth=3), n_estimators=3),
    "bagging-regressor": dt.BaggingRegressor(
        dt.GUIDERegressor(leaf_model="simple", max_depth=2, cv=2), n_estimators=2
    ),
    "m5": dt.M5Regressor(max_depth=3),
    "m5-prime": dt.M5PrimeRegressor(min_samples_leaf=10),
    "mars": dt.MARSRegressor(max_terms=15, max_degree=2, cubic=True),
    "oner": dt.OneRClassifier(),
    "covering": dt.SequentialCoveringClassifier(max_rules=9, min_samples_leaf=0.05),
    "ripper": dt.RipperClassifier(max_rules=6, n_optimizations=1),
    "bayesian-rules": dt.BayesianRuleListClassifier(max_iter=300),
    "boosting": dt.GradientBoostingClassifier(n_estimators=3, max_depth=3),
    "boosting-vector-leaves": dt.GradientBoostingClassifier(
        n_estimators=3, max_depth=3, multi_strategy="multi_output_tree"
    ),
    "boosting-regressor": dt.GradientBoostingRegressor(n_estimators=3, learning_rate=0.5, max_depth=3),
    "forest": dt.RandomForestClassifier(n_estimators=3, max_depth=4),
    "forest-regressor": dt.RandomForestRegressor(n_estimators=3, max_depth=4),
    "extra-trees": dt.ExtraTreesClassifier(n_estimators=3, max_depth=4),
    "extra-trees-regressor": dt.ExtraTreesRegressor(n_estimators=3, max_depth=4),
}
"""Unfitted estimators for the data of `make_loans`, by test id. Clone one before fitting it."""


def get_target_name(estimator):
    """Return the column of `make_loans` that is the target for the estimator's task."""
    return "grade" if is_classifier(estimator) else "risk"
