"""Tests of the Dataset class and of input validation."""
