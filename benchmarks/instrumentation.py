"""Measurements of each pass (one scan of the binned data) of a fit, and counts of a cluster's events."""

import time
from functools import partial

from dasktree.dataset.dataset import get_binned_data


class InstrumentedExecutor:
    """An executor proxy that calls `before_pass`, and records each pass's duration and result size."""

    def __init__(self, executor, before_pass):
        self._executor, self._before_pass = executor, before_pass
        self.durations, self.result_bytes = [], []

    def __getattr__(self, name):
        return getattr(self._executor, name)

    def run_query(self, query):
        self._before_pass()
        start_time = time.perf_counter()
        result = self._executor.run_query(query)
        self.durations.append(time.perf_counter() - start_time)
        self.result_bytes.append(result.nbytes)
        return result


def measure_passes(estimator, dataset, before_pass=lambda: None):
    """Train, and return the seconds and result bytes of each pass but the first, which counts classes."""
    train = partial(_train_instrumented, estimator._build_learner(0), before_pass)
    return get_binned_data(dataset).run(train, lambda progress: None, None)


def _train_instrumented(learner, before_pass, executor, on_progress):
    instrumented = InstrumentedExecutor(executor, before_pass)
    learner(None, instrumented, on_progress)
    return instrumented.durations[1:], instrumented.result_bytes[1:]


def count_pauses_and_removals(client):
    """Return how many times the scheduler has seen a worker pause or leave."""
    events = (
        event for topic in client.get_events().values() for _, event in topic if isinstance(event, dict)
    )
    return sum(
        event.get("action") == "remove-worker"
        or (event.get("action") == "worker-status-change" and event["status"] == "paused")
        for event in events
    )
