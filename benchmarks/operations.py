"""Timing of each public call of each estimator, through each interface. `benchmarks.sweep` runs it."""

import subprocess
import sys
import tempfile
import warnings
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import pandas as pd

import dasktree
from benchmarks.jobs import JOBS, TARGET
from benchmarks.libraries import N_CORES
from benchmarks.measurement import start_local_client, time_call
from dasktree.estimators.registry import ESTIMATORS

JOB = JOBS["mixed"]
INTERFACES = {
    "process": nullcontext,
    "workers": partial(start_local_client, N_CORES),
    "threads": partial(start_local_client, 1, threads_per_worker=N_CORES),
    "command": nullcontext,
}
CALL_NAMES = ["Dataset", "fit", "predict", "evaluate", "SHAP", "save", "load", "HTML", "SQL", "ONNX"]
SIZE_LIMITS = {"max_depth": 6, "n_estimators": 20}
SHAP_ROWS = 200


def _select_size_limits(estimator_name):
    parameters = ESTIMATORS[estimator_name]().get_params()
    return {name: value for name, value in SIZE_LIMITS.items() if name in parameters}


def make_python_calls(estimator_name, data_path, output_directory):
    model = ESTIMATORS[estimator_name](**_select_size_limits(estimator_name))
    model_path = output_directory / "model.json"
    rows = pd.read_parquet(data_path / "part.0000.parquet")
    return {
        "Dataset": lambda: dasktree.Dataset(data_path, TARGET).close(),
        "fit": lambda: model.fit(data_path, TARGET),
        "predict": lambda: model.write_predictions(data_path, output_directory / "predictions"),
        **({"evaluate": lambda: model.evaluate(data_path)} if hasattr(model, "evaluate") else {}),
        "SHAP": lambda: model.shap_values(rows[:SHAP_ROWS]),
        "save": lambda: model.save(model_path),
        "load": lambda: dasktree.load(model_path),
        "HTML": lambda: model.to_html(),
        "SQL": lambda: model.to_sql(),
        "ONNX": lambda: model.to_onnx(),
    }


def make_command_calls(estimator_name, data_path, output_directory):
    def run_command(*arguments):
        subprocess.run([sys.executable, "-m", "dasktree", *arguments], capture_output=True, check=True)

    model_path = output_directory / "model.json"
    settings = [f"--set={name}={value}" for name, value in _select_size_limits(estimator_name).items()]
    commands = {
        "Dataset": ["describe", data_path, "--target", TARGET],
        "fit": [
            "train",
            data_path,
            "--target",
            TARGET,
            "--model",
            estimator_name,
            *settings,
            "--out",
            model_path,
        ],
        "predict": ["predict", model_path, data_path, "--out", output_directory / "predictions"],
        "evaluate": ["evaluate", model_path, data_path],
        "HTML": ["show", model_path, "--html"],
        "SQL": ["export", model_path, "--format", "sql"],
        "ONNX": ["export", model_path, "--format", "onnx", "--out", output_directory / "model.onnx"],
    }
    return {name: partial(run_command, *arguments) for name, arguments in commands.items()}


def _format_duration(call):
    try:
        return f"{time_call(call)[1]:.3f}"
    except ValueError, subprocess.CalledProcessError:
        return "unsupported"


def _time_calls(estimator_name, job, interface):
    make_calls = make_command_calls if interface == "command" else make_python_calls
    with tempfile.TemporaryDirectory() as output_directory:
        calls = make_calls(estimator_name, job.train_path, Path(output_directory))
        return [_format_duration(calls[name]) if name in calls else "" for name in CALL_NAMES]


def print_call_times(jobs, warm_up_job, estimator_names, interfaces):
    warnings.simplefilter("ignore")
    print(f"\n| estimator | interface | rows | {' | '.join(CALL_NAMES)} |")
    print(f"|---|---{'|--:' * (len(CALL_NAMES) + 1)}|")
    for interface in interfaces:
        with INTERFACES[interface]():
            for name in estimator_names:
                if interface != "command":
                    _time_calls(name, warm_up_job, interface)  # loads the estimator's kernels
                for job in jobs:
                    cells = " | ".join(_time_calls(name, job, interface))
                    print(f"| {name} | {interface} | {job.n_rows:,} | {cells} |", flush=True)
