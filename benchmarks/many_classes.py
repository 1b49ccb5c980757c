"""Compare one tree per class with vector leaves, in one process, with automatic rounds and early stopping."""

import click
import numpy as np
import pandas as pd
from sklearn.metrics import log_loss

import dasktree
from benchmarks.jobs import TARGET
from benchmarks.measurement import time_call
from benchmarks.shapes import generate_many_classes

STRATEGIES = ["one_output_per_tree", "multi_output_tree"]


def generate_frame(seed, n_rows, n_classes):
    return pd.DataFrame(generate_many_classes(np.random.default_rng(seed), n_rows, n_classes))


@click.command(help=__doc__)
@click.argument("class_counts", nargs=-1, type=int)
@click.option("--rows", default=100_000, help="The number of training rows.")
def main(class_counts, rows):
    print(
        "| classes | multi_strategy | rounds | ms per round | seconds | test loss |\n|--:|---"
        + "|--:" * 4
        + "|"
    )
    for n_classes in class_counts or (10, 100):
        train, test = generate_frame(0, rows, n_classes), generate_frame(1, rows // 4, n_classes)
        with dasktree.Dataset(train, TARGET) as data:
            for strategy in STRATEGIES:
                parameters = {"multi_strategy": strategy, "n_iter_no_change": 20, "verbose": False}
                dasktree.GradientBoostingClassifier(n_estimators=1, **parameters).fit(
                    data
                )  # loads the kernels
                model, seconds = time_call(dasktree.GradientBoostingClassifier(**parameters).fit, data)
                loss = log_loss(test[TARGET], model.predict_proba(test))
                cells = f"{model.n_estimators_} | {1000 * seconds / len(model.history_):.0f} | {seconds:.1f}"
                print(f"| {n_classes} | {strategy} | {cells} | {loss:.4f} |", flush=True)


if __name__ == "__main__":
    main()
