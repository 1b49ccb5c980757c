"""Tests of the frames that describe a model, and of writing them to Parquet."""

import numpy as np
import pandas as pd
import pytest

import dasktree as dt
from tests.helpers.datasets import FEATURES, make_loans
from tests.helpers.reports import WEATHER


def test_to_frame_has_one_row_per_node():
    nodes = dt.DecisionTreeClassifier().fit(WEATHER, "walk").to_frame()
    assert nodes.node.tolist() == [0, 1, 2, 3, 4]
    assert nodes.parent.tolist() == [-1, 0, 0, 1, 1]
    assert nodes.depth.tolist() == [0, 1, 1, 2, 2]
    assert nodes.feature.fillna("").tolist() == ["sky", "wind", "", "", ""]
    assert nodes.n_samples.tolist() == [7, 3, 4, 2, 1]
    assert nodes.prediction.tolist() == ["no", "yes", "no", "yes", "no"]


def test_to_frame_has_one_tree_per_boosting_round_and_class():
    roots = dt.GradientBoostingClassifier(n_estimators=2).fit(WEATHER, "sky").to_frame().query("node == 0")
    assert roots.tree.tolist() == list(range(6))
    assert roots.output.tolist() == [0, 1, 2] * 2


def test_thresholds_of_mixed_types_are_written_to_parquet_as_strings(tmp_path):
    loans = make_loans(1_500)
    nodes = dt.DecisionTreeRegressor(max_depth=6).fit(loans[FEATURES], loans.risk).to_frame()
    assert set(map(type, nodes.threshold.dropna())) == {float, np.datetime64}
    nodes.to_parquet(tmp_path / "nodes.parquet")
    loaded = pd.read_parquet(tmp_path / "nodes.parquet")
    for feature, parse in (("income", float), ("opened", np.datetime64)):
        has_threshold = (nodes.feature == feature) & nodes.threshold.notna()
        assert list(map(parse, loaded.threshold[has_threshold])) == list(nodes.threshold[has_threshold])


@pytest.mark.parametrize(
    "features",
    [["duration"], ["date"], ["uint64"], ["uint64", "float"], ["duration", "date", "ordinal", "float"]],
)
def test_result_frames_round_trip_through_parquet(tmp_path, features):
    rng = np.random.default_rng(0)
    codes = rng.integers(0, 4, (5, 400)) + rng.integers(0, 3, 400)
    X = pd.DataFrame(
        {
            "duration": pd.to_timedelta(codes[0], "s"),
            "date": pd.Timestamp("2020") + pd.to_timedelta(codes[1], "D"),
            "ordinal": pd.Categorical.from_codes(codes[2], list("fedcba"), ordered=True),
            "uint64": codes[3].astype(np.uint64) * 2**61,
            "float": codes[4] / 2,
        }
    )[features]
    model = dt.DecisionTreeRegressor(max_depth=4, max_surrogates=3, cp=1e-6).fit(X, codes.sum(axis=0))
    nodes = model.to_frame()
    for frame in [nodes, nodes.head(9), model.surrogates(), model.rules().to_frame(), model.cp_table_]:
        frame.to_parquet(tmp_path / "frame.parquet")
        loaded = pd.read_parquet(tmp_path / "frame.parquet")
        assert loaded.isna().equals(frame.isna())
        if "threshold" in frame:
            for actual, expected in zip(loaded.threshold.dropna(), frame.threshold.dropna(), strict=True):
                assert actual in (str(expected), expected)
