"""Compiled forms of trees, and the kernels that predict with them.

There are three predictors, which implement `base.TreePredictor` and give bit-identical results:

- `generic` handles every tree, one row at a time.
- `flat` is faster, and requires axis-aligned splits and constant leaves.
- `bit_sliced` is the fastest for many rows, and also requires shallow trees.

Training partitions rows with `compiled_tests` and `compiled_splits` too, so it routes every row exactly as
prediction does.
"""
