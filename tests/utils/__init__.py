"""Tests of the general-purpose utilities."""
