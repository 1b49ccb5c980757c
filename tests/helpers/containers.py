"""A simulation of Docker images and containers, which runs the same steps and commands as local processes."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest

from tests.helpers.clusters import find_free_port, wait_until
from tests.helpers.paths import EXAMPLES_DIRECTORY, ROOT

DEPLOY_DIRECTORY = ROOT / "deploy"
MINIMAL_ENVIRONMENT = {
    "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    "PYTHONPATH": str(ROOT),
    "OMP_NUM_THREADS": "1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "DASK_DASKTREE__CLIENT_TRAINING_LIMIT": "0",  # The workers must train, although the table is small.
}
# Runs in a new mount namespace: makes everything but $HOME read-only, and switches to the user in $0.
# That user may read every file, since Python may be installed in root's home directory.
_SANDBOX_SCRIPT = """
mount --bind "$HOME" "$HOME"
for target in "$(stat --format=%m "$HOME/..")" /; do mount -o remount,bind,ro "$target"; done
cd "$HOME"
exec setpriv --reuid "${0%:*}" --regid "${0#*:}" --clear-groups \
  --inh-caps +dac_read_search --ambient-caps +dac_read_search "$@"
"""


def find_program(name):
    """Return the program's path, or skip the test."""
    path = shutil.which(name, path=MINIMAL_ENVIRONMENT["PATH"])
    return path or pytest.skip(f"needs {name} on PATH; see .ci/tools")


def kill_process_tree(process):
    """Kill a `subprocess.Popen` and all its descendants."""
    descendants = []
    if process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            descendants = psutil.Process(process.pid).children(recursive=True)
    for descendant in descendants:
        with suppress(psutil.NoSuchProcess):
            descendant.kill()
    process.kill()
    process.wait()


class Image:
    """The result of executing the Dockerfile in `directory`.

    The current Python environment replaces the base image and `pip install`.
    """

    def __init__(self, directory):
        if os.geteuid():
            pytest.skip("needs root, to change user and to mount read-only")
        self.directory, self.environment = directory, {}
        architecture = "amd64" if os.uname().machine == "x86_64" else "arm64"
        dockerfile = (DEPLOY_DIRECTORY / "Dockerfile").read_text().replace("/opt/dasktree", str(directory))
        for instruction, arguments in re.findall(r"^([A-Z]+) (.*)", dockerfile, re.MULTILINE):
            if instruction == "FROM":
                is_active_stage = arguments.endswith((f"AS for-{architecture}", "${TARGETARCH}"))
            elif is_active_stage:
                self._execute(instruction, arguments)

    def _execute(self, instruction, arguments):
        if instruction == "ENV":
            self.environment |= dict(pair.split("=") for pair in shlex.split(arguments))
        elif instruction == "COPY":
            source, target = arguments.split()
            shutil.copytree(ROOT / source, target, dirs_exist_ok=True)
        elif instruction == "RUN" and not re.search("pip install|useradd", arguments):
            subprocess.run(arguments, shell=True, check=True, env=MINIMAL_ENVIRONMENT | self.environment)
        elif instruction == "USER":
            self.user = arguments
        elif instruction == "ENTRYPOINT":
            self.entrypoint = json.loads(arguments)


class Container:
    """A process that runs as the image's user and can write only to /scratch. With no image, a plain process.

    `substitutions` maps the hosts, ports and paths in its command and environment to local ones.
    """

    def __init__(self, directory, image, command, environment, substitutions):
        self.scratch_directory, self.log_path = directory / "scratch", directory / "log"
        self.scratch_directory.mkdir(parents=True)
        self._substitutions = substitutions | {
            "/scratch": str(self.scratch_directory),
            "8788": str(find_free_port()),  # a worker's dashboard
        }
        self._command = list(map(self._substitute, command))
        if image:
            os.chown(self.scratch_directory, *map(int, image.user.split(":")))
            environment = image.environment | {"NUMBA_DEBUG_CACHE": "1"} | environment
            sandbox = ["unshare", "--mount", "sh", "-ec", _SANDBOX_SCRIPT, image.user]
            self._command = [*sandbox, *image.entrypoint, *self._command]
        self._environment = MINIMAL_ENVIRONMENT | {
            name: self._substitute(value) for name, value in environment.items()
        }
        self._environment.setdefault("HOME", str(self.scratch_directory))
        self.start()

    def _substitute(self, text):
        pattern = "|".join(map(re.escape, self._substitutions))
        return re.sub(pattern, lambda match: self._substitutions[match[0]], text)

    def start(self):
        with self.log_path.open("a") as log:
            self.process = subprocess.Popen(self._command, env=self._environment, stdout=log, stderr=log)

    def wait_for_exit(self, expected_code=0):
        """Check the exit code, and return the log."""
        assert self.process.wait() == expected_code, self.log_path.read_text()
        return self.log_path.read_text()

    def wait_until_healthy(self, health_check):
        def is_healthy():
            assert self.process.poll() is None, self.log_path.read_text()
            command = list(map(self._substitute, health_check))
            return subprocess.run(command, env=MINIMAL_ENVIRONMENT, capture_output=True).returncode == 0

        wait_until(is_healthy, timeout=120)

    def find_kernel_files(self, action):
        """Return the names of the cache files that Numba logged as "loaded from" or "saved to"."""
        return {Path(path).name for path in re.findall(f"data {action} '(.*?)'", self.log_path.read_text())}


class ContainerHost(ExitStack):
    """Runs containers, with their hosts mapped to loopback and their volumes to `directory`."""

    def __init__(self, directory):
        super().__init__()
        self.directory, self.containers = directory, []
        self.substitutions = {port: str(find_free_port()) for port in ("8786", "8787", "9000")} | {
            "0.0.0.0": "127.0.0.1",
            "//s3:": "//127.0.0.1:",
            "//scheduler:": "//127.0.0.1:",
            "/data": str(directory / "data"),
            "/examples": str(EXAMPLES_DIRECTORY),
        }

    def start_container(self, image, command, environment):
        if command[:2] == ["dask", "worker"]:
            command = [*command, "--host", "127.0.0.1"]  # by default it would listen on every interface
        directory = self.directory / str(len(self.containers))
        container = Container(directory, image, command, environment, self.substitutions)
        self.containers.append(container)
        self.callback(lambda: kill_process_tree(container.process))
        return container
