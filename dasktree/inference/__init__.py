"""Applies fitted models to data: prediction, Parquet output, evaluation and model inspection.

`batch_predictor` applies a model to one batch or partition, and `partition_tasks` distributes that over a
source. The other modules build each user-facing operation from those two.
"""
