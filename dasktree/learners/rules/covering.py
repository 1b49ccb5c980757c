"""Sequential covering, as in PRISM (Cendrowska 1987).

For each class in turn, the learner grows a rule on the uncovered rows, marks the rows that it covers, and
repeats. A rule grows by adding the condition with the highest precision until it covers only that class.
Each condition costs one pass over the rows.

A *node* is the id under which `RuleCoverage` tracks the uncovered rows that satisfy the conditions so far.
`ROOT` is the node of the empty rule.
"""

from dataclasses import dataclass

import numpy as np

from dasktree.data.metadata import DatasetMetadata
from dasktree.engine.executor import Executor
from dasktree.engine.split_search import TIE_TOLERANCE
from dasktree.learners.rules.base import LearnedRules, RuleCountCallback, RuleListLearner
from dasktree.learners.rules.conditions import CandidateConditions
from dasktree.learners.rules.coverage import ROOT, Rule, RuleCoverage
from dasktree.learners.task import Task
from dasktree.stats.array_ops import argmax_with_tolerance, safe_divide
from dasktree.utils.typing import Array

# With noisy labels, a pure rule covers very few rows. So on large datasets, a rule must by default cover a
# fraction of the weight.
_LARGE_DATASET_WEIGHT = 10_000
_DEFAULT_MIN_COVERAGE = 0.01


@dataclass(frozen=True, kw_only=True)
class SequentialCoveringLearner(RuleListLearner):
    """Learns a rule list greedily. The fields are parameters of `SequentialCoveringClassifier`."""

    max_rules: int
    max_conditions: int | None
    min_samples_leaf: int | float | None

    def learn_rules(self, executor: Executor, task: Task, report_n_rules: RuleCountCallback) -> LearnedRules:
        coverage, rules, reached_limit = RuleCoverage(executor, task.root_init), list[Rule](), False
        default_min_size = _DEFAULT_MIN_COVERAGE if task.total_weight >= _LARGE_DATASET_WEIGHT else 0
        min_weight = task.resolve_weight(self.min_samples_leaf or default_min_size)
        n_classes = len(task.empty_model.baseline)
        for label in range(n_classes):
            coverage.unmark_all()
            # The remaining classes get equal parts of the remaining rules. One more rule is grown, only to
            # find out whether the limit mattered.
            max_class_rules = (self.max_rules - len(rules)) // (n_classes - label)
            for n_grown in range(max_class_rules + 1):
                rule, class_weights = self._grow_rule(executor.metadata, coverage, label, min_weight)
                if not rule:
                    break
                if n_grown == max_class_rules:
                    reached_limit = True
                    break
                coverage.mark_covered(rule)
                # If another class dominates the rule's rows, they are left to the rules of that class.
                if class_weights[label] >= class_weights.max() * (1 - TIE_TOLERANCE):
                    rules.append(rule)
                report_n_rules(len(rules))
        return LearnedRules(rules, reached_limit)

    def _grow_rule(
        self, metadata: DatasetMetadata, coverage: RuleCoverage, label: int, min_weight: float
    ) -> tuple[Rule, Array]:
        """Grow a rule for the class `label`. Return it, and the class weights of the rows it newly covers."""
        coverage.reset_uncovered()
        node, rule = ROOT, Rule()
        while True:
            bin_stats = coverage.compute_bin_statistics(node)
            # Every feature's bins add up to the node's class weights, so use those of feature 0.
            class_weights = bin_stats.sum_by_pair(bin_stats.sums)[:, 0]
            if not 0 < class_weights[label] < class_weights.sum() or len(rule) == self.max_conditions:
                return rule, class_weights
            candidates = CandidateConditions.from_bin_statistics(metadata, bin_stats, label)
            positives, covered = candidates.positive_weights.ravel(), candidates.covered_weights.ravel()
            precisions = safe_divide(positives, covered) * (covered >= min_weight)
            if precisions.max(initial=0) < class_weights[label] / class_weights.sum() * (1 - TIE_TOLERANCE):
                return rule, class_weights
            # Among equally precise conditions, prefer the one that covers the most positives.
            has_max_precision = precisions >= precisions.max() * (1 - TIE_TOLERANCE)
            best = int(argmax_with_tolerance(np.where(has_max_precision, positives, 0)))
            condition = candidates.build_condition(metadata, best)
            rule += (condition,)
            node = coverage.filter_rows(node, [condition])[-1]
