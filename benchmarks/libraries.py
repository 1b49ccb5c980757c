"""Training with each library, from a directory of Parquet files to a model, with equal trees and 255 bins.

Each `fit_*` function takes a `Job` (a dataset and hyperparameters) and a Dask client, which is None for a
single process. It returns a function from a pandas DataFrame to predictions: class probabilities, or values.

XGBoost and LightGBM have no CART, so for the single tree and the forest they take one squared-error boosting
step at a learning rate of 1, which on a 0/1 target gives the Gini tree.
"""

import os
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import dask.dataframe as dd
import pandas as pd

from benchmarks.jobs import TARGET

LEARNING_RATE = 0.1
N_CORES = len(os.sched_getaffinity(0))
QUANTILE, HUBER_DELTA = 0.9, 2.0
BOOTSTRAP_FRACTION = 0.632  # the fraction of distinct rows in a bootstrap sample
GOSS_TOP_FRACTION = 2 / 3  # top_rate / (top_rate + other_rate), as in LightGBM's defaults
XGBOOST_LOSSES = {
    "squared_error": {},
    "absolute_error": {"objective": "reg:absoluteerror"},
    "huber": {"objective": "reg:pseudohubererror", "huber_slope": HUBER_DELTA},
    "quantile": {"objective": "reg:quantileerror", "quantile_alpha": QUANTILE},
    "poisson": {"objective": "count:poisson"},
    "gamma": {"objective": "reg:gamma"},
    "tweedie": {"objective": "reg:tweedie"},
}
LIGHTGBM_LOSSES = {
    "squared_error": {},
    "absolute_error": {"objective": "l1"},
    "huber": {"objective": "huber", "alpha": HUBER_DELTA},
    "quantile": {"objective": "quantile", "alpha": QUANTILE},
    **{name: {"objective": name} for name in ("poisson", "gamma", "tweedie")},
}


def fit_dasktree(job, client, sampling_method="uniform"):
    import dasktree

    limits = {"max_depth": job.max_depth, "min_samples_leaf": job.min_samples_leaf}
    boosting = {"n_estimators": job.n_trees, "learning_rate": LEARNING_RATE, **limits}
    boosting |= {"subsample": job.subsample, "sampling_method": sampling_method}
    if job.n_trees == 1:
        model = dasktree.DecisionTreeClassifier(**limits)
    elif job.forest_max_features:
        model = dasktree.RandomForestClassifier(job.n_trees, max_features=job.forest_max_features, **limits)
    elif job.is_classification:
        model = dasktree.GradientBoostingClassifier(**boosting)
    else:
        model = dasktree.GradientBoostingRegressor(
            loss=job.loss, alpha=QUANTILE, huber_delta=HUBER_DELTA, **boosting
        )
    model.set_params(verbose=False).fit(job.train_path, TARGET)
    return model.predict_proba if job.is_classification else model.predict


def _read_training_data(job, client):
    """Return X with its strings as categoricals, y, and those categorical dtypes by column name."""
    frame = (pd if client is None else dd).read_parquet(job.train_path)
    string_columns = [name for name, dtype in frame.dtypes.items() if pd.api.types.is_string_dtype(dtype)]
    if client is None:
        frame = frame.astype(dict.fromkeys(string_columns, "category"))
    else:
        frame = frame.persist()
        frame = frame.categorize(string_columns).persist() if string_columns else frame
    return frame.drop(columns=TARGET), frame[TARGET], {name: frame[name].dtype for name in string_columns}


def fit_xgboost(job, client, sampling_method="uniform"):
    import xgboost
    import xgboost.dask

    X, y, categorical_dtypes = _read_training_data(job, client)
    parameters = {"tree_method": "hist", "max_depth": job.max_depth, "max_bin": 256, "eta": LEARNING_RATE}
    parameters |= {"subsample": job.subsample, "sampling_method": sampling_method}
    n_rounds = 1 if job.forest_max_features else job.n_trees
    if n_rounds == 1:
        parameters |= {"eta": 1, "lambda": 0, "min_child_weight": job.min_samples_leaf}
    elif job.is_classification:
        multiclass = {"objective": "multi:softprob", "num_class": job.n_classes}
        parameters |= multiclass if job.n_classes > 2 else {"objective": "binary:logistic"}
        parameters["min_child_weight"] = max(job.min_samples_leaf / 4, 1)  # a row's hessian is at most 1/4
    else:
        parameters |= XGBOOST_LOSSES[job.loss] | {"min_child_weight": job.min_samples_leaf}
    if job.forest_max_features:
        parameters |= {
            "num_parallel_tree": job.n_trees,
            "subsample": BOOTSTRAP_FRACTION,
            # XGBoost rounds the number of features down, so add a margin for floating-point error.
            "colsample_bynode": (job.forest_max_features + 0.01) / X.shape[1],
        }
    if client is None:
        matrix = xgboost.QuantileDMatrix(X, y, enable_categorical=True, nthread=N_CORES)
        booster = xgboost.train(parameters | {"nthread": N_CORES}, matrix, n_rounds)
    else:
        matrix = xgboost.dask.DaskQuantileDMatrix(client, X, y, enable_categorical=True)
        loopback = xgboost.collective.Config(tracker_host_ip="127.0.0.1")
        booster = xgboost.dask.train(client, parameters, matrix, n_rounds, coll_cfg=loopback)["booster"]
    return lambda frame: booster.inplace_predict(frame.astype(categorical_dtypes))


def fit_lightgbm(job, client, quantized=False, sampling_method="uniform"):
    import lightgbm

    X, y, categorical_dtypes = _read_training_data(job, client)
    min_child_samples = max(job.min_samples_leaf, 20)  # 20 is LightGBM's default
    parameters = {
        "n_estimators": job.n_trees,
        "learning_rate": 1 if job.n_trees == 1 else LEARNING_RATE,
        "max_depth": job.max_depth,
        "num_leaves": min(2**job.max_depth, 2**16, max(len(y) // min_child_samples, 2)),
        "min_child_samples": min_child_samples,
        "use_quantized_grad": quantized,
        "verbose": -1,
    }
    parameters |= LIGHTGBM_LOSSES[job.loss]
    if sampling_method == "gradient_based":
        top_rate = GOSS_TOP_FRACTION * job.subsample
        parameters |= {
            "data_sample_strategy": "goss",
            "top_rate": top_rate,
            "other_rate": job.subsample - top_rate,
        }
    elif job.subsample < 1:
        parameters |= {"subsample": job.subsample, "subsample_freq": 1}
    if job.forest_max_features:
        parameters |= {"boosting_type": "rf", "subsample": BOOTSTRAP_FRACTION, "subsample_freq": 1}
        parameters["feature_fraction_bynode"] = job.forest_max_features / X.shape[1]
    is_boosting = job.n_trees > 1 and not job.forest_max_features
    task = "Classifier" if job.is_classification and is_boosting else "Regressor"
    if client is None:
        model = getattr(lightgbm, f"LGBM{task}")(n_jobs=N_CORES, **parameters)
    else:
        model = getattr(lightgbm, f"DaskLGBM{task}")(client=client, **parameters)
    booster = model.fit(X, y).booster_
    return lambda frame: booster.predict(frame.astype(categorical_dtypes))


def fit_scikit_learn(job, client):
    """Fit a random forest or a single tree. Boosting jobs are not supported."""
    from sklearn.ensemble import RandomForestClassifier
    from sklearn.tree import DecisionTreeClassifier

    X, y, _ = _read_training_data(job, client)
    model = (
        RandomForestClassifier(job.n_trees, n_jobs=N_CORES) if job.n_trees > 1 else DecisionTreeClassifier()
    )
    model.set_params(
        random_state=0,
        max_depth=job.max_depth,
        min_samples_leaf=job.min_samples_leaf,
        max_features=job.forest_max_features,
    )
    return model.fit(X, y).predict_proba


class Library(NamedTuple):
    fit: Callable
    module: str
    """The module to import before timing starts, as a user's script would at its top."""
    uses_dask: bool


LIBRARIES = {
    "dasktree": Library(fit_dasktree, "dasktree.estimators.registry", uses_dask=True),
    "xgboost.dask": Library(fit_xgboost, "xgboost.dask", uses_dask=True),
    "lightgbm.dask": Library(fit_lightgbm, "lightgbm", uses_dask=True),
    "dasktree-local": Library(fit_dasktree, "dasktree.estimators.registry", uses_dask=False),
    "xgboost": Library(fit_xgboost, "xgboost.dask", uses_dask=False),
    "lightgbm": Library(fit_lightgbm, "lightgbm", uses_dask=False),
    "lightgbm-quantized": Library(partial(fit_lightgbm, quantized=True), "lightgbm", uses_dask=False),
    "scikit-learn": Library(fit_scikit_learn, "sklearn.ensemble", uses_dask=False),
}
GRADIENT_BASED_LIBRARIES = {
    f"{name}-gradient": library._replace(fit=partial(library.fit, sampling_method="gradient_based"))
    for name, library in LIBRARIES.items()
    if name in ("dasktree", "xgboost.dask", "lightgbm.dask")
}
"""The variants that apply to jobs with a `subsample`."""
LIBRARIES |= GRADIENT_BASED_LIBRARIES
