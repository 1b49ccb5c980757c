"""Running the reference implementations in R, Weka and imodels with their defaults.

Each program reports its own training time, so starting it and reading its data are not counted.
"""

import subprocess
from pathlib import Path
from typing import NamedTuple

import pandas as pd

R_PROGRAM = """
suppressMessages(library({package}))
read <- function(path) read.csv(path, stringsAsFactors = TRUE, na.strings = "")
rows <- read("train.csv")
test <- read("test.csv")
seconds <- system.time(fit <- {call})[["elapsed"]]
cat(seconds, {size}, {score})
"""
R_EXPRESSIONS = {
    "rpart": {
        "call": "rpart(label ~ ., rows)",
        "size": 'sum(fit$frame$var == "<leaf>")',
        "score": 'mean(predict(fit, test, "class") == test$label)',
    },
    "partykit": {
        "call": "ctree(label ~ ., rows)",
        "size": "width(fit)",
        "score": "mean(predict(fit, test) == test$label)",
    },
    "earth": {
        "call": "earth(amount ~ ., rows)",
        "size": "length(fit$selected.terms)",
        "score": "sqrt(mean((predict(fit, test) - test$amount)^2))",
    },
}
WEKA_CLASSIFIERS = {
    "J48": ("trees", "Number of Leaves"),
    "M5P": ("trees", "Number of Rules"),
    "JRip": ("rules", "Number of Rules"),
}
"""Each classifier's Java package, and the start of the output line that gives the model's size."""
IMODELS_PROGRAM = """
import time, imodels, pandas
train, test = (pandas.read_csv(name) for name in ("train.csv", "test.csv"))
y_train, y_test = train.pop("label"), test.pop("label")
start_time = time.perf_counter()
model = imodels.BayesianRuleListClassifier(random_state=0).fit(train.to_numpy(), y_train.to_numpy())
seconds = time.perf_counter() - start_time
print(seconds, len(model.d_star), (model.predict(test.to_numpy(), threshold=0.5) == y_test).mean())
"""


class ReferenceRun(NamedTuple):
    """The data and environment for one run of a reference program."""

    train: pd.DataFrame
    test: pd.DataFrame
    target: str
    directory: Path
    timeout: float
    weka_jar: str
    python: str

    def run_command(self, *command):
        options = {"check": True, "capture_output": True, "text": True, "timeout": self.timeout}
        return subprocess.run(command, cwd=self.directory, **options).stdout

    def write_csv_files(self, preprocess):
        for name, frame in (("train", self.train), ("test", self.test)):
            preprocess(frame).to_csv(self.directory / f"{name}.csv", index=False)


def run_reference_program(name, run):
    """Return the training seconds, the number of leaves, rules or terms, and the test accuracy or RMSE."""
    if name in R_EXPRESSIONS:
        figures = _run_r(name, run)
    elif name in WEKA_CLASSIFIERS:
        figures = _run_weka(name, run)
    else:
        figures = _run_imodels(run)
    return tuple(map(float, figures))


def _run_r(package, run):
    fill_values = run.train.mean(numeric_only=True) if package == "earth" else {}  # earth rejects nulls
    run.write_csv_files(lambda frame: frame.fillna(fill_values))
    (run.directory / "fit.R").write_text(R_PROGRAM.format(package=package, **R_EXPRESSIONS[package]))
    return run.run_command("Rscript", "fit.R").split()


def _write_arff(frame, path):
    lines = ["@relation rows"]
    for name, column in frame.items():
        attribute_type = "numeric" if column.dtype == float else f"{{{','.join(sorted(column.unique()))}}}"
        lines.append(f"@attribute {name} {attribute_type}")
    path.write_text("\n".join([*lines, "@data", frame.to_csv(index=False, header=False, na_rep="?")]))


def _run_weka(name, run):
    _write_arff(run.train, run.directory / "train.arff")
    _write_arff(run.test, run.directory / "test.arff")
    package, size_prefix = WEKA_CLASSIFIERS[name]
    java = "java", "-Xmx16g", "-Xss64m", "-cp", run.weka_jar, f"weka.classifiers.{package}.{name}"
    lines = run.run_command(*java, "-t", "train.arff", "-T", "test.arff").splitlines()

    def parse_number(prefix, word_index):
        return float([line for line in lines if line.startswith(prefix)][-1].split()[word_index])

    is_classification = run.target == "label"
    score = (
        parse_number("Correctly", -2) / 100 if is_classification else parse_number("Root mean squared", -1)
    )
    return parse_number("Time taken to build", -2), parse_number(size_prefix, -1), score


def _run_imodels(run):
    """Run imodels, which accepts only indicators, on features cut at their terciles as in dasktree."""
    edges = {
        name: [-float("inf"), *column.quantile([1 / 3, 2 / 3]), float("inf")]
        for name, column in run.train.select_dtypes(float).items()
    }

    def encode_indicators(frame):
        binned = frame.assign(**{name: pd.cut(frame[name], edges[name]) for name in edges})
        indicators = pd.get_dummies(binned.drop(columns="label"), dtype=int)
        return indicators.assign(label=(frame.label == "yes").astype(int))

    run.write_csv_files(encode_indicators)
    return run.run_command(run.python, "-c", IMODELS_PROGRAM).splitlines()[-1].split()
