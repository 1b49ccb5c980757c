"""Tests of CSV type inference, and of reading later data in the formats of the training data."""

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

from dasktree import Dataset, DecisionTreeClassifier, DecisionTreeRegressor
from tests.helpers.small_files import save_and_load, write_csv


def test_csv_model_predicts_equally_from_pandas(tmp_path):
    rows = ["39, Private,10, >50K", "50, State-gov,20, <=50K", "38,NA,90, >50K", "53, Private ,10, >50K"] * 10
    path = write_csv(tmp_path, "age,work,hours,income", rows)
    model = save_and_load(DecisionTreeRegressor().fit(Dataset(path, "hours", columns="work")), tmp_path)
    expected = [10, 20, 90, 10] * 10
    assert model.predict(path).tolist() == model.predict(pd.read_csv(path)).tolist() == expected
    assert model.predict(pd.read_csv(path, keep_default_na=False)).tolist() == expected
    classifier = save_and_load(DecisionTreeClassifier().fit(path, "income"), tmp_path)
    assert classifier.score(pd.read_csv(path)) == 1
    assert classifier.score(pd.read_csv(path), pd.read_csv(path).income) == 1


def test_csv_null_marker_is_not_a_class_unless_declared(tmp_path):
    path = write_csv(tmp_path, "x,y", ["1,yes", "2,no", "3,NA"] * 10)
    with pytest.warns(UserWarning, match="10 rows with a null target.*NA, None.*nullstr"):
        assert DecisionTreeClassifier().fit(path, "y").classes_.tolist() == ["no", "yes"]
    model = DecisionTreeClassifier().fit(Dataset(path, "y", csv_options={"nullstr": ""}))
    assert model.predict(path)[:3].tolist() == ["yes", "no", "NA"]
    assert model.score(path) == 1


def test_csv_null_marker_matches_a_category_of_the_model(tmp_path):
    frame = pd.DataFrame({"country": ["NA", "ZA", None], "y": [0, 1, 2]})
    path = write_csv(tmp_path, "country,y", ["NA,0", "ZA,1", ",2", "N/A,2"])
    assert DecisionTreeClassifier().fit(frame, "y").predict(path).tolist() == [0, 1, 2, 2]


def test_numeric_null_marker_applies_to_every_source(tmp_path):
    path = write_csv(tmp_path, "x,y", ["1,0", "2,0", "8,1", "9,1", "-999,1"])
    model = DecisionTreeClassifier(max_depth=1).fit(Dataset(path, "y", csv_options={"nullstr": "-999"}))
    for source in (path, pd.read_csv(path), pd.read_csv(path)[["x"]].astype(float)):
        assert model.predict(source).tolist() == [0, 0, 1, 1, 1]


def test_csv_whitespace_field_is_missing(tmp_path):
    path = write_csv(tmp_path, "total,y", [" ,0", *(f"{index}.5,{index >= 15:d}" for index in range(30))])
    model = DecisionTreeClassifier().fit(path, "y")
    assert model.predict(pd.DataFrame({"total": [2.0, 28.0]})).tolist() == [0, 1]
    assert model.score(pd.read_csv(path)) == 1


@pytest.mark.parametrize("row_count", [200, 30_000])
def test_csv_numbers_with_invalid_fields_are_an_error(tmp_path, row_count):
    invalid_fields = ["unknown", "#DIV/0!", "#VALUE!"]
    rows = [f"{index}.5,{index >= 100:d}" for index in range(row_count)]
    path = write_csv(tmp_path, "dose,y", [*rows, *(f"{value},0" for value in invalid_fields)])
    with pytest.raises(ValueError, match=r"'dose' seems to hold numbers.*nullstr"):
        Dataset(path, "y")
    model = DecisionTreeClassifier().fit(Dataset(path, "y", csv_options={"nullstr": invalid_fields}))
    assert model.predict(write_csv(tmp_path, "id,dose", ["1,3.25", "2,180.25"], "test.csv")).tolist() == [
        0,
        1,
    ]


@pytest.mark.parametrize("fraction", [".25", ""])
def test_csv_numbers_with_one_padded_field_stay_numbers(tmp_path, fraction):
    path = write_csv(
        tmp_path, "amount,y", [*(f"{index}{fraction},{index >= 100:d}" for index in range(200)), "05,0"]
    )
    model = DecisionTreeClassifier(max_depth=1).fit(path, "y")
    assert model.predict(write_csv(tmp_path, "id,amount", ["1,3.1", "2,180.1"], "test.csv")).tolist() == [
        0,
        1,
    ]


def test_padded_codes_match_integers_in_both_directions(tmp_path):
    path = write_csv(tmp_path, "code,y", ["02134,1", "10001,0", "02139,1", "94110,0"] * 10)
    assert DecisionTreeClassifier().fit(pd.read_csv(path).astype({"code": "category"}), "y").score(path) == 1
    assert DecisionTreeClassifier().fit(path, "y").score(pd.read_csv(path)) == 1


def test_number_that_matches_two_categories_is_an_error(tmp_path):
    path = write_csv(tmp_path, "code,y", ["007,1", "7,0"])
    with pytest.raises(TypeError, match="'code' contained strings in training, where '007' and '7'"):
        DecisionTreeClassifier().fit(path, "y").predict(pd.read_csv(path))


def test_csv_padded_integers_match_a_numeric_column(tmp_path):
    model = DecisionTreeClassifier().fit(pd.DataFrame({"hour": np.arange(24)}), np.arange(24) >= 10)
    assert model.predict(write_csv(tmp_path, "id,hour", ["1,07", "2,15"])).tolist() == [False, True]
    with pytest.raises(ValueError, match=r"'hour' contained numbers in training, but 'noon' in .*data\.csv"):
        model.predict(write_csv(tmp_path, "id,hour", ["1,07", "2,noon"]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        (["250.10", "250.1"], ["250.10", "250.1"]),
        (["1" * 40, "1" * 39 + "2"], ["1" * 40, "1" * 39 + "2"]),
        (["007", " 7"], ["007", " 7"]),
        (["NA", "1E5"], ["NA", "1E5"]),
        (["0x1F", "+31"], ["0x1F", "+31"]),
        (["7", "-8"], [7, -8]),
        (["0.5", "2.0"], [0.5, 2.0]),
    ],
    ids=str,
)
def test_csv_kept_values_are_unchanged(tmp_path, fields, expected):
    model = DecisionTreeClassifier().fit(pd.DataFrame({"x": [1, 2]}), [0, 1])
    path = write_csv(tmp_path, "id,x", [f"{fields[0]},01", f"{fields[1]},02"])
    model.write_predictions(path, tmp_path / "output", keep=["id", "x"])
    written = pq.read_table(tmp_path / "output").to_pydict()
    assert (written["id"], written["x"], written["prediction"]) == (expected, ["01", "02"], [0, 1])
    assert model.predict_frame(path, keep=["id"]).compute()["id"].tolist() == expected


@pytest.mark.parametrize("date_format", ["%m/%d/%Y", "%d/%m/%Y %H:%M", "%d.%m.%y"])
def test_prediction_reuses_the_training_date_format(tmp_path, date_format):
    frame = pd.DataFrame({"day": pd.date_range("2023-01-01", periods=90), "y": np.arange(90) > 60})
    frame.to_csv(tmp_path / "train.csv", index=False, date_format=date_format)
    frame[59:64].to_csv(tmp_path / "test.csv", index=False, date_format=date_format)
    model = save_and_load(DecisionTreeClassifier().fit(tmp_path / "train.csv", "y"), tmp_path)
    for source in (tmp_path / "test.csv", pd.read_csv(tmp_path / "test.csv"), frame):
        assert model.score(source) == 1
    with pytest.raises(TypeError, match=r"'day' contained timestamps .* such as 'soon'"):
        model.predict(pd.DataFrame({"day": ["soon"]}))


def test_date_format_of_digits_is_not_parsed_as_an_integer(tmp_path):
    path = write_csv(tmp_path, "day,y", ["20231231,0", "20240101,1"])
    model = DecisionTreeClassifier().fit(Dataset(path, "y", csv_options={"dateformat": "%Y%m%d"}))
    typed_frame = pd.DataFrame({"day": pd.to_datetime(["2023-12-31", "2024-01-01"])})
    for source in (path, pd.read_csv(path), typed_frame):
        assert model.predict(source).tolist() == [0, 1]


@pytest.mark.parametrize(
    ("template", "options"),
    [("{}.5%", None), ("{}.5%", {"thousands": ","}), ('"$1,{:03}.50"', {"thousands": ","})],
)
def test_csv_percent_and_currency_are_numbers(tmp_path, template, options):
    path = write_csv(tmp_path, "value,y", [f"{template.format(index)},{index > 9:d}" for index in range(30)])
    with Dataset(path, "y", csv_options=options) as data:
        model = DecisionTreeClassifier(max_depth=1).fit(data)
        assert data.summary().type.tolist() == ["number"]
    assert model.score(path) == model.score(pd.read_csv(path)) == 1


def test_percent_signs_are_an_error_for_a_model_of_plain_numbers(tmp_path):
    model = DecisionTreeClassifier().fit(pd.DataFrame({"rate": [0.05, 0.5]}), [0, 1])
    with pytest.raises(ValueError, match="'rate' contained numbers in training, but '5%'"):
        model.predict(write_csv(tmp_path, "id,rate", ["1,5%"]))
