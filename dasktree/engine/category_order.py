"""The order in which the split search considers the categories of a high-cardinality feature.

For regression and binary classification, the best subset of categories is a prefix of the categories sorted
by mean target. With three or more classes no such order exists, and the projection of the class proportions
on their first principal component is used instead (Coppersmith et al. 1999).
"""

import numpy as np

from dasktree.engine.fixed_point import COUNT, SUM, WEIGHT, decode_statistics
from dasktree.utils.jit import helper, unsigned
from dasktree.utils.typing import Array

_N_POWER_ITERATIONS = 8
_SHELL_SORT_GAPS = (19930, 8858, 3937, 1750, 701, 301, 132, 57, 23, 10, 4, 1)


@helper
def sort_categories(
    l2: float,
    min_rows: float,
    fields: Array,
    histogram: Array,
    bin_offset: int,
    packed_sums: Array,
    statistics: Array,
    scores: Array,
    bins: Array,
) -> int:
    """Sort a feature's bins by score, and return the number of rare bins, which come first.

    l2 : added to each category's weight when its mean is computed.
    min_rows : a category with fewer rows is rare.
    fields : BitField records, in. The layout's `histogram_fields`.
    histogram : int64 (n_channels, n_total_bins), in. The feature's bins start at `bin_offset`.
    packed_sums : int64 (n_channels, capacity), overwritten.
    statistics : float64 (2, n_statistics, capacity), overwritten.
    scores : float64 (capacity,), out. The sorted scores, which are -inf for rare bins.
    bins : int64 (n_bins,), in and out.
    """
    for channel in range(len(histogram)):
        for index in range(len(bins)):
            packed_sums[channel, index] = histogram[channel, bin_offset + bins[index]]
    categories = statistics[0]
    decode_statistics(fields, COUNT, packed_sums, len(bins), categories)
    for output in range(SUM, len(categories)):
        for index in range(len(bins)):
            weight = categories[WEIGHT, index] + l2
            categories[output, index] = categories[output, index] / weight if weight > 0.0 else 0.0
    is_multiclass = len(categories) > SUM + 2
    if is_multiclass:
        _project_on_principal_component(categories, statistics[1, 0], scores[: len(bins)])
    n_rare = 0
    for index in range(len(bins)):
        if categories[COUNT, index] < min_rows:
            scores[index] = -np.inf
            n_rare += 1
        elif not is_multiclass:
            scores[index] = categories[-1, index]
    _shell_sort(scores, bins)
    return n_rare


@helper
def sort_ties_by_bin(scores: Array, bins: Array, descending: bool) -> None:
    """Sort each group of `bins` that have equal `scores` by bin index. This overwrites `scores`."""
    start = 0
    for stop in range(1, len(bins) + 1):
        if stop == len(bins) or scores[stop] > scores[start]:
            for index in range(start, stop):
                scores[index] = -bins[index] if descending else bins[index]
            _shell_sort(scores[start:stop], bins[start:stop])
            start = stop


@helper
def _project_on_principal_component(categories: Array, component: Array, scores: Array) -> None:
    """Project the class proportions on their first weighted principal component, by power iteration.

    categories : float64 (n_statistics, capacity), in and out. The rows from SUM hold class proportions,
        which are centered in place.
    component : float64 (at least n_statistics,), overwritten.
    scores : float64 (n_categories,), out.
    """
    weights, total_weight = categories[WEIGHT], 0.0
    for index in range(len(scores)):
        total_weight += weights[index]
    # The iteration starts from the class whose proportion varies the most.
    initial_label, max_variance = SUM, -1.0
    for label in range(SUM, len(categories)):
        proportions, mean, variance = categories[label], 0.0, 0.0
        for index in range(len(scores)):
            mean += weights[index] / total_weight * proportions[index]
        for index in range(len(scores)):
            proportions[index] -= mean
            variance += weights[index] * proportions[index] * proportions[index]
        if variance > max_variance:
            initial_label, max_variance = label, variance
    for index in range(len(scores)):
        scores[index] = categories[initial_label, index]
    for _ in range(_N_POWER_ITERATIONS):
        max_magnitude = 1e-300  # A positive start avoids division by zero.
        for label in range(SUM, len(categories)):
            component[label] = 0.0
            for index in range(len(scores)):
                component[label] += weights[index] * scores[index] * categories[label, index]
            max_magnitude = max(max_magnitude, abs(component[label]))
        scores[:] = 0.0
        for label in range(SUM, len(categories)):
            for index in range(len(scores)):
                scores[index] += component[label] / max_magnitude * categories[label, index]


@helper
def _shell_sort(scores: Array, bins: Array) -> None:
    """Sort both arrays by `scores`, in place. Unlike NumPy's sorts, Shell sort allocates no memory."""
    for gap in _SHELL_SORT_GAPS:
        for index in range(gap, len(bins)):
            score, bin_index, target = scores[index], bins[index], index
            while target >= gap and scores[unsigned(target - gap)] > score:
                scores[unsigned(target)] = scores[unsigned(target - gap)]
                bins[unsigned(target)] = bins[unsigned(target - gap)]
                target -= gap
            scores[unsigned(target)], bins[unsigned(target)] = score, bin_index
