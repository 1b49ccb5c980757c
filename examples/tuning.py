"""Tune boosting with Optuna (pip install optuna). The flights are read and binned once for all trials.

python examples/tuning.py [TRIALS]
"""

import sys
from pathlib import Path

import optuna

import dasktree

TIMETABLE_COLUMNS = ["sched_dep_time", "carrier", "origin", "dest", "distance", "time_hour"]


def make_model(parameters):
    return dasktree.GradientBoostingClassifier(n_estimators=200, n_iter_no_change=10, **parameters)


def compute_validation_loss(trial, train, validation):
    trial.suggest_float("learning_rate", 0.1, 0.5, log=True)
    trial.suggest_int("max_depth", 4, 9)
    trial.suggest_float("l2_regularization", 0.1, 100, log=True)
    return make_model(trial.params).fit(train, eval_set=validation).history_.validation.min()


def main(n_trials=20):
    flights = Path(__file__).with_name("flights.parquet")
    with dasktree.Dataset(
        flights, "arr_delay > 15", filters="arr_delay IS NOT NULL", columns=TIMETABLE_COLUMNS
    ) as data:
        remainder, test = data.split(test_size=0.2)
        train, validation = remainder.split(test_size=0.2)
        study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0))
        study.optimize(lambda trial: compute_validation_loss(trial, train, validation), n_trials)
        best_model = make_model(study.best_params).fit(train, eval_set=validation)
        losses = best_model.evaluate(test).metrics.loc["log_loss"]
    print(study.best_params)
    print(f"Log loss on the test rows:\nconstant {losses.baseline:.4f}\ntuned {losses.model:.4f}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
