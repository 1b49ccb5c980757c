"""CHAID's merging of similar categories, and the Bonferroni adjustment for having merged them (Kass 1980).

Each category starts as a group. The two groups that differ least are merged until all differ significantly.
Any two groups of a *nominal* feature may merge, but only adjacent ones of an *ordinal* feature. A *floating*
feature is an ordinal one with missing values, whose group may merge with any other.

Groups are compared by Pearson's chi-square test in classification, and by an ANOVA F test in regression.
Pairwise p-values are cached, so a feature with c categories takes O(c^2) tests.

Many features of many nodes are processed together, each as one (node, feature) *pair*. An *entry* is one
initial group of a pair, and the entry with bin 0 holds the missing values.
"""

import math

import numpy as np

from dasktree.engine import array_math
from dasktree.engine.scalar_math import lgamma, log
from dasktree.stats.bin_statistics import BinStatistics
from dasktree.stats.significance import compute_chi_square_log_p, compute_f_log_p, compute_pearson_statistic
from dasktree.utils.jit import helper, kernel
from dasktree.utils.typing import Array

MAX_GROUPS = 65
"""The maximum number of initial groups of a feature, including that of the missing values."""
_NO_GROUP = -1
_ROUNDING_TOLERANCE = 1e-12


def merge_categories(
    categories: BinStatistics,
    sums: Array,
    n_categories: Array,
    is_nominal: Array,
    is_classification: bool,
    alpha: float,
    min_weight: float,
) -> tuple[Array, Array, Array]:
    """Merge the categories of each (node, feature) pair, and test the resulting split.

    `sums` has a column for each entry of `categories`. Its rows are the class weights, or the weight, sum and
    sum of squares of the standardized target. `n_categories` is each pair's category count for the Bonferroni
    adjustment, and 0 disables it. Groups merge while their p-value exceeds `alpha`, and a group whose weight
    is below `min_weight` merges regardless.

    Return each entry's branch, and each pair's statistic and adjusted log p-value, which is infinite if only
    one group remains.
    """
    branches = np.empty(len(categories.pair_indices), np.int64)
    statistics, log_p_values = np.empty((2, len(is_nominal)))
    _merge_all_pairs(
        categories.pair_offsets,
        categories.bins,
        np.ascontiguousarray(sums),
        n_categories,
        is_nominal,
        is_classification,
        array_math.log(alpha),
        min_weight,
        np.empty((len(sums), MAX_GROUPS + 2)),
        np.empty((MAX_GROUPS + 1, MAX_GROUPS + 1)),
        np.empty(len(sums)),
        branches,
        statistics,
        log_p_values,
    )
    return branches, statistics, log_p_values


@kernel
def _merge_all_pairs(
    pair_offsets: Array,
    bins: Array,
    sums: Array,
    n_categories: Array,
    is_nominal: Array,
    is_classification: bool,
    log_alpha: float,
    min_weight: float,
    group_sums: Array,
    log_p_cache: Array,
    buffer: Array,
    branches: Array,
    statistics: Array,
    log_p_values: Array,
) -> None:
    """Merge and test the categories of each pair.

    While merging, `group_ids[c]` is the group of category c. A group's id is one of its categories, so group
    g exists if and only if `group_ids[g] == g`.

    pair_offsets : int64 (n_pairs + 1,), in.
    bins : int64 (n_entries,), in.
    sums : float64 (n_sums, n_entries), in.
    n_categories : int64 (n_pairs,), in.
    is_nominal : bool (n_pairs,), in.
    group_sums : float64 (n_sums, MAX_GROUPS + 2), overwritten.
    log_p_cache : float64 (MAX_GROUPS + 1, MAX_GROUPS + 1), overwritten. NaN until two groups are compared.
    buffer : float64 (n_sums,), overwritten.
    branches : int64 (n_entries,), out.
    statistics, log_p_values : float64 (n_pairs,), out.
    """
    for pair in range(len(is_nominal)):
        start, nominal = pair_offsets[pair], is_nominal[pair]
        group_ids = branches[start : pair_offsets[pair + 1]]
        n_entries = n_groups = len(group_ids)
        is_floating = not nominal and n_entries > 0 and bins[start] == 0
        for category in range(n_entries):
            group_ids[category] = category
            log_p_cache[category, :n_entries] = np.nan
            for row in range(len(group_sums)):
                group_sums[row, category] = sums[row, start + category]

        while n_groups > 1:
            first, second = _find_closest_groups(
                group_sums, group_ids, _NO_GROUP, nominal, is_floating, is_classification, log_p_cache, buffer
            )
            if n_groups == 2 or log_p_cache[first, second] <= log_alpha:
                undersized = _find_undersized_group(group_sums, group_ids, is_classification, min_weight)
                if undersized == _NO_GROUP:
                    break
                first, second = _find_closest_groups(
                    group_sums,
                    group_ids,
                    undersized,
                    nominal,
                    is_floating,
                    is_classification,
                    log_p_cache,
                    buffer,
                )
            # Missing values join the other group, which keeps its position in the order.
            kept, absorbed = (second, first) if is_floating and first == 0 else (first, second)
            for category in range(n_entries):
                group_ids[category] = kept if group_ids[category] == absorbed else group_ids[category]
                log_p_cache[category, kept] = log_p_cache[kept, category] = np.nan
            for row in range(len(group_sums)):
                group_sums[row, kept] += group_sums[row, absorbed]
            n_groups -= 1

        workspace = log_p_cache[0]  # The cache is no longer needed.
        _convert_groups_to_branches(group_sums, is_floating, workspace, group_ids)
        statistics[pair], log_p = _test_groups(group_sums, 0, n_groups, is_classification, buffer)
        log_p += _compute_log_multiplier(n_categories[pair], n_groups, nominal, is_floating, workspace)
        log_p_values[pair] = min(log_p, 0.0) if n_groups > 1 else np.inf


@helper
def _find_closest_groups(
    group_sums: Array,
    group_ids: Array,
    required_group: int,
    is_nominal: bool,
    is_floating: bool,
    is_classification: bool,
    log_p_cache: Array,
    buffer: Array,
) -> tuple[int, int]:
    """Return the first two mergeable groups of largest p-value. One must be `required_group`, if set."""
    best, max_log_p = (_NO_GROUP, _NO_GROUP), -np.inf
    for first in range(len(group_ids)):
        if group_ids[first] != first:
            continue
        for second in range(first + 1, len(group_ids)):
            if group_ids[second] != second:
                continue
            if required_group in (_NO_GROUP, first, second):
                if math.isnan(log_p_cache[first, second]):
                    # The test needs adjacent columns, so copy both groups to the two extra ones.
                    for row in range(len(group_sums)):
                        group_sums[row, MAX_GROUPS] = group_sums[row, first]
                        group_sums[row, MAX_GROUPS + 1] = group_sums[row, second]
                    _, log_p = _test_groups(group_sums, MAX_GROUPS, MAX_GROUPS + 2, is_classification, buffer)
                    log_p_cache[first, second] = log_p
                log_p = log_p_cache[first, second]
                if best[0] == _NO_GROUP or log_p > max_log_p + _ROUNDING_TOLERANCE * (1 - max_log_p):
                    best, max_log_p = (first, second), log_p
            if not is_nominal and not (is_floating and first == 0):
                break  # Only adjacent groups may merge.
    return best


@helper
def _find_undersized_group(
    group_sums: Array, group_ids: Array, is_classification: bool, min_weight: float
) -> int:
    """Return the first group of minimum weight if that is below `min_weight`, and otherwise _NO_GROUP."""
    smallest_group, weight_limit = _NO_GROUP, min_weight
    for group in range(len(group_ids)):
        weight = 0.0
        for row in range(len(group_sums) if is_classification else 1):
            weight += group_sums[row, group]
        if group_ids[group] == group and weight < weight_limit:
            smallest_group, weight_limit = group, weight * (1 - _ROUNDING_TOLERANCE)
    return smallest_group


@helper
def _convert_groups_to_branches(
    group_sums: Array, is_floating: bool, group_branches: Array, group_ids: Array
) -> None:
    """Move the groups to the first columns of `group_sums`, and replace `group_ids` with branch indices.

    A group of only missing values gets the last branch. `group_branches` is a float64 buffer, by group id.
    """
    n_groups, is_missing_separate = 0, is_floating and group_ids[0] == 0
    for group in range(len(group_ids)):
        if group_ids[group] == group:
            group_branches[group] = n_groups - is_missing_separate
            for row in range(len(group_sums)):
                group_sums[row, n_groups] = group_sums[row, group]
            n_groups += 1
    if is_missing_separate:
        group_branches[0] = n_groups - 1
    for category in range(len(group_ids)):
        group_ids[category] = np.int64(group_branches[group_ids[category]])


@helper
def _test_groups(
    group_sums: Array, start: int, stop: int, is_classification: bool, buffer: Array
) -> tuple[float, float]:
    """Test whether the groups in columns `start` to `stop - 1` differ. Return the statistic and log p."""
    if is_classification:
        statistic, dof = compute_pearson_statistic(group_sums, start, stop, buffer)
        return statistic, compute_chi_square_log_p(statistic, dof)
    weights, sums, squares = group_sums[0], group_sums[1], group_sums[2]
    weight = total = within = between = 0.0
    for group in range(start, stop):
        weight += weights[group]
        total += sums[group]
        within += squares[group] - sums[group] ** 2 / weights[group]
    for group in range(start, stop):
        between += weights[group] * (sums[group] / weights[group] - total / weight) ** 2
    dof = stop - start - 1.0
    rounding_error = _ROUNDING_TOLERANCE * weight  # The target has unit variance in the node.
    if not (between > rounding_error and dof > 0 and weight > dof + 1):
        return 0.0, 0.0
    residual_dof = weight - dof - 1
    statistic = between / dof / (max(within, rounding_error) / residual_dof)
    return statistic, compute_f_log_p(statistic, dof, residual_dof)


@helper
def _compute_log_multiplier(
    n_categories: int, n_groups: int, is_nominal: bool, is_floating: bool, buffer: Array
) -> float:
    """Return the log of the Bonferroni multiplier: the number of ways to merge c categories into r groups.

    It is the Stirling number S(c, r) for a nominal feature, C(c - 1, r - 1) for an ordinal one, and
    C(c - 2, r - 2) + r * C(c - 2, r - 1) for a floating one.
    """
    if n_categories <= n_groups or n_groups < 2:
        return 0.0
    if is_nominal:
        # Use S(n, k) = k * S(n - 1, k) + S(n - 1, k - 1), and divide by r at each step to avoid overflow.
        stirling = buffer
        stirling[: n_groups + 1] = 0.0
        stirling[0] = 1.0
        for _ in range(n_categories):
            for k in range(n_groups, 0, -1):
                stirling[k] = (k * stirling[k] + stirling[k - 1]) / n_groups
            stirling[0] = 0.0
        return log(stirling[n_groups]) + n_categories * log(n_groups)
    log_ordinal = lgamma(n_categories) - lgamma(n_groups) - lgamma(n_categories - n_groups + 1)
    if not is_floating:
        return log_ordinal
    return log_ordinal + log((n_groups - 1 + n_groups * (n_categories - n_groups)) / (n_categories - 1))
