"""RIPPER (Cohen 1995), with the details of Weka's JRip.

Classes are handled from the rarest to the most frequent, and the last one becomes the default. For each rule,
the uncovered rows are divided at random into a growing set and a pruning set. The rule is grown on the first
by FOIL's information gain, and pruned to its best prefix on the second. The description length of the rules
and their errors decides when to stop, and drives the optimization rounds that revise and delete rules.

A *node* is the id under which `RuleCoverage` tracks the rows that satisfy a prefix of a rule.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count

import numpy as np

from dasktree.data.metadata import DatasetMetadata
from dasktree.engine import array_math
from dasktree.engine.block_state import IN_BAG, OUT_OF_BAG
from dasktree.engine.executor import Executor
from dasktree.engine.fixed_point import SUM, WEIGHT
from dasktree.engine.sampling import RowSample
from dasktree.learners.parameters import derive_seeds
from dasktree.learners.rules.base import MAX_RULES, LearnedRules, RuleCountCallback, RuleListLearner
from dasktree.learners.rules.conditions import CandidateConditions
from dasktree.learners.rules.coverage import ROOT, Rule, RuleCoverage
from dasktree.learners.task import Task
from dasktree.stats.array_ops import argmax_with_tolerance
from dasktree.utils.typing import Array

_SPLIT_SEED_PURPOSE = "rules"
_DEFAULT_RULES_PER_CLASS = 100  # Without a limit, the time would grow faster than the number of rows.
_MAX_SURPLUS_BITS = 64  # A class gets no more rules once its description exceeds its shortest by this much.
_GAIN_TOLERANCE = 1e-9  # In bits. A smaller gain may be pure rounding error.
_REDUNDANCY_FACTOR = 0.5  # Only this fraction of a rule's bits counts, because conditions are redundant.
# A set of rows is summarized by an array of two weights: that of the current class, and that of all classes.
_POSITIVE, _TOTAL = range(2)


@dataclass(frozen=True, kw_only=True)
class RipperLearner(RuleListLearner):
    """Learns a rule list with RIPPER."""

    max_rules: int | None
    max_conditions: int | None
    min_samples_leaf: int | float
    prune_size: float
    n_optimizations: int

    def learn_rules(self, executor: Executor, task: Task, report_n_rules: RuleCountCallback) -> LearnedRules:
        coverage, metadata = RuleCoverage(executor, task.root_init), executor.metadata
        class_weights = coverage.compute_sums([ROOT])[0, SUM:]
        # Each category yields one condition, and each value of an ordered feature yields two.
        n_values = np.diff(coverage.compute_bin_statistics(ROOT).non_missing.pair_offsets)
        n_possible_conditions = max(int((n_values * np.where(metadata.is_categorical, 1, 2)).sum()), 1)
        growing_sets = (
            RowSample(1 - self.prune_size, derive_seeds(self.random_state, index, 1, _SPLIT_SEED_PURPOSE)[0])
            for index in count()
        )
        # Comparing in float32 keeps rounding from breaking ties between classes.
        class_order = class_weights.astype(np.float32).argsort(kind="stable").tolist()
        n_rule_classes = len(class_order) - 1
        max_rules = self.max_rules or min(_DEFAULT_RULES_PER_CLASS * n_rule_classes, MAX_RULES)

        rules, reached_limit = list[Rule](), False
        for index, label in enumerate(class_order[:-1]):
            rule_set = _ClassRuleSet(
                metadata=metadata,
                coverage=coverage,
                growing_sets=growing_sets,
                label=label,
                max_rules=(max_rules - len(rules)) // (n_rule_classes - index),
                max_conditions=self.max_conditions,
                min_positive_weight=task.resolve_weight(self.min_samples_leaf),
                false_positive_fraction=class_weights[label] / class_weights[class_order[index:]].sum(),
                n_possible_conditions=n_possible_conditions,
            )
            for _ in range(self.n_optimizations + 1):  # The first iteration has no rules to revise.
                rule_set.revise_rules()
                rule_set.add_rules()
                rule_set.delete_rules()
                report_n_rules(len(rules) + len(rule_set.rules))
            rules += rule_set.rules
            reached_limit |= rule_set.reached_limit
        return LearnedRules(rules, reached_limit)


@dataclass(kw_only=True)
class _ClassRuleSet:
    """The rules of one class. Between method calls, all of them are marked in `coverage`."""

    metadata: DatasetMetadata
    coverage: RuleCoverage
    growing_sets: Iterator[RowSample]
    """Yields a new random growing set for each rule."""
    label: int
    max_rules: int
    max_conditions: int | None
    min_positive_weight: float
    false_positive_fraction: float
    """The expected fraction of the errors that are false positives."""
    n_possible_conditions: int

    def __post_init__(self) -> None:
        self.rules, self.reached_limit = list[Rule](), False
        self._initial_weights = self._sum_uncovered_weights()  # The rows that earlier classes' rules left.

    def add_rules(self) -> None:
        """Append rules until no positive row is uncovered, or the next rule is inaccurate or too costly."""
        uncovered = self._sum_uncovered_weights()
        min_length = self._compute_description_length(self.rules, uncovered)
        while uncovered[_POSITIVE] > 0:
            self.coverage.reset_uncovered(next(self.growing_sets))
            rule, covered = self._grow_and_prune_rule((), prunes_by_accuracy=False)
            length = self._compute_description_length([*self.rules, rule], uncovered - covered)
            if not rule or _is_inaccurate(covered) or length > min_length + _MAX_SURPLUS_BITS:
                return
            if len(self.rules) >= self.max_rules:
                self.reached_limit = length < min_length
                return
            self.rules.append(rule)
            self.coverage.mark_covered(rule)
            uncovered, min_length = uncovered - covered, min(min_length, length)

    def revise_rules(self) -> None:
        """Replace each rule by the best of itself, an extension of it, and a new rule.

        The variants are learned on the rows that no other rule covers, and compared by description length.
        """
        uncovered = self._sum_uncovered_weights()
        for index, rule in enumerate(self.rules):
            self.coverage.unmark_covered(rule)
            self.coverage.reset_uncovered(next(self.growing_sets))
            rule_node = self.coverage.filter_rows(ROOT, rule)[-1]
            covered = (self._sum_weights([rule_node], IN_BAG) + self._sum_weights([rule_node], OUT_OF_BAG))[0]
            available = uncovered + covered
            variants = [
                (rule, covered),
                self._grow_and_prune_rule(rule, prunes_by_accuracy=True),
                self._grow_and_prune_rule((), prunes_by_accuracy=True),
            ]
            lengths = [
                self._compute_description_length([variant], available - weights) if variant else math.inf
                for variant, weights in variants
            ]
            self.rules[index], covered = variants[int(argmax_with_tolerance(-np.array(lengths)))]
            self.coverage.mark_covered(self.rules[index])
            uncovered = available - covered

    def delete_rules(self) -> None:
        """Starting from the last rule, delete those that are inaccurate or do not shorten the description."""
        uncovered = self._sum_uncovered_weights()
        for index, rule in reversed(list(enumerate(self.rules))):
            self.coverage.unmark_covered(rule)
            uncovered_without = self._sum_uncovered_weights()
            length_without = self._compute_description_length([], uncovered_without)
            length_with = self._compute_description_length([rule], uncovered)
            if length_without <= length_with or _is_inaccurate(uncovered_without - uncovered):
                del self.rules[index]
                uncovered = uncovered_without
            else:
                self.coverage.mark_covered(rule)

    def _sum_weights(self, nodes: list[int], bag: int) -> Array:
        """Return the (n_nodes, 2) positive and total weights of the nodes' growing or pruning rows."""
        return self.coverage.compute_sums(nodes, bag)[:, [SUM + self.label, WEIGHT]]

    def _sum_uncovered_weights(self) -> Array:
        """Return the positive and total weight of the uncovered rows. This discards all nodes."""
        self.coverage.reset_uncovered()
        return self._sum_weights([ROOT], IN_BAG)[0]

    def _grow_and_prune_rule(self, initial_rule: Rule, prunes_by_accuracy: bool) -> tuple[Rule, Array]:
        """Extend `initial_rule` on the growing set, and keep its best prefix on the pruning set.

        The best prefix has the highest accuracy or else the highest Laplace-smoothed precision. Return it,
        and the weights of the uncovered rows that it covers in both sets together.
        """
        rule, prefix_nodes = self._grow_rule(initial_rule)
        if not rule:
            return rule, np.zeros(2)
        pruning_weights = self._sum_weights(prefix_nodes, OUT_OF_BAG)
        positives, totals = pruning_weights.T
        scores = 2 * positives - totals if prunes_by_accuracy else (positives + 1) / (totals + 2)
        last = int(argmax_with_tolerance(scores))
        return rule[: last + 1], pruning_weights[last] + self._sum_weights([prefix_nodes[last]], IN_BAG)[0]

    def _grow_rule(self, rule: Rule) -> tuple[Rule, list[int]]:
        """Add conditions by FOIL's information gain. Return the rule and the node of each prefix."""
        nodes = self.coverage.filter_rows(ROOT, rule)
        while len(rule) < (self.max_conditions or math.inf):
            bin_stats = self.coverage.compute_bin_statistics(nodes[-1])
            node_sums = bin_stats.sum_by_pair(bin_stats.statistics)[:, 0]
            node_positives, node_weight = node_sums[SUM + self.label], node_sums[WEIGHT]
            candidates = CandidateConditions.from_bin_statistics(self.metadata, bin_stats, self.label)
            positives, covered = candidates.positive_weights.ravel(), candidates.covered_weights.ravel()
            precisions = (positives + 1) / (covered + 1)
            gains = positives * array_math.log2(precisions * (node_weight + 1) / (node_positives + 1))
            if gains.max(initial=0) <= _GAIN_TOLERANCE:
                break
            best = int(argmax_with_tolerance(gains))
            if positives[best] < self.min_positive_weight:
                break
            condition = candidates.build_condition(self.metadata, best)
            rule += (condition,)
            nodes.append(self.coverage.filter_rows(nodes[-1], [condition])[-1])
        return rule, nodes[1:]

    def _compute_description_length(self, rules: list[Rule], uncovered: Array) -> float:
        """Return the bits that encode `rules`, plus the errors when the rows `uncovered` remain.

        A caller that compares two rule sets may omit the rules that they have in common.
        """
        false_negatives, uncovered_weight = np.maximum(uncovered, 0)
        true_positives, covered_weight = np.maximum(self._initial_weights - uncovered, 0)
        false_positives = max(covered_weight - true_positives, 0)
        exception_bits = compute_exception_bits(
            self.false_positive_fraction, covered_weight, uncovered_weight, false_positives, false_negatives
        )
        rule_bits = sum(compute_rule_bits(len(rule), self.n_possible_conditions) for rule in rules if rule)
        return exception_bits + rule_bits


def _is_inaccurate(covered: Array) -> bool:
    """Return whether at least half of the weight that a rule covers belongs to other classes."""
    return 2 * covered[_POSITIVE] <= covered[_TOTAL]


def compute_exception_bits(
    false_positive_fraction: float,
    covered_weight: float,
    uncovered_weight: float,
    false_positives: float,
    false_negatives: float,
) -> float:
    """Return the bits that identify the misclassified rows.

    Of the covered and the uncovered rows, the smaller group is encoded with its observed error rate, and the
    larger group with the rate that `false_positive_fraction` predicts.
    """
    errors = false_positives + false_negatives
    if covered_weight > uncovered_weight:
        covered_error_rate = false_positive_fraction * errors / covered_weight
        uncovered_error_rate = false_negatives / (uncovered_weight or 1)
    else:
        covered_error_rate = false_positives / (covered_weight or 1)
        uncovered_error_rate = (1 - false_positive_fraction) * errors / (uncovered_weight or 1)
    covered_bits = _compute_subset_bits(covered_weight, false_positives, covered_error_rate)
    uncovered_bits = _compute_subset_bits(uncovered_weight, false_negatives, uncovered_error_rate)
    return array_math.log2(covered_weight + uncovered_weight + 1) + (covered_bits + uncovered_bits)


def compute_rule_bits(n_conditions: int, n_possible_conditions: int) -> float:
    """Return the bits that encode a rule's length and which of the possible conditions it has."""
    length_bits = array_math.log2(n_conditions)
    if n_conditions > 1:
        length_bits += 2 * array_math.log2(length_bits)
    subset_bits = _compute_subset_bits(
        n_possible_conditions, n_conditions, n_conditions / n_possible_conditions
    )
    return _REDUNDANCY_FACTOR * (length_bits + subset_bits)


def _compute_subset_bits(set_size: float, subset_size: float, probability: float) -> float:
    """Return the bits that identify a subset, if each element belongs to it with `probability`."""
    probability = min(max(probability, 1e-15), 1 - 1e-15)
    n_excluded = max(set_size - subset_size, 0)
    return -subset_size * array_math.log2(probability) - n_excluded * array_math.log2(1 - probability)
