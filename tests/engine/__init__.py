"""Tests of the generic tree grower in `dasktree.engine`."""
