jobqueue:
  slurm:
    name: dasktree-worker
    # queue: compute
    # account: my-project
    # interface: ib0
    cores: 8
    processes: 1  # threads share a worker's bins, and fewer workers send fewer histograms
    memory: 32GiB
    walltime: "04:00:00"  # no less than train.sbatch's, since a worker's job is not submitted again
    local-directory: '"${TMPDIR:-/tmp}"'  # as the worker's shell expands it; it should be the node's own disk
    worker-extra-args: [--dashboard-address, "127.0.0.1:0", --preload, dasktree.cluster]
    scheduler-options:
      dashboard_address: "127.0.0.1:0"

dasktree:
  worker-timeout: 2 hours  # how long the workers may all be in the queue
