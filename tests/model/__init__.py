"""Tests of the fitted model: its columns, predictors and file format."""
