"""Converts the rows of a source into blocks of bins, in two reads.

The first read, the scan (`scan`, `scan_graph`), summarizes every column with a mergeable sketch, from which
`binning` computes the bin edges and the `DatasetMetadata`. The second read (`shards`) replaces each value
with its bin index, and stores the rows as `blocks`, in memory or on disk (`spill`).
"""
