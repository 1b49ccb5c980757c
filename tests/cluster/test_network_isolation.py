"""A fit works when the client can reach only the scheduler. Network namespaces simulate separate hosts."""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack

import pytest

import dasktree
from dasktree import GradientBoostingClassifier
from tests.helpers.assertions import assert_same_model
from tests.helpers.datasets import FEATURES, make_loans, write_parquet_files

N_WORKERS = 5  # This exceeds FAN_IN, so one worker forwards requests to another.
# These are the scheduler's addresses on the workers' network and on the client's.
INTERNAL_IP, EXTERNAL_IP = "10.77.0.1", "10.78.0.1"
CLIENT_PROGRAM = f"""
import dasktree, distributed, socket, sys
with distributed.Client("tcp://{EXTERNAL_IP}:8786") as client:
    client.wait_for_workers({N_WORKERS})
    for address in client.nthreads():
        host, port = address.removeprefix("tcp://").split(":")
        assert socket.socket().connect_ex((host, int(port))), "the client reached a worker"
    model = dasktree.GradientBoostingClassifier(n_estimators=3).fit(sys.argv[1], "late")
    model.save(sys.argv[2])
    assert all(client.run(lambda dask_worker: dask_worker.plugins["dasktree"].heartbeat_count).values())
    print(model.score(sys.argv[1], "late"))
"""


def run_ip_command(arguments):
    subprocess.run(["ip", *arguments.split()], check=True, capture_output=True)


@pytest.fixture
def namespaces():
    """The names of new network namespaces for the scheduler, the client and each worker, in that order."""
    if os.geteuid() or not shutil.which("ip"):
        pytest.skip("needs root and iproute2")
    names = [f"dasktree-{os.getpid()}-{index}" for index in range(2 + N_WORKERS)]
    scheduler, client, *workers = names
    with ExitStack() as stack:
        for name in names:
            run_ip_command(f"netns add {name}")
            stack.callback(run_ip_command, f"netns delete {name}")
            run_ip_command(f"-n {name} link set lo up")
        run_ip_command(f"-n {scheduler} link add br0 up type bridge")
        run_ip_command(f"-n {scheduler} address add {INTERNAL_IP}/24 dev br0")
        for host_id, name in enumerate([client, *workers], start=2):  # The scheduler is host 1.
            run_ip_command(f"-n {scheduler} link add port{host_id} up type veth peer name eth0 netns {name}")
            run_ip_command(f"-n {name} link set eth0 up")
            if name == client:
                run_ip_command(f"-n {scheduler} address add {EXTERNAL_IP}/24 dev port{host_id}")
            else:
                run_ip_command(f"-n {scheduler} link set port{host_id} master br0")
            subnet = (EXTERNAL_IP if name == client else INTERNAL_IP).removesuffix("1")
            run_ip_command(f"-n {name} address add {subnet}{host_id}/24 dev eth0")
        yield names


@pytest.mark.long
def test_client_needs_to_reach_only_the_scheduler(namespaces, tmp_path):
    frame = make_loans(200_000)[[*FEATURES, "late"]]
    directory, model_path = write_parquet_files(frame, tmp_path / "loans", 10), tmp_path / "model.json"
    scheduler, client, *workers = (["ip", "netns", "exec", name, sys.executable] for name in namespaces)
    commands = [[*scheduler, "-m", "dask", "scheduler", "--no-dashboard"]]
    commands += [
        [*worker, "-m", "dask", "worker", f"tcp://{INTERNAL_IP}:8786", "--nthreads=1", "--no-nanny"]
        for worker in workers
    ]
    with ExitStack() as stack:
        for command in commands:
            process = stack.enter_context(subprocess.Popen(command, stderr=subprocess.DEVNULL, cwd=tmp_path))
            stack.callback(process.send_signal, signal.SIGKILL)
        score = subprocess.run(
            [*client, "-c", CLIENT_PROGRAM, directory, model_path], stdout=subprocess.PIPE, check=True
        ).stdout
    expected = GradientBoostingClassifier(n_estimators=3).fit(frame, "late")
    assert_same_model(dasktree.load(model_path), expected)
    assert float(score) == expected.score(frame, "late")
