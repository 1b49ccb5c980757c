"""Tests of the estimator classes, and of the guarantees that all of them share."""
