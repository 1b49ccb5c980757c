"""The messages of a pass, and their distribution to the workers along a tree.

A pass runs one query on the shards (binned rows) of all workers, after applying new state updates to them.
The journal is the list of all of a job's state updates.

The scheduler sends a request to at most FAN_IN workers. Each forwards it to at most FAN_IN others, and merges
their results with its own, so no process receives more than FAN_IN results however large the cluster is.
"""

import asyncio
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

FAN_IN = 4

ShardAssignment = tuple[str, Sequence[int]]
"""A worker's address, and the indices of the shards that it processes."""


class Request(NamedTuple):
    """One attempt to run a pass."""

    job_id: str
    attempt_id: int
    """It increases with every attempt of the job, so that a worker can discard abandoned attempts."""
    task_name: str
    """The dataset, whose bin tasks have the keys (task_name, shard index)."""
    first_update: int
    """The journal index of the first state update in `payload`. The workers have the earlier ones."""
    has_costly_updates: bool
    """Whether the state updates in `payload` may take much longer than the previous pass did."""
    payload: bytes
    """The pickled state updates, the query, and the query to prefetch or None."""
    receivers: Sequence[str] = ()
    """If not empty, the worker that runs each gather task, on the rows that the previous attempt gathered."""
    senders: Sequence[str] = ()
    """The workers that have those rows."""


class Reply(NamedTuple):
    """The outcome of a request on a group of workers. With no results and no error, it must be retried."""

    results: Sequence[Any] = ()
    missing_shards: Sequence[ShardAssignment] = ()
    """Shards that were assigned to a worker that does not have them."""
    stalled_workers: Sequence[str] = ()
    """Workers that are alive but make no progress."""
    timings: Sequence[tuple[str, float]] = ()
    """(address, seconds) pairs. A worker's entries sum to its time, excluding its wait for other workers."""
    error: bytes | None = None
    """A pickled exception."""


def concatenate_replies(replies: Sequence[Reply]) -> Reply:
    """Combine `replies` into one, which has results only if all of them do."""
    is_complete = all(reply.results for reply in replies)
    return Reply(
        results=[result for reply in replies for result in reply.results] if is_complete else (),
        missing_shards=[missing for reply in replies for missing in reply.missing_shards],
        stalled_workers=[address for reply in replies for address in reply.stalled_workers],
        timings=[timing for reply in replies for timing in reply.timings],
        error=next((reply.error for reply in replies if reply.error), None),
    )


async def send_request(rpc: Any, request: Request, assignments: Sequence[ShardAssignment]) -> list[Reply]:
    """Divide the workers into at most FAN_IN groups, and return the reply of each group's first worker."""
    groups = [assignments[start::FAN_IN] for start in range(min(FAN_IN, len(assignments)))]
    return await asyncio.gather(*(_send_to_group(rpc, request, group) for group in groups))


async def _send_to_group(rpc: Any, request: Request, assignments: Sequence[ShardAssignment]) -> Reply:
    """Send `request` to the first worker of `assignments`, which forwards it to the others."""
    (address, _), start_time = assignments[0], time.monotonic()
    try:
        fields = await rpc(address).dasktree_run_pass(request=tuple(request), assignments=assignments)
    except OSError:
        return Reply()
    if fields is None:  # Dask's response to an unknown handler: this worker has never stored a shard.
        return Reply(missing_shards=assignments[:1])
    reply = Reply(**fields)
    return reply._replace(timings=[*reply.timings, (address, time.monotonic() - start_time)])
