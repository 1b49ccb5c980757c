"""Permutation importance: the decrease in a model's score when one input column has other rows' values.

Shuffling within a batch would understate the importance of a column by which the files are sorted. So a first
pass draws a uniform sample of replacement rows from all the data. A second pass scores each batch once as it
is, and once for each input column and repeat, with that column's values drawn from the sample.
"""

from collections.abc import Iterator
from functools import partial, reduce
from typing import NamedTuple

import numpy as np
import pandas as pd

from dasktree.data.training_rows import LabeledBatch
from dasktree.explain.evaluation import Evaluation
from dasktree.explain.metric_accumulator import MetricAccumulator, MetricDetail
from dasktree.inference.batch_predictor import BatchPredictor
from dasktree.inference.evaluator import Evaluator
from dasktree.inference.metric_passes import NO_LABELED_ROWS_MESSAGE, BatchScorer
from dasktree.utils.typing import Array

_MIN_SAMPLE_ROWS = 2**10
_MAX_SAMPLE_ROWS = 2**16
_MAX_SAMPLE_KEYS = 2**22  # Rows times features. It reduces the sample for a model with many features.
_SAMPLING_STREAM, _REPLACEMENT_STREAM = 0, 1  # They give the two passes independent random numbers.


class _RowSample(NamedTuple):
    """The rows with the lowest random priorities, which form a uniform sample that can be merged."""

    priorities: Array
    keys: Array
    """The rows' feature values, encoded as int64 sort keys, of shape (n_used_features, n_rows)."""


def compute_permutation_importance(evaluator: Evaluator, n_repeats: int, seed: int) -> pd.DataFrame:
    """Return, by input column, the mean and std of the decrease in score, and the mean increase in loss."""
    model = evaluator.predictor.model
    sample = evaluator.map_reduce(partial(_sample_rows, seed), _merge_samples, pass_index=True)
    accumulate = partial(_accumulate_permuted_metrics, sample.keys, n_repeats, seed)
    accumulators = evaluator.map_reduce(accumulate, _merge_accumulators, pass_index=True)
    if not accumulators:
        raise ValueError(NO_LABELED_ROWS_MESSAGE)
    loss_name = "rmse" if model.classes is None else "log_loss"
    evaluations = [Evaluation(model, accumulator) for accumulator in accumulators]
    metrics = np.array([[evaluation.score, evaluation[loss_name]] for evaluation in evaluations])
    score_changes, loss_changes = (metrics[1:] - metrics[0]).T.reshape(2, -1, n_repeats)
    columns = {
        "importance": -score_changes.mean(axis=1),
        "std": score_changes.std(axis=1),
        "loss": loss_changes.mean(axis=1),
    }
    frame = pd.DataFrame(columns, model.used_input_names).reindex(model.input_names, fill_value=0.0)
    return frame.rename_axis("feature").sort_values("loss", ascending=False, kind="stable")


def _sample_rows(
    seed: int, predictor: BatchPredictor, batches: Iterator[LabeledBatch], partition_index: int
) -> _RowSample:
    rng = np.random.default_rng([seed, partition_index, _SAMPLING_STREAM])
    sample = _RowSample(np.empty(0), np.empty((len(predictor.model.used_columns), 0), np.int64))
    for rows in batches:
        keys = predictor.compute_keys(rows.batch)[:, : rows.n_rows]
        sample = _merge_samples(sample, _RowSample(rng.random(rows.n_rows), keys))
    return sample


def _merge_samples(first: _RowSample, second: _RowSample) -> _RowSample:
    priorities = np.concatenate([first.priorities, second.priorities])
    keys = np.concatenate([first.keys, second.keys], axis=1)
    max_rows = min(_MAX_SAMPLE_ROWS, max(_MAX_SAMPLE_KEYS // max(len(keys), 1), _MIN_SAMPLE_ROWS))
    kept = priorities.argsort()[:max_rows]
    return _RowSample(priorities[kept], keys[:, kept])


def _accumulate_permuted_metrics(
    replacement_keys: Array,
    n_repeats: int,
    seed: int,
    predictor: BatchPredictor,
    batches: Iterator[LabeledBatch],
    partition_index: int,
) -> list[MetricAccumulator]:
    """Return an accumulator for the original rows, then `n_repeats` for each input that the model uses."""
    model = predictor.model
    rng = np.random.default_rng([seed, partition_index, _REPLACEMENT_STREAM])
    # A timestamp and its time parts are several features of one input, and are replaced together.
    source_names = np.array([column.source_name for column in model.used_columns], object)
    feature_sets = [np.empty(0, np.int64)]  # The first set replaces nothing.
    for name in model.used_input_names:
        feature_sets += [np.flatnonzero(source_names == name)] * n_repeats
    totals: list[MetricAccumulator] = []
    for rows in batches:
        scorer, accumulators = BatchScorer(predictor, rows), []
        for features in feature_sets:
            original_keys = scorer.keys[features]
            replacement_rows = rng.integers(0, replacement_keys.shape[1], scorer.keys.shape[1])
            scorer.keys[features] = replacement_keys[features][:, replacement_rows]
            by_slice = (
                scored.accumulate_metrics(None, MetricDetail.SUMS_ONLY) for _, scored in scorer.score_slices()
            )
            accumulators.append(reduce(MetricAccumulator.merge, by_slice))
            scorer.keys[features] = original_keys
        totals = _merge_accumulators(totals, accumulators)
    return totals


def _merge_accumulators(
    first: list[MetricAccumulator], second: list[MetricAccumulator]
) -> list[MetricAccumulator]:
    """Merge two lists elementwise. A list is empty if it covers no rows."""
    if not (first and second):
        return first or second
    return list(map(MetricAccumulator.merge, first, second, strict=True))
