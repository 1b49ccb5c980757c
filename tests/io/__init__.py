"""Tests of `dasktree.io`."""
