"""Distributed training on a Dask cluster. All use of distributed's semi-private API is in this package.

The client scans and bins the data with ordinary Dask tasks, whose output stays on the workers as shards. It
then starts a job. The scheduler runs the job's learner in a thread, and sends each pass over the data
directly to a handler on the workers, which has a fiftieth of the overhead of a task.

The modules use these terms:

- A *bin task* is a Dask task that bins some partitions. Its output is a *shard*, a list of blocks of rows.
- A *learner* is the training algorithm, and a *job* is one run of it on the scheduler.
- A *pass* applies new *state updates* to the per-row state, and then runs a *query* that reduces all blocks
  to one array. The *journal* is the list of a job's state updates so far.
- A *gather task* copies a few rows from all shards to one worker thread, and computes on them there.

The modules run in these processes:

- The client uses `client`.
- The scheduler uses `scheduler_plugin`, `job`, `placement`, `worker_monitor` and `scheduler_state` on its
  event loop, and `executor` in the learner's thread.
- Workers use `worker_plugin` and `model_chunks`.
- The scheduler and the workers use `preloading`.

The modules that the scheduler's event loop imports must not import Numba, which would block it for seconds.
"""

from typing import Any

from dasktree.cluster.tls import isolate_broken_connections, listens_with_tls


def dask_setup(server: Any) -> None:
    """Apply the TLS workaround to a worker or scheduler that is started with `--preload dasktree.cluster`."""
    if listens_with_tls(server):
        isolate_broken_connections()
