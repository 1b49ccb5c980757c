"""Tests of `dasktree.io.table_formats`."""
