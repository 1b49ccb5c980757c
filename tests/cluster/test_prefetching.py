"""Workers run a level's next histogram pass in advance, which never changes the model."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import pytest
from sklearn.base import clone

import dasktree as dt
from dasktree.cluster import tree_reduce
from dasktree.cluster.executor import ClusterExecutor
from dasktree.dataset.dataset import get_binned_data
from dasktree.engine import histogram_budget, subtree_scheduler
from dasktree.engine.executor import SumQuery
from tests.helpers.assertions import assert_same_model
from tests.helpers.clusters import wait_until
from tests.helpers.datasets import FEATURES, make_loans, to_dask_frame
from tests.helpers.fault_injection import Delay, assert_no_leaked_resources

N_ROWS = 9_000


@pytest.fixture(scope="module")
def loans():
    return make_loans(N_ROWS)[[*FEATURES, "grade"]]


@pytest.fixture(params=[4, 2], ids=["direct", "relayed"])
def dataset(request, loans, client, monkeypatch):
    """Yield the loans on three workers. With a fan-in of 2, one worker relays the requests to another."""
    monkeypatch.setattr(tree_reduce, "FAN_IN", request.param)
    with dt.Dataset(to_dask_frame(loans, [N_ROWS // 4] * 4), "grade") as dataset:
        yield dataset
    assert_no_leaked_resources(client)


@dataclass(frozen=True)
class LoggedCountQuery(SumQuery):
    """Counts the rows times `factor`, and appends a line with each block's row count to a file."""

    log_path: str
    factor: int
    fails_once: bool = False
    shape = (1,)

    def accumulate(self, state, buffers, accumulator):
        is_first_call = (self.factor, state.block.first_row) not in read_log(self.log_path)
        with open(self.log_path, "a") as log:
            log.write(f"{self.factor} {state.block.first_row} {len(state)}\n")
        if self.fails_once and is_first_call:
            raise OSError("The disk is busy.")
        accumulator += self.factor * len(state)


def read_log(path):
    """Return the number of rows that have been visited, by factor and first row."""
    row_counts = Counter()
    with open(path) as log:
        for factor, first_row, row_count in (map(int, line.split()) for line in log):
            row_counts[factor, first_row] += row_count
    return row_counts


def count_visits(path, factor):
    return sum(count for (logged_factor, _), count in read_log(path).items() if logged_factor == factor)


@pytest.mark.parametrize(
    ("between", "n_expected_runs"), [("nothing", 1), ("another query", 2), ("an update", 2)]
)
def test_prefetched_query_runs_before_its_request_and_is_reused_only_if_valid(
    between, n_expected_runs, dataset, tmp_path
):
    (log_path := tmp_path / "log").touch()

    def run_queries(executor, on_progress):
        first, second, other = (LoggedCountQuery(str(log_path), factor) for factor in (1, 2, 3))
        executor.prefetch_query(second)
        results = [int(executor.run_query(first)[0])]
        wait_until(lambda: count_visits(log_path, 2) == N_ROWS)
        if between == "another query":
            assert executor.run_query(other)[0] == 3 * N_ROWS
        elif between == "an update":
            executor.apply_update(Delay(0))
        return [*results, int(executor.run_query(second)[0])]

    assert get_binned_data(dataset).run(run_queries, lambda progress: None, None) == [N_ROWS, 2 * N_ROWS]
    assert count_visits(log_path, 2) == n_expected_runs * N_ROWS


def test_failed_prefetch_is_repeated_by_its_request(dataset, tmp_path):
    (log_path := tmp_path / "log").touch()

    def run_queries(executor, on_progress):
        second = LoggedCountQuery(str(log_path), 2, fails_once=True)
        executor.prefetch_query(second)
        executor.run_query(LoggedCountQuery(str(log_path), 1))
        return int(executor.run_query(second)[0])

    assert get_binned_data(dataset).run(run_queries, lambda progress: None, None) == 2 * N_ROWS


@pytest.mark.parametrize("pass_bytes", [50_000, 10_000], ids=["node batches", "feature ranges"])
@pytest.mark.parametrize(
    "estimator",
    [
        dt.GradientBoostingClassifier(n_estimators=2, max_depth=4),
        dt.GradientBoostingClassifier(
            n_estimators=2, max_depth=4, subsample=0.5, sampling_method="gradient_based"
        ),
        dt.DecisionTreeClassifier(max_depth=6, max_surrogates=1),  # It runs queries between the batches.
    ],
    ids=repr,
)
def test_model_is_unchanged_by_prefetching(estimator, pass_bytes, loans, dataset, monkeypatch):
    expected = clone(estimator).fit(loans, "grade")
    monkeypatch.setattr(histogram_budget, "_MAX_TARGET_BYTES", pass_bytes)
    monkeypatch.setattr(subtree_scheduler, "_GATHER_ROW_NS", np.inf)  # Search every node from histograms.
    prefetch_query, prefetched = ClusterExecutor.prefetch_query, []
    monkeypatch.setattr(
        ClusterExecutor, "prefetch_query", lambda *arguments: prefetched.append(prefetch_query(*arguments))
    )
    assert_same_model(clone(estimator).fit(dataset), expected)
    assert prefetched
