"""Time each classic method against a CART tree of the same size, and against R's and Weka's programs."""

import math
import subprocess
import sys
import tempfile
import time
import warnings
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np
import pandas as pd
import pyarrow as pa
from sklearn.base import clone, is_classifier

import dasktree as dt
from benchmarks.jobs import Job
from benchmarks.measurement import time_call
from benchmarks.reference_programs import ReferenceRun, run_reference_program
from dasktree.dataset.dataset import wrap_binned_data
from dasktree.dataset.loading import DatasetOptions, FitRequirements, load_binned_data

WARM_UP_ROWS = 10_000
N_PRUNING_FOLDS = 10  # the default for cost-complexity pruning, which grows a tree per fold
RPART_DEFAULTS = {"min_samples_split": 20, "min_samples_leaf": 7, "cp": 0.01, "max_surrogates": 5}
DEPTH_LIMIT = {"max_depth": 8}
METHODS = {
    "CART, surrogates, 10 folds": dt.DecisionTreeClassifier(
        max_surrogates=5, pruning="cost_complexity", **DEPTH_LIMIT
    ),
    "CART, linear": dt.DecisionTreeClassifier(linear_splits=True, **DEPTH_LIMIT),
    "ID3": dt.ID3Classifier(**DEPTH_LIMIT),
    "C4.5": dt.C45Classifier(**DEPTH_LIMIT),
    "AID": dt.AIDRegressor(min_gain_fraction=1e-5, **DEPTH_LIMIT),
    "THAID": dt.THAIDClassifier(criterion="delta", min_gain_fraction=1e-5, **DEPTH_LIMIT),
    "CHAID": dt.CHAIDClassifier(),
    "CHAID, regression": dt.CHAIDRegressor(),
    "CTREE": dt.CTreeClassifier(**DEPTH_LIMIT),
    "CTREE, regression": dt.CTreeRegressor(**DEPTH_LIMIT),
    "FACT": dt.FACTClassifier(**DEPTH_LIMIT),
    "FACT, linear": dt.FACTClassifier(linear_splits=True, **DEPTH_LIMIT),
    "QUEST": dt.QUESTClassifier(**DEPTH_LIMIT),
    "QUEST, linear": dt.QUESTClassifier(linear_splits=True, pruning=None, **DEPTH_LIMIT),
    "CRUISE": dt.CRUISEClassifier(**DEPTH_LIMIT),
    "CRUISE, linear": dt.CRUISEClassifier(linear_splits=True, pruning=None, **DEPTH_LIMIT),
    "GUIDE": dt.GUIDEClassifier(**DEPTH_LIMIT),
    "GUIDE, kernel leaves": dt.GUIDEClassifier(leaf_model="kernel", pruning=None, **DEPTH_LIMIT),
    "GUIDE, regression": dt.GUIDERegressor(**DEPTH_LIMIT),
    "GUIDE, linear leaves": dt.GUIDERegressor(leaf_model="multiple", pruning=None, **DEPTH_LIMIT),
    "M5": dt.M5Regressor(),
    "M5'": dt.M5PrimeRegressor(),
    "MARS": dt.MARSRegressor(),
    "OneR": dt.OneRClassifier(),
    "covering": dt.SequentialCoveringClassifier(),
    "RIPPER": dt.RipperClassifier(),
    "Bayesian rule list": dt.BayesianRuleListClassifier(),
}
REFERENCE_EQUIVALENTS = {
    "rpart": dt.DecisionTreeClassifier(pruning="cost_complexity", se_rule=0.0, **RPART_DEFAULTS),
    "partykit": dt.CTreeClassifier(),
    "J48": dt.C45Classifier(),
    "M5P": dt.M5PrimeRegressor(),
    "earth": dt.MARSRegressor(),
    "JRip": dt.RipperClassifier(),
    "imodels": dt.BayesianRuleListClassifier(),
}


def generate_customers(rng, n_rows):
    """Return 10 float features (two with nulls), 2 categorical ones, a numeric target and its sign."""
    x = rng.standard_normal((10, n_rows))
    regions = rng.integers(0, 8, n_rows)
    plans = rng.integers(0, 3, n_rows)
    x[8:] = np.exp(x[8:])
    amount = x[0] - 0.7 * x[1] + x[2] * x[3] + np.sin(2 * x[4]) + 0.3 * np.minimum(x[8], 4) - 0.4
    amount += 0.6 * np.sin(regions) + 0.5 * (plans - 1) * x[5] + 0.5 * rng.standard_normal(n_rows)
    columns = {
        f"f{index}": pa.array(column, mask=rng.random(n_rows) < (0.03 if index in (1, 6) else 0))
        for index, column in enumerate(x)
    }
    return columns | {
        "region": pa.array(list("abcdefgh")).take(regions),
        "plan": pa.array(list("xyz")).take(plans),
        "label": pa.array(["no", "yes"]).take((amount > 0).astype(int)),
        "amount": amount,
    }


def prepare_job(n_rows):
    job = Job(
        generate_customers, n_rows, max(n_rows // 250_000, 2), is_classification=True, n_trees=1, max_depth=8
    )
    job.write_data()
    return job


def get_target_names(estimator):
    """Return the estimator's target, and the other task's target, which must not be a feature."""
    return ("label", "amount") if is_classifier(estimator) else ("amount", "label")


class FitTimes(NamedTuple):
    total_seconds: float
    """From Parquet to model."""
    training_seconds: float
    """From binned data to model."""
    model: object


def measure_fit(job, estimator, repeat=1):
    """Return the shortest times of `repeat` fits, and the fitted model."""
    target, other_target = get_target_names(estimator)
    # As in a fit on a path, raw values are stored during binning, so the source is not read a third time.
    options = DatasetOptions(drop=[other_target])
    requirements = FitRequirements(needs_raw_values=estimator._needs_raw_values)
    durations = []
    for _ in range(repeat):
        start_time = time.perf_counter()
        with wrap_binned_data(load_binned_data(job.train_path, target, options, requirements)) as data:
            model, training_seconds = time_call(clone(estimator).fit, data)
            durations.append((time.perf_counter() - start_time, training_seconds))
    return FitTimes(*np.min(durations, axis=0), model)


def get_model_size(model):
    return len(model.terms()) if isinstance(model, dt.MARSRegressor) else model.get_n_leaves()


def format_ratio_to_cart(job, estimator, repeat, times):
    """Format the time per grown tree as a multiple of the time for a CART tree with as many leaves."""
    n_trees = 1 + N_PRUNING_FOLDS if estimator.pruning == "cost_complexity" else 1
    unpruned = measure_fit(job, clone(estimator).set_params(pruning=None)) if estimator.pruning else times
    n_leaves = max(unpruned.model.get_n_leaves(), 2)
    cart_type = dt.DecisionTreeClassifier if is_classifier(estimator) else dt.DecisionTreeRegressor
    cart = measure_fit(
        job, cart_type(max_depth=math.ceil(math.log2(n_leaves)), max_leaf_nodes=n_leaves), repeat
    )
    total_ratio = times.total_seconds / n_trees / cart.total_seconds
    return f"{total_ratio:.1f} ({times.training_seconds / n_trees / cart.training_seconds:.1f})"


@click.group(help=__doc__)
def main():
    warnings.simplefilter("ignore")


@main.command("methods")
@click.option("--rows", multiple=True, default=[10_000, 1_000_000, 10_000_000])
@click.option("--only", multiple=True, type=click.Choice(list(METHODS)))
def print_method_times(rows, only):
    """Print each method's seconds and, for a single tree, their ratio to CART's."""
    print("| method |" + "".join(f" {n_rows:,} rows: s | x CART |" for n_rows in rows))
    print("|---|" + "--:|" * 2 * len(rows))
    for name in only or METHODS:
        estimator, cells = METHODS[name], []
        measure_fit(prepare_job(WARM_UP_ROWS), estimator)  # compiles its kernels
        for n_rows in rows:
            job, repeat = prepare_job(n_rows), 3 if n_rows < 10**5 else 1
            times = measure_fit(job, estimator, repeat)
            ratio = (
                format_ratio_to_cart(job, estimator, repeat, times) if hasattr(estimator, "pruning") else ""
            )
            cells += [f"{times.total_seconds:.2f}", ratio]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


@main.command("references")
@click.option("--rows", default=1_000_000)
@click.option("--only", multiple=True, type=click.Choice(list(REFERENCE_EQUIVALENTS)))
@click.option("--weka", default="/usr/share/java/weka.jar")
@click.option("--python", default=sys.executable, help="A Python interpreter that has imodels.")
@click.option("--timeout", default=300, help="Seconds after which a reference program is stopped.")
def print_reference_comparison(rows, only, weka, python, timeout):
    """Compare with R's rpart, partykit and earth, Weka and imodels, excluding their reading time."""
    print("| program | rows | its s | size | score | dasktree's s | size | score | speedup |")
    print("|---" + "|--:" * 8 + "|")
    job = prepare_job(rows)
    for name in only or REFERENCE_EQUIVALENTS:
        estimator = REFERENCE_EQUIVALENTS[name]
        target, other_target = get_target_names(estimator)
        train, test = (
            pd.read_parquet(path).drop(columns=other_target) for path in (job.train_path, job.test_path)
        )
        measure_fit(prepare_job(WARM_UP_ROWS), estimator)
        seconds, _, model = measure_fit(job, estimator)
        score = model.evaluate(test, target)["accuracy" if target == "label" else "rmse"]
        dasktree_cells = f"{seconds:.2f} | {get_model_size(model):,} | {score:.4f}"
        cells = f"over {timeout} | | | {dasktree_cells} |"
        with tempfile.TemporaryDirectory() as directory, suppress(subprocess.TimeoutExpired):
            run = ReferenceRun(train, test, target, Path(directory), timeout, weka, python)
            reference_seconds, reference_size, reference_score = run_reference_program(name, run)
            cells = f"{reference_seconds:.1f} | {int(reference_size):,} | {reference_score:.4f}"
            cells += f" | {dasktree_cells} | {reference_seconds / seconds:.1f}"
        print(f"| {name} | {rows:,} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
