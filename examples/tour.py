"""Fit every estimator, with its defaults, on one table that is binned once. Score each on held-out rows.

    python examples/tour.py
    python examples/tour.py DATA --target income --drop id

Without DATA, it learns from the timetable whether a flight will arrive over 15 minutes late. Regressors learn
such a target as 0 or 1. The isolation forest sees no target, and has no score.
"""

import argparse
import time
import warnings
from pathlib import Path

import pandas as pd

import dasktree

FLIGHTS = Path(__file__).with_name("flights.parquet")
TIMETABLE_COLUMNS = ["month", "sched_dep_time", "sched_arr_time", "carrier", "origin", "distance"]
MAX_NUMERIC_CLASSES = 20


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "data", nargs="?", metavar="DATA", help="Parquet or CSV: a file, directory, glob or URL"
    )
    parser.add_argument("--target", help="a column or an SQL expression")
    parser.add_argument("--drop", nargs="+", metavar="COLUMN", help="columns that are not features")
    parser.add_argument("--rows", type=int, default=20_000, help="sample about this many (default 20,000)")
    arguments = parser.parse_args()
    if arguments.data and not arguments.target:
        parser.error("DATA needs a --target.")
    return arguments


def fit_stump(estimator_type, dataset):
    """Return a fitted tree of depth 1, or None if the target does not suit this kind of estimator."""
    try:
        return estimator_type(max_depth=1, verbose=False).fit(dataset)
    except ValueError, TypeError:
        return None


def select_estimators(dataset):
    """Return lists of unfitted classifiers and regressors. A kind that does not suit the target has none."""
    classifier = fit_stump(dasktree.DecisionTreeClassifier, dataset)
    is_numeric = fit_stump(dasktree.DecisionTreeRegressor, dataset) is not None
    has_classes = classifier is not None and (
        not is_numeric or len(classifier.classes_) <= MAX_NUMERIC_CLASSES
    )

    def make_estimators(suffix):
        return [getattr(dasktree, name)() for name in dasktree.__all__ if name.endswith(suffix)]

    classifiers = make_estimators("Classifier") if has_classes else []
    regressors = make_estimators("Regressor") if is_numeric else []
    return classifiers, regressors


def fit_and_evaluate(estimator, metrics, train, test):
    start_time = time.perf_counter()
    estimator.fit(train)
    seconds = time.perf_counter() - start_time
    scores = estimator.evaluate(test).metrics.model.filter(metrics) if metrics else {}
    return {**scores, "leaves": estimator.get_n_leaves(), "seconds": seconds}


def print_comparison(title, estimators, metrics, train, test):
    """Print a table of the estimators, sorted by the first metric in descending order."""
    rows, notes = {}, []
    for estimator in estimators:
        name = type(estimator).__name__
        try:
            with warnings.catch_warnings(record=True) as caught:
                rows[name] = fit_and_evaluate(estimator, metrics, train, test)
            notes += [f"{name}: {warning.message}" for warning in caught]
        except ValueError as error:
            notes.append(f"{name} was skipped. {error}")
    if rows:
        table = pd.DataFrame.from_dict(rows, orient="index").rename_axis(columns=title)
        table = table.sort_values(table.columns[0], ascending=False)
        formats = {"leaves": "{:,}".format, "seconds": "{:.1f}".format}
        print(f"\n{table.to_string(formatters=formats, float_format='{:.3f}'.format, col_space=9)}")
    for note in notes:
        print(f"* {note}")


def main(data, target, drop, rows):
    options = {} if data else {"columns": TIMETABLE_COLUMNS, "filters": "arr_delay IS NOT NULL"}
    with dasktree.Dataset(data or FLIGHTS, target or "arr_delay > 15", drop=drop, **options) as dataset:
        # `split` returns (train, test), and an integer test_size is a number of rows.
        sample = dataset.split(test_size=rows)[1] if dataset.n_rows > rows else dataset
        train, test = sample.split(test_size=0.25)
        print(f"{train.n_rows:,} training rows and {test.n_rows:,} test rows. The best models come first.")
        print("No hyperparameters are tuned. CART, ID3 and forests are unpruned, so they can overfit.")
        print("Seconds are for the fit. A method's first fit after installation includes compilation.")

        classifiers, regressors = select_estimators(train)
        print_comparison("Classifiers", classifiers, ["roc_auc", "accuracy", "log_loss"], train, test)
        print_comparison("Regressors", regressors, ["r2", "rmse", "mae"], train, test)
        print_comparison("Anomalies", [dasktree.IsolationForest()], [], train, test)


if __name__ == "__main__":
    main(**vars(parse_arguments()))
