"""Readers for every supported input: in-memory frames, Dask collections, Parquet, CSV and table formats.

`factory.open_source` turns a user's argument into a `base.Source`. A source yields partitions, and each
partition yields Arrow batches of bounded size. This package must not import `dasktree.data`.
"""
