"""Tests of an estimator's `describe` method."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import dasktree as dt
from tests.helpers.datasets import FEATURES, make_loans
from tests.helpers.reports import WEATHER, WIDE_CHARACTER, assert_fits_screen


def test_describe_shows_data_tree_and_importances():
    model = dt.DecisionTreeClassifier().fit(WEATHER, "walk")
    assert model.describe().splitlines() == [
        "DecisionTreeClassifier()",
        "Predicts walk (no, yes) from 2 features.",
        "Trees: 1. Leaves: 3. Depth: 2.",
        "Trained on 7 rows. Features: 1 number, 1 text.",
        "Class distribution: no 71.4%, yes 28.6%.",
        "",
        *model.export_text().splitlines(),
        "",
        "Feature importance (fraction of gain):",
        "  53.3%  sky",
        "  46.7%  wind",
    ]


def test_describe_shows_best_validation_loss():
    loans = make_loans(1_500)
    model = dt.GradientBoostingClassifier(n_estimators=60, learning_rate=0.8, n_iter_no_change=3)
    losses = model.fit(loans[FEATURES], loans.late).history_.validation
    assert f"round {losses.idxmin()} of {len(losses)}: validation {losses.min():.5g}." in model.describe()


def test_describe_shows_pruning_result():
    loans = make_loans(1_500)
    X, y = loans[FEATURES], loans.late
    model = dt.DecisionTreeClassifier(pruning="cost_complexity", cv=3).fit(X, y)
    relative_error = (1 - model.score(X, y)) / min(y.mean(), 1 - y.mean())
    assert f"Pruned to {model.get_n_leaves()} of " in model.describe()
    assert f"Relative error: training {relative_error:.1%}," in model.describe()


@pytest.mark.parametrize(
    "estimator",
    [
        dt.DecisionTreeClassifier(max_depth=12, max_surrogates=1),
        dt.GradientBoostingClassifier(n_estimators=1, max_depth=2),
        dt.ID3Classifier(max_depth=1),
        dt.SequentialCoveringClassifier(max_rules=20),
    ],
    ids=lambda estimator: type(estimator).__name__,
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_describe_fits_screen_with_long_names_and_every_optional_line(estimator):
    labels = np.array([f"{'class ' * 20}\n{index}" for index in range(100)])
    codes = np.random.default_rng(0).integers(0, 100, (12, 3_000))
    X = pd.DataFrame({f"{WIDE_CHARACTER * 90}\x1b{index}": labels[codes[index]] for index in range(12)})
    model = estimator.fit(X, labels[codes[0]])
    pooled_columns = tuple(replace(column, has_pooled_categories=True) for column in model.model_.columns)
    model.model_ = replace(model.model_, columns=pooled_columns, reached_leaf_limit=True)
    model.n_unlabelled_ = 5
    model.set_params(random_state=list(labels))  # This makes the estimator's repr very long.
    text = model.describe()
    assert_fits_screen(text)
    for expected in ("100 classes", "in 10 more columns", "... and ", "Feature importance"):
        assert expected in text
