"""Accuracy on real datasets, compared with scikit-learn's histogram boosting."""

import subprocess
import sys

import pandas as pd
import pytest
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import log_loss

from dasktree import DecisionTreeClassifier, GradientBoostingClassifier
from tests.helpers.assertions import assert_same_model
from tests.helpers.paths import EXAMPLES_DIRECTORY


@pytest.mark.long
def test_the_flights_example_trains_on_a_cluster():
    example = EXAMPLES_DIRECTORY / "flights.py"
    output = subprocess.run([sys.executable, example], capture_output=True, text=True, check=True).stdout
    assert "|-- dep_delay <= " in output
    scores = dict(line.strip().rsplit(maxsplit=1) for line in output.splitlines()[-3:])
    assert float(scores["always on time"]) + 0.1 < float(scores["the tree"]) < float(scores["boosted trees"])


@pytest.mark.parametrize(
    ("name", "target", "excluded"),
    [("adult", "income", []), ("diabetes_readmission", "readmitted", ["diag_1", "diag_2", "diag_3"])],
)
def test_default_boosting_is_as_accurate_as_scikit_learns(shared, name, target, excluded):
    """scikit-learn rejects features with more than 255 categories, so both models exclude them."""
    frame = pd.read_parquet(shared / "data" / f"{name}.parquet").drop(columns=excluded)
    y, is_test = frame.pop(target), frame.index % 4 == 0
    encoded = frame.astype(dict.fromkeys(frame.select_dtypes(exclude="number"), "category"))
    probabilities = (
        GradientBoostingClassifier().fit(frame[~is_test], y[~is_test]).predict_proba(frame[is_test])
    )
    reference = HistGradientBoostingClassifier(early_stopping=False).fit(encoded[~is_test], y[~is_test])
    assert log_loss(y[is_test], probabilities) < 1.01 * log_loss(
        y[is_test], reference.predict_proba(encoded[is_test])
    )


def test_a_dataset_sorted_by_class_gives_the_majority_of_each_distinct_row(shared, client):
    path = shared / "data" / "military.parquet"
    frame, tree = pd.read_parquet(path), DecisionTreeClassifier().fit(path, "branch")
    counts = frame.value_counts().unstack("branch")
    assert tree.score(path, "branch") == pytest.approx(counts.max(axis=1).sum() / len(frame))
    assert_same_model(tree, DecisionTreeClassifier().fit(frame, "branch"))
