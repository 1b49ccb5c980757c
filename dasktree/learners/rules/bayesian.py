"""Bayesian Rule Lists (Letham et al. 2015): the rule list with the highest posterior probability.

1. The features are discretized into *items*: categories, quantile intervals and missing values.
2. Apriori mines the frequent conjunctions of items, with one pass per size. They are the candidate rules.
3. Markov chains sample lists of those rules (see `mcmc`), and the best list that any chain visited is kept.

A candidate rule is an array of item numbers. Items are numbered from 1, and the item 0, which every row
satisfies, pads shorter rules.
"""

from dataclasses import dataclass
from itertools import compress, groupby

import numpy as np

from dasktree.data.metadata import DatasetMetadata
from dasktree.engine import array_math
from dasktree.engine.executor import Executor
from dasktree.learners.parameters import derive_seeds
from dasktree.learners.rules.base import LearnedRules, RuleCountCallback, RuleListLearner
from dasktree.learners.rules.bitmaps import BuildBitmaps, CountFirstMatches, choose_weight_encoding
from dasktree.learners.rules.conditions import find_threshold_between, mark_pooled_bins
from dasktree.learners.rules.mcmc import Posterior, run_chains
from dasktree.learners.task import Task
from dasktree.model.fit_metadata import FitMetadata
from dasktree.model.node_types import Condition
from dasktree.model.sort_keys import MAX_KEY, MISSING_KEY
from dasktree.stats.node_batch import NodeBatch
from dasktree.utils.typing import Array

_CHAIN_SEED_PURPOSE = "chains"
_MAX_CANDIDATES = 10**6  # The number of conjunctions of one size whose support is counted.


@dataclass(frozen=True, kw_only=True)
class BayesianRuleListLearner(RuleListLearner):
    """Learns a rule list by sampling from the posterior over lists of frequent conjunctions."""

    min_support: float
    max_conditions: int
    n_intervals: int
    expected_rules: float
    expected_conditions: float
    alpha: float
    max_rules: int
    n_chains: int
    max_iter: int

    @property
    def pseudocount(self) -> float:
        return self.alpha

    def learn_rules(self, executor: Executor, task: Task, report_n_rules: RuleCountCallback) -> LearnedRules:
        conditions, bitmaps, posterior = self._prepare_sampling(executor, task)
        chain_seeds = derive_seeds(self.random_state, 0, self.n_chains, _CHAIN_SEED_PURPOSE)
        chains = run_chains(executor, bitmaps, posterior, chain_seeds, self.max_iter)
        best_chain = max(chains, key=lambda chain: chain.best_log_posterior)
        rules = [
            tuple(conditions[item - 1] for item in posterior.rule_items[rule] if item)
            for rule in best_chain.best_list
        ]
        fit_metadata = FitMetadata(
            log_posterior=best_chain.best_log_posterior,
            rules_by_size=posterior.n_rules_by_size[1:].tolist(),
            dirichlet_alpha=self.alpha,
            n_steps=self.max_iter,
        )
        return LearnedRules(rules, len(rules) == self.max_rules, fit_metadata)

    def _prepare_sampling(
        self, executor: Executor, task: Task
    ) -> tuple[list[Condition], BuildBitmaps, Posterior]:
        """Mine the candidate rules. Return each item's condition, the applied update, and the posterior."""
        min_weight = task.resolve_weight(float(self.min_support))
        conditions, item_bins = self._find_frequent_items(task.make_root_batch(executor), min_weight)
        bitmaps = BuildBitmaps(
            item_features=np.array([condition.feature for condition in conditions], np.int64),
            item_bins=item_bins,
            weight_encoding=choose_weight_encoding(executor),
            n_classes=len(task.empty_model.baseline),
        )
        executor.apply_update(bitmaps)
        rule_items = self._mine_rules(executor, bitmaps, min_weight)
        rule_sizes = np.count_nonzero(rule_items, axis=1)

        # The prior on a list's length is Poisson, truncated at the number of candidate rules.
        log_length_prior = _compute_log_poisson_weights(self.expected_rules, len(rule_items) + 1)
        log_length_prior -= log_length_prior.max()
        log_length_prior -= array_math.log(array_math.exp(log_length_prior).sum())
        log_size_weights = _compute_log_poisson_weights(self.expected_conditions, self.max_conditions + 1)
        posterior = Posterior(
            rule_items=rule_items,
            rule_sizes=rule_sizes,
            n_rules_by_size=np.bincount(rule_sizes, minlength=self.max_conditions + 1),
            log_length_prior=log_length_prior[: self.max_rules + 1],
            size_weights=array_math.exp(log_size_weights),
            alpha=float(self.alpha),
            n_weight_bits=bitmaps.weight_encoding.n_bits,
            weight_unit=bitmaps.weight_encoding.unit,
        )
        return conditions, bitmaps, posterior

    def _find_frequent_items(self, root: NodeBatch, min_weight: float) -> tuple[list[Condition], Array]:
        """Return the items that cover `min_weight`, as conditions and as an (n_items, n_bins) mask."""
        metadata, bin_stats = root.metadata, root.get_bin_statistics(root.all_features)
        is_discrete = metadata.is_nominal | metadata.is_ordinal
        quantile_groups = bin_stats.group_by_quantiles(self.n_intervals, keep_few_bins_separate=True)
        groups = np.where(is_discrete[bin_stats.pair_indices], bin_stats.bins, quantile_groups)
        group_statistics, group_indices = bin_stats.merge_bins(groups)
        has_varying_feature = np.diff(group_statistics.pair_offsets)[group_statistics.pair_indices] > 1
        frequent_groups = np.flatnonzero(
            (group_statistics.weights >= min_weight)
            & has_varying_feature
            & ~mark_pooled_bins(metadata, group_statistics)
        )
        conditions, item_bins = [], np.zeros((len(frequent_groups), metadata.max_n_bins), bool)
        for item_index, group in enumerate(frequent_groups):
            feature = int(group_statistics.pair_indices[group])
            entries = slice(bin_stats.pair_offsets[feature], bin_stats.pair_offsets[feature + 1])
            bins, members = bin_stats.bins[entries], np.flatnonzero(group_indices[entries] == group)
            item_bins[item_index, bins[members]] = True
            conditions.append(_build_condition(metadata, feature, bins, members[0], members[-1]))
        return conditions, item_bins

    def _mine_rules(self, executor: Executor, bitmaps: BuildBitmaps, min_weight: float) -> Array:
        """Return the (n_rules, max_conditions) items of all conjunctions that cover `min_weight`.

        As in Apriori, a candidate joins two frequent rules that differ only in their last item. A rule's
        items are ordered by feature, and no feature occurs twice.
        """
        item_features = [-1, *bitmaps.item_features.tolist()]
        frequent_rules: list[tuple[int, ...]] = [(item,) for item in range(1, len(item_features))]
        all_rules = list(frequent_rules)
        for size in range(2, self.max_conditions + 1):
            prefix_groups = [list(group) for _, group in groupby(frequent_rules, lambda rule: rule[:-1])]
            if sum(len(group) ** 2 // 2 for group in prefix_groups) > _MAX_CANDIDATES:
                raise ValueError(
                    f"min_support={self.min_support} gives more than {_MAX_CANDIDATES:,} candidate rules of "
                    f"{size} conditions. Increase min_support, decrease max_conditions, or use fewer "
                    "features."
                )
            candidates = [
                (*first, second[-1])
                for group in prefix_groups
                for first in group
                for second in group
                if item_features[first[-1]] < item_features[second[-1]]
            ]
            supports = _compute_supports(executor, bitmaps, np.array(candidates, np.int32).reshape(-1, size))
            frequent_rules = list(compress(candidates, supports >= min_weight))
            all_rules += frequent_rules
        padded_rules = [rule + (0,) * (self.max_conditions - len(rule)) for rule in all_rules]
        return np.array(padded_rules, np.int32).reshape(-1, self.max_conditions)


def _build_condition(
    metadata: DatasetMetadata, feature: int, bins: Array, first: int, last: int
) -> Condition:
    """Return the condition that selects bins[first : last + 1], where `bins` are the non-empty bins."""
    is_missing = bool(bins[first] == 0)
    if metadata.is_categorical[feature]:
        categories = bins[:0] if is_missing else bins[first : last + 1] - 1  # Category c is in bin c + 1.
        return Condition(feature, categories=categories, accepts_missing=is_missing)
    if is_missing:
        return Condition(feature, high=MISSING_KEY, accepts_missing=True)
    low, high = MISSING_KEY, MAX_KEY  # Unbounded on both sides.
    if bins[:first].any():
        low = find_threshold_between(metadata, feature, bins[first - 1], bins[first])
    if last + 1 < len(bins):
        high = find_threshold_between(metadata, feature, bins[last], bins[last + 1])
    return Condition(feature, low, high)


def _compute_supports(executor: Executor, bitmaps: BuildBitmaps, rule_items: Array) -> Array:
    """Return the weight that each rule covers, by counting it as a list of one rule."""
    encoding, supports = bitmaps.weight_encoding, [np.empty(0)]
    batch_size = max(executor.budget.pass_bytes // (8 * bitmaps.n_classes), 1)
    for start in range(0, len(rule_items), batch_size):
        lists = rule_items[start : start + batch_size].reshape(-1, 1, rule_items.shape[1])
        shape = len(lists), 1, bitmaps.n_classes
        query = CountFirstMatches(lists, np.ones(len(lists), np.int64), encoding.n_bits, shape)
        supports.append(executor.run_query(query).sum(axis=(1, 2)) * encoding.unit)
    return np.concatenate(supports)


def _compute_log_poisson_weights(mean: float, n_values: int) -> Array:
    """Return the log Poisson probabilities of 0 to n_values - 1, up to an additive constant."""
    return np.append(0.0, (array_math.log(mean) - array_math.log(np.arange(1, n_values))).cumsum())
