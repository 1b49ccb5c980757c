"""The base class of the rule-list learners, and the conversion of a rule list to a tree.

A rule list is stored as a chain-shaped tree, so that prediction, explanation and export need no special case.
Each rule is an internal node whose first child is the rule's leaf, and whose second child is the next rule.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import NamedTuple

import numpy as np

from dasktree.engine.executor import Executor, Progress, ProgressCallback, Snapshot
from dasktree.engine.fixed_point import COUNT, SUM, WEIGHT
from dasktree.learners.rules.coverage import ROOT, Rule, RuleCoverage
from dasktree.learners.task import BaseLearner, Task
from dasktree.learners.weights import restore_weight_units
from dasktree.model.ensemble import Ensemble, ModelKind
from dasktree.model.fit_metadata import FitMetadata
from dasktree.model.node_types import Conjunction, SplitInfo, to_object_array
from dasktree.model.sort_keys import MAX_KEY
from dasktree.model.tree import Tree
from dasktree.stats.split_builders import compute_impurity_gains
from dasktree.utils.typing import Array

MAX_RULES = 2000
"""The upper limit on `max_rules`."""

RuleCountCallback = Callable[[int], None]
"""Receives the number of rules that have been learned so far."""


class LearnedRules(NamedTuple):
    """The result of a rule learner's search."""

    rules: list[Rule]
    """In the order of the list, without the default rule."""
    reached_limit: bool
    """Whether the limit on the number of rules stopped the search."""
    fit_metadata: FitMetadata = FitMetadata()


@dataclass(frozen=True, kw_only=True)
class RuleListLearner(BaseLearner, ABC):
    """A subclass finds the rules. This class estimates their class probabilities and builds the model."""

    random_state: int

    @abstractmethod
    def learn_rules(self, executor: Executor, task: Task, report_n_rules: RuleCountCallback) -> LearnedRules:
        """Search for the rules."""

    @property
    def pseudocount(self) -> float:
        """The weight that is added to each class of each rule when estimating probabilities."""
        return 0.0

    def __call__(
        self, start: Snapshot | None, executor: Executor, report_progress: ProgressCallback
    ) -> Ensemble:
        """Fit the model. Only a finished model is ever saved, so a snapshot `start` is returned as it is."""
        task = self.make_task(executor, start=start)
        if start:
            return start.model

        def report_n_rules(n_rules: int) -> None:
            report_progress(Progress(n_rules, None, lambda: None))

        learned = self.learn_rules(executor, task, report_n_rules)
        rule_sums = _sum_first_matches(RuleCoverage(executor, task.root_init), learned.rules)
        # Without a pseudocount, a rule that is never the first match has no prediction, and is dropped.
        is_kept = (rule_sums[:-1, COUNT] > 0) | (self.pseudocount > 0)
        tree, node_sums = build_rule_list_tree(
            list(compress(learned.rules, is_kept)), rule_sums[np.append(is_kept, True)]
        )
        n_classes = node_sums.shape[1] - SUM
        node_sums[:, SUM:] += self.pseudocount
        node_sums[:, WEIGHT] += self.pseudocount * n_classes
        if node_sums[-1, WEIGHT] == 0:  # The rules cover every row, so the default uses the overall classes.
            node_sums[-1] = node_sums[0]
        return replace(
            task.empty_model,
            trees=(restore_weight_units(task.set_node_values(tree, node_sums), task.weight_divisor),),
            reached_leaf_limit=learned.reached_limit,
            kind=ModelKind.RULE_LIST,
            fit_metadata=task.empty_model.fit_metadata | learned.fit_metadata,
        )


def _sum_first_matches(coverage: RuleCoverage, rules: Sequence[Rule]) -> Array:
    """Return the sums of the rows that each rule is the first to cover, followed by those of the default."""
    rule_sums = []
    for rule in (*rules, ()):  # The default rule has no conditions.
        coverage.reset_uncovered()
        matching_node = coverage.filter_rows(ROOT, rule)[-1]
        rule_sums.append(coverage.compute_sums([matching_node])[0])
        coverage.mark_covered(rule)
    return np.array(rule_sums)


def build_rule_list_tree(rules: Sequence[Rule], rule_sums: Array) -> tuple[Tree, Array]:
    """Return the tree of a rule list and its node sums, from the sums of each rule's and the default's rows.

    Node 2i tests rule i, and node 2i + 1 is its leaf. The last node is the default's leaf. The caller must
    convert the tree's values from class weights to predictions.
    """
    n_nodes, rule_nodes = 2 * len(rules) + 1, slice(0, -1, 2)
    node_sums = np.empty((n_nodes, rule_sums.shape[1]))
    node_sums[::2] = rule_sums[::-1].cumsum(axis=0)[::-1]  # The rows that no earlier rule covers.
    node_sums[1::2] = rule_sums[:-1]
    n_children, feature, split_info = (
        np.zeros(n_nodes, np.int64),
        np.full(n_nodes, -1),
        np.full(n_nodes, None),
    )
    n_children[rule_nodes] = 2
    feature[rule_nodes] = [rule[0].feature for rule in rules]
    split_info[rule_nodes] = to_object_array(SplitInfo(primary_test=Conjunction(rule)) for rule in rules)
    tree = Tree(
        n_children=n_children,
        feature=feature,
        missing_branch=n_children // 2,
        upper_bound=np.full(n_nodes, MAX_KEY),
        n_categories=np.zeros(n_nodes, np.int64),
        categories=np.empty(0, np.int64),
        value=node_sums[:, SUM:],
        n_samples=node_sums[:, COUNT].astype(np.int64),
        weight=node_sums[:, WEIGHT].copy(),
        gain=compute_impurity_gains(n_children, node_sums[1:]),
        split_info=split_info,
    )
    return tree, node_sums
