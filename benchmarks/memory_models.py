"""The workloads of `benchmarks.memory` with large forests.

Noisy labels make the trees reach the default limit on leaves. Each `write_*` function fills a directory,
which the measured function then receives.
"""

import tempfile
import warnings
from functools import partial
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pyarrow as pa

import dasktree
from benchmarks.jobs import DATA_DIRECTORY
from benchmarks.measurement import MB
from benchmarks.memory import Case
from benchmarks.memory_data import write_table

warnings.filterwarnings("ignore", "A tree stopped at the default limit")


def write_noisy_rows(directory, n_rows):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((10, n_rows), np.float32)
    columns = {f"x{index}": column for index, column in enumerate(x)}
    (directory / "rows").mkdir()
    write_table(pa.table(columns | {"y": x[0] + rng.normal(0, 2, n_rows) > 0}), directory / "rows", 4)


def write_400k_noisy_rows(directory):
    write_noisy_rows(directory, 400_000)


def write_forest_of_1m_rows(directory):
    write_noisy_rows(directory, 1_000_000)
    dasktree.RandomForestClassifier(24).fit(directory / "rows", "y").save(directory / "model.json")


def describe_size(forest):
    return f"model of {sum(tree.nbytes for tree in forest.model_.trees) / MB:,.0f} MB"


def fit_forest(directory, has_checkpoint=False):
    with tempfile.TemporaryDirectory(dir=DATA_DIRECTORY) as output_directory:
        checkpoint = Path(output_directory, "checkpoint.json") if has_checkpoint else None
        return describe_size(
            dasktree.RandomForestClassifier().fit(directory / "rows", "y", checkpoint=checkpoint)
        )


def apply_forest(forest, rows):
    forest.score(rows)
    forest.evaluate(rows)
    forest.predict(rows)
    forest.predict(dd.read_parquet(rows)).compute()
    with tempfile.TemporaryDirectory(dir=DATA_DIRECTORY) as output_directory:
        forest.write_predictions(rows, output_directory)
    return describe_size(forest)


def fit_and_apply_forest(directory):
    return apply_forest(dasktree.RandomForestClassifier().fit(directory / "rows", "y"), directory / "rows")


def load_and_apply_forest(directory):
    return apply_forest(dasktree.load(directory / "model.json"), directory / "rows")


def load_and_save_forest(directory):
    forest = dasktree.load(directory / "model.json")
    with tempfile.TemporaryDirectory(dir=DATA_DIRECTORY) as output_directory:
        forest.save(Path(output_directory, "model.json"))
    return f"{describe_size(forest)}, file of {(directory / 'model.json').stat().st_size / MB:,.0f} MB"


def compute_shap_values(directory):
    dasktree.load(directory / "model.json").shap_values(directory / "rows")


CASES = {
    "forest-400k-fit": Case(write_400k_noisy_rows, fit_forest),
    "forest-400k-checkpoint": Case(write_400k_noisy_rows, partial(fit_forest, has_checkpoint=True)),
    "forest-400k-fit-apply": Case(write_400k_noisy_rows, fit_and_apply_forest),
    "forest-1m-load-save": Case(write_forest_of_1m_rows, load_and_save_forest),
    "forest-1m-load-apply": Case(write_forest_of_1m_rows, load_and_apply_forest),
    "forest-1m-shap": Case(write_forest_of_1m_rows, compute_shap_values),
}
