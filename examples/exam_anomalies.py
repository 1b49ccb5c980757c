"""Detect students whose coursework and exam marks disagree, as in Ziweritin, Baridam and Okengwu (2022).

Both marks are scaled to 100. Coursework above the exam is an exam anomaly, and the reverse a coursework
anomaly. The paper's 91% and 96% are the fractions of rows that its models flagged, whereas this script
reports test accuracy.

python examples/exam_anomalies.py --help
"""

from importlib.util import find_spec
from pathlib import Path

import click
import numpy as np
import pandas as pd
from sklearn.neural_network import MLPRegressor

import dasktree

LABELS = ["coursework anomaly", "normal", "exam anomaly"]
MARKS = ["coursework", "exam"]
LEAF_SIZES = [1, 2, 5, 10, 20, 50]
NETWORK_ROWS = 20_000  # the trees learn from all the training rows, and the network from at most these
POSITIVE = click.FloatRange(0, min_open=True)


def generate_marks(n_rows, maxima, rng):
    return [rng.integers(0, int(maximum), n_rows, endpoint=True) for maximum in maxima]


def read_marks(path, names, maxima):
    try:
        frame = pd.read_parquet(path) if path.suffix.lower() in (".parquet", ".pq") else pd.read_csv(path)
    except ValueError as error:
        raise click.ClickException(f"{path} cannot be read as CSV or Parquet: {error}") from None
    for name, maximum in zip(names, maxima, strict=True):
        if name not in frame:
            raise click.ClickException(f"{path} has no column {name!r}. It has {list(frame)}.")
        marks = pd.to_numeric(frame[name], errors="coerce").astype(float)
        if len(invalid_rows := np.flatnonzero(~marks.between(0, maximum))):
            raise click.ClickException(
                f"Marks in {name!r} must be numbers from 0 to {maximum:g}, "
                f"but row {invalid_rows[0] + 1:,} has {frame[name].iloc[invalid_rows[0]]}. "
                f"Invalid rows: {len(invalid_rows):,}."
            )
        yield marks.to_numpy()


def scale_marks(coursework, exam, maxima):
    """Scale both marks to 100. Dividing last makes the difference exactly zero for equal integer ratios."""
    difference = 100 * (coursework * maxima[1] - exam * maxima[0]) / (maxima[0] * maxima[1])
    scaled = {"coursework": 100 * coursework / maxima[0], "exam": 100 * exam / maxima[1]}
    return pd.DataFrame(scaled | {"difference": difference})


def classify_differences(differences, tolerance):
    rounded = np.round(np.asarray(differences), 9)  # a rounding error must not count as an anomaly
    return pd.Categorical.from_codes(1 + (rounded > tolerance) - (rounded < -tolerance), LABELS)


def tune_leaf_size(tree, train, target, scoring, n_folds):
    with dasktree.Dataset(train, target, columns=MARKS) as data:  # binned once, for all sizes and folds
        search = dasktree.parameter_search(
            tree, {"min_samples_leaf": LEAF_SIZES}, data, scoring=scoring, cv=n_folds
        )
    best = search.best_estimator_
    print(f"{type(best).__name__}: leaf size {best.min_samples_leaf}, {best.get_n_leaves():,} leaves")
    return best


def predict_with_network(train, test):
    sample = train[:NETWORK_ROWS]  # the rows are already shuffled
    print(f"The 2-10-1 network learns from {len(sample):,} of the training rows.")
    network = MLPRegressor(
        hidden_layer_sizes=[10], activation="logistic", solver="lbfgs", max_iter=2000, random_state=0
    )
    network.fit(sample[MARKS] / 100, sample.difference / 100)
    return 100 * network.predict(test[MARKS] / 100)


def compute_confusion_matrices(train, test, tolerance, n_folds):
    regression = tune_leaf_size(dasktree.DecisionTreeRegressor(), train, "difference", "rmse", n_folds)
    c45 = tune_leaf_size(dasktree.C45Classifier(), train, "label", "accuracy", n_folds)
    predictions = {
        "regression tree": classify_differences(regression.predict(test[MARKS]), tolerance),
        "C4.5": pd.Categorical(c45.predict(test[MARKS]), LABELS),
        "neural network": classify_differences(predict_with_network(train, test), tolerance),
    }
    return {
        name: pd.crosstab(
            test.label.array, predicted, rownames=["true"], colnames=["predicted"], dropna=False
        )
        for name, predicted in predictions.items()
    }


def compute_accuracy(matrix):
    return np.trace(matrix) / matrix.to_numpy().sum()


def plot_matrices(matrices, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(13, 4.2), layout="constrained")
    ticks = [label.replace(" ", "\n") for label in LABELS]
    for axes, (name, matrix) in zip(figure.subplots(1, 3, sharey=True), matrices.items(), strict=True):
        fractions = matrix.div(matrix.sum(axis=1), axis=0).fillna(0).to_numpy()
        axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1)
        for (row, column), count in np.ndenumerate(matrix):
            color = "white" if fractions[row, column] > 0.5 else "black"
            axes.text(column, row, f"{count:,}", ha="center", va="center", color=color)
        axes.set(title=f"{name}: {compute_accuracy(matrix):.2%} correct", xlabel="predicted")
        axes.set(xticks=range(3), xticklabels=ticks, yticks=range(3), yticklabels=ticks)
    figure.axes[0].set_ylabel("true")
    figure.suptitle("Test rows, shaded by their fraction of the true label")
    figure.savefig(path)


@click.command(help=__doc__.rpartition("\n\n")[0], context_settings={"show_default": True})
@click.argument("file", required=False, type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--rows", default=1300, type=click.IntRange(1), help="Students to generate without a FILE.")
@click.option("--coursework", default="coursework", help="The coursework column in a CSV or Parquet FILE.")
@click.option("--exam", default="exam", help="The exam column.")
@click.option("--coursework-max", default=30.0, type=POSITIVE, help="The highest possible mark.")
@click.option("--exam-max", default=70.0, type=POSITIVE, help="The highest possible mark.")
@click.option("--tolerance", default=0.0, type=click.FloatRange(0), help="The largest normal difference.")
@click.option("--folds", default=5, type=click.IntRange(2), help="Folds for tuning the leaf size.")
@click.option("--plot", type=click.Path(dir_okay=False, path_type=Path), help="An image file to write.")
def main(file, rows, coursework, exam, coursework_max, exam_max, tolerance, folds, plot):
    if plot and not find_spec("matplotlib"):
        raise click.ClickException("--plot needs matplotlib: pip install 'dasktree[plot]'")
    maxima, rng = (coursework_max, exam_max), np.random.default_rng(0)
    marks = read_marks(file, (coursework, exam), maxima) if file else generate_marks(rows, maxima, rng)
    students = scale_marks(*marks, maxima).sample(frac=1, random_state=rng)
    if len(students) < 5 * folds:
        raise click.ClickException(f"{folds} folds need {5 * folds} students, but there are {len(students)}.")
    students["label"] = classify_differences(students.difference, tolerance)
    n_test = len(students) // 5
    train, test = students[n_test:], students[:n_test]
    print(f"{len(train):,} training and {len(test):,} test rows.")
    print(f"{(students.label != 'normal').mean():.1%} differ by more than {tolerance:g} marks in 100.")
    matrices = compute_confusion_matrices(train, test, tolerance, folds)
    for name, matrix in matrices.items():
        print(f"\n{name}: test accuracy {compute_accuracy(matrix):.2%}\n{matrix}")
    if plot:
        plot.parent.mkdir(parents=True, exist_ok=True)
        plot_matrices(matrices, plot)


if __name__ == "__main__":
    main()
