"""The histograms of one tree level, computed with histogram subtraction within a memory budget.

The histogram of a node's largest child is the parent's minus those of its siblings, so it needs no scan of
the rows. This requires the parent's histogram, which the pool caches from the previous level. Histograms
that do not fit in the cache pass through a few uncached slots, and all their children are built from rows.

A histogram that exceeds the budget of one pass is fetched in several feature ranges. If it also exceeds the
cache, it is never assembled: each range is searched and then discarded.

A histogram is an int64 (n_channels, n_bins) array of fixed-point sums. With a quantized layout (see
`fixed_point`), one channel can hold the sums of up to FLUSH_INTERVAL rows. A node is compact if no bin of its
parent has more. Its histogram is then built and transferred as one channel, and widened on arrival.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, pairwise
from typing import NamedTuple, Protocol

import numpy as np

from dasktree.data.metadata import DatasetMetadata
from dasktree.engine.executor import Executor
from dasktree.engine.fixed_point import COUNT, FLUSH_INTERVAL, FixedPointLayout, flush_accumulators
from dasktree.engine.histogram import HistogramQuery
from dasktree.engine.nodes import Nodes, Splits
from dasktree.utils.jit import kernel
from dasktree.utils.typing import Array

_NO_SLOT = -1
_FEATURE_ALIGNMENT = 4  # HistogramQuery requires a feature range to start at a multiple of this.


class HistogramView(NamedTuple):
    """The histograms of some (node, feature) pairs.

    The histogram of pair i starts at `histograms[slots[i], :, bin_offsets[i]]`.
    """

    layout: FixedPointLayout
    histograms: Array
    """int64 (n_slots, n_channels, n_bins)."""
    slots: Array
    bin_offsets: Array


HistogramBatches = Iterator[tuple[Array | slice, HistogramView]]
HistogramGetter = Callable[[Array, Array], HistogramBatches]
"""A function of two parallel arrays, node indices and features, that provides the histograms of those pairs.

It yields them in batches, each as the indices of its pairs and a view that is valid until the next batch.
"""


def make_histogram_getter(
    metadata: DatasetMetadata, layout: FixedPointLayout, histograms: Array, slots: Array
) -> HistogramGetter:
    """Return the getter for nodes whose histograms over all features are `histograms[slots]`."""

    def get_histograms(node_indices: Array, features: Array) -> HistogramBatches:
        view = HistogramView(layout, histograms, slots[node_indices], metadata.bin_offsets[features])
        yield slice(None), view

    return get_histograms


class HistogramSource(Protocol):
    """Supplies the histograms from which a splitter finds splits."""

    def iterate_batches(self, frontier: Nodes, splittable: Array) -> Iterator[tuple[Array, HistogramGetter]]:
        """Yield batches of the nodes in the mask `splittable`, as indices into `frontier` and a getter.

        The getter takes indices into the batch, and is valid until the next batch.
        """


HistogramSourceFactory = Callable[[Executor, FixedPointLayout, Sequence[Splits]], HistogramSource]
"""Creates a histogram source. The last argument is the splits of each level, a list that keeps growing."""


class HistogramPool:
    """A `HistogramSource` that builds histograms over all features, and caches them for subtraction."""

    def __init__(self, executor: Executor, layout: FixedPointLayout) -> None:
        self._executor, self._layout = executor, layout
        bin_offsets, budget = executor.metadata.bin_offsets, executor.budget
        self._histogram_shape = layout.n_channels, int(bin_offsets[-1])
        bin_bytes = 8 * layout.n_channels
        histogram_bytes = bin_bytes * int(bin_offsets[-1])
        self._feature_ranges = _divide_features(bin_offsets, budget.pass_bytes // bin_bytes)
        self._exceeds_cache = len(self._feature_ranges) > 1 and 2 * histogram_bytes > budget.cache_bytes
        self._n_cache_slots = budget.cache_bytes // histogram_bytes
        self._nodes_per_pass = max(budget.pass_bytes // histogram_bytes, 1)
        # The cache slots come first, followed by the uncached slots for one pass.
        n_slots = 0 if self._exceeds_cache else self._n_cache_slots + self._nodes_per_pass
        self._histograms = executor.buffers.get_array(
            "histogram_pool.slots", (n_slots, *self._histogram_shape)
        )
        # The previous level: its first node ID and each node's slot. The parent ID of a root is -1.
        self._previous_first_id, self._previous_slots = -1, np.array([_NO_SLOT])
        self._has_compact_children = np.zeros(n_slots + 1, bool)
        """By slot. The extra entry is for _NO_SLOT."""

    def iterate_batches(self, frontier: Nodes, splittable: Array) -> Iterator[tuple[Array, HistogramGetter]]:
        """Yield batches of nodes with their histograms, and fill in `frontier.sums` for roots.

        Other nodes already have their sums from the parent's split.
        """
        for node_indices, get_histograms in self._compute_batches(frontier, splittable):
            if not frontier.depth:
                ((_, view),) = get_histograms(np.arange(len(node_indices)), np.zeros_like(node_indices))
                first_feature = view.histograms[view.slots, :, : self._executor.metadata.n_bins[0]]
                frontier.sums[node_indices] = self._layout.decode_node_sums(first_feature)
            yield node_indices, get_histograms

    def _compute_batches(self, frontier: Nodes, splittable: Array) -> Iterator[tuple[Array, HistogramGetter]]:
        """Yield the uncached nodes after each pass, and the cached ones once all subtractions are done."""
        if self._exceeds_cache:
            for node_indices in np.flatnonzero(splittable)[:, None]:
                yield node_indices, partial(self._iterate_feature_ranges, frontier.take(node_indices))
            return
        n_channels, n_bins = self._histogram_shape
        slots, parent_slots, is_compact = self._assign_slots(frontier, splittable)
        # Where subtraction applies, all siblings of the largest child are built, even unsplittable ones.
        (built_nodes,) = np.where(parent_slots == _NO_SLOT, splittable, parent_slots != slots).nonzero()
        built_nodes = built_nodes[is_compact[built_nodes].argsort(kind="stable")]
        batch_size = self._nodes_per_pass
        batches = [
            built_nodes[start : start + batch_size] for start in range(0, len(built_nodes), batch_size)
        ]
        results = self._run_queries(
            self._make_query(
                frontier.node_id[batch],
                frontier.root_index[batch],
                features,
                np.count_nonzero(is_compact[batch]),
            )
            for batch in batches
            for features in self._feature_ranges
        )
        for batch in batches:
            full_histograms, compact_histograms = self._assemble_feature_ranges(results)
            target_slots = slots[batch]
            (uncached,) = (splittable[batch] & (target_slots == _NO_SLOT)).nonzero()
            target_slots[uncached] = self._n_cache_slots + uncached
            store_bins = partial(
                _store_and_subtract,
                full_histograms,
                compact_histograms,
                self._layout.row_fields,
                self._layout.histogram_fields,
                self._executor.buffers.get_array("histogram_pool.widened", (n_channels * n_bins,)),
                target_slots,
                parent_slots[batch],
                self._histograms,
            )
            self._executor.thread_pool.map_ranges(store_bins, n_bins, len(batch) * n_channels * n_bins)
            if len(uncached):
                yield batch[uncached], self._make_getter(target_slots[uncached])
        cached_nodes = np.flatnonzero(slots != _NO_SLOT)
        if len(cached_nodes):
            yield cached_nodes, self._make_getter(slots[cached_nodes])

    def _assign_slots(self, frontier: Nodes, splittable: Array) -> tuple[Array, Array, Array]:
        """Return each node's cache slot, the slot that it is subtracted from, and whether it is compact."""
        # The previous call was not for the parents' level if that level needed no histograms.
        if 0 <= frontier.parent_id[0] - self._previous_first_id < len(self._previous_slots):
            cached_parent_slots = self._previous_slots[frontier.parent_id - self._previous_first_id]
        else:
            cached_parent_slots = np.full(len(splittable), _NO_SLOT)
        is_compact = self._mark_compact_nodes(cached_parent_slots)
        slots, parent_slots = np.empty((2, len(splittable)), np.int64)
        n_usable_slots = min(self._n_cache_slots, len(splittable) + self._previous_slots.max() + 1)
        _assign_cache_slots(
            frontier.parent_id,
            np.ascontiguousarray(frontier.sums[:, COUNT]),
            splittable,
            cached_parent_slots,
            np.zeros(n_usable_slots, bool),
            slots,
            parent_slots,
        )
        self._previous_first_id, self._previous_slots = frontier.node_id[0], slots
        # The children of a compact node are compact too.
        self._has_compact_children[slots], self._has_compact_children[_NO_SLOT] = is_compact, False
        return slots, parent_slots, is_compact

    def _mark_compact_nodes(self, parent_slots: Array) -> Array:
        """Return whether each node is compact, given the slot of its parent's histogram."""
        if self._layout.is_quantized and len(self._feature_ranges) == 1:
            count_field = self._layout.histogram_fields[0]
            channel, mask = count_field["channel"], count_field["mask"]
            _mark_small_histograms(self._histograms, parent_slots, channel, mask, self._has_compact_children)
        return self._has_compact_children[parent_slots]

    def _make_getter(self, slots: Array) -> HistogramGetter:
        return make_histogram_getter(self._executor.metadata, self._layout, self._histograms, slots)

    def _make_query(
        self, node_ids: Array, root_indices: Array, features: tuple[int, int], n_compact: int | np.integer = 0
    ) -> HistogramQuery:
        """Return the query for the histograms of a (start, stop) range of features."""
        (start, stop), bin_offsets = features, self._executor.metadata.bin_offsets
        n_bins = int(bin_offsets[stop] - bin_offsets[start])
        return HistogramQuery(node_ids, root_indices, self._layout.n_channels, start, n_bins, int(n_compact))

    def _run_queries(self, queries: Iterable[HistogramQuery]) -> Iterator[tuple[Array, Array]]:
        """Yield each query's full and compact histograms, while the executor prefetches the next ones."""
        for query, next_query in pairwise(chain(queries, [None])):
            assert query is not None
            if next_query is not None:
                self._executor.prefetch_query(next_query)
            yield query.split_result(self._executor.run_query(query))

    def _assemble_feature_ranges(self, results: Iterator[tuple[Array, Array]]) -> tuple[Array, Array]:
        """Consume one result per feature range, and return the full and the compact histograms of all."""
        if len(self._feature_ranges) == 1:
            return next(results)
        # With several ranges, a batch has a single node, which is not compact.
        histograms = self._executor.buffers.get_array("histogram_pool.assembled", (1, *self._histogram_shape))
        bin_offsets = self._executor.metadata.bin_offsets
        for start, stop in self._feature_ranges:
            histograms[:, :, bin_offsets[start] : bin_offsets[stop]], _ = next(results)
        return histograms, histograms[:0]

    def _iterate_feature_ranges(self, node: Nodes, node_indices: Array, features: Array) -> HistogramBatches:
        """Implement `HistogramGetter` for a single node, with one pass per requested feature range."""
        bin_offsets = self._executor.metadata.bin_offsets
        for start, stop in self._feature_ranges:
            if len(pairs := np.flatnonzero((start <= features) & (features < stop))):
                ((histograms, _),) = self._run_queries(
                    [self._make_query(node.node_id, node.root_index, (start, stop))]
                )
                range_offsets = bin_offsets[features[pairs]] - bin_offsets[start]
                yield pairs, HistogramView(self._layout, histograms, node_indices[pairs], range_offsets)


def _divide_features(bin_offsets: Array, max_bins: int) -> list[tuple[int, int]]:
    """Return aligned (start, stop) feature ranges with up to `max_bins` bins, or else of minimum length."""
    starts, n_features = [0], len(bin_offsets) - 1
    while (
        bin_offsets[-1] - bin_offsets[starts[-1]] > max_bins and starts[-1] + _FEATURE_ALIGNMENT < n_features
    ):
        stop = int(np.searchsorted(bin_offsets, bin_offsets[starts[-1]] + max_bins, "right")) - 1
        starts.append(max(stop - stop % _FEATURE_ALIGNMENT, starts[-1] + _FEATURE_ALIGNMENT))
    return list(pairwise([*starts, n_features]))


@kernel
def _assign_cache_slots(
    parent_ids: Array,
    row_counts: Array,
    splittable: Array,
    cached_parent_slots: Array,
    is_occupied: Array,
    slots: Array,
    parent_slots: Array,
) -> None:
    """Assign cache slots to the splittable nodes of a level, and plan the subtractions.

    If the largest of some siblings is splittable and their parent is cached, it takes over the parent's
    slot, from which the others are subtracted. The remaining nodes take free slots while there are any.

    parent_ids : int64 (n_nodes,), in. Siblings are adjacent.
    row_counts : float64 (n_nodes,), in.
    splittable : bool (n_nodes,), in.
    cached_parent_slots : int64 (n_nodes,), in. The slot of each node's parent, or _NO_SLOT.
    is_occupied : bool (n_slots,), overwritten. It must be False on entry.
    slots : int64 (n_nodes,), out. The node's slot, or _NO_SLOT.
    parent_slots : int64 (n_nodes,), out. The parent's slot if subtraction applies, or else _NO_SLOT.
    """
    slots[:] = _NO_SLOT
    parent_slots[:] = _NO_SLOT
    first_sibling = largest = 0
    for node in range(1, len(parent_ids) + 1):
        if node < len(parent_ids) and parent_ids[node] == parent_ids[first_sibling]:
            largest = node if row_counts[node] > row_counts[largest] else largest
            continue
        parent_slot = cached_parent_slots[first_sibling]
        if splittable[largest] and parent_slot != _NO_SLOT:
            slots[largest] = parent_slot
            parent_slots[first_sibling:node] = parent_slot
            is_occupied[parent_slot] = True
        first_sibling = largest = node
    free_slot = 0
    for node in range(len(parent_ids)):
        while free_slot < len(is_occupied) and is_occupied[free_slot]:
            free_slot += 1
        if splittable[node] and slots[node] == _NO_SLOT and free_slot < len(is_occupied):
            slots[node], is_occupied[free_slot] = free_slot, True


@kernel
def _mark_small_histograms(
    histograms: Array, slots: Array, count_channel: int, count_mask: int, is_small: Array
) -> None:
    """Mark those of `slots` in which no bin has more than FLUSH_INTERVAL rows.

    histograms : int64 (n_slots, n_channels, n_bins), in.
    slots : int64 (n_nodes,), in. Repeated slots are adjacent.
    is_small : bool (n_slots + 1,), in and out. Slots that are already marked are not checked.
    """
    for index in range(len(slots)):
        slot = slots[index]
        if slot != _NO_SLOT and not is_small[slot] and (index == 0 or slot != slots[index - 1]):
            # FLUSH_INTERVAL is one less than a power of two, so a bitwise OR can replace the maximum.
            combined_bits, channel = 0, histograms[slot, count_channel]
            for bin_index in range(len(channel)):
                combined_bits |= channel[bin_index]
            is_small[slot] = combined_bits & count_mask <= FLUSH_INTERVAL


@kernel
def _store_and_subtract(
    full_histograms: Array,
    compact_histograms: Array,
    row_fields: Array,
    histogram_fields: Array,
    widened: Array,
    target_slots: Array,
    parent_slots: Array,
    pool: Array,
    start: int,
    stop: int,
) -> None:
    """Copy each new histogram to its slot and subtract it from its parent's, for a range of bins.

    full_histograms : int64 (n_full, n_channels, n_bins), in.
    compact_histograms : int64 (n_nodes - n_full, 1, n_bins), in and overwritten.
    row_fields, histogram_fields : the arrays of `FixedPointLayout`, in.
    widened : int64 (n_channels * n_bins,), overwritten.
    target_slots, parent_slots : int64 (n_nodes,), in. _NO_SLOT skips the copy or the subtraction.
    pool : int64 (n_slots, n_channels, n_bins), in and out.
    """
    n_full, (_, n_channels, n_bins) = len(full_histograms), pool.shape
    for node in range(len(target_slots)):
        if node >= n_full:
            for channel in range(n_channels):
                widened[channel * n_bins + start : channel * n_bins + stop] = 0
            words = compact_histograms[node - n_full, 0]
            flush_accumulators(row_fields, histogram_fields, start, stop, words, widened)
        for channel in range(n_channels):
            source = (
                full_histograms[node, channel, start:]
                if node < n_full
                else widened[channel * n_bins + start :]
            )
            if target_slots[node] != _NO_SLOT:
                target = pool[target_slots[node], channel, start:stop]
                for bin_index in range(len(target)):
                    target[bin_index] = source[bin_index]
            if parent_slots[node] != _NO_SLOT:
                parent = pool[parent_slots[node], channel, start:stop]
                for bin_index in range(len(parent)):
                    parent[bin_index] -= source[bin_index]
