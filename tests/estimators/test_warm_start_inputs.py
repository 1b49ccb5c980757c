"""Tests of warm starts on data whose columns or classes differ from those of the first fit."""

import numpy as np
import pandas as pd
import pytest

from dasktree import (
    Dataset,
    GradientBoostingClassifier,
)
from tests.helpers.assertions import assert_same_model
from tests.helpers.small_files import write_csv


@pytest.fixture
def training_frame():
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(200, 2))).add_prefix("f")
    return frame.assign(y=frame.f0 + frame.f1**2 > 1)


def continue_boosting(first_data, *second_fit_arguments):
    """Fit four rounds, then warm-start four more with other arguments."""
    model = GradientBoostingClassifier(n_estimators=4, warm_start=True).fit(first_data, "y")
    return model.set_params(n_estimators=8).fit(*second_fit_arguments)


def test_warm_start_keeps_the_features_and_their_order(training_frame):
    expected = GradientBoostingClassifier(n_estimators=8).fit(training_frame, "y")
    wider_frame = training_frame.assign(leak=training_frame.y, tags=[[1]] * 200)
    wider_frame = wider_frame[["tags", "leak", "y", "f1", "f0"]]
    assert_same_model(continue_boosting(training_frame, wider_frame, "y"), expected)
    assert_same_model(continue_boosting(training_frame, Dataset(wider_frame, "y", drop="tags")), expected)
    extended_model = continue_boosting(
        training_frame, Dataset(wider_frame, "y", columns=["leak", "f1", "f0"])
    )
    assert extended_model.feature_names_in_.tolist() == ["f0", "f1", "leak"]


def test_warm_start_rejects_a_wider_array(training_frame):
    X = training_frame.to_numpy(float)
    model = GradientBoostingClassifier(n_estimators=4, warm_start=True).fit(X[:, :2], training_frame.y)
    with pytest.raises(ValueError, match="X has 3 features"):
        model.set_params(n_estimators=8).fit(X, training_frame.y)


def test_warm_start_parses_strings_with_the_formats_of_the_first_fit(tmp_path):
    # The file has day-first dates and leading spaces, which pandas leaves as they are.
    rows = [
        f"{index % 28 + 1}/01/2024, {'ab'[index % 2]}, {'uv'[index % 2 or index % 28 > 20]}"
        for index in range(99)
    ]
    path = write_csv(tmp_path, "day,kind,y", rows)
    expected = GradientBoostingClassifier(n_estimators=8).fit(path, "y")
    model = continue_boosting(path, pd.read_csv(path), "y")
    assert_same_model(model, expected)
    np.testing.assert_array_equal(model.predict_proba(pd.read_csv(path)), expected.predict_proba(path))


@pytest.mark.parametrize("classes", [[0, 1, 2], ["a", "b", "c"]], ids=str)
def test_warm_start_accepts_a_subset_of_the_classes(classes):
    frame = pd.DataFrame({"x": np.arange(90), "y": np.repeat(classes, 30)})
    arguments = [(frame[30:], "y"), (Dataset(frame[30:], "y"),), (Dataset(frame, "y").where("x >= 30"),)]
    for second_fit_arguments in arguments:
        model = continue_boosting(frame, *second_fit_arguments)
        assert (model.classes_.tolist(), model.n_estimators_) == (classes, 8)
        assert model.score(frame[30:]) == 1
