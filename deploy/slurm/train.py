"""Run `dasktree train` on workers that are SLURM jobs. Their size is set in dask.yaml."""

import os
import signal
import subprocess
import sys

import click
from dask_jobqueue import SLURMCluster
from distributed import Security

from dasktree.cluster.tls import isolate_broken_connections


@click.command(context_settings={"ignore_unknown_options": True})
@click.option("--jobs", type=click.IntRange(1), default=4, show_default=True, help="Workers to submit.")
@click.argument("arguments", nargs=-1, required=True, type=click.UNPROCESSED)
def main(jobs: int, arguments: tuple[str, ...]) -> None:
    """ARGUMENTS are those of `dasktree train`, whose exit code becomes this command's."""
    # Other users share the network, and whoever reaches an open scheduler can run code as its owner.
    security = Security.temporary()
    isolate_broken_connections()  # the scheduler runs here, and workers connect before any fit calls this
    credentials = {
        "DASK_DISTRIBUTED__COMM__TLS__CA_FILE": security.tls_ca_file,
        "DASK_DISTRIBUTED__COMM__TLS__CLIENT__CERT": security.tls_client_cert,
        "DASK_DISTRIBUTED__COMM__TLS__CLIENT__KEY": security.tls_client_key,
    }
    # Until training starts, SIGTERM must still unwind, so that the submitted jobs are cancelled.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    with SLURMCluster(protocol="tls://", security=security, shared_temp_directory=os.getcwd()) as cluster:
        cluster.scale(jobs=jobs)
        train = [sys.executable, "-m", "dasktree", "train", "--scheduler", cluster.scheduler_address]
        with subprocess.Popen([*train, *arguments], env=os.environ | credentials) as training:
            signal.signal(signal.SIGTERM, lambda *_: training.terminate())
    status = training.returncode
    sys.exit(status if status >= 0 else 128 - status)  # as a shell reports a signal


if __name__ == "__main__":
    main()
