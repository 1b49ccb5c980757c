"""Counts the categories of a column in bounded memory, and selects those that get a separate bin.

If a column has at most `max_categories` categories, all are selected. Otherwise the most frequent ones are,
except the very rare, and the rest are pooled in one bin. The counts of a high-cardinality column are
approximate, with errors that depend on the partitioning. When an error could affect the selection, the
candidates are counted again exactly, so the result never depends on the partitioning.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Self

import numpy as np
import pyarrow as pa

from dasktree.model.column_values import CategoricalValues, ColumnValues
from dasktree.model.string_hashing import NULL_HASH, HashIndex
from dasktree.utils.arrays import allocate_temporary
from dasktree.utils.jit import kernel, unsigned
from dasktree.utils.typing import Array

_COUNTERS_PER_CATEGORY = 32  # The summary tracks this many times `max_categories` categories.
_MAX_STRING_BYTES = 2**22
_N_COUNTER_REPLICAS = 4  # A power of two.


@dataclass(frozen=True, eq=False)
class CategoryCounts:
    """A mergeable Space-Saving summary (Metwally et al. 2005), which tracks the most frequent categories.

    A tracked category has between `counts` and `counts + max_errors` rows. An untracked one has at most
    `max_untracked_count`. The four arrays have one entry per tracked category.
    """

    max_categories: int
    strings: pa.Array | None = field(default_factory=lambda: pa.array([], pa.large_string()))
    """None once they exceed _MAX_STRING_BYTES. A `CategoryLookup` must then read the selected ones."""
    hashes: Array = field(default_factory=partial(np.empty, 0, np.uint64))
    counts: Array = field(default_factory=partial(np.empty, 0, np.int64))
    max_errors: Array = field(default_factory=partial(np.empty, 0, np.int64))
    n_rows: int = 0
    """The number of non-missing values, of all categories."""
    max_untracked_count: int = 0
    candidates: HashIndex | None = None
    """In a recount, the only categories that are counted."""
    lookup_result: tuple[str, ...] | None = None
    """The selected categories that a `CategoryLookup` found."""

    @property
    def nbytes(self) -> int:
        count_bytes = self.hashes.nbytes + self.counts.nbytes + self.max_errors.nbytes
        return count_bytes + (0 if self.strings is None else self.strings.nbytes)

    def add_values(self, values: CategoricalValues) -> Self:
        """Return a summary that also covers one batch of values."""
        hashes, counts = _count_distinct(values)
        n_rows = int(counts.sum())
        if self.candidates is not None:
            is_candidate = self.candidates.find_indices(hashes, -1, -1) >= 0
            hashes, counts = hashes[is_candidate], counts[is_candidate]
        tracked, max_untracked_count = self._select_tracked(counts)
        hashes, counts = hashes[tracked], counts[tracked]
        strings = None if self.strings is None else _find_strings(values, hashes)
        max_errors = np.zeros_like(counts)
        return self.merge(
            type(self)(self.max_categories, strings, hashes, counts, max_errors, n_rows, max_untracked_count)
        )

    def merge(self, other: Self) -> Self:
        """Return a summary of the rows of both."""
        indices = HashIndex(self.hashes).find_indices(other.hashes, -1, -1)
        common, new = np.flatnonzero(indices >= 0), np.flatnonzero(indices < 0)
        counts = np.concatenate([self.counts, other.counts[new]])
        # A category that one side does not track may have up to its `max_untracked_count` rows there.
        max_errors = np.concatenate(
            [self.max_errors + other.max_untracked_count, other.max_errors[new] + self.max_untracked_count]
        )
        counts[indices[common]] += other.counts[common]
        max_errors[indices[common]] += other.max_errors[common] - other.max_untracked_count
        tracked, max_evicted_count = self._select_tracked(counts + max_errors)
        strings = None
        if self.strings is not None and other.strings is not None:
            strings = pa.concat_arrays([self.strings, other.strings.take(new)]).take(tracked)
        return replace(
            self,
            strings=None if strings is None or strings.nbytes > _MAX_STRING_BYTES else strings,
            hashes=np.concatenate([self.hashes, other.hashes[new]])[tracked],
            counts=counts[tracked],
            max_errors=max_errors[tracked],
            n_rows=self.n_rows + other.n_rows,
            max_untracked_count=max(self.max_untracked_count + other.max_untracked_count, max_evicted_count),
        )

    def _select_tracked(self, counts: Array) -> tuple[Array, int]:
        """Return the indices of the highest counts that fit in the summary, and the highest other count."""
        max_untracked_count = _find_kth_largest(counts, _COUNTERS_PER_CATEGORY * self.max_categories + 1)
        return np.flatnonzero(counts > max_untracked_count), max_untracked_count

    @property
    def is_pooled(self) -> bool:
        """Whether the column has more than `max_categories` categories, so that some share a bin."""
        return bool(self.max_untracked_count or self.candidates) or len(self.counts) > self.max_categories

    @property
    def _min_count(self) -> float:
        """The count below which a pooled column's category is too rare to be selected.

        It is at least twice `max_untracked_count`, so every category that reaches it is tracked.
        """
        if not self.is_pooled:
            return 0
        return max(2, 2 * self.n_rows / (_COUNTERS_PER_CATEGORY * self.max_categories))

    @property
    def _selection_threshold(self) -> float:
        """The lowest count that a selected category can have."""
        return max(self._min_count, _find_kth_largest(self.counts, self.max_categories))

    def start_recount(self) -> Self | None:
        """Return an empty summary for an exact recount, or None if no error can affect the selection."""
        upper_bounds = self.counts + self.max_errors
        is_possible = upper_bounds >= self._selection_threshold
        exceeds_others = self.counts > _find_kth_largest(upper_bounds, self.max_categories + 1)
        is_certain = (self.counts >= self._min_count) & exceeds_others
        if not self.max_errors[is_possible & ~is_certain].any():
            return None
        return type(self)(self.max_categories, candidates=HashIndex(self.hashes[is_possible]))

    def select_categories(self) -> tuple[str, ...]:
        """Return the categories that get a separate bin, sorted."""
        if self.strings is None:
            assert self.lookup_result is not None
            return self.lookup_result
        mask = self.counts >= self._selection_threshold
        counts = dict(zip(self.strings.filter(mask).to_pylist(), self.counts[mask].tolist(), strict=True))
        return tuple(sorted(_select_most_frequent(counts, self.max_categories)))

    def is_subset_of(self, categories: Sequence[str]) -> bool:
        """Return whether every tracked category is in `categories`."""
        hashes = ColumnValues(pa.array(categories, pa.large_string()), "").categorical.hashes
        return bool(np.isin(self.hashes, hashes).all())

    def start_lookup(self) -> CategoryLookup:
        """Return an empty lookup of the categories that may be selected."""
        mask = self.counts >= self._selection_threshold
        return CategoryLookup(self.max_categories, self.hashes[mask], self.counts[mask], {})


@dataclass(frozen=True, eq=False)
class CategoryLookup:
    """Finds the strings of the categories to select, given the candidates' `hashes` and `counts`."""

    max_categories: int
    hashes: Array
    counts: Array
    found: Mapping[str, int]
    """The counts of the best candidates so far. Ties are broken by string, so all rows must be read."""

    def add_values(self, values: CategoricalValues) -> Self:
        """Return a lookup that has also searched one batch of values."""
        candidates = HashIndex(self.hashes).find_indices(values.hashes[: len(values.strings)], -1, -1)
        matches = np.flatnonzero(candidates >= 0)
        distinct, first_matches = np.unique(candidates[matches], return_index=True)
        strings = values.strings.take(matches[first_matches]).to_pylist()
        found = dict(zip(strings, self.counts[distinct].tolist(), strict=True))
        return self.merge(replace(self, found=found))

    def merge(self, other: Self) -> Self:
        return replace(self, found=_select_most_frequent({**self.found, **other.found}, self.max_categories))


def _select_most_frequent(counts: Mapping[str, int], max_categories: int) -> dict[str, int]:
    """Return the entries with the highest counts. Among equal counts, the lowest string comes first."""
    return dict(sorted(counts.items(), key=lambda item: (-item[1], item[0]))[:max_categories])


def _find_kth_largest(counts: Array, k: int) -> int:
    """Return the k-th largest count, starting from k = 1, or 0 if there are fewer than `k`."""
    if len(counts) < k:
        return 0
    # In a long tail most counts equal the minimum, and so many ties would make `np.partition` slow.
    minimum = counts.min()
    larger = counts[counts > minimum]
    return int(np.partition(larger, -k)[-k] if len(larger) >= k else minimum)


def _find_strings(values: CategoricalValues, hashes: Array) -> pa.Array:
    """Return the string that has each of `hashes`, all of which must occur in `values`."""
    other_index = len(hashes)  # Null and all other strings map to this extra entry.
    indices = HashIndex(hashes).find_indices(values.hashes, other_index, other_index)
    occurrences = np.empty(len(hashes) + 1, np.int64)
    _find_last_occurrences(indices, occurrences)
    return values.strings.take(occurrences[:other_index]).cast(pa.large_string())


def _count_distinct(values: CategoricalValues) -> tuple[Array, Array]:
    """Return the sorted distinct hashes of the non-missing values, and the row count of each."""
    hashes = allocate_temporary(len(values.hashes), np.uint64)
    counts = allocate_temporary(len(values.hashes), np.int64)
    if values.codes is None:  # There is one hash per row, rather than one per dictionary entry.
        hashes[:] = values.hashes
        hashes.sort()
        counts.fill(1)
    else:
        code_counts = np.zeros((len(hashes), _N_COUNTER_REPLICAS), np.int64)
        _count_codes(values.codes, code_counts)
        order = values.hashes.argsort()
        hashes[:], counts[:] = values.hashes[order], code_counts.sum(axis=1)[order]
    n_distinct = _merge_equal_hashes(hashes, counts)
    return hashes[:n_distinct], counts[:n_distinct]


@kernel
def _count_codes(codes: Array, counts: Array) -> None:
    """Count dictionary codes. Adjacent rows use different copies of a counter, to avoid store stalls.

    codes : integer (n_rows,), in.
    counts : int64 (n_codes, _N_COUNTER_REPLICAS), in and out.
    """
    for row in range(len(codes)):
        counts[unsigned(codes[row]), row & (_N_COUNTER_REPLICAS - 1)] += 1


@kernel
def _merge_equal_hashes(hashes: Array, counts: Array) -> int:
    """Sum the counts of equal hashes in place, skipping nulls and zero counts. Return the number that remain.

    hashes : uint64 (n,), in and out. It must be sorted.
    counts : int64 (n,), in and out.
    """
    n_distinct, previous_hash, total = 0, unsigned(NULL_HASH), 0
    for index in range(len(hashes)):
        value_hash, count = hashes[index], counts[index]
        if value_hash != NULL_HASH and count:
            is_new = value_hash != previous_hash  # It is used arithmetically, to avoid a branch.
            n_distinct, previous_hash, total = n_distinct + is_new, value_hash, count + total * (not is_new)
            hashes[unsigned(n_distinct - 1)], counts[unsigned(n_distinct - 1)] = value_hash, total
    return n_distinct


@kernel
def _find_last_occurrences(indices: Array, occurrences: Array) -> None:
    """Set `occurrences[value]` to the last position of each value in `indices`.

    indices : integer (n,), in.
    occurrences : int64 (more than the maximum index,), out.
    """
    for position in range(len(indices)):
        occurrences[unsigned(indices[position])] = position
