"""Views of a Dataset: filters, feature selections, splits, summaries, and detection of changed sources."""

import copy
import gc
import shutil
from dataclasses import replace

import dask.dataframe as dd
import fsspec
import numpy as np
import pandas as pd
import pyarrow.dataset
import pytest
from fsspec.implementations.local import LocalFileSystem

from dasktree import Dataset, DecisionTreeClassifier, GradientBoostingClassifier
from dasktree.dataset.binned_source import BinnedSource
from dasktree.dataset.dataset import get_binned_data
from dasktree.io.files.revisions import Revision
from tests.helpers.assertions import assert_same_model
from tests.helpers.clusters import start_low_memory_cluster, wait_until
from tests.helpers.datasets import (
    FEATURES,
    MAIN_ESTIMATORS,
    make_loans,
    make_small_estimator,
    to_dask_frame,
    write_parquet_files,
)


@pytest.fixture
def frame():
    """Return few enough rows for one bin per value, so that a view and a frame give equal thresholds."""
    frame = make_loans(1000)[[*FEATURES, "late"]].assign(
        id=np.arange(1000), customer=lambda rows: rows.id * 7 % 90
    )
    return frame.assign(late=frame.late.astype("boolean").mask(frame.id % 11 == 0))


def make_dataset(data, target="late", **options):
    return Dataset(data, target, drop=["id", "customer"], **options)


def get_row_ids(view):
    model = DecisionTreeClassifier(max_depth=1).fit(view)
    kept = model.predict_frame(view, keep="id")
    return (kept.compute() if hasattr(kept, "compute") else kept).id.tolist()


@pytest.mark.slow
@pytest.mark.parametrize("estimator_type", MAIN_ESTIMATORS)
@pytest.mark.parametrize("condition", ["age < 50 and owner", "customer > 30 and opened > '2021-01-01'"])
def test_view_gives_the_same_model_as_a_frame_of_its_rows(
    frame, estimator_type, condition, tmp_path, backend
):
    rows, options = frame.query(condition).dropna(subset="late"), {"min_samples_leaf": 0.02}
    options |= {"subsample": 0.5} if "Boosting" in estimator_type.__name__ else {}
    features = ["noise", "age", "income"]
    with make_dataset(write_parquet_files(frame, tmp_path, 3)) as data:
        view = data.where(condition).select(features)
        model = make_small_estimator(estimator_type, **options).fit(view)
        assert view.n_rows == len(rows)
        assert model.score(view) == pytest.approx(model.score(rows, "late"))
        np.testing.assert_array_equal(model.predict(view), model.predict(rows[features]))
    expected = make_small_estimator(estimator_type, **options).fit(rows[features], rows.late)
    np.testing.assert_array_equal(model.predict(rows), expected.predict(rows))


@pytest.mark.long
def test_views_are_independent_of_backend_and_spilling(client):
    frame = make_loans(150_000)[[*FEATURES, "grade"]]

    def fit(data):
        train, _ = Dataset(data, "grade").where("noise > -1").split(stratify=True)
        return make_small_estimator(GradientBoostingClassifier, subsample=0.7).fit(train.drop("owner"))

    expected = fit(frame)
    assert_same_model(fit(to_dask_frame(frame, [10, 0, 99_990, 50_000])), expected)
    with start_low_memory_cluster([1]) as low_memory_client, low_memory_client.as_current():
        assert_same_model(fit(dd.from_pandas(frame, 3)), expected)


def test_view_may_have_no_rows_on_some_workers(client):
    frame = make_loans(150_000)[[*FEATURES, "late"]].assign(id=np.arange(150_000), customer=0)
    model = make_small_estimator(DecisionTreeClassifier).fit(
        make_dataset(dd.from_pandas(frame, 5)).where("id >= 149000")
    )
    assert_same_model(
        model, make_small_estimator(DecisionTreeClassifier).fit(make_dataset(frame).where("id >= 149000"))
    )
    assert model.model_.trees[0].n_samples[0] == 1000


def test_filter_on_exactly_binned_columns_does_not_read_the_source(frame, tmp_path, backend):
    with make_dataset(write_parquet_files(frame, tmp_path / "rows", 2)) as data:
        shutil.rmtree(tmp_path / "rows")
        view = data.where("age // 10 = 3 or region in ('r1', 'r2')").where("income > 20000").drop("noise")
        rows = frame.dropna(subset="late").query(
            "(age // 10 == 3 or region in ('r1', 'r2')) and income > 20000"
        )
        assert view.n_rows == len(rows)
        assert (
            make_small_estimator(DecisionTreeClassifier).fit(view.split(10)[0]).model_.trees[0].n_samples[0]
            == len(rows) - 10
        )


def test_filter_with_a_threshold_inside_a_bin_is_exact():
    frame = make_loans(20_000)[[*FEATURES, "late"]]
    assert Dataset(frame, "late").where("noise > 0.123").n_rows == (frame.noise > 0.123).sum()


def test_view_has_only_the_classes_of_its_rows():
    data = Dataset(make_loans(500)[["age", "grade"]], "grade")
    model = make_small_estimator(GradientBoostingClassifier, class_weight="balanced").fit(
        data.where("grade <> 'B'")
    )
    assert model.classes_.tolist() == ["A", "C"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "split_options",
    [{}, {"stratify": True}, {"group": "customer"}, {"time": "opened"}, {"group": "id // 50"}],
    ids=str,
)
def test_split_partitions_the_rows_reproducibly_for_any_source(frame, split_options, tmp_path):
    labeled = frame.dropna(subset="late")
    train, test = (
        labeled.set_index("id", drop=False).loc[get_row_ids(view)]
        for view in make_dataset(frame).split(0.25, **split_options)
    )
    assert sorted([*train.id, *test.id]) == labeled.id.tolist()
    assert abs(len(test) - len(labeled) / 4) <= (25 if "group" in split_options else 1)
    if "stratify" in split_options:
        assert abs(test.late.sum() - labeled.late.sum() / 4) <= 0.5
    if "group" in split_options:
        assert not set(train.eval(split_options["group"])) & set(test.eval(split_options["group"]))
    if "time" in split_options:
        assert train.opened.max() < test.opened.min()
    else:
        assert (
            get_row_ids(make_dataset(frame).split(0.25, random_state=1, **split_options)[1])
            != test.id.tolist()
        )
    for source in (write_parquet_files(frame, tmp_path, 4), dd.from_pandas(frame, 3)):
        assert get_row_ids(make_dataset(source).split(0.25, **split_options)[1]) == test.id.tolist()


def test_split_of_a_view_contains_only_its_rows(frame):
    train, test = make_dataset(frame, filters="id < 900").where("id >= 100").split(time="id")
    assert [*get_row_ids(train), *get_row_ids(test)] == [row_id for row_id in range(100, 900) if row_id % 11]


def test_reordered_source_raises_instead_of_misaligning_rows(frame, tmp_path):
    data = make_dataset(write_parquet_files(frame, tmp_path, 1))
    write_parquet_files(frame[::-1], tmp_path, 1)
    with pytest.raises(ValueError, match="no longer has the rows"):
        data.where("id > 5")
    order = [frame.index]
    shuffled = to_dask_frame(frame.assign(late=True), [1000], lambda _, partition: partition.loc[order[-1]])
    data = make_dataset(shuffled)
    order.append(frame.index[::-1])
    with pytest.raises(ValueError, match="persist"):
        data.split(group="customer")


def test_view_is_usable_until_its_dataset_is_closed(frame):
    view = make_dataset(frame).where("age > 30")
    gc.collect()
    assert make_small_estimator(DecisionTreeClassifier).fit(view).get_depth() == 4
    with make_dataset(frame) as data:
        data.drop("age").close()
        view = data.drop("noise")
        assert "noise" not in make_small_estimator(DecisionTreeClassifier).fit(view).feature_names_in_
    with pytest.raises(ValueError, match="closed"):
        DecisionTreeClassifier().fit(view)


def test_checkpoint_rejects_another_view_and_warm_start_continues_on_a_view(frame, tmp_path):
    train, test = make_dataset(frame).split(0.5)
    model = make_small_estimator(GradientBoostingClassifier, n_estimators=2).fit(
        train, checkpoint=tmp_path / "a.json"
    )
    with pytest.raises(ValueError, match="other data"):
        model.fit(test, checkpoint=tmp_path / "a.json")
    model.set_params(n_estimators=4, warm_start=True).fit(train)
    assert_same_model(model, make_small_estimator(GradientBoostingClassifier).fit(train))


@pytest.mark.parametrize(
    ("make_view", "message"),
    [
        (lambda data: data.where("age > 200"), "none of the 909 rows satisfies 'age > 200'"),
        (lambda data: data.where("agee > 2"), "Did you mean 'age'"),
        (lambda data: data.where(np.ones(3, bool)), "condition as a string"),
        (lambda data: data.select("id"), "no column 'id' in the Dataset's features"),
        (lambda data: data.drop(FEATURES), "view would have no feature columns"),
        (lambda data: data.split(1.5), "test_size must be"),
        (lambda data: data.split(group="id", time="id"), "only one of"),
        (lambda data: data.split(group="id * 0"), "too few distinct values"),
        (lambda data: data.split(time="region"), "contains strings, not times"),
        (lambda data: data.split(time="income"), "time='income': the column has null values"),
    ],
)
def test_invalid_view_raises_a_specific_error(frame, make_view, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make_view(make_dataset(frame))


def test_summary_matches_pandas(frame, backend):
    rows = frame.dropna(subset="late").query("age > 40")[FEATURES]
    view = make_dataset(dd.from_pandas(frame, 2)).where("age > 40")
    summary = view.summary()
    assert summary.type.tolist() == ["number", "number", "text", "boolean", "timestamp", "number"]
    assert summary.nulls.to_dict() == rows.isna().sum().to_dict()
    assert summary.bins.to_dict() == rows.nunique().to_dict()
    assert (summary.levels["region"], summary["values"]["age"]) == (30, "41 to 89")
    assert f"{len(rows)} rows and 6 features" in str(view) == view.describe()


def test_summary_escapes_html_and_control_characters():
    data = Dataset(pd.DataFrame({"<b>\x1b": ["<script>", "$x$"], "<i>": ["<u>", "b"]}), "<i>")
    assert not any(tag in data._repr_html_() for tag in ("<b>", "<script>", "<i>", "<u>"))
    assert "&lt;script&gt;" in data._repr_html_()
    assert "\x1b" not in data.describe()


def test_model_of_selected_array_columns_predicts_from_the_full_array():
    X = np.random.default_rng(0).random((200, 3))
    data = Dataset(X, y := X[:, 2] > 0.5)
    for view in (data.select([2, 1, 0]), data.drop([1])):
        assert DecisionTreeClassifier().fit(view).score(X, y) == 1


@pytest.mark.slow
@pytest.mark.parametrize("storage", ["parquet", "csv", "s3", "arrow"])
def test_file_rewritten_with_the_same_size_and_target_is_an_error(tmp_path, storage, backend, request):
    frame = pd.DataFrame({"x": np.arange(100, 300), "late": np.arange(200) > 99})
    directory = (
        f"{request.getfixturevalue('bucket')}/{request.node.callspec.id}" if storage == "s3" else tmp_path
    )
    path = f"{directory}/a.{'csv' if storage == 'csv' else 'parquet'}"

    def write(rows):
        content = rows.to_csv(index=False).encode() if storage == "csv" else rows.to_parquet(compression=None)
        with fsspec.open(path, "wb") as file:
            return file.write(content)

    size = write(frame)
    source = pyarrow.dataset.dataset(path) if storage == "arrow" else path
    train, test = (data := Dataset(source, "late")).split()
    model = DecisionTreeClassifier().fit(train)
    lazy = model.predict_frame(source)
    assert (model.score(test), len(lazy.compute())) == (1, 200)
    assert write(frame.assign(x=399 - frame.x)) == size
    for read in (lambda: model.score(test), lambda: model.score(data), lazy.compute):
        with pytest.raises(ValueError, match=r"data changed.*/a\.\w+ was rewritten"):
            read()


def test_file_that_grew_or_was_deleted_before_compute_is_an_error(frame, tmp_path):
    model = make_small_estimator(DecisionTreeClassifier).fit(
        make_dataset(write_parquet_files(frame[:500], tmp_path, 1))
    )
    lazy = model.predict_frame(tmp_path)
    for change in (lambda: write_parquet_files(frame, tmp_path, 1), (tmp_path / "part.0.parquet").unlink):
        change()
        with pytest.raises(ValueError, match=r"part\.0\.parquet was rewritten or deleted"):
            lazy.compute()


def test_revision_accepts_an_older_copy_of_the_file_on_another_host(frame, tmp_path, monkeypatch):
    path = write_parquet_files(frame, tmp_path, 1) / "part.0.parquet"
    revision = replace(Revision.from_details(LocalFileSystem().info(path)), tag=0.5)
    assert not revision.matches(LocalFileSystem(), path)
    monkeypatch.setattr("socket.gethostname", lambda: "another host")
    assert revision.matches(LocalFileSystem(), path)
    wait_until(lambda: path.touch() or path.stat().st_ctime > revision.listing_time)
    assert not revision.matches(LocalFileSystem(), path)


def test_array_modified_after_creating_a_view_is_an_error():
    features = np.arange(200.0)[:, None]
    train, test = Dataset(features, np.arange(200) > 99).split()
    model = DecisionTreeClassifier().fit(train)
    features *= -1
    with pytest.raises(ValueError, match="data changed"):
        model.score(test)


def test_view_counts_its_classes_and_categories_in_one_pass(frame, monkeypatch):
    view = get_binned_data(make_dataset(frame).where("age > 40"))
    calls, run = [], BinnedSource.run
    monkeypatch.setattr(BinnedSource, "run", lambda *args: calls.append(args) or run(*args))
    assert view.metadata.target.classes.tolist() == [False, True]
    assert view.compute_data_summary().n_rows == view.n_rows
    assert len(calls) == 1


def test_rebinning_one_dataset_does_not_lock_another(frame, monkeypatch):
    first, second = (get_binned_data(make_dataset(frame, max_bins=8)).binned_source for _ in range(2))
    was_locked = []
    monkeypatch.setattr(first, "_rebin", lambda _: was_locked.append(second._raw_values_lock.locked()))
    first.with_raw_values()
    assert was_locked == [False]


def test_in_memory_dataset_can_be_deep_copied(frame):
    data = make_dataset(frame)
    estimator = make_small_estimator(DecisionTreeClassifier)
    expected = estimator.fit(data).predict(frame)
    np.testing.assert_array_equal(estimator.fit(copy.deepcopy(data)).predict(frame), expected)
