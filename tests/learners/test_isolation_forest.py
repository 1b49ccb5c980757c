"""Isolation forests agree with scikit-learn, and accept every kind of input."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import sklearn.ensemble
from sklearn.metrics import roc_auc_score

import dasktree
from dasktree import Dataset, IsolationForest
from tests.helpers.assertions import assert_same_model
from tests.helpers.datasets import FEATURES, make_loans, to_dask_frame


def test_anomaly_scores_match_scikit_learn():
    rng = np.random.default_rng(0)
    X = np.vstack([rng.normal(size=(5000, 4)), rng.uniform(-7, 7, (100, 4))])
    is_outlier = np.arange(5100) >= 5000
    actual = IsolationForest(n_estimators=300, random_state=0).fit(X).score_samples(X)
    expected = sklearn.ensemble.IsolationForest(n_estimators=300, random_state=0).fit(X).score_samples(X)
    assert np.corrcoef(actual, expected)[0, 1] > 0.98
    assert abs(actual.mean() - expected.mean()) < 0.01
    assert roc_auc_score(is_outlier, -actual) > 0.98
    assert (IsolationForest(contamination=0.02).fit_predict(X) == -1).sum() == 102


def test_mixed_column_types_give_the_same_results_from_any_source(tmp_path, client):
    frame = make_loans(3000)[FEATURES]
    model = IsolationForest(n_estimators=50).fit(frame)
    for source in (to_dask_frame(frame, [5, 0, 2995]), Dataset(frame.assign(id=1), drop="id")):
        assert_same_model(IsolationForest(n_estimators=50).fit(source), model)

    inliers = frame[:200].dropna()
    outliers = inliers.assign(income=1e9, noise=30.0, region="never seen")
    model.save(tmp_path / "model.json")
    lazy_rows = dd.from_pandas(pd.concat([inliers, outliers], ignore_index=True), 2)
    scores = dasktree.load(tmp_path / "model.json").predict_frame(lazy_rows).compute().score
    np.testing.assert_array_equal(scores, [*model.score_samples(inliers), *model.score_samples(outliers)])
    assert (model.predict(outliers) == -1).all()
    assert model.decision_function(outliers).mean() < model.decision_function(inliers).mean() - 0.1
