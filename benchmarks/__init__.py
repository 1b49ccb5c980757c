"""Measurements of time and memory. docs/benchmarks.md has the commands and the results."""
