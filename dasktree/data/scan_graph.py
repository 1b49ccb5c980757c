"""Runs the scan, which summarizes a source's columns, as Dask graphs, and returns the `DatasetMetadata`.

Most sources are scanned in one read. Three cases need more:

- If the summaries of all features do not fit in memory, the features are scanned in groups.
- If a column has too many categories to count, and the approximate counts do not determine which are the most
  frequent, the candidates are counted again exactly.
- If a column's categories are long strings, only their hashes are counted, and the strings of the selected
  categories are looked up afterward.
"""

import math
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from dasktree.data.binning import build_metadata
from dasktree.data.category_counts import CategoryLookup
from dasktree.data.metadata import DatasetMetadata
from dasktree.data.scan import ColumnSummary, ScanResult, merge_scan_results, scan_partition
from dasktree.data.scan_limits import CategoryCheck, ScanLimits
from dasktree.data.training_rows import ColumnRoles
from dasktree.io.base import GraphRunner, Partition, PartitionGraph, TaskGraph
from dasktree.io.batches import get_column
from dasktree.io.graph import add_map_reduce, add_tasks
from dasktree.model.column_values import ColumnValues


def scan_source(
    runner: GraphRunner, partitions: PartitionGraph, roles: ColumnRoles, max_bins: int | None
) -> DatasetMetadata:
    """Read `partitions`, and return the column types, bin edges and classes."""
    limits = ScanLimits(runner, len(roles.features), len(partitions.keys))
    groups: list[DatasetMetadata] = []
    remaining, group_size = roles.features, len(roles.features)
    while remaining or not groups:
        max_bytes = limits.get_summary_limit(is_first_group=not groups)
        result = _GroupScan(runner, partitions, roles, max_bins, max_bytes).run(
            remaining[:group_size], limits
        )
        limits.record_metadata(result.metadata, result.n_columns)
        groups.append(result.metadata)
        remaining = remaining[result.n_columns :]
        if remaining:  # Assume that the next columns have summaries of the same mean size.
            max_bytes = limits.get_summary_limit(is_first_group=False)
            group_size = max(int(result.n_columns * max_bytes / result.summary_bytes), 1)
    return groups[0] if len(groups) == 1 else _concatenate_features(groups)


def _concatenate_features(groups: list[DatasetMetadata]) -> DatasetMetadata:
    """Join the groups' features. Only the first group read every column, so its checksums are kept."""
    return replace(
        groups[0],
        columns=tuple(column for group in groups for column in group.columns),
        bin_offsets=np.concatenate([[0], *(group.n_bins for group in groups)]).cumsum(),
        bin_min=np.concatenate([group.bin_min for group in groups]),
        bin_max=np.concatenate([group.bin_max for group in groups]),
        exact_types={name: dtype for group in groups for name, dtype in group.exact_types.items()},
    )


class _GroupResult(NamedTuple):
    metadata: DatasetMetadata
    n_columns: int
    """The number of source columns that `metadata` covers."""
    summary_bytes: int
    """The size of those columns' summaries."""


def _build_group_result(roles: ColumnRoles, max_bins: int | None, scan: ScanResult) -> _GroupResult:
    return _GroupResult(build_metadata(scan, roles, max_bins), len(scan.features), scan.nbytes)


def _build_result_if_complete(
    roles: ColumnRoles, max_bins: int | None, scan: ScanResult
) -> _GroupResult | ScanResult:
    """Compute the bins in this task, or return `scan` unchanged if it needs a recount or a lookup."""
    summaries = *scan.features, scan.target, scan.zero_weight_target
    needs_lookup = any(summary.category_counts.strings is None for summary in summaries)
    if needs_lookup or any(summary.category_counts.start_recount() for summary in scan.features):
        return scan
    return _build_group_result(roles, max_bins, scan)


@dataclass(frozen=True)
class _GroupScan:
    """Scans one group of features. `max_bytes` limits the summaries that one task returns."""

    runner: GraphRunner
    partitions: PartitionGraph
    roles: ColumnRoles
    max_bins: int | None
    max_bytes: float

    def run(self, names: tuple[str, ...], limits: ScanLimits) -> _GroupResult:
        """Return the bins of the leading columns of `names`, as many as fit in `max_bytes`."""
        graph, roles = dict(self.partitions.graph), replace(self.roles, features=names)
        empty = ScanResult.create_empty(roles, self.max_bins)
        scan_key = self._add_scan_tasks(graph, roles, empty, self.max_bytes)
        build_result = partial(_build_result_if_complete, self.roles, self.max_bins)
        (result,) = self.runner.compute(graph, add_tasks(graph, "bins", [(build_result, [scan_key])]))
        if isinstance(result, _GroupResult):
            return result
        scan, look_up = self._recount_categories(result), partial(self._look_up_categories, limits)
        scan = replace(
            scan,
            features=tuple(map(look_up, scan.features)),
            target=look_up(scan.target),
            zero_weight_target=look_up(scan.zero_weight_target),
        )
        return _build_group_result(self.roles, self.max_bins, scan)._replace(summary_bytes=result.nbytes)

    def _add_scan_tasks(
        self, graph: TaskGraph, roles: ColumnRoles, empty: ScanResult, max_bytes: float
    ) -> Any:
        """Add tasks that scan and merge all partitions, and return the key of the final result."""
        summarize = partial(scan_partition, empty, roles, max_bytes)
        merge = partial(merge_scan_results, max_bytes)
        return add_map_reduce(graph, "scan", self.partitions.keys, summarize, merge)

    def _recount_categories(self, scan: ScanResult) -> ScanResult:
        """Count exactly the candidate categories of the columns whose approximate counts are inconclusive."""
        inconclusive = tuple(
            replace(summary, category_counts=empty_counts)
            for summary in scan.features
            if (empty_counts := summary.category_counts.start_recount())
        )
        if not inconclusive:
            return scan
        roles = replace(self.roles, features=tuple(summary.name for summary in inconclusive))
        graph = dict(self.partitions.graph)
        empty = replace(ScanResult.create_empty(roles, None), features=inconclusive)
        (recount,) = self.runner.compute(graph, [self._add_scan_tasks(graph, roles, empty, math.inf)])
        exact = {summary.name: summary for summary in recount.features}
        return replace(scan, features=tuple(exact.get(summary.name, summary) for summary in scan.features))

    def _look_up_categories(self, limits: ScanLimits, summary: ColumnSummary) -> ColumnSummary:
        """Read the strings of the selected categories, if the summary has only their hashes."""
        if summary.category_counts.strings is not None:
            return summary
        lookup = summary.category_counts.start_lookup()
        if len(lookup.hashes):
            graph, check = dict(self.partitions.graph), limits.make_category_check(summary.name)
            read = partial(_look_up_partition, summary.name, lookup, check)
            key = add_map_reduce(graph, "lookup", self.partitions.keys, read, partial(_merge_lookups, check))
            (lookup,) = self.runner.compute(graph, [key])
        limits.record_categories(summary.name, lookup.found)
        counts = replace(summary.category_counts, lookup_result=tuple(sorted(lookup.found)))
        return replace(summary, category_counts=counts)


def _look_up_partition(
    name: str, lookup: CategoryLookup, check: CategoryCheck, partition: Partition
) -> CategoryLookup:
    for _, batch in partition.iter_batches([name], by_column=True):
        lookup = lookup.add_values(ColumnValues(get_column(batch, name), name).categorical)
        check(lookup.found)
    return lookup


def _merge_lookups(check: CategoryCheck, *lookups: CategoryLookup) -> CategoryLookup:
    merged = reduce(CategoryLookup.merge, lookups)
    check(merged.found)
    return merged
