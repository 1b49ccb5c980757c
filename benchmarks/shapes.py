"""Datasets and models with unusual shapes, for `benchmarks.sweep`."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from benchmarks.jobs import DATA_DIRECTORY, TARGET, Job, generate_dense, name_features, sample_binary_labels

REAL_TARGETS = {
    "adult": "income == income.max()",
    "diabetes_readmission": "readmitted == readmitted.max()",
    "flights": "arr_delay > 15",
}


def _add_binary_target(rng, x, signal):
    """Return the features `x` and a binary target that depends on `signal`, which is a function of `x`."""
    weights = np.geomspace(1, 0.1, min(len(x), 20))
    log_odds = weights @ signal[: len(weights)] + signal[0] * signal[1] + np.sin(2 * signal[2])
    return name_features(x) | {TARGET: sample_binary_labels(rng, log_odds)}


def generate_three_columns(rng, n_rows):
    x = rng.standard_normal((3, n_rows))
    return _add_binary_target(rng, x, x)


def generate_many_columns(rng, n_rows):
    x = rng.standard_normal((2000, n_rows), np.float32)
    return _add_binary_target(rng, x, x)


def generate_many_classes(rng, n_rows, n_classes=100):
    x = rng.standard_normal((20, n_rows), np.float32)
    logits = np.random.default_rng(3).normal(0, 0.5, (n_classes, 20)) @ x + rng.gumbel(
        size=(n_classes, n_rows)
    )
    labels = logits.argmax(axis=0)
    labels[:n_classes] = np.arange(n_classes)[:n_rows]  # so that every class occurs
    return name_features(x) | {TARGET: labels}


def generate_mostly_null(rng, n_rows):
    x = rng.standard_normal((50, n_rows), np.float32)
    x[rng.random(x.shape, np.float32) < 0.9] = np.nan
    return _add_binary_target(rng, x, 3 * np.nan_to_num(x))


def generate_mostly_zero(rng, n_rows):
    x = rng.standard_exponential((100, n_rows), np.float32) * (rng.random((100, n_rows), np.float32) < 0.03)
    return _add_binary_target(rng, x, 3 * x - 0.1)


def generate_small_integers(rng, n_rows):
    x = rng.integers(0, 5, (40, n_rows))
    return _add_binary_target(rng, x, (x - 2) / 2)


def generate_sorted_rows(rng, n_rows):
    columns = generate_dense(rng, n_rows)
    order = np.lexsort((columns["f0"], columns[TARGET]))
    return {name: column[order] for name, column in columns.items()}


def generate_high_cardinality(rng, n_rows):
    x, codes = rng.standard_normal((8, n_rows)), (100_000 ** rng.random((2, n_rows))).astype(int)
    effects = np.random.default_rng(4).normal(size=100_000)[codes]
    strings = {f"s{index}": pa.array(column).cast(pa.string()) for index, column in enumerate(codes)}
    return strings | _add_binary_target(rng, x, np.concatenate([effects, x]))


@dataclass(frozen=True, kw_only=True)
class RealJob(Job):
    """A job on a Parquet file, with every fifth row held out for testing."""

    source_path: Path

    @property
    def directory(self):
        return DATA_DIRECTORY / self.source_path.stem

    def write_data(self):
        # XGBoost and LightGBM do not accept timestamps.
        frame = pd.read_parquet(self.source_path).select_dtypes(exclude=["datetime", "datetimetz"])
        frame = frame.astype(dict.fromkeys(frame.select_dtypes("category"), "str"))
        condition = REAL_TARGETS[self.source_path.stem]
        labels = frame.eval(condition).astype("int8")
        frame = frame.drop(columns=condition.split()[0]).assign(**{TARGET: labels})
        self.train_path.mkdir(parents=True, exist_ok=True)
        frame.drop(frame.index[::5]).to_parquet(self.train_path / "part.parquet", index=False)
        frame[::5].to_parquet(self.test_path, index=False)


# The sweep sets n_rows and n_files.
_DEFAULTS = {
    "n_rows": 0,
    "n_files": 1,
    "is_classification": True,
    "n_trees": 50,
    "max_depth": 6,
    "min_samples_leaf": 20,
}
_make_job = partial(Job, **_DEFAULTS)
SHAPES = {
    "3-columns": _make_job(generate_three_columns),
    "2000-columns": _make_job(generate_many_columns, n_trees=10),
    "100-classes": _make_job(generate_many_classes, n_classes=100, n_trees=3),
    "nulls": _make_job(generate_mostly_null),
    "zeros": _make_job(generate_mostly_zero),
    "integers": _make_job(generate_small_integers),
    "sorted": _make_job(generate_sorted_rows),
    "high-cardinality": _make_job(generate_high_cardinality),
    "depth-3": _make_job(generate_dense, max_depth=3),
    "depth-20": _make_job(generate_dense, max_depth=20, n_trees=10),
    "2000-trees": _make_job(generate_dense, max_depth=2, n_trees=2000),
}


def make_real_jobs(directory):
    return {
        name: RealJob(None, source_path=Path(directory, f"{name}.parquet"), **_DEFAULTS)
        for name in REAL_TARGETS
    }
