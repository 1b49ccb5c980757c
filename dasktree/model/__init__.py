"""The fitted model: its columns, trees, predictors and file format. This package has no training code."""
