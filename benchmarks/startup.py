"""Time the first run after installation, including compilation, and then later runs.

TABLE is a Parquet file, and TARGET one of its columns.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click

COMMAND = Path(sys.executable).with_name("dasktree")
SMALL_FIT = """
import dasktree, numpy
X = numpy.random.default_rng(0).normal(size=(1000, 10))
dasktree.GradientBoostingClassifier().fit(X, X[:, 0] * X[:, 1] > 0)
"""


def time_command(command):
    start_time = time.perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start_time


@click.command(help=__doc__)
@click.argument("table")
@click.argument("target")
def main(table, target):
    with tempfile.TemporaryDirectory() as directory:
        os.environ["NUMBA_CACHE_DIR"] = directory  # an empty cache, as after installation
        options = ("--target", target, "--workers", "2", "--quiet", "--out", f"{directory}/model")
        train = (COMMAND, "train", table, *options)
        small_fit, show_help = (sys.executable, "-c", SMALL_FIT), (COMMAND, "--help")
        print("| command | first run, seconds | later runs |\n|---|--:|--:|")
        for name, command in {"train": train, "import and fit": small_fit, "--help": show_help}.items():
            first, *later = (time_command(command) for _ in range(4))
            print(f"| {name} | {first:.2f} | {statistics.median(later):.2f} |")


if __name__ == "__main__":
    main()
