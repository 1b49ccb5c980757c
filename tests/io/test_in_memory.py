"""Tests of in-memory inputs whose types are mixed, or differ from those of the training data."""

import datetime

import dask.array as da
import numpy as np
import pandas as pd
import pytest

import dasktree
from dasktree import Dataset, DecisionTreeClassifier, RandomForestRegressor
from tests.helpers.small_files import save_and_load


@pytest.mark.parametrize(
    "estimator", [RandomForestRegressor(n_estimators=10), dasktree.M5PrimeRegressor()], ids=repr
)
def test_float32_model_predicts_equally_from_float64(estimator, tmp_path):
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(500, 3)).round(1), columns=["a", "b", "c"])
    float32_frame = X.astype({"a": "float32", "b": "float32"})
    model = save_and_load(estimator.fit(float32_frame, X.a + X.b.abs() + rng.normal(size=500)), tmp_path)
    expected = model.predict(float32_frame)
    np.testing.assert_array_equal(model.predict(X), expected)
    np.testing.assert_array_equal(model.predict(X[:200]), expected[:200])
    with pytest.warns(UserWarning, match="X does not have valid feature names"):
        np.testing.assert_array_equal(model.predict(X.to_numpy()), expected)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_narrow_float_categories_match_float64_values(dtype):
    frame = pd.DataFrame({"size": [0.1, 0.2, 0.3], "y": [0, 1, 2]})
    model = DecisionTreeClassifier().fit(Dataset(frame.astype({"size": dtype}), "y", categorical="size"))
    assert model.score(frame) == 1


@pytest.mark.parametrize("ordered", [False, True])
def test_categories_match_values_of_another_type(ordered):
    values, y = pd.Series([11, 12, 13, 14] * 10), [1, 0, 1, 0] * 10
    shops = pd.Categorical(values, [12, 11, 14, 13], ordered)
    model = DecisionTreeClassifier().fit(pd.DataFrame({"shop": shops}), y)
    assert model.score(pd.DataFrame({"shop": values.astype(float).astype(str)}), y) == 1


def test_label_encoded_integers_do_not_match_strings():
    model = DecisionTreeClassifier().fit(pd.DataFrame({"shop": ["a", "b"]}), [0, 1])
    with pytest.raises(TypeError, match="'shop' contained strings in training but contains integers"):
        model.predict(pd.DataFrame({"shop": [0, 1]}))


def test_array_input_warns_if_the_model_has_feature_names():
    model = DecisionTreeClassifier().fit(pd.DataFrame({"a": [0, 1], "b": [1, 1]}), [0, 1])
    for array in (np.eye(2), np.eye(2, dtype=int), da.eye(2)):
        with pytest.warns(
            UserWarning, match="X does not have valid feature names, but DecisionTree"
        ) as caught:
            model.predict(array)
        assert caught[0].filename == __file__


def test_mixed_dates_and_datetimes_keep_the_time_of_day():
    times = [datetime.date(2020, 1, 1), *[datetime.datetime(2021, 1, 1, hour) for hour in (3, 9)] * 10]
    X, y = pd.DataFrame({"created": pd.Series(times, dtype=object)}), [0] + [0, 1] * 10
    assert DecisionTreeClassifier().fit(X, y).score(X, y) == 1
    X.loc[0, "created"] = datetime.datetime(2020, 1, 1, tzinfo=datetime.UTC)
    with pytest.raises(TypeError, match=r"'created'.*time zone"):
        DecisionTreeClassifier().fit(X, y)


def test_mixed_object_column_is_read_as_categories():
    frame = pd.DataFrame({"code": pd.Series([101, "C7", 102, "C8", None] * 10, dtype=object)})
    frame["y"] = [0, 1, 2, 3, 4] * 10
    model = DecisionTreeClassifier().fit(Dataset(frame, "y", categorical=["code"]))
    assert model.score(frame) == 1
    assert model.predict(frame).tolist() == frame.y.tolist()


def test_predict_accepts_dictionaries():
    model = DecisionTreeClassifier().fit(pd.DataFrame({"x": [1, 9], "kind": ["a", "b"]}), [0, 1])
    for rows in ([{"x": 9, "kind": "b"}], {"x": 9, "kind": "b"}, {"x": [9], "kind": ["b"]}):
        assert model.predict(rows).tolist() == [1]


def test_multiindex_column_label_names_the_target():
    frame = pd.DataFrame({("sales", "mean"): np.arange(20), ("churn", "max"): np.arange(20) > 9})
    model = DecisionTreeClassifier().fit(frame, ("churn", "max"))
    assert (model.n_features_in_, model.score(frame), model.score(frame, ("churn", "max"))) == (1, 1, 1)
