"""Rule-based classifiers: OneR, sequential covering, RIPPER and Bayesian rule lists."""

from typing import ClassVar

from sklearn.utils import Tags

from dasktree.estimators.parameters import (
    DEFAULT_CONSTRAINTS,
    OPEN_UNIT_INTERVAL,
    POSITIVE,
    POSITIVE_INTEGER,
    PROBABILITY,
    define_parameters,
    make_integer_constraint,
)
from dasktree.estimators.supervised import Classifier, Supervised
from dasktree.learners.rules.base import MAX_RULES
from dasktree.learners.rules.bayesian import BayesianRuleListLearner
from dasktree.learners.rules.covering import SequentialCoveringLearner
from dasktree.learners.rules.one_r import OneRLearner
from dasktree.learners.rules.ripper import RipperLearner

_RULE_COUNT = make_integer_constraint(1, MAX_RULES)


@define_parameters
class OneRClassifier(Classifier, Supervised):
    """Holte's OneR, a baseline classifier that uses a single feature.

    Each value or interval of a feature predicts its majority class. The feature with the fewest training
    errors is selected.

    Parameters
    ----------
    min_samples_leaf : int or float, default=6
        An interval of a numeric feature is extended until its majority class has this weight. A float is a
        fraction of the total weight.
    n_intervals : int or None, default=None
        If given, each numeric feature is discretized into this many quantile intervals instead.
    $weight_and_run_parameters

    Attributes
    ----------
    $classifier_attributes

    References
    ----------
    R. C. Holte (1993), "Very Simple Classification Rules Perform Well on Most Commonly Used Datasets".

    Examples
    --------
    $load_iris
    >>> dasktree.OneRClassifier().fit(X, y).score(X, y)
    0.96
    """

    _learner_type = OneRLearner
    _progress_unit = "level"
    _parameter_constraints: ClassVar = {"n_intervals": [make_integer_constraint(2), None]}

    min_samples_leaf: int | float = 6
    n_intervals: int | None = None
    frequency_weights: bool = False

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.poor_score = True  # It is a baseline, which other models should outperform.
        return tags


@define_parameters
class BaseRuleList(Supervised):
    """Base class of the ordered rule lists, in which the first matching rule gives the prediction."""

    _progress_unit = "rule"
    _parameter_constraints: ClassVar = {"max_rules": [_RULE_COUNT]}

    max_rules: int | None = 1000
    frequency_weights: bool = False

    @property
    def _size_limit_warning(self) -> str:
        limit = f"max_rules={self.max_rules}" if self.max_rules else "the default limit"
        return f"The list was truncated by {limit}. Increase max_rules to learn more rules."


@define_parameters
class SequentialCoveringClassifier(Classifier, BaseRuleList):
    """A rule list that is learned by sequential covering, as in PRISM.

    For each class, it repeatedly adds the most precise rule for the rows that the class's earlier rules do
    not cover.

    Parameters
    ----------
    max_rules : int, default=1000
        The maximum number of rules, which is divided among the classes.
    max_conditions : int or None, default=None
        The maximum number of conditions in a rule. None means no limit.
    min_samples_leaf : int, float or None, default=None
        The minimum weight that a rule must cover. A float is a fraction of the total weight. None means one
        row, as in PRISM, or 1% if there are at least 10,000 rows.
    $weight_and_run_parameters

    Attributes
    ----------
    $classifier_attributes

    References
    ----------
    J. Cendrowska (1987), "PRISM: An Algorithm for Inducing Modular Rules".

    Examples
    --------
    $load_iris
    >>> model = dasktree.SequentialCoveringClassifier(min_samples_leaf=10).fit(X, y)
    >>> round(model.score(X, y), 2)
    0.97
    """

    _learner_type = SequentialCoveringLearner
    _parameter_constraints: ClassVar = {"min_samples_leaf": [*DEFAULT_CONSTRAINTS["min_samples_leaf"], None]}

    max_conditions: int | None = None
    min_samples_leaf: int | float | None = None


@define_parameters
class RipperClassifier(Classifier, BaseRuleList):
    """Cohen's RIPPER rule learner, as implemented in Weka's JRip.

    Rules are grown, pruned and optimized for one class at a time, starting with the rarest. The most frequent
    class gets no rules, and is the default prediction.

    Parameters
    ----------
    max_rules : int or None, default=None
        The maximum number of rules, which is divided among the classes. None allows 100 for each class.
    max_conditions : int or None, default=None
        The maximum number of conditions in a rule. None means no limit.
    min_samples_leaf : int or float, default=2
        The minimum weight that a rule must cover in its class. A float is a fraction of the total weight.
    prune_size : float, default=1/3
        The fraction of the rows that is held out to prune each rule.
    n_optimizations : int, default=2
        The number of optimization passes, each of which revises every rule.
    $weight_and_run_parameters

    Attributes
    ----------
    $classifier_attributes

    References
    ----------
    W. W. Cohen (1995), "Fast Effective Rule Induction".

    Examples
    --------
    $load_iris
    >>> round(dasktree.RipperClassifier().fit(X, y).score(X, y), 2)
    0.97
    """

    _learner_type = RipperLearner
    _parameter_constraints: ClassVar = {
        "max_rules": [_RULE_COUNT, None],
        "prune_size": [OPEN_UNIT_INTERVAL],
        "n_optimizations": [make_integer_constraint(0)],
    }

    max_rules: int | None = None
    max_conditions: int | None = None
    min_samples_leaf: int | float = 2
    prune_size: float = 1 / 3
    n_optimizations: int = 2


@define_parameters
class BayesianRuleListClassifier(Classifier, BaseRuleList):
    """The Bayesian Rule Lists of Letham, Rudin, McCormick and Madigan.

    Candidate rules are frequent conjunctions of conditions. Markov chain Monte Carlo searches over lists of
    them, and the model is the list with the highest posterior probability that any chain visits. `rules`
    reports 95% credible intervals.

    Parameters
    ----------
    max_rules : int, default=30
        The maximum number of rules in the list.
    min_support : float, default=0.1
        The minimum fraction of the total weight that a candidate rule must cover.
    max_conditions : int, default=2
        The maximum number of conditions in a rule, from 1 to 5.
    n_intervals : int, default=3
        The number of quantile intervals into which a numeric feature is discretized.
    expected_rules : float, default=3.0
        The mean of the Poisson prior on the number of rules.
    expected_conditions : float, default=1.0
        The mean of the Poisson prior on the number of conditions in a rule.
    alpha : float, default=1.0
        The pseudo-count of each class in the Dirichlet prior on a rule's class probabilities.
    n_chains : int, default=3
        The number of Markov chains.
    max_iter : int, default=50_000
        The number of steps of each chain.
    $weight_and_run_parameters

    Attributes
    ----------
    n_iter_ : int
        The number of steps of each Markov chain.
    $classifier_attributes

    References
    ----------
    B. Letham, C. Rudin, T. H. McCormick and D. Madigan (2015), "Interpretable Classifiers Using Rules and
    Bayesian Analysis: Building a Better Stroke Prediction Model".

    Examples
    --------
    $load_iris
    >>> model = dasktree.BayesianRuleListClassifier(max_iter=1000).fit(X, y)
    >>> round(model.score(X, y), 2)
    0.98
    """

    _learner_type = BayesianRuleListLearner
    _parameter_constraints: ClassVar = {
        "min_support": [PROBABILITY],
        "max_conditions": [make_integer_constraint(1, 5)],
        "n_intervals": [make_integer_constraint(2)],
        "expected_rules": [POSITIVE],
        "expected_conditions": [POSITIVE],
        "alpha": [POSITIVE],
        "n_chains": [POSITIVE_INTEGER],
        "max_iter": [POSITIVE_INTEGER],
    }

    max_rules: int = 30
    min_support: float = 0.1
    max_conditions: int = 2
    n_intervals: int = 3
    expected_rules: float = 3.0
    expected_conditions: float = 1.0
    alpha: float = 1.0
    n_chains: int = 3
    max_iter: int = 50_000

    @property
    def n_iter_(self) -> int:
        """The number of steps of each Markov chain."""
        return self._get_fit_metadata("n_steps", requirement="refitting the model")
