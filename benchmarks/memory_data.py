"""The workloads of `benchmarks.memory` with many columns, long strings, many groups or many classes."""

from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

import dasktree
from benchmarks.measurement import MB
from benchmarks.memory import Case

FEATURES = [f"x{index}" for index in range(10)]
N_STRINGS, STRING_BYTES = 200_000, 5000


def write_table(table, directory, n_files=1, **options):
    file_rows = -(-len(table) // n_files)
    for index in range(n_files):
        pq.write_table(
            table.slice(index * file_rows, file_rows), directory / f"{index:03}.parquet", **options
        )


def write_floats(directory, n_rows, n_columns, n_files):
    x = np.random.default_rng(0).standard_normal((n_columns, n_rows), np.float32)
    columns = {f"x{index}": column for index, column in enumerate(x)}
    write_table(pa.table(columns | {"y": x[0] + x[-1] > 0}), directory, n_files, use_dictionary=False)


def write_20k_columns(directory):
    write_floats(directory, 4000, 20_000, 1)


def write_20k_columns_in_8_files(directory):
    write_floats(directory, 4000, 20_000, 8)


def write_100k_columns(directory):
    write_floats(directory, 2000, 100_000, 2)


def write_strings(directory, n_distinct, **options):
    rng = np.random.default_rng(0)
    codes, x = rng.permutation(N_STRINGS) % n_distinct, rng.standard_normal(N_STRINGS)
    strings = pa.array([f"{code:010}" * (STRING_BYTES // 10) for code in codes], pa.string())
    write_table(pa.table({"text": strings, "x": x, "y": x + codes % 2 > 0.5}), directory, **options)


def write_repeated_strings(directory):
    write_strings(directory, 50)


def write_repeated_plain_strings(directory):
    write_strings(directory, 50, use_dictionary=False, row_group_size=10_000)


def write_frequent_strings(directory):
    write_strings(directory, 50_000)


def write_distinct_strings(directory):
    write_strings(directory, N_STRINGS)


def write_strings_as_csv(directory):
    write_distinct_strings(directory)
    pyarrow.csv.write_csv(pq.read_table(directory / "000.parquet"), directory / "000.csv")
    (directory / "000.parquet").unlink()


def write_classes(directory, n_rows, n_classes):
    rng = np.random.default_rng(0)
    x, y = rng.standard_normal((10, n_rows), np.float32), rng.permutation(n_rows) % n_classes
    x += np.random.default_rng(1).standard_normal((10, n_classes), np.float32)[:, y]
    groups = {f"g{count}": rng.integers(count, size=n_rows) for count in (1000, 10_000)}
    write_table(
        pa.table({f"x{index}": column for index, column in enumerate(x)} | groups | {"y": y}), directory, 4
    )


def write_20_classes(directory):
    write_classes(directory, 1_000_000, 20)


def write_1024_classes(directory):
    write_classes(directory, 200_000, 1024)


def fit_and_apply(
    directory, estimator_name="DecisionTreeClassifier", by=None, keep=(), columns=None, **parameters
):
    """Fit, evaluate and write predictions."""
    with dasktree.Dataset(directory, "y", columns=columns) as data:
        model = getattr(dasktree, estimator_name)(verbose=False, **parameters).fit(data)
    evaluation = model.evaluate(directory, "y", by=by)
    repr(evaluation)
    model.write_predictions(directory, directory.with_suffix(".output"), keep=list(keep), overwrite=True)
    return f"accuracy {evaluation['accuracy']:.3f}"


def fit_and_predict_proba(directory):
    with dasktree.Dataset(directory, "y", columns=FEATURES) as data:
        model = dasktree.DecisionTreeClassifier(max_depth=6, verbose=False).fit(data)
    return f"{model.predict_proba(directory).nbytes / MB:,.0f} MB of probabilities"


fit_shallow_tree = partial(fit_and_apply, max_depth=4)
fit_on_features = partial(fit_and_apply, columns=FEATURES)
CASES = {
    "columns-20k": Case(write_20k_columns, fit_shallow_tree),
    "columns-20k-8-files": Case(write_20k_columns_in_8_files, fit_shallow_tree),
    "columns-20k-default-tree": Case(write_20k_columns, fit_and_apply),
    "columns-20k-boosting": Case(
        write_20k_columns,
        partial(fit_shallow_tree, estimator_name="GradientBoostingClassifier", n_estimators=3),
    ),
    "columns-100k": Case(write_100k_columns, fit_shallow_tree),
    "strings-repeated": Case(write_repeated_strings, partial(fit_shallow_tree, by="text", keep=["text"])),
    "strings-repeated-plain": Case(
        write_repeated_plain_strings, partial(fit_shallow_tree, by="text", keep=["text"])
    ),
    "strings-frequent": Case(write_frequent_strings, fit_shallow_tree),
    "strings-distinct": Case(write_distinct_strings, partial(fit_shallow_tree, keep=["text"])),
    "strings-csv": Case(write_strings_as_csv, partial(fit_shallow_tree, keep=["text"])),
    "groups-1000": Case(write_20_classes, partial(fit_on_features, by="g1000", max_depth=10)),
    "groups-10000": Case(write_20_classes, partial(fit_on_features, by="g10000", max_depth=10)),
    "classes-tree": Case(write_1024_classes, fit_on_features),
    "classes-tree-depth-10": Case(write_1024_classes, partial(fit_on_features, max_depth=10)),
    "classes-predict-proba": Case(write_1024_classes, fit_and_predict_proba),
    "classes-groups": Case(write_1024_classes, partial(fit_on_features, max_depth=6, by="g1000")),
    "classes-forest": Case(
        write_1024_classes, partial(fit_on_features, estimator_name="RandomForestClassifier")
    ),
    "classes-forest-depth-6": Case(
        write_1024_classes,
        partial(fit_on_features, estimator_name="RandomForestClassifier", n_estimators=8, max_depth=6),
    ),
    "classes-boosting": Case(
        write_1024_classes,
        partial(fit_on_features, estimator_name="GradientBoostingClassifier", n_estimators=2, max_depth=3),
    ),
}
