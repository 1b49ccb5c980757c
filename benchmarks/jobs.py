"""The benchmark jobs, each a dataset and hyperparameters, and seeded generators of their data.

A generator takes a NumPy random generator and a row count, and returns a dictionary of columns.
"""

import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

DATA_DIRECTORY = Path(__file__).parent / "data"
TARGET = "y"
MAX_TEST_ROWS = 200_000


def sample_binary_labels(rng, log_odds):
    return (rng.random(len(log_odds)) < 1 / (1 + np.exp(-log_odds))).astype(np.int8)


def name_features(columns):
    """Return a dictionary of `columns` with the names f0, f1 and so on."""
    return {f"f{index}": column for index, column in enumerate(columns)}


def generate_dense(rng, n_rows):
    """Return 28 float features, some skewed, and a binary target that depends on their interactions."""
    x = rng.standard_normal((28, n_rows), np.float32)
    x[20:] = np.exp(x[20:])
    log_odds = (
        np.linspace(0.6, -0.4, 10, dtype=np.float32) @ x[:10]
        + x[0] * x[10]
        + np.sin(2 * x[11])
        + 0.8 * (np.abs(x[12]) - 0.8) * np.sign(x[13])
        + 0.5 * np.log(x[20]) * (x[14] > 0.5)
        - 0.3 * np.minimum(x[21], 4)
    )
    return name_features(x) | {TARGET: sample_binary_labels(rng, log_odds)}


def generate_mixed(rng, n_rows):
    """Return 7 numeric features, 5 string features of 4 to 300 categories, nulls, and a binary target."""
    effect_rng = np.random.default_rng(1)  # so that the effects are the same in every file
    x = rng.standard_normal((5, n_rows))
    counts, hours = rng.poisson(3, n_rows), rng.integers(0, 24, n_rows)
    log_odds = 0.7 * x[0] - 0.5 * x[1] * x[2] + 0.2 * (counts - 3) + 0.5 * np.sin(hours / 24 * 2 * np.pi)
    columns = {"count": counts, "hour": hours}
    for index, n_categories in enumerate([4, 12, 50, 120, 300]):
        frequencies = 1 / np.arange(1, n_categories + 1)
        codes = rng.choice(n_categories, n_rows, p=frequencies / frequencies.sum())
        is_missing = rng.random(n_rows) < 0.03
        intercepts, slopes = effect_rng.normal(0, 0.4, n_categories), effect_rng.normal(0, 0.2, n_categories)
        log_odds += intercepts[codes] + slopes[codes] * x[index]
        categories = pa.array([f"value {code}" for code in range(n_categories)])
        columns[f"s{index}"] = categories.take(pa.array(codes, mask=is_missing))
    for index, column in enumerate(x):
        is_missing = rng.random(n_rows) < 0.05 * index
        log_odds += 0.3 * is_missing
        columns[f"f{index}"] = pa.array(column, mask=is_missing)
    return columns | {TARGET: sample_binary_labels(rng, log_odds)}


def generate_wide(rng, n_rows):
    """Return 500 float features, of which 40 are informative, and a numeric target."""
    x = rng.standard_normal((500, n_rows), np.float32)
    signal = np.geomspace(1, 0.1, 36) @ x[:432:12] + x[1] * x[2] + np.abs(x[3]) + np.sin(2 * x[4])
    return name_features(x) | {TARGET: signal + rng.standard_normal(n_rows)}


def generate_multiclass(rng, n_rows):
    """Return 10 floats, 44 one-hot indicators and 7 classes, which is the shape of the Covertype dataset."""
    effect_rng = np.random.default_rng(2)  # so that the effects are the same in every file
    x = rng.standard_normal((10, n_rows), np.float32)
    areas = rng.integers(0, 4, n_rows)
    soils = rng.integers(0, 40, n_rows)
    logits = effect_rng.normal(0, 0.7, (7, 10)) @ x + effect_rng.normal(0, 0.5, (7, 5)) @ (x[:5] * x[5:])
    logits += effect_rng.normal(0, 0.7, (7, 4))[:, areas] + effect_rng.normal(0, 0.7, (7, 40))[:, soils]
    indicators = [
        (codes == code).astype(np.int8) for codes, count in ((areas, 4), (soils, 40)) for code in range(count)
    ]
    labels = (logits + rng.gumbel(size=logits.shape)).argmax(axis=0)
    return name_features([*x, *indicators]) | {TARGET: labels}


def generate_indicators(rng, n_rows):
    """Return 8 floats, one-hot groups of 6, 14 and 30, 22 counts of 2 to 8 values, and a binary target."""
    effect_rng = np.random.default_rng(3)  # so that the effects are the same in every file
    x = rng.standard_normal((8, n_rows), np.float32)
    log_odds = 0.6 * x[0] - 0.5 * x[1] * x[2] + np.sin(2 * x[3]) + 0.3 * np.abs(x[4]) - 0.3
    columns = list(x)
    for index, n_categories in enumerate([6, 14, 30]):
        frequencies = 1 / np.sqrt(np.arange(1, n_categories + 1))
        codes = rng.choice(n_categories, n_rows, p=frequencies / frequencies.sum())
        intercepts, slopes = effect_rng.normal(0, 0.4, n_categories), effect_rng.normal(0, 0.2, n_categories)
        log_odds = log_odds + intercepts[codes] + slopes[codes] * x[5 + index]
        columns += [(codes == code).astype(np.int8) for code in range(n_categories)]
    for index in range(22):
        max_count = 1 + index % 7
        counts = rng.binomial(max_count, 0.35, n_rows).astype(np.int8)
        log_odds = log_odds + effect_rng.normal(0, 0.15) * (counts - 0.35 * max_count)
        columns.append(counts)
    return name_features(columns) | {TARGET: sample_binary_labels(rng, log_odds)}


def generate_skewed_target(rng, n_rows):
    """Return the dense features and a gamma-distributed target."""
    columns = generate_dense(rng, n_rows)
    mean = np.exp(
        0.4 * columns["f0"] - 0.3 * columns["f1"] * (columns["f2"] > 0) + 0.3 * np.sin(2 * columns["f11"])
    )
    return columns | {TARGET: rng.gamma(2, mean)}


@dataclass(frozen=True)
class Job:
    """A generated dataset, and the hyperparameters that every library trains with."""

    generate: Callable
    n_rows: int
    n_files: int
    is_classification: bool
    n_trees: int
    max_depth: int
    min_samples_leaf: int = 1
    loss: str = "squared_error"
    n_classes: int = 2
    subsample: float = 1.0
    forest_max_features: int | None = None
    """The number of features that each split samples, if the model is a random forest."""

    def scale_rows(self, factor):
        return replace(self, n_rows=int(self.n_rows * factor), n_files=max(int(self.n_files * factor), 2))

    @property
    def directory(self):
        return DATA_DIRECTORY / f"{self.generate.__name__.removeprefix('generate_')}-{self.n_rows}"

    @property
    def train_path(self):
        return self.directory / "train"

    @property
    def test_path(self):
        return self.directory / "test.parquet"

    def write_data(self):
        """Write the training files and the test file, unless they exist."""
        if self.test_path.exists():
            return
        shutil.rmtree(self.directory, ignore_errors=True)
        self.train_path.mkdir(parents=True)
        paths = (self.train_path / f"part.{index:04}.parquet" for index in range(self.n_files))
        row_counts = dict.fromkeys(paths, self.n_rows // self.n_files)
        row_counts[self.test_path] = min(MAX_TEST_ROWS, self.n_rows // 4)
        for seed, (path, n_rows) in enumerate(row_counts.items(), 100):
            pq.write_table(pa.table(self.generate(np.random.default_rng(seed), n_rows)), path)


_DENSE = Job(generate_dense, 4_000_000, 16, is_classification=True, n_trees=100, max_depth=8)
_SKEWED = Job(
    generate_skewed_target,
    2_000_000,
    8,
    is_classification=False,
    n_trees=100,
    max_depth=8,
    min_samples_leaf=20,
)
JOBS = {
    "dense": _DENSE,
    "sampled": replace(_DENSE, subsample=0.25),
    "indicators": replace(_DENSE.scale_rows(0.5), generate=generate_indicators),
    "mixed": replace(_DENSE, generate=generate_mixed),
    "wide": Job(generate_wide, 200_000, 8, is_classification=False, n_trees=50, max_depth=6),
    "tree": replace(_DENSE, n_trees=1, max_depth=12, min_samples_leaf=20),
    "forest": replace(
        _DENSE.scale_rows(0.25), n_trees=50, max_depth=16, min_samples_leaf=20, forest_max_features=5
    ),
    "classes": Job(
        generate_multiclass, 1_000_000, 8, is_classification=True, n_trees=30, max_depth=8, n_classes=7
    ),
    "deep": replace(_DENSE.scale_rows(0.5), n_trees=50, max_depth=12, min_samples_leaf=20),
    **{
        loss: replace(_SKEWED, loss=loss)
        for loss in ("squared_error", "absolute_error", "huber", "quantile", "poisson", "gamma", "tweedie")
    },
}
HEADLINE_JOBS = ["sampled", "indicators", "dense", "mixed", "wide", "classes", "tree", "forest"]
